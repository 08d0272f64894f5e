"""Plots of one result, in space and in energy."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from xsarchive.plots.figures import (
    compute_log_limits,
    create_figure,
    escape_label,
    make_edges_positive,
    set_scale_and_legend,
)
from xsarchive_formats.errors import InputError
from xsarchive_formats.support.atomic_write import PathLike
from xsarchive_formats.support.formatting import format_count
from xsarchive_runtime.results.result import Result

_FLUX_UNITS, _RATE_UNITS = "cm$^{-2}$ s$^{-1}$", "cm$^{-3}$ s$^{-1}$"
_ENERGY_RANGES = {
    "above 100 keV": (1e5, np.inf),
    "0.625 eV to 100 keV": (0.625, 1e5),
    "below 0.625 eV": (0, 0.625),
}
_RELATIVE_FLUX_FLOOR = 1e-8  # fraction of a region's peak flux below which no error is plotted
_MAX_SPECTRA, _MAX_REGION_LABELS = 10, 12
_CIRCLE_POINTS, _MAX_BOLD_CIRCLES = 65, 100


def flux(result: Result | PathLike, groups: Sequence[int] = ()) -> Figure:
    """Plot the flux and reaction rates along the geometry, or as maps in x-y.

    Parameters
    ----------
    result : Result or path
        A solution, or the `.npz` file that it was saved to.
    groups : sequence of int
        Groups to plot, numbered from 1. By default the flux is summed over three energy ranges.

    Returns
    -------
    Figure
        Fluxes in 1/(cm2 s) and rates in 1/(cm3 s), against position in cm.
    """
    result = _load_result(result)
    fluxes = _compute_flux_curves(result, groups)
    rates = {
        "scattering": result.scatter_rate,
        "absorption": result.absorption_rate,
        "fission neutrons": result.fission_production,
    }
    rates = {name: rate for name, rate in rates.items() if rate.any()}
    if result.y_edges is not None:
        return _plot_maps(result, fluxes, rates)
    figure, axes = create_figure(_format_title(result), (8.5, 5.6), row_count=2, sharex=True)
    centres = (result.x_edges[:-1] + result.x_edges[1:]) / 2
    if len(fluxes) > 1 and not groups:
        fluxes["total"] = result.flux.sum(axis=-1)
    for panel, curves, label in zip(
        axes, (fluxes, rates), (f"Flux ({_FLUX_UNITS})", f"Rate ({_RATE_UNITS})"), strict=True
    ):
        for name, curve in curves.items():
            color = "black" if name == "total" else None
            panel.plot(centres, curve, label=name, color=color, marker="." if len(curve) < 30 else None)
        panel.set(ylabel=label, xlim=(result.x_edges[0], result.x_edges[-1]))
        if curves:
            set_scale_and_legend(panel, np.concatenate(list(curves.values())), decades=7)
    axes[1].set_xlabel("x (cm)" if result.kind == "slab" else "Radius (cm)")
    _mark_regions(result, axes)
    return figure


def spectrum(
    result: Result | PathLike,
    reference: Result | PathLike | np.ndarray | None = None,
    regions: Sequence[int] = (),
) -> Figure:
    """Plot the volume-averaged spectrum of each region, and its error against a reference.

    Parameters
    ----------
    result : Result or path
        A solution, or the `.npz` file that it was saved to.
    reference : Result, path or ndarray, optional
        Another result, a JSON file with `region_flux`, or an array of shape (regions, groups).
    regions : sequence of int
        Regions to plot, numbered from 1. The default is the first ten.

    Returns
    -------
    Figure
        Flux per unit lethargy against energy (eV) and, with `reference`, its error in percent.
    """
    result = _load_result(result)
    region_count, group_count = result.region_flux.shape
    region_indices = _convert_to_indices("region", regions, region_count) or list(
        range(min(region_count, _MAX_SPECTRA))
    )
    figure, axes = create_figure(
        _format_title(result),
        (8.5, 4.2 if reference is None else 5.8),
        row_count=1 if reference is None else 2,
        sharex=True,
        height_ratios=[2, 1][: 1 + (reference is not None)],
    )
    if result.energy_edges is None:
        edges, widths = np.arange(group_count + 1) + 0.5, np.ones(group_count)
        axes[0].set_ylabel(f"Flux ({_FLUX_UNITS})")
        axes[-1].set_xlabel("Group, fastest first")
        axes[-1].locator_params(axis="x", integer=True, min_n_ticks=1)
    else:
        edges = make_edges_positive(result.energy_edges)
        widths = -np.diff(np.log(edges))
        axes[0].set_ylabel(f"Flux per unit lethargy ({_FLUX_UNITS})")
        axes[-1].set(xlabel="Energy (eV)", xscale="log")
    for region in region_indices:
        label = f"{region + 1} {escape_label(result.region_names[region])}"
        axes[0].stairs(result.region_flux[region] / widths, edges, baseline=None, label=label)
    set_scale_and_legend(axes[0], result.region_flux[region_indices] / widths, decades=10)
    axes[0].set_xlim(edges.min(), edges.max())
    if reference is not None:
        expected, k = _load_reference(reference, result)
        for region in region_indices:
            significant_flux = np.where(
                expected[region] > _RELATIVE_FLUX_FLOOR * expected[region].max(), expected[region], np.nan
            )
            axes[1].stairs(100 * (result.region_flux[region] / significant_flux - 1), edges, baseline=None)
        axes[1].set_ylabel("Error (%)")
        axes[1].grid(alpha=0.25)
        k_label = (
            ""
            if k is None or result.k is None
            else f"k is {1e5 * (result.k - k):+.2f} pcm from the reference; "
        )
        axes[1].set_title(
            f"{k_label}groups above {_RELATIVE_FLUX_FLOOR:.0e} of the peak", fontsize="small", loc="right"
        )
    return figure


def _load_result(result: Result | PathLike) -> Result:
    return result if isinstance(result, Result) else Result.load(result)


def _format_title(result: Result) -> str:
    k_label = "fixed source" if result.k is None else f"k = {result.k:.6f}"
    trust_label = "" if result.trusted else ", NOT TRUSTED"
    group_label = format_count(result.flux.shape[-1], "group")
    return f"{escape_label(result.kind)}, {group_label}, {escape_label(result.model)}: {k_label}{trust_label}"


def _convert_to_indices(noun: str, numbers: Sequence[int], count: int) -> list[int]:
    for number in numbers:
        if not 1 <= number <= count:
            raise InputError(f"there is no {noun} {number}: the valid range is 1 to {count}")
    return [number - 1 for number in numbers]


def _compute_flux_curves(result: Result, groups: Sequence[int]) -> dict[str, np.ndarray]:
    group_count = result.flux.shape[-1]
    group_indices = _convert_to_indices("group", groups, group_count)
    if group_indices or group_count <= 3:
        return {
            f"group {group + 1}": result.flux[..., group] for group in group_indices or range(group_count)
        }
    if result.energy_edges is None:
        thirds = np.array_split(np.arange(group_count), 3)
        groups_by_range = {f"groups {third[0] + 1}-{third[-1] + 1}": third for third in thirds}
    else:
        edges = make_edges_positive(result.energy_edges)
        midpoints = np.sqrt(edges[:-1] * edges[1:])
        groups_by_range = {
            name: np.flatnonzero((low < midpoints) & (midpoints <= high))
            for name, (low, high) in _ENERGY_RANGES.items()
        }
    return {
        name: result.flux[..., indices[0] : indices[-1] + 1].sum(axis=-1)
        for name, indices in groups_by_range.items()
        if len(indices)
    }


def _mark_regions(result: Result, axes: Sequence[Axes]) -> None:
    first_cells = np.flatnonzero(np.diff(result.cell_region, prepend=-1))
    bounds = result.x_edges[[*first_cells, -1]]
    for panel in axes:
        for left, right in zip(bounds[1:-1:2], bounds[2::2], strict=True):
            panel.axvspan(left, right, color="0.93", linewidth=0, zorder=0)
    if len(first_cells) <= _MAX_REGION_LABELS:
        label_axis = axes[0].secondary_xaxis("top")
        labels = [escape_label(result.region_names[region]) for region in result.cell_region[first_cells]]
        label_axis.set_xticks(
            (bounds[:-1] + bounds[1:]) / 2,
            labels,
            fontsize="small",
            rotation=0 if len(first_cells) < 6 else 45,
        )
        label_axis.tick_params(length=0)
        label_axis.spines["top"].set_visible(False)


def _plot_maps(result: Result, fluxes: Mapping[str, np.ndarray], rates: Mapping[str, np.ndarray]) -> Figure:
    assert result.y_edges is not None
    maps = [(f"Flux, {name}", values, _FLUX_UNITS, "viridis") for name, values in fluxes.items()]
    maps += [(name.capitalize(), values, _RATE_UNITS, "magma") for name, values in rates.items()]
    column_count = min(3, len(maps))
    row_count = -(-len(maps) // column_count)
    figure, axes = create_figure(
        _format_title(result), (4 * column_count, 3.3 * row_count + 0.3), row_count, column_count
    )
    use_equal_aspect = 0.2 < np.ptp(result.x_edges) / np.ptp(result.y_edges) < 5
    for panel, (title, values, units, colors) in zip(axes, maps, strict=False):
        limits = compute_log_limits(values, decades=5)
        image = panel.pcolormesh(
            result.x_edges,
            result.y_edges,
            np.ma.masked_equal(values, 0),
            norm=limits and LogNorm(*limits),
            cmap=colors,
            rasterized=True,
        )
        panel.set(
            title=title, xlabel="x (cm)", ylabel="y (cm)", aspect="equal" if use_equal_aspect else "auto"
        )
        _draw_outlines(result, panel)
        figure.colorbar(image, label=units, shrink=0.85)
    if any(values.min() <= 0 for _, values, _, _ in maps):
        figure.supxlabel("Blank cells are zero or, on a logarithmic scale, negative.", fontsize="small")
    for unused in axes[len(maps) :]:
        unused.remove()
    return figure


def _draw_outlines(result: Result, panel: Axes) -> None:
    """Draw the material interfaces. A result of version 0.1.0 has none."""
    if result.outline_segments is None or result.outline_circles is None:
        return
    angles = np.linspace(0, 2 * np.pi, _CIRCLE_POINTS)
    unit_circle = np.column_stack([np.cos(angles), np.sin(angles)])
    circles = result.outline_circles[:, None, :2] + result.outline_circles[:, None, 2:] * unit_circle
    lines = [*result.outline_segments.reshape(-1, 2, 2), *circles]
    width = 0.8 if len(circles) <= _MAX_BOLD_CIRCLES else 0.2  # so that a lattice does not hide the map
    panel.add_collection(LineCollection(lines, colors="white", linewidths=width, alpha=0.7), autolim=False)


def _load_reference(
    reference: Result | PathLike | np.ndarray, result: Result
) -> tuple[np.ndarray, float | None]:
    if isinstance(reference, np.ndarray):
        expected, k = reference, None
    elif isinstance(reference, Result) or Path(reference).suffix.lower() != ".json":
        other = _load_result(reference)
        expected, k = other.region_flux, other.k
        edges = other.energy_edges, result.energy_edges
        if (
            edges[0] is not None
            and edges[1] is not None
            and not (edges[0].shape == edges[1].shape and np.allclose(edges[0], edges[1], rtol=1e-4, atol=0))
        ):
            raise InputError("the reference has other energy groups than the result")
    else:
        try:
            document = json.loads(Path(reference).read_bytes())
            expected, k = (
                np.array(document["region_flux"], np.float64),
                document.get("k") and float(document["k"]),
            )
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(f"{reference} is not JSON with region_flux[region][group]: {error!r}") from error
    if expected.shape != result.region_flux.shape:
        raise InputError(
            f"the reference has {expected.shape} regions and groups, the result {result.region_flux.shape}"
        )
    return expected, k
