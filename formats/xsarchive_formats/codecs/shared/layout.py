"""The named arrays of one state, as the codecs with shared sections see them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from xsarchive_formats.data.factored import FactoredMatrix
from xsarchive_formats.data.library import CrossSections
from xsarchive_formats.data.source import EntryOperators
from xsarchive_formats.errors import InputError

Layout = dict[str, tuple[int, ...]]  # the shape of each vector, by name
_EXTRAS_PREFIX = "extras/"


def get_vectors(state: CrossSections) -> dict[str, np.ndarray]:
    """Return the arrays of `state` other than its scattering and fission matrices, by name."""
    vectors = {"total": state.total}
    if state.nu_fission is not None and state.chi is not None:
        vectors |= {"nu_fission": state.nu_fission, "chi": state.chi}
    return vectors | {_EXTRAS_PREFIX + name: np.asarray(array) for name, array in state.extras.items()}


def get_matrices(state: CrossSections) -> dict[str, np.ndarray]:
    """Return "scatter" and, unless it is absent or two vectors, "fission", each with shape (l, from, to)."""
    if state.nu_fission is None or state.chi is not None:
        return {"scatter": state.scatter}
    return {"scatter": state.scatter, "fission": state.nu_fission[None]}


def parse_layout(stored: Any) -> Layout:
    """Validate the `layout` key of a shared section's metadata."""
    if type(stored) is not dict or not all(
        type(shape) is list and len(shape) <= 8 and all(type(n) is int and 0 <= n < 1 << 24 for n in shape)
        for shape in stored.values()
    ):
        raise InputError("its layout is not a map of shapes")
    return {name: tuple(shape) for name, shape in stored.items()}


def count_values(layout: Layout) -> int:
    """Return the total size of the arrays of `layout`."""
    return sum(map(math.prod, layout.values()))


def split_values(layout: Layout, values: np.ndarray) -> dict[str, np.ndarray]:
    """Split the last axis of `values`, of length `count_values(layout)`, into views with those shapes."""
    arrays, offset = {}, 0
    for name, shape in layout.items():
        end = offset + math.prod(shape)
        arrays[name], offset = values[..., offset:end].reshape(values.shape[:-1] + shape), end
    return arrays


def build_operators(
    vectors: Mapping[str, np.ndarray], scatter: tuple[FactoredMatrix, ...], fission: FactoredMatrix | None
) -> EntryOperators:
    """Combine the `vectors` of `get_vectors` with the decoded matrices. Other names are ignored."""
    required = ("total", "nu_fission", "chi") if "chi" in vectors else ("total",)
    if any(name not in vectors or vectors[name].shape != (scatter[0].group_count,) for name in required):
        raise InputError(f"it lacks a value of {', '.join(required)} for each group")
    if not all(np.isfinite(vector).all() for vector in vectors.values()):
        raise InputError("a vector contains a value that is not finite")
    if "chi" in vectors:
        fission = FactoredMatrix.from_outer(vectors["nu_fission"], vectors["chi"])
    extras = {
        name.removeprefix(_EXTRAS_PREFIX): vector.copy()
        for name, vector in vectors.items()
        if name.startswith(_EXTRAS_PREFIX)
    }
    return EntryOperators(vectors["total"].copy(), scatter, fission, extras)
