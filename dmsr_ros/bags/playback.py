"""Plays a bag's messages through the same `FrameAssembler` as the node uses."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from dmsr_ros.bags import realsense
from dmsr_ros.bags.message_types import CLOUD_TYPES, IMAGE_TYPES, TF_MESSAGE
from dmsr_ros.bags.reader import BagReader
from dmsr_ros.settings import Settings
from dmsr_ros.transport.frame_assembler import FrameAssembler
from dmsr_ros.transport.frames import Frame
from dmsr_ros.transport.statistics import FrameStatistics
from dmsr_ros.transport.tf_buffer import get_tf_namespaces
from dmsr_ros.utils.errors import InputError

COLOUR_TIMEOUT_S = 0.4  # of log time; offline, latency does not matter


class Playback:
    """Yields the frames of `bag` when iterated, or from messages passed to `add_message`.

    `topics` maps roles to topics, and `statistics` counts the dropped frames. Raises `InputError`
    if the depth has no calibration or no known unit.

    Attributes:
        settings: The given settings, with offline timeouts and the bag's depth unit.
        topics: All topics that `add_message` needs.
    """

    def __init__(
        self,
        bag: BagReader,
        topics: Mapping[str, str],
        settings: Settings,
        statistics: FrameStatistics,
    ) -> None:
        depth_topic, clouds = topics["depth"], bag.list_topics(*CLOUD_TYPES)
        if settings.sync == "exact":  # message_filters needs ROS, so bags always pair by `nearest`
            settings = replace(settings, sync_tolerance=1e-9)
        self.settings = replace(
            settings,
            colour_wait=settings.colour_wait or COLOUR_TIMEOUT_S,
            depth_scale=settings.depth_scale or _read_depth_scale(bag, depth_topic),
        )
        if not (settings.calibration or "depth_info" in topics or depth_topic in clouds):
            raise InputError(
                f"{bag.path} has no CameraInfo for {depth_topic}: pass --calibration"
                + (f", or --depth-topic with its cloud ({', '.join(clouds)})" if clouds else "")
            )
        self._assembler = FrameAssembler(
            self.settings,
            depth_topic,
            topics.get("rgb", ""),
            statistics.record_drop,
            expected=topics,
            offline=True,
        )
        # CameraInfo that was published only once applies from the start of the bag.
        tracker = self._assembler.rig_tracker
        cameras = {role: topics[role] for role in ("depth", "rgb") if role in topics}
        for role, topic in cameras.items():
            if (image := bag.read_first_message(topic)) is None:
                raise InputError(f"{bag.path} has no readable message on {topic}")
            tracker.record_image(role, image)
            if info := bag.read_first_message(topics.get(f"{role}_info", "")):
                tracker.add_info(role, info)
        self._bag, self._tf_ranks = bag, _rank_tf_topics(bag, cameras.values())
        self._preload_transforms()
        self._input_topics = {role: topic for role, topic in topics.items() if role != "truth"}
        self.topics = {*self._input_topics.values(), *self._tf_ranks}

    def add_message(self, topic: str, log_time: int, message: Any) -> list[Frame]:
        """Return the frames that are ready at `log_time`, in ns."""
        frames = self._assembler.poll_frames(log_time)
        if topic in self._tf_ranks:
            self._add_transforms(topic, message)
            frames += self._assembler.poll_frames(log_time)
        for role, input_topic in self._input_topics.items():
            if input_topic == topic:
                frames += self._assembler.add_message(role, message, log_time)
        return frames

    def flush_frames(self) -> list[Frame]:
        """Return the frames that are still pending at the end of the bag."""
        return self._assembler.poll_frames(math.inf)

    def __iter__(self) -> Iterator[Frame]:
        for topic, log_time, message in self._bag.read_messages(self.topics):
            yield from self.add_message(topic, log_time, message)
        yield from self.flush_frames()

    def _add_transforms(self, topic: str, message: Any) -> None:
        tf_buffer = self._assembler.rig_tracker.tf_buffer
        tf_buffer.add_message(message, static=_is_static(topic), rank=self._tf_ranks[topic])

    def _preload_transforms(self) -> None:
        """Apply each frame's first transform from the start of the bag."""
        bag, tracker, loaded = self._bag, self._assembler.rig_tracker, set[tuple[str, int]]()
        for topic in filter(realsense.POSE_TOPIC_PATTERN.fullmatch, bag.topics):
            if transform := bag.read_first_message(topic):
                realsense.add_stream_pose(tracker.tf_buffer, topic, transform)
        for is_static in True, False:
            topics = [topic for topic in self._tf_ranks if _is_static(topic) == is_static]
            for topic, _, message in bag.read_messages(topics):
                if not is_static and (tracker.has_pose() or not tracker.needs_extrinsics):
                    return
                rank = self._tf_ranks[topic]
                new = [t for t in message.transforms if (t.child_frame_id, rank) not in loaded]
                loaded.update((transform.child_frame_id, rank) for transform in new)
                self._add_transforms(topic, SimpleNamespace(transforms=new))


def _is_static(tf_topic: str) -> bool:
    return "static" in tf_topic.rpartition("/")[2]


def _rank_tf_topics(bag: BagReader, image_topics: Iterable[str]) -> dict[str, int]:
    """Return the TF topics that apply to the cameras. A higher rank overrides a lower one."""
    namespaces = {topic: get_tf_namespaces([topic])[-1] for topic in bag.list_topics(TF_MESSAGE)}
    ranked = get_tf_namespaces(image_topics)
    # A single robot may have its TF tree in a namespace, and its cameras outside it.
    others = set(namespaces.values()) - set(ranked)
    if len(others) == 1 and others.isdisjoint(get_tf_namespaces(bag.list_topics(*IMAGE_TYPES))):
        ranked = [*others, *ranked]
    return {topic: ranked.index(name) for topic, name in namespaces.items() if name in ranked}


def _read_depth_scale(bag: BagReader, depth_topic: str) -> float:
    """Return the metres per unit that a RealSense SDK bag states, or 0 for other bags."""
    if not (topic := realsense.get_unit_topic(depth_topic)):
        return 0
    scales = {round(message.data, 9) for _, _, message in bag.read_messages([topic])}
    if len(scales) != 1:
        raise InputError(
            f"{bag.path} gives {'several units' if scales else 'no unit'} for its depth: set "
            "depth_scale, which is usually 0.001 for a D400 and 0.00025 for an L515"
        )
    return float(scales.pop())
