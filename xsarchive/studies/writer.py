"""Writing a study's Zarr directory. A batch is one chunk of each array, committed by its status chunk."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from xsarchive.studies.design import BatchSlices, StudyDesign
from xsarchive.studies.parameters import Parameter
from xsarchive_formats.errors import InputError
from xsarchive_formats.support.atomic_write import PathLike, open_atomic_directory, read_zarr_attributes
from xsarchive_formats.support.dependencies import import_optional

FORMAT, VERSION = "xsarchive-sweep", 1
STATUSES = ("ok", "untrusted", "failed", "pending")


class _Column(NamedTuple):
    long_name: str
    units: str = ""
    fill_value: Any = np.nan
    axes: tuple[str, ...] = ()


_COLUMNS = {
    "k": _Column("k"),
    "leakage": _Column("leakage", "neutrons/s"),
    "region_flux": _Column("volume-averaged scalar flux", "1/(cm2 s)", axes=("region", "group")),
    "error_estimate": _Column("a neural archive's estimate of its own error", "pcm"),
    "untrusted_k": _Column("k of an untrusted case"),
    "iterations": _Column("iterations", fill_value=0),
    "seconds": _Column("time spent solving", "s"),
    "message": _Column("why a case is untrusted or failed", fill_value=""),
    # The status is written last, as it commits the other arrays.
    "status": _Column("ok, untrusted, failed or pending", fill_value="pending"),
}


@dataclass(frozen=True)
class StudySchema:
    """The design, parameters, regions and groups that determine a study's arrays."""

    design: StudyDesign
    parameters: Sequence[Parameter]
    searched: Parameter | None
    region_names: Sequence[str]
    group_count: int
    edges: np.ndarray | None

    @property
    def dimensions(self) -> list[str]:
        """The names of the case dimensions."""
        return ["case"] if self.design.is_list else [parameter.label for parameter in self.parameters]

    @property
    def columns(self) -> dict[str, _Column]:
        """The output arrays by name, in the order of writing."""
        searched = self.searched
        return (
            {searched.label: _Column(f"critical {searched.name}", searched.units)} if searched else {}
        ) | _COLUMNS


class StudyWriter:
    """Creates a study's directory, or reopens one to resume it.

    Parameters
    ----------
    directory : path
        The Zarr directory.
    schema : StudySchema
        Determines the arrays.
    description : mapping
        The group's attributes. An existing directory must have the same "fingerprint".
    """

    def __init__(self, directory: PathLike, schema: StudySchema, description: Mapping[str, Any]) -> None:
        zarr = import_optional("zarr", "sweep")
        stored_attributes = read_zarr_attributes(directory, FORMAT)
        if not stored_attributes:
            with open_atomic_directory(directory) as temporary_directory:
                _create_arrays(zarr, temporary_directory, schema, description)
        elif stored_attributes.get("fingerprint") != description["fingerprint"]:
            raise InputError(f"{directory} contains a different sweep; remove it, or choose another name")
        group = zarr.open_group(Path(directory), mode="r+")
        self._columns = schema.columns
        # A study of version 0.1.0 stores a non-ASCII parameter name under another label.
        stored_names = {schema.searched.label: group.attrs["searched"]} if schema.searched else {}
        self._arrays = {name: group[stored_names.get(name, name)] for name in self._columns}
        self._required_names = [*stored_names, "leakage", "region_flux", "seconds"]
        self._required_names += [] if description["fixed_source"] else ["k"]
        self.pending = np.ones(schema.design.shape, bool)
        for batch in schema.design.iterate_batches() if stored_attributes else ():
            self.pending[batch] = ~self._find_finished_cases(batch)
        provenance, stored_provenance = description["provenance"], stored_attributes.get("provenance")
        if stored_attributes and self.pending.any() and stored_provenance != provenance:
            earlier = [*stored_attributes.get("earlier_provenance", ()), stored_provenance]
            group.update_attributes({"provenance": provenance, "earlier_provenance": earlier})

    def _read_chunk(self, name: str, batch: BatchSlices) -> np.ndarray:
        """Read the chunk `batch` of an array. A damaged chunk, like a missing one, has the fill value."""
        array = self._arrays[name]
        try:
            return np.array(array[batch], array.dtype)
        except (ValueError, RuntimeError):
            shape = (*self.pending[batch].shape, *array.shape[len(batch) :])
            return np.full(shape, self._columns[name].fill_value, array.dtype)

    def _find_finished_cases(self, batch: BatchSlices) -> np.ndarray:
        """Return whether each case of `batch` has all its data, and did not fail for lack of memory."""
        status = self._read_chunk("status", batch)
        if (status == "pending").all():
            return np.zeros(status.shape, bool)

        def has_values(*names: str) -> np.ndarray:
            chunks = (self._read_chunk(name, batch).reshape(*status.shape, -1) for name in names)
            return np.all([~np.isnan(chunk).any(axis=-1) for chunk in chunks], axis=0)

        is_finished = (status == "ok") & has_values(*self._required_names)
        if (status != "ok").any():
            message = self._read_chunk("message", batch)
            is_failure_final = (status == "failed") & (np.strings.find(message, "memory") < 0)
            is_untrusted = (status == "untrusted") & has_values(
                "untrusted_k" if "k" in self._required_names else "seconds"
            )
            is_finished |= (message != "") & (is_failure_final | is_untrusted)
        return is_finished

    def write_batch(self, batch: BatchSlices, outcomes: Sequence[Mapping[str, Any]]) -> None:
        """Write `outcomes`, one mapping of array name to value per case, to the chunks of `batch`.

        Cases that are not pending keep their stored values.
        """
        shape = tuple(axis_slice.stop - axis_slice.start for axis_slice in batch)
        for name, array in self._arrays.items():
            case_shape = array.shape[len(shape) :]
            values = np.full((len(outcomes), *case_shape), self._columns[name].fill_value, array.dtype)
            for index, outcome in enumerate(outcomes):
                if outcome.get(name) is not None:
                    values[index] = outcome[name]
            values, is_finished = values.reshape(shape + case_shape), ~self.pending[batch]
            if is_finished.any():
                values[is_finished] = self._read_chunk(name, batch)[is_finished]
            array[batch] = values


