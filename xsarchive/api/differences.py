"""Comparison of any two sources.

Differences are relative to the first source, in the norms of `matrix_errors`. Two approximations of the same
original data, within a and b of it, differ by at most (a + b) / (1 - a), which is the default limit.
"""

import os
from collections.abc import Iterator, Sequence
from itertools import product
from math import isclose
from pathlib import Path
from typing import Any

import numpy as np

from xsarchive.api.difference_report import Difference, Mismatch, ValueDifference
from xsarchive.api.entry_errors import (
    BAND_RATE_ROUNDING,
    ReactionDeviation,
    expand_operators,
    iterate_state_deviations,
)
from xsarchive.inputs import SourceLike, as_library, as_source, ensure_list
from xsarchive.provenance import get_version
from xsarchive_formats.archive.portable import compute_source_digest
from xsarchive_formats.archive.reader import NEURAL_MODELS, Archive
from xsarchive_formats.codecs.shared.sections import SHARED_CODECS
from xsarchive_formats.container.sections import ARCHIVE_KIND, StoredSection
from xsarchive_formats.data.axes import SIGMA_ZERO_AXIS, TEMPERATURE_AXIS, StateAxis, format_axis
from xsarchive_formats.data.library import EXTRAS, CrossSections, Library
from xsarchive_formats.data.shielding import INFINITE_DILUTION
from xsarchive_formats.data.source import EntryInfo, describe_group_mismatch
from xsarchive_formats.data.states import AXIS_TOLERANCE, TEMPERATURE_TOLERANCE
from xsarchive_formats.errors import InputError
from xsarchive_formats.support.formatting import Progress, format_names
from xsarchive_formats.support.validation import check_entry_names, check_number

_FLOAT64_ROUNDING = 1e-12  # of a file that is written and read again
_KIND_SUFFIXES = {"row_sums": " row sums", "diagonals": " diagonal"}

IndexPairs = list[tuple[int, int]]


def diff(
    first: SourceLike,
    second: SourceLike,
    *,
    tolerance: float | None = None,
    select: Sequence[str] = (),
    progress: Progress | None = None,
    **reader_options: Any,
) -> Difference:
    """Compare two sources: their entries, and the values at each state and sigma-zero that both have.

    Parameters
    ----------
    first, second : path, Library, Archive or Store
        The cross sections: an archive, a library file or a directory of them, or an open source.
    tolerance : float, optional
        Limit on every relative difference. The default is what the entries' recorded error bounds allow.
    select : sequence of str
        The entries to compare. The default is all of them.
    progress : callable, optional
        Called as `progress(stage, done, total)`.
    **reader_options
        Reader options of `read_library`, such as `rename` and `sigma_zero` (barns). They apply to each source
        that is the path of a library.

    Returns
    -------
    Difference
        A difference does not raise: test its `equal`.
    """
    if tolerance is not None:
        check_number("tolerance", tolerance)
    if reader_options and not (_is_library_path(first) or _is_library_path(second)):
        raise InputError(f"{', '.join(reader_options)} applies to library files, and neither source is one")
    old, new = (
        as_library(source, **reader_options) if _is_library_path(source) else as_source(source)
        for source in (first, second)
    )
    all_names = {**old.entries, **new.entries}
    names = list(dict.fromkeys(ensure_list(select))) or list(all_names)
    check_entry_names(names, all_names)
    common = [name for name in names if name in old.entries and name in new.entries]
    mismatches = [Mismatch(None, text) for text in _iterate_source_mismatches(old, new)]
    notes = ["only one source has group edges"] * ((old.edges is None) != (new.edges is None))
    if any(
        len(old.entries[name].temperatures) > 2
        and old.entries[name].is_always_linear != new.entries[name].is_always_linear
        for name in common
    ):
        notes.append("only the archive of format version 1 is interpolated linearly between temperatures")
    values: list[ValueDifference] = []
    for done, name in enumerate(common if old.groups == new.groups else (), start=1):
        if not _has_same_stored_entry(old, new, name):
            comparison = _EntryComparison(old, new, name, tolerance)
            comparison.compare_states()
            values += comparison.worst_values.values()
            mismatches += [Mismatch(name, text) for text in comparison.mismatches]
        if progress:
            progress("comparing entries", done, len(common))
    return Difference(
        tuple(name for name in names if name not in old.entries),
        tuple(name for name in names if name not in new.entries),
        len(common),
        tuple(mismatches),
        tuple(sorted(values, key=lambda row: (not row.exceeds_limit, -row.relative_difference))),
        tuple(notes),
        {
            "version": get_version(),
            "first_sha256": compute_source_digest(old),
            "second_sha256": compute_source_digest(new),
        },
    )


