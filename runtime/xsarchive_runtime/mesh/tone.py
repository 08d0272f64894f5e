"""Sigma-zero in the geometry of a problem, by Tone's method.

Let u_i[q] be the mean uncollided flux in zone i from a source q. For each entry r and group,

    sigma_0,r,i = (1 - u_i[N_r sigma_t,r]) / u_i[N_r]

The numerator equals the flux from the totals of all other entries, plus that of a unit flux entering through
the vacuum boundaries. A zone is one region in one dimension, and one material in x-y.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from xsarchive_formats.support.validation import prefix_errors
from xsarchive_runtime.materials.shielded_entry import build_mixture_shieldings
from xsarchive_runtime.materials.shielding import MAX_SIGMA_ZERO, MixtureShielding
from xsarchive_runtime.materials.store import Store
from xsarchive_runtime.mesh.rays import Rays, compute_uncollided_flux, trace_rays
from xsarchive_runtime.problem.geometry_1d import Geometry
from xsarchive_runtime.problem.problem import Problem

_PASS_COUNT = 2  # escape cross sections depend weakly on the totals: a third pass moves k by under 1 pcm
_MAX_REPEATED_ZONES = 32  # regions that repeat a material; beyond this, each material is one zone
_MAX_SOURCE_VALUES = 1 << 19  # in one call of the ray kernel


class Zone(NamedTuple):
    """A part of the geometry with one material and one set of sigma-zeros."""

    material: str
    regions: Sequence[int]  # indices of the regions of a result
    sigma_zero: dict[str, np.ndarray]  # barns by group, for each entry with a table


def shield_zones(
    store: Store, problem: Problem, order: int | None, split_materials: bool = True
) -> list[Zone]:
    """Find the sigma-zeros of a problem, by the method that `problem.solver.self_shielding` names.

    Parameters
    ----------
    store : Store
        The open library or archive.
    problem : Problem
        The problem definition.
    order : int or None
        Legendre order up to which the entries are loaded; None loads all moments.
    split_materials : bool
        Whether separate regions of one material are separate zones.

    Returns
    -------
    list[Zone]
        Zones that cover the geometry.
    """
    geometry, method = problem.geometry, problem.solver.self_shielding
    entries = store.source.entries
    has_tables = any(
        len(entries[name].sigma_zeros) > 1 for name in problem.get_entry_names() if name in entries
    )
    region_materials = (
        [region.material for region in geometry.regions]
        if isinstance(geometry, Geometry)
        else geometry.materials
    )
    regions = _group_regions(region_materials, split_materials and has_tables and method == "geometry")
    if not has_tables:
        return [Zone(material, indices, {}) for material, indices in regions]
    parts = {}
    for material in geometry.materials:
        mixture = problem.get_mixture(material)
        with prefix_errors(f"material {material}"):
            parts[material], _ = store.load_parts(mixture, order)
    zones = build_mixture_shieldings([parts[material] for material, _ in regions], store.groups)
    for zone in zones:
        if method == "none":
            zone.sigma_zero[:] = MAX_SIGMA_ZERO
        else:
            zone.solve_sigma_zeros(0.0)
    if method == "geometry" and (len(zones) > 1 or "vacuum" in geometry.sides.values()):
        region_zones = np.empty(len(region_materials), np.int64)
        for index, (_, indices) in enumerate(regions):
            region_zones[indices] = index
        rays = trace_rays(geometry, region_zones)
        for _ in range(_PASS_COUNT):
            _update_zones(rays, zones)
    return [Zone(*region, zone.get_sigma_zeros()) for region, zone in zip(regions, zones, strict=True)]


def _group_regions(region_materials: Sequence[str], split_materials: bool) -> list[tuple[str, list[int]]]:
    """Return the material and the region indices of each zone."""
    runs = [
        (name, list(run)) for name, run in groupby(range(len(region_materials)), region_materials.__getitem__)
    ]
    by_material: dict[str, list[int]] = {}
    for name, indices in runs:
        by_material.setdefault(name, []).extend(indices)
    is_split = split_materials and len(runs) - len(by_material) <= _MAX_REPEATED_ZONES
    return runs if is_split else list(by_material.items())


def _update_zones(rays: Rays, zones: Sequence[MixtureShielding]) -> None:
    """Compute the escape cross sections for the current totals of `zones`, and iterate each with them."""
    total = np.stack([zone.compute_total() for zone in zones])
    escapes = [np.zeros(zone.totals.shape, np.float32) for zone in zones]
    locations: dict[str, list[tuple[int, int]]] = {}  # each entry's zones, and its index in them
    for index, zone in enumerate(zones):
        for row, name in enumerate(zone.names):
            locations.setdefault(name, []).append((index, row))
    entries, batch_size = list(locations.values()), max(1, _MAX_SOURCE_VALUES // (2 * total.size))
    for first in range(0, len(entries), batch_size):
        batch = [
            (entry, *location)
            for entry, located in enumerate(entries[first:][:batch_size])
            for location in located
        ]
        densities, own = sources = np.zeros((2, batch[-1][0] + 1, *total.shape))
        for entry, index, row in batch:
            densities[entry, index] = zones[index].curves.densities[row]
            own[entry, index] = zones[index].curves.densities[row] * zones[index].totals[row]
        flux = compute_uncollided_flux(rays, total, sources.reshape(-1, *total.shape)).reshape(sources.shape)
        with np.errstate(divide="ignore", invalid="ignore"):
            values = densities * (1 - flux[1]) / flux[0] - (total - own)
        values[~np.isfinite(values)] = 0  # in a zone that is too small for the rays to cross
        for entry, index, row in batch:
            escapes[index][row] = values[entry, index]
    for zone, escape in zip(zones, escapes, strict=True):
        zone.solve_sigma_zeros(escape)
