"""Run the tests with the lowest version of each dependency that pyproject.toml declares. Requires `uv`.

Arguments that this script does not define are passed to pytest.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

ROOT_DIRECTORY = Path(__file__).resolve().parents[2]
PYTHON_VERSION = "3.11"  # the lower bound of requires-python


def build_environment(directory: Path) -> Path:
    """Create or update the virtual environment `directory`, and return the path of its interpreter."""
    python = directory / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        subprocess.run(["uv", "venv", "--python", PYTHON_VERSION, directory], check=True)
    # Without --upgrade, uv keeps an installed version that satisfies a bound which has since been lowered.
    options = ["--resolution", "lowest-direct", "--upgrade", "--editable", f"{ROOT_DIRECTORY}[dev]"]
    subprocess.run(["uv", "pip", "install", "--python", python, *options], check=True)
    return python


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--environment",
        type=Path,
        default=ROOT_DIRECTORY / "build" / "lowest-versions",
        help="directory of the virtual environment, which is created or reused",
    )
    options, pytest_arguments = parser.parse_known_args()
    python = build_environment(options.environment.absolute())
    sys.exit(subprocess.call([python, "-m", "pytest", *pytest_arguments], cwd=ROOT_DIRECTORY))


if __name__ == "__main__":
    main()
