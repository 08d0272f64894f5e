"""No command overwrites its input or an unrelated directory, and no fault damages an existing file."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import xsarchive
from helpers.commands import read_directory_contents, run_command, run_expecting_error, write_inputs
from helpers.fault_injection import SIGNALS, run_with_fault
from tools.support.library_files import write_openmc_file
from xsarchive.cli import COMMANDS, plot
from xsarchive_formats.support.atomic_write import reserve_output

QUICK_TRAINING = "--model djinn --preset quick --steps 3 --samples 64 --accuracy 1e5"
# Each command line without its output, and the name of that output.
WRITING_COMMANDS = {
    "convert": ("convert library.npz -o", "out.djx"),
    "convert lossless": ("convert library.npz --model lossless -o", "out.djx"),
    "convert neural": (
        f"convert library.npz --train-on slab.toml --variations 0 -j 1 {QUICK_TRAINING} -o",
        "out.djx",
    ),
    "collect": ("collect library.npz slab.toml --variations 0 -j 1 -o", "out.zarr"),
    "train": (f"train flux.zarr {QUICK_TRAINING} -o", "out.djx"),
    "solve": ("solve archive.djx slab.toml -o", "out.npz"),
    "export": ("export archive.djx --format openmc -o", "out.h5"),
    "export mixtures": ("export archive.djx --format npz --problem slab.toml -o", "out.npz"),
    "sweep": ("sweep archive.djx slab.toml --vary fuel.width=1,2 -j 1 -o", "out.zarr"),
    "sweep csv": ("sweep archive.djx slab.toml --vary fuel.width=1,2 -j 1 -o study.zarr --csv", "out.csv"),
    "collapse": ("collapse archive.djx slab.toml --edges 1 -o", "out.djx"),
    "collapse export": ("collapse archive.djx slab.toml --edges 1 --format openmc -o", "out.h5"),
    "examples": ("examples", "out"),
    "demo": ("demo --library uh3-87 -o", "out"),
    "plot cross-sections": ("plot cross-sections archive.djx fuel --problem slab.toml -o", "out.png"),
    "plot flux": ("plot flux result.npz -o", "out.png"),
    "plot spectrum": ("plot spectrum result.npz --reference reference.npz -o", "out.png"),
    "plot footprint": ("plot footprint archive.djx -o", "out.png"),
    "plot operator": ("plot operator archive.djx fuel -o", "out.png"),
    "plot sweep": ("plot sweep study.zarr -o", "out.png"),
}


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    write_inputs(directory)
    archive, problem = directory / "archive.djx", directory / "slab.toml"
    xsarchive.convert(directory / "library.npz", archive)
    xsarchive.collect(directory / "library.npz", problem, directory / "flux.zarr", variations=0, jobs=1)
    xsarchive.sweep(archive, problem, directory / "study.zarr", {"fuel.width": [1, 2]}, jobs=1)
    for name in ("result.npz", "reference.npz"):
        xsarchive.solve(archive, problem).save(directory / name)
    return directory


@pytest.fixture
def working_directory(input_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(input_directory, tmp_path / "work"))
    return Path.cwd()


def test_every_command_that_writes_is_listed():
    assert {name.split()[0] for name in WRITING_COMMANDS} == set(COMMANDS) - {
        "inspect",
        "verify",
        "show",
        "diff",
    }
    assert {f"plot {name}" for name in plot.run_plot.commands} <= set(WRITING_COMMANDS)


@pytest.mark.parametrize("name", WRITING_COMMANDS)
def test_no_input_is_overwritten_under_any_name(working_directory, name):
    arguments, output = WRITING_COMMANDS[name][0].split(), Path(WRITING_COMMANDS[name][1])
    initial_contents = read_directory_contents(working_directory)
    for input_path in filter(Path.exists, map(Path, arguments)):
        file = input_path if input_path.is_file() else input_path / "zarr.json"
        for target in {
            input_path,
            file,
            working_directory / input_path,
            Path("..", working_directory.name, input_path),
        }:
            assert "Error" in run_expecting_error(*arguments, target)
        for link in (output.symlink_to, *[output.hardlink_to] * input_path.is_file()):
            link(input_path)
            assert "cannot write" in run_expecting_error(*arguments, output)
            output.unlink()
    assert read_directory_contents(working_directory) == initial_contents


@pytest.mark.parametrize("name", WRITING_COMMANDS)
def test_no_unrelated_directory_is_written_into(working_directory, name):
    arguments, output = WRITING_COMMANDS[name][0].split(), Path(WRITING_COMMANDS[name][1])
    output.mkdir()
    (output / "zarr.json").write_text('{"zarr_format": 3, "node_type": "group", "attributes": {}}')
    initial_contents = read_directory_contents(working_directory)
    for target in (output, ".", "..", "missing/out.png"):
        assert "cannot write" in run_expecting_error(*arguments, target)
    assert read_directory_contents(working_directory) == initial_contents


FILE_COMMANDS = [
    name for name, (_, output) in WRITING_COMMANDS.items() if Path(output).suffix not in ("", ".zarr")
]


@pytest.mark.parametrize("name", FILE_COMMANDS)
def test_a_file_of_another_kind_is_not_replaced_whatever_its_suffix(working_directory, name):
    arguments, output = WRITING_COMMANDS[name][0].split(), Path(WRITING_COMMANDS[name][1])
    other_outputs = {"solve": "archive.djx", "sweep csv": "slab.toml"}
    for original in ("library.npz", other_outputs.get(name, "result.npz")):
        shutil.copyfile(original, output)
        assert "it exists, and is not a" in run_expecting_error(*arguments, output)
        assert output.read_bytes() == Path(original).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["convert", "train", "solve", "export", "sweep csv", "plot footprint"])
def test_overwrite_replaces_any_file_but_an_input(working_directory, name):
    arguments, output = WRITING_COMMANDS[name][0].split(), Path(WRITING_COMMANDS[name][1])
    arguments = ["new.zarr" if argument == "study.zarr" else argument for argument in arguments]
    output.symlink_to("flux.zarr/zarr.json" if name == "train" else next(filter(os.path.exists, arguments)))
    assert "the input" in run_expecting_error(*arguments, output, "--overwrite")
    output.unlink()
    output.write_text("a library")
    run_command(*arguments, output, "--overwrite")
    assert output.read_bytes() != b"a library"


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "solve archive.djx slab.toml -o out.json",
        "solve archive.djx slab.toml -o out.npz",
        *(
            f"export archive.djx --select fuel -o out.{suffix}"
            for suffix in ("h5", "xs", "isotxs", "npz", "onnx")
        ),
        *(f"plot footprint archive.djx -o out.{suffix}" for suffix in ("png", "svg", "pdf", "jpg")),
    ],
)
def test_a_command_replaces_its_own_output(working_directory, command):
    output = Path(command.split()[-1])
    run_command(*command.split())
    os.link(output, "first")
    run_command(*command.split())
    assert not output.samefile("first")


def test_an_export_does_not_replace_the_original_library(working_directory):
    original = write_openmc_file(
        Path("library.h5"), {"total": np.ones(2), "scatter": np.full((2, 2, 1), 0.1)}
    )
    content = original.read_bytes()
    xsarchive.convert(original, "library.djx")
    assert "--overwrite" in run_expecting_error("export", "library.djx", "-o", original)
    assert original.read_bytes() == content


def test_python_functions_replace_neither_another_kind_nor_an_open_source(working_directory):
    content, store = Path("library.npz").read_bytes(), xsarchive.open("library.npz")
    for write in (xsarchive.Result.load("result.npz").save, xsarchive.SweepResults("study.zarr").write_csv):
        with pytest.raises(xsarchive.InputError, match="it exists, and is not"):
            write("library.npz")
    for source in (store, store.source.truncate_moments(0)):
        for write in (xsarchive.export, xsarchive.convert):
            with pytest.raises(xsarchive.InputError, match="the input"):
                write(source, "library.npz", overwrite=True)
    with pytest.raises(xsarchive.InputError, match="the input"):
        xsarchive.convert(xsarchive.Archive("archive.djx").library(), "archive.djx")
    assert Path("library.npz").read_bytes() == content


def test_a_sweep_does_not_replace_the_csv_file_of_another_study(working_directory):
    content = Path("study.csv").read_bytes()
    assert "another study" in run_expecting_error(*WRITING_COMMANDS["sweep"][0].split(), "study")
    assert Path("study.csv").read_bytes() == content and not Path("study").exists()


@pytest.mark.parametrize("name", WRITING_COMMANDS)
def test_a_second_writer_is_refused(working_directory, name):
    arguments, output = WRITING_COMMANDS[name][0].split(), Path(WRITING_COMMANDS[name][1])
    initial_contents = read_directory_contents(working_directory)
    with reserve_output(output), ThreadPoolExecutor(1) as thread:
        assert "another xsarchive run" in thread.submit(run_expecting_error, *arguments, output).result()
    assert read_directory_contents(working_directory) == initial_contents


def test_a_second_collect_leaves_the_first_its_own_library(working_directory):
    errors = []

    def start_second_run(stage, done, total):
        with ThreadPoolExecutor(1) as thread:
            errors.append(
                thread.submit(xsarchive.collect, "archive.djx", "slab.toml", "out.zarr").exception()
            )

    xsarchive.collect("library.npz", "slab.toml", "out.zarr", variations=0, jobs=1, progress=start_second_run)
    assert "another xsarchive run" in str(errors[0])
    assert read_directory_contents("out.zarr") == read_directory_contents("flux.zarr")


def test_a_sweep_does_not_replace_an_unrelated_csv_file(working_directory):
    Path("out.csv").write_text("measured,k\n")
    assert "not a sweep's summary" in run_expecting_error(*WRITING_COMMANDS["sweep"][0].split(), "out.zarr")
    assert Path("out.csv").read_text() == "measured,k\n"


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITING_COMMANDS)
def test_a_fault_leaves_existing_files_intact(working_directory, name):
    arguments, output = WRITING_COMMANDS[name][0].split(), Path(WRITING_COMMANDS[name][1])
    if name == "collect":
        shutil.copytree("flux.zarr", output)
    elif name in FILE_COMMANDS:
        output.write_text("earlier")
        arguments.insert(-1, "--overwrite")
    initial_contents = read_directory_contents(working_directory)
    for fault in ("full disk", "ctrl-c", "kill"):
        status, stderr = run_with_fault(
            fault, [*arguments, str(output)], output, working_directory.parent / "errors"
        )
        final_contents = read_directory_contents(working_directory)
        if fault == "kill":
            assert status == -signal.SIGKILL, stderr
            # A directory is replaced in two steps, between which the previous one has another name.
            for backup in Path().glob(f"{output}.replaced-*"):
                final_contents |= {
                    str(output / path): content for path, content in read_directory_contents(backup).items()
                }
        else:
            assert status == (2 if fault == "full disk" else 130), stderr
            assert stderr.splitlines()[-1].startswith("Error: ") and "Traceback" not in stderr
            assert all(
                path.startswith(f"{output}.partial")
                for path in final_contents.keys() - initial_contents.keys()
            )
        assert final_contents.items() >= initial_contents.items(), fault


@pytest.mark.slow
@pytest.mark.parametrize("fault", SIGNALS)
def test_a_sweep_interrupted_between_two_arrays_is_resumed_by_the_same_command(working_directory, fault):
    arguments = [*WRITING_COMMANDS["sweep"][0].split(), "out.zarr"]
    status, stderr = run_with_fault(
        fault, arguments, "out.zarr/region_flux/c/1/0/0", working_directory.parent / "errors"
    )
    assert status == {"kill": -9, "ctrl-c": 130, "terminate": 143}[fault], stderr
    assert xsarchive.SweepResults("out.zarr").status.tolist() == ["ok", "pending"]
    run_command(*arguments)
    assert (
        xsarchive.SweepResults("out.zarr")["region_flux"]
        == xsarchive.SweepResults("study.zarr")["region_flux"]
    ).all()
