"""Assembles incoming messages into frames, identically for the node and for a bag."""

import math
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from dmsr_ros.settings import Settings
from dmsr_ros.transport.clouds import AMPLITUDE_FIELDS, CONFIDENCE_FIELDS, has_field, is_cloud
from dmsr_ros.transport.compressed import decompress_message
from dmsr_ros.transport.frames import Frame, FrameTiming
from dmsr_ros.transport.input_diagnostics import describe_frozen_stamps, describe_unpaired
from dmsr_ros.transport.rig_tracker import ResolvedRig, RigTracker
from dmsr_ros.transport.stamps import NS_PER_SECOND, get_stamp_ns
from dmsr_ros.transport.statistics import DropError
from dmsr_ros.transport.synchronizer import (
    QUEUE_SIZE,
    Matcher,
    MessagePair,
    NearestMatcher,
    Synchronizer,
    TimedMessage,
    TopicTiming,
)
from dmsr_ros.utils.errors import InputError

MAX_STAMP_DIFFERENCE_NS = NS_PER_SECOND // 200  # between depth and its confidence or amplitude
AMPLITUDE_TIMEOUT_NS = NS_PER_SECOND // 100
MAX_AMPLITUDE_TIMEOUTS = 3  # in consecutive frames, after which depth no longer waits for it
COLOUR_RESUME_TIMEOUT_NS = NS_PER_SECOND  # for DDS discovery, and a driver that starts on demand


class FrameAssembler:
    """Takes messages by the roles of `INPUT_TOPICS`. Times are nanoseconds on a steady clock.

    Colour and amplitude are waited for, and reported missing, only once they are `expected` or
    have been seen. `on_drop(cause, text)` reports each dropped frame. With `offline`, amplitude is
    waited for as long as colour.
    """

    def __init__(
        self,
        settings: Settings,
        depth_topic: str,
        rgb_topic: str,
        on_drop: Callable[[str, str], None],
        make_matcher: Callable[[TopicTiming], Matcher] = NearestMatcher,
        expected: Iterable[str] = ("rgb",),
        offline: bool = False,
    ) -> None:
        self.synchronizer = Synchronizer(settings, on_drop, make_matcher)
        self.rig_tracker = RigTracker(settings, depth_topic, rgb_topic)
        self.settings, self._on_drop, self._offline = settings, on_drop, offline
        self._pending: deque[MessagePair] = deque()
        self._pending_deadline = self._amplitude_timeout_count = 0
        self._auxiliary = {
            role: deque[TimedMessage](maxlen=QUEUE_SIZE) for role in ("confidence", "amplitude")
        }
        self.is_colour_paused = self._has_colour_rig = False
        self._colour_resume_deadline = 0
        self.expected_roles: set[str] = set()
        self.expect_roles("depth", *expected)

    def reconfigure(self, settings: Settings) -> None:
        """Apply `settings` from the next frame. If the calibration raises, nothing changes."""
        self.rig_tracker.reconfigure(settings)
        self.settings = self.synchronizer.settings = settings
        if settings.calibration:
            self.expect_roles("rgb")

    def expect_roles(self, *roles: str) -> None:
        self.expected_roles.update(role.removesuffix("_info") for role in roles)
        has_colour = "rgb" in self.expected_roles
        self.rig_tracker.has_colour_camera = has_colour
        self.synchronizer.waits_for_colour = has_colour and not self.is_colour_paused

    def request_colour(self, now: int, *, is_needed: bool) -> bool:
        """Pause or resume colour, and return whether its images must be passed to `add_message`.

        Call it periodically. Sparse outputs need colour images only until the rig is known. A
        pause ends with the next image, or `COLOUR_RESUME_TIMEOUT_NS` after colour is needed again.
        """
        is_needed |= not (self._has_colour_rig and self.settings.allow_fallback)
        if not is_needed:
            self._colour_resume_deadline = now + COLOUR_RESUME_TIMEOUT_NS
        self.is_colour_paused = now < self._colour_resume_deadline
        self.expect_roles()
        return is_needed

    def add_message(
        self, role: str, message: Any, now: int, clock_ns: int | None = None
    ) -> list[Frame]:
        """Return the frames that are ready. `clock_ns` is `now` in ROS time, for `restamp`."""
        if role == "rgb":
            self.is_colour_paused, self._colour_resume_deadline = False, 0
        self.expect_roles(role)
        if role == "depth":
            try:
                message = decompress_message(message) if is_cloud(message) else message
            except InputError as error:
                self._on_drop("bad_cloud", str(error))
                return self.poll_frames(now)
            self.rig_tracker.record_image(role, message)
            self._pending += self.synchronizer.add_depth(message, now, clock_ns)
        elif role == "rgb":
            self.rig_tracker.record_image(role, message)
            self._pending += self.synchronizer.add_colour(message, now)
        elif role in self._auxiliary:
            self._auxiliary[role].append(TimedMessage(message, get_stamp_ns(message), now))
            depth = self.synchronizer.depth.newest
            is_prompt = depth and now - depth.arrival <= AMPLITUDE_TIMEOUT_NS
            if depth and is_prompt and self._find_auxiliary("amplitude", depth):
                self._amplitude_timeout_count = 0
        else:
            self.rig_tracker.add_info(role.removesuffix("_info"), message)
        return self.poll_frames(now)

    @property
    def deadline(self) -> int | None:
        """When `poll_frames` should next be called, unless a message arrives before."""
        return self._pending_deadline if self._pending else self.synchronizer.deadline

    def poll_frames(self, now: float) -> list[Frame]:
        """Return the frames that are ready at `now`. Pass infinity at the end of the input."""
        self._pending += self.synchronizer.poll_pairs(now)
        frames = []
        while self._pending:
            pair = self._pending.popleft()  # first, so that no exception can repeat
            # CameraInfo, transforms, confidence and amplitude may arrive just after the images.
            deadline = pair.depth.arrival + self.synchronizer.colour_timeout_ns
            try:
                frame = self._assemble_frame(pair, may_wait=now < deadline)
                if not (frame.view.without_colour or (frame.lacks_amplitude and self._offline)):
                    is_prompt = self._amplitude_timeout_count < MAX_AMPLITUDE_TIMEOUTS
                    timeout = AMPLITUDE_TIMEOUT_NS if frame.lacks_amplitude and is_prompt else 0
                    deadline = min(deadline, pair.depth.arrival + timeout)
                if now >= deadline:
                    count = self._amplitude_timeout_count + 1 if frame.lacks_amplitude else 0
                    self._amplitude_timeout_count = count
                    has_colour_image = self.synchronizer.colour.newest is not None
                    self._has_colour_rig = has_colour_image and not frame.view.without_colour
                    frames.append(frame)
            except InputError as error:
                if now >= deadline:
                    self._on_drop(getattr(error, "cause", "malformed"), str(error))
            if now < deadline:
                self._pending.appendleft(pair)
                self._pending_deadline = deadline
                break
        return frames

    def _assemble_frame(self, pair: MessagePair, *, may_wait: bool) -> Frame:
        confidence = None
        if self.settings.uses_confidence:
            is_field = has_field(pair.depth.message, CONFIDENCE_FIELDS)
            confidence = is_field and pair.depth.message
            if not (confidence := confidence or self._find_auxiliary("confidence", pair.depth)):
                raise DropError(
                    "no_confidence",
                    "min_confidence or confidence_mask is set, but no confidence image has the "
                    "depth's stamp",
                )
        amplitude = self._find_auxiliary("amplitude", pair.depth)
        if not amplitude and has_field(pair.depth.message, AMPLITUDE_FIELDS):
            amplitude = pair.depth.message
        resolved = self.rig_tracker.resolve_rig(pair, may_wait=may_wait)
        is_paired = pair.colour or not self.synchronizer.waits_for_colour
        return Frame(
            pair=pair,
            confidence=confidence,
            amplitude=amplitude,
            view=resolved,
            timing=self._get_timing(pair, resolved),
            unpaired="" if is_paired else describe_unpaired(self.synchronizer),
            stamps=describe_frozen_stamps(self.synchronizer),
            lacks_amplitude=not amplitude and "amplitude" in self.expected_roles,
            is_colour_paused=self.is_colour_paused,
        )

    def _get_timing(self, pair: MessagePair, resolved: ResolvedRig) -> FrameTiming:
        depth, colour = pair
        if "depth" in self.synchronizer.frozen_stamp_roles or not depth.stamp_ns:
            return FrameTiming(stamp=depth.arrival / NS_PER_SECOND, rgb_stamp=None, pose=None)
        rgb_stamp = None
        if colour and not self.synchronizer.by_arrival:
            rgb_stamp = (depth.stamp_ns + colour.time - depth.time) / NS_PER_SECOND
        pose = self.rig_tracker.lookup_odometry(resolved, depth.stamp_ns)
        return FrameTiming(stamp=depth.stamp_ns / NS_PER_SECOND, rgb_stamp=rgb_stamp, pose=pose)

    def _find_auxiliary(self, role: str, depth: TimedMessage) -> Any:
        """Return the confidence or amplitude message of this depth frame, if it has arrived."""
        # Frozen stamps and device counters would match the previous frame's image too.
        is_unreliable = self.settings.restamp or "depth" in self.synchronizer.frozen_stamp_roles
        max_delay = self.synchronizer.depth.period / 2 if is_unreliable else math.inf
        for item in reversed(self._auxiliary[role]):
            is_close = abs(item.time - get_stamp_ns(depth.message)) <= MAX_STAMP_DIFFERENCE_NS
            if is_close and abs(item.arrival - depth.arrival) <= max_delay:
                return item.message
        return None
