"""Steady-state fission from its prompt and delayed components.

The fission matrix from incoming group g to outgoing group h is

    F[g, h] = F_prompt[g, h] + sum_d nu_d Sigma_f[d, g] chi_d[d, h]

where d is the delayed family. F remains a production vector times one spectrum only if every family with
non-zero production has the prompt spectrum.
"""

from dataclasses import replace

import numpy as np

from xsarchive_formats.data.library import SPECTRUM_TOLERANCE, CrossSections
from xsarchive_formats.errors import InputError
from xsarchive_formats.readers.contents import ImportLog


def normalise_spectrum(description: str, spectrum: np.ndarray, production: np.ndarray) -> np.ndarray:
    """Scale a spectrum to sum to 1 along its last axis.

    Parameters
    ----------
    description : str
        Name of the spectrum in error messages.
    spectrum : np.ndarray
        Shape (..., group_count).
    production : np.ndarray
        Neutron production, shape (..., group_count). `spectrum` may be all zero only where this is.

    Returns
    -------
    np.ndarray
        The normalised spectrum, with the shape of `spectrum`.
    """
    sums = spectrum.sum(axis=-1, keepdims=True)
    if ((sums <= 0) & production.any(axis=-1, keepdims=True)).any():
        raise InputError(f"{description} does not have a positive sum, so fission neutrons would be lost")
    return spectrum / np.where((sums > 0) & (abs(sums - 1) > 1e-14), sums, 1)


def note_scaling(description: str, spectrum: np.ndarray, log: ImportLog) -> None:
    """Add a note to `log` if `normalise_spectrum` changes `spectrum` by more than rounding error."""
    sums = spectrum.sum(axis=-1)
    if ((sums > 0) & (abs(sums - 1) > SPECTRUM_TOLERANCE)).any():
        log.add_note(f"{description} does not sum to 1 and is scaled to, as the file's own code does")


def add_delayed_fission(prompt: CrossSections, delayed: np.ndarray, spectra: np.ndarray) -> CrossSections:
    """Add delayed fission to prompt fission, and store the components as extras.

    Parameters
    ----------
    prompt : CrossSections
        Cross sections with prompt fission only.
    delayed : np.ndarray
        Delayed production, shape (family_count, group_count), in the units of `prompt` (barns or 1/cm).
    spectra : np.ndarray
        Normalised delayed spectra, shape (family_count, group_count).

    Returns
    -------
    CrossSections
        Cross sections with steady-state fission.
    """
    extras = {**prompt.extras, "delayed_nu_fission": delayed, "chi_delayed": spectra}
    assert prompt.nu_fission is not None
    if prompt.chi is not None:
        extras |= {"prompt_nu_fission": prompt.nu_fission, "chi_prompt": prompt.chi}
        if (spectra == prompt.chi)[delayed.any(axis=1)].all():
            return replace(prompt, nu_fission=prompt.nu_fission + delayed.sum(axis=0), extras=extras)
    return replace(
        prompt, nu_fission=prompt.get_fission_matrix() + delayed.T @ spectra, chi=None, extras=extras
    )
