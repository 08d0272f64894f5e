"""Writer of CCCC ISOTXS, as ARMI reads it: little-endian, with one block per reaction and order.

ARMI ignores total scattering blocks, and doubles the (n,2n) block. All scattering is therefore written as
elastic, except for the share of each row that accounts for its multiplication:

    sigma_n2n[g]       = sum_h S_0[g, h] - (sigma_t[g] - sigma_a[g])
    S_n2n[g, h]        = S_0[g, h] sigma_n2n[g] / sum_h S_0[g, h]
    S_elastic,0[g, h]  = S_0[g, h] - 2 S_n2n[g, h]

Capture takes any remainder, so that the partial cross sections sum to the total.
"""

import re
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import ArrayLike

from xsarchive_formats.data.balance import compute_imbalance
from xsarchive_formats.data.delayed import get_group_vector
from xsarchive_formats.errors import InputError
from xsarchive_formats.readers.exported_records import format_isotxs_fields, format_isotxs_title
from xsarchive_formats.readers.isotxs import JOULES_PER_EV, NEUTRON_MASS, PARTIALS
from xsarchive_formats.support.ragged import find_row_extents, index_runs
from xsarchive_formats.writers.common import (
    ExportJob,
    ExportState,
    collapse_fission_matrix,
    get_atomic_weight_ratio,
    get_fission_cross_section,
    make_unique_label,
)

_ELASTIC, _N2N = 100, 300  # block types
_MIN_N2N = 1e-4  # of the total: a smaller excess of scattering is rounding
_ROUNDING = 1e-6  # of the total
_MAX_THERMAL_EDGE = 0.1  # eV; a library whose lowest edge is higher has no thermal groups


def write_isotxs(path: Path, job: ExportJob) -> None:
    """Write a binary ISOTXS file with one isotope per entry and temperature.

    Parameters
    ----------
    path : Path
        Output file.
    job : ExportJob
        The export, which receives the notes on data loss.
    """
    entries, group_count, edges = job.library.entries, job.library.groups, job.get_edges()
    if (np.diff(edges.astype(np.float32)) >= 0).any():
        raise InputError("two group edges are equal in the 7 digits that ISOTXS keeps")
    job.add_note("ISOTXS keeps about 7 digits")
    isotope_count = sum(info.state_count for info in entries.values())
    block_count = max(info.order for info in entries.values()) + 2  # the (n,2n) block is the last
    labels: list[str] = []
    used_names: set[str] = set()
    starts, max_bandwidths, speed = [0], np.zeros(2, int), np.zeros(group_count)
    title = format_isotxs_title(
        [info.record for info in entries.values()], job.provenance.get("source_sha256")
    )
    program = f"xsarchive {job.provenance.get('version', '')}"  # HUSE

    def write_header(file: BinaryIO) -> None:
        _write_record(file, _encode_text(f"ISOTXS  {program:.16}", 24), _encode_integers([1]))
        _write_record(
            file,
            _encode_integers(
                [group_count, isotope_count, *max_bandwidths, block_count - 2, 0, block_count, 1]
            ),
        )
        names = b"".join(_encode_text(label, 8) for label in labels).ljust(8 * isotope_count)
        offsets = np.resize(starts, isotope_count)
        _write_record(
            file,
            _encode_text(title, 96),
            names,
            _encode_reals([*speed, *edges]),
            _encode_integers(offsets),
        )

    with path.open("wb") as file:
        write_header(file)  # a placeholder, rewritten after the isotopes
        for state in job.iterate_states():
            labels.append(make_unique_label(re.sub(r"[^ -~]", "_", state.name).strip() or "_", used_names, 8))
            if labels[-1] != state.name or entries[state.name].state_count > 1:
                temperature_text = "" if state.temperature is None else f" at {state.temperature:g} K"
                job.add_note(f"{state.name!r}{temperature_text} is written as isotope {labels[-1]!r}")
            inverse_velocity = get_group_vector(state.data, "inverse_velocity")
            if inverse_velocity is not None and inverse_velocity.min() > 0 and not speed.any():
                speed = 1 / inverse_velocity
            shares_speed = inverse_velocity is not None and np.allclose(
                inverse_velocity * speed, 1, rtol=1e-6
            )
            bandwidths, record_count = _write_isotope(file, labels[-1], state, block_count, shares_speed, job)
            max_bandwidths = np.maximum(max_bandwidths, bandwidths)
            starts.append(starts[-1] + record_count)
        if not speed.any():
            job.add_note("the source has no neutron speeds: zeros are written")
        file.seek(0)
        write_header(file)


