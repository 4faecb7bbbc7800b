"""The real node, in a process of its own, over DDS.

Frames are sent one at a time and waited for, so that nothing here depends on the machine's speed.
"""

import array
import copy
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace

import cv2
import numpy as np
import pytest
from recordings import (
    compute_cloud_fields,
    compute_expected_depth,
    load_tum_records,
    make_cloud,
    run_convert,
    write_bag,
)
from scenes import (
    add_noise,
    assert_card_recovered,
    downsample_area,
    make_box_scene,
    make_card_frame,
    make_registered_rig,
    make_side_by_side_rig,
)

pytest.importorskip("rclpy")

import sensor_msgs.msg
from diagnostic_msgs.msg import DiagnosticStatus
from faults import (
    FAULTY_NODE,
    create_transform_publisher,
    get_value,
    matches_depth,
    set_parameters,
    subscribe_statuses,
)
from geometry_msgs.msg import TransformStamped
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import CameraInfo, CompressedImage, Image

from dmsr_ros import Pipeline
from dmsr_ros.bags.message_types import get_standard_typestore
from dmsr_ros.geometry.calibration import write_rig
from dmsr_ros.geometry.projection import COLOURED_POINT
from dmsr_ros.geometry.rig import Pose, Rig, make_depth_only_rig
from dmsr_ros.models import model_files
from dmsr_ros.node.diagnostics import INPUT_TIMEOUT_S
from dmsr_ros.node.harness import make_camera_messages, run_node_process
from dmsr_ros.settings import Settings
from dmsr_ros.transport.images import decode_depth, decode_rgb
from dmsr_ros.transport.outputs import OBSTACLES, OUTPUT_TYPES
from dmsr_ros.transport.stamps import NS_PER_SECOND, get_stamp_ns
from dmsr_ros.transport.synchronizer import MAX_AUTO_TOLERANCE_NS

pytestmark = pytest.mark.ros
TRUTH, RGB = make_box_scene()
DEPTH = downsample_area(TRUTH, 4)
MESSAGES = make_camera_messages(DEPTH, RGB, make_registered_rig())
MESSAGES["depth"] = MESSAGES.pop("depth")  # last, so that it never waits for the other messages
DEPTH_MESSAGES = {role: MESSAGES[role] for role in ("depth_info", "depth")}
NETWORK_DEPTH, PATCH_DEPTH = (
    compute_expected_depth(DEPTH, RGB, make_registered_rig(), model)
    for model in ("realtime", "patch")
)
UNGUIDED_DEPTH = compute_expected_depth(DEPTH, None, make_registered_rig())
TIMEOUT_S = 30
BEST_EFFORT_QOS = QoSProfile(depth=10, reliability=ReliabilityPolicy.BEST_EFFORT)


class NodeSession:
    def __init__(self, harness, topics):
        self.harness, self.statuses = harness, subscribe_statuses(harness)
        self.received = {topic: {} for topic in topics}
        for topic, store in self.received.items():
            qos = BEST_EFFORT_QOS if topic == OBSTACLES else 10
            harness.subscribe_topic(
                topic, lambda m, store=store: store.update({get_stamp_ns(m): m}), qos
            )
        self.images = self.received["upsampled/image"]

    def wait_for_outputs(self, messages=MESSAGES, expected=None):
        """Send until every output has come, and the image is the expected one."""

        def is_done():
            latest = list(self.images.values())[-1:]
            return all(self.received.values()) and (
                expected is None or matches_depth(latest[0], expected)
            )

        self.images.clear()
        self.harness.publish_until(messages, is_done)

    def process_frame(self, messages=MESSAGES, stamp=None):
        if "rgb" not in messages and stamp is None:  # or the last colour image would serve
            colour_expiry_ns = time.time_ns() + MAX_AUTO_TOLERANCE_NS
            self.wait_until(lambda: time.time_ns() > colour_expiry_ns)
        stamp = self.harness.publish_messages(messages, stamp)
        self.wait_until(lambda: stamp in self.images)
        return self.images[stamp]

    def wait_until(self, condition):
        self.harness.spin_until(time.monotonic() + TIMEOUT_S, condition)
        assert condition()

    def wait_for_status(self, text, messages):
        def find_status():
            return next((status for status in self.statuses if text in str(status)), None)

        self.statuses.clear()
        deadline = time.monotonic() + TIMEOUT_S
        self.harness.publish_until(
            messages, lambda: find_status() or time.monotonic() > deadline, 30
        )
        assert find_status(), self.statuses[-1:]
        return find_status()


