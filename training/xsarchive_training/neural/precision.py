"""The quantisation steps of each entry, from its share of the reaction rates in the training samples.

An entry's error reaches a material in proportion to its share w, so equal contributions need the step

    h = clip(h_0 / w, h_0, h_max),

where h_0 is the step of an entry that is the whole material. For transfers, w is the share of the incoming
group's removal cross section. For the vectors on which k depends, it is the share of the whole reaction rate.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from xsarchive_formats.data.library import CrossSections, Library
from xsarchive_training.datasets.reader import Dataset

# Below this group count rounding errors do not average out, so transfer steps are reduced in proportion,
# and vector steps by the square root.
_FINE_STRUCTURE_GROUP_COUNT = 600
_MIN_STEP_FACTOR = 1 / 8
_MAX_TRANSFER_STEP = 0.5
_MAX_VECTOR_STEP = 0.01
_VECTOR_DIVISIONS = 100  # transfer steps to one step of absorption and production
_FULL_SHARE = 0.5  # an entry with a larger share of a group's removal has the step h_0
_MAX_OMITTED_SHARE = 0.05  # no element is omitted where an entry has a larger share of the removal
_OMITTED_FRACTION = 0.01  # of h_0: the fraction of a material's removal that one entry may omit
_MAX_OMITTED_FRACTION = 0.1  # of the entry's own transfers


class EntryShares(NamedTuple):
    """The largest fraction of a training material's rates that belongs to one entry."""

    removal: np.ndarray  # [group]: its scattering to other groups, over the material's removal
    scatter: float
    absorption: float
    production: float


class EntryPrecision(NamedTuple):
    """Steps of the natural logarithm, and limits, for one entry."""

    transfer_steps: np.ndarray  # [from]
    spectrum_step: float  # of the elements of fission
    scatter_step: float  # of the row sums
    absorption_step: float
    production_step: float
    omitted_fractions: np.ndarray  # [from]: of the transfers to other groups, the smallest first
    nominal_error: float  # h_0 / 2


def choose_precision(shares: EntryShares, transfer_error: float) -> EntryPrecision:
    """Return the steps for an entry with `shares`, given the setting `transfer_error`."""
    factor = np.clip(len(shares.removal) / _FINE_STRUCTURE_GROUP_COUNT, _MIN_STEP_FACTOR, 1)
    step = 2 * transfer_error * factor

    def scale_step(full_step: float, share: float, max_step: float) -> float:
        return float(max(full_step, min(full_step / max(share, 1e-30), max_step)))

    vector_step = 2 * transfer_error * np.sqrt(factor) / _VECTOR_DIVISIONS
    omitted = _OMITTED_FRACTION * step * (1 / np.maximum(shares.removal, 1e-30) - 1 / _MAX_OMITTED_SHARE)
    return EntryPrecision(
        np.array([scale_step(step, share / _FULL_SHARE, _MAX_TRANSFER_STEP) for share in shares.removal]),
        scale_step(step, shares.production, _MAX_TRANSFER_STEP),
        scale_step(4 * vector_step, shares.scatter, _MAX_VECTOR_STEP),
        scale_step(vector_step, shares.absorption, _MAX_VECTOR_STEP),
        scale_step(vector_step, shares.production, _MAX_VECTOR_STEP),
        omitted.clip(0, _MAX_OMITTED_FRACTION),
        float(step / 2),
    )


def measure_shares(dataset: Dataset, library: Library) -> Mapping[str, EntryShares]:
    """Measure the shares of the entries that occur in the samples of `dataset`, at their first temperature.

    Parameters
    ----------
    dataset : Dataset
    library : Library
        Cross sections of the dataset.
    """
    chunk_indices = range(dataset.chunk_count)
    densities = np.unique(
        np.concatenate(
            [np.unique(dataset.read_chunk(i, with_flux=False).densities, axis=0) for i in chunk_indices]
        ),
        axis=0,
    )
    is_used = densities.any(axis=0)
    names = np.array(dataset.names)[is_used].tolist()
    # [vector, entry, group]
    vectors = np.array([_compute_vectors(library.read(name, 0)) for name in names]).swapaxes(0, 1)
    removal_shares = np.zeros(vectors.shape[1:])
    for material in densities[:, is_used]:
        removal = np.maximum(material @ (vectors[0] + vectors[2]), 1e-300)
        np.maximum(removal_shares, material[:, None] * vectors[0] / removal, out=removal_shares)
    rate_shares = np.zeros((3, len(names)))
    for chunk_index in chunk_indices:
        samples = dataset.read_chunk(chunk_index)
        rates = (abs(samples.flux) @ vectors[1:].swapaxes(1, 2)) * samples.densities[:, is_used]
        # The rates of unshielded resonances are too large, so the denominators use the most shielded column.
        totals = np.maximum(rates[3:].sum(axis=2, keepdims=True), 1e-300)
        np.maximum(rate_shares, (rates[:3] / totals).max(axis=1), out=rate_shares)
    return {
        name: EntryShares(removal_shares[index], *rate_shares[:, index].tolist())
        for index, name in enumerate(names)
    }


def _compute_vectors(state: CrossSections) -> list[np.ndarray]:
    """Return the out-scattering, then scattering, absorption and production in the first and last columns."""
    vectors = [abs(state.scatter[0].sum(axis=1) - state.scatter[0].diagonal())]
    for column in (state, state.select_column(state.shielding.column_count - 1 if state.shielding else 0)):
        row_sums = column.scatter[0].sum(axis=1)
        vectors += [abs(row_sums), abs(column.total - row_sums), abs(column.get_production())]
    return vectors
