"""Transforms between physical fluxes and sources and the inputs and outputs of a network.

    input = T(min(flux / flux_scale + FLUX_FLOOR, FLUX_CAP))
    shape = source_scale T^-1(output), normalised to a sum of 1 in each band

T(x) is x^(1/3) ("cube-root"), 1 + ln(x) / LOG_RANGE ("log"), (x - min x) / (max x - min x) ("min-max")
or x ("identity"). All values are dimensionless.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from xsarchive_formats.codecs.neural.network import FLUX_CAP, FLUX_FLOOR, LOG_RANGE, OUTPUT_RANGE
from xsarchive_training.neural.settings import TrainSettings
from xsarchive_training.neural.tasks import TrainingExamples

_MIN_SCALE = 1e-20
_MIN_RELATIVE_SOURCE = 0.01  # lower limit of a source in the error weights, relative to its mean


class TrainingBatch(NamedTuple):
    inputs: np.ndarray
    labels: np.ndarray
    # [sample, group]: fraction of the band, over `ShapeTransform.source_scale`.
    shapes: np.ndarray
    weights: np.ndarray  # [sample, group]: weight of an error in `shapes`
    rates: np.ndarray  # [sample, group]: source of the group's band, for a flux that sums to 1


def round_mantissa(values: np.ndarray, bit_count: int) -> np.ndarray:
    """Return `values` as float32 with `bit_count` mantissa bits, which compress well."""
    mantissa, exponent = np.frexp(values)
    return np.ldexp(np.round(mantissa * 2**bit_count) / 2**bit_count, exponent).astype(np.float32)


def compute_band_sums(values: np.ndarray, bands: np.ndarray) -> np.ndarray:
    """Return the sum of `values[sample, group]` over each group's band, as [sample, group]."""
    return np.repeat(np.add.reduceat(values, bands[:-1], axis=1), np.diff(bands), axis=1)


@dataclass(frozen=True, eq=False)
class ShapeTransform:
    """The transform T, band edges [band + 1] and scales [group] of one model."""

    operator: str
    transform: str
    labelled: bool
    bands: np.ndarray
    flux_scale: np.ndarray
    source_scale: np.ndarray

    @classmethod
    def from_examples(
        cls, operator: str, examples: TrainingExamples, bands: np.ndarray, settings: TrainSettings
    ) -> Self:
        """Build a transform whose scales are the group means, or 1 without `settings.group_scales`.

        Parameters
        ----------
        operator : str
            "scatter" or "fission".
        examples : TrainingExamples
            Unperturbed examples.
        bands : ndarray
            Band edges [band + 1], as group indices.
        settings : TrainSettings
            Training settings.
        """
        if not settings.group_scales:
            return cls(
                operator, settings.transform, settings.labelled, bands, *np.ones((2, bands[-1]), np.float32)
            )
        shapes = examples.sources / (compute_band_sums(examples.sources, bands) + np.float32(1e-30))
        means = (
            round_mantissa(np.maximum(values.mean(axis=0), _MIN_SCALE), 5)
            for values in (examples.flux, shapes)
        )
        return cls(operator, settings.transform, settings.labelled, bands, *means)

    def build_batch(self, examples: TrainingExamples) -> TrainingBatch:
        """Convert `examples` to network inputs, target shapes and error weights."""
        rates = compute_band_sums(examples.sources, self.bands)
        mean_shape = self.source_scale / compute_band_sums(self.source_scale[None], self.bands)
        shapes = np.divide(
            examples.sources, rates, out=np.broadcast_to(mean_shape, rates.shape).copy(), where=rates > 0
        )
        weights = (
            np.minimum(examples.weights * rates, 1 / (_MIN_RELATIVE_SOURCE * mean_shape)) * self.source_scale
        )
        labels = examples.labels[:, : examples.labels.shape[1] * self.labelled]
        inputs = self.encode_values(np.minimum(examples.flux / self.flux_scale + FLUX_FLOOR, FLUX_CAP))
        return TrainingBatch(inputs, labels, shapes / self.source_scale, weights, rates)

    def encode_values(self, values: np.ndarray) -> np.ndarray:
        """Apply T to `values[sample, group]`."""
        if self.transform == "identity":
            return values
        if self.transform == "cube-root":
            return np.cbrt(values)
        if self.transform == "log":
            return 1 + np.log(np.maximum(values, np.exp(np.float32(-LOG_RANGE)))) / LOG_RANGE
        low, high = values.min(axis=1, keepdims=True), values.max(axis=1, keepdims=True)
        return (values - low) / (high - low + FLUX_FLOOR)

    def compute_targets(self, batch: TrainingBatch) -> tuple[np.ndarray, np.ndarray]:
        """Return the exact outputs for `batch` and their error weights, each [sample, group]."""
        if self.transform == "identity":
            # Any multiple of a shape is exact. A scattering source is linear in the inputs, whereas a fission
            # source is a nearly constant shape times a rate that varies widely between mixtures.
            factors = batch.rates if self.operator == "scatter" else np.float32(1)
            return batch.shapes * factors, batch.weights / np.maximum(factors, _MIN_SCALE)
        if self.transform == "min-max":
            peaks = batch.shapes.max(axis=1, keepdims=True)
            return batch.shapes / peaks, batch.weights * peaks
        outputs = self.encode_values(batch.shapes)
        slopes = 3 * outputs**2 if self.transform == "cube-root" else LOG_RANGE * batch.shapes
        return outputs, batch.weights * slopes

    def decode_outputs(self, outputs: Any, ops: Any = np) -> Any:
        """Apply the inverse of T to `outputs[sample, group]`. `ops` is NumPy or `keras.ops`."""
        clipped = ops.clip(outputs, *OUTPUT_RANGE[self.transform])
        if self.transform == "cube-root":
            return clipped * clipped * clipped
        return ops.exp((clipped - 1) * LOG_RANGE) if self.transform == "log" else clipped

    def compute_errors(self, outputs: np.ndarray, batch: TrainingBatch) -> np.ndarray:
        """Return the root mean square weighted error [sample] of `outputs[sample, group]` for `batch`."""
        decoded = self.decode_outputs(outputs.astype(np.float64))
        residuals = (
            decoded / compute_band_sums(decoded * self.source_scale, self.bands) - batch.shapes
        ) * batch.weights
        return np.sqrt((residuals**2).mean(axis=1))
