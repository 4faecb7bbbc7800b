"""Checks of a live camera for `dmsr doctor`, which runs a private node on its topics."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from typing import Any

import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.parameter import Parameter
from rclpy.utilities import get_rmw_implementation_identifier
from sensor_msgs.msg import CameraInfo

from dmsr_ros.node import dds
from dmsr_ros.node.installation_check import Finding
from dmsr_ros.node.subscriptions import MatchedSubscription, list_published_topics
from dmsr_ros.node.upsample import DEPTH_TYPES, UpsampleNode, spin_node
from dmsr_ros.settings import Settings, configuration
from dmsr_ros.transport.roles import detect_roles, find_amplitude_topic, find_candidate_topics

DISCOVERY_TIMEOUT_S = 5.0  # Fast DDS announces a process every 3 s
DISCOVERY_MARGIN_S, TRIAL_DURATION_S, FIRST_FRAME_TIMEOUT_S = 1.5, 4.5, 120.0


def check_middleware() -> Finding:
    """Check that the middleware in use can receive large images."""
    rmw_name = get_rmw_implementation_identifier()
    if warning := dds.get_buffer_warning(rmw_name):
        return Finding("note", rmw_name, warning)
    if "fastrtps" in rmw_name and dds.can_configure():
        return Finding("ok", rmw_name, "the receive buffer holds large images")
    return Finding("note", rmw_name, "the node tunes only Fast DDS defaults: see docs/ros.md")


def check_camera(settings: Settings, named_topics: Mapping[str, str]) -> Iterator[Finding]:
    """Detect the topics that `named_topics`, by role, lacks, and report the node's diagnostics."""
    with ExitStack() as cleanup:
        dds.ensure_log_directory()
        rclpy.init(args=[], signal_handler_options=rclpy.SignalHandlerOptions.NO)
        cleanup.callback(rclpy.shutdown)
        with dds.configure_large_messages():
            listener = rclpy.create_node("doctor", namespace=f"/dmsr_doctor_{os.getpid()}")
        cleanup.callback(listener.destroy_node)
        enabled_topics = configuration.get_enabled_topics(named_topics)
        topics = {role: "/" + topic.lstrip("/") for role, topic in enabled_topics.items()}
        if missing_roles := sorted({"depth", "rgb"} - named_topics.keys()):
            messages = _sample_messages(listener)
            for role in missing_roles:
                candidates = find_candidate_topics(role, detect_roles(messages))
                if len(candidates) == 1:
                    topics[role] = candidates[0]
                    continue
                options = ", ".join(candidates) or "none arrives; is the driver running?"
                yield Finding("note", "camera", f"pass --{role}-topic; {role} images: {options}")
                if candidates or role == "depth":  # colour is optional
                    return
            if "amplitude" not in named_topics and topics["depth"] in messages:
                topics["amplitude"] = find_amplitude_topic(topics["depth"], messages) or ""
        topics = configuration.choose_topics({}, topics)
        status = _run_trial(listener, settings, topics, cleanup)
    subject = " with ".join(topics[role] for role in configuration.IMAGE_ROLES if role in topics)
    if (message := status["message"]) == "ok":
        rates = (f"{role} {status[f'{role}_rate_hz']} Hz" for role in ("depth", "rgb", "output"))
        yield Finding("ok", subject, ", ".join(rates))
    else:
        yield Finding("FAULT", subject, {"idle": "no output"}.get(message, message))


def _spin_until(node: Any, timeout_s: float, is_done: Callable[[], object] = lambda: False) -> None:
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline and not is_done():
        rclpy.spin_once(node, timeout_sec=0.05)


def _sample_messages(listener: Any) -> dict[str, Any]:
    """Return the first message of each image or cloud topic on which one arrives."""
    list_topics = partial(list_published_topics, listener, DEPTH_TYPES)
    _spin_until(listener, DISCOVERY_TIMEOUT_S, lambda: len(list_topics()) >= 2)
    _spin_until(listener, DISCOVERY_MARGIN_S)
    topics, messages = list_topics(), dict[str, Any]()
    for topic in topics:
        keep_first = partial(messages.setdefault, topic)
        MatchedSubscription(listener, topic, DEPTH_TYPES, keep_first).refresh()
    _spin_until(listener, DISCOVERY_TIMEOUT_S, lambda: len(messages) == len(topics))
    for subscription in list(listener.subscriptions):
        listener.destroy_subscription(subscription)
    return messages


def _run_trial(
    listener: Any, settings: Settings, topics: Mapping[str, str], cleanup: ExitStack
) -> dict[str, str]:
    """Run a node on `topics`. Return its last diagnostics: the values, and `message`."""
    status = {"message": "idle"}

    def record_status(report: Any) -> None:
        status.update({entry.key: entry.value for entry in report.status[0].values})
        status["message"] = report.status[0].message

    def has_result() -> bool:
        has_problem = status["message"] != "idle" and "compiling" not in status["message"]
        return node.warm_up.done() and (has_problem or status.get("published", "0") != "0")

    arguments = ["--ros-args", "-r", "/diagnostics:=diagnostics"]
    for role, topic in topics.items():
        arguments += ["-r", f"{configuration.INPUT_TOPICS[role]}:={topic}"]
    overrides = [Parameter(name, value=value) for name, value in asdict(settings).items()]
    node = UpsampleNode(
        namespace=listener.get_namespace(), cli_args=arguments, parameter_overrides=overrides
    )
    cleanup.callback(node.destroy_node)
    listener.create_subscription(CameraInfo, "upsampled/camera_info", lambda _: None, 1)
    listener.create_subscription(DiagnosticArray, "diagnostics", record_status, 5)
    stop_event = threading.Event()
    (thread := threading.Thread(target=spin_node, args=[node, stop_event])).start()
    cleanup.callback(thread.join)
    cleanup.callback(stop_event.set)
    _spin_until(listener, FIRST_FRAME_TIMEOUT_S, has_result)
    _spin_until(listener, TRIAL_DURATION_S)
    return status
