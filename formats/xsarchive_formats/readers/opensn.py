"""Reader of OpenSn and Chi-Tech text files (.xs, .cxs), each of one unnamed material."""

import re
from functools import partial

import numpy as np

from xsarchive_formats import limits
from xsarchive_formats.data.balance import compute_imbalance
from xsarchive_formats.data.delayed import MAX_DELAYED_FAMILIES
from xsarchive_formats.data.library import CrossSections, Entry
from xsarchive_formats.data.record import MACROSCOPIC
from xsarchive_formats.errors import InputError
from xsarchive_formats.readers.checks import note_imbalance
from xsarchive_formats.readers.contents import ImportLog, LibraryContents, PendingEntry
from xsarchive_formats.readers.exported_records import RECORD_KEY, parse_json_record
from xsarchive_formats.readers.files import LibraryFile, check_size
from xsarchive_formats.readers.opensn_fission import FISSION_BLOCKS, add_opensn_fission
from xsarchive_formats.readers.opensn_text import OpenSnBlock, parse_blocks
from xsarchive_formats.readers.options import ReadOptions

EV_COMMENT = "# Group edges are in eV"
# An invalid one of these is an error only if the other blocks do not determine the fission matrix.
_CONDITIONAL_BLOCKS = {"NU", "CHI", "CHI_PROMPT", "CHI_DELAYED", "PRECURSOR_FRACTIONAL_YIELDS"}
_EXTRA_NAMES = {"SIGMA_A": "absorption", "INV_VELOCITY": "inverse_velocity"}


def read_opensn(file: LibraryFile, options: ReadOptions) -> LibraryContents:
    """Read an OpenSn or Chi-Tech file.

    Parameters
    ----------
    file : LibraryFile
        The file to read.
    options : ReadOptions
        Reader options.

    Returns
    -------
    LibraryContents
        One entry, named after the file, with macroscopic cross sections in 1/cm.
    """
    text = file.read_text().decode(errors="replace")
    headers, blocks, ignored_lines = parse_blocks(text)
    if "NUM_GROUPS" not in headers or not blocks.keys() & {"SIGMA_T", "SIGMA_A"}:
        raise InputError("it needs a NUM_GROUPS line and a SIGMA_T block")
    if "TRANSFER_MOMENTS" in blocks and "NUM_MOMENTS" not in headers:
        raise InputError("it has TRANSFER_MOMENTS but no NUM_MOMENTS line")
    group_count, moment_count = headers["NUM_GROUPS"], max(1, headers.get("NUM_MOMENTS", 1))
    family_count = headers.get("NUM_PRECURSORS", 0)
    check_size(group_count, moment_count)
    limits.check_limit("the number of delayed families", family_count, MAX_DELAYED_FAMILIES)
    limits.check_limit("the number of blocks", len(blocks), 1000)
    notes = []
    if ignored_lines:
        notes.append(
            f"{len(ignored_lines)} lines of text outside the blocks are ignored, from line {ignored_lines[0]}"
        )
    edges = None
    if "GROUP_STRUCTURE" in blocks:
        edges = _read_edges(blocks.pop("GROUP_STRUCTURE"), group_count, EV_COMMENT in text, notes)
    declared_moments = headers.get("NUM_MOMENTS", 0)
    prepare_entry = partial(_prepare_entry, file.stem, blocks, group_count, declared_moments, family_count)
    comment = re.search(f"^# {RECORD_KEY} (.*)", text, re.MULTILINE)
    records = {file.stem: parse_json_record(comment[1]).record} if comment else {}
    return LibraryContents(group_count, edges, [PendingEntry(file.stem, prepare_entry)], notes, records)


def _read_edges(block: OpenSnBlock, group_count: int, is_in_ev: bool, notes: list[str]) -> np.ndarray | None:
    """Return the descending edges in eV, or None with a note if they are invalid. No solve uses them."""
    try:
        edges = block.read_edges()
    except InputError as error:
        notes.append(f"GROUP_STRUCTURE is not kept: {error}")
        return None
    if len(edges) != group_count + 1 or not (
        (np.diff(edges) < 0).all() and 0 <= edges[-1] <= edges[0] < np.inf
    ):
        notes.append(f"GROUP_STRUCTURE is not kept: it is not {group_count + 1} edges, the highest first")
        return None
    if is_in_ev:
        return edges
    unit, scale = ("MeV", 1e6) if edges[0] < 1000 else ("eV", 1)
    notes.append(f"the edges have no stated unit; the highest is {edges[0]:g}, so {unit} is assumed")
    return edges * scale


