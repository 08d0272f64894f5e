"""The mesh of a slab, sphere or cylinder."""

import numpy as np

from xsarchive_runtime.mesh.mesh import CellComposition, Mesh
from xsarchive_runtime.problem.geometry_1d import Geometry


def compute_face_areas(kind: str, edges: np.ndarray) -> np.ndarray:
    """Compute the areas of the cell faces.

    Parameters
    ----------
    kind : str
        ``"slab"``, ``"sphere"`` or ``"cylinder"``.
    edges : numpy.ndarray
        Positions or radii in cm, shape [face].

    Returns
    -------
    numpy.ndarray
        Shape [face]: 1 in a slab, cm^2 per cm of height in a cylinder, cm^2 in a sphere.
    """
    return {"slab": np.ones_like(edges), "cylinder": 2 * np.pi * edges, "sphere": 4 * np.pi * edges**2}[kind]


def build_1d_mesh(geometry: Geometry) -> Mesh:
    """Divide each region into equal cells.

    Parameters
    ----------
    geometry : Geometry
        The geometry of the problem.

    Returns
    -------
    Mesh
        A mesh with one composition per region.
    """
    regions = geometry.regions
    counts = [region.cell_count for region in regions]
    widths = np.repeat([region.width / region.cell_count for region in regions], counts)
    edges = np.concatenate([[0.0], np.cumsum(widths)])
    inner, outer = edges[:-1], edges[1:]
    mean_area = {
        "slab": 1.0,
        "cylinder": np.pi * (inner + outer),
        "sphere": 4 * np.pi / 3 * (inner**2 + inner * outer + outer**2),
    }[geometry.kind]
    return Mesh(
        geometry.kind,
        (edges,),
        (widths,),
        geometry.sides,
        compute_face_areas(geometry.kind, edges[[0, -1]]),
        geometry.inflow,
        widths * mean_area,
        [CellComposition({region.material: 1.0}, region.source) for region in regions],
        np.repeat(np.arange(len(regions)), counts),
        [region.material for region in regions],
        [{index: 1.0} for index in range(len(regions))],
    )
