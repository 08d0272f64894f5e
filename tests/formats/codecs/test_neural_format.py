"""The stored form of neural archives, against docs/reference/formats/neural-codec.md and version 1 files."""

from dataclasses import replace

import numpy as np
import pytest

import xsarchive
from helpers.spec_reader import decode_matrices
from helpers.support import VERSION_1_FIXTURES
from xsarchive_formats.archive.reader import Archive
from xsarchive_formats.codecs.neural import rates
from xsarchive_formats.container.sections import Section, read_container, write_container
from xsarchive_formats.errors import DamagedArchiveError

MODELS = ["ae-djinn", "djinn"]


def read_arrays(section):
    return {key: section.read_array(key, record.shape) for key, record in section.records.items()}


def decode_signed(codes):
    return np.where(codes % 2, -(codes.astype(np.int64) + 1) // 2, codes.astype(np.int64) // 2)


def compute_reference_band_rates(entry, operator, group_count):
    arrays, key = read_arrays(entry), f"scaling/{operator}"
    present = np.unpackbits(arrays[f"{key}/present"][0], axis=1)[:, :group_count]
    table = present * np.exp(
        decode_signed(arrays[f"{key}/codes"][0]).cumsum(0).cumsum(1) * entry.meta["log_steps"]["scaling"]
    )
    return table / np.where(table.any(axis=0), table.sum(axis=0), 1) * arrays[f"{key}/sums"][0]


def compute_reference_shapes(network, flux, label):
    arrays, meta = read_arrays(network), network.meta

    def evaluate_stack(key, activations, x):
        for index, activation in enumerate(activations):
            codes, vectors = arrays[f"{key}/{index}/codes"], arrays[f"{key}/{index}/vectors"].astype(float)
            row_step, column_step, bias = np.split(vectors, [len(codes), len(codes) + len(x)])
            x = (
                row_step * ((decode_signed(codes) if codes.dtype.kind == "u" else codes) @ (column_step * x))
                + bias
            )
            x = np.maximum(x, 0) if activation == "relu" else x
        return x

    flux_scale, source_scale = arrays["transforms/scales"].astype(float)
    u = np.minimum(abs(flux) / abs(flux).sum() / flux_scale + 1e-9, 100)
    forward, limits, inverse = {
        "cube-root": (np.cbrt(u), (1e-4, 1e4), lambda y: y**3),
        "min-max": ((u - u.min()) / (np.ptp(u) + 1e-9), (1e-12, 1e12), lambda y: y),
        "log": (1 + np.log(u) / 32, (0, 2), lambda y: np.exp(32 * (y - 1))),
    }[meta["transform"]]
    t = np.concatenate(
        [label if meta["labelled"] else [], evaluate_stack("encoder", meta["encoder"], forward)]
    )
    t = arrays["djinn/input"][0] * t + arrays["djinn/input"][1]
    mean = np.mean(
        [evaluate_stack(f"djinn/{index}", tree, t) for index, tree in enumerate(meta["trees"])], axis=0
    )
    y = evaluate_stack(
        "decoder", meta["decoder"], arrays["djinn/output"][0] * mean + arrays["djinn/output"][1]
    )
    parts = np.split(inverse(np.clip(y, *limits)) * source_scale, arrays["transforms/bands"][1:-1])
    return [part / part.sum() for part in parts]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("operator", rates.OPERATORS)
def test_specification_reproduces_version_1_reference_values(model, operator):
    archive, answers = (
        Archive(VERSION_1_FIXTURES / f"{model}.djx"),
        np.load(VERSION_1_FIXTURES / "neural-answers.npz"),
    )
    fuel = xsarchive.Problem.from_file(VERSION_1_FIXTURES / f"{model}.toml").materials["fuel"].composition
    entries = [
        e
        for e in archive.get_sections("entry")
        if e.name in fuel and (operator == "scatter" or e.meta["fissile"])
    ]
    network = next(
        section
        for section in archive.get_sections("network")
        if section.meta["operator"] == operator
        and {entry.name for entry in entries} <= set(section.meta["entries"])
    )
    densities = np.array([fuel.get(name, 0) for name in network.meta["entries"]])
    label = [*np.cbrt(densities / densities.sum()), np.sqrt(296 / 1000)]
    band_rates = sum(
        fuel[entry.name] * compute_reference_band_rates(entry, operator, archive.groups) for entry in entries
    )
    stored = sum(
        fuel[entry.name]
        * decode_matrices(read_arrays(entry), "scatter/near", 0, archive.groups, 0)[0]
        * (operator == "scatter")
        for entry in entries
        if "scatter/near/0" in entry
    )
    for flux, answer in zip(answers["flux"], answers[f"{model}/{operator}_source"], strict=True):
        shapes = compute_reference_shapes(network, flux, label)
        learned = np.concatenate(
            [shape * rate for shape, rate in zip(shapes, band_rates @ flux, strict=True)]
        )
        np.testing.assert_allclose(flux @ stored + learned, answer, rtol=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_archives_of_version_1_still_solve(model):
    answers = np.load(VERSION_1_FIXTURES / "neural-answers.npz")
    result = xsarchive.solve(VERSION_1_FIXTURES / f"{model}.djx", VERSION_1_FIXTURES / f"{model}.toml")
    assert result.trusted and result.legendre_order == 1
    assert result.k == pytest.approx(answers[f"{model}/k"], abs=1e-6)
    assert result.k == pytest.approx(answers["matrices/k"], abs=5e-5)


def drop_last_column(array):
    return array[..., :-1]


def insert_nan(array):
    return np.where(np.arange(array.shape[-1]) == 0, np.nan, array)


FAULTS = [
    ("network", "encoder/0/codes", drop_last_column),
    ("network", "decoder/0/codes", lambda array: array[:-1]),
    ("network", "djinn/1/0/codes", drop_last_column),
    ("network", "djinn/0/1/vectors", insert_nan),
    ("network", "djinn/input", drop_last_column),
    ("network", "transforms/scales", lambda array: 0 * array),
    ("network", "transforms/bands", lambda array: array + 1),
    ("network", "transforms/bands", lambda array: array[[0, -1]]),
    ("network", "transform", "square"),
    ("network", "trees", []),
    ("network", "trees", [["relu", "relu"]]),
    ("network", "encoder", [["linear"]]),
    ("network", "entries", [1, 2]),
    ("network", "labelled", False),
    ("entry", "scaling/scatter/sums", lambda array: -array),
    ("entry", "scaling/scatter/codes", lambda array: np.full(array.shape, 2**30, np.uint32)),
    ("entry", "scaling/scatter/edges", lambda array: array[::-1]),
    ("entry", "trust/scatter/implied", lambda array: array + 100),
    ("entry", "trust/scatter/edges", lambda array: array[[0, -1]]),
    ("entry", "log_steps", {}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "key", "fault"), FAULTS)
def test_inconsistent_archive_is_rejected(tmp_path, kind, key, fault):
    container = read_container(VERSION_1_FIXTURES / "ae-djinn.djx")
    sections = []
    for stored in container.sections:
        section = Section(stored.kind, stored.name, read_arrays(stored), stored.meta, stored.memory)
        if stored.kind == kind and callable(fault):
            section = replace(section, arrays=section.arrays | {key: fault(section.arrays[key])})
        elif stored.kind == kind:
            section = replace(section, meta=section.meta | {key: fault})
        sections.append(section)
    write_container(tmp_path / "bad.djx", container.meta, sections)
    with pytest.raises(DamagedArchiveError):
        xsarchive.solve(tmp_path / "bad.djx", VERSION_1_FIXTURES / "ae-djinn.toml")
