"""Connections and messages of every storage format. ROS 1 messages are read in ROS 2 form."""

import array
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import yaml
from mcap.records import Channel, Schema
from rosbags import interfaces
from rosbags.interfaces import Connection, ConnectionExtRosbag1, ConnectionExtRosbag2
from rosbags.rosbag2.metadata import parse_qos
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from rosbags.typesys.msg import normalize_msgtype
from rosbags.typesys.store import Typestore

from dmsr_ros.transport.stamps import NS_PER_SECOND
from dmsr_ros.utils.errors import InputError

Record = tuple[Connection, int, bytes]  # with the log time in ns, and the serialized message
CAMERA_INFO, TF_MESSAGE = "sensor_msgs/msg/CameraInfo", "tf2_msgs/msg/TFMessage"
IMAGE_TYPES = ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage")
CLOUD_TYPES = ("sensor_msgs/msg/PointCloud2", "point_cloud_interfaces/msg/CompressedPointCloud2")
_COMPRESSED_CLOUD_DEFINITION = (
    "std_msgs/Header header\nuint32 height\nuint32 width\nsensor_msgs/PointField[] fields\n"
    "bool is_bigendian\nuint32 point_step\nuint32 row_step\nuint8[] compressed_data\n"
    "bool is_dense\nstring format"
)


@cache
def get_standard_typestore() -> Typestore:
    """The input types are the same in every ROS 2 release, so a bag needs no definitions."""
    typestore = get_typestore(Stores.ROS2_HUMBLE)
    typestore.register(get_types_from_msg(_COMPRESSED_CLOUD_DEFINITION, CLOUD_TYPES[1]))
    return typestore


def make_connection(
    index: int, topic: str, type_name: str, encoding: str, definition: str, meta: Mapping[str, str]
) -> Connection:
    """`encoding` is the serialization format, and `meta` has the keys of an MCAP channel."""
    extension: ConnectionExtRosbag1 | ConnectionExtRosbag2
    if encoding == "ros1":
        extension = ConnectionExtRosbag1(None, int(meta.get("latching") in ("1", "true", "True")))
    else:
        extension = ConnectionExtRosbag2(encoding, [])
        with suppress(Exception):  # a malformed QoS profile must not cost the messages
            profiles = parse_qos(yaml.safe_load(meta["offered_qos_profiles"]) or [])
            extension = ConnectionExtRosbag2(encoding, profiles)
    if type_name.count("/") == 1:
        type_name = normalize_msgtype(type_name)
    digest = meta.get("md5sum" if encoding == "ros1" else "topic_type_hash") or ""
    msgdef = interfaces.MessageDefinition(interfaces.MessageDefinitionFormat.MSG, definition)
    return Connection(index, topic, type_name, msgdef, digest, 0, extension, None)


def make_mcap_connection(channel: Channel, schemas: Mapping[int, Schema]) -> Connection:
    schema = schemas[channel.schema_id] if channel.schema_id else None
    name, definition = (schema.name, schema.data.decode(errors="replace")) if schema else ("", "")
    return make_connection(
        channel.id, channel.topic, name, channel.message_encoding, definition, channel.metadata
    )


def get_foreign_encoding(connection: Connection) -> str | None:
    """Return the serialization format, such as `protobuf`, unless it holds ROS messages."""
    encoding = getattr(connection.ext, "serialization_format", "cdr")
    return None if encoding == "cdr" and "/" in connection.msgtype else encoding or "raw"


def is_ros1(connection: Connection) -> bool:
    return isinstance(connection.ext, ConnectionExtRosbag1)


def get_message_type(connection: Connection) -> str:
    return TF_MESSAGE if connection.msgtype == "tf/msg/tfMessage" else connection.msgtype


def deserialize_message(connection: Connection, data: bytes) -> Any:
    """Return the ROS 2 message in `data`. Raises `InputError` if it is malformed."""
    typestore, type_name = get_standard_typestore(), get_message_type(connection)
    try:
        cdr = typestore.ros1_to_cdr(data, type_name) if is_ros1(connection) else data
        return typestore.deserialize_cdr(cdr, type_name)
    except Exception as error:  # the generated decoders can raise any type
        raise InputError(f"a message on {connection.topic} is damaged") from error


def make_message(name: str, /, **fields: Any) -> Any:
    """The `MessageFactory` for bags: return rosbags' `sensor_msgs/msg/<name>`."""
    for key, value in fields.items():
        if isinstance(value, array.array | memoryview):
            fields[key] = np.asarray(value)
    return get_standard_typestore().types[f"sensor_msgs/msg/{name}"](**fields)


def make_header(stamp_ns: int, frame_id: str) -> Any:
    types: dict[str, Any] = get_standard_typestore().types
    stamp = types["builtin_interfaces/msg/Time"](*divmod(stamp_ns, NS_PER_SECOND))
    return types["std_msgs/msg/Header"](stamp, frame_id)