@contextmanager
def start_session(
    topics=("upsampled/image",), log=None, python_arguments=("-m", "dmsr_ros.node"), **parameters
):
    """Unless `temporal` is asked for, each frame has one correct output."""
    parameters = {"backend": "cpu", "colour_wait": 0.3, "temporal": False, **parameters}
    parameters.setdefault("adaptive_size", False)
    with run_node_process(parameters, log, python_arguments) as harness:
        yield NodeSession(harness, topics)
    assert harness.process.returncode == 0


@pytest.fixture(scope="module")
def shared_session():
    with start_session(OUTPUT_TYPES) as started:
        yield started


@pytest.fixture
def node(shared_session):
    shared_session.wait_for_outputs(expected=NETWORK_DEPTH)
    return shared_session


def test_outputs_are_mutually_consistent(node):
    stamp = get_stamp_ns(node.process_frame())
    topics = [
        f"upsampled/{name}" for name in ("image", "image_raw", "camera_info", "points", "rgb")
    ]
    node.wait_until(lambda: all(stamp in node.received[topic] for topic in topics))
    image, raw, info, dense, rgb = messages = [node.received[topic][stamp] for topic in topics]
    assert {(m.header.frame_id, m.width, m.height) for m in messages} == {("camera", 128, 96)}
    assert (image.encoding, raw.encoding) == ("32FC1", "16UC1")
    assert matches_depth(image, NETWORK_DEPTH)
    np.testing.assert_array_equal(decode_rgb(rgb), RGB)
    np.testing.assert_array_equal(
        decode_depth(raw), np.rint(1000 * np.nan_to_num(decode_depth(image)))
    )
    assert [(field.name, field.offset) for field in dense.fields] == [
        ("x", 0),
        ("y", 4),
        ("z", 8),
        ("rgb", 12),
    ]
    points = np.frombuffer(dense.data, COLOURED_POINT)
    u, v, w = info.k.reshape(3, 3) @ [points[axis] for axis in "xyz"]
    reprojection_errors = np.abs([u / w, v / w] - np.indices((96, 128))[::-1].reshape(2, -1)).max(0)
    np.testing.assert_array_equal(reprojection_errors < 0.05, np.isfinite(NETWORK_DEPTH).ravel())
    assert decode_rgb(next(iter(node.received["upsampled/preview/compressed"].values()))).shape == (
        240,
        640,
        3,
    )


def test_malformed_frame_is_dropped_and_counted(node):
    malformed = copy.deepcopy(MESSAGES)
    malformed["depth"].step = 3
    stamp = node.harness.publish_messages(malformed)
    node.wait_until(lambda: node.statuses and "step 3" in node.statuses[-1].message)
    assert get_value(node.statuses[-1], "dropped_malformed") == 1
    assert matches_depth(node.process_frame(), NETWORK_DEPTH)
    assert stamp not in node.images


def test_malformed_colour_does_not_drop_depth(node):
    malformed = copy.deepcopy(MESSAGES)
    malformed["rgb"].step = 3
    assert matches_depth(node.process_frame(malformed), UNGUIDED_DEPTH)


def test_colour_dropout_falls_back_and_recovers(node):
    for _ in range(3):
        assert matches_depth(node.process_frame(DEPTH_MESSAGES), UNGUIDED_DEPTH)
    status = node.wait_for_status("serving without colour: no colour image", DEPTH_MESSAGES)
    assert get_value(status, "fallback_frames") >= get_value(status, "frames_without_colour") >= 3
    assert matches_depth(node.process_frame(), NETWORK_DEPTH)
    assert list(node.images) == sorted(node.images)


