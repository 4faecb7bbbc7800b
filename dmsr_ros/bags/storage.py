"""One interface to a single MCAP, SQLite or ROS 1 file, whether intact or damaged.

Each format has an indexed reader, and a sequential one for files without a usable index. The
latter raises where it cannot continue, and calls `on_damage` where it skips data.
"""

import io
import mmap
import re
import sqlite3
import struct
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeVar

from mcap import records
from mcap.reader import SeekingReader
from mcap.stream_reader import StreamReader, breakup_chunk
from rosbags import rosbag1
from rosbags.interfaces import Connection
from rosbags.rosbag1.reader import Header, RecordType, decompressors, read_bytes

from dmsr_ros.bags.message_types import Record, make_connection, make_mcap_connection
from dmsr_ros.utils.errors import InputError

Item = TypeVar("Item")
DamageCallback = Callable[[], None]
_ROS1_MAGIC = b"#ROSBAG V2.0\n"
# A ROS 1 chunk header: its length, then three fields in any order.
_CHUNK_FIELD = rb"(?:\x04\0\0\0op=\x05|\x09\0\0\0size=....|.\0\0\0compression=(?:none|bz2|lz4))"
_CHUNK_PATTERN = re.compile(rb".\0\0\0" + 3 * _CHUNK_FIELD, re.DOTALL)
# The connections, a reader of some topics from a log time on, and the last log time.
_Index = tuple[list[Connection], Callable[[Collection[str], int], Iterable[Record]], int]


class Storage(NamedTuple):
    connections: list[Connection]  # with their message counts
    read_records: Callable[[Collection[str]], Iterable[Record]]  # of the given topics


def open_storage(path: Path, cleanup: ExitStack, on_damage: DamageCallback) -> Storage:
    """Open `path` by its index, or else sequentially. `cleanup` receives the open handles."""
    open_index, scan = _READERS[path.suffix]
    path.open("rb").close()  # raises if permission is denied, which is not damage

    def read_indexed(topics: Collection[str]) -> Iterator[Record]:
        log_times = range(end_time + 1)
        return _skip_damage(partial(read_from, topics), itemgetter(1), log_times, on_damage)

    with suppress(Exception):  # a missing or damaged index can raise any type
        listed, read_from, end_time = open_index(path, cleanup)
        return Storage(listed, read_indexed)

    def read_records(topics: Collection[str] | None) -> Iterator[Record]:
        try:
            yield from (r for r in scan(path, on_damage) if topics is None or r[0].topic in topics)
        except Exception:
            on_damage()

    connections, counts = {}, Counter[int]()
    for connection, _, _ in read_records(None):
        connections[connection.id] = connection
        counts[connection.id] += 1
    return Storage([c._replace(msgcount=counts[c.id]) for c in connections.values()], read_records)


def _skip_damage(
    read_from: Callable[[int], Iterable[Item]],
    get_position: Callable[[Item], int],
    positions: range,
    on_damage: DamageCallback,
) -> Iterator[Item]:
    """Yield every readable item. Positions are ascending log times or row ids.

    After an error, exponential and then binary search find the next readable position.
    """

    def is_readable(position: int) -> bool:
        try:
            next(iter(read_from(position)), None)
        except Exception:
            return False
        return True

    start = positions.start
    while True:
        damaged = start
        try:
            for item in read_from(start):
                damaged = max(damaged, get_position(item))
                yield item
            return
        except Exception:
            on_damage()
        step = 1
        while not is_readable(start := damaged + step):
            if start > positions.stop:
                return
            damaged, step = start, 2 * step
        while start - damaged > 1:
            middle = (damaged + start) // 2
            damaged, start = (damaged, middle) if is_readable(middle) else (middle, start)


def _open_mcap(path: Path, cleanup: ExitStack) -> _Index:
    reader = SeekingReader(cleanup.enter_context(path.open("rb")), validate_crcs=True)
    summary = reader.get_summary()
    if not (summary and summary.statistics and summary.chunk_indexes and summary.channels):
        raise LookupError("no index")  # the library would sort the whole file in memory
    counts = summary.statistics.channel_message_counts
    connections = {
        key: make_mcap_connection(channel, summary.schemas)._replace(msgcount=counts.get(key, 0))
        for key, channel in summary.channels.items()
    }

    def read_from(topics: Collection[str], start: int) -> Iterator[Record]:
        for _, channel, message in reader.iter_messages(topics, starting_at=start):
            yield connections[channel.id], message.log_time, message.data

    return [*connections.values()], read_from, summary.statistics.message_end_time


def _scan_mcap(path: Path, on_damage: DamageCallback) -> Iterator[Record]:
    schemas, connections = {}, {}
    with path.open("rb") as file:
        for outer in StreamReader(file, emit_chunks=True).records:
            # Outside a chunk, the library returns a truncated last message without an error.
            if isinstance(outer, records.Message) and not file.peek(1):
                raise EOFError
            try:
                inner = isinstance(outer, records.Chunk) and breakup_chunk(outer, validate_crc=True)
                for record in inner or [outer]:
                    if isinstance(record, records.Schema):
                        schemas[record.id] = record
                    elif isinstance(record, records.Channel):
                        connections[record.id] = make_mcap_connection(record, schemas)
                    elif isinstance(record, records.Message):
                        yield connections[record.channel_id], record.log_time, record.data
            except Exception:  # damaged data can raise any type
                on_damage()


