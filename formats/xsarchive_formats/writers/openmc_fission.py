"""Fission datasets of an OpenMC MGXS file.

OpenMC divides every fission row, spectrum and delayed family by its sum, and never finishes sampling from the
NaN that an empty one leaves in a mixture. Each empty one is therefore given `PLACEHOLDER_PRODUCTION`.
"""

import numpy as np

from xsarchive_formats.data.delayed import DelayedData, get_group_vector, mix_families
from xsarchive_formats.data.library import CrossSections
from xsarchive_formats.readers.openmc_fission import PLACEHOLDER_PRODUCTION
from xsarchive_formats.writers.common import (
    SPLIT_FISSION_EXTRAS,
    ExportJob,
    ExportState,
    collapse_fission_matrix,
    compute_prompt_vectors,
    get_fission_cross_section,
    normalise_fission_vectors,
)

_MAX_FAMILY_COUNT = 8  # OpenMC crashes on more
_NEGATIVE_PROMPT_LIMIT = 1e-5  # of a group's production: less is the noise of a bounded archive


def get_writable_delayed_data(data: CrossSections) -> DelayedData | None:
    """Return at most 8 families, or None without decay constants: OpenMC would lose those neutrons."""
    delayed = DelayedData.from_cross_sections(data)
    if delayed is None or not delayed.has_decay_constants:
        return None
    return (
        delayed
        if len(delayed.rates) <= _MAX_FAMILY_COUNT
        else mix_families([(1, delayed)], _MAX_FAMILY_COUNT)
    )


def build_fission_datasets(
    state: ExportState, family_count: int, job: ExportJob
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Build the fission datasets of a fissile entry.

    Parameters
    ----------
    state : ExportState
        One entry at one state.
    family_count : int
        The number of delayed families, which OpenMC requires to be the same for every entry.
    job : ExportJob
        The export, which receives the notes on data loss.

    Returns
    -------
    tuple[dict[str, np.ndarray], list[str]]
        The datasets by name, and the names of the extras that they represent.
    """
    data, delayed = state.data, get_writable_delayed_data(state.data)
    if delayed is not None and len(delayed.rates) <= family_count:
        if len(delayed.rates) < len(data.extras["decay_rate"]):
            job.add_note(
                f"OpenMC allows {_MAX_FAMILY_COUNT} delayed families: those with the closest decay "
                "constants are merged, which keeps the mean lifetime",
                state.name,
            )
        arrays, written = (
            _build_with_families(data, _pad_families(delayed, family_count), job),
            list(SPLIT_FISSION_EXTRAS),
        )
    else:
        arrays, written = _build_steady_state(data), []
        if DelayedData.from_cross_sections(data):
            job.add_note(
                "prompt and delayed fission are written combined, since OpenMC needs decay constants",
                state.name,
            )
        if family_count:
            arrays["beta"] = np.full(family_count, PLACEHOLDER_PRODUCTION)
        elif data.chi is not None:
            # Beside a matrix, a spectrum would make OpenMC read the matrix as a vector.
            for extra, name in (("prompt_nu_fission", "prompt-nu-fission"), ("chi_prompt", "chi-prompt")):
                if (values := get_group_vector(data, extra)) is not None:
                    arrays[name] = values
                    written.append(extra)
    if data.chi is None or "chi" not in arrays or "delayed-nu-fission" in arrays:
        job.add_note(
            "fission is written as a matrix, or as separate prompt and delayed sets. OpenMC's random ray "
            "solver and OpenSn need one spectrum: for them, export with --single-spectrum and --problem",
            state.name,
        )
    if job.spectrum_fluxes is not None:
        arrays["fission"] = get_fission_cross_section(state, job)  # OpenSn requires it
    return arrays, written


def _build_steady_state(data: CrossSections) -> dict[str, np.ndarray]:
    assert data.nu_fission is not None
    if data.chi is None:
        return {"nu-fission": _fill_empty_rows(data.nu_fission)}
    production, chi = normalise_fission_vectors(data.nu_fission, data.chi)
    return {"nu-fission": _fill_empty_vectors(production), "chi": _fill_empty_vectors(chi)}


def _build_with_families(data: CrossSections, delayed: DelayedData, job: ExportJob) -> dict[str, np.ndarray]:
    assert delayed.decay is not None
    arrays = {"decay-rate": delayed.decay}
    production, prompt = data.get_production(), delayed.compute_prompt_matrix(data)
    if ((-prompt).clip(0).sum(axis=1) > _NEGATIVE_PROMPT_LIMIT * abs(production)).any():
        # Negative prompt emission cannot be sampled. With beta, OpenMC gives all neutrons the total spectrum.
        beta = np.divide(delayed.rates, production, out=np.zeros(delayed.rates.shape), where=production != 0)
        arrays |= {"beta": np.where(beta > 0, beta, PLACEHOLDER_PRODUCTION), "chi-delayed": delayed.spectra}
        return arrays | _build_steady_state(data)
    if vectors := compute_prompt_vectors(data, delayed, job.tolerance):
        arrays |= dict(zip(("prompt-nu-fission", "chi-prompt"), vectors, strict=True))
        arrays |= {"delayed-nu-fission": _fill_empty_vectors(delayed.rates), "chi-delayed": delayed.spectra}
        if data.chi is not None:
            return arrays | _build_steady_state(data)
        # OpenMC ignores nu-fission and chi here, but OpenSn's reader needs them.
        collapsed = collapse_fission_matrix(np.asarray(data.nu_fission))
        return arrays | dict(zip(("nu-fission", "chi"), collapsed, strict=True))
    rates = np.where(delayed.rates != 0, delayed.rates, PLACEHOLDER_PRODUCTION)
    arrays["prompt-nu-fission"] = _fill_empty_rows(prompt)
    arrays["delayed-nu-fission"] = rates[:, :, None] * delayed.spectra[:, None, :]
    return arrays


def _pad_families(delayed: DelayedData, family_count: int) -> DelayedData:
    """Append families with no production, and give every such family the largest family's constants."""
    assert delayed.decay is not None
    rates = np.pad(delayed.rates, ((0, family_count - len(delayed.rates)), (0, 0)))
    index = np.where(rates.any(axis=1), np.arange(family_count), rates.sum(axis=1).argmax())
    return DelayedData(rates, delayed.spectra[index], delayed.decay[index])


def _fill_empty_rows(matrix: np.ndarray) -> np.ndarray:
    placeholder = PLACEHOLDER_PRODUCTION * collapse_fission_matrix(matrix)[1]
    return np.where(matrix.sum(axis=1, keepdims=True) == 0, placeholder, matrix)


def _fill_empty_vectors(vectors: np.ndarray) -> np.ndarray:
    return np.where(vectors.any(axis=-1, keepdims=True), vectors, PLACEHOLDER_PRODUCTION)
