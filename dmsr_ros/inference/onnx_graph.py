"""Rewrite ONNX graphs."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator


def fold_constants(model: onnx.ModelProto) -> None:
    """Evaluate constant subgraphs, in place.

    torch's tracer writes a slice's axes and the like as small calculations. Before 10.3, TensorRT's
    parser refuses them unless they are plain constants. Initializers are left alone, so that each
    parameter keeps its name.
    """
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    known: dict[str, np.ndarray] = {}
    written: set[str] = set()
    nodes = []
    for node in model.graph.node:
        sources = [name for name in node.input if name]
        if all(name in known for name in sources):
            evaluator = ReferenceEvaluator(node, opsets=opsets)
            values = evaluator.run(None, {name: known[name] for name in sources})
            known.update(zip(node.output, map(np.asarray, values), strict=True))
            continue
        for name in sources:
            if name in known and name not in written:
                value = numpy_helper.from_array(known[name])
                nodes.append(helper.make_node("Constant", [], [name], name, value=value))
                written.add(name)
        nodes.append(node)
    replace_nodes(model, nodes)


def replace_nodes(model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto]) -> None:
    """Replace the nodes of `model` in place, and drop the initializers that they do not use."""
    used = {name for node in nodes for name in node.input}
    graph = model.graph
    initializers = [tensor for tensor in graph.initializer if tensor.name in used]
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, initializers))
