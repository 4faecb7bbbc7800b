import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import onnx
import pytest
from conftest import ROOT
from fake_tensorrt import FakeGpu
from onnx.reference import ReferenceEvaluator
from scenes import add_noise, downsample_area, make_box_scene, make_registered_rig
from tensorrt8_parser_rules import find_parser_errors

from dmsr_ros import Pipeline, Upsampler
from dmsr_ros.cli import main
from dmsr_ros.geometry.calibration import write_rig
from dmsr_ros.geometry.rig import Pose, Rig
from dmsr_ros.inference import runtimes
from dmsr_ros.inference.backend import BackendError
from dmsr_ros.inference.cpu import OnnxRuntimeBackend, OpenVinoBackend
from dmsr_ros.inference.inputs import build_example_inputs
from dmsr_ros.inference.quantization import split_head_convolutions
from dmsr_ros.inference.selection import has_nvidia_driver, open_backend
from dmsr_ros.inference.tensorrt.builder import build_plan, convert_trunk_to_fp16
from dmsr_ros.models import model_files
from dmsr_ros.settings import Settings
from dmsr_ros.utils.errors import InputError
from dmsr_ros.utils.filesystem import get_resource_directory
from dmsr_ros.weights import TRUNK_SCOPE, read_weights, serialize_weights

BUNDLED_WEIGHTS = sorted(get_resource_directory("weights").glob("*.onnx"))
FIRST_RELEASE = ROOT / "test" / "data" / "guided-0.1.0.onnx"
REALTIME_FILE = get_resource_directory("weights") / "realtime.onnx"
TRUTH, RGB = make_box_scene(90, 130)
COARSE_DEPTH = add_noise(downsample_area(TRUTH, 4))
for_each_file = pytest.mark.parametrize("path", BUNDLED_WEIGHTS, ids=lambda path: path.stem)


def open_fp32_upsampler(model):
    with patch("dmsr_ros.inference.selection.get_preferred_cpu_runtime", lambda: "onnxruntime"):
        return Upsampler(model, "cpu")


def assert_close(result, reference):
    assert np.percentile(np.abs(result / reference - 1), 99) <= 0.002


@for_each_file
def test_tensorrt_rtx_builds_an_engine(path):
    trt = pytest.importorskip("tensorrt_rtx")

    def set_target_gpu(config):
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.SM86, 0)

    weights = read_weights(path)
    example = build_example_inputs(480, 640, weights.inputs)
    assert len(build_plan(trt, weights, example, set_target_gpu)) > 100_000


@for_each_file
def test_graph_meets_tensorrt_8_parser_rules(path):
    assert find_parser_errors(path.read_bytes()) == []


def save_model(model, directory):
    """An edited copy of the first release's weights, as a file."""
    path = directory / "edited.onnx"
    path.write_bytes(serialize_weights(model, read_weights(FIRST_RELEASE).description))
    return path


def append_nodes(steps, channels=1):
    """The first release's graph, with ONNX text that leads from its `metres` to `depth`."""
    model = onnx.load(FIRST_RELEASE)
    model.graph.node[-1].output[0] = "metres"
    model.graph.node.extend(onnx.parser.parse_graph(f"steps () => () {{ {steps} }}").node)
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = channels
    return model


def test_computed_axes_are_folded_for_tensorrt_8(monkeypatch, tmp_path):
    model = append_nodes("""
        zero = Constant <value = int64[1] {0}> ()
        one = Constant <value = int64[1] {1}> ()
        axes = Add(zero, one)
        depth = Slice(metres, zero, one, axes)
    """)
    path = save_model(model, tmp_path)
    assert find_parser_errors(path.read_bytes()) == [": axes are not constant"]
    FakeGpu(monkeypatch, "8.6.2")
    assert_close(
        Upsampler(path, "tensorrt")(COARSE_DEPTH, RGB),
        open_fp32_upsampler(FIRST_RELEASE)(COARSE_DEPTH, RGB),
    )


