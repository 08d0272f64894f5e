"""First-order perturbation theory: the sensitivities of k, and the kinetics parameters.

With <a, b> the integral over space, direction and energy, and psi* scaled so that <psi*, F psi> / k = 1,

    dk / k = <psi*, (dS + dF / k - dT) psi>,
    beta = <psi*, F_delayed psi> / k,        generation time = <psi*, psi / v> / k.

A density N_e changes the operators directly, and through every sigma-zero:

    (dk / k) / (dN_e / N_e) = W_e + sum of dW_r/d(ln sigma_0,r) d(ln sigma_0,r)/d(ln N_e)

where the sum is over zones, entries r and groups, and W_e is the first integral with the operators of entry e
in place of dS, dF and dT.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from xsarchive_formats.support.formatting import format_names
from xsarchive_runtime.adjoint.collision_term import MAX_PERTURBATION_COUNT, ZoneCells, integrate_remainders
from xsarchive_runtime.level_solver import LevelSolution
from xsarchive_runtime.materials.shielded_entry import MixturePart
from xsarchive_runtime.materials.store import Store
from xsarchive_runtime.mesh.mesh import Mesh
from xsarchive_runtime.mesh.tone import shield_zones
from xsarchive_runtime.operators.term_table import TermTable, apply_to_rows
from xsarchive_runtime.operators.terms import Terms
from xsarchive_runtime.problem.problem import Problem
from xsarchive_runtime.results.entry_rates import MaterialZone

_LOG_STEP = 5e-3  # of a density or a sigma-zero, in their finite differences
_MAX_SHIELDING_SOLVES = 64  # densities for which all sigma-zeros are computed again
_MAX_MISSING_WORTH = 1e-4  # of the fission source: the share of entries without delayed data that is ignored

_SigmaZeroSlopes = dict[tuple[int, str], np.ndarray]  # (zone, entry) -> dW/d(ln sigma_0) by group


def compute_perturbation_fields(
    store: Store,
    problem: Problem,
    zones: Sequence[MaterialZone],
    forward: LevelSolution,
    degrees: np.ndarray,
    importance: np.ndarray,
) -> dict[str, Any]:
    """Return the `sensitivities`, the kinetics parameters and the `notes` of a result.

    Parameters
    ----------
    store : Store
        The open library or archive.
    problem : Problem
        An eigenvalue problem.
    zones : Sequence[MaterialZone]
    forward : LevelSolution
    degrees : numpy.ndarray
        Legendre order of each flux moment, shape [moment].
    importance : numpy.ndarray
        `AdjointSolution.importance`, shape [moment, cell, group]. It is scaled in place, so that the mean
        importance of a fission neutron is 1.
    """
    k, discretisation, notes = forward.multiplication, forward.discretisation, []
    flux = np.stack(
        [forward.layout.gather_cells(tiles) for tiles in forward.moments]
    )  # of one source neutron
    importance /= _integrate_fission_worth(forward, flux[0], importance[0]) / k
    zone_cells = list(_locate_zones(discretisation.mesh, zones))
    flux_rows, importance_rows = (
        np.stack([discretisation.to_orthonormal(moment) for moment in moments])
        for moments in (flux, importance)
    )
    products = np.einsum("mcg,mcg->cg", flux_rows, importance_rows)
    overlaps = np.array([fractions @ products[cells] for cells, fractions, _ in zone_cells])
    overlaps += integrate_remainders(forward, degrees, flux, importance, zone_cells, overlaps)
    if len(zones) > MAX_PERTURBATION_COUNT:
        notes.append(
            f"sensitivities: with more than {MAX_PERTURBATION_COUNT} materials, the part that is due to "
            "leakage is averaged over consecutive materials"
        )

    sensitivities: dict[tuple[str, str], float] = defaultdict(float)
    slopes: _SigmaZeroSlopes = {}
    delayed_worth, missing_worths = 0.0, defaultdict[str, float](float)
    for index, (zone, (cells, fractions, _)) in enumerate(zip(zones, zone_cells, strict=True)):
        rows = [
            _stack_rows(
                flux_rows[:, cells] * fractions[:, None], importance_rows[:, cells], degrees == degree
            )
            for degree in range(degrees.max() + 1)
        ]
        for part, shielded in zip(zone.parts, zone.iterate_shielded_parts(), strict=True):
            worth = _compute_worth(shielded, rows, overlaps[index], k)
            sensitivities[zone.name, part.name] += worth.sum()
            if part.is_tabulated and problem.solver.self_shielding != "none":
                shifted = part.apply_shielding(zone.material.sigma_zero[part.name] * np.exp(_LOG_STEP))
                slope = (_compute_worth(shifted, rows, overlaps[index], k) - worth) / _LOG_STEP
                slopes[index, part.name] = slopes.get((index, part.name), 0) + slope
            if (delayed := _integrate_delayed_worth(shielded, *rows[0])) is not None:
                delayed_worth += delayed / k
            else:
                missing_worths[part.name] += (
                    _integrate_rows(shielded.build_fission_terms(), *rows[0]).sum() / k
                )
    if slopes:
        notes += _add_shielding_effects(
            store, problem, zones, int(degrees.max()), slopes, overlaps, sensitivities
        )

    has_delayed_data = sum(missing_worths.values()) <= _MAX_MISSING_WORTH
    if not has_delayed_data:
        names = [name for name, worth in missing_worths.items() if worth > 0]
        notes.append(f"beta_effective needs delayed-neutron data for {format_names(names)}")
    inverse_speeds = _mix_inverse_speeds(zones)
    if inverse_speeds is None:
        notes.append("generation_time needs neutron speeds, which no entry in use has")
    return {
        "sensitivities": {f"{name}/{entry}": float(value) for (name, entry), value in sensitivities.items()},
        "beta_effective": delayed_worth if has_delayed_data else None,
        "generation_time": None if inverse_speeds is None else float(np.vdot(inverse_speeds, overlaps)) / k,
        "notes": tuple(notes),
    }


def _stack_rows(
    flux: np.ndarray, importance: np.ndarray, moments: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    return np.concatenate(flux[moments]), np.concatenate(importance[moments])


def _integrate_fission_worth(forward: LevelSolution, flux: np.ndarray, importance: np.ndarray) -> float:
    """Return <psi*, F psi> for the scalar `flux` and `importance`, shape [cell, group]."""
    flux, importance = map(forward.discretisation.to_orthonormal, (flux, importance))
    return sum(
        float(np.vdot(material.fission_source(flux[cells] * fractions[:, None]), importance[cells]))
        for material, cells, fractions in forward.assignment.get_material_cells()
        if material.fissile
    )


def _locate_zones(mesh: Mesh, zones: Sequence[MaterialZone]) -> Iterator[ZoneCells]:
    counts = np.bincount(mesh.cell_composition, minlength=len(mesh.compositions))
    composition_cells = np.split(np.argsort(mesh.cell_composition, kind="stable"), np.cumsum(counts)[:-1])
    by_region: dict[int, list[tuple[np.ndarray, float]]] = defaultdict(list)
    for cells, regions in zip(composition_cells, mesh.composition_regions, strict=True):
        for region, fraction in regions.items():
            by_region[region].append((cells, fraction))
    for zone in zones:
        parts = [
            (np.empty(0, np.int64), 0.0),
            *(part for region in zone.regions for part in by_region[region]),
        ]
        fractions = np.concatenate([np.full(len(cells), fraction) for cells, fraction in parts])
        yield ZoneCells(np.concatenate([cells for cells, _ in parts]), fractions, zone.material.total)


def _integrate_rows(terms: Terms, flux: np.ndarray, importance: np.ndarray) -> np.ndarray:
    """Return the worth of the neutrons that `terms` emit, by incoming group."""
    if not (terms and len(flux)):
        return np.zeros(flux.shape[1])
    table, emitted = TermTable.from_terms(terms, flux.shape[1]), np.empty(importance.shape)
    apply_to_rows(table.rows, importance, emitted, 0, True, 0, 0)
    return np.einsum("rg,rg->g", flux, emitted)


def _compute_worth(
    part: MixturePart, rows: Sequence[tuple[np.ndarray, np.ndarray]], overlap: np.ndarray, k: float
) -> np.ndarray:
    """Return W of a shielded `part` by incoming group, from the flux and importance `rows` of each order."""
    worth = (
        _integrate_rows(part.build_fission_terms(), *rows[0]) / k - part.weight * part.entry.total * overlap
    )
    for degree, (flux, importance) in enumerate(rows):
        worth += _integrate_rows(part.build_scatter_terms(degree), flux, importance)
    return worth


def _integrate_delayed_worth(part: MixturePart, flux: np.ndarray, importance: np.ndarray) -> float | None:
    """Return <psi*, F_delayed psi> of a shielded `part`, or None if it has no delayed data."""
    rates, spectra = map(part.entry.extras.get, ("delayed_nu_fission", "chi_delayed"))
    if (
        rates is None
        or spectra is None
        or rates.ndim != 2
        or rates.shape != spectra.shape
        or not spectra.any()
    ):
        return None
    return part.weight * float(np.vdot(flux @ rates.T, importance @ spectra.T))


def _mix_inverse_speeds(zones: Sequence[MaterialZone]) -> np.ndarray | None:
    """Average 1/v in s/cm over the entries of each zone, shape [zone, group]; None if no entry has it."""
    sums, weights = np.zeros((2, len(zones), zones[0].material.group_count))
    for index, zone in enumerate(zones):
        for part in zone.iterate_shielded_parts():
            values = part.entry.extras.get("inverse_velocity")
            if values is not None and values.shape == sums.shape[1:]:
                sums[index] += part.weight * values
                weights[index] += part.weight * (values > 0)
    if not weights.any():
        return None
    # A zone without speeds, such as a void, takes the mean of the others.
    means = sums.sum(axis=0) / np.maximum(weights.sum(axis=0), 1e-300)
    return np.where(weights > 0, sums / np.maximum(weights, 1e-300), means)


def _add_shielding_effects(
    store: Store,
    problem: Problem,
    zones: Sequence[MaterialZone],
    order: int,
    slopes: _SigmaZeroSlopes,
    overlaps: np.ndarray,
    sensitivities: dict[tuple[str, str], float],
) -> list[str]:
    """Add the effect of the sigma-zeros to `sensitivities`, and return a note if it is incomplete."""

    def integrate_slopes(varied: Problem) -> float:
        """Return the sum of the slopes times the logarithms of the sigma-zeros of `varied`."""
        by_region, by_name = {}, {}
        for name, regions, sigma_zero in shield_zones(store, varied, order):
            by_name[name] = sigma_zero
            by_region.update(dict.fromkeys(((name, region) for region in regions), sigma_zero))
        worth = 0.0
        for (index, entry), slope in slopes.items():
            name, _, regions, _ = zones[index]
            worth += slope @ np.log(by_region.get((name, regions[0]), by_name[name])[entry] + 1e-30)
        return worth

    collisions: dict[tuple[str, str], float] = defaultdict(float)
    for zone, overlap in zip(zones, overlaps, strict=True):
        for part in zone.parts:
            collisions[zone.name, part.name] += part.weight * part.entry.total @ overlap
    ranked, base_worth = sorted(collisions, key=lambda key: -collisions[key]), integrate_slopes(problem)
    for name, entry in ranked[:_MAX_SHIELDING_SOLVES]:
        mixture = problem.get_mixture(name)
        composition = {**mixture.composition, entry: mixture.composition[entry] * np.exp(_LOG_STEP)}
        varied = replace(
            problem, materials={**problem.materials, name: replace(mixture, composition=composition)}
        )
        sensitivities[name, entry] += (integrate_slopes(varied) - base_worth) / _LOG_STEP
    others = set(ranked[_MAX_SHIELDING_SOLVES:])
    for (index, entry), slope in slopes.items():
        if (zones[index].name, entry) in others:
            sensitivities[zones[index].name, entry] -= slope.sum()  # sigma-zero is proportional to 1 / N
    note = (
        f"sensitivities: the {len(others):,} densities with the fewest collisions include the change in "
        "their own self-shielding, but not in that of other entries"
    )
    return [note] * bool(others)
