"""Reader of NJOY's GENDF tapes in text form."""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import compress, groupby, pairwise

import numpy as np

from xsarchive_formats import limits
from xsarchive_formats.data.delayed import MAX_DELAYED_FAMILIES
from xsarchive_formats.data.library import Entry
from xsarchive_formats.errors import InputError
from xsarchive_formats.readers.contents import ImportLog, LibraryContents, PendingEntry
from xsarchive_formats.readers.files import LibraryFile, check_size
from xsarchive_formats.readers.fortran import convert_to_integers, parse_fields
from xsarchive_formats.readers.njoy import build_entry
from xsarchive_formats.readers.njoy_reactions import (
    FISSION,
    NU_DELAYED,
    REQUIRED_VECTORS,
    SUMMED_MATRICES,
    TOTAL,
    ConstantBlock,
    NuclideReactions,
    State,
    TransferMatrix,
)
from xsarchive_formats.readers.options import ReadOptions
from xsarchive_formats.support.ragged import index_runs
from xsarchive_formats.support.validation import prefix_errors

_SYMBOLS = (
    "n H He Li Be B C N O F Ne Na Mg Al Si P S Cl Ar K Ca Sc Ti V Cr Mn Fe Co Ni Cu Zn Ga Ge As Se Br Kr "
    "Rb Sr Y Zr Nb Mo Tc Ru Rh Pd Ag Cd In Sn Sb Te I Xe Cs Ba La Ce Pr Nd Pm Sm Eu Gd Tb Dy Ho Er Tm Yb "
    "Lu Hf Ta W Re Os Ir Pt Au Hg Tl Pb Bi Po At Rn Fr Ra Ac Th Pa U Np Pu Am Cm Bk Cf Es Fm"
)
_ELEMENTS = dict(enumerate(_SYMBOLS.split()))
_NEUTRON_FILES = (3, 5, 6)
_LIGHT_ISOMERS = (11024, 13026)  # by ZA. Other MAT numbers from 1000 to 1399 may be ENDF/B-V's arbitrary ones
_ES254_ISOMER_MAT = 9915


@dataclass(frozen=True, eq=False)
class _GendfSection:
    mat: int
    mf: int
    mt: int
    text: np.ndarray  # uint8 [line, 66]
    fields: np.ndarray  # [line, 6]

    @property
    def is_required(self) -> bool:
        """Whether a solution can depend on the section."""
        if self.mf == 6:
            return self.mt not in SUMMED_MATRICES
        return self.mt in (REQUIRED_VECTORS if self.mf == 3 else (FISSION, NU_DELAYED))


