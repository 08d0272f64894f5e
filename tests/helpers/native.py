"""Exports of the native library for tests."""

import os
import shutil
import subprocess
import sys

import pytest

import xsarchive
from tools.support.native_library import NativeLibrary


def require_programs(*names):
    """Skip the test if a program is missing, except in CI, which installs them."""
    missing = [name for name in names if shutil.which(name) is None]
    if sys.platform != "linux":
        pytest.skip("the native library needs Linux")
    if missing:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"not installed: {', '.join(missing)}")


def export_native(source, directory, **options):
    require_programs("cc")
    return xsarchive.export(source, directory, "native", **options).output


def load_native(source, directory, **options):
    return NativeLibrary(export_native(source, directory, **options))


def run_program(*command, **options):
    """Return the standard output of a command that must succeed."""
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout
