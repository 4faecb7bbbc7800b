import math
from dataclasses import replace

import numpy as np
import pytest
from recordings import START_NS, make_camera_info, make_image, make_tf_message
from scenes import make_registered_rig

from dmsr_ros.geometry.calibration import write_rig
from dmsr_ros.geometry.rig import Pose, make_depth_only_rig
from dmsr_ros.settings import Settings
from dmsr_ros.transport.frame_assembler import FrameAssembler
from dmsr_ros.transport.stamps import get_stamp_ns
from dmsr_ros.transport.statistics import FrameStatistics
from dmsr_ros.transport.synchronizer import NearestMatcher

MS = 10**6
PIXELS = {
    "depth": np.ones((24, 32), np.uint16),
    "rgb": np.ones((96, 128), np.uint16),
}
TIMES = [33 * index for index in range(30)]


class MessageFeed:
    """Feeds a `FrameAssembler` on a simulated clock, in milliseconds."""

    def __init__(self, sync="nearest", infos=("depth", "rgb"), **settings):
        matcher = NearestMatcher
        if sync != "nearest":
            pytest.importorskip("message_filters")
            from dmsr_ros.node.synchronizers import get_matcher_factory

            matcher = get_matcher_factory(sync)
        self.statistics, self.frames, self.release_times = FrameStatistics(), [], []
        self.assembler = FrameAssembler(
            Settings(**settings), "/depth", "/rgb", self.statistics.record_drop, matcher
        )
        for role in infos:
            self.assembler.add_message(
                f"{role}_info", make_camera_info(getattr(make_registered_rig(), role)), 0
            )

    def play_messages(self, depths, colours, depth_frame="camera"):
        """Each is a stamp, or (arrival, stamp). Returns (depth stamp, colour stamp or None)."""
        events = [(*np.broadcast_to(each, 2).tolist(), "depth") for each in depths]
        events += [(*np.broadcast_to(each, 2).tolist(), "rgb") for each in colours]
        for arrival, stamp, role in sorted(events, key=lambda event: event[0]):
            while (deadline := self.assembler.deadline) is not None and deadline <= arrival * MS:
                self._record_frames(self.assembler.poll_frames(deadline), deadline / MS)
            message = make_image(
                PIXELS[role],
                "16UC1",
                START_NS + stamp * MS,
                depth_frame if role == "depth" else "camera",
            )
            self._record_frames(self.assembler.add_message(role, message, arrival * MS), arrival)
        self._record_frames(self.assembler.poll_frames(math.inf), math.inf)
        return [
            tuple(item and (get_stamp_ns(item.message) - START_NS) // MS for item in frame.pair)
            for frame in self.frames
        ]

    def _record_frames(self, frames, time):
        self.frames += frames
        self.release_times += [time] * len(frames)


modes = pytest.mark.parametrize("sync", ["nearest", "approximate", "exact"])


@pytest.mark.parametrize("seed", range(10))
def test_nearest_matches_closest_stamp_in_any_arrival_order(seed):
    rng = np.random.default_rng(seed)
    depths = (np.array(TIMES[2:-2]) + rng.integers(-2, 3, 26)).tolist()
    colours = (np.array(TIMES) + rng.integers(-16, 16) + rng.integers(-2, 3, 30)).tolist()
    arriving = [[(t + int(rng.integers(10)), t) for t in times] for times in (depths, colours)]
    assert MessageFeed().play_messages(*arriving) == [
        (t, min(colours, key=lambda c: abs(c - t))) for t in depths
    ]


@modes
def test_equal_stamps_pair_without_delay(sync):
    feed = MessageFeed(sync)
    assert feed.play_messages(TIMES, TIMES) == [(t, t) for t in TIMES]
    assert feed.release_times == TIMES


def test_exact_requires_equal_stamps_and_approximate_does_not():
    skewed = [t + 4 for t in TIMES]
    assert MessageFeed("exact").play_messages(TIMES, skewed) == [(t, None) for t in TIMES]
    assert MessageFeed("approximate").play_messages(TIMES, skewed) == [(t, t + 4) for t in TIMES]


@modes
def test_depth_times_out_after_one_period_without_colour(sync):
    feed, colours = MessageFeed(sync), TIMES[:10] + TIMES[20:]
    assert feed.play_messages(TIMES, colours) == [(t, t if t in colours else None) for t in TIMES]
    assert max(np.subtract(feed.release_times, TIMES)) == 33


def test_slow_colour_pairs_with_several_depth_frames():
    pairs = MessageFeed().play_messages([(t + 2, t) for t in TIMES], TIMES[::3])
    assert [depth for depth, _ in pairs] == TIMES
    assert all(abs(colour - depth) <= 33 for depth, colour in pairs[4:-1])


def test_colour_700_ms_off_never_pairs():
    assert MessageFeed().play_messages(TIMES, [(t, t - 700) for t in TIMES]) == [
        (t, None) for t in TIMES
    ]


def test_sync_offset_pairs_the_same_capture():
    pairs = MessageFeed(sync_offset=-0.05).play_messages(TIMES, [(t + 2, t + 50) for t in TIMES])
    assert pairs == [(t, t + 50) for t in TIMES]


def test_different_clocks_pair_by_arrival():
    pairs = MessageFeed(sync_clock="arrival").play_messages(
        TIMES, [(t + 2, t - 10**11) for t in TIMES]
    )
    assert pairs == [(t, t - 10**11) for t in TIMES]


@modes
@pytest.mark.parametrize("jump", [-5000, -990, 1000, 60000])
def test_time_jump_drops_no_frame(sync, jump):
    stamps = [(t, t) for t in TIMES] + [(t + 990, t + 990 + jump) for t in TIMES]
    pairs = MessageFeed(sync).play_messages(stamps, stamps)
    assert pairs == [(stamp, stamp) for _, stamp in stamps]


@modes
@pytest.mark.parametrize(("outlier", "cause"), [(100, "out_of_order"), (10**9, "wild_stamp")])
def test_only_the_outlier_stamp_is_dropped(sync, outlier, cause):
    feed = MessageFeed(sync)
    assert feed.play_messages([*TIMES, (500, outlier)], TIMES) == [(t, t) for t in TIMES]
    assert feed.statistics.drops == {cause: 1}


@modes
@pytest.mark.parametrize("jump", [120, 400, 1000, 1900, 5000, 10**8, -150, -1000, -(10**8)])
@pytest.mark.parametrize("both", [False, True])
def test_outlier_stamp_keeps_output_monotonic(sync, jump, both):
    outlier = [(t, t + jump * (t == TIMES[10])) for t in TIMES]
    feed = MessageFeed(sync)
    pairs = feed.play_messages(outlier, outlier if both else TIMES)
    stamps = [depth for depth, _ in pairs]
    assert stamps == sorted(stamps)
    assert pairs[-15:] == [(t, t) for t in TIMES[-15:]]
    assert len(pairs) + sum(feed.statistics.drops.values()) == 30
    if jump != 120:  # that might be a few lost frames, so it is the next three that are dropped
        assert pairs == [(t, t) for t in TIMES if t != TIMES[10]]


def test_delayed_message_does_not_make_the_next_an_outlier():
    times = [*TIMES[:10], (1200, TIMES[10]), (1201, 1188), *((t, t) for t in (1221, 1254))]
    feed = MessageFeed()
    assert len(feed.play_messages(times, times)) == 14
    assert feed.release_times[-3:] == [1201, 1221, 1254]


@pytest.mark.parametrize("frozen_stamp", [-START_NS // MS, 500])
@pytest.mark.parametrize("cameras", ["depth", "colour", "depth and colour"])
def test_frozen_stamps_pair_by_arrival(frozen_stamp, cameras):
    feed = MessageFeed()
    feed.play_messages(
        [(t, frozen_stamp if "depth" in cameras else t) for t in TIMES],
        [(t + 1, frozen_stamp if "colour" in cameras else t) for t in TIMES],
    )
    assert len(feed.frames) == 30
    for frame in feed.frames[2:]:
        assert frame.pair.colour.arrival - frame.pair.depth.arrival == MS
        assert frame.stamps.startswith(f"{cameras} stamps are zero or stand still")


def test_recovered_stamps_pair_by_stamp():
    depths = [(t, max(t, TIMES[9])) for t in TIMES]
    feed = MessageFeed()
    pairs = feed.play_messages(depths, [(arrival + 25, stamp) for arrival, stamp in depths])
    assert pairs[-12:] == [(t, t) for t in TIMES[-12:]]
    assert not feed.frames[-1].stamps


def test_missing_transform_drops_no_depth():
    feed = MessageFeed()
    assert len(feed.play_messages(TIMES[:5], TIMES[:5], "tof")) == 5
    for view in (frame.view for frame in feed.frames):
        assert (view.rig, view.frame_id) == (make_depth_only_rig(view.rig.depth), "tof")
        assert "from 'tof' to 'camera'" in view.without_colour
    feed.assembler.rig_tracker.tf_buffer.add_message(
        make_tf_message(("camera", "tof", (0.06, 0, 0), (0, 0, 0, 1)))
    )
    assert len(feed.play_messages(TIMES[5:], TIMES[5:], "tof")) == 30
    view = feed.frames[5].view
    assert view.rig.depth_to_rgb.translation == (0.06, 0, 0)
    assert (view.frame_id, view.without_colour) == ("camera", "")


def test_without_fallback_unregistered_depth_is_refused():
    feed = MessageFeed(allow_fallback=False)
    assert feed.play_messages(TIMES[:5], TIMES[:5], "tof") == []
    assert feed.statistics.drops == {"no_transform": 5}
    assert "from 'tof' to 'camera'" in feed.statistics.describe_drops()


def test_missing_colour_info_doubles_output_in_depth_frame():
    feed = MessageFeed(infos=["depth"])
    assert len(feed.play_messages(TIMES, [], "tof")) == 30
    assert (feed.frames[0].view.rig.rgb.size, feed.frames[0].view.frame_id) == (
        (64, 48),
        "tof",
    )
    assert MessageFeed(infos=["depth"], allow_fallback=False).play_messages(TIMES, []) == []


def test_camera_info_change_applies_from_its_stamp():
    feed, larger = MessageFeed(), make_registered_rig(192, 256)
    feed.assembler.add_message(
        "depth_info", make_camera_info(larger.depth, START_NS + TIMES[3] * MS), 0
    )
    feed.play_messages(TIMES[:5], TIMES[:5])
    assert [frame.view.rig.depth.width for frame in feed.frames] == [32, 32, 32, 64, 64]


def test_output_frame_overrides_frame_id():
    feed = MessageFeed(output_frame="optical")
    feed.play_messages([0], [0])
    assert feed.frames[0].view.frame_id == "optical"


def test_depth_waits_for_its_confidence_image():
    assembler = MessageFeed(min_confidence=1).assembler
    message = make_image(PIXELS["rgb"], "16UC1", START_NS)
    assert (
        assembler.add_message("rgb", message, 0) + assembler.add_message("depth", message, 0) == []
    )
    assert assembler.add_message("confidence", message, MS)[0].confidence is message


def test_confidence_with_frozen_stamps_matches_by_arrival():
    assembler, frames = MessageFeed(min_confidence=1).assembler, []
    messages = [make_image(PIXELS["rgb"], "16UC1", 0) for _ in TIMES]
    for time, message in zip(TIMES, messages, strict=True):
        for delay, role in enumerate(("rgb", "depth", "confidence")):
            frames += assembler.add_message(role, message, (time + delay) * MS)
    assert [id(frame.confidence) for frame in frames] == list(map(id, messages))


def test_sync_offset_changes_while_running():
    feed, colours = MessageFeed(), [(t + 2, t + 700) for t in TIMES]
    feed.assembler.reconfigure(feed.assembler.settings)
    assert feed.play_messages(TIMES[:10], colours[:10]) == [(t, None) for t in TIMES[:10]]
    assert "sync_offset:=-0.69" in feed.frames[-1].unpaired
    feed.assembler.reconfigure(Settings(sync_offset=-0.7))
    assert feed.play_messages(TIMES[10:], colours[10:])[10:] == [(t, t + 700) for t in TIMES[10:]]
    assert feed.assembler.synchronizer.colour.lost_count == 0


def test_calibration_changes_while_running_and_a_bad_one_changes_nothing(tmp_path):
    feed, rig = (
        MessageFeed(),
        replace(make_registered_rig(), depth_to_rgb=Pose(translation=(0.04, 0, 0))),
    )
    write_rig(tmp_path / "rig", rig)
    feed.play_messages([0], [0])
    feed.assembler.reconfigure(Settings(calibration=str(tmp_path / "rig")))
    feed.play_messages([33], [33])
    with pytest.raises((OSError, ValueError)):
        feed.assembler.reconfigure(Settings(calibration=str(tmp_path / "missing"), sync_offset=9))
    assert feed.play_messages([66], [66])[-1] == (66, 66)
    feed.assembler.reconfigure(Settings())
    feed.play_messages([99], [99])
    assert [frame.view.rig.depth_to_rgb.translation[0] for frame in feed.frames] == [
        0,
        0.04,
        0.04,
        0,
    ]


@pytest.mark.parametrize("counter_step", [0, 1, 1000, -7])
def test_restamp_uses_arrival_time_whatever_the_device_counter(counter_step):
    feed = MessageFeed(restamp=True)
    depths = [(t, index * counter_step - 10**11) for index, t in enumerate(TIMES)]
    assert [c for _, c in feed.play_messages(depths, [(t + 1, t) for t in TIMES])] == TIMES
    assert [frame.stamp_ns for frame in feed.frames] == [t * MS for t in TIMES]
    assert [frame.timing["stamp"] for frame in feed.frames] == pytest.approx(np.divide(TIMES, 1e3))
    assert not any(frame.stamps for frame in feed.frames)
    feed.assembler.add_message(
        "depth", make_image(PIXELS["depth"], "16UC1"), 990 * MS, clock_ns=START_NS
    )
    assert feed.assembler.poll_frames(math.inf)[0].stamp_ns == START_NS


def test_slow_depth_pairs_with_a_first_colour_image_from_before_its_start():
    feed = MessageFeed(colour_wait=0.4)
    assert feed.play_messages([0, 167], [(54, -102)]) == [(0, -102), (167, None)]
    assert "sync_tolerance:=0.274" in feed.frames[1].unpaired
    assert MessageFeed(sync_tolerance=0.274).play_messages([0, 167], [(54, -102)])[1] == (167, -102)


@pytest.mark.parametrize(
    ("colours", "setting", "settings"),
    [
        ([(t + 120, t) for t in TIMES], "colour_wait", {}),
        ([(t + 2, t - 700) for t in TIMES], "sync_offset", {}),
        ([(t + 2, t + 700) for t in TIMES], "sync_offset", {"sync_offset": 0.2}),
        ([t + 10 for t in TIMES], "sync_tolerance", {"sync_tolerance": 0.002}),
        ([0, 495, 990], "sync_tolerance", {}),
    ],
)
def test_advice_for_unpaired_depth_pairs_it(colours, setting, settings):
    feed = MessageFeed(**settings)
    feed.play_messages(TIMES, colours)
    value = float(feed.frames[19].unpaired.partition(f"{setting}:=")[2].split()[0])
    assert (
        MessageFeed(**settings | {setting: value}).play_messages(TIMES, colours)[19][1] is not None
    )


def play_amplitude(delays_ms, **options):
    """Return each frame's release delay in milliseconds, and whether it has its amplitude."""
    assembler = FrameAssembler(Settings(), "/d", "/c", print, expected=["amplitude"], **options)
    assembler.add_message("depth_info", make_camera_info(make_registered_rig().depth), 0)
    events = [(t, "depth", t) for t in TIMES[: len(delays_ms)]]
    events += [(t + d, "amplitude", t) for t, d in zip(TIMES, delays_ms, strict=False) if d]
    released = []
    for arrival, role, stamp in [*sorted(events), (9999, "confidence", 0)]:
        while (now := assembler.deadline) is not None and now <= arrival * MS:
            released += [(now, frame) for frame in assembler.poll_frames(now)]
        message = make_image(PIXELS["depth"], "16UC1", START_NS + stamp * MS)
        released += [(arrival * MS, f) for f in assembler.add_message(role, message, arrival * MS)]
    return [((now - f.pair.depth.arrival) // MS, bool(f.amplitude)) for now, f in released]


def test_depth_stops_waiting_for_amplitude_after_repeated_timeouts():
    assert play_amplitude([-1, 3, 20, 3]) == [(0, True), (3, True), (10, False), (3, True)]
    expected = [(10, False)] * 3 + [(0, False)] * 3 + [(4, True)]
    assert play_amplitude([None, None, None, None, 20, 4, 4]) == expected
    assert play_amplitude([20] * 5, offline=True) == [(20, True)] * 5
