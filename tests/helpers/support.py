"""Paths to the repository, its fixtures and the optional shared data."""

from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[3] / "shared" / "data"
REPOSITORY = Path(__file__).resolve().parents[2]
FAULT_FIXTURES = REPOSITORY / "tests" / "fixtures" / "faults"
VERSION_1_FIXTURES = REPOSITORY / "tests" / "fixtures" / "v1"
NJOY_FIXTURES = REPOSITORY / "tests" / "fixtures" / "njoy"


def get_shared_path(relative):
    """Return the path of a file in ../shared/data.

    The test is skipped if ../shared is absent, and fails if ../shared exists but lacks the file.
    """
    path = SHARED / relative
    if not SHARED.parent.is_dir():
        pytest.skip(f"needs ../shared/data/{relative}")
    if not path.exists():
        pytest.fail(f"../shared exists, but ../shared/data/{relative} is missing")
    return path