def test_slow_colour_loses_no_depth(node):
    for _ in range(2):
        assert matches_depth(node.process_frame(), NETWORK_DEPTH)
        assert matches_depth(node.process_frame(DEPTH_MESSAGES), UNGUIDED_DEPTH)


def test_colour_clock_offset_falls_back_and_is_reported(node):
    for _ in range(5):
        node.harness.publish_messages({"rgb": MESSAGES["rgb"]}, time.time_ns() - 60 * NS_PER_SECOND)
        assert matches_depth(node.process_frame(DEPTH_MESSAGES), UNGUIDED_DEPTH)

    def is_reported():
        node.harness.publish_messages({"rgb": MESSAGES["rgb"]}, time.time_ns() - 60 * NS_PER_SECOND)
        return "sync_clock:=arrival" in node.statuses[-1].message

    node.harness.publish_until(DEPTH_MESSAGES, is_reported)


def test_node_resumes_after_bag_loop_and_resolution_change(node):
    node.harness.publish_messages(MESSAGES, 5 * NS_PER_SECOND)
    assert (
        get_stamp_ns(node.process_frame(stamp=5 * NS_PER_SECOND + 33_000_000)) < 6 * NS_PER_SECOND
    )
    truth, rgb = make_box_scene(120, 160)
    larger = make_camera_messages(downsample_area(truth, 4), rgb, make_registered_rig(120, 160))
    node.wait_for_outputs(
        larger,
        compute_expected_depth(downsample_area(truth, 4), rgb, make_registered_rig(120, 160)),
    )


def test_excess_frames_are_skipped_not_queued(node):
    stamps = [node.harness.publish_messages(MESSAGES) for _ in range(300)]
    node.wait_until(lambda: stamps[-1] in node.images)
    assert len(node.images.keys() & set(stamps)) < 300
    assert list(node.images) == sorted(node.images)


def test_missing_extrinsics_do_not_stop_obstacles(node):
    unregistered = copy.deepcopy(MESSAGES)
    unregistered["depth"].header.frame_id = "tof"
    start, clouds = time.time_ns(), node.received["upsampled/obstacles"]
    node.wait_for_status("no transform leads", unregistered)
    node.harness.publish_until(unregistered, lambda: max(clouds) > start)
    assert clouds[max(clouds)].width > 500
    assert {m.header.frame_id for stamp, m in clouds.items() if stamp > start} == {"tof"}


@pytest.mark.parametrize("reading", [0, 65535])
def test_blocked_sensor_is_an_error_and_withholds_empty_obstacles(node, reading):
    blind = make_camera_messages(
        np.full(DEPTH.shape, reading, np.uint16), RGB, make_registered_rig()
    )
    stamps = {get_stamp_ns(node.process_frame(blind)) for _ in range(3)}
    status = node.wait_for_status("the depth camera is blind", blind)
    assert status.level == DiagnosticStatus.ERROR
    assert get_value(status, "obstacles_withheld") > 0
    clouds = node.received["upsampled/obstacles"]
    node.harness.publish_until(MESSAGES, lambda: max(clouds) > max(stamps))
    assert not stamps & clouds.keys()


def test_subscription_follows_compressed_driver_restarting_as_best_effort():
    data = array.array("B", cv2.imencode(".png", RGB[..., ::-1])[1].tobytes())
    colour = {"rgb": CompressedImage(header=MESSAGES["rgb"].header, format="png", data=data)}
    with start_session() as node:
        node.wait_for_outputs(MESSAGES | colour, NETWORK_DEPTH)
        for publisher in node.harness.publishers.values():
            node.harness.node.destroy_publisher(publisher)
        node.harness.publishers.clear()
        node.harness.qos = BEST_EFFORT_QOS
        node.wait_for_outputs(
            make_camera_messages(2 * DEPTH, RGB, make_registered_rig()) | colour,
            compute_expected_depth(2 * DEPTH, RGB, make_registered_rig()),
        )


