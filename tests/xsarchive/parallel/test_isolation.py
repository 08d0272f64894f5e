"""Calls in a child process."""

import contextvars
import logging
import os
from functools import partial

import pytest

import xsarchive
from helpers.worker_probe import run_child_task
from xsarchive.parallel.isolation import call_isolated
from xsarchive_formats.support.atomic_write import reserve_output


def call_in_child(output, progress=None, action="return"):
    """Use a new context, in which isolation has its default state."""
    return contextvars.Context().run(call_isolated, partial(run_child_task, output, action), progress)


def test_the_result_progress_and_log_records_reach_the_parent(tmp_path, caplog):
    calls = []
    with caplog.at_level(logging.INFO, "xsarchive"), reserve_output(tmp_path / "out"):
        assert call_in_child(tmp_path / "out", lambda *arguments: calls.append(arguments)) != os.getpid()
    assert calls == [("writing", 0, 1)] and caplog.messages == ["started"]
    assert (tmp_path / "out").read_text() == "text"


@pytest.mark.parametrize(
    ("action", "error_type"), [("raise", xsarchive.AccuracyError), ("exit", xsarchive.LimitError)]
)
def test_a_failure_of_the_child_is_raised(tmp_path, action, error_type):
    with pytest.raises(error_type):
        call_in_child(tmp_path / "out", action=action)


def test_an_interrupted_parent_stops_the_child_before_it_writes(tmp_path):
    def raise_interrupt(stage, done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        call_in_child(tmp_path / "out", raise_interrupt)
    assert not list(tmp_path.iterdir())
