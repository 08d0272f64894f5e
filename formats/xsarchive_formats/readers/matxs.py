"""Reader of MATXS files in text form."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import numpy as np

from xsarchive_formats import limits
from xsarchive_formats.data.library import SPECTRUM_TOLERANCE, Entry
from xsarchive_formats.errors import InputError
from xsarchive_formats.readers.contents import ImportLog, LibraryContents, PendingEntry
from xsarchive_formats.readers.files import LibraryFile, check_size
from xsarchive_formats.readers.fortran import convert_to_integers, parse_fields
from xsarchive_formats.readers.njoy import build_entry
from xsarchive_formats.readers.njoy_reactions import (
    FISSION,
    NU_DELAYED,
    NU_PROMPT,
    NU_TOTAL,
    PARTIAL_FISSION,
    REQUIRED_VECTORS,
    SUMMED_MATRICES,
    ConstantBlock,
    NuclideReactions,
    State,
    TransferMatrix,
)
from xsarchive_formats.readers.options import ReadOptions
from xsarchive_formats.readers.thermal import THERMAL_NAMES
from xsarchive_formats.support.ragged import index_runs
from xsarchive_formats.support.validation import prefix_errors

_TAG = re.compile(rb"\n( [1-9]d|10d)(?=\s)")
_DATA_TYPES = ("nscat", "ntherm")
# Reactions that are identified by MT number. Any other matrix is scattering, and any other vector an extra.
_MT_BY_NAME = {
    **{"ntot0": 1, "nelas": 2, "nnonel": 3, "ninel": 4, "n2n": 16, "n3n": 17, "nna": 22, "nnp": 28},
    **{"nn3a": 23, "n2na": 24, "n3na": 25, "nn2a": 29, "n2n2a": 30, "nnd": 32, "nnt": 33, "nnh": 34},
    **{"nnd2a": 35, "nnt2a": 36, "n4n": 37, "n2np": 41, "n3np": 42, "nn2p": 44, "nnpa": 45, "nabs": 101},
    **{"nftot": 18, "nf": 19, "nnf": 20, "n2nf": 21, "n3nf": 38, "n.neut": 201, ".neut": 201},
    **dict(zip(("ng", "np", "nd", "nt", "nh", "na", "n2a", "nh3a"), range(102, 110), strict=True)),
    **{"n2p": 111, "npa": 112, "nt2a": 113, "nd2a": 114, "npd": 115, "npt": 116, "nda": 117},
    **{"invel": 259, "heat": 301, "nutot": 452, "nudel": 455, "nupmt": 456, "ncn": 91, "2ncn": 891},
    **{f"n{level:02}": 50 + level for level in range(41)},
    **{f"2n{level:02}": 875 + level for level in range(16)},
    **{
        f"{name}{level:02}": 600 + 50 * index + level
        for index, name in enumerate("pdtha")
        for level in range(49)
    },
    **{"pcn": 649, "dcn": 699, "tcd": 749, "tcn": 749, "hcn": 799, "acn": 849},
    **{name: mt for mt, name in THERMAL_NAMES.items()},
}


@dataclass(frozen=True)
class _MatxsRecord:
    tag: str
    lines: list[bytes]

    def parse_names_and_integers(self, name_count: int, integer_count: int) -> tuple[list[str], np.ndarray]:
        name_line_count = 1 + name_count // 9
        text = _join_lines(self.lines[:name_line_count])[8:].decode("latin-1")
        integer_lines = [line for line in self.lines[name_line_count:] if line.strip()]
        values = convert_to_integers(parse_fields(_join_lines(integer_lines).rstrip(), 6))
        if values is None or len(values) != integer_count or len(text) < 8 * name_count:
            raise InputError(
                f"a {self.tag} record does not contain {name_count} names and {integer_count} integers"
            )
        return [text[8 * index : 8 * index + 8].strip() for index in range(name_count)], values

    def read_reals(self) -> np.ndarray:
        return parse_fields(_join_lines(self.lines)[12:].rstrip(), 12)


def _join_lines(lines: list[bytes]) -> bytes:
    return np.array(lines, "S72").tobytes().replace(b"\0", b" ")


class _MatxsRecordStream:
    """A record iterator with one record of lookahead."""

    def __init__(self, text: bytes) -> None:
        self._stream = self._split_records(text + b"\n")
        self.next_record = next(self._stream, None)

    @staticmethod
    def _split_records(text: bytes) -> Iterator[_MatxsRecord]:
        starts = [match.start() + 1 for match in _TAG.finditer(text)]
        for start, end in pairwise([*starts, len(text)]):
            yield _MatxsRecord(text[start : start + 3].decode().strip(), text[start:end].splitlines())

    def read_record(self, tag: str) -> _MatxsRecord:
        record = self.next_record
        if record is None or record.tag != tag:
            raise InputError(
                f"expected a {tag} record, found {record.tag if record else 'the end of the file'}"
            )
        self.next_record = next(self._stream, None)
        return record

    def read_reals(self, tag: str, count: int) -> np.ndarray:
        """Read `count` reals from consecutive records that have `tag`."""
        parts, actual_count = [np.empty(0)], 0
        while actual_count < count:
            parts.append(self.read_record(tag).read_reals())
            actual_count += len(parts[-1])
        if actual_count != count:
            raise InputError(f"its {tag} records contain {actual_count} numbers, expected {count}")
        return np.concatenate(parts)

    def skip_records(self, *tags: str) -> None:
        while self.next_record is not None and self.next_record.tag in tags:
            self.read_record(self.next_record.tag)


@dataclass
class _Submaterial:
    temperature: float
    sigma_zero: float
    data_type: str
    vectors: dict[str, np.ndarray] = field(default_factory=dict)
    matrices: dict[str, TransferMatrix] = field(default_factory=dict)
    constants: dict[str, ConstantBlock] = field(default_factory=dict)


def read_matxs(file: LibraryFile, options: ReadOptions) -> LibraryContents:
    """Read a MATXS file.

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
    records = _MatxsRecordStream(file.read_text())
    control = convert_to_integers(parse_fields(records.read_record("1d").lines[0][6:30].ljust(24), 6))
    if control is None or min(control[[0, 1, 3]]) < 1:
        raise InputError("its 1d record does not give counts of particles, data types and materials")
    particle_count, type_count, _, material_count = control.tolist()
    limits.check_limit("the number of entries", material_count, limits.MAX_ENTRIES)
    records.skip_records("2d")
    names, integers = records.read_record("3d").parse_names_and_integers(
        particle_count + type_count + material_count, particle_count + 2 * (type_count + material_count)
    )
    data_types = [name.lower() for name in names[particle_count : particle_count + type_count]]
    if "nscat" not in data_types:
        raise InputError(f"it has no neutron scattering data (nscat), only {', '.join(data_types)}")
    neutron_index = integers[particle_count + data_types.index("nscat")] - 1
    structures = [
        records.read_reals("4d", group_count + 1) for group_count in integers[:particle_count].tolist()
    ]
    if not 0 <= neutron_index < particle_count:
        raise InputError("its nscat data belong to none of its particles")
    edges = structures[neutron_index]
    check_size(len(edges) - 1)
    materials = []
    for name, submaterial_count in zip(
        names[particle_count + type_count :],
        integers[particle_count + 2 * type_count :].tolist(),
        strict=False,
    ):
        with prefix_errors(name):
            weight_ratio, submaterials = _read_material(
                records, submaterial_count, data_types, len(edges) - 1
            )
        materials.append(
            PendingEntry(name, partial(_prepare_entry, name, weight_ratio, submaterials, options))
        )
    if records.next_record is not None:
        raise InputError(f"more records follow its {material_count} materials")
    return LibraryContents(len(edges) - 1, edges, materials)


