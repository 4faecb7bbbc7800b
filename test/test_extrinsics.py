"""The extrinsics from edges, online and over a recording, and from a checkerboard."""

import shlex
from dataclasses import replace
from functools import cache

import cv2
import numpy as np
import pytest
from recordings import START_NS, make_camera_info, make_image, run_dmsr, write_bag
from scenes import add_noise, compute_opencv_rays, downsample_area, make_side_by_side_rig
from scipy.spatial.transform import Rotation

from dmsr_ros import Pipeline, files
from dmsr_ros.evaluation.alignment import ExtrinsicCalibrator
from dmsr_ros.evaluation.inputs import EvaluationInput
from dmsr_ros.geometry.calibration import read_rig, write_rig
from dmsr_ros.geometry.camera import Camera
from dmsr_ros.geometry.depth_frame import DepthFrame
from dmsr_ros.geometry.rig import Pose, Rig
from dmsr_ros.pipeline import extrinsic_refinement
from dmsr_ros.pipeline.extrinsic_refinement import refine_extrinsics
from dmsr_ros.pipeline.temporal_filter import apply_temporal_filter
from dmsr_ros.pipeline.views import compute_views
from dmsr_ros.settings import Settings

COLOUR = Camera(480, 360, 400, 400, 239.5, 179.5)
RIG = Rig(Camera(160, 120, 120, 120, 79.5, 59.5), COLOUR, Pose(translation=(-0.05, 0, 0)))
PERIOD_S = 1 / 15


def make_transform(degrees=(0, 0, 0), translation=(0, 0, 0)):
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = cv2.Rodrigues(np.radians(degrees))[0], translation
    return matrix


def miscalibrate_rig(degrees=(0, 0, 0), translation=(0, 0, 0)):
    matrix = make_transform(degrees, translation) @ RIG.depth_to_rgb.matrix
    return replace(RIG, depth_to_rgb=Pose.from_matrix(matrix))


def get_error_deg(matrix):
    return np.degrees(np.linalg.norm(cv2.Rodrigues(matrix[:3, :3].astype(float))[0]))


def render_cards(camera, to_world):
    """Return the depth and colour of rectangles from 0.7 to 2.6 m, before a wall."""
    rng, origin = np.random.default_rng(1), to_world[:3, 3]
    rays = (compute_opencv_rays(camera) @ to_world[:3, :3].T).astype(np.float32)
    depth, rgb = (3.5 - origin[2]) / rays[..., 2], np.full(rays.shape, 40, np.uint8)
    for z in np.geomspace(2.6, 0.7, 14):
        distance = np.float32(z - origin[2]) / rays[..., 2]
        centre, angle = rng.uniform(-1, 1, 2) * (0.5, 0.35), rng.uniform(0, 3)
        x, y = ((origin[i] + distance * rays[..., i]) / z - centre[i] for i in (0, 1))
        mask = np.abs(x * np.cos(angle) + y * np.sin(angle)) < rng.uniform(0.04, 0.1)
        mask &= np.abs(y * np.cos(angle) - x * np.sin(angle)) < rng.uniform(0.04, 0.1)
        depth[mask], rgb[mask] = distance[mask], rng.integers(90, 256, 3)
    return depth, rgb


@cache
def render_frame(depth_yaw_deg=0.0, colour_rotation_deg=(0, 0, 0)):
    """Return ToF depth, whose flying pixels weigh each surface by its return, and colour."""
    fine = render_cards(RIG.depth.resized(480, 360), make_transform((0, depth_yaw_deg, 0)))[0]
    pose = make_transform(colour_rotation_deg) @ np.linalg.inv(RIG.depth_to_rgb.matrix)
    rgb = cv2.GaussianBlur(render_cards(COLOUR, pose)[1], (3, 3), 0.7)
    return downsample_area(fine**-1, 3) / downsample_area(fine**-2, 3), rgb


def make_turning_inputs(rig, stamp_error_s=0.0):
    """Yield a camera that weaves at up to 0.8 rad/s, with colour 20 ms after depth."""
    for index in range(8):
        stamp = index * PERIOD_S
        yaw, colour_yaw = (8 * np.sin(6 * time) for time in (stamp, stamp + 0.02))
        depth, rgb = render_frame(yaw, (0, colour_yaw, 0))
        pose, rgb_stamp = (
            Pose.from_matrix(make_transform((0, yaw, 0))),
            stamp + 0.02 + stamp_error_s,
        )
        yield EvaluationInput(
            add_noise(depth, index), rgb, rig, Settings(), None, stamp, rgb_stamp, pose
        )


