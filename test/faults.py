"""Faults to inject into a running node. Tests check recovery, and the benchmark times it."""

import copy
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import numpy as np
import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from geometry_msgs.msg import TransformStamped
from rcl_interfaces.srv import SetParametersAtomically
from rclpy.context import Context
from rclpy.parameter import Parameter
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.serialization import serialize_message
from recordings import compute_expected_depth
from scenes import downsample_area, make_box_scene, make_registered_rig

from dmsr_ros.geometry.rig import make_depth_only_rig
from dmsr_ros.node.frame_processor import make_header
from dmsr_ros.node.harness import make_camera_messages, run_node_process
from dmsr_ros.settings.configuration import INPUT_TOPICS
from dmsr_ros.transport.images import decode_depth
from dmsr_ros.transport.stamps import NS_PER_SECOND, get_stamp_ns

FAULTY_NODE = [str(Path(__file__).with_name("faulty_node.py"))]
SUBSCRIBER = """
import sys, rclpy, sensor_msgs.msg
rclpy.init()
node = rclpy.create_node("viewer")
node.create_subscription(sensor_msgs.msg.PointCloud2, sys.argv[1], lambda _: print(flush=True), 5)
rclpy.spin(node)
"""


class FaultInjector:
    """Publishes three scenes in rotation, so that a stale or mismatched output is detected."""

    def __init__(self, harness, size, fault_file, cleanup):
        self.harness, self.fault_file, self.cleanup = harness, fault_file, cleanup
        self.clock_offset_ns, self.allowed, self.received = 0, {}, {}
        self.scenes, self.other_scenes = (
            _make_scenes(*size),
            _make_scenes(size[0] * 3 // 4, size[1] * 3 // 4),
        )
        harness.subscribe_topic(
            "upsampled/image", lambda m: self.received.update({get_stamp_ns(m): m})
        )
        self.statuses = subscribe_statuses(harness)
        self.wait_for_recovery()

    def publish_frame(self, corrupt=None, stamp_offset_ns=0):
        messages, allowed = self.scenes[len(self.allowed) % 3]
        if corrupt:
            messages = copy.deepcopy(messages)
            corrupt(messages)
        stamp = self.harness.publish_messages(
            messages, time.time_ns() + self.clock_offset_ns + stamp_offset_ns
        )
        self.allowed[stamp] = allowed
        return stamp

    def publish_stream(self, count, rate=30, **options):
        start, stamps = time.monotonic(), []
        for index in range(count):
            stamps.append(self.publish_frame(**options))
            self.harness.spin_until(start + (index + 1) / rate)
        return stamps

    def wait_for_recovery(self):
        """Publish until the output is the network's again."""
        for _ in range(300):
            stamp = self.publish_frame()
            self.harness.spin_until(time.monotonic() + 0.4, lambda s=stamp: s in self.received)
            if stamp in self.received and matches_depth(
                self.received[stamp], self.allowed[stamp][0]
            ):
                return
        raise AssertionError("the node did not recover")

    def count_stamp_reversals(self):
        """Return how often an output was older than the previous one."""
        return sum(later < earlier for earlier, later in pairwise(self.received))

    def find_wrong_frames(self):
        return [
            stamp
            for stamp, image in self.received.items()
            if not any(matches_depth(image, depth) for depth in self.allowed[stamp])
        ]


def get_tf_message_type():
    """Without tf2_msgs, a single TransformStamped stands in, which tests our side only."""
    return import_module("tf2_msgs.msg").TFMessage if find_spec("tf2_msgs") else TransformStamped


def create_transform_publisher(harness, topic, *, latched):
    """Return a function that publishes one transform, in the type that `faulty_node.py` reads."""
    message_type = get_tf_message_type()
    durability = DurabilityPolicy.TRANSIENT_LOCAL if latched else DurabilityPolicy.VOLATILE
    qos = QoSProfile(depth=10, durability=durability)
    publisher = harness.node.create_publisher(message_type, topic, qos)

    def publish_transform(child, parent, stamp=0, x=0.0, degrees=0):
        link = TransformStamped(header=make_header(stamp, parent), child_frame_id=child)
        link.transform.translation.x, rotation = x, link.transform.rotation
        rotation.y, rotation.w = np.sin(np.radians(degrees) / 2), np.cos(np.radians(degrees) / 2)
        publisher.publish(
            link if message_type is TransformStamped else message_type(transforms=[link])
        )

    return publish_transform


def subscribe_statuses(harness):
    """Return a list to which the diagnostics of the harness's node are appended."""
    statuses, name = [], harness.node.get_namespace()
    harness.node.create_subscription(
        DiagnosticArray,
        "/diagnostics",
        lambda m: statuses.extend(s for s in m.status if name in s.name),
        10,
    )
    return statuses


def request_parameters(harness, **values):
    """Send a request to set parameters atomically, and return its future."""
    client = harness.node.create_client(
        SetParametersAtomically, "upsample/set_parameters_atomically"
    )
    assert client.wait_for_service(30)
    parameters = [Parameter(name, value=value).to_parameter_msg() for name, value in values.items()]
    return client.call_async(SetParametersAtomically.Request(parameters=parameters))


def set_parameters(harness, **values):
    """Return the reason for a refusal, or an empty string."""
    futures = []
    for _ in range(15):  # a request or its response is lost until discovery has finished
        futures.append(request_parameters(harness, **values))
        harness.spin_until(time.monotonic() + 2, futures[-1].done)
        if responses := [future.result() for future in futures if future.done()]:
            result = responses[0].result
            assert result.successful != bool(result.reason)
            return result.reason
    raise AssertionError("the parameter service did not respond")


def get_value(status, key):
    return float({each.key: each.value for each in status.values}.get(key, 0))


def matches_depth(message, expected):
    depth = decode_depth(message)
    return depth.shape == expected.shape and np.allclose(depth, expected, rtol=1e-4, equal_nan=True)


def _make_scenes(height, width):
    rig, scenes = make_registered_rig(height, width), []
    for seed in range(3):
        truth, rgb = make_box_scene(height, width, seed)
        depth = downsample_area(truth, 4)
        variants = [(rgb, "realtime"), (None, "realtime"), (rgb, "patch")]
        allowed = [compute_expected_depth(depth, guide, rig, model) for guide, model in variants]
        scenes.append((make_camera_messages(depth, rgb, rig), allowed))
    return scenes


@contextmanager
def run_faulty_node(size, log=None):
    with ExitStack() as cleanup:
        fault_file = Path(cleanup.enter_context(tempfile.NamedTemporaryFile()).name)
        cleanup.enter_context(patch.dict(os.environ, FAULT_FILE=str(fault_file)))
        # A busy machine sends frames in bursts. Depth would then correctly pair with the colour of
        # a neighbour, whose scene is another, so only equal stamps may pair.
        parameters = {"backend": "cpu", "threads": 1, "sync_tolerance": 1e-6}
        parameters |= {"temporal": False, "adaptive_size": False}  # each frame has one right answer
        harness = cleanup.enter_context(run_node_process(parameters, log, FAULTY_NODE))
        yield FaultInjector(harness, size, fault_file, cleanup)


def corrupt_field(role, field, value, injector):
    injector.publish_stream(5, corrupt=lambda messages: setattr(messages[role], field, value))


def corrupt_serialized_depth(corrupt, injector):
    """With another frame id there are no extrinsics, so the output is in the depth's own view."""
    messages, stamp = injector.scenes[0][0], time.time_ns() + injector.clock_offset_ns
    messages["depth"].header = make_header(stamp, "camera")
    rig = make_depth_only_rig(
        make_registered_rig(messages["rgb"].height, messages["rgb"].width).depth
    )
    injector.allowed[stamp] = [compute_expected_depth(decode_depth(messages["depth"]), None, rig)]
    injector.harness.publishers["depth"].publish(corrupt(serialize_message(messages["depth"])))
    injector.harness.spin_until(time.monotonic() + 1, lambda: stamp in injector.received)


def truncate_bytes(data):
    return data[:40]


def corrupt_frame_id(data):
    return data.replace(b"camera", b"\xff" * 6)


def change_resolution(injector):
    injector.scenes, injector.other_scenes = injector.other_scenes, injector.scenes


def restart_driver(injector):
    """Publish from a new DDS participant, as a restarted process would."""
    publishers, context = injector.harness.publishers, Context()
    context.init(args=[])
    injector.cleanup.callback(context.shutdown)
    for publisher in publishers.values():
        injector.harness.node.destroy_publisher(publisher)
    time.sleep(0.5)
    namespace = injector.harness.node.get_namespace()
    driver = rclpy.create_node("driver", namespace=namespace, context=context)
    injector.cleanup.callback(driver.destroy_node)
    for role, old in publishers.items():
        publishers[role] = driver.create_publisher(old.msg_type, INPUT_TOPICS[role], 10)


def loop_bag(injector):
    injector.clock_offset_ns -= 60 * NS_PER_SECOND


def pause_bag(injector):
    injector.harness.spin_until(time.monotonic() + 2.5)
    injector.clock_offset_ns -= 5 * NS_PER_SECOND // 2


def send_outlier_stamp(seconds, injector):
    injector.publish_stream(3)
    injector.publish_stream(1, stamp_offset_ns=seconds * NS_PER_SECOND)


def flood_inputs(injector):
    injector.publish_stream(300, rate=300)


def stall_subscriber(injector):
    topic = f"{injector.harness.node.get_namespace()}/upsampled/points"
    viewer = subprocess.Popen([sys.executable, "-c", SUBSCRIBER, topic], stdout=subprocess.PIPE)
    injector.cleanup.enter_context(viewer)
    injector.cleanup.callback(viewer.kill)
    os.set_blocking(viewer.stdout.fileno(), False)
    while not viewer.stdout.read():
        assert viewer.poll() is None
        injector.publish_stream(1)
    viewer.send_signal(signal.SIGSTOP)
    injector.publish_stream(15)


def inject_backend_fault(fault, injector):
    injector.fault_file.write_text(fault)
    injector.publish_stream(5)
    injector.fault_file.write_text("")


FAULTS = {
    "depth with too small a step": partial(corrupt_field, "depth", "step", 3),
    "depth cut short": partial(corrupt_field, "depth", "height", 9000),
    "depth that claims a huge size": partial(corrupt_field, "depth", "width", 2**31),
    "depth of an unknown encoding": partial(corrupt_field, "depth", "encoding", "nonsense"),
    "colour with too small a step": partial(corrupt_field, "rgb", "step", 3),
    "CameraInfo of another size": partial(corrupt_field, "depth_info", "width", 7),
    "CameraInfo that is not finite": partial(corrupt_field, "depth_info", "d", [np.nan] * 5),
    "CameraInfo whose K is a placeholder": partial(
        corrupt_field, "depth_info", "k", np.eye(3).ravel()
    ),
    "CameraInfo of 20 megapixels": partial(corrupt_field, "depth_info", "width", 900_000),
    "truncated serialized depth": partial(corrupt_serialized_depth, truncate_bytes),
    "a frame id that is not UTF-8": partial(corrupt_serialized_depth, corrupt_frame_id),
    "a new resolution": change_resolution,
    "a stamp a day ahead": partial(send_outlier_stamp, 86400),
    "a stamp a day behind": partial(send_outlier_stamp, -86400),
    "a stamp a second ahead": partial(send_outlier_stamp, 1),
    "a stamp a second behind": partial(send_outlier_stamp, -1),
    "a looped bag": loop_bag,
    "a paused bag": pause_bag,
    "a flood at 300 Hz": flood_inputs,
    "a backend that raises": partial(inject_backend_fault, "raise"),
    "a backend that returns NaN": partial(inject_backend_fault, "nan"),
    "a backend that calls sys.exit": partial(inject_backend_fault, "exit"),
    "a driver restart": restart_driver,
    "a stalled subscriber": stall_subscriber,
}
