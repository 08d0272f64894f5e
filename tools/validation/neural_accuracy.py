"""Size and worst errors of default neural archives and of bounded ones, on problems not trained on."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

import xsarchive
from tools.support import neural_cases
from tools.support.benchmarking import read_reference_problem
from xsarchive_formats.support.formatting import Table
from xsarchive_runtime.problem.problem import Mixture, Problem
from xsarchive_runtime.results.result import Result

BURNT_FUEL = "shielded-361"
# Enrichment, and the fuel's temperature in kelvin. The library is tabulated at 296, 600, 900 and 1,200 K.
LATTICE_TRAINING = [(0.02, 296.0), (0.05, 296.0), (0.035, 600.0), (0.02, 1200.0), (0.05, 1200.0)]
LATTICE_TESTS = list(product((0.015, 0.027, 0.043, 0.06), (296.0, 450.0, 900.0, 1100.0)))


def build_lattices(data_directory: Path, states: Iterable[tuple[float, float]]) -> list[Problem]:
    """Return the P0 water-moderated lattice at each (enrichment, fuel temperature in K) of `states`.

    The other materials go linearly from 296 to 600 K as the fuel goes from 296 to 1,200 K.
    """
    base = read_reference_problem(data_directory / "problems" / "lwr-361" / "hot-p3.toml")
    oxide = base.materials["fuel"].composition
    uranium = oxide["U235"] + oxide["U238"]
    problems = []
    for enrichment, temperature in states:
        coolant_temperature = 296 + (temperature - 296) * (600 - 296) / (1200 - 296)
        materials = {
            name: replace(mixture, temperature=coolant_temperature)
            for name, mixture in base.materials.items()
        }
        fuel = {**oxide, "U235": enrichment * uranium, "U238": (1 - enrichment) * uranium}
        materials["fuel"] = Mixture(fuel, temperature)
        problems.append(replace(base, materials=materials, solver=replace(base.solver, legendre_order=0)))
    return problems


def load_problems(
    data_directory: Path, name: str, library: Path, order: int | None
) -> tuple[list[Problem], list[tuple[Problem, Result]]]:
    """Return the training problems of the library `name`, and each test problem with its reference."""
    if name == "lwr-361":
        training, tests = (
            build_lattices(data_directory, states) for states in (LATTICE_TRAINING, LATTICE_TESTS)
        )
    elif name == BURNT_FUEL:
        training, tests = (
            [
                Problem.from_file(path)
                for path in sorted((data_directory / "shielded/depleted" / subset).glob("*.toml"))
            ]
            for subset in ("train", "validate")
        )
    else:
        training = list(neural_cases.load_problem_set(data_directory, name, "train").values())
        if not order:
            return training, list(neural_cases.load_validation_set(data_directory, name).values())
        tests = list(neural_cases.load_problem_set(data_directory, name, "validate").values())
    if order is not None:
        tests = [replace(problem, solver=replace(problem.solver, legendre_order=order)) for problem in tests]
    matrices = xsarchive.open(library)
    return training, [(problem, xsarchive.solve(matrices, problem)) for problem in tests]


def prepare_burnt_fuel_library(data_directory: Path, path: Path) -> Path:
    """Write the tapes that the burnt-fuel problems use to the lossless archive `path`, unless it exists."""
    if not path.exists():
        problems = map(Problem.from_file, (data_directory / "shielded/depleted/train").glob("*.toml"))
        names = {name for problem in problems for m in problem.materials.values() for name in m.composition}
        tapes = [data_directory / "libraries" / BURNT_FUEL / f"{name}.gendf.gz" for name in sorted(names)]
        xsarchive.convert(tapes, path, model="lossless", legendre_order=1)
    return path


def measure_archive(archive: Path, cases: Sequence[tuple[Problem, Result]]) -> list[str]:
    """Return the table cells of `archive`: its size, its errors, and the CPU seconds to load and solve."""
    neural_cases.try_solve(xsarchive.open(archive), cases[0][0])  # loads the kernels
    start_time, store = time.process_time(), xsarchive.open(archive)
    results = [(neural_cases.try_solve(store, problem), reference) for problem, reference in cases]
    seconds = time.process_time() - start_time
    cells = neural_cases.format_error_cells(neural_cases.compute_max_errors(results))
    return [f"{archive.stat().st_size:,}", *cells, f"{seconds:.1f}"]


def main() -> None:
    parser = neural_cases.build_parser(__doc__)
    parser.add_argument("library", choices=[*neural_cases.MODELS, BURNT_FUEL])
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2], help="of training")
    parser.add_argument(
        "--tolerances", type=float, nargs="*", default=[1e-3, 1e-2], help="of bounded archives"
    )
    parser.add_argument("--legendre-order", type=int, help="store and solve with these moments")
    parser.add_argument("--share", choices=["entries", "kind"], default="entries", help="as for train")
    options = parser.parse_args()
    name, order, work_directory = options.library, options.legendre_order, options.work
    work_directory.mkdir(parents=True, exist_ok=True)
    library = (
        prepare_burnt_fuel_library(options.data, work_directory / f"{name}-lossless.djx")
        if name == BURNT_FUEL
        else neural_cases.get_library_path(options.data, name)
    )
    training, cases = load_problems(options.data, name, library, order)
    order = cases[0][0].solver.legendre_order or 0
    stem, rows = f"{name}-p{order}", []
    for seed in options.seeds:
        archive = work_directory / f"{stem}-{seed}-{options.share}.djx"
        settings = {"model": neural_cases.MODELS.get(name, "ae-djinn"), "seed": seed, "share": options.share}
        neural_cases.ensure_trained_archive(
            library, training, work_directory / f"{stem}.zarr", archive, {"legendre_order": order}, **settings
        )
        rows.append([f"neural, seed {seed}", *measure_archive(archive, cases)])
    for tolerance in options.tolerances:
        if not (archive := work_directory / f"{stem}-bounded-{tolerance:g}.djx").exists():
            xsarchive.convert(library, archive, tolerance=tolerance, legendre_order=order)
        rows.append([f"bounded, {tolerance:g}", *measure_archive(archive, cases)])
    print(Table(["archive", "bytes", *neural_cases.ERROR_HEADER, "CPU s to solve"], rows))


if __name__ == "__main__":
    main()
