"""Extrinsics and odometry from TF and CameraInfo."""

import cv2
import numpy as np
import pytest
from recordings import PERIOD_NS, START_NS, make_camera_info, make_image, make_tf_message
from scenes import make_registered_rig

from dmsr_ros.geometry.rig import Pose
from dmsr_ros.settings import Settings
from dmsr_ros.transport.frame_assembler import FrameAssembler
from dmsr_ros.transport.statistics import FrameStatistics
from dmsr_ros.transport.tf_buffer import TfBuffer
from dmsr_ros.utils.errors import InputError

DEPTH, COLOUR = np.ones((24, 32), np.uint16), np.ones((96, 128), np.uint16)
IDENTITY = 0, 0, 0, 1


class TfRig:
    def __init__(self, frames=("tof", "cam"), info_frames=None, baselines=(0, 0), **settings):
        self.assembler, self.frames = (
            FrameAssembler(Settings(**settings), "/d", "/c", FrameStatistics().record_drop),
            frames,
        )
        self.tf_buffer, rig = self.assembler.rig_tracker.tf_buffer, make_registered_rig()
        for role, frame, x in zip(("depth", "rgb"), info_frames or frames, baselines, strict=True):
            message = make_camera_info(getattr(rig, role), frame=frame)
            message.p[3] = -message.p[0] * x
            self.assembler.add_message(f"{role}_info", message, 0)

    def add_pan(self, frame, degrees):
        half = np.radians(degrees) / 2
        link = ("cam", "tof", (0.05, 0, 0), (0, np.sin(half), 0, np.cos(half)))
        self.tf_buffer.add_message(make_tf_message(link, stamp=START_NS + round(frame * PERIOD_NS)))

    def send_images(self, frame):
        """Return the frames that are released immediately."""
        stamp = START_NS + frame * PERIOD_NS
        self.assembler.add_message(
            "rgb", make_image(COLOUR, "16UC1", stamp, self.frames[1]), frame * PERIOD_NS
        )
        return self.assembler.add_message(
            "depth", make_image(DEPTH, "16UC1", stamp, self.frames[0]), frame * PERIOD_NS
        )

    def resolve_rig(self, frame=0):
        (released,) = self.send_images(frame) or self.assembler.poll_frames((frame + 1) * PERIOD_NS)
        return released.view


def get_pan_degrees(view):
    return np.degrees(np.arcsin(view.rig.depth_to_rgb.rotation[2]))


def test_pan_is_interpolated_to_each_stamp():
    sensor = TfRig()
    for frame in range(0, 13, 3):  # slower than the camera
        sensor.add_pan(frame, 2 * frame)
    assert [get_pan_degrees(sensor.resolve_rig(frame)) for frame in range(13)] == pytest.approx(
        range(0, 26, 2)
    )


def test_a_frame_waits_for_the_transform_of_its_stamp():
    sensor = TfRig()
    sensor.add_pan(-2, 0)
    sensor.add_pan(-1, 0)
    assert sensor.send_images(0) == []
    sensor.add_pan(0, 20)
    assert get_pan_degrees(sensor.assembler.poll_frames(1)[0].view) == pytest.approx(20)


@pytest.mark.parametrize(
    ("last", "frame", "is_known"), [(9, 2, False), (10, 20, True), (10, 40, False)]
)
def test_stale_moving_link_is_not_extrapolated(last, frame, is_known):
    sensor = TfRig()
    for time, degrees in ((-1, 0), (0, 10), (1, last)):
        sensor.add_pan(time, degrees)
    view = sensor.resolve_rig(frame)
    assert view.frame_id == ("cam" if is_known else "tof")
    assert ("'tof' moves" in view.without_colour) != is_known


def test_rigid_link_on_tf_never_expires_and_keeps_one_rig():
    sensor, rng, rigs = TfRig(), np.random.default_rng(0), set()
    for frame in range(20):
        sensor.add_pan(frame, 5 + rng.normal(0, 1e-4))
        rigs.add(sensor.send_images(frame)[0].view.rig)
    assert rigs == {sensor.resolve_rig(1000).rig}


