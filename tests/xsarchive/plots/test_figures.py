import json
import tomllib
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

import xsarchive
from helpers.commands import SLAB, run_command, run_expecting_error
from tools.support.random_library import make_random_library
from xsarchive import plots
from xsarchive_formats.data.library import CrossSections, Entry, Library

pytestmark = [pytest.mark.usefixtures("working_directory"), pytest.mark.filterwarnings("error")]


@pytest.fixture(scope="module")
def result():
    return xsarchive.solve(make_random_library(), tomllib.loads(SLAB))


def get_curves(panel):
    return {line.get_label(): line.get_ydata() for line in panel.lines}


def test_the_energy_ranges_add_up_to_the_total_flux(result):
    upper, lower = plots.flux(result).axes
    *ranges, total = get_curves(upper).values()
    np.testing.assert_allclose(sum(ranges), result.flux.sum(axis=1))
    np.testing.assert_allclose(total, result.flux.sum(axis=1))
    np.testing.assert_array_equal(get_curves(lower)["fission neutrons"], result.fission_production)
    assert lower.get_xlabel() == "x (cm)"
    np.testing.assert_array_equal(get_curves(plots.flux(result, [6]).axes[0])["group 6"], result.flux[:, 5])


def test_a_spectrum_is_per_unit_lethargy_and_its_error_in_percent(result):
    Path("reference.json").write_text(
        json.dumps({"k": result.k - 3e-5, "region_flux": (result.region_flux / 1.02).tolist()})
    )
    upper, lower = plots.spectrum(result, "reference.json", regions=[2]).axes
    values, edges, _ = upper.patches[0].get_data()
    assert values @ np.log(edges[:-1] / edges[1:]) == pytest.approx(result.region_flux[1].sum())
    np.testing.assert_allclose(lower.patches[0].get_data().values, 2)
    assert "+3.00 pcm" in lower.get_title("right") and lower.get_xscale() == "log"
    with pytest.raises(xsarchive.InputError, match="other energy groups"):
        plots.spectrum(result, replace(result, energy_edges=result.energy_edges * 2))


@pytest.mark.slow
def test_special_characters_and_unusual_group_edges_are_plotted(result):
    unusual_result = replace(
        result, region_names=(r"$\oops$", "_a\x1b"), energy_edges=np.append(result.energy_edges[:-1], 0)
    )
    assert plots.flux(unusual_result)._repr_png_().startswith(b"\x89PNG")
    plots.save(plots.spectrum(unusual_result), "zero.pdf")
    assert "Group" in plots.spectrum(replace(unusual_result, energy_edges=None)).axes[0].get_xlabel()


def test_x_y_is_drawn_as_maps_with_y_increasing_upwards():
    spans = {"width": 2.0, "cells": 2}
    geometry = dict.fromkeys(("left", "right", "top", "bottom"), "vacuum")
    geometry |= {
        "kind": "xy",
        "map": ["water water water", "fuel water water"],
        "columns": spans,
        "rows": spans,
    }
    xy_result = xsarchive.solve(make_random_library(), tomllib.loads(SLAB) | {"geometry": geometry})
    (panel,) = (panel for panel in plots.flux(xy_result).axes if panel.get_title() == "Fission neutrons")
    mesh = panel.collections[0]
    corners = mesh.get_coordinates()[1:, 1:][~mesh.get_array().mask]
    assert corners.max(axis=0).tolist() == [2, 2]


def test_an_operator_is_drawn_from_rows_to_columns_and_a_footprint_to_scale():
    library = make_random_library()
    np.testing.assert_allclose(
        plots.operator(library, "fuel", moment=1).axes[0].images[0].get_array().filled(0),
        abs(library.read("fuel").scatter[1]),
    )
    xsarchive.convert(library, "a.djx")
    on_disk = plots.footprint("a.djx").axes[1].containers[0]
    assert sum(bar.get_width() for bar in on_disk) == Path("a.djx").stat().st_size


@pytest.mark.slow
def test_a_sweep_is_drawn_as_curves_a_map_or_scatter_plots():
    def run_study(name, vary, **options):
        return xsarchive.sweep("library.npz", "slab.toml", f"{name}.zarr", vary, jobs=1, **options)

    lines = run_study("lines", {"fuel.water": [0, 1], "fuel.width": [3, 1, 2]})
    panel = plots.sweep(lines).axes[0]
    assert panel.get_xlabel() == "fuel.width (cm)"
    np.testing.assert_array_equal(get_curves(panel)["1"], lines.k[1, [1, 2, 0]])

    grid = run_study("map", {"fuel.water": "0:1:7", "fuel.width": "1:3:7"})
    assert plots.sweep(grid).axes[1].get_ylabel() == "k"
    sample = run_study(
        "sample", {"fuel.water": "0:1", "fuel.width": "1:3", "water.density": "1:2"}, samples=4
    )
    assert [len(panel.collections[0].get_offsets()) for panel in plots.sweep(sample, "leakage").axes] == [
        4
    ] * 3


@pytest.mark.slow
@pytest.mark.parametrize("is_table", [False, True])
def test_a_grid_of_three_parameters_is_drawn_as_coloured_curves_in_panels(is_table):
    axes = {"water.density": [1, 2], "fuel.water": [0, 2e-5, 1e-5], "fuel.width": [3, 1]}
    columns = dict(
        zip(axes, (grid.ravel() for grid in np.meshgrid(*axes.values(), indexing="ij")), strict=True)
    )
    options = {"cases": columns} if is_table else {"vary": axes}
    results = xsarchive.sweep("library.npz", "slab.toml", "grid.zarr", jobs=1, **options)
    figure = plots.sweep(results)
    figure.draw_without_rendering()
    assert [panel.get_title() for panel in figure.axes] == ["fuel.width (cm) = 1", "fuel.width (cm) = 3"]
    assert [text.get_text() for text in figure.legends[0].texts] == ["1", "2"]
    for panel, expected in zip(figure.axes, results.k.reshape(2, 3, 2).transpose(2, 0, 1)[::-1], strict=True):
        np.testing.assert_array_equal(get_curves(panel)["2"], expected[1, [0, 2, 1]])
        assert panel.lines[0].get_linestyle() == "-"
        assert tuple(panel.lines[0].get_color()) != tuple(panel.lines[1].get_color())
        boxes = [label.get_window_extent() for label in panel.get_xticklabels()]
        assert not any(left.overlaps(right) for left, right in pairwise(boxes))


def test_the_command_writes_the_format_named_and_rejects_invalid_input(result):
    result.save("result.npz")
    run_command("plot", "spectrum", "result.npz", "--reference", "result.npz", "-o", "figure.SVG")
    assert "<svg" in Path("figure.SVG").read_text()
    assert "must end in" in run_expecting_error("plot", "flux", "result.npz", "-o", "figure")
    assert "no group 7" in run_expecting_error("plot", "flux", "result.npz", "--group", 7, "-o", "a.png")
    assert "not a result" in run_expecting_error("plot", "flux", "library.npz", "-o", "a.png")
    assert "not fissile" in run_expecting_error(
        "plot", "operator", "library.npz", "water", "--fission", "-o", "a.png"
    )
    assert "does not contain" in run_expecting_error("plot", "sweep", ".", "-o", "../a.png")


def test_an_axis_name_in_a_title_is_not_parsed_as_mathtext():
    state = CrossSections(np.ones(2), np.full((1, 2, 2), 0.25))
    library = Library(2, None, [Entry.from_points("fuel", [state] * 2, ["$a^$"], [[0], [1]])])
    plots.operator(library, "fuel").draw_without_rendering()