def _read_material(
    records: _MatxsRecordStream, submaterial_count: int, data_types: list[str], group_count: int
) -> tuple[float, list[_Submaterial]]:
    header, *lines = [line for line in records.read_record("5d").lines if line.strip()]
    if len(lines) != submaterial_count:
        raise InputError(f"its 5d record lists {len(lines)} submaterials, expected {submaterial_count}")
    submaterials = []
    for line in lines:
        conditions, counts = (
            parse_fields(line[:24].ljust(24), 12),
            convert_to_integers(parse_fields(line[24:42].ljust(18), 6)),
        )
        if (
            counts is None
            or not 1 <= counts[0] <= len(data_types)
            or counts.min() < 0
            or np.isnan(conditions).any()
        ):
            raise InputError(f"its 5d record has the line {line[:72].decode('latin-1')!r}")
        type_number, vector_count, matrix_count = counts.tolist()
        submaterial = _Submaterial(float(conditions[0]), float(conditions[1]), data_types[type_number - 1])
        submaterials.append(submaterial)
        if submaterial.data_type not in _DATA_TYPES:
            for tag, data in [("6d", ["7d"])] * (vector_count > 0) + [("8d", ["9d", "10d"])] * matrix_count:
                records.read_record(tag)
                records.skip_records(*data)
            continue
        if vector_count:
            submaterial.vectors = _read_vectors(records, vector_count, group_count)
        for _ in range(matrix_count):
            name, matrix, constant = _read_matrix(records, group_count)
            earlier = submaterial.matrices.setdefault(name, matrix)
            if earlier is not matrix and not all(map(np.array_equal, earlier, matrix)):
                raise InputError(f"it has two different matrices named {name}")
            if constant:
                submaterial.constants[name] = constant
    return float(parse_fields(header[12:24].ljust(12), 12)[0]), submaterials