@pytest.mark.parametrize("frames", [("", ""), ("tof", ""), ("", "cam"), ("/", " ")])
def test_empty_frame_ids_do_not_imply_registration(frames):
    view = TfRig(frames).resolve_rig()
    assert "frame_id" in view.without_colour
    assert view.rig.rgb.size == (64, 48)


@pytest.mark.parametrize("frames", [("", ""), ("/tof", "/cam")])
def test_frame_ids_with_a_slash_or_only_in_the_camera_info(frames):
    sensor = TfRig(frames, ("tof", "/cam"))
    sensor.add_pan(0, 0)
    view = sensor.resolve_rig()
    assert (view.frame_id, view.rig.depth_to_rgb.translation) == ("cam", (0.05, 0, 0))


@pytest.mark.parametrize(
    ("translation", "rotation", "cause"),
    [
        ((50, 0, 0), IDENTITY, "in metres"),
        ((0, 0, 0), (-0.5, 0.5, -0.5, 0.5), "optical frames"),
        ((0, 0, 0), (0, 0, 0, 0), "not valid"),
        ((np.nan, 0, 0), IDENTITY, "not valid"),
    ],
)
def test_implausible_transform_costs_only_the_colour(translation, rotation, cause):
    sensor = TfRig()
    sensor.tf_buffer.add_message(make_tf_message(("cam", "tof", translation, rotation)))
    view = sensor.resolve_rig()
    assert view.frame_id == "tof"
    assert cause in view.without_colour


@pytest.mark.parametrize(
    ("frames", "baselines", "links", "pose", "offset"),
    [
        (("a", "a"), (0, 0.05), [], -0.05, -0.05),
        (("a", "a"), (0.05, 0), [], 0.05, 0),
        (("a", "a"), (0.05, 0.05), [], 0, -0.05),
        (("tof", "a"), (0, 0.05), [("a", "tof", 0.02)], -0.03, -0.05),
        # The second camera has a frame of its own, so its baseline is in TF already.
        (("a", "b"), (0, 0.05), [("a", "b", 0.05)], -0.05, 0),
        (("b", "b"), (0, 0.05), [("a", "b", 0.05)], 0, 0),
        (("tof", "right"), (0, 0.05), [("right", "tof", 0.02)], 0.02, 0),
    ],
)
def test_stereo_baseline_is_applied_once(frames, baselines, links, pose, offset):
    sensor = TfRig(frames, baselines=baselines)
    sensor.tf_buffer.add_message(
        make_tf_message(*((a, b, (x, 0, 0), IDENTITY) for a, b, x in links)), static=True
    )
    view = sensor.resolve_rig()
    assert view.rig.depth_to_rgb.translation == pytest.approx((pose, 0, 0))
    assert (view.camera_pose or Pose()).translation == pytest.approx((-offset, 0, 0))


@pytest.mark.parametrize("order", [1, -1])
def test_deepest_namespace_takes_precedence(order):
    sensor = TfRig()
    for rank, x in ((0, -0.05), (1, 0.05))[::order]:
        sensor.tf_buffer.add_message(
            make_tf_message(("cam", "tof", (x, 0, 0), IDENTITY)), static=True, rank=rank
        )
    assert sensor.resolve_rig().rig.depth_to_rgb.translation == (0.05, 0, 0)


def make_odometry(seconds, parent="odom", noise=0.0):
    """A robot that goes 1 m/s along x, and turns 0.5 rad/s about z."""
    rotation = (0, 0, np.sin(seconds / 4), np.cos(seconds / 4))
    link = (parent, "base", (seconds + noise, 0, 0), rotation)
    return make_tf_message(link, stamp=START_NS + round(seconds * 1e9))


def make_robot_rig(**settings):
    sensor = TfRig(**settings)
    links = ("base", "tof", (0, 0, 0.3), IDENTITY), ("tof", "cam", (0.05, 0, 0), IDENTITY)
    sensor.tf_buffer.add_message(make_tf_message(*links), static=True)
    return sensor