def fill_calibrator(inputs):
    calibrator = ExtrinsicCalibrator()
    for each in inputs:
        calibrator.add_frame(each)
    return calibrator


def refine_stream(rig, stamps, get_rgb=lambda index: render_frame()[1]):
    """Return the state after each frame of a stationary camera."""
    views, frame, states = compute_views(rig, 0), None, [None]
    for index, stamp in enumerate(stamps):
        measured = DepthFrame(add_noise(render_frame()[0], index))
        frame = apply_temporal_filter(measured, rig, stamp, None, frame)
        cropped = frame.crop_to_views(views)
        states.append(refine_extrinsics(cropped, get_rgb(index), views, stamp, states[-1]))
    return states[1:]


@pytest.mark.parametrize("mrad", [(0, 0), (0, 8), (0, -19), (11, 0), (-6, 14)])
def test_single_frame_corrects_guide_rotation_only(mrad):
    rig = miscalibrate_rig(np.degrees([*mrad, 0]) / 1000)
    (state,) = refine_stream(rig, [None])
    np.testing.assert_allclose(-1000 * state.guide_rotation[:2], mrad, atol=1.5)
    assert get_error_deg(state.guide_extrinsics) < 0.12
    assert state.correction_deg == 0
    assert state.misaligned_mask is None


@pytest.mark.parametrize("degrees", [(0, 0, 2), (0, 1, 0), (-3, 4, 2)])
def test_stream_masks_edges_until_it_corrects_rotation(degrees):
    states = refine_stream(miscalibrate_rig(degrees), PERIOD_S * np.arange(10))
    for state in states[1:5]:
        assert state.correction_deg == 0
        assert 0.05 < state.misaligned_mask.mean() < 0.9
    assert states[-1].misaligned_mask is None
    assert states[-1].correction_deg == pytest.approx(np.linalg.norm(degrees), abs=0.15)
    assert get_error_deg(states[-1].views.pose) < 0.15


def test_stream_keeps_correct_calibration():
    for state in refine_stream(RIG, PERIOD_S * np.arange(10)):
        assert state.correction_deg < 0.1
        assert state.misaligned_mask is None


@pytest.mark.parametrize("kind", ["noise", "black", "mirrored"])
def test_stream_ignores_unrelated_colour(kind):
    noise = np.random.default_rng(0).integers(0, 256, (360, 480, 3), np.uint8)
    rgb = {"noise": noise, "black": 0 * noise, "mirrored": render_frame()[1][:, ::-1]}[kind]
    for state in refine_stream(RIG, PERIOD_S * np.arange(10), lambda index: rgb):
        assert state.correction_deg == 0


def test_correction_survives_gap_but_not_new_calibration():
    last = refine_stream(miscalibrate_rig((0, 0, 2)), [*PERIOD_S * np.arange(8), 9.0])[-1]
    assert last.correction_deg == pytest.approx(2, abs=0.15)
    views, frame = compute_views(RIG, 0), replace(last.frame, rig=RIG)
    assert refine_extrinsics(frame, None, views, None, last).correction_deg == 0


def test_stream_follows_knocked_camera():
    images = render_frame()[1], render_frame(0.0, (0, 0, 3))[1]
    states = refine_stream(RIG, PERIOD_S * np.arange(45), lambda index: images[index >= 20])
    assert states[19].correction_deg < 0.1
    assert states[-1].correction_deg == pytest.approx(3, abs=0.15)


def test_moving_stream_searches_rarely_until_a_search_finds_an_offset(monkeypatch):
    views, frame, state, searched = compute_views(RIG, 0), None, None, []
    search = extrinsic_refinement.search_locally
    monkeypatch.setattr(
        extrinsic_refinement,
        "search_locally",
        lambda *arguments: searched.append(frame.count) or search(*arguments),
    )
    for count in range(1, 37):
        yaw_deg = (0.0, 1.0, 2.0, 1.0)[count % 4]
        depth, rgb = render_frame(yaw_deg, (0, yaw_deg + 0.6 * (count > 28), 0))
        frame = apply_temporal_filter(DepthFrame(depth), RIG, count * PERIOD_S, None, frame)
        state = refine_extrinsics(frame.crop_to_views(views), rgb, views, frame.stamp, state)
    assert {count for count in searched if count > 15} == {16, 24, 32, 33, 34, 35, 36}
    assert np.degrees(np.linalg.norm(state.guide_rotation)) == pytest.approx(0.6, abs=0.15)


