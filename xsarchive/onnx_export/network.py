"""A neural model's forward pass as ONNX nodes."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from xsarchive.onnx_export.graph import GraphBuilder
from xsarchive_formats.codecs.neural.network import (
    FLUX_CAP,
    FLUX_FLOOR,
    LOG_RANGE,
    OUTPUT_RANGE,
    Layer,
    NetworkModel,
)


def add_network_shapes(graph: GraphBuilder, flux: str, model: NetworkModel, label: np.ndarray) -> str:
    """Add the nodes that predict each group's fraction of its band's source.

    They compute in float64, as the runtime does, because the inverse transform amplifies rounding errors.

    Parameters
    ----------
    graph : GraphBuilder
        The graph to extend.
    flux : str
        The flux, float32 of shape (groups, cells).
    model : NetworkModel
        The networks and their scaling.
    label : ndarray
        The material's label inputs, of shape (model.label_count,).

    Returns
    -------
    str
        The fractions, float32 of shape (groups, cells). They sum to 1 in each band.
    """

    def add_float64_node(operator: str, *inputs: str | np.ndarray | float) -> str:
        return graph.add_node(
            operator,
            *(
                operand if isinstance(operand, str) else graph.add_constant(operand, np.float64)
                for operand in inputs
            ),
        )

    def add_layers(values: str, layers: Sequence[Layer]) -> str:
        for layer in layers:
            values = add_float64_node(
                "Add", add_float64_node("MatMul", layer.weights, values), layer.bias[:, None]
            )
            if layer.activation != "linear":
                values = add_float64_node(layer.activation.title(), values)
        return values

    def add_scaling(values: str, scaling: np.ndarray) -> str:
        return add_float64_node(
            "Add", add_float64_node("Mul", values, scaling[0][:, None]), scaling[1][:, None]
        )

    magnitude = add_float64_node("Abs", graph.add_node("Cast", flux, to=graph.onnx.TensorProto.DOUBLE))
    normalised_flux = add_float64_node(
        "Div", magnitude, add_float64_node("Max", graph.reduce_rows("ReduceSum", magnitude), 1e-300)
    )
    values = add_float64_node(
        "Add", add_float64_node("Div", normalised_flux, model.flux_scale[:, None]), FLUX_FLOOR
    )
    values = add_float64_node("Min", values, FLUX_CAP)
    if model.transform == "cube-root":
        values = add_float64_node("Pow", values, 1 / 3)
    elif model.transform == "log":
        values = add_float64_node(
            "Add", add_float64_node("Div", add_float64_node("Log", values), LOG_RANGE), 1.0
        )
    elif model.transform == "min-max":
        shifted = add_float64_node("Sub", values, graph.reduce_rows("ReduceMin", values))
        values = add_float64_node(
            "Div", shifted, add_float64_node("Add", graph.reduce_rows("ReduceMax", shifted), FLUX_FLOOR)
        )

    values = add_layers(values, model.encoder)
    # Pad with zero rows for the label. It is constant, so it is folded into the scaling offset.
    values = graph.add_node("Pad", values, graph.add_constant([model.label_count, 0, 0, 0], np.int64))
    scaling = model.djinn_input.astype(np.float64)
    scaling[1, : model.label_count] += scaling[0, : model.label_count] * label[: model.label_count]
    values = add_scaling(values, scaling)
    mean = add_float64_node(
        "Div", add_float64_node("Sum", *(add_layers(values, tree) for tree in model.trees)), len(model.trees)
    )
    values = add_layers(add_scaling(mean, model.djinn_output), model.decoder)

    values = add_float64_node("Clip", values, *OUTPUT_RANGE[model.transform])
    if model.transform == "cube-root":
        values = add_float64_node("Mul", add_float64_node("Mul", values, values), values)
    elif model.transform == "log":
        values = add_float64_node(
            "Exp", add_float64_node("Mul", add_float64_node("Sub", values, 1.0), LOG_RANGE)
        )
    values = add_float64_node("Mul", values, model.source_scale[:, None])
    bands = [
        graph.gather_rows(values, np.arange(first, end)) for first, end in pairwise(model.bands.tolist())
    ]
    fractions = graph.add_node(
        "Concat",
        *(add_float64_node("Div", band, graph.reduce_rows("ReduceSum", band)) for band in bands),
        axis=0,
    )
    return graph.add_node("Cast", fractions, to=graph.onnx.TensorProto.FLOAT)
