"""Rasterises an x-y geometry onto its mesh. A cell cut by an interface is homogenised by exact areas.

If A(x, y) is the signed area of a disc within the rectangle from its centre to (x, y), its area within a
cell is A(x1, y1) - A(x0, y1) - A(x1, y0) + A(x0, y0).
"""

from collections.abc import Iterator, Sequence

import numpy as np

from xsarchive_runtime.mesh.mesh import CellComposition, Mesh
from xsarchive_runtime.mesh.source_regions import list_units
from xsarchive_runtime.problem.geometry_xy import Pin, Span, XYGeometry, count_span_cells

# volume fractions are quantised to this many steps, so that equal cells compare equal
_FRACTION_STEPS = 1 << 30

_Box = tuple[float, float, float, float]  # left, right, bottom, top
_Patch = tuple[int, np.ndarray, np.ndarray]  # material index, cell indices, and its area in each cell


def build_xy_mesh(geometry: XYGeometry) -> Mesh:
    """Build the rectangular mesh and homogenise its cells.

    Parameters
    ----------
    geometry : XYGeometry
        The geometry of the problem.

    Returns
    -------
    Mesh
        A mesh with one region per material.

    Raises
    ------
    InputError
        If a pin does not fit in its map cell.
    """
    columns, rows = geometry.spans
    x_widths, y_widths = _compute_widths(columns), _compute_widths(rows[::-1])
    edges = (np.cumsum([0.0, *x_widths]), np.cumsum([0.0, *y_widths]))
    volumes = np.outer(y_widths, x_widths).ravel()
    names = geometry.materials
    indices = {name: index for index, name in enumerate(names)}
    patches = [
        (indices[name], cells, areas)
        for pin, box in list_units(geometry)
        for name, cells, areas in _rasterise_unit(pin, box, *edges)
    ]
    tables, cell_composition = _find_distinct_compositions(patches, len(names), volumes)
    height, width = edges[1][-1], edges[0][-1]
    return Mesh(
        "xy",
        edges,
        (x_widths, y_widths),
        geometry.sides,
        np.array([height, height, width, width]),
        geometry.inflow,
        volumes,
        [
            CellComposition({names[material]: fraction for material, fraction in table.items()})
            for table in tables
        ],
        cell_composition,
        names,
        tables,
    )


def _compute_widths(spans: Sequence[Span]) -> np.ndarray:
    counts = count_span_cells(spans)
    return np.repeat(np.divide([span.width for span in spans], counts), counts)


def _rasterise_unit(
    pin: Pin, box: _Box, x_edges: np.ndarray, y_edges: np.ndarray
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield each material of `pin`, the cells that `box` overlaps, and the material's area in each."""
    left, right, bottom, top = box
    (columns, x), (rows, y) = _clip_edges(x_edges, left, right), _clip_edges(y_edges, bottom, top)
    cells = (rows[:, None] * (len(x_edges) - 1) + columns).ravel()
    x, y = x - (left + right) / 2, y[:, None] - (bottom + top) / 2
    inside = np.zeros((len(y), len(x)))
    for material, cumulative_area in zip(
        pin.materials, [*(_compute_disc_area(x, y, r) for r in pin.radii), x * y], strict=True
    ):
        ring, inside = cumulative_area - inside, cumulative_area
        yield material, cells, np.diff(np.diff(ring, axis=0), axis=1).ravel()


def _clip_edges(edges: np.ndarray, low: float, high: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the cells that overlap [low, high], and their edges clipped to that interval."""
    first = max(0, int(edges.searchsorted(low, "right")) - 1)
    end = min(len(edges) - 1, int(edges.searchsorted(high)))
    return np.arange(first, end), edges[first : end + 1].clip(low, high)


def _compute_disc_area(x: np.ndarray, y: np.ndarray, radius: float) -> np.ndarray:
    """The signed area of a centred disc within the rectangle from the origin to (x, y)."""
    width, height = np.minimum(np.abs(x), radius), np.minimum(np.abs(y), radius)
    # x at which the arc leaves the top edge
    flat = np.minimum(width, np.sqrt((radius - height) * (radius + height)))

    def integrate_arc(end: np.ndarray) -> np.ndarray:
        rise = np.sqrt((radius - end) * (radius + end))
        return (end * rise + radius**2 * np.arctan2(end, rise)) / 2

    return np.sign(x) * np.sign(y) * (flat * height + integrate_arc(width) - integrate_arc(flat))


def _find_distinct_compositions(
    patches: list[_Patch], material_count: int, volumes: np.ndarray
) -> tuple[list[dict[int, float]], np.ndarray]:
    """The distinct sets of volume fractions, and which of them each cell has."""
    keys = np.concatenate([cells * material_count + material for material, cells, _ in patches])
    keys, merged = np.unique(keys, return_inverse=True)
    cells, material = np.divmod(keys, material_count)
    areas = np.bincount(merged, np.concatenate([area for _, _, area in patches]))
    steps = np.rint(areas / volumes[cells] * _FRACTION_STEPS).astype(np.int64)
    cells, codes = cells[steps > 0], (material * 2 * _FRACTION_STEPS + steps)[steps > 0]
    starts = np.searchsorted(cells, np.arange(len(volumes) + 1))
    # Refine the labels by each cell's first material, then its second, and so on.
    labels = np.zeros(len(volumes), np.int64)
    for position in range(np.diff(starts).max()):
        remaining = np.flatnonzero(np.diff(starts) > position)
        kinds, kind = np.unique(codes[starts[remaining] + position], return_inverse=True)
        labels[remaining] = (
            labels.max() + 1 + np.unique(labels[remaining] * len(kinds) + kind, return_inverse=True)[1]
        )
    _, representatives, cell_composition = np.unique(labels, return_index=True, return_inverse=True)
    tables = []
    for cell in representatives:
        indices, weights = np.divmod(codes[starts[cell] : starts[cell + 1]], 2 * _FRACTION_STEPS)
        tables.append(dict(zip(indices.tolist(), (weights / weights.sum()).tolist(), strict=True)))
    return tables, cell_composition
