"""The frames to score, from a bag or a directory."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dmsr_ros import files
from dmsr_ros.bags.playback import Playback
from dmsr_ros.bags.reader import BagReader
from dmsr_ros.bags.topics import find_camera_topics
from dmsr_ros.evaluation.downsampling import DESCRIPTIONS, downsample_depth
from dmsr_ros.evaluation.inputs import (
    EvaluationInput,
    Sample,
    make_evaluation_input,
    mask_invalid_depth,
    plan_runs,
)
from dmsr_ros.files.datasets import (
    COLOUR_SUFFIXES,
    DEPTH_SUFFIXES,
    MAX_STAMP_GAP_S,
    Example,
    find_examples,
    pair_by_stamp,
)
from dmsr_ros.files.frame_table import FRAME_TABLE_NAME, FrameRecord, FrameTable, read_frame_table
from dmsr_ros.files.images import convert_to_metres
from dmsr_ros.geometry.rig import Pose, Rig, make_aligned_rig
from dmsr_ros.settings import Settings
from dmsr_ros.transport.frames import Frame
from dmsr_ros.transport.images import decode_depth
from dmsr_ros.transport.rig_tracker import ResolvedRig, load_configured_rig
from dmsr_ros.transport.roles import check_depth_unit
from dmsr_ros.transport.stamps import NS_PER_SECOND, get_stamp_ns
from dmsr_ros.transport.statistics import DropError, FrameStatistics
from dmsr_ros.transport.synchronizer import TimedMessage
from dmsr_ros.utils.errors import InputError

TRUTH_TOLERANCE_NS = NS_PER_SECOND // 50
DISPARITY_RANGE, TUM_UNIT_M = (0, 2.55), 1 / 5000


class BagSource:
    """Yields a bag's samples. `topics` overrides topic detection.

    Attributes:
        count: Of the frames to score, at most `max_frames`.
        statistics: Of the frames that cannot be scored.
        is_recording: Whether the frames come from a camera, rather than a data set.
    """

    is_recording, follows_papers = True, False

    def __init__(
        self, path: Path, max_frames: int, settings: Settings, topics: Mapping[str, str]
    ) -> None:
        self._bag = BagReader(path)
        self._topics = find_camera_topics(self._bag, topics, settings, optional=("truth",))
        self._frame_count = self._bag.counts[self._topics["depth"]]
        self._plan = plan_runs(self._frame_count, max_frames)
        self.count, self.has_truth = sum(self._plan.values()), "truth" in self._topics
        self.statistics = FrameStatistics()
        self._playback = Playback(self._bag, self._topics, settings, self.statistics)
        self._offsets_ms: list[float] = []
        self._times: list[float] = []
        self._stamp_warning = ""
        self.view: ResolvedRig | None = None  # of the last usable frame
        truths = self._bag.read_messages([self._topics["truth"]] if self.has_truth else [])
        self._truths = (
            TimedMessage(message, get_stamp_ns(message), time) for _, time, message in truths
        )
        self._nearby_truths: list[TimedMessage] = []

    def __iter__(self) -> Iterator[Sample]:
        with self._bag:
            for index, frame in enumerate(self._iterate_usable_frames()):
                if index not in self._plan:
                    continue
                try:
                    sample = self._decode_sample(frame, is_scored=self._plan[index])
                except InputError as error:
                    cause = error.cause if isinstance(error, DropError) else "not_scored"
                    self.statistics.record_drop(cause, str(error))
                else:
                    yield sample

    def get_metadata(self) -> dict[str, Any]:
        """Return the entries of metrics.json that describe the source. Call after iteration."""
        truth = self._topics.get("truth")
        low, middle, high = np.percentile(self._offsets_ms or [0], [0, 50, 100]).round(2).tolist()
        return {
            "method": f"Scored against the ground-truth topic {truth}." if truth else "",
            "remark": self._stamp_warning and f"The {self._stamp_warning}.",
            "unit": "cm",
            "topics": self._topics,
            "depth_frames": self._frame_count,
            "rate_hz": _estimate_frame_rate(self._times),
            "pairs": len(self._offsets_ms),
            "stamp_skew_ms": {"min": low, "median": middle, "max": high},
            "damage": self._bag.damage,
        }

    def _iterate_usable_frames(self) -> Iterator[Frame]:
        for frame in self._playback:
            depth, colour = frame.pair
            self._stamp_warning = frame.stamps or self._stamp_warning
            self._times.append(depth.time / NS_PER_SECOND)
            if problem := frame.view.without_colour or frame.unpaired:
                self.statistics.record_drop("no_colour", problem)
                continue
            if colour:
                offset_ns = get_stamp_ns(colour.message) - get_stamp_ns(depth.message)
                self._offsets_ms.append(offset_ns / 1e6)
            self.view = frame.view
            yield frame

    def _decode_sample(self, frame: Frame, *, is_scored: bool) -> Sample:
        settings, rig, timed_depth = self._playback.settings, frame.view.rig, frame.pair.depth
        depth, rgb, confidence, without_colour = frame.decode_images(settings)
        if without_colour:
            raise DropError("no_colour", without_colour)
        stamp, truth = get_stamp_ns(timed_depth.message), None
        if self.has_truth and is_scored:
            truth = mask_invalid_depth(self._read_truth(stamp, timed_depth.arrival))
        amplitude = None
        with suppress(InputError):  # as in the node, a bad amplitude image does not cost the frame
            amplitude = frame.decode_amplitude()
        inputs = EvaluationInput(
            depth, rgb, rig, settings, confidence, **frame.timing, amplitude=amplitude
        )
        name = f"{stamp // NS_PER_SECOND}.{stamp % NS_PER_SECOND:09d}"
        return Sample(name, inputs, truth, is_scored=is_scored)

    def _read_truth(self, stamp: int, arrival: int) -> np.ndarray:
        """The log time decides between equal stamps."""
        nearby = self._nearby_truths
        while not nearby or (nearby[-1].time, nearby[-1].arrival) < (stamp, arrival):
            if (following := next(self._truths, None)) is None:
                break
            nearby[:] = [*nearby[-1:], following]
        best = min(
            nearby, key=lambda t: (abs(t.time - stamp), abs(t.arrival - arrival)), default=None
        )
        if best is None or abs(best.time - stamp) > TRUTH_TOLERANCE_NS:
            raise InputError("no ground truth is within 20 ms of the depth")
        raw = decode_depth(best.message)
        try:
            check_depth_unit(raw, Settings())
        except InputError as error:
            raise InputError("ground truth must be float metres or integer millimetres") from error
        if raw.dtype.kind != "f":
            raw = np.where(raw == np.iinfo(raw.dtype).max, 0, raw)  # saturated
        return convert_to_metres(raw)


class DirectorySource:
    """A recording if it has `tof/`, a calibration or stamps. Otherwise its depth is ground truth.

    `papers_confidence` replaces `min_output_confidence` under the papers' protocol.
    """

    def __init__(
        self,
        directory: Path,
        ratio: float,
        protocol: str,
        max_frames: int,
        settings: Settings,
        papers_confidence: float,
    ) -> None:
        self.statistics, self._table = FrameStatistics(), FrameTable({}, None)
        self._remarks: list[str] = []
        self._ratio, self._protocol = ratio, "bicubic" if protocol == "auto" else protocol
        self._settings, self._rig = settings, load_configured_rig(settings)
        recorded = directory / f"tof_x{ratio:g}"
        self._recorded = recorded if protocol in ("auto", "tof") and recorded.is_dir() else None
        self._examples = self._find_examples(directory)
        self._order_by_table(directory / FRAME_TABLE_NAME)

        first = self._examples[0]
        # Ground truth in the colour view may come with the calibration of the rig that it is for.
        is_data_set = first.is_disparity or any(directory.glob("tof_x*/"))
        seems_recorded = bool(self._rig or (self._table.records and protocol == "auto"))
        self.is_recording = _has_only_tof(directory) or (seems_recorded and not is_data_set)
        self.has_truth = not self.is_recording
        is_bicubic = self._protocol == "bicubic" and not self._recorded
        self.follows_papers = self.has_truth and (first.is_disparity or is_bicubic)
        if self.follows_papers:
            self._settings = replace(self._settings, min_output_confidence=papers_confidence)
        if self.is_recording and not (self._rig or self._table.pinhole):
            self._remarks.append(
                "There is no calibration, so both images count as one view, 64 degrees wide."
            )

        total = len(self._examples)
        if self.is_recording and self._table.records:
            self._plan = plan_runs(total, max_frames)
        else:
            self._plan = dict.fromkeys(range(0, total, -(-total // max_frames)), True)
        self.count = sum(self._plan.values())

    def __iter__(self) -> Iterator[Sample]:
        read_sample = self._read_truth_sample if self.has_truth else self._read_recorded_sample
        for index, is_scored in self._plan.items():
            example = self._examples[index]
            try:
                sample = read_sample(example)
            except InputError as error:
                self.statistics.record_drop("not_scored", f"{example.truth_path.name}: {error}")
            else:
                yield replace(sample, is_scored=is_scored)

    def get_metadata(self) -> dict[str, Any]:
        """As `BagSource.get_metadata`."""
        method = ""
        if self._recorded:
            method = f"Input from {self._recorded.name}/, scored against the ground truth."
        elif self.has_truth:
            description = DESCRIPTIONS[self._protocol]
            method = f"Ground truth was shrunk x{self._ratio:g} {description} and restored."
        return {
            "method": method,
            "remark": " ".join(self._remarks),
            "ratio": self._ratio,
            "unit": "levels" if self._examples[0].is_disparity else "cm",
            "rate_hz": _estimate_frame_rate(sorted(x.stamp for x in self._table.records.values())),
        }

    def _find_examples(self, directory: Path) -> list[Example]:
        if pair := _find_single_pair(directory):
            return [Example(*pair, is_disparity=False)]
        depths = directory / ("tof" if _has_only_tof(directory) else "depth")
        if not depths.is_dir():
            return find_examples(directory)
        pairs, count = pair_by_stamp(depths, directory / "rgb")
        is_tum = bool(pairs) and (len(pairs) < count or any(d.stem != c.stem for d, c in pairs))
        if pairs:
            records = {d.stem: FrameRecord(float(d.stem), float(c.stem)) for d, c in pairs}
            self._table = FrameTable(records, None)
            for _ in range(count - len(pairs)):
                self.statistics.record_drop(
                    "no_colour", f"no colour image is within {MAX_STAMP_GAP_S} s of the depth"
                )
        if (is_tum or (directory / "depth.txt").exists()) and not self._settings.depth_scale:
            self._settings = replace(self._settings, depth_scale=TUM_UNIT_M)
            self._remarks.append("Depth has TUM's 5000 units a metre, unless depth_scale is set.")
        pairs = pairs or files.pair_by_name(depths, directory / "rgb")
        return [Example(*pair, is_disparity=False) for pair in pairs]

    def _order_by_table(self, path: Path) -> None:
        if not path.exists():
            return
        self._table = read_frame_table(path)
        for example in self._examples:
            if example.truth_path.stem not in self._table.records:
                raise InputError(f"{path} has no row named {example.truth_path.stem}")
        self._examples.sort(key=lambda example: self._table.records[example.truth_path.stem].stamp)

    def _get_rig(self, depth: np.ndarray, rgb: np.ndarray) -> Rig:
        if self._rig:
            return self._rig
        rig = make_aligned_rig(depth, rgb)
        if not self._table.pinhole:
            return rig
        focal, cx, cy = self._table.pinhole
        camera = replace(rig.rgb, fx=focal, fy=focal, cx=cx, cy=cy)
        return Rig(camera.resized(*rig.depth.size), camera, Pose())

    def _read_input(self, depth_path: Path, example: Example) -> EvaluationInput:
        depth, rgb = files.read_raw_depth(depth_path), files.read_rgb(example.rgb_path)
        if not example.is_disparity:
            check_depth_unit(depth, self._settings)
        return EvaluationInput(depth, rgb, self._get_rig(depth, rgb), self._settings)

    def _read_recorded_sample(self, example: Example) -> Sample:
        name, inputs = example.truth_path.stem, self._read_input(example.truth_path, example)
        if record := self._table.records.get(name):
            extrinsics = inputs.rig.depth_to_rgb.matrix
            pose = record.pose and Pose.from_matrix(record.pose.matrix @ extrinsics)
            inputs = replace(inputs, stamp=record.stamp, rgb_stamp=record.rgb_stamp, pose=pose)
        return Sample(name, inputs)

    def _read_truth_sample(self, example: Example) -> Sample:
        settings = self._settings
        truth, rgb = replace(example, unit=settings.depth_scale).read_images()
        if not example.is_disparity:
            check_depth_unit(truth, Settings(max_depth=settings.max_depth))
        if self._recorded:
            inputs = self._read_input(self._recorded / example.truth_path.name, example)
        else:
            coarse = downsample_depth(truth, rgb, self._ratio, self._protocol)
            inputs = make_evaluation_input(coarse, rgb, make_aligned_rig(coarse, rgb), settings)
        span = DISPARITY_RANGE if example.is_disparity else None
        return Sample(example.truth_path.stem, inputs, truth, span)


Source = BagSource | DirectorySource


def contains_images(directory: Path) -> bool:
    """Return whether `directory` is for `DirectorySource`, and not a bag."""
    return (directory / "rgb").is_dir() or _find_single_pair(directory) is not None


def _estimate_frame_rate(stamps: list[float]) -> float | None:
    """Return the rate in Hz, or None if `stamps` (seconds) do not advance."""
    period = float(np.median(np.diff(stamps))) if len(stamps) > 1 else 0
    return round(1 / period, 2) if period > 0 else None


def _has_only_tof(directory: Path) -> bool:
    has_truth = (directory / "depth").is_dir() or (directory / "disparity").is_dir()
    return (directory / "tof").is_dir() and not has_truth


def _find_single_pair(directory: Path) -> tuple[Path, Path] | None:
    """Return the paths of a lone pair such as `depth.png` and `rgb.jpg`."""
    depths, colours = (
        [path for path in directory.glob(f"{stem}.*") if path.suffix.lower() in suffixes]
        for stem, suffixes in (("depth", DEPTH_SUFFIXES), ("rgb", COLOUR_SUFFIXES))
    )
    is_single = len(depths) == len(colours) == 1 and not (directory / "rgb").is_dir()
    return (depths[0], colours[0]) if is_single else None
