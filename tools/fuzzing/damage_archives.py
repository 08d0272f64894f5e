"""Truncate archives and flip bits. `solve` must reject each or be unaffected; `verify` must reject each."""

import argparse
import json
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from click.testing import CliRunner

from xsarchive.cli import BAD_INPUT, commands

FIXTURE_DIRECTORY = Path(__file__).resolve().parents[2] / "tests" / "fixtures" / "v1"


def run_json_command(*arguments: object) -> tuple[int, dict[str, object]]:
    """Return a command's exit status (1 for a crash) and its report, without its time and digests."""
    result = CliRunner().invoke(commands, [*map(str, arguments), "--json"])
    return result.exit_code, json.loads(result.stdout or "{}") | {"seconds": None, "provenance": None}


def corrupt_content(content: bytes, rng: random.Random) -> tuple[str, bytes]:
    # Half of the cases corrupt the first 1,024 bytes, which contain the header.
    offset = rng.randrange(min(len(content), rng.choice([1024, len(content)])))
    if rng.random() < 0.3:
        return f"cut at {offset}", content[:offset]
    bit = rng.randrange(8)
    return f"bit {bit} of byte {offset}", content[:offset] + bytes([content[offset] ^ 1 << bit]) + content[
        offset + 1 :
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archives", nargs="*", type=Path, help="each with a .toml problem of the same name")
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    archives = options.archives or sorted(
        p for p in FIXTURE_DIRECTORY.glob("*.djx") if p.with_suffix(".toml").exists()
    )
    expected = {path: run_json_command("solve", path, path.with_suffix(".toml")) for path in archives}
    if any(status for status, _ in expected.values()):
        parser.error("an undamaged archive does not solve its problem")
    rng, counts, max_seconds = random.Random(options.seed), Counter[str](), 0.0
    with tempfile.TemporaryDirectory() as directory:
        damaged_path = Path(directory, "damaged.djx")
        for case in range(options.cases):
            path = archives[case % len(archives)]
            damage, content = corrupt_content(path.read_bytes(), rng)
            damaged_path.write_bytes(content)
            start_time = time.process_time()
            solved, verified = (
                run_json_command("solve", damaged_path, path.with_suffix(".toml")),
                run_json_command("verify", damaged_path),
            )
            max_seconds = max(max_seconds, time.process_time() - start_time)
            if verified[0] == BAD_INPUT and (solved[0] == BAD_INPUT or solved == expected[path]):
                counts["refused" if solved[0] else "undamaged answer"] += 1
            else:
                counts["WRONG"] += 1
                print(f"{path.name}, {damage}: solve ends with {solved[0]}, verify with {verified[0]}")
    print(
        f"{', '.join(path.name for path in archives)}: {dict(counts)}; the slowest took {max_seconds:.2f} s"
    )
    return 1 if counts["WRONG"] else 0


if __name__ == "__main__":
    sys.exit(main())
