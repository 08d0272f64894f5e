"""Parts shared by the readers of few-group constants, ISOXML and Serpent.

Both give total fission, nu Sigma_f[g] chi[h]. The delayed production of family d, which it includes, is
beta[d] nu Sigma_f[g].
"""

from collections.abc import Mapping

import numpy as np

from xsarchive_formats.data.balance import compute_imbalance
from xsarchive_formats.data.delayed import MAX_DELAYED_FAMILIES
from xsarchive_formats.data.library import CrossSections, validate_spectrum
from xsarchive_formats.errors import InputError
from xsarchive_formats.readers.checks import note_imbalance, select_finite_extras
from xsarchive_formats.readers.contents import ImportLog
from xsarchive_formats.readers.fission import normalise_spectrum

EV_PER_MEV = 1e6


def parse_numbers(label: str, text: str | None, dtype: type = float) -> np.ndarray:
    """Parse the whitespace-separated numbers of `text`. `label` names them in an error message."""
    try:
        return np.array((text or "").split(), dtype)
    except (ValueError, OverflowError) as error:
        raise InputError(f"{label} has an invalid number: {error!s:.100}") from error


def get_array(arrays: Mapping[str, np.ndarray], name: str, *shape: int) -> np.ndarray:
    """Return the flat `arrays[name]` with `shape`. Raise InputError if it is absent or has another size."""
    if name not in arrays:
        raise InputError(f"it has no {name}")
    if arrays[name].size != np.prod(shape):
        raise InputError(f"{name} has {arrays[name].size} values, expected {' x '.join(map(str, shape))}")
    return arrays[name].reshape(shape)


def build_cross_sections(
    total: np.ndarray,
    scatter: np.ndarray,
    arrays: Mapping[str, np.ndarray],
    fission_names: tuple[str, str],
    extras: Mapping[str, np.ndarray],
    log: ImportLog,
) -> CrossSections:
    """Assemble one state, and add its notes to `log`.

    Parameters
    ----------
    total, scatter : np.ndarray
        Shapes (group,) and (l, from, to), in 1/cm or barns.
    arrays : Mapping[str, np.ndarray]
        The file's flat arrays, by their names there.
    fission_names : tuple[str, str]
        The keys in `arrays` of nu-fission and of its spectrum.
    extras : Mapping[str, np.ndarray]
    log : ImportLog
    """
    (production_name, chi_name), group_count = fission_names, len(total)
    extras = select_finite_extras(extras, log)
    note_imbalance(compute_imbalance(total, scatter[0].sum(axis=1), extras), log)
    if production_name not in arrays and "fission" in extras and extras["fission"].any():
        log.add_defect("no-nu-fission", f"it has a fission cross section and no {production_name}")
    if production_name not in arrays or not arrays[production_name].any():
        return CrossSections(total, scatter, extras=extras)
    chi = validate_spectrum(chi_name, get_array(arrays, chi_name, group_count))
    return CrossSections(total, scatter, get_array(arrays, production_name, group_count), chi, extras)


def build_delayed_extras(
    production: np.ndarray, fractions: np.ndarray, spectra: np.ndarray, decay: np.ndarray | None
) -> dict[str, np.ndarray]:
    """Return the extras of delayed fission; none if the arguments are inconsistent.

    Parameters
    ----------
    production : np.ndarray
        Total nu-fission, shape (group,).
    fractions : np.ndarray
        beta, shape (family, 1) or (family, group).
    spectra : np.ndarray
        Shape (1, group) or (family, group).
    decay : np.ndarray or None
        In 1/s, shape (family,).
    """
    family_count = len(fractions)
    if not 0 < family_count <= MAX_DELAYED_FAMILIES or len(spectra) not in (1, family_count):
        return {}
    rates = fractions * production
    spectra = np.broadcast_to(spectra, rates.shape)
    if (rates.any(axis=1) & ~(spectra.sum(axis=1) > 0)).any():
        return {}
    extras = {"delayed_nu_fission": rates, "chi_delayed": normalise_spectrum("the spectrum", spectra, rates)}
    return extras if decay is None or len(decay) != family_count else extras | {"decay_rate": decay}
