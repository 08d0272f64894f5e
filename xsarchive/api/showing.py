"""The cross sections of one entry or material, interpolated and self-shielded as in an export."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from xsarchive.api.cross_section_table import CrossSectionTable
from xsarchive.api.entry_errors import expand_operators, format_moment_name
from xsarchive.api.shielded_export import find_sigma_zeros, mix_shielded_materials, summarise_entry_notes
from xsarchive.inputs import ProblemLike, SourceLike, as_problem, as_store, ensure_list
from xsarchive.provenance import build_provenance
from xsarchive_formats.data.axes import SIGMA_ZERO_AXIS, TEMPERATURE_AXIS, State, merge_states, split_state
from xsarchive_formats.data.library import EXTRAS, CrossSections, Entry, Library
from xsarchive_formats.data.shielding import INFINITE_DILUTION
from xsarchive_formats.data.source import EntryInfo
from xsarchive_formats.errors import InputError
from xsarchive_formats.readers.files import check_size
from xsarchive_formats.support.formatting import format_names
from xsarchive_formats.support.validation import check_number
from xsarchive_runtime.problem.problem import Mixture, Problem

if TYPE_CHECKING:
    from xsarchive_runtime.materials.store import Store

_MAIN_COLUMNS = ("total", "scatter", "absorption", "fission", "nu_fission", "chi")
_NEURAL_NOTE = "networks predict the outgoing P0 and fission spectra, so only their rates are stored"


def show(
    source: SourceLike,
    entry: str | None = None,
    *,
    problem: ProblemLike | None = None,
    composition: Mapping[str, float] | None = None,
    temperature: float | None = None,
    state: State | None = None,
    sigma_zero: float | None = None,
    reactions: Sequence[str] = (),
    matrix: str | None = None,
    **reader_options: Any,
) -> CrossSectionTable:
    """Tabulate the cross sections of an entry, of a material of `problem`, or of one `composition`.

    Parameters
    ----------
    source : path, Library, Archive or Store
        The cross sections: an archive or library file, or an open one.
    entry : str, optional
        The entry or, with `problem`, the material. With `composition` it is only a title.
    problem : path, Problem or dict, optional
        The problem that defines the material, and whose geometry shields it.
    composition : dict of str to float, optional
        Densities (atoms/barn-cm) of a material, which is shielded as an infinite mixture.
    temperature : float, optional
        In K. It replaces that of a material of `problem`. The default for an entry is its lowest.
    state : dict of str to float, optional
        Coordinates by axis name, which replace those of a material. The default for an entry is the first.
    sigma_zero : float, optional
        The background cross section of an entry, in barns. The default is its highest.
    reactions : sequence of str
        The columns to keep. By default all are kept, and the main ones are printed.
    matrix : str, optional
        List the non-zero elements of "scatter", "scatter_p1" and so on, or "nu_fission", instead.
    **reader_options
        Reader options of `read_library`, such as `thermal`. They apply only to library files.

    Returns
    -------
    CrossSectionTable
    """
    if matrix is not None and reactions:
        raise InputError("give a matrix or reactions, not both")
    store = as_store(source, **reader_options)
    parsed_problem = None if problem is None else as_problem(problem)
    name, mixture = resolve_mixture(store, entry, parsed_problem, composition, temperature, state)
    infos = list(map(store.get_entry_info, mixture.composition))
    check_size(store.groups, max((info.order for info in infos), default=0) + 1)
    is_bare = problem is None and composition is None
    notes = dict.fromkeys(summarise_entry_notes(infos, is_bare))
    neural_operators: set[str] = set()
    # A void has no entries, and a library needs one.
    entries = [
        Entry(info, partial(_read_expanded, store, info, neural_operators))
        for info in infos or [next(iter(store.source.entries.values()))]
    ]
    coordinates = dict(mixture.state or {})
    if mixture.temperature is not None:
        coordinates[TEMPERATURE_AXIS] = float(mixture.temperature)
    if is_bare:
        entries[0], sigma_zeros = _select_sigma_zero(entries[0], sigma_zero, store.groups)
        if infos[0].sigma_zeros:
            coordinates[SIGMA_ZERO_AXIS] = (
                infos[0].sigma_zeros[0] if sigma_zero is None else float(sigma_zero)
            )
    elif sigma_zero is not None:
        raise InputError("sigma_zero applies to an entry; a material is shielded by its composition")
    else:
        if parsed_problem is not None:
            parsed_problem = replace(parsed_problem, materials={**parsed_problem.materials, name: mixture})
        found, shielding_notes = find_sigma_zeros(store, {name: mixture}, parsed_problem, False, None)
        sigma_zeros = found[name]
        notes |= dict.fromkeys(shielding_notes)
    library = Library(store.groups, store.edges, entries)
    data = mix_shielded_materials(library, {name: mixture}, {name: sigma_zeros}, notes).read(name)

    constants: dict[str, np.ndarray] = {}
    if matrix is None:
        index_columns: dict[str, np.ndarray] = {"group": np.arange(store.groups) + 1}
        if store.edges is not None:
            index_columns |= {"upper_energy": store.edges[:-1], "lower_energy": store.edges[1:]}
        columns, constants = _tabulate_groups(data, neural_operators)
        if neural_operators:
            notes[_NEURAL_NOTE] = None
        if not is_bare:
            columns |= {f"{SIGMA_ZERO_AXIS}/{key}": array.astype(float) for key, array in sigma_zeros.items()}
    else:
        index_columns, columns = _tabulate_matrix(data, matrix, neural_operators)
    if requested := ensure_list(reactions):
        if unknown := [reaction for reaction in requested if reaction not in columns]:
            raise InputError(f"{name} has no {unknown[0]!r}; it has {format_names(list(columns), 100)}")
        columns = {reaction: columns[reaction] for reaction in requested}
    main_names = list(columns) if requested or matrix else [key for key in _MAIN_COLUMNS if key in columns]
    provenance = build_provenance(store, problem)
    return CrossSectionTable(
        name, coordinates, index_columns, columns, main_names, constants, list(notes), provenance
    )


def resolve_mixture(
    store: "Store",
    name: str | None,
    problem: Problem | None,
    composition: Mapping[str, float] | None,
    temperature: float | None,
    state: State | None,
) -> tuple[str, Mixture]:
    """Return the name and the mixture that these arguments of `show` denote. An entry has density 1."""
    temperature, state = split_state(temperature, state)
    if composition is not None:
        if problem is not None:
            raise InputError("give a problem or a composition, not both")
        return name or "mixture", Mixture(composition, temperature, state=state)
    if problem is not None:
        if name is None or name not in problem.materials:
            raise InputError(f"name a material of the problem: {format_names(list(problem.materials), 60)}")
        mixture = problem.materials[name]
        temperature = mixture.temperature if temperature is None else temperature
        return name, replace(mixture, temperature=temperature, state=merge_states(mixture.state, state))
    if name is None:
        raise InputError(f"give a composition, or name an entry: {format_names(store.names, 60)}")
    info = store.get_entry_info(name)
    if temperature is None and info.temperatures:
        temperature = info.temperatures[0]
    if temperature is not None and not info.temperatures:
        raise InputError(f"a temperature is given, and {name} is stored without one")
    first_point = {axis.name: axis.values[0] for axis in info.axes}
    return name, Mixture({name: 1.0}, temperature, state=merge_states(first_point, state))


def _read_expanded(store: "Store", info: EntryInfo, neural_operators: set[str], state: int) -> CrossSections:
    """Read one state, and add the operators whose spectra a network predicts to `neural_operators`."""
    if isinstance(store.source, Library):
        return store.source.read(info.name, state)
    stored = store.source.load_operators(info.name, state, info.order)
    neural_operators.update(stored.band_rates)
    data = expand_operators(stored)
    if table := data.shielding:  # column 0 of the table and the dense matrices can differ in their last bit
        data = replace(data, scatter=table.scatter.expand_column(data.scatter, 0))
    return data


def _select_sigma_zero(
    entry: Entry, sigma_zero: float | None, group_count: int
) -> tuple[Entry, Mapping[str, np.ndarray]]:
    """Return `entry` at a stored column; or, between columns, with the sigma-zeros to shield it at."""
    info, read = entry
    stored = info.sigma_zeros
    if sigma_zero is not None:
        check_number("sigma_zero", sigma_zero if sigma_zero != np.inf else INFINITE_DILUTION)
        if not stored:
            raise InputError(f"sigma_zero is given for {info.name}, which has no self-shielding table")
        if not stored[-1] <= sigma_zero <= stored[0] and min(sigma_zero, stored[0]) < INFINITE_DILUTION:
            raise InputError(
                f"{info.name} is tabulated from {stored[-1]:g} to {stored[0]:g} barns, "
                f"and sigma_zero = {sigma_zero:g} lies outside that range"
            )
        if sigma_zero < stored[0] and sigma_zero not in stored:
            return entry, {info.name: np.full(group_count, float(sigma_zero))}
    column = stored.index(sigma_zero) if sigma_zero in stored else 0
    return Entry(replace(info, sigma_zeros=()), lambda state: read(state).select_column(column)), {}


def _tabulate_groups(
    data: CrossSections, neural_operators: set[str]
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Return the arrays of shape (group,), with the row sums of each matrix, and the other extras."""
    columns = {"total": data.total}
    columns |= {format_moment_name(moment): sums for moment, sums in enumerate(data.scatter.sum(axis=2))}
    if "scatter" not in neural_operators:
        columns["self_scatter"] = data.scatter[0].diagonal().copy()
    if (fission := data.get_fission_matrix()) is not None:
        columns["nu_fission"] = data.get_production()
        if "fission" not in neural_operators and fission.sum() > 0:
            columns["chi"] = fission.sum(axis=0) / fission.sum() if data.chi is None else data.chi
    constants = {}
    for name, array in data.extras.items():
        label = f"extra/{name}" if name in columns else name
        if array.shape[-1:] != data.total.shape or EXTRAS.get(name) in ("[family]", "[1]"):
            constants[label] = array
        elif array.ndim == 1:
            columns[label] = array
        else:
            rows = array.reshape(-1, len(data.total))
            columns |= {f"{label}/{number}": row for number, row in enumerate(rows, start=1)}
    return columns, constants


def _tabulate_matrix(
    data: CrossSections, name: str, neural_operators: set[str]
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Return the groups and the values of the non-zero elements of the matrix `name`."""
    matrices = {format_moment_name(moment): matrix for moment, matrix in enumerate(data.scatter)}
    if (fission := data.get_fission_matrix()) is not None:
        matrices["nu_fission"] = fission
    if name not in matrices:
        raise InputError(f"there is no matrix {name!r}; there are {', '.join(matrices)}")
    if name.removeprefix("nu_") in neural_operators:
        raise InputError(f"the elements of {name} are not stored: a network predicts them from the flux")
    sources, sinks = np.nonzero(matrices[name])
    return {"from_group": sources + 1, "to_group": sinks + 1}, {name: matrices[name][sources, sinks]}
