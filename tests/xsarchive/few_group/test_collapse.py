"""Few-group constants, against dense fine-group answers and the rates of the solve."""

import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import xsarchive
from helpers.commands import run_command, run_expecting_error, run_json
from helpers.shielded_libraries import make_columns, make_shielded_library
from helpers.support import REPOSITORY
from tools.support.random_library import make_random_library
from xsarchive.few_group.groups import find_coarse_groups
from xsarchive_formats.data.library import CrossSections, Entry, Library
from xsarchive_formats.data.record import MACROSCOPIC, MICROSCOPIC

pytestmark = pytest.mark.usefixtures("working_directory")
COLLAPSE = ("collapse", "library.npz", "slab.toml")
FINE_EDGES = np.array([2e7, 1e5, 4.0, 0.7, 0.5, 1e-3])


def make_problem(*regions, kind="slab", temperature=None, source=None, **materials):
    """Return a problem of `regions`, each (material, width), or an infinite medium of one material."""
    regions = regions or [(*materials, 1.0)]
    layout = xsarchive.Geometry(
        kind, "reflective", "reflective", [xsarchive.Region(*region) for region in regions]
    )
    mixtures = {
        name: xsarchive.Mixture(densities, temperature, source) for name, densities in materials.items()
    }
    return xsarchive.Problem(mixtures, layout)


def mix_dense(library, **densities):
    """Return the total, the scattering moments and the fission matrix of a mixture."""
    parts = [(density, library.read(name)) for name, density in densities.items()]
    return (
        sum(density * data.total for density, data in parts),
        sum(density * data.scatter for density, data in parts),
        sum(density * data.get_fission_matrix() for density, data in parts if data.nu_fission is not None),
    )


def solve_infinite_medium(total, scatter, fission, leakage=0):
    """Return k and the spectrum, with `leakage` as a further matrix of losses."""
    values, vectors = np.linalg.eig(np.linalg.solve(np.diag(total) - scatter[0].T + leakage, fission.T))
    return values.real.max(), abs(vectors[:, values.real.argmax()].real)


@pytest.mark.slow
@given(st.integers(0, 1000), st.sets(st.integers(1, 11), max_size=5))
def test_an_infinite_medium_keeps_its_k(seed, boundaries):
    library, densities = make_random_library(seed, groups=12, order=2, upscatter=4), {"fuel": 1, "water": 2}
    expected, _ = solve_infinite_medium(*mix_dense(library, **densities))
    group_counts = np.diff([0, *sorted(boundaries), 12])
    result = xsarchive.collapse(library, make_problem(core=densities), "few.djx", group_counts=group_counts)
    actual, _ = solve_infinite_medium(*mix_dense(xsarchive.Archive("few.djx").library(), core=1))
    assert [actual, result.k, result.few_group_k] == pytest.approx([expected] * 3, abs=1e-6)


def test_moments_are_weighted_by_the_flux_whatever_the_order_of_the_solve():
    library = make_random_library(order=3)
    total, scatter, fission = mix_dense(library, fuel=1, water=2)
    _, flux = solve_infinite_medium(total, scatter, fission)
    problem = replace(make_problem(core={"fuel": 1, "water": 2}), solver=xsarchive.Settings(legendre_order=0))
    data = xsarchive.collapse(library, problem, "few.djx", group_counts=[4, 2]).library.read("core")
    for row, rows in enumerate((slice(4), slice(4, 6))):
        for column, columns in enumerate((slice(4), slice(4, 6))):
            expected = scatter[:, rows, columns].sum(axis=2) @ flux[rows] / flux[rows].sum()
            np.testing.assert_allclose(data.scatter[:, row, column], expected, rtol=1e-5)
    truncated = xsarchive.collapse(library, problem, "p0.djx", group_counts=[4, 2], legendre_order=0)
    assert len(truncated.library.read("core").scatter) == 1
    np.testing.assert_allclose(truncated.library.read("core").extras["transport"], data.extras["transport"])


def test_the_transport_cross_section_gives_the_leakage_of_the_fine_p1_equations():
    library = make_random_library(groups=12)
    total, scatter, fission = mix_dense(library, fuel=1, water=2)
    _, flux = solve_infinite_medium(total, scatter, fission)
    current = flux / total / 3
    for _ in range(100):
        current = (flux / 3 + current @ scatter[1]) / total
    result = xsarchive.collapse(
        library, make_problem(m={"fuel": 1, "water": 2}), "few.djx", group_counts=[8, 4]
    )
    expected = [current[groups].sum() / flux[groups].sum() for groups in (slice(8), slice(8, 12))]
    np.testing.assert_allclose(1 / (3 * result.library.read("m").extras["transport"]), expected, rtol=1e-5)


