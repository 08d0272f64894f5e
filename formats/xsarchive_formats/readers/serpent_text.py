"""Line-by-line parsers of Serpent's results (_res.m) and branch (.coe) files."""

import io
import re
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np

from xsarchive_formats import limits
from xsarchive_formats.errors import InputError
from xsarchive_formats.readers.group_constants import parse_numbers

MAX_LINE_CHARACTERS = 64 << 20
MAX_CASES = 1_000_000  # universes times branches times burnup steps

_GROUP_CONSTANT = re.compile(r"INF_(TOT|ABS|FISS|NSF|KAPPA|INVV|TRANSPXS|CHI[TD]|SP?[0-7])|BETA_EFF|LAMBDA")
_EXACT_VALUES = ("BURNUP", "BURN_DAYS", "COEF_IDX", "COEF_BRANCH", "MACRO_E")  # they have no error column
_ASSIGNMENT = re.compile(r"(\w+)\s*\(idx,\s*(?:1|\[1:\s*(\d{1,12})\])\)\s*=(.*);")
_COMPLETE_NUMBER = re.compile(r"\S+E[+-]\d\d|0")


class Case(NamedTuple):
    """One universe in one branch at one burnup step."""

    universe: str
    branch: tuple[str, ...]  # one name for each dimension of the branch matrix
    depletion: dict[str, float]  # "burnup" in MWd/kg and "days", where the file has them
    arrays: dict[str, np.ndarray]  # mean values, by Serpent's names


