"""One node survives every fault. bench/faults.py measures how soon it recovers."""

import signal
import time
from pathlib import Path

import pytest

pytest.importorskip("rclpy")

from diagnostic_msgs.msg import DiagnosticStatus
from faults import (
    FAULTS,
    FAULTY_NODE,
    create_transform_publisher,
    get_value,
    request_parameters,
    run_faulty_node,
    set_parameters,
    subscribe_statuses,
)
from scenes import downsample_area, make_box_scene, make_registered_rig

from dmsr_ros.node.harness import make_camera_messages, run_node_process
from dmsr_ros.node.launch_plan import READY_MESSAGE
from dmsr_ros.transport.stamps import get_stamp_ns

pytestmark = pytest.mark.ros
MESSAGES = make_camera_messages(
    downsample_area(make_box_scene()[0], 4), make_box_scene()[1], make_registered_rig()
)


@pytest.fixture(scope="module")
def injector():
    with run_faulty_node((96, 128)) as started:
        yield started
    assert started.harness.process.returncode == 0


@pytest.mark.parametrize("fault", FAULTS)
def test_node_recovers_without_wrong_output(injector, fault):
    injector.received.clear()
    injector.wait_for_recovery()
    FAULTS[fault](injector)
    injector.wait_for_recovery()
    assert injector.find_wrong_frames() == []
    assert injector.count_stamp_reversals() == (fault == "a looped bag")


def wait_for_status(injector, condition):
    def is_met():
        return injector.statuses and condition(injector.statuses[-1])

    injector.harness.spin_until(time.monotonic() + 30, is_met)
    assert is_met()
    return injector.statuses[-1]


def test_stalled_worker_is_an_error_and_resumes_with_newest_frame(injector):
    injector.wait_for_recovery()
    injector.fault_file.write_text("hang")
    injector.publish_stream(3)
    status = wait_for_status(injector, lambda status: "stalled" in status.message)
    assert status.level == DiagnosticStatus.ERROR
    stamps = injector.publish_stream(10)
    injector.statuses.clear()
    wait_for_status(
        injector, lambda _: len(injector.statuses) > 1
    )  # by then, the node has had them all
    injector.fault_file.write_text("")
    wait_for_status(
        injector, lambda status: stamps[-1] in injector.received and "stalled" not in status.message
    )
    assert injector.received.keys() & set(stamps) == {stamps[-1]}


def test_obstacles_continue_while_model_is_stalled(injector):
    clouds = {}
    subscription = injector.harness.subscribe_topic(
        "upsampled/obstacles", lambda m: clouds.update({get_stamp_ns(m): m})
    )
    injector.harness.publish_until(injector.scenes[0][0], lambda: clouds)
    injector.wait_for_recovery()
    injector.fault_file.write_text("hang")
    try:
        for _ in range(4):
            stamp = injector.publish_frame()
            injector.harness.spin_until(time.monotonic() + 20, lambda s=stamp: s in clouds)
            assert clouds[stamp].width > 100
            assert stamp not in injector.received
        wait_for_status(injector, lambda status: "only obstacles are published" in status.message)
    finally:
        injector.fault_file.write_text("")
        injector.harness.node.destroy_subscription(subscription)
    wait_for_status(
        injector, lambda status: stamp in injector.received and "stalled" not in status.message
    )


def test_internal_error_is_not_counted_as_malformed(injector):
    injector.wait_for_recovery()
    injector.statuses.clear()
    before = wait_for_status(injector, bool)
    injector.fault_file.write_text("bug")
    injector.publish_stream(2)
    after = wait_for_status(injector, lambda status: "cannot reshape" in status.message)
    injector.fault_file.write_text("")
    assert get_value(after, "dropped_internal_error") > get_value(before, "dropped_internal_error")
    assert get_value(after, "dropped_malformed") == get_value(before, "dropped_malformed")


def test_odometry_reaches_pipeline_with_static_extrinsics(injector):
    create_transform_publisher(injector.harness, "tf_static", latched=True)(
        "camera", "base", x=0.25
    )
    publish_odometry = create_transform_publisher(injector.harness, "tf", latched=False)
    injector.fault_file.write_text("report pose")

    def is_pose_reported():
        publish_odometry("base", "odom", stamp := time.time_ns(), x=2.0)
        publish_odometry("odom", "map", stamp, x=50.0)
        injector.harness.publish_messages(injector.scenes[0][0], stamp)
        return injector.statuses and "the camera is at x = 2.25" in injector.statuses[-1].message

    injector.harness.publish_until({}, is_pose_reported)
    injector.fault_file.write_text("")


@pytest.mark.parametrize(
    "method", ["FrameAssembler.add_message", "RigTracker.resolve_rig", "TfBuffer.add_message"]
)
def test_exception_in_any_callback_is_counted_and_node_continues(injector, method):
    publish_transform = create_transform_publisher(injector.harness, "tf_static", latched=False)
    injector.statuses.clear()
    count = get_value(wait_for_status(injector, bool), "dropped_internal_error")
    injector.fault_file.write_text(method)

    def is_counted():
        publish_transform("wheel", "base")
        injector.publish_frame()
        status = injector.statuses[-1]
        return method in status.message and get_value(status, "dropped_internal_error") > count

    injector.harness.publish_until({}, is_counted)
    injector.fault_file.write_text("")
    injector.wait_for_recovery()