def test_a_stated_transport_cross_section_is_averaged_harmonically_without_p1_data():
    scatter, extras = np.array([[[0.5, 0.25], [0, 0.75]]]), {"transport": np.array([0.5, 0.25])}
    data = CrossSections(np.ones(2), scatter, np.array([[0.2, 0], [0.4, 0]]), extras=extras)  # a flat flux
    library = Library(2, None, [Entry.from_states("fuel", [data])])
    result = xsarchive.collapse(library, make_problem(m={"fuel": 1}), "few.djx", group_counts=[2])
    assert result.library.read("m").extras["transport"] == pytest.approx([1 / 3], rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"homogenise": True}, {"by_entry": True}])
def test_a_pin_cell_keeps_its_shielded_reaction_rates(options):
    sigma_zeros = (1e10, 30.0, 1.0, 0.01)
    fuel, absorber = (make_columns(12, [300.0], sigma_zeros, fission=kind) for kind in ("matrix", None))
    library = make_shielded_library([300.0], sigma_zeros, fuel=fuel, absorber=absorber)
    regions = ("pin", 0.3, 6), ("void", 0.05, 1), ("coolant", 0.2, 4), ("pin", 0.1, 2)  # two zones of pin
    problem = make_problem(
        *regions, kind="cylinder", pin={"fuel": 1, "absorber": 0.5}, coolant={"absorber": 0.4}
    )
    problem = replace(problem, solver=xsarchive.Settings(angles=4, spatial_scheme="diamond"))
    fine = xsarchive.solve(library, problem)
    result = xsarchive.collapse(library, problem, "few.djx", group_counts=[8, 4], **options)
    archive = xsarchive.Archive("few.djx").library()
    assert "void" not in archive.entries
    for name, flux in result.flux.items():
        data = archive.read(name)
        vectors = {
            "total": data.total,
            "nu_scatter": data.scatter[0].sum(1),
            "nu_fission": data.get_production(),
        }
        vectors |= {key: data.extras.get(key, 0) for key in ("absorption", "capture", "fission")}
        parts = [
            rates
            for key, rates in fine.entry_reaction_rates.items()
            if name in (*key.split("/"), "homogenised")
        ]
        for reaction, values in vectors.items():
            expected = sum(rates.get(reaction, np.zeros(12)) for rates in parts)
            np.testing.assert_allclose(values * flux, [expected[:8].sum(), expected[8:].sum()], rtol=1e-5)
    if "homogenise" in options:
        assert solve_infinite_medium(*mix_dense(archive, homogenised=1))[0] == pytest.approx(fine.k, rel=1e-5)
        np.testing.assert_allclose(
            result.flux["homogenised"].sum(), fine.region_volumes @ fine.region_flux.sum(1)
        )


def make_delayed_library():
    """Return two fuels with different families, at temperatures that are interpolated quadratically."""
    base, entries = make_random_library().read("fuel"), []
    for seed, (name, decay) in enumerate({"first": [0.01, 0.3], "second": [0.3, 2.0]}.items()):
        rng = np.random.default_rng(seed)
        extras = {
            "delayed_nu_fission": rng.uniform(0.001, 0.01, (2, 6)) * base.get_production(),
            "chi_delayed": rng.dirichlet(np.ones(6), 2),
            "decay_rate": np.array(decay),
            "inverse_velocity": np.geomspace(1e-9, 1e-5, 6),
            ("n2n", "heating")[seed]: np.full(6, 0.01),
        }
        entries.append(Entry.from_states(name, [replace(base, extras=extras)] * 3, [300, 600, 900]))
    return Library(6, np.geomspace(2e7, 1e-3, 7), entries)


def test_delayed_data_speeds_and_reactions_are_collapsed():
    library, problem = make_delayed_library(), make_problem(m={"first": 1, "second": 2}, temperature=450)
    _, flux = solve_infinite_medium(*mix_dense(library, first=1))
    flux /= flux.sum()
    result = xsarchive.collapse(library, problem, "few.djx", group_counts=[2, 4])
    extras, first, second = (
        result.library.read("m").extras,
        *(library.read(n).extras for n in library.entries),
    )
    weights = result.flux["m"] / result.flux["m"].sum()
    rates = np.concatenate([first["delayed_nu_fission"], 2 * second["delayed_nu_fission"]]) @ flux
    fast_rates = rates * np.concatenate([first["chi_delayed"], second["chi_delayed"]])[:, :2].sum(axis=1)
    actual = extras["delayed_nu_fission"] @ weights
    np.testing.assert_allclose(extras["decay_rate"], [0.01, 0.3, 2.0])
    np.testing.assert_allclose(actual, np.add.reduceat(rates, [0, 1, 3]), rtol=1e-5)
    np.testing.assert_allclose(
        actual * extras["chi_delayed"][:, 0], np.add.reduceat(fast_rates, [0, 1, 3]), 1e-5
    )
    assert extras["inverse_velocity"] @ weights == pytest.approx(first["inverse_velocity"] @ flux, rel=1e-5)
    assert extras["n2n"] == pytest.approx([0.01, 0.01])
    assert "heating" not in extras and "m: omitted, as some of its entries lack them: heating" in result.notes
    assert result.library.entries["m"].temperatures == (450,)


