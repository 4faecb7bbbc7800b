"""Resolves launch arguments. It runs under the system's Python, so may import only PyYAML."""

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dmsr_ros.settings import configuration
from dmsr_ros.utils.errors import InputError
from dmsr_ros.utils.filesystem import get_resource_directory

READY_MESSAGE = "upsample_node: ready"  # playback waits for it, because the first start compiles
_PLAYER_OPTIONS = ("--clock", "100", "--delay", "3")  # the delay, in seconds, is for discovery


@dataclass
class LaunchPlan:
    """What the launch file starts. `topics` are by role, and `player_command` may be empty."""

    namespace: str
    topics: dict[str, str]
    parameters: dict[str, Any]
    rviz: bool
    rviz_options: list[str] = field(default_factory=list)
    player_command: list[str] = field(default_factory=list)


def plan_launch(
    arguments: Mapping[str, str],
    bag_reader_command: Sequence[str] = (sys.executable, "-m", "dmsr_ros.node.bag_topics"),
) -> LaunchPlan:
    """Merge the preset, config file and non-empty `arguments`; later ones take precedence.

    Raises `InputError` for an invalid argument, config file or bag.
    """
    arguments = {name: value for name, value in arguments.items() if value}
    preset = configuration.read_preset(arguments.get("sensor", ""))
    namespace = arguments.get("namespace", "")
    path = Path(arguments.get("config", get_resource_directory("config") / "upsample.yaml"))
    config = configuration.read_parameters(path.expanduser(), namespace.strip("/"))
    parameters = preset.parameters | config if "config" in arguments else config | preset.parameters
    for name in arguments.keys() & {"model", "backend", "sync", "calibration"}:
        parameters[name] = arguments[name]
    if "allow_fallback" in arguments:
        parameters["allow_fallback"] = _parse_bool(arguments, "allow_fallback")
    topics = {role: arguments.get(f"{role}_topic", "") for role in configuration.INPUT_TOPICS}
    topics = configuration.choose_topics(preset.topics, topics)
    plan = LaunchPlan(namespace, topics, parameters, _parse_bool(arguments, "rviz"))
    frame_id = preset.rviz_frame
    if "bag" in arguments:
        bag_path = Path(arguments["bag"]).expanduser()
        frame_id = _add_bag(plan, bag_path, bag_reader_command) or frame_id
    plan.topics = configuration.get_enabled_topics(plan.topics)
    if frame_id := arguments.get("fixed_frame") or parameters.get("output_frame") or frame_id:
        plan.rviz_options = ["-f", frame_id]
    return plan


def _add_bag(plan: LaunchPlan, path: Path, bag_reader_command: Sequence[str]) -> str:
    """Add playback to `plan`. Return the colour camera's frame id, or else the depth camera's."""
    if path.suffix == ".bag":
        raise InputError(f"ROS 2 cannot play the ROS 1 bag {path}: `dmsr convert` it first")
    command = [*bag_reader_command, str(path), json.dumps(plan.topics)]
    reader = subprocess.run(command, capture_output=True, text=True, check=False)
    if reader.returncode:
        raise InputError(reader.stderr.strip())
    plan.topics, frame_id, recorded_topics = json.loads(reader.stdout)
    # The outputs in a converted bag would be interleaved with the node's.
    topics = [t for t in recorded_topics if "/upsampled/" not in f"/{t}" and t != "/clock"]
    plan.parameters["use_sim_time"] = True
    plan.player_command = ["ros2", "bag", "play", str(path), *_PLAYER_OPTIONS, "--topics", *topics]
    return str(frame_id)


def _parse_bool(arguments: Mapping[str, str], name: str) -> bool:
    text = arguments.get(name, "false")
    if text.lower() not in ("true", "false", "1", "0"):
        raise InputError(f"{name} is {text!r}: it must be true or false")
    return text.lower() in ("true", "1")
