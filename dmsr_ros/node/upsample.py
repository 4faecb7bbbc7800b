"""The node: connects input topics to the frame assembler, and that to the frame processor."""

import logging
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import cv2
import sensor_msgs.msg
from rclpy.clock import Clock, ClockType
from rclpy.exceptions import InvalidHandle
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from sensor_msgs.msg import CameraInfo, CompressedImage, Image, PointCloud2

from dmsr_ros.node.diagnostics import Diagnostics
from dmsr_ros.node.frame_processor import FrameProcessor
from dmsr_ros.node.parameters import declare_settings, watch_parameters
from dmsr_ros.node.subscriptions import MatchedSubscription, PausableGroup
from dmsr_ros.node.synchronizers import get_matcher_factory
from dmsr_ros.node.worker import count_errors
from dmsr_ros.settings.configuration import IMAGE_ROLES, INPUT_TOPICS, NODE_NAME
from dmsr_ros.transport.clouds import CONFIDENCE_FIELDS, has_field
from dmsr_ros.transport.frame_assembler import FrameAssembler
from dmsr_ros.transport.outputs import OUTPUT_TYPES, SPARSE_TOPICS
from dmsr_ros.transport.rig_tracker import load_configured_rig
from dmsr_ros.utils.errors import InputError

LIBRARY_LOGGER = logging.getLogger("dmsr_ros")
SPIN_TIMEOUT_S, REFRESH_PERIOD_S, MIN_REPORT_PERIOD_S = 0.1, 0.1, 0.95
INFO_ROLES = [role for role in INPUT_TOPICS if role not in IMAGE_ROLES]
IMAGE_TYPES: tuple[type, ...] = (Image, CompressedImage)
DEPTH_TYPES = (*IMAGE_TYPES, PointCloud2)
with suppress(ImportError):
    DEPTH_TYPES += (import_module("point_cloud_interfaces.msg").CompressedPointCloud2,)


