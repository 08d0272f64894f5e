"""Check which answers of neural archives are accepted, on seeded problems in all geometries.

Every second problem has a fixed source. Each is solved from the archive and from the full matrices on the
same cells and angles. The estimate's constants were calibrated with --seed 1, so report with any other.
"""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

import xsarchive
from tools.support.benchmarking import SHARED_DATA_DIRECTORY
from tools.support.neural_cases import get_library_path, load_problem_set, try_solve
from xsarchive_formats.errors import InputError, ResultError, UntrustedError
from xsarchive_formats.support.formatting import Table
from xsarchive_runtime.iteration.eigenvalue import SupercriticalError
from xsarchive_runtime.materials.store import Store
from xsarchive_runtime.problem.geometry_1d import Geometry, Region
from xsarchive_runtime.problem.geometry_xy import Span, XYGeometry
from xsarchive_runtime.problem.problem import DIAMOND, Mixture, Problem, Settings
from xsarchive_runtime.results.result import Result
from xsarchive_training.datasets.variations import scale_densities

GEOMETRY_KINDS = ("slab", "sphere", "cylinder", "slab", "xy")
SOURCE_KINDS = ("one group", "few groups", "smooth", "inflow", "near critical", "smooth")
ERROR_LIMITS = np.array([50e-5, 0.02, 0.02, 0.05])  # k, leakage, total flux, group flux

_CHANGE_PROBABILITY = 0.25
_SIGNIFICANT_FLUX = 0.01  # of a region's peak
_CELLS_PER_REGION, _XY_CELLS_PER_SPAN = 12, 2
_MAX_SPAN_WIDTH = 10.0  # cm
_SETTINGS = Settings(angles=4, legendre_order=0, spatial_scheme=DIAMOND, max_iterations=200)


