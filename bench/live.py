"""The live node at 30 Hz, between a camera and a subscriber on default DDS settings.

python bench/live.py            # aligned VGA: latency, CPU and memory, active and idle
python bench/live.py wide       # a 224x172 ToF camera beside a 720p colour camera
python bench/live.py repeat     # its obstacles and image, in ten runs
python bench/live.py switch     # the same at three switch intervals of the GIL
python bench/live.py start      # time to the first obstacles and image, cold and warm
python bench/live.py delivery   # frames that arrive, also with Ubuntu's default socket buffer
python bench/live.py MINUTES    # latency and memory over a long run
"""

import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.qos import QoSProfile, ReliabilityPolicy
from rigs import WIDE

from dmsr_ros.evaluation.scenes import simulate_scene
from dmsr_ros.geometry.calibration import write_rig
from dmsr_ros.node.harness import make_camera_messages, run_node_process
from dmsr_ros.transport.stamps import get_stamp_ns
from dmsr_ros.utils.process import disable_heap_trimming

sys.path.append(str(Path(__file__).resolve().parents[1] / "test"))
from motorcycle import load_motorcycle_scene

RATE_HZ = 30
SCENE = load_motorcycle_scene()
VGA_MESSAGES = make_camera_messages(SCENE.depth_mm, SCENE.rgb, SCENE.rig)
NODE = ("-m", "dmsr_ros.node")
NODE_WITH_SMALL_BUFFER = (
    "-c",
    "from dmsr_ros.node import dds, main; dds.get_buffer_limit = lambda: 212992; main.main()",
)
SWITCH_SCRIPT = "from dmsr_ros.node import main; main.SWITCH_INTERVAL_S = {}; main.main()"
RELIABILITIES = ReliabilityPolicy.RELIABLE, ReliabilityPolicy.BEST_EFFORT


class Measurement:
    """Subscribes to `topics`, and records each message's latency."""

    def __init__(self, harness, topics, messages):
        self.harness, self.messages = harness, messages
        self.process = psutil.Process(harness.process.pid)
        self.latencies_ms = {topic: {} for topic in topics}
        self.first_outputs = {}  # wall and CPU seconds since the start, by topic
        self._start_time, self.values = time.monotonic(), {}  # the latter of the diagnostics
        harness.node.create_subscription(DiagnosticArray, "/diagnostics", self._record_status, 1)
        for topic in topics:
            harness.subscribe_topic(f"upsampled/{topic}", partial(self._record_message, topic))

    def _record_message(self, topic, message):
        stamp_ns = get_stamp_ns(message)
        self.latencies_ms[topic][stamp_ns] = (time.time_ns() - stamp_ns) / 1e6
        if topic not in self.first_outputs:
            cpu_s = sum(self.process.cpu_times()[:4])
            self.first_outputs[topic] = time.monotonic() - self._start_time, cpu_s

    def _record_status(self, message):
        if self.harness.node.get_namespace() in message.status[0].name:
            self.values = {entry.key: entry.value for entry in message.status[0].values}

    def measure_stream(self, duration_s):
        """Return a line with each topic's delivery and latency, and the node's CPU and memory."""
        self.process.cpu_percent()
        stamps = self.harness.publish_stream(self.messages, RATE_HZ * duration_s)
        memory_mb = self.process.memory_info().rss / 1e6
        load = f"{self.process.cpu_percent():.1f}% of a core, {memory_mb:.1f} MB"
        load += f", working size {self.values.get('working_size')}"
        self.harness.publish_stream(self.messages, 5)
        reports = []
        for topic, by_stamp in self.latencies_ms.items():
            if delivered := [by_stamp[stamp] for stamp in stamps if stamp in by_stamp]:
                median, p99 = np.percentile(delivered, [50, 99])
                reports.append(
                    f"{topic} {len(delivered)}/{len(stamps)}, {median:.1f} ms (99%: {p99:.1f})"
                )
            by_stamp.clear()
        return ", ".join([*reports, load])

    def read_counters(self):
        """Return the counters of the diagnostics, after the frames in flight."""
        self.harness.spin_until(time.monotonic() + 0.5)
        self.values = {}
        self.harness.spin_until(time.monotonic() + 10, lambda: self.values)
        return Counter({key: int(value) for key, value in self.values.items() if value.isdigit()})


