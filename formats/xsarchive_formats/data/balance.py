"""The neutron balance of the rows of a P0 scattering matrix.

Every collision in group g scatters or is absorbed, so the imbalance

    d[g] = sigma_t[g] - sigma_a[g] - sum_h S_0[g, h] / m[g, h]

is zero, where m is the scattering multiplicity. The OpenMC and ISOTXS readers store d as the extra
`IMBALANCE_EXTRA`. Elsewhere absorption is only an edit, which need not balance, so d (with m = 1) counts only
if it has the pattern of missing thermal groups: positive in the last group, and not in the fastest quarter.
"""

from collections.abc import Mapping

import numpy as np

IMBALANCE_EXTRA = "scatter_imbalance"
NOISE_LIMIT = 0.05  # the largest |d| / sigma_t that counts as tally noise or rounding


def remove_noise(imbalance: np.ndarray, total: np.ndarray) -> np.ndarray:
    """Return `imbalance`, with zero where it is within `NOISE_LIMIT` of `total` or is not a number."""
    return np.where(abs(imbalance) > NOISE_LIMIT * abs(total), imbalance, 0.0)


def compute_imbalance(
    total: np.ndarray, row_sums: np.ndarray, extras: Mapping[str, np.ndarray]
) -> np.ndarray:
    """Compute the imbalance of the rows that miss their balance by more than `NOISE_LIMIT`.

    Parameters
    ----------
    total, row_sums : np.ndarray
        Total cross section and P0 row sums, shape (group_count,), in barns or 1/cm.
    extras : Mapping[str, np.ndarray]
        The entry's extras. Without "absorption" or `IMBALANCE_EXTRA`, every row balances by definition.

    Returns
    -------
    np.ndarray
        d, shape (group_count,), in the units of `total`. Positive where neutrons are lost.
    """
    vectors = {name: extra for name, extra in extras.items() if extra.shape == total.shape}
    deficit = np.zeros(len(total))
    if "absorption" in vectors:
        deficit = total - vectors["absorption"] - row_sums
        # Some files exclude fission from absorption, which loses no neutrons.
        is_explained = remove_noise(deficit - vectors.get("fission", 0), total) == 0
        deficit = np.where(is_explained, 0, remove_noise(deficit.clip(0), total))
        deficit *= deficit[-1] > 0 and not deficit[: max(1, len(total) // 4)].any()
    stored = vectors.get(IMBALANCE_EXTRA, deficit)
    return np.where(stored != 0, stored, deficit)
