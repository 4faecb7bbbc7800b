"""Validation of one topic's stamps. Times are integer nanoseconds.

An outlier stamp must not reach the output, and a looping bag must not stop it. The two look alike
until the next message arrives, so a message whose stamp jumps is held until then.
"""

from collections import deque
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

NS_PER_SECOND = 10**9
MAX_OFFSET_CHANGE_NS = NS_PER_SECOND // 5  # of stamp minus arrival, between two messages
MAX_STAMP_STEP_NS = 2 * NS_PER_SECOND  # between stamps, until the period is known
MAX_REORDERING_NS = NS_PER_SECOND // 12  # a shorter step back is a late message, not a jump
MAX_DUPLICATE_DELAY_NS = NS_PER_SECOND // 200  # a stamp repeated this soon is a duplicate message
RECOVERY_STEP_COUNT = 5  # advancing stamps after which frozen stamps are trusted again
_OUT_OF_ORDER = "out_of_order", "a depth frame's stamp is older than the one before it"
_WILD_STAMP = "wild_stamp", "a depth frame's stamp jumped ahead, and the next one did not follow it"


def get_stamp_ns(message: Any) -> int:
    stamp = message.header.stamp
    return int(stamp.sec) * NS_PER_SECOND + int(stamp.nanosec)


class _Entry(NamedTuple):
    message: Any
    stamp: int
    offset: int  # stamp minus arrival, which is nearly constant while both clocks run


class Admission(NamedTuple):
    messages: list[Any]  # in order
    jumped_back: bool = False
    is_late: bool = False  # the message is slightly older than its predecessor


class StampValidator:
    """`on_outlier(cause, text)` reports each message that is not admitted."""

    def __init__(self, on_outlier: Callable[[str, str], None] = lambda cause, text: None) -> None:
        self._on_outlier = on_outlier
        self._recent: deque[_Entry] = deque(maxlen=15)  # one per distinct stamp
        self._pending: _Entry | None = None
        self._steps_until_recovery = 0

    @property
    def is_frozen(self) -> bool:
        return self._steps_until_recovery > 0

    def admit_message(self, message: Any, now: int) -> Admission:
        """Return the messages that are cleared by this one, which arrived at `now`."""
        entry = _Entry(message, stamp := get_stamp_ns(message), stamp - now)
        if not self._recent or self._is_continuous(entry):
            self.expire_pending()
            self._record_entry(entry)
            return Admission([message])
        if self._is_late(entry):
            self.expire_pending()
            self._on_outlier(*_OUT_OF_ORDER)
            return Admission([], is_late=True)
        held = self._pending
        if held and held.stamp <= stamp and entry.offset - held.offset <= MAX_STAMP_STEP_NS:
            jumped_back, self._pending = held.stamp < self._recent[-1].stamp, None
            self._recent.clear()
            self._record_entry(held)
            self._record_entry(entry)
            return Admission([held.message, message], jumped_back)
        self.expire_pending()
        self._pending = entry
        return Admission([])

    def expire_pending(self) -> None:
        """Report the held message as an outlier, since no later stamp confirmed its jump."""
        if self._pending:
            is_old, self._pending = self._pending.stamp < self._recent[-1].stamp, None
            self._on_outlier(*(_OUT_OF_ORDER if is_old else _WILD_STAMP))

    def _record_entry(self, entry: _Entry) -> None:
        if not self._recent or entry.stamp > self._recent[-1].stamp:
            self._recent.append(entry._replace(message=None))  # images are large
            self._steps_until_recovery = max(self._steps_until_recovery - 1, 0)
        elif self._recent[-1].offset - entry.offset > MAX_DUPLICATE_DELAY_NS:
            self._steps_until_recovery = RECOVERY_STEP_COUNT

    def _is_continuous(self, entry: _Entry) -> bool:
        stamps = [each.stamp for each in self._recent][-4:]
        step = min((b - a for a, b in pairwise(stamps)), default=MAX_STAMP_STEP_NS)
        # After a delayed message, the offset only returns to an earlier value.
        return entry.stamp >= stamps[-1] and (
            entry.offset - self._recent[-1].offset <= step + MAX_OFFSET_CHANGE_NS
            or any(abs(entry.offset - each.offset) <= MAX_OFFSET_CHANGE_NS for each in self._recent)
        )

    def _is_late(self, entry: _Entry) -> bool:
        lag = self._recent[-1].stamp - entry.stamp
        # Between the last two stamps, the last was the outlier: wait for time to pass it.
        is_between = len(self._recent) > 1 and self._recent[-2].stamp < entry.stamp
        return 0 < lag <= (MAX_STAMP_STEP_NS if is_between else MAX_REORDERING_NS)
