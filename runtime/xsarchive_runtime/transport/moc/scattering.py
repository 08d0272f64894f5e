"""Solves for self-scattering exactly within each block, and by diffusion between the blocks.

After a sweep with the source q + S phi_old, in which the faces contribute the flux f = R u / V, a block has

    phi = f + K (q + S f),        K = (1 - C S)^-1 C,

where C is the collision matrix of response.py and S the self-scattering cross section of each unknown. The
sweep did not carry the neutrons that escape from the change of source d = S (phi - phi_old). Their outflow,
weighted with a finite element N, is

    W d = int N (d - sigma_t C d) + grad N . J(d),

and is the source of the diffusion correction.
"""

from typing import NamedTuple

import numpy as np

from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.backend.simd import load_scalar
from xsarchive_runtime.transport.moc.diffusion import Elements
from xsarchive_runtime.transport.moc.directions import compute_signs
from xsarchive_runtime.transport.moc.response import Expansion, Responses
from xsarchive_runtime.transport.moc.spatial_level import SpatialLevel


class Scattering(NamedTuple):
    region_starts: np.ndarray  # as in `BlockMesh`
    region_ring: np.ndarray
    region_material: np.ndarray
    block_type: np.ndarray
    block_reflection: np.ndarray
    signs: np.ndarray  # [reflection, unknown]: of its harmonic
    # [ring * unknown count + position, 2]: the ring within its shape and the unknown, in the order of
    # `Expansion.list_classes`
    members: np.ndarray
    class_sizes: np.ndarray  # [type, class, 2]: the counts of its unknowns and of its source unknowns
    is_current: np.ndarray  # [unknown]: whether its Legendre order is 1
    cross_sections: np.ndarray  # [group, material, unknown]: S
    matrices: np.ndarray  # [group, :]: for each type and class, the rows of K and then those of W
    matrix_starts: np.ndarray  # [type]
    nodes: np.ndarray  # as in `Elements`
    prolongation: np.ndarray
    factors: np.ndarray  # [group, node, band]
    diffusion_coefficients: np.ndarray  # [group, type]


def build_scattering(
    space: SpatialLevel,
    expansion: Expansion,
    elements: Elements,
    responses: Responses,
    totals: np.ndarray,
    self_scatter: np.ndarray,
) -> Scattering:
    """`totals` is [group, material] and `self_scatter` [group, order, material]."""
    blocks, bases = space.blocks, space.bases
    directions, (_, harmonics) = expansion.directions, expansion.unknowns
    orders = directions.degrees[harmonics]
    padded = np.pad(self_scatter, [(0, 0), (0, directions.order + 1 - self_scatter.shape[1]), (0, 0)])
    cross_sections = np.ascontiguousarray(padded[:, orders].transpose(0, 2, 1))
    classes = [expansion.list_classes(shape) for shape in blocks.shapes]
    sizes = np.array([[(len(members), count) for members, count in each] for each in classes])
    sizes, local_count = sizes[blocks.type_shape], elements.nodes.shape[1]
    starts = np.cumsum([0, *((sizes[..., 0] + local_count) * sizes[..., 1]).sum(axis=1)])
    matrices = np.empty((len(totals), starts[-1]), responses.tables.dtype)
    for index, (shape, materials) in enumerate(zip(blocks.type_shape, blocks.type_materials, strict=True)):
        start, first_term = starts[index], 0
        for members, count in (each for each in classes[shape] if each[1]):
            rings, unknowns = np.divmod(members, len(orders))
            member_materials, is_scalar = np.take(materials, rings), orders[unknowns] == 0
            rings += blocks.ring_starts[shape]
            terms = slice(first_term, first_term + len(members) * count)
            collision = responses.compute_collisions(index, terms).reshape(len(totals), -1, count)
            weights = elements.prolongation[rings, unknowns].T * bases.volumes[rings]
            losses = np.where(is_scalar, totals[:, member_materials], -1.0)
            escape = (weights * is_scalar)[:, :count] - (weights * losses[:, None]) @ collision
            # (1 - C S)^-1 C = C (1 - S C)^-1
            scatter = cross_sections[:, member_materials[:count], unknowns[:count], None]
            system = np.eye(count) - scatter * collision[:, :count]
            solved = np.linalg.solve(system.swapaxes(1, 2), collision.swapaxes(1, 2)).swapaxes(1, 2)
            for rows in (solved, escape):
                matrices[:, start : start + rows[0].size] = rows.reshape(len(totals), -1)
                start += rows[0].size
            first_term = terms.stop
    responses.release_collisions()
    all_members = np.concatenate([members for each in classes for members, _ in each])
    removal = totals - padded[:, 0]
    # Where self-scattering is negative, the total alone gives a correction that is too large to converge.
    transport = np.maximum(
        np.maximum(totals - padded[:, 1], 0.1 * totals), np.where(padded[:, 0] < 0, removal, 0)
    )
    return Scattering(
        blocks.region_starts,
        blocks.region_ring,
        blocks.region_material,
        blocks.block_type,
        blocks.block_reflection,
        np.ascontiguousarray(compute_signs(directions.parities[harmonics])),
        np.column_stack(np.divmod(all_members, len(orders))),
        sizes,
        orders == 1,
        cross_sections,
        matrices,
        starts,
        elements.nodes,
        elements.prolongation,
        *space.build_once(f"factors of {len(totals)} groups", elements.factorise, transport, removal),
    )


