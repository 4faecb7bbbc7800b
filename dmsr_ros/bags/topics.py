"""Assigns a bag's topics to the input roles, by message type and content."""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from dmsr_ros.bags.message_types import CAMERA_INFO, CLOUD_TYPES, IMAGE_TYPES
from dmsr_ros.bags.reader import BagReader
from dmsr_ros.settings import Settings
from dmsr_ros.settings.configuration import NO_TOPIC, get_enabled_topics, get_info_topic
from dmsr_ros.transport.clouds import is_cloud
from dmsr_ros.transport.images import decode_depth, decode_rgb, get_image_size
from dmsr_ros.transport.roles import detect_roles, find_amplitude_topic, find_candidate_topics
from dmsr_ros.transport.tf_buffer import normalize_frame_id
from dmsr_ros.utils.errors import InputError

MAX_SAMPLED_MESSAGES = 10  # per topic; a driver's first images may be blank or malformed
_CAMERA_TYPE_PATTERN = re.compile("image|video|ffmpeg|theora|h26[45]|cloud", re.IGNORECASE)
_log = logging.getLogger(__name__)


def find_camera_topics(
    bag: BagReader, named: Mapping[str, str], settings: Settings, optional: tuple[str, ...] = ()
) -> dict[str, str]:
    """Return the topics that the node would subscribe to, and those of `optional`, by role."""
    confidence = ("confidence",) if settings.uses_confidence else ()
    topics = find_topics(bag, named, ("depth",), ("rgb", *optional, *confidence, "amplitude"))
    if "rgb" not in topics and named.get("rgb") != NO_TOPIC and (unread := _describe_unread(bag)):
        _log.warning("no colour topic is used.%s", unread)
    return topics


def find_topics(
    bag: BagReader,
    named: Mapping[str, str],
    needed: tuple[str, ...] = ("depth", "rgb"),
    optional: tuple[str, ...] = (),
) -> dict[str, str]:
    """Return topics by role, with `<role>_info` for each camera that has a CameraInfo.

    `named` topics override detection. Raises `InputError` if a named topic or a `needed` role is
    missing, or if a role has several candidates.
    """
    roles = [*needed, *(role for role in optional if named.get(role) != NO_TOPIC)]
    topics = _resolve_named_topics(bag, get_enabled_topics(named), roles)
    samples = _sample_topics(bag, *IMAGE_TYPES, *CLOUD_TYPES)
    detected = detect_roles(samples)
    for role in [role for role in roles if role not in topics]:
        unused = {topic: name for topic, name in detected.items() if topic not in topics.values()}
        if role == "amplitude":
            pool = {t: samples[t] for t in samples if t in unused or t == topics["depth"]}
            if topics["depth"] in pool and (topic := find_amplitude_topic(topics["depth"], pool)):
                topics[role] = topic
        elif candidates := find_candidate_topics(role, unused):
            topics[role] = _get_single_topic(bag, role, candidates)
        elif role in needed:
            raise InputError(
                f"{bag.path} has no {role} topic; pass --{role}-topic. Its images: "
                f"{', '.join(samples) or 'none'}.{_describe_unread(bag)}"
            )
    for role in ("depth", "rgb"):
        is_missing = role in topics and f"{role}_info" not in topics
        if is_missing and (candidates := _find_info_topics(bag, topics[role])):
            topics[f"{role}_info"] = _get_single_topic(bag, f"{role}_info", candidates)
    return topics


def _resolve_named_topics(
    bag: BagReader, named: Mapping[str, str], roles: list[str]
) -> dict[str, str]:
    """Return the named topics as the bag spells them, with or without a leading slash."""
    topics: dict[str, str] = {}
    for role, name in named.items():
        type_names = (CAMERA_INFO,) if role.endswith("_info") else IMAGE_TYPES
        available = bag.list_topics(*type_names, *(CLOUD_TYPES if role == "depth" else ()))
        if topic := next((t for t in (name, f"/{name}", name.lstrip("/")) if t in available), None):
            topics[role] = topic
        elif role == "amplitude":  # a preset names it, but many recordings omit it
            _log.warning("%s has no amplitude topic %s", bag.path, name)
        elif role == "depth_info" and topics.get("depth") in bag.list_topics(*CLOUD_TYPES):
            continue  # the lens is fitted to the cloud's points
        elif role.removesuffix("_info") in roles:
            raise InputError(
                f"{bag.path} has no {role} topic {name}; of that type it has: "
                f"{', '.join(available) or 'none'}.{_describe_unread(bag)}"
            )
    return topics


def _sample_topics(bag: BagReader, *type_names: str) -> dict[str, Any]:
    """Return one message of each input topic, if possible a decodable one that is not blank."""
    samples: dict[str, Any] = {}
    for topic in [t for t in bag.list_topics(*type_names) if "/upsampled/" not in f"/{t}"]:
        for _, _, message in islice(bag.read_messages([topic]), MAX_SAMPLED_MESSAGES):
            samples.setdefault(topic, message)
            if _has_content(message):
                samples[topic] = message
                break
    return samples


def _has_content(message: Any) -> bool:
    if is_cloud(message) or hasattr(message, "k"):
        return bool(message.width)
    for decode in decode_depth, decode_rgb:
        with suppress(InputError):
            return bool((decode(message) > 0).any())
    return False


def _find_info_topics(bag: BagReader, topic: str) -> list[str]:
    """Return the sibling CameraInfo, or else the distinct ones with the frame id of `topic`."""
    if bag.topics.get(sibling := get_info_topic(topic)) == CAMERA_INFO:
        return [sibling]
    if (message := bag.read_first_message(topic)) is None:
        return []
    frame_id, size = message.header.frame_id, get_image_size(message) or (0, 0)
    pixel_count = message.width * message.height if is_cloud(message) else size[0] * size[1]
    matches: dict[object, tuple[str, bool]] = {}
    for info_topic, info in _sample_topics(bag, CAMERA_INFO).items():
        if normalize_frame_id(info.header.frame_id) == normalize_frame_id(frame_id):
            calibration = info.width, info.height, *info.k, *info.d, *info.p
            matches.setdefault(calibration, (info_topic, info.width * info.height == pixel_count))
    candidates = [name for name, has_size in matches.values() if has_size]
    candidates = candidates or [name for name, _ in matches.values()]
    return [] if is_cloud(message) and len(candidates) > 1 else candidates  # optional for a cloud


def _get_single_topic(bag: BagReader, role: str, candidates: list[str]) -> str:
    if len(candidates) > 1:
        raise InputError(
            f"{bag.path} has several {role} topics; pass --{role.replace('_', '-')}-topic with "
            f"one of: {', '.join(candidates)}"
        )
    return candidates[0]


def _describe_unread(bag: BagReader) -> str:
    """Name the camera topics whose message type cannot be decoded, such as video packets."""
    readable = (*IMAGE_TYPES, *CLOUD_TYPES)
    topics = {
        f"{connection.topic} ({connection.msgtype})"
        for connection in (*bag.connections, *bag.foreign_connections)
        if connection.msgcount and bag.topics.get(connection.topic) not in readable
        if _CAMERA_TYPE_PATTERN.search(connection.msgtype)
    }
    fix = "republish as sensor_msgs/Image or PointCloud2"
    return f" These cannot be decoded: {', '.join(sorted(topics))}; {fix}" if topics else ""
