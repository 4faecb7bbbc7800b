"""The dense stages on a GPU. Outside `test_gpu_*`, CUDA is a fake and kernels run in CPU loops."""

import ctypes
import sys
import time
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from unittest.mock import MagicMock, patch

import numpy as np
import pytest
from fake_tensorrt import FakeGpu
from scenes import add_noise, downsample_area, make_box_scene, make_registered_rig

from dmsr_ros import Camera, Pipeline, Pose, Rig, Settings
from dmsr_ros.geometry.projection import COLOURED_POINT, build_organised_cloud
from dmsr_ros.inference.backend import BackendError
from dmsr_ros.inference.device import compiler
from dmsr_ros.inference.device.launcher import Launch, bind_launch
from dmsr_ros.inference.device.stream import MAX_PINNED_COUNT, DeviceArray, Stream
from dmsr_ros.inference.inputs import build_example_inputs
from dmsr_ros.inference.selection import has_nvidia_driver
from dmsr_ros.inference.tensorrt.runner import EngineRunner
from dmsr_ros.pipeline.device.stages import DeviceStages
from dmsr_ros.utils.filesystem import get_resource_directory
from dmsr_ros.utils.kernels import HOST, fill_pixel

MODEL = str(get_resource_directory("weights") / "realtime.onnx")
TRUTH, RGB = make_box_scene(180, 250)
COLOUR = Camera(250, 180, 203, 205, 124.2, 88.7)
BASELINE = Pose(translation=(0.031, 0.004, -0.002))
RIGS = {
    "aligned": make_registered_rig(180, 250, ratio=3),
    "decimated": Rig(Camera(34, 25, 26.3, 26.1, 16.2, 12.4), COLOUR, BASELINE),
    "distorted": Rig(
        Camera(90, 70, 55, 56, 45.3, 34.1, (-0.12, 0.03, 0.001, 0, 0)),
        replace(COLOUR, distortion=(0.05, -0.01, 0, 0), fisheye=True),
        BASELINE,
    ),
    "fine": Rig(Camera(200, 150, 160, 161, 99.1, 75.2), COLOUR, BASELINE),
}
needs_gpu = pytest.mark.skipif(not has_nvidia_driver(), reason="needs an NVIDIA GPU")
needs_compiler = pytest.mark.skipif(not find_spec("numba_cuda"), reason="needs numba-cuda")


@pytest.fixture
def gpu(monkeypatch):
    return FakeGpu(monkeypatch)


@cache
def make_depth(rig, seed):
    """Boxes with a hole, a thin pole and an outlier."""
    depth = downsample_area(TRUTH, 250 / rig.depth.width)
    depth = np.pad(depth, ((0, 9), (0, 0)), "edge")[: rig.depth.height]
    depth[2:7, 3:9], depth[:, -6], depth[-4, 12] = 0, 1.5, 0.6
    return add_noise(depth, seed)


def open_pipeline(backend="tensorrt", *, offline=True, **settings):
    return Pipeline(Settings(model=MODEL, backend=backend, **settings), offline=offline)


def process_frame(pipeline, rig=RIGS["decimated"], seed=0):
    return pipeline.process(make_depth(rig, seed), RGB, rig)


def process_stream(pipeline, rig):
    """Yield the results of six frames at a standstill, and three in motion with amplitude."""
    for index in range(9):
        depth, stamp, is_moving = make_depth(rig, index), index / 30, index > 5
        yield pipeline.process(
            np.roll(depth, max(index - 5, 0), 1),
            RGB,
            rig,
            amplitude=1 / (1 + depth) ** 2 if is_moving else None,
            stamp=stamp,
            rgb_stamp=stamp + 0.01,
            pose=Pose(translation=(-0.06 * max(index - 5, 0), 0, 0)),
        )


def assert_stream_matches_host(backend, rig, min_fraction):
    pipeline = open_pipeline(backend)
    with patch.object(DeviceStages, "run_stages", lambda *_: None):
        references = list(process_stream(open_pipeline(backend), rig))
    assert references[-1].motion is not None
    for index, (result, expected) in enumerate(zip(process_stream(pipeline, rig), references)):  # noqa: B905
        assert result.is_on_gpu == (index > 0)
        assert np.isfinite(result.depth).mean() > 0.2
        is_close = np.isclose(result.depth, expected.depth, 0.003, equal_nan=True)
        assert is_close.mean() > min_fraction
        assert (np.abs(result.confidence - expected.confidence) < 0.05).mean() > min_fraction
        assert np.abs(result.rgb.astype(int) - expected.rgb).mean() < 0.1
        np.testing.assert_allclose(result.statistics, expected.statistics, 0.01)
        cloud = build_organised_cloud(result.depth, result.rgb, result.camera, 1 + index % 3)
        for field in COLOURED_POINT.names:
            np.testing.assert_allclose(result.cloud(1 + index % 3)[field], cloud[field], 1e-6)
    pipeline.close()


