"""Conventions of bags from the RealSense SDK and Viewer, which differ from the ROS driver's.

The frame id holds a format version, each stream's pose is a topic, and the unit is an option.
"""

import re
from typing import Any

import numpy as np
from rosbags.interfaces import Connection

from dmsr_ros.bags.message_types import is_ros1
from dmsr_ros.transport.tf_buffer import TfBuffer, convert_transform_to_matrix, get_transform_values

_STREAM_PATTERN = r"(/device_\d+/sensor_\d+)/([A-Za-z]+)_(\d+)/"
POSE_TOPIC_PATTERN = re.compile(_STREAM_PATTERN + r"tf/\d+")
_VERSION_1_FRAME_ID = b"\1\0\0\0" + b"1"  # follows the 12 bytes of a ROS 1 header's seq and stamp


def get_frame_id(topic: str) -> str:
    """Return the frame id that the ROS driver gives this stream, or "" for other topics."""
    match = re.match(_STREAM_PATTERN, topic)
    return f"camera_{match[2].lower()}{match[3].lstrip('0')}_optical_frame" if match else ""


def get_unit_topic(depth_topic: str) -> str | None:
    """Return the topic that holds the metres per depth unit, or None for other topics."""
    match = re.match(_STREAM_PATTERN, depth_topic)
    return f"{match[1]}/option/Depth Units/value" if match else None


def strip_sdk_fields(connection: Connection, data: bytes) -> bytes:
    """Remove the float that version 1 appends to each image without declaring it."""
    is_image = connection.topic.endswith("/image/data") and is_ros1(connection)
    has_float = is_image and get_frame_id(connection.topic) and data[12:17] == _VERSION_1_FRAME_ID
    return data[:-4] if has_float else data


def add_stream_pose(tf_buffer: TfBuffer, topic: str, transform: Any) -> None:
    """Add the inverse of `<stream>/tf/N`, which maps group N's reference frame to the stream's."""
    values, frame_id = get_transform_values(transform), get_frame_id(topic)
    translation = np.linalg.inv(convert_transform_to_matrix(frame_id, values))[:3, 3].tolist()
    reference_frame_id = "/".join(topic.split("/")[-2:])
    tf_buffer.add_link(frame_id, reference_frame_id, (*translation, *values[3:6], -values[6]))
