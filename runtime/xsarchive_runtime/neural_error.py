"""The error of a solution from a neural archive, estimated from the archive alone.

The archive stores exact rates into windows that subdivide the bands, and a solve does not use them. The check
solve continues from the solution with those rates, so that the networks give only the shape within each
window. The change d of a quantity is the effect of the measured source errors, each with its true importance.
To it are added the errors that windows do not resolve. With the fraction m of the source neutrons that the
networks put in the wrong window, and the error c of the archive's stored values,

    u = c + UNRESOLVED_IMPORTANCE m,
    k:                     MARGIN |d| + u k,
    total flux:            MARGIN |d| + u / (1 - k), or + u in an eigenvalue problem,
    leakage:               the same, times LEAKAGE_FACTOR,
    group flux:            that of the total flux, + the local error of its window over the removal rate.

docs/methods/neural-error-estimate.md describes the calibration of the factors.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from xsarchive_formats.archive.reader import Archive
from xsarchive_formats.codecs.neural.rates import OPERATORS, BandRates
from xsarchive_formats.errors import ConvergenceError, UntrustedError
from xsarchive_runtime.backend.simd import LANES
from xsarchive_runtime.iteration.eigenvalue import SupercriticalError
from xsarchive_runtime.level_solver import BudgetError, LevelSolution, LevelSolver
from xsarchive_runtime.materials.material import Material
from xsarchive_runtime.mesh.mesh import Mesh
from xsarchive_runtime.operators import network_check
from xsarchive_runtime.operators.network import Network, tile_flux
from xsarchive_runtime.operators.terms import MaterialOperator, NeuralTerms, Term
from xsarchive_runtime.problem.problem import Problem
from xsarchive_runtime.results.coding_error import estimate_coding_error, list_coding_doubts
from xsarchive_runtime.transport.scheme import Scheme

K_LIMIT_PCM = 50.0
FLUX_LIMIT = 0.02  # of each region's total flux, and of each side's leakage
GROUP_FLUX_LIMIT = 0.05  # of each significant group of a region
SIGNIFICANT_FLUX = 0.01  # of a region's peak

_PCM = 1e-5
_MARGIN = 1.3
_UNRESOLVED_IMPORTANCE = 0.005
# A window's error can be concentrated in one group, so it is multiplied by these; the second also by
# the width.
_MEASURED_GROUP_FACTOR, _LINE_GROUP_FACTOR = 2.0, 0.1
_LEAKAGE_FACTOR = 3.0  # a few groups, whose errors are larger than the mean, can carry the leakage
_MAX_EFFECTIVE_WIDTH = 8  # groups; only the smooth fission spectra have wider windows by default
_SIGNIFICANCE_MARGIN = 5.0  # estimated errors by which a flux may be too low, and so appear insignificant
_CHECK_TOLERANCE = 1e-5  # times 1 - k for a fixed source, but at least
_MIN_CHECK_TOLERANCE = 1e-7
_BATCH_CELL_COUNT = 128


class NeuralErrorEstimate(NamedTuple):
    """Whether the errors are within the limits, and a message for each exceeded limit."""

    trusted: bool
    error_pcm: float  # of k; for a fixed source, the largest of any region's total flux or side's leakage
    reasons: tuple[str, ...]


class _SourceErrors(NamedTuple):
    """The errors of one operator of one material, in neutrons/s."""

    material: Material
    reaction: str
    windows: np.ndarray  # [window + 1]: edges as group indices
    misplaced: float  # the sum over windows of the absolute value of the integrated error
    measured: np.ndarray  # [region, window]: the integral of |e|
    line_rate: np.ndarray  # [region, window]: the integral of l
    window_rate: np.ndarray  # [region, window]: the integral of |rho|


def estimate_neural_error(
    archive: Archive,
    problem: Problem,
    materials: Mapping[str, Material],
    scheme: Scheme,
    solution: LevelSolution,
) -> NeuralErrorEstimate:
    """Estimate the error that the networks cause in a converged solution.

    Parameters
    ----------
    archive : Archive
        The neural archive.
    problem : Problem
        The problem definition.
    materials : Mapping[str, Material]
        The materials of the geometry, by name.
    scheme : Scheme
        The discretisations of `problem`.
    solution : LevelSolution
        The converged solution.

    Raises
    ------
    UntrustedError
        If the problem has a fixed source and k may be 1 or more, so that no steady flux is an answer.
    """
    source_errors, removal = _integrate_source_errors(solution)
    if not source_errors:
        return NeuralErrorEstimate(True, 0.0, ())
    worst = max(source_errors, key=lambda part: part.misplaced)
    description = worst.material.describe_extrapolation(worst.reaction)
    cause = f"the largest source error is in the {worst.reaction} of {description}"
    k, is_driven = solution.multiplication, solution.k is None
    try:
        solution, checked = _run_check_solve(problem, materials, scheme, solution)
    except SupercriticalError as error:
        raise UntrustedError(_describe_criticality(k, error.k - k)) from None
    except (ConvergenceError, BudgetError) as error:
        return NeuralErrorEstimate(False, np.inf, (f"its check failed, because {error}; {cause}",))

    external = solution.assignment.integrate_external_source(solution.discretisation.mesh)
    source_rate = solution.fields["balance"]["fission"]
    source_rate += 0.0 if external is None else external.sum()
    misplaced_fraction = sum(part.misplaced for part in source_errors) / source_rate
    volumes, flux = solution.discretisation.mesh.volumes, solution.fields["flux"]
    coding_error = estimate_coding_error(archive, solution.assignment, volumes, flux, solution.k, source_rate)
    unresolved = coding_error + _UNRESOLVED_IMPORTANCE * misplaced_fraction
    k_error = _MARGIN * abs(checked.multiplication - solution.multiplication) + unresolved * k
    if is_driven and k + k_error >= 1:
        raise UntrustedError(_describe_criticality(k, k_error))
    if is_driven:
        unresolved /= 1 - k - k_error
    total_errors = _MARGIN * _measure_total_changes(solution, checked) + unresolved
    total_errors[len(solution.discretisation.mesh.region_names) :] *= _LEAKAGE_FACTOR
    group_errors = _estimate_group_errors(solution, checked, source_errors, removal, unresolved)

    mesh, reasons = solution.discretisation.mesh, list_coding_doubts(materials)
    if not (is_driven or k_error <= K_LIMIT_PCM * _PCM):
        reasons.append(
            f"the error in k is estimated at {k_error / _PCM:,.0f} pcm, above the limit of {K_LIMIT_PCM:.0f}"
        )
    if not total_errors.max() <= FLUX_LIMIT:
        quantities = [f"total flux in {name}" for name in mesh.region_names]
        quantities += [f"leakage on the {side}" for side in mesh.sides]
        multiplication = f" at k = {k:.5f}" if is_driven and k else ""
        reasons.append(
            f"the error in the {quantities[total_errors.argmax()]} is estimated at {total_errors.max():.1%}"
            f"{multiplication}, above the limit of {FLUX_LIMIT:.0%}"
        )
    if not group_errors.max() <= GROUP_FLUX_LIMIT:
        region, group = divmod(int(group_errors.argmax()), group_errors.shape[1])
        energy = "" if archive.edges is None else f" ({archive.edges[group]:.3g} eV)"
        reasons.append(
            f"the error in the flux of group {group}{energy}, counted from 0, in {mesh.region_names[region]} "
            f"is estimated at {group_errors.max():.1%}, above the limit of {GROUP_FLUX_LIMIT:.0%}"
        )
    if reasons:
        reasons[0] += f"; {cause}"
    error_pcm = float(total_errors.max() if is_driven else k_error) / _PCM
    return NeuralErrorEstimate(not reasons, error_pcm, tuple(reasons))


def _describe_criticality(k: float, k_error: float) -> str:
    return (
        f"the neural archive gives k = {k:.6f} with an estimated error of {abs(k_error) / _PCM:,.1f} pcm, "
        "so the system may be critical, with no steady flux for a fixed source. Use a bounded archive"
    )


def _run_check_solve(
    problem: Problem, materials: Mapping[str, Material], scheme: Scheme, solution: LevelSolution
) -> tuple[LevelSolution, LevelSolution]:
    """Return `solution`, converged further if its tolerance is too large, and the check solve's solution."""
    subcriticality = 1 - solution.multiplication if solution.k is None else 1
    tolerance = max(_CHECK_TOLERANCE * subcriticality, _MIN_CHECK_TOLERANCE)
    if solution.tolerance > tolerance:
        solution = LevelSolver(problem, materials, scheme).solve_level(solution.level, tolerance, solution)
    networks: dict[Network, Network] = {}
    scaled = {
        material: _scale_to_windows(material, networks) for material in dict.fromkeys(materials.values())
    }
    solver = LevelSolver(problem, {name: scaled[material] for name, material in materials.items()}, scheme)
    return solution, solver.solve_level(solution.level, tolerance, solution)


