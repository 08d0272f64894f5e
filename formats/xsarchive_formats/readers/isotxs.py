"""Reader of CCCC ISOTXS files."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from xsarchive_formats import limits
from xsarchive_formats.data.balance import IMBALANCE_EXTRA, remove_noise
from xsarchive_formats.data.library import CrossSections, Entry, validate_spectrum
from xsarchive_formats.data.record import MICROSCOPIC
from xsarchive_formats.data.source import EntryInfo
from xsarchive_formats.errors import InputError
from xsarchive_formats.readers import cccc
from xsarchive_formats.readers.cccc import CcccRecord
from xsarchive_formats.readers.checks import note_imbalance, select_finite_extras
from xsarchive_formats.readers.contents import ImportLog, LibraryContents, PendingEntry
from xsarchive_formats.readers.exported_records import parse_isotxs_fields
from xsarchive_formats.readers.files import LibraryFile, check_size
from xsarchive_formats.readers.isotxs_scattering import BLOCK_TYPES, IsotxsScattering, ScatteringBlock
from xsarchive_formats.readers.options import ReadOptions
from xsarchive_formats.support.validation import prefix_errors

NEUTRON_MASS = 1.00866491595  # atomic mass units
JOULES_PER_EV = 1.602176634e-19
PARTIALS = ("n_alpha", "n_p", "n2n", "n_d", "n_t")  # in the order of their flags and rows


def read_isotxs_binary(file: LibraryFile, options: ReadOptions) -> LibraryContents:
    """Read an ISOTXS file in Fortran sequential binary form.

    Parameters
    ----------
    file : LibraryFile
        The file to read.
    options : ReadOptions
        Reader options.

    Returns
    -------
    LibraryContents
        One entry per isotope, with microscopic cross sections in barns.
    """
    return _read_library_records(cccc.iterate_binary_records(file.read_bytes()), options)


def read_isotxs_text(file: LibraryFile, options: ReadOptions) -> LibraryContents:
    """Read an ISOTXS file in ARMI's text form. See `read_isotxs_binary`."""
    return _read_library_records(cccc.iterate_text_records(file.read_text()), options)


@dataclass(frozen=True, eq=False)
class _Isotope:
    name: str
    constants: list[float]
    vectors: dict[str, np.ndarray]
    blocks: list[ScatteringBlock]
    dropped: list[str]
    has_spectrum_matrix: bool
    identifiers: str  # HIDENT and HMAT


class _CcccRecordStream:
    """A record iterator with one record of lookahead."""

    def __init__(self, records: Iterator[CcccRecord]) -> None:
        self._records = records
        self.next_record = next(records, None)

    def read_record(self) -> CcccRecord:
        if (record := self.next_record) is None:
            raise InputError("unexpected end of file")
        self.next_record = next(self._records, None)
        return record


def _read_library_records(stream: Iterator[CcccRecord], options: ReadOptions) -> LibraryContents:
    records = _CcccRecordStream(stream)
    records.read_record()
    with records.read_record() as record:
        group_count, isotope_count, _, _, _, spectrum_count, block_count, sub_block_count = (
            record.read_integers(8).tolist()
        )
    check_size(group_count)
    limits.check_limit("the number of entries", isotope_count, limits.MAX_ENTRIES)
    if block_count < 0 or not 1 <= sub_block_count <= limits.MAX_GROUPS:
        raise InputError(f"its control record has NSCMAX = {block_count} and NSBLOK = {sub_block_count}")
    with records.read_record() as record:
        title = record.read_text(96)
        names = [record.read_text(8) or f"isotope{index + 1}" for index in range(isotope_count)]
        shared_vectors = {"chi": record.read_reals(group_count)} if spectrum_count == 1 else {}
        speed, edges = record.read_reals(group_count), record.read_reals(group_count + 1)
        record.read_integers(isotope_count)
    if spectrum_count > 1:
        records.read_record()  # a file-wide spectrum matrix
    if (speed > 0).all():
        shared_vectors["inverse_velocity"] = 1 / speed
    materials, entry_records = [], {}
    for name in names:
        with prefix_errors(name):
            isotope = _read_isotope(records, name, group_count, block_count, sub_block_count, shared_vectors)
        materials.append(PendingEntry(name, partial(_prepare_entry, isotope, options)))
        if entry_record := parse_isotxs_fields(title, isotope.identifiers):
            entry_records[name] = entry_record
    if records.next_record is not None:
        raise InputError(f"more records follow its {isotope_count} isotopes")
    return LibraryContents(group_count, edges, materials, records=entry_records)


def _read_isotope(
    records: _CcccRecordStream,
    name: str,
    group_count: int,
    block_count: int,
    sub_block_count: int,
    shared_vectors: dict[str, np.ndarray],
) -> _Isotope:
    with records.read_record() as record:
        record.read_text(8)
        identifiers = record.read_text(8) + record.read_text(8)
        constants = record.read_reals(6).tolist()
        integers = record.read_integers(11 + 2 * block_count * (1 + group_count))
    _, spectrum_count, fissile, *flags, total_moment_count, transport_moment_count, direction_count = (
        integers[:11].tolist()
    )
    block_ids, order_counts = integers[11 : 11 + 2 * block_count].reshape(2, block_count).tolist()
    lengths, in_group = integers[11 + 2 * block_count :].reshape(2, block_count, group_count)
    if total_moment_count < 1 or min(transport_moment_count, direction_count) < 0:
        raise InputError(
            f"it has LTOT = {total_moment_count}, LTRN = {transport_moment_count} "
            f"and ISTRPD = {direction_count}"
        )
    rows = ["capture", *["fission", "nu"] * (fissile > 0), *["chi"] * (spectrum_count == 1)]
    rows += [row for row, flag in zip(PARTIALS, flags, strict=True) if flag > 0]
    with records.read_record() as record:
        table = record.read_reals(
            (transport_moment_count + total_moment_count + len(rows) + direction_count) * group_count
        ).reshape(-1, group_count)
    vectors = {
        "total": table[transport_moment_count],
        **dict(zip(rows, table[transport_moment_count + total_moment_count :], strict=False)),
    }
    if transport_moment_count:
        vectors["transport"] = table[0]
    if spectrum_count > 1:
        records.read_record()  # the isotope's spectrum matrix
    dropped = ["higher moments of the total and transport cross sections"] * (
        max(total_moment_count, transport_moment_count) > 1
    )
    dropped += ["directional transport cross sections"] * (direction_count > 0)
    blocks = [
        _read_block(
            records, block_ids[index], order_counts[index], lengths[index], in_group[index], sub_block_count
        )
        for index in range(block_count)
        if order_counts[index] > 0
    ]
    return _Isotope(
        name, constants, shared_vectors | vectors, blocks, dropped, spectrum_count > 1, identifiers
    )


