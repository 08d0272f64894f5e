"""The return value of `collapse`, and its report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from xsarchive_formats.data.axes import StateAxis, format_axes
from xsarchive_formats.data.library import Library
from xsarchive_formats.support.formatting import (
    MAX_REPORT_ROWS,
    Report,
    ReportDisplay,
    Table,
    format_names,
    to_builtin,
)

_MAX_REPORTED_EDGES = 12


@dataclass(frozen=True, eq=False, repr=False)
class CollapseResult(ReportDisplay):
    """Few-group constants, as written by `xsarchive.collapse`.

    Attributes
    ----------
    output : Path
        The file or directory that was written.
    format : str
        "djx", or a format of `export`.
    library : Library
        The constants, which `solve` accepts. `library.edges` are the edges that were used, in eV.
    axes : sequence of StateAxis
        The axes of a state table. They are the leading dimensions of the arrays below.
    flux : mapping of str to ndarray
        The weight of each entry, shape (*axes, group): the flux integrated over its volume, normalised as in
        `Result`. With `by_entry`, it is multiplied by the entry's density.
    k, few_group_k : ndarray
        The eigenvalue of the problem in the fine groups, and with the constants. NaN if there is none.
    critical : ndarray or None
        The value that a criticality search found.
    notes : sequence of str
        Edges that were moved, and data that was omitted.
    provenance : mapping
        The program's version, and the SHA-256 digests of the inputs.
    """

    output: Path
    format: str
    library: Library
    axes: Sequence[StateAxis]
    flux: Mapping[str, np.ndarray]
    k: np.ndarray
    few_group_k: np.ndarray
    critical: np.ndarray | None
    notes: Sequence[str]
    provenance: Mapping[str, Any]

    def summary(self) -> dict[str, Any]:
        """Return the dict that `collapse --json` prints."""
        fields = {name: value for name, value in vars(self).items() if name != "library"} | {
            "output": str(self.output),
            "axes": dict(self.axes),
            "entries": list(self.library.entries),
            "edges": self.library.edges,
        }
        return to_builtin(fields, keep_none=True, nonfinite_to_none=True)

    def build_report(self) -> Report:
        """Return the report that `collapse` prints."""
        library, edges = self.library, self.library.edges
        has_few_edges = edges is not None and len(edges) <= _MAX_REPORTED_EDGES
        facts = {
            "Format": self.format,
            "Entries": format_names(list(library.entries)),
            "Groups": f"{library.groups}, P{max(info.order for info in library.entries.values())}",
            "Edges": ", ".join(f"{edge:.6g}" for edge in np.asarray(edges)) + " eV"
            if has_few_edges
            else None,
            "States": f"{self.k.size:,} ({format_axes(self.axes)})" if self.axes else None,
            "Critical value": None if self.critical is None else _format_range(self.critical, ".7g"),
            "k, fine groups": _format_range(self.k, ".6f"),
            "k, few groups": _format_range(self.few_group_k, ".6f"),
            "Difference, pcm": _format_range(1e5 * (self.few_group_k - self.k), "+z,.0f"),
        }
        is_small = self.k.size == 1 and len(library.entries) * library.groups <= MAX_REPORT_ROWS
        return Report(f"Wrote {self.output}", facts, [self._build_table()] if is_small else [], self.notes)

    def _build_table(self) -> Table:
        rows = []
        for name, flux in self.flux.items():
            data = self.library.read(name)
            columns = [
                flux.ravel(),
                data.total,
                data.extras["transport"],
                data.total - data.scatter[0].sum(1),
            ]
            for group, values in enumerate(zip(*columns, data.get_production(), strict=True), 1):
                rows.append((name, str(group), *(f"{value:.5e}" for value in values)))
        return Table(("Entry", "Group", "Flux", "Total", "Transport", "Net absorption", "Nu-fission"), rows)


def _format_range(values: np.ndarray, specification: str) -> str | None:
    finite = values[np.isfinite(values)]
    if not finite.size:
        return None
    return " to ".join(dict.fromkeys(format(value, specification) for value in (finite.min(), finite.max())))
