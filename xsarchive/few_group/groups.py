"""The partition of fine groups into coarse groups. A fine group is never split."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from xsarchive_formats.errors import InputError
from xsarchive_formats.support.validation import check_count, check_number

_EDGE_TOLERANCE = 1e-5  # relative: covers edges that are typed with six digits


class CoarseGroups(NamedTuple):
    """Coarse group G holds the fine groups from `boundaries[G]` to `boundaries[G + 1]`, exclusive."""

    boundaries: np.ndarray
    edges: np.ndarray | None  # eV, descending
    notes: Sequence[str] = ()  # about the requested edges that were moved

    @property
    def group_count(self) -> int:
        return len(self.boundaries) - 1

    def sum_groups(self, values: np.ndarray) -> np.ndarray:
        """Sum `values`, of shape (..., fine group), to shape (..., coarse group)."""
        return np.add.reduceat(values, self.boundaries[:-1], axis=-1, dtype=np.float64)

    def split_spectrum(self, flux: np.ndarray) -> np.ndarray:
        """Return `flux`, of shape (fine group,), as a row for each coarse group, zero outside it."""
        return np.repeat(np.eye(self.group_count), np.diff(self.boundaries), axis=1) * flux


def find_coarse_groups(
    fine_count: int, fine_edges: np.ndarray | None, edges: Sequence[float], group_counts: Sequence[int]
) -> CoarseGroups:
    """Partition the fine groups by `edges` or by `group_counts`, of which exactly one must be given.

    Parameters
    ----------
    fine_count : int
        The number of fine groups.
    fine_edges : ndarray, shape (fine_count + 1,), or None
        In eV, descending.
    edges : sequence of float
        The energies between coarse groups, in eV and in any order. Each moves to the fine edge that is
        nearest in lethargy. Two more that enclose all fine groups are ignored.
    group_counts : sequence of int
        The number of fine groups in each coarse group, fastest first.

    Returns
    -------
    CoarseGroups
    """
    if bool(edges) == bool(group_counts):
        raise InputError("give the coarse groups by either --edges or --group-counts")
    notes: list[str] = []
    if group_counts:
        for count in group_counts:
            check_count("each of group_counts", count)
        if sum(group_counts) != fine_count:
            raise InputError(
                f"group_counts sum to {sum(group_counts)}, but the source has {fine_count} groups"
            )
        boundaries = np.cumsum([0, *group_counts])
    elif fine_edges is None:
        raise InputError("the source states no group edges: give --group-counts instead of --edges")
    else:
        indices, notes = _match_edges(fine_edges, edges)
        boundaries = np.array([0, *indices, fine_count])
    return CoarseGroups(boundaries, None if fine_edges is None else fine_edges[boundaries], notes)


def _match_edges(fine_edges: np.ndarray, edges: Sequence[float]) -> tuple[list[int], list[str]]:
    """Return the ascending indices of the interior `fine_edges` nearest to `edges`, and notes."""
    for edge in edges:
        check_number("each of edges", edge)
    requested, highest, lowest = sorted(edges, reverse=True), fine_edges[0], fine_edges[-1]
    if requested[0] >= highest * (1 - _EDGE_TOLERANCE) and requested[-1] <= lowest * (1 + _EDGE_TOLERANCE):
        requested = requested[1:-1]
    log_edges = np.log(np.maximum(fine_edges, np.finfo(float).tiny, dtype=np.float64))
    indices, notes = [], []
    for edge in requested:
        index = int(abs(log_edges - np.log(edge)).argmin()) if edge > lowest else len(fine_edges) - 1
        if index in (0, len(fine_edges) - 1):
            raise InputError(
                f"the edge {edge:g} eV separates no groups of the source, which spans {lowest:g} to "
                f"{highest:g} eV. Give only the energies between coarse groups"
            )
        indices.append(index)
        if abs(fine_edges[index] / edge - 1) > _EDGE_TOLERANCE:
            notes.append(
                f"{edge:g} eV is not an edge of the source: the nearest, {fine_edges[index]:.6g} eV, is used"
            )
    for (upper, index), (lower, next_index) in pairwise(zip(requested, indices, strict=True)):
        if index == next_index:
            raise InputError(
                f"the edges {upper:g} and {lower:g} eV are both nearest to the source's edge at "
                f"{fine_edges[index]:.6g} eV: omit one"
            )
    return indices, notes
