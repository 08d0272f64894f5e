"""An independent reader that follows docs/reference/formats/shielding-tables.md.

It imports nothing from the package. One-letter names are the symbols of the specification.
"""

import math
import struct
from collections import defaultdict
from itertools import accumulate, islice

import numpy as np

from helpers.spec_reader import FieldReader, decode_float, read_entries, read_sections


def read_columns(content):
    """For each entry with a table: [state][column] of dicts with total, extras, scatter and fission."""
    bases, entries = read_entries(content), {}
    for section, arrays in read_sections(content):
        meta = section["meta"]
        if not meta.get("sigma_zeros"):
            continue
        totals, scatters, fissions = bases[section["name"]]
        entries[section["name"]] = []
        for s, total in enumerate(totals):
            base = {"total": total.astype(float), "extras": read_extras(meta, arrays, s)}
            base["scatter"] = np.array(scatters[s])
            if meta["fissile"]:
                base["fission"] = fissions[s][None]
            read_table = read_streamed_table if "shielded_extras" in meta else read_exact_table
            entries[section["name"]].append(read_table(meta, arrays, s, base))
    return entries


def read_extras(meta, arrays, s):
    extras = {}
    for key, array in arrays.items():
        if key.startswith(("extras/all/", f"extras/{s}/")):
            extras[key.split("/", 2)[2]] = array[s] if key.startswith("extras/all/") else array
    if "packed_extras" in meta:
        row_count = sum(max(1, count) for count in meta["packed_extras"].values())
        rows = iter(decode_packed_rows(arrays)[s * row_count :])
        for name, count in meta["packed_extras"].items():
            extras[name] = list(islice(rows, count)) if count else next(rows)
    return {name: np.array(values, float) for name, values in extras.items()}


def decode_packed_rows(arrays):
    rows, residuals = [], iter(arrays["extras/packed/residuals"].tolist())
    for mode, a, b, c in arrays["extras/packed/predictors"].T.tolist():
        row = rows[-a] if mode == 0 else []
        for g, z in enumerate(next(residuals) if mode else ()):
            if mode == 1:
                prediction = row[-1] if g else 0.0
            else:
                if mode == 2:
                    prediction = rows[-a][g] + rows[-b][g] - rows[-c][g]
                elif mode == 3:
                    prediction = rows[-a][g] * rows[-b][g] / rows[-c][g] if rows[-c][g] else 0.0
                else:
                    prediction = rows[-a][g] * struct.unpack("<f", struct.pack("<i", b))[0]
                prediction = prediction if 2.0**-126 <= abs(prediction) <= 2.0**128 - 2.0**104 else 0.0
            bits = struct.unpack("<I", struct.pack("<f", prediction))[0] + ((z >> 1) ^ -(z & 1))
            row.append(struct.unpack("<f", struct.pack("<I", bits % 2**32))[0])
        rows.append(row)
    return rows


def expand_matrix(base, positions, values, row_factors):
    matrix = base * np.array(row_factors)[:, None]
    for moment, listed in enumerate(values):
        matrix[moment].flat[positions] = listed
    return matrix


def read_exact_table(meta, arrays, s, base):
    prefix, columns = f"shielding/{s}/", []
    for z in range(len(meta["sigma_zeros"])):
        extras = {
            name: arrays[key][z]
            for name in base["extras"]
            if z and (key := f"{prefix}extras/{name}") in arrays
        }
        column = {"total": arrays[prefix + "total"][z].astype(float), "extras": base["extras"] | extras}
        for key in base.keys() & {"scatter", "fission"}:
            values = [arrays[f"{prefix}{key}/{moment}"][z] for moment in range(len(base[key]))]
            positions, row_factors = arrays[f"{prefix}{key}/positions"], arrays[f"{prefix}{key}/row_factors"]
            column[key] = expand_matrix(base[key], positions, values, row_factors[z])
        columns.append(column)
    columns[0]["total"][0] = base["total"]
    return columns


def read_positions(fields):
    return [end - 1 for end in accumulate(gap + 1 for gap in fields.read_naturals(*fields.read_naturals(1)))]


def read_channel(fields, stored_columns, count, previous, get_related):
    """Return dicts by (z, e) of the levels, changes and residuals, and the exact values."""
    previous_n, previous_d, previous_residual, _ = previous
    n, d, residual = (defaultdict(int) for _ in range(3))
    weights = {z: fields.read_integers(6) for z in (stored_columns if count else ())}
    for z, weight in weights.items():
        sizes = [
            abs(residual[z + 1, e]) + abs(previous_residual[z, e]) + (abs(d[z + 1, e]) >> 4)
            for e in range(count)
        ]
        order = sorted((size.bit_length() * (-1) ** z, e) for e, size in enumerate(sizes))
        for (_, e), value in zip(order, fields.read_integers(count), strict=True):
            features = (previous_n[z, e], previous_d[z, e], get_related(z, e), get_related(z + 1, e))
            features += (d[z + 1, e], d[z + 2, e])
            residual[z, e] = value
            d[z, e] = value + ((32 + sum(w * f for w, f in zip(weight, features, strict=True))) >> 6)
            n[z, e] = previous_n[z, e] + d[z, e]
    exact = {
        divmod(position, count): decode_float(*fields.read_integers(1)) for position in read_positions(fields)
    }
    return n, d, residual, exact


