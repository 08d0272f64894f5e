"""The reported effect on k of interpolating in temperature."""

from dataclasses import replace

import numpy as np
import pytest

import xsarchive
from helpers.support import get_shared_path
from xsarchive_formats.data.library import CrossSections, Entry, Library


def solve_infinite_medium(stored, temperature):
    """Solve one group in which absorption is sqrt(T) / 100, so that k = 30 / sqrt(T)."""
    states = [
        CrossSections(np.array([0.5 + value**0.5 / 100]), np.full((1, 1, 1), 0.5), np.full((1, 1), 0.3))
        for value in stored
    ]
    regions = [{"material": "fuel", "width": 1.0, "cells": 1}]
    problem = {
        "materials": {"fuel": {"composition": {"fuel": 1.0}, "temperature": temperature}},
        "geometry": {"kind": "slab", "left": "reflective", "right": "reflective", "regions": regions},
    }
    return xsarchive.solve(Library(1, None, [Entry.from_states("fuel", states, stored)]), problem)


def test_two_temperatures_report_their_interval_and_its_effect():
    result = solve_infinite_medium((400, 1600), 900)
    assert result.k == pytest.approx(0.3 / (0.2 + 0.2 * 5 / 12), abs=1e-6)
    assert result.interpolation_error == pytest.approx(1e5 * (result.k - 1), abs=2)
    assert "fuel at 900 K: interpolated linearly between the stored 400 and 1600 K" in result.notes
    assert f"{result.interpolation_error:.0f} pcm" in repr(result)


def test_three_temperatures_are_exact_for_a_square_root():
    assert solve_infinite_medium((400, 1600, 3600), 900).k == pytest.approx(1, abs=1e-6)


def test_a_stored_temperature_reports_nothing():
    result = solve_infinite_medium((400, 900, 1600), 900)
    assert (result.interpolation_error, result.notes) == (None, ())


@pytest.mark.slow
def test_a_solution_sphere_at_an_omitted_temperature():
    library = xsarchive.read_library(get_shared_path("libraries/lwr-361.h5"), select=["H1", "O16", "U235"])
    composition = {"H1": 0.066, "O16": 0.033, "U235": 1.3e-4}
    problem = {
        "materials": {"core": {"composition": composition, "temperature": 600}},
        "geometry": {
            "kind": "sphere",
            "right": "vacuum",
            "regions": [{"material": "core", "width": 16, "cells": 12}],
        },
        "solver": {"angles": 4, "legendre_order": 1, "spatial_scheme": "diamond"},
    }

    def solve_from_states(*states):
        def select_states(info, read):
            temperatures = tuple(info.temperatures[state] for state in states)
            return Entry(replace(info, temperatures=temperatures), lambda index: read(states[index]))

        entries = [select_states(*library.get_entry(name)) for name in library.entries]
        return xsarchive.solve(library.with_entries(entries), problem)

    exact, linear, quadratic = solve_from_states(1), solve_from_states(0, 3), solve_from_states(0, 2, 3)
    assert 150 < 1e5 * (exact.k - linear.k) < linear.interpolation_error < 1000
    assert 1e5 * abs(quadratic.k - exact.k) < 20 < quadratic.interpolation_error
