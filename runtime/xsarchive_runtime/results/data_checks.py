"""Checks, on a converged flux, of the data whose adequacy depends on the problem.

Each estimates to first order, with a uniform importance, the neutrons that the data misplace. With the
fission production P = 1, an error dP in production and dA in absorption changes k by k (dP - k dA).
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from xsarchive_formats.data.record import NO_DELAYED_NEUTRONS, NO_THERMAL_SCATTERING
from xsarchive_formats.data.shielding import INFINITE_DILUTION
from xsarchive_formats.support.formatting import format_names
from xsarchive_runtime.materials.material import Material
from xsarchive_runtime.materials.shielded_entry import MixturePart
from xsarchive_runtime.materials.shielding import MAX_SIGMA_ZERO
from xsarchive_runtime.materials.store import Store
from xsarchive_runtime.problem.problem import Problem
from xsarchive_runtime.results.entry_rates import MaterialZone, integrate_region_flux
from xsarchive_runtime.results.result import Result

_TABLE_LIMIT = 1e-3  # on the error in k from sigma-zeros outside their tables: 100 pcm
_MIN_TOTAL_CHANGE = 1e-4  # relative: a table that extrapolates to less is flat
_REFLECTOR_FACTOR = 0.4  # with the next, fitted to a model problem with an exact subgroup solution
_REFLECTOR_COLLISION_COUNT = 4.0
_REFLECTOR_LIMIT = 2e-2  # on the error in k from a resonant reflector: 2,000 pcm
_FLUX_LIMIT = 1e-2  # on the relative error of a fixed-source flux
_MAX_DELAYED_FRACTION = 0.02  # that of U238 and Th232
_DELAYED_LIMIT = 2e-4  # on the error in k at that fraction
_THERMAL_ENERGY = 0.1  # eV: a group below this depends on the thermal motion of the targets
_THERMAL_LIMIT = 0.05  # on the share of thermalisation by entries without thermal data


class DataChecks(NamedTuple):
    """Reasons not to use a result, and notes that do not prevent its use."""

    doubts: list[str]
    notes: list[str]


class _Usage(NamedTuple):
    """One stored state of an entry in one material."""

    material: str
    part: MixturePart
    sigma_zero: np.ndarray | None  # [group], barns
    flux: np.ndarray  # [group], integrated over the material and multiplied by the part's weight


def check_data(store: Store, problem: Problem, zones: Sequence[MaterialZone], result: Result) -> DataChecks:
    """Check that the tables cover the sigma-zeros of `result`, and that no missing physics affects it.

    Parameters
    ----------
    store : Store
        The open library or archive.
    problem : Problem
        The problem definition.
    zones : Sequence[MaterialZone]
        The regions of `result`, grouped by `list_zones`.
    result : Result
        The converged solution.

    Returns
    -------
    DataChecks
        Messages that name each cause.
    """
    checks = DataChecks([], [])
    infos = [store.get_entry_info(name) for name in problem.get_entry_names()]
    if not any(len(info.sigma_zeros) > 1 or info.record.defects for info in infos):
        return checks
    region_integrals = integrate_region_flux(result.region_flux.clip(0), result.region_volumes)
    fluxes = {(zone.name, zone.material): region_integrals[zone.regions].sum(axis=0) for zone in zones}

    def iterate_usages() -> Iterator[_Usage]:
        for zone, flux in zip(zones, fluxes.values(), strict=True):
            for part in zone.parts:
                yield _Usage(zone.name, part, zone.material.sigma_zero.get(part.name), part.weight * flux)

    if problem.solver.self_shielding != "none":
        collision_rate = sum(float(material.total @ flux) for (_, material), flux in fluxes.items())
        _check_table_limits(iterate_usages(), result, collision_rate, checks)
        _check_resonant_reflectors(iterate_usages(), fluxes, result, checks)
    elif names := [info.name for info in infos if len(info.sigma_zeros) > 1]:
        checks.notes.append(f'{format_names(names)}: at infinite dilution, since self_shielding is "none"')
    if names := [info.name for info in infos if info.record.has_defect(NO_DELAYED_NEUTRONS)]:
        checks.doubts.extend(_check_delayed_neutrons(iterate_usages(), names, result))
    names = [info.name for info in infos if info.record.has_defect(NO_THERMAL_SCATTERING)]
    if names and store.edges is not None:
        checks.doubts.extend(_check_thermal_scattering(iterate_usages(), names, store.edges, result))
    return checks


def average_sigma_zeros(zones: Sequence[MaterialZone], result: Result) -> dict[str, np.ndarray]:
    """Return `Result.sigma_zero`: the volume mean over the `zones` that have the same name."""
    assert result.region_volumes is not None
    volumes: dict[str, dict[Material, float]] = defaultdict(dict)
    for zone in zones:
        volumes[zone.name][zone.material] = result.region_volumes[zone.regions].sum()
    means = {}
    for name, by_material in volumes.items():
        first = next(iter(by_material))
        for entry in first.sigma_zero:
            by_zone = [material.sigma_zero[entry] for material in by_material]
            mean = np.average(by_zone, 0, list(by_material.values())) if len(by_zone) > 1 else by_zone[0]
            if mean.min() < MAX_SIGMA_ZERO / 2:
                means[f"{name}/{entry}"] = mean
    return means


def describe_table_limit(part: MixturePart, sigma_zero: np.ndarray | None) -> str | None:
    """Describe how `sigma_zero` in barns, shape [group], leaves the table of `part` in a resonant group."""
    table = part.table
    if table is None or sigma_zero is None:
        return None
    highest, lowest = table.sigma_zeros[[0, -1]]
    if sigma_zero.min() >= lowest and (highest >= INFINITE_DILUTION or sigma_zero.max() <= highest):
        return None
    changes = (table.compute_extrapolation(sigma_zero) * table.totals[:, 0]).sum(axis=0)
    outside = sigma_zero[abs(changes) > _MIN_TOTAL_CHANGE * abs(table.totals[-1, 0])]
    if not len(outside):
        return None
    return f"{part.name} reaches a sigma-zero of " + (
        f"{outside.min():.3g} barns, below its table, which ends at {lowest:g}"
        if outside.min() < lowest
        else f"{outside.max():.3g} barns, above its table, which starts at {highest:g}"
    )


def _get_source_rate(result: Result) -> float:
    """Return the neutrons/s that drive a fixed-source problem. An inflow counts net of its reflection."""
    balance = result.balance
    return max(balance["source"], abs(balance["absorption"] - balance["fission"]), 1e-300)


def _check_table_limits(
    usages: Iterator[_Usage], result: Result, collision_rate: float, checks: DataChecks
) -> None:
    """Estimate the error of holding a table's end column, against a linear extrapolation of the table."""
    changes: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(3))  # production, absorption, collisions
    descriptions = {}
    for material, part, sigma_zero, flux in usages:
        if not (description := describe_table_limit(part, sigma_zero)):
            continue
        table = part.table
        assert table is not None and sigma_zero is not None
        absorption = table.extras.get("absorption", table.totals[:, 0])
        weights = table.compute_extrapolation(sigma_zero) * flux
        key = f"{material}/{part.name}"
        descriptions[key] = f"{material}/{description}"
        changes[key] += [
            (weights * values).sum() for values in (table.production, absorption, table.totals[:, -1])
        ]
    if not changes:
        return
    production, absorption, collisions = np.transpose(list(changes.values()))
    # Leakage is inversely proportional to the transport cross section.
    leakage = abs(result.balance["leakage"] * collisions) / max(collision_rate, 1e-300)
    if result.k is None:
        errors = (abs(production - absorption) + leakage) / _get_source_rate(result)
        limit, effect = _FLUX_LIMIT, f"{errors.sum():.1%} in the flux"
    else:
        errors = result.k * (abs(production - result.k * absorption) + result.k * leakage)
        limit, effect = _TABLE_LIMIT, f"{1e5 * errors.sum():,.0f} pcm in k"
    others = f", and {len(changes) - 1} more leave theirs" * (len(changes) > 1)
    worst = list(descriptions.values())[errors.argmax()]
    message = f"{worst}{others}. Using the end of the table is worth about {effect}"
    if errors.sum() > limit:
        checks.doubts.append(f"{message}. Extend the sigma-zeros of the GROUPR run")
    else:
        checks.notes.append(message)


