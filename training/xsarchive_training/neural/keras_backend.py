"""Deterministic configuration of TensorFlow and Keras, and the training loop.

Importing this module changes process-wide settings, so `xsarchive.train` does it in a child process.
"""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xsarchive_formats.support.dependencies import import_optional

os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
tf = import_optional("tensorflow", "train")
keras = import_optional("keras", "train")

# These networks are too small to benefit from threads, and one thread gives a reproducible summation order.
# If TensorFlow is already initialised, its thread settings are unchanged.
with contextlib.suppress(RuntimeError):
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)


class AdamTrainer:
    """Adam optimiser that runs a sequence of steps in one TensorFlow call.

    Parameters
    ----------
    variables : Sequence[Any]
        Trainable Keras variables.
    compute_loss : Callable[..., Any]
        Returns the scalar loss, given one minibatch of each array.
    """

    def __init__(self, variables: Sequence[Any], compute_loss: Callable[..., Any]) -> None:
        self._optimiser = optimiser = keras.optimizers.Adam(beta_2=0.99, epsilon=1e-12)
        optimiser.build(variables)

        def run_loop(arrays: Sequence[Any], batches: Any, learning_rates: Any) -> None:
            def apply_step(index: Any) -> tuple[Any]:
                with tf.GradientTape() as tape:
                    value = compute_loss(*(tf.gather(array, batches[index]) for array in arrays))
                optimiser.learning_rate.assign(learning_rates[index])
                optimiser.apply(tape.gradient(value, variables), variables)
                return (index + 1,)

            tf.while_loop(lambda index: index < tf.shape(batches)[0], apply_step, (0,), parallel_iterations=1)

        self._function = tf.function(run_loop, autograph=False)
        self._traced: Any = None

    def run_steps(
        self,
        arrays: Sequence[np.ndarray],
        learning_rates: np.ndarray,
        batch_size: int,
        rng: np.random.Generator,
    ) -> None:
        """Run one step at each learning rate, over shuffled epochs.

        Parameters
        ----------
        arrays : Sequence[ndarray]
            Training data, each [sample, value].
        learning_rates : ndarray
            Learning rates [step].
        batch_size : int
            Samples in each step.
        rng : random.Generator
            Source of all random numbers.
        """
        row_count, index_count = len(arrays[0]), len(learning_rates) * batch_size
        order = np.concatenate([rng.permutation(row_count) for _ in range(-(-index_count // row_count))])[
            :index_count
        ]
        tensors = [tf.constant(array, tf.float32) for array in arrays]
        if self._traced is None:
            shapes = [tf.TensorSpec((None, array.shape[1])) for array in arrays]
            self._traced = self._function.get_concrete_function(
                shapes, tf.TensorSpec((None, batch_size), tf.int32), tf.TensorSpec((None,))
            )
        self._traced(
            tensors,
            tf.constant(order.reshape(-1, batch_size), tf.int32),
            tf.constant(learning_rates, tf.float32),
        )

    def reset_state(self) -> None:
        """Reset Adam's moment estimates and step counter to zero."""
        for variable in self._optimiser.variables:
            variable.assign(np.zeros(variable.shape, variable.dtype))