def _iterate_lines(stream: BinaryIO) -> Iterator[tuple[int, str]]:
    """Yield the number and the text of each line that is not blank."""
    text, number = io.TextIOWrapper(stream, "utf-8-sig", "replace"), 0
    while line := text.readline(MAX_LINE_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_LINE_CHARACTERS:
            limits.check_limit(f"the length of line {number}", len(line), MAX_LINE_CHARACTERS)
        if not line.isspace():
            yield number, line


def parse_results(stream: BinaryIO) -> list[Case]:
    """Parse a _res.m file, in which each increment of `idx` starts a case."""
    cases: list[Case] = []
    arrays: dict[str, np.ndarray] = {}
    names: set[str] = set()
    universe, line, first_line_number = "", "", 0

    def finish_case() -> None:
        if "GC_UNIVERSE_NAME" not in names and not cases:
            raise InputError(
                "it is a Serpent results file that is truncated or has no group constants (set gcu)"
            )
        # Serpent prints the delayed neutron parameters after the group constants.
        required = ["GC_UNIVERSE_NAME", "MACRO_E", "INF_SP7", *["LAMBDA"] * ("ADJ_MEULEKAMP_LAMBDA" in names)]
        if missing := [name for name in required if name not in names]:
            raise InputError(
                f"the results from line {first_line_number} have no {missing[0]}: the file is truncated"
            )
        scalars = {name: float(array[0]) for name, array in arrays.items() if len(array)}
        depletion = {
            axis: scalars[name]
            for axis, name in (("burnup", "BURNUP"), ("days", "BURN_DAYS"))
            if name in scalars
        }
        branch = (f"branch{scalars['COEF_BRANCH']:g}",) if "COEF_BRANCH" in scalars else ()
        cases.append(Case(universe, branch, depletion, arrays))
        limits.check_limit("the number of cases", len(cases), MAX_CASES)

    for number, padded in _iterate_lines(stream):
        line = padded.strip()
        if match := _ASSIGNMENT.fullmatch(line):
            name, count, text = match.groups()
            if name in names and (name in arrays or name == "GC_UNIVERSE_NAME"):
                raise InputError(f"line {number}: {name} is given twice for one value of idx")
            names.add(name)
            if name == "GC_UNIVERSE_NAME":
                universe = text.strip().strip("'").strip()
            elif name in _EXACT_VALUES or _GROUP_CONSTANT.fullmatch(name):
                values = parse_numbers(
                    f"line {number}: {name}", text.strip().removeprefix("[").removesuffix("]")
                )
                if len(values) != int(count or 1):
                    raise InputError(f"line {number}: {name} has {len(values)} values, expected {count or 1}")
                arrays[name] = values if name in _EXACT_VALUES else values[::2].copy()
        elif line.startswith("if") and "exist(" in line:
            if first_line_number:
                finish_case()
            arrays, names, first_line_number = {}, set(), number
        elif not (line.startswith("%") or (line.endswith(";") and "INF_" not in line)):
            raise InputError(f"line {number} is truncated or is not a Serpent result: {line!r:.60}")
    finish_case()
    if line.startswith("%"):
        raise InputError(
            f"it ends with a heading that has no results: the file is truncated after {line!r:.60}"
        )
    _check_results_complete(cases)
    return cases


def _check_results_complete(cases: list[Case]) -> None:
    """Detect a file that ends between two cases, where its counters or its earlier steps show that."""
    runs = cases[-1].arrays.get("COEF_IDX", np.zeros(0))
    if len(runs) == 2 and runs[0] < runs[1]:
        raise InputError(f"it ends at run {runs[0]:g} of {runs[1]:g}: the file is truncated")
    first_universes = list(dict.fromkeys(case.universe for case in cases))
    if cases[-1].universe != first_universes[-1]:
        raise InputError(f"its last step lacks universe {first_universes[-1]}: the file is truncated")


def parse_branches(stream: BinaryIO) -> list[Case]:
    """Parse a .coe file. Each run has four header lines, and then a list of variables for each universe."""
    lines = _iterate_lines(stream)
    cases: list[Case] = []
    column_counts: set[int] = set()  # 2 if each value is followed by its relative error
    run_count, total_run_count, number, line = 0, 1, 0, ""

    def read_fields() -> list[str]:
        nonlocal number, line
        number, line = next(lines, (0, ""))
        if not number:
            raise InputError(f"it is truncated in run {run_count} of {total_run_count}")
        return line.split()

    def check_line(is_valid: bool, expected: str) -> None:
        if not is_valid:
            raise InputError(
                f"line {number} is truncated or invalid: expected {expected}, not {line.strip()!r:.60}"
            )

    def parse_count(fields: list[str], index: int, expected: str) -> int:
        check_line(len(fields) > index and re.fullmatch("[0-9]{1,12}", fields[index]) is not None, expected)
        return int(fields[index])

    def read_variables(variable_count: int) -> dict[str, np.ndarray]:
        arrays = {}
        for _ in range(variable_count):
            fields = read_fields()
            count = parse_count(fields, 1, "a name and a count")
            check_line(len(fields) - 2 in (count, 2 * count), f"{count} values")
            if count:
                column_counts.add((len(fields) - 2) // count)
                check_line(len(column_counts) == 1, "errors for all variables or for none")
            if count and _GROUP_CONSTANT.fullmatch(fields[0]):
                check_line(fields[0] not in arrays, "each variable once")
                means = " ".join(fields[2 :: (len(fields) - 2) // count])
                arrays[fields[0]] = parse_numbers(f"line {number}: {fields[0]}", means)
        return arrays

    while run_count < total_run_count:
        run_count += 1
        fields = read_fields()
        run, total_run_count, _, _, universe_count = (
            parse_count(fields, i, "five counters") for i in range(5)
        )
        check_line(run == run_count, f"run {run_count}")
        fields = read_fields()
        check_line(
            parse_count(fields, 0, "branch names") == len(fields) - 1, "a count and that many branch names"
        )
        branch = tuple(fields[1:])
        read_fields()  # the variables of the branch
        fields = read_fields()
        check_line(len(fields) == 3, "the burnup, the step and the number of steps")
        burnup = float(parse_numbers(f"line {number}", fields[0])[0])
        depletion = {"days": -burnup} if burnup < 0 else {"burnup": abs(burnup)}
        for _ in range(universe_count):
            fields = read_fields()
            arrays = read_variables(parse_count(fields, 1, "a universe and its number of variables"))
            cases.append(Case(fields[0], branch, depletion, arrays))
            limits.check_limit("the number of cases", len(cases), MAX_CASES)
    is_complete = line.endswith("\n") or column_counts == {2} or _COMPLETE_NUMBER.fullmatch(line.split()[-1])
    check_line(bool(is_complete), "a complete number")
    number, line = next(lines, (0, ""))
    check_line(not number, f"the end of the file after run {run_count}")
    return cases
