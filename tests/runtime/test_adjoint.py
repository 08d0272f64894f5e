"""Adjoint solves, against forward solves, direct differences and closed forms."""

import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import xsarchive
from helpers.matrix_libraries import make_library, make_moderator
from helpers.resonance_library import build_table_library
from helpers.support import REPOSITORY, VERSION_1_FIXTURES
from tools.support.random_library import make_random_library
from tools.validation.adjoint import compute_direct_sensitivities
from xsarchive_formats.data.library import CrossSections, Entry, Library
from xsarchive_formats.errors import InputError
from xsarchive_runtime.adjoint import collision_term
from xsarchive_runtime.materials.store import Store
from xsarchive_runtime.problem.problem import Problem
from xsarchive_runtime.results.result import Result

MATERIALS = {
    "core": {"composition": {"fuel": 1.0, "water": 0.3}},
    "reflector": {"composition": {"water": 0.8}},
}
SCHEMES = [
    pytest.param(kind, scheme, marks=[pytest.mark.slow] * (kind == "xy"))
    for kind in ("slab", "sphere", "cylinder", "xy")
    for scheme in ("auto", "diamond")
]


def make_geometry(kind, inner="core", outer="reflector", boundary="vacuum"):
    if kind != "xy":
        regions = [
            {"material": inner, "width": 1.5, "cells": 30},
            {"material": outer, "width": 1.0, "cells": 20},
        ]
        return {"kind": kind, "left": "reflective", "right": boundary, "regions": regions}
    span, pin = {"width": 3.0, "cells": 12}, {"radii": [1.2], "materials": [inner, outer]}
    sides = {"left": "reflective", "bottom": "reflective", "right": boundary, "top": boundary}
    return {"kind": "xy", "map": "p", "legend": {"p": pin}, "columns": span, "rows": span} | sides


def make_problem(geometry, materials=MATERIALS, responses=(), **solver):
    solver = {"adjoint": True, "tolerance": 1e-9} | solver
    tree = {"materials": materials, "geometry": geometry, "solver": solver, "responses": dict(responses)}
    return Problem.from_dict(tree)


def select_scheme(kind, scheme):
    """In a sphere or cylinder, the adjoint differs from the transpose by an error that falls as angles^-2."""
    if kind == "xy":
        return {"spatial_scheme": scheme, "angles": 4, "k_accuracy": 500, "flux_accuracy": 0.2}
    return {"spatial_scheme": scheme, "flux_accuracy": 2e-3} | ({"angles": 64} if scheme == "diamond" else {})


def assert_matches_direct_differences(store, problem, result):
    expected = compute_direct_sensitivities(store, problem, result)
    assert dict(result.sensitivities) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("order", [0, 2])
@pytest.mark.parametrize(("kind", "scheme"), SCHEMES)
def test_k_and_sensitivities_of_a_leaky_system_match_forward_solves(kind, scheme, order):
    store = Store(make_random_library(1, groups=3, order=order))
    problem = make_problem(make_geometry(kind), **select_scheme(kind, scheme))
    result = xsarchive.solve(store, problem)
    # The angular derivative of a sphere or cylinder is not self-adjoint, and x-y responses are float32.
    tolerance = {"slab": 1e-8, "xy": 1e-6}.get(kind, 2e-5)
    assert result.adjoint_k == pytest.approx(result.k, rel=tolerance)
    assert result.adjoint_flux.shape == result.flux.shape
    assert_matches_direct_differences(store, problem, result)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["auto", "diamond"])
def test_sensitivities_of_a_reflected_pin_match_direct_differences(scheme):
    store = Store(make_random_library(1, groups=3, order=0))
    problem = make_problem(make_geometry("xy", boundary="reflective"), spatial_scheme=scheme)
    assert_matches_direct_differences(store, problem, xsarchive.solve(store, problem))


@pytest.mark.parametrize(("kind", "scheme"), SCHEMES)
def test_a_response_is_the_source_times_the_adjoint_flux(kind, scheme):
    source, weights = np.array([1.0, 0.5, 0.0]), [0.0, 1.0, 3.0]
    materials = {name: material | {"source": source} for name, material in MATERIALS.items()}
    responses = {"detector": {"material": "reflector", "reaction": "total", "weights": weights}}
    problem = make_problem(make_geometry(kind), materials, responses, **select_scheme(kind, scheme))
    result = xsarchive.solve(Store(make_random_library(1, groups=3)), problem)
    expected = (result.adjoint_flux @ source * result.volumes).sum()
    assert result.responses["detector"] == pytest.approx(
        expected, rel=1e-6 if kind in ("slab", "xy") else 2e-3
    )
    assert result.adjoint_k is None and not result.sensitivities


