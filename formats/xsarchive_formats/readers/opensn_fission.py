"""Fission data of an OpenSn or Chi-Tech file.

The production and the delayed fraction in each group are

    nu Sigma_f = (nu_prompt + nu_delayed) Sigma_f = nu_prompt Sigma_f / (1 - beta)
    beta       = nu_delayed / nu

and delayed family d produces its fractional yield times beta nu Sigma_f. A file may give more of these
quantities than are needed, if they agree.
"""

from dataclasses import replace

import numpy as np

from xsarchive_formats.data.library import CrossSections
from xsarchive_formats.data.record import NO_DELAYED_NEUTRONS
from xsarchive_formats.errors import InputError
from xsarchive_formats.readers.contents import ImportLog
from xsarchive_formats.readers.fission import add_delayed_fission, normalise_spectrum, note_scaling

_PRECURSOR_BLOCKS = ("CHI_DELAYED", "PRECURSOR_FRACTIONAL_YIELDS")
FISSION_BLOCKS = (
    *("SIGMA_F", "NU_SIGMA_F", "PRODUCTION_MATRIX"),
    *("NU", "NU_PROMPT", "NU_DELAYED", "BETA", "CHI", "CHI_PROMPT", *_PRECURSOR_BLOCKS),
)
_AGREEMENT = 5e-4  # relative; covers rounding to 4 digits, and is well below any delayed fraction
_MAX_IMPLIED_BETA = 0.03  # the largest delayed fraction that a total and a prompt part may differ by

Arrays = dict[str, np.ndarray]


def add_opensn_fission(state: CrossSections, blocks: Arrays, log: ImportLog) -> CrossSections:
    """Add steady-state fission, and its prompt and delayed components, to `state`.

    Parameters
    ----------
    state : CrossSections
        The cross sections without fission.
    blocks : dict[str, np.ndarray]
        Those of `FISSION_BLOCKS` that the file has. An all-zero block counts as absent.
    log : ImportLog
        Receives the notes on the entry.
    """
    arrays = {key: array for key, array in blocks.items() if array.any()}
    if "SIGMA_F" in arrays:
        state = replace(state, extras={**state.extras, "fission": arrays["SIGMA_F"]})
    if "PRODUCTION_MATRIX" in arrays:
        return _add_matrix(state, arrays, log)
    if arrays.keys() & {"SIGMA_F", "NU_SIGMA_F"}:
        return _add_vectors(state, arrays, log)
    if arrays.keys() & {"NU", "NU_PROMPT"} and not blocks.keys() & {"SIGMA_F", "NU_SIGMA_F"}:
        raise InputError("it has nu but neither SIGMA_F nor NU_SIGMA_F")
    log.note_dropped(list(arrays))
    return state


def _add_matrix(state: CrossSections, arrays: Arrays, log: ImportLog) -> CrossSections:
    """Add PRODUCTION_MATRIX, which takes precedence over the vectors, as it does in OpenSn."""
    state = replace(state, nu_fission=arrays["PRODUCTION_MATRIX"].T.copy())  # its lines are sink first
    row_sums = state.get_production()
    nu, beta = _compute_nu(arrays)
    production = arrays.get("NU_SIGMA_F", None if nu is None else nu * arrays.get("SIGMA_F", np.nan))
    if production is None or np.isnan(production).any():
        return state
    delayed = production * beta
    # With precursors, the exporter's matrix may be prompt only.
    is_prompt = abs(row_sums + delayed - production).sum() < abs(row_sums - production).sum()
    if not _is_close(row_sums + is_prompt * delayed, production):
        if delayed.any():
            raise InputError(
                "the rows of PRODUCTION_MATRIX sum to neither the prompt nor the total production"
            )
        log.add_note(
            "PRODUCTION_MATRIX differs from the production vector, and takes precedence as in OpenSn"
        )
    return _add_delayed(state, delayed, arrays, is_prompt, log)


