"""The constraints of the ONNX parser in TensorRT 8.6, the oldest supported version."""

import onnx

OPERATORS = set(
    """Abs Add And ArgMax ArgMin Atan AveragePool BatchNormalization Cast Ceil Clip Concat Constant
    ConstantOfShape Conv ConvTranspose DepthToSpace Div Elu Equal Erf Exp Expand Flatten Floor
    Gather GatherElements Gemm GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual GridSample
    HardSigmoid HardSwish Identity IsNaN LeakyRelu Less LessOrEqual Log LogSoftmax MatMul Max
    MaxPool Min Mul Neg Not Or Pad Pow PRelu Range Reciprocal ReduceMax ReduceMean ReduceMin
    ReduceSum Relu Reshape Resize Round ScatterND Shape Sigmoid Sign Slice Softmax
    Softplus SpaceToDepth Split Sqrt Squeeze Sub Tanh Tile Transpose Unsqueeze Where""".split()  # noqa: SIM905  (those of its list that we might use)
)
AXES_INPUT = {"Slice": 3, "Squeeze": 1, "Unsqueeze": 1, "ReduceSum": 1}


def find_parser_errors(serialized):
    model = onnx.load_model_from_string(serialized)
    graph = model.graph
    constants = {tensor.name for tensor in graph.initializer}
    constants |= {node.output[0] for node in graph.node if node.op_type == "Constant"}
    uint8_inputs = {
        tensor.name
        for tensor in graph.input
        if tensor.type.tensor_type.elem_type == onnx.TensorProto.UINT8
    }
    errors = [f"opset {entry.version}" for entry in model.opset_import if entry.version > 17]
    for node in graph.node:
        axes = AXES_INPUT.get(node.op_type, len(node.input))
        if node.op_type not in OPERATORS:
            errors.append(f"{node.name}: unknown operator")
        if not constants.issuperset(node.input[axes : axes + 1]):
            errors.append(f"{node.name}: axes are not constant")
        if node.op_type != "Cast" and uint8_inputs & set(node.input):
            errors.append(f"{node.name}: reads uint8")
        is_to_bytes = node.op_type == "Cast" and node.attribute[0].i == onnx.TensorProto.UINT8
        if is_to_bytes and node.output[0] not in {tensor.name for tensor in graph.output}:
            errors.append(f"{node.name}: makes uint8 that is no output")
        if node.op_type == "MaxPool" and len(node.output) > 1:
            errors.append(f"{node.name}: gives indices")
    return errors