def _prepare_entry(
    name: str,
    blocks: dict[str, OpenSnBlock],
    group_count: int,
    moment_count: int,
    family_count: int,
    log: ImportLog,
) -> Entry:
    log.add_note(MACROSCOPIC)
    shapes = {
        "TRANSFER_MOMENTS": (max(1, moment_count), group_count, group_count),
        "PRODUCTION_MATRIX": (group_count, group_count),
        "CHI_DELAYED": (group_count, family_count),
        "PRECURSOR_DECAY_CONSTANTS": (family_count,),
        "PRECURSOR_FRACTIONAL_YIELDS": (family_count,),
    }
    required = {"SIGMA_T" if "SIGMA_T" in blocks else "SIGMA_A", "TRANSFER_MOMENTS", *FISSION_BLOCKS}
    required -= _CONDITIONAL_BLOCKS
    arrays, errors = {}, []
    for key, block in blocks.items():
        if 0 in (shape := shapes.get(key, (group_count,))):
            log.note_dropped([f"{key}, since there is no NUM_PRECURSORS"])
            continue
        try:
            arrays[key] = block.to_dense(*shape)
        except InputError as error:
            if key in required:
                raise
            log.note_dropped([f"{key}, since {error}"])
            errors += [error] * (key in _CONDITIONAL_BLOCKS)
    fission = {key: arrays.pop(key) for key in FISSION_BLOCKS if key in arrays}
    scatter = arrays.pop("TRANSFER_MOMENTS", np.zeros((1, group_count, group_count)))
    row_sums = scatter[0].sum(axis=1)
    if "SIGMA_T" not in arrays:
        log.add_note("the total is absorption plus scattering, since the file has none")
    total = arrays.pop("SIGMA_T") if "SIGMA_T" in arrays else arrays["SIGMA_A"] + row_sums
    state = CrossSections(total, scatter, extras=_build_extras(arrays, log))
    try:
        state = add_opensn_fission(state, fission, log)
    except InputError as error:
        raise (errors[0] if errors else error) from None
    if "TRANSFER_MOMENTS" not in blocks:
        _check_pure_absorber(state, moment_count, family_count, "SIGMA_T" in blocks)
        log.add_note("there is no TRANSFER_MOMENTS block, so nothing scatters")
    note_imbalance(compute_imbalance(total, row_sums, state.extras), log)
    return Entry.from_states(name, [state])


def _build_extras(arrays: dict[str, np.ndarray], log: ImportLog) -> dict[str, np.ndarray]:
    extras = {}
    if (speed := arrays.pop("VELOCITY", None)) is not None:
        extras["inverse_velocity"] = np.divide(1, speed, out=np.zeros(len(speed)), where=abs(speed) > 1e-300)
    if (decay := arrays.pop("PRECURSOR_DECAY_CONSTANTS", np.zeros(1))).any():
        extras["decay_rate"] = decay
    if unknown := [key for key in arrays if key not in _EXTRA_NAMES]:
        log.add_note(f"carried as extras, and not used in solving: {', '.join(unknown)}")
    return extras | {_EXTRA_NAMES.get(key, key.lower()): array for key, array in arrays.items()}


def _check_pure_absorber(state: CrossSections, moment_count: int, family_count: int, has_total: bool) -> None:
    """Reject a file with no transfer block if its other data imply scattering."""
    absorption = state.extras.get("absorption") if has_total else None
    is_multigroup_fuel = state.nu_fission is not None and len(state.total) > 1
    if absorption is not None:
        imbalance = compute_imbalance(state.total, np.zeros(len(absorption)), state.extras)
        evidence = "SIGMA_A is less than SIGMA_T" if moment_count and imbalance.any() else None
    elif moment_count > 1 or (moment_count and (family_count or is_multigroup_fuel)):
        evidence = f"NUM_MOMENTS is {moment_count}"
    else:
        evidence = None
    if evidence:
        raise InputError(
            f"it is truncated: {evidence}, but there is no TRANSFER_MOMENTS block. "
            "For a material that does not scatter, write an empty block"
        )
