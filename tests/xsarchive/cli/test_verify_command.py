from dataclasses import replace

import numpy as np
import pytest

import xsarchive
from helpers.commands import run_command, run_expecting_error, run_json, write_inputs
from helpers.support import VERSION_1_FIXTURES
from tools.support.random_library import make_random_library
from xsarchive.api.verification import verify
from xsarchive_formats.data.library import Entry
from xsarchive_training.datasets.reader import Dataset


@pytest.fixture(autouse=True)
def _write_input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_inputs(tmp_path, group_count=40)
    run_command("convert", "library.npz", "-o", "a.djx", "--tolerance", "0.01")


def write_altered_library(key, index, factor=1.0, addend=0.0):
    with np.load("library.npz") as file:
        arrays = dict(file)
    arrays[key][index] = arrays[key][index] * factor + addend
    np.savez("altered.npz", **arrays)
    return "altered.npz"


def test_integrity_is_checked_without_a_library(tmp_path):
    verification = run_json("verify", "a.djx")
    assert (verification["passed"], verification["worst"], verification["problems"]) == (True, None, [])
    content = (tmp_path / "a.djx").read_bytes()
    (tmp_path / "a.djx").write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    assert "fails its checksum" in run_expecting_error("verify", "a.djx")


def test_the_reported_errors_match_direct_measurements():
    verification = run_json("verify", "a.djx", "--against", "library.npz", "slab.toml")
    reference = make_random_library(groups=40).read("water").scatter[0]
    decoded = xsarchive.Archive("a.djx").library().read("water").scatter[0]
    assert verification["entries"]["water"]["elements"] == pytest.approx(
        abs(decoded[reference > 0] / reference[reference > 0] - 1).max()
    )
    assert 0 < verification["worst"]["elements"] <= verification["limits"]["tolerance"] == 0.01
    actual, expected = (xsarchive.solve(source, "slab.toml") for source in ("a.djx", "library.npz"))
    (problem,) = verification["problems"]
    assert problem["pcm"] == pytest.approx(1e5 * (actual.k - expected.k))
    assert problem["flux_error"] == pytest.approx(abs(actual.region_flux / expected.region_flux - 1).max())
    assert problem["scatter_rate_error"] == pytest.approx(
        abs(actual.scatter_rate / expected.scatter_rate - 1).max()
    )
    assert (
        f"{expected.k:.7f}" in run_command("verify", "a.djx", "--against", "library.npz", "slab.toml").stdout
    )


def test_a_lossless_archive_may_have_no_error_at_all():
    run_command("convert", "library.npz", "-o", "exact.djx", "--model", "lossless")
    assert not any(run_json("verify", "exact.djx", "--against", "library.npz", "slab.toml")["worst"].values())
    run_command(
        "verify", "exact.djx", "--against", write_altered_library("total", (0, 0), 1 + 1e-12), status=3
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "failure"),
    [
        (("scatter", (1, 0, 2, 30), 1.05), "water: the error of P0 and fission"),
        (("scatter", (1, 0, 2, 30), 0), "water: the error of P0 and fission is inf"),
        (("scatter", (1, 0, 30, 2), 1, 1e-30), "water: the error of P0 and fission is 1,"),
        (("scatter", (1, 0, 2, 30), 1.003), "water: the error of row sums"),
        (("scatter", (0, 0, 5, 5), 1.001), "fuel: the error of diagonals"),
        (("scatter", (0, 1, 5, 9), 1, 0.01), "fuel: the error of higher moments"),
        (("nu_fission", (0, 5, 9), 1.05), "fuel: the error of P0 and fission"),
        (("total", (0, 5), 1.00001), "fuel: the error of totals"),
    ],
)
def test_each_violation_of_the_error_bound_is_reported(change, failure):
    assert (
        failure
        in run_command("verify", "a.djx", "--against", write_altered_library(*change), status=3).stderr
    )


@pytest.mark.parametrize(
    ("option", "failure"),
    [("--tolerance", "P0"), ("--max-pcm", "the error of k is"), ("--max-flux-error", "group flux")],
)
def test_tighter_limits_fail_the_verification(option, failure):
    verification = run_json(
        "verify", "a.djx", "--against", "library.npz", "slab.toml", option, "1e-9", status=3
    )
    assert failure in " ".join(verification["failures"])
    assert "needs a library" in run_expecting_error("verify", "a.djx", option, "1e-9")


def test_a_truncated_archive_is_compared_with_the_problem_as_written(tmp_path):
    run_command("convert", "library.npz", "-o", "p0.djx", "--legendre-order", "0")
    (tmp_path / "p0.toml").write_text((tmp_path / "slab.toml").read_text() + "legendre_order = 0\n")
    verification = verify("p0.djx", "library.npz", ["slab.toml", "p0.toml"])
    full_k, truncated_k = (xsarchive.solve("library.npz", name).k for name in ("slab.toml", "p0.toml"))
    assert verification.problems[0].pcm == pytest.approx(1e5 * (truncated_k - full_k), abs=2)
    assert abs(verification.problems[1].pcm) < 2
    assert "slab.toml: the error of k" in verification.failures[0]
    assert "leaves out higher moments" in repr(verification)


def test_a_problem_that_does_not_converge_fails(tmp_path):
    (tmp_path / "short.toml").write_text((tmp_path / "slab.toml").read_text() + "max_iterations = 1\n")
    first, second = run_json("verify", "a.djx", "short.toml", "slab.toml", status=3)["problems"]
    assert first["doubts"]
    assert second["k"] > 0


def test_another_library_is_rejected():
    library = make_random_library(groups=40)
    fuel, water = map(library.get_entry, library.entries)
    others = {
        "has 6": make_random_library(),
        "no entry 'water'": library.with_entries([fuel]),
        "to P0": library.truncate_moments(0),
        "at 300 K": library.with_entries(
            [fuel, Entry(replace(water.info, temperatures=(300.0,)), water.read)]
        ),
        "edges differ": xsarchive.Library(40, 2 * library.edges, [fuel, water]),
    }
    for message, other in others.items():
        with pytest.raises(xsarchive.InputError, match=message):
            verify("a.djx", other)


@pytest.mark.parametrize("model", ["ae-djinn", "djinn"])
def test_a_neural_archive_is_measured_on_its_rates_and_problems(model):
    pytest.importorskip("zarr")
    archive, problem = (VERSION_1_FIXTURES / f"{model}{suffix}" for suffix in (".djx", ".toml"))
    library = Dataset(VERSION_1_FIXTURES / "flux.zarr").archive
    verification = verify(archive, library, problem, max_pcm=1e-3)
    worst, (comparison,) = verification.summary()["worst"], verification.problems
    assert worst["elements"] is None
    assert 0 < worst["row_sums"] < 1e-6
    assert 0 < worst["moments"] < 1e-3
    with np.load(VERSION_1_FIXTURES / "neural-answers.npz") as stored_results:
        assert comparison.pcm == pytest.approx(
            1e5 * (stored_results[f"{model}/k"] - stored_results["matrices/k"]), abs=0.2
        )
    assert "the error of k is" in verification.failures[0]
