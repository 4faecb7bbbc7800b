"""Convert between torch networks and weights files."""

import io
import warnings
from typing import Any

import onnx
import torch

from dmsr_ros.inference.inputs import build_example_inputs
from dmsr_ros.inference.networks.base import Network
from dmsr_ros.inference.networks.guided import GuidedNetwork
from dmsr_ros.inference.networks.idfe import Idfe, IdfeCascade
from dmsr_ros.inference.onnx_graph import fold_constants
from dmsr_ros.weights import Weights, serialize_weights

ARCHITECTURES: dict[str, type[Network]] = {
    "guided": GuidedNetwork,
    "idfe": Idfe,
    "idfe-cascade": IdfeCascade,
}
OPSET = 17  # the newest that TensorRT 8.6 parses
_DYNAMIC_AXES = {
    "rgb": {1: "height", 2: "width"},
    **{name: {2: "height", 3: "width"} for name in ("smooth", "depth")},
    **{name: {2: "rows", 3: "columns"} for name in ("cells", "wide", "amplitude")},
}


def load_network(weights: Weights) -> Network:
    """Rebuild the torch network of a weights file, in evaluation mode."""
    description = weights.description
    network = ARCHITECTURES[description["architecture"]](**description["options"])
    stored = weights.parameters()
    network.load_state_dict({name: torch.tensor(stored[name]) for name in network.state_dict()})
    return network.eval()


def export_network(network: Network, provenance: dict[str, Any]) -> bytes:
    """Return the contents of a weights file, with `provenance` added to its description."""
    example = build_example_inputs(32, 48, network.inputs)
    tensors = tuple(torch.from_numpy(example[name]) for name in network.inputs)
    traced = io.BytesIO()
    with warnings.catch_warnings():
        # The tracing exporter is deprecated, but its successor writes opset 18 and up.
        warnings.simplefilter("ignore")
        torch.onnx.export(
            network.cpu().eval(),
            tensors,
            traced,  # type: ignore[arg-type]
            input_names=list(network.inputs),
            output_names=["depth"],
            dynamic_axes={name: _DYNAMIC_AXES[name] for name in (*network.inputs, "depth")},
            opset_version=OPSET,
            dynamo=False,
            # These two keep each parameter whole and under its own name, for `load_network`.
            do_constant_folding=False,
            keep_initializers_as_inputs=True,
        )
    model = onnx.load_model_from_string(traced.getvalue())
    del model.graph.input[len(network.inputs) :]
    fold_constants(model)
    # Backends size their buffers by this, and the tracer cannot always infer it.
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = network(*tensors).shape[1]
    architecture = next(name for name, kind in ARCHITECTURES.items() if type(network) is kind)
    description = {
        "format": 2 if "amplitude" in network.inputs else 1,
        "architecture": architecture,
        "options": network.options,
    }
    return serialize_weights(model, description | provenance)
