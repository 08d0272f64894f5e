"""Closed rays through the zones of a geometry, and the flux of uncollided neutrons along them.

Along a ray, d psi / ds + sigma_t psi = q. A segment of length s and optical length tau = sigma_t s has

    psi_out = psi_in e^(-tau) + q s f,    mean psi = psi_in f + q s (1 - f) / tau,    f = (1 - e^(-tau)) / tau

Every ray returns to its start after specular reflections, so its initial flux is found without iteration. At
a vacuum boundary the flux is reset to zero.
"""

from collections.abc import Sequence
from itertools import product
from math import atan2, ceil, gcd, hypot
from typing import NamedTuple

import numpy as np

from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.backend.memory import check_memory
from xsarchive_runtime.mesh.tracks import build_gauss_rule
from xsarchive_runtime.problem.geometry_1d import Geometry
from xsarchive_runtime.problem.geometry_xy import XYGeometry

VACUUM = -1  # the zone of a segment that stands for a vacuum boundary
_MAX_SHELL_COUNT = 32  # with their own impact parameters
_AZIMUTH_COUNT = 16  # in a quadrant
_TRACK_COUNT = 64  # across the shorter side of an x-y geometry, or more for small features
_MAX_SEGMENT_COUNT = 500_000  # limits the number of tracks, down to the following
_MIN_TRACK_COUNT = 8  # fewer cannot represent the azimuths


class Rays(NamedTuple):
    """Rays in the plane or along the axis of a geometry. Each is followed at several inclinations to it."""

    starts: np.ndarray  # [ray + 1]: the index of each ray's first segment
    weights: np.ndarray  # [ray]: the volume for each unit of length, up to a common factor
    zones: np.ndarray  # [segment]
    lengths: np.ndarray  # [segment], cm
    stretches: np.ndarray  # [inclination]: the path length for each unit of `lengths`
    stretch_weights: np.ndarray  # [inclination], summing to 1

    def compute_volumes(self, zone_count: int) -> np.ndarray:
        """Return the volume that the rays sample in each zone, shape [zone], up to a common factor."""
        volumes = np.repeat(self.weights, np.diff(self.starts)) * self.lengths
        return np.bincount(self.zones - VACUUM, volumes, zone_count + 1)[1:]


def trace_rays(geometry: Geometry | XYGeometry, zones: np.ndarray) -> Rays:
    """Cover a geometry with closed rays.

    Parameters
    ----------
    geometry : Geometry or XYGeometry
        The geometry of the problem.
    zones : numpy.ndarray
        The zone of each region in one dimension, or of each of `geometry.materials` in x-y.

    Returns
    -------
    Rays
        Uniform in position and isotropic in direction.
    """
    if isinstance(geometry, XYGeometry):
        return _pack_rays(_trace_rectangle(geometry, zones), *_build_polar_rule())
    widths = np.array([region.width for region in geometry.regions], float)
    if geometry.kind == "slab":
        left, right = ([VACUUM] * (boundary == "vacuum") for boundary in geometry.sides.values())
        path = np.r_[zones, right, zones[::-1], left]
        lengths = np.r_[widths, [0] * len(right), widths[::-1], [0] * len(left)]
        roots, weights = build_gauss_rule(12)  # mu = root^2 resolves thin layers
        return _pack_rays([(1.0, path, lengths)], roots**-2, 2 * roots * weights)
    rays = _trace_shells(geometry, np.cumsum(widths), zones)
    return _pack_rays(
        rays, *(_build_polar_rule() if geometry.kind == "cylinder" else (np.ones(1), np.ones(1)))
    )


_Ray = tuple[float, np.ndarray, np.ndarray]  # the weight, and each segment's zone and length


def _build_polar_rule() -> tuple[np.ndarray, np.ndarray]:
    """Return the three-point rule of Tabuchi and Yamamoto, which is optimal for the Bickley functions."""
    return 1 / np.array([0.166648, 0.537707, 0.932954]), np.array([0.046233, 0.283619, 0.670148])