def _create_arrays(zarr: Any, directory: Path, schema: StudySchema, description: Mapping[str, Any]) -> None:
    design = schema.design
    labels = [parameter.label for parameter in schema.parameters]
    attributes = {
        "format": FORMAT,
        "version": VERSION,
        "parameters": labels,
        "searched": schema.searched and schema.searched.label,
        **description,
    }
    group = zarr.create_group(directory, zarr_format=3, attributes=attributes)

    def write_coordinate(name: str, dimension: str, values: Any, long_name: str, units: str = "") -> None:
        array = np.asarray(values)
        dtype = str if array.dtype.kind == "U" else array.dtype
        attributes = {"long_name": long_name, "units": units}
        group.create_array(
            name, shape=array.shape, dtype=dtype, dimension_names=[dimension], attributes=attributes
        )[:] = array

    for parameter, values in zip(schema.parameters, design.values, strict=True):
        dimension = "case" if design.is_list else parameter.label
        write_coordinate(parameter.label, dimension, values, parameter.name, parameter.units)
    write_coordinate("region", "region", np.arange(len(schema.region_names)) + 1, "region, counted from 1")
    write_coordinate("region_name", "region", schema.region_names, "the region's material")
    write_coordinate(
        "group", "group", np.arange(schema.group_count) + 1, "energy group, counted from 1, fastest first"
    )
    coordinates_by_dimension = {
        "case": labels if design.is_list else [],
        "region": ["region_name"],
        "group": [],
    }
    if schema.edges is not None:
        write_coordinate("upper_energy", "group", schema.edges[:-1], "the group's upper edge", "eV")
        write_coordinate("lower_energy", "group", schema.edges[1:], "the group's lower edge", "eV")
        coordinates_by_dimension["group"] = ["upper_energy", "lower_energy"]

    lengths = {"region": len(schema.region_names), "group": schema.group_count}
    for name, column in schema.columns.items():
        case_shape = tuple(lengths[axis] for axis in column.axes)
        dimensions = [*schema.dimensions, *column.axes]
        coordinates = " ".join(
            label for dimension in dimensions for label in coordinates_by_dimension.get(dimension, ())
        )
        group.create_array(
            name,
            shape=design.shape + case_shape,
            chunks=design.chunk + case_shape,
            dtype=type(column.fill_value),
            fill_value=column.fill_value,
            dimension_names=dimensions,
            attributes={"long_name": column.long_name, "units": column.units, "coordinates": coordinates},
        )
    with warnings.catch_warnings():
        # Zarr warns that this is not yet in its specification, and xarray warns if it is missing.
        warnings.filterwarnings("ignore", "Consolidated metadata")
        zarr.consolidate_metadata(directory)
