import ast
import builtins
import tomllib
from pathlib import Path

import pytest

import xsarchive
from helpers.commands import SLAB
from helpers.reference_solver import solve_slab
from tools.support.random_library import make_random_library


def test_the_names_that_type_checkers_see_are_those_that_load():
    tree = ast.parse(Path(xsarchive.__file__).read_text())
    typed_names = {
        alias.asname for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) for alias in node.names
    }
    assert typed_names - {None, "plots"} == set(dir(xsarchive)) - {"__version__"}
    assert all(getattr(xsarchive, name) for name in dir(xsarchive))
    assert not set(xsarchive.__all__) & set(dir(builtins))
    with pytest.raises(AttributeError):
        xsarchive.missing  # noqa: B018


def test_solve_takes_every_form_of_source_and_problem(working_directory):
    library, problem = make_random_library(), xsarchive.Problem.from_dict(tomllib.loads(SLAB))
    k, _ = solve_slab(library, problem, order=1)
    xsarchive.convert(library, "a.djx", model="lossless")
    for source in (
        "a.djx",
        working_directory / "library.npz",
        library,
        xsarchive.Archive("a.djx"),
        xsarchive.open("a.djx"),
    ):
        assert xsarchive.solve(source, problem).k == pytest.approx(k, abs=1e-6)
    for form in ("slab.toml", tomllib.loads(SLAB)):
        assert xsarchive.solve(library, form).k == pytest.approx(k, abs=1e-6)
    with pytest.raises(xsarchive.InputError, match="expected a path, Library, Archive or Store"):
        xsarchive.solve(problem, problem)
    with pytest.raises(xsarchive.InputError, match="expected a problem"):
        xsarchive.solve(library, library)
    with pytest.raises(xsarchive.InputError, match="already open"):
        xsarchive.convert(library, "b.djx", select=["fuel"])


def test_an_open_archive_is_not_overwritten_by_its_own_conversion(working_directory):
    xsarchive.convert("library.npz", "a.djx", model="lossless")
    for opened in (xsarchive.open("a.djx"), xsarchive.Archive("a.djx")):
        with pytest.raises(xsarchive.InputError, match="overwrite the input"):
            xsarchive.convert(opened, "a.djx")


def test_archives_and_results_print_in_a_terminal_and_a_notebook(working_directory):
    footprint = xsarchive.convert("library.npz", "a.djx", rename={"water": "<b>"})
    tree = tomllib.loads(
        SLAB.replace("water =", '"<b>" =').replace('"water"', '"<b>"').replace(".water", '."<b>"')
    )
    store = xsarchive.open("a.djx")
    result = xsarchive.solve(store, tree)
    sweep = xsarchive.sweep(store, tree, "out.zarr", {"<b>.width": [1, 2]}, jobs=1)
    for displayed in (footprint, store, result, sweep):
        assert (
            "<b>" in repr(displayed)
            and "&lt;b&gt;" in displayed._repr_html_()
            and "<b>" not in displayed._repr_html_()
        )
    assert repr(result).startswith(f"k = {result.k:.6f}")
