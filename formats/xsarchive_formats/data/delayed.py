"""Delayed-neutron data and other per-group extras of an entry."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xsarchive_formats.data.library import CrossSections

MAX_DELAYED_FAMILIES = 64
DELAYED_EXTRAS = ("delayed_nu_fission", "chi_delayed", "decay_rate")  # in the order of `DelayedData`
_SAME_DECAY_TOLERANCE = 1e-5  # relative; covers six-digit files and single precision


def get_group_vector(data: CrossSections, name: str) -> np.ndarray | None:
    """Return the extra `name` of `data`, or None unless it exists with shape (group,)."""
    extra = data.extras.get(name)
    return extra if extra is not None and extra.shape == data.total.shape else None


class DelayedData(NamedTuple):
    """Delayed-neutron data by precursor family.

    Attributes
    ----------
    rates : ndarray, shape (family, from)
        Delayed nu-fission cross sections, in the units of the entry.
    spectra : ndarray, shape (family, to)
        Emission spectra.
    decay : ndarray, shape (family,), or None
        Decay constants in 1/s.
    """

    rates: np.ndarray
    spectra: np.ndarray
    decay: np.ndarray | None

    @classmethod
    def from_cross_sections(cls, data: CrossSections) -> "DelayedData | None":
        """Extract delayed data from `data.extras`; None if it is absent, zero or inconsistent in shape."""
        rates, spectra, decay = map(data.extras.get, DELAYED_EXTRAS)
        if data.nu_fission is None or rates is None or spectra is None:
            return None
        if not (rates.shape == spectra.shape == (*rates.shape[:1], len(data.total)) and rates.any()):
            return None
        return cls(rates, spectra, decay if decay is not None and decay.shape == rates.shape[:1] else None)

    def to_extras(self) -> dict[str, np.ndarray]:
        """Return the arrays that are not None, by the names of their extras."""
        return {name: array for name, array in zip(DELAYED_EXTRAS, self, strict=True) if array is not None}

    @property
    def has_decay_constants(self) -> bool:
        """Whether every family with non-zero production has a positive decay constant."""
        return self.decay is not None and bool((self.decay[self.rates.any(axis=1)] > 0).all())

    def compute_prompt_matrix(self, data: CrossSections) -> np.ndarray:
        """Return the (from, to) fission matrix of `data` minus the delayed part, `rates.T @ spectra`."""
        return data.get_fission_matrix() - self.rates.T @ self.spectra


def mix_families(
    components: Sequence[tuple[float, DelayedData]], max_count: int = MAX_DELAYED_FAMILIES
) -> DelayedData:
    """Mix the delayed data of several entries.

    Families are merged only if their decay constants are equal or, beyond `max_count` families, are the
    closest. A merged family has the production-weighted mean spectrum and mean lifetime. If any entry
    lacks decay constants the result has none, and families are merged by index.

    Parameters
    ----------
    components : sequence of (float, DelayedData)
        The density and the delayed data of each entry.
    max_count : int
        The largest number of families with decay constants.

    Returns
    -------
    DelayedData
        Families in the order of their first occurrence.
    """
    rates = np.concatenate([density * delayed.rates for density, delayed in components])
    is_active = rates.sum(axis=1) != 0  # a weight of interpolation in temperature may be negative
    spectra = np.concatenate([delayed.spectra for _, delayed in components])[is_active]
    decay = None
    if all(delayed.has_decay_constants for _, delayed in components):
        decay = np.concatenate([np.asarray(delayed.decay) for _, delayed in components])[is_active]
        labels = _cluster_decay_constants(decay, max_count)
    else:
        labels = np.concatenate([np.arange(len(delayed.rates)) for _, delayed in components])[is_active]
    membership = np.array(list(dict.fromkeys(labels.tolist())))[:, None] == labels  # [mixed family, family]
    weights = membership * rates[is_active].sum(axis=1)
    weights /= weights.sum(axis=1, keepdims=True)
    mixed_decay = None if decay is None else 1 / (weights @ (1 / decay))
    return DelayedData(membership @ rates[is_active], weights @ spectra, mixed_decay)


def _cluster_decay_constants(decay: np.ndarray, max_count: int) -> np.ndarray:
    """Label each family, splitting the sorted constants at their widest relative gaps."""
    order = decay.argsort()
    gaps = np.diff(np.log(decay[order]), prepend=-np.inf)
    is_split = gaps > _SAME_DECAY_TOLERANCE
    is_split[(-gaps).argsort()[max_count:]] = False
    return is_split.cumsum()[order.argsort()]
