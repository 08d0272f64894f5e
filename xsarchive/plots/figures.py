"""Shared parts of the plots: figure creation, label escaping, scales and saving."""

import copy
import io
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from xsarchive_formats.errors import InputError
from xsarchive_formats.support.atomic_write import (
    OutputKind,
    PathLike,
    file_contains_all,
    open_atomic_path,
    reserve_output,
)
from xsarchive_formats.support.formatting import escape_control_characters

FORMATS = ("png", "svg", "pdf", "jpg")
_MARKER = "plotted by xsarchive"
_MARKER_OPTIONS: dict[str, dict[str, Any]] = {
    "png": {"metadata": {"Software": _MARKER}},
    "svg": {"metadata": {"Creator": _MARKER}},
    "pdf": {"metadata": {"Creator": _MARKER}},
    "jpg": {"pil_kwargs": {"comment": _MARKER}},
}
FIGURE_KIND = OutputKind(
    "a figure saved by xsarchive", lambda path: file_contains_all(path, [_MARKER.encode()])
)
_DOTS_PER_INCH = 110
_MAX_LABEL_LENGTH = 60


class _NotebookFigure(Figure):
    def _repr_png_(self) -> bytes:
        """Render for a notebook, which otherwise displays figures only after pyplot is imported."""
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def create_figure(
    title: str, size: tuple[float, float], row_count: int = 1, column_count: int = 1, **options: Any
) -> tuple[Figure, list[Axes]]:
    """Create a figure with a grid of axes.

    Parameters
    ----------
    title : str
        The figure's title.
    size : tuple of float
        Width and height (inches).
    row_count, column_count : int
        Shape of the grid.
    **options
        Passed to `Figure.subplots`.

    Returns
    -------
    tuple of Figure and list of Axes
        The figure, and its axes in row-major order.
    """
    figure = _NotebookFigure(figsize=size, dpi=_DOTS_PER_INCH, layout="constrained")
    figure.suptitle(title)
    axes = list(figure.subplots(row_count, column_count, squeeze=False, **options).ravel())
    for panel in axes:
        panel.set_axisbelow(True)
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def escape_label(name: object) -> str:
    """Return `name` truncated, and escaped so that Matplotlib does not parse it as mathtext."""
    text = escape_control_characters(name)
    text = text if len(text) <= _MAX_LABEL_LENGTH else f"{text[: _MAX_LABEL_LENGTH - 3]}..."
    return text.replace("$", r"\$")


def compute_log_limits(values: np.ndarray, decades: float) -> tuple[float, float] | None:
    """Return limits for the top `decades` of the positive `values`, or None if a linear scale suffices."""
    positive = values[values > 0]
    if not positive.size or positive.max() < 50 * positive.min():
        return None
    return max(positive.min(), positive.max() * 10.0**-decades), positive.max()


def set_scale_and_legend(panel: Axes, values: np.ndarray, decades: float) -> None:
    """Add a grid and legend to `panel`, and a logarithmic y-axis if `values` need one."""
    limits = compute_log_limits(values, decades)
    if limits:
        panel.set_yscale("log", nonpositive="mask")
        panel.set_ylim(limits[0] / 2, limits[1] * 2)
    panel.grid(alpha=0.25)
    panel.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")


def get_figure_format(path: PathLike) -> str:
    """Return the image format for the suffix of `path`, or raise `InputError`."""
    suffix = Path(path).suffix.lower().removeprefix(".")
    if suffix not in FORMATS:
        raise InputError(f"cannot write {path}: a figure's name must end in one of .{', .'.join(FORMATS)}")
    return suffix


def save(figure: Figure, path: PathLike, *, overwrite: bool = False) -> None:
    """Write a figure atomically.

    Parameters
    ----------
    figure : Figure
        The figure to write.
    path : path
        The output file. Its suffix selects the format: .png, .svg, .pdf or .jpg.
    overwrite : bool
        Replace an existing file that is not a figure saved by xsarchive.
    """
    image_format = get_figure_format(path)
    with reserve_output(path, FIGURE_KIND, overwrite=overwrite), open_atomic_path(path) as temporary_path:
        figure.savefig(temporary_path, format=image_format, **copy.deepcopy(_MARKER_OPTIONS[image_format]))


def make_edges_positive(edges: np.ndarray) -> np.ndarray:
    """Replace a lowest edge of 0 eV, for a logarithmic axis, so that its group spans two decades."""
    return edges if edges[-1] > 0 else np.append(edges[:-1], edges[-2] / 100)