@contextmanager
def start_measurement(
    topics=("points",), messages=VGA_MESSAGES, reliability=RELIABILITIES[0], node=NODE, **parameters
):
    with run_node_process(parameters, subprocess.DEVNULL, node) as harness:
        harness.qos = QoSProfile(depth=10, reliability=reliability)
        measurement = Measurement(harness, topics, messages)
        harness.publish_until(messages, lambda: all(measurement.latencies_ms.values()), RATE_HZ)
        harness.publish_stream(messages, 5 * RATE_HZ)  # for the working size to settle
        yield measurement


def measure_vga():
    for reliability in RELIABILITIES:
        with start_measurement(reliability=reliability) as measurement:
            print(f"{reliability.name} camera:", measurement.measure_stream(10))
            node = measurement.harness.node
            (cloud,) = (x for x in node.subscriptions if x.topic_name.endswith("points"))
            node.destroy_subscription(cloud)
            measurement.measure_stream(2)
            print("  idle:", measurement.measure_stream(10), flush=True)


def measure_wide(runs, node=NODE):
    """Each of `runs` is the dense topics, and the value of `adaptive_size`."""
    scene = simulate_scene(WIDE)
    messages = make_camera_messages(scene.measure_depth_mm(), scene.rgb, scene.rig)
    with tempfile.TemporaryDirectory() as directory:
        write_rig(Path(directory), scene.rig)
        for dense_topics, is_adaptive in runs:
            parameters = {"calibration": directory, "adaptive_size": is_adaptive}
            with start_measurement(
                ["obstacles", *dense_topics], messages, node=node, **parameters
            ) as measurement:
                print(measurement.measure_stream(10), flush=True)


def measure_switch_intervals():
    for interval_s in 0.0002, 0.001, 0.005:
        print(f"{1000 * interval_s} ms:", end=" ")
        measure_wide([(["image"], True)], ("-c", SWITCH_SCRIPT.format(interval_s)))


def measure_start():
    with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, NUMBA_CACHE_DIR=cache):
        for name in ("cold", "warm"):
            with start_measurement(["obstacles", "image"]) as measurement:
                for topic, (wall_s, cpu_s) in measurement.first_outputs.items():
                    print(f"{name}: first {topic} after {wall_s:.1f} s ({cpu_s:.1f} s of CPU)")
                print(f"{name}, then:", measurement.measure_stream(2), flush=True)


def measure_delivery(frame_count=300):
    for buffer, node in ("this host's", NODE), ("Ubuntu's default", NODE_WITH_SMALL_BUFFER):
        for reliability in RELIABILITIES:
            with start_measurement(reliability=reliability, node=node) as measurement:
                initial_counts = measurement.read_counters()
                measurement.harness.publish_stream(VGA_MESSAGES, frame_count)
                counts = measurement.read_counters() - initial_counts
            print(
                f"{buffer} buffer, {reliability.name} camera: "
                f"{counts['published'] + counts['dropped_skipped']}/{frame_count} arrived, "
                f"{counts['published']} published, "
                f"{counts['frames_without_colour']} without colour",
                flush=True,
            )


def measure_soak(minute_count):
    with start_measurement() as measurement:
        for minute in range(1, minute_count + 1):
            print(f"minute {minute}:", measurement.measure_stream(60), flush=True)


if __name__ == "__main__":
    disable_heap_trimming()
    modes = {
        "": measure_vga,
        "wide": partial(measure_wide, [([], True), (["image"], True), (["image"], False)]),
        "repeat": partial(measure_wide, [(["image"], True)] * 10),
        "switch": measure_switch_intervals,
        "start": measure_start,
        "delivery": measure_delivery,
    }
    mode = "".join(sys.argv[1:])
    modes.get(mode, lambda: measure_soak(int(mode)))()
