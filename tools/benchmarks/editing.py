"""The time to add a nuclide to the archive of shielded-361, and to show, compare and verify entries."""

import argparse
from collections.abc import Callable
from functools import partial

import xsarchive
from tools.benchmarks.tables import ensure_archive
from tools.support.benchmarking import BenchmarkWorkspace, measure_min_seconds
from xsarchive_formats.support.formatting import Table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nuclide", default="Gd157")
    options = BenchmarkWorkspace(parser).options
    library, name = options.data / "libraries" / "shielded-361", options.nuclide
    archive = ensure_archive(library, options.work / "shielded-361-bounded.djx", "bounded")
    tape = library / f"{name}.gendf.gz"
    alone, excluded, added = (options.work / f"{label}.djx" for label in ("alone", "excluded", "added"))
    calls: dict[str, Callable[[], object]] = {
        f"convert {name} alone": partial(xsarchive.convert, tape, alone),
        "exclude it": partial(xsarchive.convert, archive, excluded, exclude=[name]),
        "add it": partial(xsarchive.convert, [excluded, tape], added),
        "verify it": partial(xsarchive.verify, added, tape, select=[name]),
        "show it": partial(xsarchive.show, added, name),
        "diff the archives": partial(xsarchive.diff, archive, added),
    }
    seconds = [measure_min_seconds(call, repeats=2)[0] for call in calls.values()]
    rows = [(label, f"{s:.2f}", f"{s / seconds[0]:.2f}") for label, s in zip(calls, seconds, strict=True)]
    print(Table(["", "seconds", "ratio"], rows))
    print(f"changed entries: {xsarchive.diff(archive, added, tolerance=0).changed}")


if __name__ == "__main__":
    main()
