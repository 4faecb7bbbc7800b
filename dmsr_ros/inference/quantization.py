"""Rewrite an ONNX graph for INT8 inference in OpenVINO."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from dmsr_ros.inference.onnx_graph import replace_nodes

MAX_QUANTIZED_WEIGHT = 63  # 7 bits: without VNNI, pairs of products are summed in 16 bits
ActivationRanges = Mapping[str, Sequence[float]]  # (min, max) of each input, by weight name


def get_quantization_parameters(low: float, high: float) -> tuple[float, int]:
    """Return the scale and zero point that map `low` to `high` onto uint8."""
    scale = max(high - low, 1e-6) / 255
    return scale, round(-low / scale)


def quantize_trunk(serialized: bytes, ranges: ActivationRanges) -> bytes:
    """Insert Q/DQ nodes at each convolution in `ranges`, with per-channel weight scales."""
    model = onnx.load_model_from_string(serialized)
    ranges = split_head_convolutions(model, ranges)
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    nodes: list[onnx.NodeProto] = []

    def add_constant(name: str, values: np.ndarray) -> str:
        graph.initializer.append(numpy_helper.from_array(values, name))
        return name

    def add_node(operator: str, inputs: list[str], output: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(operator, inputs, [output], output, **attributes))
        return output

    for node in graph.node:
        if node.op_type == "Conv" and (name := node.input[1]) in ranges:
            scale, zero_point = get_quantization_parameters(*ranges[name])
            parameters = [
                add_constant(f"{name}/input scale", np.array(scale, np.float32)),
                add_constant(f"{name}/input zero_point", np.array(zero_point, np.uint8)),
            ]
            quantized = add_node("QuantizeLinear", [node.input[0], *parameters], f"{name}/uint8")
            node.input[0] = add_node("DequantizeLinear", [quantized, *parameters], f"{name}/input")

            weight = numpy_helper.to_array(constants[name])
            graph.initializer.remove(constants[name])
            scales = np.abs(weight).max((1, 2, 3), keepdims=True).clip(1e-9) / MAX_QUANTIZED_WEIGHT
            parts = [
                add_constant(f"{name}/quantized", np.rint(weight / scales).astype(np.int8)),
                add_constant(f"{name}/scales", scales.ravel()),
            ]
            add_node("DequantizeLinear", parts, name, axis=0)
        nodes.append(node)
    replace_nodes(model, nodes)
    return bytes(model.SerializeToString())


def split_head_convolutions(model: onnx.ModelProto, ranges: ActivationRanges) -> ActivationRanges:
    """Replace each Conv that feeds a Split by one for each part, and return extended `ranges`.

    OpenVINO's layout is channels-last, where a Split costs more than the convolution.
    """
    graph, ranges = model.graph, dict(ranges)
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {
        node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"
    }
    producers = {node.output[0]: node for node in graph.node if node.op_type == "Conv"}
    nodes = []
    for node in graph.node:
        convolution = producers.get(node.input[0]) if node.op_type == "Split" else None
        if not convolution or convolution.input[1] not in ranges or node.input[-1] not in constants:
            nodes.append(node)
            continue
        ends = np.cumsum(numpy_helper.to_array(constants[node.input[-1]]))[:-1]
        for index, output in enumerate(node.output):
            names = [f"{name}/part {index}" for name in convolution.input[1:]]
            for name, part_name in zip(convolution.input[1:], names, strict=True):
                part = np.split(numpy_helper.to_array(constants[name]), ends)[index]
                graph.initializer.append(numpy_helper.from_array(part, part_name))
            ranges[names[0]] = ranges[convolution.input[1]]
            inputs = [convolution.input[0], *names]
            nodes.append(helper.make_node("Conv", inputs, [output], names[0]))
            nodes[-1].attribute.extend(convolution.attribute)
    # The original convolution stays, and the runtime drops it as unused.
    replace_nodes(model, nodes)
    return ranges