def test_cloud_input_expects_colour_only_after_receiving_it():
    camera, amplitude = make_registered_rig().depth, np.float32(downsample_area(RGB[..., 1], 4))
    points = {
        "depth": convert_to_rclpy(
            make_cloud(compute_cloud_fields(DEPTH, camera) | {"intensity": amplitude})
        )
    }
    pipeline = Pipeline(Settings(backend="cpu"), offline=True)
    expected = pipeline.process(
        DEPTH, None, make_depth_only_rig(camera, 96), amplitude=amplitude
    ).depth
    with start_session(output_width=96) as node:
        node.wait_for_outputs(points, expected)

        def has_started():  # a slow start warns of depth, and lists other tests' colour topics
            return any(
                get_value(status, "published") and "remap depth/image_raw" not in status.message
                for status in node.statuses
            )

        node.harness.publish_until(points, has_started)
        node.statuses.clear()
        node.harness.publish_until(points, lambda: len(node.statuses) > INPUT_TIMEOUT_S)
        assert not [status for status in node.statuses if "colour" in status.message]
        assert not [status for status in node.statuses if "rgb" in status.message]
        assert get_value(node.statuses[-1], "fallback_frames") == 0
        node.harness.publish_until(
            MESSAGES | points, lambda: get_value(node.statuses[-1], "rgb_rate_hz")
        )
        node.wait_for_status("serving without colour: no colour image", points)


def test_remapped_colour_topic_is_reported_until_it_arrives():
    remap = ("-m", "dmsr_ros.node", "--ros-args", "-r", "rgb/image_raw:=cam")
    with start_session(python_arguments=remap) as node:
        node.wait_for_outputs(
            DEPTH_MESSAGES,
            compute_expected_depth(DEPTH, None, make_depth_only_rig(make_registered_rig().depth)),
        )
        node.wait_for_status("nobody publishes", DEPTH_MESSAGES)
        node.harness.publishers["rgb"] = node.harness.node.create_publisher(Image, "cam", 10)
        # Its calibration was latched long ago, and someone else advertises the topic too.
        latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        node.harness.node.create_publisher(CameraInfo, "rgb/camera_info", 1)
        node.harness.node.create_publisher(CameraInfo, "rgb/camera_info", latched).publish(
            MESSAGES["rgb_info"]
        )
        node.wait_for_outputs({"rgb": MESSAGES["rgb"]} | DEPTH_MESSAGES, NETWORK_DEPTH)


def test_a_malformed_backend_is_announced_and_loses_no_frame(tmp_path):
    (tmp_path / "broken.onnx").write_text("no network")
    with (
        (tmp_path / "log").open("wb") as log,
        start_session(log=log, model=tmp_path / "broken.onnx") as node,
    ):
        node.wait_for_outputs(expected=PATCH_DEPTH)
        assert all(matches_depth(node.process_frame(), PATCH_DEPTH) for _ in range(5))
        node.harness.process.send_signal(signal.SIGTERM)
        node.harness.process.wait()
    assert re.search("fallback to patch: .*broken.onnx is damaged", (tmp_path / "log").read_text())
    assert "Traceback" not in (tmp_path / "log").read_text()


def test_without_fallback_nothing_is_published():
    with start_session(allow_fallback=False, depth_scale=1) as node:
        node.wait_for_outputs(expected=NETWORK_DEPTH)
        start = time.time_ns() + MAX_AUTO_TOLERANCE_NS  # until then, the last colour image serves
        node.wait_for_status("allow_fallback is false", DEPTH_MESSAGES)
        assert max(node.images) < start


