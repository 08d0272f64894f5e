"""A trained network as NumPy arrays, and its serialisation as an archive section.

    y = decoder(a_out * mean_t tree_t(a_in * [label, encoder(x)] + b_in) + b_out)

x is the transformed flux spectrum, and (a, b) are the rows of `djinn_input` and `djinn_output`. Inverting the
transform of y and normalising each band gives the spectrum of the source within that band. The forward pass
is implemented in the runtime.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from xsarchive_formats import limits
from xsarchive_formats.codecs.neural.rates import OPERATORS, decode_zigzag, encode_zigzag, read_edges
from xsarchive_formats.container.sections import Section, StoredSection

TRANSFORMS = ("cube-root", "min-max", "log", "identity")
IDENTITY_FEATURE = "identity-transform"
ACTIVATIONS = ("linear", "relu", "sigmoid")

# Constants of the forward pass. They are part of the format.
FLUX_FLOOR = 1e-9  # added to the scaled flux, so that the cube root and the logarithm are smooth at zero
FLUX_CAP = 100.0  # upper limit of the scaled flux, which bounds extrapolation from the training data
LOG_RANGE = 32.0  # the log transform is 1 + log(x) / LOG_RANGE
# Outputs are clipped before the inverse transform, so that every band has a finite, positive sum.
OUTPUT_RANGE = {
    "cube-root": (1e-4, 1e4),
    "min-max": (1e-12, 1e12),
    "log": (0.0, 2.0),
    "identity": (1e-12, 1e12),
}
LABEL_TEMPERATURE = 1000.0  # K; the temperature label is sqrt(temperature / LABEL_TEMPERATURE)

MAX_WEIGHTS = 200_000_000
MAX_LAYERS = 4_096


@dataclass(frozen=True, eq=False)
class Layer:
    """`activation(weights @ x + bias)`, where `weights = row_step[:, None] * codes * column_step`."""

    codes: np.ndarray  # [out, in]: integers, or float32 if the layer is not quantised
    row_step: np.ndarray
    column_step: np.ndarray
    bias: np.ndarray
    activation: str

    @classmethod
    def from_weights(cls, weights: np.ndarray, bias: np.ndarray, activation: str = "linear") -> Self:
        """Build an unquantised float32 layer.

        Parameters
        ----------
        weights : ndarray, shape (out, in)
        bias : ndarray, shape (out,)
        activation : str
            One of `ACTIVATIONS`.
        """
        ones = (np.ones(length, np.float32) for length in weights.shape)
        return cls(weights.astype(np.float32), next(ones), next(ones), bias.astype(np.float32), activation)

    @property
    def weights(self) -> np.ndarray:
        """The dequantised float64 weights, with shape (out, in)."""
        return self.row_step[:, None].astype(np.float64) * self.codes * self.column_step


@dataclass(frozen=True, eq=False)
class NetworkModel:
    """Predicts the spectrum within each band of one operator's source, for any mixture of `entries`."""

    name: str
    operator: str  # "scatter" or "fission"
    entries: tuple[str, ...]
    labelled: bool
    label_range: np.ndarray  # [2, entry + 1]: minimum and maximum training labels, even if not `labelled`
    transform: str
    bands: np.ndarray  # [band + 1]: the first group of each band, then the number of groups
    flux_scale: np.ndarray  # [group]
    source_scale: np.ndarray  # [group]
    encoder: tuple[Layer, ...]  # the encoder and decoder are empty for the "djinn" model
    trees: tuple[tuple[Layer, ...], ...]
    decoder: tuple[Layer, ...]
    # [2, value]: scale (row 0) and offset (row 1) of the input of the trees, and of their mean output.
    djinn_input: np.ndarray
    djinn_output: np.ndarray

    @property
    def label_count(self) -> int:
        return len(self.entries) + 1 if self.labelled else 0

    def iterate_stacks(self) -> Iterator[tuple[str, tuple[Layer, ...]]]:
        """Yield the array-name prefix and the layers of the encoder, each tree and the decoder."""
        yield "encoder", self.encoder
        for index, tree in enumerate(self.trees):
            yield f"djinn/{index}", tree
        yield "decoder", self.decoder

    def to_section(self) -> Section:
        """Serialise the model as a "network" section."""
        arrays: dict[str, np.ndarray] = {
            "transforms/bands": self.bands.astype(np.uint16),
            "transforms/scales": np.stack([self.flux_scale, self.source_scale]).astype(np.float32),
            "transforms/label_range": self.label_range.astype(np.float32),
            "djinn/input": self.djinn_input.astype(np.float32),
            "djinn/output": self.djinn_output.astype(np.float32),
        }
        memory = {"transforms": 8 * arrays["transforms/scales"].size}
        for stack, layers in self.iterate_stacks():
            component = stack.partition("/")[0]
            for index, layer in enumerate(layers):
                arrays[f"{stack}/{index}/codes"] = (
                    encode_zigzag(layer.codes) if layer.codes.dtype.kind == "i" else layer.codes
                )
                vectors = np.concatenate([layer.row_step, layer.column_step, layer.bias])
                arrays[f"{stack}/{index}/vectors"] = vectors.astype(np.float32)
                # Each weight is held as read, and as float64 for the kernel.
                loaded_bytes = 12 * (layer.codes.size + layer.bias.size)
                memory[component] = memory.get(component, 0) + loaded_bytes
        meta = {
            "operator": self.operator,
            "entries": list(self.entries),
            "labelled": self.labelled,
            "transform": self.transform,
            "encoder": [layer.activation for layer in self.encoder],
            "trees": [[layer.activation for layer in tree] for tree in self.trees],
            "decoder": [layer.activation for layer in self.decoder],
        }
        requires = (IDENTITY_FEATURE,) if self.transform == "identity" else ()
        return Section("network", self.name, arrays, meta, memory, requires)

    @classmethod
    def from_section(cls, section: StoredSection, group_count: int) -> Self:
        """Read a model and validate all its shapes, because the kernels do no bounds checking.

        Parameters
        ----------
        section : StoredSection
            A "network" section.
        group_count : int
        """
        operator, entries = read_scope(section)
        meta = section.meta
        trees = meta.get("trees")
        if meta.get("transform") not in TRANSFORMS or type(meta.get("labelled")) is not bool:
            raise section.make_damage_error(
                "its transform is unknown, or its 'labelled' field is not a boolean"
            )
        if not (isinstance(trees, list) and trees and all(trees)):
            raise section.make_damage_error("it has no trees, or an empty one")
        limits.check_limit("the number of arrays in a network", len(section.records), 2 * MAX_LAYERS)
        weight_count = sum(
            record.nbytes // np.dtype(record.dtype).itemsize for record in section.records.values()
        )
        limits.check_limit("the number of weights in a network", weight_count, MAX_WEIGHTS)

        encoder, latent_count = _read_stack(section, "encoder", meta.get("encoder"), group_count)
        input_count = latent_count + (len(entries) + 1) * meta["labelled"]
        forest = [
            _read_stack(section, f"djinn/{index}", tree, input_count) for index, tree in enumerate(trees)
        ]
        output_count = forest[0][1]
        decoder, width = _read_stack(section, "decoder", meta.get("decoder"), output_count)
        if width != group_count or any(tree_output_count != output_count for _, tree_output_count in forest):
            raise section.make_damage_error(f"its layer sizes do not give {group_count} output groups")
        if any(layers[-1].activation != "linear" for layers, _ in forest):
            raise section.make_damage_error("a tree does not end in a linear layer")
        scales = _read_float_array(section, "transforms/scales", (2, group_count))
        if scales.min() <= 0:
            raise section.make_damage_error("a transform vector is not positive")
        return cls(
            section.name,
            operator,
            entries,
            meta["labelled"],
            _read_float_array(section, "transforms/label_range", (2, len(entries) + 1)),
            meta["transform"],
            read_edges(section, "transforms/bands", group_count),
            scales[0],
            scales[1],
            encoder,
            tuple(layers for layers, _ in forest),
            decoder,
            _read_float_array(section, "djinn/input", (2, input_count)),
            _read_float_array(section, "djinn/output", (2, output_count)),
        )


