"""Plots of the cross sections of an entry or a material, against energy or a state axis."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from xsarchive.api.cross_section_table import CrossSectionTable, format_coordinates
from xsarchive.api.showing import resolve_mixture, show
from xsarchive.inputs import ProblemLike, SourceLike, as_problem, as_store, ensure_list
from xsarchive.plots.figures import (
    compute_log_limits,
    create_figure,
    escape_label,
    make_edges_positive,
    set_scale_and_legend,
)
from xsarchive_formats.data.axes import (
    SIGMA_ZERO_AXIS,
    TEMPERATURE_AXIS,
    State,
    StateAxis,
    merge_states,
)
from xsarchive_formats.data.shielding import INFINITE_DILUTION
from xsarchive_formats.data.source import EntryInfo
from xsarchive_formats.errors import InputError
from xsarchive_formats.support.validation import check_count

_UNITS = "Barns, or 1/cm if macroscopic"
_AXIS_LABELS = {TEMPERATURE_AXIS: "Temperature (K)", SIGMA_ZERO_AXIS: "Sigma-zero (barns)"}
_LINE_STYLES = ("-", "--", "-.", ":")
_MAX_DEFAULT_GROUPS = 6
_MAX_POINTS = 200


def cross_sections(
    source: SourceLike,
    entry: str | None = None,
    *,
    axis: str | None = None,
    groups: Sequence[int] = (),
    reactions: Sequence[str] = (),
    problem: ProblemLike | None = None,
    composition: Mapping[str, float] | None = None,
    temperature: float | None = None,
    state: State | None = None,
    sigma_zero: float | None = None,
    **reader_options: Any,
) -> Figure:
    """Plot the cross sections that `xsarchive.show` tabulates.

    Parameters
    ----------
    source : path, Library, Archive or Store
        The cross sections: an archive or library file, or an open one.
    entry : str, optional
        The entry or, with `problem`, the material.
    axis : str, optional
        Plot against the stored values of "temperature", "sigma_zero" or a state axis, instead of energy.
    groups : sequence of int
        With `axis`, the groups to plot, counted from 1. The default is the six that vary most.
    reactions : sequence of str
        The columns of `show` to plot. The default is the main cross sections.
    problem, composition, temperature, state, sigma_zero, **reader_options
        As for `show`.

    Returns
    -------
    Figure
        One panel against energy or, with `axis`, two for each reaction: its values, and their change.
    """
    store, groups = as_store(source, **reader_options), ensure_list(groups)
    tabulate = partial(show, store, entry, problem=problem, composition=composition, reactions=reactions)
    point: dict[str, Any] = {"temperature": temperature, "state": state, "sigma_zero": sigma_zero}
    if axis is None:
        if groups:
            raise InputError("groups apply to a plot against an axis: give --axis")
        table = tabulate(**point)
        return _plot_against_energy(table, _select_names(table, reactions), store.edges)
    for group in groups:
        check_count("a group", group)
        if group > store.groups:
            raise InputError(f"there is no group {group}; the source has {store.groups}")
    parsed_problem = None if problem is None else as_problem(problem)
    _, mixture = resolve_mixture(store, entry, parsed_problem, composition, temperature, state)
    name, values = _find_axis(list(map(store.get_entry_info, mixture.composition)), axis)
    if point.get(name) is not None or name.casefold() in map(str.casefold, state or ()):
        raise InputError(f"{name} is the axis of the plot, so it cannot be given a value")
    tables = [
        tabulate(**point | ({name: v} if name in _AXIS_LABELS else {"state": merge_states(state, {name: v})}))
        for v in values
    ]
    return _plot_against_axis(tables, _select_names(tables[0], reactions), name, values, groups)


def _select_names(table: CrossSectionTable, reactions: Sequence[str]) -> list[str]:
    """Return `reactions`, or else the total and the other non-zero main cross sections."""
    if reactions:
        return list(table.main_names)
    return [name for name in table.main_names if name == "total" or (name != "chi" and table[name].any())]


def _find_axis(infos: list[EntryInfo], name: str) -> StateAxis:
    """Return the stored values of the axis `name`, within the range that all of `infos` cover."""
    axes = [axis for info in infos for axis in (*info.grid, StateAxis(SIGMA_ZERO_AXIS, info.sigma_zeros))]
    axes = [axis for axis in axes if len(axis.values) > 1]
    keys = (name.casefold(), name.casefold().replace("-", "_"))
    if not (matches := [axis for axis in axes if axis.name.casefold() in keys]):
        known = ", ".join(dict.fromkeys(axis.name for axis in axes)) or "none"
        raise InputError(
            f"the data is not tabulated over {name!r}; its axes with several values are: {known}"
        )
    lower, upper = max(min(axis.values) for axis in matches), min(max(axis.values) for axis in matches)
    values = sorted({value for axis in matches for value in axis.values if lower <= value <= upper})
    if not values:
        raise InputError(f"the entries have no common range of {name}")
    indices = np.linspace(0, len(values) - 1, min(len(values), _MAX_POINTS)).round().astype(int)
    return StateAxis(matches[0].name, tuple(values[index] for index in indices))


def _format_title(name: str, state: State) -> str:
    return escape_label(name) + (f" at {escape_label(format_coordinates(state))}" if state else "")


def _plot_against_energy(table: CrossSectionTable, names: list[str], edges: np.ndarray | None) -> Figure:
    figure, (panel,) = create_figure(_format_title(table.name, table.state), (9, 4.8))
    if edges is None:
        edges = np.arange(len(table["group"]) + 1) + 0.5
        panel.set_xlabel("Group (fastest first)")
        panel.locator_params(axis="x", integer=True, min_n_ticks=1)
    else:
        edges = make_edges_positive(edges)
        panel.set(xscale="log", xlabel="Energy (eV)")
    for index, name in enumerate(names):
        style: dict[str, Any] = {"linestyle": _LINE_STYLES[index % len(_LINE_STYLES)], "linewidth": 1.1}
        panel.stairs(table.columns[name], edges, baseline=None, label=f" {escape_label(name)}", **style)
    values = np.concatenate([table.columns[name] for name in names])
    panel.set_ylabel(_UNITS)
    # A logarithmic scale would hide negative values, as of higher moments.
    set_scale_and_legend(panel, values if values.min() >= 0 else np.empty(0), decades=8)
    return figure


def _plot_against_axis(
    tables: list[CrossSectionTable], names: list[str], axis: str, values: Sequence[float], groups: list[int]
) -> Figure:
    curves = np.array([[table.columns[name] for table in tables] for name in names])  # [name, point, group]
    if not groups:
        variations = (np.ptp(curves, axis=1) / abs(curves).max(axis=1).clip(1e-300)).sum(axis=0)
        groups = sorted((np.argsort(-variations, kind="stable")[:_MAX_DEFAULT_GROUPS] + 1).tolist())
    fixed_state = {key: value for key, value in tables[0].state.items() if key.casefold() != axis.casefold()}
    title, size = _format_title(tables[0].name, fixed_state), (11, 1.4 + 1.9 * len(names))
    figure, panels = create_figure(title, size, len(names), 2, sharex=True)
    positions = np.array(values)
    if axis == SIGMA_ZERO_AXIS:
        panels[0].set_xscale("log" if positions[0] > 0 else "symlog")
        if positions[-1] >= INFINITE_DILUTION:
            positions[-1] = 10 * max(positions[-2], 1)
        labels = ["infinite" if value >= INFINITE_DILUTION else f"{value:g}" for value in values]
        panels[0].set_xticks(positions, labels)
        panels[0].tick_params(axis="x", which="minor", labelbottom=False)
    for panel, change_panel, name, curve in zip(panels[::2], panels[1::2], names, curves, strict=True):
        plotted = curve[:, np.subtract(groups, 1)]
        scales = np.where(plotted[0] != 0, abs(plotted[0]), np.nan)
        for axes, lines in ((panel, plotted), (change_panel, 100 * (plotted - plotted[0]) / scales)):
            axes.plot(positions, lines, marker="o", markersize=3, label=[f"group {g}" for g in groups])
        panel.set_ylabel(escape_label(name))
        if plotted.min() >= 0 and compute_log_limits(plotted, decades=8):
            panel.set_yscale("log", nonpositive="mask")
    for panel in panels:
        panel.grid(alpha=0.25)
    for panel, heading in zip(panels, (_UNITS, "Change from the first point (%)"), strict=False):
        panel.set_title(heading, fontsize="medium")
    for panel in panels[-2:]:
        panel.set_xlabel(_AXIS_LABELS.get(axis, escape_label(axis)))
    panels[1].legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
    return figure
