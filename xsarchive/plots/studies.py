"""Plots of a sweep."""

from math import prod

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, StrMethodFormatter

from xsarchive.plots.figures import create_figure, escape_label
from xsarchive.studies.design import find_independent_columns
from xsarchive.studies.results import SweepResults
from xsarchive_formats.errors import InputError
from xsarchive_formats.support.atomic_write import PathLike

_MAX_CURVES = 6  # in a legend; more get a map or a colour bar
_MAX_PANELS = 12
_MAX_TICK_INTERVALS = 4
_CURVE_COLOURS = ListedColormap(colormaps["viridis"](np.linspace(0, 0.88, 256)))  # without pale yellow
_STATUS_MARKERS = {"untrusted": ("o", "tab:orange"), "failed": ("x", "tab:red"), "pending": (".", "0.6")}

Columns = dict[str, np.ndarray]


def sweep(results: SweepResults | PathLike, quantity: str | None = None) -> Figure:
    """Plot a column of a sweep's table against its parameters.

    Parameters
    ----------
    results : SweepResults or path
        The sweep, or its Zarr directory.
    quantity : str, optional
        A column of the CSV file. The default is the searched parameter, k, or the leakage.

    Returns
    -------
    Figure
        A curve for one parameter, and curves or a map for two. A grid of more has a panel of curves for each
        value of the further parameters; a sample has a scatter plot for each parameter.
    """
    results = results if isinstance(results, SweepResults) else SweepResults(results)
    table, quantity = results.to_table(), quantity or results.main_quantity
    numeric = [name for name, column in table.items() if column.dtype.kind in "if"]
    if quantity not in numeric:
        raise InputError(f"cannot plot {quantity!r}; the sweep has {', '.join(numeric)}")
    if not np.isfinite(table[quantity]).any():
        raise InputError(f"no case of the sweep has a value of {quantity}")
    names = varying = [name for name in results.parameters if np.ptp(table[name])]
    if results.attributes["seed"] is None:  # the parameters of a random sample are never linked
        names = [names[index] for index in find_independent_columns([table[name] for name in names])]
    if not names:
        raise InputError("the sweep has a single case, so there is nothing to plot")
    levels = {name: np.unique(table[name]) for name in names}
    names.sort(key=lambda name: -len(levels[name]))
    case_count, point_count = len(table["case"]), prod(map(len, levels.values()))
    title = f"{escape_label(results.directory.name)}: {case_count:,} cases"
    if linked := [name for name in varying if name not in names]:
        title += f", which also vary {escape_label(', '.join(linked))}"

    if len(names) == 2 and len(levels[names[1]]) > _MAX_CURVES:
        figure, axes = _create_panels(title, 1)
        is_grid = point_count == case_count == len(np.unique(table[names[0]] + 1j * table[names[1]]))
        _draw_map(figure, axes[0], results, table, names, quantity, is_grid)
    elif len(names) > 2 and point_count > 2 * case_count:  # the cases fill under half of their grid
        figure, axes = _create_panels(title, len(names))
        for panel, name in zip(axes, names, strict=True):
            panel.scatter(table[name], table[quantity], s=8, alpha=0.6, linewidth=0)
            _format_panel(panel, results, table, name, quantity)
            _mark_unusable_cases(panel, table["status"], table[name], None)
    else:
        figure, axes = _draw_curve_panels(title, results, table, names, quantity)
    entries = {
        label: handle
        for panel in axes
        for handle, label in zip(*panel.get_legend_handles_labels(), strict=True)
    }
    if entries:
        has_levels = bool(entries.keys() - _STATUS_MARKERS.keys())
        figure.legend(
            list(entries.values()),
            list(entries),
            title=escape_label(results.get_caption(names[1])) if has_levels else None,
            loc="outside lower center",
            ncols=_MAX_CURVES,
            frameon=False,
        )
    return figure


