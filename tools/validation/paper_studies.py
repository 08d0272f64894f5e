"""The studies of Whewell and McClarren's paper, on our libraries: a table and a plot of each.

Pu-241 stands in for the paper's Pu-239. Every problem is solved on its stated mesh, from a flat flux.
"""

import argparse
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

import xsarchive
from tools.support.neural_cases import (
    ERROR_HEADER,
    MODELS,
    build_parser,
    compute_max_errors,
    ensure_trained_archive,
    format_error_cells,
    get_library_path,
    load_problem_set,
    try_solve,
)
from xsarchive.plots.figures import create_figure, save
from xsarchive_formats.support.formatting import Table
from xsarchive_runtime.problem.problem import Problem
from xsarchive_runtime.results.result import Result
from xsarchive_training.neural.settings import TrainSettings

MATRIX_BYTES = {"uh3-87": 57 * 8 * 87**2, "pu-618": 59 * 8 * 618**2}  # the paper's baseline
BASE_PROBLEM = "f88-50-15-35"
VARIANTS: dict[str, dict[str, Any]] = {
    "preset": {},
    "seed 1": {"seed": 1},
    "seed 2": {"seed": 2},
    "unlabelled": {"labelled": False},
    "depth 4": {"depth": 4},
    "least squares only": {"steps": 1},
    "the paper's training": {"initialisation": "djinn", "epochs": 300, "steps": 0, "perturb": False},
}
SolvedCases = dict[str, tuple[Problem, Result]]