@pytest.mark.parametrize("name", RIGS)
def test_device_stages_match_the_host(gpu, name):
    assert_stream_matches_host("tensorrt", RIGS[name], 0.99)


def test_device_stages_are_captured_with_a_torch_network(monkeypatch, gpu):
    pytest.importorskip("torch")
    from fake_cuda import install_fake_cuda

    install_fake_cuda(monkeypatch, gpu)
    assert_stream_matches_host("cuda", RIGS["decimated"], 0.99)


@needs_gpu
@needs_compiler
@pytest.mark.parametrize(("backend", "library"), [("tensorrt", "tensorrt"), ("cuda", "torch")])
def test_gpu_stages_match_the_host(backend, library):
    pytest.importorskip(library)
    for rig in RIGS.values():
        assert_stream_matches_host(backend, rig, 0.98)


@needs_gpu
def test_gpu_runs_engine_runner_with_a_fake_engine():
    """The buffers, stream and CUDA graph are real. The engine copies `smooth` to `depth`."""
    cudart = pytest.importorskip("cuda.bindings.runtime")
    inputs, addresses, trt = build_example_inputs(96, 128, ("rgb", "smooth")), {}, MagicMock()
    context = trt.Runtime().deserialize_cuda_engine().create_execution_context()
    context.set_tensor_address = addresses.__setitem__
    context.execute_async_v3.side_effect = lambda stream: cudart.cudaMemcpyAsync(
        *(addresses["depth"], addresses["smooth"], inputs["smooth"].nbytes),
        *(cudart.cudaMemcpyKind.cudaMemcpyDeviceToDevice, stream),
    )
    runner = EngineRunner(trt, b"", inputs, 1)
    for offset in range(3):
        expected = inputs["smooth"] + offset
        np.testing.assert_array_equal(runner.run_network(inputs | {"smooth": expected}), expected)
    assert context.execute_async_v3.call_count == 2  # the warm-up and the capture
    runner.close()


def open_warm_pipeline():
    pipeline = open_pipeline()
    assert [process_frame(pipeline).is_on_gpu for _ in range(2)] == [False, True]
    return pipeline


def test_frame_is_one_graph_with_one_upload_and_downloads_only_what_is_read(gpu):
    pipeline = open_warm_pipeline()
    gpu.copies.clear()
    replay_count, result = gpu.replays, process_frame(pipeline)
    assert gpu.replays == replay_count + 1
    assert [direction for direction, _ in gpu.copies] == ["HostToDevice", "DeviceToHost"]
    assert gpu.copies[1][1] == 8  # the status
    gpu.copies.clear()
    cloud, sparse_cloud = result.cloud(), result.cloud(2)
    assert result.depth is result.depth
    assert result.rgb is RGB
    expected_sizes = [array.nbytes for array in (cloud, sparse_cloud, result.depth)]
    assert [size for _, size in gpu.copies] == expected_sizes
    assert sparse_cloud.tobytes() == cloud[::2, ::2].tobytes()


def test_results_outlive_later_frames_and_the_pipeline(gpu):
    pipeline, seeds = open_warm_pipeline(), range(2 * MAX_PINNED_COUNT)
    expected = []
    for seed in seeds:
        result = process_frame(pipeline, seed=seed)
        expected.append((result.depth.copy(), result.confidence.copy(), result.cloud().tobytes()))
    views = [process_frame(pipeline, seed=seed).depth[5:] for seed in seeds]
    results = [process_frame(pipeline, seed=seed) for seed in seeds]
    pipeline.close()
    for result, view, (depth, confidence, cloud) in zip(results, views, expected, strict=True):
        np.testing.assert_array_equal(view, depth[5:])
        np.testing.assert_array_equal(result.depth, depth)
        np.testing.assert_array_equal(result.confidence, confidence)
        assert result.cloud().tobytes() == cloud
    del result, results, view, views
    assert not gpu.memory


def test_host_serves_frames_while_kernels_compile(gpu):
    pipeline = open_pipeline(offline=False, allow_fallback=False)
    gpu.compile_gate.clear()
    assert not any(process_frame(pipeline).is_on_gpu for _ in range(4))
    gpu.compile_gate.set()
    deadline = time.monotonic() + 60
    while not process_frame(pipeline).is_on_gpu:
        assert time.monotonic() < deadline


def test_host_takes_over_with_a_warning_without_a_compiler(monkeypatch, gpu, caplog):
    failure = MagicMock(side_effect=BackendError("No module named 'numba_cuda'"))
    monkeypatch.setattr("dmsr_ros.pipeline.device.stages.compile_kernels", failure)
    pipeline = open_pipeline()
    first, *others = (process_frame(pipeline) for _ in range(4))
    for result in others:
        assert (result.is_on_gpu, result.fallback) == (False, "")
        np.testing.assert_array_equal(result.depth, first.depth)
    assert caplog.text.count("No module named 'numba_cuda'") == failure.call_count == 1


