"""An x-y geometry: a map of materials, pins and nested lattices, on a rectangular mesh."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

from xsarchive_formats import limits
from xsarchive_formats.errors import InputError
from xsarchive_formats.support.validation import check_choice, check_count, check_number
from xsarchive_runtime.problem.boundaries import BOUNDARIES, Spectrum, check_inflow

_MAX_UNIT_COUNT = 1_000_000  # pins and blocks, with all lattices expanded
_MAX_NESTING_DEPTH = 20
_DEFAULT_SIDE_CELLS = 100

Map = str | Sequence[str]  # rows from top to bottom


@dataclass(frozen=True)
class Span:
    """A column or row of the map. Its results are given in `cells` equal cells."""

    width: float  # cm
    cells: int | None = None

    def __post_init__(self) -> None:
        check_number("width", self.width, positive=True)
        if self.cells is not None:
            check_count("cells", self.cells)


def count_span_cells(spans: Sequence[Span]) -> list[int]:
    """Return the `cells` of all the columns, or of all the rows. The default is a share of 100, by width."""
    extent = sum(span.width for span in spans)
    return [int(span.cells or max(1, round(_DEFAULT_SIDE_CELLS * span.width / extent))) for span in spans]


@dataclass(frozen=True)
class Pin:
    """Concentric circles (radii in cm) centred in a map cell. The last material fills the remainder."""

    radii: Sequence[float]
    materials: Sequence[str]

    def __post_init__(self) -> None:
        if not (isinstance(self.radii, list | tuple) and isinstance(self.materials, list | tuple)):
            raise InputError("radii and materials must be lists")
        for radius in self.radii:
            check_number("a radius", radius, positive=True)
        if any(inner >= outer for inner, outer in pairwise(self.radii)):
            raise InputError(f"radii must ascend, not {list(self.radii)}")
        if len(self.materials) != len(self.radii) + 1 or not all(
            isinstance(name, str) for name in self.materials
        ):
            raise InputError(
                f"materials must name {len(self.radii) + 1}: one for each circle, and one around them"
            )


@dataclass(frozen=True)
class Lattice:
    """A nested map that divides a map cell into equal parts."""

    map: Map


@dataclass(frozen=True)
class XYGeometry:
    """A rectangle described by a map of symbols, which `legend` defines."""

    left: str
    right: str
    bottom: str
    top: str
    map: Map
    columns: Span | Sequence[Span]  # from left to right; a single Span applies to all columns
    rows: Span | Sequence[Span]  # from top to bottom, like the map
    legend: Mapping[str, str | Pin | Lattice] = field(default_factory=dict)  # other symbols name materials
    inflow: Mapping[str, Spectrum] = field(default_factory=dict)
    kind: str = "xy"

    def __post_init__(self) -> None:
        check_choice("kind", self.kind, ["xy"])
        for side, boundary in self.sides.items():
            check_choice(side, boundary, BOUNDARIES)
        check_inflow(self.inflow, self.sides)
        limits.check_limit("the number of cells", self.cell_count, limits.MAX_CELLS)
        limits.check_limit(
            "the number of pins and blocks", self._materials_and_unit_count[1], _MAX_UNIT_COUNT
        )

    @property
    def sides(self) -> dict[str, str]:
        return {"left": self.left, "right": self.right, "bottom": self.bottom, "top": self.top}

    @cached_property
    def grid(self) -> list[list[str]]:
        """The symbols of the top-level map, [row][column]."""
        return self.parse_map(self.map)

    @property
    def spans(self) -> tuple[list[Span], list[Span]]:
        """One for each column of the map, and one for each row."""
        return _expand_spans("columns", self.columns, len(self.grid[0])), _expand_spans(
            "rows", self.rows, len(self.grid)
        )

    @property
    def cell_count(self) -> int:
        columns, rows = (sum(count_span_cells(spans)) for spans in self.spans)
        return columns * rows

    @property
    def states_cells(self) -> bool:
        """Whether every column and row states its `cells`."""
        return all(span.cells is not None for spans in self.spans for span in spans)

    @property
    def materials(self) -> list[str]:
        return list(self._materials_and_unit_count[0])

    def parse_map(self, text: Map) -> list[list[str]]:
        """Split a map into symbols.

        Parameters
        ----------
        text : Map
            Rows from top to bottom. Symbols are separated by whitespace, or are single letters of the
            legend.

        Returns
        -------
        list[list[str]]
            Symbols, [row][column].
        """
        lines = text.splitlines() if isinstance(text, str) else text
        if not isinstance(lines, list | tuple) or not all(isinstance(line, str) for line in lines):
            raise InputError(f"a map must be text or a list of rows of text, not {text!r}")
        rows = [line.split() for line in lines if line.strip()]
        if all(len(row) == 1 and row[0] not in self.legend for row in rows):
            letters = {letter for row in rows for letter in row[0]}
            rows = [list(row[0]) for row in rows] if letters <= set(self.legend) else rows
        lengths = [len(row) for row in rows]
        if len(set(lengths)) != 1:
            raise InputError(
                f"a map needs rows of equal length, and at least one; these have {lengths} symbols"
            )
        return rows

    @cached_property
    def _materials_and_unit_count(self) -> tuple[dict[str, None], int]:
        """The materials in use, in order of appearance, and the number of pins and blocks."""
        materials: dict[str, None] = {}
        unit_counts: dict[str, int] = {}

        def count_units(grid: list[list[str]], ancestors: tuple[str, ...]) -> int:
            limits.check_limit("the nesting of lattices", len(ancestors), _MAX_NESTING_DEPTH)
            for symbol in (symbol for row in grid for symbol in row if symbol not in unit_counts):
                if symbol in ancestors:
                    raise InputError(f"lattice {symbol!r} contains itself")
                unit = self.legend.get(symbol, symbol)
                if isinstance(unit, Lattice):
                    unit_counts[symbol] = count_units(self.parse_map(unit.map), (*ancestors, symbol))
                else:
                    names = unit.materials if isinstance(unit, Pin) else [unit]
                    materials.update(dict.fromkeys(names))
                    unit_counts[symbol] = len(names)
            return sum(unit_counts[symbol] for row in grid for symbol in row)

        return materials, count_units(self.grid, ())


def _expand_spans(key: str, spans: Span | Sequence[Span], expected_count: int) -> list[Span]:
    if isinstance(spans, Span):
        return [spans] * expected_count
    if len(spans) != expected_count:
        raise InputError(f"the map has {expected_count} {key}, but {key} lists {len(spans)}")
    return list(spans)