def draw_log_uniform(low: float, high: float, rng: np.random.Generator) -> float:
    """Return a number between `low` and `high` whose logarithm is uniformly distributed."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def make_random_system(base: Problem, kind: str, rng: np.random.Generator) -> Problem:
    """Vary a slab of reflector, fuel and fertile blanket, and turn it into the geometry `kind`."""
    assert isinstance(base.geometry, Geometry)
    regions = [
        Region(region.material, region.width * draw_log_uniform(0.2, 1.5, rng), _CELLS_PER_REGION)
        for region in base.geometry.regions
    ]
    materials = {region.material: dict(base.get_mixture(region.material).composition) for region in regions}
    _, fuel, blanket = materials.values()
    changes = rng.random(5) < _CHANGE_PROBABILITY
    if changes[0]:  # any fissile fraction
        fissile = next(name for name in fuel if name not in blanket)
        fertile = next(name for name in blanket if fuel[name] != blanket[name])
        fraction = rng.uniform(0.01, 1)
        fuel |= {fissile: fraction * blanket[fertile], fertile: (1 - fraction) * blanket[fertile]}
    if changes[1]:  # densities of 0.03 to 6 times nominal
        for composition in materials.values():
            factor = draw_log_uniform(0.1, 2, rng)
            composition |= {
                name: density * factor * draw_log_uniform(0.3, 3, rng)
                for name, density in composition.items()
            }
    if changes[2]:  # thin fuel
        regions[1] = replace(regions[1], width=regions[1].width * draw_log_uniform(0.02, 0.5, rng))
    if changes[3]:  # no reflector
        regions = regions[1 : rng.integers(2, 4)]
    if changes[4]:  # shuffled layers
        regions.append(regions[rng.integers(len(regions))])
        regions = [regions[index] for index in rng.permutation(len(regions))]
    geometry: Geometry | XYGeometry
    if kind == "xy":  # nested squares
        regions = regions[:3]
        spans = [Span(min(region.width, _MAX_SPAN_WIDTH), _XY_CELLS_PER_SPAN) for region in regions]
        indices = range(len(regions))
        rows = [" ".join(regions[min(row, column)].material for column in indices) for row in indices]
        geometry = XYGeometry("vacuum", "reflective", "reflective", "vacuum", rows, spans, spans)
    else:
        left = "vacuum" if kind == "slab" and rng.random() < 0.3 else "reflective"
        geometry = Geometry(kind, left, "vacuum", regions[::-1])
    mixtures = {name: Mixture(composition, 296) for name, composition in materials.items()}
    return Problem(mixtures, geometry, _SETTINGS)


def add_source(problem: Problem, kind: str, matrices: Store, rng: np.random.Generator) -> Problem:
    """Add a source of `kind` to an eigenvalue problem."""
    groups = np.arange(matrices.groups)
    centre = rng.integers(matrices.groups)
    if kind == "one group" or (kind == "inflow" and rng.random() < 0.3):
        spectrum = 1.0 * (groups == centre)
    elif kind == "few groups":
        spectrum = 1.0 * (np.abs(groups - centre) <= rng.integers(1, 6))
    else:
        width = matrices.groups * draw_log_uniform(0.02, 0.3, rng)
        spectrum = np.exp(-(((groups - rng.uniform(0.1, 0.6) * matrices.groups) / width) ** 2))
    if kind == "near critical":
        problem = scale_to_multiplication(problem, 1 - draw_log_uniform(1e-4, 0.05, rng), matrices)
    if kind == "inflow":
        side = "left" if problem.geometry.kind == "xy" else "right"
        return replace(problem, geometry=replace(problem.geometry, inflow={side: spectrum.tolist()}))
    name = rng.choice(problem.geometry.materials)
    driven = replace(problem.materials[name], source=spectrum.tolist())
    return replace(problem, materials={**problem.materials, name: driven})


def scale_to_multiplication(
    problem: Problem, target_k: float, matrices: Store, max_solves: int = 6
) -> Problem:
    """Scale all densities by the secant method until 1 - k is within a fifth of 1 - `target_k`."""
    log_factors, residuals = [0.0], []
    result = None
    for _ in range(max_solves):
        scaled = scale_densities(problem, float(np.exp(log_factors[-1])))
        result = xsarchive.solve(matrices, scaled, start=result, allow_untrusted=True)
        residuals.append(np.log((result.k or 0) / target_k))
        if abs(residuals[-1]) < abs(1 - target_k) / 5:
            return scaled
        slope = np.diff(residuals[-2:])[0] / np.diff(log_factors[-2:])[0] if len(residuals) > 1 else 0.7
        log_factors.append(log_factors[-1] - residuals[-1] / max(slope, 1e-3))
        if abs(log_factors[-1]) > np.log(3):
            break
    raise InputError(f"no density within a factor of 3 gives k = {target_k}")


def iterate_solved_problems(
    data_directory: Path, name: str, indices: Sequence[int], seed: int
) -> Iterator[tuple[str, Problem, Result]]:
    """Yield the source kind, problem and full-matrix solution of the problem with each of `indices`."""
    matrices = xsarchive.open(get_library_path(data_directory, name))
    bases = list(load_problem_set(data_directory, name, "train").values())
    for index in indices:
        rng, reference = np.random.default_rng([seed, index]), None
        kind = SOURCE_KINDS[index // 2 % len(SOURCE_KINDS)] if index % 2 else "eigenvalue"
        geometry_kind = GEOMETRY_KINDS[index % len(GEOMETRY_KINDS)]
        if (kind, geometry_kind) == ("near critical", "xy"):  # the search for its density is too slow
            kind = "smooth"
        while reference is None:
            problem = make_random_system(bases[rng.integers(len(bases))], geometry_kind, rng)
            try:
                problem = add_source(problem, kind, matrices, rng) if index % 2 else problem
                reference = try_solve(matrices, problem, _SETTINGS.max_iterations)
            except (InputError, ResultError):  # supercritical, or without fuel
                continue
        yield kind, problem, reference


def measure_errors(problem: Problem, result: Result, reference: Result) -> np.ndarray:
    """Return the errors of `result` in the order of ERROR_LIMITS: absolute in k, otherwise relative."""

    def compute_max_error(values: np.ndarray, exact: np.ndarray, is_counted: np.ndarray) -> float:
        return float(np.abs(values[is_counted] / exact[is_counted] - 1).max(initial=0))

    leakage, exact_leakage = (
        np.array([side.sum() for side in answer.leakage.values()]) for answer in (result, reference)
    )
    is_vacuum = np.array([problem.geometry.sides[side] == "vacuum" for side in reference.leakage])
    flux, exact = result.region_flux, reference.region_flux
    return np.array(
        [
            abs((result.k or 0) - (reference.k or 0)),
            compute_max_error(leakage, exact_leakage, is_vacuum),
            compute_max_error(flux.sum(axis=1), exact.sum(axis=1), np.asarray(exact.any(axis=1))),
            compute_max_error(flux, exact, exact > _SIGNIFICANT_FLUX * exact.max(axis=1, keepdims=True)),
        ]
    )


def format_summary_row(label: str, errors: np.ndarray, is_accepted: np.ndarray) -> list[str]:
    """Summarise `errors` [problem, quantity] and `is_accepted` [problem] as a table row."""
    ratios = (errors / ERROR_LIMITS).max(axis=1)
    classes = (ratios <= 1 / 3, (ratios > 1 / 3) & (ratios < 1), ratios >= 1)
    k_error, *flux_errors = errors[is_accepted].max(axis=0, initial=0)
    return [
        label,
        *(f"{(is_accepted & within).sum()} of {within.sum()}" for within in classes),
        f"{1e5 * k_error:.1f}",
        *(f"{error:.2%}" for error in flux_errors),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["pu-618", "uh3-87"])
    parser.add_argument("archives", type=Path, nargs="+")
    parser.add_argument(
        "--data", type=Path, default=SHARED_DATA_DIRECTORY, help="the directory of libraries and problems"
    )
    parser.add_argument("--problems", type=int, default=300)
    parser.add_argument("--seed", type=int, default=4)
    options = parser.parse_args()
    stores = [xsarchive.open(path) for path in options.archives]
    # A solve without an answer counts as rejected, and as beyond the limits.
    errors = np.full((len(stores), options.problems, len(ERROR_LIMITS)), np.inf)
    is_accepted, kinds = np.zeros(errors.shape[:2], bool), []
    for index, (kind, problem, reference) in enumerate(
        iterate_solved_problems(options.data, options.library, range(options.problems), options.seed)
    ):
        kinds.append(kind)
        for row, store in enumerate(stores):
            with suppress(SupercriticalError, UntrustedError):
                if result := try_solve(store, problem):
                    errors[row, index] = measure_errors(problem, result, reference)
                    is_accepted[row, index] = result.trusted
    selections = {"all": np.ones(len(kinds), bool)} | {kind: np.array(kinds) == kind for kind in kinds}
    rows = [
        format_summary_row(f"{path.name}, {kind}", errors[row, selection], is_accepted[row, selection])
        for row, path in enumerate(options.archives)
        for kind, selection in selections.items()
    ]
    header = ["archive, problems", "accepted: within a third", "within the limits", "beyond"]
    print(Table([*header, "worst accepted k, pcm", "leakage", "total flux", "group flux"], rows))


if __name__ == "__main__":
    main()
