"""Separate training of an autoencoder or a DJINN network, as in the published method.

    L = mean((network(x) - y)^2) + (_DJINN_PENALTY / 2) sum(W^2)

The penalty applies only to the hidden layers of a DJINN network.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xsarchive_training.neural.keras_backend import AdamTrainer, keras
from xsarchive_training.neural.layers import DenseLayer

_LOGGER = logging.getLogger("xsarchive")

_BATCH_SIZE = 128
_LEARNING_RATE = 1e-3
_EPOCHS_PER_DRAW = 20
_DJINN_PENALTY = 1e-8


def pretrain_layers(
    layers: Sequence[DenseLayer],
    draw_pairs: Callable[[], tuple[np.ndarray, np.ndarray]],
    epoch_count: int,
    rng: np.random.Generator,
    report_epochs: Callable[[int], None],
    is_tree: bool = False,
) -> None:
    """Minimise the mean squared error with Adam, updating `layers` in place.

    Parameters
    ----------
    layers : Sequence[DenseLayer]
        Sequential network.
    draw_pairs : Callable[[], tuple[ndarray, ndarray]]
        Returns new inputs [sample, in] and outputs [sample, out].
    epoch_count : int
        Number of epochs.
    rng : random.Generator
        Source of all random numbers.
    report_epochs : Callable[[int], None]
        Called with the number of epochs completed on each draw.
    is_tree : bool
        Whether to apply the weight penalty.
    """
    keras_layers = [
        keras.layers.Dense(len(layer.bias), layer.activation, kernel_initializer="zeros") for layer in layers
    ]
    model = keras.Sequential([keras.Input((layers[0].weights.shape[1],)), *keras_layers])
    model.set_weights([array for layer in layers for array in (layer.weights.T, layer.bias)])

    def compute_loss(inputs: Any, outputs: Any) -> Any:
        penalty = (
            sum(keras.ops.sum(keras.ops.square(keras_layer.kernel)) for keras_layer in keras_layers[:-1])
            if is_tree
            else 0
        )
        return keras.ops.mean(keras.ops.square(model(inputs) - outputs)) + _DJINN_PENALTY * penalty / 2

    trainer = AdamTrainer(model.trainable_variables, compute_loss)
    for first_epoch in range(0, epoch_count, _EPOCHS_PER_DRAW):
        arrays, draw_epoch_count = draw_pairs(), min(_EPOCHS_PER_DRAW, epoch_count - first_epoch)
        completed_fraction = (
            np.linspace(
                first_epoch,
                first_epoch + draw_epoch_count,
                draw_epoch_count * -(-len(arrays[0]) // _BATCH_SIZE),
                endpoint=False,
            )
            / epoch_count
        )
        # The paper uses a constant learning rate. Decay over the second half compensates for fewer samples.
        trainer.run_steps(
            arrays, _LEARNING_RATE * np.minimum(1, 2 * (1 - completed_fraction)), _BATCH_SIZE, rng
        )
        _LOGGER.debug("pretraining epoch %d of %d", first_epoch + draw_epoch_count, epoch_count)
        report_epochs(draw_epoch_count)
    for layer, keras_layer in zip(layers, keras_layers, strict=True):
        layer.weights, layer.bias = (
            np.asarray(keras_layer.kernel, np.float64).T,
            np.asarray(keras_layer.bias, np.float64),
        )