def _check_resonant_reflectors(
    usages: Iterator[_Usage],
    fluxes: Mapping[tuple[str, Material], np.ndarray],
    result: Result,
    checks: DataChecks,
) -> None:
    """Estimate the error of one total for each moment in non-fissile materials with deep minima.

    It is 0.4 k L s n / (n + 4), where L is the fraction of neutrons that the fissile materials lose, n the
    collisions of each outside them, and s the mean of 1 - sigma_t,1 / sigma_t,0 over those collisions.
    """
    reflectors = {name for name, material in fluxes if not material.fissile}
    spreads: dict[str, float] = defaultdict(float)
    for name, part, sigma_zero, flux in usages:
        table = part.table
        if name in reflectors and table is not None and sigma_zero is not None and len(table.totals) > 1:
            differences = table.totals[:, 0] - table.totals[:, -1]
            spreads[f"{name}/{part.name}"] += (table.compute_weights(sigma_zero) * differences).sum(0) @ flux
    collision_rate = sum(m.total @ flux for (name, m), flux in fluxes.items() if name in reflectors)
    if not (spreads and collision_rate > 0):
        return
    spread = sum(spreads.values()) / collision_rate
    cause = f"{max(spreads, key=spreads.__getitem__)} has deep minima that its groups do not resolve"
    if result.k is None:
        if spread > _FLUX_LIMIT:
            checks.notes.append(f"{cause}, so the flux that penetrates it may be inaccurate")
        return
    absorption = sum((m.total - m.scatter_rate) @ flux for (_, m), flux in fluxes.items() if m.fissile)
    loss = max(1 - result.k * absorption, 0)
    thickness_factor = collision_rate / (collision_rate + _REFLECTOR_COLLISION_COUNT * loss / result.k)
    error = _REFLECTOR_FACTOR * result.k * loss * spread * thickness_factor
    message = f"{cause}, so k may be about {round(1e5 * error, -2):,.0f} pcm low"
    if error > _REFLECTOR_LIMIT:
        checks.doubts.append(f"{message}. Use finer groups above 10 keV, or a continuous-energy code")
    elif error > _TABLE_LIMIT:
        checks.notes.append(message)


