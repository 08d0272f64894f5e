"""Self-shielding of exported data. No export format has tables, so each entry has one sigma-zero."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from xsarchive_formats.data.library import CrossSections, Entry, Library
from xsarchive_formats.data.mixing import mix_library
from xsarchive_formats.data.record import INFINITE_DILUTION_DEFECT, Defect, summarise_notes
from xsarchive_formats.data.shielding import INFINITE_DILUTION
from xsarchive_formats.data.source import EntryInfo
from xsarchive_formats.support.formatting import format_names
from xsarchive_formats.support.validation import prefix_errors
from xsarchive_runtime.problem.problem import Mixture, Problem

if TYPE_CHECKING:
    from xsarchive_runtime.materials.store import Store

SigmaZeros = Mapping[str, np.ndarray]  # barns by group, for each entry with a table


def find_sigma_zeros(
    store: "Store", mixtures: Mapping[str, Mixture], problem: Problem | None, is_bare: bool, order: int | None
) -> tuple[dict[str, SigmaZeros], list[str]]:
    """Find the sigma-zeros at which each of `mixtures` is exported.

    Parameters
    ----------
    store : Store
        The cross sections.
    mixtures : mapping of str to Mixture
        The materials or, if `is_bare`, the entries to export.
    problem : Problem or None
        The problem whose geometry and settings shield its materials. Others are infinite mixtures.
    is_bare : bool
        Whether each mixture stands for an entry, which is exported at its first column.
    order : int or None
        Highest Legendre moment of the export.

    Returns
    -------
    tuple of dict and list of str
        The sigma-zeros of each mixture and of each material of the geometry, and notes that state them.
    """
    used = {} if problem is None else {name: problem.get_mixture(name) for name in problem.geometry.materials}
    mixtures, entries = {**used, **mixtures}, store.source.entries
    tabulated = {
        name: [
            entry for entry in mixture.composition if entry in entries and len(entries[entry].sigma_zeros) > 1
        ]
        for name, mixture in mixtures.items()
    }
    sigma_zeros: dict[str, SigmaZeros] = {name: {} for name in mixtures}
    if not any(tabulated.values()):
        return sigma_zeros, []
    from xsarchive_runtime.mesh.tone import shield_zones
    from xsarchive_runtime.results.data_checks import describe_table_limit

    zones = {}
    if problem is not None:
        zones = {zone.material: zone for zone in shield_zones(store, problem, order, split_materials=False)}
    method = "none" if is_bare else "mixture" if problem is None else problem.solver.self_shielding
    names_by_note: dict[str, list[str]] = {}
    for name, mixture in mixtures.items():
        if not tabulated[name]:
            continue
        if method == "none":
            sigma_zeros[name] = dict.fromkeys(tabulated[name], np.full(store.groups, np.inf))
            notes = [_describe_first_column(entries[entry]) for entry in tabulated[name]]
        else:
            with prefix_errors(name):
                sigma_zeros[name] = (
                    zones[name].sigma_zero
                    if name in zones
                    else store.material(
                        mixture.composition, mixture.temperature, order, state=mixture.state
                    ).sigma_zero
                )
            scope = (
                "in the problem's geometry"
                if name in zones and method == "geometry"
                else "as an infinite mixture"
            )
            parts, _ = store.load_parts(mixture, order)
            limits = {
                part.name: describe_table_limit(part, sigma_zeros[name].get(part.name)) for part in parts
            }
            notes = [
                f"self-shielded {scope}",
                *(f"{limit}; that end is used" for limit in limits.values() if limit),
            ]
        for note in dict.fromkeys(notes):
            names_by_note.setdefault(note, []).append(name)
    return sigma_zeros, [f"{format_names(names, 60)}: {note}" for note, names in names_by_note.items()]


def summarise_entry_notes(infos: Iterable[EntryInfo], is_bare: bool) -> list[str]:
    """Return the notes of the entries `infos`. Unless `is_bare` they are mixed, which changes their units."""
    return summarise_notes({i.name: i.record if is_bare else i.record.remove_units_notes() for i in infos})


def _describe_first_column(info: EntryInfo) -> str:
    sigma_zero = info.sigma_zeros[0]
    meaning = ", infinite dilution (no self-shielding)" * (sigma_zero >= INFINITE_DILUTION)
    return f"written at a sigma-zero of {sigma_zero:g} barns{meaning}, without the rest of its table"


def mix_shielded_materials(
    library: Library,
    mixtures: Mapping[str, Mixture],
    sigma_zeros: Mapping[str, SigmaZeros],
    notes: dict[str, None],
) -> Library:
    """Return an entry for each of `mixtures`, at its `sigma_zeros`. Reading one adds to `notes`."""
    entries = []
    for name, mixture in mixtures.items():
        components = [library.get_entry(component) for component in mixture.composition]
        order = max((info.order for info, _ in components), default=0)
        source = (
            shield_library(library.with_entries(components), sigma_zeros[name], order)
            if components
            else library
        )
        entries.append(
            mix_library(
                source, {name: (mixture.composition, mixture.temperature, mixture.state)}, notes
            ).get_entry(name)
        )
    return library.with_entries(entries)


def shield_library(library: Library, sigma_zeros: SigmaZeros, order: int = 0) -> Library:
    """Return `library` without tables: each entry at its `sigma_zeros`, or else at its first column.

    Entries with tables get at least the moments up to `order`, which hold their consistent-P term.
    """
    entries = []
    for name, info in library.entries.items():
        entry = library.get_entry(name)
        if info.sigma_zeros:
            sigma_zero, record = sigma_zeros.get(name), info.record
            if len(info.sigma_zeros) > 1 and (sigma_zero is None or sigma_zero.min() >= info.sigma_zeros[0]):
                defect = Defect(INFINITE_DILUTION_DEFECT, _describe_first_column(info))
                record = replace(record, defects=(*record.defects, defect))
            shielded_info = replace(info, sigma_zeros=(), order=max(order, info.order), record=record)
            entry = Entry(
                shielded_info, partial(_read_shielded, library, info, sigma_zero, shielded_info.order)
            )
        entries.append(entry)
    return library.with_entries(entries)


def _read_shielded(
    library: Library, info: EntryInfo, sigma_zero: np.ndarray | None, order: int, state: int
) -> CrossSections:
    """Expand the terms that a solve applies, so that an export has exactly the same cross sections."""
    data = library.read(info.name, state)
    if sigma_zero is None and info.sigma_zeros[0] >= INFINITE_DILUTION and order == info.order:
        return data.select_column(0)
    from xsarchive_runtime.materials.shielded_entry import MixturePart, ShieldedEntry

    operators = data.to_operators(order)
    table = ShieldedEntry(operators, info.sigma_zeros)
    part = MixturePart(info.name, 1.0, operators, table).apply_shielding(sigma_zero)
    scatter = np.zeros((order + 1, library.groups, library.groups))
    for moment, matrix in enumerate(scatter):
        for term in part.build_scatter_terms(moment):
            matrix += term.apply_factor().to_dense()
    nu_fission = data.nu_fission
    for term in part.build_fission_terms():
        assert nu_fission is not None and term.factor is not None
        nu_fission = (nu_fission.T * term.factor).T
    return CrossSections(part.entry.total, scatter, nu_fission, data.chi, part.entry.extras)
