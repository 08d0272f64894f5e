"""Reading a study's Zarr directory: its arrays, its summary and its CSV table."""

import csv
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from xsarchive.studies.writer import FORMAT, STATUSES, VERSION
from xsarchive_formats.errors import InputError
from xsarchive_formats.support.atomic_write import (
    OutputKind,
    PathLike,
    open_atomic_path,
    read_zarr_attributes,
    reserve_output,
)
from xsarchive_formats.support.dependencies import import_optional
from xsarchive_formats.support.formatting import Report, ReportDisplay, Table, escape_formula

_LAST_CSV_COLUMNS = ("error_estimate", "iterations", "seconds", "message")
_MAX_REPORTED_CASES, _MAX_REPORTED_MESSAGES = 12, 3


class SweepResults(ReportDisplay):
    """The results of a sweep. `results[name]` reads one array; results are NaN unless the status is "ok".

    Parameters
    ----------
    directory : path
        The Zarr directory written by `sweep`.
    """

    def __init__(self, directory: PathLike) -> None:
        self.directory = Path(directory)
        self.attributes = read_zarr_attributes(directory, FORMAT)
        if self.attributes.get("version") != VERSION:
            raise InputError(
                f"{directory} does not contain the results of `xsarchive sweep`, version {VERSION}"
            )
        self.parameters: list[str] = self.attributes["parameters"]  # the names of their arrays
        self.searched: str | None = self.attributes["searched"]
        self._group = import_optional("zarr", "sweep").open_group(self.directory, mode="r")

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._group:
            raise InputError(
                f"{self.directory} has no array {name!r}; it has {', '.join(sorted(self._group))}"
            )
        try:
            values = np.asarray(self._group[name][...])
        except (ValueError, RuntimeError) as error:
            raise InputError(f"{self.directory} is damaged: {name} does not decode: {error}") from error
        if name == "status":  # a case whose result is missing is solved again when the study is resumed
            values = values.copy()
            for quantity in {self.main_quantity, "leakage" if self.attributes["fixed_source"] else "k"}:
                values[(values == "ok") & np.isnan(self[quantity])] = "pending"
        return values

    @property
    def k(self) -> np.ndarray:
        """The eigenvalue of each case, with the shape of the grid or (cases,) for a sample or a table."""
        return self["k"]

    @cached_property
    def status(self) -> np.ndarray:
        """Each case's "ok", "untrusted", "failed" or "pending", with the shape of `k`."""
        return self["status"]

    @property
    def is_sample(self) -> bool:
        """Whether the cases lie along one axis, as those of a sample or a table do, rather than on a grid."""
        return self.attributes["samples"] is not None

    @property
    def main_quantity(self) -> str:
        """The name of the main output array: the searched parameter, "leakage" or "k"."""
        return self.searched or ("leakage" if self.attributes["fixed_source"] else "k")

    def get_caption(self, name: str) -> str:
        """Return the long name and units of the array or table column `name`."""
        if name not in self._group:
            return name
        attributes = self._group[name].attrs
        return attributes["long_name"] + (f" ({attributes['units']})" if attributes["units"] else "")

    def to_table(self) -> dict[str, np.ndarray]:
        """Return the columns of the CSV file by name, each of shape (cases,)."""
        values = [self[name] for name in self.parameters]
        if not self.is_sample:
            values = list(np.meshgrid(*values, indexing="ij"))
        columns = dict(zip(self.parameters, values, strict=True))
        columns |= {name: self[name] for name in ("status", self.searched, "k", "leakage") if name}
        totals = self._compute_total_flux()
        columns |= {f"flux_region{index + 1}": totals[..., index] for index in range(totals.shape[-1])}
        columns |= {name: self[name] for name in _LAST_CSV_COLUMNS}
        return {"case": np.arange(self.status.size)} | {
            name: array.ravel() for name, array in columns.items()
        }

    def write_csv(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write `to_table()` atomically as CSV.

        Parameters
        ----------
        path : path
            The CSV file.
        overwrite : bool
            Replace an existing file that is not the summary of a sweep, or is that of another study.
        """
        table = self.to_table()
        with (
            reserve_output(path, make_summary_kind(self.directory), [self.directory], overwrite),
            open_atomic_path(path) as temporary_path,
            temporary_path.open("w", newline="", encoding="utf-8") as file,
        ):
            writer = csv.writer(file)
            writer.writerow(table)
            writer.writerows(
                zip(*(map(_format_csv_cell, column.tolist()) for column in table.values()), strict=True)
            )

    def summary(self) -> dict[str, Any]:
        """Return the dict that `sweep --json` prints."""
        values = self[self.main_quantity]
        finite_values = values[np.isfinite(values)].tolist()
        messages = Counter(message for message in self["message"].ravel().tolist() if message)
        return {
            "output": str(self.directory),
            "cases": self.status.size,
            **{status: int((self.status == status).sum()) for status in STATUSES},
            "parameters": {name: self[name].tolist() for name in self.parameters},
            "k": self.k.tolist(),
            **({"critical": values.tolist()} if self.searched else {}),
            "answer": self.main_quantity,
            "range": [min(finite_values), max(finite_values)] if finite_values else None,
            "messages": dict(messages.most_common(_MAX_REPORTED_MESSAGES)),
            "notes": self.attributes["notes"],
            "provenance": self.attributes.get("provenance"),
        }

    def build_report(self) -> Report:
        """Return the report that `sweep` prints."""
        summary = self.summary()
        counts = ", ".join(f"{summary[status]:,} {status}" for status in STATUSES if summary[status])
        facts = {"cases": counts}
        tables = []
        if summary["cases"] <= _MAX_REPORTED_CASES:
            column_names = list(
                dict.fromkeys([*self.parameters, self.main_quantity, *["k"] * bool(self.searched)])
            )
            table = self.to_table()
            rows = zip(
                table["status"].tolist(),
                *(_format_numbers(table[name]) for name in column_names),
                strict=True,
            )
            tables.append(Table(["status", *map(self.get_caption, column_names)], list(rows)))
        else:
            ranges = {name: self[name] for name in self.parameters}
            for name, values in (ranges | {self.main_quantity: summary["range"]}).items():
                facts[self.get_caption(name)] = (
                    "none" if values is None else f"{min(values):.7g} to {max(values):.7g}"
                )
        notes = [f"{count:,} of the cases: {message}" for message, count in summary["messages"].items()]
        return Report(f"Sweep in {self.directory}", facts, tables, [*summary["notes"], *notes])

    def _compute_total_flux(self) -> np.ndarray:
        """Sum `region_flux` over groups by chunks, since the array may not fit in memory."""
        flux = self._group["region_flux"]
        totals = np.empty(flux.shape[:-1])
        for block in np.ndindex(flux.cdata_shape[:-2]):
            batch = tuple(
                slice(index * step, (index + 1) * step)
                for index, step in zip(block, flux.chunks, strict=False)
            )
            totals[batch] = flux[batch].sum(axis=-1)
        return totals


def make_summary_kind(directory: PathLike) -> OutputKind:
    """Return the kind of the CSV files that the study in `directory` may replace."""

    def is_replaceable(path: Path) -> bool:
        # The studies NAME and NAME.zarr have the same default CSV file, NAME.csv.
        candidates = [path.parent / f"{path.stem}{suffix}" for suffix in ("", ".zarr")]
        owners = [
            candidate.resolve()
            for candidate in candidates
            if (attributes := read_zarr_attributes(candidate, FORMAT))
            and attributes.get("csv", path.name) == path.name
        ]
        return _is_sweep_csv(path) and (not owners or Path(directory).resolve() in owners)

    return OutputKind("a sweep's summary, or is that of another study", is_replaceable)


def _is_sweep_csv(path: Path) -> bool:
    """Return whether the file `path` has the header of a sweep's CSV file."""
    with path.open("rb") as file:
        header = file.readline(1 << 20).rstrip()
    return header.startswith(b"case,") and header.endswith(",".join(_LAST_CSV_COLUMNS).encode())


def _format_csv_cell(value: Any) -> Any:
    if isinstance(value, str):
        return escape_formula(value)
    return "" if np.isnan(value) else value


def _format_numbers(values: np.ndarray) -> Iterator[str]:
    return ("" if np.isnan(value) else f"{value:.7g}" for value in values)
