"""The manual's problem files solve, and it lists every field of `Result`."""

import re
import tomllib
from dataclasses import fields

import pytest

from helpers.support import REPOSITORY
from xsarchive import examples
from xsarchive_runtime.materials.store import open_store
from xsarchive_runtime.problem.problem import Problem
from xsarchive_runtime.results.result import Result
from xsarchive_runtime.solver import solve_problem

REFERENCE_DIRECTORY = REPOSITORY / "docs" / "reference"


@pytest.mark.slow
def test_example_problem_files_solve():
    page = (REFERENCE_DIRECTORY / "problem-files.md").read_text(encoding="utf-8")
    files = re.findall(r"```toml\n(.*?)```", page, re.DOTALL)
    for text, library, kind in zip(files, ["pu-618", "uh3-87"], ["slab", "xy"], strict=True):
        result = solve_problem(open_store(examples.library(library)), Problem.from_dict(tomllib.loads(text)))
        assert result.kind == kind
        assert abs(result.balance["imbalance"]) < 1e-5 * result.balance["fission"]


def test_every_result_field_is_documented():
    page = (REFERENCE_DIRECTORY / "results.md").read_text(encoding="utf-8")
    assert [field.name for field in fields(Result) if f"`{field.name}`" not in page] == []
