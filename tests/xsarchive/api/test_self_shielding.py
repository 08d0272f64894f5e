"""Solves, exports and studies on self-shielding tables, against explicit subgroups and published values."""

import gzip
import json
import re

import numpy as np
import pytest

import xsarchive
from helpers.resonance_library import average_subgroups, build_subgroup_library, build_table_library
from helpers.support import NJOY_FIXTURES, get_shared_path
from tools.support import library_files as files
from xsarchive_formats.errors import InputError, UntrustedError
from xsarchive_formats.readers.merge import read_libraries

pytestmark = pytest.mark.slow

TABLES, SUBGROUPS = build_table_library(), build_subgroup_library()
MATERIALS = {
    "fuel": {"absorber": 0.022, "moderator": 0.005},
    "twin": {"absorber": 0.022, "moderator": 0.005},
    "water": {"moderator": 0.06},
    "solution": {"absorber": 0.01, "moderator": 0.04},
    "steel": {"fuel": 0.002, "iron": 0.04},
}


def build_problem(*layers, kind="slab", right="reflective", materials=MATERIALS, **solver):
    regions = [{"material": name, "width": width} for name, width in layers]
    return {
        "materials": {name: {"composition": materials[name]} for name, _ in layers},
        "geometry": {"kind": kind, "left": "reflective", "right": right, "regions": regions},
        "solver": solver,
    }


def build_pin_cell(**solver):
    geometry = dict.fromkeys(("left", "right", "bottom", "top"), "reflective") | {
        "kind": "xy",
        "map": "p",
        "legend": {"p": {"radii": [0.4], "materials": ["fuel", "water"]}},
        **{axis: {"width": 1.26, "cells": 2} for axis in ("columns", "rows")},
    }
    return build_problem(("fuel", 1), ("water", 1), **solver) | {"geometry": geometry}


PLATES = build_problem(("fuel", 0.2), ("water", 0.4))


@pytest.mark.parametrize(
    "problem",
    [
        PLATES,
        build_problem(("fuel", 0.4), ("water", 0.3), kind="cylinder"),
        build_problem(("fuel", 0.5), ("water", 0.3), kind="sphere"),
        build_problem(("fuel", 0.05), ("water", 0.5), ("fuel", 0.5)),
        build_pin_cell(),
    ],
    ids=["slab", "cylinder", "sphere", "unequal plates", "xy"],
)
def test_geometry_shielding_matches_explicit_subgroups(problem):
    expected = xsarchive.solve(SUBGROUPS, problem).k
    errors = {
        method: xsarchive.solve(TABLES, problem | {"solver": {"self_shielding": method}}).k - expected
        for method in ("mixture", "none")
    }
    # One group holds the whole resonance, which is the worst case for Tone's method.
    assert abs(xsarchive.solve(TABLES, problem).k - expected) < 0.012 * abs(errors["none"])
    assert errors["mixture"] > 0.03
    assert errors["none"] < -0.3


@pytest.mark.parametrize("problem", [PLATES, build_pin_cell()], ids=["slab", "xy"])
def test_sigma_zero_satisfies_tones_equation_in_the_transport_solver(problem):
    sigma_zero = xsarchive.solve(TABLES, problem).sigma_zero["fuel/absorber"][0]
    store = xsarchive.open(TABLES)
    total = store.material({"absorber": 1}, sigma_zero={"absorber": sigma_zero}).total[0]
    pure_absorber = xsarchive.Library.from_arrays(["unit"], [[1.0]], [[[[0.0]]]])
    materials = {
        "fuel": {"composition": {"unit": float(0.022 * total + 0.1)}, "source": 0.022},
        "water": {"composition": {"unit": 1.2}},
    }
    uncollided = problem | {"materials": materials, "solver": {"flux_accuracy": 5e-4}}
    flux = xsarchive.solve(pure_absorber, uncollided).region_flux[0, 0]
    assert sigma_zero == pytest.approx(1 / flux - total, rel=0.01)


def test_infinite_medium_matches_explicit_subgroups():
    problem = build_problem(("solution", 1))
    result = xsarchive.solve(TABLES, problem)
    assert result.k == pytest.approx(xsarchive.solve(SUBGROUPS, problem).k, abs=2e-4)
    np.testing.assert_allclose(result.sigma_zero["solution/absorber"], [80, 41.2], 1e-6)