def read_scope(section: StoredSection) -> tuple[str, tuple[str, ...]]:
    """Return the operator and the entry names of the network in `section`, reading only the header."""
    operator, entries = section.meta.get("operator"), section.meta.get("entries")
    if operator not in OPERATORS or not (
        isinstance(entries, list) and all(isinstance(name, str) for name in entries)
    ):
        raise section.make_damage_error("it does not name its operator and entries")
    return operator, tuple(entries)


def compute_label(
    entries: Sequence[str], composition: Mapping[str, float], temperature: float | None
) -> np.ndarray:
    """Compute the network inputs that describe a material.

    The cube root resolves small fractions that have a large effect, such as U-235 in uranium.

    Parameters
    ----------
    entries : sequence of str
        The entries that the network covers.
    composition : mapping of str to float
        Densities by entry name, in any common unit.
    temperature : float or None
        In K. None is treated as 0.

    Returns
    -------
    ndarray, shape (entry + 1,)
        The cube root of each atom fraction among `entries`, then `sqrt(temperature / LABEL_TEMPERATURE)`.
    """
    densities = np.array([composition.get(name, 0.0) for name in entries], np.float64)
    return np.append(np.cbrt(densities / densities.sum()), np.sqrt((temperature or 0.0) / LABEL_TEMPERATURE))


def _read_stack(
    section: StoredSection, stack: str, activations: Any, width: int
) -> tuple[tuple[Layer, ...], int]:
    """Read the layers of a stack with `width` inputs; return them and the output width."""
    if not (isinstance(activations, list) and all(name in ACTIVATIONS for name in activations)):
        raise section.make_damage_error(f"{stack} has an unknown activation")
    layers = []
    for index, activation in enumerate(activations):
        codes = section.read_array(f"{stack}/{index}/codes", (None, width), max_size=MAX_WEIGHTS)
        if not codes.size:
            raise section.make_damage_error(f"layer {index} of {stack} is empty")
        row_count, codes = (
            len(codes),
            decode_zigzag(codes).astype(np.int32) if codes.dtype.kind == "u" else codes,
        )
        vectors = _read_float_array(section, f"{stack}/{index}/vectors", (2 * row_count + width,))
        row_step, column_step, bias = np.split(vectors, [row_count, row_count + width])
        layers.append(Layer(codes, row_step, column_step, bias, activation))
        width = row_count
    return tuple(layers), width


def _read_float_array(section: StoredSection, key: str, shape: tuple[int, ...]) -> np.ndarray:
    return section.read_array(key, shape).astype(np.float64)
