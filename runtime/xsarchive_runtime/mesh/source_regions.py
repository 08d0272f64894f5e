"""Divides an x-y geometry into source regions that follow its circles exactly.

A Cartesian grid divides the geometry into rectangular *blocks*, each inside one pin or material of the
map. The circles of a pin divide its blocks further: a *source region* is the part of one ring in one block.
Blocks and rings are graded geometrically from each material interface.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from math import ceil, hypot
from typing import NamedTuple

import numpy as np

from xsarchive_formats.errors import InputError
from xsarchive_runtime.backend.memory import check_memory
from xsarchive_runtime.problem.geometry_xy import Lattice, Pin, XYGeometry

_LINE_TOLERANCE = 1e-10  # of the extent: grid lines that are closer are merged
_LENGTH_BITS = 40  # lengths are rounded to this precision, so that congruent blocks compare equal
_MIN_CUT_DEPTH = 1e-6  # of its radius: a circle that enters a block by less does not divide it
_MIN_LAYER_FRACTION = 1e-4  # of a graded interval: the smallest first layer
_GROWTH = 3.5  # the ratio of consecutive widths in a graded interval
_RING_LAYER_RATIO = 0.5  # of a ring's layer to a block's, as a ring has fewer radial terms for its degree


class Shape(NamedTuple):
    """A block centred on the origin, with the circles that divide it. Lengths are in cm."""

    width: float
    height: float
    centre_x: float  # of the circles
    centre_y: float
    radii: tuple[float, ...]

    @property
    def asymmetry(self) -> int:
        """Bit 0 is set if reflection in x changes the shape, and bit 1 if reflection in y does."""
        return (self.centre_x != 0) + 2 * (self.centre_y != 0)


class Sizing(NamedTuple):
    """Limits on the widths of blocks and rings, in cm."""

    layer_widths: Mapping[str, float]  # by material: the width next to an interface
    max_widths: Mapping[str, float]  # by material: the width anywhere
    max_layer_width: float  # of blocks next to an interface, in any material
    feature_ratio: float  # the largest ratio of such a width to the adjacent circle's radius or unit's size
    max_count: int  # of equal parts that `max_widths` may require in one interval
    min_count: int  # of blocks along each axis of a rectangle of one material


@dataclass(frozen=True, eq=False)
class BlockMesh:
    """Blocks are numbered `row * column_count + column` from the bottom left, and regions by block.

    A block *type* is a shape with materials. Shapes have their circles' centre in the first quadrant;
    other blocks are reflections of them. Regions within a block go from the innermost ring outwards.
    """

    edges: tuple[np.ndarray, np.ndarray]  # x and y
    widths: tuple[np.ndarray, np.ndarray]  # rounded as in `shapes`
    shapes: list[Shape]
    type_shape: np.ndarray  # [type]
    type_materials: list[tuple[int, ...]]  # [type][ring]: indices into `XYGeometry.materials`
    block_type: np.ndarray  # [block]
    block_reflection: np.ndarray  # [block]: bit 0 if it is its shape reflected in x, bit 1 if in y
    block_unit: np.ndarray  # [block]: index into `UnitGrid.centres`

    @cached_property
    def block_shape(self) -> np.ndarray:
        return self.type_shape[self.block_type]

    @cached_property
    def ring_starts(self) -> np.ndarray:
        """[shape + 1]: the index of each shape's first ring among the rings of all shapes."""
        return np.cumsum([0, *(len(shape.radii) + 1 for shape in self.shapes)])

    @cached_property
    def region_starts(self) -> np.ndarray:
        """[block + 1]: the index of each block's first region."""
        return np.concatenate([[0], np.cumsum(np.diff(self.ring_starts)[self.block_shape])])

    @cached_property
    def region_block(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.block_type)), np.diff(self.region_starts))

    @cached_property
    def region_ring(self) -> np.ndarray:
        """[region]: its index among the rings of all shapes."""
        return self._index_regions(self.ring_starts[self.block_shape])

    @cached_property
    def region_material(self) -> np.ndarray:
        starts = np.cumsum([0, *map(len, self.type_materials)])
        return np.concatenate(self.type_materials)[self._index_regions(starts[self.block_type])]

    def _index_regions(self, block_starts: np.ndarray) -> np.ndarray:
        """Return each region's position within its block, plus `block_starts[block]`."""
        return np.arange(self.region_starts[-1]) + (block_starts - self.region_starts[:-1])[self.region_block]


