"""A material's flux-to-source operator as an ONNX model, for solvers that call ONNX Runtime."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from xsarchive.onnx_export.check import add_source_error
from xsarchive.onnx_export.graph import GraphBuilder
from xsarchive.onnx_export.network import add_network_shapes
from xsarchive.provenance import get_version
from xsarchive_formats import limits
from xsarchive_formats.support.atomic_write import PathLike
from xsarchive_formats.support.validation import prefix_errors
from xsarchive_formats.writers.dispatch import open_file_per_label
from xsarchive_runtime.materials.material import Material
from xsarchive_runtime.materials.store import Store
from xsarchive_runtime.operators.network import Network
from xsarchive_runtime.operators.network_check import SOURCE_ERROR_LIMIT
from xsarchive_runtime.operators.terms import MaterialOperator
from xsarchive_runtime.problem.problem import Mixture

# Read by ONNX Runtime 1.14 and later.
_OPSET, _IR_VERSION = 18, 8
_MAX_MODEL_BYTES = 2_000_000_000  # the size limit of a protobuf message


def write_operators(
    path: PathLike,
    store: Store,
    mixtures: Mapping[str, Mixture],
    legendre_order: int | None,
    sigma_zeros: Mapping[str, Mapping[str, np.ndarray]],
    provenance: Mapping[str, Any],
) -> list[str]:
    """Write one ONNX model per mixture.

    Parameters
    ----------
    path : path
        An `.onnx` file for one mixture, or a directory.
    store : Store
        The cross sections.
    mixtures : mapping of str to Mixture
        The materials by name.
    legendre_order : int, optional
        Highest Legendre moment to keep. The default keeps all moments.
    sigma_zeros : mapping of str to mapping
        For each material, the sigma-zero of each entry that has a table: barns, shape (groups,).
    provenance : mapping
        The program's version and the digests of the inputs, which become metadata.

    Returns
    -------
    list of str
        Notes on the limitations of the models.
    """
    notes = {"the operator works in float32, and has no per-group data but the total": None}
    with open_file_per_label(path, list(mixtures), ".onnx") as files:
        for file, (name, mixture) in zip(files, mixtures.items(), strict=True):
            with prefix_errors(name):
                material = store.material(
                    mixture.composition,
                    mixture.temperature,
                    legendre_order,
                    state=mixture.state,
                    sigma_zero=sigma_zeros[name],
                )
                model = build_operator_model(material, store)
            model.metadata_props.add(key="provenance", value=json.dumps(provenance))
            file.write_bytes(model.SerializeToString())
            if not material.is_linear:
                notes[
                    "the networks are valid only for fluxes like those of training: test the output `trusted`"
                ] = None
    return list(notes)


def build_operator_model(material: Material, store: Store) -> Any:
    """Build the ONNX model of a material's scattering and fission operators.

    Parameters
    ----------
    material : Material
        The mixed material.
    store : Store
        Its source, whose model and group edges become metadata.

    Returns
    -------
    onnx.ModelProto
        Inputs: `flux`, and optional moments `flux_1` and higher, float32 of shape (cells, groups). Outputs:
        their sources with the same shapes, and `total` (1/cm) of shape (groups,). A neural model
        also outputs `source_error` and `trusted`, of shape (cells,).
    """
    material.check_stored_errors()
    graph = GraphBuilder()
    onnx, group_count = graph.onnx, material.group_count

    def make_tensor_type(*shape: int | str) -> Any:
        return onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, shape)

    inputs = {"flux": make_tensor_type("cell", group_count)}
    outputs, source_errors = {}, []

    def add_source(name: str, flux: str, cell_dimension: str, operator: MaterialOperator) -> None:
        source = graph.add_source(flux, operator.exact, group_count)
        if (neural_terms := operator.neural) is not None:
            assert isinstance(neural_terms.network, Network)
            shapes = add_network_shapes(graph, flux, neural_terms.network.model, neural_terms.label)
            source_errors.append(
                add_source_error(
                    graph, flux, shapes, neural_terms.network.model, neural_terms.mix_check_table()
                )
            )
            source = graph.add_node(
                "Add",
                source,
                graph.add_node("Mul", graph.add_source(flux, neural_terms.rates, group_count), shapes),
            )
        outputs[graph.add_node("Transpose", source, name=name)] = make_tensor_type(
            cell_dimension, group_count
        )

    flux = graph.add_node("Transpose", "flux")
    add_source("scatter_source", flux, "cell", material.scatter[0])
    add_source("fission_source", flux, "cell", material.fission)
    outputs[graph.add_node("Identity", material.total, name="total")] = make_tensor_type(group_count)
    for moment in range(1, material.order + 1):
        name, cell_dimension = f"flux_{moment}", f"cell_{moment}"
        inputs[name] = onnx.helper.make_optional_type_proto(make_tensor_type(cell_dimension, group_count))
        flux_moment = _add_optional_input(
            graph, name, group_count, make_tensor_type(cell_dimension, group_count)
        )
        add_source(
            f"scatter_source_{moment}",
            graph.add_node("Transpose", flux_moment),
            cell_dimension,
            material.scatter[moment],
        )

    if source_errors:
        # Sum propagates a NaN, which Max need not.
        error = graph.add_node(
            "Add",
            graph.add_node("Max", *source_errors),
            graph.add_node("Mul", graph.add_node("Sum", *source_errors), 0.0),
        )
        graph.add_node("Squeeze", error, graph.add_constant([0], np.int64), name="source_error")
        graph.add_node("LessOrEqual", "source_error", SOURCE_ERROR_LIMIT, name="trusted")
        outputs["source_error"] = make_tensor_type("cell")
        outputs["trusted"] = onnx.helper.make_tensor_type_proto(onnx.TensorProto.BOOL, ["cell"])

    limits.check_limit("the operator's size in bytes", graph.constant_bytes, _MAX_MODEL_BYTES)
    value_infos = (
        [onnx.helper.make_value_info(*item) for item in types.items()] for types in (inputs, outputs)
    )
    model = onnx.helper.make_model(
        onnx.helper.make_graph(graph.nodes, "flux_to_source", *value_infos, graph.constants),
        opset_imports=[onnx.helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="xsarchive",
        producer_version=get_version(),
    )
    metadata = {
        "model": store.model,
        "composition": dict(material.composition),
        "temperature": None if material.temperature is None else float(material.temperature),
        **({"state": dict(material.state)} if material.state else {}),
        "legendre_order": material.order,
        "edges": None if store.edges is None else store.edges.tolist(),
    }
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    return model


def _add_optional_input(graph: GraphBuilder, name: str, group_count: int, tensor_type: Any) -> str:
    """Return the optional input `name`, or a tensor with zero cells, and zero cost, if it is absent."""
    helper = graph.onnx.helper
    branches = {}
    for branch, operator, operand in (
        ("then_branch", "OptionalGetElement", name),
        ("else_branch", "Identity", graph.add_constant(np.empty((0, group_count)))),
    ):
        result = f"{name}_{branch}"
        node = helper.make_node(operator, [operand], [result])
        branches[branch] = helper.make_graph(
            [node], result, [], [helper.make_value_info(result, tensor_type)]
        )
    return graph.add_node("If", graph.add_node("OptionalHasElement", name), **branches)