def test_doctor_names_a_model_that_tensorrt_rejects(monkeypatch, tmp_path, capsys):
    path = save_model(append_nodes("depth = Mean(metres)"), tmp_path)
    FakeGpu(monkeypatch, "8.6.2")
    monkeypatch.setitem(sys.modules, "rclpy", None)
    assert main(["doctor", "--model", str(path)]) == 1
    output = capsys.readouterr().out
    assert f"FAULT {path} on tensorrt: TensorRT 8.6.2 cannot parse" in output
    assert "unknown operator" in output


def test_tensorrt_8_keeps_float_outside_the_trunk(monkeypatch):
    gpu = FakeGpu(monkeypatch, "8.6.2")
    Upsampler(backend="tensorrt")(COARSE_DEPTH, RGB)
    fp32 = gpu.trt.float32
    trunk = [layer for layer in gpu.layers if TRUNK_SCOPE in layer.name]
    assert len(trunk) > 20
    assert not any(layer.precision or layer.output_types for layer in trunk)
    outside = [layer for layer in gpu.layers if layer not in trunk]
    assert {"Exp", "Cast", "Constant"} <= {layer.operator for layer in outside}
    comparisons = [layer for layer in outside if layer.operator in ("Greater", "Less")]
    assert comparisons
    assert all(layer.precision == fp32 for layer in comparisons)
    for layer in outside:
        output_type = layer.get_output(0).dtype
        inputs = filter(None, map(layer.get_input, range(layer.num_inputs)))
        reads_float = any(tensor.dtype == fp32 for tensor in inputs)
        is_pinned = output_type in (fp32, gpu.trt.bool)
        assert (layer.precision == fp32) == (is_pinned and reads_float)
        assert list(layer.output_types.values()) == [output_type] * layer.num_outputs * is_pinned


@pytest.mark.parametrize("backend", ["cpu", "tensorrt"])
def test_probability_channels_are_validated(monkeypatch, tmp_path, backend):
    def run_graph(second):
        steps = f"a = Sigmoid(metres) b = {second} depth = Concat <axis = 1> (metres, a, b)"
        weights = read_weights(save_model(append_nodes(steps, channels=3), tmp_path))
        return open_backend(backend, weights).run_network(
            build_example_inputs(32, 48, weights.inputs)
        )

    FakeGpu(monkeypatch)
    ((metres, first, second),) = run_graph("Sub(a, a)")
    assert metres.shape == (32, 48)
    np.testing.assert_allclose(first, 1 / (1 + np.exp(-metres)), atol=1e-5)
    assert not second.any()
    with pytest.raises(BackendError, match="probabilities outside 0 to 1"):
        run_graph("Neg(a)")


@for_each_file
def test_damage_anywhere_in_a_weights_file_is_refused(path, tmp_path):
    good, damaged = path.read_bytes(), tmp_path / "damaged.onnx"
    for offset in np.linspace(1, len(good) - 10, 7, dtype=int):
        damaged.write_bytes(good[:offset] + bytes([good[offset] ^ 1]) + good[offset + 1 :])
        with pytest.raises(InputError, match="is damaged"):
            read_weights(damaged)


@for_each_file
def test_the_half_precision_graph_agrees_with_float(path):
    """ONNX's reference evaluator rounds every tensor to FP16, which ONNX Runtime would not."""
    weights = read_weights(path)
    half = onnx.load_model_from_string(convert_trunk_to_fp16(weights.serialized))
    onnx.checker.check_model(half, full_check=True)
    assert half.opset_import[0].version == 17
    kinds = {tensor.name: tensor.data_type for tensor in half.graph.initializer}
    convolutions = [kinds.get(node.input[1]) for node in half.graph.node if node.op_type == "Conv"]
    assert convolutions.count(onnx.TensorProto.FLOAT16) > 0.8 * len(convolutions)
    if weights.description["architecture"] == "guided":  # the others take the evaluator minutes
        inputs = build_example_inputs(48, 64, weights.inputs)
        assert_close(
            ReferenceEvaluator(half).run(None, inputs)[0][:, 0],
            OnnxRuntimeBackend(weights).run_network(inputs)[:, 0],
        )


