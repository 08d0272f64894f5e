"""Seeded property-based tests, and the rule that CI does not skip tests of shared data that is present."""

import os

import pytest
from hypothesis import HealthCheck, settings

from helpers.support import SHARED

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# The second reason is pytest's own, for a test that is parametrised over files of which none exists.
_MISSING_DATA_REASONS = ("../shared", "empty parameter set")


def _fail_shared_data_skip(report):
    if report.skipped and os.environ.get("CI") and SHARED.parent.is_dir() and type(report.longrepr) is tuple:
        reason = report.longrepr[2]
        if any(text in reason for text in _MISSING_DATA_REASONS):
            report.outcome, report.longrepr = "failed", f"CI is set and ../shared exists. {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_shared_data_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_shared_data_skip((yield))