@pytest.mark.parametrize(("last", "is_known"), [(0.4, True), (0.26, True), (0.18, False)])
@pytest.mark.parametrize("parent", ["odom", "robot1/odom_combined", "world"])
def test_odometry_is_interpolated_or_briefly_extrapolated(last, is_known, parent):
    sensor = make_robot_rig()
    for seconds in np.arange(0, last + 0.01, 0.02):
        sensor.tf_buffer.add_message(make_odometry(seconds + 0.007, parent))
        if parent != "world":
            jump = ("map", parent, (100 * seconds, 0, 0), IDENTITY)
            sensor.tf_buffer.add_message(
                make_tf_message(jump, stamp=START_NS + round(seconds * 1e9))
            )
    (frame,) = sensor.send_images(9)
    pose = frame.timing["pose"]
    assert (pose is not None) == is_known
    if is_known:
        assert pose.translation == pytest.approx((0.3, 0, 0.3), abs=1e-6)
        assert pose.rotation[3] == pytest.approx(np.sin(0.15), abs=1e-6)


def test_odometry_extrapolation_does_not_amplify_noise():
    sensor = make_robot_rig()
    for index in range(250):
        sensor.tf_buffer.add_message(make_odometry(index / 1000, noise=0.001 * (-1) ** index))
    assert sensor.send_images(9)[0].timing["pose"].translation[0] == pytest.approx(0.3, abs=0.004)


@pytest.mark.parametrize(
    ("parent", "x", "static", "is_known"),
    [
        ("odom", 0, False, True),
        ("odom", 0, True, False),
        ("camera_link", 0, False, False),
        ("odom", np.nan, False, False),
    ],
)
def test_standstill_is_odometry_and_rigid_link_is_not(parent, x, static, is_known):
    sensor = make_robot_rig()
    sensor.tf_buffer.add_message(
        make_tf_message((parent, "base", (x, 0, 0), IDENTITY), stamp=START_NS), static=static
    )
    assert (sensor.send_images(0)[0].timing["pose"] is not None) == is_known


@pytest.mark.parametrize(("clock", "offset_s"), [("stamp", 0.004), ("arrival", None)])
def test_rgb_stamp_is_given_only_on_the_depth_clock(clock, offset_s):
    timing = make_robot_rig(sync_offset=0.004, sync_clock=clock).send_images(0)[0].timing
    assert timing["stamp"] == START_NS / 1e9
    assert timing["rgb_stamp"] == (offset_s and pytest.approx(START_NS / 1e9 + offset_s, abs=1e-6))


def add_samples(buffer, milliseconds, parent="odom", child="base", speed=1.0):
    for time in milliseconds:
        values = speed * time / 1000, 0, 0, *IDENTITY
        buffer.add_link(child, parent, values, START_NS + time * 10**6, static=False)


@pytest.mark.parametrize("late_sample", [99, 50, -900])
def test_out_of_order_sample_keeps_the_history(late_sample):
    add_samples(buffer := TfBuffer(), [0, 20, 40, 60, 80, 100, late_sample])
    assert buffer.lookup_odometry("base", START_NS + 21 * 10**6)[0, 3] == pytest.approx(0.021)


@pytest.mark.parametrize("history", [range(0, 5000, 20), [0, 20, 10**7]])
def test_jump_back_in_time_discards_the_old_history(history):
    add_samples(buffer := TfBuffer(), history)
    add_samples(buffer, [30, 50, 70], speed=2)
    for time in 40, 90:
        assert buffer.lookup_odometry("base", START_NS + time * 10**6)[0, 3] == pytest.approx(
            time / 500
        )


def test_moving_link_with_one_sample_does_not_hold_at_other_times():
    buffer = TfBuffer()
    for x in 0.1, 0.2:
        buffer.add_link("head", "base", (x, 0, 0, *IDENTITY), START_NS, static=False)
    assert buffer.lookup_transform("head", "base", START_NS).translation == (0.2, 0, 0)
    with pytest.raises(InputError, match="moves"):
        buffer.lookup_transform("head", "base", START_NS + 10 * PERIOD_NS)