def _read_vectors(records: _MatxsRecordStream, vector_count: int, group_count: int) -> dict[str, np.ndarray]:
    limits.check_limit("the number of reactions", vector_count, 1000)
    names, bounds = records.read_record("6d").parse_names_and_integers(vector_count, 2 * vector_count)
    first, last = bounds.reshape(2, vector_count)
    if not ((first >= 1) & (first <= last + 1) & (last <= group_count)).all():
        raise InputError(f"a vector's band lies outside the {group_count} groups")
    vector, offset = index_runs(last - first + 1)
    table = np.zeros((vector_count, group_count))
    table[vector, first[vector] - 1 + offset] = records.read_reals("7d", len(vector))
    return {name.lower(): values for name, values in zip(names, table, strict=True)}


def _read_matrix(
    records: _MatxsRecordStream, group_count: int
) -> tuple[str, TransferMatrix, ConstantBlock | None]:
    (name,), integers = records.read_record("8d").parse_names_and_integers(1, 2 + 2 * group_count)
    (moment_count, constant_source_count), (lengths, last_sources) = (
        integers[:2].tolist(),
        integers[2:].reshape(2, group_count),
    )
    with prefix_errors(f"matrix {name}"):
        check_size(group_count, moment_count)
        outside = (lengths < 0) | ((lengths > 0) & ((last_sources > group_count) | (last_sources < lengths)))
        if outside.any() or not 0 <= constant_source_count <= group_count:
            raise InputError(f"a band lies outside the {group_count} groups")
        stored = records.read_reals("9d", int(lengths.sum()) * moment_count)
        sinks, offset = index_runs(lengths)
        start = (np.arange(len(sinks)) - offset) * moment_count + offset
        values = stored[start + np.arange(moment_count)[:, None] * lengths[sinks]]
        sources = last_sources[sinks] - 1 - offset
        constant = None
        if constant_source_count:
            block = records.read_reals("10d", group_count + constant_source_count)
            constant = ConstantBlock(
                np.pad(block[group_count:], (group_count - constant_source_count, 0)),
                block[:group_count],
            )
    return name.lower(), TransferMatrix(sources, sinks, values), constant


def _prepare_entry(
    name: str, weight_ratio: float, submaterials: list[_Submaterial], options: ReadOptions, log: ImportLog
) -> Entry:
    log.note_dropped(
        [
            f"data type {data_type}"
            for data_type in dict.fromkeys(
                submaterial.data_type
                for submaterial in submaterials
                if submaterial.data_type not in _DATA_TYPES
            )
        ]
    )
    by_type = {
        data_type: [submaterial for submaterial in submaterials if submaterial.data_type == data_type]
        for data_type in _DATA_TYPES
    }
    scattering_data = by_type["nscat"]
    if not scattering_data:
        raise InputError("it has no neutron scattering data (nscat)")
    states = {
        State(submaterial.temperature, submaterial.sigma_zero): NuclideReactions()
        for submaterial in scattering_data
    }
    limits.check_limit(
        "the number of temperatures", len({state.temperature for state in states}), limits.MAX_TEMPERATURES
    )
    first_state = next(iter(states))
    if weight_ratio > 0:
        states[first_state].extras["atomic_weight_ratio"] = np.array([weight_ratio])
    mt_by_name = dict(_MT_BY_NAME)
    for same_type in by_type.values():
        for submaterial in same_type:
            state = State(submaterial.temperature, submaterial.sigma_zero)
            if submaterial.sigma_zero == same_type[0].sigma_zero:
                state = state._replace(sigma_zero=first_state.sigma_zero)
            if state in states:
                _add_vectors(states[state], submaterial, same_type[0], log)
                _add_matrices(states[state], submaterial, same_type[0], mt_by_name)
    shielded = {
        mt for state in states if state.sigma_zero != first_state.sigma_zero for mt in states[state].matrices
    }
    for mt in shielded.intersection(states[first_state].constants, (FISSION, *PARTIAL_FISSION)):
        _repair_constant_block(list(states.values()), mt, log)
    return build_entry(name, states, options, log)