class PaperStudies:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self._solved: dict[tuple[Path, str], Result | None] = {}

    def ensure_archive(self, name: str, design: str, **changes: Any) -> Path:
        """An archive of the "paper" or "default" design, with `changes`, or a "bounded" one."""
        options, library = self.options, get_library_path(self.options.data, name)
        defaults = TrainSettings.create("paper" if design == "paper" else None, model=MODELS[name])
        changes = {key: value for key, value in changes.items() if value != getattr(defaults, key)}
        path = (
            options.work
            / f"{'-'.join([name, design, *(f'{key}={value}' for key, value in changes.items())])}.djx"
        )
        if design == "bounded":
            if not path.exists():
                xsarchive.convert(library, path, legendre_order=0)
            return path
        is_paper = design == "paper"
        collect_options = {"variations": 0, "samples": 400} if is_paper else {}
        settings: dict[str, Any] = {"preset": "paper"} if is_paper else {"accuracy": None}
        problems = list(load_problem_set(options.data, name, "train").values())
        ensure_trained_archive(
            library,
            problems,
            options.work / f"{name}-{design}.zarr",
            path,
            collect_options,
            model=MODELS[name],
            **settings | changes,
        )
        return path

    @cached_property
    def solved_cases(self) -> dict[str, SolvedCases]:
        """The validation problems, solved with the full matrices."""
        cases_by_library: dict[str, SolvedCases] = {}
        for name in MATRIX_BYTES:
            matrices = xsarchive.open(get_library_path(self.options.data, name))
            problems = {
                stem: replace(problem, solver=replace(problem.solver, tolerance=self.options.tolerance))
                for stem, problem in load_problem_set(self.options.data, name, "validate").items()
            }
            cases_by_library[name] = {
                stem: (problem, xsarchive.solve(matrices, problem)) for stem, problem in problems.items()
            }
        return cases_by_library

    def solve_cached(self, path: Path, problem: Problem) -> Result | None:
        key = path, repr(problem)
        if key not in self._solved:
            self._solved[key] = try_solve(xsarchive.open(path), problem, self.options.iterations)
        return self._solved[key]

    def compare_archives(self, study: str, title: str, archives: Mapping[str, tuple[str, Path]]) -> None:
        """Size against worst error, for archives each given with the name of its library."""
        figure, (size_panel, error_panel) = create_figure(
            title, (10, 1.5 + 0.32 * len(archives)), column_count=2, sharey=True
        )
        rows = []
        for label, (name, path) in archives.items():
            max_errors = compute_max_errors(
                [
                    (self.solve_cached(path, problem), reference)
                    for problem, reference in self.solved_cases[name].values()
                ]
            )
            size = path.stat().st_size
            rows.append(
                [label, f"{size:,}", f"{size / MATRIX_BYTES[name]:.2%}", *format_error_cells(max_errors)]
            )
            size_panel.barh(label, size / 1000, color="C0")
            error_panel.barh(label, max_errors["k_pcm"], color="C1")
        size_panel.set(xlabel="size, kB")
        size_panel.invert_yaxis()
        error_panel.set(xlabel="worst error in k, pcm", xscale="log")
        self.report_study(
            study, title, Table(["archive", "bytes", "of baseline", *ERROR_HEADER], rows), figure
        )

    def report_study(self, study: str, title: str, table: Table, figure: Any) -> None:
        print(f"\n{title}\n{table}", flush=True)
        save(figure, self.options.plots / f"paper-{study}.png")

    def study_designs(self) -> None:
        archives = {
            f"{name} {design}": (name, self.ensure_archive(name, design))
            for name, design in product(MATRIX_BYTES, ("paper", "default", "bounded"))
        }
        self.compare_archives("designs", "The published design, our default and bounded", archives)

    def study_cases(self) -> None:
        rows = []
        for name, cases in self.solved_cases.items():
            path = self.ensure_archive(name, "paper")
            for stem, (problem, reference) in cases.items():
                result = self.solve_cached(path, problem)
                errors = format_error_cells(compute_max_errors([(result, reference)]))
                rows.append([f"{name} {stem}", str(result.iterations) if result else "-", *errors])
        print(f"\nThe preset on each problem\n{Table(['problem', 'iterations', *ERROR_HEADER], rows)}")

    def study_variants(self) -> None:
        archives = {
            label: ("uh3-87", self.ensure_archive("uh3-87", "paper", **changes))
            for label, changes in VARIANTS.items()
        }
        self.compare_archives("variants", "Variants of the preset at 87 groups", archives)
        cases = self.solved_cases["uh3-87"]
        rows = []
        for label, (_, path) in archives.items():
            errors = (
                _compute_k_error(self.solve_cached(path, problem), reference)
                for problem, reference in cases.values()
            )
            rows.append([label, *(f"{k_error:+.1f}" for k_error in errors)])
        print(Table(["k, pcm", *cases], rows))

    def study_spectra(self) -> None:
        problem, reference = self.solved_cases["pu-618"][BASE_PROBLEM]
        assert reference.energy_edges is not None
        energies = (reference.energy_edges[:-1] + reference.energy_edges[1:]) / 2
        title = f"Spectra at the midpoints of the regions of {BASE_PROBLEM}"
        figure, axes = create_figure(title, (12, 6), row_count=2, column_count=3, sharex=True, sharey="row")
        rows = []
        for region, name in enumerate(reference.region_names):
            cell = int(np.median(np.flatnonzero(reference.cell_region == region)))
            exact, flux_panel, error_panel = reference.flux[cell], axes[region], axes[3 + region]
            flux_panel.loglog(energies, np.abs(exact), "k", linewidth=2.5, label="full matrices")
            is_significant = exact > 1e-8 * exact.max()
            for colour, design in (("C1", "paper"), ("C0", "default")):
                if result := self.solve_cached(self.ensure_archive("pu-618", design), problem):
                    errors = np.where(is_significant, np.abs(result.flux[cell] / exact - 1), np.nan)
                    flux_panel.loglog(energies, np.abs(result.flux[cell]), colour, linewidth=1, label=design)
                    error_panel.loglog(energies, errors, colour, linewidth=1)
                    rows.append(
                        [
                            name,
                            design,
                            *(f"{np.nanmax(errors[part]):.2%}" for part in (energies >= 1e3, energies < 1e3)),
                        ]
                    )
            flux_panel.set(title=name, ylim=(1e-12, 1))
            error_panel.set(xlabel="eV", ylim=(1e-6, 1e3))
        axes[0].set_ylabel("group flux")
        axes[3].set_ylabel("relative error")
        axes[0].legend()
        self.report_study(
            "spectra",
            title,
            Table(["region", "design", "worst above 1 keV", "below"], rows, label_column_count=2),
            figure,
        )

    def study_perturbations(self) -> None:
        title = "Error in k, in pcm, as 0.5 cm moves from one region to another"
        fractions = sorted({stem[:3] for stem in self.solved_cases["pu-618"]})
        figure, axes = create_figure(title, (12, 4), column_count=len(fractions), sharey=True)
        rows = []
        for panel, fraction in zip(axes, fractions, strict=True):
            solved_cases = {
                stem[4:]: case
                for stem, case in self.solved_cases["pu-618"].items()
                if stem.startswith(fraction)
            }
            for design in ("paper", "default", "bounded"):
                errors = [
                    _compute_k_error(
                        self.solve_cached(self.ensure_archive("pu-618", design), problem), reference
                    )
                    for problem, reference in solved_cases.values()
                ]
                panel.semilogy(list(solved_cases), np.abs(errors), "o", label=design)
                rows.append([f"{fraction[1:]}%", design, *(f"{k_error:+.1f}" for k_error in errors)])
            panel.set(title=f"{fraction[1:]}% fissile", xlabel="widths, mm")
            panel.tick_params(axis="x", rotation=45)
        axes[0].legend()
        self.report_study(
            "perturbations",
            title,
            Table(["fissile", "design", *solved_cases], rows, label_column_count=2),
            figure,
        )

    def study_collapse(self) -> None:
        title = f"Against collapsing the 618 groups, on {BASE_PROBLEM}"
        options, (problem, reference) = self.options, self.solved_cases["pu-618"][BASE_PROBLEM]
        library = xsarchive.read_library(get_library_path(options.data, "pu-618")).truncate_moments(0)
        weighting = load_problem_set(options.data, "pu-618", "train")["f85"]
        paths = {design: self.ensure_archive("pu-618", design) for design in ("paper", "default", "bounded")}
        store = xsarchive.open(library)
        for group_count in (100, 200, 300, 400, 500):
            path = paths[f"{group_count} groups"] = options.work / f"collapsed-{group_count}.djx"
            counts = np.diff(np.linspace(0, library.groups, group_count + 1).round().astype(int))
            xsarchive.collapse(store, weighting, path, group_counts=counts.tolist(), by_entry=True)
        figure, (panel,) = create_figure(title, (7, 4.5))
        rows = []
        for label, path in paths.items():
            size = path.stat().st_size
            k_error = abs(_compute_k_error(self.solve_cached(path, problem), reference))
            rows.append([label, f"{size:,}", f"{k_error:.1f}"])
            point = size / 1000, k_error
            panel.loglog(*point, "o", color="C7" if "groups" in label else "C0")
            panel.annotate(label, point, xytext=(4, 3), textcoords="offset points", fontsize="small")
        panel.set(xlim=(50, 1e4), xlabel="size, kB", ylabel="error in k, pcm")
        self.report_study("collapse", title, Table(["archive", "bytes", "k, pcm"], rows), figure)


def _compute_k_error(result: Result | None, reference: Result) -> float:
    return (
        np.nan
        if result is None or result.k is None or reference.k is None
        else 1e5 * (result.k - reference.k)
    )


STUDIES: dict[str, Callable[[PaperStudies], None]] = {
    study.__name__.removeprefix("study_"): study
    for study in (
        PaperStudies.study_designs,
        PaperStudies.study_cases,
        PaperStudies.study_variants,
        PaperStudies.study_spectra,
        PaperStudies.study_perturbations,
        PaperStudies.study_collapse,
    )
}


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--studies", nargs="+", choices=list(STUDIES), default=list(STUDIES))
    parser.add_argument("--plots", type=Path, default=Path(__file__).resolve().parents[2] / "docs" / "images")
    parser.add_argument("--tolerance", type=float, default=1e-6)
    parser.add_argument("--iterations", type=int, default=600, help="after which a solve has not converged")
    options = parser.parse_args()
    for directory in (options.work, options.plots):
        directory.mkdir(parents=True, exist_ok=True)
    studies = PaperStudies(options)
    for name in options.studies:
        STUDIES[name](studies)


if __name__ == "__main__":
    main()
