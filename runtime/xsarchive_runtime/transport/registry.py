"""The scheme of each kind of geometry and each `Settings.spatial_scheme`."""

from collections.abc import Mapping
from typing import Any

from xsarchive_runtime.materials.material import Material
from xsarchive_runtime.problem.problem import DIAMOND, Problem
from xsarchive_runtime.transport.diamond import DiamondScheme
from xsarchive_runtime.transport.scheme import Scheme


def create_scheme(
    problem: Problem,
    materials: Mapping[str, Material],
    legendre_order: int,
    parameters: Mapping[str, Any] | None = None,
) -> Scheme:
    """Create the family of discretisations of a problem.

    Parameters
    ----------
    problem : Problem
        Its kind of geometry and its `spatial_scheme` select the scheme.
    materials : Mapping[str, Material]
        The materials of the geometry by name. Their cross sections size the coarsest level.
    legendre_order : int
        Legendre order of the scattering expansion.
    parameters : Mapping[str, Any] or None
        `Scheme.parameters` of a similar problem, whose meshes are reused if they fit this one.
    """
    if problem.solver.spatial_scheme == DIAMOND:
        return DiamondScheme(problem, materials, legendre_order, parameters)
    if problem.geometry.kind == "xy":
        from xsarchive_runtime.transport.moc.scheme import CharacteristicScheme

        return CharacteristicScheme(problem, materials, legendre_order, parameters)
    from xsarchive_runtime.transport.sn_1d.galerkin.scheme import ElementScheme

    return ElementScheme(problem, materials, legendre_order, parameters)