class UpsampleNode(Node):  # type: ignore[misc]
    """Run it with `spin_node`. `options` go to rclpy's `Node`.

    While no output has a subscriber the node is idle, and subscribes to no images. Without a dense
    output it does not subscribe to colour images. `warm_up` is a future that completes when all is
    compiled. Invalid settings raise `ValueError` or `OSError`.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(NODE_NAME, automatically_declare_parameters_from_overrides=True, **options)
        settings = self._settings = declare_settings(self)
        if settings.threads:
            cv2.setNumThreads(settings.threads)
        # rclpy takes far longer to wake than to read a message, so CameraInfo stays queued until
        # an image needs it. That also keeps one that is sent only once, while the node is idle.
        self._info_group = PausableGroup()
        self._info_group.is_paused = True
        self._inputs = {role: self._create_input(role) for role in INPUT_TOPICS}
        topics = self._inputs["depth"].topic, self._inputs["rgb"].topic
        self._diagnostics = Diagnostics(self, settings)
        self.statistics = self._diagnostics.statistics
        LIBRARY_LOGGER.addHandler(self._diagnostics)
        LIBRARY_LOGGER.setLevel(logging.INFO)
        on_drop, make_matcher = self.statistics.record_drop, get_matcher_factory(settings.sync)
        roles = self._get_configured_roles()
        self._assembler = FrameAssembler(settings, *topics, on_drop, make_matcher, roles)
        publishers = {  # reliable, which matches every subscriber
            topic: self.create_publisher(getattr(sensor_msgs.msg, type_name), topic, 2)
            for topic, type_name in OUTPUT_TYPES.items()
        }
        self._processor = FrameProcessor(settings, publishers, self._diagnostics)
        self.warm_up = self._processor.warm_up
        self._tf_listener = None
        try:
            from dmsr_ros.node.tf_listener import TfListener
        except ImportError:
            self.get_logger().info("no tf2_msgs: no odometry, and extrinsics need `calibration`")
        else:
            names = (*topics, self.get_fully_qualified_name())
            self._tf_listener = TfListener(self, self._assembler.rig_tracker, names)
        self._refresh_time = self._report_time = time.monotonic()
        self._refresh_inputs(is_idle=True)
        watch_parameters(self, self._apply_changes)

    @property
    def deadline_ns(self) -> int | None:
        """The monotonic time by which `poll_inputs` must next be called, if a frame is waiting."""
        return self._assembler.deadline

    def poll_inputs(self) -> None:
        """Release frames whose wait has timed out, and do any periodic work. Never raises."""
        with count_errors(self.statistics):
            if self.deadline_ns is not None:
                self._drain_inputs(INFO_ROLES)
            for frame in self._assembler.poll_frames(time.monotonic_ns()):
                self._processor.submit_frame(frame)
            if (now := time.monotonic()) - self._refresh_time >= REFRESH_PERIOD_S:
                self._run_periodic_work(now)

    def destroy_node(self) -> None:
        self._processor.stop()
        LIBRARY_LOGGER.removeHandler(self._diagnostics)
        super().destroy_node()

    def _run_periodic_work(self, now: float) -> None:
        self._refresh_time = now
        is_idle = not self._processor.get_subscribed_topics()
        self._processor.check_workers()
        if is_report_due := now - self._report_time >= MIN_REPORT_PERIOD_S:
            self._report_time = now
            self._diagnostics.publish_report(self._inputs, self._assembler, is_idle=is_idle)
        if is_report_due or not is_idle:
            self._refresh_inputs(is_idle=is_idle)

    def _get_configured_roles(self) -> set[str]:
        """Return the inputs that the user has named, whose absence is therefore reported."""
        roles = {
            role
            for role, name in INPUT_TOPICS.items()
            if self.resolve_topic_name(name) != self.resolve_topic_name(name, only_expand=True)
        }
        # Without the fallback, frames from before colour is discovered must be dropped too.
        needs_guide = not self._settings.allow_fallback and "amplitude" not in roles
        return roles | {"rgb"} if self._settings.calibration or needs_guide else roles

    def _create_input(self, role: str) -> MatchedSubscription:
        is_info, camera = role not in IMAGE_ROLES, "rgb" if "rgb" in role else "depth"
        return MatchedSubscription(
            self,
            INPUT_TOPICS[role],
            (CameraInfo,) if is_info else DEPTH_TYPES if role == "depth" else IMAGE_TYPES,
            partial(self._receive_message, role),
            reliability=getattr(self._settings, f"{camera}_reliability"),
            is_latched=is_info,
            callback_group=self._info_group if is_info else None,
        )

    def _refresh_inputs(self, *, is_idle: bool) -> None:
        if not is_idle:
            self._drain_inputs(INFO_ROLES)
        is_dense = not set(self._processor.get_subscribed_topics()).issubset(SPARSE_TOPICS)
        uses_colour = self._assembler.request_colour(
            time.monotonic_ns(), is_needed=is_dense or is_idle
        )
        is_used = {"confidence": self._settings.uses_confidence, "rgb": uses_colour}
        for role, subscription in self._inputs.items():
            is_enabled = is_used.get(role, True) and not (is_idle and role in IMAGE_ROLES)
            subscription.refresh(is_enabled=is_enabled)
        if self._inputs["rgb"].publishers:
            self._assembler.expect_roles("rgb")
        if self._tf_listener:
            self._tf_listener.refresh(is_idle=is_idle)

    def _receive_message(self, role: str, message: Any) -> None:
        if role in ("depth", "rgb"):
            self._drain_inputs(INFO_ROLES)
            if self._tf_listener:
                self._tf_listener.drain_queues()
        clock_ns = self.get_clock().now().nanoseconds if self._settings.restamp else None
        for frame in self._assembler.add_message(role, message, time.monotonic_ns(), clock_ns):
            self._processor.submit_frame(frame)

    def _apply_changes(self, changes: dict[str, Any]) -> None:
        settings = replace(self._settings, **changes)
        if settings.uses_confidence and not self._settings.uses_confidence:
            self._check_confidence_source()
        if "calibration" in changes:
            load_configured_rig(settings)  # raises before anything has changed
        self._processor.reconfigure(settings, on_wait=self._serve_inputs)
        self._assembler.reconfigure(settings)
        self._settings = self._diagnostics.settings = settings
        self._refresh_inputs(is_idle=not self._processor.get_subscribed_topics())

    def _serve_inputs(self) -> None:
        """Do the executor's work while it is blocked in the parameter service."""
        self._drain_inputs(IMAGE_ROLES)
        self.poll_inputs()

    def _drain_inputs(self, roles: Iterable[str]) -> None:
        for role in roles:
            with count_errors(self.statistics):
                self._inputs[role].drain_queue()

    def _check_confidence_source(self) -> None:
        """Raise `InputError` if there is no confidence, since every frame would be dropped."""
        topic, depth = self._inputs["confidence"].topic, self._assembler.synchronizer.depth.newest
        is_cloud = any("Cloud" in info.topic_type for info in self._inputs["depth"].publishers)
        is_in_cloud = has_field(depth.message, CONFIDENCE_FIELDS) if depth else is_cloud
        if not (is_in_cloud or self.count_publishers(topic)):
            raise InputError(f"nobody publishes {topic}: start the node with confidence_topic")


def spin_node(node: UpsampleNode, stop_event: threading.Event) -> None:
    """Run the callbacks of `node` until `stop_event` is set. An exception drops one frame."""
    # rclpy serves ready subscriptions round-robin only while its timeout is constant. A new
    # timeout restarts from the first, which starves the others, so a timer sets the deadline.
    timer = node.create_timer(1, lambda: None, clock=Clock(clock_type=ClockType.STEADY_TIME))
    executor = SingleThreadedExecutor(context=node.context)
    executor.add_node(node)
    deadline_ns = None
    while not stop_event.is_set():
        previous_deadline_ns, deadline_ns = deadline_ns, node.deadline_ns
        if deadline_ns is None:
            timer.cancel()
        elif deadline_ns != previous_deadline_ns:
            timer.timer_period_ns = max(deadline_ns - time.monotonic_ns(), 1)
            timer.reset()
        # InvalidHandle means that a subscription was replaced.
        with count_errors(node.statistics), suppress(InvalidHandle):
            executor.spin_once(SPIN_TIMEOUT_S)
        node.poll_inputs()
