"""Subscriptions that take their message type and QoS from the publisher.

No fixed choice works: a reliable reader receives nothing from a best-effort camera, and a
best-effort reader loses most large images on default DDS settings.
"""

import difflib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from rclpy.callback_groups import ReentrantCallbackGroup
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy


def _get_type_name(message_type: type) -> str:
    return f"{message_type.__module__.partition('.')[0]}/msg/{message_type.__name__}"


def list_published_topics(node: Node, message_types: Iterable[type]) -> list[str]:
    """Return the topics of `message_types` that have a publisher, except this package's outputs."""
    type_names = set(map(_get_type_name, message_types))
    return [
        topic
        for topic, types in node.get_topic_names_and_types()
        if type_names & set(types) and node.count_publishers(topic) and "upsampled/" not in topic
    ]


class PausableGroup(ReentrantCallbackGroup):  # type: ignore[misc]
    """While `is_paused`, its subscriptions queue their messages and do not wake the executor."""

    is_paused = False

    def can_execute(self, entity: Any) -> bool:
        return not self.is_paused


class _Reader(NamedTuple):
    message_type: type
    is_reliable: bool
    is_latched: bool


@dataclass(eq=False)
class MatchedSubscription:
    """Passes the messages of topic `name` to `callback`, from the first `refresh` on."""

    node: Node
    name: str
    message_types: tuple[type, ...]  # accepted; the first is assumed until a publisher is seen
    callback: Callable[[Any], None]
    reliability: str = "auto"  # or "reliable" or "best_effort"
    queue_size: int = 5
    is_latched: bool = False  # also read the history of transient-local publishers
    is_raw: bool = False  # pass serialized bytes
    callback_group: PausableGroup | None = None

    def __post_init__(self) -> None:
        self.topic: str = self.node.resolve_topic_name(self.name)
        self.received_count = 0
        self.publishers: list[Any] = []
        self._types = {_get_type_name(each): each for each in self.message_types}
        self._subscriptions: dict[_Reader, Any] = {}
        # Subscribing before a publisher exists starts drivers that wait for a subscriber.
        self._readers = {_Reader(self.message_types[0], self.reliability != "best_effort", False)}

    @property
    def is_reliable(self) -> bool:
        return all(reader.is_reliable for reader in self._readers)

    def refresh(self, *, is_enabled: bool = True) -> None:
        """Update `publishers`, and subscribe to match them. Unsubscribe unless `is_enabled`."""
        self.publishers = self.node.get_publishers_info_by_topic(self.topic)
        if usable := [info for info in self.publishers if info.topic_type in self._types]:
            # Latched and volatile publishers need a reader each.
            is_reliable: dict[bool, bool] = {}  # by is_latched
            for qos in (info.qos_profile for info in usable):
                is_latched = self.is_latched and qos.durability == DurabilityPolicy.TRANSIENT_LOCAL
                is_reliable.setdefault(is_latched, self.reliability != "best_effort")
                if self.reliability == "auto" and qos.reliability != ReliabilityPolicy.RELIABLE:
                    is_reliable[is_latched] = False
            message_type = self._types[usable[0].topic_type]
            self._readers = {_Reader(message_type, is_reliable[key], key) for key in is_reliable}
        readers = self._readers if is_enabled else set()
        for reader in self._subscriptions.keys() - readers:
            self.node.destroy_subscription(self._subscriptions.pop(reader))
        for reader in readers - self._subscriptions.keys():
            self._subscriptions[reader] = self._create_subscription(reader)

    def drain_queue(self) -> None:
        """Pass the queued messages to `callback` now, bypassing the executor."""
        for reader, subscription in self._subscriptions.items():
            with subscription.handle:
                for _ in range(self.queue_size):
                    taken = subscription.handle.take_message(reader.message_type, self.is_raw)
                    if taken is None:
                        break
                    self._receive_message(reader, taken[0])

    def describe_silence(self) -> str:
        """Return the likely reason that no message arrives, with a suggested fix."""
        if not self.publishers:
            candidates = list_published_topics(self.node, self.message_types)
            similar = difflib.get_close_matches(self.topic, candidates, 4, 0)
            hint = f"; similar topics: {', '.join(similar)}" if similar else ""
            return f"nobody publishes {self.topic}: start the driver, or remap {self.name}{hint}"
        if not any(info.topic_type in self._types for info in self.publishers):
            actual_type = self.publishers[0].topic_type
            return f"{self.topic} carries {actual_type}, not {' or '.join(self._types)}"
        return (
            f"{self.topic} has a publisher, but nothing arrives: the camera has stopped, or DDS is "
            "losing large best-effort messages (see docs/troubleshooting.md)"
        )

    def _create_subscription(self, reader: _Reader) -> Any:
        qos = QoSProfile(depth=self.queue_size)  # reliable and volatile
        if not reader.is_reliable:
            qos.reliability = ReliabilityPolicy.BEST_EFFORT
        if reader.is_latched:
            qos.durability = DurabilityPolicy.TRANSIENT_LOCAL
        receive = partial(self._receive_message, reader)
        options = {"raw": self.is_raw, "callback_group": self.callback_group}
        subscribe = self.node.create_subscription
        return subscribe(reader.message_type, self.name, receive, qos, **options)

    def _receive_message(self, reader: _Reader, message: Any) -> None:
        # A latched reader beside a volatile one receives duplicates.
        self.received_count += not reader.is_latched or len(self._readers) == 1
        self.callback(message)
