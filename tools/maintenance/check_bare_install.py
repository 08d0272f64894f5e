"""Run by the Python of a plain `pip install .`, outside the checkout: every model must solve there."""

import json
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from xsarchive import examples

FIXTURE_DIRECTORY = Path(__file__).resolve().parents[2] / "tests" / "fixtures" / "v1"
OPTIONAL_MODULES = ("scipy", "tensorflow", "keras", "sklearn", "zarr", "h5py")


def run_command(*arguments: object) -> subprocess.CompletedProcess[str]:
    program = Path(sys.executable).with_name("xsarchive")
    return subprocess.run([program, *map(str, arguments)], capture_output=True, text=True, check=False)


def check_k(archive: Path, problem: Path, expected: float, tolerance_pcm: float) -> None:
    solved = run_command("solve", archive, problem, "--json")
    assert solved.returncode == 0, solved.stderr
    k = json.loads(solved.stdout)["k"]
    assert abs(k - expected) <= tolerance_pcm * 1e-5, f"{archive.name}: k is {k}, expected {expected}"
    print(f"{archive.name}: k = {k:.6f}")


def main() -> None:
    present = [name for name in OPTIONAL_MODULES if find_spec(name)]
    assert not present, f"this is not a bare environment: it has {', '.join(present)}"
    with np.load(FIXTURE_DIRECTORY / "neural-answers.npz") as answers:
        for model in ("ae-djinn", "djinn"):
            check_k(
                FIXTURE_DIRECTORY / f"{model}.djx",
                FIXTURE_DIRECTORY / f"{model}.toml",
                answers[f"{model}/k"],
                tolerance_pcm=0.1,
            )
    name = "uh3-87/train/e15"
    with tempfile.TemporaryDirectory() as directory:
        archive = Path(directory, "bounded.djx")
        assert run_command("convert", examples.library("uh3-87"), "-o", archive).returncode == 0
        assert run_command("inspect", archive).returncode == 0
        check_k(archive, examples.problem(name), examples.reference(name).k, tolerance_pcm=2)
    rejected = run_command("demo")
    assert rejected.returncode == 2 and "'train' extra" in rejected.stderr, rejected.stderr


if __name__ == "__main__":
    main()
