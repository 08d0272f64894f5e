"""Solves from other codes' sample files, including their edge cases."""

from dataclasses import replace

import numpy as np
import pytest

import xsarchive
from helpers.support import get_shared_path
from tools.support.random_library import make_random_library
from xsarchive_formats.data.library import Entry, Library
from xsarchive_formats.readers.merge import read_libraries, read_library


def make_problem(*layers, kind="slab", left="reflective", right="reflective", source=None, **solver):
    """Each layer is an entry's name, a width and a number of cells."""
    regions = [dict(zip(("material", "width", "cells"), layer, strict=True)) for layer in layers]
    materials = {name: {"composition": {name: 1}} for name, _, _ in layers if name != "void"}
    if source is not None:
        regions[0]["source"] = source
    geometry = {"kind": kind, "left": left, "right": right, "regions": regions}
    return {"materials": materials, "geometry": geometry, "solver": solver}


def read_sample(name):
    """The reference values are OpenSn's, which keeps the scattering rows of an OpenMC file as stored."""
    return read_library(get_shared_path(f"formats/{name}"), scatter_normalisation="stored")


@pytest.mark.parametrize("model", ["library", "lossless", "bounded"])
@pytest.mark.parametrize(
    ("name", "k"),
    [
        ("openmc/u235_172g.h5", 2.2800213),  # 89 groups with no total; 2.29699 if (n,2n) counted twice
        ("openmc/uo2_172g.h5", 1.5029618),
        ("opensn/simple_5g_upscatter_fissile.xs", 0.647082071109),
    ],
)
def test_infinite_media_give_opensns_k(tmp_path, name, k, model):
    source = library = read_sample(name)
    if model != "library":
        xsarchive.convert(library, source := tmp_path / "a.djx", model=model)
    result = xsarchive.solve(source, make_problem((*library.entries, 1, 2)))
    assert result.k == pytest.approx(k, abs=1e-4 if model == "bounded" else 5e-6)


def test_delayed_slabs_give_their_stated_k():
    vacuum_boundaries = {"left": "vacuum", "right": "vacuum"}
    slab = make_problem(("fuel", 4, 40), ("water", 8, 80), angles=8, **vacuum_boundaries)
    assert xsarchive.solve(read_sample("openmc/slab_delayed_2g.h5"), slab).k == pytest.approx(
        0.35819387, abs=1e-5
    )
    slab = make_problem(("simple_fissile", 100, 1000), angles=32, **vacuum_boundaries)
    assert xsarchive.solve(read_sample("opensn/simple_fissile.xs"), slab).k == pytest.approx(
        0.99954, abs=1e-5
    )


def test_heu_met_fast_003_is_within_one_percent():
    library = read_libraries(
        [get_shared_path(f"formats/openmc/{name}_70g.h5") for name in ("oralloy", "tuballoy")]
    )
    layers = ("Oralloy", 6.782, 30), ("Tuballoy", 5.08, 24)
    result = xsarchive.solve(
        library, make_problem(*layers, kind="sphere", right="vacuum", angles=16, legendre_order=3)
    )
    assert result.k == pytest.approx(1.00165, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "openmc/c5g7_pincell_7g.h5",
        "opensn/c5g7/XS_water.xs",
        "isotxs/mc2_50nuc_33g.isotxs",
        "gendf/pu238_69g_thermal.gendf",
        "matxs/h1_175n_42g.matxs.gz",
    ],
)
def test_a_fast_source_slows_down(name):
    """A transposed matrix keeps every sum, but would not scatter the neutrons to lower energies."""
    library = read_sample(name)
    data = replace(library.read(next(iter(library.entries))).select_column(0), nu_fission=None, chi=None)
    data = replace(data, total=1.1 * data.total, extras={})
    source = np.eye(library.groups)[1]
    medium = Library(library.groups, None, [Entry.from_states("m", [data])])
    flux = xsarchive.solve(medium, make_problem(("m", 1, 1), source=source.tolist())).flux[0]
    assert flux[0] < 1e-12 * flux[1]
    assert flux[2:7].min() > 0
    np.testing.assert_allclose(
        flux, np.linalg.solve(np.diag(data.total) - data.scatter[0].T, source), rtol=1e-4, atol=1e-9
    )


def test_a_void_gap_in_a_slab_changes_nothing():
    library, layers = (
        read_sample("openmc/slab_delayed_2g.h5"),
        [("fuel", 4, 40), ("void", 3, 5), ("water", 8, 80)],
    )
    with_gap, without_gap = (
        xsarchive.solve(library, make_problem(*selected_layers, right="vacuum"))
        for selected_layers in (layers, layers[::2])
    )
    assert with_gap.k == pytest.approx(without_gap.k, abs=1e-6)


def test_a_p7_library_solves_at_p1_and_reports_the_order():
    library, layer = read_sample("openmc/oralloy_30g.h5"), ("Oralloy", 3, 30)
    result = xsarchive.solve(library, make_problem(layer, right="vacuum", legendre_order=1))
    assert (library.entries["Oralloy"].order, result.summary()["legendre_order"]) == (7, 1)
    assert result.k == pytest.approx(
        xsarchive.solve(library.truncate_moments(1), make_problem(layer, right="vacuum")).k
    )


@pytest.mark.parametrize("model", ["lossless", "bounded"])
def test_a_transport_corrected_library_converges(tmp_path, model):
    fuel = make_random_library(order=0).read("fuel")
    correction = 1.2 * np.diag(fuel.scatter[0])
    corrected = replace(fuel, total=fuel.total - correction, scatter=fuel.scatter - np.diag(correction))
    xsarchive.convert(
        Library(6, None, [Entry.from_states("fuel", [corrected])]), tmp_path / "a.djx", model=model
    )
    # The correction cancels in an infinite medium.
    k = abs(
        np.linalg.eigvals(np.linalg.solve(np.diag(fuel.total) - fuel.scatter[0].T, fuel.nu_fission.T))
    ).max()
    assert xsarchive.solve(tmp_path / "a.djx", make_problem(("fuel", 1, 4))).k == pytest.approx(k, abs=1e-4)
    assert xsarchive.solve(tmp_path / "a.djx", make_problem(("fuel", 9, 30), right="vacuum")).converged
