"""A PointCloud2 as the depth input, and cameras without colour."""

import math
import zlib
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import zstandard
from recordings import (
    PERIOD_NS,
    START_NS,
    compute_cloud_fields,
    make_camera_info,
    make_cloud,
    make_image,
    make_tf_message,
    run_convert,
    write_bag,
)
from scenes import make_box_scene, make_card_frame, make_side_by_side_rig

from dmsr_ros import Pipeline
from dmsr_ros.geometry.camera import Camera
from dmsr_ros.geometry.rig import Pose
from dmsr_ros.settings import Settings
from dmsr_ros.transport.frame_assembler import FrameAssembler
from dmsr_ros.transport.images import decode_depth, decode_rgb
from dmsr_ros.transport.statistics import FrameStatistics
from dmsr_ros.utils.errors import InputError

PINHOLE = Camera(80, 60, 70, 71, 40, 30)
BARREL = replace(PINHOLE, cx=41.3, distortion=(-0.2, 0.05, 0.002, -0.001, 0))
FISHEYE = replace(PINHOLE, fx=42, fy=42, distortion=(0.03, -0.01, 0, 0), fisheye=True)
RATIONAL = replace(PINHOLE, fx=56, fy=56, distortion=(0.6, 0.02, 1e-4, 1e-4, 0, 0.95, 0.15, 0.004))
DEPTH = make_box_scene(60, 80)[0]
DEPTH[np.random.default_rng(0).random(DEPTH.shape) < 0.2] = np.nan
X_FORWARD = Pose((0, 0, 1, -1, 0, 0, 0, -1, 0))
ROBOT_POSE = Pose(tuple(cv2.Rodrigues(np.array([-1.5, 1.1, -1.0]))[0].ravel()), (0.2, 0.1, 0.5))
FAST_OPTIONS = ("--model", "bicubic", "-p", "threads:=1")


class CloudFeed:
    def __init__(self, expected=(), **settings):
        self.statistics, self.settings, self.time = FrameStatistics(), Settings(**settings), 0
        self.assembler = FrameAssembler(
            self.settings, "/d", "/c", self.statistics.record_drop, expected=expected
        )

    def send_depth(self, message, **others):
        """The frame, or None if it is dropped."""
        self.time += PERIOD_NS
        frames = []
        for role, each in (*others.items(), ("depth", message)):
            each.header.stamp.sec, each.header.stamp.nanosec = divmod(self.time, 10**9)
            frames += self.assembler.add_message(role, each, self.time)
        self.was_immediate = bool(frames)
        return next(iter(frames + self.assembler.poll_frames(math.inf)), None)

    def assert_recovered(self, message, camera, depth=DEPTH, axes=None, pixels=0.01, metres=1e-5):
        frame = self.send_depth(message)
        assert frame, self.statistics.describe_drops()
        actual = frame.decode_images(self.settings).depth
        np.testing.assert_allclose(np.nan_to_num(actual), np.nan_to_num(depth), atol=metres)
        assert np.abs(frame.view.rig.depth.rays - camera.rays).max() * camera.fx < pixels
        assert (frame.view.camera_pose is None) == (axes is None)
        if axes:
            np.testing.assert_allclose(frame.view.camera_pose.matrix, axes.matrix, atol=metres)
        return frame


def flatten_fields(fields, keep=slice(None)):
    return {name: values.ravel()[keep][None] for name, values in fields.items()}


@pytest.mark.parametrize("camera", [PINHOLE, BARREL, FISHEYE, RATIONAL])
@pytest.mark.parametrize("axes", [None, X_FORWARD, Pose((-1, 0, 0, 0, -1, 0, 0, 0, 1)), ROBOT_POSE])
def test_lens_and_axes_are_fitted_to_the_points(camera, axes):
    message = make_cloud(compute_cloud_fields(DEPTH, camera, axes))
    CloudFeed().assert_recovered(message, camera, axes=axes, pixels=0.05, metres=2e-4)