def test_leakage_through_a_resonance_window_is_close_to_explicit_subgroups():
    problem = build_problem(("steel", 80), kind="sphere", right="vacuum")
    expected = xsarchive.solve(SUBGROUPS, problem).k
    unshielded = xsarchive.solve(TABLES, problem | {"solver": {"self_shielding": "none"}}).k
    assert abs(xsarchive.solve(TABLES, problem).k - expected) < 0.1 * (unshielded - expected)


def test_each_region_has_its_own_sigma_zero():
    same, named = (
        xsarchive.solve(TABLES, build_problem(("fuel", 0.05), ("water", 0.5), (name, 0.5)))
        for name in ("fuel", "twin")
    )
    thin, thick = named.sigma_zero["fuel/absorber"], named.sigma_zero["twin/absorber"]
    assert thin[0] > 2 * thick[0]
    assert same.k == pytest.approx(named.k, abs=1e-6)
    assert list(same.sigma_zero) == ["fuel/absorber"]
    np.testing.assert_allclose(same.sigma_zero["fuel/absorber"], (thin + 10 * thick) / 11, 1e-6)


def test_thin_foil_in_a_beam_is_dilute():
    problem = build_problem(("fuel", 1e-6), right="vacuum")
    problem["geometry"]["inflow"] = {"right": [1, 0]}
    result = xsarchive.solve(TABLES, problem)
    cross_section = result.reaction_rates["absorption"].mean() / result.region_flux[0, 0]
    assert cross_section == pytest.approx(0.022 * average_subgroups("absorber", 1e10)[1], 0.01)


def test_sigma_zero_is_saved_and_printed(tmp_path):
    result = xsarchive.solve(TABLES, PLATES)
    result.save(tmp_path / "result.npz")
    for stored in (xsarchive.Result.load(tmp_path / "result.npz").sigma_zero, result.summary()["sigma_zero"]):
        np.testing.assert_array_equal(stored["fuel/absorber"], result.sigma_zero["fuel/absorber"])
    unshielded = xsarchive.solve(TABLES, PLATES | {"solver": {"self_shielding": "none"}})
    assert not unshielded.sigma_zero
    assert any("infinite dilution" in note for note in unshielded.notes)
    with pytest.raises(InputError, match="self_shielding"):
        xsarchive.solve(TABLES, PLATES | {"solver": {"self_shielding": "tone"}})


@pytest.mark.parametrize(("sigma_zeros", "side"), [((1e10, 1e4, 1000), "below"), ((10, 3, 1), "above")])
def test_sigma_zero_outside_the_table_is_refused_where_it_matters(sigma_zeros, side):
    library = build_table_library(sigma_zeros)
    with pytest.raises(UntrustedError, match=f"fuel/absorber reaches a sigma-zero of .* {side} its table"):
        xsarchive.solve(library, PLATES)
    assert not xsarchive.solve(library, PLATES, allow_untrusted=True).trusted


def test_sigma_zero_below_the_table_is_noted_where_it_does_not_matter():
    problem = build_problem(("solution", 1), materials={"solution": MATERIALS["solution"] | {"iron": 0.01}})
    result = xsarchive.solve(build_table_library((1e10, 1e4, 1000, 300, 80)), problem)
    assert result.trusted
    assert not any("reaches" in note for note in result.notes)
    problem = build_problem(("solution", 1), materials={"solution": {"fuel": 0.01, "iron": 0.01}})
    result = xsarchive.solve(build_table_library((1e10, 1e4, 1000, 300, 80)), problem)
    assert result.trusted
    assert any("solution/iron reaches a sigma-zero of 6.5 barns" in note for note in result.notes)


@pytest.mark.parametrize("model", ["bounded", "lossless"])
def test_archives_solve_verify_and_sweep_like_their_library(tmp_path, model):
    archive = tmp_path / "tables.djx"
    xsarchive.convert(TABLES, archive, model=model)
    expected = [
        xsarchive.solve(TABLES, build_problem(("fuel", width), ("water", 0.4))).k for width in (0.1, 0.2)
    ]
    assert xsarchive.solve(archive, PLATES).k == pytest.approx(expected[1], abs=2e-4)
    assert xsarchive.verify(archive, against=TABLES, problems=[PLATES]).passed
    study = xsarchive.sweep(archive, PLATES, tmp_path / "study.zarr", vary={"fuel.width": [0.1, 0.2]}, jobs=1)
    np.testing.assert_allclose(np.ravel(study.k), expected, atol=4e-4)