def _pack_rays(rays: Sequence[_Ray], stretches: np.ndarray, stretch_weights: np.ndarray) -> Rays:
    """Concatenate `rays`, joining the consecutive segments that are in the same zone."""
    zones, lengths = [], []
    for _, ray_zones, ray_lengths in rays:
        firsts = np.flatnonzero(np.diff(ray_zones, prepend=VACUUM - 1))
        zones.append(ray_zones[firsts].astype(np.int64))
        lengths.append(np.add.reduceat(ray_lengths, firsts))
    weights = np.array([weight for weight, _, _ in rays])
    starts = np.cumsum([0, *map(len, zones)])
    return Rays(starts, weights, np.concatenate(zones), np.concatenate(lengths), stretches, stretch_weights)


def _trace_shells(geometry: Geometry, radii: np.ndarray, zones: np.ndarray) -> list[_Ray]:
    """Return one chord for each impact parameter. A specular reflection repeats the same chord."""
    interfaces = np.r_[radii[:-1][np.diff(zones) != 0], radii[-1]]
    bounds = np.r_[0, interfaces[:: -ceil(len(interfaces) / _MAX_SHELL_COUNT)][::-1]]
    # p = outer - width root^2 removes the square-root singularity at each tangent.
    roots, weights = build_gauss_rule(8)
    impacts = (bounds[1:, None] - np.outer(np.diff(bounds), roots**2)).ravel()
    measures = np.outer(np.diff(bounds), roots * weights).ravel() * impacts ** (geometry.kind == "sphere")
    boundary = [VACUUM] * (geometry.right == "vacuum")
    rays = []
    for impact, measure in zip(impacts, measures, strict=True):
        is_crossed = radii > impact
        lengths = np.diff(np.sqrt(radii[is_crossed] ** 2 - impact**2), prepend=0)
        path = np.r_[zones[is_crossed][::-1], zones[is_crossed], boundary]
        rays.append((measure, path, np.r_[lengths[::-1], lengths, [0] * len(boundary)]))
    return rays


def _trace_rectangle(geometry: XYGeometry, zones: np.ndarray) -> list[_Ray]:
    """Return one ray for each azimuth. It crosses the width 2a times and the height 2b times, then closes."""
    from xsarchive_runtime.mesh.source_regions import UnitGrid

    grid = UnitGrid(geometry)
    ring_count = max(len(kind.materials) for kind in grid.kinds)
    radii = np.zeros((len(grid.kinds), ring_count - 1))  # padded with circles of zero radius
    ring_zones = np.zeros((len(grid.kinds), ring_count), np.int64)
    for index, kind in enumerate(grid.kinds):
        first = ring_count - len(kind.materials)
        radii[index, first:] = kind.radii
        ring_zones[index, first:] = zones[[grid.material_names.index(name) for name in kind.materials]]
    is_vacuum = np.reshape([boundary == "vacuum" for boundary in geometry.sides.values()], (2, 2))
    grid_lines = list(grid.lines)
    for axis in range(2):
        if len(grid_lines[axis]) == 2 and not (radii.size or is_vacuum[axis].any()):
            grid_lines[axis] = grid_lines[1 - axis][[0, -1]]  # nothing varies along it, so its size is free
    sizes = np.array([lines[-1] for lines in grid_lines])
    spacing = _choose_spacing(grid_lines, radii)
    rays = []
    for (a, b), weight in _choose_slopes(sizes, spacing):
        period = 2 * hypot(a * sizes[0], b * sizes[1])
        direction = 2 * sizes * [a, b] / period
        origin = np.array([sizes[0] / (2 * b), 0.0])  # interleaves the tracks of opposite directions
        distances, is_exit = _find_crossings(grid_lines, is_vacuum, origin, direction, (a, b), period)
        lengths = np.diff(distances, append=distances[0] + period)
        unfolded = (origin + np.outer(distances + lengths / 2, direction)) % (2 * sizes)
        points, directions = sizes - abs(unfolded - sizes), np.where(unfolded < sizes, direction, -direction)
        column, row = (
            (lines.searchsorted(values) - 1).clip(0, len(lines) - 2)
            for lines, values in zip(grid_lines, points.T, strict=True)
        )
        units = grid.units[row, column]
        kinds, offsets = grid.unit_kind[units], grid.centres[units] - points
        closest = (offsets * directions).sum(axis=1, keepdims=True)
        half_chords = np.sqrt(
            (radii[kinds] ** 2 + closest**2 - (offsets**2).sum(axis=1, keepdims=True)).clip(0)
        )
        half = lengths[:, None] / 2
        cuts = np.hstack([-half, closest - half_chords[:, ::-1], closest + half_chords, half]).clip(
            -half, half
        )
        pieces = np.hstack([0 * half, np.diff(cuts)])
        path = np.hstack([np.full(half.shape, VACUUM), ring_zones[kinds, :0:-1], ring_zones[kinds]])
        is_kept = np.hstack([is_exit[:, None], pieces[:, 1:] > 0])
        rays.append((weight / period, path[is_kept], pieces[is_kept]))
    return rays