def test_pipeline_corrects_dense_depth_and_not_obstacles():
    (depth, rgb), rig = render_frame(), miscalibrate_rig((0, 0, 2))
    truth = render_cards(COLOUR, np.linalg.inv(RIG.depth_to_rgb.matrix))[0]
    results = []
    for each, colour in (rig, rgb), (RIG, rgb), (rig, None):
        pipeline = Pipeline(Settings(model="patch"))
        frames = [(add_noise(depth, index), index * PERIOD_S) for index in range(8)]
        results.append([pipeline.process(raw, colour, each, stamp=t) for raw, t in frames][-1])
    corrected, calibrated, uncorrected = (
        np.mean(np.abs(r.depth / truth - 1) > 0.03) for r in results
    )
    assert corrected < 1.3 * calibrated
    assert uncorrected > 2 * calibrated
    assert results[0].extrinsic_correction_deg == pytest.approx(2, abs=0.15)
    np.testing.assert_array_equal(results[0].obstacles(), results[2].obstacles())


@pytest.mark.parametrize("degrees", [(0, 0, 0), (0, 0.7, 0), (0, 0, 2)])
def test_check_tells_late_colour_from_wrong_rotation(degrees):
    check = fill_calibrator(make_turning_inputs(miscalibrate_rig(degrees))).check_alignment()
    assert check["verdict"] == ("misaligned" if any(degrees) else "aligned")
    np.testing.assert_allclose(check["rotation_deg"], np.negative(degrees), atol=0.15)
    assert check["uncertainty_px"] < 4


def test_calibrator_finds_translation_and_time_offset():
    inputs = make_turning_inputs(miscalibrate_rig(translation=(0, 0.02, 0)), stamp_error_s=-0.015)
    correction = fill_calibrator(inputs).estimate_correction()[0].correction
    np.testing.assert_allclose(correction, [0, 0, 0, 0, -0.02, 0, 0.015], atol=0.003)


def write_recording(path, depth, rgb):
    records = [
        ("/tof/camera_info", START_NS, make_camera_info(RIG.depth)),
        ("/cam/camera_info", START_NS, make_camera_info(COLOUR)),
    ]
    for index in range(4):
        stamp = START_NS + index * 66_000_000
        records.append(("/tof/image", stamp, make_image(add_noise(depth, index), "32FC1", stamp)))
        records.append(("/cam/image", stamp, make_image(rgb, "rgb8", stamp)))
    for topic, _, message in records:
        message.header.frame_id = topic.split("/")[1]
    return write_bag(path, records)


def test_targetless_command_writes_calibration_and_publisher(tmp_path, capsys):
    bag, output = write_recording(tmp_path / "bag", *render_frame()), tmp_path / "out"
    write_rig(tmp_path / "given", miscalibrate_rig((-3, 4, 2)))
    assert (
        run_dmsr("calibrate", bag, output, "--targetless", "--calibration", tmp_path / "given") == 0
    )
    extrinsics = read_rig(output).depth_to_rgb.matrix
    assert get_error_deg(extrinsics) < 0.15
    assert files.read_rgb(output / "before_after.png").shape == (360, 960, 3)
    words = shlex.split(capsys.readouterr().out.splitlines()[-1])
    flags = dict(zip(words[4::2], words[5::2], strict=True))
    rotation = Rotation.from_quat([float(flags[f"--q{axis}"]) for axis in "xyzw"]).as_matrix()
    assert (flags["--frame-id"], flags["--child-frame-id"]) == ("tof", "cam")
    np.testing.assert_allclose(rotation, extrinsics[:3, :3].T, atol=1e-5)
    np.testing.assert_allclose([float(flags[f"--{a}"]) for a in "xyz"], (0.05, 0, 0), atol=1e-4)
    assert (
        run_dmsr("calibrate", bag, output, "--targetless", "--calibration", tmp_path / "given") == 1
    )