def _is_library_path(source: SourceLike) -> bool:
    if not isinstance(source, str | os.PathLike):
        return False
    path = Path(source)
    return not (path.suffix.lower() == ".djx" or (path.is_file() and ARCHIVE_KIND.matches_file(path)))


def _iterate_source_mismatches(first: Library | Archive, second: Library | Archive) -> Iterator[str]:
    if difference := describe_group_mismatch(first.groups, first.edges, second.groups, second.edges):
        consequence = "no values are compared" if first.groups != second.groups else "groups match by number"
        yield f"different group structures: {difference}; {consequence}"
    first_networks, second_networks = (
        {section.name: _read_content(section) for section in source.get_sections("network")}
        if isinstance(source, Archive)
        else {}
        for source in (first, second)
    )
    if first_networks != second_networks:
        yield "the networks are not the same, and of their P0 and fission matrices only row sums are compared"


def _has_same_stored_entry(first: Library | Archive, second: Library | Archive, name: str) -> bool:
    """Test whether both are archives with the same bytes for `name`, so that it need not be decoded."""
    if not (isinstance(first, Archive) and isinstance(second, Archive)):
        return False
    section, other = first.get_entry_section(name), second.get_entry_section(name)
    return section.meta["codec"] not in SHARED_CODECS and _read_content(section) == _read_content(other)


def _read_content(section: StoredSection) -> tuple[dict[str, Any], bytes, bytes]:
    meta = {key: value for key, value in section.meta.items() if key not in ("record", "tolerance")}
    return meta, section.directory, section.copy_packed(section.name).payload


