"""State grids, and the interpolation weights on them."""

from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pytest

from xsarchive_formats import limits
from xsarchive_formats.data.axes import StateAxis, arrange_points, split_state
from xsarchive_formats.data.mixing import compute_entry_weights
from xsarchive_formats.data.source import EntryInfo
from xsarchive_formats.data.states import compute_state_weights
from xsarchive_formats.errors import InputError, LimitError

AXES = (StateAxis("burnup", (0.0, 10.0, 30.0)), StateAxis("Void", (-0.1, 0.7)), StateAxis("rod", (1.0,)))
INFO = EntryInfo("fuel", (300.0, 600.0, 900.0), 0, False, axes=AXES)


def evaluate_function(info, function, temperature, state):
    return sum(
        weight * function(*info.get_coordinates(index).values())
        for index, weight in compute_state_weights(info, temperature, state)
    )


def test_states_are_in_row_major_order_with_temperature_last():
    points = [tuple(INFO.get_coordinates(index).values()) for index in range(INFO.state_count)]
    assert points == list(product((0, 10, 30), (-0.1, 0.7), (1,), (300, 600, 900)))
    for index in range(INFO.state_count):
        assert compute_state_weights(INFO, *split_state(None, INFO.get_coordinates(index))) == [(index, 1.0)]


@pytest.mark.parametrize("seed", range(10))
def test_the_weights_match_an_independent_multilinear_interpolation(seed):
    rng = np.random.default_rng(seed)
    grids = [np.sort(rng.normal(size=rng.integers(2, 6))) for _ in range(rng.integers(1, 5))]
    axes = tuple(StateAxis(f"x{index}", tuple(grid)) for index, grid in enumerate(grids))
    table = rng.normal(size=[len(grid) for grid in grids])
    point = {name: rng.uniform(values[0], values[-1]) for name, values in axes}
    weights = compute_state_weights(EntryInfo("a", (), 0, False, axes=axes), None, point)
    expected = table
    for grid, coordinate in zip(grids, point.values(), strict=True):
        expected = np.apply_along_axis(partial(np.interp, coordinate, grid), 0, expected)
    assert sum(weight * table.flat[index] for index, weight in weights) == pytest.approx(expected, abs=1e-12)


def test_the_temperature_axis_keeps_its_quadratic_rule():
    def compute_value(burnup, void, rod, temperature):
        return (1 + burnup) * (2 - void) * (3 + temperature**0.5 + temperature)

    value = evaluate_function(INFO, compute_value, 450, {"BURNUP": 12, "void": 0.2})
    assert value == pytest.approx(compute_value(12, 0.2, 1, 450), rel=1e-13)


def test_the_rule_of_the_error_estimate_is_quadratic_on_other_axes():
    info = replace(INFO, has_alternative_weights=True)
    value = evaluate_function(info, lambda burnup, *_: burnup**2, 300, {"burnup": 4, "Void": 0})
    assert value == pytest.approx(16)


def test_a_grid_end_that_was_rounded_to_float32_still_matches():
    info = EntryInfo("a", (), 0, False, axes=(StateAxis("x", tuple(np.float32([0.1, 0.7]).tolist())),))
    assert [compute_state_weights(info, None, {"x": x}) for x in (0.1, 0.7)] == [[(0, 1.0)], [(1, 1.0)]]


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (None, "fuel is tabulated over burnup: 0, 10, 30; Void: -0.1, 0.7. .* with burnup and Void"),
        ({"burnup": 5}, "a state with Void"),
        ({"burnup": 30.001, "Void": 0}, "burnup = 30.001 lies outside"),
        ({"burnup": -1e-9, "Void": 0}, "burnup = -1e-09 lies outside"),
        ({"burnup": 5, "Void": 0, "rod": 0}, "rod = 0 lies outside"),
        ({"burnup": 5, "Void": 0, "boron": 0}, "boron, which is not an axis of fuel"),
    ],
)
def test_a_missing_unknown_or_outside_coordinate_is_refused_by_name(state, message):
    with pytest.raises(InputError, match=message):
        compute_entry_weights({"fuel": INFO}, {"fuel": 1}, 300, state)


@pytest.mark.parametrize(
    "state",
    [[1], {"x": "1"}, {"x": True}, {"x": np.nan}, {"x": 1, "X": 2}, {1: 1}, {"": 1}, {"Temperature": 301}],
)
def test_an_invalid_state_is_refused(state):
    with pytest.raises(InputError):
        split_state(300, state)


def test_points_in_any_order_are_arranged_on_their_grid():
    grid = arrange_points(["Temperature", "x"], [(600, 1), (300, 2), (300, 1), (600, 2)])
    assert grid == ((("x", (1, 2)),), (300, 600), [2, 0, 1, 3])
    with pytest.raises(InputError, match="x = 2, y = 4 is missing"):
        arrange_points(["x", "y"], [(1, 3), (1, 4), (2, 3)])
    with pytest.raises(InputError, match="x = 1 is given twice"):
        arrange_points(["x"], [(1,), (1,)])


def test_grids_beyond_the_limits_are_refused():
    def make_info(axis_count, value_count):
        values = tuple(map(float, range(value_count)))
        return replace(INFO, axes=tuple(StateAxis(f"x{index}", values) for index in range(axis_count)))

    with pytest.raises(LimitError, match="number of axes"):
        make_info(limits.MAX_AXES + 1, 1)
    with pytest.raises(LimitError, match="number of states"):
        make_info(4, 10)
