"""Adapts the two synchronizers of message_filters to the `Matcher` protocol."""

from collections import deque
from collections.abc import Callable
from types import SimpleNamespace

from dmsr_ros.node.frame_processor import make_header
from dmsr_ros.transport.stamps import NS_PER_SECOND
from dmsr_ros.transport.synchronizer import (
    QUEUE_SIZE,
    Matcher,
    NearestMatcher,
    TimedMessage,
    TopicTiming,
)
from dmsr_ros.utils.errors import InputError

_DEPTH, _COLOUR = 0, 1


def get_matcher_factory(sync: str) -> Callable[[TopicTiming], Matcher]:
    """Return the factory for the `sync` setting. It raises `InputError` without message_filters."""
    return NearestMatcher if sync == "nearest" else lambda _: FilterMatcher(sync)


class FilterMatcher:
    """A synchronizer cannot remove a message or change its tolerance, so it is rebuilt for both."""

    def __init__(self, sync: str) -> None:
        self.matches: dict[TimedMessage, TimedMessage] = {}
        self._sync = sync
        self._unmatched = [deque[TimedMessage](maxlen=QUEUE_SIZE) for _ in (_DEPTH, _COLOUR)]
        try:
            self._rebuild_synchronizer(0)
        except ImportError as error:
            raise InputError(
                f"sync:={sync} needs message_filters: install it, or use sync:=nearest"
            ) from error

    def add_depth(self, depth: TimedMessage, tolerance_ns: int, /) -> None:
        self._add_message(_DEPTH, depth, tolerance_ns)

    def add_colour(self, colour: TimedMessage, tolerance_ns: int, /) -> None:
        self._add_message(_COLOUR, colour, tolerance_ns)

    def expire_pending(self, depth: TimedMessage, tolerance_ns: int, /) -> None:
        """Remove `depth` if it is unmatched, so that it cannot take a later colour image."""
        if depth in self._unmatched[_DEPTH]:
            self._unmatched[_DEPTH].remove(depth)
            self._rebuild_synchronizer(self._tolerance_ns)

    def _add_message(self, index: int, timed: TimedMessage, tolerance_ns: int) -> None:
        if tolerance_ns != self._tolerance_ns:
            self._rebuild_synchronizer(tolerance_ns)
        self._unmatched[index].append(timed)
        self._signal_message(index, timed)

    def _rebuild_synchronizer(self, tolerance_ns: int) -> None:
        from message_filters import ApproximateTimeSynchronizer, SimpleFilter, TimeSynchronizer

        self._tolerance_ns, self._inputs = tolerance_ns, [SimpleFilter(), SimpleFilter()]
        if self._sync == "exact":
            synchronizer = TimeSynchronizer(self._inputs, QUEUE_SIZE)
        else:
            slop_s = tolerance_ns / NS_PER_SECOND
            synchronizer = ApproximateTimeSynchronizer(self._inputs, QUEUE_SIZE, slop_s)
        synchronizer.registerCallback(self._record_match)
        for index in (_COLOUR, _DEPTH):
            for timed in list(self._unmatched[index]):
                self._signal_message(index, timed)

    def _signal_message(self, index: int, timed: TimedMessage) -> None:
        # A proxy carries the pairing time, which may differ from the message's stamp.
        header = make_header(max(timed.time, 0), "")
        self._inputs[index].signalMessage(SimpleNamespace(header=header, timed=timed))

    def _record_match(self, depth: SimpleNamespace, colour: SimpleNamespace) -> None:
        self.matches[depth.timed] = colour.timed
        for queue, proxy in zip(self._unmatched, (depth, colour), strict=True):
            if proxy.timed in queue:  # an out-of-order message may have been evicted already
                queue.remove(proxy.timed)