def _add_vectors(state: CrossSections, arrays: Arrays, log: ImportLog) -> CrossSections:
    nu, beta = _compute_nu(arrays)
    if nu is None and ("NU_SIGMA_F" not in arrays or "NU_DELAYED" in arrays):
        raise InputError("it has fission but no yield: NU or NU_PROMPT is missing or all zero")
    production = arrays["NU_SIGMA_F"] if "NU_SIGMA_F" in arrays else nu * arrays["SIGMA_F"]
    if nu is not None and "SIGMA_F" in arrays and not _is_close(production, nu * arrays["SIGMA_F"]):
        raise InputError("NU_SIGMA_F is not nu times SIGMA_F: remove the block that is wrong")
    if len(production) == 1:
        arrays = {"CHI": np.ones(1)} | arrays  # the only spectrum of one group
    spectra: Arrays = {
        key: normalise_spectrum(key, arrays[key], production)
        for key in ("CHI", "CHI_PROMPT")
        if key in arrays
    }
    if not spectra:
        raise InputError("it has fission but no spectrum: CHI or CHI_PROMPT is missing or all zero")
    if len(spectra) == 2 and abs(spectra["CHI"] - spectra["CHI_PROMPT"]).sum() > 2 * _MAX_IMPLIED_BETA:
        raise InputError("CHI and CHI_PROMPT differ by more than delayed neutrons can explain: keep one")
    delayed, has_precursors = production * beta, arrays.keys() >= set(_PRECURSOR_BLOCKS)
    is_prompt = "CHI" not in spectra or ("CHI_PROMPT" in spectra and has_precursors and bool(delayed.any()))
    if not delayed.any() and not arrays.keys() & {"NU", "NU_SIGMA_F"}:
        if arrays.keys() & set(_PRECURSOR_BLOCKS):
            raise InputError("it has precursors but neither NU_DELAYED nor BETA")
        log.add_defect(
            NO_DELAYED_NEUTRONS,
            "it has NU_PROMPT but no NU, NU_DELAYED or BETA, so k would lack the delayed neutrons",
        )
    name = "CHI_PROMPT" if is_prompt else "CHI"
    note_scaling(name, arrays[name], log)
    state = replace(state, nu_fission=production - is_prompt * delayed, chi=spectra[name])
    return _add_delayed(state, delayed, arrays, is_prompt, log)


def _add_delayed(
    state: CrossSections, delayed: np.ndarray, arrays: Arrays, is_prompt: bool, log: ImportLog
) -> CrossSections:
    """Record the `delayed` production by family, and add it to the fission of `state` if that `is_prompt`."""
    if not delayed.any():
        log.note_dropped([key for key in _PRECURSOR_BLOCKS if key in arrays])
        return state
    if missing := [key for key in _PRECURSOR_BLOCKS if key not in arrays]:
        if is_prompt:
            raise InputError(f"it has delayed neutrons but no {' or '.join(missing)} for its NUM_PRECURSORS")
        log.note_dropped(["the delayed fraction of nu, since there are no precursors"])
        return state
    yields = normalise_spectrum("PRECURSOR_FRACTIONAL_YIELDS", arrays["PRECURSOR_FRACTIONAL_YIELDS"], delayed)
    by_family = np.outer(yields, delayed)
    note_scaling("CHI_DELAYED", arrays["CHI_DELAYED"].T, log)
    spectra = normalise_spectrum("CHI_DELAYED", arrays["CHI_DELAYED"].T, by_family)
    if is_prompt:
        return add_delayed_fission(state, by_family, spectra)
    return replace(state, extras={**state.extras, "delayed_nu_fission": by_family, "chi_delayed": spectra})


def _compute_nu(arrays: Arrays) -> tuple[np.ndarray | None, np.ndarray | float]:
    """Return the total neutrons per fission, if the file determines it, and its delayed fraction."""
    nu, prompt, delayed, beta = map(arrays.get, ("NU", "NU_PROMPT", "NU_DELAYED", "BETA"))
    if beta is not None and not ((beta >= 0) & (beta < 1)).all():
        raise InputError("BETA must be at least 0 and less than 1")
    if prompt is not None and (delayed is not None or beta is not None):
        parts = prompt + delayed if delayed is not None else prompt / (1 - arrays["BETA"])
        if nu is not None and not _is_close(nu, parts):
            raise InputError("it has both NU and NU_PROMPT, and NU is not the sum of prompt and delayed")
        nu = parts
    elif prompt is not None and nu is not None:
        delayed = nu - prompt
        if not ((delayed >= -_AGREEMENT * nu) & (delayed <= _MAX_IMPLIED_BETA * nu)).all():
            raise InputError(
                "it has both NU and NU_PROMPT, which differ by more than delayed neutrons can explain"
            )
        delayed = delayed.clip(0)
    elif prompt is not None:
        nu = prompt
    if nu is None or delayed is None:
        return nu, 0.0 if beta is None else beta
    fraction = np.divide(delayed, nu, out=np.zeros(len(nu)), where=nu != 0)
    if beta is not None and not _is_close(nu * (1 - beta), nu - delayed):
        raise InputError("it has both BETA and NU_DELAYED, and BETA is not NU_DELAYED over the total nu")
    return nu, fraction


def _is_close(first: np.ndarray, second: np.ndarray) -> bool:
    return np.allclose(first, second, rtol=_AGREEMENT, atol=0)
