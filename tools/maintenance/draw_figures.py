"""Regenerate the figures in docs/images from the built-in examples."""

import tempfile
from pathlib import Path

from PIL import Image

import xsarchive
from xsarchive import examples, plots

IMAGE_DIRECTORY = Path(__file__).parents[2] / "docs" / "images"


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        archive, problem = Path(directory, "pu-618.djx"), examples.problem("pu-618/validate/f88-50-15-35")
        xsarchive.convert(examples.library("pu-618"), archive)
        vary = {"uh3_15.U235/U235+U238": "0.1:0.5:13", "uh3_15.width": "4:40:10"}
        study = xsarchive.sweep(
            examples.library("uh3-87"),
            examples.problem("uh3-87/train/e15"),
            Path(directory, "study.zarr"),
            vary,
        )
        figures = {
            "operator": plots.operator(archive, "H1_CH2"),
            "spectrum": plots.spectrum(
                xsarchive.solve(archive, problem), xsarchive.solve(examples.library("pu-618"), problem)
            ),
            "sweep": plots.sweep(study),
        }
        for name, figure in figures.items():
            plots.save(figure, Path(directory, "full.png"))
            with Image.open(Path(directory, "full.png")) as image:
                # A palette makes the file a third of the size.
                image.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(
                    IMAGE_DIRECTORY / f"{name}.png", optimize=True
                )


if __name__ == "__main__":
    main()
