import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from scenes import (
    WALL_DEPTH_M,
    add_noise,
    assert_card_recovered,
    compute_opencv_rays,
    make_card_frame,
    make_grey_image,
    make_registered_rig,
    make_side_by_side_rig,
)

from dmsr_ros import Pipeline, files
from dmsr_ros.geometry.calibration import read_rig
from dmsr_ros.geometry.camera import Camera
from dmsr_ros.geometry.rig import Pose, Rig
from dmsr_ros.inference.cpu import OnnxRuntimeBackend, OpenVinoBackend
from dmsr_ros.inference.method import InterpolationMethod
from dmsr_ros.pipeline import prediction
from dmsr_ros.settings import Settings
from dmsr_ros.utils.errors import InputError
from dmsr_ros.utils.threads import start_task

CPU_BACKENDS = OnnxRuntimeBackend, OpenVinoBackend
FLAT, RGB = np.full((24, 32), 2000, np.uint16), make_grey_image(96, 128)


@pytest.fixture(scope="module")
def pipeline():
    return Pipeline(Settings(backend="cpu"))


@pytest.mark.parametrize("roll", [0, 90, 37, 180])
@pytest.mark.parametrize("samples", [1, 3])
def test_card_is_recovered_at_any_roll(pipeline, roll, samples):
    rig = make_side_by_side_rig(roll)
    raw, rgb, truth = make_card_frame(rig, samples)
    depth = pipeline.process(raw, rgb, rig).depth
    assert_card_recovered(depth, truth)
    # The wall just left of the card is hidden from the ToF camera, which sits to the right.
    left = np.flatnonzero(truth[240] < 1)[0]
    assert np.isnan(depth[200:280, left - 22 : left - 6]).all()


def test_azure_kinect_output_agrees_with_measurements(pipeline, data):
    directory = data / "real_tof" / "azure_kinect"
    rig, raw = read_rig(directory), files.read_raw_depth(directory / "depth.png")
    depth = pipeline.process(raw, files.read_rgb(directory / "rgb.jpg"), rig).depth
    points = np.vstack([rig.depth.rays[:, raw > 0], np.ones((raw > 0).sum())]) * raw[raw > 0] / 1000
    points = rig.depth_to_rgb.matrix[:3, :3] @ points + rig.depth_to_rgb.matrix[:3, 3:]
    u, v = np.rint(rig.rgb.project_points(points))
    inside = (u >= 0) & (u < 1280) & (v >= 0) & (v < 720)
    error = depth[v[inside].astype(int), u[inside].astype(int)] - points[2, inside]
    agrees = np.abs(error) <= 0.02
    assert agrees.mean() >= 0.93
    assert abs(error[agrees].mean()) <= 0.001


@pytest.mark.parametrize("has_colour", [True, False])
def test_obstacles_include_thin_pole_and_points_outside_colour_view(pipeline, has_colour):
    rig = make_side_by_side_rig()
    raw = np.full((172, 224), WALL_DEPTH_M)
    raw[:, 120], raw[80:90, 2:5] = 1.2, 0.6
    result = pipeline.process(
        add_noise(raw), make_grey_image(480, 640) if has_colour else None, rig
    )
    obstacles = result.obstacles()
    assert obstacles.nbytes < 400_000
    assert np.isfinite(obstacles).all()
    pose = rig.depth_to_rgb.matrix
    measured = (compute_opencv_rays(rig.depth) * raw[..., None]) @ pose[:3, :3].T + pose[:3, 3]
    for point in (*measured[::10, 120], measured[85, 3]):
        assert np.linalg.norm(obstacles - point, axis=1).min() < 0.04


def test_slanted_floor_is_reprojected_without_cracks(pipeline):
    rig = make_side_by_side_rig()
    pose, normal = rig.depth_to_rgb.matrix, np.array([0, 1, 0.55])
    raw = (0.6 - normal @ pose[:3, 3]) / (compute_opencv_rays(rig.depth) @ pose[:3, :3].T @ normal)
    truth = 0.6 / (compute_opencv_rays(rig.rgb) @ normal)
    depth = pipeline.process(raw.astype(np.float32), make_grey_image(480, 640), rig).depth
    assert np.isfinite(depth).all()
    assert np.abs(depth / truth - 1).max() < 0.02


@pytest.mark.parametrize("seed", range(8))
def test_card_is_recovered_at_any_subpixel_offset(pipeline, seed):
    rig, shifts = (
        make_side_by_side_rig(seed % 2 * 90),
        np.random.default_rng([1, seed]).uniform(-3, 3, 4),
    )
    depth = replace(rig.depth, cx=112 + shifts[0], cy=85 + shifts[1])
    rig = replace(rig, depth=depth, rgb=replace(rig.rgb, cx=320 + shifts[2], cy=240 + shifts[3]))
    raw, rgb, truth = make_card_frame(rig)
    assert_card_recovered(pipeline.process(raw, rgb, rig).depth, truth)


