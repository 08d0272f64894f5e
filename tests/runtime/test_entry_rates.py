"""Reaction rates by entry, responses and the scaling to a power."""

import pickle

import numpy as np
import pytest

import xsarchive
from helpers.published import make_store
from helpers.resonance_library import average_subgroups, build_table_library
from xsarchive_formats.data.library import CrossSections, Entry, Library
from xsarchive_formats.errors import InputError
from xsarchive_runtime.problem.problem import Problem
from xsarchive_runtime.results.result import Result

MATERIALS = {
    "core": {"composition": {"absorber": 0.02, "moderator": 0.005}},
    "water": {"composition": {"moderator": 0.03}},
}


def make_slab(layers, materials=MATERIALS, **keys):
    regions = [{"material": name, "width": width} for name, width in layers]
    return {
        "materials": materials,
        "geometry": {"left": "reflective", "right": "reflective", "regions": regions},
    } | keys


def make_heated_library(**extras):
    extras = {name: np.array([value]) for name, value in extras.items()}
    data = CrossSections(np.ones(1), np.full((1, 1, 1), 0.6), np.full((1, 1), 0.5), extras=extras)
    return Library(1, None, [Entry.from_states("lattice/U235", [data])])


def make_heated_problem(**keys):
    return make_slab([("core", 2.0)], {"core": {"composition": {"lattice/U235": 0.5}}}, **keys)


def test_rates_are_shielded_like_the_subgroups():
    result = xsarchive.solve(build_table_library(), make_slab([("core", 2.0)]))
    _, absorption, nu_fission, total = average_subgroups("absorber", 0.005 * 20 / 0.02)
    rates, path_length = result.entry_reaction_rates["core/absorber"], 0.02 * 2.0 * result.region_flux[0, 0]
    expected = np.array([absorption, nu_fission, total]) * path_length
    assert [rates[name][0] for name in ("absorption", "nu_fission", "total")] == pytest.approx(
        expected, rel=0.01
    )


def test_rates_of_differently_shielded_regions_sum_to_the_balance():
    problem = make_slab([("core", 0.1), ("water", 1.0), ("core", 2.0), ("void", 1.0)])
    result = xsarchive.solve(build_table_library(), problem)
    rates = result.entry_reaction_rates
    assert list(rates) == ["core/absorber", "core/moderator", "water/moderator"]
    assert rates["core/absorber"]["nu_fission"].sum() == pytest.approx(1, rel=1e-6)
    net_absorption = sum((entry["total"] - entry["nu_scatter"]).sum() for entry in rates.values())
    assert net_absorption == pytest.approx(1 / result.k, rel=1e-5)


@pytest.mark.parametrize(("keys", "energy"), [({}, 1.9e8), ({"energy_per_fission": 2e8}, 2e8)])
def test_a_power_scales_the_flux_and_every_rate(keys, energy, tmp_path):
    library = make_heated_library(
        fission=0.2, kappa_fission=0.2 * 1.9e8, mt17=0.01, atomic_weight_ratio=233.0
    )
    responses = {"fissions": {"material": "core", "reaction": "fission"}, "flux": {"material": "core"}}
    problem = make_heated_problem(power=100.0, responses=responses, **keys)
    result, fission_rate = xsarchive.solve(library, problem), 100 / (energy * 1.602176634e-19)
    assert result.responses == pytest.approx({"fissions": fission_rate, "flux": fission_rate / 0.1})
    assert result.flux == pytest.approx(fission_rate / 0.1 / 2.0)
    assert result.balance["absorption"] == pytest.approx(2 * fission_rate)
    assert xsarchive.solve(library, problem, start=result).iterations <= result.iterations

    result.save(tmp_path / "result.npz")
    for copy in (Result.load(tmp_path / "result.npz"), pickle.loads(pickle.dumps(result))):
        rates = copy.summary()["entry_reaction_rates"]["core/lattice/U235"]
        assert set(rates) == {"total", "nu_scatter", "nu_fission", "fission", "kappa_fission", "mt17"}
        assert rates["mt17"] == pytest.approx([fission_rate / 20])
        assert copy.responses == result.responses and "fissions" in repr(copy)
    assert Problem.from_dict(Problem.from_dict(problem).to_dict()).responses["flux"].material == "core"


def test_a_result_without_the_newer_fields_loads(tmp_path):
    xsarchive.solve(make_heated_library(), make_heated_problem()).save(tmp_path / "new.npz")
    with np.load(tmp_path / "new.npz") as file:
        np.savez(tmp_path / "old.npz", **{key: file[key] for key in file if not key.startswith("entry_")})
    result = Result.load(tmp_path / "old.npz")
    assert result.k == pytest.approx(1.25) and result.entry_reaction_rates == {} == result.sensitivities


def test_a_response_in_a_weak_group_is_held_to_the_flux_accuracy():
    store = make_store({"absorber": {"total": [0.1, 3.0], "scatter": [np.zeros((2, 2))]}})
    materials = {name: {"composition": {"absorber": 1}} for name in ("shield", "detector")}
    problem = make_slab([("shield", 10.0), ("detector", 5.0)], materials, solver={"flux_accuracy": 1e-3})
    problem["geometry"] |= {"left": "vacuum", "right": "vacuum", "inflow": {"left": 1.0}}
    problem["responses"] = {"slow": {"material": "detector", "weights": [0, 1]}}
    cosines, weights = np.polynomial.legendre.leggauss(400)
    cosines = (cosines + 1) / 2
    expected = (weights * cosines * (np.exp(-30 / cosines) - np.exp(-45 / cosines))).sum() / 3.0
    assert xsarchive.solve(store, problem).responses["slow"] == pytest.approx(expected, rel=1e-3, abs=0)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"power": 1.0}, "state energy_per_fission"),
        ({"power": 1.0, "energy_per_fission": 200}, "is in eV"),
        ({"power": 0}, "power must be a number above 0"),
        ({"energy_per_fission": 2e8}, "needs a power"),
        ({"responses": {"r": {"material": "clad"}}}, "response r: material must be one of core"),
        ({"responses": {"r": {"material": "core", "reaction": "n_p"}}}, "no reaction 'n_p'; it has total"),
        ({"responses": {"r": {"material": "core", "entry": "B10", "reaction": "total"}}}, "entry must be"),
        ({"responses": {"r": {"material": "core", "weights": [1, 2]}}}, "weights has 2 values"),
    ],
)
def test_invalid_powers_and_responses_are_rejected(keys, message):
    with pytest.raises(InputError, match=message):
        xsarchive.solve(make_heated_library(fission=0.2), make_heated_problem(**keys))
