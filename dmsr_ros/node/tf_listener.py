"""Reads TF, for the extrinsics between the cameras and for odometry."""

from collections.abc import Iterable
from functools import partial

from rclpy.node import Node
from rclpy.serialization import deserialize_message
from tf2_msgs.msg import TFMessage

from dmsr_ros.node.subscriptions import MatchedSubscription, PausableGroup
from dmsr_ros.transport.rig_tracker import RigTracker
from dmsr_ros.transport.tf_buffer import get_tf_namespaces

TF_QUEUE_SIZE = 500
REMAPPED_RANK = 1000  # a remapped TF topic outranks that of any namespace


class TfListener:
    """Fills the TF buffer of `rig_tracker`, from the root and each namespace of `image_topics`.

    rclpy takes far longer to wake for a message than to read it, and /tf is busy. So unless the
    extrinsics are dynamic, /tf is queued until `drain_queues`, and only messages that name one
    of the camera's ancestors are deserialized.
    """

    def __init__(self, node: Node, rig_tracker: RigTracker, image_topics: Iterable[str]) -> None:
        self._node, self._rig_tracker, self._group = node, rig_tracker, PausableGroup()
        self._frame_ids: list[bytes] = []  # serialized
        self._subscriptions: dict[str, MatchedSubscription] = {}  # by resolved topic
        for rank, namespace in enumerate(get_tf_namespaces(image_topics)):
            for name, is_static in (f"{namespace}/tf_static", True), (f"{namespace}/tf", False):
                topic = node.resolve_topic_name(name)
                topic_rank = rank if topic == name else REMAPPED_RANK
                receive = partial(self._receive_message, is_static, topic_rank)
                subscription = MatchedSubscription(
                    node, name, (TFMessage,), receive, queue_size=TF_QUEUE_SIZE,
                    is_latched=is_static, is_raw=True, callback_group=self._group,
                )  # fmt: skip
                self._subscriptions.setdefault(topic, subscription)

    def refresh(self, *, is_idle: bool) -> None:
        """Read the queued transforms, and match the subscriptions to the current publishers."""
        self._group.is_paused = is_idle or not self._rig_tracker.needs_extrinsics
        self.drain_queues()
        for topic, subscription in self._subscriptions.items():
            if subscription.name in ("/tf", "/tf_static") or self._node.count_publishers(topic):
                subscription.refresh()

    def drain_queues(self) -> None:
        """Read every transform that has arrived."""
        self._frame_ids = [f"{name}\0".encode() for name in self._rig_tracker.get_odometry_frames()]
        for subscription in self._subscriptions.values():
            subscription.drain_queue()

    def _receive_message(self, is_static: bool, rank: int, data: bytes) -> None:
        if is_static or not self._group.is_paused or any(name in data for name in self._frame_ids):
            message = deserialize_message(data, TFMessage)
            self._rig_tracker.tf_buffer.add_message(message, static=is_static, rank=rank)
