"""A ctypes client of an exported native library, for tests and benchmarks."""

import ctypes
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

SCATTER, FISSION = range(2)


class NativeError(Exception):
    """A status other than 0, with the library's message."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Options(ctypes.Structure):
    """`xsa_options`."""

    _fields_ = (
        ("has_legendre_order", ctypes.c_int),
        ("legendre_order", ctypes.c_int),
        ("allow_untrusted", ctypes.c_int),
        ("escape_xs", ctypes.c_double),
        ("group_escape_xs", ctypes.c_void_p),
        ("sigma_zeros", ctypes.c_void_p),
    )


def convert_argument(value: Any) -> Any:
    """Convert an array, a string, a path, a float or options to its C type. Other values are unchanged."""
    if isinstance(value, np.ndarray):
        return value.ctypes.data_as(ctypes.c_void_p)
    if isinstance(value, str | Path):
        return str(value).encode()
    if isinstance(value, Options):
        return ctypes.byref(value)
    return ctypes.c_double(value) if isinstance(value, float) else value


class NativeLibrary:
    """The library in an exported `directory`, with `image_path` open. The default is its own image."""

    def __init__(self, directory: Path, image_path: Path | None = None) -> None:
        self.functions = ctypes.CDLL(str(directory.absolute() / "libxsarchive.so"))
        self.functions.xsa_get_last_error.restype = ctypes.c_char_p
        self.archive = ctypes.c_void_p()
        self.call_function(
            "open_archive", image_path or directory / "archive.dji", ctypes.byref(self.archive)
        )
        self.group_count = self.get_integer("get_group_count", self.archive)

    def call_function(self, name: str, *arguments: Any) -> None:
        """Call xsa_`name`, and raise NativeError unless it returns 0."""
        if status := getattr(self.functions, f"xsa_{name}")(*map(convert_argument, arguments)):
            raise NativeError(status, self.functions.xsa_get_last_error().decode(errors="replace"))

    def get_integer(self, name: str, handle: Any) -> int:
        value = ctypes.c_int()
        self.call_function(name, handle, ctypes.byref(value))
        return value.value

    def get_vector(self, name: str, *arguments: Any) -> np.ndarray:
        """Call a function whose last parameter receives one float64 for each group."""
        vector = np.full(self.group_count, np.nan)
        self.call_function(name, *arguments, vector)
        return vector

    def create_material(
        self,
        composition: Mapping[str, float],
        temperature: float | None = None,
        options: Options | None = None,
    ) -> ctypes.c_void_p:
        material, arguments = ctypes.c_void_p(), (*pack_composition(composition), float(temperature or 0))
        self.call_function(
            "create_material_with_options", self.archive, *arguments, options, ctypes.byref(material)
        )
        return material

    def compute_source(
        self,
        material: ctypes.c_void_p,
        flux: np.ndarray,
        matrix: int = SCATTER,
        moment: int = 0,
        groups: range | None = None,
        transpose: bool = False,
    ) -> np.ndarray:
        """Return the source of a C-contiguous `flux` [cell, group], in its type."""
        groups = range(self.group_count) if groups is None else groups
        source = np.full((len(flux), len(groups)), np.nan, flux.dtype)
        name = "compute_source_f32" if flux.dtype == np.float32 else "compute_source"
        selection = (matrix, moment, transpose, groups.start, groups.stop)
        self.call_function(name, material, *selection, ctypes.c_size_t(len(flux)), flux, source)
        return source


def pack_composition(composition: Mapping[str, float]) -> tuple[int, Any, np.ndarray]:
    """Return the arguments `entry_count`, `entry_names` and `densities`."""
    names = (ctypes.c_char_p * len(composition))(*(name.encode() for name in composition))
    return len(composition), names, np.array(list(composition.values()), np.float64)