def test_an_export_between_temperatures_keeps_the_delayed_production():
    library = make_delayed_library()
    xsarchive.export(library, "m.npz", composition={"first": 2}, temperature=450)
    actual = xsarchive.read_library("m.npz").read("m").extras["delayed_nu_fission"]
    np.testing.assert_allclose(actual, 2 * library.read("first").extras["delayed_nu_fission"])


def test_a_state_table_has_the_same_families_and_reactions_in_every_state():
    problem, vary = (
        make_problem(m={"second": 2}, temperature=300),
        {"m.first": [0, 1], "temperature": [300, 900]},
    )
    result = xsarchive.collapse(make_delayed_library(), problem, "few.djx", 1.0, vary=vary, jobs=1)
    assert result.library.entries["m"].temperatures == (300, 900)
    without, _, present, _ = (xsarchive.Archive("few.djx").library().read("m", i).extras for i in range(4))
    assert without.keys() == present.keys() and not without["n2n"].any() and "heating" not in without
    np.testing.assert_allclose(without["decay_rate"], present["decay_rate"])
    assert without["delayed_nu_fission"][without["decay_rate"].argmin()] == pytest.approx([0, 0])


def test_a_study_becomes_a_state_table_that_reproduces_each_case():
    library, problem = make_random_library(), make_problem(core={"fuel": 1, "water": 1})
    Path("cases.csv").write_text("core.water;core.width\n2,5;3\n0;1\n1;2\n")
    options = {"cases": "cases.csv", "vary": {"core.fuel": [2, 1]}, "homogenise": True, "name": "lattice"}
    result = xsarchive.collapse(library, problem, "few.djx", 0.625, jobs=1, **options)
    assert result.axes == [("core_water", (0, 1, 2.5)), ("core_fuel", (1, 2))]
    assert any("core.width is not an axis" in note for note in result.notes)
    assert result.provenance["cases_sha256"] == hashlib.sha256(Path("cases.csv").read_bytes()).hexdigest()
    for index in np.ndindex(3, 2):
        water, fuel = (axis.values[position] for axis, position in zip(result.axes, index, strict=True))
        expected, _ = solve_infinite_medium(*mix_dense(library, fuel=fuel, water=water))
        mixture = xsarchive.Mixture({"lattice": 1}, state={"core_water": water, "core_fuel": fuel})
        actual = xsarchive.solve("few.djx", replace(problem, materials={"core": mixture})).k
        assert [actual, result.k[index]] == pytest.approx([expected] * 2, abs=1e-6)


def test_a_criticality_search_gives_the_constants_of_the_critical_case():
    library, problem = make_random_library(), make_problem(core={"fuel": 1, "water": 1})
    result = xsarchive.collapse(library, problem, "few.djx", 1, critical=("core.water", 0, 20), jobs=1)
    for data in (mix_dense(library, fuel=1, water=result.critical), mix_dense(result.library, core=1)):
        assert solve_infinite_medium(*data)[0] == pytest.approx(1, abs=2e-6)


@pytest.mark.parametrize("by_entry", [False, True])
def test_the_notes_state_the_units_of_the_output(by_entry):
    library = make_random_library()
    fuel = library.get_entry("fuel")
    library = library.with_entries([fuel._replace(info=fuel.info.with_record(notes=(MICROSCOPIC,)))])
    result = xsarchive.collapse(library, make_problem(m={"fuel": 1}), "few.djx", 1, by_entry=by_entry)
    notes = " ".join(result.notes)
    assert (MICROSCOPIC in notes, MACROSCOPIC in notes) == (by_entry, not by_entry)


def test_groups_without_flux_get_equal_weights():
    library = make_random_library(upscatter=0)
    problem = make_problem(m={"water": 1}, source=[0, 0, 1, 0, 0, 0])
    result = xsarchive.collapse(library, problem, "few.djx", group_counts=[2, 4])
    assert result.library.read("m").total[0] == pytest.approx(library.read("water").total[:2].mean())
    assert np.isnan(result.k) and any("without flux: 1" in note for note in result.notes)


