"""Every product of a term table, against dense NumPy products."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from helpers.factored_matrices import make_factored_matrix, sum_dense_terms
from xsarchive_formats.data.factored import FactoredMatrix, LowRankBlock
from xsarchive_formats.errors import InputError
from xsarchive_runtime.operators import row_operator
from xsarchive_runtime.operators.premix_cache import MIN_PREMIX_CELL_COUNT, PremixCache
from xsarchive_runtime.operators.term_table import TermTable, apply_to_rows
from xsarchive_runtime.operators.terms import MaterialOperator, Term

DTYPES = st.sampled_from([np.float32, np.float64])
SEEDS, GROUP_COUNTS = st.integers(0, 999), st.integers(1, 70)


def make_terms(rng, group_count, term_count):
    """Return terms of both storage types and both signs, of which about half have a factor."""
    return tuple(
        Term(
            rng.normal(),
            make_factored_matrix(rng, group_count, rng.choice([np.float32, np.float64])),
            rng.normal(size=group_count) if rng.random() < 0.5 else None,
        )
        for _ in range(term_count)
    )


@pytest.fixture
def cache(monkeypatch):
    monkeypatch.setattr(row_operator, "premix_cache", PremixCache())
    return row_operator.premix_cache


def assert_product(operator, flux):
    source = row_operator.apply_operator(operator, flux.shape[-1], flux, None, None, False)
    np.testing.assert_allclose(source, flux @ sum_dense_terms(operator.exact), atol=1e-11)


@pytest.mark.slow
@given(SEEDS, GROUP_COUNTS, st.integers(0, 90), DTYPES, st.booleans(), st.booleans())
@example(0, 700, 101, np.float32, False, False)  # panels of several segments, and several batches
@example(1, 700, 50, np.float64, True, False)
@example(2, 700, 50, np.float64, False, True)
@example(3, 2, 1100, np.float32, False, False)
def test_a_range_of_a_product_equals_the_dense_one(seed, group_count, cell_count, dtype, transpose, premix):
    rng = np.random.default_rng(seed)
    terms = make_terms(rng, group_count, 12 if premix else rng.integers(1, 4))
    table = TermTable.from_terms(terms, group_count)
    table = table.premix_terms() if premix else table
    matrix = sum_dense_terms(terms).T if transpose else sum_dense_terms(terms)
    flux = rng.normal(size=(cell_count, group_count)).astype(dtype)
    tolerance = 20 * np.finfo(dtype).eps * max(1, abs(matrix).sum(axis=0).max())
    for first, end in [(0, group_count), sorted(rng.choice(group_count + 1, 2, replace=False).tolist())]:
        # The last row detects a write past the end.
        out = np.full((cell_count + 1, end - first), 7, dtype)
        apply_to_rows(table.rows, flux, out[:-1], first, transpose, 0, 0)
        np.testing.assert_allclose(out[:-1], (flux @ matrix)[:, first:end], rtol=0, atol=tolerance)
        assert (out[-1] == 7).all()


@pytest.mark.slow
@given(SEEDS, GROUP_COUNTS)
@example(0, 200)
def test_the_diagonal_and_the_bands_are_those_of_the_dense_sum(seed, group_count):
    terms = make_terms(np.random.default_rng(seed), group_count, 1 + seed % 3)
    table, expected = TermTable.from_terms(terms, group_count), sum_dense_terms(terms)
    np.testing.assert_allclose(table.compute_diagonal(), np.diag(expected), atol=1e-13)
    bands, dense = table.compute_bands(), np.zeros((group_count, group_count))
    for sink, band in enumerate(np.split(bands.values, bands.starts[1:-1])):
        dense[bands.first_from[sink] :, sink][: len(band)] = band
        assert len(band) == 0 or (band[0] != 0 and band[-1] != 0)
    np.testing.assert_allclose(dense, expected, atol=1e-13)
    np.testing.assert_array_equal(bands.to_factored().to_dense(), dense)


@given(SEEDS, GROUP_COUNTS)
def test_factors_scale_the_rows_and_their_sums(seed, group_count):
    terms = make_terms(np.random.default_rng(seed), group_count, 3)
    expected = sum_dense_terms(terms)
    np.testing.assert_allclose(
        sum(t.weight * t.apply_factor().to_dense() for t in terms), expected, atol=1e-13
    )
    np.testing.assert_allclose(
        MaterialOperator(terms).compute_row_sums(group_count), expected.sum(1), atol=1e-11
    )


def test_only_a_sum_that_becomes_smaller_is_premixed():
    rng = np.random.default_rng(0)
    dense = [Term(1.0, FactoredMatrix.from_dense(rng.random((40, 40)))) for _ in range(3)]
    assert TermTable.from_terms(dense, 40).premix_terms().operation_count == 40 * 40
    blocks = [LowRankBlock(0, 0, *rng.random((2, 2, 40))) for _ in range(3)]
    table = TermTable.from_terms([Term(1.0, FactoredMatrix.from_parts(40, blocks=[b])) for b in blocks], 40)
    assert table.premix_terms() is table


def test_the_cache_keeps_its_budget_and_releases_the_tables_of_freed_operators(cache):
    rng = np.random.default_rng(0)
    operators = [MaterialOperator(make_terms(rng, 40, 12)) for _ in range(6)]
    few_cells, many_cells = rng.random((1, 40)), rng.random((MIN_PREMIX_CELL_COUNT, 40))
    first_table = cache.get_table(operators[0], 40, 1)
    assert len(first_table.rows) == 1
    cache.budget_bytes = int(2.5 * cache.used_bytes)
    for operator in operators:
        assert_product(operator, few_cells)
        assert cache.used_bytes <= cache.budget_bytes
    assert cache.get_table(operators[0], 40, 1) is first_table
    assert len(cache.get_table(operators[5], 40, 1).rows) == 12

    assert_product(operators[5], many_cells)
    assert len(cache.get_table(operators[5], 40, 1).rows) == 1
    assert cache.get_table(operators[0], 40, 1) is not first_table
    assert 0 < cache.used_bytes <= cache.budget_bytes

    del operators, operator
    gc.collect()
    assert cache.used_bytes == 0
    with pytest.raises(InputError, match="budget_bytes"):
        cache.budget_bytes = -1


@pytest.mark.parametrize("budget_bytes", [0, 40_000])
def test_threads_that_evict_each_other_get_correct_products(cache, budget_bytes):
    cache.budget_bytes, rng = budget_bytes, np.random.default_rng(1)
    operators = [MaterialOperator(make_terms(rng, 40, 12)) for _ in range(6)]
    fluxes = [rng.random((cell_count, 40)) for cell_count in rng.integers(1, 130, 60)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(assert_product, operators * 10, fluxes))
    assert cache.used_bytes <= budget_bytes
