"""Plots of an archive: its sizes by component, and the storage of one matrix."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import FuncFormatter

from xsarchive.api.entry_errors import compute_band_means
from xsarchive.api.footprint import inspect
from xsarchive.inputs import SourceLike, as_store
from xsarchive.plots.figures import compute_log_limits, create_figure, escape_label
from xsarchive_formats.data.axes import format_state
from xsarchive_formats.data.factored import FactoredMatrix
from xsarchive_formats.errors import InputError
from xsarchive_formats.support.formatting import format_bytes, format_count
from xsarchive_runtime.backend.memory import check_memory

_DISK_COLOR, _MEMORY_COLOR, _BASELINE_COLOR = "tab:blue", "tab:orange", "0.65"
_STORAGE_COLORS = {
    "zero": "white",
    "network, on exact band rates": "#a6dba0",
    "low-rank block": "#9ecae1",
    "single element": "#c2410c",
}


def footprint(archive: SourceLike) -> Figure:
    """Plot an archive's size against that of its source matrices, and by component.

    Parameters
    ----------
    archive : path, Archive or Store
        The `.djx` archive.

    Returns
    -------
    Figure
        Two bar charts of the sizes on disk and in memory, on a logarithmic axis.
    """
    sizes = inspect(archive)
    components = sizes.components()
    title = (
        f"{escape_label(sizes.name)}: {sizes.archive.model}, {format_count(sizes.archive.groups, 'group')}"
    )
    figure, (total_panel, component_panel) = create_figure(
        title,
        (7.5, 2.6 + 0.42 * len(components)),
        row_count=2,
        sharex=True,
        height_ratios=[4, 1.6 * len(components)],
    )
    totals = {
        "dense float64": (sizes.dense_bytes, _BASELINE_COLOR),
        "non-zeros only": (sizes.nonzero_bytes, _BASELINE_COLOR),
        "archive in memory": (sizes.memory_bytes, _MEMORY_COLOR),
        "archive on disk": (sizes.file_bytes, _DISK_COLOR),
    }
    byte_counts, colors = zip(*totals.values(), strict=True)
    total_panel.bar_label(
        total_panel.barh(list(totals), byte_counts, color=colors),
        list(map(format_bytes, byte_counts)),
        padding=3,
    )
    positions = np.arange(len(components))
    for offset, key, color, label in (
        (-0.2, "disk_bytes", _DISK_COLOR, "on disk"),
        (0.2, "memory_bytes", _MEMORY_COLOR, "in memory"),
    ):
        lengths = [component[key] for component in components.values()]
        bars = component_panel.barh(positions + offset, lengths, 0.4, color=color, label=label)
        component_panel.bar_label(
            bars, [format_bytes(length) if length else "" for length in lengths], padding=3, fontsize="small"
        )
    min_bytes = min(size for component in components.values() for size in component.values() if size)
    component_panel.set_yticks(positions, list(map(escape_label, components)))
    component_panel.set(xscale="log", xlim=(min_bytes / 3, 4 * max(byte_counts)), xlabel="Size (logarithmic)")
    component_panel.xaxis.set_major_formatter(FuncFormatter(lambda size, _: format_bytes(size)))
    component_panel.legend(loc="lower right", frameon=False)
    for panel in (total_panel, component_panel):
        panel.invert_yaxis()
        panel.grid(axis="x", alpha=0.25)
    return figure


def operator(
    source: SourceLike,
    entry: str,
    *,
    moment: int = 0,
    fission: bool = False,
    temperature: float | None = None,
) -> Figure:
    """Plot the magnitudes of one scattering or fission matrix, and how each element is stored.

    Where a network predicts the outgoing spectrum, the mean of each band is plotted.

    Parameters
    ----------
    source : path, Library, Archive or Store
        The cross sections: an archive or library file, or an open one.
    entry : str
        Name of the nuclide or material.
    moment : int
        Legendre moment of the scattering matrix.
    fission : bool
        Plot the fission matrix instead.
    temperature : float, optional
        Selects the nearest stored temperature (K). The default is the lowest.

    Returns
    -------
    Figure
        Two images indexed [from group, to group].
    """
    store = as_store(source)
    info, group_count = store.get_entry_info(entry), store.groups
    if not 0 <= moment <= (0 if fission else info.order):
        raise InputError(f"{entry} has no P{moment} {'fission' if fission else 'scattering'} matrix")
    check_memory(f"a figure of {format_count(group_count, 'group')}", 48 * group_count**2)
    state = int(np.abs(np.subtract(info.temperatures or [0], temperature or 0)).argmin())
    stored = store.source.load_operators(entry, state, moment)
    matrix = stored.fission if fission else stored.scatter[moment]
    band_rates = None if moment else stored.band_rates.get("fission" if fission else "scatter")
    if matrix is None and band_rates is None:
        raise InputError(f"{entry} is not fissile")
    matrix = matrix or FactoredMatrix.from_parts(group_count)
    band_means = compute_band_means(band_rates or FactoredMatrix.from_parts(group_count))

    matrix_label = "fission" if fission else f"P{moment} scattering"
    state_label = f" at {info.temperatures[state]:g} K" if info.temperatures else ""
    if info.axes:
        state_label = f" at {escape_label(format_state(info.get_coordinates(state)))}"
    figure, (magnitude_panel, storage_panel) = create_figure(
        f"{escape_label(entry)}{state_label}, {matrix_label}: {store.model}",
        (10, 4.9),
        column_count=2,
        sharey=True,
    )
    extent = (0.5, group_count + 0.5, group_count + 0.5, 0.5)
    magnitudes = np.abs(matrix.to_dense() + band_means)
    limits = compute_log_limits(magnitudes, decades=12)
    image = magnitude_panel.imshow(
        np.ma.masked_equal(magnitudes, 0), norm=limits and LogNorm(*limits), extent=extent
    )
    figure.colorbar(image, label="Magnitude (barns, or 1/cm if macroscopic)", shrink=0.85)
    _draw_storage(storage_panel, matrix, band_means, extent)
    magnitude_panel.set_ylabel("From group (fastest first)")
    magnitude_panel.set_title("Elements", fontsize="medium")
    for panel in (magnitude_panel, storage_panel):
        panel.set_xlabel("To group")
        panel.spines[:].set_visible(True)
        panel.locator_params(integer=True, min_n_ticks=1)
    return figure


def _draw_storage(
    panel: Axes, matrix: FactoredMatrix, band_means: np.ndarray, extent: tuple[float, float, float, float]
) -> None:
    kinds = (band_means != 0).astype(np.uint8)  # indices into _STORAGE_COLORS
    outlines = []
    for first_from, row_count, first_to, column_count, _ in matrix.blocks.tolist():
        kinds[first_from : first_from + row_count, first_to : first_to + column_count] = 2
        outlines.append(Rectangle((first_to + 0.5, first_from + 0.5), column_count, row_count))
    is_nonzero = matrix.values != 0
    kinds[matrix.sources[is_nonzero], matrix.get_sinks()[is_nonzero]] = 3
    colors = ListedColormap(list(_STORAGE_COLORS.values()))
    panel.imshow(kinds, cmap=colors, vmin=0, vmax=3, extent=extent, interpolation_stage="rgba")
    panel.add_collection(PatchCollection(outlines, facecolor="none", edgecolor="#08306b", linewidth=0.5))
    handles = [
        Patch(color=color, label=name)
        for kind, (name, color) in enumerate(_STORAGE_COLORS.items())
        if kind and (kinds == kind).any()
    ]
    if handles:
        panel.legend(handles=handles, loc="lower left", fontsize="small")
    value_count = len(matrix.values) + len(matrix.factors)
    suffix = (
        "beside the network's part"
        if band_means.any()
        else f"for {format_count(matrix.group_count**2, 'element')}"
    )
    panel.set_title(f"{format_count(value_count, 'value')} in memory {suffix}", fontsize="medium")
