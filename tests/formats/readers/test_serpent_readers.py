"""The readers of Serpent's _res.m and .coe files, on generated files and on other projects' files."""

import gzip
import json
import re

import numpy as np
import pytest

from helpers.support import get_shared_path
from tools.support import state_files as files
from tools.support.library_files import write_file
from xsarchive_formats.errors import InputError
from xsarchive_formats.readers.merge import read_library

RESULTS = files.build_serpent_results([("a", 0, 0, 1), ("b", 0, 0, 0), ("a", 5, 90, 2), ("b", 5, 90, 0)])
RUNS = [
    (f"fuel{fuel}K nom B_{boron}", burnup, fuel / 600 + boron + burnup)
    for boron in (2, 1)
    for fuel in (600, 900)
    for burnup in (0, 8)
]


def read_text(tmp_path, text):
    return read_library(write_file(tmp_path / "serpent.txt", text.encode()))


def get_scales(library, name):
    return [library.read(name, i).nu_fission[1] / 0.2 for i in range(library.entries[name].state_count)]


def get_axes(library):
    return {name: dict(info.axes) for name, info in library.entries.items()}


@pytest.mark.parametrize(
    "text",
    [RESULTS, "\ufeff" + RESULTS.replace("\n", "\r\n"), RESULTS.strip()],
    ids=["plain", "windows", "stripped"],
)
def test_results_give_each_universe_over_burnup(tmp_path, text):
    library = read_text(tmp_path, text)
    assert get_axes(library) == {"a": {"burnup": (0, 5)}, "b": {"burnup": (0, 5)}}
    assert get_scales(library, "a") == pytest.approx([1, 2])
    assert not library.entries["b"].fissile
    assert library.edges == pytest.approx([2e7, 0.625, 0])
    data = library.read("a")
    assert data.scatter[:2] == pytest.approx(files.SCATTER)
    assert data.extras["kappa_fission"] == pytest.approx(files.NU_FISSION / 2.5 * 2e8)
    assert data.extras["delayed_nu_fission"] == pytest.approx(np.outer(files.BETA, files.NU_FISSION))
    assert data.extras["decay_rate"] == pytest.approx(files.DECAY)


@pytest.mark.parametrize(
    ("days", "expected"), [(9, {"a": {"days": (1, 9)}}), (1, {"a/step0": {}, "a/step1": {}})]
)
def test_steps_of_equal_burnup_are_tabulated_over_time_or_kept_apart(tmp_path, days, expected):
    assert (
        get_axes(read_text(tmp_path, files.build_serpent_results([("a", 5, 1, 1), ("a", 5, days, 2)])))
        == expected
    )


@pytest.mark.parametrize("has_errors", [False, True])
def test_numbered_branches_define_a_grid(tmp_path, has_errors):
    library = read_text(tmp_path, files.build_serpent_branches(RUNS, has_errors).strip())
    info = library.entries["u"]
    assert info.axes == (("fuel", (600, 900)), ("B", (1, 2)), ("burnup", (0, 8)))
    points = [info.get_coordinates(index) for index in range(8)]
    assert get_scales(library, "u") == pytest.approx([p["fuel"] / 600 + p["B"] + p["burnup"] for p in points])
    assert library.read("u").scatter[:2] == pytest.approx(files.SCATTER)


@pytest.mark.parametrize(
    "branches",
    [
        ["nom", "B1000"],
        ["hot", "cold"],
        ["f1 r1", "f1 r2", "f2 r1"],
        ["rho7", "rho75", "rho8"],
        ["rho07", "rho1"],
        ["T1", "T1.0"],
        ["a1 a1", "a1 a2", "a2 a1", "a2 a2"],
    ],
)
def test_other_branches_are_separate_entries(tmp_path, branches):
    runs = [(branch, burnup, 1 + i) for i, branch in enumerate(branches) for burnup in (0, -30)]
    library = read_text(tmp_path, files.build_serpent_branches(runs))
    assert get_axes(library) == {"/".join(["u", *branch.split()]): {"days": (0, 30)} for branch in branches}
    assert [get_scales(library, name)[1] for name in library.entries] == pytest.approx(
        range(1, len(branches) + 1)
    )