@pytest.mark.parametrize("path", [*BUNDLED_WEIGHTS, FIRST_RELEASE], ids=lambda path: path.stem)
def test_the_torch_definition_agrees_with_the_stored_graph(path):
    torch = pytest.importorskip("torch")
    from dmsr_ros.inference.networks.storage import export_network, load_network

    weights = read_weights(path)
    inputs = build_example_inputs(70, 100, weights.inputs)
    network = load_network(weights)
    depth = network(*(torch.from_numpy(inputs[name]) for name in weights.inputs))
    assert_close(
        depth.detach().numpy()[:, 0], OnnxRuntimeBackend(weights).run_network(inputs)[:, 0]
    )
    if path.stem in ("realtime", "idfe"):
        assert find_parser_errors(export_network(network, {})) == []


@pytest.mark.skipif(not has_nvidia_driver(), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize(("backend", "library"), [("tensorrt", "tensorrt"), ("cuda", "torch")])
@for_each_file
def test_gpu_agrees_with_the_cpu(path, backend, library):
    pytest.importorskip(library)
    truth, rgb = make_box_scene(475, 630)
    upsample = Upsampler(path, backend)
    for ratio, scale in ((4, 1), (8, 15), (2.5, 0.2)):
        coarse_depth = add_noise(downsample_area(scale * truth, ratio))
        assert_close(upsample(coarse_depth, rgb), open_fp32_upsampler(path)(coarse_depth, rgb))
    assert upsample.backend == backend
    upsample.close()


@pytest.mark.parametrize(
    ("version", "flags", "needs_fp16_flag"),
    [("8.6.2", 1, True), ("10.3.0", 2, False), ("11.1.0", 1, False)],
)
def test_builder_flags_match_tensorrt_version(monkeypatch, version, flags, needs_fp16_flag):
    gpu = FakeGpu(monkeypatch, version)
    upsample = Upsampler(backend="tensorrt")
    first, _ = upsample(COARSE_DEPTH, RGB), upsample(2 * COARSE_DEPTH, RGB)
    assert_close(first, open_fp32_upsampler("realtime")(COARSE_DEPTH, RGB))
    gpu.builder.create_network.assert_called_once_with(flags)
    config = gpu.builder.create_builder_config.return_value
    config.clear_flag.assert_called_once_with(gpu.trt.BuilderFlag.TF32)
    assert config.set_flag.called == needs_fp16_flag
    upsample.close()
    assert not gpu.memory


def test_engines_are_cached_by_model_version_gpu_and_shape(monkeypatch, capsys):
    gpu = FakeGpu(monkeypatch)

    def count_builds(model="realtime", rows=90):
        before = gpu.builds
        Upsampler(model, "tensorrt")(COARSE_DEPTH, RGB[:rows])
        return gpu.builds - before

    assert main(["build-engine", "--size", "130x90"]) == 0
    assert [count_builds(), count_builds(rows=50), count_builds("idfe")] == [0, 1, 1]
    with open(capsys.readouterr().out.split()[-1], "r+b") as engine:  # noqa: PTH123
        engine.truncate(1000)
    assert [count_builds(), count_builds()] == [1, 0]
    gpu.name = b"Thor"
    assert count_builds() == 1
    gpu.trt.__version__ = "10.4.0"
    assert count_builds() == 1


def test_engine_size_matches_working_size_of_calibration(monkeypatch, tmp_path):
    gpu, rig = FakeGpu(monkeypatch), make_registered_rig()
    rig = Rig(rig.rgb.resized(24, 18), rig.rgb, Pose(translation=(0.03, 0, 0)))
    write_rig(tmp_path / "rig", rig)
    assert main(["build-engine", "--calibration", str(tmp_path / "rig")]) == 0
    built = gpu.builds
    pipeline = Pipeline(Settings(backend="tensorrt"), offline=True)
    assert not pipeline.process(np.ones((18, 24), "f4"), make_box_scene()[1], rig).fallback
    assert gpu.builds == built


@pytest.mark.parametrize("gain", [1.01, np.nan])
def test_a_wrong_engine_is_neither_used_nor_cached(monkeypatch, tmp_path, gain):
    gpu = FakeGpu(monkeypatch)
    gpu.gain = gain
    upsample = Upsampler(backend="tensorrt")
    for _ in range(2):
        with pytest.raises(BackendError, match="off the CPU's result"):
            upsample(COARSE_DEPTH, RGB)
    assert (gpu.builds, gpu.memory, list(tmp_path.rglob("*.engine"))) == (1, {}, [])


def test_auto_serves_from_the_cpu_while_building_and_after_a_failure(monkeypatch, realtime):
    gpu = FakeGpu(monkeypatch)
    gpu.build_gate.clear()
    upsample = Upsampler()
    np.testing.assert_array_equal(upsample(COARSE_DEPTH, RGB), realtime(COARSE_DEPTH, RGB))
    assert upsample.backend == "cpu"
    gpu.build_gate.set()
    deadline = time.monotonic() + 60
    while upsample.backend != "tensorrt" and time.monotonic() < deadline:
        upsample(COARSE_DEPTH, RGB)
    assert upsample.backend == "tensorrt"
    gpu.gain = np.nan
    dense = upsample(COARSE_DEPTH, RGB)
    assert_close(
        dense,
        (realtime if upsample.backend == "cpu" else open_fp32_upsampler("realtime"))(
            COARSE_DEPTH, RGB
        ),
    )
    assert upsample.backend != "tensorrt"


def test_the_pipeline_does_not_wait_for_a_named_engine(monkeypatch):
    gpu = FakeGpu(monkeypatch)
    gpu.build_gate.clear()
    truth, rgb = make_box_scene()
    result = Pipeline(Settings(backend="tensorrt")).process(
        downsample_area(truth, 4), rgb, make_registered_rig()
    )
    gpu.build_gate.set()
    assert "being built" in result.fallback


def test_concurrent_builds_leave_a_valid_cache(monkeypatch, tmp_path):
    gpu = FakeGpu(monkeypatch)
    gpu.build_gate.clear()
    upsamplers = [Upsampler(REALTIME_FILE, "tensorrt") for _ in range(2)]
    assert not any(upsample.is_ready(*RGB.shape[:2]) for upsample in upsamplers)
    gpu.build_gate.set()
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(lambda upsample: upsample(COARSE_DEPTH, RGB), upsamplers)
    np.testing.assert_array_equal(first, second)
    np.testing.assert_array_equal(first, Upsampler(REALTIME_FILE, "tensorrt")(COARSE_DEPTH, RGB))
    assert gpu.builds == 2
    assert len(list((tmp_path / "cache" / "dmsr_ros").iterdir())) == 1


def test_upsampler_is_thread_safe(realtime):
    inputs = [add_noise(COARSE_DEPTH, seed) for seed in range(16)]
    with ThreadPoolExecutor(4) as threads:
        outputs = list(threads.map(lambda coarse_depth: realtime(coarse_depth, RGB), inputs))
    np.testing.assert_array_equal(outputs, [realtime(coarse_depth, RGB) for coarse_depth in inputs])


def test_sizes_may_alternate():
    upsample, first = Upsampler(backend="cpu"), {}
    for rows in (90, 50, 90, 70, 30, 50, 90):
        dense = upsample(COARSE_DEPTH, RGB[:rows])
        np.testing.assert_array_equal(dense, first.setdefault(rows, dense))


@pytest.mark.parametrize("can_capture", [True, False])
def test_an_engine_is_replayed_as_a_graph_where_it_can_be(monkeypatch, can_capture):
    gpu = FakeGpu(monkeypatch)
    gpu.can_capture = can_capture
    upsampler = Upsampler(FIRST_RELEASE, "tensorrt")
    for depth in COARSE_DEPTH, COARSE_DEPTH[::-1]:
        assert_close(upsampler(depth, RGB), open_fp32_upsampler(FIRST_RELEASE)(depth, RGB))
    assert gpu.replays == 3 * can_capture  # the first checks the new engine


def test_split_head_convolutions_preserve_output():
    weights = read_weights(REALTIME_FILE)
    model = onnx.load_model_from_string(weights.serialized)
    ranges = split_head_convolutions(model, weights.description["ranges"])
    assert len(ranges) == len(weights.description["ranges"]) + 8
    inputs = build_example_inputs(48, 64, weights.inputs)
    whole, parts = (
        OnnxRuntimeBackend(replace(weights, serialized=each)).run_network(inputs)
        for each in (weights.serialized, model.SerializeToString())
    )
    np.testing.assert_allclose(parts, whole, atol=1e-4)


@pytest.mark.parametrize("model", ["realtime", "accurate"])
def test_int8_convolutions_run_and_stay_close_to_fp32(model):
    """OpenVINO is opened directly, because `cpu` would hide a failure by falling back."""
    pytest.importorskip("openvino")
    weights = read_weights(model_files(model)[0])
    inputs = build_example_inputs(240, 320, weights.inputs)
    backend = OpenVinoBackend(weights)
    output, expected = backend.run_network(inputs), OnnxRuntimeBackend(weights).run_network(inputs)
    (request,) = backend._requests.values()
    layers = [op.get_rt_info() for op in request.get_compiled_model().get_runtime_model().get_ops()]
    int8_count = sum(
        layer["layerType"].astype(str) == "Convolution"
        and layer["runtimePrecision"].astype(str) in ("u8", "i8")
        for layer in layers
    )
    assert int8_count >= len(weights.description["ranges"]) > 10
    deviation = np.abs(output[0, 0] / expected[0, 0] - 1)
    assert 0 < np.median(deviation) <= 0.0005
    assert np.percentile(deviation, 99) <= 0.01


def test_first_release_weights_run_in_openvino():
    pytest.importorskip("openvino")
    weights = read_weights(FIRST_RELEASE)
    inputs = build_example_inputs(90, 130, weights.inputs)
    expected = ReferenceEvaluator(weights.serialized).run(None, inputs)[0]
    assert_close(OpenVinoBackend(weights).run_network(inputs), expected)


@pytest.mark.parametrize("gain", [1, 1.01])
def test_engine_is_validated_without_a_cpu_runtime(monkeypatch, gain):
    expected = open_fp32_upsampler("realtime")(COARSE_DEPTH, RGB)
    FakeGpu(monkeypatch).gain = gain
    monkeypatch.setattr(runtimes, "get_runtime_error", lambda name: f"{name} aborts")
    upsampler = Upsampler(backend="tensorrt")
    if gain == 1:
        assert_close(upsampler(COARSE_DEPTH, RGB), expected)
    else:
        with pytest.raises(BackendError, match="off the CPU's result"):
            upsampler(COARSE_DEPTH, RGB)


def test_tensorrt_8_selects_depth_in_fp32(monkeypatch, tmp_path):
    model = append_nodes("mask = Greater(metres, metres) depth = Where(mask, metres, metres)")
    gpu = FakeGpu(monkeypatch, "8.6.2")
    Upsampler(save_model(model, tmp_path), "tensorrt")(COARSE_DEPTH, RGB)
    assert [layer.precision for layer in gpu.layers[-2:]] == [gpu.trt.float32] * 2


def test_cuda_graph_replays_new_inputs_and_sizes(monkeypatch):
    pytest.importorskip("torch")
    from fake_cuda import install_fake_cuda

    install_fake_cuda(monkeypatch, FakeGpu(monkeypatch))
    upsampler, reference = Upsampler(REALTIME_FILE, "cuda"), open_fp32_upsampler(REALTIME_FILE)
    for depth, rgb in (COARSE_DEPTH, RGB), (COARSE_DEPTH[::-1], RGB), (COARSE_DEPTH, RGB[:50]):
        assert_close(upsampler(depth, rgb), reference(depth, rgb))