def _scale_to_windows(material: Material, networks: dict[Network, Network]) -> Material:
    """Return `material` with windows in place of bands. `networks` holds the networks converted so far."""

    def convert_operator(reaction: str) -> MaterialOperator:
        operator = material.get_operator(reaction)
        if operator.neural is None:
            return operator
        network, (windows, table) = cast(Network, operator.neural.network), operator.neural.mix_check_table()
        if network not in networks:
            networks[network] = Network(replace(network.model, bands=windows))
        rates = Term(1.0, BandRates(windows, table[:-1]).to_matrix(reaction == "scatter"))
        return replace(operator, neural=operator.neural._replace(rates=(rates,), network=networks[network]))

    return replace(
        material,
        scatter=(convert_operator("scatter"), *material.scatter[1:]),
        fission=convert_operator("fission"),
    )


def _measure_total_changes(solution: LevelSolution, checked: LevelSolution) -> np.ndarray:
    """Return the relative change in each region's total flux, and then in each side's leakage."""
    totals, checked_totals = (
        np.append(fields["region_flux"].sum(axis=1), [side.sum() for side in fields["leakage"].values()])
        for fields in (solution.fields, checked.fields)
    )
    mesh = solution.discretisation.mesh
    is_counted = np.append(np.ones(len(mesh.region_names), bool), ~mesh.is_reflective)
    return np.abs(checked_totals - totals) * is_counted / (np.abs(checked_totals) + 1e-300)