@pytest.mark.parametrize(("kind", "padding"), [("<f4", 3), (">f4", 0), ("<f8", 0), (">f8", 5)])
@pytest.mark.parametrize("hole", [np.nan, 0, np.inf])
def test_every_byte_layout_is_read(kind, padding, hole):
    fields = {
        name: np.nan_to_num(v, nan=hole) for name, v in compute_cloud_fields(DEPTH, BARREL).items()
    }
    message = make_cloud(fields, kind=kind, padding=padding)
    CloudFeed().assert_recovered(message, BARREL, np.nan_to_num(DEPTH, nan=hole))


def test_integer_millimetres_with_outliers():
    fields = {
        name: np.nan_to_num(1000 * v).round()
        for name, v in compute_cloud_fields(DEPTH, BARREL).items()
    }
    fields["x"][::7, ::5] *= -3
    CloudFeed().assert_recovered(make_cloud(fields, kind="<i2"), BARREL, pixels=0.05, metres=6e-4)


def test_transformed_holes_are_not_obstacles_at_the_lens():
    depth = np.nan_to_num(DEPTH, nan=2)
    depth[::7, ::5] = 0
    message = make_cloud(compute_cloud_fields(depth, BARREL, ROBOT_POSE))
    frame = CloudFeed().assert_recovered(message, BARREL, depth, ROBOT_POSE, metres=2e-4)
    np.testing.assert_array_equal(np.isnan(frame.view.layout.read_depth(message)), depth == 0)


def test_mirrored_cloud_is_reordered_with_its_fields():
    fields = {name: values[:, ::-1] for name, values in compute_cloud_fields(DEPTH, BARREL).items()}
    ramp = np.indices(DEPTH.shape)[1]
    frame = CloudFeed().assert_recovered(make_cloud(fields | {"intensity": ramp[:, ::-1]}), BARREL)
    np.testing.assert_array_equal(frame.decode_amplitude(), ramp)


def test_one_row_cloud_gets_its_size_from_settings_info_or_rays():
    message = make_cloud(flatten_fields(compute_cloud_fields(DEPTH, BARREL)))
    CloudFeed().assert_recovered(message, BARREL)
    CloudFeed().assert_recovered(replace(message, width=1, height=DEPTH.size, row_step=12), BARREL)
    CloudFeed(depth_width=80).assert_recovered(message, BARREL)
    assert (
        CloudFeed().send_depth(message, depth_info=make_camera_info(BARREL)).view.rig.depth
        == BARREL
    )
    assert (
        CloudFeed()
        .send_depth(message, depth_info=make_camera_info(BARREL.resized(5472, 3648)))
        .view.rig.depth.width
        == 80
    )
    feed = CloudFeed()
    assert not feed.send_depth(
        make_cloud(flatten_fields(compute_cloud_fields(DEPTH, BARREL), slice(4799)))
    )
    assert "set depth_width" in feed.statistics.describe_drops()


def test_one_row_cloud_without_invalid_points():
    feed, fields = CloudFeed(depth_width=80, depth_height=60), compute_cloud_fields(DEPTH, PINHOLE)
    middle = np.pad(DEPTH[20:50, 5:30], ((20, 10), (5, 50)), constant_values=np.nan)
    full = np.nan_to_num(DEPTH, nan=2)
    for depth in middle, DEPTH, full, DEPTH * np.nan:
        message = make_cloud(
            flatten_fields(compute_cloud_fields(depth, PINHOLE), np.isfinite(depth).ravel())
        )
        feed.assert_recovered(message, PINHOLE, depth)
    feed = CloudFeed(depth_width=80)
    assert not feed.send_depth(make_cloud(flatten_fields(fields, np.isfinite(DEPTH).ravel())))
    assert "set depth_height" in feed.statistics.describe_drops()


