from contextlib import nullcontext

import numpy as np
import pytest
from recordings import PERIOD_NS, START_NS

from dmsr_ros.settings import Settings
from dmsr_ros.transport import input_diagnostics
from dmsr_ros.transport.roles import check_depth_unit
from dmsr_ros.transport.synchronizer import TimedMessage, TopicTiming
from dmsr_ros.utils.errors import InputError


@pytest.mark.parametrize(
    ("age", "expected"), [(0.04, ""), (-0.1, ""), (3, "3.0 s old"), (-2, "2.0 s in the future")]
)
def test_clock_offset_is_described(age, expected):
    text = input_diagnostics.describe_clock_offset(age)
    assert expected in text
    assert bool(text) == bool(expected)


@pytest.mark.parametrize(
    ("depth", "is_implausible"), [(0.2, False), (50, False), (2000, True), (0.002, True)]
)
def test_implausible_unit_is_refused(depth, is_implausible):
    with pytest.raises(InputError, match="depth_scale") if is_implausible else nullcontext():
        check_depth_unit(np.float32([[depth, np.nan]]), Settings())


def test_far_sky_and_saturation_are_not_unit_errors():
    sky = np.full((60, 80), 1000, np.float32)
    with pytest.raises(InputError, match="median depth of 1000 m"):
        check_depth_unit(sky, Settings(max_depth=10))
    check_depth_unit(sky, Settings(max_depth=2000))
    sky[50:] = 4
    check_depth_unit(sky, Settings())
    check_depth_unit(np.full((60, 80), 65535, np.uint16), Settings(depth_scale=0.01))
    with pytest.raises(InputError, match=r"median depth of 0\.003 m"):
        check_depth_unit(np.full((60, 80), 3, np.uint16), Settings())


@pytest.mark.parametrize(
    ("frames", "missed"),
    [
        (range(30), 0),
        ([*range(10), 11, 12, 15, 16], 3),
        ([*range(10), *range(100, 110)], 0),  # a pause
    ],
)
def test_gaps_in_jittery_stamps_count_as_lost_messages(frames, missed):
    timing, rng = TopicTiming(), np.random.default_rng(0)
    for frame in frames:
        time = START_NS + round((frame + rng.uniform(-0.15, 0.15)) * PERIOD_NS)
        timing.add_message(TimedMessage(None, time, time))
    assert timing.lost_count == missed


def test_few_lost_messages_are_not_reported():
    assert input_diagnostics.describe_lost_messages("/cam", 27, 3) == ""
    assert "10 of 30 messages on /cam" in input_diagnostics.describe_lost_messages("/cam", 20, 10)
