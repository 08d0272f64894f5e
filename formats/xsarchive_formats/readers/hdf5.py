"""Validated reading of untrusted HDF5 files.

This uses h5py's low-level interface: for small libraries, its high-level objects cost more than the data.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from xsarchive_formats import limits
from xsarchive_formats.errors import InputError
from xsarchive_formats.readers.files import MAX_DENSE_BYTES, LibraryFile
from xsarchive_formats.support.dependencies import import_optional


@contextmanager
def open_hdf5(file: LibraryFile) -> Iterator["Hdf5Group"]:
    """Yield the root group of `file`, and convert h5py's exceptions to `InputError`."""
    h5py = import_optional("h5py", "convert")
    try:
        # HDF5 reads through the stream instead of the path, which may now denote another file.
        with file.open_stream() as stream, h5py.File(stream, "r") as handle:
            yield Hdf5Group(h5py, h5py.h5g.open(handle.id, b"/"), "")
    except InputError:
        raise
    except (OSError, KeyError, RuntimeError, TypeError, ValueError, OverflowError) as error:
        # h5py maps the HDF5 library's errors for a damaged file to all of these types.
        raise InputError(f"its HDF5 structure is damaged: {error}") from error


class Hdf5Group:
    """A read-only HDF5 group that rejects links and external storage."""

    def __init__(self, h5py: Any, handle: Any, path: str) -> None:
        self._h5py, self._handle, self._path = h5py, handle, path
        self._children: dict[str, Any] = {}

    def __len__(self) -> int:
        return self._handle.get_num_objs()

    @cached_property
    def names(self) -> list[str]:
        """The names of the members."""
        encoded_names: list[bytes] = []
        self._handle.links.iterate(encoded_names.append)
        return [name.decode() for name in encoded_names]

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def _open_child(self, name: str) -> Any:
        """Open the member `name`. Only hard links are followed: other links can refer to any file."""
        if name not in self._children:
            links, key = self._handle.links, name.encode()
            if not links.exists(key):
                raise InputError(f"{self._path or 'its root'} has no {name!r}")
            if links.get_info(key).type != self._h5py.h5l.TYPE_HARD:
                raise InputError(f"{self._path}/{name} is a link, and links are not followed")
            child = self._h5py.h5o.open(self._handle, key)
            is_group = isinstance(child, self._h5py.h5g.GroupID)
            self._children[name] = Hdf5Group(self._h5py, child, f"{self._path}/{name}") if is_group else child
        return self._children[name]

    def is_group(self, name: str) -> bool:
        """Return whether the member `name` is a group."""
        return isinstance(self._open_child(name), Hdf5Group)

    def get_group(self, name: str) -> "Hdf5Group":
        """Return the member `name`, which must be a group."""
        if not self.is_group(name):
            raise InputError(f"{self._path}/{name} is not an HDF5 group")
        return self._open_child(name)

    def get_shape(self, name: str) -> tuple[int, ...] | None:
        """Return the shape of the member `name`, or None unless it is a numeric dataset."""
        h5t, child = self._h5py.h5t, self._open_child(name)
        is_dataset = isinstance(child, self._h5py.h5d.DatasetID)
        return (
            child.shape if is_dataset and child.get_type().get_class() in (h5t.FLOAT, h5t.INTEGER) else None
        )

    def read_dataset(
        self, name: str, *shapes: tuple[int, ...], require_finite: bool = True, start: int = 0
    ) -> np.ndarray:
        """Read a numeric dataset after validating its shape and storage.

        Parameters
        ----------
        name : str
            Name of the dataset in this group.
        *shapes : tuple[int, ...]
            The accepted shapes.
        require_finite : bool
            Whether NaN and infinity are errors.
        start : int
            The first index to read, if the dataset has one axis.

        Returns
        -------
        np.ndarray
            float64 values.
        """
        h5py, path, shape = self._h5py, f"{self._path}/{name}", self.get_shape(name)
        if shape is None:
            raise InputError(f"{path} is not a numeric dataset")
        if shape not in shapes:
            raise InputError(
                f"{path} has shape {shape}, expected {' or '.join(dict.fromkeys(map(str, shapes)))}"
            )
        limits.check_limit(f"the size in bytes of {path}", 8 * math.prod(shape), MAX_DENSE_BYTES)
        creation_properties = self._open_child(name).get_create_plist()
        layout = creation_properties.get_layout()
        if creation_properties.get_external_count() or layout == h5py.h5d.VIRTUAL:
            raise InputError(f"{path} stores its data in another file")
        if layout == h5py.h5d.CHUNKED and math.prod(creation_properties.get_chunk()) > max(
            math.prod(shape), 1 << 22
        ):
            raise InputError(
                f"{path} has chunk shape {creation_properties.get_chunk()}, far larger than its shape {shape}"
            )
        values = np.zeros(shape[0] - start if start else shape)
        memory_space = file_space = h5py.h5s.ALL
        if start:
            memory_space, file_space = (
                h5py.h5s.create_simple(values.shape),
                self._open_child(name).get_space(),
            )
            file_space.select_hyperslab((start,), values.shape)
        self._open_child(name).read(memory_space, file_space, values, h5py.h5t.NATIVE_DOUBLE)
        if require_finite and not np.isfinite(values).all():
            index = np.argwhere(~np.isfinite(values))[0] + start
            raise InputError(f"{path} is not finite at index {index.tolist()}")
        return values

    def read_attribute_array(self, name: str) -> np.ndarray | None:
        """Return the attribute `name` as an array, or None if it is absent."""
        if not self._h5py.h5a.exists(self._handle, name.encode()):
            return None
        stored = self._h5py.h5a.open(self._handle, name.encode())
        values = np.zeros(stored.shape, stored.dtype)
        stored.read(values)
        return values

    def read_attribute(self, name: str, value_type: type, default: Any = None) -> Any:
        """Read an attribute that is stored as a scalar or a one-element array.

        Parameters
        ----------
        name : str
            Name of the attribute.
        value_type : type
            `str`, `int`, `float` or `bool`.
        default : Any
            The value of an absent attribute. If None, the attribute is required.

        Returns
        -------
        Any
            The value, converted to `value_type`.
        """
        if (array := self.read_attribute_array(name)) is None:
            if default is None:
                raise InputError(f"{self._path or 'its root'} has no attribute {name!r}")
            return default
        values = array.ravel().tolist()
        if len(values) == 1:
            value = values[0].decode(errors="replace") if isinstance(values[0], bytes) else values[0]
            if (
                isinstance(value, str)
                if value_type is str
                else isinstance(value, int | float) and value_type(value) == value
            ):
                return value_type(value)
        raise InputError(
            f"attribute {name!r} of {self._path or '/'} is {values[:4]}, expected one {value_type.__name__}"
        )
