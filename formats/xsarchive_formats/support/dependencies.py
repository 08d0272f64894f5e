"""Importing optional dependencies."""

import importlib
from typing import Any

from xsarchive_formats.errors import MissingExtraError


def import_optional(module: str, extra: str) -> Any:
    """Import and return an optional dependency.

    Parameters
    ----------
    module : str
        The module name.
    extra : str
        The package extra that installs it.

    Raises
    ------
    MissingExtraError
        If the module is not installed.
    """
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"this needs {error.name}: install the '{extra}' extra, "
            f'with pip install ".[{extra}]" in the xsarchive checkout'
        ) from error
