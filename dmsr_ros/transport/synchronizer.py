"""Pairs each depth frame with a colour image, or releases it alone after a timeout.

Times are integer nanoseconds. `now` is any steady clock: the node's own, or a bag's log time.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple, Protocol

from dmsr_ros.settings import Settings
from dmsr_ros.transport.stamps import MAX_STAMP_STEP_NS, NS_PER_SECOND, StampValidator, get_stamp_ns

DEFAULT_PERIOD_NS = NS_PER_SECOND // 30  # until one has been measured
MAX_AUTO_TOLERANCE_NS = NS_PER_SECOND // 10
MAX_AUTO_TIMEOUT_NS = NS_PER_SECOND // 4
QUEUE_SIZE = 16


@dataclass(eq=False)
class TimedMessage:
    message: Any
    time: int  # by which it is paired
    arrival: int
    stamp_ns: int = 0  # of the outputs: the header's stamp, or with `restamp` the arrival time


class MessagePair(NamedTuple):
    depth: TimedMessage
    colour: TimedMessage | None


class TopicTiming:
    """The recent pairing times, the period and the lost messages of one topic."""

    def __init__(self) -> None:
        self.newest: TimedMessage | None = None
        self.lost_count = 0  # lost messages, estimated from the intervals
        self.times: deque[int] = deque(maxlen=4 * QUEUE_SIZE)
        self.intervals: deque[int] = deque(maxlen=15)

    @property
    def period(self) -> int:
        return int(median(self.intervals)) if self.intervals else DEFAULT_PERIOD_NS

    def add_message(self, item: TimedMessage) -> None:
        interval = item.time - self.newest.time if self.newest else 0
        # An interval much longer than that between the arrivals is a jump in time.
        if self.newest and 0 < interval <= item.arrival - self.newest.arrival + MAX_STAMP_STEP_NS:
            if len(self.intervals) >= 5 and interval < 10 * self.period:  # longer is a pause
                self.lost_count += max(round(interval / self.period) - 1, 0)
            self.intervals.append(interval)
        self.newest = item
        self.times.append(item.time)


class Matcher(Protocol):
    """One `sync` mode. It reports by setting `matches[depth] = colour`."""

    matches: dict[TimedMessage, TimedMessage]

    def add_depth(self, depth: TimedMessage, tolerance: int) -> None: ...
    def add_colour(self, colour: TimedMessage, tolerance: int) -> None: ...
    def expire_pending(self, depth: TimedMessage, tolerance: int) -> None: ...


class NearestMatcher:
    """Matches the nearest stamp, in whichever order the messages arrive."""

    def __init__(self, colour_timing: TopicTiming) -> None:
        self.matches: dict[TimedMessage, TimedMessage] = {}
        self._timing = colour_timing
        self._colours: deque[TimedMessage] = deque(maxlen=QUEUE_SIZE)
        self._depths: list[TimedMessage] = []

    def add_depth(self, depth: TimedMessage, tolerance: int) -> None:
        self._depths.append(depth)
        self._match_ready(tolerance)

    def add_colour(self, colour: TimedMessage, tolerance: int) -> None:
        self._colours.append(colour)
        self._match_ready(tolerance)

    def expire_pending(self, depth: TimedMessage, tolerance: int) -> None:
        if depth in self._depths:
            self._depths.remove(depth)
            self._match_depth(depth, tolerance)

    def _match_ready(self, tolerance: int) -> None:
        """Match the frames that the next colour image, however early, could not be nearer to."""
        min_interval = min(min(self._timing.intervals, default=0), DEFAULT_PERIOD_NS)
        for depth in list(self._depths) if self._colours else []:
            is_ready = depth.time - self._colours[-1].time <= 0.4 * min_interval
            if is_ready and self._match_depth(depth, tolerance):
                self._depths.remove(depth)

    def _match_depth(self, depth: TimedMessage, tolerance: int) -> bool:
        nearest = min(
            reversed(self._colours), key=lambda c: (abs(c.time - depth.time), c.time), default=None
        )
        if nearest is None or abs(nearest.time - depth.time) > tolerance:
            return False
        self.matches[depth] = nearest
        while self._colours[0].time < nearest.time:  # no later depth frame can prefer these
            self._colours.popleft()
        return True


class Synchronizer:
    """Releases every depth frame in order, with or without colour, around any `Matcher`."""

    def __init__(
        self,
        settings: Settings,
        on_drop: Callable[[str, str], None],
        make_matcher: Callable[[TopicTiming], Matcher] = NearestMatcher,
    ) -> None:
        self.settings, self._make_matcher = settings, make_matcher
        self.depth, self.colour = TopicTiming(), TopicTiming()
        self._validators = {"depth": StampValidator(on_drop), "colour": StampValidator()}
        self._matcher = make_matcher(self.colour)
        self._pending: deque[TimedMessage] = deque()
        self.waits_for_colour = True
        self.consecutive_unpaired_count = 0
        self.last_unpaired: TimedMessage | None = None
        self._time_base = self.by_arrival, settings.sync_offset

    @property
    def by_arrival(self) -> bool:
        settings = self.settings
        return settings.restamp or settings.sync_clock == "arrival" or bool(self.frozen_stamp_roles)

    @property
    def tolerance(self) -> int:
        """The largest difference in time within a pair."""
        if self.settings.sync_tolerance:
            return round(self.settings.sync_tolerance * NS_PER_SECOND)
        if not self.colour.intervals:  # one image so far, which may precede the depth's first
            return min(self.depth.period, MAX_AUTO_TIMEOUT_NS) * 8 // 10
        return min(self.colour.period * 6 // 10, MAX_AUTO_TOLERANCE_NS)

    @property
    def colour_timeout_ns(self) -> int:
        default = min(self.depth.period, MAX_AUTO_TIMEOUT_NS)
        return round(self.settings.colour_wait * NS_PER_SECOND) or default

    @property
    def deadline(self) -> int | None:
        """When the oldest pending frame times out."""
        timeout = self.colour_timeout_ns if self.waits_for_colour else 0
        return self._pending[0].arrival + timeout if self._pending else None

    @property
    def frozen_stamp_roles(self) -> list[str]:
        """Of `depth` and `colour`, those whose stamps do not advance."""
        return [role for role, validator in self._validators.items() if validator.is_frozen]

    def add_depth(self, message: Any, now: int, clock_ns: int | None = None) -> list[MessagePair]:
        """Return the pairs that are ready. `clock_ns` is `now` in ROS time, for `restamp`."""
        pairs, messages = [], [message]
        if not self.settings.restamp:
            messages, jumped_back, _ = self._validators["depth"].admit_message(message, now)
            if jumped_back and not self.by_arrival:
                pairs = self._release_until(math.inf)
                self._reset_matcher()
        self._update_time_base()
        for each in messages:
            depth = TimedMessage(each, self._get_time(each, now), now, get_stamp_ns(each))
            if self.settings.restamp:
                depth.stamp_ns = now if clock_ns is None else clock_ns
            self.depth.add_message(depth)
            self._pending.append(depth)
            self._matcher.add_depth(depth, self.tolerance)
        return pairs + self.poll_pairs(now)

    def add_colour(self, message: Any, now: int) -> list[MessagePair]:
        """Return the pairs that are ready."""
        messages, jumped_back, is_late = self._validators["colour"].admit_message(message, now)
        self._update_time_base()
        if jumped_back and not self.by_arrival:
            self.colour.newest = None
            self._reset_matcher()
        for each in [message] if self.by_arrival or is_late else messages:
            colour = TimedMessage(each, self._get_time(each, now, is_colour=True), now)
            if self.by_arrival or not is_late:
                self.colour.add_message(colour)
            self._matcher.add_colour(colour, self.tolerance)
        return self.poll_pairs(now)

    def poll_pairs(self, now: float) -> list[MessagePair]:
        """Return the pairs that are ready at `now`. Pass infinity at the end of the input."""
        if now == math.inf:
            self._validators["depth"].expire_pending()
        return self._release_until(now)

    def _release_until(self, now: float) -> list[MessagePair]:
        pairs = []
        while (deadline := self.deadline) is not None:
            # A match further back in the queue releases the frames before it too.
            has_match = any(depth in self._matcher.matches for depth in self._pending)
            if now < deadline and not has_match and len(self._pending) <= QUEUE_SIZE:
                break
            depth = self._pending.popleft()
            self._matcher.expire_pending(depth, self.tolerance)
            colour = self._matcher.matches.pop(depth, None)
            self.consecutive_unpaired_count = 0 if colour else self.consecutive_unpaired_count + 1
            self.last_unpaired = self.last_unpaired if colour else depth
            pairs.append(MessagePair(depth, colour))
        self._matcher.matches.clear()  # of frames that were released without colour
        return pairs

    def _update_time_base(self) -> None:
        """Recompute the pairing times if the clock or `sync_offset` has changed."""
        if (time_base := (self.by_arrival, self.settings.sync_offset)) != self._time_base:
            self._time_base = time_base
            for item in filter(None, {*self._pending, self.depth.newest, self.colour.newest}):
                item.time = self._get_time(item.message, item.arrival, item is self.colour.newest)
            self._reset_matcher()

    def _reset_matcher(self) -> None:
        """Entries from another time base would fill message_filters' queues permanently."""
        self._matcher = self._make_matcher(self.colour)
        if self.colour.newest:
            self._matcher.add_colour(self.colour.newest, self.tolerance)
        for depth in self._pending:
            self._matcher.add_depth(depth, self.tolerance)

    def _get_time(self, message: Any, arrival: int, is_colour: bool = False) -> int:
        offset = round(self.settings.sync_offset * NS_PER_SECOND) if is_colour else 0
        return (arrival if self.by_arrival else get_stamp_ns(message)) + offset