@pytest.mark.parametrize(
    ("kind", "cause"), [("wall", "too few edges"), ("dark", "0 of 4 frames"), ("bars", "uncertain")]
)
def test_targetless_command_refuses_undetermined_data(tmp_path, capsys, kind, cause):
    depth, rgb = render_frame()
    if kind == "bars":  # edges along the horizon say nothing of the yaw
        rows = (np.indices((360, 480))[0] - 179.5) / 400, (np.indices((120, 160))[0] - 59.5) / 120
        is_bar = [np.abs(each) < 0.025 for each in rows]
        rgb, depth = np.dstack([40 + 150 * is_bar[0]] * 3).astype(np.uint8), 3.0 - is_bar[1]
    bag = write_recording(
        tmp_path / "bag", depth**0 if kind == "wall" else depth, rgb * (kind != "dark")
    )
    write_rig(tmp_path / "given", RIG)
    options = "--targetless", "--calibration", tmp_path / "given"
    assert run_dmsr("calibrate", bag, tmp_path / "out", *options) == 1
    assert cause in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bag", "given"]


def write_board_views(directory, rig, poses):
    """Render an 8x5 board of 5 cm squares at each pose of its centre in the colour frame."""
    to_depth = np.linalg.inv(rig.depth_to_rgb.matrix)
    for name, camera, transform, scale in (
        ("intensity", rig.depth, to_depth, 4),
        ("rgb", rig.rgb, np.eye(4), 2),
    ):
        (directory / name).mkdir(parents=True)
        rays = compute_opencv_rays(camera.resized(scale * camera.width, scale * camera.height))
        rays = rays[..., :2].astype(np.float32)
        for index, pose in enumerate(poses):
            homography = np.linalg.inv((transform @ pose)[:3, [0, 1, 3]] * (0.05, 0.05, 1))
            x, y = cv2.split(
                np.floor(cv2.perspectiveTransform(rays, homography) + np.float32((3.5, 2)))
            )
            is_black = (x >= -1) & (x < 8) & (y >= -1) & (y < 5) & ((x + y) % 2 == 0)
            pixels = add_noise(downsample_area(np.where(is_black, 25, 220), scale), index, 0.01)
            levels = (
                (9 * pixels).astype(np.uint16) if name == "intensity" else pixels.astype(np.uint8)
            )
            cv2.imwrite(str(directory / name / f"{index}.png"), levels)


@pytest.mark.parametrize("roll", [0, 90])
def test_board_command_recovers_rig(tmp_path, roll):
    rig, rng = make_side_by_side_rig(roll), np.random.default_rng(roll)
    centres = rng.uniform([-0.12, -0.08, 0.55], [0.14, 0.08, 0.8], (12, 3))
    poses = [make_transform(rng.uniform(-31, 31, 3), centre) for centre in centres]
    for x, y in (-1, -1), (-1, 1), (1, -1), (1, 1):  # corners that only the depth camera sees
        corner = make_transform((15 * y, -15 * x, 0), (0.29 * x, 0.23 * y, 0.7))
        poses.append(rig.depth_to_rgb.matrix @ corner)
        poses.append(make_transform((-10 * y, 10 * x, 0), (0.15 * x, 0.14 * y, 0.75)))
    write_board_views(tmp_path / "views", rig, poses)
    options = "--board", "8x5", "--square", 0.05
    assert run_dmsr("calibrate", tmp_path / "views", tmp_path / "rig", *options) == 0
    found = read_rig(tmp_path / "rig")
    error = np.linalg.inv(rig.depth_to_rgb.matrix) @ found.depth_to_rgb.matrix
    assert np.linalg.norm(error[:3, 3]) <= 0.002
    assert get_error_deg(error) <= 0.2
    assert np.percentile(np.hypot(*(found.depth.rays - rig.depth.rays)), 90) < 0.01


@pytest.mark.parametrize("tilt_deg", [0, 12])
def test_board_command_refuses_central_views(tmp_path, capsys, tilt_deg):
    rng = np.random.default_rng(0)
    centres = rng.uniform([-0.08, -0.08, 0.9], [0.08, 0.08, 1.1], (8, 3))
    poses = [make_transform(tilt_deg * rng.uniform(-1, 1, 3), centre) for centre in centres]
    write_board_views(tmp_path / "views", make_side_by_side_rig(), poses)
    options = "--board", "8x5", "--square", 0.05
    assert run_dmsr("calibrate", tmp_path / "views", tmp_path / "rig", *options) == 1
    assert "cover the corners" in capsys.readouterr().err
    assert not (tmp_path / "rig").exists()
