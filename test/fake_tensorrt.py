"""Fakes of TensorRT and CUDA, to test our own logic. They say nothing of the real ones.

"Device" memory is host memory, an "engine" runs the given graph in ONNX Runtime, and a kernel runs
in a CPU loop.
"""

import ctypes
import sys
import threading
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import onnx
import onnxruntime
from tensorrt8_parser_rules import find_parser_errors

from dmsr_ros.inference.device.launcher import map_arrays
from dmsr_ros.utils.kernels import HOST

DIRECTIONS = "HostToDevice", "DeviceToHost"


def map_memory(array):
    memory = (ctypes.c_uint8 * array.nbytes).from_address(array.address)
    return np.frombuffer(memory, array.dtype).reshape(array.shape)


class FakeGpu:
    def __init__(self, monkeypatch, version="10.3.0"):
        self.memory, self.builds, self.gain, self.name = {}, 0, 1.0, b"Orin"
        self.build_gate, self._parsed = threading.Event(), threading.local()
        self.compile_gate = threading.Event()
        self.build_gate.set()
        self.compile_gate.set()
        self.can_capture, self.replays, self.captured = True, 0, None
        trt = self.trt = MagicMock(__version__=version, __spec__=ModuleSpec("tensorrt", None))
        flags = {"8": {"EXPLICIT_BATCH": 0}, "10": {"EXPLICIT_BATCH": 0, "STRONGLY_TYPED": 1}}
        trt.NetworkDefinitionCreationFlag = SimpleNamespace(
            **flags.get(version.split(".")[0], {"STRONGLY_TYPED": 0})
        )
        self._parse = trt.OnnxParser.return_value.parse  # made now: builder threads would race
        self._parse.side_effect = self._add_layers
        trt.OnnxParser.return_value.num_errors = 1
        trt.OnnxParser.return_value.get_error = lambda _: "; ".join(self.parser_errors)
        trt.float32, trt.bool = onnx.TensorProto.FLOAT, onnx.TensorProto.BOOL
        self.builder, self.layers, self.parser_errors = trt.Builder.return_value, [], []
        self.builder.build_serialized_network = self._build_plan
        trt.Runtime.return_value.deserialize_cuda_engine = lambda plan: SimpleNamespace(
            create_execution_context=lambda: Context(plan, self)
        )
        self.is_stubbed = False  # whether the device does nothing, to time the host
        self.copies = []  # the direction and size of each
        cuda = SimpleNamespace(
            cudaGetDeviceCount=lambda: (0, 1),
            cudaSetDevice=lambda _: (0,),
            cudaGetDevice=lambda: (0, 0),
            cudaGetDeviceProperties=lambda _: (
                0,
                SimpleNamespace(name=self.name, major=8, minor=7),
            ),
            cudaStreamNonBlocking=1,
            cudaStreamCreateWithFlags=lambda _: (0, 7),
            cudaStreamDestroy=lambda _: (0,),
            cudaStreamSynchronize=lambda _: (0,),
            cudaMalloc=self._allocate_memory,
            cudaMallocHost=self._allocate_memory,
            cudaFree=self.memory.pop,
            cudaFreeHost=self.memory.pop,
            cudaMemcpyKind=SimpleNamespace(
                **{f"cudaMemcpy{direction}": direction for direction in DIRECTIONS}
            ),
            cudaMemcpyAsync=lambda *args: (0, self.enqueue_task(self._copy_memory, *args[:4])),
            cudaStreamCaptureMode=MagicMock(),
            cudaStreamBeginCapture=self._begin_capture,
            cudaStreamEndCapture=self._end_capture,
            cudaGraphInstantiate=lambda graph, flags: (0, graph),
            cudaGraphLaunch=self.launch_graph,
            cudaGraphDestroy=lambda _: (0,),
            cudaGraphExecDestroy=lambda _: (0,),
            cudaGetLastError=lambda: (0,),
        )
        monkeypatch.setitem(sys.modules, "tensorrt", trt)
        monkeypatch.setitem(sys.modules, "cuda.bindings", SimpleNamespace(runtime=cuda))
        monkeypatch.setattr("dmsr_ros.inference.selection.has_nvidia_driver", lambda: True)
        self.launches = []
        monkeypatch.setattr(
            "dmsr_ros.pipeline.device.stages.compile_kernels", self._compile_kernels
        )
        monkeypatch.setattr("dmsr_ros.pipeline.device.graph.bind_launch", self._bind_launch)

    def _compile_kernels(self, signatures, capability):
        self.compile_gate.wait()
        return [signature.kernel for signature in signatures]

    def _bind_launch(self, launch, cubin, stream):
        assert cubin is launch.kernel
        self.launches.append(launch)
        arguments = launch.kernel, launch.grid, *map_arrays(map_memory, launch.arguments)
        return lambda: self.enqueue_task(self.run_kernel, *arguments)

    def run_kernel(self, *arguments):
        HOST.launch_kernel(*arguments)

    def enqueue_task(self, task, *args):
        """While a stream is captured, its tasks are recorded and not run."""
        if self.is_stubbed:
            return
        if self.captured is None:
            task(*args)
        else:
            self.captured.append((task, args))

    def _copy_memory(self, target, source, size, direction):
        self.copies.append((direction, size))
        ctypes.memmove(target, source, size)

    def _begin_capture(self, stream, mode):
        self.captured = []
        return (0,)

    def _end_capture(self, stream):
        graph, self.captured = self.captured, None
        return (0, graph) if self.can_capture else (901, None)

    def launch_graph(self, graph, stream):
        self.replays += 1
        for task, args in () if self.is_stubbed else graph:
            task(*args)
        return (0,)

    def _add_layers(self, serialized):
        """One for each node, if the oldest parser would accept the graph."""
        self._parsed.graph, self.parser_errors = serialized, find_parser_errors(serialized)
        graph = onnx.shape_inference.infer_shapes(onnx.load_model_from_string(serialized)).graph
        types = {tensor.name: tensor.data_type for tensor in graph.initializer}
        for value in (*graph.input, *graph.value_info, *graph.output):
            types[value.name] = value.type.tensor_type.elem_type
        self.layers = [Layer(node, types) for node in graph.node]
        network = self.builder.create_network.return_value
        network.num_layers, network.get_layer = len(self.layers), self.layers.__getitem__
        return not self.parser_errors

    def _build_plan(self, network, config):
        self.build_gate.wait()
        self.builds += 1
        return self._parsed.graph

    def _allocate_memory(self, size):
        block = ctypes.create_string_buffer(size + 256)
        address = -(-ctypes.addressof(block) // 256) * 256
        ctypes.memset(block, 0xA5, len(block))  # real memory is not zeroed either
        self.memory[address] = block
        return 0, address


class Layer:
    def __init__(self, node, types):
        self.name, self.operator = node.name, node.op_type
        self.precision, self.output_types = None, {}
        inputs, outputs = (
            [SimpleNamespace(dtype=types[name]) if name else None for name in names]
            for names in (node.input, node.output)
        )
        self.num_inputs, self.get_input = len(inputs), inputs.__getitem__
        self.num_outputs, self.get_output = len(outputs), outputs.__getitem__
        self.set_output_type = self.output_types.__setitem__


class Context:
    def __init__(self, plan, gpu):
        self._session = onnxruntime.InferenceSession(plan, providers=["CPUExecutionProvider"])
        self._gpu, self._shapes, self._addresses = gpu, {}, {}

    def set_input_shape(self, name, shape):
        self._shapes[name] = shape
        return True

    def set_tensor_address(self, name, address):
        assert address % 256 == 0
        self._addresses[name] = address

    def execute_async_v3(self, stream):
        self._gpu.enqueue_task(self._execute_graph)
        return True

    def _execute_graph(self):
        def map_tensor(port, shape):
            kind = ctypes.c_uint8 if "uint8" in port.type else ctypes.c_float
            return np.ctypeslib.as_array(
                ctypes.cast(self._addresses[port.name], ctypes.POINTER(kind)), shape
            )

        inputs = {x.name: map_tensor(x, self._shapes[x.name]) for x in self._session.get_inputs()}
        for port, output in zip(
            self._session.get_outputs(), self._session.run(None, inputs), strict=True
        ):
            map_tensor(port, output.shape)[:] = output * self._gpu.gain
