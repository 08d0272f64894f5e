"""The library files of a directory."""

import logging
from collections.abc import Iterable
from pathlib import Path

from xsarchive_formats.errors import InputError
from xsarchive_formats.readers.files import LibraryFile
from xsarchive_formats.readers.recognition import detect_format
from xsarchive_formats.support.atomic_write import PathLike
from xsarchive_formats.support.validation import prefix_errors

_LOGGER = logging.getLogger("xsarchive")


def expand_library_directories(paths: Iterable[PathLike]) -> list[PathLike]:
    """Return `paths` with each directory replaced by its library files."""
    return [file for path in paths for file in (list_library_files(path) if Path(path).is_dir() else [path])]


def list_library_files(directory: PathLike) -> list[Path]:
    """Return the library files in `directory`, sorted by name.

    Subdirectories, hidden files and archives, such as an earlier output, are omitted. So are files in no
    supported format, with a warning.

    Raises
    ------
    InputError
        If there is no library file, or a file cannot be opened or decompressed.
    """
    paths = []
    for path in sorted(Path(directory).iterdir(), key=lambda path: path.name):
        if path.name.startswith(".") or path.is_dir():
            continue
        with prefix_errors(path):
            file = LibraryFile.from_path(path)
        try:
            if detect_format(file) != "djx":
                paths.append(path)
        except InputError as error:
            _LOGGER.warning("Skipping %s: %s", path, error)
    if not paths:
        raise InputError(f"the directory {directory} contains no library file other than archives")
    return paths
