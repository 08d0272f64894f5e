"""Reaction rates, region averages and the neutron balance of a converged flux.

rate_i = sum_g sigma_ig phi_ig,    imbalance = source + fission / k - absorption - leakage.
"""

from functools import partial
from typing import Any

import numpy as np

from xsarchive_runtime.backend.jit import kernel
from xsarchive_runtime.materials.material import Material
from xsarchive_runtime.mesh.assignment import MaterialAssignment
from xsarchive_runtime.mesh.cell_layout import CellLayout
from xsarchive_runtime.mesh.mesh import Mesh
from xsarchive_runtime.transport.protocol import Tallies
from xsarchive_runtime.transport.scheme import Discretisation


def compute_result_fields(
    mesh: Mesh,
    assignment: MaterialAssignment,
    layout: CellLayout,
    flux: np.ndarray,
    tallies: Tallies,
    k: float | None,
) -> dict[str, Any]:
    """Compute the fields of `Result` that derive from the flux, on the cells of the solve.

    Parameters
    ----------
    mesh : Mesh
        The spatial mesh.
    assignment : MaterialAssignment
        The materials and sources of the cells.
    layout : CellLayout
        The mapping from cells to tiles.
    flux : numpy.ndarray
        Scalar flux, shape [cell, group], normalised to one fission neutron per second if `k` is given.
    tallies : Tallies
        Leakage and current of the last pass, with the same normalisation.
    k : float or None
        The eigenvalue; None in a fixed-source problem.

    Returns
    -------
    dict[str, Any]
        Keyword arguments of `Result`, for `project_result_fields`.
    """
    cell_count, group_count = flux.shape
    reaction_names = (set(material.reactions) for blend in assignment.blends for material, _ in blend)
    extras = sorted(set.intersection(*reaction_names))
    scatter = layout.mix_by_blend(lambda material: material.scatter_rate)
    vectors = [
        scatter,
        layout.mix_by_blend(lambda material: material.nu_fission),
        layout.mix_by_blend(lambda material: material.total) - scatter,
        *(layout.mix_by_blend(partial(_get_reaction, name)) for name in extras),
    ]
    rates, composition_flux = (
        np.empty((len(vectors), cell_count)),
        np.zeros((len(mesh.compositions), group_count)),
    )
    _integrate_rates(
        flux,
        np.stack(vectors, axis=1),
        assignment.cell_blend,
        mesh.cell_composition,
        mesh.volumes,
        rates,
        composition_flux,
    )

    composition_volumes = np.bincount(mesh.cell_composition, mesh.volumes, len(mesh.compositions))
    region_flux, region_volumes = (
        np.zeros((len(mesh.region_names), group_count)),
        np.zeros(len(mesh.region_names)),
    )
    for composition, regions in enumerate(mesh.composition_regions):
        for region, fraction in regions.items():
            region_flux[region] += fraction * composition_flux[composition]
            region_volumes[region] += fraction * composition_volumes[composition]

    leakage = {
        side: tallies.leakage[:, index] * (boundary == "vacuum")
        for index, (side, boundary) in enumerate(mesh.sides.items())
    }
    balance = {
        "source": 0.0
        if assignment.composition_source is None
        else float(composition_volumes @ assignment.composition_source.sum(axis=1)),
        "fission": float((rates[1] * mesh.volumes).sum()) / (k or 1.0),
        "absorption": float((rates[2] * mesh.volumes).sum()),
        "leakage": float(sum(outflow.sum() for outflow in leakage.values())),
    }
    balance["imbalance"] = balance["source"] + balance["fission"] - balance["absorption"] - balance["leakage"]
    return {
        "flux": flux,
        "current": tallies.current.transpose(2, 0, 1),
        "region_names": tuple(mesh.region_names),
        "region_volumes": region_volumes,
        "region_flux": region_flux / np.where(region_volumes > 0, region_volumes, 1)[:, None],
        "scatter_rate": rates[0],
        "fission_production": rates[1],
        "absorption_rate": rates[2],
        "reaction_rates": dict(zip(extras, rates[3:], strict=True)),
        "leakage": leakage,
        "balance": balance,
    }


def select_fission_rate(fields: dict[str, Any]) -> np.ndarray:
    """Return the fission rate [cell] of `fields`, or the production if the library has no fission data."""
    return fields["reaction_rates"].get("fission", fields["fission_production"])


def project_result_fields(
    fields: dict[str, Any], discretisation: Discretisation, mesh: Mesh
) -> dict[str, Any]:
    """Average the fields of `compute_result_fields` over the cells of the result mesh.

    Parameters
    ----------
    fields : dict[str, Any]
        The fields on the cells of `discretisation`.
    discretisation : Discretisation
        The level that was solved.
    mesh : Mesh
        The result mesh of its scheme.

    Returns
    -------
    dict[str, Any]
        Keyword arguments of `Result`.
    """

    def project_field(values: np.ndarray) -> np.ndarray:
        means = discretisation.project_to_result(values.reshape(len(values), -1))
        return means.reshape(*mesh.shape, *values.shape[1:])

    current = project_field(fields["current"])
    main_region = np.array([max(regions, key=regions.__getitem__) for regions in mesh.composition_regions])
    return (
        fields
        | {
            name: project_field(fields[name])
            for name in ("flux", "scatter_rate", "fission_production", "absorption_rate")
        }
        | {
            "kind": mesh.kind,
            "x_edges": mesh.edges[0],
            "y_edges": mesh.edges[1] if len(mesh.edges) > 1 else None,
            "volumes": mesh.volumes.reshape(mesh.shape),
            "cell_region": main_region[mesh.cell_composition].reshape(mesh.shape),
            "current": current if len(mesh.edges) > 1 else current[..., 0],
            "reaction_rates": {name: project_field(rate) for name, rate in fields["reaction_rates"].items()},
            "pin_power": discretisation.compute_pin_power(select_fission_rate(fields)),
        }
    )


def _get_reaction(name: str, material: Material) -> np.ndarray:
    return material.reactions[name]


@kernel
def _integrate_rates(
    flux: np.ndarray,
    vectors: np.ndarray,
    cell_blend: np.ndarray,
    cell_composition: np.ndarray,
    volumes: np.ndarray,
    rates: np.ndarray,
    composition_flux: np.ndarray,
) -> None:
    cell_count, group_count = flux.shape
    for cell in range(cell_count):
        blend, composition, volume = cell_blend[cell], cell_composition[cell], volumes[cell]
        for reaction in range(len(rates)):
            rate = 0.0
            for group in range(group_count):
                rate += vectors[blend, reaction, group] * flux[cell, group]
            rates[reaction, cell] = rate
        for group in range(group_count):
            composition_flux[composition, group] += volume * flux[cell, group]
