"""`diff` finds and locates a known change, and reports what it cannot compare."""

from dataclasses import replace

import numpy as np
import pytest

import xsarchive
from helpers.commands import run_command, run_expecting_error, run_json
from helpers.shielded_libraries import SIGMA_ZEROS, make_columns, make_shielded_library
from helpers.state_libraries import AXES, TEMPERATURES, make_state, make_state_library
from helpers.support import VERSION_1_FIXTURES
from tools.support.random_library import make_random_library
from xsarchive_formats.data.library import Entry, Library

pytestmark = pytest.mark.usefixtures("working_directory")


def change_state(library, name, state_index, change):
    """Return `library` with one state of the entry `name` replaced by `change(state)`."""
    info, read = library.get_entry(name)
    changed = Entry(info, lambda index: change(read(index)) if index == state_index else read(index))
    return library.with_entries(changed if n == name else library.get_entry(n) for n in library.entries)


def scale_element(data, index, factor):
    scatter = data.scatter.copy()
    scatter[index] *= factor
    return replace(data, scatter=scatter)


def test_archives_equal_their_library_and_each_other_within_their_bounds():
    library = make_random_library(groups=40)
    for name, tolerance in (("a.djx", 1e-2), ("b.djx", 1e-3)):
        xsarchive.convert(library, name, tolerance=tolerance)
        assert xsarchive.diff(library, name).equal and xsarchive.diff(name, library).equal
    assert "equal" in run_command("diff", "a.djx", "b.djx").stdout
    assert run_json("diff", "a.djx", "b.djx", "--tolerance", "1e-4", status=3)["changed"]
    assert run_json("diff", "a.djx", "a.djx", "--tolerance", "0")["values"] == []
    worst = max(row.relative_difference for row in xsarchive.diff(library, "a.djx").values)
    assert worst == pytest.approx(max(xsarchive.verify("a.djx", library).worst))


@pytest.mark.parametrize("seed", range(5))
def test_a_changed_element_is_located_by_entry_reaction_state_and_group(seed):
    library, rng = make_state_library(), np.random.default_rng(seed)
    state_index, factor = int(rng.integers(12)), rng.uniform(1.01, 2)
    changed = change_state(library, "fuel", state_index, lambda data: scale_element(data, (0, 0, 1), factor))
    difference = xsarchive.diff(library, changed)
    assert not difference.equal and difference.changed == ["fuel"]
    worst = difference.values[0]
    burnup, void, temperature = np.unravel_index(state_index, (3, 2, 2))
    expected_state = [AXES["burnup"][burnup], AXES["void"][void], TEMPERATURES[temperature]]
    assert list(worst.state.values()) == expected_state
    assert (worst.reaction, worst.group, worst.to_group) == ("scatter", 1, 2)
    assert worst.first == make_state(*expected_state).scatter[0, 0, 1]
    assert (worst.relative_difference, worst.second) == pytest.approx((factor - 1, factor * worst.first))
    assert "1 -> 2" in repr(difference)
    assert xsarchive.diff(library, changed, tolerance=1.0).equal
    assert xsarchive.diff(library, changed, select=["water"]).equal


def test_a_change_in_one_sigma_zero_column_is_located():
    columns = make_columns(8, [300.0])
    first = make_shielded_library([300.0], u=columns)
    columns[0][2][0].extras["delayed_nu_fission"][1, 4] *= 1.5
    (row,) = xsarchive.diff(first, make_shielded_library([300.0], u=columns)).values
    assert (row.reaction, row.family, row.group) == ("delayed_nu_fission", 2, 5)
    assert row.state == {"temperature": 300, "sigma_zero": SIGMA_ZEROS[2]}
    fewer = make_shielded_library([300.0], SIGMA_ZEROS[::3], u=make_columns(8, [300.0], SIGMA_ZEROS[::3]))
    difference = xsarchive.diff(first, fewer, tolerance=1e-9)
    assert "2 compared" in difference.mismatches[0].description
    assert not any(row.exceeds_limit for row in difference.values)


def test_different_grids_are_compared_at_their_common_states():
    points = [(void, burnup, 900.2) for void in AXES["void"] for burnup in (10.0, 40.0, 50.0)]
    states = [make_state(burnup, void, 900.0) for void, burnup, _ in points]
    states[4] = replace(states[4], total=states[4].total * 1.1)
    fuel = Entry.from_points("fuel", states, ["VOID", "burnup", "temperature"], points)
    library = make_state_library()
    difference = xsarchive.diff(library, library.with_entries([fuel]))
    assert difference.removed == ("water", "steel")
    assert [text.rpartition("; ")[2] for _, text in difference.mismatches] == ["2 compared", "1 compared"]
    (row,) = difference.values
    assert row.state == {"burnup": 40, "void": 0.6, "temperature": 900}


def test_missing_data_is_a_difference_unless_it_is_zero():
    library = make_random_library(groups=6)
    truncated = library.truncate_moments(0)
    assert "only the first has moments above P0" in repr(xsarchive.diff(library, truncated))
    fuel = truncated.read("fuel")
    padded = replace(fuel, scatter=np.pad(fuel.scatter, ((0, 2), (0, 0), (0, 0))))
    for data, expected in (
        (padded, None),
        (replace(fuel, nu_fission=None, chi=None), "only the first has nu_fission"),
        (replace(fuel, extras={**fuel.extras, "heating": np.ones(6)}), "only the second has heating"),
    ):
        other = library.with_entries([Entry.from_states("fuel", [data])])
        difference = xsarchive.diff(truncated, other, select=["fuel"])
        assert [text for _, text in difference.mismatches] == [expected] * bool(expected)
        assert difference.equal == (expected is None)


def test_different_group_structures_are_reported_with_status_3():
    xsarchive.convert(make_random_library(groups=7), "seven.djx")
    assert "6 and 7 groups" in run_command("diff", "library.npz", "seven.djx", status=3).stdout
    library = make_random_library(groups=6)
    shifted = Library(6, library.edges * 1.01, map(library.get_entry, library.entries))
    assert "edge 1 is" in repr(xsarchive.diff(library, shifted))
    assert "no entry is named" in run_expecting_error("diff", "library.npz", "seven.djx", "--select", "ice")
    assert "neither source" in run_expecting_error("diff", "seven.djx", "seven.djx", "--rename", "a=b")


def test_neural_archives_are_equal_only_with_the_same_networks():
    first, second = (VERSION_1_FIXTURES / name for name in ("ae-djinn.djx", "djinn.djx"))
    assert xsarchive.diff(first, first).equal
    difference = xsarchive.diff(first, second)
    assert not difference.equal and "networks are not the same" in repr(difference)
    assert not {row.reaction for row in difference.values} & {"scatter", "nu_fission"}
