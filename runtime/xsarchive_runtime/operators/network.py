"""Packs the layers of a stored network model for the forward-pass kernel."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from xsarchive_formats.codecs.neural.network import (
    ACTIVATIONS,
    LABEL_TEMPERATURE,
    OUTPUT_RANGE,
    TRANSFORMS,
    Layer,
    NetworkModel,
    compute_label,
)
from xsarchive_formats.codecs.neural.rates import BandRates
from xsarchive_runtime.backend.memory import allocate_aligned
from xsarchive_runtime.backend.simd import LANES
from xsarchive_runtime.operators import network_check
from xsarchive_runtime.operators import network_kernels as kernels
from xsarchive_runtime.operators.kernels import copy_from_tiles, copy_to_tiles

_OPERATIONS_PER_GROUP = 40  # cost of one group's input and output transforms, in multiply-adds


class _ScratchRange(NamedTuple):
    """A range of one cell's values in the kernel's scratch array."""

    first: int
    size: int


class PackedNetwork(NamedTuple):
    """The read-only arguments of `run_forward_pass`."""

    steps: np.ndarray
    weights: np.ndarray
    input_start: int
    label_start: int
    inverse_flux_scale: np.ndarray
    source_scale: np.ndarray
    transform: int
    output_range: tuple[float, float]
    bands: np.ndarray


def tile_flux(flux: np.ndarray) -> np.ndarray:
    """Copy a flux into tiles.

    Parameters
    ----------
    flux : numpy.ndarray
        Shape [cell, group].

    Returns
    -------
    numpy.ndarray
        Shape [tile, group, lane], zero in unused lanes.
    """
    tiles = allocate_aligned(-(-len(flux) // LANES), flux.shape[1], LANES)
    copy_to_tiles(np.ascontiguousarray(flux, np.float64), tiles)
    return tiles


class Network:
    """Predicts each group's fraction of the source of its band (the shape), for batches of cells.

    Parameters
    ----------
    model : NetworkModel
        The stored weights and scalings.
    """

    def __init__(self, model: NetworkModel) -> None:
        self.model = model
        self._steps: list[list[int]] = []
        self._packed: list[np.ndarray] = []
        group_count = len(model.flux_scale)

        # The labels immediately precede DJINN's other inputs: the latent values, or the transformed flux.
        self._width = 0 if model.encoder else model.label_count
        self._input = values = self._reserve_scratch(group_count)
        for layer in model.encoder:
            self._width += model.label_count * (layer is model.encoder[-1])
            values = self._add_layer(layer.weights, layer.bias, ACTIVATIONS.index(layer.activation), values)
        self._djinn_input = _ScratchRange(values.first - model.label_count, values.size + model.label_count)
        values = self._add_trees(model)
        self._add_stack(model.decoder, values)
        self.arguments = PackedNetwork(
            np.array(self._steps, np.int64),
            np.concatenate(self._packed),
            self._input.first * LANES,
            self._djinn_input.first * LANES,
            1 / model.flux_scale.astype(np.float64),
            model.source_scale.astype(np.float64),
            TRANSFORMS.index(model.transform),
            OUTPUT_RANGE[model.transform],
            model.bands.astype(np.int64),
        )
        self.scratch_count = self._width * LANES
        self.operation_count = len(self.arguments.weights) + _OPERATIONS_PER_GROUP * group_count
        self._packed.clear()

    def compute_shapes(self, flux: np.ndarray, labels: np.ndarray, out: np.ndarray) -> None:
        """Evaluate the network on tiles.

        Parameters
        ----------
        flux : numpy.ndarray
            Scalar flux in any normalisation, shape [tile, group, lane].
        labels : numpy.ndarray
            Shape [label] for all cells, or [cell, label].
        out : numpy.ndarray
            Overwritten with the shapes, shape [tile, group, lane]; may be `flux` itself.
        """
        model, used_labels = self.model, np.atleast_2d(labels)[:, : self.model.label_count]
        padded = np.zeros((len(flux) * LANES, model.label_count))
        padded[: len(used_labels) if labels.ndim > 1 else None] = used_labels
        kernels.run_forward_pass(flux, padded, out, *self.arguments, allocate_aligned(self.scratch_count))

    def predict_shapes(self, flux: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Evaluate the network on rows.

        Parameters
        ----------
        flux : numpy.ndarray
            Scalar flux in any normalisation, shape [cell, group].
        labels : numpy.ndarray
            Shape [label] for all cells, or [cell, label].

        Returns
        -------
        numpy.ndarray
            Shape [cell, group]; sums to 1 over each band.
        """
        tiles, shapes = tile_flux(flux), np.empty(flux.shape)
        self.compute_shapes(tiles, labels, tiles)
        copy_from_tiles(tiles, shapes)
        return shapes

    def measure_errors(self, flux: np.ndarray, shapes: np.ndarray, table: BandRates) -> np.ndarray:
        """Estimate the relative error of the source, by `network_check.measure_source_errors`.

        Parameters
        ----------
        flux, shapes : numpy.ndarray
            The input and the output of `compute_shapes`, shape [tile, group, lane].
        table : BandRates
            The material's window edges and check table.

        Returns
        -------
        numpy.ndarray
            Shape [tile * lane].
        """
        errors = np.empty(len(flux) * LANES)
        network_check.measure_source_errors(flux, shapes, *self.build_check_arguments(table), errors)
        return errors

    def build_check_arguments(self, table: BandRates) -> tuple[np.ndarray, ...]:
        """Return the arguments from `table` to `scratch` of the kernels in `network_check`."""
        model, windows = self.model, table.edges
        scratch = allocate_aligned(network_check.count_check_scratch(len(model.flux_scale), len(windows) - 1))
        return (
            table.vectors,
            windows,
            model.bands.astype(np.int64),
            model.flux_scale.astype(np.float64),
            scratch,
        )

    def list_label_violations(self, composition: Mapping[str, float], temperature: float | None) -> list[str]:
        """Describe each atom fraction, and the temperature in K, if it is outside the training range."""
        model = self.model
        labels = compute_label(model.entries, composition, temperature)
        violations = [
            f"{entry} fraction of {value:.3g} lies outside the {low:.3g} to {high:.3g}"
            for entry, value, low, high in zip(model.entries, labels**3, *model.label_range**3, strict=False)
            if not low - 1e-6 <= value <= high + 1e-6
        ]
        low, high = LABEL_TEMPERATURE * model.label_range[:, -1] ** 2
        if temperature is not None and high and not low - 1 <= temperature <= high + 1:
            violations.append(f"temperature of {temperature:g} K lies outside the {low:.0f} to {high:.0f} K")
        return violations

    def _add_trees(self, model: NetworkModel) -> _ScratchRange:
        """DJINN's two affine scalings and its mean over trees are folded into the outer layers."""
        (in_scale, in_offset), (out_scale, out_offset) = model.djinn_input, model.djinn_output
        mean = None
        for tree in model.trees:
            weights, biases = [layer.weights for layer in tree], [layer.bias for layer in tree]
            weights[0], biases[0] = weights[0] * in_scale, biases[0] + weights[0] @ in_offset
            values = self._djinn_input
            for index, layer in enumerate(tree[:-1]):
                values = self._add_layer(
                    weights[index], biases[index], ACTIVATIONS.index(layer.activation), values
                )
            mean = self._add_layer(
                out_scale[:, None] * weights[-1] / len(model.trees),
                (out_scale * biases[-1] + out_offset) / len(model.trees),
                kernels.LINEAR if mean is None else kernels.ACCUMULATE,
                values,
                mean,
            )
        assert mean is not None
        return mean

    def _add_stack(self, layers: Sequence[Layer], values: _ScratchRange) -> None:
        for layer in layers:
            values = self._add_layer(layer.weights, layer.bias, ACTIVATIONS.index(layer.activation), values)

    def _add_layer(
        self,
        weights: np.ndarray,
        bias: np.ndarray,
        activation: int,
        inputs: _ScratchRange,
        outputs: _ScratchRange | None = None,
    ) -> _ScratchRange:
        outputs = outputs or self._reserve_scratch(len(bias))
        rows = np.pad(np.column_stack([bias, weights]), ((0, -len(bias) % kernels.ROWS), (0, 0)))
        spans = [inputs.first, inputs.first + inputs.size, outputs.first, outputs.first + len(rows)]
        self._steps.append([sum(map(len, self._packed)), *(LANES * edge for edge in spans), activation])
        self._packed.append(rows.reshape(-1, kernels.ROWS, rows.shape[1]).transpose(0, 2, 1).ravel())
        return outputs

    def _reserve_scratch(self, count: int) -> _ScratchRange:
        span = _ScratchRange(self._width, count)
        self._width += count + -count % kernels.ROWS
        return span