@pytest.mark.parametrize(
    ("kernel", "stage"),
    [
        ("_remap_pixel", "guide"),
        ("_gather_wide", "input wide"),
        ("_refine_sample", "postprocessed"),
        ("hold_sample", "postprocessed"),
        ("_draw_pixel_margin", "reprojected"),
        ("fill_cloud_point", "cloud"),
    ],
)
def test_host_takes_over_from_a_faulty_kernel(gpu, caplog, kernel, stage):
    gpu.run_kernel = lambda *launch: launch[0].__name__ == kernel or HOST.launch_kernel(*launch)
    *_, result = process_stream(open_pipeline(), RIGS["decimated"])
    assert (result.is_on_gpu, result.fallback) == (False, "")
    assert f"the GPU's {stage}" in caplog.text


def test_invalid_network_output_is_reported_and_does_not_disable_the_kernels(gpu):
    pipeline, gpu.gain = open_warm_pipeline(), np.nan
    with pytest.raises(BackendError, match="non-finite"):
        process_frame(pipeline)
    gpu.gain = 1
    assert process_frame(pipeline).is_on_gpu


def test_graph_follows_changes_of_rig_colour_and_settings(gpu):
    pipeline, rig = open_warm_pipeline(), RIGS["aligned"]
    assert [process_frame(pipeline, rig).is_on_gpu for _ in range(2)] == [False, True]
    assert not pipeline.process(make_depth(rig, 0), None, rig).is_on_gpu
    lenient = process_frame(pipeline, rig)
    pipeline.reconfigure(replace(pipeline.settings, min_output_confidence=0.95))
    on_host, strict = (process_frame(pipeline, rig) for _ in range(2))
    assert [result.is_on_gpu for result in (lenient, on_host, strict)] == [True, False, True]
    assert np.isnan(strict.depth).sum() > np.isnan(lenient.depth).sum()
    assert strict.confidence[np.isfinite(strict.depth)].min() >= 0.95


def test_launch_passes_grid_and_parameters_to_the_driver(gpu):
    driver = sys.modules["cuda.bindings"].driver = MagicMock()
    for function in driver.cuModuleLoadData, driver.cuModuleGetFunction, driver.cuLaunchKernel:
        function.return_value = 0, "handle"
    image, stream = DeviceArray(4096, (5, 33), np.dtype(np.uint32)), Stream()
    launch = Launch(fill_pixel, image.shape, (image, np.uint32(9)))
    task = bind_launch(launch, compiler.Cubin("fill", [8] * 11 + [4], b""), stream)
    task()
    _, *configuration, address, _ = driver.cuLaunchKernel.call_args.args
    assert configuration == [2, 2, 1, 32, 4, 1, 0, stream.handle]
    *pointers, last = (ctypes.c_void_p * 12).from_address(address)
    values = [ctypes.c_int64.from_address(pointer).value for pointer in pointers]
    assert values == [5, 33, 0, 0, 165, 4, 4096, 5, 33, 132, 4]
    assert ctypes.c_uint32.from_address(last).value == 9


@needs_compiler
@pytest.mark.parametrize("capability", [(8, 7), (8, 9)], ids=["orin", "desktop"])
def test_every_kernel_compiles_for_cuda(gpu, capability):
    pipeline = open_pipeline()
    for rig in RIGS["aligned"], RIGS["aligned"], RIGS["decimated"], RIGS["decimated"]:
        process_frame(pipeline, rig)
    assert len({launch.kernel for launch in gpu.launches}) >= 28
    cubins = compiler.compile_kernels([each.get_signature() for each in gpu.launches], capability)
    for launch, cubin in zip(gpu.launches, cubins, strict=True):
        assert cubin.image.startswith(b"\x7fELF")
        assert launch.kernel.__name__ in cubin.entry_name
        assert len(launch.list_parameters(cubin)) == len(cubin.parameter_sizes)


@needs_compiler
def test_cubins_are_cached_and_damaged_ones_recompiled(tmp_path):
    image = DeviceArray(256, (4, 4), np.dtype(np.uint32))
    launch = Launch(fill_pixel, image.shape, (image, np.uint32(1)))
    with patch.object(compiler.subprocess, "run", wraps=compiler.subprocess.run) as run:
        first, second = (compiler.compile_kernels([launch.get_signature()], (8, 7)) for _ in "ab")
        assert (second, run.call_count) == (first, 1)
        (path,) = tmp_path.rglob("*.cubin")
        path.write_bytes(path.read_bytes()[:-9])
        assert compiler.compile_kernels([launch.get_signature()], (8, 7)) == first
        assert run.call_count == 2
    with pytest.raises(BackendError, match="calling convention"):
        launch._replace(arguments=(image, 1)).list_parameters(first[0])