@pytest.mark.slow
def test_a_neural_archive_keeps_the_tables(tmp_path):
    archive = tmp_path / "neural.djx"
    options = {"variations": 4, "steps": 20, "samples": 128, "jobs": 1}
    xsarchive.convert(TABLES, archive, model="djinn", train_on=[PLATES], **options)
    for problem in (PLATES, build_problem(("fuel", 0.1), ("water", 0.4))):
        assert xsarchive.solve(archive, problem).k == pytest.approx(
            xsarchive.solve(TABLES, problem).k, abs=25e-5
        )
    assert xsarchive.verify(archive, against=TABLES).passed


@pytest.mark.parametrize("problem", [PLATES, build_problem(("steel", 80), kind="sphere", right="vacuum")])
def test_exported_materials_solve_like_the_tables(tmp_path, problem):
    export = xsarchive.export(TABLES, tmp_path / "materials.npz", problem=problem)
    assert any("self-shielded in the problem's geometry" in note for note in export.notes)
    macroscopic = problem | {"materials": {name: {"composition": {name: 1}} for name in problem["materials"]}}
    actual = xsarchive.solve(tmp_path / "materials.npz", macroscopic).k
    assert actual == pytest.approx(xsarchive.solve(TABLES, problem).k, abs=1e-6)


def test_exports_without_a_geometry_state_their_sigma_zero(tmp_path):
    export = xsarchive.export(TABLES, tmp_path / "bare.npz")
    assert any(note.startswith("absorber, iron: written at a sigma-zero of 1e+10") for note in export.notes)
    assert any("infinite dilution" in note for note in xsarchive.solve(tmp_path / "bare.npz", PLATES).notes)
    export = xsarchive.export(TABLES, tmp_path / "mix.npz", composition={"absorber": 1, "moderator": 5})
    assert "mix: self-shielded as an infinite mixture" in export.notes
    for name, entry, sigma_zero in (("bare", "absorber", 1e10), ("mix", "mix", 100)):
        absorption = xsarchive.read_library(tmp_path / f"{name}.npz").read(entry).extras["absorption"]
        assert absorption[0] == pytest.approx(average_subgroups("absorber", sigma_zero)[1])


