"""The integer coder and the fields of a bounded stream."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from xsarchive_formats.codecs.bounded.stream import (
    StreamReader,
    StreamWriter,
    decode_float_bits,
    encode_float_bits,
)

INTEGERS = st.lists(st.integers(-(2**36), 2**36) | st.integers(-3, 3), max_size=300)


@given(st.lists(INTEGERS, max_size=4), st.sets(st.integers(0, 10**8)))
def test_fields_round_trip(runs, positions):
    values, lengths = np.array([v for run in runs for v in run], int), np.array(list(map(len, runs)), int)
    writer = StreamWriter()
    writer.write_integers([2**40 - 1, 1 - 2**40])
    writer.write_naturals(abs(values))
    writer.write_series(values, lengths)
    writer.write_positions(np.array(sorted(positions), int))
    reader = StreamReader(writer.to_bytes())
    assert reader.read_integers(2).tolist() == [2**40 - 1, 1 - 2**40]
    assert reader.read_naturals(len(values)).tolist() == abs(values).tolist()
    assert reader.read_series(lengths).tolist() == values.tolist()
    assert reader.read_positions(10**8 + 1).tolist() == sorted(positions)


@pytest.mark.parametrize("scale", [0.3, 3, 300])
def test_the_size_is_near_the_entropy(scale):
    values = np.rint(np.random.default_rng(0).laplace(0, scale, 200_000)).astype(int)
    probabilities = np.unique(values, return_counts=True)[1] / len(values)
    writer = StreamWriter()
    writer.write_integers(values)
    stored = writer.to_bytes()
    np.testing.assert_array_equal(StreamReader(stored).read_integers(len(values)), values)
    assert 8 * len(stored) / len(values) < -(probabilities * np.log2(probabilities)).sum() + 0.15


@given(st.floats(1e-300, 1e300), st.sampled_from([-1, 0, 1]))
def test_float_codes_have_float32_precision_at_any_magnitude(magnitude, sign):
    assert abs(
        decode_float_bits(encode_float_bits(np.array([sign * magnitude])))[0] - sign * magnitude
    ) <= 2.0**-24 * magnitude * abs(sign)