def _estimate_group_errors(
    solution: LevelSolution,
    checked: LevelSolution,
    source_errors: list[_SourceErrors],
    removal: np.ndarray,
    unresolved: float,
) -> np.ndarray:
    """Return the relative error of each region's flux, shape [region, group]; 0 where it is insignificant."""
    flux, checked_flux = solution.fields["region_flux"], checked.fields["region_flux"]
    larger = np.maximum(np.abs(flux), np.abs(checked_flux))
    errors = _MARGIN * np.abs(checked_flux - flux) / (np.abs(checked_flux) + 1e-300) + unresolved
    # A window's flux is proportional to its source, which exceeds the removal rate if neutrons leak.
    emission = np.zeros_like(removal)
    for part in source_errors:
        widths = np.diff(part.windows)
        emission += np.repeat(part.window_rate / widths, widths, axis=1)
    for part in source_errors:
        widths = np.minimum(np.diff(part.windows), _MAX_EFFECTIVE_WIDTH)
        local = _MEASURED_GROUP_FACTOR * part.measured
        local += _LINE_GROUP_FACTOR * widths * part.line_rate
        supply = np.add.reduceat(np.stack([removal, emission]), part.windows[:-1], axis=2).max(axis=0)
        errors += np.repeat(local / (supply + 1e-300), np.diff(part.windows), axis=1)
    upper_bound = larger * (1 + _SIGNIFICANCE_MARGIN * errors)
    peak = np.minimum(flux, checked_flux).max(axis=1, keepdims=True)  # never that of a negative flux
    return np.where(upper_bound > SIGNIFICANT_FLUX * np.abs(peak), errors, 0)


def _integrate_source_errors(solution: LevelSolution) -> tuple[list[_SourceErrors], np.ndarray]:
    """Return the errors of each neural operator, and the rate of removal from each [region, group]."""
    mesh, flux = solution.discretisation.mesh, solution.fields["flux"]
    source_errors, removal = [], np.zeros((len(mesh.region_names), flux.shape[1]))
    for material, cells, fractions in solution.assignment.get_material_cells():
        reactions = [name for name in OPERATORS if not material.get_operator(name).is_linear]
        integrals: dict[str, np.ndarray | float] = dict.fromkeys(reactions, 0.0)
        removal_xs = np.abs(material.total - material.compute_self_scatter())
        for first in range(0, len(cells), _BATCH_CELL_COUNT):
            batch = slice(first, first + _BATCH_CELL_COUNT)
            volumes = _compute_region_volumes(mesh, cells[batch]) * fractions[batch]
            removal += volumes @ np.abs(flux[cells[batch]]) * removal_xs
            for reaction in reactions:
                error, *rates = _compute_window_errors(material, reaction, flux[cells[batch]])
                integrals[reaction] += volumes @ np.stack([error, np.abs(error), *rates])
        for reaction in reactions if len(cells) else ():
            signed, *magnitudes = np.asarray(integrals[reaction]) / (
                (solution.k or 1) if reaction == "fission" else 1
            )
            windows = cast(NeuralTerms, material.get_operator(reaction).neural).mix_check_table().edges
            misplaced = float(np.abs(signed.sum(axis=0)).sum())
            source_errors.append(_SourceErrors(material, reaction, windows, misplaced, *magnitudes))
    return source_errors, removal


def _compute_region_volumes(mesh: Mesh, cells: np.ndarray) -> np.ndarray:
    """Return the volume of each of `cells` that lies in each region, shape [region, cell]."""
    fractions = np.zeros((len(mesh.region_names), len(cells)))
    compositions = mesh.cell_composition[cells]
    for composition in np.unique(compositions).tolist():
        for region, fraction in mesh.composition_regions[composition].items():
            fractions[region, compositions == composition] = fraction
    return fractions * mesh.volumes[cells]


def _compute_window_errors(material: Material, reaction: str, flux: np.ndarray) -> np.ndarray:
    """Return e, l and |rho| of `network_check` for `flux` [cell, group], shape [3, cell, window]."""
    neural = cast(NeuralTerms, material.get_operator(reaction).neural)
    network, table, tiles = cast(Network, neural.network), neural.mix_check_table(), tile_flux(flux)
    shapes, arguments = np.empty_like(tiles), network.build_check_arguments(table)
    network.compute_shapes(tiles, neural.label, shapes)
    sections = np.empty((len(tiles), 3, len(table.edges) - 1, LANES))
    for tile, tile_shapes, section in zip(tiles, shapes, sections, strict=True):
        network_check.fill_window_errors(tile, tile_shapes, *arguments)
        section[...] = arguments[-1][: section.size].reshape(section.shape)
    return sections.transpose(1, 0, 3, 2).reshape(3, -1, sections.shape[2])[:, : len(flux)]