class _EntryComparison:
    """The mismatches and the worst values of the entry `name`, which both sources have."""

    def __init__(
        self, first: Library | Archive, second: Library | Archive, name: str, tolerance: float | None
    ) -> None:
        self._sources, self._name, self._tolerance = (first, second), name, tolerance
        self._infos = first.entries[name], second.entries[name]
        self.mismatches: dict[str, None] = {}
        self.worst_values: dict[str, ValueDifference] = {}

    def compare_states(self) -> None:
        """Fill `mismatches` and `worst_values`, with one state of each source in memory at a time."""
        column_pairs = self._match_axes(*map(_get_sigma_zero_axis, self._infos))
        for first_index, second_index in self._match_states():
            (first, first_neural), (second, second_neural) = (
                _read_state(source, self._name, index)
                for source, index in zip(self._sources, (first_index, second_index), strict=True)
            )
            self._compare_contents(first, second, "first")
            self._compare_contents(second, first, "second")
            for item in iterate_state_deviations(first, second, column_pairs, first_neural | second_neural):
                self._update_worst_value(item, first_index)

    def _match_states(self) -> IndexPairs:
        grids = [{axis.name.casefold(): axis for axis in info.grid} for info in self._infos]
        pairs = {key: self._match_axes(grids[0].get(key), grids[1].get(key)) for key in grids[0] | grids[1]}

        def get_state_index(side: int, point: dict[str, tuple[int, int]]) -> int:
            index = 0
            for key, axis in grids[side].items():
                index = index * len(axis.values) + point[key][side]
            return index

        points = (dict(zip(pairs, point, strict=True)) for point in product(*pairs.values()))
        return [(get_state_index(0, point), get_state_index(1, point)) for point in points]

    def _match_axes(self, first: StateAxis | None, second: StateAxis | None) -> IndexPairs:
        """Return the indices of the common values. An absent axis matches a single value, or column 0."""
        if first is None or second is None:
            if (axis := first or second) is None or len(axis.values) == 1:
                return [(0, 0)]
            pairs = [(0, 0)] * (axis.name == SIGMA_ZERO_AXIS)
            text = f"only the {'first' if first else 'second'} is tabulated over {format_axis(axis)}"
        else:
            pairs = _match_values(first, second)
            if len(pairs) == len(first.values) == len(second.values):
                return pairs
            text = f"the first has {format_axis(first)}; the second has {format_axis(second)}"
        self.mismatches[f"{text}; {len(pairs) or 'none'} compared"] = None
        return pairs

    def _compare_contents(self, data: CrossSections, other: CrossSections, label: str) -> None:
        """Record the non-zero arrays of `data`, from the source `label`, that `other` lacks."""
        order = len(other.scatter) - 1
        arrays = {
            **{name: array for name, array in data.extras.items() if name not in other.extras},
            f"moments above P{order}": data.scatter[order + 1 :],
            "nu_fission": data.get_production() * (other.nu_fission is None),
        }
        if names := [name for name, array in arrays.items() if array.any()]:
            self.mismatches[f"only the {label} has {format_names(names)}"] = None
        for name, array in data.extras.items() if label == "first" else ():
            if (shape := other.extras.get(name, array).shape) != array.shape:
                self.mismatches[f"{name} has the shapes {array.shape} and {shape}"] = None

    def _update_worst_value(self, item: ReactionDeviation, state_index: int) -> None:
        deviation, info = item.deviation, self._infos[0]
        reaction = item.reaction + _KIND_SUFFIXES.get(deviation.kind, "")
        positions = np.flatnonzero(deviation.difference)
        if not len(positions) or np.isinf(deviation.difference.flat[positions[0]]):  # different shapes
            return
        changes, scales = abs(deviation.difference.take(positions)), deviation.scale.take(positions)
        with np.errstate(over="ignore"):
            ratios = changes / np.where(scales > 0, scales, changes)  # 1 where the first is zero
        worst, previous = ratios.argmax(), self.worst_values.get(reaction)
        if previous is not None and previous.relative_difference >= ratios[worst]:
            return
        index = np.unravel_index(positions[worst], deviation.difference.shape)
        axes = "[from, to]" if deviation.is_matrix else EXTRAS.get(reaction, "[group]")
        numbers = {axis: int(i) + 1 for axis, i in zip(axes[1:-1].split(", "), index, strict=False)}
        state = info.get_coordinates(state_index)
        if len(info.sigma_zeros) > 1:
            state[SIGMA_ZERO_AXIS] = info.sigma_zeros[item.column]
        group = numbers.get("group") or numbers.get("from") or numbers.get("to")
        self.worst_values[reaction] = ValueDifference(
            self._name,
            reaction,
            float(ratios[worst]),
            self._get_limit(deviation.is_matrix),
            state,
            group,
            numbers.get("to") if deviation.is_matrix else None,
            numbers.get("family"),
            float(deviation.reference[index]),
            float(deviation.reference[index] + deviation.difference[index]),
        )

    def _get_limit(self, is_matrix: bool) -> float:
        if self._tolerance is not None:
            return self._tolerance
        first, second = (
            info.record.error_bound
            if is_matrix
            else info.record.vector_error_bound + BAND_RATE_ROUNDING * (source.model in NEURAL_MODELS)
            for source, info in zip(self._sources, self._infos, strict=True)
        )
        return (first + second) / max(1 - first, 0.01) + _FLOAT64_ROUNDING


def _read_state(source: Library | Archive, name: str, state: int) -> tuple[CrossSections, set[str]]:
    """Return one state, and the operators whose P0 elements a network predicts."""
    if isinstance(source, Library):
        return source.read(name, state), set()
    stored = source.load_operators(name, state, source.entries[name].order)
    return expand_operators(stored), set(stored.band_rates)


def _get_sigma_zero_axis(info: EntryInfo) -> StateAxis | None:
    return StateAxis(SIGMA_ZERO_AXIS, info.sigma_zeros) if info.sigma_zeros else None


def _match_values(first: StateAxis, second: StateAxis) -> IndexPairs:
    """Pair each value of `first` with the nearest of `second`, if a solve would treat them as the same."""
    ceiling = INFINITE_DILUTION if first.name == SIGMA_ZERO_AXIS else np.inf
    margin = TEMPERATURE_TOLERANCE if first.name == TEMPERATURE_AXIS else 0.0
    candidates, pairs = np.minimum(second.values, ceiling), []
    exact_indices = {value: index for index, value in enumerate(second.values)}
    for index, value in enumerate(first.values):
        if (nearest := exact_indices.get(value)) is None:
            nearest = int(abs(candidates - min(value, ceiling)).argmin())
        if isclose(min(value, ceiling), candidates[nearest], rel_tol=AXIS_TOLERANCE, abs_tol=margin):
            pairs.append((index, nearest))
    return pairs
