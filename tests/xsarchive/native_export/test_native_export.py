"""The exported files, and solvers in C, C++ and Fortran that are built from them alone."""

import json
import os
import re
import shlex
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import xsarchive
from helpers.commands import run_command, run_expecting_error
from helpers.native import export_native, load_native, require_programs, run_program
from helpers.support import REPOSITORY
from tools.support.native_library import NativeError
from tools.support.random_library import make_random_library
from xsarchive_runtime.backend.processors import list_target_cpus, resolve_target_cpu

pytestmark = pytest.mark.slow
SOLVERS = Path(__file__).with_name("solvers")
COMPOSITION, WIDTH, CELL_COUNT = {"U235": 0.04, "U238": 0.003, "H1": 0.01}, 6.0, 12


@pytest.fixture(scope="module")
def slab(tmp_path_factory):
    """A directory that was exported and then moved, the arguments of the solvers, and the runtime's k."""
    require_programs("cc")
    parent = tmp_path_factory.mktemp("slab")
    xsarchive.convert(xsarchive.examples.library("uh3-87"), parent / "uh3.djx")
    run_command("export", parent / "uh3.djx", "-o", parent / "exported", "--format", "native")
    directory = (parent / "exported").rename(parent / "moved")
    region = {"material": "fuel", "width": WIDTH, "cells": CELL_COUNT}
    problem = {
        "materials": {"fuel": {"composition": COMPOSITION}},
        "geometry": {"kind": "slab", "left": "vacuum", "right": "vacuum", "regions": [region]},
        "solver": {"spatial_scheme": "diamond", "angles": 4, "legendre_order": 1},
    }
    arguments = [
        directory / "archive.dji",
        WIDTH,
        CELL_COUNT,
        0,
        *(x for item in COMPOSITION.items() for x in item),
    ]
    return directory, arguments, xsarchive.solve(parent / "uh3.djx", problem).k


def build_with_pkg_config(directory, executable, *command):
    require_programs(command[0], "pkg-config")
    environment = os.environ | {"PKG_CONFIG_PATH": str(directory)}
    options = shlex.split(run_program("pkg-config", "--cflags", "--libs", "xsarchive", env=environment))
    run_program(
        *command, "-O1", "-Wall", "-Wextra", "-pedantic", "-Werror", "-o", executable, *options, "-lm"
    )
    return executable


@pytest.mark.parametrize("compiler", ["cc -std=c99", "c++ -std=c++11 -x c++"])
def test_c_solver_gives_the_runtime_k(slab, tmp_path, compiler):
    directory, arguments, expected_k = slab
    solver = build_with_pkg_config(directory, tmp_path / "slab", *compiler.split(), SOLVERS / "slab.c")
    assert float(run_program(solver, *arguments)) == pytest.approx(expected_k, abs=1e-6)