def _write_isotope(
    file: BinaryIO, label: str, state: ExportState, block_count: int, shares_speed: bool, job: ExportJob
) -> tuple[np.ndarray, int]:
    """Write one isotope. Return its maximum upscatter and downscatter in groups, and its record count."""
    data = state.data
    group_indices = np.arange(len(data.total))
    fission_rows, joules = _build_fission_data(state, job) if data.get_production().any() else ([], 0.0)
    absorption, n2n = _balance_reactions(state, job)
    vectors = {name: n2n if name == "n2n" else get_group_vector(data, name) for name in PARTIALS}
    partials = {name: values for name, values in vectors.items() if values is not None}
    transport = get_group_vector(data, "transport")
    if transport is None:
        transport = data.total - data.scatter[1:2].sum(axis=(0, 2))
    capture = absorption - sum(
        [*fission_rows[:1], *(values for name, values in partials.items() if name != "n2n")]
    )
    written = ["absorption", "capture", "fission", "transport", "atomic_weight_ratio", *PARTIALS]
    job.note_dropped(state, written + ["inverse_velocity"] * shares_speed + ["kappa_fission"] * bool(joules))

    lengths, in_group = (
        np.zeros((block_count, len(group_indices)), int),
        np.ones((block_count, len(group_indices)), int),
    )
    matrices = dict(enumerate(data.scatter))  # by block index
    if n2n is not None and n2n.any():
        shares = np.divide(n2n, data.scatter[0].sum(axis=1), out=np.zeros(len(n2n)), where=n2n > 0)
        matrices[block_count - 1] = shares[:, None] * data.scatter[0]
        matrices[0] = data.scatter[0] - 2 * matrices[block_count - 1]
    bands = []
    for index, matrix in matrices.items():
        # Every band includes its sink group, so that the position of in-group scattering lies within it.
        first_sources, last_sources = find_row_extents(
            (matrix.T != 0) | (group_indices[:, None] == group_indices)
        )
        lengths[index], in_group[index] = last_sources - first_sources + 1, last_sources - group_indices + 1
        sink, offset = index_runs(lengths[index])
        bands.append(matrix[last_sources[sink] - offset, sink])
    fissile = int(bool(fission_rows))
    flags = [0, fissile, fissile, *(name in partials for name in PARTIALS), 1, 1, 0]
    _write_record(
        file,
        _encode_text(label, 8)
        + _encode_text(format_isotxs_fields(job.build_exported_info(state.name, is_isotxs=True).record), 16),
        _encode_reals(
            [get_atomic_weight_ratio(data) * NEUTRON_MASS, joules, 0, state.temperature or 0, 0, 0]
        ),
        _encode_integers(
            [
                *flags,
                *range(_ELASTIC, _ELASTIC + block_count - 1),
                _N2N,
                *(index in matrices for index in range(block_count)),
            ]
        ),
        _encode_integers([lengths, in_group]),
    )
    _write_record(file, _encode_reals([transport, data.total, capture, *fission_rows, *partials.values()]))
    for band in bands:
        _write_record(file, _encode_reals(band))
    return np.array([(in_group - 1).max(), (lengths - in_group).max()]), 2 + len(bands)


def _balance_reactions(state: ExportState, job: ExportJob) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the absorption and any (n,2n) cross section that balance the total and the P0 row sums."""
    data = state.data
    emitted, scale = data.scatter[0].sum(axis=1), abs(data.total)
    absorption, stored = get_group_vector(data, "absorption"), get_group_vector(data, "n2n")
    n2n = np.zeros(len(emitted)) if stored is None else stored.clip(0)
    if absorption is None:
        job.add_note("absorption is not stored: capture is written as what balances the total", state.name)
        absorption = (data.total - emitted + n2n).clip(0)
    excess = emitted - (data.total - absorption)
    n2n = np.where(abs(excess - n2n) > _MIN_N2N * scale, excess.clip(0), n2n) * (emitted > 0)
    balanced = data.total - emitted + n2n
    if job.library.edges is not None and job.library.edges[-1] > _MAX_THERMAL_EDGE:
        # Neutrons that scatter below the last group are not captured, and a solve must still detect them.
        balanced -= compute_imbalance(data.total, emitted, data.extras).clip(0)
    if (abs(balanced - absorption) > _MIN_N2N * scale).any():
        job.add_note("capture is changed where the stored absorption does not balance the total", state.name)
    absorption = np.where(abs(balanced - absorption) > _ROUNDING * scale, balanced, absorption)
    return absorption, n2n if n2n.any() or stored is not None else None


def _build_fission_data(state: ExportState, job: ExportJob) -> tuple[list[np.ndarray], float]:
    """Return the fission, nu and chi rows, and the energy per fission in J (0 if it varies by group)."""
    data = state.data
    assert data.nu_fission is not None
    production, chi = (
        collapse_fission_matrix(data.nu_fission) if data.chi is None else (data.nu_fission, data.chi)
    )
    if data.chi is None:
        redistributed = abs(data.nu_fission - np.outer(production, chi)).sum(axis=1) / 2
        if (
            fraction := np.divide(redistributed, production, out=redistributed, where=production > 0).max()
        ) > 1e-7:
            job.add_note(
                "the fission matrix is reduced to one spectrum, which changes k: "
                f"up to {100 * fraction:.2g}% of a group's fission neutrons are emitted in other groups. "
                "With --problem the spectrum is weighted by the flux",
                state.name,
            )
    fission, energy = get_fission_cross_section(state, job), get_group_vector(data, "kappa_fission")
    energy_per_fission = 0.0 if energy is None else energy.sum() / fission.sum()
    is_uniform = energy is not None and np.allclose(energy, energy_per_fission * fission, rtol=1e-6, atol=0)
    nu = np.divide(production, fission, out=np.zeros(len(fission)), where=fission > 0)
    return [fission, nu, chi], energy_per_fission * JOULES_PER_EV * is_uniform


def _write_record(file: BinaryIO, *parts: bytes) -> None:
    size_marker = _encode_integers([sum(map(len, parts))])
    file.writelines([size_marker, *parts, size_marker])


def _encode_text(text: str, width: int) -> bytes:
    return text.encode("ascii").ljust(width)


def _encode_integers(values: ArrayLike) -> bytes:
    return np.asarray(values, "<i4").tobytes()


def _encode_reals(values: ArrayLike) -> bytes:
    numbers = np.asarray(values, np.float64)
    if abs(numbers).max() > np.finfo(np.float32).max:
        raise InputError(f"{abs(numbers).max():g} is too large for the 4-byte reals of ISOTXS")
    return numbers.astype("<f4").tobytes()