@pytest.mark.parametrize("roll", [0, 90])
def test_unregistered_rig_from_calibration_directory(tmp_path, roll):
    rig = make_side_by_side_rig(roll)
    raw, rgb, truth = make_card_frame(rig)
    write_rig(tmp_path, rig)
    messages = {role: make_camera_messages(raw, rgb, rig, role)[role] for role in ("depth", "rgb")}
    with start_session(calibration=tmp_path, allow_fallback=False) as node:
        node.wait_for_outputs(messages)
        image = next(iter(node.images.values()))
    assert image.header.frame_id == "rgb"
    assert_card_recovered(decode_depth(image), truth)


def test_extrinsics_from_tf_static():
    tf2 = pytest.importorskip("tf2_msgs.msg")

    rig = make_side_by_side_rig()
    raw, rgb, truth = make_card_frame(rig)
    messages = {
        role: make_camera_messages(raw, rgb, rig, role.partition("_")[0])[role] for role in MESSAGES
    }
    translated, rotated = (
        TransformStamped(child_frame_id="mount"),
        TransformStamped(child_frame_id="depth"),
    )
    translated.header.frame_id, rotated.header.frame_id = "rgb", "mount"
    t, q = translated.transform.translation, rotated.transform.rotation
    t.x, t.y, t.z = rig.depth_to_rgb.translation
    q.x, q.y = 0.005, -0.01
    with start_session(allow_fallback=False) as node:
        latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        node.harness.node.create_publisher(tf2.TFMessage, "/tf_static", latched).publish(
            tf2.TFMessage(transforms=[translated, rotated])
        )
        node.wait_for_outputs(messages)
        assert_card_recovered(decode_depth(next(iter(node.images.values()))), truth)


def test_namespaced_tf_with_latched_volatile_and_dynamic_links(monkeypatch):
    monkeypatch.setenv("FAULT_FILE", os.devnull)
    wall = make_camera_messages(np.full(DEPTH.shape, 2, np.float32), RGB, make_registered_rig())
    wall["depth"].header.frame_id = "tof"
    with run_node_process({"model": "bicubic"}, python_arguments=FAULTY_NODE) as harness:
        node = NodeSession(harness, ["upsampled/image", "upsampled/obstacles"])
        create_transform_publisher(harness, "tf_static", latched=True)("tof", "head", x=0.02)
        publish_volatile = create_transform_publisher(harness, "tf_static", latched=False)
        publish_dynamic, clouds = (
            create_transform_publisher(harness, "tf", latched=False),
            node.received[OBSTACLES],
        )
        rays = make_registered_rig().depth.rays[0].mean()
        for degrees in (0, 20):
            angle = np.radians(degrees)
            expected = 0.03 + (2 * rays + 0.02) * np.cos(angle) + 2 * np.sin(angle)

            def is_tracked(degrees=degrees, expected=expected):
                publish_volatile("neck", "camera", x=0.03)
                publish_dynamic("head", "neck", stamp := time.time_ns(), degrees=degrees)
                harness.publish_messages(wall, stamp)
                last = clouds and clouds[max(clouds)]
                x = last and np.frombuffer(last.data, np.float32)[::3].mean()
                return last and last.header.frame_id == "camera" and abs(x - expected) < 0.002

            harness.publish_until({}, is_tracked)
            assert is_tracked()


@pytest.mark.parametrize("sync", ["approximate", "exact"])
def test_message_filters_modes(sync):
    pytest.importorskip("message_filters")
    with start_session(sync=sync) as node:
        node.wait_for_outputs(expected=NETWORK_DEPTH)
        assert matches_depth(node.process_frame(DEPTH_MESSAGES), UNGUIDED_DEPTH)


def convert_to_rclpy(message):
    """Return a rosbags message as an rclpy message."""
    kind = message.__msgtype__
    raw = bytes(get_standard_typestore().serialize_cdr(message, kind))
    return deserialize_message(raw, getattr(sensor_msgs.msg, kind.rpartition("/")[2]))


