"""Seeded variations of problems, which extend the range of the training data."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from xsarchive_runtime.problem.geometry_1d import Geometry, Region
from xsarchive_runtime.problem.problem import Mixture, Problem


class VariationRange(NamedTuple):
    """Magnitude of a variation. Each pair bounds a log-uniform factor."""

    width: tuple[float, float]
    density: tuple[float, float]
    entry_density: float  # standard deviation of the logarithm of each entry's density factor
    cells: tuple[float, float]
    change_probability: float  # probability of each structural change (regions, boundaries, entries)


NARROW_RANGE = VariationRange(
    width=(0.6, 1.6), density=(0.9, 1.1), entry_density=0.05, cells=(0.25, 0.6), change_probability=0.0
)
WIDE_RANGE = VariationRange(
    width=(0.1, 3.0), density=(0.4, 1.6), entry_density=0.3, cells=(0.1, 0.5), change_probability=0.3
)

_MIN_CELL_COUNT = 10  # a region is never coarsened below this
_MIN_SOURCE_WIDTH = 0.5  # groups: the standard deviation of the narrowest source spectrum


def vary_problem(
    problem: Problem,
    base_problems: Sequence[Problem],
    variation_range: VariationRange,
    rng: np.random.Generator,
) -> Problem:
    """Vary the mixtures and, in one dimension, the regions and the mesh.

    Parameters
    ----------
    problem : Problem
        Problem to vary.
    base_problems : Sequence[Problem]
        Problems whose mixtures are interpolated.
    variation_range : VariationRange
        Magnitude of the variation.
    rng : random.Generator
        Source of all random numbers.

    Returns
    -------
    Problem
        The varied problem.
    """
    base_mixtures = [other.get_mixture(name) for other in base_problems for name in other.geometry.materials]
    materials = {
        name: _vary_mixture(mixture, base_mixtures, variation_range, rng)
        for name, mixture in problem.materials.items()
    }
    geometry = problem.geometry
    if isinstance(geometry, Geometry):
        geometry = _vary_geometry(geometry, variation_range, rng)
    return replace(problem, materials=materials, geometry=geometry)


def add_random_source(problem: Problem, group_count: int, rng: np.random.Generator) -> Problem:
    """Add a volume source to one material, with a Gaussian spectrum in the group index.

    Parameters
    ----------
    problem : Problem
        Problem to vary.
    group_count : int
        Number of energy groups.
    rng : random.Generator
        Source of all random numbers.

    Returns
    -------
    Problem
        A fixed-source problem, which may be supercritical. Fast sources are the most frequent.
    """
    centre = group_count * rng.random() ** 2
    width = _draw_log_uniform((_MIN_SOURCE_WIDTH, max(_MIN_SOURCE_WIDTH, group_count / 4)), rng)
    distances = np.abs(np.arange(group_count) + 0.5 - centre) / width
    spectrum = np.where(distances < 5, np.exp(-(distances**2) / 2), 0.0)
    names = list(problem.geometry.materials)
    name = names[rng.integers(len(names))]
    driven = replace(problem.get_mixture(name), source=tuple(spectrum.tolist()))
    # A power and the adjoint of k are valid only in an eigenvalue problem.
    return replace(
        problem,
        materials={**problem.materials, name: driven},
        solver=replace(problem.solver, adjoint=False),
        power=None,
        energy_per_fission=None,
    )


def scale_densities(problem: Problem, factor: float) -> Problem:
    """Multiply every density of `problem` by `factor`. Below 1, that increases the leakage."""
    materials = {
        name: replace(
            mixture, composition={entry: factor * density for entry, density in mixture.composition.items()}
        )
        for name, mixture in problem.materials.items()
    }
    return replace(problem, materials=materials)


def _draw_log_uniform(bounds: tuple[float, float], rng: np.random.Generator) -> float:
    return float(np.exp(rng.uniform(*np.log(bounds))))


def _get_present_entries(mixture: Mixture) -> set[str]:
    return {name for name, density in mixture.composition.items() if density > 0}


def _vary_mixture(
    mixture: Mixture,
    base_mixtures: Sequence[Mixture],
    variation_range: VariationRange,
    rng: np.random.Generator,
) -> Mixture:
    """Interpolate towards a base mixture that has the same entries, a subset or a superset of them."""
    entries = _get_present_entries(mixture)
    matching = [other for other in base_mixtures if _get_present_entries(other) == entries]
    if not (entries and matching):
        return mixture
    nested = [
        other
        for other in base_mixtures
        if set() < _get_present_entries(other) < entries or entries < _get_present_entries(other)
    ]
    if nested and rng.random() < variation_range.change_probability:
        partner, weight = nested[rng.integers(len(nested))], rng.random()
    else:
        partner, weight = matching[rng.integers(len(matching))], rng.uniform(-0.5, 1.2)
    factor = _draw_log_uniform(variation_range.density, rng)
    composition = {
        name: density * factor * float(np.exp(variation_range.entry_density * rng.standard_normal()))
        for name, density in _interpolate_compositions(
            mixture.composition, partner.composition, weight
        ).items()
    }
    temperatures = [other.temperature for other in matching if other.temperature is not None]
    temperature = float(rng.uniform(min(temperatures), max(temperatures))) if temperatures else None
    if _get_present_entries(partner) - entries:  # all these entries have data at the partner's temperature
        temperature = partner.temperature
    return replace(mixture, composition=composition, temperature=temperature)


def _interpolate_compositions(
    first: Mapping[str, float], second: Mapping[str, float], weight: float
) -> dict[str, float]:
    """Interpolate linearly. An extrapolated density is at least half the lower of the two."""
    pairs = {name: (first.get(name, 0.0), second.get(name, 0.0)) for name in sorted({*first, *second})}
    return {name: max(a + weight * (b - a), min(a, b) / 2) for name, (a, b) in pairs.items() if a or b}


def _vary_geometry(geometry: Geometry, variation_range: VariationRange, rng: np.random.Generator) -> Geometry:
    regions = list(geometry.regions)
    if len(regions) > 1 and rng.random() < variation_range.change_probability:
        dropped = regions[rng.integers(len(regions))].material
        regions = [region for region in regions if region.material != dropped] or regions
    if rng.random() < variation_range.change_probability:
        regions += [regions[index] for index in rng.integers(len(regions), size=rng.integers(3))]
        regions = [regions[index] for index in rng.permutation(len(regions))]
    if rng.random() < variation_range.change_probability and not geometry.inflow:
        side = "right" if geometry.kind != "slab" or rng.random() < 0.5 else "left"
        other = "vacuum" if geometry.sides[side] == "reflective" else "reflective"
        geometry = replace(geometry, right=other) if side == "right" else replace(geometry, left=other)
    cell_factor = _draw_log_uniform(variation_range.cells, rng)
    # Regions of one material share a factor; independent factors would average out over a lattice.
    width_factor = {name: _draw_log_uniform(variation_range.width, rng) for name in geometry.materials}
    return replace(
        geometry,
        regions=[_scale_region(region, width_factor[region.material], cell_factor) for region in regions],
    )


def _scale_region(region: Region, width_factor: float, cell_factor: float) -> Region:
    cell_count = max(
        round(region.cell_count * cell_factor * width_factor**0.5), min(region.cell_count, _MIN_CELL_COUNT)
    )
    return replace(region, width=region.width * width_factor, cells=cell_count)
