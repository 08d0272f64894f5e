"""Writer of OpenSn's .xs files, each of one material at one state."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from xsarchive_formats.data.delayed import DelayedData, get_group_vector
from xsarchive_formats.data.library import CrossSections
from xsarchive_formats.readers.exported_records import RECORD_KEY, format_json_record
from xsarchive_formats.readers.opensn import EV_COMMENT
from xsarchive_formats.readers.opensn_text import KEYWORDS
from xsarchive_formats.support.formatting import escape_control_characters
from xsarchive_formats.writers.common import (
    SPLIT_FISSION_EXTRAS,
    ExportJob,
    ExportState,
    compute_prompt_vectors,
    get_atomic_weight_ratio,
    get_fission_cross_section,
    normalise_fission_vectors,
)


def can_write_precursors(job: ExportJob) -> bool:
    """Return whether every fissile material fits OpenSn's form for precursors, which needs all or none."""
    library = job.problem_library or job.library
    return job.spectrum_fluxes is None and all(
        _split_fission(data, job.tolerance) is not None
        for name, info in library.entries.items()
        if info.fissile
        for index in range(info.state_count)
        if (data := library.read(name, index)).get_production().any()
    )


def write_state(path: Path, state: ExportState, job: ExportJob, has_precursors: bool) -> None:
    """Write one entry at one state as an .xs file. OpenSn reads the values as 1/cm.

    Parameters
    ----------
    path : Path
        Output file.
    state : ExportState
        One entry at one state.
    job : ExportJob
        The export, which receives the notes on data loss.
    has_precursors : bool
        The result of `can_write_precursors`.
    """
    data, edges = state.data, job.library.edges
    blocks, written = {"SIGMA_T": data.total}, []
    if data.total.min() < 0:
        job.add_note("a negative total is written unclipped, and OpenSn will reject it", state.name)
    if get_atomic_weight_ratio(data):
        job.add_note(
            "these look microscopic (barns), but OpenSn reads 1/cm: mix them with --problem", state.name
        )
    for name, block, minimum in (("absorption", "SIGMA_A", 0), ("inverse_velocity", "INV_VELOCITY", 1e-300)):
        if (values := get_group_vector(data, name)) is not None and values.min() >= minimum:
            blocks[block] = values
            written.append(name)
    if data.get_production().any():
        fission_blocks, stored_extras = _build_fission_data(state, job, has_precursors)
        blocks |= fission_blocks
        written += stored_extras
    job.note_dropped(state, written)
    job.add_note("the format has no names or temperatures: they are written only as a comment")

    temperature_text = "" if state.temperature is None else f" at {state.temperature:g} K"
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.write(f"# {escape_control_characters(state.name)}{temperature_text}, exported by xsarchive\n")
        record = format_json_record(job.build_exported_info(state.name), job.provenance)
        file.write(f"# {RECORD_KEY} {record}\n")
        file.write(f"NUM_GROUPS {len(data.total)}\nNUM_MOMENTS {len(data.scatter)}\n")
        if "CHI_DELAYED" in blocks:
            file.write(f"NUM_PRECURSORS {blocks['CHI_DELAYED'].shape[1]}\n")
        if edges is not None:
            file.write(f"\n{EV_COMMENT}\nGROUP_STRUCTURE_BEGIN\n")
            file.writelines(f"{edge!r}\n" for edge in edges.tolist())
            file.write("GROUP_STRUCTURE_END\n")
        for name, array in (blocks | {"TRANSFER_MOMENTS": data.scatter}).items():
            file.writelines(_format_block(name, array))


def _format_block(name: str, array: np.ndarray) -> Iterator[str]:
    """Yield the text of a block: every element of a vector, and the non-zero elements of a matrix."""
    yield f"\n{name}_BEGIN\n"
    keyword = KEYWORDS.get(name, ())[:1]
    for leading in np.ndindex(array.shape[:-1]):
        row = array[leading]
        columns = np.flatnonzero(row) if keyword else np.arange(len(row))
        line = " ".join([*keyword, *map(str, leading), "{} {!r}\n"])
        yield "".join(map(line.format, columns.tolist(), row[columns].tolist()))
    yield f"{name}_END\n"


def _split_fission(
    data: CrossSections, tolerance: float
) -> tuple[np.ndarray, np.ndarray, DelayedData] | None:
    """Return the prompt production, the prompt spectrum and the families, if OpenSn accepts them."""
    delayed = DelayedData.from_cross_sections(data)
    if delayed is None or delayed.decay is None or not delayed.has_decay_constants:
        return None
    is_active = delayed.rates.any(axis=1)
    # OpenSn's fractional yields of the delayed families are independent of the group.
    rates = np.outer(delayed.rates[is_active].sum(axis=1) / delayed.rates.sum(), delayed.rates.sum(axis=0))
    averaged = DelayedData(rates, delayed.spectra[is_active], delayed.decay[is_active])
    if (vectors := compute_prompt_vectors(data, averaged, tolerance)) is None:
        return None
    (production, chi), fission = vectors, get_group_vector(data, "fission")
    is_nu_valid = fission is None or ((production > fission) | (production == 0)).all()
    if not is_nu_valid or chi.min() < -1e-14 or min(rates.min(), averaged.spectra.min()) < 0:
        return None
    return production, chi.clip(0), averaged


def _build_fission_data(
    state: ExportState, job: ExportJob, has_precursors: bool
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return the blocks of the OpenSn form that preserves the fission matrix, and the extras written."""
    data = state.data
    assert data.nu_fission is not None
    fission, stored = get_fission_cross_section(state, job), DelayedData.from_cross_sections(data)

    def compute_nu(production: np.ndarray) -> np.ndarray:
        return np.divide(production, fission, out=np.zeros(len(fission)), where=fission > 0)

    if stored is not None and has_precursors and (parts := _split_fission(data, job.tolerance)):
        prompt, chi, delayed = parts
        if not np.allclose(delayed.rates, stored.rates[stored.rates.any(axis=1)], rtol=1e-6, atol=0):
            job.add_note("the delayed families' yields are averaged over the groups", state.name)
        job.add_note("OpenSn omits the delayed neutrons unless its option use_precursors is set")
        blocks = {
            "SIGMA_F": fission,
            "NU_PROMPT": compute_nu(prompt),
            "NU_DELAYED": compute_nu(delayed.rates.sum(axis=0)),
            "CHI_PROMPT": chi,
            "CHI_DELAYED": delayed.spectra.T,
            "PRECURSOR_DECAY_CONSTANTS": np.asarray(delayed.decay),
            "PRECURSOR_FRACTIONAL_YIELDS": delayed.rates.sum(axis=1) / delayed.rates.sum(),
        }
        return blocks, ["fission", *SPLIT_FISSION_EXTRAS]
    if stored is not None:
        job.add_note(
            "prompt and delayed fission are written combined: not every fuel fits OpenSn's precursor form",
            state.name,
        )
    if data.chi is None or data.chi.min() < 0:  # OpenSn rejects a negative CHI
        return {"SIGMA_F": fission, "PRODUCTION_MATRIX": np.asarray(data.get_fission_matrix()).T}, ["fission"]
    production, chi = normalise_fission_vectors(data.nu_fission, data.chi)
    return {"SIGMA_F": fission, "NU": compute_nu(production), "CHI": chi}, ["fission"]