def _create_panels(title: str, panel_count: int) -> tuple[Figure, list[Axes]]:
    column_count = 2 if panel_count == 4 else min(panel_count, 3)
    row_count = -(-panel_count // column_count)
    figure, axes = create_figure(
        title, (max(7.5, 3.6 * column_count), 1 + 3.6 * row_count), row_count, column_count, sharey=True
    )
    for unused in axes[panel_count:]:
        unused.remove()
    return figure, axes[:panel_count]


def _draw_curve_panels(
    title: str, results: SweepResults, table: Columns, names: list[str], quantity: str
) -> tuple[Figure, list[Axes]]:
    """Draw `quantity` against `names[0]`, with a colour by `names[1]` and a panel by the other names."""
    x, y = table[names[0]], table[quantity]
    curve_values = table[names[1]] if len(names) > 1 else np.zeros(len(x))
    levels = np.unique(curve_values)
    has_legend = len(levels) <= _MAX_CURVES
    colour_scale = ScalarMappable(Normalize(levels[0], levels[-1]), _CURVE_COLOURS)
    colours = _CURVE_COLOURS(np.linspace(0, 1, len(levels))) if has_legend else colour_scale.to_rgba(levels)
    panel_values = np.stack([np.zeros(len(x)), *(table[name] for name in names[2:])], axis=1)
    points = np.unique(panel_values, axis=0)
    if len(points) > _MAX_PANELS:
        title += f", of which {_MAX_PANELS} of {len(points):,} panels are shown"
        points = points[np.linspace(0, len(points) - 1, _MAX_PANELS).round().astype(int)]
    figure, axes = _create_panels(title, len(points))
    for panel, point in zip(axes, points, strict=True):
        is_in_panel = (panel_values == point).all(axis=1)
        for level, colour in zip(levels, colours, strict=True):
            cases = np.flatnonzero(is_in_panel & (curve_values == level))
            cases = cases[np.argsort(x[cases])]
            label = f"{level:g}" if len(names) > 1 and has_legend else None
            panel.plot(x[cases], y[cases], marker="o", markersize=3.5, color=colour, label=label)
        captions = (
            f"{escape_label(results.get_caption(name))} = {value:g}"
            for name, value in zip(names[2:], point[1:], strict=True)
        )
        panel.set_title("\n".join(captions), fontsize="small", pad=14)
        _format_panel(panel, results, table, names[0], quantity)
        _mark_unusable_cases(panel, table["status"][is_in_panel], x[is_in_panel], None)
    if not has_legend:
        figure.colorbar(colour_scale, ax=axes, label=escape_label(results.get_caption(names[1])))
    return figure, axes


def _format_panel(panel: Axes, results: SweepResults, table: Columns, name: str, quantity: str) -> None:
    """Set the scales, ticks and labels of a plot of `quantity` against the parameter `name`."""
    y = table[quantity]
    if quantity == "k" and np.nanmin(y) < 1 < np.nanmax(y):
        panel.axhline(1, color="black", linewidth=0.8, linestyle="--")
    if np.nanmax(y) > 100 * np.nanmin(y) > 0:
        panel.set_yscale("log")
    else:
        panel.ticklabel_format(axis="y", useOffset=False)
    panel.set(xlabel=escape_label(results.get_caption(name)), xscale=_choose_axis_scale(table[name]))
    panel.xaxis.set_minor_formatter(NullFormatter())
    if panel.get_xscale() == "linear":  # complete numbers: a common factor would overlap the label
        panel.xaxis.set_major_locator(MaxNLocator(_MAX_TICK_INTERVALS, steps=[1, 2, 2.5, 5, 10]))
        panel.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    if (position := panel.get_subplotspec()) and position.is_first_col():
        panel.set_ylabel(escape_label(results.get_caption(quantity)))
    panel.grid(alpha=0.25)


def _draw_map(
    figure: Figure,
    panel: Axes,
    results: SweepResults,
    table: Columns,
    names: list[str],
    quantity: str,
    is_grid: bool,
) -> None:
    x, y, values = table[names[0]], table[names[1]], table[quantity]
    if not is_grid:
        figure.colorbar(
            panel.scatter(x, y, c=values, s=18), label=escape_label(results.get_caption(quantity))
        )
    else:
        axes = np.unique(x), np.unique(y)
        grid = np.ma.masked_invalid(values[np.lexsort((x, y))].reshape(len(axes[1]), -1))
        levels = MaxNLocator(20, steps=[1, 2, 5, 10])
        figure.colorbar(
            panel.contourf(*axes, grid, locator=levels), label=escape_label(results.get_caption(quantity))
        )
        if quantity == "k" and grid.min() < 1 < grid.max():
            panel.clabel(panel.contour(*axes, grid, levels=[1], colors="white"), fmt="k = %g")
    captions = [escape_label(results.get_caption(name)) for name in names]
    panel.set(
        xlabel=captions[0], ylabel=captions[1], xscale=_choose_axis_scale(x), yscale=_choose_axis_scale(y)
    )
    _mark_unusable_cases(panel, table["status"], x, y)


def _mark_unusable_cases(panel: Axes, status: np.ndarray, x: np.ndarray, y: np.ndarray | None) -> None:
    """Mark the cases without a result at (`x`, `y`), or above the axes if `y` is None."""
    heights, transform = (
        (np.full(len(x), 1.03), panel.get_xaxis_transform()) if y is None else (y, panel.transData)
    )
    for name, (marker, color) in _STATUS_MARKERS.items():
        if (cases := status == name).any():
            panel.plot(
                x[cases],
                heights[cases],
                marker,
                color=color,
                fillstyle="none",
                label=name,
                transform=transform,
                clip_on=False,
            )


def _choose_axis_scale(values: np.ndarray) -> str:
    """Return "log" for approximately geometrically spaced `values`, and otherwise "linear"."""
    low, high = values.min(), values.max()
    return "log" if high >= 20 * low > 0 and np.median(values) < low + 0.3 * (high - low) else "linear"