@pytest.mark.parametrize("output", ["few.h5", "few.npz", "few.xs", "few.isotxs"])
def test_every_library_format_keeps_k_and_the_provenance(output):
    problem = make_problem(core={"fuel": 1, "water": 2})
    expected, _ = solve_infinite_medium(*mix_dense(make_random_library(), fuel=1, water=2))
    result = xsarchive.collapse("library.npz", problem, output, [1e4, 1])
    exported = xsarchive.read_library(output)
    ((name, info),) = exported.entries.items()
    assert solve_infinite_medium(*mix_dense(exported, **{name: 1}))[0] == pytest.approx(expected, abs=2e-6)
    if output != "few.isotxs":  # which holds a single digest
        digests = {result.provenance[key] for key in ("source_sha256", "problem_sha256")}
        assert digests <= {origin.sha256 for origin in info.record.sources}


def test_the_command_reports_moved_edges_and_the_change_in_k():
    summary = run_json(*COLLAPSE, "--edges", 0.625, 1e4, "-o", "few.djx")
    np.testing.assert_allclose(summary["edges"], make_random_library().edges[[0, 2, 4, 6]])
    assert any(note.startswith("0.625 eV is not an edge") for note in summary["notes"])
    digest = hashlib.sha256(Path("slab.toml").read_bytes()).hexdigest()
    assert xsarchive.Archive("few.djx").provenance["collapse"]["problem_sha256"] == digest
    Path("few.toml").write_text(Path("slab.toml").read_text().replace(", water = 0.2", ""))
    solved = run_json("solve", "few.djx", "few.toml")
    assert summary["few_group_k"] == pytest.approx(solved["k"], abs=1e-6)
    assert any(note.startswith("0.625 eV is not an edge") for note in solved["notes"])
    report = run_command(*COLLAPSE, "--group-counts", "1,1,1,1,1,1", "-o", "few.djx").stdout
    assert "Difference, pcm +0 " in " ".join(report.split())
    assert run_json(*COLLAPSE, "--edges", 1, "--materials", "water", "-o", "few.djx")["entries"] == ["water"]


@pytest.mark.parametrize(
    ("edges", "expected", "note_count"),
    [
        ([0.625], [0, 3, 5], 1),
        ([0.59], [0, 4, 5], 1),
        ([0.5, 1e5], [0, 1, 4, 5], 0),
        ([0, 4, 2e7], [0, 2, 5], 0),
    ],
)
def test_an_edge_moves_to_the_nearest_in_lethargy(edges, expected, note_count):
    groups = find_coarse_groups(5, FINE_EDGES, edges, [])
    assert groups.boundaries.tolist() == expected and len(groups.notes) == note_count


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("", "either --edges or --group-counts"),
        ("--edges 0,625", "0 eV separates no groups"),
        ("--edges 100,000", "commas separate values"),
        ("--edges 1e9", "separates no groups"),
        ("--edges nan", "each of edges"),
        ("--edges 2 3", "are both nearest"),
        ("--group-counts 2 2", "sum to 4, but the source has 6"),
        ("--edges 1 --materials steel", "no material 'steel'"),
        ("--edges 1 --homogenise --by-entry", "not both"),
        ("--edges 1 --scatter-format tabular", "applies to format openmc"),
        ("--edges 1 -o few.xs", "few.xs holds one entry, not 2"),
        ("--edges 1 --cases cases.csv", "fuel_width = 2, fuel_water = 1 is missing"),
        ("--edges 1 --vary solver.angles=4,5 -j 1", "solver.angles = 5 has no usable result"),
    ],
)
def test_invalid_requests_name_their_cause_and_write_nothing(arguments, expected_message):
    Path("cases.csv").write_text("fuel.width,fuel.water\n1,0\n1,1\n2,0\n")
    assert expected_message in run_expecting_error(*COLLAPSE, "-o", "few.djx", *arguments.split())
    assert not Path("few.djx").exists()


def test_a_neural_archive_and_a_failed_case_are_refused():
    archive = REPOSITORY / "tests" / "fixtures" / "v1" / "djinn.djx"
    with pytest.raises(xsarchive.InputError, match="no matrices to collapse"):
        xsarchive.collapse(archive, archive.with_suffix(".toml"), "few.djx", 1)
    arguments = ("--edges", 1, "--critical", "fuel.width=0.1:0.2", "-j", 1, "-o", "few.djx")
    assert "do not bracket" in run_expecting_error(*COLLAPSE, *arguments, status=3)