def test_lens_is_refitted_only_when_its_error_grows():
    feed = CloudFeed()
    cameras = {
        feed.send_depth(make_cloud(compute_cloud_fields(DEPTH * far, BARREL))).view.rig.depth
        for far in (1, 2, np.nan)
    }
    assert len(cameras) == 1
    feed.assert_recovered(make_cloud(compute_cloud_fields(DEPTH, FISHEYE)), FISHEYE)


@pytest.mark.parametrize(("prior", "is_used"), [(BARREL, True), (PINHOLE, False)])
def test_camera_info_is_used_only_if_the_points_confirm_it(prior, is_used):
    feed = CloudFeed()
    feed.assembler.add_message("depth_info", make_camera_info(prior), 0)
    frame = feed.assert_recovered(make_cloud(compute_cloud_fields(DEPTH, BARREL)), BARREL)
    assert (frame.view.rig.depth == prior) == is_used


def make_lidar_cloud():
    up, around = np.meshgrid(np.linspace(0.3, -0.3, 60), np.linspace(3, -3, 80), indexing="ij")
    return make_cloud({"x": np.cos(around) * DEPTH, "y": np.sin(around) * DEPTH, "z": up * DEPTH})


VALID_CLOUD = make_cloud(compute_cloud_fields(DEPTH, BARREL))


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (make_lidar_cloud(), "not the pixels of one 80x60 camera"),
        (replace(VALID_CLOUD, width=50, height=96), "check depth_width"),
        (make_cloud(dict.fromkeys("xyz", np.ones((60, 80)))), "not the pixels"),
        (make_cloud(compute_cloud_fields(DEPTH * np.nan, BARREL)), "0 measured points"),
        (replace(VALID_CLOUD, data=VALID_CLOUD.data[:999]), "has 999 bytes"),
        (replace(VALID_CLOUD, width=2**31), "its size needs"),
        (replace(VALID_CLOUD, point_step=8), "beyond its point_step"),
        (replace(VALID_CLOUD, fields=VALID_CLOUD.fields[:2]), "no numeric field z, only: x, y"),
    ],
)
def test_invalid_cloud_is_dropped_with_its_cause(message, cause):
    feed = CloudFeed()
    assert not feed.send_depth(message)
    assert feed.statistics.drops == {"bad_cloud": 1}
    assert cause in feed.statistics.describe_drops()
    assert any(feed.send_depth(make_cloud(compute_cloud_fields(DEPTH, BARREL))) for _ in range(20))


def test_confidence_may_be_a_field():
    feed = CloudFeed(min_confidence=0.5)
    frame = feed.send_depth(
        make_cloud(compute_cloud_fields(DEPTH, BARREL) | {"conf": np.isfinite(DEPTH)})
    )
    np.testing.assert_array_equal(frame.decode_images(feed.settings).confidence, np.isfinite(DEPTH))


