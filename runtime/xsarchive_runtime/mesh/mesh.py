"""The spatial mesh, common to all geometry kinds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from xsarchive_runtime.problem.boundaries import Spectrum


class CellComposition(NamedTuple):
    """The volume fraction of each named material in a cell, and a source additional to theirs."""

    fractions: Mapping[str, float]
    source: Spectrum | None = None


@dataclass(frozen=True, eq=False)
class Mesh:
    """Cells, their compositions, the regions over which results are averaged, and the boundary sides."""

    kind: str
    edges: tuple[np.ndarray, ...]  # cm: (x,), (r,) or (x, y). In x-y, cell = row * columns + column
    widths: tuple[np.ndarray, ...]  # of the cells along each axis, free of the rounding in `edges`
    sides: Mapping[str, str]  # side -> vacuum or reflective
    side_areas: np.ndarray  # [side]
    inflow: Mapping[str, Spectrum]
    volumes: np.ndarray  # [cell]; per cm^2 of a slab, and per cm of height of a cylinder or in x-y
    compositions: Sequence[CellComposition]
    cell_composition: np.ndarray  # [cell]: index into `compositions`
    region_names: Sequence[str]  # the regions over which results are averaged
    # for each composition, its volume fraction in each region
    composition_regions: Sequence[Mapping[int, float]]
    # Consecutive cells that are the nodes of one polynomial. Only their volume mean need be positive.
    element_size: int = 1
    # [cell, axis]: a point of each cell, if the cells subdivide the rectangles between `edges`
    positions: np.ndarray | None = None

    @property
    def cell_count(self) -> int:
        return len(self.volumes)

    @property
    def is_reflective(self) -> np.ndarray:
        """[side]."""
        return np.array([boundary == "reflective" for boundary in self.sides.values()])

    @property
    def shape(self) -> tuple[int, ...]:
        """(cells,) or (rows, columns)."""
        return tuple(len(edges) - 1 for edges in reversed(self.edges))


def coarsen_edges(edges: np.ndarray, interval_count: int) -> np.ndarray:
    """Return the distinct `edges`, which ascend from 0, that are nearest to `interval_count` equal parts."""
    nearest = np.rint(np.interp(np.linspace(0, edges[-1], interval_count + 1), edges, np.arange(len(edges))))
    return edges[np.unique(nearest).astype(np.int64)]
