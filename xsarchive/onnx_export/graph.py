"""Building an ONNX graph, with products by sparse and low-rank matrices that are never made dense.

For sparse matrices S and low-rank blocks U^T V with weights w, the source of a flux phi is

    r = w U phi,    q = w S^T phi + V^T r,

summed over the terms. Both steps are sparse products. Tensors have shape (values, cells), so that a gather of
groups copies contiguous rows.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from xsarchive_formats.data.factored import GROUP_BLOCK_SIZE
from xsarchive_formats.support.dependencies import import_optional
from xsarchive_runtime.operators.terms import Terms

CoordinateElements = tuple[np.ndarray, np.ndarray, np.ndarray]  # input indices, output indices, values


class GraphBuilder:
    """Accumulates the nodes and constants of an ONNX graph. Tensors are identified by name."""

    def __init__(self) -> None:
        self.onnx = import_optional("onnx", "onnx")
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.constant_bytes = 0

    def add_constant(self, values: ArrayLike, dtype: type = np.float32) -> str:
        """Add `values` as a constant of type `dtype`, and return its name."""
        name = f"c{len(self.constants)}"
        array: np.ndarray = np.asarray(values).astype(dtype)
        if dtype is np.float32:  # subnormal weights add nothing, and are many times slower to multiply by
            array[abs(array) < np.finfo(dtype).tiny] = 0
        self.constants.append(self.onnx.numpy_helper.from_array(array, name))
        self.constant_bytes += array.nbytes
        return name

    def add_node(
        self, operator: str, *inputs: str | ArrayLike, name: str | None = None, **attributes: Any
    ) -> str:
        """Add a node and return its output's name. An input that is not a name becomes a constant."""
        names = [operand if isinstance(operand, str) else self.add_constant(operand) for operand in inputs]
        output = name or f"v{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(operator, names, [output], **attributes))
        return output

    def gather_rows(self, tensor: str, indices: ArrayLike) -> str:
        """Add a node that gathers the rows `indices` of `tensor`, and return its output's name."""
        return self.add_node("Gather", tensor, self.add_constant(indices, np.int32))

    def reduce_rows(self, operator: str, tensor: str) -> str:
        """Add the reduction `operator` over axis 0 of `tensor`, and return its output's name."""
        return self.add_node(operator, tensor, self.add_constant([0], np.int64))

    def add_sparse_product(self, tensor: str, parts: Sequence[CoordinateElements], output_count: int) -> str:
        """Add a sparse matrix product, as one small dense product per block of output rows.

        Parameters
        ----------
        tensor : str
            The input, of shape (inputs, cells).
        parts : sequence of CoordinateElements
            The matrix elements. Duplicates are summed.
        output_count : int
            Number of output rows.

        Returns
        -------
        str
            The product, of shape (output_count, cells).
        """
        inputs, outputs, values = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
        order = np.argsort(outputs // GROUP_BLOCK_SIZE, kind="stable")
        bounds = np.searchsorted(
            outputs[order] // GROUP_BLOCK_SIZE, np.arange(-(-output_count // GROUP_BLOCK_SIZE) + 1)
        )
        block_products = []
        for first, (start, end) in zip(
            range(0, output_count, GROUP_BLOCK_SIZE), pairwise(bounds), strict=True
        ):
            block_elements = order[start:end]
            used_inputs, column = np.unique(inputs[block_elements], return_inverse=True)
            shape = (min(GROUP_BLOCK_SIZE, output_count - first), max(1, len(used_inputs)))
            flat_indices = (outputs[block_elements] - first) * shape[1] + column
            weights = np.bincount(flat_indices, values[block_elements], shape[0] * shape[1]).reshape(shape)
            block_products.append(
                self.add_node(
                    "MatMul", weights, self.gather_rows(tensor, used_inputs if len(used_inputs) else [0])
                )
            )
        return self.add_node("Concat", *block_products, axis=0)

    def add_source(self, flux: str, terms: Terms, group_count: int) -> str:
        """Add the nodes that compute the source of `terms`.

        Parameters
        ----------
        flux : str
            The flux, of shape (group_count, cells).
        terms : iterable of Term
            The weighted factored matrices.
        group_count : int
            Number of energy groups.

        Returns
        -------
        str
            The source, of shape (group_count, cells).
        """
        weighted = [(term.weight, term.apply_factor()) for term in terms]
        empty_elements = (np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))
        source_elements: list[CoordinateElements] = [empty_elements]
        source_elements += [
            (matrix.sources.astype(np.int64), matrix.get_sinks(), weight * matrix.values.astype(np.float64))
            for weight, matrix in weighted
        ]
        # Consecutive rates share a dense product, so sort the blocks by their incoming groups.
        blocks = [(weight, block) for weight, matrix in weighted for block in matrix.iterate_blocks()]
        blocks.sort(key=lambda item: (item[1].incoming.shape[1].bit_length(), item[1].first_from))
        rate_elements: list[CoordinateElements] = []
        rate_count = 0
        for weight, (first_from, first_to, incoming, outgoing) in blocks:
            rank, source = np.nonzero(incoming)
            rate_elements.append(
                (first_from + source, rate_count + rank, weight * incoming[rank, source].astype(np.float64))
            )
            rank, sink = np.nonzero(outgoing)
            source_elements.append((group_count + rate_count + rank, first_to + sink, outgoing[rank, sink]))
            rate_count += len(incoming)
        if rate_count:
            flux = self.add_node(
                "Concat", flux, self.add_sparse_product(flux, rate_elements, rate_count), axis=0
            )
        return self.add_sparse_product(flux, source_elements, group_count)
