"""Tests of shared data are skipped only if ../shared is absent."""

import os
import shutil
import subprocess
import sys

import pytest

from helpers import support

SAMPLE_TESTS = """
import pytest

def test_explicit_skip():
    pytest.skip("needs ../shared/data/a.h5")

@pytest.mark.parametrize("path", [])
def test_no_files(path):
    pass

def test_unrelated_skip():
    pytest.skip("needs Linux")
"""


def test_missing_file_skips_without_shared_directory_and_fails_with_it(tmp_path, monkeypatch):
    monkeypatch.setattr(support, "SHARED", tmp_path / "shared" / "data")
    outcomes = (pytest.skip.Exception, pytest.fail.Exception)
    with pytest.raises(outcomes, match=r"a\.h5") as absent:
        support.get_shared_path("a.h5")
    support.SHARED.mkdir(parents=True)
    with pytest.raises(outcomes, match=r"a\.h5") as incomplete:
        support.get_shared_path("a.h5")
    assert (absent.type, incomplete.type) == outcomes
    (support.SHARED / "a.h5").touch()
    assert support.get_shared_path("a.h5") == support.SHARED / "a.h5"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ci", "has_shared", "exit_status", "summary"),
    [
        ("true", True, 1, "1 failed, 1 skipped, 1 error"),
        ("true", False, 0, "3 skipped"),
        ("", True, 0, "3 skipped"),
    ],
)
def test_ci_fails_if_tests_of_present_shared_data_are_skipped(tmp_path, ci, has_shared, exit_status, summary):
    test_directory = tmp_path / "checkout" / "tests"
    (test_directory / "helpers").mkdir(parents=True)
    for name in ("conftest.py", "helpers/__init__.py", "helpers/support.py"):
        shutil.copy(support.REPOSITORY / "tests" / name, test_directory / name)
    (test_directory / "test_sample.py").write_text(SAMPLE_TESTS)
    if has_shared:
        (tmp_path / "shared").mkdir()
    process = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"],
        cwd=test_directory,
        env=os.environ | {"CI": ci, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == exit_status, process.stdout + process.stderr
    assert summary in process.stdout