@given(
    seed=st.integers(0, 1000), group_count=st.sampled_from([1, 2, 16, 17, 35]), upscatter=st.integers(0, 35)
)
def test_the_adjoint_of_an_infinite_medium_is_the_left_eigenvector(seed, group_count, upscatter):
    library = make_random_library(seed, group_count, 0, upscatter)
    data, geometry = library.read("fuel"), make_geometry("slab", "core", "core", "reflective")
    problem = make_problem(geometry, {"core": {"composition": {"fuel": 1}}}, spatial_scheme="diamond")
    result = xsarchive.solve(library, problem)
    fission = data.get_fission_matrix()
    values, vectors = np.linalg.eig(np.linalg.solve(np.diag(data.total) - data.scatter[0], fission))
    expected, emission = vectors[:, values.real.argmax()].real, result.flux[0] @ fission
    assert result.adjoint_k == pytest.approx(values.real.max(), rel=1e-7)
    assert result.adjoint_flux[0] == pytest.approx(
        expected * emission.sum() / (emission @ expected), rel=1e-6
    )
    assert result.sensitivities["core/fuel"] == pytest.approx(0, abs=1e-6)


@pytest.mark.slow
def test_low_rank_blocks_are_transposed_in_any_number_of_materials(tmp_path):
    library = make_library(
        fuel=[make_moderator(70, order=1)], water=[make_moderator(70, order=1, fissile=False)]
    )
    xsarchive.convert(library, tmp_path / "bounded.djx")
    store = xsarchive.open(tmp_path / "bounded.djx")
    assert len(store.material({"fuel": 1}).scatter[0].exact[0].matrix.blocks)
    for count in (2, 12):
        materials = {f"m{i}": {"composition": {"fuel": 0.1 / (1 + i), "water": 0.1}} for i in range(count)}
        regions = [{"material": name, "width": 1.0, "cells": 3} for name in materials]
        result = xsarchive.solve(
            store,
            make_problem(
                {"left": "vacuum", "right": "vacuum", "regions": regions}, materials, spatial_scheme="diamond"
            ),
        )
        assert result.adjoint_k == pytest.approx(result.k, rel=1e-7)


@pytest.mark.parametrize("method", ["geometry", "mixture", "none"])
def test_sensitivities_include_the_change_in_self_shielding(method):
    store = Store(build_table_library())
    materials = {
        "core": {"composition": {"absorber": 0.02, "moderator": 0.005}},
        "reflector": {"composition": {"moderator": 0.03, "iron": 0.01}},
    }
    problem = make_problem(make_geometry("slab", boundary="reflective"), materials, self_shielding=method)
    assert_matches_direct_differences(store, problem, xsarchive.solve(store, problem, allow_untrusted=True))


def test_materials_that_are_perturbed_together_keep_their_summed_sensitivity(monkeypatch):
    store, geometry = Store(make_random_library(1, groups=3, order=0)), make_geometry("slab", "a", "b")
    problem = make_problem(geometry, dict.fromkeys("ab", MATERIALS["core"]))
    separate = xsarchive.solve(store, problem)
    assert_matches_direct_differences(store, problem, separate)
    monkeypatch.setattr(collision_term, "MAX_PERTURBATION_COUNT", 1)
    together = xsarchive.solve(store, problem)
    assert sum(together.sensitivities.values()) == pytest.approx(
        sum(separate.sensitivities.values()), rel=2e-3
    )


def make_kinetics_library(total, scatter, fission, **extras):
    extras = {name: np.array(values, float) for name, values in extras.items()}
    data = CrossSections(np.array(total), np.array([scatter]), np.array(fission), extras=extras)
    return Library(len(total), None, [Entry.from_states("fuel", [data])])


