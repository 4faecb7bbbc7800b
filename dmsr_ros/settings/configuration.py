"""Sensor presets, parameter files and topic names, for the launch file and the command line."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from dmsr_ros.settings import find_similar_name
from dmsr_ros.utils.errors import InputError
from dmsr_ros.utils.filesystem import get_resource_directory, open_yaml

NODE_NAME = "upsample"
INPUT_TOPICS = {
    "depth": "depth/image_raw",
    "depth_info": "depth/camera_info",
    "rgb": "rgb/image_raw",
    "rgb_info": "rgb/camera_info",
    "confidence": "depth/confidence",
    "amplitude": "depth/amplitude",
}
IMAGE_ROLES = tuple(role for role in INPUT_TOPICS if not role.endswith("_info"))
NO_TOPIC = "none"  # as a topic name, disables its role


@dataclass(frozen=True)
class Preset:
    """The contents of a file in config/sensors."""

    topics: dict[str, str] = field(default_factory=dict)  # by role
    parameters: dict[str, Any] = field(default_factory=dict)
    rviz_frame: str = ""


def list_sensor_names() -> list[str]:
    return sorted(path.stem for path in get_resource_directory("config").glob("sensors/*.yaml"))


def read_preset(sensor: str) -> Preset:
    """Return an empty preset for "". Raises `InputError` for an unknown sensor."""
    if not sensor:
        return Preset()
    if sensor not in list_sensor_names():
        raise InputError(f"sensor {sensor!r} is not one of {', '.join(list_sensor_names())}")
    with open_yaml(get_resource_directory("config") / "sensors" / f"{sensor}.yaml") as entries:
        return Preset(**entries)


def read_parameters(path: Path, namespace: str | None = None) -> dict[str, Any]:
    """Return this node's parameters from a ROS parameter file, or from a flat mapping.

    A `namespace` of None matches any. A setting that is indented outside `ros__parameters` applies
    to the node that encloses it, or to all. Raises `InputError` if the file is ambiguous.
    """
    node_name = "/" + f"{namespace or ''}/{NODE_NAME}".strip("/")

    def is_match(pattern: str) -> bool:
        is_in_any_namespace = namespace is None and pattern.endswith(f"/{NODE_NAME}")
        return is_in_any_namespace or fnmatchcase(node_name, pattern.replace("/**/", "*/"))

    with open_yaml(path) as entries:
        leaves = list(_walk_sections(entries, ""))
        sections = [(pattern, value) for pattern, key, value in leaves if key == "ros__parameters"]
        if not sections and not any(isinstance(value, dict) for value in entries.values()):
            return entries
        if not any(is_match(leaf[0]) for leaf in sections or leaves):
            raise InputError(f"no section is for the node {node_name}: name one `/**`")
        parameters: dict[str, Any] = {}
        for pattern, values in sorted(sections, key=lambda section: "*" not in section[0]):
            parameters |= dict(values or {}) if is_match(pattern) else {}  # an exact name wins
        for pattern, key, value in leaves:
            is_misplaced = is_match(pattern) and (not sections or find_similar_name(key, 0.85))
            if is_misplaced and parameters.setdefault(key, value) != value:
                raise InputError(f"{key} is set both inside and outside ros__parameters: keep one")
        return parameters


def _walk_sections(entries: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str, Any]]:
    """Yield (node pattern, key, value) for each `ros__parameters` mapping and each other leaf."""
    for key, value in entries.items():
        if re.fullmatch("ros_+parameters?", str(key)):
            yield prefix or "/**", "ros__parameters", value
        elif isinstance(value, dict):
            yield from _walk_sections(value, f"{prefix}/{str(key).strip('/')}")
        else:
            yield prefix or "/**", str(key), value


def strip_transport(topic: str) -> str:
    """Remove the suffix of an image_transport or point_cloud_transport plugin."""
    return re.sub("/(compressed|compressedDepth|zstd|zlib|draco|ffmpeg|theora)$", "", topic)


def get_info_topic(image_topic: str) -> str:
    """Return the sibling `camera_info` topic, as image_transport derives it."""
    return re.sub("[^/]*$", "camera_info", strip_transport(image_topic), count=1)


def choose_topics(preset: Mapping[str, str], overrides: Mapping[str, str]) -> dict[str, str]:
    """Merge topics by role. An image topic implies its sibling CameraInfo, unless one is named."""
    topics: dict[str, str] = {}
    for source in (preset, overrides):
        named = {role: topic for role, topic in source.items() if topic}
        siblings = {
            f"{role}_info": NO_TOPIC if named[role] == NO_TOPIC else get_info_topic(named[role])
            for role in ("depth", "rgb")
            if role in named
        }
        topics |= named | siblings | named  # images first, so that errors name them first
    return topics


def get_enabled_topics(topics: Mapping[str, str]) -> dict[str, str]:
    return {role: topic for role, topic in topics.items() if topic not in ("", NO_TOPIC)}
