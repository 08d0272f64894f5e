"""An independent reader of the `normalised` codec, which follows docs/reference/formats/neural-codec.md.

It imports nothing from the package. One-letter names are the symbols of the specification.
"""

import math

import numpy as np

from helpers.spec_reader import FieldReader, decode_matrices
from helpers.spec_table_reader import read_extras, read_positions, read_streamed_table


def read_vectors(meta, arrays, group_count):
    """Return rows[state][row], linear[state][l] and the transfer errors."""
    fields, state_count = FieldReader(arrays["vectors"].tobytes()), max(1, len(meta["temperatures"]))
    row_count = sum(max(1, count) for count in meta["vector_extras"].values()) + 5
    linear_count, n = meta["order"] + 1, state_count * row_count
    steps = [code / 2**32 for code in fields.read_naturals(row_count + linear_count)]
    a, b, c = (fields.read_naturals(n) for _ in range(3))
    changes = {position: fields.read_integers(1)[0] for position in read_positions(fields)}
    signs = np.zeros((n, group_count), int)
    for i in range(n):
        offset = 0
        for g in range(group_count):
            offset += changes.get(i * group_count + g, 0)
            signs[i, g] = (signs[i - a[i], g] if a[i] else 0) + offset
    logs = np.zeros((n, group_count))
    for i, run in enumerate(fields.read_series([np.count_nonzero(row) for row in signs])):
        for g, level in zip(np.flatnonzero(signs[i]), run, strict=True):
            first, second, third = (logs[i - d[i], g] if d[i] else 0 for d in (a, b, c))
            logs[i, g] = first + second - third + level * steps[i % row_count]
    levels = np.reshape(
        fields.read_series([group_count] * state_count * linear_count), (state_count, linear_count, -1)
    )
    errors = [2.0 ** (1 - code) for code in fields.read_series([group_count])[0]]
    linear = levels.cumsum(axis=0) * np.array(steps[row_count:])[:, None]
    return (signs * np.exp(logs)).reshape(state_count, row_count, -1), linear, errors


def scale_rows(matrices, sums):
    totals = matrices[0].sum(axis=1)
    return matrices * (sums / np.where(totals > 0, totals, math.inf))[:, None]


def read_state(meta, arrays, s, group_count):
    """Return a dict of total, extras, scatter, fission, rates, windows, errors and, with a table, columns."""
    rows, linear, errors = read_vectors(meta, arrays, group_count)
    state, row = {"extras": read_extras(meta, arrays, s), "rates": {}, "windows": {}, "errors": errors}, 0
    for name, count in meta["vector_extras"].items():
        state["extras"][name] = rows[s, row : row + count] if count else rows[s, row]
        row += max(1, count)

    def read_matrices(key, order=0):
        if f"{key}/{s // 8}" not in arrays:
            return np.zeros((order + 1, group_count, group_count))
        return np.array(decode_matrices(arrays, key, s, group_count, order))

    for index, op in enumerate(["scatter", "fission"][: 1 + meta["fissile"]]):
        near_sums, learned_sums = rows[s, row + 2 * index + 1 : row + 2 * index + 3]
        order = meta["order"] if op == "scatter" else 0
        m = sum(scale_rows(read_matrices(f"{op}/{key}", order), near_sums) for key in ("near", "peaks"))
        m += read_matrices(f"{op}/negative", order)
        state[op] = m
        if op == "scatter":
            p = rows[s, row] + near_sums + learned_sums
            m[0] += np.diag(rows[s, row])
            m[1:] += read_matrices("scatter/far", order)[1:] * learned_sums[:, None]
            for moment in range(1, order + 1):
                m[moment] += np.diag((p > 0) * (linear[s, moment] * p - m[moment].sum(axis=1)))
            u = p / 256 + 1e-30
            absorption = state["extras"]["absorption"] if meta["vector_extras"].get("absorption") == 0 else 0
            state["total"] = (
                u * np.sinh(np.arcsinh(absorption / u) + linear[s, 0]) + m[0].sum(axis=1) + learned_sums
            )
        if f"scaling/{op}/edges" in arrays:
            bands, windows = arrays[f"scaling/{op}/edges"], arrays[f"trust/{op}/edges"]
            rates = scale_rows(read_matrices(f"scaling/{op}"), learned_sums)[0].T[: len(bands) - 1]
            shares, implied = iter(read_matrices(f"trust/{op}")[0].T), arrays[f"trust/{op}/implied"].tolist()
            band_indices = np.searchsorted(bands, windows[:-1], "right") - 1
            window_rates = np.array(
                [rates[b] * (0 if w in implied else next(shares)) for w, b in enumerate(band_indices)]
            )
            for b, w in enumerate(implied):
                window_rates[w] = rates[b] - window_rates[band_indices == b].sum(axis=0)
            state["rates"][op], state["windows"][op] = rates, window_rates
    if meta.get("sigma_zeros"):
        state["columns"] = read_streamed_table(meta, arrays, s, state)
    return state
