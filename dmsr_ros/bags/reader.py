"""Reads a recording in any supported format, in one file or several, intact or damaged."""

import logging
import re
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import zstandard
from rosbags.interfaces import Connection

from dmsr_ros.bags import realsense
from dmsr_ros.bags.message_types import (
    Record,
    deserialize_message,
    get_foreign_encoding,
    get_message_type,
    is_ros1,
)
from dmsr_ros.bags.storage import Storage, open_storage
from dmsr_ros.utils.errors import InputError
from dmsr_ros.utils.filesystem import open_yaml

_STORAGE_PATTERN = re.compile(r"\.(mcap|db3|bag)(\.zstd?)?$")
_log = logging.getLogger(__name__)


class BagReader(ExitStack):
    """A context manager for a bag directory or file. Raises `InputError` if it has no message.

    Attributes:
        connections: Those that hold ROS messages.
        foreign_connections: Those in another serialization format, which are never read.
        topics: The ROS 2 message type of each topic that has messages.
        counts: The number of messages on each topic.
        damage: Descriptions of the data that was found unreadable so far.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        if not path.exists():
            raise InputError(f"{path} does not exist")
        self.path = path
        self.damage: list[str] = []
        self._storages = {file.name: self._open_file(file) for file in self._list_files()}
        connections = [c for storage in self._storages.values() for c in storage.connections]
        self.connections = [c for c in connections if not get_foreign_encoding(c)]
        self.foreign_connections = [c for c in connections if get_foreign_encoding(c)]
        self.counts = Counter[str]()
        self.topics: dict[str, str] = {}
        for connection in self.connections:
            if connection.msgcount > self.counts[connection.topic]:  # a topic may mix types
                self.topics[connection.topic] = get_message_type(connection)
            self.counts[connection.topic] += connection.msgcount
        if not self.topics:
            self.close()
            foreign = ", ".join(f"{c.topic} is {get_foreign_encoding(c)}" for c in connections)
            detail = f": {foreign}" if self.foreign_connections else ""
            raise InputError(f"{path} is no bag, or holds no complete ROS message{detail}")

    def list_topics(self, *type_names: str) -> list[str]:
        return [topic for topic, type_name in self.topics.items() if type_name in type_names]

    def read_records(self, topics: Collection[str]) -> Iterator[Record]:
        """Yield the serialized messages of `topics`, file by file, in recording order."""
        for name, storage in self._storages.items():
            # Some damage raises no error: messages vanish, and only the index lists them.
            listed_count = sum(c.msgcount for c in storage.connections if c.topic in topics)
            missing_count = listed_count
            for connection, log_time, data in storage.read_records(topics) if listed_count else ():
                # With per-message compression. CDR never starts with the Zstandard magic number.
                if data[:4] == zstandard.FRAME_HEADER and not is_ros1(connection):
                    with suppress(zstandard.ZstdError):
                        data = zstandard.ZstdDecompressor().decompressobj().decompress(data)
                missing_count -= 1
                if not get_foreign_encoding(connection):
                    yield connection, log_time, data
            if missing_count > 0:
                self._report_damaged_file(name)
                self.report_damage(
                    f"{name}: {missing_count} of {listed_count} messages are unreadable"
                )

    def decode_message(self, connection: Connection, data: bytes) -> Any:
        """Raises `InputError` if `data` is malformed, or not of its topic's main type."""
        if get_message_type(connection) != (expected := self.topics.get(connection.topic)):
            raise InputError(f"a message on {connection.topic} is not a {expected}")
        message = deserialize_message(connection, realsense.strip_sdk_fields(connection, data))
        if hasattr(message, "header") and (frame_id := realsense.get_frame_id(connection.topic)):
            message.header.frame_id = frame_id
        return message

    def read_messages(self, topics: Collection[str]) -> Iterator[tuple[str, int, Any]]:
        """Yield (topic, log time in ns, message). Malformed messages are reported and skipped."""
        for connection, log_time, data in self.read_records(topics):
            try:
                yield connection.topic, log_time, self.decode_message(connection, data)
            except InputError as error:
                self.report_damage(str(error))

    def read_first_message(self, topic: str) -> Any:
        """Return the first readable message, or None."""
        return next((message for _, _, message in self.read_messages([topic])), None)

    def report_damage(self, text: str) -> None:
        if text not in self.damage:
            self.damage.append(text)
            _log.warning("%s", text)

    def _report_damaged_file(self, name: str) -> None:
        self.report_damage(f"{name} is cut off or damaged: using its complete messages")

    def _list_files(self) -> list[Path]:
        """Return the storage files in natural order. Their own indexes replace metadata.yaml."""
        if not self.path.is_dir():
            return [self.path] if _STORAGE_PATTERN.search(self.path.name) else []
        names = {file.name for file in self.path.glob("[!.]*") if file.is_file()}
        listed_names = set()
        with suppress(OSError, InputError), open_yaml(self.path / "metadata.yaml") as metadata:
            paths = metadata["rosbag2_bagfile_information"]["relative_file_paths"]
            listed_names = {Path(path).name for path in paths}
        for name in sorted(listed_names - names):
            self.report_damage(f"{name} is listed in metadata.yaml, but missing from {self.path}")
        # `ros2 bag play` leaves a decompressed copy beside each compressed file.
        ordered = sorted(
            filter(_STORAGE_PATTERN.search, names), key=lambda n: (n in listed_names, -len(n))
        )
        unique = {re.sub(r"\.zstd?$", "", name): name for name in ordered}.values()
        sort_key = partial(re.sub, r"\d+", lambda digits: digits[0].zfill(20))
        return [self.path / name for name in sorted(unique, key=sort_key)]

    def _open_file(self, path: Path) -> Storage:
        on_damage = partial(self._report_damaged_file, path.name)
        if path.suffix.startswith(".zst"):
            compressed = path
            path = Path(self.enter_context(tempfile.TemporaryDirectory()), compressed.stem)
            with compressed.open("rb") as source, path.open("wb") as target:
                try:
                    zstandard.ZstdDecompressor().copy_stream(source, target)
                except zstandard.ZstdError:
                    on_damage()
        return open_storage(path, self, on_damage)
