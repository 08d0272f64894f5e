"""Sources formed ahead of the sweeps, by any number of threads, against dense products."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from helpers.factored_matrices import sum_dense_terms
from helpers.matrix_libraries import make_library, make_moderator
from helpers.published import make_problem
from xsarchive_formats.data.factored import GROUP_BLOCK_SIZE, FactoredMatrix
from xsarchive_runtime.iteration.group_pass import GroupPass
from xsarchive_runtime.materials.store import open_store
from xsarchive_runtime.mesh import cell_layout
from xsarchive_runtime.mesh.cell_layout import CellLayout
from xsarchive_runtime.operators.kernels import commit_solution, gather_source
from xsarchive_runtime.operators.terms import MaterialOperator, Term
from xsarchive_runtime.solver import solve_problem
from xsarchive_training.bounded import write_bounded

GROUP_COUNT, CELL_COUNT = 150, 203


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("lookahead") / "small.djx"
    entries = {
        "fuel": [make_moderator(GROUP_COUNT, order=1)],
        "water": [make_moderator(GROUP_COUNT, 900.0, 1, fissile=False)],
    }
    write_bounded(path, make_library(**entries), 1e-2)
    return open_store(path)


class RecordingSolver:
    """Records each group's source, and sets its flux from `new[moment, slot, group]`."""

    def __init__(self, new, pause):
        self.new, self.sources, self.pause = new, np.zeros_like(new), pause

    def solve_groups(self, workspace, first, end, tallies, compute_tallies):
        time.sleep(self.pause)
        for group in range(first, end):
            gather_source(workspace, group)
            self.sources[..., group], workspace.solution[:] = workspace.source, self.new[..., group]
            commit_solution(workspace, group)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "pause"), [(1, 0), (2, 0), (5, 0), (3, 2e-3)])
@pytest.mark.parametrize("first", [0, 3 * GROUP_BLOCK_SIZE + 5])
def test_each_group_sees_new_faster_fluxes_and_old_slower_ones(
    store, force_thread_count, monkeypatch, count, pause, first
):
    force_thread_count(count)
    rng = np.random.default_rng(count)
    materials = [
        store.material({"fuel": fraction, "water": 1 - fraction}) for fraction in np.linspace(0, 1, 12)
    ]
    assert len(materials[0].scatter[0].exact[0].matrix.blocks) > 3
    correction = FactoredMatrix.from_dense(np.triu(np.tril(rng.normal(size=(GROUP_COUNT,) * 2), 20), -2))
    for index in range(0, 12, 2):
        # Blends that share programs keep their factors in float32.
        factors = rng.random((2, GROUP_COUNT), np.float32).astype(np.float64)
        scatter = [
            MaterialOperator(
                (replace(first_term, factor=factors[0]), *others, Term(-0.5, correction, factors[1]))
            )
            for first_term, *others in (operator.exact for operator in materials[index].scatter)
        ]
        materials[index] = replace(materials[index], scatter=tuple(scatter))
    monkeypatch.setattr(cell_layout, "_PREMIX_BUDGET_BYTES", 0)
    layout = CellLayout([((material, 1.0),) for material in materials], rng.integers(12, size=CELL_COUNT))
    group_pass = GroupPass(layout, GROUP_COUNT, np.arange(2))
    old, new, isotropic_source = rng.random((3, 2, CELL_COUNT, GROUP_COUNT))
    new[..., :first] = old[..., :first]
    isotropic_source[1] = 0

    expected = isotropic_source.copy()
    for blend, material in enumerate(materials):
        cells = layout.cell_blend == blend
        for moment, operator in enumerate(material.scatter):
            dense = sum_dense_terms(operator.exact)
            diagonal = group_pass.cross_sections.self_scatter[:, moment, blend]
            np.testing.assert_allclose(diagonal, np.diag(dense), atol=1e-13)
            expected[moment, cells] += new[moment, cells] @ np.triu(dense, 1)
            expected[moment, cells] += old[moment, cells] @ np.tril(dense, -1)

    by_slot, tiled_driving = (
        np.zeros((2, group_pass.workspace.source.shape[1], GROUP_COUNT)),
        np.zeros(group_pass.flux.shape[1:]),
    )
    by_slot[:, layout.slots] = new
    layout.scatter_cells(isotropic_source[0], tiled_driving)
    for _ in range(10):
        for moment in range(2):
            layout.scatter_cells(old[moment], group_pass.flux[moment])
        solver = RecordingSolver(by_slot, pause)
        group_pass.sweep_groups(solver, tiled_driving, None, False, first)
        np.testing.assert_allclose(solver.sources[:, layout.slots, first:], expected[..., first:], atol=1e-11)


def test_concurrent_solves_match_the_serial_solve(store, force_thread_count):
    regions = [{"material": name, "width": 2.0, "cells": 60} for name in ("fuel", "water")]
    problem = make_problem(store, {"left": "vacuum", "right": "reflective", "regions": regions}, angles=4)
    force_thread_count(1)
    serial = solve_problem(store, problem)
    force_thread_count(3)
    with ThreadPoolExecutor(4) as pool:
        concurrent = list(pool.map(lambda _: solve_problem(store, problem).k, range(8)))
    assert concurrent == pytest.approx([serial.k] * 8, rel=1e-9)
