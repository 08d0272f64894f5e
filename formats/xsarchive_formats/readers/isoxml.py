"""Reader of ISOXML, the format of Griffin. A state is parsed from the file whenever it is read.

`Scattering` is [l][to][from]. Without `Total`, the total is `Removal` plus the diagonal of P0.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from math import prod
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from xsarchive_formats import limits
from xsarchive_formats.data.axes import format_state
from xsarchive_formats.data.balance import remove_noise
from xsarchive_formats.data.library import EXTRAS, CrossSections, Entry
from xsarchive_formats.errors import InputError
from xsarchive_formats.readers.contents import ImportLog, LibraryContents, PendingEntry
from xsarchive_formats.readers.files import LibraryFile, check_size
from xsarchive_formats.readers.group_constants import (
    EV_PER_MEV,
    build_cross_sections,
    build_delayed_extras,
    get_array,
    parse_numbers,
)
from xsarchive_formats.readers.isotxs import JOULES_PER_EV
from xsarchive_formats.readers.isoxml_index import Block, FileIndex, IndexedLibrary
from xsarchive_formats.readers.options import ReadOptions
from xsarchive_formats.support.formatting import format_names
from xsarchive_formats.support.validation import prefix_errors

_EXTRA_NAMES = {
    "Absorption": "absorption",
    "Fission": "fission",
    "NGamma": "capture",
    "N2N": "n2n",
    "NAlpha": "n_alpha",
    "NProton": "n_p",
    "NDeuteron": "n_d",
    "NTriton": "n_t",
    "Transport": "transport",
}
# Data that does not scale with density, so that several isotopes can share it.
_INTENSIVE_REACTIONS = ("FissionSpectrum", "NeutronVelocity", "DNFraction", "DNSpectrum", "DNPlambda")
_INTERPRETED_REACTIONS = (
    *_INTENSIVE_REACTIONS,
    "Total",
    "Removal",
    "Scattering",
    "nuFission",
    "kappaFission",
)
# The attribute `index` lists the fastest axis first: p is the incoming group, g the outgoing, i the family.
_INDEX_ORDERS = {"Scattering": ("pgl", "pg"), "DNSpectrum": ("gi", "g"), "DNFraction": ("pi", "gi", "i")}
_ENERGY_UNITS = {"J": 1 / JOULES_PER_EV, "MeV": EV_PER_MEV, "eV": 1.0}  # in eV
_ENERGY_PER_NEUTRON_RANGE = (1e7, 3e8)  # eV; fission releases about 8e7

Reactions = Mapping[str, np.ndarray]  # flat arrays by tag, except that Scattering is (l, from, to)


class _StateBlocks(NamedTuple):
    """The blocks of one entry in one table. Later blocks take precedence."""

    grid_index: str
    blocks: list[Block]
    is_one_of_several: bool


def read_isoxml(file: LibraryFile, options: ReadOptions) -> LibraryContents:
    """Read an ISOXML file.

    Parameters
    ----------
    file : LibraryFile
        The file to read.
    options : ReadOptions
        Reader options.

    Returns
    -------
    LibraryContents
        An entry for each isotope of each library. The format has no group edges.
    """
    with file.open_stream() as stream:
        index = FileIndex(stream)
    if not index.libraries:
        raise InputError("it has no Multigroup_Cross_Section_Library")
    if len(group_counts := parse_numbers("NGroup", " ".join(sorted(index.group_counts)), int)) != 1:
        raise InputError(f"its libraries have different group structures: NGroup is {group_counts.tolist()}")
    group_count = int(group_counts[0])
    check_size(group_count)
    # Every state of a library reads its Librarywise block again.
    parse_block = lru_cache(3)(partial(_parse_block, file, group_count))
    notes = [f"not kept: {format_names(list(index.ignored_tags))}"] * bool(index.ignored_tags)
    materials: list[PendingEntry] = []
    for library in index.libraries:
        for name, states in _list_entries(library, notes):
            materials.append(
                PendingEntry(name, partial(_prepare_entry, name, library, states, group_count, parse_block))
            )
            limits.check_limit("the number of entries", len(materials), limits.MAX_ENTRIES)
    return LibraryContents(group_count, None, materials, notes)


def _list_entries(library: IndexedLibrary, notes: list[str]) -> Iterator[tuple[str, list[_StateBlocks]]]:
    """Yield the name and the states of each entry. Isotopes with only depletion data are added to `notes`."""
    isotopes: dict[str, list[tuple[int, Block]]] = {}
    for table_index, table in enumerate(library.tables):
        for name, block in table.isotopes.items():
            isotopes.setdefault(name, []).append((table_index, block))
    has_several = len(isotopes) > 1
    usable = {
        name: blocks
        for name, blocks in isotopes.items()
        if not has_several or any(block.has_transport_data for _, block in blocks)
    }
    if omitted := [name for name in isotopes if name not in usable]:
        notes.append(
            f"library {library.identifier}: not kept, as they have no transport data: {format_names(omitted)}"
        )
    shared = [[*library.shared, *table.shared] for table in library.tables]
    if not usable:
        states = zip(library.tables, shared, strict=True)
        yield library.identifier, [_StateBlocks(table.grid_index, blocks, False) for table, blocks in states]
    for name, blocks in usable.items():
        yield (
            f"{library.identifier}/{name}" if has_several else library.identifier,
            [
                _StateBlocks(library.tables[i].grid_index, [*shared[i], block], has_several)
                for i, block in blocks
            ],
        )


def _prepare_entry(
    name: str,
    library: IndexedLibrary,
    states: Sequence[_StateBlocks],
    group_count: int,
    parse_block: Callable[[str, int, int], Reactions],
    log: ImportLog,
) -> Entry:
    axis_names = library.settings.get("Tabulation", "").split()
    limits.check_limit("the number of axes", len(axis_names), limits.MAX_AXES)
    grids = [parse_numbers(f"the axis {axis}", library.settings.get(axis)).tolist() for axis in axis_names]
    points = [_find_point(state.grid_index, axis_names, grids) for state in states]
    if len(points) != prod(map(len, grids)) or not points:
        raise InputError(f"it has {len(points)} tables for a grid of {prod(map(len, grids))} points")
    check_size(group_count, 1, len(points))

    def read_point(index: int) -> CrossSections:
        label = format_state(dict(zip(axis_names, points[index], strict=True)))
        with prefix_errors(label or "Table"):
            reactions = _merge_blocks(states[index], parse_block, log)
            check_size(group_count, len(reactions.get("Scattering", [0])), len(points))
            return _build_state(reactions, group_count, log)

    return Entry.from_reader(name, read_point, axis_names, points)


def _find_point(grid_index: str, axis_names: list[str], grids: list[list[float]]) -> list[float]:
    indices = parse_numbers("gridIndex", grid_index, int).tolist() if grids else []
    if len(indices) != len(grids) or not all(
        0 < i <= len(grid) for i, grid in zip(indices, grids, strict=True)
    ):
        sizes = ", ".join(f"{len(grid)} of {name}" for name, grid in zip(axis_names, grids, strict=True))
        raise InputError(f"gridIndex {grid_index!r:.60} is outside the grid, which has these values: {sizes}")
    return [grid[index - 1] for index, grid in zip(indices, grids, strict=True)]


def _merge_blocks(
    state: _StateBlocks, parse_block: Callable[[str, int, int], Reactions], log: ImportLog
) -> Reactions:
    merged: dict[str, np.ndarray] = {}
    for block in (block for block in state.blocks if not block.is_empty):
        reactions = parse_block(block.tag, block.start, block.end)
        if state.is_one_of_several and block.tag != "Isotope":
            if block.has_transport_data:
                raise InputError(f"both {block.tag} and its several isotopes have transport cross sections")
            log.note_dropped(
                [f"{tag} of {block.tag}" for tag in reactions if tag not in _INTENSIVE_REACTIONS]
            )
            reactions = {tag: array for tag, array in reactions.items() if tag in _INTENSIVE_REACTIONS}
        for tag in reactions.keys() & merged.keys() - set(_INTENSIVE_REACTIONS):
            if not np.array_equal(reactions[tag], merged[tag]):
                raise InputError(
                    f"{tag} is given in {block.tag} and in an outer block, with different values"
                )
        merged |= reactions
    return merged


def _parse_block(file: LibraryFile, group_count: int, tag: str, start: int, end: int) -> Reactions:
    with file.open_stream() as stream:
        stream.seek(start)
        fragment = stream.read(end - start) + f"</{tag}>".encode()
    try:
        block = ElementTree.fromstring(fragment.decode(errors="replace"))
    except ElementTree.ParseError as error:
        raise InputError(f"{tag} is not valid XML: {error}") from error
    reactions: dict[str, np.ndarray] = {}
    for element in block:
        if element.tag in reactions:
            raise InputError(f"{element.tag} is given twice")
        orders = _INDEX_ORDERS.get(element.tag, ())
        if orders and (order := element.get("index", orders[0]).strip()) not in orders:
            raise InputError(
                f"{element.tag} has index={order!r:.20}; the orders read are {', '.join(orders)}"
            )
        if element.tag == "Scattering":
            reactions[element.tag] = _parse_scattering(element, block.get("L"), group_count)
        else:
            reactions[element.tag] = parse_numbers(element.tag, element.text)
    return reactions


def _parse_scattering(element: Any, order_text: str | None, group_count: int) -> np.ndarray:
    """Return the moments, shape (l, from, to). Without the attribute L, the data determines their count."""
    has_profile = element.find("Profile") is not None
    values = parse_numbers("Scattering", element.findtext("Value", element.text))
    bands = parse_numbers("Profile", element.findtext("Profile"), int)
    item_count, items_per_moment = (
        (len(bands), 2 * group_count) if has_profile else (len(values), group_count**2)
    )
    moment_count = max(1, item_count // items_per_moment)
    if order_text is not None:
        moment_count = int(get_array({"L": parse_numbers("L", order_text, int)}, "L", 1)[0]) + 1
    check_size(group_count, moment_count)
    if not has_profile:
        return (
            get_array({"Scattering": values}, "Scattering", moment_count, group_count, group_count)
            .swapaxes(1, 2)
            .copy()
        )
    first, last = get_array({"Profile": bands}, "Profile", moment_count * group_count, 2).T
    lengths = np.where((first == 0) & (last == 0), 0, last - first + 1)
    if ((first < 0) | (last > group_count) | (lengths < 0) | ((first == 0) & (last != 0))).any():
        raise InputError(f"Profile has a range that is reversed or outside the groups 1 to {group_count}")
    values = get_array({"Value": values}, "Value", lengths.sum())
    rows = np.repeat(np.arange(len(lengths)), lengths)
    sources = np.arange(len(values)) + (first - 1 - (lengths.cumsum() - lengths))[rows]
    scatter = np.zeros((moment_count, group_count, group_count))
    scatter[rows // group_count, sources, rows % group_count] = values
    return scatter


def _build_state(reactions: Reactions, group_count: int, log: ImportLog) -> CrossSections:
    scatter = (
        reactions["Scattering"] if "Scattering" in reactions else np.zeros((1, group_count, group_count))
    )
    if "Total" in reactions or "Removal" not in reactions:
        total = get_array(reactions, "Total", group_count)
    else:
        total = get_array(reactions, "Removal", group_count) + scatter[0].diagonal()
        log.add_note("it has no Total, which is taken as Removal plus the P0 self-scattering")
    extras = _build_extras(reactions, group_count, log)
    if "Scattering" not in reactions and remove_noise(total - extras.get("absorption", 0), total).any():
        log.add_defect("no-scattering", "it has no Scattering, and its total is not all absorption")
    if len(scatter) == 1 and remove_noise(extras.get("transport", total) - total, total).any():
        log.add_note(
            "it has only P0 scattering, and Transport differs from the total. No transport correction is "
            "applied, so leakage differs from that of a diffusion solve"
        )
    return build_cross_sections(total, scatter, reactions, ("nuFission", "FissionSpectrum"), extras, log)


def _build_extras(reactions: Reactions, group_count: int, log: ImportLog) -> dict[str, np.ndarray]:
    vectors = {tag: array for tag, array in reactions.items() if array.shape == (group_count,)}
    others = [tag for tag in reactions if tag not in _INTERPRETED_REACTIONS]
    extras = {
        _EXTRA_NAMES.get(tag, tag): vectors[tag] for tag in others if tag in vectors and tag not in EXTRAS
    }
    dropped = [tag for tag in others if _EXTRA_NAMES.get(tag, tag) not in extras]
    if "NeutronVelocity" in vectors and (vectors["NeutronVelocity"] > 0).all():
        extras["inverse_velocity"] = 1 / vectors["NeutronVelocity"]
    elif "NeutronVelocity" in reactions:
        dropped.append("NeutronVelocity")
    if "nuFission" in vectors and (production := vectors["nuFission"]).any():
        if "kappaFission" in vectors and (unit := _infer_energy_unit(vectors["kappaFission"], production)):
            extras["kappa_fission"] = vectors["kappaFission"] * _ENERGY_UNITS[unit]
            log.add_note(f"kappaFission has no unit, and is taken to be in {unit} from its magnitude")
        elif "kappaFission" in reactions:
            dropped.append("kappaFission (unknown unit)")
        extras |= (delayed := _build_delayed(reactions, production))
        dropped += ["delayed neutron data (incomplete)"] * ("DNFraction" in reactions and not delayed)
    log.note_dropped(dropped)
    return extras


def _infer_energy_unit(energy: np.ndarray, production: np.ndarray) -> str | None:
    lower, upper = _ENERGY_PER_NEUTRON_RANGE
    ratio = energy.sum() / production.sum()
    return next((unit for unit, factor in _ENERGY_UNITS.items() if lower < ratio * factor < upper), None)


def _build_delayed(reactions: Reactions, production: np.ndarray) -> dict[str, np.ndarray]:
    fractions, spectra, decay = map(reactions.get, ("DNFraction", "DNSpectrum", "DNPlambda"))
    group_count = len(production)
    if fractions is None or spectra is None or len(spectra) % group_count:
        return {}
    family_count = len(spectra) // group_count if decay is None else len(decay)
    column_count = group_count if len(fractions) == family_count * group_count and family_count > 1 else 1
    return build_delayed_extras(
        production, fractions.reshape(-1, column_count), spectra.reshape(-1, group_count), decay
    )
