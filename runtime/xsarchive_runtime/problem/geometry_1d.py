"""Slab, sphere and cylinder geometries."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from xsarchive_formats import limits
from xsarchive_formats.errors import InputError
from xsarchive_formats.support.validation import check_choice, check_count, check_number
from xsarchive_runtime.problem.boundaries import BOUNDARIES, Spectrum, check_inflow, check_spectrum

KINDS_1D = ("slab", "sphere", "cylinder")
_DEFAULT_CELLS = 20  # in a region


@dataclass(frozen=True)
class Region:
    """A layer of a slab, sphere or cylinder. Its results are given in `cells` equal cells."""

    material: str
    width: float  # cm
    cells: int | None = None
    source: Spectrum | None = None  # adds to the material's own

    def __post_init__(self) -> None:
        if not isinstance(self.material, str):
            raise InputError(f"material must be a name, not {self.material!r}")
        check_number("width", self.width, positive=True)
        check_count("cells", _DEFAULT_CELLS if self.cells is None else self.cells)
        check_spectrum("source", self.source)

    @property
    def cell_count(self) -> int:
        return int(self.cells or _DEFAULT_CELLS)


@dataclass(frozen=True)
class Geometry:
    """A slab from left to right, or a sphere or an infinite cylinder from the centre outwards."""

    kind: str
    left: str
    right: str
    regions: Sequence[Region]
    # Isotropic inflow through a vacuum side, as incoming neutrons per cm^2 and second.
    inflow: Mapping[str, Spectrum] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_choice("kind", self.kind, KINDS_1D)
        for side, boundary in self.sides.items():
            check_choice(side, boundary, BOUNDARIES)
        if self.kind != "slab" and self.left != "reflective":
            raise InputError(f"left is the centre of a {self.kind} and must be reflective, not {self.left!r}")
        if not self.regions:
            raise InputError("regions must list at least one region")
        limits.check_limit("the number of cells", self.cell_count, limits.MAX_CELLS)
        check_inflow(self.inflow, self.sides)

    @property
    def sides(self) -> dict[str, str]:
        return {"left": self.left, "right": self.right}

    @property
    def cell_count(self) -> int:
        return sum(region.cell_count for region in self.regions)

    @property
    def states_cells(self) -> bool:
        """Whether every region states its `cells`."""
        return all(region.cells is not None for region in self.regions)

    @property
    def materials(self) -> list[str]:
        """The names of the materials in use."""
        return list(dict.fromkeys(region.material for region in self.regions))