@pytest.mark.parametrize(
    ("omitted", "code"),
    [
        (["INF_SP0"], "no-scatter-production"),
        (["INF_NSF"], "no-nu-fission"),
        (["INF_NSF", "INF_FISS"], "no-nu-fission"),
    ],
)
def test_missing_physics_is_a_defect(tmp_path, omitted, code):
    library = read_text(tmp_path, files.build_serpent_branches(RUNS, omitted=omitted))
    assert library.entries["u"].record.has_defect(code)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (files.build_serpent_branches(RUNS, omitted=["INF_TOT"]), "no INF_TOT"),
        (
            files.build_serpent_branches(RUNS, omitted=["INF_CHIT"]),
            "fuel600K nom B_1 burnup 0: it has no INF_CHIT",
        ),
        (files.build_serpent_branches(RUNS) * 2, "expected the end of the file after run 8"),
        (RESULTS.replace("5.00000000E-01 ", "", 1), r"line \d+: INF_TOT has 3 values, expected 4"),
        (RESULTS.replace("6.25000E-07", "1.00000E-06", 1), "different or invalid group structures"),
        (RESULTS.replace("GC_UNIVERSE_NAME", "TITLE"), "no group constants"),
        (files.build_serpent_results([("a", 0, 0, 1), ("b", 0, 0, 0), ("a", 5, 90, 2)]), "lacks universe b"),
    ],
    ids=range(7),
)
def test_invalid_files_are_refused_with_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_text(tmp_path, text)


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    [files.build_serpent_results([("a", 0, 0, 1), ("a", 5, 90, 2)]), files.build_serpent_branches(RUNS[:2])],
    ids=["results", "branches"],
)
def test_truncated_files_are_refused(tmp_path, text):
    line_ends = [match.end() for match in re.finditer("\n", text)]
    for length in {*range(0, len(text), 11), *line_ends, *range(len(text) - 20, len(text))}:
        # A results file that ends exactly after a burnup step is that of a shorter calculation.
        if text[length:].strip() and not text[length:].lstrip().startswith("% Increase"):
            with pytest.raises(InputError):
                read_text(tmp_path, text[:length])


def compute_k_infinity(data):
    return data.nu_fission @ np.linalg.solve((np.diag(data.total) - data.scatter[0]).T, data.chi)


def find_values(text, name, has_errors):
    rows = re.findall(rf"(?m)^{name} +(?:\(.*= \[|\d+)([^\]\n]*)", text)
    return [np.array(row.split(), float).reshape(-1, 1 + has_errors).T for row in rows]


def test_the_lattice_sample_matches_an_independent_reader_and_the_k_of_serpent():
    expected = json.loads(get_shared_path("formats/expected.json").read_text())["files"]["serpent/pwr_res.m"]
    path = get_shared_path("formats/serpent/pwr_res.m")
    library, serpent_k = read_library(path), find_values(path.read_text(), "INF_KINF", True)
    assert (library.groups, library.entries["0"].order) == (expected["groups"], expected["legendre_order"])
    assert get_axes(library) == {"0": {"burnup": tuple(s["burnup_MWd_per_kg"] for s in expected["steps"])}}
    for state, step in enumerate(expected["steps"]):
        data = library.read("0", state)
        assert data.total.tolist() == list(step["total"].values())
        assert data.scatter.sum(axis=(1, 2)) == pytest.approx(
            [step["p0_sum"], *step["higher_moment_sums"]], rel=1e-8
        )
        for element in step["elements"]:
            moments = data.scatter[:2, element["from_group"] - 1, element["to_group"] - 1]
            assert moments.tolist() == [element["p0"], element["p1"]]
        assert data.nu_fission.sum() == pytest.approx(step["nu_fission_sum"], rel=1e-8)
        assert compute_k_infinity(data) == pytest.approx(step["k_inf"], rel=1e-8)
        assert compute_k_infinity(data) == pytest.approx(serpent_k[state][0, 0], abs=1e-4)


@pytest.mark.parametrize(("name", "state_count"), [("godiva_res.m", 2), ("branches_75.coe.gz", 150)])
def test_samples_with_leakage_reproduce_the_k_of_serpent_in_its_own_spectrum(name, state_count):
    """INF_KINF of a universe that exchanges neutrons is production over absorption, weighted by INF_FLX."""
    path, is_results = get_shared_path(f"states/{name}"), name.endswith(".m")
    text = path.read_text() if is_results else gzip.decompress(path.read_bytes()).decode()
    library = read_library(path)
    if is_results:
        states = [library.read(entry) for entry in ("1/branch1", "1/branch2")]
    else:
        grid = {"fuel": tuple(range(15)), "rod": tuple(range(5)), "burnup": (0,)}
        assert get_axes(library) == {"2": grid, "3": grid}
        states = [
            library.read(entry, 5 * fuel + rod) for rod in range(5) for fuel in range(15) for entry in "23"
        ]
    columns = [find_values(text, key, is_results) for key in ("INF_TOT", "INF_FLX", "INF_KINF")]
    assert len(states) == state_count
    for data, total, flux, k in zip(states, *columns, strict=True):
        assert data.total.tolist() == total[0].tolist()
        ratio = data.get_production() @ flux[0] / ((data.total - data.scatter[0].sum(axis=1)) @ flux[0])
        assert ratio == pytest.approx(k[0, 0], rel=1e-4)