def read_points(message):
    return message.data.view(np.float32).reshape(-1, message.point_step // 4)[:, :3]


@pytest.mark.parametrize("axes", [Pose(), X_FORWARD])
def test_cloud_and_image_give_the_same_result(tmp_path, axes):
    whole = make_side_by_side_rig()
    rig = replace(whole, depth=whole.depth.resized(112, 86), rgb=whole.rgb.resized(320, 240))
    raw, rgb, _ = make_card_frame(rig)
    depth, results = raw / np.float32(1000), []

    def make_transform(pose):
        rotation_vector = cv2.Rodrigues(pose[:3, :3])[0].ravel()
        angle = np.linalg.norm(rotation_vector)
        quaternion = (*(rotation_vector / angle * np.sin(angle / 2)), np.cos(angle / 2))
        return make_tf_message(("cam", "tof", pose[:3, 3], quaternion))

    for name, messages in {
        "image": {
            "/tof/image": make_image(depth, "32FC1", START_NS, "tof"),
            "/tof/camera_info": make_camera_info(rig.depth, START_NS, "tof"),
            "/tf_static": make_transform(rig.depth_to_rgb.matrix),
        },
        "cloud": {
            "/tof/points": make_cloud(
                compute_cloud_fields(depth, rig.depth, axes), START_NS, "tof"
            ),
            "/tf_static": make_transform(rig.depth_to_rgb.matrix @ axes.matrix.T),
        },
    }.items():
        messages["/cam/image"] = make_image(rgb, "rgb8", START_NS, "cam")
        messages["/cam/camera_info"] = make_camera_info(rig.rgb, START_NS, "cam")
        records = [(topic, START_NS, message) for topic, message in messages.items()]
        (tmp_path / name).mkdir()
        result = run_convert(write_bag(tmp_path / name / "in", records), "-p", "threads:=1")
        results.append({topic: actual[0][1] for topic, actual in result.items()})
    for topic, read in ("/upsampled/image", decode_depth), ("/upsampled/obstacles", read_points):
        np.testing.assert_allclose(read(results[1][topic]), read(results[0][topic]), atol=1e-3)
        assert results[1][topic].header.frame_id == "cam"


@pytest.mark.parametrize("output_frame", ["", "optical"])
def test_non_optical_frame_is_kept_for_clouds_only(tmp_path, output_frame):
    fields = compute_cloud_fields(np.full(DEPTH.shape, 2.0), BARREL, X_FORWARD)
    source = write_bag(
        tmp_path / "in", [("/points", START_NS, make_cloud(fields, START_NS, "link"))]
    )
    result = run_convert(source, *FAST_OPTIONS, "-p", f"output_frame:={output_frame}")
    for name in "obstacles", "points":
        ((_, message),) = result[f"/upsampled/{name}"]
        assert message.header.frame_id == (output_frame or "link")
        assert np.nanmedian(read_points(message), 0)[2 if output_frame else 0] == pytest.approx(2)
    for name in "image", "rgb", "camera_info":
        assert result[f"/upsampled/{name}"][0][1].header.frame_id == (
            output_frame or "link_optical"
        )


AMPLITUDE = cv2.cvtColor(make_box_scene(60, 80)[1], cv2.COLOR_RGB2GRAY).astype(np.uint16) * 9


@pytest.mark.parametrize("guide", ["topic", "field", None])
def test_a_bag_without_colour_converts_with_no_notice(tmp_path, capsys, caplog, guide):
    records = []
    for stamp in START_NS, START_NS + PERIOD_NS:
        if guide == "field":
            fields = compute_cloud_fields(DEPTH, PINHOLE) | {"intensity": AMPLITUDE}
            records.append(("/tof/points", stamp, make_cloud(fields, stamp)))
        else:
            records.append(("/tof/depth", stamp, make_image(DEPTH, "32FC1", stamp)))
            records.append(("/tof/camera_info", stamp, make_camera_info(PINHOLE, stamp)))
        if guide == "topic":
            records.append(("/tof/ir", stamp + 9, make_image(AMPLITUDE, "mono16", stamp)))
    result = run_convert(
        write_bag(tmp_path / "in", records), *FAST_OPTIONS, "-p", "output_width:=240"
    )
    assert [decode_depth(m).shape for _, m in result["/upsampled/image"]] == [(180, 240)] * 2
    assert [decode_rgb(m).std() > 10 for _, m in result["/upsampled/rgb"]] == [bool(guide)] * 2
    (output,) = capsys.readouterr().out.splitlines()
    assert ("2 frames, from /tof/" in output, "/tof/ir" in output) == (True, guide == "topic")
    assert not caplog.text


def test_colour_and_amplitude_are_reported_missing_only_once_expected():
    pipeline, depth = Pipeline(Settings(model="bicubic")), make_image(DEPTH, "32FC1")

    def get_notices(feed, **others):
        frame = feed.send_depth(
            make_image(DEPTH, "32FC1"), depth_info=make_camera_info(PINHOLE), **others
        )
        return " ".join(frame.run_pipeline(pipeline).notices.values())

    feed = CloudFeed()
    assert (get_notices(feed), feed.was_immediate) == ("", True)
    assert (get_notices(feed, amplitude=make_image(AMPLITUDE, "mono16")), feed.was_immediate) == (
        "",
        True,
    )
    assert "without amplitude: no amplitude image" in get_notices(feed)
    assert "amplitude image is 80x30" in get_notices(
        feed, amplitude=make_image(AMPLITUDE[::2], "mono16")
    )
    colour = {
        "rgb": make_image(make_box_scene(60, 80)[1], "rgb8"),
        "rgb_info": make_camera_info(PINHOLE),
    }
    assert get_notices(feed, amplitude=make_image(AMPLITUDE, "mono16"), **colour) == ""
    assert "serving without colour" in get_notices(feed)
    assert "serving without colour" in get_notices(CloudFeed(expected=["rgb"]))
    feed = CloudFeed(output_width=4000)
    assert not feed.send_depth(depth, depth_info=make_camera_info(PINHOLE))
    assert "output_width is 4000" in feed.statistics.describe_drops()


@pytest.mark.parametrize("is_one_row", [False, True])
@pytest.mark.parametrize("axes", [None, X_FORWARD])
@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("flips", [(), (0,), (1,), (0, 1)])
def test_every_memory_order_gives_an_upright_image(is_one_row, axes, transpose, flips):
    def reorder(values):
        return np.flip(values, flips).T if transpose else np.flip(values, flips)

    fields = {
        name: reorder(values) for name, values in compute_cloud_fields(DEPTH, BARREL, axes).items()
    }
    message = make_cloud(flatten_fields(fields) if is_one_row else fields, frame="tof_optical")
    feed = CloudFeed()
    if is_one_row and axes:
        feed.assembler.add_message("depth_info", make_camera_info(BARREL), 0)
    feed.assert_recovered(message, BARREL, axes=axes)
    frame = feed.send_depth(message, amplitude=make_image(reorder(AMPLITUDE), "mono16"))
    np.testing.assert_array_equal(frame.decode_amplitude(), AMPLITUDE)


def test_shuffled_cloud_is_projected_through_its_camera_info():
    feed, order = CloudFeed(), np.random.default_rng(0).permutation(DEPTH.size)
    feed.assembler.add_message("depth_info", make_camera_info(BARREL), 0)
    feed.assert_recovered(
        make_cloud(flatten_fields(compute_cloud_fields(DEPTH, BARREL), order)), BARREL
    )


@pytest.mark.parametrize(("side", "valid_side"), [(3, 3), (4, 4), (4, 2), (8, 8), (8, 4)])
@pytest.mark.parametrize("axes", [None, X_FORWARD])
def test_multizone_sensor_keeps_its_obstacle(side, valid_side, axes):
    camera = Camera(side, side, 1.2 * side, 1.2 * side, (side - 1) / 2, (side - 1) / 2)
    depth = np.full((side, side), np.nan)
    depth[:valid_side, :valid_side], depth[:2, :2] = 1.5, 0.5
    frame = CloudFeed().assert_recovered(
        make_cloud(compute_cloud_fields(depth, camera, axes)), camera, depth, axes
    )
    processed = frame.run_pipeline(Pipeline(Settings(model="nearest")))
    assert np.count_nonzero(np.abs(processed.preprocessed.obstacles()[:, 2] - 0.5) < 0.01) == 4
    assert processed.result.depth.shape == (2 * side, 2 * side)


@pytest.mark.parametrize(
    ("name", "compress"), [("zstd", zstandard.compress), ("zlib", zlib.compress)]
)
def test_compressed_cloud_is_decoded_or_dropped_with_its_format(name, compress):
    def make_compressed(data, codec=name):
        fields = vars(make_cloud(compute_cloud_fields(DEPTH, BARREL))) | {
            "compressed_data": data,
            "format": codec,
        }
        return SimpleNamespace(**{key: value for key, value in fields.items() if key != "data"})

    data, feed = compress(VALID_CLOUD.data.tobytes()), CloudFeed()
    feed.assert_recovered(make_compressed(data), BARREL)
    assert not feed.send_depth(make_compressed(data[:500]))
    assert not feed.send_depth(make_compressed(b"DRACO" + data, "draco"))
    assert feed.statistics.drops == {"bad_cloud": 2}
    assert "draco cloud" in feed.statistics.describe_drops()


@pytest.mark.parametrize("size", [(5472, 3648), (16384, 4096), (2**31, 2**31), (1, 1)])
def test_depth_camera_info_of_any_size_costs_only_its_frame(size):
    feed, pipeline = CloudFeed(), Pipeline(Settings(model="nearest"))
    message = make_camera_info(PINHOLE.resized(*np.minimum(size, (16384, 4096)).tolist()))
    message.width, message.height = size
    if frame := feed.send_depth(make_image(DEPTH, "32FC1"), depth_info=message):
        with pytest.raises(ValueError, match="80x60 but its calibration"):
            frame.run_pipeline(pipeline)
    frame = feed.send_depth(make_image(DEPTH, "32FC1"), depth_info=make_camera_info(PINHOLE))
    assert len(frame.run_pipeline(pipeline).preprocessed.obstacles())


@pytest.mark.parametrize("kind", ["raw", "jpeg", "absent"])
def test_oversized_colour_camera_info_does_not_size_the_output(kind):
    messages = {
        "depth_info": make_camera_info(PINHOLE),
        "rgb_info": make_camera_info(PINHOLE.resized(4056, 3040)),
    }
    if kind != "absent":
        messages["rgb"] = make_image(rgb := make_box_scene(60, 80)[1], "rgb8")
    if kind == "jpeg":
        data = cv2.imencode(".jpg", rgb)[1]
        messages["rgb"] = SimpleNamespace(header=messages["rgb"].header, format="jpeg", data=data)
    view = CloudFeed().send_depth(make_image(DEPTH, "32FC1"), **messages).view
    assert view.rig.rgb.size == (160, 120)
    assert "4056x3040" in view.without_colour


@pytest.mark.parametrize("pixels", [AMPLITUDE, AMPLITUDE[::2], np.dstack([AMPLITUDE] * 3)])
def test_amplitude_reaches_sense_beside_colour_unless_it_is_bad(pixels, monkeypatch):
    pipeline, received = Pipeline(Settings(model="nearest")), []
    sense = pipeline.sense
    monkeypatch.setattr(
        pipeline,
        "sense",
        lambda *args, **kw: received.append(kw["amplitude"]) or sense(*args, **kw),
    )
    amplitude = SimpleNamespace(
        header=make_camera_info(PINHOLE).header, format="png", data=cv2.imencode(".png", pixels)[1]
    )
    others = {
        "depth_info": make_camera_info(PINHOLE),
        "rgb_info": make_camera_info(PINHOLE),
        "amplitude": amplitude,
    }
    frame = CloudFeed().send_depth(
        make_image(DEPTH, "32FC1"), rgb=make_image(make_box_scene(60, 80)[1], "rgb8"), **others
    )
    processed = frame.run_pipeline(pipeline)
    np.testing.assert_equal(received, [AMPLITUDE if pixels is AMPLITUDE else None])
    assert ("without_amplitude" in processed.notices) == (pixels is not AMPLITUDE)
    assert len(processed.preprocessed.obstacles())


def test_colour_is_decoded_only_for_dense_outputs():
    rgb, info = make_image(make_box_scene(60, 80)[1], "rgb8"), make_camera_info(PINHOLE)
    rgb.step = 3
    frame = CloudFeed().send_depth(
        make_image(DEPTH, "32FC1"), rgb=rgb, depth_info=info, rgb_info=info
    )
    processed = frame.run_pipeline(Pipeline(Settings(model="nearest")))
    assert "without_colour" not in processed.notices
    assert processed.result.depth.shape == DEPTH.shape
    assert "step 3" in processed.notices["without_colour"]


def test_paused_colour_is_not_waited_for_and_resumes_with_the_next_image_or_a_timeout():
    feed, info = CloudFeed(expected=["rgb"]), make_camera_info(PINHOLE)

    def send_frame(*, has_colour, is_needed):
        is_subscribed = feed.assembler.request_colour(feed.time, is_needed=is_needed)
        others = {"rgb": make_image(make_box_scene(60, 80)[1], "rgb8")} if has_colour else {}
        frame = feed.send_depth(
            make_image(DEPTH, "32FC1"), depth_info=info, rgb_info=info, **others
        )
        return is_subscribed, frame.is_colour_paused, feed.was_immediate, bool(frame.unpaired)

    assert send_frame(has_colour=True, is_needed=False) == (True, False, True, False)
    assert send_frame(has_colour=False, is_needed=False) == (False, True, True, False)
    assert send_frame(has_colour=False, is_needed=True) == (True, True, True, False)
    assert send_frame(has_colour=True, is_needed=True) == (True, False, True, False)
    assert send_frame(has_colour=False, is_needed=False) == (False, True, True, False)
    feed.time += 10**9
    assert send_frame(has_colour=False, is_needed=True) == (True, False, False, True)


def test_frozen_depth_is_dropped_and_missing_odometry_is_reported():
    feed, pipeline = CloudFeed(), Pipeline(Settings(model="nearest", odom_frame="odom"))
    depth = np.random.default_rng(0).normal(3000, 10, DEPTH.shape).astype(np.uint16)
    frames = [
        feed.send_depth(make_image(depth, "16UC1"), depth_info=make_camera_info(PINHOLE))
        for _ in range(30)
    ]
    assert "odom_frame 'odom'" in frames[0].run_pipeline(pipeline).notices["no_odometry"]
    with pytest.raises(ValueError) as error:
        for frame in frames[1:]:
            frame.run_pipeline(pipeline)
    assert error.value.cause == "frozen_depth"


@pytest.mark.parametrize("value", [0, np.nan, np.inf, -1, 1e30])
def test_meaningless_amplitude_loses_no_obstacle(value):
    depth, counts = make_box_scene(60, 80)[0], []
    for others in {}, {"amplitude": make_image(np.full(depth.shape, value, np.float32), "32FC1")}:
        frame = CloudFeed().send_depth(
            make_image(depth, "32FC1"), depth_info=make_camera_info(PINHOLE), **others
        )
        processed = frame.run_pipeline(Pipeline(Settings(model="nearest")))
        counts.append(len(processed.preprocessed.obstacles()))
    assert counts[1] >= 0.95 * counts[0] > 0


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_corrupted_messages_raise_nothing_but_input_error():
    rng, pipeline, published = np.random.default_rng(0), Pipeline(Settings(model="nearest")), 0
    extremes = [0, -1, 1e-30, 0.3, 7, 1e30, 1e308, np.nan, np.inf]
    for index in range(200):
        depth_info, rgb_info = make_camera_info(BARREL), make_camera_info(PINHOLE)
        for _ in range(2):
            values = getattr(rng.choice([depth_info, rgb_info]), rng.choice(list("kdrp")))
            values[rng.integers(len(values))] = rng.choice(extremes)
        setattr(
            rgb_info.roi, rng.choice(["x_offset", "width"]), rng.choice([0, 0, 0, 9, 2**32 - 1])
        )
        depth = make_image(DEPTH, "32FC1")
        if index % 4 == 0:
            fields = compute_cloud_fields(DEPTH, PINHOLE)
            fields[rng.choice(list("xyz"))][: rng.integers(70)] = rng.choice(extremes)
            depth = make_cloud(flatten_fields(fields, slice(rng.choice([0, 5, 160, 4000, 4800]))))
        others = {"depth_info": depth_info, "rgb_info": rgb_info}
        others["rgb"] = make_image(np.zeros((60, 80, 3), np.uint8), "rgb8")
        with suppress(InputError):
            if frame := CloudFeed().send_depth(depth, **others):
                published += frame.run_pipeline(pipeline).result.depth.size > 0
    assert 50 < published < 200