def test_kinetics_parameters_match_the_two_group_closed_form(tmp_path):
    (absorption_1, absorption_2), removal, beta = (0.01, 0.08), 0.02, 0.007
    nu_fission, speeds, delayed_spectrum = (
        np.array([0.006, 0.12]),
        np.array([1e7, 2.2e5]),
        np.array([0.7, 0.3]),
    )
    library = make_kinetics_library(
        [absorption_1 + removal + 0.2, absorption_2 + 0.9],
        [[0.2, removal], [0, 0.9]],
        np.outer(nu_fission, (1 - beta) * np.array([1, 0]) + beta * delayed_spectrum),
        inverse_velocity=1 / speeds,
        delayed_nu_fission=np.outer([0.4 * beta, 0.6 * beta], nu_fission),
        chi_delayed=[delayed_spectrum] * 2,
    )
    geometry = make_geometry("slab", "core", "core", "reflective")
    result = xsarchive.solve(library, make_problem(geometry, {"core": {"composition": {"fuel": 1}}}))
    thermal_importance = nu_fission[1] / absorption_2
    fast_importance = (nu_fission[0] + removal * thermal_importance) / (absorption_1 + removal)
    importance, chi = np.array([fast_importance, thermal_importance]), np.array([1 - 0.3 * beta, 0.3 * beta])
    fast_flux = chi[0] / (absorption_1 + removal)
    flux, k = np.array([fast_flux, (chi[1] + removal * fast_flux) / absorption_2]), chi @ importance
    assert result.beta_effective == pytest.approx(beta * (delayed_spectrum @ importance) / k, rel=1e-6)
    assert result.generation_time == pytest.approx((importance * flux / speeds).sum() / k**2, rel=1e-6)

    result.save(tmp_path / "result.npz")
    loaded = Result.load(tmp_path / "result.npz")
    assert loaded.summary() == result.summary() and "adjoint_flux" not in loaded.summary()
    assert np.array_equal(loaded.adjoint_flux, result.adjoint_flux)
    assert all(label in repr(loaded) for label in ("beta-effective", "generation time", "core/fuel"))


def test_the_generation_time_of_a_thin_slab_is_the_worth_of_a_1_over_v_absorber():
    def solve_slab(added_total):
        library = make_kinetics_library([1 + added_total], [[0.6]], [[0.5]], inverse_velocity=[1e-6])
        geometry = {
            "left": "vacuum",
            "right": "vacuum",
            "regions": [{"material": "core", "width": 0.5, "cells": 50}],
        }
        materials = {"core": {"composition": {"fuel": 1}}}
        return xsarchive.solve(library, make_problem(geometry, materials, spatial_scheme="diamond"))

    result, expected = solve_slab(0), 1e-6 * (1 / solve_slab(1e-3).k - 1 / solve_slab(-1e-3).k) / 2e-3
    assert result.generation_time == pytest.approx(expected, rel=2e-3)
    assert result.beta_effective is None
    assert "beta_effective needs delayed-neutron data for fuel" in result.notes


@pytest.mark.slow
def test_the_example_of_the_user_guide_runs(tmp_path, monkeypatch):
    page = (REPOSITORY / "docs" / "user-guide" / "rates-and-adjoints.md").read_text(encoding="utf-8")
    problem, program = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rates.toml").write_text(problem, encoding="utf-8")
    exec(program, names := {})
    assert 0 < names["conversion_ratio"] < 1 and names["worth_pcm"] < 0


def test_an_adjoint_that_is_not_defined_is_rejected():
    responses = {name: {"material": "core"} for name in "ab"}
    with pytest.raises(InputError, match="names a response, which needs a source"):
        make_problem(make_geometry("slab"), responses=responses, adjoint="a")
    geometry = make_geometry("slab") | {"inflow": {"right": 1.0}}
    with pytest.raises(InputError, match="the responses are a, b"):
        make_problem(geometry, responses=responses)
    with pytest.raises(InputError, match="adjoint must be true, false or the name"):
        make_problem(geometry, adjoint=1)
    problem = make_problem(geometry, responses=responses, adjoint="b")
    assert problem.get_adjoint_response() == "b"


@pytest.mark.parametrize("model", ["djinn", "ae-djinn"])
def test_a_neural_archive_has_entry_rates_but_no_adjoint(model):
    store = xsarchive.open(VERSION_1_FIXTURES / f"{model}.djx")
    problem = Problem.from_file(VERSION_1_FIXTURES / f"{model}.toml")
    with pytest.raises(InputError, match=f"networks of this {model} archive are not linear"):
        xsarchive.solve(store, replace(problem, solver=replace(problem.solver, adjoint=True)))
    result = xsarchive.solve(store, problem, allow_untrusted=True)
    rates = result.entry_reaction_rates.values()
    assert sum(np.sum(entry.get("nu_fission", 0)) for entry in rates) == pytest.approx(1, rel=1e-5)
    assert sum(entry["nu_scatter"].sum() for entry in rates) == pytest.approx(
        (result.scatter_rate * result.volumes).sum(), rel=1e-5
    )
