"""Assignment of materials and external sources to the cells of a mesh."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from xsarchive_formats import limits
from xsarchive_formats.data.moments import check_default_order
from xsarchive_formats.errors import InputError
from xsarchive_formats.support.validation import prefix_errors
from xsarchive_runtime.materials.material import Material
from xsarchive_runtime.materials.store import Store
from xsarchive_runtime.mesh.cell_layout import Blend
from xsarchive_runtime.mesh.mesh import Mesh
from xsarchive_runtime.mesh.tone import shield_zones
from xsarchive_runtime.problem.boundaries import Spectrum
from xsarchive_runtime.problem.problem import Problem

_MAX_CANDIDATE_COUNT = 16  # earlier materials of the same mixture whose sigma-zeros are compared


@dataclass(frozen=True, eq=False)
class MaterialAssignment:
    """The distinct blends (materials homogenised by volume), each cell's blend, and the external sources."""

    blends: list[Blend]
    cell_blend: np.ndarray
    # [composition, group], in neutrons/(cm^3 s); None in an eigenvalue problem
    composition_source: np.ndarray | None
    inflow: np.ndarray  # [group, side], in neutrons/(cm^2 s)

    def integrate_external_source(self, mesh: Mesh) -> np.ndarray | None:
        """Integrate the volume sources and inflows.

        Parameters
        ----------
        mesh : Mesh
            The spatial mesh.

        Returns
        -------
        numpy.ndarray or None
            Neutrons/s, shape [group]; None in an eigenvalue problem.
        """
        if self.composition_source is None:
            return None
        volumes = np.bincount(mesh.cell_composition, mesh.volumes, len(mesh.compositions))
        return volumes @ self.composition_source + self.inflow @ mesh.side_areas

    def get_material_cells(self) -> list[tuple[Material, np.ndarray, np.ndarray]]:
        """Return each material, the indices of the cells that contain it, and its volume fractions there."""
        by_blend = np.split(
            np.argsort(self.cell_blend, kind="stable"), np.cumsum(np.bincount(self.cell_blend))[:-1]
        )
        parts_by_material: dict[Material, list[tuple[np.ndarray, np.ndarray]]] = {}
        for blend, cells in zip(self.blends, by_blend, strict=True):
            for material, fraction in blend:
                parts_by_material.setdefault(material, []).append((cells, np.full(len(cells), fraction)))
        return [
            (
                material,
                np.concatenate([cells for cells, _ in parts]),
                np.concatenate([fraction for _, fraction in parts]),
            )
            for material, parts in parts_by_material.items()
        ]


def resolve_legendre_order(store: Store, problem: Problem) -> int:
    """Determine the Legendre order of a solve.

    Parameters
    ----------
    store : Store
        The open library or archive.
    problem : Problem
        The problem definition.

    Returns
    -------
    int
        The requested order, or by default the highest that the entries store and the quadrature resolves.

    Raises
    ------
    InputError
        If the requested order exceeds either limit, or the default would omit moments of a source.
    """
    stored_order = 0
    for name in problem.geometry.materials:
        with prefix_errors(f"material {name}"):
            stored_order = max(
                [
                    stored_order,
                    *(store.get_entry_info(entry).order for entry in problem.get_mixture(name).composition),
                ]
            )
    requested, angle_count = problem.solver.legendre_order, problem.solver.fixed_angles
    max_resolved_order = limits.MAX_LEGENDRE_ORDER if angle_count is None else angle_count - 1
    if requested is None:
        order = min(stored_order, max_resolved_order)
        check_default_order(map(store.get_entry_info, problem.get_entry_names()), order, max_resolved_order)
        return order
    if requested > stored_order:
        raise InputError(
            f"legendre_order is {requested}, but the entries in use hold moments only up to P{stored_order}"
        )
    if requested > max_resolved_order:
        raise InputError(f"legendre_order {requested} needs more than {requested} angles, not {angle_count}")
    return requested