def test_same_pose_with_other_intrinsics_is_registered(pipeline):
    colour = make_registered_rig().rgb
    narrow = Camera(32, 24, 50, 50, 15.5, 11.5)
    depth = pipeline.process(FLAT, RGB, Rig(narrow, colour, Pose())).depth
    assert np.isnan(depth[:, :25]).all()
    np.testing.assert_allclose(depth[35:65, 40:85], 2, rtol=0.005)


@pytest.mark.parametrize("width", [64, 20])
def test_output_can_be_smaller_than_inputs(width):
    result = Pipeline(Settings(output_width=width)).process(FLAT, RGB, make_registered_rig())
    assert result.camera == make_registered_rig().rgb.resized(width, width * 3 // 4)
    np.testing.assert_allclose(result.depth, np.full((width * 3 // 4, width), 2), rtol=0.005)


def test_image_size_must_match_calibration(pipeline):
    with pytest.raises(ValueError, match=r"depth image is 32x10 .* 32x24"):
        pipeline.process(FLAT[:10], RGB, make_registered_rig())
    with pytest.raises(ValueError, match="colour image"):
        pipeline.process(FLAT, RGB[:10], make_registered_rig())


@pytest.mark.parametrize("fault", [lambda *_: np.full((1, 1, 96, 128), np.nan), lambda *_: 1 / 0])
def test_failing_backend_falls_back_and_recovers(pipeline, monkeypatch, fault):
    with monkeypatch.context() as patch:
        for backend in CPU_BACKENDS:
            patch.setattr(backend, "_execute_graph", fault)
        result = pipeline.process(FLAT, RGB, make_registered_rig())
        with pytest.raises(ValueError, match="allow_fallback"):
            Pipeline(Settings(backend="cpu", allow_fallback=False)).process(
                FLAT, RGB, make_registered_rig()
            )
    assert "backend cpu" in result.fallback
    np.testing.assert_allclose(result.depth, 2, rtol=0.005)
    assert pipeline.process(FLAT, RGB, make_registered_rig()).fallback == ""


def test_failed_model_load_is_retried(monkeypatch):
    monkeypatch.setattr(prediction, "RETRY_INTERVAL_S", 0)
    with monkeypatch.context() as patch:
        for backend in CPU_BACKENDS:
            patch.setattr(backend, "__init__", lambda *_: 1 / 0)
        pipeline = Pipeline(Settings(backend="cpu"))
        assert "ZeroDivisionError" in pipeline.process(FLAT, RGB, make_registered_rig()).fallback
    assert pipeline.process(FLAT, RGB, make_registered_rig()).fallback == ""


def test_rectified_outputs_match_pinhole():
    rig = make_side_by_side_rig()
    rig = replace(rig, rgb=replace(rig.rgb, cx=200.0, distortion=(-0.3, 0.05, 0, 0, 0)))
    pinhole = replace(rig, rgb=replace(rig.rgb, distortion=()))
    (raw, rgb, _), (_, ideal, truth) = make_card_frame(rig), make_card_frame(pinhole)
    result = Pipeline(Settings(backend="cpu", rectify=True)).process(raw, rgb, rig)
    assert result.camera == pinhole.rgb
    assert (np.abs(rgb.astype(int) - ideal).max(2) > 70).mean() > 0.003
    assert (np.abs(result.rgb.astype(int) - ideal).max(2) > 70).mean() < 0.0005
    assert (np.abs(result.depth - truth)[truth < 1] <= 0.02).mean() >= 0.98


@pytest.mark.parametrize("unit", [np.uint16(9000), np.float32(0.01)])
def test_amplitude_of_any_unit_replaces_colour(pipeline, unit):
    amplitude = np.full(FLAT.shape, unit)
    amplitude[:, 16:] *= 4
    result = pipeline.process(FLAT, None, make_registered_rig(), amplitude=amplitude)
    assert result.rgb[48, [10, 118]].tolist() == [[100] * 3, [155] * 3]
    np.testing.assert_allclose(result.depth, 2, rtol=0.002)
    preprocessed = pipeline.sense(FLAT, make_registered_rig())
    np.testing.assert_array_equal(
        pipeline.upsample(preprocessed, None, amplitude=amplitude).rgb, result.rgb
    )
    with pytest.raises(InputError, match="the amplitude image is 16x24"):
        pipeline.process(FLAT, None, make_registered_rig(), amplitude=amplitude[:, :16])
    with pytest.raises(InputError, match="the amplitude image is 16x24"):
        pipeline.upsample(preprocessed, None, amplitude=amplitude[:, :16])


def test_failed_reconfigure_changes_nothing():
    pipeline = Pipeline(Settings(model="nearest"))
    with pytest.raises(ValueError, match="neither a file"):
        pipeline.reconfigure(Settings(model="missing.onnx", max_depth=1))
    np.testing.assert_array_equal(pipeline.process(FLAT, RGB, make_registered_rig()).depth, 2)
    pipeline.reconfigure(Settings(model="nearest", max_depth=1))
    assert np.isnan(pipeline.process(FLAT, RGB, make_registered_rig()).depth).all()


@pytest.mark.parametrize("roll", [0, 90])
def test_thread_count_changes_no_output(monkeypatch, roll):
    rig, outputs = make_side_by_side_rig(roll), []
    pipeline, (raw, rgb, _) = Pipeline(Settings(model="patch")), make_card_frame(rig)
    for threads in 1, 3:
        monkeypatch.setattr("cv2.getNumThreads", lambda threads=threads: threads)
        result = pipeline.process(raw, rgb, rig)
        outputs.append([each.tobytes() for each in (result.cloud(), result.obstacles())])
    assert outputs[0] == outputs[1]


def test_obstacles_are_prefetched_only_while_read(monkeypatch):
    rig, calls = make_side_by_side_rig(), []
    pipeline, (raw, rgb, _) = Pipeline(Settings(model="patch")), make_card_frame(rig)
    expected = Pipeline(Settings(model="patch")).sense(raw, rig).obstacles()
    monkeypatch.setattr(
        "dmsr_ros.pipeline.pipeline.start_task", lambda t: calls.append(t) or start_task(t)
    )
    counts = []
    for is_read in False, True, True, False, False:
        result = pipeline.process(raw, rgb, rig)
        counts.append(len(calls))
        if is_read:
            result.obstacles()[:] = 0
            np.testing.assert_array_equal(result.obstacles(), expected)
    assert counts == [0, 0, 1, 2, 2]


@pytest.mark.parametrize(
    "corrupt", [np.float32, lambda x: x[..., 0], lambda x: x[..., [0, 1, 2, 0]]]
)
def test_non_rgb8_colour_is_refused(corrupt):
    rig = make_side_by_side_rig()
    raw, rgb, _ = make_card_frame(rig)
    with pytest.raises(InputError, match="must be uint8 RGB"):
        Pipeline(Settings(model="patch")).process(raw, corrupt(rgb), rig)


def test_frames_are_processed_while_new_model_loads(monkeypatch):
    pipeline, open_method = Pipeline(Settings(model="nearest")), prediction.open_method
    is_loading, may_finish, closing_threads = threading.Event(), threading.Event(), []

    def open_slowly(*arguments):
        is_loading.set()
        assert may_finish.wait(60)
        return open_method(*arguments)

    monkeypatch.setattr(prediction, "open_method", open_slowly)
    monkeypatch.setattr(
        InterpolationMethod, "close", lambda _: closing_threads.append(threading.current_thread())
    )
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(pipeline.reconfigure, Settings(model="patch"))
        assert is_loading.wait(60)
        result = pipeline.process(FLAT, RGB, make_registered_rig())
        assert (result.weights, result.fallback) == ("", "")
        assert len(result.obstacles())
        may_finish.set()
        future.result()
    assert not closing_threads
    assert pipeline.process(FLAT, RGB, make_registered_rig()).weights.endswith(".npz")
    assert closing_threads == [threading.current_thread()]


def test_changed_depth_offset_applies_fully_to_next_frame():
    pipeline, rig = Pipeline(Settings(model="patch")), make_registered_rig()
    frames = [add_noise(FLAT / 1000, seed) for seed in range(7)]
    for index, frame in enumerate(frames[:-1]):
        pipeline.process(frame, RGB, rig, stamp=index / 30)
    pipeline.reconfigure(Settings(model="patch", depth_offset=0.01))  # within the filter's gate
    result = pipeline.process(frames[-1], RGB, rig, stamp=0.2)
    assert result.depth.mean() == pytest.approx(2.01, abs=0.001)
    assert result.obstacles()[:, 2].mean() == pytest.approx(2.01, abs=0.002)


def test_changed_calibration_discards_state():
    rig = make_side_by_side_rig()
    pipeline, (raw, rgb, _) = Pipeline(Settings(model="patch")), make_card_frame(rig)
    for index in range(6):
        pipeline.process(raw, rgb, make_side_by_side_rig(roll=1), stamp=index / 30)
    expected = Pipeline(Settings(model="patch")).process(raw, rgb, rig, stamp=0.2)
    result = pipeline.process(raw, rgb, rig, stamp=0.2)
    np.testing.assert_array_equal(result.depth, expected.depth)
    np.testing.assert_array_equal(result.obstacles(), expected.obstacles())
