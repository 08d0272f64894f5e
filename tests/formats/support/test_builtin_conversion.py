"""Conversion of nested values to built-in types."""

import numpy as np

from xsarchive_formats.support.formatting import to_builtin


def test_none_and_nonfinite_values_follow_the_options():
    value = {"absent": None, "array": np.array([[np.inf, 1.0]]), "pair": (np.int64(2), -np.inf)}
    assert repr(to_builtin(value)) == "{'array': [[inf, 1.0]], 'pair': [2, -inf]}"
    converted = to_builtin(value, keep_none=True, nonfinite_to_none=True)
    assert converted == {"absent": None, "array": [[None, 1.0]], "pair": [2, None]}
