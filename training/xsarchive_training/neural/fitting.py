"""Training of one model: the autoencoders, DJINN between their latent spaces, then joint fine-tuning.

The model is shape = decoder(mean over trees of network(label, encoder(flux))). The autoencoders start from
a closed form, unless they have hidden layers and are pretrained.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from xsarchive_formats.codecs.neural.network import Layer, NetworkModel
from xsarchive_formats.errors import ResultError
from xsarchive_training.neural import djinn
from xsarchive_training.neural.autoencoders import (
    Autoencoders,
    fit_linear_autoencoders,
    fit_relu_autoencoders,
)
from xsarchive_training.neural.fine_tuning import compute_sensitivities, fine_tune_pipeline
from xsarchive_training.neural.layers import (
    ModelPipeline,
    apply_layers,
    make_glorot_layers,
)
from xsarchive_training.neural.pretraining import pretrain_layers
from xsarchive_training.neural.quantise import quantise_layer
from xsarchive_training.neural.tasks import TrainingTask
from xsarchive_training.neural.transforms import ShapeTransform, TrainingBatch

_NEGLIGIBLE_SHAPE = 1e-9  # fraction of a band's source


class ModelFitter:
    """Trains the model of one task.

    Parameters
    ----------
    task : TrainingTask
        Materials, samples and settings.
    bands : ndarray
        Band edges [band + 1], as group indices.
    rng : random.Generator
        Source of all random numbers.
    progress : Callable[[int, int], None]
        Called with the completed and total counts of epochs and steps.
    """

    def __init__(
        self,
        task: TrainingTask,
        bands: np.ndarray,
        rng: np.random.Generator,
        progress: Callable[[int, int], None],
    ) -> None:
        self.task, self.settings, self.rng = task, task.settings, rng
        self._progress, self._completed_count = progress, 0
        examples = task.draw_examples(self.settings.samples, rng)
        self.label_range = np.stack([examples.labels.min(axis=0), examples.labels.max(axis=0)])
        self.shape_transform = ShapeTransform.from_examples(
            task.operator,
            task.draw_examples(self.settings.samples, rng, unperturbed=True),
            bands,
            self.settings,
        )
        self.initial_batch = self.shape_transform.build_batch(examples)

    def fit_model(self) -> NetworkModel:
        """Return the trained model. Raise ResultError if training diverges."""
        pipeline = self.initialise_pipeline()
        if self.settings.steps:
            fine_tune_pipeline(
                pipeline,
                self.shape_transform,
                self._draw_batch,
                self.settings.steps,
                self.rng,
                self._advance_progress,
            )
        if not all(np.isfinite(layer.weights).all() for layer in pipeline.list_layers()):
            raise ResultError(f"training diverged for {self.task.name}; try another seed or transform")
        return self.export_model(pipeline)

    def initialise_pipeline(self) -> ModelPipeline:
        """Return the initialised and pretrained network, before fine-tuning."""
        settings = self.settings
        encoder, encode_sources, decoder = self._fit_autoencoders()

        def compute_latents(batch: TrainingBatch) -> tuple[np.ndarray, np.ndarray]:
            inputs = np.hstack([batch.labels, apply_layers(encoder, batch.inputs)])
            return inputs, encode_sources(self.shape_transform.compute_targets(batch)[0])

        ranges = [djinn.compute_column_ranges(values) for values in compute_latents(self.initial_batch)]
        if settings.steps:  # lets fine-tuning change an output that is initially constant
            ranges[1][0] = np.maximum(ranges[1][0], 1e-4)
        scalings = [djinn.compute_unit_scaling(spans) for spans in ranges]

        def compute_scaled_latents(batch: TrainingBatch) -> tuple[np.ndarray, np.ndarray]:
            inputs, outputs = compute_latents(batch)
            return inputs * scalings[0][0] + scalings[0][1], outputs * scalings[1][0] + scalings[1][1]

        inputs, outputs = compute_scaled_latents(self.initial_batch)
        forest = djinn.fit_forest(inputs, outputs, settings.trees, settings.tree_depth, self.rng)
        trees = [
            djinn.initialise_network(tree, inputs, outputs, settings.initialisation, self.rng)
            for tree in forest
        ]
        for tree in trees if settings.epochs else ():
            pretrain_layers(
                tree,
                lambda: compute_scaled_latents(self._draw_batch()),
                settings.epochs,
                self.rng,
                self._advance_progress,
                is_tree=True,
            )
        return ModelPipeline(
            encoder, trees, decoder, scalings[0].astype(np.float32), ranges[1].astype(np.float32)
        )

    def export_model(self, pipeline: ModelPipeline) -> NetworkModel:
        """Return `pipeline` in its stored form, quantised if `settings.rounding` is nonzero."""
        stored = {
            layer: Layer.from_weights(layer.weights, layer.bias, layer.activation)
            for layer in pipeline.list_layers()
        }
        if self.settings.rounding:
            statistics, error = compute_sensitivities(pipeline, self.shape_transform, self.initial_batch)
            error_per_weight = (
                self.settings.rounding * error / np.sqrt(sum(layer.weights.size for layer in stored))
            )
            stored = {layer: quantise_layer(layer, statistics[layer], error_per_weight) for layer in stored}
        return NetworkModel(
            self.task.name,
            self.task.operator,
            self.task.entries,
            self.shape_transform.labelled,
            self.label_range,
            self.shape_transform.transform,
            self.shape_transform.bands,
            self.shape_transform.flux_scale,
            self.shape_transform.source_scale,
            tuple(stored[layer] for layer in pipeline.encoder),
            tuple(tuple(stored[layer] for layer in tree) for tree in pipeline.trees),
            tuple(stored[layer] for layer in pipeline.decoder),
            pipeline.djinn_input,
            pipeline.djinn_output,
        )

    def _fit_autoencoders(self) -> Autoencoders:
        settings = self.settings
        if settings.model == "djinn":
            return Autoencoders([], np.asarray, [])
        samples = self.initial_batch.inputs, *self.shape_transform.compute_targets(self.initial_batch)
        if not settings.hidden:
            return fit_linear_autoencoders(*samples, settings.latent)
        # Only values that are not divided by their mean are guaranteed to lie in [0, 1].
        activations = ["relu", "relu", "relu", "linear" if settings.group_scales else "sigmoid"]
        if not settings.epochs:
            min_output = _NEGLIGIBLE_SHAPE ** (1 / 3 if settings.transform == "cube-root" else 1)
            return fit_relu_autoencoders(
                *samples, settings.hidden, settings.latent, activations[-1], min_output, self.rng
            )
        group_count = self.initial_batch.inputs.shape[1]
        widths = [group_count, settings.hidden, settings.latent, settings.hidden, group_count]
        flux, source = (make_glorot_layers(widths, activations, self.rng) for _ in range(2))
        for layers, is_source in ((flux, False), (source, True)):
            pretrain_layers(
                layers,
                partial(self._draw_autoencoder_pairs, is_source),
                settings.epochs,
                self.rng,
                self._advance_progress,
            )
        return Autoencoders(flux[:2], partial(apply_layers, source[:2]), source[2:])

    def _draw_batch(self) -> TrainingBatch:
        return self.shape_transform.build_batch(self.task.draw_examples(self.settings.samples, self.rng))

    def _draw_autoencoder_pairs(self, is_source: bool) -> tuple[np.ndarray, np.ndarray]:
        batch = self._draw_batch()
        values = self.shape_transform.compute_targets(batch)[0] if is_source else batch.inputs
        return values, values

    def _advance_progress(self, count: int) -> None:
        settings = self.settings
        network_count = settings.trees + 2 * (settings.model == "ae-djinn" and settings.hidden > 0)
        self._completed_count += count
        self._progress(self._completed_count, network_count * settings.epochs + settings.steps)
