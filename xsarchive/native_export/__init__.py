"""A shared library and an image of an archive, for solvers in C, C++ and Fortran."""

import json
import os
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from xsarchive.native_export.fortran import generate_fortran_module
from xsarchive_formats.errors import InputError
from xsarchive_formats.support.atomic_write import PathLike, open_atomic_directory
from xsarchive_formats.support.formatting import Progress
from xsarchive_runtime.backend.processors import resolve_target_cpu
from xsarchive_runtime.materials.store import Store

_LIBRARY_NAME = "libxsarchive.so"
_TEMPLATE_NAMES = ("xsarchive.pc", "xsarchive-config.cmake")


def write_native_library(
    directory: PathLike,
    store: Store,
    names: Sequence[str],
    legendre_order: int | None,
    target_cpu: str | None,
    provenance: Mapping[str, Any],
    progress: Progress | None,
) -> list[str]:
    """Write the library, its image, its C and Fortran interfaces, and its CMake and pkg-config files.

    Parameters
    ----------
    directory : path
        The output, which must be absent or empty.
    store : Store
        The cross sections.
    names : sequence of str
        The entries to include.
    legendre_order : int, optional
        Highest Legendre moment to keep. The default keeps all moments.
    target_cpu : str, optional
        The oldest processor to support. The default is the newest that this machine supports.
    provenance : mapping
        The program's `version` and the digests of the inputs, for `provenance.json`.
    progress : callable, optional
        Called as `progress(stage, done, total)`.

    Returns
    -------
    list of str
        Notes on the limitations of the library.
    """
    target_cpu, linker = resolve_target_cpu(target_cpu), _find_linker()
    # These modules import on Linux only, which `resolve_target_cpu` has checked.
    from xsarchive_runtime.capi.exports import HEADER_PATH, compile_library, read_prototypes
    from xsarchive_runtime.capi.image_writer import build_image

    with open_atomic_directory(directory) as temporary_directory:
        (temporary_directory / "archive.dji").write_bytes(build_image(store, names, legendre_order, progress))
        _link_library(linker, compile_library(target_cpu), temporary_directory / _LIBRARY_NAME)
        shutil.copyfile(HEADER_PATH, temporary_directory / HEADER_PATH.name)
        (temporary_directory / "xsarchive.f90").write_text(generate_fortran_module(read_prototypes()))
        for name in _TEMPLATE_NAMES:
            template = Path(__file__).with_name(f"{name}.in").read_text()
            (temporary_directory / name).write_text(template.replace("@VERSION@", provenance["version"]))
        (temporary_directory / "provenance.json").write_text(json.dumps(provenance, indent=2) + "\n")
    return [f"the library runs on {target_cpu} processors and newer ones; --target-cpu selects another level"]


def _find_linker() -> list[str]:
    command = shlex.split(os.environ.get("CC", "")) or ["cc"]
    if shutil.which(command[0]) is None:
        raise InputError(f"format native links with {command[0]}, which was not found: install it, or set CC")
    return command


def _link_library(linker: list[str], objects: Sequence[bytes], library_path: Path) -> None:
    with TemporaryDirectory() as build_directory:
        object_names = [f"{index}.o" for index in range(len(objects))]
        for name, content in zip(object_names, objects, strict=True):
            Path(build_directory, name).write_bytes(content)
        Path(build_directory, "exports.map").write_text("{ global: xsa_*; local: *; };")
        options = f"-Wl,-soname,{_LIBRARY_NAME},--no-undefined,--version-script=exports.map,-z,noexecstack,-s"
        command = [*linker, "-shared", "-o", _LIBRARY_NAME, *object_names, options, "-lm"]
        process = subprocess.run(
            command, cwd=build_directory, capture_output=True, text=True, errors="replace"
        )
        if process.returncode:
            raise InputError(
                f"{shlex.join(linker)} failed to link the library: {process.stderr.strip()[-2000:]}"
            )
        shutil.copy(Path(build_directory, _LIBRARY_NAME), library_path)
