"""Traces parallel tracks through a rectangle that holds concentric circles.

For the direction d = (cos phi, sin phi) in the first quadrant, a point is rho (-sin phi, cos phi) + t d.
Chord lengths are smooth functions of rho except at the corners, the tangents to the circles, and the
points where circles cross the sides. Each interval between those has its own Gauss rule. Where it meets a
circle, the substitution rho = sin(u) removes the square-root singularities at its ends.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from xsarchive_runtime.backend.jit import kernel

_MIN_INTERVAL = 1e-13  # of the rectangle's projected width
_EXTRA_TRACKS = 2  # in each interval, beyond the zeros of the highest face polynomial


class Tracks(NamedTuple):
    """The tracks of one direction. Face 0 is normal to x, and face 1 to y."""

    weights: np.ndarray  # [track]: its width in cm
    faces: np.ndarray  # [entry or exit, track]
    positions: np.ndarray  # [entry or exit, track]: along that face, from -1 to 1
    starts: np.ndarray  # [track + 1]: the index of its first segment
    rings: np.ndarray  # [segment]: 0 inside the first circle
    segments: np.ndarray  # [segment, 4]: x and y of the midpoint, the length, and the track's width


class TrackRule(NamedTuple):
    """An interval has at least `min_count` tracks, and enough for `face_count` polynomials on each face."""

    min_count: int
    face_count: int
    table: np.ndarray  # [count - min_count, plain or substituted, point or weight, track], on (0, 1)


@cache
def build_gauss_rule(count: int) -> np.ndarray:
    """Return `count` Gauss-Legendre points on (0, 1) and their weights, as [2, count]."""
    points, weights = np.polynomial.legendre.leggauss(count)
    return np.array([1 + points, weights]) / 2


@cache
def build_track_rule(min_count: int, face_count: int = 0) -> TrackRule:
    counts = range(min_count, max(min_count, 2 * face_count + _EXTRA_TRACKS) + 1)
    table = np.zeros((len(counts), 2, 2, counts[-1]))
    for rules, count in zip(table, counts, strict=True):
        points, weights = rules[0, :, :count] = build_gauss_rule(count)
        stretched = weights * np.sin(np.pi * points)
        rules[1, :, :count] = np.sin(np.pi / 2 * points) ** 2, stretched / stretched.sum()
    return TrackRule(min_count, face_count, table)


@kernel
def trace_tracks(
    box: tuple[float, float, float, float], radii: np.ndarray, cosine: float, sine: float, rule: TrackRule
) -> Tracks:
    """Trace a rectangle centred on the origin. `box` is its width and height, and the circles' x and y."""
    half_width, half_height = box[0] / 2, box[1] / 2
    centre_offset, centre_distance = box[3] * cosine - box[2] * sine, box[2] * cosine + box[3] * sine
    breakpoints = _find_breakpoints(box, radii, cosine, sine)
    capacity, circle_count = (len(breakpoints) - 1) * rule.table.shape[3], len(radii)
    weights, starts = np.empty(capacity), np.zeros(capacity + 1, np.int64)
    faces, positions = np.empty((2, capacity), np.int64), np.empty((2, capacity))
    rings = np.empty(capacity * (2 * circle_count + 1), np.int64)
    segments = np.empty((len(rings), 4))
    track = segment = 0
    for interval in range(len(breakpoints) - 1):
        low, size = breakpoints[interval], breakpoints[interval + 1] - breakpoints[interval]
        if size < _MIN_INTERVAL * breakpoints[-1]:
            continue
        is_curved = np.int64(circle_count > 0 and abs(low + size / 2 - centre_offset) < radii[-1])
        # The zeros of Legendre polynomials are evenly spaced in the arc cosine of the face coordinate.
        arc, middle = 0.0, low + size / 2
        for corner in (half_width * sine - half_height * cosine, half_height * cosine - half_width * sine):
            face_low, face_high = (breakpoints[0], corner) if middle < corner else (corner, breakpoints[-1])
            upper, lower = (
                2 * (low + size - face_low) / (face_high - face_low) - 1,
                2 * (low - face_low) / (face_high - face_low) - 1,
            )
            arc = max(arc, np.arccos(max(lower, -1.0)) - np.arccos(min(upper, 1.0)))
        count: Any = max(
            rule.min_count, np.int64(rule.face_count * arc / np.pi * (1 + 0.5 * is_curved)) + _EXTRA_TRACKS
        )
        for point in range(count):
            offset = low + size * rule.table[count - rule.min_count, is_curved, 0, point]
            weights[track] = size * rule.table[count - rule.min_count, is_curved, 1, point]
            x, y = -offset * sine, offset * cosine
            entries = ((-half_width - x) / cosine, (-half_height - y) / sine)
            exits = ((half_width - x) / cosine, (half_height - y) / sine)
            faces[0, track], faces[1, track] = entries[1] > entries[0], exits[1] < exits[0]
            limits = (max(entries), min(exits))
            for end in range(2):
                along_x, along_y = x + limits[end] * cosine, y + limits[end] * sine
                positions[end, track] = along_x / half_width if faces[end, track] else along_y / half_height
            start, miss = limits[0], abs(offset - centre_offset)
            for step in range(-circle_count, circle_count + 1):  # inwards through the rings, then outwards
                ring, stop = abs(step), limits[1]
                if step < circle_count:
                    radius = radii[ring - 1] if step < 0 else radii[ring]
                    if radius <= miss:
                        continue
                    half_chord = np.sqrt((radius - miss) * (radius + miss))
                    stop = min(stop, centre_distance + (-half_chord if step < 0 else half_chord))
                if stop > start:
                    middle = (start + stop) / 2
                    rings[segment] = ring
                    segments[segment, 0], segments[segment, 1] = x + middle * cosine, y + middle * sine
                    segments[segment, 2], segments[segment, 3] = stop - start, weights[track]
                    start, segment = stop, segment + 1
            track += 1
            starts[track] = segment
    return Tracks(weights[:track], faces, positions, starts[: track + 1], rings[:segment], segments[:segment])


@kernel
def _find_breakpoints(
    box: tuple[float, float, float, float], radii: np.ndarray, cosine: float, sine: float
) -> np.ndarray:
    """Return the ascending values of rho between which the chord lengths are smooth. Some are repeated."""
    half_sizes, centre, normal = (box[0] / 2, box[1] / 2), (box[2], box[3]), (-sine, cosine)
    limit = half_sizes[0] * sine + half_sizes[1] * cosine
    points = np.full(4 + 10 * len(radii), limit)
    points[1], points[2] = -limit, half_sizes[0] * sine - half_sizes[1] * cosine
    points[3], count = -points[2], 4
    for radius in radii:
        for sign in (-1.0, 1.0):
            points[count] = min(
                max(centre[0] * normal[0] + centre[1] * normal[1] + sign * radius, -limit), limit
            )
            count += 1
            for axis in range(2):
                side = sign * half_sizes[axis]
                squared = radius**2 - (side - centre[axis]) ** 2
                for root_sign in (-1.0, 1.0):
                    along = centre[1 - axis] + root_sign * np.sqrt(max(squared, 0.0))
                    if squared > 0 and abs(along) < half_sizes[1 - axis]:
                        points[count] = side * normal[axis] + along * normal[1 - axis]
                        count += 1
    for index in range(1, count):  # insertion sort, which compiles much faster than np.sort
        while index and points[index - 1] > points[index]:
            points[index - 1], points[index] = points[index], points[index - 1]
            index -= 1
    return points[:count]
