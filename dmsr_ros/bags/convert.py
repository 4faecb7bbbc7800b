"""Copies a bag and adds the node's outputs."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

from rosbags.interfaces import Connection
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from dmsr_ros.bags.message_types import get_foreign_encoding, is_ros1, make_header, make_message
from dmsr_ros.bags.playback import Playback
from dmsr_ros.bags.reader import BagReader
from dmsr_ros.bags.topics import find_camera_topics
from dmsr_ros.bags.writer import BagWriter
from dmsr_ros.inference.selection import has_nvidia_driver
from dmsr_ros.pipeline import Pipeline
from dmsr_ros.settings import Settings
from dmsr_ros.transport.frames import Frame
from dmsr_ros.transport.statistics import FrameStatistics
from dmsr_ros.utils.errors import InputError
from dmsr_ros.utils.filesystem import replace_atomically

MAX_WORKER_COUNT = 4  # beyond that, the disk is the bottleneck
MAX_PENDING_WRITES = 256  # bounds memory if other topics are much faster than the camera
FrameOutputs = tuple[dict[str, Any], dict[str, str]]  # messages by topic, and notices by kind
Write = tuple[Connection | Future[FrameOutputs], int, bytes]  # a record, or a frame in progress


def convert_bag(
    source: Path,
    target: Path,
    settings: Settings,
    named_topics: Mapping[str, str],
    output_topics: Sequence[str],
) -> tuple[FrameStatistics, dict[str, str]]:
    """Write `target` atomically. Return the frame counts, and the input topics by role.

    Raises `InputError` if `target` exists or if no frame is usable, and `OSError` if writing fails.
    """
    _check_absent(target)
    if target.suffix == ".bag" and target.resolve().parent == source.resolve():
        raise InputError(f"{target} would become a part of {source}: write it somewhere else")
    statistics = FrameStatistics()
    with BagReader(source) as bag:
        if existing := [topic for topic in output_topics if f"/{topic}" in bag.topics]:
            raise InputError(f"{source} has /{existing[0]} already: convert the original recording")
        if target.suffix == ".bag" and not all(map(is_ros1, bag.connections)):
            raise InputError("a ROS 2 bag is written as a directory: omit .bag from the name")
        topics = find_camera_topics(bag, named_topics, settings)
        playback = Playback(bag, topics, settings, statistics)
        pool = _PipelinePool(playback.settings, output_topics)
        with pool, replace_atomically(target) as temporary_path:
            _check_absent(target)  # another process may have held the lock until now
            with BagWriter(temporary_path) as writer, logging_redirect_tqdm():
                writes = _generate_writes(bag, playback, pool, statistics)
                _write_messages(bag, writer, _read_ahead(writes, pool.worker_count), statistics)
            if not statistics.published:
                raise InputError(f"no frame of {source} can be used: {statistics.describe_drops()}")
            _check_absent(target)
    return statistics, topics


def _check_absent(target: Path) -> None:
    if target.exists() or target.is_symlink():
        raise InputError(f"{target} exists, and is never overwritten: choose another name")


class _PipelinePool(ExitStack):
    """Round-robin workers. Each pipeline is created, used and closed on its own thread."""

    def __init__(self, settings: Settings, output_topics: Sequence[str]) -> None:
        super().__init__()
        core_count = settings.threads or os.cpu_count() or 1
        is_sequential = settings.temporal or (settings.backend != "cpu" and has_nvidia_driver())
        self.worker_count = 1 if is_sequential else min(core_count, MAX_WORKER_COUNT)
        settings = replace(settings, threads=core_count // self.worker_count)
        workers = []
        for _ in range(self.worker_count):
            executor = ThreadPoolExecutor(1)
            self.push(partial(self._stop_executor, executor))
            pipeline = executor.submit(Pipeline, settings, offline=True).result()
            self.callback(executor.submit, pipeline.close)
            workers.append((executor, pipeline))
        self._workers, self._output_topics = cycle(workers), output_topics

    def submit_frame(self, frame: Frame) -> Future[FrameOutputs]:
        executor, pipeline = next(self._workers)
        return executor.submit(self._process_frame, frame, pipeline)

    def _process_frame(self, frame: Frame, pipeline: Pipeline) -> FrameOutputs:
        processed, stride = frame.run_pipeline(pipeline), pipeline.settings.cloud_stride
        make_frame_header = partial(make_header, frame.stamp_ns)
        messages = processed.make_messages(
            make_message, self._output_topics, make_frame_header, stride
        )
        return dict(messages), processed.notices

    @staticmethod
    def _stop_executor(executor: ThreadPoolExecutor, error_type: object, *_: object) -> None:
        executor.shutdown(wait=error_type is not KeyboardInterrupt)  # the worker may be compiling


def _generate_writes(
    bag: BagReader, playback: Playback, pool: _PipelinePool, statistics: FrameStatistics
) -> Iterator[Write]:
    """Yield each record, followed by the frames that it completes."""
    log_time, records = 0, bag.read_records(bag.topics)
    for connection, log_time, data in tqdm(records, total=bag.counts.total(), unit="message"):
        yield connection, log_time, data
        if connection.topic not in playback.topics:
            continue
        try:
            message = bag.decode_message(connection, data)
        except InputError as error:
            statistics.record_error(error)
            continue
        for frame in playback.add_message(connection.topic, log_time, message):
            yield pool.submit_frame(frame), log_time, b""
    for frame in playback.flush_frames():
        yield pool.submit_frame(frame), log_time, b""


def _read_ahead(writes: Iterable[Write], max_frame_count: int) -> Iterator[Write]:
    """Yield `writes` in order, but late enough that every worker has a frame."""
    queue, frame_count = deque[Write](), 0
    for write in writes:
        queue.append(write)
        frame_count += isinstance(write[0], Future)
        while frame_count > max_frame_count or len(queue) > MAX_PENDING_WRITES:
            frame_count -= isinstance(queue[0][0], Future)
            yield queue.popleft()
    yield from queue


def _write_messages(
    bag: BagReader, writer: BagWriter, writes: Iterable[Write], statistics: FrameStatistics
) -> None:
    for connection in bag.foreign_connections:
        topic, encoding = connection.topic, get_foreign_encoding(connection)
        bag.report_damage(f"{topic} is not copied: it holds {encoding} data, not ROS messages")
    for connection in bag.connections:
        try:
            writer.add_connection(connection)
        except InputError as error:
            bag.report_damage(f"{error}, and is not copied")
    for source, log_time, data in writes:
        try:
            if isinstance(source, Future):
                messages, notices = source.result()
                for topic, message in messages.items():
                    writer.write_message(f"/{topic}", log_time, message)
                statistics.record_frame(notices)
            else:
                writer.copy_record(source, log_time, data)
        except InputError as error:
            if isinstance(source, Future):
                statistics.record_error(error)
            else:
                bag.report_damage(f"{error}, and is not copied")
