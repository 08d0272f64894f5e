"""Mixing of library entries into macroscopic cross sections.

    Sigma = sum_e N_e sum_s w_es sigma_es

N_e is the density of entry e, sigma_es its cross section in state s, and w_es the interpolation weight of
`compute_state_weights`. Extras that are not additive are averaged: inverse velocity by density, and the
prompt spectrum by fission production. Delayed families are mixed by `mix_families`.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from xsarchive_formats.data.axes import State
from xsarchive_formats.data.balance import IMBALANCE_EXTRA, compute_imbalance
from xsarchive_formats.data.delayed import DelayedData, get_group_vector, mix_families
from xsarchive_formats.data.library import EXTRAS, CrossSections, Entry, Library
from xsarchive_formats.data.moments import describe_missing_moments
from xsarchive_formats.data.record import MACROSCOPIC, EntryRecord
from xsarchive_formats.data.source import EntryInfo
from xsarchive_formats.data.states import check_state_names, compute_state_weights
from xsarchive_formats.support.formatting import format_names

FISSION_EXTRAS = ("fission", "kappa_fission", "prompt_nu_fission")
_NON_ADDITIVE_EXTRAS = ("inverse_velocity", "chi_prompt")
ADDITIVE_EXTRAS = [
    name for name, axes in EXTRAS.items() if axes == "[group]" and name not in _NON_ADDITIVE_EXTRAS
]

WeightedStates = list[tuple[float, CrossSections]]


def compute_entry_weights(
    entries: Mapping[str, EntryInfo],
    composition: Mapping[str, float],
    temperature: float | None,
    state: State | None = None,
) -> list[tuple[str, int, float]]:
    """Expand a composition into stored states, interpolating each entry on its grid.

    Parameters
    ----------
    entries : mapping of str to EntryInfo
        Must contain every name that has a positive density in `composition`.
    composition : mapping of str to float
        Density of each entry: atoms/(b cm) for microscopic data, a multiplier for macroscopic data.
    temperature : float or None
        Temperature in K. None is valid only for entries with at most one.
    state : mapping of str to float, optional
        The coordinates on the other axes. Each must be an axis of at least one entry of `composition`.

    Returns
    -------
    list of (str, int, float)
        Entry name, state index, and density times interpolation weight, in the order of
        `composition`. Entries with zero density are omitted.
    """
    check_state_names((entries[name] for name in composition if name in entries), state)
    return [
        (name, index, float(density) * weight)
        for name, density in composition.items()
        if density > 0
        for index, weight in compute_state_weights(entries[name], temperature, state)
    ]


def mix_library(
    library: Library,
    mixtures: Mapping[str, tuple[Mapping[str, float], float | None, State | None]],
    notes: dict[str, None],
) -> Library:
    """Build a library with one macroscopic entry per mixture. Entries are mixed when they are read.

    Parameters
    ----------
    library : Library
    mixtures : mapping of str to (mapping, float or None, mapping or None)
        The composition, temperature (K) and state of each mixture, as in `compute_entry_weights`.
    notes : dict
        An ordered set. Reading an entry adds a message that names any extras that could not be mixed.

    Returns
    -------
    Library
    """
    entries = []
    for name, (composition, temperature, state) in mixtures.items():
        infos = [library.get_entry(component).info for component in composition]
        entry_weights = compute_entry_weights(library.entries, composition, temperature, state)
        temperature_grids = {info.temperatures for info in infos if info.temperatures}
        default_temperatures = temperature_grids.pop()[:1] if len(temperature_grids) == 1 else ()
        order = max((info.order for info in infos), default=0)
        is_single_entry = list(composition.values()) == [1]
        record = _combine_records([info for info in infos if composition[info.name] > 0], order)
        if not is_single_entry:
            record = replace(record, notes=(MACROSCOPIC, *record.remove_units_notes().notes))
        info = EntryInfo(
            name,
            default_temperatures if temperature is None else (float(temperature),),
            order,
            any(library.entries[component].fissile for component, _, _ in entry_weights),
            record=record,
        )
        entries.append(
            Entry(info, partial(_mix_cross_sections, library, info, entry_weights, is_single_entry, notes))
        )
    return library.with_entries(entries)


def _combine_records(infos: list[EntryInfo], order: int) -> EntryRecord:
    record = EntryRecord.from_mixture(info.record for info in infos)
    padded = [info for info in infos if info.order < order]
    notes = (f"{info.name}: {note}" for info in padded for note in describe_missing_moments(info, order))
    return replace(record, notes=(*record.notes, *notes))


def _remove_negative_transfers(scatter: np.ndarray, is_signed: np.ndarray) -> float:
    """Zero the transfers that only a negative interpolation weight made negative.

    Each row is then scaled by a + b g, to restore its P0 sum and its mean outgoing group index g.

    `scatter`, of shape (l, from, to), is modified in place. `is_signed`, of shape (from, to), marks the
    elements that are negative in the source. Return the largest fraction of a row that was negative.
    """
    is_removed, max_fraction = (scatter[0] < 0) & ~is_signed, 0.0
    group_indices = np.arange(scatter.shape[2])
    for row in np.flatnonzero(is_removed.any(axis=1)):
        removed = scatter[0, row] * is_removed[row]
        scatter[:, row, is_removed[row]] = 0
        if (row_sum := scatter[0, row].sum()) > 0:
            offsets = group_indices - scatter[0, row] @ group_indices / row_sum
            variance = scatter[0, row] @ offsets**2
            slope = removed @ offsets / variance if variance > 1e-9 * row_sum else 0.0
            factors = (1 + removed.sum() / row_sum + slope * offsets).clip(0)
            scatter[:, row] *= factors * (row_sum + removed.sum()) / (scatter[0, row] @ factors or 1.0)
            max_fraction = max(max_fraction, -removed.sum() / row_sum)
    return float(max_fraction)


def _mix_cross_sections(
    library: Library,
    info: EntryInfo,
    entry_weights: list[tuple[str, int, float]],
    is_single_entry: bool,
    notes: dict[str, None],
    state: int,
) -> CrossSections:
    total, scatter = np.zeros(library.groups), np.zeros((info.order + 1, library.groups, library.groups))
    components: WeightedStates = []
    imbalance = np.zeros(library.groups)
    is_signed = np.zeros(scatter.shape[1:], bool)
    for name, index, weight in entry_weights:
        data = library.read(name, index)
        is_signed |= data.scatter[0] < 0
        total += weight * data.total
        scatter[: len(data.scatter)] += weight * data.scatter
        imbalance += weight * compute_imbalance(data.total, data.scatter[0].sum(axis=1), data.extras)
        components.append(
            (weight, CrossSections(data.total, np.empty(0), data.nu_fission, data.chi, data.extras))
        )
    if any(weight < 0 for weight, _ in components) and (
        moved := _remove_negative_transfers(scatter, is_signed)
    ):
        notes[
            f"{info.name}: transfers that interpolation in temperature made negative are written as zero, "
            f"which moves up to {100 * moved:.2g}% of a group's scattering"
        ] = None
    fissile = [(weight, data) for weight, data in components if data.nu_fission is not None]
    extras = _interpolate_extras(components) if is_single_entry else _mix_extras(components, fissile)
    if imbalance.any():  # stored, since dilution could bring it below the noise limit
        extras[IMBALANCE_EXTRA] = imbalance
    if "delayed_nu_fission" in extras and not all(
        DelayedData.from_cross_sections(data) for _, data in fissile
    ):
        notes[f"{info.name}: the delayed families omit the fissile entries that have no delayed data"] = None
    available_extras = {key for _, data in components for key in data.extras} - {"atomic_weight_ratio"}
    if omitted_extras := sorted(available_extras - extras.keys()):
        notes[
            f"{info.name}: not mixed, as some entries lack them or they may not be additive: "
            f"{format_names(omitted_extras)}"
        ] = None
    if not fissile:
        return CrossSections(total, scatter, extras=extras)
    chi = fissile[0][1].chi
    if chi is not None and all(data.chi is not None and np.array_equal(data.chi, chi) for _, data in fissile):
        return CrossSections(
            total, scatter, _compute_weighted_sum([(w, d.nu_fission) for w, d in fissile]), chi, extras
        )
    return CrossSections(
        total, scatter, _compute_weighted_sum([(w, d.get_fission_matrix()) for w, d in fissile]), None, extras
    )


def _compute_weighted_sum(terms: list[tuple[float, np.ndarray | None]]) -> np.ndarray | None:
    """Sum weight times array; None if any array is None or the shapes differ."""
    products = [weight * array for weight, array in terms if array is not None]
    is_complete = len(products) == len(terms) and len({array.shape for array in products}) == 1
    return sum(products[1:], products[0]) if is_complete else None


def _interpolate_extras(components: WeightedStates) -> dict[str, np.ndarray]:
    """Interpolate all extras of a single entry between its states."""
    sums = {
        name: _compute_weighted_sum([(w, data.extras.get(name)) for w, data in components])
        for name in components[0][1].extras
    }
    return {name: array for name, array in sums.items() if array is not None}


def _mix_extras(components: WeightedStates, fissile: WeightedStates) -> dict[str, np.ndarray]:
    sums = {
        name: _compute_weighted_sum(
            [
                (weight, get_group_vector(data, name))
                for weight, data in (fissile if name in FISSION_EXTRAS else components)
            ]
        )
        for name in ADDITIVE_EXTRAS
    }
    inverse_velocities = [
        (w, get_group_vector(data, "inverse_velocity"))
        for w, data in components
        if "inverse_velocity" in data.extras
    ]
    sums["inverse_velocity"] = _compute_weighted_mean(inverse_velocities)
    sums["chi_prompt"] = _compute_weighted_mean(
        [(w * data.get_production().sum(), get_group_vector(data, "chi_prompt")) for w, data in fissile]
    )
    families = [
        (weight, delayed) for weight, data in fissile if (delayed := DelayedData.from_cross_sections(data))
    ]
    if families:
        sums |= mix_families(families).to_extras()
    return {name: array for name, array in sums.items() if array is not None}


def _compute_weighted_mean(terms: list[tuple[float, np.ndarray | None]]) -> np.ndarray | None:
    total_weight = sum(weight for weight, _ in terms)
    return (
        _compute_weighted_sum([(weight / total_weight, array) for weight, array in terms])
        if total_weight > 0
        else None
    )
