"""Integrates the matrices T, R and C of response.py along the tracks of one block.

All polynomials are orthonormalised in the quadrature of each azimuth's own tracks, and segment lengths are
scaled to the exact volumes. So neutrons are conserved, and a uniform flux is reproduced, with any tracks.
The lanes of a vector are pairs of a case (a group and a set of materials) and a polar angle: those share
their tracks, and differ only in sigma / s.
"""

from typing import NamedTuple

import numpy as np

from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.backend.simd import LANES, load8, load_scalar, splat8, store
from xsarchive_runtime.mesh.tracks import TrackRule, Tracks, trace_tracks
from xsarchive_runtime.transport.moc.basis import evaluate_monomials
from xsarchive_runtime.transport.moc.segment_integrals import MOMENT_COUNT, SegmentRule, integrate_segment

_BUFFER_DEPTH = 6  # segments of a ring whose outer products are added together, in registers


class Block(NamedTuple):
    """One shape, reflected so that the flow is towards +x and +y."""

    box: tuple[float, float, float, float]  # as for `trace_tracks`
    radii: np.ndarray
    signs: tuple[float, float]  # of that reflection
    volumes: np.ndarray  # [ring]
    frames: np.ndarray  # [ring, 5]
    function_degrees: np.ndarray  # [function]
    azimuths: np.ndarray  # [azimuth]
    sines: np.ndarray  # [polar]
    # The terms of the sum of C over azimuths:
    term_functions: np.ndarray  # [term, 2]: the row and column of C, as ring * function count + function
    term_harmonics: np.ndarray  # [term]: the column of `azimuthal_weights`
    azimuthal_weights: np.ndarray  # [azimuth, pair of harmonics]


