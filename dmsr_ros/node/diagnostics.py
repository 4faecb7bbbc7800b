"""Reports the node's problems and statistics in the log and on /diagnostics."""

import logging
import math
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from statistics import median

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.node import Node

from dmsr_ros.node.subscriptions import MatchedSubscription
from dmsr_ros.pipeline import Result
from dmsr_ros.settings import Settings
from dmsr_ros.transport import input_diagnostics
from dmsr_ros.transport.frame_assembler import FrameAssembler
from dmsr_ros.transport.frames import ProcessedFrame
from dmsr_ros.transport.stamps import NS_PER_SECOND
from dmsr_ros.transport.statistics import BLIND, BLOCKED, FALLBACK, WITHOUT_COLOUR, FrameStatistics
from dmsr_ros.transport.synchronizer import MessagePair, Synchronizer

LOG_THROTTLE_S = 10.0
PROBLEM_LIFETIME_S = 2.5
INPUT_TIMEOUT_S = 2.0
MAX_EXTRINSIC_CORRECTION_DEG = 0.5
STALLED, COMPILING = "stalled", "compiling"
CRITICAL_CAUSES = {STALLED, BLIND, BLOCKED, "frozen_depth"}  # reported at once, always as ERROR


class Diagnostics(logging.Handler):
    """Any thread may report to it. As a logging handler, it forwards the library's log to ROS."""

    def __init__(self, node: Node, settings: Settings) -> None:
        super().__init__()
        self.statistics = FrameStatistics(self.report_problem)
        self._node, self.settings = node, settings
        self._publisher = node.create_publisher(DiagnosticArray, "/diagnostics", 5)
        self._state_lock = threading.Lock()
        self._problems: dict[str, tuple[float, str]] = {}  # expiry time and message, by cause
        self._log_times: dict[str, float] = {}
        self._receive_times: dict[str, float] = {}
        self._timings_ms: defaultdict[str, list[float]] = defaultdict(list)
        self._model_values = dict.fromkeys(("backend", "method", "weights", "working_size"), "none")
        self._size_notice = ""  # while the working size is reduced
        self._quality_values: dict[str, float] = {}
        # As of the last report:
        self._report_time = time.monotonic()
        self._counts: Counter[str] = Counter()
        self._values: dict[str, str] = {}
        self._causes: set[str] = set()
        self._is_publishing = self._is_reduced = False

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno > logging.INFO:  # rclpy fixes the severity of each call site
            self._node.get_logger().warning(record.getMessage())
        else:
            self._node.get_logger().info(record.getMessage())

    def report_problem(self, cause: str, message: str) -> None:
        """Report `message` for `PROBLEM_LIFETIME_S`, unless it is empty or about skipped frames."""
        if message and cause != "skipped":
            with self._state_lock:
                self._problems[cause] = (time.monotonic() + PROBLEM_LIFETIME_S, message)
            if self._is_log_due(cause):
                self._node.get_logger().warning(message)

    def set_conditions(self, messages: Mapping[str, str]) -> None:
        """Set problems by cause, or clear those with "". Publish now if a critical one is new."""
        for cause, message in messages.items():
            with self._state_lock:
                self._problems.pop(cause, None)
            self.report_problem(cause, message)
        if (self._get_problems().keys() & CRITICAL_CAUSES) - self._causes:
            self._publish_status()

    def record_frame(
        self, pair: MessagePair, processed: ProcessedFrame, backend: str, publish_s: float
    ) -> None:
        """Count a published frame, whose messages took `publish_s` seconds to build and send."""
        self.statistics.record_frame(processed.notices)
        with self._state_lock:
            self._timings_ms["latency_ms"].append((time.monotonic_ns() - pair.depth.arrival) / 1e6)
            self._timings_ms["publish_ms"].append(1000 * publish_s)
            if pair.colour:
                self._timings_ms["stamp_skew_ms"].append((pair.colour.time - pair.depth.time) / 1e6)
        method = "patch" if FALLBACK in processed.notices else self.settings.model
        self._model_values |= {"backend": backend, "method": method}
        if processed.statistics:  # the model has run
            self._record_result(processed.result)

    def _record_result(self, result: Result) -> None:
        self._model_values["weights"] = result.weights or "none"
        text = "serving model {method} (weights {weights}) on backend {backend}"
        if self._is_log_due(text := text.format_map(self._model_values), math.inf):
            self._node.get_logger().info(text)
        self._record_working_size(result.working_size, result.views.working.size)
        self._quality_values = {
            "extrinsic_correction_deg": result.extrinsic_correction_deg,
            "edge_blur": result.statistics.edge_blur,
            "edge_match": result.statistics.edge_match,
            "noise_percent": 100 * result.statistics.noise,
            "broad_noise_percent": 100 * result.statistics.broad_noise,
        }
        if (angle_deg := result.extrinsic_correction_deg) > MAX_EXTRINSIC_CORRECTION_DEG:
            self.report_problem(
                "extrinsics",
                f"the calibrated rotation between the cameras is {angle_deg:.1f} degrees off; "
                "dense outputs are corrected, obstacles are not: run `dmsr calibrate --targetless`",
            )

    def _record_working_size(self, size: tuple[int, int], full_size: tuple[int, int]) -> None:
        text, full_text = (f"{width}x{height}" for width, height in (size, full_size))
        notice = f"the working size is {text} instead of {full_text}, to keep the sensor's rate"
        notice = "" if size == full_size else notice
        if notice != self._size_notice:
            self._node.get_logger().info(notice or f"the working size is {text} again")
        self._model_values["working_size"], self._size_notice = text, notice

    def publish_report(
        self, inputs: Mapping[str, MatchedSubscription], assembler: FrameAssembler, *, is_idle: bool
    ) -> None:
        """Check `inputs`, by role, and publish the status for the time since the last call."""
        now, synchronizer = time.monotonic(), assembler.synchronizer
        counts = Counter({role: each.received_count for role, each in inputs.items()})
        counts["output"] = self.statistics.published
        counts.update(
            depth_missed=synchronizer.depth.lost_count, rgb_missed=synchronizer.colour.lost_count
        )
        new_counts, period_s = counts - self._counts, now - self._report_time
        for role in sorted({"depth", "rgb", "amplitude"} & assembler.expected_roles):
            is_paused = is_idle or (role == "rgb" and assembler.is_colour_paused)
            if is_paused and inputs[role].publishers:
                self._receive_times[role] = now
            else:
                self._check_input(role, inputs[role], new_counts)
        if new_counts["depth"]:
            self._check_stamps(synchronizer, new_counts)
        values = {"model": self.settings.model, **self._model_values}
        for role in ("depth", "rgb", "output"):
            values[f"{role}_rate_hz"] = f"{new_counts[role] / period_s:.1f}"
        with self._state_lock:
            values |= {key: f"{median(each):.1f}" for key, each in self._timings_ms.items()}
            self._timings_ms.clear()
        values |= {key: f"{value:.2f}" for key, value in self._quality_values.items()}
        self._is_reduced = bool(self._size_notice and self._quality_values)
        self._values, self._quality_values = values, {}
        self._counts, self._report_time = counts, now
        self._is_publishing = bool(new_counts["output"])
        self._publish_status()

    def _check_input(self, role: str, images: MatchedSubscription, counts: Counter[str]) -> None:
        now, lost_count = time.monotonic(), counts[f"{role}_missed"]
        if counts[role]:
            self._receive_times[role] = now
            if not images.is_reliable:  # each image's CameraInfo is small, and still arrives
                lost_count = max(lost_count, counts[f"{role}_info"] - counts[role])
            loss = input_diagnostics.describe_lost_messages(images.topic, counts[role], lost_count)
            self.report_problem(f"lost_{role}", loss)
        elif now - self._receive_times.setdefault(role, self._report_time) >= INPUT_TIMEOUT_S:
            self.report_problem(f"silent_{role}", images.describe_silence())

    def _check_stamps(self, synchronizer: Synchronizer, counts: Counter[str]) -> None:
        if counts["rgb"] and not counts["output"] and synchronizer.consecutive_unpaired_count > 2:
            self.report_problem("unpaired", input_diagnostics.describe_unpaired(synchronizer))
        if depth := synchronizer.depth.newest:
            age_ns = self._node.get_clock().now().nanoseconds - depth.stamp_ns
            age_s = (age_ns - (time.monotonic_ns() - depth.arrival)) / NS_PER_SECOND  # on arrival
            self.report_problem("clock", input_diagnostics.describe_clock_offset(age_s))

    def _get_problems(self) -> dict[str, str]:
        """Return the current messages by cause, critical ones first."""
        with self._state_lock:
            problems = sorted(self._problems.items(), key=lambda p: p[0] not in CRITICAL_CAUSES)
        return {cause: text for cause, (expiry, text) in problems if time.monotonic() < expiry}

    def _publish_status(self) -> None:
        problems, statistics = self._get_problems(), self.statistics
        self._causes = set(problems)
        counts = {
            "published": statistics.published,
            "fallback_frames": statistics.fallbacks,
            "frames_without_colour": statistics.notices[WITHOUT_COLOUR],
            "frames_by_patch": statistics.notices[FALLBACK],
            "obstacles_withheld": statistics.notices[BLIND],
            "dropped": sum(statistics.drops.values()),
        } | {f"dropped_{cause}": count for cause, count in statistics.drops.items()}
        is_error = not self._is_publishing or self._causes & CRITICAL_CAUSES
        problem_level = DiagnosticStatus.ERROR if is_error else DiagnosticStatus.WARN
        message = "; ".join(problems.values()) or ("ok" if self._is_publishing else "idle")
        status = DiagnosticStatus(
            level=problem_level if problems else DiagnosticStatus.OK,
            name=self._node.get_fully_qualified_name(),
            hardware_id="dmsr_ros",
            message=f"{message}; {self._size_notice}" if self._is_reduced else message,
            values=[KeyValue(key=k, value=str(v)) for k, v in (self._values | counts).items()],
        )
        array = DiagnosticArray(status=[status])
        array.header.stamp = self._node.get_clock().now().to_msg()
        self._publisher.publish(array)

    def _is_log_due(self, key: str, period_s: float = LOG_THROTTLE_S) -> bool:
        if is_due := time.monotonic() - self._log_times.get(key, -math.inf) >= period_s:
            self._log_times[key] = time.monotonic()
        return is_due