def _repair_constant_block(states: list[NuclideReactions], mt: int, log: ImportLog) -> None:
    """Rebuild the constant block of fission matrix `mt`, which NJOY 2016 corrupts in a shielded matrix.

    GROUPR uses the block below the energy at which the spectrum starts to vary, so the slowest full row has
    the same spectrum. Without that row or a nu, the block is left to be rejected.
    """
    first = states[0]
    vectors, matrix, constant = first.vectors, first.matrices[mt], first.constants[mt]
    assert constant is not None
    group_count, fission = len(constant.spectrum), vectors.get(mt)
    row_sums = matrix.compute_row_sums(group_count)
    nu = vectors.get(NU_PROMPT)
    if nu is None and NU_TOTAL in vectors:
        nu = vectors[NU_TOTAL] - vectors.get(NU_DELAYED, 0)
    is_valid = abs(constant.spectrum.sum() - 1) <= SPECTRUM_TOLERANCE
    if is_valid or nu is None or fission is None or not (row_sums > 0).any():
        return
    row = np.flatnonzero(row_sums > 0)[-1]
    spectrum = (
        np.bincount(matrix.sinks, matrix.values[0] * (matrix.sources == row), group_count) / row_sums[row]
    )
    for reactions in states:
        reactions.constants.pop(mt, None)
    first.constants[mt] = ConstantBlock(nu * fission * (np.arange(group_count) > row), spectrum)
    log.add_note(
        f"the constant block of MT{mt} is corrupt, as NJOY 2016 writes it: "
        "it is rebuilt from nu and the spectrum of the slowest full row"
    )


def _parse_mt_number(name: str) -> int | None:
    """Return the MT of a reaction `name`, which may be explicit (mt201) or have a breakup suffix (n03a)."""
    if match := re.fullmatch(r"mt *([0-9]+)", name):
        return int(match[1])
    return _MT_BY_NAME.get(name, _MT_BY_NAME.get(name[:3]) if re.match(r"n([0-9]{2}|cn)", name) else None)


def _add_vectors(
    reactions: NuclideReactions, submaterial: _Submaterial, first: _Submaterial, log: ImportLog
) -> None:
    """Add the vectors of `submaterial`. Except for spectra, later ones store differences from `first`."""
    for name, stored in submaterial.vectors.items():
        values = stored if submaterial is first else stored + first.vectors.get(name, 0)
        mt, is_higher_total = _parse_mt_number(name), bool(re.fullmatch(r"ntot[1-9]", name))
        if re.fullmatch(r"nwt[0-9]", name):
            continue
        if len(invalid := np.flatnonzero(np.isnan(values))):
            cause = f"vector {name} is not a number in group {invalid[0] + 1}"
            if mt in REQUIRED_VECTORS or is_higher_total or name == "chid":
                raise InputError(cause)
            log.note_dropped([cause])
        elif name == "chid":
            reactions.spectra[NU_DELAYED] = first.vectors.get(name, stored)[None]
        elif is_higher_total:
            reactions.higher_totals.append(values)
        elif mt is None:
            reactions.extras[name] = values
        else:
            reactions.vectors[mt] = values


def _add_matrices(
    reactions: NuclideReactions, submaterial: _Submaterial, first: _Submaterial, mt_by_name: dict[str, int]
) -> None:
    """Add the matrices of `submaterial`, which are differences from those of `first` if it is a later one."""
    for name, matrix in submaterial.matrices.items():
        if (mt := _parse_mt_number(name)) is None and submaterial.data_type == "ntherm":
            raise InputError(f"its thermal matrix {name} has none of NJOY's names")
        # The other scattering reactions get MT numbers above the ENDF range.
        mt = mt or mt_by_name.setdefault(name, 1000 + len(mt_by_name))
        if mt in SUMMED_MATRICES:
            continue
        if len(invalid := np.flatnonzero(np.isnan(matrix.values).any(axis=0))):
            source, sink = matrix.sources[invalid[0]] + 1, matrix.sinks[invalid[0]] + 1
            raise InputError(f"matrix {name}: it is not a number from group {source} to group {sink}")
        if submaterial is not first and name in first.matrices:
            base = first.matrices[name]
            if len(base.values) != len(matrix.values):
                raise InputError(f"matrix {name} has different orders in different submaterials")
            matrix = TransferMatrix(
                *(np.concatenate(pair, axis=-1) for pair in zip(base, matrix, strict=True))
            )
        reactions.matrices[mt] = matrix
        # NJOY repeats the constant block of the first sigma-zero, unshielded, for the later ones.
        if name in submaterial.constants and submaterial.sigma_zero == first.sigma_zero:
            if len(invalid := np.flatnonzero(np.isnan(submaterial.constants[name]).any(axis=0))):
                raise InputError(
                    f"matrix {name}: its constant block is not a number in group {invalid[0] + 1}"
                )
            reactions.constants[mt] = submaterial.constants[name]