def _open_ros1(path: Path, cleanup: ExitStack) -> _Index:
    reader = cleanup.enter_context(rosbag1.Reader(path))

    def read_from(topics: Collection[str], start: int) -> Iterable[Record]:
        return reader.messages([c for c in reader.connections if c.topic in topics], start)

    return reader.connections, read_from, reader.end_time - 1


def _scan_ros1(path: Path, on_damage: DamageCallback) -> Iterator[Record]:
    on_damage()  # a ROS 1 bag lacks an index only if its recorder did not finish
    with path.open("rb") as file:
        if file.read(len(_ROS1_MAGIC)) != _ROS1_MAGIC:
            raise InputError(f"{path} is not a ROS 1 bag")
        connections: dict[int, Connection] = {}
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
            while True:
                offset = file.tell()
                try:
                    for record in _parse_ros1_records(file, len(contents), connections):
                        offset = file.tell() - 1
                        yield record
                    return
                except Exception:
                    if not (next_chunk := _CHUNK_PATTERN.search(contents, offset + 1)):
                        return
                    file.seek(next_chunk.start())


def _parse_ros1_records(
    stream: BinaryIO, end: int, connections: dict[int, Connection]
) -> Iterator[Record]:
    while stream.tell() < end:
        header = Header.read(stream)
        (size,), opcode = struct.unpack("<I", stream.read(4)), header.get_uint8("op")
        if opcode == RecordType.CHUNK:
            # The records of an uncompressed chunk follow in the stream, even if it is truncated.
            if (compression := header.get_string("compression")) != "none":
                chunk = decompressors[compression](read_bytes(stream, size))
                yield from _parse_ros1_records(io.BytesIO(chunk), len(chunk), connections)
            continue
        data = read_bytes(stream, size)
        if opcode == RecordType.MSGDATA:
            yield connections[header.get_uint32("conn")], header.get_time("time"), data
        elif opcode == RecordType.CONNECTION:
            fields = Header.read(io.BytesIO(struct.pack("<I", size) + data))
            meta = {name: fields.get_string(name) for name in fields}
            index, topic = header.get_uint32("conn"), header.get_string("topic")
            connections[index] = make_connection(
                index, topic, meta["type"], "ros1", meta["message_definition"], meta
            )


def _connect_sqlite(path: Path) -> sqlite3.Connection:
    has_log = path.with_name(path.name + "-wal").exists()  # left by a recorder that was killed
    uri = f"{path.resolve().as_uri()}?mode=ro&immutable={int(not has_log)}"
    return sqlite3.connect(uri, uri=True)


def _read_sqlite_connections(database: sqlite3.Connection) -> dict[int, Connection]:
    definitions = {}
    with suppress(sqlite3.Error):  # absent before schema version 4
        query = "SELECT topic_type, encoded_message_definition FROM message_definitions"
        definitions = dict(database.execute(query))
    connections, rows = {}, database.execute("SELECT * FROM topics")
    for values in rows:
        row = dict(zip((column[0] for column in rows.description), values, strict=True))
        row["topic_type_hash"] = row.get("type_description_hash")
        encoding, definition = row["serialization_format"], definitions.get(row["type"], "")
        connections[row["id"]] = make_connection(
            row["id"], row["name"], row["type"], encoding, definition, row
        )
    return connections


def _open_sqlite(path: Path, cleanup: ExitStack) -> _Index:
    database = cleanup.enter_context(closing(_connect_sqlite(path)))
    counts = dict(database.execute("SELECT topic_id, COUNT(*) FROM messages GROUP BY topic_id"))
    connections = {
        key: connection._replace(msgcount=counts.get(key, 0))
        for key, connection in _read_sqlite_connections(database).items()
    }

    def read_from(topics: Collection[str], start: int) -> Iterator[Record]:
        keys = [key for key, connection in connections.items() if connection.topic in topics]
        query = (
            "SELECT topic_id, timestamp, data FROM messages WHERE timestamp >= ? "
            f"AND topic_id IN ({','.join('?' * len(keys))}) ORDER BY timestamp"
        )
        for key, log_time, data in database.execute(query, (start, *keys)):
            yield connections[key], log_time, data

    (last_time,) = database.execute("SELECT MAX(timestamp) FROM messages").fetchone()
    return [*connections.values()], read_from, last_time or 0


def _scan_sqlite(path: Path, on_damage: DamageCallback) -> Iterator[Record]:
    on_damage()
    with closing(_connect_sqlite(path)) as database:
        database.execute("PRAGMA writable_schema=ON")  # makes SQLite accept a truncated file
        connections = _read_sqlite_connections(database)

        def read_from(first_id: int) -> Iterator[tuple[int, Record]]:
            query = "SELECT id, topic_id, timestamp, data FROM messages WHERE id >= ? ORDER BY id"
            for row_id, key, log_time, data in database.execute(query, (first_id,)):
                yield row_id, (connections[key], int(log_time), bytes(memoryview(data)))

        row_ids = range(path.stat().st_size)
        for _, record in _skip_damage(read_from, itemgetter(0), row_ids, on_damage):
            yield record


_READERS = {
    ".mcap": (_open_mcap, _scan_mcap),
    ".db3": (_open_sqlite, _scan_sqlite),
    ".bag": (_open_ros1, _scan_ros1),
}
