"""From a decision tree to a network."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from xsarchive_training.neural.djinn import DecisionTree, build_tree_network, fit_forest, initialise_network
from xsarchive_training.neural.layers import apply_layers

EXAMPLE = DecisionTree(
    [0, 1, -2, 2, -2, -2, 2, -2, -2], [1, 2, -1, 4, -1, -1, 7, -1, -1], [6, 3, -1, 5, -1, -1, 8, -1, -1]
)


def format_weight_pattern(weights):
    return ["".join({0: ".", 1: "1"}.get(value, "r") for value in row) for row in weights]


def test_a_small_tree_gives_the_weights_of_the_reference_code():
    layers = build_tree_network(EXAMPLE, 3, 2, np.random.default_rng(0))
    assert [format_weight_pattern(layer.weights) for layer in layers] == [
        ["...", "...", "..1", "rr.", "r.r"],
        [".....", ".....", ".....", "...1.", "....1", "..rr."],
        ["...1r1", "...1r1"],
    ]
    assert [layer.activation for layer in layers] == ["relu", "relu", "linear"]


@pytest.mark.parametrize(("depth", "parameter_count"), [(2, 45_902), (3, 70_370), (4, 97_318)])
def test_full_trees_at_the_size_of_the_paper(depth, parameter_count):
    rng = np.random.default_rng(0)
    inputs = rng.random((400, 150))
    (tree,) = fit_forest(inputs, inputs * (np.arange(150) < 8), 1, depth, rng)
    layers = build_tree_network(tree, 150, 150, rng)
    assert sum(layer.weights.size + layer.bias.size for layer in layers) == parameter_count
    assert np.std(layers[0].bias) == pytest.approx(np.sqrt(3 / (150 + len(layers[-2].bias))), rel=0.2)


@given(st.integers(0, 2**32), st.integers(1, 6), st.integers(1, 4), st.integers(2, 5))
def test_carried_initialisation_is_at_least_as_accurate_as_a_linear_fit(
    seed, feature_count, target_count, depth
):
    rng = np.random.default_rng(seed)
    inputs = rng.random((100, feature_count))
    outputs = np.sin(3 * inputs @ rng.random((feature_count, target_count))) ** 2
    (tree,) = fit_forest(inputs, outputs, 1, depth, rng)
    networks = [
        initialise_network(tree, inputs, outputs, initialisation, rng)
        for initialisation in ("carried", "djinn", "plain")
    ]
    assert len({tuple(layer.weights.shape for layer in layers) for layers in networks}) == 1
    linear_residual = np.linalg.lstsq(np.column_stack([inputs, np.ones(100)]), outputs)[1].sum()
    assert ((apply_layers(networks[0], inputs) - outputs) ** 2).sum() <= linear_residual * (1 + 1e-4)