def test_onnx_exports_are_shielded_like_libraries(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    in_plates = xsarchive.solve(TABLES, PLATES).sigma_zero["fuel/absorber"]
    for name, options, composition, sigma_zero in (
        ("fuel", {"problem": PLATES}, MATERIALS["fuel"], in_plates),
        ("absorber", {}, {"absorber": 1}, np.inf),
    ):
        xsarchive.export(TABLES, tmp_path / f"{name}.onnx", select=[name], **options)
        session = onnxruntime.InferenceSession(tmp_path / f"{name}.onnx")
        total, source = session.run(["total", "scatter_source"], {"flux": np.eye(2, dtype=np.float32)})
        material = xsarchive.open(TABLES).material(composition, sigma_zero={"absorber": sigma_zero})
        np.testing.assert_allclose(total, material.total, 1e-6)
        np.testing.assert_allclose(source, material.scatter_source(np.eye(2)), 1e-5)


IRON_TAPES = [NJOY_FIXTURES / f"{name}.gendf.gz" for name in ("fe56_30g_2sig0", "u235_30g")]
IRON_SLAB = {
    "materials": {"core": {"composition": {"U235": 0.048}}, "iron": {"composition": {"Fe56": 0.085}}},
    "geometry": {
        "left": "reflective",
        "right": "vacuum",
        "regions": [
            {"material": "core", "width": 1.3, "cells": 20},
            {"material": "iron", "width": 20, "cells": 80},
        ],
    },
    "solver": {"angles": 8, "legendre_order": 1, "spatial_scheme": "diamond"},
}


def test_selected_column_has_the_consistent_p_diagonal(tmp_path):
    library = read_libraries(IRON_TAPES, sigma_zero={"Fe56": 1}, accept_defects=["no-delayed-neutrons"])
    xsarchive.convert(library, tmp_path / "iron.djx")
    xsarchive.export(library, tmp_path / "iron.npz")
    for source in (library, tmp_path / "iron.djx", tmp_path / "iron.npz"):
        assert xsarchive.solve(source, IRON_SLAB).k == pytest.approx(1.1204, abs=1e-4)


def test_k_without_delayed_neutrons_is_refused_from_an_archive(tmp_path):
    xsarchive.convert(IRON_TAPES, tmp_path / "iron.djx", sigma_zero={"Fe56": 1})
    with pytest.raises(
        UntrustedError, match=r"missing from U235.*MT455.*--accept-defect no-delayed-neutrons"
    ):
        xsarchive.solve(tmp_path / "iron.djx", IRON_SLAB)


def test_missing_physics_of_a_minor_nuclide_is_only_noted(tmp_path):
    complete = files.SECTIONS | {(3, 455): files.NU_DELAYED}
    text = files.build_gendf_tape([(9228, 92235, 300, complete), (9437, 94239, 300, files.SECTIONS)])
    problem = build_problem(("m", 1), materials={"m": {"U235": 1, "Pu239": 0.005}})
    result = xsarchive.solve(files.write_file(tmp_path / "tape", text), problem)
    assert any(note.startswith("Pu239: it has neither a delayed nor a total nu") for note in result.notes)


def test_thermal_system_without_thermal_matrices_is_refused(tmp_path):
    text = gzip.decompress((NJOY_FIXTURES / "graphite_69g.gendf.gz").read_bytes()).decode()
    lines = [line for line in text.splitlines(keepends=True) if line[72:75] not in ("229", "230")]
    tape = files.write_file(tmp_path / "tape", "".join(lines))
    problem = build_problem(("m", 1), materials={"m": {"C0": 0.08}})
    problem["materials"]["m"]["source"] = np.eye(69)[2].tolist()
    with pytest.raises(UntrustedError, match="thermal scattering is missing from C0"):
        xsarchive.solve(tape, problem)
    assert xsarchive.solve(xsarchive.open(tape, thermal="none"), problem).trusted
    problem["geometry"]["right"] = "vacuum"  # the neutrons leak before they slow down
    assert xsarchive.solve(tape, problem).trusted


@pytest.fixture(scope="module")
def real_tables():
    names = ("U235", "U238", "O16", "H1", "Na23", "Fe56")
    paths = [get_shared_path(f"libraries/shielded-361/{name}.gendf.gz") for name in names]
    return xsarchive.open(read_libraries(paths))


@pytest.mark.parametrize(
    ("name", "limit"),
    [("infinite-hydride", 200), ("infinite-fast", 200), ("plates", 200), ("sphere-iron", 1400)],
)
def test_k_matches_continuous_energy(real_tables, name, limit):
    path = get_shared_path(f"shielded/{name}.toml")
    reference = json.loads(path.with_suffix(".json").read_text())
    assert abs(xsarchive.solve(real_tables, path).k - reference["k"]) < 1e-5 * limit + reference["k_sigma"]


REFLECTED = {"core": {"fuel": 0.04}, "iron": {"iron": 0.085}}


@pytest.mark.parametrize(
    ("kind", "radius", "thickness"), [("cylinder", 5, 20), ("sphere", 12, 15), ("slab", 25, 10)]
)
def test_the_error_from_a_resonant_reflector_is_estimated(kind, radius, thickness):
    problem = build_problem(
        ("core", radius), ("iron", thickness), kind=kind, right="vacuum", materials=REFLECTED
    )
    result = xsarchive.solve(TABLES, problem, allow_untrusted=True)
    deficit = 1e5 * (xsarchive.solve(SUBGROUPS, problem).k - result.k)
    estimate = re.search(
        r"iron/iron has deep minima.* about ([\d,]+) pcm", " ".join(result.doubts + result.notes)
    )
    assert deficit / 3 < float(estimate[1].replace(",", "")) < 3 * deficit
    assert result.trusted == (deficit < 2000)


def test_a_thin_resonant_cladding_is_accepted():
    problem = build_problem(("core", 9), ("iron", 0.1), kind="sphere", right="vacuum", materials=REFLECTED)
    assert xsarchive.solve(TABLES, problem).k == pytest.approx(
        xsarchive.solve(SUBGROUPS, problem).k, abs=2e-3
    )
