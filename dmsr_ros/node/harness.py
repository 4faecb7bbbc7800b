"""A simulated camera and a subscriber around the real node, for the demo, benchmarks and tests."""

import array
import random
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
import rclpy
import sensor_msgs.msg
from rclpy.context import Context
from rclpy.executors import SingleThreadedExecutor
from rclpy.qos import QoSProfile, ReliabilityPolicy

from dmsr_ros.geometry.rig import Rig
from dmsr_ros.node.dds import ensure_log_directory, restrict_to_localhost
from dmsr_ros.node.frame_processor import make_header, make_message
from dmsr_ros.settings.configuration import INPUT_TOPICS
from dmsr_ros.transport.outputs import OUTPUT_TYPES, make_image_message, make_info_message

START_TIMEOUT_S = 300  # the first start compiles
Messages = Mapping[str, Any]  # by input role
Predicate = Callable[[], object]


def make_camera_messages(
    depth: np.ndarray, rgb: np.ndarray, rig: Rig, frame_id: str = "camera"
) -> dict[str, Any]:
    """Return the four messages of a frame, by role. `depth` is float32 metres or uint16 mm."""
    encoding = "32FC1" if depth.dtype == np.float32 else "16UC1"
    messages = {
        "depth_info": make_info_message(make_message, make_header(0, frame_id), rig.depth),
        "rgb_info": make_info_message(make_message, make_header(0, frame_id), rig.rgb),
        "depth": make_image_message(make_message, make_header(0, frame_id), depth, encoding),
        "rgb": make_image_message(make_message, make_header(0, frame_id), rgb, "rgb8"),
    }
    for image in messages["depth"], messages["rgb"]:
        image.data = array.array("B", bytes(image.data))  # a copy, as a driver's message has it
    return messages


class Harness:
    """Publishes the inputs and subscribes to the outputs of the node that `process` runs."""

    def __init__(self, node: Any, process: "subprocess.Popen[bytes]") -> None:
        self.node, self.process = node, process
        self.qos = QoSProfile(depth=10, reliability=ReliabilityPolicy.RELIABLE)  # of new publishers
        self.publishers: dict[str, Any] = {}
        self._executor = SingleThreadedExecutor(context=node.context)
        self._executor.add_node(node)

    def subscribe_topic(self, topic: str, callback: Callable[[Any], None], qos: Any = 10) -> Any:
        """Return a new subscription to one of `OUTPUT_TYPES`."""
        message_type = getattr(sensor_msgs.msg, OUTPUT_TYPES[topic])
        return self.node.create_subscription(message_type, topic, callback, qos)

    def publish_messages(self, messages: Messages, stamp_ns: int | None = None) -> int:
        """Publish `messages` with `stamp_ns`, by default the system time, and return that."""
        stamp_ns = time.time_ns() if stamp_ns is None else stamp_ns
        for role, message in messages.items():
            if role not in self.publishers:
                topic = INPUT_TOPICS[role]
                self.publishers[role] = self.node.create_publisher(type(message), topic, self.qos)
            message.header = make_header(stamp_ns, message.header.frame_id)
            self.publishers[role].publish(message)
        return stamp_ns

    def spin_until(self, deadline: float, is_done: Predicate = lambda: False) -> None:
        """Run callbacks until the monotonic time `deadline`, or until `is_done`."""
        while (remaining_s := deadline - time.monotonic()) > 0 and not is_done():
            self._executor.spin_once(min(remaining_s, 0.05))

    def publish_stream(self, messages: Messages, count: int, rate_hz: float = 30) -> list[int]:
        """Publish `messages` `count` times at `rate_hz`, and return the stamps.

        Each time, one pixel of 16-bit depth changes by 1 mm, or the node would report it frozen.
        """
        start_time, stamps = time.monotonic(), []
        for index in range(count):
            if getattr(messages.get("depth"), "encoding", "") == "16UC1":
                pixels = np.frombuffer(messages["depth"].data, np.uint16)
                if (valid := np.flatnonzero((pixels > 1) & (pixels < 65534))).size:
                    pixels[random.choice(valid)] ^= 1
            stamps.append(self.publish_messages(messages))
            self.spin_until(start_time + (index + 1) / rate_hz)
        return stamps

    def publish_until(self, messages: Messages, is_done: Predicate, rate_hz: float = 10) -> None:
        """Publish until `is_done`. Raise `RuntimeError` on timeout, or if the node exits."""
        deadline = time.monotonic() + START_TIMEOUT_S
        while not is_done():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError("the node did not respond: see its log")
            self.publish_stream(messages, 1, rate_hz)


@contextmanager
def run_node_process(
    parameters: Mapping[str, Any],
    log_file: IO[bytes] | None = None,
    python_arguments: Sequence[str] = ("-m", "dmsr_ros.node"),
) -> Iterator[Harness]:
    """Run the node in a subprocess, in a unique namespace, reachable from this host only."""
    restrict_to_localhost()
    ensure_log_directory()
    namespace = f"/dmsr_{uuid.uuid4().hex[:8]}"
    command = [sys.executable, *python_arguments, "--ros-args", "-r", f"__ns:={namespace}"]
    for name, value in parameters.items():
        command += ["-p", f"{name}:={value}"]
    context = Context()
    context.init(args=[])
    node = rclpy.create_node("harness", namespace=namespace, context=context)
    with subprocess.Popen(command, stdout=log_file, stderr=log_file) as process:
        try:
            yield Harness(node, process)
        finally:
            process.send_signal(signal.SIGINT)
            node.destroy_node()
            context.shutdown()
