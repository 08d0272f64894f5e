"""Assembly of the collapsed cases into a library, whose entries are tabulated over the study's parameters."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from xsarchive.few_group.case import CaseCollapser, CollapsedCase, CollapsedEntry
from xsarchive.studies.design import StudyDesign, find_independent_columns
from xsarchive.studies.parameters import Parameter
from xsarchive_formats import limits
from xsarchive_formats.data.axes import TEMPERATURE_AXIS, StateAxis, arrange_points
from xsarchive_formats.data.delayed import DelayedData, mix_families
from xsarchive_formats.data.library import CrossSections, Entry, Library
from xsarchive_formats.data.record import DEFERRED_DEFECTS, MACROSCOPIC, EntryRecord, Origin
from xsarchive_formats.support.validation import prefix_errors
from xsarchive_formats.writers.common import collapse_fission_matrix
from xsarchive_runtime.materials.store import Store

_MAX_AXIS_NAME_LENGTH = 64
_MAX_CASE_NOTES = 5  # distinct notes of the solves, which may differ in every case
_SPECTRUM_TOLERANCE = 1e-6  # of a group's production: a matrix this close to rank one has a single spectrum
_ABSENT_FAMILY_WEIGHT = 1e-40
# These do not vanish with the densities, so a case that lacks one takes that of another case.
_INTENSIVE_EXTRAS = ("inverse_velocity", "chi_prompt", "chi_delayed", "decay_rate", "atomic_weight_ratio")


class StatePoints(NamedTuple):
    """The axes of a state table, and the coordinates of each case, of shape (case, axis)."""

    axis_names: Sequence[str] = ()
    points: np.ndarray = np.empty((1, 0))
    notes: Sequence[str] = ()

    @property
    def axes(self) -> list[StateAxis]:
        """The distinct coordinates on each axis."""
        columns = zip(self.axis_names, self.points.T, strict=True)
        return [StateAxis(name, tuple(np.unique(column).tolist())) for name, column in columns]

    def arrange_values(self, values: Sequence[Any]) -> np.ndarray:
        """Return `values`, one for each case, with a leading dimension for each axis. None becomes NaN."""
        array = np.array(values, np.float64)
        order = np.lexsort([np.zeros(len(array)), *self.points.T[::-1]])
        return array[order].reshape([*(len(axis.values) for axis in self.axes), *array.shape[1:]])


def find_state_points(design: StudyDesign, parameters: Sequence[Parameter]) -> StatePoints:
    """Return the cases of `design`, batch by batch, as a grid. Raise `InputError` if they do not fill one."""
    limits.check_limit("the number of states", int(np.prod(design.shape)), limits.MAX_STATES)
    cases = np.concatenate([design.get_cases(batch) for batch in design.iterate_batches()])
    independent = find_independent_columns(list(cases.T))
    columns = [index for index, column in enumerate(cases.T) if index in independent or not np.ptp(column)]
    axis_names = [parameters[index].label[:_MAX_AXIS_NAME_LENGTH] for index in columns]
    with prefix_errors("the cases cannot be a state table"):
        limits.check_limit("the number of axes", len(axis_names), limits.MAX_AXES)
        arrange_points(axis_names, cases[:, columns].tolist())
    notes = [
        f"{parameter.name} is not an axis, since an earlier column of the cases determines it"
        for index, parameter in enumerate(parameters)
        if index not in columns
    ]
    return StatePoints(axis_names, cases[:, columns], notes)


def build_library(
    store: Store,
    collapser: CaseCollapser,
    cases: Sequence[CollapsedCase],
    grid: StatePoints,
    origins: Sequence[Origin],
    single_spectrum: bool,
) -> Library:
    """Tabulate the entries of `cases` over `grid`, each with the combined record of its source entries.

    Parameters
    ----------
    store : Store
        The fine-group cross sections.
    collapser : CaseCollapser
        The function that returned `cases`.
    cases : sequence of CollapsedCase
        One for each of `grid.points`.
    grid : StatePoints
    origins : sequence of Origin
        The source, the problem and any further input.
    single_spectrum : bool
        Whether to reduce fission to one spectrum even if that depends on the incident group.

    Returns
    -------
    Library
    """
    groups, entries = collapser.groups, []
    for name in cases[0].entries:
        states = [case.entries[name] for case in cases]
        entry, entry_notes = _build_entry(name, states, grid, single_spectrum)
        used_names = dict.fromkeys(used for state in states for used in state.source_entries)
        record = EntryRecord.from_mixture(store.get_entry_info(used).record for used in used_names)
        if not collapser.by_entry:
            # The solves have shown that the deferred defects do not affect the mixture.
            record = record.accept_defects(DEFERRED_DEFECTS).remove_units_notes()
            entry_notes.insert(0, MACROSCOPIC)
        inherited_notes = (f"in the source: {note}" for note in record.notes)
        record = replace(record, sources=(*record.sources, *origins), notes=(*entry_notes, *inherited_notes))
        entries.append(entry._replace(info=replace(entry.info, record=record)))
    case_notes = list(dict.fromkeys(note for case in cases for note in case.notes))
    if (omitted_count := len(case_notes) - _MAX_CASE_NOTES) > 0:
        case_notes[_MAX_CASE_NOTES:] = [f"{omitted_count:,} further notes of the solves are omitted"]
    notes = [
        f"collapsed from {store.groups} to {groups.group_count} groups, with the flux of {origins[1].name}",
        *groups.notes,
        *grid.notes,
        *case_notes,
    ]
    library = Library(groups.group_count, groups.edges, entries, [origins[0]._asdict()], notes)
    return library if collapser.legendre_order is None else library.truncate_moments(collapser.legendre_order)


def _build_entry(
    name: str, cases: Sequence[CollapsedEntry], grid: StatePoints, single_spectrum: bool
) -> tuple[Entry, list[str]]:
    """Return one entry, with the same extras and form of fission in every state, and notes on it."""
    states = _align_families(cases)
    examples = {key: values for state in states for key, values in state.extras.items()}
    incomplete = frozenset().union(*(case.constants.incomplete_extras for case in cases))
    defaults = {
        key: values if key in _INTENSIVE_EXTRAS else np.zeros_like(values)
        for key, values in examples.items()
        if key not in incomplete
    }
    states = [
        replace(state, extras={key: state.extras.get(key, default) for key, default in defaults.items()})
        for state in states
    ]
    notes = list(dict.fromkeys(note for case in cases for note in case.constants.notes))
    if omitted := sorted(incomplete & frozenset().union(*(case.constants.stated_extras for case in cases))):
        notes.append(f"omitted, as some of its entries lack them: {', '.join(omitted)}")
    reduced = [_reduce_fission(state, case.flux) for state, case in zip(states, cases, strict=True)]
    is_exact = all(map(_has_same_fission, states, reduced))
    if single_spectrum and not is_exact:
        notes.append("the fission matrix is reduced to one spectrum, weighted by the flux")
    axis_names, points = list(grid.axis_names), grid.points.tolist()
    temperature, *other_temperatures = {case.temperature for case in cases}
    if temperature is not None and not other_temperatures and TEMPERATURE_AXIS not in axis_names:
        axis_names, points = [*axis_names, TEMPERATURE_AXIS], [[*point, temperature] for point in points]
    return Entry.from_points(
        name, reduced if single_spectrum or is_exact else states, axis_names, points
    ), notes


def _align_families(cases: Sequence[CollapsedEntry]) -> list[CrossSections]:
    """Return the data of `cases` with the same delayed families, although their compositions may differ."""
    states = [case.constants.data for case in cases]
    families = list(map(DelayedData.from_cross_sections, states))
    by_composition = {case.source_entries: own for case, own in zip(cases, families, strict=True) if own}
    if len(by_composition) < 2:
        return states
    all_families = [(_ABSENT_FAMILY_WEIGHT, delayed) for delayed in by_composition.values()]
    aligned = []
    for state, own in zip(states, families, strict=True):
        if own is not None:
            extras = {key: values for key, values in state.extras.items() if key != "decay_rate"}
            state = replace(state, extras=extras | mix_families([*all_families, (1, own)]).to_extras())
        aligned.append(state)
    return aligned


def _reduce_fission(state: CrossSections, flux: np.ndarray) -> CrossSections:
    if state.nu_fission is None:
        return state
    production, chi = collapse_fission_matrix(state.nu_fission, flux)
    return replace(state, nu_fission=production, chi=chi)


def _has_same_fission(state: CrossSections, reduced: CrossSections) -> bool:
    if state.nu_fission is None:
        return True
    errors = abs(state.nu_fission - reduced.get_fission_matrix()).sum(axis=1)
    return bool((errors <= _SPECTRUM_TOLERANCE * abs(state.get_production())).all())
