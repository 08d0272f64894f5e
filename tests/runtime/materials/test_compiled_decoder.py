"""The compiled decoder gives the integers of the NumPy decoder, and refuses the same streams."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import xsarchive
from helpers.matrix_libraries import make_library
from helpers.shielded_libraries import make_columns, make_shielded_library
from xsarchive_formats.codecs.bounded.backend import NUMPY_BACKEND, get_backend, use_backend
from xsarchive_formats.codecs.bounded.entropy import LANE_LENGTH, encode_integers
from xsarchive_formats.codecs.bounded.prediction import LevelFields
from xsarchive_formats.data.library import CrossSections
from xsarchive_formats.errors import InputError
from xsarchive_runtime.materials.compiled_decoder import COMPILED_BACKEND

pytestmark = pytest.mark.slow
BACKENDS = (NUMPY_BACKEND, COMPILED_BACKEND)


@settings(max_examples=30)
@given(
    seed=st.integers(0, 10**6),
    bits=st.sampled_from([1, 4, 39]),
    damage=st.sampled_from([None, "flip", "cut"]),
)
def test_integers_and_refusals_agree(seed, bits, damage):
    rng = np.random.default_rng(seed)
    values = rng.integers(-(2**bits), 2**bits, 3 * LANE_LENGTH) >> rng.integers(
        bits + 1, size=3 * LANE_LENGTH
    )
    stream = encode_integers(values)
    if damage == "flip":
        stream[rng.integers(len(stream))] ^= 16
    elif damage == "cut":
        stream = stream[: rng.integers(len(stream))]

    def decode_stream(backend):
        try:
            return backend.reader_type(stream).read_integers(len(values)).tolist()
        except InputError:
            return None

    expected, actual = map(decode_stream, BACKENDS)
    assert actual == expected
    assert damage or actual == values.tolist()


@settings(max_examples=20)
@given(
    seed=st.integers(0, 10**6),
    group_count=st.sampled_from([1, 5, 64, 67, 130]),
    density=st.sampled_from([0, 0.05, 0.6, 1]),
    related_count=st.integers(0, 4),
)
def test_levels_agree_on_any_pattern(seed, group_count, density, related_count):
    rng = np.random.default_rng(seed)
    positions = np.flatnonzero(rng.random(group_count**2) < density)
    stencils = [backend.stencil_type(positions, group_count) for backend in BACKENDS]
    residuals, previous, *related = rng.integers(-20, 20, (2 + related_count, len(positions)))
    weights = rng.integers(-30, 30, (8 + 3 * related_count, 5))
    fields = LevelFields(weights, rng.integers(5, size=stencils[0].family_count), residuals)
    results = []
    for stencil in stencils:
        assert stencil.family_count == len(fields.choices)
        order = stencil.order
        decoded = stencil.reconstruct_levels(fields, [levels[order] for levels in related], previous[order])
        results.append(np.array(decoded)[:, np.argsort(order)])
    np.testing.assert_array_equal(*results)


def test_operators_and_tables_agree(tmp_path):
    temperatures = (300.0, 600.0, 900.0)
    library = make_shielded_library(temperatures, fuel=make_columns(24, temperatures, noise={"noise": 0.01}))
    archive = xsarchive.convert(library, tmp_path / "fuel.djx").archive
    results = []
    for backend in BACKENDS:
        with use_backend(backend):
            data = archive.expand_state("fuel", 2)
        results.append(
            [
                data.scatter,
                data.shielding.total,
                data.select_column(1).scatter,
                data.select_column(3).nu_fission,
            ]
        )
    for expected, actual in zip(*results, strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(("entry_count", "expected"), [(2, NUMPY_BACKEND), (64, COMPILED_BACKEND)])
def test_store_compiles_only_for_many_states(entry_count, expected, monkeypatch):
    state = CrossSections(np.ones(1), np.full((1, 1, 1), 0.5))
    library = make_library(**{f"entry{index}": [state] for index in range(entry_count)})
    used = []
    monkeypatch.setattr(
        library, "load_operators", lambda *_: used.append(get_backend()) or state.to_operators(0)
    )
    xsarchive.Store(library).material({"entry0": 1.0})
    assert used == [expected]
    assert get_backend() is NUMPY_BACKEND