def mix_materials(store: Store, problem: Problem, order: int) -> dict[str, Material]:
    """Mix and self-shield the materials that the geometry uses.

    Parameters
    ----------
    store : Store
        The open library or archive.
    problem : Problem
        The problem definition.
    order : int
        Legendre order of the scattering expansion.

    Returns
    -------
    dict[str, Material]
        Materials by name. Equal mixtures with equal sigma-zeros map to the same object. A region that is
        shielded differently from the first of its material has a further key: use `get_region_material`.
    """
    distinct: dict[object, list[Material]] = {}
    materials: dict[str, Material] = {}
    for name, regions, sigma_zero in shield_zones(store, problem, order):
        mixture = problem.get_mixture(name)
        key = (
            frozenset(mixture.composition.items()),
            mixture.temperature,
            frozenset((mixture.state or {}).items()),
        )
        candidates = distinct.setdefault(key, [])
        material = _find_equal_shielding(candidates[-_MAX_CANDIDATE_COUNT:], sigma_zero)
        if material is None:
            with prefix_errors(f"material {name}"):
                material = store.material(
                    mixture.composition,
                    mixture.temperature,
                    order,
                    state=mixture.state,
                    sigma_zero=sigma_zero,
                )
                if material.total.min() < 0:
                    raise InputError(
                        "its total cross section is negative in group "
                        f"{material.total.argmin()}, counted from 0"
                    )
            candidates.append(material)
        if materials.setdefault(name, material) is not material:
            materials |= {_build_region_key(name, region): material for region in regions}
    return materials


def _find_equal_shielding(candidates: list[Material], sigma_zero: dict[str, np.ndarray]) -> Material | None:
    for material in candidates:
        if all(
            np.allclose(values, material.sigma_zero[name], 1e-5, 0) for name, values in sigma_zero.items()
        ):
            return material
    return None


def _build_region_key(name: str, region: int) -> str:
    return f"{name}\0{region}"


def get_region_material(materials: Mapping[str, Material], name: str, region: int) -> Material:
    """Return the material `name`, from the result of `mix_materials`, as it is shielded in `region`."""
    return materials.get(_build_region_key(name, region), materials[name])


def assign_materials(
    mesh: Mesh, problem: Problem, materials: Mapping[str, Material], group_count: int
) -> MaterialAssignment:
    """Assign a blend and an external source to each cell.

    Parameters
    ----------
    mesh : Mesh
        The spatial mesh.
    problem : Problem
        The problem definition.
    materials : dict[str, Material]
        The result of `mix_materials`.
    group_count : int
        Number of energy groups.

    Returns
    -------
    MaterialAssignment
        The blends and sources.

    Raises
    ------
    InputError
        If a spectrum has the wrong length, or there is neither fission nor a nonzero source.
    """
    index: dict[Blend, int] = {}
    composition_blend = np.zeros(len(mesh.compositions), np.int64)
    for composition_index in np.flatnonzero(np.bincount(mesh.cell_composition)).tolist():
        region = min(mesh.composition_regions[composition_index])  # only one-dimensional regions have keys
        blend = tuple(
            (get_region_material(materials, name, region), fraction)
            for name, fraction in mesh.compositions[composition_index].fractions.items()
        )
        composition_blend[composition_index] = index.setdefault(blend, len(index))
    inflow = np.stack(
        [expand_spectrum(f"inflow on the {side}", mesh.inflow.get(side), group_count) for side in mesh.sides],
        1,
    )
    sources = {name: problem.get_mixture(name).source for name in problem.geometry.materials}
    composition_source = None
    if mesh.inflow or any(
        source is not None
        for source in (*sources.values(), *(composition.source for composition in mesh.compositions))
    ):
        material_sources = {
            name: expand_spectrum(f"the source of {name}", source, group_count)
            for name, source in sources.items()
        }
        composition_source = np.stack(
            [
                sum(
                    (fraction * material_sources[name] for name, fraction in fractions.items()),
                    expand_spectrum("a source", source, group_count),
                )
                for fractions, source in mesh.compositions
            ]
        )
        if not (composition_source.any() or inflow.any()):
            raise InputError("every source is zero: give one a value, or leave them all out to solve for k")
    elif not any(material.fissile for material in materials.values()):
        raise InputError("the problem has no fissile material and no source, so there is nothing to solve")
    return MaterialAssignment(
        list(index), composition_blend[mesh.cell_composition], composition_source, inflow
    )


def expand_spectrum(description: str, spectrum: Spectrum | None, group_count: int) -> np.ndarray:
    """Return `spectrum` with shape [group]; zeros for None. `description` names it in an error."""
    values = np.asarray(0.0 if spectrum is None else spectrum, np.float64)
    if values.shape not in ((), (group_count,)):
        raise InputError(
            f"{description} has {values.size} values; "
            f"give one number, or one for each of {group_count} groups"
        )
    return values + np.zeros(group_count)
