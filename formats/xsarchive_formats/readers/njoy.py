"""Assembly of NJOY's separate reactions into one entry, shared by the GENDF and MATXS readers.

For source group g, sink group h and Legendre order l, in each state of temperature and sigma-zero,

    S_l[g, h] = sum over the non-redundant reactions MT of S_l,MT[g, h]

In groups with thermal data, the thermal matrices replace the elastic one, and the total of every flux moment
is shifted so that absorption is unchanged:

    sigma_t[g] += sum_h (S_0,thermal[g, h] - S_0,elastic[g, h])
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from xsarchive_formats import limits
from xsarchive_formats.data.library import CrossSections, Entry, validate_spectrum
from xsarchive_formats.data.record import INFINITE_DILUTION_DEFECT, MICROSCOPIC
from xsarchive_formats.data.shielding import INFINITE_DILUTION, MatrixTable
from xsarchive_formats.data.source import EntryInfo
from xsarchive_formats.errors import InputError
from xsarchive_formats.readers.contents import ImportLog
from xsarchive_formats.readers.files import check_size
from xsarchive_formats.readers.njoy_fission import FissionPlan, plan_fission
from xsarchive_formats.readers.njoy_reactions import (
    ABSORPTION,
    DISAPPEARANCE,
    ELASTIC,
    FISSION,
    INELASTIC,
    INVERSE_VELOCITY,
    LEVELS,
    N2N,
    N2N_LEVELS,
    NU_DELAYED,
    NU_PROMPT,
    NU_TOTAL,
    PARTIAL_FISSION,
    SUMMED_MATRICES,
    TOTAL,
    NuclideReactions,
    ReactionTable,
    State,
    TransferMatrix,
)
from xsarchive_formats.readers.options import ReadOptions
from xsarchive_formats.readers.thermal import THERMAL, select_thermal_set
from xsarchive_formats.support.validation import prefix_errors

_MAX_LIGHT_WEIGHT_RATIO = 12.5  # up to carbon, resonances are weak and wider than most groups
_NEUTRON_EMITTING = frozenset({ELASTIC, 11, N2N, 17, *range(22, 26), *range(28, 38), *range(41, 46), *LEVELS})
_OMITTED_VECTORS = frozenset(
    {TOTAL, ELASTIC, 3, INELASTIC, DISAPPEARANCE, NU_TOTAL, NU_DELAYED, NU_PROMPT}.union(
        LEVELS, N2N_LEVELS, PARTIAL_FISSION, THERMAL
    )
)
_EXTRA_NAMES = {
    N2N: "n2n",
    FISSION: "fission",
    ABSORPTION: "absorption",
    102: "capture",
    103: "n_p",
    104: "n_d",
    105: "n_t",
    107: "n_alpha",
    301: "heating",
}


def build_entry(
    name: str, states: Mapping[State, NuclideReactions], options: ReadOptions, log: ImportLog
) -> Entry:
    """Validate a nuclide's reactions and build its entry.

    Parameters
    ----------
    name : str
        Name of the nuclide.
    states : Mapping[State, NuclideReactions]
        The reactions that the file gives for each temperature and sigma-zero, in file order.
    options : ReadOptions
        Reader options.
    log : ImportLog
        Receives the notes and defects of the entry.

    Returns
    -------
    Entry
        An entry that assembles its dense matrices and its self-shielding table on demand, in barns.
    """
    table = ReactionTable(states)
    if TOTAL not in states[table.first_state].vectors:
        raise InputError("it has no total neutron cross section (MF3 MT1, or ntot0)")
    first = table.complete_reactions(table.first_state)
    if ELASTIC not in first.matrices:
        missing = "elastic scattering matrix" if first.matrices else "scattering matrices"
        raise InputError(f"it has no {missing} (MF6), which a transport calculation requires")
    available = sorted({state.sigma_zero for state in states}, reverse=True)
    is_light = 0 < first.extras.get("atomic_weight_ratio", [0])[0] < _MAX_LIGHT_WEIGHT_RATIO
    sigma_zeros = _select_sigma_zeros(name, available, is_light, options, log)
    log.add_note(MICROSCOPIC)
    log.note_dropped(["the weighting flux", "the separate reactions that are summed into the matrices"])
    thermal = select_thermal_set(
        {mt: matrix for reactions in states.values() for mt, matrix in reactions.matrices.items()},
        options,
        log,
    )
    temperatures = _select_temperatures(table, sigma_zeros, thermal, log)
    fission = plan_fission(first, log)
    moment_count = 1
    for temperature in temperatures:
        with prefix_errors(f"at {temperature:g} K"):
            reactions = table.complete_reactions(State(temperature, sigma_zeros[0]))
            scattering = _list_scattering(reactions)
            _check_coverage(reactions, scattering, log)
            moment_count = max(
                moment_count, *(len(reactions.matrices[mt].values) for mt in (*scattering, *thermal))
            )
    for reactions in states.values():
        for mt in (*_list_scattering(reactions), *(fission.matrices if fission else ())):
            if constant := reactions.constants.get(mt):
                validate_spectrum(f"the constant spectrum of MT{mt}", constant.spectrum)
    if sigma_zeros[0] != table.first_state.sigma_zero:
        _note_unshielded_matrices(states[State(temperatures[0], sigma_zeros[0])], log)
    check_size(len(first.vectors[TOTAL]), moment_count, len(temperatures))
    # One column at infinite dilution has the same total for every flux moment.
    has_table = len(sigma_zeros) > 1 or (sigma_zeros[0] < INFINITE_DILUTION and bool(first.higher_totals))
    info = EntryInfo(
        name, tuple(temperatures), moment_count - 1, fission is not None, tuple(sigma_zeros) * has_table
    )
    return Entry(info, _NjoyStateReader(table, info, sigma_zeros, thermal, fission))


def _select_sigma_zeros(
    name: str, available: Sequence[float], is_light: bool, options: ReadOptions, log: ImportLog
) -> list[float]:
    """Return the requested one of the descending `available` sigma-zeros, or by default all of them."""
    limits.check_limit("the number of sigma-zeros", len(available), limits.MAX_SIGMA_ZEROS)
    requested = options.get_sigma_zeros()
    key = name if name in requested else None
    available_text = ", ".join(f"{sigma_zero:g}" for sigma_zero in available)
    if key not in requested and len(available) > 1:
        log.add_note(f"self-shielding is tabulated at sigma-zeros of {available_text} barns")
        return list(available)
    target = requested.get(key, math.inf)
    matches = [
        sigma_zero
        for sigma_zero in available
        if math.isclose(sigma_zero, target, rel_tol=1e-5) or min(sigma_zero, target) >= INFINITE_DILUTION
    ]
    if matches:
        log.sigma_zeros.add(key)
    elif len(available) > 1 or key is not None:
        raise InputError(
            f"it has no data at a sigma-zero of {target:g} barns: "
            f"give --sigma-zero as one of {available_text}"
        )
    selected = (matches or available)[0]
    origin = "the only one in the file" if len(available) == 1 else f"chosen from {available_text}"
    if selected >= INFINITE_DILUTION and is_light and len(available) == 1:
        log.add_note("its only sigma-zero is infinite dilution, which is adequate for a nuclide this light")
    elif selected >= INFINITE_DILUTION:
        log.add_defect(
            INFINITE_DILUTION_DEFECT,
            f"sigma-zero is {selected:g} barns, infinite dilution (no self-shielding), {origin}",
        )
    else:
        log.add_note(f"sigma-zero is {selected:g} barns in every material, {origin}")
    return [selected]


def _select_temperatures(
    table: ReactionTable, sigma_zeros: Sequence[float], thermal: Sequence[int], log: ImportLog
) -> list[float]:
    """Return the ascending temperatures that have the `thermal` set. Each must have all `sigma_zeros`."""
    matrices: dict[float, set[int]] = {state.temperature: set() for state in table.states}
    for state, reactions in table.states.items():
        matrices[state.temperature].update(reactions.matrices)
    temperatures = sorted(temperature for temperature in matrices if matrices[temperature] >= set(thermal))
    if not temperatures:
        raise InputError(f"no temperature has every thermal matrix of {thermal}; --thermal none omits all")
    log.note_dropped(
        [
            f"{temperature:g} K, which lacks the thermal set"
            for temperature in matrices
            if temperature not in temperatures
        ]
    )
    for temperature in temperatures:
        for sigma_zero in sigma_zeros:
            if State(temperature, sigma_zero) not in table.states:
                raise InputError(
                    f"it has no data for a sigma-zero of {sigma_zero:g} barns at {temperature:g} K; "
                    "--sigma-zero selects one that every temperature has"
                )
    first_temperature = table.first_state.temperature
    if any(matrices[first_temperature] - matrices[temperature] for temperature in temperatures):
        log.add_note(
            f"reactions missing at later temperatures are taken from {first_temperature:g} K, "
            "and fission rows follow the fission cross section"
        )
    return temperatures


def _list_scattering(reactions: NuclideReactions) -> list[int]:
    """Return the MT numbers of the non-thermal matrices that sum to the scattering matrix."""
    matrices = reactions.matrices
    redundant = {*SUMMED_MATRICES, *THERMAL, FISSION, *PARTIAL_FISSION}
    redundant |= {INELASTIC} if matrices.keys() & LEVELS else set()
    redundant |= set(N2N_LEVELS) if N2N in matrices else set()
    return [mt for mt in matrices if mt not in redundant]


def _list_missing_matrices(reactions: NuclideReactions, scattering: Sequence[int]) -> list[int]:
    """Return the neutron-emitting reactions that have no matrix. Tapes often omit the minor ones."""
    covered = {*scattering}
    covered |= {*LEVELS} if INELASTIC in scattering else set()
    covered |= {N2N} if covered.intersection(N2N_LEVELS) else set()
    return sorted(mt for mt in _NEUTRON_EMITTING - covered if np.any(reactions.vectors.get(mt, 0)))


def _check_coverage(reactions: NuclideReactions, scattering: Sequence[int], log: ImportLog) -> None:
    if np.any(reactions.vectors.get(INELASTIC, 0)) and {INELASTIC, *LEVELS}.isdisjoint(scattering):
        raise InputError("it has an inelastic cross section but no inelastic matrix (MF6 MT51 to MT91)")
    if missing := _list_missing_matrices(reactions, scattering):
        names = ", ".join(f"MT{mt}" for mt in missing)
        log.add_note(
            f"there is a cross section but no matrix for {names}: those neutrons count as absorbed, "
            "and a solve is refused if they are worth over 100 pcm"
        )


def _note_unshielded_matrices(reactions: NuclideReactions, log: ImportLog) -> None:
    """Note the inelastic reactions of a selected column whose matrices are at another sigma-zero."""
    for mt in sorted((reactions.vectors.keys() - reactions.matrices.keys()) & {*LEVELS}):
        log.add_note(
            f"MT{mt} is self-shielded but the tape's matrix for it is not, which raises k; "
            "without --sigma-zero, a solve corrects the balance"
        )


@dataclass(frozen=True, eq=False)
class _NjoyStateReader:
    table: ReactionTable
    info: EntryInfo
    sigma_zeros: Sequence[float]
    thermal: Sequence[int]
    fission: FissionPlan | None

    def __call__(self, state_index: int) -> CrossSections:
        temperature = self.info.temperatures[state_index]
        columns = [self.table.complete_reactions(State(temperature, value)) for value in self.sigma_zeros]
        base = columns[0]
        group_count, scattering = len(base.vectors[TOTAL]), _list_scattering(base)
        flux_moment_count = 1 + max(len(reactions.higher_totals) for reactions in columns)
        totals = np.empty((len(columns), flux_moment_count, group_count))
        for reactions, total in zip(columns, totals, strict=True):
            total[:] = reactions.vectors[TOTAL]
            for moment, values in enumerate(reactions.higher_totals, 1):
                total[moment:] = values
            total += _replace_thermal_rows(reactions, self.thermal)
        scatter, scatter_table = _tabulate_scattering(
            columns, [*scattering, *self.thermal], self.info.order + 1
        )

        extras_names = _collect_extras(base).keys()
        data = []
        for reactions, total in zip(columns, totals, strict=True):
            extras = _collect_extras(reactions)
            column = CrossSections(
                total[0], np.empty((0, 0, 0)), extras={name: extras[name] for name in extras_names}
            )
            data.append(self.fission.add_fission(column, reactions) if self.fission else column)
        if not self.info.sigma_zeros:
            return replace(data[0], scatter=scatter)
        # The scattering columns are never dense, which would multiply the memory by their number.
        tabulated = CrossSections.from_columns(data, totals)
        assert tabulated.shielding is not None
        return replace(
            tabulated, scatter=scatter, shielding=replace(tabulated.shielding, scatter=scatter_table)
        )


def _replace_thermal_rows(reactions: NuclideReactions, thermal: Sequence[int]) -> np.ndarray:
    """Remove the elastic rows that the `thermal` matrices cover, and return the shift of the total."""
    matrices, group_count = reactions.matrices, len(reactions.vectors[TOTAL])
    rates = sum((matrices[mt].compute_row_sums(group_count) for mt in thermal), np.zeros(group_count))
    elastic, is_replaced = matrices[ELASTIC], rates != 0
    is_kept = ~is_replaced[elastic.sources]
    matrices[ELASTIC] = TransferMatrix(*(array[..., is_kept] for array in elastic))
    return np.where(is_replaced, rates - elastic.compute_row_sums(group_count), 0)


def _tabulate_scattering(
    columns: Sequence[NuclideReactions], reaction_numbers: Sequence[int], moment_count: int
) -> tuple[np.ndarray, MatrixTable]:
    """Return the sum of the matrices in column 0, shape (l, from, to), and its table over all `columns`."""
    base = columns[0]
    group_count = len(base.vectors[TOTAL])
    scatter = np.zeros((moment_count, group_count, group_count))
    varying = []
    for mt in reaction_numbers:
        if all(reactions.matrices[mt] is base.matrices[mt] for reactions in columns):
            base.matrices[mt].accumulate_into(scatter)
        else:
            varying += [(column, reactions.matrices[mt]) for column, reactions in enumerate(columns)]
        if constant := base.constants.get(mt):
            scatter[0] += np.outer(*constant)
    flat_indices = [matrix.sources * group_count + matrix.sinks for _, matrix in varying]
    listed = np.unique(np.concatenate([np.empty(0, np.int64), *flat_indices]))
    sources, sinks = np.divmod(listed, group_count)
    values = np.repeat(scatter[None, :, sources, sinks], len(columns), axis=0)
    for (column, matrix), indices in zip(varying, flat_indices, strict=True):
        positions = np.searchsorted(listed, indices)
        for moment, moment_values in zip(values[column], matrix.values, strict=False):
            moment += np.bincount(positions, moment_values, len(listed))
    scatter[:, sources, sinks] = values[0]
    is_changed = (values != values[0]).any(axis=(0, 1))
    return scatter, MatrixTable(
        sources[is_changed], sinks[is_changed], values[..., is_changed], np.ones((len(columns), group_count))
    )


def _collect_extras(reactions: NuclideReactions) -> dict[str, np.ndarray]:
    extras = dict(reactions.extras)
    for mt, values in reactions.vectors.items():
        if mt == INVERSE_VELOCITY:
            extras["inverse_velocity"] = values / 100  # NJOY's are in s/m
        elif mt not in _OMITTED_VECTORS:
            extras[_EXTRA_NAMES.get(mt, f"mt{mt}")] = values
    return extras
