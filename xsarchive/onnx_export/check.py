"""The check of a neural source as ONNX nodes. The runtime's `network_check` has its equations."""

import numpy as np

from xsarchive.onnx_export.graph import GraphBuilder
from xsarchive_formats.codecs.neural.network import NetworkModel
from xsarchive_formats.codecs.neural.rates import BandRates
from xsarchive_runtime.operators.network_check import (
    LINE_FACTOR,
    LINE_GAIN,
    LINE_RATIO,
    LINE_REACH,
    MEASURED_FACTOR,
    RATE_FLOOR,
)

_MIN_NORMAL = float(np.finfo(np.float32).tiny)


def add_source_error(
    graph: GraphBuilder, flux: str, shapes: str, model: NetworkModel, table: BandRates
) -> str:
    """Add the nodes that estimate the relative error of a neural source.

    Parameters
    ----------
    graph : GraphBuilder
        The graph to extend.
    flux, shapes : str
        The flux and the network's output for it, float32 of shape (groups, cells).
    model : NetworkModel
        The network.
    table : BandRates
        The material's window edges and check table.

    Returns
    -------
    str
        The error, float32 of shape (1, cells). It is not finite where the flux is not.
    """
    add_node, groups, windows = graph.add_node, np.arange(len(model.flux_scale)), table.edges
    window_rates, row_sums = table.vectors[:-1], table.vectors[-1]
    in_window = (windows[:-1, None] <= groups) & (groups < windows[1:, None])
    window_bands = np.searchsorted(model.bands, windows[:-1], side="right")

    # The error does not depend on the normalisation, and this one cannot overflow.
    peak = add_node("Max", graph.reduce_rows("ReduceMax", add_node("Abs", flux)), _MIN_NORMAL)
    flux = add_node("Div", flux, peak)
    magnitude = add_node("Abs", flux)
    scaled = add_node("Mul", magnitude, (1 / model.flux_scale)[:, None])
    side_maxima = [
        add_node(
            "Max",
            *(
                graph.gather_rows(scaled, np.clip(groups + direction * distance, 0, groups[-1]))
                for distance in range(1, LINE_REACH + 1)
            ),
        )
        for direction in (-1, 1)
    ]
    background = add_node("Mul", add_node("Min", *side_maxima), (LINE_RATIO * model.flux_scale)[:, None])
    lines = add_node("Relu", add_node("Sub", magnitude, background))
    fractions = add_node("MatMul", in_window, shapes)

    def add_window_errors(values: str, factor: float) -> tuple[str, str]:
        rates = add_node("MatMul", window_rates, values)
        predicted = add_node(
            "Mul", fractions, add_node("MatMul", window_bands[:, None] == window_bands, rates)
        )
        return add_node("Abs", rates), add_node(
            "Mul", add_node("Abs", add_node("Sub", predicted, rates)), factor
        )

    rates, measured = add_window_errors(flux, MEASURED_FACTOR)
    line_error = add_node("Min", *add_window_errors(lines, LINE_GAIN))
    errors = add_node("Add", measured, add_node("Mul", line_error, LINE_FACTOR))
    reference = add_node("Max", rates, add_node("MatMul", in_window * np.abs(row_sums), magnitude))
    floor = add_node("Mul", graph.reduce_rows("ReduceMax", reference), RATE_FLOOR)
    relative = add_node("Div", errors, add_node("Max", reference, floor, _MIN_NORMAL))
    # ReduceMax can skip a NaN, and a sum cannot.
    nan_or_zero = add_node("Mul", graph.reduce_rows("ReduceSum", errors), 0.0)
    return add_node("Add", graph.reduce_rows("ReduceMax", relative), nan_or_zero)