def test_replayed_bag_matches_convert(tmp_path, data):
    records = load_tum_records(data / "tum_fr1_rpy", count=12)
    result = run_convert(write_bag(tmp_path / "in", records), "--outputs", "image")
    expected = {get_stamp_ns(m): decode_depth(m) for _, m in result["/upsampled/image"]}
    colours, depths = (
        [(stamp, convert_to_rclpy(m)) for name, stamp, m in records if name == topic]
        for topic in ("/cam/image", "/tof/image")
    )
    start = {
        "rgb_info": convert_to_rclpy(records[0][2]),
        "depth_info": convert_to_rclpy(records[1][2]),
    }
    start |= {"rgb": colours[0][1], "depth": copy.deepcopy(depths[0][1])}
    with start_session(colour_wait=3) as node:
        node.harness.publish_until(start, lambda: any(m.width == 640 for m in node.images.values()))
        node.harness.publish_messages(
            start, records[0][1] - 2 * NS_PER_SECOND
        )  # time jumps back to the bag's
        start["depth"] = copy.deepcopy(depths[1][1])  # a repeated image would count as frozen
        node.process_frame(start, records[0][1] - NS_PER_SECOND)
        assert not set_parameters(node.harness, temporal=True)
        sent = 0
        for stamp, depth in depths:  # one at a time, so that none is skipped
            while colours and sent < stamp:
                sent = node.harness.publish_messages({"rgb": colours[0][1]}, colours.pop(0)[0])
            node.process_frame({"depth": depth}, stamp)
    assert len(expected) == 12
    assert all(matches_depth(node.images[stamp], depth) for stamp, depth in expected.items())


def test_invalid_parameter_stops_node_with_cause(tmp_path):
    with (
        (tmp_path / "log").open("wb") as log,
        run_node_process({"sync": "closest"}, log) as harness,
    ):
        assert harness.process.wait() == 1
    assert "choose from nearest, approximate, exact" in (tmp_path / "log").read_text()


def test_stale_stamps_are_kept_and_reported(node):
    def is_reported():
        stamps.append(
            node.harness.publish_messages(MESSAGES, time.time_ns() - 3600 * NS_PER_SECOND)
        )
        return any("depth stamps are 3600." in status.message for status in node.statuses)

    stamps = []
    node.harness.publish_until({}, is_reported)
    assert node.images.keys() & set(stamps)


def test_lost_images_are_reported():
    infos = {role: MESSAGES[role] for role in ("depth_info", "rgb_info")}
    with start_session(rgb_reliability="best_effort") as node:

        def is_reported():
            node.harness.publish_messages(infos)
            return any("rgb/image_raw were lost" in status.message for status in node.statuses)

        node.harness.publish_until(MESSAGES, is_reported)
        assert "rmem_max" in node.statuses[-1].message


def test_wrong_depth_unit_is_reported(node):
    start = time.time_ns()
    node.wait_for_status(
        "set depth_scale", make_camera_messages(1000 * DEPTH, RGB, make_registered_rig())
    )
    assert node.statuses[-1].level != DiagnosticStatus.OK
    assert max(node.images) < start


def test_parameters_change_at_runtime(node):
    assert not set_parameters(node.harness, model="patch", cloud_stride=2)
    node.wait_for_outputs(expected=PATCH_DEPTH)
    clouds = node.received["upsampled/points"]
    stamp = get_stamp_ns(node.process_frame())
    node.wait_until(lambda: stamp in clouds)
    assert clouds[stamp].width == 64
    assert not set_parameters(
        node.harness, model="realtime", cloud_stride=1, max_depth=2
    )  # for 2.0
    assert np.nanmax(decode_depth(node.process_frame())) < 2.1 < np.nanmax(NETWORK_DEPTH)
    assert not set_parameters(node.harness, max_depth=0.0)


