"""The cross sections that `show` returns, as text, CSV and JSON."""

import csv
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xsarchive_formats.data.axes import SIGMA_ZERO_AXIS, TEMPERATURE_AXIS, State, format_state
from xsarchive_formats.support.formatting import Report, ReportDisplay, Table, escape_formula, format_names

_UNIT_SUFFIXES = {TEMPERATURE_AXIS: " K", SIGMA_ZERO_AXIS: " barns"}


def format_coordinates(state: State) -> str:
    """Format `state` as `format_state` does, with the units of temperature and sigma-zero."""
    return ", ".join(
        format_state({name: value}) + _UNIT_SUFFIXES.get(name, "") for name, value in state.items()
    )


@dataclass(frozen=True, repr=False, eq=False)
class CrossSectionTable(ReportDisplay):
    """The return value of `xsarchive.show`. Index it by column name for an array of shape (row,).

    Attributes
    ----------
    name : str
        The entry or material.
    state : mapping of str to float
        The coordinates of the values, with any "temperature" (K) and "sigma_zero" (barns).
    index_columns : mapping of str to ndarray
        "group", from 1, with any "upper_energy" and "lower_energy" (eV); or "from_group" and "to_group".
    columns : mapping of str to ndarray
        Cross sections in barns, or in 1/cm for a material or a macroscopic entry, and other data by group.
    main_names : sequence of str
        The columns that are printed and plotted.
    constants : mapping of str to ndarray
        The data that does not depend on the group.
    notes : sequence of str
    provenance : mapping of str to str
        The program's version, and the SHA-256 digests of the source and of any problem.
    """

    name: str
    state: Mapping[str, float]
    index_columns: Mapping[str, np.ndarray]
    columns: Mapping[str, np.ndarray]
    main_names: Sequence[str]
    constants: Mapping[str, np.ndarray]
    notes: Sequence[str]
    provenance: Mapping[str, str]

    def __getitem__(self, name: str) -> np.ndarray:
        return {**self.columns, **self.index_columns}[name]

    def summary(self) -> dict[str, Any]:
        """Return the dict that `show --json` prints."""
        return {
            "name": self.name,
            "state": dict(self.state),
            **{name: array.tolist() for name, array in self.index_columns.items()},
            "columns": {name: array.tolist() for name, array in self.columns.items()},
            "constants": {name: array.tolist() for name, array in self.constants.items()},
            "notes": list(self.notes),
            "provenance": dict(self.provenance),
        }

    def to_csv(self) -> str:
        """Return the name, the state and every column as CSV, at full precision and with quoted text."""
        output = io.StringIO()
        writer = csv.writer(output, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        writer.writerow(map(escape_formula, ["name", *self.state, *self.index_columns, *self.columns]))
        arrays = [array.tolist() for array in (*self.index_columns.values(), *self.columns.values())]
        prefix = [escape_formula(self.name), *self.state.values()]
        writer.writerows([*prefix, *row] for row in zip(*arrays, strict=True))
        return output.getvalue()

    def build_report(self) -> Report:
        """Return the report that `show` prints."""
        facts = {
            "units": "barns, or 1/cm if macroscopic; energies in eV",
            **{name: ", ".join(f"{v:.6g}" for v in array.flat) for name, array in self.constants.items()},
            "for --reaction": format_names([n for n in self.columns if n not in self.main_names], 100)
            or None,
        }
        arrays = [*self.index_columns.values(), *(self.columns[name] for name in self.main_names)]
        cells = [
            array.tolist() if array.dtype.kind == "i" else [f"{v:.5e}" if v else "0" for v in array.tolist()]
            for array in arrays
        ]
        table = Table([*self.index_columns, *self.main_names], list(zip(*cells, strict=True)), 0)
        title = f"{self.name} at {format_coordinates(self.state)}" if self.state else self.name
        return Report(title, facts, [table], self.notes)