def _read_block(
    records: _CcccRecordStream,
    block_id: int,
    order_count: int,
    lengths: np.ndarray,
    in_group: np.ndarray,
    sub_block_count: int,
) -> ScatteringBlock:
    group_count, first_order = len(lengths), block_id % 100
    if (kind := block_id - first_order) not in BLOCK_TYPES:
        raise InputError(f"a scattering block has the unknown type {block_id}")
    check_size(group_count, first_order + order_count)
    first_sources = np.arange(group_count) + in_group - 1
    if (
        (lengths < 0) | ((lengths > 0) & ((first_sources >= group_count) | (first_sources + 1 < lengths)))
    ).any():
        raise InputError(f"a band of its {BLOCK_TYPES[kind]} block lies outside the {group_count} groups")
    sinks_per_record = -(-group_count // sub_block_count)
    sizes = (
        np.bincount(np.arange(group_count) // sinks_per_record, lengths, sub_block_count).astype(np.int64)
        * order_count
    )
    parts = [np.empty(0)]
    for size in sizes.tolist():
        # NJOY writes no record for an empty sub-block; other codes write an empty one.
        if size or (records.next_record is not None and records.next_record.size == 0):
            with records.read_record() as record:
                parts.append(record.read_reals(size))
    return ScatteringBlock(
        kind, first_order, order_count, lengths, first_sources, sinks_per_record, np.concatenate(parts)
    )


def _check_finite(isotope: _Isotope) -> None:
    """Reject NaN and infinity in the data that a solve uses."""
    for row in ("total", *("fission", "nu", "chi") * ("nu" in isotope.vectors)):
        if row in isotope.vectors and not (is_finite := np.isfinite(isotope.vectors[row])).all():
            raise InputError(f"its {row} is not a number in group {np.argmin(is_finite) + 1}")
    for block in isotope.blocks:
        if not (is_finite := np.isfinite(block.values)).all():
            sink = np.searchsorted(
                np.cumsum(block.lengths) * block.order_count, np.argmin(is_finite), "right"
            )
            raise InputError(
                f"its {BLOCK_TYPES[block.kind]} block is not a number near sink group {sink + 1}"
            )


def _prepare_entry(isotope: _Isotope, options: ReadOptions, log: ImportLog) -> Entry:
    _check_finite(isotope)
    log.add_note(MICROSCOPIC)
    log.note_dropped(isotope.dropped)
    extras = dict(isotope.vectors)
    total, nu, chi = extras.pop("total"), extras.pop("nu", None), extras.pop("chi", None)
    mass, fission_joules, _, temperature, _, _ = isotope.constants
    extras["absorption"] = np.sum(
        [extras[row] for row in ("capture", "fission", *PARTIALS) if row in extras and row != "n2n"], axis=0
    )
    if 0 < mass < np.inf:
        extras["atomic_weight_ratio"] = np.array([mass / NEUTRON_MASS])
    production = None if nu is None or not (nu * extras["fission"]).any() else nu * extras["fission"]
    if production is not None:
        if isotope.has_spectrum_matrix:
            raise InputError("its fission spectrum is a matrix (ICHI > 1), which is not read")
        if chi is None:
            raise InputError(
                "it is fissile, but neither it nor the file has a fission spectrum vector; "
                "a file-wide matrix (ICHIST > 1) is not read"
            )
        validate_spectrum("its fission spectrum", chi)
        if 0 < fission_joules < np.inf:
            extras["kappa_fission"] = extras["fission"] * (fission_joules / JOULES_PER_EV)
    absorption = np.nan_to_num(extras["absorption"], posinf=0, neginf=0)
    extras = select_finite_extras(extras, log)
    scattering = IsotxsScattering.from_blocks(
        isotope.blocks, total, absorption, extras.get("n2n"), options, log
    )
    if "absorption" in extras:
        deficit = remove_noise((total - absorption - scattering.row_sums).clip(0), total)
        note_imbalance(deficit, log)
        extras |= {IMBALANCE_EXTRA: deficit} if deficit.any() else {}
    temperatures = (round(temperature, 2),) if temperature > 0 else ()
    info = EntryInfo(isotope.name, temperatures, scattering.shape[0] - 1, production is not None)
    vectors = CrossSections(total, np.empty(0), production, chi if info.fissile else None, extras)
    return Entry(info, partial(_assemble_cross_sections, vectors, scattering))


def _assemble_cross_sections(
    vectors: CrossSections, scattering: IsotxsScattering, state_index: int
) -> CrossSections:
    return replace(vectors, scatter=scattering.build_matrices())
