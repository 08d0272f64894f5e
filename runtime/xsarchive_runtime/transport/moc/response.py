"""The response matrices of each type of block, integrated along characteristics.

Along a track, d(psi)/dt + (sigma / s) psi = q / s, where t is distance in the plane and s the polar sine.
With the flux on the two incoming faces expanded as u, and the source as q in the regions' bases,

    u_out = T u + R_reverse^T q / s           V psi = R u + C q / s.

R_reverse is R of the opposite direction, by reciprocity. T and R are stored for each direction. C is only
needed summed over directions, as the matrix from the moments of the source to those of the flux.
Face polynomials are orthonormal in the coordinate across the tracks, and their argument increases along
the flow.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from xsarchive_runtime.backend.simd import LANES
from xsarchive_runtime.backend.threads import choose_thread_count, run_in_chunks, run_in_parallel
from xsarchive_runtime.mesh.source_regions import BlockMesh, Shape
from xsarchive_runtime.mesh.tracks import build_track_rule
from xsarchive_runtime.transport.moc.basis import Bases, get_parities, list_exponents
from xsarchive_runtime.transport.moc.block_integrals import Block, integrate_block
from xsarchive_runtime.transport.moc.directions import Directions, compute_signs, pack_bundles
from xsarchive_runtime.transport.moc.segment_integrals import build_segment_rule
from xsarchive_runtime.transport.moc.skeleton import Skeleton, select_skeleton

_THICK_RADIUS = 10.0  # in mean free paths of the median group
_CHUNK_BYTES = 16 << 20  # of the sums that are accumulated for one set of tracks
_MAX_SERIAL_CASES = LANES  # of one shape: more are worth tracing its tracks in several threads
_BUFFER_GROUPS = 32  # whose tables are interpolated together, if those of all groups are not stored


@dataclass(frozen=True)
class Expansion:
    """The unknowns of a region: pairs of a basis function and a harmonic, in that order of precedence.

    A harmonic of Legendre order l > 0 behaves as an l-th derivative of the scalar flux, so it is expanded
    to the spatial degree max(degree - l, 1).
    """

    degree: int
    face_count: int  # of the Legendre polynomials on each face of a block; even
    directions: Directions
    source_order: int  # the Legendre order of the scattering

    @cached_property
    def function_degrees(self) -> np.ndarray:
        return list_exponents(self.degree).sum(axis=1)

    @cached_property
    def unknowns(self) -> tuple[np.ndarray, np.ndarray]:
        """The function and the harmonic of each unknown."""
        limits = np.maximum(self.degree - self.directions.degrees, 1)
        functions, harmonics = np.nonzero(self.function_degrees[:, None] <= limits)
        return functions.copy(), harmonics.copy()

    @cached_property
    def parities(self) -> np.ndarray:
        """[unknown]: bit 0 is set if it changes sign under reflection in x, and bit 1 if in y."""
        functions, harmonics = self.unknowns
        return get_parities(self.degree)[functions] ^ self.directions.parities[harmonics]

    def list_classes(self, shape: Shape) -> list[tuple[np.ndarray, int]]:
        """Return the four sets of unknowns of `shape` that its symmetry keeps from coupling in C.

        Each is an array of `ring * unknown count + unknown`, and the number of its leading source unknowns.
        """
        ring_count = len(shape.radii) + 1
        is_source = np.tile(self.directions.degrees[self.unknowns[1]] <= self.source_order, ring_count)
        order = np.argsort(~is_source, kind="stable")
        parities = np.tile(self.parities & ~shape.asymmetry, ring_count)[order]
        classes = (order[parities == parity] for parity in range(4))
        return [(members, int(is_source[members].sum())) for members in classes]

    def count_entries(self, shape: Shape) -> int:
        """Return the size of T and R together, for one direction."""
        face_size = 2 * self.face_count
        return face_size * (face_size + (len(shape.radii) + 1) * len(self.function_degrees))

    def estimate_work(self, shape: Shape) -> float:
        """Return the multiply-adds that integrate the responses of `shape` for one group."""
        ring_count, size = len(shape.radii) + 1, len(self.function_degrees)
        segment_count = (2 * ring_count + 1) * max(self.degree + 2, self.face_count / 2) * ring_count
        direction_count = self.directions.bundle_count * LANES * len(list_variants(shape))
        return direction_count * segment_count * (size**2 * (ring_count / 2 + self.degree) + 400)


def list_variants(shape: Shape) -> list[int]:
    """Return the quadrants with distinct responses. Quadrant q uses those of `q & shape.asymmetry`."""
    return sorted({quadrant & shape.asymmetry for quadrant in range(4)})


class TablePlan(NamedTuple):
    """Which responses are integrated, and how many are stored."""

    skeletons: list[Skeleton]  # [shape]: its cases are the groups of each of its types in turn
    sizes: np.ndarray  # [shape]: the values of T and R of one case, in all directions
    stored_group_count: int  # if less than the group count, the tables are interpolated in every pass


def plan_tables(blocks: BlockMesh, expansion: Expansion, totals: np.ndarray, max_values: float) -> TablePlan:
    """Plan for `totals[group, material]`. Tables of over `max_values` are not stored, if that halves them."""
    skeletons, directions = [], expansion.directions
    for index, shape in enumerate(blocks.shapes):
        types = np.flatnonzero(blocks.type_shape == index).tolist()
        cases = np.concatenate([totals[:, list(blocks.type_materials[each])] for each in types])
        skeletons.append(select_skeleton(shape, cases, directions.polar_sines[0].min()))
    sizes = np.array([len(list_variants(shape)) * expansion.count_entries(shape) for shape in blocks.shapes])
    sizes *= directions.bundle_count * LANES
    group_values = sizes[blocks.type_shape].sum()
    buffered_values = _BUFFER_GROUPS * group_values + sizes @ [len(each.totals) for each in skeletons]
    is_stored = len(totals) * group_values <= max(max_values, 2 * buffered_values)
    return TablePlan(skeletons, sizes, len(totals) if is_stored else _BUFFER_GROUPS)


class Responses:
    """The responses of every block type, for the total cross sections `totals[group, material]`.

    Attributes
    ----------
    tables : numpy.ndarray
        [row, :]. For each type, variant and bundle: the rows of T and then those of R, as [entry, lane].
    offsets : numpy.ndarray
        [type, variant]: the index of the first value within a row of `tables`.
    """

    def __init__(
        self,
        blocks: BlockMesh,
        bases: Bases,
        expansion: Expansion,
        totals: np.ndarray,
        dtype: type = np.float32,
        max_table_bytes: float = np.inf,
    ) -> None:
        self._plan = plan = plan_tables(blocks, expansion, totals, max_table_bytes / np.dtype(dtype).itemsize)
        self._type_shape, self.group_count = blocks.type_shape, len(totals)
        self._starts = np.cumsum([0, *plan.sizes[blocks.type_shape]])
        self._first_cases = np.zeros(len(blocks.type_shape), np.int64)
        self.offsets = np.zeros((len(blocks.type_shape), 4), np.int64)
        self.tables: np.ndarray = np.empty((plan.stored_group_count, self._starts[-1]), dtype)
        self._skeleton_tables: dict[int, np.ndarray] = {}
        self._collisions: dict[int, np.ndarray] = {}  # by shape
        self._first_group = 0  # of `tables`

        def build_shape_tables(index: int) -> None:
            shape, skeleton = blocks.shapes[index], plan.skeletons[index]
            types, variants = np.flatnonzero(blocks.type_shape == index), list_variants(shape)
            self._first_cases[types] = np.arange(len(types)) * len(totals)
            variant_starts = np.arange(len(variants)) * plan.sizes[index] // len(variants)
            self.offsets[types[:, None], variants] = self._starts[types, None] + variant_starts
            rings = slice(*blocks.ring_starts[index : index + 2])
            tables: np.ndarray = np.zeros((len(skeleton.totals), plan.sizes[index]), dtype)
            self._collisions[index] = _integrate_shape(
                shape, bases.volumes[rings], bases.frames[rings], expansion, skeleton, tables
            )
            self._fill_tables(index, tables)
            if plan.stored_group_count < len(totals):
                self._skeleton_tables[index] = tables

        # Threads share the cases of a shape that has many. They take the other shapes whole, costliest first.
        works = {}
        for index, (shape, skeleton) in enumerate(zip(blocks.shapes, plan.skeletons, strict=True)):
            if len(skeleton.totals) > _MAX_SERIAL_CASES:
                build_shape_tables(index)
            else:
                works[index] = len(skeleton.totals) * expansion.estimate_work(shape)
        pending = iter(sorted(works, key=lambda index: -works[index]))

        def build_pending_shapes(_: int) -> None:
            for index in pending:
                build_shape_tables(index)

        run_in_parallel(build_pending_shapes, choose_thread_count(sum(works.values())))

    def load_group(self, group: int) -> int:
        """Return the row of `tables` that holds `group`. Loading may overwrite the rows of other groups."""
        row = group % len(self.tables)
        if group - row != self._first_group:
            self._first_group = group - row
            for shape, tables in self._skeleton_tables.items():
                self._fill_tables(shape, tables)
        return row

    def compute_collisions(self, block_type: int, terms: slice) -> np.ndarray:
        """Return C / V, summed over directions, as [group, term].

        The terms are the matrices [unknown, source unknown] of `Expansion.list_classes`, in turn.
        """
        shape, first_case = self._type_shape[block_type], self._first_cases[block_type]
        values = self._collisions[shape][:, terms]
        out = np.empty((self.group_count, values.shape[1]))
        self._plan.skeletons[shape].interpolate_values(slice(first_case, first_case + len(out)), values, out)
        return out

    def release_collisions(self) -> None:
        """Free the memory that `compute_collisions` needs."""
        self._collisions.clear()

    def _fill_tables(self, shape: int, skeleton_tables: np.ndarray) -> None:
        rows = self.tables[: self.group_count - self._first_group]
        for block_type in np.flatnonzero(self._type_shape == shape).tolist():
            first_case = self._first_cases[block_type] + self._first_group
            out = rows[:, self._starts[block_type] : self._starts[block_type + 1]]
            self._plan.skeletons[shape].interpolate_values(
                slice(first_case, first_case + len(out)), skeleton_tables, out
            )


def _integrate_shape(
    shape: Shape,
    volumes: np.ndarray,
    frames: np.ndarray,
    expansion: Expansion,
    skeleton: Skeleton,
    tables: np.ndarray,
) -> np.ndarray:
    """For each case of `skeleton`, write T and R into `tables[case]`. Return C / V as [case, term]."""
    directions, ring_count, variants = expansion.directions, len(volumes), list_variants(shape)
    totals = skeleton.totals
    (azimuths, azimuth_weights), (sines, polar_weights) = directions.azimuths, directions.polar_sines
    functions, harmonics = (np.tile(values, ring_count) for values in expansion.unknowns)
    rings = np.arange(len(functions)) // (len(functions) // ring_count)
    functions += rings * len(expansion.function_degrees)
    # The quadrants that share a variant cancel the terms that are odd under a symmetry of the shape.
    classes = expansion.list_classes(shape)
    rows = np.concatenate([np.repeat(members, source_count) for members, source_count in classes])
    columns = np.concatenate([np.tile(members[:count], len(members)) for members, count in classes])
    flux_harmonics, source_harmonics = harmonics[rows], harmonics[columns]
    term_weights = (directions.polar_factors * polar_weights[:, None])[:, flux_harmonics] / volumes[
        rings[rows]
    ]
    term_weights *= (directions.polar_factors * (2 * directions.degrees + 1) / sines[:, None])[
        :, source_harmonics
    ]
    blocks = []
    for variant in variants:
        x_sign, y_sign = 1.0 - 2 * (variant & 1), 1.0 - (variant & 2)
        factors = directions.azimuthal_factors * compute_signs(directions.parities)[variant]
        products = np.einsum("a,ai,aj->aij", azimuth_weights * 4 / len(variants), factors, factors, order="C")
        block = Block(
            (shape.width, shape.height, x_sign * shape.centre_x, y_sign * shape.centre_y),
            np.array(shape.radii),
            (x_sign, y_sign),
            volumes,
            frames,
            expansion.function_degrees,
            azimuths,
            sines,
            np.column_stack([functions[rows], functions[columns]]),
            flux_harmonics * factors.shape[1] + source_harmonics,
            products.reshape(len(azimuths), -1),
        )
        blocks.append(block)
    collisions = np.empty((len(totals), len(rows)))
    starts = np.arange(0, tables.size, tables.shape[1] // len(variants)).reshape(len(totals), -1)
    tables = tables.reshape(starts.size, directions.bundle_count, -1, LANES)
    # Where neutrons diffuse across a circle, the basis must be integrated accurately along its arcs.
    is_thick = bool(shape.radii) and skeleton.median_total * shape.radii[-1] > _THICK_RADIUS
    rules = (
        build_track_rule((expansion.degree + 2) * (1 + bool(is_thick)), expansion.face_count),
        build_segment_rule(expansion.degree),
    )
    chunk_size = LANES * max(1, _CHUNK_BYTES // (term_weights.nbytes * LANES))

    def integrate_cases(cases: slice) -> None:
        for first in range(cases.start, cases.stop, chunk_size):
            chunk = slice(first, min(first + chunk_size, cases.stop))
            rates = pack_bundles(totals[chunk], 1 / sines[:, None])
            sums = np.zeros((len(rates), len(rows), LANES))
            for index, block in enumerate(blocks):
                integrate_block(block, *rules, rates, starts[chunk, index].copy(), tables, sums)
            by_pair = sums.transpose(0, 2, 1).reshape(-1, len(rows))[: len(totals[chunk]) * len(sines)]
            collisions[chunk] = (by_pair.reshape(-1, *term_weights.shape) * term_weights).sum(axis=1)

    shared_work = (len(totals) > _MAX_SERIAL_CASES) * len(totals) * expansion.estimate_work(shape)
    run_in_chunks(integrate_cases, len(totals), shared_work)
    return collisions
