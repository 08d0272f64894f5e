"""Compact archives of multigroup cross sections, and S_N solvers that run directly from them.

Each public name is imported on first use, so importing this package loads no dependency.
"""

import importlib
from typing import TYPE_CHECKING

_NAMES_BY_MODULE = {
    "xsarchive.api.conversion": "convert",
    "xsarchive.api.cross_section_table": "CrossSectionTable",
    "xsarchive.api.difference_report": "Difference",
    "xsarchive.api.differences": "diff",
    "xsarchive.api.showing": "show",
    "xsarchive.api.solving": "open solve",
    "xsarchive.api.training": "collect train",
    "xsarchive.api.exporting": "export",
    "xsarchive.api.footprint": "Footprint inspect",
    "xsarchive.few_group.collapse": "collapse",
    "xsarchive.few_group.result": "CollapseResult",
    "xsarchive.studies.results": "SweepResults",
    "xsarchive.studies.sweep": "sweep",
    "xsarchive.api.verification": "verify Verification",
    "xsarchive_formats.archive.reader": "Archive",
    "xsarchive_formats.errors": (
        "XsArchiveError InputError DamagedArchiveError SourceChangedError LimitError MissingExtraError "
        "ResultError ConvergenceError UntrustedError AccuracyError"
    ),
    "xsarchive_formats.data.library": "Library",
    "xsarchive_formats.readers.merge": "read_library",
    "xsarchive_runtime.materials.material": "Material",
    "xsarchive_runtime.operators.premix_cache": "premix_cache",
    "xsarchive_runtime.problem.problem": "Mixture Problem Settings",
    "xsarchive_runtime.problem.geometry_1d": "Geometry Region",
    "xsarchive_runtime.problem.response": "Response",
    "xsarchive_runtime.results.result": "Result",
    "xsarchive_runtime.materials.store": "Store",
    "xsarchive_runtime.problem.geometry_xy": "XYGeometry Span Pin Lattice",
    "xsarchive_training.datasets.writer": "write_dataset",
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}
_SUBPACKAGES = ("examples", "plots")

if TYPE_CHECKING:
    from xsarchive import examples as examples
    from xsarchive import plots as plots
    from xsarchive.api.conversion import convert as convert
    from xsarchive.api.cross_section_table import CrossSectionTable as CrossSectionTable
    from xsarchive.api.difference_report import Difference as Difference
    from xsarchive.api.differences import diff as diff
    from xsarchive.api.exporting import export as export
    from xsarchive.api.footprint import Footprint as Footprint
    from xsarchive.api.footprint import inspect as inspect
    from xsarchive.api.showing import show as show
    from xsarchive.api.solving import open as open
    from xsarchive.api.solving import solve as solve
    from xsarchive.api.training import collect as collect
    from xsarchive.api.training import train as train
    from xsarchive.api.verification import Verification as Verification
    from xsarchive.api.verification import verify as verify
    from xsarchive.few_group.collapse import collapse as collapse
    from xsarchive.few_group.result import CollapseResult as CollapseResult
    from xsarchive.studies.results import SweepResults as SweepResults
    from xsarchive.studies.sweep import sweep as sweep
    from xsarchive_formats.archive.reader import Archive as Archive
    from xsarchive_formats.data.library import Library as Library
    from xsarchive_formats.errors import AccuracyError as AccuracyError
    from xsarchive_formats.errors import ConvergenceError as ConvergenceError
    from xsarchive_formats.errors import DamagedArchiveError as DamagedArchiveError
    from xsarchive_formats.errors import InputError as InputError
    from xsarchive_formats.errors import LimitError as LimitError
    from xsarchive_formats.errors import MissingExtraError as MissingExtraError
    from xsarchive_formats.errors import ResultError as ResultError
    from xsarchive_formats.errors import SourceChangedError as SourceChangedError
    from xsarchive_formats.errors import UntrustedError as UntrustedError
    from xsarchive_formats.errors import XsArchiveError as XsArchiveError
    from xsarchive_formats.readers.merge import read_library as read_library
    from xsarchive_runtime.materials.material import Material as Material
    from xsarchive_runtime.materials.store import Store as Store
    from xsarchive_runtime.operators.premix_cache import premix_cache as premix_cache
    from xsarchive_runtime.problem.geometry_1d import Geometry as Geometry
    from xsarchive_runtime.problem.geometry_1d import Region as Region
    from xsarchive_runtime.problem.geometry_xy import Lattice as Lattice
    from xsarchive_runtime.problem.geometry_xy import Pin as Pin
    from xsarchive_runtime.problem.geometry_xy import Span as Span
    from xsarchive_runtime.problem.geometry_xy import XYGeometry as XYGeometry
    from xsarchive_runtime.problem.problem import Mixture as Mixture
    from xsarchive_runtime.problem.problem import Problem as Problem
    from xsarchive_runtime.problem.problem import Settings as Settings
    from xsarchive_runtime.problem.response import Response as Response
    from xsarchive_runtime.results.result import Result as Result
    from xsarchive_training.datasets.writer import write_dataset as write_dataset

    __version__: str
else:
    __all__ = [name for name in _MODULE_BY_NAME if name != "open"]  # `import *` must not shadow the built-in

    def __getattr__(name: str) -> object:
        if name in _SUBPACKAGES:
            return importlib.import_module(f"{__name__}.{name}")
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version(__name__)
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULE_BY_NAME[name]), name)

    def __dir__() -> list[str]:
        return [*_MODULE_BY_NAME, "examples", "__version__"]  # help() would fail on plots without its extra
