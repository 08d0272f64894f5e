"""Reading of fluxes with compositions from a plain Zarr group, such as xarray writes."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from xsarchive_formats.errors import InputError, XsArchiveError
from xsarchive_formats.support.atomic_write import PathLike
from xsarchive_formats.support.dependencies import import_optional
from xsarchive_formats.support.formatting import format_names
from xsarchive_runtime.problem.problem import Mixture, Problem

_GROUP_DIMENSIONS = ("group", "groups", "energy", "energy_group", "g")
_ENTRY_DIMENSIONS = ("entry", "entries", "nuclide", "nuclides", "isotope", "isotopes")
_COMPOSITION_NAMES = ("label", "composition", "compositions", "density", "densities")
_BLOCK_VALUE_COUNT = 1 << 22  # flux values that are read at once


class _Variable(NamedTuple):
    array: Any
    dimensions: tuple[str, ...]


class ExternalDataset:
    """A Zarr group with a flux array and the composition of each flux.

    Parameters
    ----------
    path : PathLike
        Directory of a Zarr version 2 or 3 group. docs/user-guide/flux-datasets.md lists its arrays.
    entry_names : Sequence[str]
        The entries of the library.
    group_count : int
        The number of groups of the library.
    """

    def __init__(self, path: PathLike, entry_names: Sequence[str], group_count: int) -> None:
        self._path = path
        with self._translate_errors():
            self._group = import_optional("zarr", "train").open_group(Path(path).resolve(), mode="r")
            self._arrays = dict(self._group.arrays())
            flux = self._find_array(["flux"])
            if flux is None:
                raise InputError(f"it has no array named flux, only {format_names(list(self._arrays))}")
            self._flux = _name_dimensions(flux, (), _GROUP_DIMENSIONS)
            self._group_dimension = _find_dimension(self._flux, _GROUP_DIMENSIONS)
            self._sizes = dict(zip(self._flux.dimensions, flux.shape, strict=True))
            if (flux_group_count := self._sizes.pop(self._group_dimension)) != group_count or not self._sizes:
                raise InputError(
                    f"flux has shape {flux.shape} and {flux_group_count} groups; "
                    f"expected [sample, {group_count}] for this library"
                )
            self._densities = self._find_densities(entry_names)
            temperature = self._find_array(["temperature"])
            self._temperature = (
                None if temperature is None else _name_dimensions(temperature, tuple(self._sizes))
            )

    def read_validation_problems(self) -> list[Problem]:
        """Return the validation problems that a copy of a dataset from `collect` may have kept."""
        with self._translate_errors():
            stored = self._group["problems"].attrs.get("held_back", []) if "problems" in self._group else []
            return [Problem.from_stored_dict(problem_dict) for problem_dict in stored]

    def iterate_samples(self) -> Iterator[tuple[Mixture, np.ndarray]]:
        """Yield pairs of a material and its flux [cell, group], reading one block at a time."""
        row_count, *other_sizes = self._sizes.values()
        step = max(1, _BLOCK_VALUE_COUNT * row_count // max(1, self._flux.array.size))
        for first_row in range(0, row_count, step):
            rows = slice(first_row, min(first_row + step, row_count))
            shape = (rows.stop - rows.start, *other_sizes)
            with self._translate_errors():
                flux = self._read_block(self._flux, rows, shape, self._group_dimension)
                names = [name for part_names, _, _ in self._densities for name in part_names]
                columns = [self._read_block(part, rows, shape, axis) for _, part, axis in self._densities]
                if self._temperature is None:
                    columns.append(np.full((len(flux), 1), float(self._group.attrs.get("temperature") or 0)))
                else:
                    columns.append(self._read_block(self._temperature, rows, shape, None))
                labels, indices = np.unique(np.hstack(columns), axis=0, return_inverse=True)
                mixtures = [
                    Mixture({n: d for n, d in zip(names, row, strict=False) if d}, row[-1] or None)
                    for row in labels.tolist()
                ]
            order = np.argsort(indices.ravel(), kind="stable")
            parts = np.split(flux[order], np.cumsum(np.bincount(indices.ravel()))[:-1])
            yield from zip(mixtures, parts, strict=True)

    def _find_array(self, names: Sequence[str]) -> Any:
        matches = [name for name in self._arrays if name.lower() in names]
        if len(matches) > 1:
            raise InputError(f"it has both {matches[0]} and {matches[1]}; keep one of them")
        return self._arrays[matches[0]] if matches else None

    def _find_densities(self, entry_names: Sequence[str]) -> list[tuple[list[str], _Variable, str | None]]:
        """Return each array of densities with its entry names and its entry dimension, if it has one."""
        array = self._find_array(_COMPOSITION_NAMES)
        by_entry = [name for name in entry_names if name in self._arrays]
        if (array is None) == (not by_entry):
            raise InputError(
                "it must give densities in one way: as an array composition[sample, entry], or as an array "
                f"for each entry. Its arrays are {format_names(list(self._arrays))}"
            )
        if array is None:
            # An array that is named like a nuclide but is not an entry would be left out silently.
            for name in self._arrays.keys() - by_entry:
                if re.match(r"[A-Z][a-z]?-?\d", name):
                    raise InputError(f"its array {name} is not an entry: {format_names(list(entry_names))}")
            dimensions = tuple(self._sizes)
            return [([name], _name_dimensions(self._arrays[name], dimensions), None) for name in by_entry]
        variable = _name_dimensions(array, tuple(self._sizes), _ENTRY_DIMENSIONS)
        dimension = _find_dimension(variable, _ENTRY_DIMENSIONS)
        if dimension in self._arrays:
            stored_names = self._arrays[dimension][...].tolist()
        else:
            stored_names = array.attrs.get("entries") or self._group.attrs.get("entries") or []
        names = [name.decode() if isinstance(name, bytes) else str(name) for name in stored_names]
        entry_count = array.shape[variable.dimensions.index(dimension)]
        if not len(set(names)) == len(names) == entry_count:
            raise InputError(
                f"{array.basename} has {entry_count} entries and {len(set(names))} distinct names: give the "
                f"names as the coordinate {dimension}, or as the attribute entries"
            )
        return [(names, variable, dimension)]

    def _read_block(
        self, variable: _Variable, rows: slice, shape: tuple[int, ...], last_dimension: str | None
    ) -> np.ndarray:
        """Read `rows` of the first sample dimension, broadcast to `shape`, as [sample, last dimension]."""
        array, dimensions = variable
        target = [*self._sizes, last_dimension]
        for dimension, size in zip(dimensions, array.shape, strict=True):
            if dimension != last_dimension and self._sizes.get(dimension) != size:
                raise InputError(
                    f"{array.basename} has the dimension {dimension} of length {size}, "
                    f"but the samples of flux have {self._sizes}"
                )
        values = np.asarray(array[tuple(rows if name == target[0] else slice(None) for name in dimensions)])
        if values.dtype.kind not in "fiu" or {"scale_factor", "add_offset"} & set(array.attrs):
            raise InputError(f"{array.basename} must hold unpacked real numbers, not {values.dtype}")
        if not np.isfinite(values).all():
            raise InputError(f"{array.basename} has a missing or non-finite value")
        present = [name for name in target if name in dimensions]
        values = values.transpose([dimensions.index(name) for name in present])
        values = values[tuple(slice(None) if name in present else None for name in target)]
        return np.broadcast_to(values, (*shape, values.shape[-1])).reshape(-1, values.shape[-1])

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except ImportError:
            raise
        except (KeyError, TypeError, ValueError, RuntimeError, OSError) as error:
            cause = error if isinstance(error, XsArchiveError) else repr(error)
            raise InputError(f"cannot read the fluxes in {self._path}: {cause}") from error


def _name_dimensions(
    array: Any, sample_dimensions: tuple[str, ...], last_dimensions: Sequence[str] = ()
) -> _Variable:
    """Return `array` with its stored dimension names, or else those of the leading axes of the flux."""
    stored = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    if stored and all(stored):
        return _Variable(array, tuple(stored))
    leading_count = array.ndim - bool(last_dimensions)
    leading = (*sample_dimensions, *(f"axis {axis}" for axis in range(len(sample_dimensions), leading_count)))
    return _Variable(array, (*leading[:leading_count], *last_dimensions[:1]))


def _find_dimension(variable: _Variable, names: Sequence[str]) -> str:
    """Return the dimension that has one of `names`, or else the last."""
    return next((name for name in variable.dimensions if name.lower() in names), variable.dimensions[-1])
