"""Chooses the working size at which the dense worker keeps the sensor's rate, with hysteresis."""

import math
from collections import deque
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from dmsr_ros.pipeline.views import Views, list_reduced_factors

MIN_FRAME_COUNT, WINDOW_FRAME_COUNT = 8, 90
MAX_SKIP_COUNT = 2  # runs of skipped frames in the window. A pause of the host causes one
# The load is the median duration of a frame over the sensor's period.
MIN_OVERLOAD, MAX_RAISED_LOAD = 0.7, 0.65  # below the first, skips are due to bursts of input
AREA_EXPONENT = 0.75  # of the duration: stages at the sensor's and the output's size stay the same
MIN_HOLD_S, MAX_HOLD_S = 5.0, 320.0  # before the size is raised. Doubled each time that fails


class DenseTiming(NamedTuple):
    """One frame that the dense worker has processed."""

    sequence: int  # counts the skipped frames too
    arrival_s: float
    duration_s: float


class WorkingSizeController:
    """Lowers the size when frames are skipped, and raises it when the load has room for that."""

    def __init__(self) -> None:
        self._timings = deque[DenseTiming](maxlen=WINDOW_FRAME_COUNT)
        self._size = (0, 0)
        self._hold_s, self._raise_time_s, self._skip_time_s = MIN_HOLD_S, -math.inf, -math.inf

    def choose_factor(self, timing: DenseTiming, views: Views, size: tuple[int, int]) -> int | None:
        """Return a new `max_factor` for `Pipeline.limit_working_size`, or None to keep it.

        The frame of `timing` ran at the working `size`, and `views` has the full one.
        """
        timings, now_s = self._timings, timing.arrival_s
        if size != self._size:
            self._size, self._skip_time_s = size, now_s
            timings.clear()
        if timings and timing.sequence > timings[-1].sequence + 1:
            self._skip_time_s = now_s
        timings.append(timing)
        may_raise = size != views.working.size and now_s - self._skip_time_s >= self._hold_s
        if len(timings) < MIN_FRAME_COUNT or not (may_raise or self._skip_time_s == now_s):
            return None
        steps = [(b.sequence - a.sequence, b.arrival_s - a.arrival_s) for a, b in pairwise(timings)]
        period_s = max(median(interval_s / count for count, interval_s in steps), 1e-6)
        load, area = median(each.duration_s for each in timings) / period_s, math.prod(size)
        areas = {0: math.prod(views.working.size)}
        areas |= {f: f**2 * math.prod(views.sensor.size) for f in list_reduced_factors(views)}
        loads = {factor: load * (each / area) ** AREA_EXPONENT for factor, each in areas.items()}
        if may_raise:
            factors = [f for f in areas if areas[f] > area and loads[f] < MAX_RAISED_LOAD]
            self._skip_time_s = now_s - self._hold_s + 1  # check again in a second
            self._raise_time_s = now_s if factors else self._raise_time_s
        elif load > MIN_OVERLOAD and sum(count > 1 for count, _ in steps) > MAX_SKIP_COUNT:
            smaller = [factor for factor in areas if areas[factor] < area]
            factors = [factor for factor in smaller if loads[factor] < 1] or smaller[-1:]
            if factors:
                has_failed = now_s - self._raise_time_s < MAX_HOLD_S
                self._hold_s = min(2 * self._hold_s, MAX_HOLD_S) if has_failed else MIN_HOLD_S
        else:
            return None
        if not factors:
            return None
        timings.clear()
        return factors[0]
