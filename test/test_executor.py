import threading
import time
import uuid

import pytest

from dmsr_ros.transport.statistics import FrameStatistics

pytestmark = pytest.mark.ros
rclpy = pytest.importorskip("rclpy")


@pytest.fixture
def node():
    context = rclpy.context.Context()
    context.init(args=[])
    node = rclpy.create_node("busy", namespace=f"/dmsr_{uuid.uuid4().hex[:8]}", context=context)
    node.statistics = FrameStatistics()
    yield node
    node.destroy_node()
    context.shutdown()


def test_busy_topic_does_not_starve_later_subscriptions(node):
    from std_msgs.msg import Header

    from dmsr_ros.node.upsample import spin_node

    stop_event, received = threading.Event(), []
    for topic in ("first", "second"):
        node.create_subscription(Header, topic, lambda _, topic=topic: received.append(topic), 5)
    publishers = [node.create_publisher(Header, topic, 5) for topic in ("first", "second")]

    def poll_inputs():
        for publisher in publishers:
            publisher.publish(Header())
        node.deadline_ns = time.monotonic_ns() + (50 - len(received)) * 1_000_000
        if len(received) >= 40:
            stop_event.set()

    node.poll_inputs, node.deadline_ns = poll_inputs, time.monotonic_ns()
    spin_node(node, stop_event)
    assert received.count("second") >= 10


def test_deadline_wakes_executor(node, monkeypatch):
    from dmsr_ros.node import upsample

    monkeypatch.setattr(upsample, "SPIN_TIMEOUT_S", 60.0)
    stop_event, start = threading.Event(), time.monotonic()
    deadlines = [time.monotonic_ns() + delay_ms * 1_000_000 for delay_ms in (50, 100)]

    def poll_inputs():
        while deadlines and time.monotonic_ns() >= deadlines[0]:
            deadlines.pop(0)
        node.deadline_ns = min(deadlines, default=None)
        if not deadlines:
            stop_event.set()

    node.poll_inputs = poll_inputs
    node.deadline_ns = deadlines[0]
    upsample.spin_node(node, stop_event)
    assert time.monotonic() - start < 30