def read_streamed_table(meta, arrays, s, base):
    fields = FieldReader(arrays[f"shielding/{s // 8}"].tobytes())
    column_count, group_count = len(meta["sigma_zeros"]), len(base["total"])
    flux_moment_count, *steps = fields.read_naturals(3)
    h, v = (step / 2**32 for step in steps)
    keys = ["scatter", "fission"][: 1 + meta["fissile"]]
    layouts = {key: (*fields.read_naturals(1), read_positions(fields)) for key in keys}
    names = sorted(meta["shielded_extras"], key=lambda name: {"capture": 0, "fission": 1}.get(name, 2))

    groups, channels, part = range(group_count), {}, None  # a channel is (related channel, counterparts)
    for name in names:
        channels["extra", name] = (part, [e % group_count for e in range(base["extras"][name].size)])
        if name in ("capture", "fission") and base["extras"][name].size == group_count:
            part = ("extra", name)
    for key, (_, positions) in layouts.items():
        elements = [divmod(position, group_count) for position in positions]
        channels[key, "shifts"] = (part, groups)
        channels[key, "diagonal"] = ((key, "shifts"), [i for i, j in elements if i == j])
        channels[key, "transfers"] = ((key, "shifts"), [i for i, j in elements if i != j])
        for m in range(1, len(base[key])):
            channels[key, m] = (
                ((key, m - 1), range(len(elements))) if m > 1 else ((key, "shifts"), [i for i, _ in elements])
            )
    for k in range(flux_moment_count):
        channels["total", k] = ({0: None, 1: ("scatter", "shifts")}.get(k, ("total", k - 1)), groups)

    decoded = defaultdict(lambda: [defaultdict(int)] * 4)
    for _ in range(s % 8 + 1):
        for key, (related, counterparts) in channels.items():
            stored_columns = range(column_count - 1, -1 if key[0] == "total" and key[1] else 0, -1)

            def get_related(z, e, r=decoded[related][1], counterparts=counterparts):
                return r[z, counterparts[e]]

            decoded[key] = read_channel(fields, stored_columns, len(counterparts), decoded[key], get_related)
    return [
        expand_column(z, base, names, layouts, decoded, flux_moment_count, h, v) for z in range(column_count)
    ]


def expand_column(z, base, names, layouts, decoded, flux_moment_count, h, v):
    def expand_channel(key, references, step, offsets=None, function=math.exp):
        n, _, _, exact = decoded[key]
        offsets = np.zeros(len(references)) if offsets is None else offsets
        return np.array(
            [exact.get((z, e), offsets[e] + x * function(n[z, e] * step)) for e, x in enumerate(references)]
        )

    def get_change(name, shape):
        return extras[name] - base["extras"][name] if name in names and extras[name].shape == shape else 0

    extras, group_count = dict(base["extras"]), len(base["total"])
    for name in names:
        x = extras[name]
        if name == "absorption":
            x = x + get_change("capture", x.shape) + get_change("fission", x.shape)
        extras[name] = expand_channel(("extra", name), x.ravel(), v / 4).reshape(x.shape)
    column = {"extras": extras}
    for key, (scaled, positions) in layouts.items():
        i, j = np.divmod(np.array(positions, int), group_count)
        b = base[key][:, i, j]
        shifts, p0 = (
            expand_channel((key, "shifts"), np.ones(group_count), v / 4 if scaled else v),
            b[0].copy(),
        )
        p0[i == j] = expand_channel((key, "diagonal"), b[0, i == j], v)
        p0[i != j] = expand_channel((key, "transfers"), (b[0] * shifts[i])[i != j], h)
        ratios = b / np.where(b[0] == 0, np.inf, b[0])
        moments = [expand_channel((key, m), p0, h, p0 * ratios[m], float) for m in range(1, len(b))]
        row_factors = shifts if scaled else np.ones(group_count)
        column[key] = expand_matrix(base[key], positions, [p0, *moments] if z else b, row_factors)
    r, r0 = column["scatter"][0].sum(axis=1), base["scatter"][0].sum(axis=1)
    reference = base["total"] + r - r0 + get_change("absorption", (group_count,)) - 63 / 64 * r
    totals = [expand_channel(("total", 0), reference, v / 4, 63 / 64 * r)]
    for k in range(1, flux_moment_count):
        totals.append(expand_channel(("total", k), totals[-1], v))
    return column | {"total": np.array(totals)}
