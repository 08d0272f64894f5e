"""Importing, solving and training leave the state of the calling program unchanged."""

import os
import subprocess
import sys

import pytest

from helpers.support import REPOSITORY

HOST_PROGRAM = """
import logging, os, pickle, random, signal, sys
import numba.core.event, numpy as np

def get_state():
    listeners = {kind: list(items) for kind, items in numba.core.event._registered.items() if items}
    return (
        dict(os.environ), random.getstate(), pickle.dumps(np.random.get_state()), np.geterr(), listeners,
        list(logging.root.handlers), logging.root.level, list(map(signal.getsignal, (2, 15))), os.getcwd(),
    )

initial_state = get_state()
import xsarchive
xsarchive.solve("library.npz", "slab.toml")
stages = []
summary = xsarchive.train(
    sys.argv[1], "out.djx", model="djinn", preset="quick", steps=3, samples=64, accuracy=1e5,
    progress=lambda stage, done, total: stages.append(stage),
)
assert stages and summary["bytes"] == os.path.getsize("out.djx")
assert get_state() == initial_state and not {"tensorflow", "keras"} & set(sys.modules)
"""


@pytest.mark.slow
def test_the_host_keeps_its_environment_random_state_and_keras_backend(working_directory):
    command = [sys.executable, "-c", HOST_PROGRAM, REPOSITORY / "tests/fixtures/v1/flux.zarr"]
    subprocess.run(command, env=os.environ | {"KERAS_BACKEND": "jax"}, check=True)
