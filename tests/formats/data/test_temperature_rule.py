import json
from dataclasses import replace
from math import sqrt

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import xsarchive
from helpers.support import get_shared_path
from tools.support.benchmarking import read_reference_problem
from xsarchive_formats.data.library import Entry
from xsarchive_formats.data.source import EntryInfo
from xsarchive_formats.data.states import compute_state_weights
from xsarchive_formats.errors import InputError

INFO = EntryInfo("U238", (293.6, 600.0, 1200.0), 0, False)


@pytest.mark.parametrize(
    ("temperature", "weights"),
    [(600, {1: 1}), (1200, {2: 1}), (293.2, {0: 1}), (1200.4, {2: 1})],
)
def test_a_stored_temperature_is_used_alone(temperature, weights):
    assert dict(compute_state_weights(INFO, temperature)) == weights


@pytest.mark.parametrize("stored", [(600.0, 1200.0), (599.0, 600.0, 1200.0)], ids=["two", "close neighbour"])
def test_weights_are_linear_without_a_usable_third_temperature(stored):
    weights = compute_state_weights(replace(INFO, temperatures=stored), 750)
    assert {stored[state]: weight for state, weight in weights} == pytest.approx({600: 0.75, 1200: 0.25})


def test_three_temperatures_reproduce_a_quadratic_in_the_square_root():
    def evaluate(temperature):
        return 3 - 0.2 * sqrt(temperature) + 0.01 * temperature

    weights = compute_state_weights(INFO, 750)
    assert sum(w * evaluate(INFO.temperatures[state]) for state, w in weights) == pytest.approx(evaluate(750))


@given(st.lists(st.integers(0, 3000), min_size=2, max_size=8, unique=True), st.floats(0, 1))
def test_weights_keep_the_mean_temperature_and_limit_the_growth_of_errors(temperatures, fraction):
    stored = np.sort(temperatures).astype(float)
    temperature = stored[0] + fraction * (stored[-1] - stored[0])
    states, weights = np.transpose(
        compute_state_weights(replace(INFO, temperatures=tuple(stored)), temperature)
    )
    assert weights.sum() == pytest.approx(1)
    assert weights @ stored[states.astype(int)] == pytest.approx(temperature, abs=1e-6)
    assert abs(weights).sum() <= 2.5 + 1e-12


@pytest.mark.parametrize("temperature", [None, 0, 293, 1201])
def test_temperature_outside_the_stored_range_is_rejected(temperature):
    with pytest.raises(InputError, match=r"U238 is stored at 293\.6, 600, 1200 K"):
        compute_state_weights(INFO, temperature)


@pytest.mark.slow
def test_interpolation_reproduces_k_at_an_omitted_temperature():
    library = xsarchive.read_library(get_shared_path("libraries/lwr-361.h5"))
    problem = get_shared_path("problems/lwr-361/hot-p3.toml")
    reference = json.loads(problem.with_suffix(".json").read_text())["k"]
    reduced_entries = [
        Entry(
            replace(info, temperatures=(296.0, 900.0)), lambda state, name=name: library.read(name, 2 * state)
        )
        for name, info in library.entries.items()
    ]
    assert xsarchive.solve(
        library.with_entries(reduced_entries), read_reference_problem(problem)
    ).k == pytest.approx(reference, abs=30e-5)
