"""Splitting of P0 matrices into stored and learned parts, and of the outgoing groups into bands.

With S = S_stored + S_learned, the learned source of group g in band b is

    q[g] = shape[g] sum_h flux[h] rate[h, b],    rate[h, b] = sum over g in b of S_learned[h, g].

The rates are stored. A network predicts the shape, which sums to 1 in each band.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from xsarchive_formats.data.factored import GROUP_BLOCK_SIZE
from xsarchive_formats.data.library import CrossSections
from xsarchive_runtime.materials.shielded_entry import BALANCE_ROUNDING

_MIN_GROUP_BLOCK_COUNT = 4  # with fewer, the diagonal blocks would be most of the matrix
_STORED_HALF_BANDWIDTH = 2
_MAX_LEARNED_FRACTION = 0.1  # fraction of a group's scattering above which a transfer is stored
_MAX_THERMAL_FRACTION = 0.4  # fraction of the groups
_MIN_SHIELDING = 2e-3  # relative change of an element; it exceeds the default tolerance of a bounded input
_MIN_BAND_COUNT = 16
_MIN_BAND_WIDTH = 4
_MIN_WINDOW_COUNT = 40
_FISSION_WINDOW_COUNT = 24


def split_matrices(
    states: Sequence[CrossSections], operator: str, exact_near: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Split an entry's P0 matrices.

    Negative elements are always stored, since shapes are nonnegative. So are the scattering elements that
    depend on sigma-zero, since band rates have no self-shielding table.

    Parameters
    ----------
    states : Sequence[CrossSections]
        Cross sections at each temperature.
    operator : str
        "scatter" or "fission".
    exact_near : bool
        Whether to store near-diagonal, thermal and large scattering transfers.

    Returns
    -------
    tuple[ndarray, ndarray]
        Stored and learned parts, each [state, from, to], in the library's units.
    """
    matrices = np.array(
        [state.scatter[0] if operator == "scatter" else state.get_fission_matrix() for state in states]
    )
    stored = (matrices < 0).any(axis=0)
    if exact_near and operator == "scatter":
        group = np.arange(matrices.shape[1])
        stored |= np.abs(group[:, None] - group) <= _STORED_HALF_BANDWIDTH
        if len(group) >= _MIN_GROUP_BLOCK_COUNT * GROUP_BLOCK_SIZE:
            stored |= group[:, None] // GROUP_BLOCK_SIZE == group // GROUP_BLOCK_SIZE
            # Shapes lag the flux by one iteration, which doubles the iteration count if thermal groups use
            # them.
            upscattered = np.tril(matrices.any(axis=0), -1).any(axis=0)
            thermal = np.logical_or.accumulate(upscattered)
            if thermal.mean() <= _MAX_THERMAL_FRACTION:
                stored |= thermal[:, None] & thermal
            # A narrow kernel transfers flux resonances to the source, which a latent space cannot represent.
            stored |= (matrices > _MAX_LEARNED_FRACTION * matrices.sum(axis=2, keepdims=True)).any(axis=0)
    if operator == "scatter":
        for state in states:
            stored |= find_shielded_elements(state)
            stored[_find_rebalanced_rows(state)] = True
    return np.where(stored, matrices, 0.0), np.where(stored, 0.0, matrices)


def find_shielded_elements(state: CrossSections) -> np.ndarray:
    """Return a mask [from, to] of the scattering elements of `state` that depend on sigma-zero."""
    base, table = state.scatter[:1], state.shielding
    is_shielded = np.zeros(base.shape[1:], bool)
    for column in range(1, table.column_count) if table else ():
        assert table is not None
        is_shielded |= (abs(table.scatter.expand_column(base, column) - base) > _MIN_SHIELDING * abs(base))[0]
    return is_shielded


def _find_rebalanced_rows(state: CrossSections) -> np.ndarray:
    """Return a mask [from] of the rows that the runtime scales to close the balance of a shielded column."""
    table = state.shielding
    if table is None or "absorption" not in table.extras:
        return np.zeros(len(state.total), bool)
    row_sums = table.scatter.compute_row_sums(state.scatter[0].sum(axis=1))
    deficit = table.total[:, 0] - table.extras["absorption"] - row_sums
    return (abs(deficit - deficit[0]) > BALANCE_ROUNDING * abs(table.total[:, 0])).any(axis=0)


def compute_default_band_count(group_count: int) -> int:
    """Return the default number of scattering bands for `group_count` groups."""
    return max(-(-group_count // GROUP_BLOCK_SIZE), min(_MIN_BAND_COUNT, group_count // _MIN_BAND_WIDTH))


def choose_bands(band_count: int, sources: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Choose bands by repeatedly merging the adjacent pair whose joint shape varies least.

    Edges at multiples of GROUP_BLOCK_SIZE are removed last, because the solver must lag the scattering
    within a band that crosses one.

    Parameters
    ----------
    band_count : int
        Number of bands.
    sources, weights : ndarray
        Learned sources and their error weights, [sample, group].

    Returns
    -------
    ndarray
        Band edges [band + 1], as group indices.
    """
    group_count = sources.shape[1]
    width = _MIN_BAND_WIDTH if band_count <= -(-group_count // _MIN_BAND_WIDTH) else 1
    edges = [*range(0, group_count, width), group_count]
    costs: dict[tuple[int, int], float] = {}

    def compute_band_cost(first: int, end: int) -> float:
        if (first, end) not in costs:
            band_sources, weight = sources[:, first:end], weights[:, first:end]
            rates = band_sources.sum(axis=1, keepdims=True) * weight
            shape = (band_sources * weight * rates).sum(axis=0) / np.maximum((rates**2).sum(axis=0), 1e-30)
            costs[first, end] = float(((band_sources * weight - rates * shape) ** 2).sum())
        return costs[first, end]

    def compute_merge_cost(index: int) -> tuple[bool, float]:
        first, edge, end = edges[index - 1 : index + 2]
        return edge % GROUP_BLOCK_SIZE == 0, compute_band_cost(first, end) - compute_band_cost(
            first, edge
        ) - compute_band_cost(edge, end)

    while len(edges) - 1 > band_count:
        del edges[min(range(1, len(edges) - 1), key=compute_merge_cost)]
    return np.array(edges)


def compute_window_edges(bands: np.ndarray, operator: str) -> np.ndarray:
    """Subdivide each band into two or more windows, whose rates are used to estimate a network's error.

    Parameters
    ----------
    bands : ndarray
        Band edges [band + 1], as group indices.
    operator : str
        "scatter" or "fission".

    Returns
    -------
    ndarray
        Window edges [window + 1], as group indices.
    """
    # Importance must be nearly constant in a window, so coarse structures need narrow windows.
    max_width = int(np.clip(bands[-1] // _MIN_WINDOW_COUNT, 2, GROUP_BLOCK_SIZE // 2))
    if operator == "fission":
        max_width = max(max_width, bands[-1] // _FISSION_WINDOW_COUNT)
    band_windows = [
        np.linspace(first, end, 1 + max(2, -(-(end - first) // max_width))) for first, end in pairwise(bands)
    ]
    return np.unique(np.concatenate(band_windows).round().astype(np.int64))
