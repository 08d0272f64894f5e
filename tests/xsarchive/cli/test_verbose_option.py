"""--verbose logs stages and iterations to standard error, and changes nothing else."""

import logging

import click
import pytest

import xsarchive
from helpers.commands import run_command
from xsarchive.cli import COMMANDS, commands

pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_the_option(name):
    command = commands.get_command(None, name)
    for subcommand in command.commands.values() if isinstance(command, click.Group) else [command]:
        assert sum("--verbose" in option.opts for option in subcommand.params) == 1


@pytest.mark.parametrize(
    ("command_line", "expected_messages"),
    [
        (
            "convert library.npz -o b.djx --model lossless",
            ["INFO Encoding 2 entries of 6 groups", "DEBUG Encoding entry water", "INFO Wrote b.djx"],
        ),
        ("verify a.djx --against library.npz", ["INFO Checking the integrity", "DEBUG Checking entry fuel"]),
        ("export a.djx -o b.npz", ["INFO Exporting fuel, water to b.npz"]),
        (
            "sweep a.djx slab.toml --vary fuel.width=1,2 -j 1 -o b.zarr",
            ["INFO Sweeping 2 cases", "DEBUG Completed 2 of 2 cases"],
        ),
    ],
)
def test_messages_go_to_standard_error_only_on_request(command_line, expected_messages):
    xsarchive.convert("library.npz", "a.djx", model="lossless")
    verbose = run_command(*command_line.split(), "--verbose")
    default = run_command(*command_line.split())
    assert all(message in verbose.stderr for message in expected_messages), verbose.stderr
    assert "INFO" not in default.stderr and "DEBUG" not in default.stderr
    assert verbose.stdout == default.stdout


def test_the_logger_is_restored_after_a_usage_error():
    logger = logging.getLogger("xsarchive")
    initial_state = logger.level, list(logger.handlers)
    run_command("inspect", "--verbose", "missing.djx", status=2)
    assert (logger.level, logger.handlers) == initial_state


def test_control_characters_in_logged_names_are_escaped():
    arguments = ["convert", "library.npz", "-o", "a.djx", "--model", "lossless", "--verbose"]
    stderr = run_command(*arguments, "--rename", "fuel=fuel\x9b2J").stderr
    assert r"fuel\x9b2J" in stderr and "\x9b" not in stderr
