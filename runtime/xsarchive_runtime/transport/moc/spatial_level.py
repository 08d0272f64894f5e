"""What the levels that differ only in their directions have in common."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from xsarchive_runtime.mesh.source_regions import BlockMesh
from xsarchive_runtime.transport.moc.basis import Bases, build_bases

_Value = TypeVar("_Value")


class SpatialLevel:
    """The blocks and bases of one index of the space axis, and the operators that were built on them."""

    def __init__(self, blocks: BlockMesh, degree: int) -> None:
        self.blocks, self._degree = blocks, degree
        self._operators: dict[str, tuple[tuple[np.ndarray, ...], Any]] = {}

    @cached_property
    def bases(self) -> Bases:
        return build_bases(self.blocks.shapes, self._degree)

    def build_once(self, name: str, build: Callable[..., _Value], *arrays: np.ndarray) -> _Value:
        """Return `build(*arrays)`, or the latest operator `name` if it was built from equal `arrays`."""
        latest = self._operators.get(name)
        if latest is None or not all(map(np.array_equal, latest[0], arrays)):
            latest = self._operators[name] = arrays, build(*arrays)
        return latest[1]