def _choose_spacing(grid_lines: Sequence[np.ndarray], radii: np.ndarray) -> float:
    """Return the distance between tracks in cm, for circles of `radii[kind, circle]`."""
    sizes = np.array([lines[-1] for lines in grid_lines])
    counts = np.array([len(lines) - 1 for lines in grid_lines])
    segment_density = 4 * _AZIMUTH_COUNT * (radii.shape[1] + 1) * (counts @ sizes[::-1])  # times 1 / spacing
    feature_size = min(*(np.diff(lines).min() for lines in grid_lines), *radii[radii > 0])
    spacing = max(min(sizes.min() / _TRACK_COUNT, feature_size), segment_density / _MAX_SEGMENT_COUNT)
    spacing = min(spacing, sizes.min() / _MIN_TRACK_COUNT)
    check_memory("the self-shielding rays of so elongated a geometry", 64 * segment_density / spacing)
    return spacing


def _choose_slopes(sizes: np.ndarray, spacing: float) -> list[tuple[tuple[int, int], float]]:
    """Return coprime (a, b) for evenly spread azimuths and tracks `spacing` cm apart, with their weights."""
    slopes = {}
    for azimuth in (np.arange(_AZIMUTH_COUNT) + 0.5) * np.pi / 2 / _AZIMUTH_COUNT:
        counts = sizes[::-1] * [np.cos(azimuth), np.sin(azimuth)] / spacing
        candidates = product(*(range(max(1, round(count) - 2), round(count) + 4) for count in counts))
        angles = {(a, b): atan2(b * sizes[1], a * sizes[0]) for a, b in candidates if gcd(a, b) == 1}
        _, slope = min(((abs(angle - azimuth), slope) for slope, angle in angles.items()))
        slopes[angles[slope]] = slope
    azimuths = np.array(sorted(slopes))
    weights = np.diff([0, *(azimuths[:-1] + azimuths[1:]) / 2, np.pi / 2])
    return [(slopes[azimuth], weight) for azimuth, weight in zip(azimuths, weights, strict=True)]


