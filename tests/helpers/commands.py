"""Running commands in the test process, on small inputs with known results."""

import json
from pathlib import Path

import numpy as np
from click.testing import CliRunner

from tools.support.random_library import make_random_library
from xsarchive.cli import commands

SLAB = """
[materials.fuel]
composition = { fuel = 1.0, water = 0.2 }

[materials.water]
composition = { water = 1.0 }

[geometry]
kind = "slab"
left = "reflective"
right = "vacuum"
regions = [{ material = "fuel", width = 2.0, cells = 8 }, { material = "water", width = 3.0, cells = 6 }]

[solver]
spatial_scheme = "diamond"
angles = 4
"""


def run_command(*arguments, status=0):
    result = CliRunner().invoke(
        commands, list(map(str, arguments)), prog_name="xsarchive", catch_exceptions=False
    )
    assert result.exit_code == status, result.output
    return result


def run_json(*arguments, status=0):
    return json.loads(run_command(*arguments, "--json", status=status).stdout)


def run_expecting_error(*arguments, status=2):
    """Run a command that must fail with empty standard output, and return its standard error."""
    result = run_command(*arguments, status=status)
    assert not result.stdout
    return result.stderr


def write_inputs(directory, group_count=6):
    """Write library.npz, from `make_random_library`, and slab.toml into `directory`."""
    library = make_random_library(groups=group_count)
    states = [library.read(name) for name in library.entries]
    np.savez(
        Path(directory, "library.npz"),
        names=list(library.entries),
        edges=library.edges,
        total=[state.total for state in states],
        scatter=[state.scatter for state in states],
        nu_fission=[states[0].nu_fission, np.zeros((group_count, group_count))],
    )
    Path(directory, "slab.toml").write_text(SLAB)


def read_directory_contents(directory):
    """Return the bytes of every file under `directory`, by relative path."""
    return {
        str(path.relative_to(directory)): path.read_bytes()
        for path in Path(directory).rglob("*")
        if path.is_file()
    }
