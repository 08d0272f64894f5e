"""Results and exports record the program's version and the digests of their inputs."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import xsarchive
from helpers.commands import run_command, run_json


@pytest.fixture
def expected(working_directory):
    xsarchive.convert("library.npz", "a.djx")
    source, problem = (hashlib.sha256(Path(name).read_bytes()).hexdigest() for name in ("a.djx", "slab.toml"))
    return {"version": xsarchive.__version__, "source_sha256": source, "problem_sha256": problem}


@pytest.mark.slow
def test_results(expected):
    assert run_json("solve", "a.djx", "slab.toml", "-o", "result.npz")["provenance"] == expected
    assert xsarchive.Result.load("result.npz").provenance == expected
    arguments = ("sweep", "a.djx", "slab.toml", "--vary", "fuel.width=1,2", "-j", "1", "-o", "out.zarr")
    assert run_json(*arguments)["provenance"] == expected
    shutil.rmtree("out.zarr/k/c")
    Path("slab.toml").write_text(Path("slab.toml").read_text() + "# resumed\n")
    run_command(*arguments)
    attributes = json.loads(Path("out.zarr/zarr.json").read_text())["attributes"]
    assert attributes["earlier_provenance"] == [expected] and attributes["provenance"] != expected


@pytest.mark.parametrize("name", ["out.h5", "out.xs", "out.npz", "out.onnx"])
def test_exports(expected, name):
    summary = run_json("export", "a.djx", "--problem", "slab.toml", "--select", "fuel", "-o", name)
    assert summary["provenance"] == expected
    content = np.load(name)["xsarchive_record"].tobytes() if name == "out.npz" else Path(name).read_bytes()
    for text in (*expected.values(), hashlib.sha256(Path("library.npz").read_bytes()).hexdigest()):
        assert f'"{text}"'.encode() in content


def test_isotxs_has_the_digest_of_the_archive_if_there_are_several_original_files(expected):
    run_command("export", "a.djx", "--select", "water", "-o", "water.xs")
    Path("water.xs").write_text(Path("water.xs").read_text().replace("# xsarchive_record", "#"))
    xsarchive.convert(["a.djx", "water.xs"], "b.djx", replace=True)
    for archive, source in (("a.djx", "library.npz"), ("b.djx", "b.djx")):
        run_command("export", archive, "-o", "out.isotxs")
        content = Path("out.isotxs").read_bytes()
        assert f"xsarchive {expected['version']}"[:16].encode() in content
        assert hashlib.sha256(Path(source).read_bytes()).hexdigest().encode() in content
