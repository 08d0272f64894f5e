"""The interface between the error controller and a geometry's family of discretisations."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from xsarchive_runtime.mesh.mesh import Mesh
from xsarchive_runtime.transport.protocol import Transport, WithinGroupCrossSections

Level = tuple[int, ...]  # one index, from 0, for each of `Scheme.axes`
ANGLE_AXIS = "angle"  # at index 0 of this axis, a scheme uses `Settings.angles` if that is set
# Copies of the flux moments in memory. Where sweeps are iterated, the whole flux is in the Anderson state,
# which takes 12 differences and 5 vectors.
DIRECT_FLUX_COPIES, SWEPT_FLUX_COPIES = 5, 18


class Axis(NamedTuple):
    """One independent way to refine a discretisation."""

    name: str
    # The error that remains after a step over the change that the step made, safety factor included:
    # 1 if a step at least halves the error.
    error_ratio: float = 1.0


class Cost(NamedTuple):
    """The resources of one level. A work unit is about 1 ns of one core."""

    cell_count: int  # unknowns for each group and moment
    group_work: float  # work units of the transport solver, for one group in one iteration
    transport_bytes: float  # tables and boundary fluxes of the transport solver
    flux_copies: int = SWEPT_FLUX_COPIES


class Discretisation(ABC):
    """One level of a scheme. Each unknown of `mesh` is a cell with a positive volume and one composition."""

    mesh: Mesh

    @abstractmethod
    def build_transport(self, cross_sections: WithinGroupCrossSections) -> Transport:
        """Return the within-group solver for `cross_sections`."""

    @abstractmethod
    def transfer_flux(self, previous: Self, flux: np.ndarray) -> np.ndarray:
        """Interpolate `flux[previous cell, n]`, of another level of the same scheme, to [cell, n]."""

    @abstractmethod
    def project_to_result(self, values: np.ndarray) -> np.ndarray:
        """Return the volume means [result cell, n] of `values[cell, n]`. The map is linear."""

    @abstractmethod
    def sample_from_result(self, values: np.ndarray) -> np.ndarray:
        """Return an initial guess [cell, n] from `values[result cell, n]`."""

    def limit_flux(self, flux: np.ndarray) -> np.ndarray:
        """Return the final `flux[cell, group]` with the undershoots of the scheme removed."""
        return flux

    def to_orthonormal(self, values: np.ndarray) -> np.ndarray:
        """Transform `values[cell, n]` so that the sum of a product over the rows is its volume integral.

        The map is linear, and mixes only the cells of one element.
        """
        return values * np.sqrt(self.mesh.volumes)[:, None]

    def compute_pin_power(self, fission_rate: np.ndarray) -> np.ndarray | None:
        """Return `Result.pin_power` for `fission_rate[cell]` per cm^3, or None if there are no pins."""
        return None

    def compute_monitors(self, flux: np.ndarray, fission_rate: np.ndarray) -> np.ndarray:
        """Return further quantities whose relative error must be within `Settings.flux_accuracy`.

        Their number is the same at every level. `flux` is [cell, group] and `fission_rate` is [cell].
        """
        return np.empty(0)


class Scheme(Protocol):
    """The discretisations of one problem, by level."""

    axes: tuple[Axis, ...]  # empty if there is one discretisation and no error estimate
    # JSON values, derived from the cross sections, that size level 0. A scheme that is given those of a
    # similar problem uses them, so that both problems have the same meshes.
    parameters: Mapping[str, Any]
    degrees: np.ndarray  # [moment]: the Legendre order of each flux moment

    @property
    def result_mesh(self) -> Mesh:
        """The mesh on which results are given, at every level."""

    def estimate_cost(self, level: Level) -> Cost | None:
        """Return the cost of `level` without building it, or None if the scheme has no such level."""

    def build_discretisation(self, level: Level) -> Discretisation:
        """Build the discretisation of `level`."""