def test_invalid_change_is_refused_atomically(node, tmp_path):
    (malformed := tmp_path / "broken.onnx").write_text("no network")
    for values, cause in [
        ({"model": "fastest"}, "neither a file nor one of"),
        ({"model": str(malformed), "max_depth": 2.0}, "broken.onnx is damaged"),
        ({"min_depth": 3.0, "max_depth": 2.0}, "greater than min_depth"),
        ({"temporal": "maybe"}, "true or false"),
        ({"cloud_stride": 0}, "cloud_stride"),
        ({"min_confidence": 5.0}, "nobody publishes"),
        ({"calibration": str(tmp_path / "absent"), "max_depth": 2.0}, "absent"),
        ({"sync": "exact"}, "read-only"),
    ]:
        assert cause in set_parameters(node.harness, **values)
    assert matches_depth(node.process_frame(), NETWORK_DEPTH)


def test_confidence_is_subscribed_when_threshold_is_set(node):
    confidence = np.full(DEPTH.shape, 9, np.uint16)
    confidence[:, :16] = 0
    messages = {
        "confidence": make_camera_messages(confidence, RGB, make_registered_rig())["depth"]
    } | MESSAGES
    node.harness.publish_until(messages, lambda: "confidence" in node.harness.publishers)
    node.wait_until(lambda: not set_parameters(node.harness, min_confidence=5))
    node.wait_for_outputs(
        messages,
        compute_expected_depth(np.where(confidence, DEPTH, np.nan), RGB, make_registered_rig()),
    )
    assert not set_parameters(node.harness, min_confidence=0)
    node.harness.node.destroy_publisher(node.harness.publishers.pop("confidence"))


def test_depth_offset_and_sync_offset_change_at_runtime(node):
    assert not set_parameters(node.harness, depth_offset=0.5, sync_offset=7)

    def is_paired():
        stamp = time.time_ns()
        node.harness.publish_messages({"rgb": MESSAGES["rgb"]}, stamp - 7 * NS_PER_SECOND)
        return matches_depth(node.process_frame(DEPTH_MESSAGES, stamp), expected)

    expected = compute_expected_depth(DEPTH + np.float32(0.5), RGB, make_registered_rig())
    node.wait_until(is_paired)
    assert not set_parameters(node.harness, depth_offset=0, sync_offset=0)


def test_calibration_is_loaded_reloaded_and_cleared_at_runtime(node, tmp_path):
    def get_focal_length():
        stamp, infos = get_stamp_ns(node.process_frame()), node.received["upsampled/camera_info"]
        node.wait_until(lambda: stamp in infos)
        return infos[stamp].k[0]

    for focal_length in (90, 120):
        camera = replace(make_registered_rig().rgb, fx=focal_length, fy=focal_length)
        write_rig(tmp_path, Rig(camera.resized(32, 24), camera, Pose()))
        assert not set_parameters(node.harness, calibration=str(tmp_path))
        assert get_focal_length() == pytest.approx(focal_length)
    assert not set_parameters(node.harness, calibration="")
    assert get_focal_length() == pytest.approx(make_registered_rig().rgb.fx)


def test_diagnostics_name_the_weights_that_ran(node):
    for model in ("patch", "realtime"):
        assert not set_parameters(node.harness, model=model)
        weights = Pipeline(Settings(model=model)).process(DEPTH, RGB, make_registered_rig()).weights
        status = node.wait_for_status(f"key='weights', value='{weights}'", MESSAGES)
        assert weights in [path.name for path in model_files(model)]
        assert "extrinsic_correction_deg" in [entry.key for entry in status.values]


def test_frozen_depth_is_an_error_and_stops_obstacles(node):
    frozen = make_camera_messages(add_noise(DEPTH), RGB, make_registered_rig())
    assert node.wait_for_status("is frozen", frozen).level == DiagnosticStatus.ERROR
    stamps = node.harness.publish_stream(frozen, 10)
    node.wait_for_outputs(expected=NETWORK_DEPTH)
    assert not node.received[OBSTACLES].keys() & set(stamps)


