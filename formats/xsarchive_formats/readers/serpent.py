"""Readers of Serpent's infinite-spectrum group constants, from results (_res.m) and branch (.coe) files."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise, takewhile

import numpy as np

from xsarchive_formats import limits
from xsarchive_formats.data.axes import arrange_points
from xsarchive_formats.data.library import CrossSections, Entry
from xsarchive_formats.data.record import MACROSCOPIC
from xsarchive_formats.errors import InputError, LimitError
from xsarchive_formats.readers.contents import ImportLog, LibraryContents, PendingEntry
from xsarchive_formats.readers.files import LibraryFile, check_size
from xsarchive_formats.readers.group_constants import (
    EV_PER_MEV,
    build_cross_sections,
    build_delayed_extras,
    get_array,
)
from xsarchive_formats.readers.options import ReadOptions
from xsarchive_formats.readers.serpent_text import Case, parse_branches, parse_results
from xsarchive_formats.support.validation import prefix_errors

_EXTRA_NAMES = {
    "INF_ABS": "absorption",
    "INF_FISS": "fission",
    "INF_TRANSPXS": "transport",
    "INF_INVV": "inverse_velocity",
}
_UNBOUNDED_EDGE = 1e30  # MeV; Serpent writes an open top edge as 1e37
_DEFAULT_TOP_EDGE = 20.0  # MeV
_NUMBERED_NAME = re.compile(r"([A-Za-z][A-Za-z_]*?)[_=]?(-?\d{1,15}(?:\.\d{1,15})?)([A-Za-z_%]*)", re.ASCII)

Points = list[dict[str, float]]  # the coordinates of each case


def read_results(file: LibraryFile, options: ReadOptions) -> LibraryContents:
    """Read a _res.m `file`: an entry for each universe and branch, over burnup. `options` is unused."""
    with file.open_stream() as stream:
        cases = parse_results(stream)
    edges, notes = cases[0].arrays["MACRO_E"].copy(), []
    if not all(np.array_equal(case.arrays["MACRO_E"], edges) for case in cases):
        raise InputError("its results have different or invalid group structures (MACRO_E)")
    check_size(len(edges) - 1)
    if edges[0] > _UNBOUNDED_EDGE:
        edges[0] = _DEFAULT_TOP_EDGE if edges[1] < _DEFAULT_TOP_EDGE else 2 * edges[1]
        notes.append(f"the fastest group has no upper edge, and is given one of {edges[0]:g} MeV")
    materials = _list_entries(cases, len(edges) - 1, has_branch_names=False)
    return LibraryContents(len(edges) - 1, edges * EV_PER_MEV, materials, notes)


def read_branches(file: LibraryFile, options: ReadOptions) -> LibraryContents:
    """Read a .coe `file`: an entry for each universe if the branches form a grid. `options` is unused."""
    with file.open_stream() as stream:
        cases = parse_branches(stream)
    group_count = next((len(case.arrays["INF_TOT"]) for case in cases if "INF_TOT" in case.arrays), 0)
    if not group_count:
        raise InputError("it has no INF_TOT: add it and INF_SP0 to Serpent's set coefpara")
    return LibraryContents(group_count, None, _list_entries(cases, group_count, has_branch_names=True))


def _list_entries(cases: Sequence[Case], group_count: int, has_branch_names: bool) -> list[PendingEntry]:
    by_universe = defaultdict(list)
    for case in cases:
        by_universe[case.universe].append(case)
    entries = []
    for universe, universe_cases in by_universe.items():
        for name, members, points, note in _group_cases(universe, universe_cases, has_branch_names):
            entries.append(
                PendingEntry(name, partial(_prepare_entry, name, members, points, note, group_count))
            )
            limits.check_limit("the number of entries", len(entries), limits.MAX_ENTRIES)
    return entries


def _group_cases(
    universe: str, cases: list[Case], has_branch_names: bool
) -> Iterator[tuple[str, list[Case], Points, str]]:
    """Yield the name, cases, coordinates and note of each entry of one universe."""
    by_branch = defaultdict(list)
    for case in cases:
        by_branch[case.branch].append(case)
    if has_branch_names and len(by_branch) > 1:
        coordinates = _parse_branch_names(list(by_branch))
        if coordinates and (points := _find_grid_points(cases, coordinates)):
            axes = " and ".join(coordinates[cases[0].branch])
            yield universe, cases, points, f"the values of {axes} are the numbers in the branch names"
            return
    note = "the branches do not define a grid, so each is an entry of its own" * (len(by_branch) > 1)
    for branch, members in by_branch.items():
        name = "/".join([universe, *branch]) if len(by_branch) > 1 else universe
        if points := _find_grid_points(members, {branch: {}}):
            yield name, members, points, note
        else:
            for step, case in enumerate(members):
                yield f"{name}/step{step}", [case], [{}], "the steps have no distinct burnups or times"


def _parse_branch_names(branches: list[tuple[str, ...]]) -> dict[tuple[str, ...], dict[str, float]] | None:
    """Return the coordinates of each branch, such as fuel = 600 for "fuel600"; None if they are ambiguous.

    The numbers of an axis must be monotonic in the file and, if any has a leading zero, of equal length.
    Otherwise they may have an implied decimal point, as in "rho7", "rho75", "rho8".
    """
    if len(set(map(len, branches))) > 1:
        return None
    coordinates: dict[tuple[str, ...], dict[str, float]] = {branch: {} for branch in branches}
    for position, column in enumerate(zip(*branches, strict=True)):
        names = list(dict.fromkeys(column))
        if len(names) == 1:
            continue
        matches = [match for name in names if (match := _NUMBERED_NAME.fullmatch(name))]
        if len(matches) < len(names) or len({(match[1], match[3]) for match in matches}) > 1:
            return None
        axis, numbers = matches[0][1], [match[2] for match in matches]
        is_padded = any(re.match(r"-?0\d", number) for number in numbers)
        is_monotonic = len({float(a) < float(b) for a, b in pairwise(numbers)}) == 1
        if (
            (is_padded and len(set(map(len, numbers))) > 1)
            or not is_monotonic
            or axis in coordinates[branches[0]]
        ):
            return None
        values = dict(zip(names, map(float, numbers), strict=True))
        for branch in branches:
            coordinates[branch][axis] = values[branch[position]]
    return coordinates


def _find_grid_points(cases: list[Case], coordinates: Mapping[tuple[str, ...], dict[str, float]]) -> Points:
    """Return the points of `cases` with burnup or, failing that, days; none unless they fill a grid."""
    for axis in ("burnup", "days", None):
        # A branch file gives a start of life of 0 days as a burnup of 0.
        known = [
            case.depletion.get(axis or "", 0.0 if case.depletion == {"burnup": 0} else None) for case in cases
        ]
        if axis and (None in known or axis in coordinates[cases[0].branch]):
            continue
        points = [
            coordinates[case.branch] | ({axis: value or 0.0} if axis else {})
            for case, value in zip(cases, known, strict=True)
        ]
        try:
            arrange_points(list(points[0]), [list(point.values()) for point in points])
        except LimitError:
            return []
        except InputError:
            continue
        return points
    return []


def _prepare_entry(
    name: str, cases: list[Case], points: Points, note: str, group_count: int, log: ImportLog
) -> Entry:
    for text in filter(None, (MACROSCOPIC, note)):
        log.add_note(text)

    def read_point(index: int) -> CrossSections:
        case = cases[index]
        labels = (*case.branch, *(f"{axis} {value:g}" for axis, value in case.depletion.items()))
        with prefix_errors(" ".join(labels) or "group constants"):
            return _build_state(case.arrays, group_count, log)

    return Entry.from_reader(name, read_point, list(points[0]), [list(point.values()) for point in points])


def _build_state(arrays: Mapping[str, np.ndarray], group_count: int, log: ImportLog) -> CrossSections:
    total, prefix = get_array(arrays, "INF_TOT", group_count), "INF_SP"
    if "INF_SP0" not in arrays and "INF_S0" in arrays:
        prefix = "INF_S"
        log.add_defect(
            "no-scatter-production", "it has INF_S0 and no INF_SP0, so it lacks the neutrons of (n,xn)"
        )
    names = [f"{prefix}0", *takewhile(arrays.__contains__, (f"{prefix}{order}" for order in range(1, 8)))]
    scatter = np.stack([get_array(arrays, name, group_count, group_count) for name in names])
    vectors = {name: array for name, array in arrays.items() if len(array) == group_count}
    extras = {extra: vectors[name] for name, extra in _EXTRA_NAMES.items() if name in vectors}
    if "INF_NSF" not in arrays and "INF_FISS" not in arrays:
        log.add_defect("no-nu-fission", "it has neither INF_NSF nor INF_FISS, so any fission is missing")
    if "INF_NSF" in vectors and vectors["INF_NSF"].any():
        if vectors.keys() >= {"INF_KAPPA", "INF_FISS"}:
            extras["kappa_fission"] = EV_PER_MEV * vectors["INF_KAPPA"] * vectors["INF_FISS"]
        if "BETA_EFF" in arrays and "INF_CHID" in vectors:
            # Element 0 is the sum or the mean over the families.
            decay = arrays["LAMBDA"][1:] if "LAMBDA" in arrays else None
            extras |= build_delayed_extras(
                vectors["INF_NSF"], arrays["BETA_EFF"][1:, None], vectors["INF_CHID"][None], decay
            )
    if "delayed_nu_fission" in extras:
        log.add_note("the delayed fractions are BETA_EFF, which is already weighted by importance")
    return build_cross_sections(total, scatter, arrays, ("INF_NSF", "INF_CHIT"), extras, log)
