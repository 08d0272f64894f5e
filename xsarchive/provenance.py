"""The program's version and the digests of its inputs, which every report, result and export records."""

import hashlib
import json
import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xsarchive.inputs import ProblemLike, as_problem
from xsarchive_formats.archive.portable import compute_source_digest
from xsarchive_formats.archive.reader import Archive
from xsarchive_formats.data.library import Library

if TYPE_CHECKING:
    from xsarchive_runtime.materials.store import Store


def build_provenance(
    source: "Library | Archive | Store", problem: ProblemLike | None = None
) -> dict[str, str]:
    """Return the `version`, the `source_sha256` and, if `problem` is given, the `problem_sha256`."""
    digest = compute_source_digest(source) if isinstance(source, Library | Archive) else source.sha256
    provenance = {"version": get_version(), "source_sha256": digest}
    return provenance if problem is None else provenance | {"problem_sha256": compute_problem_digest(problem)}


def compute_problem_digest(problem: ProblemLike) -> str:
    """Return the SHA-256 digest of the file `problem`, or else of the problem as JSON."""
    if isinstance(problem, str | os.PathLike) and Path(problem).is_file():
        return hashlib.sha256(Path(problem).read_bytes()).hexdigest()
    return hashlib.sha256(json.dumps(as_problem(problem).to_dict(), sort_keys=True).encode()).hexdigest()


def list_original_files(store: "Store", names: Iterable[str]) -> list[dict[str, Any]]:
    """Return the name, format and digest of each file in the records of the entries `names`."""
    origins = (origin for name in names for origin in store.get_entry_info(name).record.sources)
    return [origin._asdict() for origin in dict.fromkeys(origins)]


@cache
def get_version() -> str:
    """Return the version of xsarchive."""
    from importlib.metadata import version  # deferred: the import takes 20 ms

    return version("xsarchive")