@pytest.mark.parametrize("static", [True, False])
@pytest.mark.parametrize(
    "values", [(0,) * 7, (0, 0, 0, np.nan, 0, 0, 1), (np.inf, 0, 0, *IDENTITY)]
)
def test_invalid_transform_does_not_replace_a_valid_one(static, values):
    buffer = TfBuffer()
    buffer.add_link("tof", "cam", (0.05, 0, 0, *IDENTITY))
    buffer.add_link("tof", "cam", values, START_NS, static)
    assert buffer.lookup_transform("tof", "cam", START_NS).translation == (0.05, 0, 0)


@pytest.mark.parametrize("is_inverted", [False, True])
@pytest.mark.parametrize("parent_frame", ["mount", "odom_camera_link", "visual_odom"])
@pytest.mark.parametrize(
    ("fixed", "setting"), [("odom", ""), ("spot/odom", ""), ("vision", "/vision")]
)
def test_odometry_is_found_in_any_tree(is_inverted, parent_frame, fixed, setting):
    sensor = TfRig(odom_frame=setting)
    links = (
        (parent_frame, "tof", (0, 0, 0.3), IDENTITY),
        ("base", parent_frame, (0, 0, 0), IDENTITY),
    )
    sensor.tf_buffer.add_message(make_tf_message(*links), static=True)
    frames = ("base", fixed) if is_inverted else (fixed, "base")
    add_samples(sensor.tf_buffer, range(0, 400, 20), *frames, speed=-1 if is_inverted else 1)
    add_samples(sensor.tf_buffer, range(0, 400, 20), "map", frames[0], speed=50)
    sensor.send_images(9)
    (frame,) = sensor.assembler.poll_frames(np.inf)
    assert frame.timing["pose"].translation == pytest.approx((0.3, 0, 0.3), abs=1e-6)
    assert {"base", fixed} <= set(sensor.assembler.rig_tracker.get_odometry_frames())


@pytest.mark.parametrize(("baseline", "is_refused"), [(0, True), (-0.052, False)])
def test_zero_baseline_of_an_uncalibrated_kinect_v2_is_refused(baseline, is_refused):
    frames = "kinect2_ir_optical_frame", "kinect2_rgb_optical_frame"
    sensor = TfRig(frames)
    sensor.tf_buffer.add_link(*frames, (baseline, 0, 0, *IDENTITY))
    assert ("baseline is zero" in sensor.resolve_rig().without_colour) == is_refused


R = cv2.Rodrigues(np.radians([0.5, 1.5, 0]))[0]
EYE = np.eye(3)


@pytest.mark.parametrize(
    ("frames", "geometries", "rectifications", "expected", "output_rotation"),
    [
        ("aa", ("rectified", "raw"), (R, R), R.T, EYE),
        ("aa", ("rectified", "raw"), (EYE, R), R.T, EYE),
        ("aa", ("rectified", "raw"), (R, 0 * R), R.T, EYE),
        ("aa", ("raw", "rectified"), (R, R), R, R.T),
        ("aa", ("rectified", "rectified"), (EYE, R), EYE, EYE),
        ("aa", ("raw", "raw"), (R, EYE), EYE, EYE),
        ("ab", ("rectified", "raw"), (R, R.T), R.T, EYE),
        ("ab", ("raw", "rectified"), (R.T, R), R, R.T),
        ("ab", ("rectified", "rectified"), (0 * R, np.nan * R), EYE, EYE),
    ],
)
def test_rectification_rotation_is_applied(
    frames, geometries, rectifications, expected, output_rotation
):
    sensor = TfRig(frames, depth_geometry=geometries[0], rgb_geometry=geometries[1])
    sensor.tf_buffer.add_link("a", "b", (0, 0, 0, *IDENTITY))
    for role, frame, rotation in zip(("depth", "rgb"), frames, rectifications, strict=True):
        message = make_camera_info(getattr(make_registered_rig(), role), frame=frame)
        message.r = rotation.ravel()
        sensor.assembler.add_message(f"{role}_info", message, 0)
    view = sensor.resolve_rig()
    np.testing.assert_allclose(view.rig.depth_to_rgb.matrix[:3, :3], expected, atol=1e-9)
    np.testing.assert_allclose((view.camera_pose or Pose()).matrix[:3, :3], output_rotation)
    assert view.image_frame_id == frames[1]
