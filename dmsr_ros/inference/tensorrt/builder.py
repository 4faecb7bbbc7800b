"""Build a serialized engine. `trt` is the module: `tensorrt`, or `tensorrt_rtx` in tests."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from dmsr_ros.inference.backend import BackendError, Inputs
from dmsr_ros.inference.onnx_graph import fold_constants, replace_nodes
from dmsr_ros.weights import TRUNK_SCOPE, Weights


@cache
def get_logger(trt: Any) -> Any:
    """Return the one logger: TensorRT keeps the first that it receives until the process ends."""
    return trt.Logger(trt.Logger.WARNING)


def build_plan(
    trt: Any, weights: Weights, example: Inputs, configure: Callable[[Any], None] | None = None
) -> bytes:
    """Build for the shapes in `example`. Raises `BackendError` if parsing or building fails.

    `configure` may change the builder's configuration before the build.
    """
    model = onnx.load_model_from_string(weights.serialized)
    fold_constants(model)  # files from 0.2.0 were stored without this
    builder = trt.Builder(get_logger(trt))
    flags = trt.NetworkDefinitionCreationFlag
    strongly_typed = hasattr(flags, "STRONGLY_TYPED")  # not in 8.6; its value differs in 10 and 11
    network = builder.create_network(
        1 << int(flags.STRONGLY_TYPED if strongly_typed else flags.EXPLICIT_BATCH)
    )
    parser = trt.OnnxParser(network, get_logger(trt))
    graph = model.SerializeToString()
    if not parser.parse(convert_trunk_to_fp16(graph) if strongly_typed else graph):
        errors = "; ".join(str(parser.get_error(i)) for i in range(parser.num_errors))
        raise BackendError(f"TensorRT {trt.__version__} cannot parse {weights.path}: {errors}")

    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)  # its 10 bits would round depth to a thousandth
    if not strongly_typed:
        config.set_flag(trt.BuilderFlag.FP16)
        config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
        _pin_fp32_outside_trunk(trt, network)
    profile = builder.create_optimization_profile()
    for name, array in example.items():
        profile.set_shape(name, array.shape, array.shape, array.shape)
    config.add_optimization_profile(profile)
    if configure:
        configure(config)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise BackendError(
            f"TensorRT {trt.__version__} failed to build {weights.path}: see its log"
        )
    return bytes(plan)


def _pin_fp32_outside_trunk(trt: Any, network: Any) -> None:
    """Constrain TensorRT 8, which would otherwise also compare and select depths in FP16."""
    for layer in map(network.get_layer, range(network.num_layers)):
        output_types = [layer.get_output(index).dtype for index in range(layer.num_outputs)]
        if TRUNK_SCOPE in layer.name or not set(output_types) <= {trt.float32, trt.bool}:
            continue
        inputs = [layer.get_input(index) for index in range(layer.num_inputs)]
        if any(tensor is not None and tensor.dtype == trt.float32 for tensor in inputs):
            layer.precision = trt.float32
        for index, output_type in enumerate(output_types):
            layer.set_output_type(index, output_type)


def convert_trunk_to_fp16(serialized: bytes) -> bytes:
    """Write FP16 into the graph, as strong typing requires. Absolute depth stays in FP32."""
    model = onnx.shape_inference.infer_shapes(onnx.load_model_from_string(serialized))
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    types |= {name: tensor.data_type for name, tensor in constants.items()}

    nodes, dynamic_names = [], {tensor.name for tensor in graph.input}
    fp16_names: set[str] = set()  # tensors whose own type is now FP16
    converted: set[str] = set()
    for node in graph.node:
        # Nodes fed by constants alone compute scale factors and the like, which stay in FP32.
        if not dynamic_names.isdisjoint(node.input):
            dynamic_names.update(node.output)
        is_fp16 = TRUNK_SCOPE in node.name and node.output[0] in dynamic_names
        for index, name in enumerate(node.input):
            is_float = types.get(name) == TensorProto.FLOAT
            is_scale_factor = node.op_type == "Resize" and index > 0
            if not is_float or is_scale_factor or is_fp16 == (name in fp16_names):
                continue
            node.input[index] = copy = f"{name}/{'half' if is_fp16 else 'float'}"
            if copy in converted:
                continue
            converted.add(copy)
            if name in constants:
                values = numpy_helper.to_array(constants[name]).astype(np.float16)
                graph.initializer.append(numpy_helper.from_array(values, copy))
            else:
                element_type = TensorProto.FLOAT16 if is_fp16 else TensorProto.FLOAT
                nodes.append(helper.make_node("Cast", [name], [copy], name=copy, to=element_type))
        if is_fp16:
            fp16_names.update(node.output)
        nodes.append(node)
    replace_nodes(model, nodes)
    return bytes(model.SerializeToString())
