"""The result of a solve, and its .npz file. docs/reference/results.md describes each field."""

import json
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np

from xsarchive_formats.errors import InputError
from xsarchive_formats.support.atomic_write import PathLike, open_atomic_path, reserve_output
from xsarchive_formats.support.formatting import (
    MAX_REPORT_ROWS,
    Report,
    Table,
    describe_omitted_rows,
    format_count,
    to_builtin,
)
from xsarchive_runtime.results.result_files import RESULT_KIND

_FORMAT = "xsarchive result 1"
_MAPPINGS = ("reaction_rates", "leakage", "balance", "provenance", "sigma_zero", "responses", "sensitivities")
_ENTRY_RATES = "entry_reaction_rates"
_ADJOINT_FIELDS = ("adjoint_flux", "adjoint_k", "beta_effective", "generation_time")
_OUTLINES = ("outline_segments", "outline_circles")
_JSON_FIELDS = ("discretisation_error", "discretisation")


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The solution of a problem.

    `cell` is one axis, or [row, column] in x-y. The flux of an eigenvalue problem is normalised to one
    fission neutron per second, or to the problem's power.
    """

    k: float | None  # None for a fixed source
    converged: bool
    trusted: bool
    error_estimate: float | None  # a neural archive's estimate of its own error in k, in pcm
    doubts: tuple[str, ...]  # the reasons if `trusted` is False
    iterations: int
    residual: float
    seconds: float  # the solve alone: no imports, compiling, or reading of entries
    model: str
    legendre_order: int
    kind: str
    x_edges: np.ndarray  # cm; radii in a sphere or cylinder
    y_edges: np.ndarray | None
    energy_edges: np.ndarray | None  # eV, descending
    volumes: np.ndarray  # [cell]
    cell_region: np.ndarray  # [cell]: the region with the largest volume fraction
    region_names: tuple[str, ...]
    flux: np.ndarray  # [cell, group]
    current: np.ndarray  # [cell, group]; in x-y [row, column, group, axis]
    region_flux: np.ndarray  # [region, group]
    scatter_rate: np.ndarray  # [cell]
    fission_production: np.ndarray  # [cell], not divided by k
    absorption_rate: np.ndarray  # [cell]: collisions less scattered neutrons, so net of (n,2n)
    reaction_rates: Mapping[str, np.ndarray]  # [cell], for the library's own absorption, fission and heating
    leakage: Mapping[str, np.ndarray]  # side -> [group]: the net outflow
    balance: Mapping[str, float]
    region_volumes: np.ndarray | None = None  # [region]; None only in a file of version 0.1.0
    pin_power: np.ndarray | None = None  # [row, column] in x-y: fission rates, of mean 1 over fuel pins
    outline_segments: np.ndarray | None = None  # [segment, (x0, y0, x1, y1)] in x-y: material interfaces, cm
    outline_circles: np.ndarray | None = None  # [circle, (x, y, radius)]
    # The estimates "k", in pcm or None for a fixed source, and "flux", relative. None with "diamond".
    discretisation_error: Mapping[str, float | None] | None = None
    discretisation: Mapping[str, Any] | None = None  # identifies the mesh and angles, for a later solve
    notes: tuple[str, ...] = ()  # about the entries in use
    provenance: Mapping[str, str] = field(default_factory=dict)
    interpolation_error: float | None = None  # estimated effect on k of interpolating in temperature, in pcm
    sigma_zero: Mapping[str, np.ndarray] = field(default_factory=dict)  # "material/entry" -> [group], barns
    # "material/entry" -> reaction -> [group]: per second, integrated over the material
    entry_reaction_rates: Mapping[str, Mapping[str, np.ndarray]] = field(default_factory=dict)
    responses: Mapping[str, float] = field(default_factory=dict)
    adjoint_flux: np.ndarray | None = None  # [cell, group]: the importance of an isotropic source neutron
    adjoint_k: float | None = None
    sensitivities: Mapping[str, float] = field(default_factory=dict)  # "material/entry" -> (dk/k) / (dN/N)
    beta_effective: float | None = None
    generation_time: float | None = None  # s

    def __repr__(self) -> str:
        return str(build_result_report(self))

    def _repr_html_(self) -> str:
        return build_result_report(self)._repr_html_()

    def summary(self) -> dict[str, Any]:
        """Return the fields as JSON-compatible values, without those that are as large as the mesh."""
        omitted = ("flux", "adjoint_flux", "current", "volumes", "cell_region", *_OUTLINES)
        return {
            item.name: to_builtin(getattr(self, item.name), keep_none=True)
            for item in fields(self)
            if item.name not in omitted
        }

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the result atomically, as an .npz file that `numpy.load` opens.

        Parameters
        ----------
        path : PathLike
            Path of the file.
        overwrite : bool
            Replace an existing file that is not a saved result.
        """
        arrays: dict[str, Any] = {"format": _FORMAT}
        for item in fields(self):
            value = getattr(self, item.name)
            if item.name in _MAPPINGS:
                arrays |= {f"{item.name}/{key}": part for key, part in value.items()}
            elif item.name == _ENTRY_RATES:
                for key, rates in value.items():
                    arrays |= {f"{item.name}/{key}/{reaction}": rate for reaction, rate in rates.items()}
            elif value is not None and item.name in _JSON_FIELDS:
                arrays[item.name] = json.dumps(value)
            elif value is not None:
                arrays[item.name] = np.array(value, str) if isinstance(value, tuple) else value
        with (
            reserve_output(path, RESULT_KIND, overwrite=overwrite),
            open_atomic_path(path) as temporary_path,
            zipfile.ZipFile(temporary_path, "w") as zip_file,
        ):
            # NumPy 2.0's savez leaves its ZipFile open after a failed write.
            for name, array in arrays.items():
                with zip_file.open(f"{name}.npy", "w", force_zip64=True) as stream:
                    np.lib.format.write_array(stream, np.asanyarray(array))

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a file written by `save`.

        Parameters
        ----------
        path : PathLike
            Path of the file.

        Returns
        -------
        Self
            The result.

        Raises
        ------
        InputError
            If the file is unreadable, damaged or not a result.
        """
        try:
            with np.load(path, allow_pickle=False) as file:
                arrays = {key: _convert_loaded_array(file[key]) for key in file}
            arrays |= {name: json.loads(arrays[name]) for name in _JSON_FIELDS if name in arrays}
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror or error}") from error
        except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"{path} is damaged, or is not a result saved by xsarchive") from error
        optional = (
            *_MAPPINGS,
            *_JSON_FIELDS,
            "region_volumes",
            "pin_power",
            *_OUTLINES,
            "k",
            "error_estimate",
            "y_edges",
            "energy_edges",
            "notes",
            "interpolation_error",
            _ENTRY_RATES,
            *_ADJOINT_FIELDS,
        )
        if str(arrays.get("format")) != _FORMAT or any(
            f.name not in (*arrays, *optional) for f in fields(cls)
        ):
            raise InputError(f"{path} is not a result saved by xsarchive")
        values: dict[str, Any] = {item.name: arrays.get(item.name) for item in fields(cls)}
        values["notes"] = values["notes"] or ()
        for name in (*_MAPPINGS, _ENTRY_RATES):
            values[name] = {
                key.partition("/")[2]: item for key, item in arrays.items() if key.startswith(f"{name}/")
            }
        rates: dict[str, dict[str, np.ndarray]] = {}
        for path_in_file, rate in values[_ENTRY_RATES].items():
            key, _, reaction = path_in_file.rpartition("/")
            rates.setdefault(key, {})[reaction] = rate
        values[_ENTRY_RATES] = rates
        return cls(**values)


def _convert_loaded_array(array: np.ndarray) -> Any:
    if array.ndim == 0:
        return array.item()
    return tuple(array.tolist()) if array.dtype.kind == "U" else array


def format_discretisation_error(error: Mapping[str, float | None]) -> str:
    """Describe a `Result.discretisation_error`."""
    in_k = "" if error["k"] is None else f"{error['k']:,.1f} pcm in k and "
    return f"{in_k}{error['flux']:.2%} in flux"


def build_result_report(result: Result) -> Report:
    """Build the summary that a result prints as.

    Parameters
    ----------
    result : Result
        The result to describe.

    Returns
    -------
    Report
        The eigenvalue, the balance and a table of the regions.
    """
    title = "fixed source" if result.k is None else f"k = {result.k:.6f}"
    *cell_counts, group_count = result.flux.shape
    balance, estimate = result.balance, result.error_estimate
    origin = "from sources and fission" if result.k is None else "from fission / k"
    properties = {
        "estimated error": None if estimate is None else f"{estimate:.1f} pcm, from the networks",
        "discretisation": result.discretisation_error
        and f"estimated error {format_discretisation_error(result.discretisation_error)}",
        "model": f"{result.model}, {format_count(group_count, 'group')}, P{result.legendre_order}",
        "geometry": f"{result.kind}, {' x '.join(f'{count:,}' for count in reversed(cell_counts))} cells",
        "converged": f"in {format_count(result.iterations, 'iteration')}, {result.seconds:.2f} s",
        "balance": f"{balance['source'] + balance['fission']:.6g} {origin}, "
        f"{balance['absorption']:.6g} absorbed, {balance['leakage']:.6g} net leakage",
        "adjoint k": result.adjoint_k and f"{result.adjoint_k:.6f}",
        "beta-effective": result.beta_effective and f"{1e5 * result.beta_effective:,.1f} pcm",
        "generation time": result.generation_time and f"{result.generation_time:.4e} s",
    }

    def integrate_by_region(rate: np.ndarray) -> np.ndarray:
        return np.bincount(
            result.cell_region.ravel(), (rate * result.volumes).ravel(), len(result.region_names)
        )

    columns = {"Mean flux": result.region_flux.sum(axis=1)}
    if result.y_edges is None:  # in x-y a cell may be shared between regions
        columns |= {
            "Absorption": integrate_by_region(result.absorption_rate),
            "Fission neutrons": integrate_by_region(result.fission_production),
        }
    rows = [
        (
            f"{index + 1} {name}",
            *(f"{column[index]:.4e}" if column[index] else "0" for column in columns.values()),
        )
        for index, name in enumerate(result.region_names[:MAX_REPORT_ROWS])
    ]
    notes = [*result.doubts, *result.notes, *describe_omitted_rows(len(result.region_names), "regions")]
    title += "" if result.trusted else "  NOT TRUSTED"
    tables = [Table(("Region", *columns), rows)]
    sensitivities = sorted(result.sensitivities.items(), key=lambda item: -abs(item[1]))
    for header, items, noun, style in (
        (("Response", "Value"), list(result.responses.items()), "responses", ".4e"),
        (("Density", "(dk/k) / (dN/N)"), sensitivities, "sensitivities", "+.4e"),
    ):
        if items:
            tables.append(
                Table(header, [(key, f"{value:{style}}") for key, value in items[:MAX_REPORT_ROWS]])
            )
            notes += describe_omitted_rows(len(items), noun)
    return Report(title, properties, tables, notes)