@kernel
def solve_blocks(
    data: Scattering,
    group: int,
    source: np.ndarray,
    streamed: np.ndarray,
    swept_source: np.ndarray,
    flux: np.ndarray,
    escape: np.ndarray,
) -> None:
    """Set `flux` to phi for q = `source` and f = `streamed`, and `escape[node]` to W d.

    `swept_source` is the source whose outflow the sweep carried. These four are [region, unknown].
    """
    matrices, signs, nodes, cross_sections = data.matrices, data.signs, data.nodes, data.cross_sections[group]
    region_starts, region_material, unknown_count = data.region_starts, data.region_material, source.shape[1]
    members, class_sizes = data.members, data.class_sizes
    for node in range(len(escape)):
        escape[node] = 0.0
    emission = np.empty(0)
    for block in range(len(nodes)):
        first, reflection = region_starts[block], data.block_reflection[block]
        block_type, position = data.block_type[block], data.region_ring[first] * unknown_count
        start = group * matrices.shape[1] + data.matrix_starts[block_type]
        for parity in range(4):
            member_count, size = class_sizes[block_type, parity, 0], class_sizes[block_type, parity, 1]
            if size > len(emission):
                emission = np.empty(size)
            for stage in range(2):  # the source of the local solve, and then d
                for index in range(size):
                    region, unknown = first + members[position + index, 0], members[position + index, 1]
                    value = flux[region, unknown] if stage else streamed[region, unknown]
                    value = source[region, unknown] + cross_sections[region_material[region], unknown] * value
                    emission[index] = signs[reflection, unknown] * (
                        value - swept_source[region, unknown] * stage
                    )
                for row in range(nodes.shape[1] if stage else member_count):
                    value = 0.0
                    for index in range(size):
                        value += load_scalar(matrices, start + index) * load_scalar(emission, index)
                    start += size
                    if stage:
                        escape[nodes[block, row]] += value
                    else:
                        region, unknown = first + members[position + row, 0], members[position + row, 1]
                        flux[region, unknown] = streamed[region, unknown] + signs[reflection, unknown] * value
            position += member_count


@kernel
def add_correction(data: Scattering, group: int, correction: np.ndarray, flux: np.ndarray) -> None:
    """Add the diffusion solution `correction[node]` and its current to `flux[region, unknown]`."""
    nodes, prolongation, region_starts = data.nodes, data.prolongation, data.region_starts
    local_count, unknown_count = nodes.shape[1], flux.shape[1]
    values = np.empty(local_count)
    for block in range(len(nodes)):
        coefficient = data.diffusion_coefficients[group, data.block_type[block]]
        for local in range(local_count):
            values[local] = correction[nodes[block, local]]
        for region in range(region_starts[block], region_starts[block + 1]):
            for unknown in range(unknown_count):
                start, value = (data.region_ring[region] * unknown_count + unknown) * local_count, 0.0
                for local in range(local_count):
                    value += load_scalar(prolongation, start + local) * load_scalar(values, local)
                if data.is_current[unknown]:
                    value *= -coefficient * data.signs[data.block_reflection[block], unknown]
                flux[region, unknown] += value