@kernel
def integrate_block(
    block: Block,
    track_rule: TrackRule,
    segment_rule: SegmentRule,
    rates: np.ndarray,
    table_starts: np.ndarray,
    tables: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Write T and R into `tables` at the flat `table_starts[case]`; add C to `sums[vector, term, lane]`.

    `rates[vector, ring, lane]` is sigma / s, with `vector * LANES + lane = case * polar_count + polar`.
    """
    polar_count, face_size, functions = len(block.sines), 2 * track_rule.face_count, block.term_functions
    size = face_size + len(block.volumes) * len(block.function_degrees)
    stride = size + 1  # with a spare row and column, as the products are blocked two by two
    matrix = np.empty((stride, stride, LANES))
    for azimuth in range(len(block.azimuths)):
        cosine, sine = np.cos(block.azimuths[azimuth]), np.sin(block.azimuths[azimuth])
        tracks = trace_tracks(block.box, block.radii, cosine, sine, track_rule)
        along_segments = _expand_along_segments(block, tracks, cosine, sine, segment_rule)
        on_faces = _expand_on_faces(tracks, track_rule.face_count)
        for vector in range(len(rates)):
            _integrate_tracks(
                tracks, along_segments, on_faces, block.function_degrees, segment_rule, rates[vector], matrix
            )
            for pair in range(vector * LANES, min(vector * LANES + LANES, len(table_starts) * polar_count)):
                bundle, lane = divmod(azimuth * polar_count + pair % polar_count, LANES)
                start = table_starts[pair // polar_count] + bundle * tables.shape[2] * LANES + lane
                for row in range(size):
                    for column in range(face_size):
                        value = load_scalar(matrix, (row * stride + column) * LANES + pair % LANES)
                        store(tables, start + (row * face_size + column) * LANES, value)
            for term in range(len(functions)):
                entry = (face_size + functions[term, 0]) * stride + face_size + functions[term, 1]
                value = (
                    load8(matrix, entry * LANES)
                    * block.azimuthal_weights[azimuth, block.term_harmonics[term]]
                )
                index = (vector * len(functions) + term) * LANES
                store(sums, index, load8(sums, index) + value)


@kernel
def _expand_along_segments(
    block: Block, tracks: Tracks, cosine: float, sine: float, rule: SegmentRule
) -> np.ndarray:
    """Return the Legendre coefficients [segment, function, a] of the bases, and rescale the lengths."""
    segments, rings = tracks.segments, tracks.rings
    monomials, size = np.empty(len(block.function_degrees)), len(rule.offsets)
    values = np.zeros((len(rings), len(monomials), size))
    volumes, weights = np.zeros(len(block.volumes)), np.empty(len(rings))
    for segment in range(len(rings)):
        volumes[rings[segment]] += segments[segment, 2] * segments[segment, 3]
        frame = block.frames[rings[segment]]
        for point in range(size):
            step = rule.offsets[point] * segments[segment, 2]
            x, y = segments[segment, 0] + step * cosine, segments[segment, 1] + step * sine
            evaluate_monomials(frame, block.signs[0] * x, block.signs[1] * y, monomials)
            for function in range(len(monomials)):
                for a in range(block.function_degrees[function] + 1):
                    values[segment, function, a] += rule.projection[a, point] * monomials[function]
    for segment in range(len(rings)):
        weights[segment] = segments[segment, 2] * segments[segment, 3] / volumes[rings[segment]]
        segments[segment, 2] *= block.volumes[rings[segment]] / volumes[rings[segment]]
    _orthonormalise_functions(values, weights, rings, len(volumes))
    return values


@kernel
def _expand_on_faces(tracks: Tracks, face_count: int) -> np.ndarray:
    """Return the face polynomials at the ends of the tracks, as [entry or exit, track, order, 1]."""
    values = np.zeros((2, len(tracks.weights), face_count, 1))
    for end in range(2):
        for track in range(len(tracks.weights)):
            position = tracks.positions[end, track]
            value, previous = 1.0, position
            for order in range(face_count):  # Chebyshev polynomials are a well-conditioned start
                values[end, track, order, 0] = value
                value, previous = 2 * position * value - previous, value
        _orthonormalise_functions(values[end], tracks.weights, tracks.faces[end], len(tracks.faces))
    return values


@kernel
def _orthonormalise_functions(
    values: np.ndarray, weights: np.ndarray, labels: np.ndarray, label_count: int
) -> None:
    """Apply modified Gram-Schmidt to `values[item, function, :]`, within each set of items of one label."""
    item_count, function_count, size = values.shape
    for function in range(function_count):
        products = np.zeros((label_count, function_count))
        for item in range(item_count):
            for a in range(size):
                value = weights[item] * values[item, function, a]
                for later in range(function, function_count if value else 0):
                    products[labels[item], later] += value * values[item, later, a]
        for item in range(item_count):
            inverse = 1 / (products[labels[item], function] + 1e-300)
            for a in range(size):
                value = values[item, function, a]
                for later in range(function + 1, function_count if value else 0):
                    values[item, later, a] -= value * inverse * products[labels[item], later]
                values[item, function, a] = value * np.sqrt(inverse)


@kernel
def _integrate_tracks(
    tracks: Tracks,
    along_segments: np.ndarray,
    on_faces: np.ndarray,
    function_degrees: np.ndarray,
    rule: SegmentRule,
    rates: np.ndarray,
    matrix: np.ndarray,
) -> None:
    """Set `matrix[output, input, lane]` to [[T, 0], [R, C]], for the attenuation `rates[ring, lane]` per cm.

    A segment adds to the rows of its ring the outer product of its response to an incoming flux with that
    flux, and one more product for each Legendre order of its own source.
    """
    _, function_count, order_count = along_segments.shape
    face_count, stride, ring_count, padded_count = (
        on_faces.shape[2],
        len(matrix),
        len(rates),
        function_count + 1,
    )
    for index in range(stride * stride):
        store(matrix, index * LANES, splat8(0.0))
    flux = np.empty((stride, LANES))  # at the current point of the track, for a unit value of each input
    moments, collisions = np.empty((MOMENT_COUNT + 3, LANES)), np.empty((order_count, order_count, LANES))
    responses = np.empty((ring_count * _BUFFER_DEPTH, padded_count, LANES))
    incoming = np.empty((ring_count * _BUFFER_DEPTH, stride, LANES))
    weights = np.zeros((order_count, padded_count, LANES))
    emitted = np.zeros((order_count, padded_count, LANES))
    # For each ring: the segments in its buffers, and the range of the source inputs that reach them.
    counts, ranges = np.zeros(ring_count, np.int64), np.zeros((ring_count, 2), np.int64)

    def flush_ring(ring: int) -> None:
        row, slot = (2 * face_count + ring * function_count) * stride, ring * _BUFFER_DEPTH
        for first, end in ((np.int64(0), 2 * face_count), (ranges[ring, 0], ranges[ring, 1])):
            _add_products(matrix, row, responses, incoming, slot, counts[ring], first, end)
        counts[ring] = 0

    for track in range(len(tracks.weights)):
        width, entry = tracks.weights[track], tracks.faces[0, track] * face_count
        for index in range(stride):
            store(flux, index * LANES, splat8(0.0))
        for order in range(face_count):
            store(flux, (entry + order) * LANES, splat8(on_faces[0, track, order, 0]))
        first, end = stride, 0
        for segment in range(tracks.starts[track], tracks.starts[track + 1]):
            length, ring = tracks.segments[segment, 2], tracks.rings[segment]
            origin, slot = 2 * face_count + ring * function_count, ring * _BUFFER_DEPTH + counts[ring]
            integrate_segment(rule, rates[ring], length, moments, collisions)
            attenuation = load8(moments, MOMENT_COUNT * LANES)
            for index in range(stride):
                value = load8(flux, index * LANES)
                store(incoming, (slot * stride + index) * LANES, value)
                store(flux, index * LANES, value * attenuation)
            for k in range(function_count):
                basis, degree = (segment * function_count + k) * order_count, load_scalar(function_degrees, k)
                response = escape = splat8(0.0)
                for a in range(degree + 1):
                    coefficient = load_scalar(along_segments, basis + a) * length
                    store(weights, (a * padded_count + k) * LANES, splat8(coefficient * width))
                    term = load8(moments, a * LANES) * coefficient
                    response, escape = response + term, escape + term * (1.0 - 2.0 * (a & 1))
                store(responses, (slot * padded_count + k) * LANES, response * width)
                store(flux, (origin + k) * LANES, load8(flux, (origin + k) * LANES) + escape)
                for a in range(order_count):
                    value = splat8(0.0)
                    for b in range(degree + 1):
                        value += load8(collisions, (a * order_count + b) * LANES) * load_scalar(
                            along_segments, basis + b
                        )
                    store(emitted, (a * padded_count + k) * LANES, value * length)
            store(responses, (slot * padded_count + function_count) * LANES, splat8(0.0))
            _add_products(
                matrix,
                origin * stride + origin,
                weights,
                emitted,
                np.int64(0),
                order_count,
                np.int64(0),
                function_count,
            )
            ranges[ring, 0] = min(first, ranges[ring, 0]) if counts[ring] else first
            ranges[ring, 1] = max(end, ranges[ring, 1]) if counts[ring] else end
            first, end = min(first, origin), max(end, origin + function_count)
            counts[ring] += 1
            if counts[ring] == _BUFFER_DEPTH:
                flush_ring(ring)
        for order in range(face_count):
            row = (tracks.faces[1, track] * face_count + order) * stride
            for column in range(entry, entry + face_count):
                value = load8(flux, column * LANES) * (width * on_faces[1, track, order, 0])
                store(matrix, (row + column) * LANES, load8(matrix, (row + column) * LANES) + value)
    for ring in range(ring_count):
        flush_ring(ring)


@kernel
def _add_products(
    matrix: np.ndarray,
    start: int,
    left: np.ndarray,
    right: np.ndarray,
    slot: int,
    count: int,
    first: int,
    end: int,
) -> None:
    """Add `left[s, i] * right[s, j]` to entry (i, j) of `matrix` counted from the flat vector index `start`.

    s covers `count` slots from `slot`, and j goes from `first` to `end`, or one more. The last i is zero.
    """
    stride, left_size, right_size = len(matrix) * LANES, left.shape[1] * LANES, right.shape[1] * LANES
    for i in range(0, left.shape[1] - 1, 2):
        for j in range(first, end, 2):
            upper = (start + j) * LANES + i * stride
            a, b = load8(matrix, upper), load8(matrix, upper + LANES)
            c, d = load8(matrix, upper + stride), load8(matrix, upper + stride + LANES)
            for s in range(slot, slot + count):
                row, column = s * left_size + i * LANES, s * right_size + j * LANES
                x, y, factor = load8(right, column), load8(right, column + LANES), load8(left, row)
                a, b = a + factor * x, b + factor * y
                factor = load8(left, row + LANES)
                c, d = c + factor * x, d + factor * y
            store(matrix, upper, a)
            store(matrix, upper + LANES, b)
            store(matrix, upper + stride, c)
            store(matrix, upper + stride + LANES, d)
