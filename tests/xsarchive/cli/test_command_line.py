import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import xsarchive
from helpers.commands import SLAB, read_directory_contents, run_command, run_expecting_error, run_json
from helpers.reference_solver import solve_slab
from tools.support.random_library import make_random_library
from xsarchive_formats.archive.writer import write_archive

pytestmark = pytest.mark.usefixtures("working_directory")


def test_solve_gives_the_reference_solution_from_a_library_and_from_its_archives():
    k, flux = solve_slab(make_random_library(), xsarchive.Problem.from_file("slab.toml"), order=1)
    run_command("convert", "library.npz", "-o", "lossless.djx", "--model", "lossless")
    run_command("convert", "library.npz", "-o", "bounded.djx")
    for source, tolerance in (("library.npz", 1e-6), ("lossless.djx", 1e-6), ("bounded.djx", 1e-3)):
        summary = run_json("solve", source, "slab.toml", "-o", "result.npz")
        assert summary["k"] == pytest.approx(k, rel=tolerance)
        assert summary["converged"] and summary["trusted"] and summary["iterations"] > 0 < summary["seconds"]
        assert len(summary["scatter_rate"]) == len(summary["fission_production"]) == 14
        np.testing.assert_allclose(summary["region_flux"][0], flux[:8].mean(axis=0), rtol=10 * tolerance)
        np.testing.assert_allclose(np.load("result.npz")["flux"], flux, rtol=10 * tolerance)
    assert f"k = {k:.6f}" in run_command("solve", "library.npz", "slab.toml", "-o", "result.json").stdout
    assert json.loads(Path("result.json").read_text())["k"] == pytest.approx(k, rel=1e-6)
    assert "comes first" in run_expecting_error("solve", "slab.toml", "library.npz")


@pytest.mark.parametrize(
    ("old", "new", "status", "expected_message"),
    [
        ("width = 2.0", "width = -2.0", 2, "width must be a number above 0"),
        ("water = 0.2", "watre = 0.2", 2, "unknown entry 'watre'"),
        ("angles", "angels", 2, "unknown key 'angels'"),
        ("angles = 4", "max_iterations = 1", 3, "converge"),
    ],
)
def test_a_failed_solve_gives_one_message_and_no_output(
    working_directory, old, new, status, expected_message
):
    Path("slab.toml").write_text(SLAB.replace(old, new))
    initial_contents = read_directory_contents(working_directory)
    message = run_expecting_error("solve", "library.npz", "slab.toml", "-o", "result.npz", status=status)
    assert expected_message in message and len(message.splitlines()) == 1
    assert read_directory_contents(working_directory) == initial_contents


def test_convert_defaults_to_bounded_and_obeys_its_options():
    assert run_json("convert", "library.npz", "-o", "a.djx")["model"] == "bounded"
    options = ["--tolerance", 0.02, "--legendre-order", 0, "--select", "fuel", "--rename", "fuel=uo2"]
    summary = run_json("convert", "library.npz", "-o", "b.djx", *options)
    assert summary["tolerance"] == 0.02
    assert [(entry["name"], entry["order"]) for entry in summary["entries"]] == [("uo2", 0)]

    merged = run_command("convert", "library.npz", "b.djx", "-o", "c.djx", "--model", "lossless")
    assert xsarchive.open("c.djx").names == ["fuel", "water", "uo2"]
    assert "exact encoding of data bounded to" in merged.stdout


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--model lossless --tolerance 0.01", "tolerance applies to the bounded model"),
        ("--model djinn --tolerance 0.01 --train-on slab.toml", "tolerance applies to the bounded model"),
        ("--train-on slab.toml", "bounded model takes no train-on"),
        ("--seed 0", "takes no seed"),
        ("--model lossless --no-labelled --variations 2", "takes no variations, labelled"),
        ("--model ae-djinn", "needs problems to train on"),
        ("--model ae-djinn --train-on slab.toml slab.toml --trees 0", "trees must be"),
        ("--tolerance -1", "tolerance"),
        ("--sigma-zero 10", "sigma-zero"),
        ("--rename fuel", "OLD=NEW"),
    ],
)
def test_convert_rejects_inapplicable_options(working_directory, options, expected_message):
    initial_contents = read_directory_contents(working_directory)
    assert expected_message in run_expecting_error(
        "convert", "library.npz", "-o", "out.djx", *options.split()
    )
    assert read_directory_contents(working_directory) == initial_contents


def test_inspect_accounts_for_every_byte_from_the_header_alone():
    run_command("convert", "library.npz", "-o", "a.djx", "--model", "lossless")
    summary = run_json("inspect", "a.djx")
    size, library = Path("a.djx").stat().st_size, make_random_library()
    assert sum(part["disk_bytes"] for part in summary["components"].values()) == summary["file_bytes"] == size
    assert summary["dense_bytes"] == 8 * 6 * 6 * 5  # two moments of each entry, and one fission matrix
    matrices = [library.read("fuel").scatter, library.read("fuel").nu_fission, library.read("water").scatter]
    assert summary["nonzero_bytes"] == 8 * sum(map(np.count_nonzero, matrices))
    store = xsarchive.open("a.djx")
    store.material({"fuel": 1, "water": 1})
    in_memory = sum(summary["components"][name]["memory_bytes"] for name in ("scatter", "fission"))
    assert in_memory == pytest.approx(store.loaded_bytes, rel=0.05)

    header = summary["components"]["header"]["disk_bytes"]
    Path("a.djx").write_bytes(Path("a.djx").read_bytes()[:header] + bytes(size - header))
    assert run_json("inspect", "a.djx") == summary
    assert "checksum" in run_expecting_error("solve", "a.djx", "slab.toml")
    assert "not a .djx archive" in run_expecting_error("inspect", "library.npz")


def test_names_from_files_cannot_inject_terminal_escapes():
    name = "fuel\x1b[2J\x9b"
    write_archive(
        "a.djx", xsarchive.Library.from_arrays([name], [[1.0]], [[[[0.5]]]]), provenance={name: [name]}
    )
    for text in (
        run_command("inspect", "a.djx").stdout,
        run_expecting_error("solve", "a.djx", "slab.toml"),
        str(xsarchive.open("a.djx")),
    ):
        assert r"fuel\x1b[2J\x9b" in text and "\x9b" not in text


def test_inspect_and_help_import_no_large_dependency():
    run_command("convert", "library.npz", "-o", "a.djx")
    script = """
import sys, xsarchive
assert "numpy" not in sys.modules
from xsarchive.cli import COMMANDS, commands
commands(["--help"], standalone_mode=False)
assert "numpy" not in sys.modules
for arguments in [["inspect", "a.djx"], *([name, "--help"] for name in COMMANDS)]:
    commands(arguments, standalone_mode=False)
heavy = {"numba", "scipy", "tensorflow", "sklearn", "zarr", "h5py", "matplotlib", "distributed"}
sys.exit(", ".join(heavy & set(sys.modules)) or 0)
"""
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)


def test_a_missing_extra_is_named_in_one_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "zarr", None)
    message = run_expecting_error(
        "sweep", "library.npz", "slab.toml", "--vary", "fuel.width=1,2", "-o", "out.zarr"
    )
    assert "'sweep' extra" in message and len(message.splitlines()) == 1
