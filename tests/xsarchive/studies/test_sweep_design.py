"""Parameters, grids, samples and the root search, without a solver."""

import math
import tomllib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.commands import SLAB
from xsarchive.studies.critical import CriticalitySearch
from xsarchive.studies.design import StudyDesign, ValueRange, order_by_proximity, parse_values
from xsarchive.studies.parameters import Parameter, build_varied_problem, find_parameters
from xsarchive_formats.data.source import EntryInfo
from xsarchive_formats.errors import ConvergenceError, InputError
from xsarchive_runtime.problem.problem import Problem

PROBLEM = Problem.from_dict(tomllib.loads(SLAB.replace("water = 0.2", "water = 0.2, steel = 0.3")))
ENTRIES = {name: EntryInfo(name, (300.0, 900.0), 0, False) for name in ("fuel", "water", "steel", "B.10")}


def vary_problem(values):
    return build_varied_problem(
        PROBLEM.to_dict(), find_parameters(list(values), PROBLEM, ENTRIES), list(values.values())
    )


def test_each_form_of_name_changes_its_own_number():
    problem = vary_problem(
        {"fuel.width": 7, "region2.width": 9, "water.Temperature": 600, "water.B.10": 0.5, "solver.angles": 6}
    )
    assert [region.width for region in problem.geometry.regions] == [7, 9]
    assert problem.materials["water"].temperature == 600 and problem.solver.angles == 6
    assert problem.materials["water"].composition == {"water": 1, "B.10": 0.5}
    assert problem.materials["fuel"] == PROBLEM.materials["fuel"]
    assert vary_problem({"materials.fuel.composition.steel": 2}) == vary_problem({"fuel.steel": 2})
    assert vary_problem({"geometry.regions.1.cells": 3}).geometry.regions[0].cells == 3


@given(st.floats(0, 1), st.floats(0.1, 10), st.booleans())
def test_a_fraction_keeps_its_sum_and_commutes_with_density(fraction, factor, density_first):
    values = [("fuel.fuel/fuel+water+steel", fraction), ("fuel.density", factor)]
    composition = vary_problem(dict(values[::-1] if density_first else values)).materials["fuel"].composition
    remainder = 1.5 * factor * (1 - fraction)
    assert composition == pytest.approx(
        {"fuel": 1.5 * factor * fraction, "water": 0.4 * remainder, "steel": 0.6 * remainder}
    )


@pytest.mark.parametrize("step", [1, -1])
def test_a_density_factor_scales_the_densities_that_other_parameters_set(step):
    values = [("fuel.density", 0.5), ("fuel.B.10", 0.04), ("fuel.steel", 0.8)]
    composition = vary_problem(dict(values[::step])).materials["fuel"].composition
    assert composition == {"fuel": 0.5, "water": 0.1, "steel": 0.4, "B.10": 0.02}


@pytest.mark.parametrize("name", ["fuel.temperature=water.temperature", "temperature", "Temperature"])
def test_linked_parameters_take_one_value(name):
    problem = vary_problem({name: 600, "fuel.density = water.density": 2})
    assert [mixture.temperature for mixture in problem.materials.values()] == [600, 600]
    assert [mixture.composition["water"] for mixture in problem.materials.values()] == [0.4, 2]


@pytest.mark.parametrize(
    ("names", "expected_message"),
    [
        (["core.width"], "materials in use are fuel, water"),
        (["region3.width"], "cannot vary"),
        (["fuel.U235"], "not width, temperature, density or an entry"),
        (["fuel.fuel/water"], "a part of a sum"),
        (["water.fuel/fuel+water"], "contains water, not 'fuel'"),
        (["fuel.width", "region1.width"], "same number"),
        (["fuel.water", "fuel.fuel/fuel+water"], "same number"),
        (["fuel.density", "water.density=fuel.density"], "same number"),
        (["temperature", "fuel.temperature"], "same number"),
        (["fuel.width=fuel.density"], "cannot link"),
        (["fuel.width=core.width"], "cannot vary 'core.width'"),
    ],
)
def test_unknown_and_conflicting_names_are_rejected(names, expected_message):
    with pytest.raises(InputError, match=expected_message):
        find_parameters(names, PROBLEM, ENTRIES)


