from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from xsarchive_formats.data.factored import FactoredMatrix, LowRankBlock
from xsarchive_formats.errors import InputError


@given(st.integers(0, 10**6), st.integers(1, 30))
def test_a_matrix_is_the_sum_of_its_parts(seed, group_count):
    rng = np.random.default_rng(seed)
    sources, sinks, values = *rng.integers(group_count, size=(2, 40)), rng.standard_normal(40)
    expected, blocks = np.zeros((group_count, group_count)), []
    np.add.at(expected, (sources, sinks), values)
    for top, left in rng.integers(group_count, size=(3, 2)):
        rank = rng.integers(1, group_count + 1)
        blocks.append(
            LowRankBlock(
                top, left, rng.random((rank, group_count - top)), rng.random((rank, group_count - left))
            )
        )
        expected[top:, left:] += np.einsum("ki,kj->ij", *blocks[-1][2:])
    for matrix in (
        FactoredMatrix.from_parts(group_count, sources, sinks, values, blocks),
        FactoredMatrix.from_dense(expected),
    ):
        np.testing.assert_allclose(matrix.to_dense(), expected, atol=1e-12)
        np.testing.assert_allclose(matrix.compute_row_sums(), expected.sum(axis=1), atol=1e-11)


@pytest.mark.parametrize(
    "change",
    [
        {"sources": np.array([0, 3], np.uint16)},
        {"starts": np.array([0, 2, 1, 2])},
        {"starts": np.array([0, 1, 2, 3])},
        {"values": np.array([1.0])},
        {"values": np.array([1.0, np.nan])},
        {"blocks": np.array([[2, 2, 0, 3, 1]], np.int32)},
        {"blocks": np.array([[0, 2, 1, 3, 1]], np.int32)},
        {"blocks": np.array([[-1, 2, 0, 3, 1]], np.int32)},
        {"blocks": np.array([[0, 2, 0, 3, 2]], np.int32)},
        {"factors": np.full(5, np.inf)},
    ],
)
def test_invalid_indices_and_nonfinite_values_are_rejected(change):
    valid_matrix = FactoredMatrix.from_parts(
        3, [0, 1], [0, 2], [1, 2], [LowRankBlock(0, 0, np.ones((1, 2)), np.ones((1, 3)))]
    )
    with pytest.raises(InputError):
        replace(valid_matrix, **change)