def _check_delayed_neutrons(usages: Iterator[_Usage], names: Sequence[str], result: Result) -> list[str]:
    production = sum(
        float(flux @ term.apply_factor().compute_row_sums())
        for _, part, sigma_zero, flux in usages
        if part.name in names
        for term in part.apply_shielding(sigma_zero).build_fission_terms()
    )
    scale, limit = (1 / _get_source_rate(result), _FLUX_LIMIT) if result.k is None else (1, _DELAYED_LIMIT)
    if _MAX_DELAYED_FRACTION * production * scale <= limit:
        return []
    return [
        f"delayed neutrons are missing from {format_names(names)}, so k is about 0.7% low: the data has "
        "neither a delayed nor a total nu (MT455 or MT452 on a tape, NU_DELAYED or NU in OpenSn). Add one "
        f"or, for prompt neutrons only, read or convert the files with --accept-defect {NO_DELAYED_NEUTRONS}"
    ]


def _check_thermal_scattering(
    usages: Iterator[_Usage], names: Sequence[str], edges: np.ndarray, result: Result
) -> list[str]:
    """Weigh each entry's moderating power in the thermal groups by their share of the absorption."""
    is_thermal = edges[:-1] <= _THERMAL_ENERGY
    moderation: dict[str, float] = defaultdict(float)
    thermal_absorption = 0.0
    for _, part, _, flux in usages if is_thermal.any() else ():
        entry = part.entry
        scattering = entry.scatter[0].compute_row_sums()[is_thermal] @ flux[is_thermal]
        mass = entry.extras.get("atomic_weight_ratio", np.ones(1))[0]
        moderation[part.name] += scattering / (abs(mass) + 1)
        thermal_absorption += entry.total[is_thermal] @ flux[is_thermal] - scattering
    if not sum(moderation.values()) > 0 < thermal_absorption:
        return []
    share = sum(moderation[name] for name in names) / sum(moderation.values())
    if share * thermal_absorption <= _THERMAL_LIMIT * (
        result.balance["absorption"] + max(result.balance["leakage"], 0)
    ):
        return []
    ranked = sorted(names, key=lambda name: -moderation[name])
    return [
        f"thermal scattering is missing from {format_names(ranked)}, with {share:.0%} of the moderation "
        f"below {_THERMAL_ENERGY} eV, so no neutron scatters upwards. Add THERMR's matrices to the tapes, "
        "or read or convert them with --thermal none"
    ]
