"""Writes a ROS 2 bag or, if the name ends in .bag, a ROS 1 bag.

ROS 2 bags use SQLite, the only storage format that every distribution plays as installed.
"""

import re
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from rosbags import rosbag1, rosbag2
from rosbags.convert.converter import LATCH
from rosbags.interfaces import Connection
from rosbags.typesys import Stores, TypesysError, get_types_from_msg, get_typestore

from dmsr_ros.bags import realsense
from dmsr_ros.bags.message_types import get_message_type, get_standard_typestore, is_ros1
from dmsr_ros.utils.errors import InputError

_UNKNOWN_HASH = "RIHS01_" + "0" * 64
_REPLACED_TYPES = (  # take their ROS 2 definitions when a ROS 1 bag is translated
    "builtin_interfaces/msg/Duration",
    "builtin_interfaces/msg/Time",
    "std_msgs/msg/Header",
    "sensor_msgs/msg/CameraInfo",
    "sensor_msgs/msg/RegionOfInterest",
    "tf2_msgs/msg/TFMessage",
)


@contextmanager
def _wrap_sqlite_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise OSError(f"the new bag cannot be written: {error}") from error


@contextmanager
def _open_ros2_writer(path: Path) -> Iterator[rosbag2.Writer]:
    """rosbags parses the path as a URI, so it gets a symbolic link without `#`, `?` or `%`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    safe_path = path.with_name(re.sub("[#?%]", "_", path.name))
    with tempfile.TemporaryDirectory() as directory, ExitStack() as cleanup:
        parent = Path(directory, "parent")
        parent.symlink_to(path.parent.resolve())
        with _wrap_sqlite_errors():
            writer = cleanup.enter_context(rosbag2.Writer(parent / safe_path.name, version=8))
        yield writer
        with _wrap_sqlite_errors():
            cleanup.close()
    safe_path.rename(path)


class BagWriter(ExitStack):
    """A context manager for a new bag. Raises `OSError` if writing fails. Log times are in ns."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._is_ros1 = path.suffix == ".bag"
        self._connections: dict[tuple[str, str], Connection] = {}
        self._translated_types = get_typestore(Stores.EMPTY)  # of a ROS 1 source, in ROS 2 form
        standard = get_standard_typestore().fielddefs
        self._translated_types.register({name: standard[name] for name in _REPLACED_TYPES})
        self._writer: Any = self.enter_context(
            rosbag1.Writer(path) if self._is_ros1 else _open_ros2_writer(path)
        )

    @_wrap_sqlite_errors()
    def add_connection(self, source: Connection) -> None:
        """Declare another bag's connection. Raises `InputError` if it cannot be translated."""
        try:
            options = self._get_connection_options(source)
            if (key := (source.topic, source.msgtype)) not in self._connections:
                type_name = source.msgtype if self._is_ros1 else get_message_type(source)
                target = self._connections.get((source.topic, type_name))
                target = target or self._writer.add_connection(source.topic, type_name, **options)
                self._connections[key] = self._connections[source.topic, type_name] = target
        except (TypesysError, KeyError) as error:
            raise InputError(f"{source.topic} has no valid message definition") from error

    @_wrap_sqlite_errors()
    def copy_record(self, source: Connection, log_time: int, data: Any) -> None:
        """Write a serialized message. Raises `InputError` if it cannot be translated."""
        if not (target := self._connections.get((source.topic, source.msgtype))):
            return  # `add_connection` has refused it
        if is_ros1(source) and not self._is_ros1:
            try:
                data = realsense.strip_sdk_fields(source, data)
                data = self._translated_types.ros1_to_cdr(data, target.msgtype)
            except Exception as error:  # the generated translators can raise any type
                raise InputError(
                    f"a damaged message on {source.topic} has no ROS 2 form"
                ) from error
        self._writer.write(target, log_time, data)

    @_wrap_sqlite_errors()
    def write_message(self, topic: str, log_time: int, message: Any) -> None:
        type_name, typestore = message.__msgtype__, get_standard_typestore()
        if (topic, type_name) not in self._connections:
            definitions = get_typestore(Stores.ROS1_NOETIC) if self._is_ros1 else typestore
            self._connections[topic, type_name] = self._writer.add_connection(
                topic, type_name, typestore=definitions
            )
        data = typestore.serialize_cdr(message, type_name)
        data = typestore.cdr_to_ros1(data, type_name) if self._is_ros1 else data
        self._writer.write(self._connections[topic, type_name], log_time, data)

    def _get_connection_options(self, source: Connection) -> dict[str, Any]:
        """Return rosbags' `add_connection` arguments. Standard types fill in what is missing."""
        extension: Any = source.ext
        type_name, definition, digest = source.msgtype, source.msgdef.data, source.digest
        if not is_ros1(source):
            if type_name in (typestore := get_standard_typestore()).fielddefs:
                definition = definition or typestore.generate_msgdef(type_name, ros_version=2)[0]
                digest = digest or typestore.hash_rihs01(type_name)
            qos = extension.offered_qos_profiles
            return {
                "msgdef": definition,
                "rihs01": digest or _UNKNOWN_HASH,
                "offered_qos_profiles": qos,
            }
        if not definition.strip() and type_name not in _REPLACED_TYPES:
            definition = get_typestore(Stores.ROS1_NOETIC).generate_msgdef(type_name)[0]
        if self._is_ros1:  # "*" is ROS 1's wildcard checksum
            return {"msgdef": definition, "md5sum": digest or "*", "latching": extension.latching}
        types, known = get_types_from_msg(definition, type_name), self._translated_types.fielddefs
        self._translated_types.register({n: t for n, t in types.items() if n not in known})
        # tf2 receives only a latched /tf_static, and not every ROS 1 recorder stores the flag.
        qos = LATCH if extension.latching or source.topic.endswith("tf_static") else []
        return {"typestore": self._translated_types, "offered_qos_profiles": qos}