def test_fortran_solver_gives_the_runtime_k(slab, tmp_path):
    require_programs("cmake", "gfortran", "make")
    directory, arguments, expected_k = slab
    options = "-DCMAKE_Fortran_FLAGS=-O1 -std=f2018 -Wall -Werror -fcheck=bounds"
    run_program("cmake", "-S", SOLVERS, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={directory}", options)
    run_program("cmake", "--build", tmp_path)
    assert float(run_program(tmp_path / "slab", *arguments)) == pytest.approx(expected_k, abs=1e-6)
    process = subprocess.run(
        [tmp_path / "slab", *map(str, arguments), "Xe135", "1"], capture_output=True, text=True
    )
    assert process.returncode == 2 and "unknown entry 'Xe135'" in process.stderr


def test_library_needs_only_the_c_library_and_exports_only_its_interface(exported_directory):
    require_programs("readelf", "nm")
    library_path = exported_directory / "libxsarchive.so"
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", run_program("readelf", "-d", library_path))
    assert needed and all(re.match(r"lib[cm]\.|ld-", name) for name in needed)  # ld is the C library's loader
    declared = set(re.findall(r"(xsa_\w+)\(", (exported_directory / "xsarchive.h").read_text()))
    assert set(run_program("nm", "-D", "--defined-only", "-j", library_path).split()) == declared
    imported = run_program("nm", "-D", "--undefined-only", library_path)
    assert not re.search(r"\b(pthread|f?printf|puts|write|_?exit|abort|Py)", imported)


def test_oldest_processor_runs_and_an_unsupported_one_gives_an_error(tmp_path):
    require_programs("cc")
    library, (oldest, *_) = make_random_library(), list_target_cpus()
    native = load_native(library, tmp_path / "oldest", target_cpu=oldest)
    source = native.compute_source(native.create_material({"fuel": 1}), np.eye(library.groups))
    assert source == pytest.approx(library.read("fuel").scatter[0])
    if (newest := list_target_cpus()[-1]) == resolve_target_cpu(None):
        pytest.skip("this processor supports every target")
    with pytest.raises(NativeError, match=f"compiled for {newest}, which this processor does not support"):
        load_native(library, tmp_path / "newest", target_cpu=newest)


def test_names_stay_text(tmp_path, exported_directory):
    library, names = make_random_library(), ['*/ "%n" $(x) ${y}\n@VERSION@', "Ünï cödé"]
    entries = [library.get_entry(name) for name in ("fuel", "water")]
    renamed = [
        entry._replace(info=replace(entry.info, name=name))
        for entry, name in zip(entries, names, strict=True)
    ]
    native = load_native(library.with_entries(renamed), tmp_path / "out")
    total = native.get_vector("get_total_xs", native.create_material(dict.fromkeys(names, 1.0)))
    assert total == pytest.approx(library.read("fuel").total + library.read("water").total)
    for path in (tmp_path / "out").glob("xsarchive*"):
        assert path.read_bytes() == (exported_directory / path.name).read_bytes()


def test_select_and_legendre_order_limit_the_image(tmp_path, store):
    native = load_native(store, tmp_path / "out", select=["fuel"], legendre_order=0)
    assert native.get_integer("get_entry_count", native.archive) == 1
    assert native.get_integer("get_legendre_order", native.create_material({"fuel": 1}, 300)) == 0


def test_refused_exports_write_nothing(working_directory, monkeypatch):
    require_programs("cc", "false")
    command = ("export", "library.npz", "-o", "out", "--format", "native")
    before = set(working_directory.iterdir())
    assert "do not apply" in run_expecting_error(*command, "--problem", "slab.toml")
    assert "target processor" in run_expecting_error(*command, "--target-cpu", "z80")
    assert "applies to format native" in run_expecting_error(
        "export", "library.npz", "-o", "a.h5", "--target-cpu", "native"
    )
    for linker, cause in (("absent-linker", "was not found"), ("false", "failed to link")):
        monkeypatch.setenv("CC", linker)
        assert cause in run_expecting_error(*command)
    assert set(working_directory.iterdir()) == before
    monkeypatch.delenv("CC")
    Path("out").mkdir()
    Path("out/notes.txt").write_text("keep")
    with pytest.raises(xsarchive.InputError, match="not empty"):
        export_native("library.npz", "out")
    assert list(Path("out").iterdir()) == [Path("out/notes.txt")]


def test_readme_example_runs(slab, tmp_path):
    (example,) = re.findall(
        r"```c\n(.*?)```", (REPOSITORY / "README.md").read_text(encoding="utf-8"), re.DOTALL
    )
    (tmp_path / "example.c").write_text(example)
    (tmp_path / "native").symlink_to(slab[0])
    run_program(
        build_with_pkg_config(slab[0], tmp_path / "example", "cc", tmp_path / "example.c"), cwd=tmp_path
    )


def test_the_directory_records_the_version_and_the_digest_of_its_source(exported_directory, store):
    provenance = json.loads((exported_directory / "provenance.json").read_text())
    assert (provenance["version"], provenance["source_sha256"]) == (xsarchive.__version__, store.sha256)