def _find_crossings(
    lines: Sequence[np.ndarray],
    is_vacuum: np.ndarray,
    origin: np.ndarray,
    direction: np.ndarray,
    repeats: tuple[int, int],
    period: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the ascending distances at which a ray meets a grid line, and whether each is a vacuum side."""
    distances, is_exit = [], []
    for axis, coordinates in enumerate(lines):
        size = coordinates[-1]
        reflected = np.r_[coordinates, 2 * size - coordinates[-2:0:-1]]
        positions = (reflected + 2 * size * np.arange(repeats[axis])[:, None]).ravel()
        distances.append((positions - origin[axis]) / direction[axis] % period)
        is_side = ((reflected == 0) & is_vacuum[axis, 0]) | ((reflected == size) & is_vacuum[axis, 1])
        is_exit.append(np.tile(is_side, repeats[axis]))
    order = np.argsort(np.concatenate(distances))
    return np.concatenate(distances)[order], np.concatenate(is_exit)[order]


def compute_uncollided_flux(rays: Rays, total: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """Solve one-group problems without scattering, for sources that are isotropic and flat in each zone.

    Parameters
    ----------
    rays : Rays
        The geometry.
    total : numpy.ndarray
        Total cross sections in 1/cm, shape [zone, case].
    sources : numpy.ndarray
        In neutrons/(cm^3 s), shape [source, zone, case].

    Returns
    -------
    numpy.ndarray
        The mean scalar flux, shape [source, zone, case]. NaN in a zone that no ray crosses.
    """
    source_count, zone_count, case_count = sources.shape
    if source_count > zone_count:
        unit_sources = np.repeat(np.eye(zone_count)[..., None], case_count, axis=2)
        return np.einsum("sjc,jic->sic", sources, compute_uncollided_flux(rays, total, unit_sources))
    integrals = np.zeros(sources.shape)
    # The floor makes the flux finite on a closed ray through a void.
    _integrate_rays(rays, np.maximum(total, 1e-9, order="C"), np.ascontiguousarray(sources), integrals)
    volumes = rays.compute_volumes(zone_count)
    return integrals / np.where(volumes > 0, volumes, np.nan)[:, None]


@kernel
def _integrate_rays(rays: Rays, total: np.ndarray, sources: np.ndarray, integrals: np.ndarray) -> None:
    source_count, zone_count, case_count = sources.shape
    flux, transmission, means = (
        np.zeros((source_count, case_count)),
        np.zeros(case_count),
        np.zeros(total.shape),
    )
    decay, escape, buildup = np.zeros(case_count), np.zeros(case_count), np.zeros(case_count)
    for ray in range(len(rays.weights)):
        for inclination in range(len(rays.stretches)):
            # `flux` starts from zero. `transmission` and `means` are the response to a unit initial flux.
            flux[:], transmission[:], means[:] = 0.0, 1.0, 0.0
            for segment in range(rays.starts[ray], rays.starts[ray + 1]):
                zone, path = rays.zones[segment], rays.lengths[segment] * rays.stretches[inclination]
                if zone == VACUUM:
                    flux[:], transmission[:] = 0.0, 0.0
                    continue
                volume = rays.weights[ray] * rays.stretch_weights[inclination] * rays.lengths[segment]
                for case in range(case_count):
                    tau = min(total[zone, case] * path, 1e20)
                    # e^tau = 1 + tau + tau^2 series. Truncated, it vectorises, with an error of 1e-4.
                    series = 1.0
                    for power in range(11, 2, -1):
                        series = 1 + series * tau * (1 / power)
                    series /= 2
                    decay[case] = 1 / (1 + tau + tau * tau * series)
                    escape[case] = (1 + tau * series) * decay[case]
                    buildup[case] = path * (1 + (tau - 1) * series) * decay[case]
                for case in range(case_count):
                    means[zone, case] += volume * transmission[case] * escape[case]
                    transmission[case] *= decay[case] * (transmission[case] > 1e-30)  # avoids subnormals
                for source in range(source_count):
                    for case in range(case_count):
                        incoming, emission = flux[source, case], sources[source, zone, case]
                        integrals[source, zone, case] += volume * (
                            incoming * escape[case] + emission * buildup[case]
                        )
                        flux[source, case] = (
                            incoming * decay[case] * (incoming > 1e-30) + emission * path * escape[case]
                        )
            for source in range(source_count):
                for zone in range(zone_count):
                    for case in range(case_count):
                        initial = flux[source, case] / max(1 - transmission[case], 1e-300)
                        integrals[source, zone, case] += initial * means[zone, case]
