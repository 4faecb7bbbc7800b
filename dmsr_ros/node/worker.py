"""A worker thread that processes only the newest frame."""

import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from dmsr_ros.transport.statistics import FrameStatistics
from dmsr_ros.utils.errors import InputError

MIN_STALL_DURATION_S, MAX_FRAME_DURATION_S = 0.7, 0.3


@contextmanager
def count_errors(statistics: FrameStatistics) -> Iterator[None]:
    """Count whatever the block raises as one dropped frame, and suppress it."""
    try:
        yield
    except InputError as error:
        statistics.record_error(error)
    except (Exception, SystemExit):
        statistics.record_drop("internal_error", traceback.format_exc())


class Worker(ThreadPoolExecutor):
    """One thread, with a queue of one frame. `submit` runs any other task on the same thread."""

    def __init__(self, name: str, statistics: FrameStatistics) -> None:
        super().__init__(1, name)
        self._statistics, self._lock = statistics, threading.Lock()
        self._pending_frame: Callable[[], None] | None = None
        self._start_time: float | None = None
        self._has_skipped = False
        self._durations_s = deque([0.0], maxlen=3)
        self._skip_history = deque([False], maxlen=10)  # whether each frame replaced another

    @property
    def is_overloaded(self) -> bool:
        """Whether it keeps skipping every other frame or more, or taking too long on each."""
        return False not in self._skip_history or min(self._durations_s) > MAX_FRAME_DURATION_S

    def submit_frame(self, process_frame: Callable[[], None]) -> None:
        """Queue `process_frame`. A frame that is still waiting is counted as skipped."""
        with self._lock:
            skipped_frame, self._pending_frame = self._pending_frame, process_frame
            self._has_skipped = skipped_frame is not None
        if skipped_frame:
            self._statistics.record_drop("skipped", "frames arrive faster than they are processed")
        else:
            self.submit(self._run_pending_frame)

    def get_stall_duration(self) -> float:
        """Return the seconds spent on the current frame if that is abnormally long, or else 0."""
        start_time = self._start_time
        elapsed_s = 0 if start_time is None else time.monotonic() - start_time
        return elapsed_s if elapsed_s > max(MIN_STALL_DURATION_S, 2 * min(self._durations_s)) else 0

    def _run_pending_frame(self) -> None:
        with self._lock:
            process_frame, self._pending_frame = self._pending_frame, None
            self._skip_history.append(self._has_skipped)
        assert process_frame
        start_time = self._start_time = time.monotonic()
        with count_errors(self._statistics):
            process_frame()
        self._start_time = None
        self._durations_s.append(time.monotonic() - start_time)
