"""Responses that are interpolated between groups, against those that are integrated for every group."""

import numpy as np
import pytest

from helpers.published import make_problem, make_store
from xsarchive_runtime.mesh.source_regions import Shape
from xsarchive_runtime.solver import solve_problem
from xsarchive_runtime.transport.moc import group_solver, response, scheme, skeleton

GROUP_COUNT = 100  # not a multiple of the groups in the buffer


@pytest.mark.parametrize("seed", range(4))
def test_a_skeleton_interpolates_the_attenuation_along_paths_outside_its_sample(seed):
    rng = np.random.default_rng(seed)
    size = 10 ** rng.uniform(-2, 1)
    totals = 10 ** rng.uniform([-1, -1], [2.5, 0.7], (600, 2))
    selected = skeleton.select_skeleton(Shape(size, size, 0.0, 0.0, (0.4 * size,)), totals, 0.1)
    assert len(selected.totals) < len(totals) / 3
    paths = 0.8 * size * 10 ** rng.uniform(-4, 0, (2, 300)) / rng.uniform(0.1, 1, 300)
    actual = selected.weights @ np.exp(-selected.totals @ paths)
    assert np.sqrt(np.mean((actual - np.exp(-totals @ paths)) ** 2)) < 1e-6


def solve_lattice(pitch):
    """Solve two fuels and a strip of moderator, with resonances of up to 100 mean free paths."""
    rng, tables = np.random.default_rng(0), {}
    transfers = np.triu(np.ones((GROUP_COUNT, GROUP_COUNT))) + 20 * np.eye(GROUP_COUNT)
    transfers /= transfers.sum(axis=1, keepdims=True)
    moderator = np.geomspace(0.3, 3, GROUP_COUNT)
    tables["water"] = {"total": moderator, "scatter": [0.999 * moderator[:, None] * transfers]}
    resonances = 0.05 * 2000 ** rng.random(GROUP_COUNT) ** 4
    for name, absorption in (("fuel", resonances), ("depleted", 0.99 * resonances)):
        fission = {"nu_fission": absorption * rng.uniform(1, 2, GROUP_COUNT), "chi": np.eye(GROUP_COUNT)[0]}
        tables[name] = {"total": 0.3 + absorption, "scatter": [0.3 * transfers]} | fission
    legend = {name: {"radii": [pitch / 3], "materials": [name, "water"]} for name in ("fuel", "depleted")}
    geometry = {"kind": "xy", "map": ["p q water"], "legend": dict(zip("pq", legend.values(), strict=True))}
    geometry |= {"columns": {"width": pitch}, "rows": {"width": pitch}}
    geometry |= dict.fromkeys(("left", "right", "bottom", "top"), "reflective")
    store = make_store(tables)
    problem = make_problem(store, geometry, spatial_scheme="auto")
    level = {"level": [0, 0, 0], "parameters": {}}
    return solve_problem(store, problem, discretisation=level, estimate_error=False)


@pytest.mark.slow
@pytest.mark.parametrize("pitch", [0.04, 1.2])  # the first is just thick enough for single precision
def test_interpolated_and_buffered_responses_give_the_answer_of_integrated_ones(monkeypatch, pitch):
    responses = []

    def record_responses(*arguments):
        responses.append(response.Responses(*arguments))
        return responses[-1]

    monkeypatch.setattr(group_solver, "Responses", record_responses)
    monkeypatch.setattr(response, "_BUFFER_GROUPS", 8)
    results = [solve_lattice(pitch)]
    monkeypatch.setattr(scheme, "_TABLE_MEMORY_FRACTION", 0)
    results.append(solve_lattice(pitch))
    monkeypatch.setattr(skeleton, "_MIN_CASE_COUNT", np.inf)
    expected = solve_lattice(pitch)
    assert [len(each.tables) for each in responses] == [GROUP_COUNT, 8, GROUP_COUNT]
    for result in results:
        assert result.k == pytest.approx(expected.k, abs=5e-6)
        np.testing.assert_allclose(result.flux, expected.flux, rtol=1e-4)