def test_values_are_read_as_typed():
    assert parse_values("x", " 1, 2.5e0 ,3").tolist() == [1, 2.5, 3]
    assert parse_values("x", "1:2:11").tolist()[3] == 1.3
    assert parse_values("x", "1 : 100 : 3 : LOG").tolist() == [1, 10, 100]
    assert parse_values("x", "1:2") == ValueRange(1, 2)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "1,1",
        "1;2",
        "1,5:2,5:3",
        "1:2:0.1",
        "1:2:1",
        "1:1:3",
        "0:1:3:log",
        "1:inf:3",
        "1:log",
        "1:2:9999999999",
    ],
)
def test_ambiguous_values_are_rejected(text):
    with pytest.raises(InputError):
        parse_values("x", text)


@given(st.lists(st.integers(1, 12), max_size=3))
def test_batches_cover_a_grid_once(lengths):
    design = StudyDesign.from_grid([np.arange(length) + 0.5 for length in lengths])
    visits = np.zeros(lengths)
    for batch in design.iterate_batches():
        visits[batch] += 1
        cases = design.get_cases(batch)
        assert (cases - 0.5).tolist() == [
            list(index)
            for index in np.ndindex(*lengths)
            if all(
                axis_slice.start <= position < axis_slice.stop
                for position, axis_slice in zip(index, batch, strict=True)
            )
        ]
        assert sorted(order_by_proximity(cases)) == list(range(len(cases)))
    assert (visits == 1).all()


@given(st.integers(1, 300), st.integers(0, 2**32))
def test_a_sample_is_a_seeded_latin_hypercube(case_count, seed):
    choices = [ValueRange(2, 4), ValueRange(1, 100, logarithmic=True), np.array([5.0, 7.0])]
    linear, ratio, discrete = StudyDesign.from_sample(choices, case_count, seed).values
    for fractions in ((linear - 2) / 2, np.log10(ratio) / 2):
        assert sorted((fractions * case_count).astype(int)) == list(range(case_count))
    assert set(discrete) <= {5, 7} and abs((discrete == 5).sum() - case_count / 2) <= 0.5
    np.testing.assert_array_equal(StudyDesign.from_sample(choices, case_count, seed).values[0], linear)


def test_successive_cases_of_a_sample_are_neighbours():
    design = StudyDesign.from_sample([ValueRange(0, 1), ValueRange(0, 1)], 1000, 0)
    ordered_batches = [
        cases[order_by_proximity(cases)] for cases in map(design.get_cases, design.iterate_batches())
    ]
    assert (
        np.mean(
            [
                np.linalg.norm(np.diff(ordered_cases, axis=0), axis=1).mean()
                for ordered_cases in ordered_batches
            ]
        )
        < 0.05
    )  # 0.52 at random


@given(st.floats(0.01, 90), st.floats(0.3, 3), st.sampled_from([1, -1]))
def test_the_search_finds_the_root_of_a_saturating_k(root, steepness, sign):
    evaluated = []

    def compute_k(value):
        evaluated.append(value)
        return 1 + 0.8 * math.tanh(sign * steepness * math.log(value / root))

    actual = CriticalitySearch(Parameter("x", ()), 0.001, 100, 1, 1e-6).find_root(compute_k)
    assert actual == evaluated[-1] == pytest.approx(root, rel=1e-5)
    assert all(0.001 <= value <= 100 for value in evaluated)


def test_the_search_reports_a_bad_bracket_and_a_jump():
    search = CriticalitySearch(Parameter("x", ()), 0, 1, 1, 1e-6)
    with pytest.raises(ConvergenceError, match="do not bracket"):
        search.find_root(lambda value: 0.5 + 0.1 * value)
    with pytest.raises(ConvergenceError, match="jumps"):
        search.find_root(lambda value: 0.9 if value < 0.3 else 1.1)
