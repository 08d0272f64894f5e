"""Joint fine-tuning of the encoder, DJINN and decoder as one Keras model.

For predicted shapes p, exact shapes s and error weights w, the loss is

    L = mean over samples of sqrt(mean over groups of (w (p - s))^2 + _MIN_ERROR^2).

Fluxes of adjacent groups are strongly correlated, so Adam converges slowly without preconditioning. Each
kernel is parametrised as K = K_0 + A U B, where A whitens the layer's inputs and B the curvature of the
loss in its outputs. Adam updates U; A and B are recomputed for each draw of samples.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xsarchive_training.neural.keras_backend import AdamTrainer, keras
from xsarchive_training.neural.layers import DenseLayer, LayerStatistics, ModelPipeline, compute_whitening
from xsarchive_training.neural.transforms import ShapeTransform, TrainingBatch

_LOGGER = logging.getLogger("xsarchive")

_BATCH_SIZE = 128
_ROUND_STEP_COUNT = 250  # steps on each draw of samples
_WARM_UP_STEP_COUNT = 10
_DECAY_STEP_COUNT = 50
_ROLLBACK_ERROR_RATIO = 1.2  # a round that increases the error by a larger factor is rolled back
_LEARNING_RATE = 0.007
# Adam moves every weight by about the learning rate, and autoencoders with hidden layers have far more.
_HIDDEN_LAYER_LEARNING_RATE = 3e-4
_MAX_COMPONENTS = 128  # principal components of a layer's inputs along which weights are updated
_STATISTICS_SAMPLE_COUNT = 2048
_INPUT_RIDGE = 1e-2
_OUTPUT_RIDGE = 3e-3
_MIN_ERROR = 1e-5  # near float32 precision, and negligible in a solve


class _WhitenedLayer(keras.layers.Layer):  # type: ignore[name-defined]
    """A dense layer whose kernel, including the bias, is `initial_kernel + left @ update @ right`."""

    def __init__(self, layer: DenseLayer, is_last: bool) -> None:
        super().__init__()
        self.layer = layer
        rows, columns = layer.weights.shape
        component_count = min(columns, _MAX_COMPONENTS) + 1
        shapes = (columns + 1, rows), (columns + 1, component_count), (rows,) if is_last else (rows, rows)
        self.initial_kernel, self.left, self.right = (
            self.add_weight(shape, "zeros", trainable=False) for shape in shapes
        )
        self.update = self.add_weight((component_count, rows), "zeros")
        self.built = True
        self._reset_update()

    def compute_kernel(self) -> Any:
        update = (
            self.update * self.right if self.right.ndim == 1 else keras.ops.matmul(self.update, self.right)
        )
        return self.initial_kernel + keras.ops.matmul(self.left, update)

    def call(self, inputs: Any) -> Any:
        kernel = self.compute_kernel()
        return keras.activations.get(self.layer.activation)(
            keras.ops.matmul(inputs, kernel[:-1]) + kernel[-1]
        )

    def update_preconditioner(self, statistics: LayerStatistics, error: float) -> None:
        """Choose coordinates in which an update of norm 1 changes the outputs by approximately `error`."""
        self._reset_update()
        axes = compute_whitening(statistics.covariance, _INPUT_RIDGE, _MAX_COMPONENTS)
        self.left.assign(np.block([[axes, np.zeros((len(axes), 1))], [-statistics.mean @ axes, 1.0]]))
        curvature = statistics.curvature
        if curvature.ndim == 1:
            self.right.assign(error / np.sqrt(curvature + _OUTPUT_RIDGE * curvature.mean() + 1e-12))
        else:
            self.right.assign(error * compute_whitening(curvature, _OUTPUT_RIDGE).T)

    def store_weights(self) -> None:
        """Copy the current kernel to the NumPy layer."""
        kernel = np.asarray(self.compute_kernel(), np.float64)
        self.layer.weights, self.layer.bias = kernel[:-1].T, kernel[-1]

    def _reset_update(self) -> None:
        self.initial_kernel.assign(np.vstack([self.layer.weights.T, self.layer.bias]))
        self.update.assign(np.zeros(self.update.shape))


class ShapeModel(keras.Model):  # type: ignore[name-defined]
    """Maps transformed fluxes and labels to shapes divided by `ShapeTransform.source_scale`."""

    def __init__(self, pipeline: ModelPipeline, shape_transform: ShapeTransform) -> None:
        super().__init__()
        self.pipeline, self.shape_transform = pipeline, shape_transform
        output_layers = pipeline.decoder[-1:] or [tree[-1] for tree in pipeline.trees]
        self.whitened_layers = [
            _WhitenedLayer(layer, layer in output_layers) for layer in pipeline.list_layers()
        ]
        self.built = True

    def call(self, inputs: Any, labels: Any) -> Any:
        ops, pipeline, shape_transform = keras.ops, self.pipeline, self.shape_transform
        (in_scale, in_offset), (out_scale, out_offset) = (
            affine.astype(np.float32) for affine in (pipeline.djinn_input, pipeline.djinn_output)
        )
        scaled = (
            ops.concatenate([labels, self._apply_layers(pipeline.encoder, inputs)], axis=1) * in_scale
            + in_offset
        )
        mean = sum(self._apply_layers(tree, scaled) for tree in pipeline.trees) / len(pipeline.trees)
        decoded = shape_transform.decode_outputs(
            self._apply_layers(pipeline.decoder, mean * out_scale + out_offset), ops
        )
        band_membership = np.repeat(
            np.eye(len(shape_transform.bands) - 1, dtype=np.float32), np.diff(shape_transform.bands), axis=0
        )
        sums = ops.matmul(decoded, band_membership * shape_transform.source_scale[:, None])
        return decoded * ops.matmul(1 / (sums + 1e-15), band_membership.T)

    def _apply_layers(self, layers: Sequence[DenseLayer], values: Any) -> Any:
        whitened_layers = {whitened.layer: whitened for whitened in self.whitened_layers}
        for layer in layers:
            values = whitened_layers[layer](values)
        return values


def compute_sensitivities(
    pipeline: ModelPipeline, shape_transform: ShapeTransform, batch: TrainingBatch
) -> tuple[dict[DenseLayer, LayerStatistics], float]:
    """Compute the sensitivity of the loss to each layer.

    Parameters
    ----------
    pipeline : ModelPipeline
        Network to analyse.
    shape_transform : ShapeTransform
        Transform of its inputs and outputs.
    batch : TrainingBatch
        Samples on which it is evaluated.

    Returns
    -------
    tuple[dict[DenseLayer, LayerStatistics], float]
        Statistics of each layer, and the median weighted error of the network.
    """
    batch = TrainingBatch(*(array[:_STATISTICS_SAMPLE_COUNT] for array in batch))
    _, weights = shape_transform.compute_targets(batch)
    curvature = (weights.astype(np.float64) ** 2).mean(axis=0) / weights.shape[1]
    return pipeline.compute_statistics(batch.inputs, batch.labels, curvature), _compute_median_error(
        pipeline, shape_transform, batch
    )


def _compute_median_error(
    pipeline: ModelPipeline, shape_transform: ShapeTransform, batch: TrainingBatch
) -> float:
    batch = TrainingBatch(*(array[:_STATISTICS_SAMPLE_COUNT] for array in batch))
    return (
        float(np.median(shape_transform.compute_errors(pipeline(batch.inputs, batch.labels), batch)))
        + _MIN_ERROR
    )


def fine_tune_pipeline(
    pipeline: ModelPipeline,
    shape_transform: ShapeTransform,
    draw_batch: Callable[[], TrainingBatch],
    step_count: int,
    rng: np.random.Generator,
    report_steps: Callable[[int], None],
) -> None:
    """Train all layers jointly, in place.

    Parameters
    ----------
    pipeline : ModelPipeline
        Network to train.
    shape_transform : ShapeTransform
        Transform of its inputs and outputs.
    draw_batch : Callable[[], TrainingBatch]
        Returns new samples for each round.
    step_count : int
        Number of Adam steps.
    rng : random.Generator
        Source of all random numbers.
    report_steps : Callable[[int], None]
        Called with the number of steps of each completed round.
    """
    model = ShapeModel(pipeline, shape_transform)

    def compute_loss(inputs: Any, labels: Any, shapes: Any, weights: Any) -> Any:
        # The square root is taken per sample, so that outliers do not dominate the loss.
        squares = keras.ops.mean(keras.ops.square((model(inputs, labels) - shapes) * weights), axis=1)
        return keras.ops.mean(keras.ops.sqrt(squares + _MIN_ERROR**2))

    trainer = AdamTrainer(model.trainable_variables, compute_loss)
    learning_rate = _HIDDEN_LAYER_LEARNING_RATE if len(pipeline.encoder) > 1 else _LEARNING_RATE
    for first_step in range(0, step_count, _ROUND_STEP_COUNT):
        batch = draw_batch()
        statistics, error = compute_sensitivities(pipeline, shape_transform, batch)
        for whitened in model.whitened_layers:
            whitened.update_preconditioner(statistics[whitened.layer], error)
        _LOGGER.debug("fine-tuning step %d of %d: median error %.3g", first_step, step_count, error)
        trainer.reset_state()
        step_indices = np.arange(first_step, min(first_step + _ROUND_STEP_COUNT, step_count))
        # The learning rate decays at the end of each round, so that its final and initial errors are
        # comparable.
        learning_rates = (
            learning_rate
            * (1 - step_indices / step_count)
            * np.minimum(1, (step_indices - first_step + 1) / _WARM_UP_STEP_COUNT)
            * np.minimum(1, (step_indices[-1] + 1 - step_indices) / _DECAY_STEP_COUNT)
        )
        trainer.run_steps(
            (batch.inputs, batch.labels, batch.shapes, batch.weights), learning_rates, _BATCH_SIZE, rng
        )
        previous_weights = [
            (whitened.layer.weights, whitened.layer.bias) for whitened in model.whitened_layers
        ]
        for whitened in model.whitened_layers:
            whitened.store_weights()
        if not _compute_median_error(pipeline, shape_transform, batch) <= _ROLLBACK_ERROR_RATIO * error:
            learning_rate /= 2
            _LOGGER.debug("rolled back to step %d; learning rate reduced to %.3g", first_step, learning_rate)
            for whitened, (weights, bias) in zip(model.whitened_layers, previous_weights, strict=True):
                whitened.layer.weights, whitened.layer.bias = weights, bias
        report_steps(len(step_indices))