def test_rotation_error_is_a_warning_with_its_angle(injector):
    injector.fault_file.write_text("rotation error")
    injector.statuses.clear()

    def is_reported():
        injector.publish_frame()
        return injector.statuses and "1.5 degrees off" in injector.statuses[-1].message

    injector.harness.publish_until({}, is_reported)
    injector.fault_file.write_text("")
    assert injector.statuses[-1].level != DiagnosticStatus.OK
    assert get_value(injector.statuses[-1], "extrinsic_correction_deg") == 1.5


def test_low_obstacle_rate_is_a_warning(injector):
    injector.fault_file.write_text("slow")
    injector.statuses.clear()

    def is_reported():
        injector.publish_stream(30)
        return injector.statuses and "obstacles are late" in injector.statuses[-1].message

    injector.harness.publish_until({}, is_reported, rate_hz=1000)
    injector.fault_file.write_text("")
    assert injector.statuses[-1].level != DiagnosticStatus.OK


@pytest.fixture
def fault_file(tmp_path, monkeypatch):
    monkeypatch.setenv("FAULT_FILE", str(path := tmp_path / "fault"))
    path.touch()
    return path


@pytest.fixture
def log_file(tmp_path):
    with (tmp_path / "log").open("wb") as file:
        yield file


def read_log(log_file):
    return Path(log_file.name).read_text()


def subscribe_outputs(harness):
    """Return lists that receive the obstacle clouds and the images."""
    clouds, images = [], []
    harness.subscribe_topic("upsampled/obstacles", clouds.append)
    harness.subscribe_topic("upsampled/image", images.append)
    return clouds, images


def test_outputs_and_diagnostics_continue_while_a_model_loads(fault_file, log_file):
    fault_file.write_text("Pipeline.reconfigure")
    with run_node_process({"model": "bicubic"}, log_file, FAULTY_NODE) as harness:
        (clouds, images), statuses = subscribe_outputs(harness), subscribe_statuses(harness)
        harness.publish_until(MESSAGES, lambda: images)
        assert set_parameters(harness, cloud_stride=0)  # refused; completes the service's discovery
        response = request_parameters(harness, model="patch")
        harness.publish_until(MESSAGES, lambda: "blocked in" in read_log(log_file))
        for received in (clouds, images, statuses):
            received.clear()
        harness.publish_until(MESSAGES, lambda: min(len(clouds), len(images)) > 10 and statuses)
        assert not response.done()
        fault_file.write_text("")
        harness.publish_until(MESSAGES, lambda: "(weights patch.npz)" in read_log(log_file))


def test_obstacles_are_published_while_dense_path_compiles(fault_file, log_file):
    fault_file.write_text("Pipeline.warm_up")
    with run_node_process({"model": "bicubic"}, log_file, FAULTY_NODE) as harness:
        (clouds, images), statuses = subscribe_outputs(harness), subscribe_statuses(harness)
        harness.publish_until(
            MESSAGES,
            lambda: len(clouds) > 10 and any("only obstacles" in each.message for each in statuses),
        )
        assert not images
        assert READY_MESSAGE not in read_log(log_file)
        fault_file.write_text("")
        harness.publish_until(MESSAGES, lambda: images and READY_MESSAGE in read_log(log_file))


@pytest.mark.parametrize(
    ("method", "signal_number"),
    [("Pipeline.__init__", signal.SIGINT), ("Pipeline.warm_up", signal.SIGTERM)],
)
def test_signal_ends_node_during_uninterruptible_work(fault_file, log_file, method, signal_number):
    fault_file.write_text(method)
    with run_node_process({"model": "bicubic"}, log_file, FAULTY_NODE) as harness:
        harness.publish_until({}, lambda: "blocked in" in read_log(log_file))
        harness.process.send_signal(signal_number)
        try:
            assert harness.process.wait(30) == 0
        finally:
            fault_file.write_text("")
    assert "Traceback" not in read_log(log_file)


def test_slow_network_lowers_working_size_and_keeps_output_size(fault_file, log_file):
    fault_file.write_text("slow network")
    with run_node_process({"backend": "cpu"}, log_file, FAULTY_NODE) as harness:
        (_, images), statuses = subscribe_outputs(harness), subscribe_statuses(harness)
        notice = "the working size is 64x48 instead of 128x96"
        harness.publish_until(MESSAGES, lambda: statuses and notice in statuses[-1].message, 30)
        assert "key='working_size', value='64x48'" in str(statuses[-1])
        images.clear()  # the first ones may precede the colour camera's CameraInfo
        harness.publish_until(MESSAGES, lambda: len(images) >= 3)
    assert notice in read_log(log_file)
    assert {(image.width, image.height) for image in images} == {(128, 96)}


def test_odom_frame_selects_the_fixed_frame(fault_file):
    fault_file.write_text("report pose")
    with run_node_process({"model": "bicubic", "odom_frame": "map"}, None, FAULTY_NODE) as harness:
        subscribe_outputs(harness)
        statuses = subscribe_statuses(harness)
        publish_transform = create_transform_publisher(harness, "tf", latched=False)

        def is_pose_reported():
            publish_transform("camera", "odom", stamp := time.time_ns(), x=2.0)
            publish_transform("odom", "map", stamp, x=50.0)
            harness.publish_messages(MESSAGES, stamp)
            return statuses and "the camera is at x = " in statuses[-1].message

        harness.publish_until({}, is_pose_reported)
        assert "x = 52.00" in statuses[-1].message