@dataclass(frozen=True, eq=False)
class _TemperatureBlock:
    """One material at one temperature."""

    sections: list[_GendfSection]

    @cached_property
    def header(self) -> tuple[float, list[float], np.ndarray]:
        """The temperature (K), the sigma-zeros (barns) and the descending neutron group edges (eV)."""
        fields = self.sections[0].fields
        counts = convert_to_integers(fields[:2, 2:]) if len(fields) > 2 else None
        if counts is None or counts[0, 2] != -1:
            raise InputError("its MF1 MT451 is not that of a GENDF tape")
        (_, sigma_zero_count, _, title_word_count), (group_count, *_) = counts.tolist()
        # A title of several words is packed four characters to a word, not one to a field.
        title_field_count = 6 if title_word_count >= 14 else -(-4 * title_word_count // 11)
        values = fields[2:].ravel()[title_field_count:][: sigma_zero_count + group_count + 1]
        if (
            min(sigma_zero_count, group_count + 1, title_word_count + 1) < 1
            or len(values) != sigma_zero_count + group_count + 1
        ):
            raise InputError("its MF1 MT451 is too short for its sigma-zeros and group edges")
        if not np.isfinite([fields[1, 0], *fields[0, :2], *values]).all():
            raise InputError("its MF1 MT451 contains a field that is not a number")
        return float(fields[1, 0]), values[:sigma_zero_count].tolist(), values[sigma_zero_count:][::-1].copy()


def read_gendf(file: LibraryFile, options: ReadOptions) -> LibraryContents:
    """Read a GENDF tape.

    Parameters
    ----------
    file : LibraryFile
        The file to read.
    options : ReadOptions
        Reader options.

    Returns
    -------
    LibraryContents
        One entry per material, with microscopic cross sections in barns.
    """
    sections = _parse_sections(file.read_text())
    if not any(section.mf in (3, 6) for section in sections):
        raise InputError(
            "it has no neutron cross sections or matrices (MF3 and MF6); photon data are not read"
        )
    starts = [index for index, section in enumerate(sections) if (section.mf, section.mt) == (1, 451)]
    if starts[:1] != [0]:
        raise InputError("it does not start with MF1 MT451")
    blocks = [_TemperatureBlock(sections[start:end]) for start, end in pairwise([*starts, len(sections)])]
    materials, edges = [], np.empty(0)
    for mat, run in groupby(blocks, lambda block: block.sections[0].mat):
        material_runs: list[list[_TemperatureBlock]] = []
        for block in run:
            with prefix_errors(f"MAT {mat}"):
                temperature, _, block_edges = block.header
                check_size(len(block_edges) - 1)
                if len(edges) and not np.array_equal(edges, block_edges):
                    raise InputError("its group structure differs from that of the material before it")
                if any(section.mat != mat for section in block.sections):
                    raise InputError("the material after it does not start with MF1 MT451")
            edges = block_edges
            # A repeated temperature starts a new entry for the material.
            if not material_runs or any(earlier.header[0] == temperature for earlier in material_runs[-1]):
                material_runs.append([])
            material_runs[-1].append(block)
            limits.check_limit("the number of temperatures", len(material_runs[-1]), limits.MAX_TEMPERATURES)
        name = _build_entry_name(round(material_runs[0][0].sections[0].fields[0, 0]), mat)
        materials += [
            PendingEntry(name, partial(_prepare_entry, name, states, options)) for states in material_runs
        ]
    return LibraryContents(len(edges) - 1, edges, materials)


def _build_entry_name(za: int, mat: int) -> str:
    """Name a nuclide as in `Co58_m1`. An ENDF-6 MAT is 100 Z + 25 + 3 (A - A_reference) + the isomer."""
    atomic_number, mass_number = divmod(za, 1000)
    if atomic_number < 1 or atomic_number not in _ELEMENTS:
        return f"MAT{mat}"
    isomer = int(mat == _ES254_ISOMER_MAT and za == 99254)
    if mass_number and mat // 100 == atomic_number and (13 < atomic_number < 99 or za in _LIGHT_ISOMERS):
        isomer = (mat % 100 - 25) % 3
    return f"{_ELEMENTS[atomic_number]}{mass_number}{f'_m{isomer}' if isomer else ''}"


def _parse_sections(text: bytes) -> list[_GendfSection]:
    lines = text.split(b"\n")
    if lines[0][70:75] != b" 1451":
        lines[0] = b""  # the title
    is_short = np.fromiter(map(len, lines), np.int64, len(lines)) < 75
    for line_index in np.flatnonzero(is_short).tolist():
        if lines[line_index].strip():
            raise InputError(f"line {line_index + 1} ends before its MAT, MF and MT in columns 67 to 75")
    table = np.array(list(compress(lines, (~is_short).tolist())), "S75").view(np.uint8).reshape(-1, 75)
    fields = parse_fields(table[:, :66].tobytes(), 11).reshape(-1, 6)
    labels = np.ascontiguousarray(table[:, 66:]).view("S9").ravel()
    bounds = [0, *(np.flatnonzero(labels[1:] != labels[:-1]) + 1).tolist(), len(labels)]
    sections, mat = [], 0
    for start, end in pairwise(bounds if len(labels) else ()):
        label = labels[start].ljust(9)
        try:
            mat, mf, mt = (int(part.strip() or 0) for part in (label[:4], label[4:6], label[6:]))
        except ValueError:
            raise InputError(f"a line has {label.decode('latin-1')!r} for its MAT, MF and MT") from None
        if min(mat, mf, mt) > 0:
            sections.append(_GendfSection(mat, mf, mt, table[start:end, :66], fields[start:end]))
    if mat > 0:
        raise InputError(f"it is truncated: MAT {mat} has no closing line")
    return sections


def _prepare_entry(name: str, blocks: list[_TemperatureBlock], options: ReadOptions, log: ImportLog) -> Entry:
    states: dict[State, NuclideReactions] = {}
    for block in blocks:
        temperature, sigma_zeros, edges = block.header
        limits.check_limit("the number of sigma-zeros", len(sigma_zeros), limits.MAX_SIGMA_ZEROS)
        columns = [NuclideReactions() for _ in sigma_zeros]
        columns[0].extras["atomic_weight_ratio"] = block.sections[0].fields[0, 1:2].copy()
        for section in _select_neutron_sections(block, log):
            try:
                with prefix_errors(f"MF{section.mf} MT{section.mt} at {temperature:g} K"):
                    _add_section(columns, section, len(edges) - 1)
            except InputError as error:
                if section.is_required:
                    raise
                log.note_dropped([str(error)])
        for sigma_zero, reactions in zip(sigma_zeros, columns, strict=True):
            states.setdefault(State(temperature, sigma_zero), reactions)
    return build_entry(name, states, options, log)


def _select_neutron_sections(block: _TemperatureBlock, log: ImportLog) -> list[_GendfSection]:
    """Return the distinct sections of neutron reactions in `block`, and note the others in `log`."""
    selected: dict[tuple[int, int], _GendfSection] = {}
    dropped = []
    weight_ratio = block.sections[0].fields[0, 1]
    for section in block.sections[1:]:
        # The second field identifies a product nuclide. In other sections it is 0, or the weight ratio.
        product = section.fields[0, 1]
        if section.mf not in _NEUTRON_FILES:
            dropped.append(f"MF{section.mf} (photons, other particles or nuclide production)")
        elif section.mf == 3 and product != 0 and not math.isclose(product, weight_ratio, rel_tol=1e-3):
            dropped.append("nuclide production")
        elif not np.array_equal(
            selected.setdefault((section.mf, section.mt), section).fields, section.fields, equal_nan=True
        ):
            cause = f"MF{section.mf} MT{section.mt} at {block.header[0]:g} K is given twice and differs"
            if section.is_required:
                raise InputError(cause)
            dropped.append(cause)
    log.note_dropped(sorted(set(dropped)))
    return list(selected.values())


def _parse_list_headers(section: _GendfSection, group_count: int) -> tuple[int, int, np.ndarray, np.ndarray]:
    """Return NL, NZ, and for each LIST record its line index and its NG2, IG2LO, NW and IG."""
    fields = section.fields
    counts, lines, line = fields[:, 4].tolist(), [], 1
    while line < len(fields) and 0 <= counts[line] <= fields.size:
        lines.append(line)
        line += 1 + (int(counts[line]) + 5) // 6
    headers = convert_to_integers(fields[[0, *lines], 2:])
    if line != len(fields) or headers is None or not lines:
        raise InputError("its LIST records do not have their declared lengths (NW)")
    (moment_count, sigma_zero_count, _, _), headers = headers[0].tolist(), headers[1:]
    if (
        not 0 < moment_count <= MAX_DELAYED_FAMILIES + 1
        or sigma_zero_count < 1
        or (headers[:, 0] * moment_count * sigma_zero_count != headers[:, 2]).any()
    ):
        raise InputError("a list's length is not NL times NZ times NG2")
    if not ((headers[:, 3] >= 0) & (headers[:, 3] <= group_count)).all() or len(
        set(headers[:, 3].tolist())
    ) < len(headers):
        raise InputError(
            f"a list is for a group outside 1 to {group_count}, or for the same group as another"
        )
    if len(invalid := np.argwhere(np.isnan(fields))):
        line, field_index = invalid[0]
        group = headers[max(0, np.searchsorted(lines, line, "right") - 1), 3]
        field_text = (
            section.text[line, 11 * field_index : 11 * field_index + 11].tobytes().decode("latin-1").strip()
        )
        location = (
            f"group {group} of the tape (group {group_count + 1 - group} from the fastest)"
            if group
            else "the spectrum"
        )
        raise InputError(f"a field reads {field_text!r} in {location}")
    return moment_count, sigma_zero_count, np.array(lines), headers


def _add_section(columns: list[NuclideReactions], section: _GendfSection, group_count: int) -> None:
    """Add `section` to the element of `columns` of each sigma-zero that it has."""
    moment_count, sigma_zero_count, lines, headers = _parse_list_headers(section, group_count)
    if sigma_zero_count > len(columns):
        raise InputError(f"it has {sigma_zero_count} sigma-zeros, and its material has {len(columns)}")
    position_counts, lowest_sink, _, source = headers.T
    values, stride = section.fields.ravel(), moment_count * sigma_zero_count
    list_starts = 6 * (lines + 1)
    is_spectrum, is_production = source == 0, (lowest_sink == 0) & (source > 0)
    offsets = np.arange(stride).reshape(sigma_zero_count, moment_count, 1)

    def read_vectors(lists: np.ndarray) -> np.ndarray:
        """Return position 1 of `lists`, shape (sigma-zero, l, group)."""
        if (position_counts[lists] < 2).any():
            raise InputError("a list contains no cross section")
        vectors = np.zeros((sigma_zero_count, moment_count, group_count))
        vectors[..., group_count - source[lists]] = values[list_starts[lists] + stride + offsets]
        return vectors

    def read_elements(lists: np.ndarray, skip_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the sources, sinks and [sigma-zero, l, element] values after `skip_count` positions."""
        counts = position_counts[lists] - skip_count
        if ((counts < 0) | (lowest_sink[lists] < 1) | (lowest_sink[lists] + counts > group_count + 1)).any():
            raise InputError(f"a list transfers to groups outside 1 to {group_count}")
        list_index, offset = index_runs(counts)
        first = list_starts[lists][list_index] + (offset + skip_count) * stride
        sinks = group_count - lowest_sink[lists][list_index] - offset
        return group_count - source[lists][list_index], sinks, values[first + offsets]

    def read_spectra(lists: np.ndarray, skip_count: int, column: int) -> np.ndarray:
        _, sinks, probabilities = read_elements(lists, skip_count)
        return np.array([np.bincount(sinks, row, group_count) for row in probabilities[column]])

    if section.mf == 3:
        for reactions, vectors in zip(columns, read_vectors(~is_spectrum), strict=False):
            reactions.vectors[section.mt] = vectors[0]
            if section.mt == TOTAL:
                reactions.higher_totals = list(vectors[1:])
    elif section.mf == 5:
        is_delayed = section.mt == NU_DELAYED
        columns[0].spectra[section.mt] = read_spectra(np.arange(len(lines)) == 0, int(is_delayed), 0)
        if is_delayed:
            columns[0].extras["decay_rate"] = values[list_starts[0] :][:moment_count].copy()
    else:
        sources, sinks, elements = read_elements(~is_spectrum & ~is_production, 1)
        for column, production in enumerate(read_vectors(is_production)[:, 0]):
            columns[column].matrices[section.mt] = TransferMatrix(sources, sinks, elements[column])
            columns[column].constants[section.mt] = (
                ConstantBlock(production, read_spectra(is_spectrum, 0, column)[0])
                if production.any()
                else None
            )
