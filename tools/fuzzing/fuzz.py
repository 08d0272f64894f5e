"""Fuzz our parsers with atheris (pip install atheris), each in a process of its own.

A finding is any exception but InputError, a warning, a crash or a hang. Each is printed once and its
file is kept in the work directory, with the corpus, from which a later run continues.
"""

import argparse
import contextlib
import re
import resource
import subprocess
import sys
import traceback
import warnings
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["xsarchive_formats", "xsarchive_runtime"]):
    import xsarchive_formats.codecs.neural.codec  # noqa: F401  (archives import it too late to be instrumented)
    from tools.fuzzing.targets import TARGETS
    from xsarchive_formats import limits
    from xsarchive_formats.errors import InputError

ROUND_SECONDS = 60  # an instrumented process grows by some kB a run, so each round has a new one


def fuzz_target(name: str, work_directory: Path, seconds: int) -> None:
    target, corpus, input_path = TARGETS[name], work_directory / name, work_directory / f"{name}.input"
    corpus.mkdir(exist_ok=True)
    for index, seed in enumerate(list(target.generate_seeds(input_path))):
        (corpus / f"seed-{index}").write_bytes(seed)
        # Every seed must parse, or the fuzzer would not reach the rest of the parser.
        input_path.write_bytes(target.build_file(seed))
        target.parse_file(input_path)
    limits.MAX_GROUPS = 500  # larger sizes are legal, and only slow
    resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
    warnings.simplefilter("error")

    def run_input(mutated: bytes) -> None:
        content = None
        with contextlib.suppress(Exception):  # a mutated tree need not describe any file
            content = target.build_file(mutated)
        if content is None:
            return
        input_path.write_bytes(content)
        try:
            target.parse_file(input_path)
        except InputError:
            pass
        except Exception as error:
            frame = [
                f for f in traceback.extract_tb(error.__traceback__) if "site-packages" not in f.filename
            ][-1]
            finding_path = (
                work_directory
                / f"finding-{name}-{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}"
            )
            if not finding_path.exists():
                finding_path.write_bytes(content)
                print(f"{finding_path.name}: {error!s:.200}", flush=True)

    flags = [f"-max_total_time={seconds}", "-timeout=60", "-print_final_stats=1"]
    atheris.Setup(
        [sys.argv[0], str(corpus), f"-artifact_prefix={work_directory}/finding-{name}-", *flags], run_input
    )
    atheris.Fuzz()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a directory for inputs, logs and findings")
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--seconds", type=int, default=300, help="for each parser")
    parser.add_argument("--worker", choices=TARGETS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    work_directory = options.work
    work_directory.mkdir(parents=True, exist_ok=True)
    if options.worker:
        fuzz_target(options.worker, work_directory, options.seconds)
    failed = False
    for name in options.targets:
        for stale_finding in work_directory.glob(f"finding-{name}-*"):
            stale_finding.unlink()
        status = 0
        with (work_directory / f"{name}.log").open("w") as log:
            for elapsed_seconds in range(0, options.seconds, ROUND_SECONDS):
                seconds = min(ROUND_SECONDS, options.seconds - elapsed_seconds)
                command = [
                    sys.executable,
                    "-m",
                    "tools.fuzzing.fuzz",
                    str(work_directory),
                    "--worker",
                    name,
                    "--seconds",
                    str(seconds),
                ]
                if status := subprocess.run(command, stderr=log, check=False).returncode:
                    break
        run_count = sum(
            map(
                int,
                re.findall(rb"^Done (\d+) runs", (work_directory / f"{name}.log").read_bytes(), re.MULTILINE),
            )
        )
        finding_count = len(list(work_directory.glob(f"finding-{name}-*")))
        status_text = f", stopped early: see {name}.log" if status else ""
        print(f"{name}: {run_count:,} runs, {finding_count} findings{status_text}", flush=True)
        failed |= bool(status or finding_count)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