def test_blocked_sensor_is_an_error_and_keeps_measured_obstacles(node):
    depth = np.full(DEPTH.shape, -np.inf, np.float32)
    depth[4:20, :10] = 1
    messages = make_camera_messages(depth, RGB, make_registered_rig())
    assert node.wait_for_status("too close", messages).level == DiagnosticStatus.ERROR
    start, clouds = time.time_ns(), node.received[OBSTACLES]
    node.harness.publish_until(messages, lambda: max(clouds) > start)
    assert clouds[max(clouds)].width > 100


@pytest.mark.parametrize("cause", ["invalid pixels", "max_depth"])
def test_low_coverage_is_never_ok(node, cause):
    depth = np.full(DEPTH.shape, 3 if cause == "max_depth" else np.nan, np.float32)
    depth[4:10, 4:12] = 1
    assert not set_parameters(node.harness, max_depth=2 if cause == "max_depth" else 0)
    text = "beyond max_depth" if cause == "max_depth" else "of the depth pixels are valid"
    status = node.wait_for_status(text, make_camera_messages(depth, RGB, make_registered_rig()))
    assert status.level != DiagnosticStatus.OK
    assert not set_parameters(node.harness, max_depth=0)


def test_idle_node_unsubscribes_from_images_and_keeps_camera_info():
    images = {role: MESSAGES[role] for role in ("rgb", "depth")}
    infos = {role: MESSAGES[role] for role in ("rgb_info", "depth_info")}
    with run_node_process({"backend": "cpu", "temporal": False, "colour_wait": 0.3}) as harness:
        statuses = subscribe_statuses(harness)
        harness.publish_until(
            MESSAGES, lambda: len(statuses) > 1 and statuses[-1].message == "idle"
        )

        def count_subscriptions(roles):
            return [harness.publishers[role].get_subscription_count() for role in roles]

        assert (count_subscriptions(infos), count_subscriptions(images)) == ([1, 1], [0, 0])
        node = NodeSession(harness, ["upsampled/image"])
        node.wait_for_outputs(images, NETWORK_DEPTH)
        harness.node.destroy_subscription([*harness.node.subscriptions][-1])
        node.wait_until(lambda: count_subscriptions(images) == [0, 0])


def test_colour_is_unsubscribed_while_only_obstacles_are_needed():
    with run_node_process({"backend": "cpu", "temporal": False, "colour_wait": 3}) as harness:
        clouds, statuses = [], subscribe_statuses(harness)
        harness.subscribe_topic(OBSTACLES, clouds.append)
        harness.publish_until(
            MESSAGES, lambda: clouds and not harness.publishers["rgb"].get_subscription_count()
        )
        statuses.clear()
        harness.publish_until(MESSAGES, lambda: len(statuses) > INPUT_TIMEOUT_S + 3)
        assert "colour" not in statuses[-1].message
        assert "rgb" not in statuses[-1].message
        assert get_value(statuses[-1], "output_rate_hz") > get_value(statuses[-1], "rgb_rate_hz")
        NodeSession(harness, ["upsampled/image"]).wait_for_outputs(expected=NETWORK_DEPTH)


def test_restamp_replaces_device_stamps_and_amplitude_is_used_beside_colour():
    amplitude = make_camera_messages(
        np.full(DEPTH.shape, 500, np.uint16), RGB, make_registered_rig()
    )
    messages = {"amplitude": amplitude["depth"]} | MESSAGES
    start = time.time_ns()
    with start_session(restamp=True) as node:

        def is_ok():
            node.harness.publish_messages(messages, time.time_ns() - start)
            return node.statuses and node.statuses[-1].message == "ok"

        node.harness.publish_until({}, is_ok)
        assert start < min(node.images) <= max(node.images) < time.time_ns()
        node.wait_for_status("serving without amplitude", MESSAGES)


def test_node_starts_without_a_writable_home(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HOME", str(tmp_path / "file" / "home"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    for variable in ("ROS_HOME", "ROS_LOG_DIR"):
        monkeypatch.delenv(variable, raising=False)
    arguments = "-m", "dmsr_ros.node", "--ros-args", "-p", "sync:=closest"
    process = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert "choose from nearest" in process.stderr  # checked after ROS has been initialized
