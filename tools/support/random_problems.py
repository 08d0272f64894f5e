"""Seeded transport problems of every geometry, thin to thick, with voids, sources and inflows."""

from typing import Any, NamedTuple

import numpy as np

from xsarchive_formats.data.library import Library
from xsarchive_runtime.problem.problem import Problem

KINDS = ("slab", "sphere", "cylinder", "xy")
_MATERIALS = ("fuel", "scatterer", "absorber")


class RandomProblem(NamedTuple):
    """A problem with no solver settings, and its library."""

    library: Library
    problem: Problem


def generate_problem(seed: int, kind: str) -> RandomProblem:
    """Return problem number `seed` of the geometry `kind`. About half are eigenvalue problems."""
    rng = np.random.default_rng([seed, KINDS.index(kind)])
    group_count = int(rng.choice([1, 2, 4, 6]))
    problem_type = str(rng.choice(["eigenvalue", "source", "inflow"], p=[0.5, 0.35, 0.15]))
    library, typical_totals = _generate_library(rng, group_count, is_subcritical=problem_type != "eigenvalue")
    materials: dict[str, Any] = {name: {"composition": {name: 1.0}} for name in _MATERIALS}
    spectrum = (rng.random(group_count) * (np.arange(group_count) <= rng.integers(group_count))).tolist()
    first = "fuel" if problem_type == "eigenvalue" else str(rng.choice(_MATERIALS))
    if problem_type == "source":
        # A source in a void slab has an infinite flux, so there it is in a dilute gas.
        density = 1.0 if rng.random() < 0.7 else _draw_log_uniform(rng, 1e-6, 1e-2) * (kind == "slab")
        materials["emitter"] = {"composition": {first: density} if density else {}, "source": spectrum}
        typical_totals["emitter"], first = typical_totals[first], "emitter"
    typical_totals["void"] = 0.3
    generate_geometry = _generate_xy_geometry if kind == "xy" else _generate_1d_geometry
    geometry = generate_geometry(rng, kind, first, typical_totals)
    if problem_type == "inflow":
        geometry |= {"right": "vacuum", "inflow": {"right": spectrum}}
    return RandomProblem(library, Problem.from_dict({"materials": materials, "geometry": geometry}))


def _draw_log_uniform(rng: np.random.Generator, low: float, high: float, size: int | None = None) -> Any:
    return np.exp(rng.uniform(np.log(low), np.log(high), size))


def _generate_library(
    rng: np.random.Generator, group_count: int, is_subcritical: bool
) -> tuple[Library, dict[str, float]]:
    """Return a library of `_MATERIALS`, and the total cross section of each one's fastest group."""
    order_count = int(rng.choice([1, 1, 2, 4]))
    growth = np.linspace(0, 1, group_count) ** 2
    totals, scatters, productions = [], [], []
    for name in _MATERIALS:
        total = _draw_log_uniform(rng, 0.1, 1) * _draw_log_uniform(rng, 1, 40) ** growth
        total *= _draw_log_uniform(rng, 0.7, 1.4, group_count)
        low, high = {"fuel": (0.03, 0.6), "scatterer": (1e-3, 0.1), "absorber": (0.2, 1.0)}[name]
        absorbed = _draw_log_uniform(rng, low, high, group_count)
        transfers = np.triu(rng.random((group_count,) * 2)) + np.diag(rng.uniform(0.5, 5, group_count))
        transfers += np.diag(rng.uniform(0, 0.5, group_count - 1), -1) * (growth > 0.5)[:, None]
        isotropic = transfers * (total * (1 - absorbed) / transfers.sum(axis=1))[:, None]
        mean_cosine = rng.uniform(0, 0.33 if order_count == 2 else 0.5)
        neutrons = rng.uniform(0.1, 0.9) if is_subcritical else rng.uniform(1, 2.4)
        totals.append(total)
        scatters.append([isotropic * mean_cosine**degree for degree in range(order_count)])
        productions.append(total * absorbed * neutrons * (name == "fuel"))
    chi = 0.2 ** np.arange(group_count)
    library = Library.from_arrays(
        list(_MATERIALS), totals, np.array(scatters), None, productions, [chi / chi.sum()] * len(_MATERIALS)
    )
    return library, {name: float(total[0]) for name, total in zip(_MATERIALS, totals, strict=True)}


def _draw_boundary(rng: np.random.Generator) -> str:
    return "reflective" if rng.random() < 0.35 else "vacuum"


def _draw_material(rng: np.random.Generator) -> str:
    return str(rng.choice([*_MATERIALS, "void"], p=[0.15, 0.4, 0.25, 0.2]))


def _generate_1d_geometry(
    rng: np.random.Generator, kind: str, first: str, totals: dict[str, float]
) -> dict[str, Any]:
    names = rng.permutation([first, *(_draw_material(rng) for _ in range(rng.integers(5)))]).tolist()
    if len(names) == 1 and first == "emitter":
        names.append("absorber")
    regions = [
        {"material": name, "width": _draw_log_uniform(rng, 0.003, 30) / totals[name]} for name in names
    ]
    left = _draw_boundary(rng) if kind == "slab" else "reflective"
    # Between the tangents of a reflective curved void, a source neutron would never collide.
    is_open = kind != "slab" and names[-1] == "emitter"
    return {
        "kind": kind,
        "left": left,
        "right": "vacuum" if is_open else _draw_boundary(rng),
        "regions": regions,
    }


def _generate_xy_geometry(
    rng: np.random.Generator, kind: str, first: str, totals: dict[str, float]
) -> dict[str, Any]:
    row_count, column_count = rng.integers(1, 4, 2).tolist()
    scale = _draw_log_uniform(rng, 0.1, 6) / max(totals.values())
    widths, heights = (scale * _draw_log_uniform(rng, 0.5, 2, count) for count in (column_count, row_count))
    radius = float(rng.uniform(0.2, 0.48) * min(widths.min(), heights.min()))
    legend = {
        "first": {"radii": [radius], "materials": [first, "scatterer"]},
        "pin": {"radii": [0.8 * radius, radius], "materials": [_draw_material(rng), "void", "scatterer"]},
    }
    symbols = [rng.choice([_draw_material(rng), "pin", "first"]) for _ in range(row_count * column_count)]
    symbols[rng.integers(len(symbols))] = first if rng.random() < 0.5 and len(symbols) > 1 else "first"
    sides = {side: _draw_boundary(rng) for side in ("left", "right", "bottom", "top")}
    if first == "emitter":  # a void source between two mirrors would have an infinite flux
        sides |= {"right": "vacuum", "top": "vacuum"}
    return sides | {
        "kind": kind,
        "map": [" ".join(row) for row in np.reshape(symbols, (row_count, column_count))],
        "legend": legend,
        "columns": [{"width": width} for width in widths.tolist()],
        "rows": [{"width": height} for height in heights.tolist()],
    }
