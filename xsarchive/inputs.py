"""Normalisation of the public functions' arguments, each a path or an object, to one type."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from xsarchive_formats.archive.reader import Archive
from xsarchive_formats.data.library import Library
from xsarchive_formats.errors import InputError
from xsarchive_formats.support.atomic_write import PathLike
from xsarchive_runtime.problem.problem import Problem

if TYPE_CHECKING:
    from xsarchive_runtime.materials.store import Store

SourceLike: TypeAlias = "PathLike | bytes | Library | Archive | Store"
ProblemLike: TypeAlias = PathLike | Problem | Mapping[str, Any]
_BYTES_TYPES = (bytes, bytearray, memoryview)  # the contents of an archive


def as_store(source: SourceLike, **reader_options: Any) -> "Store":
    """Return `source` as a `Store`, opening it with the reader options `reader_options` if it is a path."""
    from xsarchive_runtime.materials.store import Store, open_store

    if isinstance(source, _BYTES_TYPES):
        return open_store(bytes(source), **reader_options)
    if isinstance(source, str | os.PathLike):
        return open_store(source, **reader_options)
    _reject_reader_options(reader_options)
    if not isinstance(source, Store | Library | Archive):
        raise InputError(f"expected a path, Library, Archive or Store, not {type(source).__name__}")
    return source if isinstance(source, Store) else Store(source)


def as_source(source: SourceLike, **reader_options: Any) -> Library | Archive:
    """Return the `Library` or `Archive` of `source`, opening it with `reader_options` if it is a path."""
    opened = as_store(source, **reader_options).source
    if not isinstance(opened, Library | Archive):
        raise InputError(f"expected a library or an archive, not a store of {type(opened).__name__}")
    return opened


def as_archive(source: SourceLike) -> Archive:
    """Return the `Archive` of `source`. Raise `InputError` if `source` is a library."""
    opened = Archive(source) if isinstance(source, str | os.PathLike) else as_source(source)
    if not isinstance(opened, Archive):
        raise InputError("expected an archive, not a library: convert the library first")
    return opened


def is_paths(source: object) -> bool:
    """Test whether `source` is a path or a sequence of paths, rather than an open source or bytes."""
    return isinstance(source, str | os.PathLike | Sequence) and not isinstance(source, _BYTES_TYPES)


def as_library(sources: "SourceLike | Sequence[PathLike]", **reader_options: Any) -> Library:
    """Return `sources` as one `Library`, merging several files and decoding an archive's matrices."""
    if is_paths(sources):
        from xsarchive_formats.readers.merge import read_libraries

        return read_libraries(ensure_list(sources), **reader_options)
    source = as_source(cast(SourceLike, sources), **reader_options)
    return source.library() if isinstance(source, Archive) else source


def get_reader_notes(source: Library | Archive) -> list[str]:
    """Return the notes on all entries of `source`, a `Library` or an `Archive`."""
    return list(source.notes if isinstance(source, Library) else source.provenance["notes"])


def as_problem(problem: ProblemLike) -> Problem:
    """Return `problem`, a TOML file, a dict or a `Problem`, as a validated `Problem`."""
    if isinstance(problem, Problem):
        return problem
    if isinstance(problem, Mapping):
        return Problem.from_dict(problem)
    if not isinstance(problem, str | os.PathLike):
        raise InputError(f"expected a problem, its file or a dict, not {type(problem).__name__}")
    return Problem.from_file(problem)


def expand_problem_directories(problems: ProblemLike | Iterable[ProblemLike]) -> list[ProblemLike]:
    """Return `problems` as a list, with each directory replaced by its sorted `.toml` files."""
    expanded: list[ProblemLike] = []
    for problem in ensure_list(problems):
        if isinstance(problem, str | os.PathLike) and Path(problem).is_dir():
            files = sorted(Path(problem).glob("[!.]*.[tT][oO][mM][lL]"))
            if not files:
                raise InputError(f"the directory {problem} contains no .toml problem files")
            expanded += files
        else:
            expanded.append(problem)
    return expanded


def ensure_list(value: Any) -> list[Any]:
    """Return the items of an iterable as a list, and wrap a string, bytes, mapping or scalar in one."""
    is_collection = isinstance(value, Iterable) and not isinstance(value, (str, Mapping, *_BYTES_TYPES))
    return list(value) if is_collection else [value]


def list_input_files(*inputs: Any) -> list[Any]:
    """Return `inputs` flattened for `check_output`, with each open source replaced by its files."""
    sources = [getattr(item, "source", item) for argument in inputs for item in ensure_list(argument)]
    sources += [path for item in sources if isinstance(item, Library) for path in item.paths]
    return [item.container.sections[0].content if isinstance(item, Archive) else item for item in sources]


def _reject_reader_options(reader_options: Mapping[str, Any]) -> None:
    if reader_options:
        raise InputError(
            f"{', '.join(reader_options)} applies when a file is read, and this source is already open"
        )


def split_reader_options(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split `options` into the options of `read_library` and the others."""
    from xsarchive_formats.readers.options import ReadOptions

    names = {
        "select",
        "exclude",
        "replace",
        "rename",
        "accept_defects",
        *(field.name for field in fields(ReadOptions)),
    }
    reader_options = {name: value for name, value in options.items() if name in names}
    return reader_options, {name: value for name, value in options.items() if name not in names}