class UnitGrid:
    """The coarsest Cartesian grid in which each rectangle lies inside one *unit*: a pin or a material.

    Raises InputError if a pin is larger than its position in the map.
    """

    def __init__(self, geometry: XYGeometry) -> None:
        self.material_names = geometry.materials
        units = list(list_units(geometry))
        kinds = {pin: index for index, pin in enumerate(dict.fromkeys(pin for pin, _ in units))}
        self.kinds = list(kinds)  # the distinct units; a material is a pin without radii
        self.unit_kind = np.array([kinds[pin] for pin, _ in units])
        bounds = np.array([bounds for _, bounds in units]).reshape(-1, 2, 2)  # [unit, axis, low or high]
        self.centres = bounds.mean(axis=2)
        self._sizes = bounds[:, :, 1] - bounds[:, :, 0]
        (x_lines, x_ranges), (y_lines, y_ranges) = (merge_coordinates(bounds[:, axis]) for axis in range(2))
        check_memory("the grid of the map's pins and rectangles", 200.0 * len(x_lines) * len(y_lines))
        self.units = np.zeros(
            (len(y_lines) - 1, len(x_lines) - 1), np.int64
        )  # [row, column], from the bottom
        for unit, (columns, rows) in enumerate(zip(x_ranges.tolist(), y_ranges.tolist(), strict=True)):
            self.units[slice(*rows), slice(*columns)] = unit
        self.is_pin = np.array([bool(kind.radii) for kind in self.kinds])[self.unit_kind]
        outer_materials = [self.material_names.index(kind.materials[-1]) for kind in self.kinds]
        self._outer_material = np.array(outer_materials)[self.unit_kind]
        self.lines = (x_lines, y_lines)
        self._is_vacuum = np.reshape([side == "vacuum" for side in geometry.sides.values()], (2, 2))
        self.extent = float(max(x_lines[-1], y_lines[-1]))

    def build_blocks(self, sizing: Sizing) -> BlockMesh:
        """Divide the units into blocks and rings within the limits of `sizing`."""
        x_edges, y_edges = self.grade_axis(0, sizing), self.grade_axis(1, sizing)
        x, y = (x_edges[:-1] + x_edges[1:]) / 2, (y_edges[:-1] + y_edges[1:]) / 2
        columns, rows = self.lines[0].searchsorted(x) - 1, self.lines[1].searchsorted(y) - 1
        units = self.units[np.ix_(rows, columns)].ravel()
        widths, heights = self._round_lengths(np.diff(x_edges)), self._round_lengths(np.diff(y_edges))
        block_centres = np.stack(np.meshgrid(x, y), axis=2).reshape(-1, 2)
        offsets = self._round_lengths(self.centres[units] - block_centres) * self.is_pin[units, None]
        sizes = np.stack(np.meshgrid(widths, heights), axis=2).reshape(-1, 2)
        keys = np.column_stack([self.unit_kind[units], sizes, np.abs(offsets)])
        distinct_keys, block_key = np.unique(keys, axis=0, return_inverse=True)
        rings = [self._grade_rings(kind, sizing) for kind in range(len(self.kinds))]
        types: dict[tuple[Shape, tuple[int, ...]], int] = {}
        key_type = [
            types.setdefault(_clip_rings(width, height, x, y, *rings[int(kind)]), len(types))
            for kind, width, height, x, y in distinct_keys.tolist()
        ]
        shapes = {shape: index for index, shape in enumerate(dict.fromkeys(shape for shape, _ in types))}
        block_type = np.array(key_type)[block_key.ravel()]
        asymmetry = np.array([shape.asymmetry for shape, _ in types])[block_type]
        return BlockMesh(
            (x_edges, y_edges),
            (widths, heights),
            list(shapes),
            np.array([shapes[shape] for shape, _ in types]),
            [materials for _, materials in types],
            block_type,
            (offsets < 0) @ np.array([1, 2]) & asymmetry,
            units,
        )

    def grade_axis(self, axis: int, sizing: Sizing) -> np.ndarray:
        """Return the edges of the blocks along `axis`, which is 0 for x and 1 for y."""
        lines, units = self.lines[axis], self.units if axis else self.units.T  # [interval, :]
        material, is_pin = self._outer_material[units], self.is_pin[units]
        differs = (material[:-1] != material[1:]) | (is_pin[:-1] != is_pin[1:])
        is_interface = np.insert(self._is_vacuum[axis], 1, differs.any(axis=1))
        has_pins = is_pin.any(axis=1)
        if not (is_interface.any() or has_pins.any()):
            return lines[[0, -1]]  # the solution is constant along this axis
        unit_sizes = self._sizes.max(axis=1)[units]
        feature_sizes = np.where(differs, np.minimum(unit_sizes[:-1], unit_sizes[1:]), np.inf).min(axis=1)
        layer_limits = np.insert([np.inf, np.inf], 1, sizing.feature_ratio * feature_sizes)
        layer_widths, max_widths = (
            np.array([by_name[name] for name in self.material_names])[material].min(axis=1)
            for by_name in (sizing.layer_widths, sizing.max_widths)
        )
        is_needed = is_interface | np.insert([True, True], 1, has_pins[:-1] | has_pins[1:])
        edges = [lines[:1]]
        for first, last in pairwise(np.flatnonzero(is_needed).tolist()):
            length = lines[last] - lines[first]
            # A line through a pin smooths its shadow, so only the optical limits apply to pins.
            limits = np.minimum(layer_limits[[first, last]], sizing.max_layer_width)
            widths = np.minimum(layer_widths[first], np.inf if has_pins[first] else limits)
            low, high = np.where(is_interface[[first, last]], widths, np.inf).tolist()
            min_count = 1 if has_pins[first] else sizing.min_count
            max_width = min(max(max_widths[first], length / sizing.max_count), length / min_count)
            edges += [lines[first] + _grade_interval(length, low, high, max_width), lines[last : last + 1]]
        return np.concatenate(edges)

    def measure_smallest(self, names: Collection[str]) -> float:
        """Return the smallest diameter, in cm, of a ring or unit of the materials `names`, or the extent."""
        sizes = [self.extent]
        for kind, pin in enumerate(self.kinds):
            diameters = [
                *(2 * radius for radius in pin.radii),
                self._sizes[self.unit_kind == kind].max(axis=1).min(),
            ]
            sizes += [size for size, name in zip(diameters, pin.materials, strict=True) if name in names]
        return float(min(sizes))

    def find_outlines(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the material interfaces: segments [:, (x0, y0, x1, y1)] and circles [:, (x, y, radius)]."""
        (x, y), material = self.lines, self._outer_material[self.units]
        rows, columns = np.nonzero(material[:, :-1] != material[:, 1:])
        vertical = np.column_stack([x[columns + 1], y[rows], x[columns + 1], y[rows + 1]])
        rows, columns = np.nonzero(material[:-1] != material[1:])
        horizontal = np.column_stack([x[columns], y[rows + 1], x[columns + 1], y[rows + 1]])
        circles = [
            np.insert(self.centres[self.unit_kind == kind], 2, radius, axis=1)
            for kind, pin in enumerate(self.kinds)
            for radius, (inner, outer) in zip(pin.radii, pairwise(pin.materials), strict=True)
            if inner != outer
        ]
        return np.concatenate([vertical, horizontal]), np.concatenate([np.empty((0, 3)), *circles])

    def _grade_rings(self, kind: int, sizing: Sizing) -> tuple[np.ndarray, list[int]]:
        """Return the radii of a kind of unit with further circles between them, and each ring's material."""
        pin = self.kinds[kind]
        half_diagonal = float(np.hypot(*self._sizes[self.unit_kind == kind].T).max() / 2)
        radii: list[float] = []
        materials: list[int] = []
        for name, (inner, outer) in zip(pin.materials, pairwise([0, *pin.radii, half_diagonal]), strict=True):
            # Rounded down to a power of sqrt(2), so that pins of similar materials have the same shape.
            layer_width = 2 ** (np.floor(2 * np.log2(_RING_LAYER_RATIO * sizing.layer_widths[name])) / 2)
            length = outer - inner
            low = min(layer_width, sizing.feature_ratio * inner) if inner else np.inf
            if outer < half_diagonal:
                max_width = max(sizing.max_widths[name], length / sizing.max_count)
                offsets = _grade_interval(length, low, layer_width, max_width)
            else:  # the blocks themselves limit the widths outside the last circle
                offsets = _grade_interval(length, low, np.inf, np.inf)
                offsets = offsets[offsets < sizing.max_widths[name]]
            radii += [*(inner + offsets), outer]
            materials += [self.material_names.index(name)] * (len(offsets) + 1)
        return np.array(radii[:-1]), materials

    def _round_lengths(self, lengths: np.ndarray) -> np.ndarray:
        quantum = 2.0 ** (np.ceil(np.log2(self.extent)) - _LENGTH_BITS)
        return np.rint(lengths / quantum) * quantum


def list_units(geometry: XYGeometry) -> Iterator[tuple[Pin, tuple[float, float, float, float]]]:
    """Yield each pin or material of the expanded map, with its left, right, bottom and top in cm."""

    def expand_map(
        symbols: list[list[str]], x_bounds: np.ndarray, y_bounds: np.ndarray
    ) -> Iterator[tuple[Pin, tuple[float, float, float, float]]]:
        for line, (bottom, top) in zip(reversed(symbols), pairwise(y_bounds.tolist()), strict=True):
            for symbol, (left, right) in zip(line, pairwise(x_bounds.tolist()), strict=True):
                unit = units.get(symbol) or units.setdefault(symbol, resolve_symbol(symbol))
                if isinstance(unit, list):
                    x_lines = np.linspace(left, right, len(unit[0]) + 1)
                    yield from expand_map(unit, x_lines, np.linspace(bottom, top, len(unit) + 1))
                    continue
                pitch = min(right - left, top - bottom)
                if unit.radii and 2 * unit.radii[-1] > pitch * (1 + 1e-9):
                    raise InputError(
                        f"pin {symbol!r} has a radius of {unit.radii[-1]:g} cm, "
                        f"in a map cell {pitch:g} cm wide"
                    )
                yield unit, (left, right, bottom, top)

    def resolve_symbol(symbol: str) -> Pin | list[list[str]]:
        unit = geometry.legend.get(symbol, symbol)
        if isinstance(unit, Lattice):
            return geometry.parse_map(unit.map)
        return Pin(tuple(unit.radii), tuple(unit.materials)) if isinstance(unit, Pin) else Pin((), (unit,))

    units: dict[str, Pin | list[list[str]]] = {}
    columns, rows = geometry.spans
    x_bounds, y_bounds = (
        np.cumsum([0.0, *(span.width for span in spans)]) for spans in (columns, rows[::-1])
    )
    return expand_map(geometry.grid, x_bounds, y_bounds)


def merge_coordinates(coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the ascending values of `coordinates` that differ beyond rounding, and each one's index."""
    values, inverse = np.unique(coordinates, return_inverse=True)
    is_new = np.diff(values, prepend=-np.inf) > _LINE_TOLERANCE * values[-1]
    return values[is_new], (np.cumsum(is_new) - 1)[inverse].reshape(coordinates.shape)


def _grade_interval(length: float, low_width: float, high_width: float, max_width: float) -> np.ndarray:
    """Return the interior edges of (0, `length`), with widths that grow from those given for its two ends."""
    widths = [max(width, _MIN_LAYER_FRACTION * length) for width in (low_width, high_width)]
    layers: tuple[list[float], list[float]] = ([], [])
    remainder = length
    while (width := min(widths)) < max_width:
        ends = [end for end in range(2) if widths[end] == width]
        if remainder < (len(ends) + 1) * width:
            break
        for end in ends:
            layers[end].append(width)
            widths[end] *= _GROWTH
            remainder -= width
    count = max(1, ceil(remainder / min(max_width, 2 * min(widths)) - 1e-6))
    return np.cumsum([*layers[0], *[remainder / count] * count, *layers[1][::-1]])[:-1]


def _clip_rings(
    width: float, height: float, x: float, y: float, radii: np.ndarray, materials: list[int]
) -> tuple[Shape, tuple[int, ...]]:
    """Return the type of a block whose circles are centred on (`x`, `y`), without those that miss it."""
    nearest = hypot(max(x - width / 2, 0), max(y - height / 2, 0))
    farthest = hypot(x + width / 2, y + height / 2)
    first, end = radii.searchsorted([nearest * (1 + _MIN_CUT_DEPTH), farthest * (1 - _MIN_CUT_DEPTH)])
    if first >= end:
        return Shape(width, height, 0.0, 0.0, ()), (materials[first],)
    return Shape(width, height, x, y, tuple(radii[first:end].tolist())), tuple(materials[first : end + 1])
