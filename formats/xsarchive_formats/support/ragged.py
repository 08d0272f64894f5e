"""Index arithmetic on ragged and sparse arrays."""

import numpy as np


def compute_offsets(lengths: np.ndarray) -> np.ndarray:
    """Compute the offsets of consecutive runs.

    Parameters
    ----------
    lengths : ndarray of int, shape (run,)

    Returns
    -------
    ndarray, shape (run + 1,)
        The start of each run, followed by the total length.
    """
    return np.concatenate([[0], np.cumsum(lengths)])


def concatenate_ranges(starts: np.ndarray | int, lengths: np.ndarray) -> np.ndarray:
    """Concatenate `arange(start, start + length)` over all runs.

    Parameters
    ----------
    starts : int or ndarray of int, shape (run,)
    lengths : ndarray of int, shape (run,)

    Returns
    -------
    ndarray, shape (sum(lengths),)
    """
    offsets = compute_offsets(lengths)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)


def find_indices(sorted_values: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Find values in a sorted array.

    Parameters
    ----------
    sorted_values : ndarray of int, shape (value,)
        In ascending order.
    queries : ndarray of int

    Returns
    -------
    ndarray, shape of `queries`
        The index of each query in `sorted_values`, or -1 if it is absent.
    """
    index = sorted_values.searchsorted(queries)
    return np.where(np.append(sorted_values, -1)[index] == queries, index, -1)


def gather_or_zero(values: np.ndarray, index: np.ndarray) -> np.ndarray:
    """Return `values[index]` for one-dimensional `values`, with zero where `index` is -1."""
    return np.append(values, 0)[index]


def index_runs(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Index the elements of consecutive runs.

    Parameters
    ----------
    lengths : ndarray of int, shape (run,)

    Returns
    -------
    run_index, position : ndarray, shape (sum(lengths),)
        The run of each element, and its position within that run.
    """
    run_index = np.repeat(np.arange(len(lengths)), lengths)
    return run_index, np.arange(len(run_index)) - (np.cumsum(lengths) - lengths)[run_index]


def find_row_extents(present: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the first and last true column of each row.

    Parameters
    ----------
    present : ndarray of bool, shape (row, column)

    Returns
    -------
    first, last : ndarray, shape (row,)
        Inclusive column indices; both are 0 for an empty row.
    """
    last = np.where(present.any(axis=1), present.shape[1] - 1 - present[:, ::-1].argmax(axis=1), 0)
    return present.argmax(axis=1), last
