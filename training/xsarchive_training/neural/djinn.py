"""DJINN: a decision tree determines the architecture and initial weights of a dense ReLU network.

With b[l] splits at depth l, the layer widths are n[0] = input count and n[l] = n[l - 1] + b[l]. A weight
is 1 where it passes a value to the next layer, normal with variance 3 / (fan-in + fan-out) where it
connects a split to its parent or its feature, and 0 elsewhere.

K. D. Humbird, J. L. Peterson and R. G. McClarren, "Deep Neural Network Initialization With Decision
Trees".
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from xsarchive_formats.support.dependencies import import_optional
from xsarchive_training.neural.layers import DenseLayer, make_glorot_layers

# Only the structure and features of a tree are used, and these converge early.
_FOREST_SAMPLE_COUNT = 2048


class DecisionTree(NamedTuple):
    """In scikit-learn's layout: the root is node 0, and a leaf has negative children."""

    feature: Sequence[int]
    left: Sequence[int]
    right: Sequence[int]


# Replaces a fitted tree of depth below 2, which results from nearly constant data.
_MINIMAL_TREE = DecisionTree([0, 0, -2, -2, -2], [1, 2, -1, -1, -1], [4, 3, -1, -1, -1])


def compute_column_ranges(values: np.ndarray) -> np.ndarray:
    """Return the span (0 if constant) and minimum of each column of `values`, as [2, column]."""
    low, high = values.min(axis=0).astype(np.float64), values.max(axis=0).astype(np.float64)
    return np.stack([np.where(high - low > 1e-6 * np.abs(high), high - low, 0), low])


def compute_unit_scaling(ranges: np.ndarray) -> np.ndarray:
    """Return the scale and offset [2, column] that map columns with the given `ranges` to [0, 1]."""
    scale = np.divide(1, ranges[0], out=np.zeros_like(ranges[0]), where=ranges[0] > 0)
    return np.stack([scale, -ranges[1] * scale])


def fit_forest(
    inputs: np.ndarray, outputs: np.ndarray, tree_count: int, depth: int, rng: np.random.Generator
) -> list[DecisionTree]:
    """Fit a random forest regressor.

    Parameters
    ----------
    inputs, outputs : ndarray
        Training data [sample, input] and [sample, output].
    tree_count, depth : int
        Number of trees, and their maximum depth.
    rng : random.Generator
        Source of all random numbers.

    Returns
    -------
    list[DecisionTree]
        Structure of each tree, of depth at least 2.
    """
    forest = import_optional("sklearn.ensemble", "train").RandomForestRegressor(
        tree_count, max_depth=depth, random_state=int(rng.integers(2**31))
    )
    targets = outputs[:_FOREST_SAMPLE_COUNT]
    forest.fit(inputs[:_FOREST_SAMPLE_COUNT], targets if targets.shape[1] > 1 else targets[:, 0])
    fitted_trees = [estimator.tree_ for estimator in forest.estimators_]
    return [
        DecisionTree(t.feature, t.children_left, t.children_right) if t.max_depth > 1 else _MINIMAL_TREE
        for t in fitted_trees
    ]


def build_tree_network(
    tree: DecisionTree, input_count: int, output_count: int, rng: np.random.Generator
) -> list[DenseLayer]:
    """Map a tree to a network by the rules of DJINN's reference implementation.

    Parameters
    ----------
    tree : DecisionTree
        Tree of depth at least 2.
    input_count, output_count : int
        Widths of the network's input and output.
    rng : random.Generator
        Source of all random numbers.

    Returns
    -------
    list[DenseLayer]
        ReLU layers followed by one linear layer.
    """
    levels = [[0]]  # the splits at each depth
    while children := [
        c for node in levels[-1] for c in (tree.left[node], tree.right[node]) if tree.left[c] >= 0
    ]:
        levels.append(sorted(children))
    depth = len(levels)
    widths = [*np.cumsum([input_count, *map(len, levels[1:])]).tolist(), output_count]
    weights = [np.zeros((rows, columns)) for columns, rows in pairwise(widths)]
    unit_index = {0: tree.feature[0]} | {
        node: widths[level - 1] + index
        for level in range(1, depth)
        for index, node in enumerate(levels[level])
    }

    def draw_weights(layer: int, count: int | None = None) -> np.ndarray | float:
        return rng.normal(0, np.sqrt(3 / sum(weights[layer].shape)), count)

    for level, nodes in enumerate(levels):
        for feature in (tree.feature[node] for node in nodes):
            for layer in range(level - 1):
                weights[layer][feature, feature] = 1
    for level, nodes in enumerate(levels):
        for parent, child in ((node, side[node]) for node in nodes for side in (tree.left, tree.right)):
            if child in unit_index:
                weights[level][unit_index[child], unit_index[parent]] = draw_weights(level)
                weights[level][unit_index[child], tree.feature[child]] = draw_weights(level)
            else:
                for layer in range(level, depth - 1):
                    weights[layer][unit_index[parent], unit_index[parent]] = 1
                weights[-1][:, unit_index[parent]] = 1
    # The reference implementation tests the last columns here; the last units were probably intended.
    redrawn = weights[-2][:, -len(levels[-1]) :].any(axis=1)
    weights[-1][:, redrawn] = np.reshape(draw_weights(-1, output_count), (-1, 1))

    bias_deviation = np.sqrt(3 / (output_count + widths[-2]))
    activations = ["relu"] * (depth - 1) + ["linear"]
    return [
        DenseLayer(w, rng.normal(0, bias_deviation, len(w)), name)
        for w, name in zip(weights, activations, strict=True)
    ]


def initialise_network(
    tree: DecisionTree, inputs: np.ndarray, outputs: np.ndarray, initialisation: str, rng: np.random.Generator
) -> list[DenseLayer]:
    """Build an initial network with the architecture of `tree`.

    Parameters
    ----------
    tree : DecisionTree
        Tree of depth at least 2.
    inputs, outputs : ndarray
        Training data [sample, input] and [sample, output], in [0, 1].
    initialisation : str
        "djinn" (reference rules), "plain" (Glorot) or "carried" (see `_pass_through_inputs`).
    rng : random.Generator
        Source of all random numbers.

    Returns
    -------
    list[DenseLayer]
        The layers.
    """
    layers = build_tree_network(tree, inputs.shape[1], outputs.shape[1], rng)
    if initialisation == "plain":
        widths = [inputs.shape[1], *(len(layer.bias) for layer in layers)]
        return make_glorot_layers(widths, [layer.activation for layer in layers], rng)
    if initialisation == "carried":
        _pass_through_inputs(layers, inputs, outputs)
    return layers


def _pass_through_inputs(layers: list[DenseLayer], inputs: np.ndarray, outputs: np.ndarray) -> None:
    """Pass every input to the last hidden layer, and initialise the output layer by least squares.

    A shallow tree connects few inputs, and half of its other units are never active. The bias of each
    split's unit is therefore set so that its median pre-activation is zero.
    """
    values = inputs.astype(np.float64)
    for layer in layers[:-1]:
        input_count = values.shape[1]
        layer.weights[:input_count], layer.bias[:input_count] = np.eye(input_count), 0
        layer.bias[input_count:] = -np.median(values @ layer.weights[input_count:].T, axis=0)
        values = layer(values)
    centred = values - values.mean(axis=0)
    covariance = centred.T @ centred / len(centred) + 1e-7 * np.eye(values.shape[1])
    layers[-1].weights = np.linalg.solve(covariance, centred.T @ outputs / len(centred)).T
    layers[-1].bias = outputs.mean(axis=0) - layers[-1].weights @ values.mean(axis=0)
