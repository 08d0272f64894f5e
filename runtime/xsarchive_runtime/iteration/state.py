"""The arrays that a pass reads before it overwrites them, flattened into one state vector."""

import numpy as np

# Fraction of the maximum cell flux below which the local relative convergence test is not applied.
RELATIVE_FLUX_FLOOR = 1e-24
_BOUNDARY_WEIGHT = 1e-3  # angular fluxes act only through the scalar flux, which is already weighted
# Multiples of the tolerance allowed for the step of one cell. The first bounds the error in k.
_SOURCE_TOLERANCE_FACTOR, _FLUX_TOLERANCE_FACTOR = 10, 1000


class IterationState:
    """Views of the arrays that make up the state vector.

    Parameters
    ----------
    bands : numpy.ndarray
        Fission band sums, shape [tile, band, lane].
    lagged : numpy.ndarray
        Flux moments of the lagged groups, shape [moment, tile, group, lane].
    boundary : numpy.ndarray
        Boundary angular fluxes, shape [group, value].
    """

    def __init__(self, bands: np.ndarray, lagged: np.ndarray, boundary: np.ndarray) -> None:
        self.bands = bands  # [tile, band, lane]: the fission source
        self.lagged = lagged  # [moment, tile, group, lane]
        self.boundary = boundary
        self.size = bands.size + lagged.size + boundary.size

    def split_vector(self, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Split a state vector into its parts.

        Parameters
        ----------
        vector : numpy.ndarray
            Shape [size].

        Returns
        -------
        tuple[numpy.ndarray, numpy.ndarray, numpy.ndarray]
            Views with the shapes of `bands`, `lagged` and `boundary`.
        """
        middle, end = self.bands.size, self.bands.size + self.lagged.size
        return (
            vector[:middle].reshape(self.bands.shape),
            vector[middle:end].reshape(self.lagged.shape),
            vector[end:].reshape(self.boundary.shape),
        )

    def copy_to(self, vector: np.ndarray) -> None:
        """Copy the current arrays into a state vector.

        Parameters
        ----------
        vector : numpy.ndarray
            Shape [size]; overwritten.
        """
        bands, lagged, boundary = self.split_vector(vector)
        bands[:], lagged[:], boundary[:] = self.bands, self.lagged, self.boundary

    def compute_weights(self, is_local: bool) -> np.ndarray:
        """Compute weights that give the fission source and the flux a norm of 1 each.

        Parameters
        ----------
        is_local : bool
            Whether to divide by each cell's own norm, so that low-flux cells count equally.

        Returns
        -------
        numpy.ndarray
            Shape [size].
        """
        weights = np.empty(self.size)
        bands, lagged, boundary = self.split_vector(weights)
        for view, values, axes in ((bands, self.bands, (1,)), (lagged, self.lagged[0], (1, 2))):
            if values.size:
                scale = 1 / _compute_local_norm(values, axes) if is_local else 1.0
                view[:] = scale / (np.sqrt(((scale * values) ** 2).sum()) or 1.0)
        if boundary.size:
            boundary[:] = lagged.min() * _BOUNDARY_WEIGHT
        return weights

    def compute_local_error(self, steps: np.ndarray) -> float:
        """Compute the largest relative step of any cell.

        Parameters
        ----------
        steps : numpy.ndarray
            Absolute step of each state component, shape [size].

        Returns
        -------
        float
            The maximum over cells of the step divided by the cell's norm and by its tolerance factor.
        """
        bands, lagged, _ = self.split_vector(steps)
        parts = (
            (bands, self.bands, (1,), _SOURCE_TOLERANCE_FACTOR),
            (lagged[0], self.lagged[0], (1, 2), _FLUX_TOLERANCE_FACTOR),
        )
        errors = (
            (step.sum(axis=axes, keepdims=True) / _compute_local_norm(values, axes)).max() / tolerance_factor
            for step, values, axes, tolerance_factor in parts
            if step.size
        )
        return float(max(errors, default=0))


def _compute_local_norm(values: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    sums = np.abs(values).sum(axis=axes, keepdims=True)
    return sums + (RELATIVE_FLUX_FLOOR * sums.max() or 1.0)
