"""Runs a slab or sphere problem in OpenMC's multigroup mode."""

import os
import subprocess
import sys
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, ElementTree, SubElement

import h5py
import numpy as np

from xsarchive_runtime.problem.geometry_1d import Geometry
from xsarchive_runtime.problem.problem import Problem

INACTIVE_BATCH_COUNT = 30
# The random ray solver converges the scattering source by its batches, so it needs more of them.
RAY_COUNT, RAY_BATCH_COUNT = 100, 400
RAY_ACTIVE_LENGTH, RAY_INACTIVE_LENGTH = 100, 50  # cm
TIMEOUT_SECONDS = 1800


class Estimate(NamedTuple):
    """k or, for a fixed source, the flux integral per source neutron in cm."""

    value: float
    deviation: float

    def __str__(self) -> str:
        return f"{self.value:.5f} ± {self.deviation:.5f}"


def add_element(parent: Element, tag: str, text: object = "", **attributes: object) -> Element:
    element = SubElement(parent, tag, {key: str(value) for key, value in attributes.items()})
    element.text = str(text)
    return element


def add_values(parent: Element, **values: object) -> None:
    for tag, value in values.items():
        add_element(parent, tag, value)


def add_materials(root: Element, problem: Problem, library: Path, is_macroscopic: bool) -> None:
    materials = add_element(root, "materials")
    add_element(materials, "cross_sections", library)
    for number, name in enumerate(problem.geometry.materials, 1):
        material = add_element(materials, "material", id=number)
        add_element(
            material, "density", **({"units": "macro", "value": 1} if is_macroscopic else {"units": "sum"})
        )
        for entry, density in problem.materials[name].composition.items():
            if is_macroscopic:
                add_element(material, "macroscopic", name=entry)
            elif density > 0:
                add_element(material, "nuclide", name=entry, ao=density)


def add_geometry(root: Element, layout: Geometry, is_random_ray: bool) -> None:
    """Add one cell per region or, for the random ray solver, one per mesh cell in a reflecting prism."""
    geometry, is_slab = add_element(root, "geometry"), layout.kind == "slab"
    layers = [
        (layout.materials.index(region.material) + 1, region.width / count)
        for region in layout.regions
        for count in [(region.cells or 1) if is_random_ray else 1]
        for _ in range(count)
    ]
    bounds = [0, *accumulate(width for _, width in layers)]
    for index, bound in list(enumerate(bounds))[not is_slab :]:
        side = {0: layout.left, len(bounds) - 1: layout.right}.get(index, "transmission")
        shape = (
            {"type": "x-plane", "coeffs": bound}
            if is_slab
            else {"type": "sphere", "coeffs": f"0 0 0 {bound}"}
        )
        add_element(geometry, "surface", id=index + 1, boundary=side, **shape)
    prism = ""
    if is_random_ray:
        for number, (axis, sign) in enumerate([("y", -1), ("y", 1), ("z", -1), ("z", 1)], len(bounds) + 1):
            add_element(
                geometry, "surface", id=number, boundary="reflective", type=f"{axis}-plane", coeffs=50 * sign
            )
            prism += f" {-sign * number}"
    for number, (material, _) in enumerate(layers, 1):
        inside = f"{number} -{number + 1}" if is_slab or number > 1 else "-2"
        add_element(geometry, "cell", id=number, material=material, region=inside + prism)


@dataclass(frozen=True)
class OpenmcRunner:
    """The OpenMC program, and the size of its Monte Carlo runs."""

    program: Path
    particle_count: int
    batch_count: int

    def run(
        self, problem: Problem, library: Path, is_macroscopic: bool, seed: int, is_random_ray: bool = False
    ) -> Estimate:
        """Run `problem` in the directory of `library`. A fixed source must fill a slab, in group 0."""
        root, layout = Element("model"), problem.geometry
        assert isinstance(layout, Geometry)
        add_materials(root, problem, library, is_macroscopic)
        add_geometry(root, layout, is_random_ray)
        settings, width = add_element(root, "settings"), sum(region.width for region in layout.regions)
        add_values(
            settings,
            energy_mode="multi-group",
            max_order=problem.solver.legendre_order,
            seed=seed,
            temperature_tolerance=1000,
        )
        has_source = any(mixture.source is not None for mixture in problem.materials.values())
        if is_random_ray:
            add_values(
                settings,
                run_mode="eigenvalue",
                particles=RAY_COUNT,
                batches=2 * RAY_BATCH_COUNT,
                inactive=RAY_BATCH_COUNT,
            )
            rays = add_element(settings, "random_ray")
            add_values(
                rays,
                distance_active=RAY_ACTIVE_LENGTH,
                distance_inactive=RAY_INACTIVE_LENGTH,
            )
            source, box = add_element(rays, "source"), f"0 -50 -50 {width} 50 50"
        elif has_source:
            # Each source neutron starts a fission chain, so fewer are needed.
            add_values(
                settings,
                run_mode="fixed source",
                particles=self.particle_count // 2,
                batches=self.batch_count,
            )
            source, box = add_element(settings, "source"), f"0 -0.1 -0.1 {width} 0.1 0.1"
            with h5py.File(library) as data:
                energy = np.mean(data.attrs["group structure"][-2:])
            add_element(source, "energy", type="discrete", parameters=f"{energy} 1")
            add_element(add_element(add_element(root, "tallies"), "tally", id=1), "scores", "flux")
        else:
            batches = self.batch_count + INACTIVE_BATCH_COUNT
            add_values(
                settings,
                run_mode="eigenvalue",
                particles=self.particle_count,
                batches=batches,
                inactive=INACTIVE_BATCH_COUNT,
            )
            source, box = add_element(settings, "source"), f"0 -0.1 -0.1 {0.99 * width} 0.1 0.1"
        add_element(add_element(source, "space", type="box"), "parameters", box)
        return self._run_model(root, library.parent, has_source)

    def _run_model(self, root: Element, directory: Path, has_source: bool) -> Estimate:
        ElementTree(root).write(directory / "model.xml")
        run = subprocess.run(
            [self.program],
            cwd=directory,
            capture_output=True,
            text=True,
            check=False,
            timeout=TIMEOUT_SECONDS,
            env={"OMP_NUM_THREADS": "1", **os.environ},
        )
        if run.returncode:
            sys.exit(f"OpenMC failed:\n{run.stdout[-2000:]}{run.stderr}")
        statepoint = next(directory.glob("statepoint.*.h5"))
        with h5py.File(statepoint) as results:
            if has_source:
                mean, mean_square = results["tallies/tally 1/results"][0, 0] / self.batch_count
                estimate = Estimate(mean, np.sqrt((mean_square - mean**2) / (self.batch_count - 1)))
            else:
                estimate = Estimate(*results["k_combined"][()].tolist())
        statepoint.unlink()
        return estimate
