"""Evaluates the polynomials of the source regions: at points, and as means over the cells of another grid."""

from typing import NamedTuple

import numpy as np

from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.mesh.source_regions import BlockMesh
from xsarchive_runtime.mesh.tracks import TrackRule, build_gauss_rule, build_track_rule, trace_tracks
from xsarchive_runtime.transport.moc.basis import Bases, evaluate_monomials

_MIN_OVERLAP = 1e-9  # of the smaller of a block and a cell
_CURVED_TRACKS = 14  # for each interval of a block with circles


class Functionals(NamedTuple):
    """A sparse linear map. Term t adds `weights[rows[t]]` times the coefficients of `regions[t]`."""

    targets: np.ndarray  # [term]: the number that it adds to
    regions: np.ndarray  # [term]
    rows: np.ndarray  # [term]
    weights: np.ndarray  # [row, function]
    target_count: int


def build_cell_integrals(
    blocks: BlockMesh, bases: Bases, degree: int, edges: tuple[np.ndarray, ...]
) -> Functionals:
    """Return the integrals over the cells of the grid with the x and y `edges`, numbered as blocks are."""
    (columns, x_cells, x_keys, x_ranges), (rows, y_cells, y_keys, y_ranges) = map(
        _find_overlaps, blocks.edges, edges
    )
    piece_block = (rows[:, None] * len(blocks.widths[0]) + columns).ravel()
    piece_cell = (y_cells[:, None] * (len(edges[0]) - 1) + x_cells).ravel()
    # Congruent pieces, as in a lattice, are integrated once.
    key_shape = (len(blocks.shapes), 4, len(y_ranges), len(x_ranges))
    keys = (blocks.block_shape * 4 + blocks.block_reflection)[piece_block] * len(y_ranges) * len(x_ranges)
    keys, piece_key = np.unique(
        keys + (y_keys[:, None] * len(x_ranges) + x_keys).ravel(), return_inverse=True
    )
    shapes, reflections, y_keys, x_keys = np.unravel_index(keys, key_shape)
    ranges = np.stack([x_ranges[x_keys], y_ranges[y_keys]], axis=1)  # [key, axis, low or high]
    centres = ranges.mean(axis=2) * _get_signs(reflections)
    sizes, weights = ranges[..., 1] - ranges[..., 0], []
    for index, selected in enumerate(
        np.split(np.arange(len(keys)), shapes.searchsorted(np.arange(1, key_shape[0])))
    ):
        shape, rings = blocks.shapes[index], slice(*blocks.ring_starts[index : index + 2])
        rectangles = np.hstack([sizes[selected], centres[selected]]) * np.tile(shape[:2], 2)
        rules = (
            build_track_rule(_CURVED_TRACKS if shape.radii else degree // 2 + 2),
            build_gauss_rule(degree // 2 + 1),
        )
        integrals = _integrate_monomials(
            rectangles,
            shape[2:4],
            np.array(shape.radii),
            bases.frames[rings],
            bases.monomials.shape[1],
            *rules,
        )
        weights.append(
            np.einsum("prm,rfm->prf", integrals, bases.monomials[rings]).reshape(-1, integrals.shape[2])
        )
    ring_counts = np.diff(blocks.ring_starts)[shapes]
    piece = np.repeat(np.arange(len(piece_key)), ring_counts[piece_key])
    ring = np.arange(len(piece)) - piece.searchsorted(piece)
    term_rows, all_weights = (
        (np.cumsum(ring_counts) - ring_counts)[piece_key[piece]] + ring,
        np.concatenate(weights),
    )
    is_kept = all_weights[term_rows, 0] > 0
    regions, cell_count = (
        blocks.region_starts[piece_block[piece]] + ring,
        (len(edges[0]) - 1) * (len(edges[1]) - 1),
    )
    return Functionals(
        piece_cell[piece][is_kept], regions[is_kept], term_rows[is_kept], all_weights, cell_count
    )


def compute_means(integrals: Functionals, coefficients: np.ndarray) -> np.ndarray:
    """Return [cell, n] for `coefficients[region, function, n]` and the result of `build_cell_integrals`."""
    sums = _apply_functionals(integrals, coefficients)
    sums /= np.bincount(integrals.targets, integrals.weights[integrals.rows, 0], integrals.target_count)[
        :, None
    ]
    return sums


def locate_nodes(blocks: BlockMesh, bases: Bases) -> np.ndarray:
    """Return [cell, axis]: a point inside each node, in the coordinates of the geometry."""
    centres, signs = _get_block_frames(blocks, blocks.region_block)
    return (centres[:, None] + signs[:, None] * bases.points[blocks.region_ring]).reshape(-1, 2)


def find_cells(edges: tuple[np.ndarray, ...], points: np.ndarray) -> np.ndarray:
    """Return the index of the cell of the grid `edges` that contains each of `points[:, axis]`."""
    columns, rows = (lines[1:-1].searchsorted(values) for lines, values in zip(edges, points.T, strict=True))
    return rows * (len(edges[0]) - 1) + columns


def evaluate_at_points(
    blocks: BlockMesh, bases: Bases, coefficients: np.ndarray, points: np.ndarray
) -> np.ndarray:
    """Return [point, n]: the polynomials `coefficients[region, function, n]` at `points[:, axis]`."""
    point_block = find_cells(blocks.edges, points)
    centres, signs = _get_block_frames(blocks, point_block)
    local, shapes = (points - centres) * signs, blocks.block_shape[point_block]
    distances = np.hypot(*(local - np.array([shape[2:4] for shape in blocks.shapes])[shapes]).T)
    outer_radii = np.concatenate([[*shape.radii, np.inf] for shape in blocks.shapes])
    rings = blocks.ring_starts[shapes]
    while (is_outside := distances > outer_radii[rings]).any():
        rings += is_outside
    regions, indices = (
        blocks.region_starts[point_block] + rings - blocks.ring_starts[shapes],
        np.arange(len(points)),
    )
    weights = _evaluate_bases(bases.frames, bases.monomials, rings, local)
    return _apply_functionals(Functionals(indices, regions, indices, weights, len(points)), coefficients)


@kernel
def limit_undershoots(integrals: Functionals, coefficients: np.ndarray) -> None:
    """Scale each polynomial about its mean until none of `integrals` is negative; zero a negative mean."""
    targets, regions, rows, weights, _ = integrals
    region_count, function_count, column_count = coefficients.shape
    minima, means = np.zeros((region_count, column_count)), np.empty(column_count)
    for term in range(len(targets)):
        for column in range(column_count):
            means[column] = 0.0
        for function in range(function_count):
            weight = weights[rows[term], function] / weights[rows[term], 0]
            for column in range(column_count):
                means[column] += weight * coefficients[regions[term], function, column]
        for column in range(column_count):
            minima[regions[term], column] = min(minima[regions[term], column], means[column])
    for region in range(region_count):
        for column in range(column_count):
            if minima[region, column] < 0:
                mean = coefficients[region, 0, column] = max(coefficients[region, 0, column], 0.0)
                scale = (1 - 1e-6) * mean / (mean - minima[region, column])  # with a margin for rounding
                for function in range(1, function_count):
                    coefficients[region, function, column] *= scale


def _get_signs(reflections: np.ndarray) -> np.ndarray:
    """Return [:, axis]: -1 where that axis is reflected, else 1."""
    return 1 - 2 * (reflections[:, None] >> np.arange(2) & 1)


def _get_block_frames(blocks: BlockMesh, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the centres of the blocks `indices`, and the signs of their shapes' axes; both [:, axis]."""
    rows, columns = np.divmod(indices, len(blocks.widths[0]))
    x, y = ((edges[:-1] + edges[1:]) / 2 for edges in blocks.edges)
    return np.column_stack([x[columns], y[rows]]), _get_signs(blocks.block_reflection[indices])


def _find_overlaps(block_edges: np.ndarray, cell_edges: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the block, the cell and the key of each overlap, and each key's range within (-1/2, 1/2)."""
    lines = np.union1d(block_edges, cell_edges)
    middles = (lines[:-1] + lines[1:]) / 2
    block, cell = block_edges[1:-1].searchsorted(middles), cell_edges[1:-1].searchsorted(middles)
    widths = np.diff(block_edges)[block]
    is_kept = np.diff(lines) > _MIN_OVERLAP * np.minimum(widths, np.diff(cell_edges)[cell])
    ranges = (np.column_stack([lines[:-1], lines[1:]]) - block_edges[block, None]) / widths[:, None] - 0.5
    _, first, keys = np.unique(ranges[is_kept].round(11), axis=0, return_index=True, return_inverse=True)
    return block[is_kept], cell[is_kept], keys.ravel(), ranges[is_kept][first]


@kernel
def _integrate_monomials(
    rectangles: np.ndarray,
    centre: tuple[float, float],
    radii: np.ndarray,
    frames: np.ndarray,
    monomial_count: int,
    track_rule: TrackRule,
    segment_rule: np.ndarray,
) -> np.ndarray:
    """Return [rectangle, ring, monomial] for `rectangles[:, (width, height, x, y)]` within one shape."""
    integrals, monomials = np.zeros((len(rectangles), len(frames), monomial_count)), np.empty(monomial_count)
    for index in range(len(rectangles)):
        width, height, x, y = rectangles[index]
        cosine, sine = width / np.hypot(width, height), height / np.hypot(width, height)
        tracks = trace_tracks((width, height, centre[0] - x, centre[1] - y), radii, cosine, sine, track_rule)
        for segment in range(len(tracks.rings)):
            ring, (middle_x, middle_y, length, track_width) = tracks.rings[segment], tracks.segments[segment]
            for point in range(segment_rule.shape[1]):
                step, weight = length * (segment_rule[0, point] - 0.5), segment_rule[1, point]
                evaluate_monomials(
                    frames[ring], x + middle_x + step * cosine, y + middle_y + step * sine, monomials
                )
                for monomial in range(monomial_count):
                    integrals[index, ring, monomial] += weight * length * track_width * monomials[monomial]
    return integrals


@kernel
def _evaluate_bases(
    frames: np.ndarray, monomials: np.ndarray, rings: np.ndarray, points: np.ndarray
) -> np.ndarray:
    values, powers = np.zeros((len(points), monomials.shape[1])), np.empty(monomials.shape[1])
    for point in range(len(points)):
        evaluate_monomials(frames[rings[point]], points[point, 0], points[point, 1], powers)
        for function in range(len(powers)):
            for monomial in range(function + 1):
                values[point, function] += monomials[rings[point], function, monomial] * powers[monomial]
    return values


@kernel
def _apply_functionals(functionals: Functionals, coefficients: np.ndarray) -> np.ndarray:
    targets, regions, rows, weights, target_count = functionals
    out = np.zeros((target_count, coefficients.shape[2]))
    for term in range(len(targets)):
        target, region = out[targets[term]], coefficients[regions[term]]
        for function in range(len(region)):
            weight = weights[rows[term], function]
            for column in range(len(target)):
                target[column] += weight * region[function, column]
    return out
