"""A transform buffer for tf2_msgs/TFMessage that needs no ROS installation.

Unlike in tf2, a link on /tf that has never moved does not expire: drivers publish rigid mounts
there, some only once. Odometry is extrapolated briefly, and never waited for.
"""

import math
import re
from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import cv2
import numpy as np

from dmsr_ros.geometry.rig import Pose, convert_twist_to_matrix
from dmsr_ros.transport.stamps import NS_PER_SECOND, get_stamp_ns
from dmsr_ros.utils.errors import InputError

MAX_SAMPLE_COUNT = 1024  # per link
MIN_MOTION = 1e-4  # metres, or quaternion components
MAX_DRIFT = 0.004  # metres or radians that a link may have moved since its last sample
MAX_HOLD_NS = NS_PER_SECOND
MAX_EXTRAPOLATION_NS = NS_PER_SECOND // 10
MAX_REORDERING_NS = NS_PER_SECOND // 2  # two consecutive older samples are a jump back in time
_SENSOR_FRAME_WORDS = re.compile("link|mount|cam|sensor|optical|plate|bracket|lidar|imu")
TransformValues = tuple[float, ...]  # x, y, z in metres, then a quaternion as x, y, z, w


def normalize_frame_id(frame_id: str) -> str:
    """Remove the leading slash of ROS 1 drivers, which tf2 ignores."""
    return frame_id.strip().lstrip("/")


def get_tf_namespaces(topics: Iterable[str]) -> list[str]:
    """Return the namespaces whose /tf may describe these topics, from global to deepest."""
    namespaces = {""}
    for topic in topics:
        namespaces.update(accumulate(f"/{part}" for part in topic.strip("/").split("/")[:-1]))
    return sorted(namespaces, key=lambda namespace: (namespace.count("/"), namespace))


def get_transform_values(transform: Any) -> TransformValues:
    t, q = transform.translation, transform.rotation
    return t.x, t.y, t.z, q.x, q.y, q.z, q.w


def _check_transform(frame: str, values: TransformValues) -> None:
    if not (math.hypot(*values[:3]) < 1e9 and abs(math.hypot(*values[3:]) - 1) < 0.1):
        raise InputError(f"the transform of {frame} is not valid: {list(values)}")


def convert_transform_to_matrix(frame: str, values: TransformValues) -> np.ndarray:
    """Return 4x4. Raises `InputError`, naming `frame`, for NaN or a non-unit quaternion."""
    _check_transform(frame, values)
    x, y, z, w = np.divide(values[3:], math.hypot(*values[3:]))
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    matrix = np.eye(4)
    matrix[:3, :3] += 2 * w * cross + 2 * cross @ cross
    matrix[:3, 3] = values[:3]
    return matrix


def _is_odometry_name(frame: str) -> bool:
    name = frame.rpartition("/")[2].lower()
    return "odom" in name and not _SENSOR_FRAME_WORDS.search(name)


class _Link:
    """A frame's pose in its parent, over time."""

    def __init__(self, child: str, parent: str, static: bool, rank: int) -> None:
        self.child, self.parent, self.static, self.rank = child, parent, static, rank
        self.has_moved = False
        self._samples: list[tuple[int, TransformValues]] = []  # sorted by stamp
        self._first: TransformValues = ()
        self._outlier: tuple[int, TransformValues] | None = None

    def add_sample(self, stamp: int, values: TransformValues) -> None:
        self._first = self._first or values
        self.has_moved = self.has_moved or math.dist(values, self._first) > MIN_MOTION
        is_old = self._samples and stamp < self._samples[-1][0] - MAX_REORDERING_NS
        if is_old and self._outlier:
            self._samples, is_old = [self._outlier], False
        self._outlier = (stamp, values) if is_old else None
        index = bisect_left(self._samples, (stamp,))
        is_duplicate = index < len(self._samples) and self._samples[index][0] == stamp
        self._samples[index : index + is_duplicate] = [(stamp, values)]
        del self._samples[:-MAX_SAMPLE_COUNT]

    def interpolate_pose(self, stamp: int | None, may_wait: bool = False) -> np.ndarray:
        """Return 4x4 at `stamp`, or the latest. Raises `InputError` if no sample is near."""
        if stamp is None or (len(self._samples) == 1 and not self.has_moved):
            return convert_transform_to_matrix(self.child, self._samples[-1][1])
        (start, before), (end, after) = self._find_neighbours(stamp)
        age = min(abs(stamp - start), abs(stamp - end))
        if start == end and age:  # one sample of a moving link gives no speed
            raise self._make_stale_error(age)
        fraction = (stamp - start) / max(end - start, 1)
        # The next sample is worth waiting for if the link moves, or if that sample is due.
        if may_wait and fraction > (1 if self.has_moved else 1.9) and age < MAX_HOLD_NS:
            raise self._make_stale_error(age)
        if not self.has_moved:
            return convert_transform_to_matrix(self.child, after)
        clamped = min(max(fraction, 0), 1)
        matrix, step_size = self._blend_samples(before, after, clamped)
        if abs(fraction - clamped) * step_size > MAX_DRIFT or age > MAX_HOLD_NS:
            raise self._make_stale_error(age)
        return matrix

    def extrapolate_pose(self, stamp: int) -> np.ndarray:
        """Return 4x4 at `stamp`, at constant velocity. Raises `InputError` if no sample is near."""
        (start, before), (end, after) = self._find_neighbours(stamp)
        if (age := min(abs(stamp - start), abs(stamp - end))) > MAX_EXTRAPOLATION_NS:
            raise self._make_stale_error(age)
        if stamp > end:  # a velocity measured over less time than it is applied amplifies noise
            start, before = self._find_neighbours(end - age)[0]
        fraction = (stamp - start) / (end - start) if end > start else 0
        return self._blend_samples(before, after, max(fraction, 0))[0]

    def _find_neighbours(self, stamp: int) -> list[tuple[int, TransformValues]]:
        """Return the samples on either side, or else the nearest two."""
        index = min(max(bisect_left(self._samples, (stamp,)), 1), len(self._samples) - 1)
        return [self._samples[index - 1], self._samples[index]]

    def _blend_samples(
        self, before: TransformValues, after: TransformValues, fraction: float
    ) -> tuple[np.ndarray, float]:
        """Return the pose at `fraction` of the step, and the step's size in metres or radians."""
        first = convert_transform_to_matrix(self.child, before)
        step = np.linalg.inv(first) @ convert_transform_to_matrix(self.child, after)
        twist = np.append(cv2.Rodrigues(step[:3, :3])[0], step[:3, 3])
        step_size = max(math.hypot(*twist[:3]), math.hypot(*twist[3:]))
        return first @ convert_twist_to_matrix(fraction * twist), step_size

    def _make_stale_error(self, age: int) -> InputError:
        return InputError(
            f"{self.child!r} moves, and its nearest transform is {age / 1e9:.3f} s from the "
            "depth's stamp: publish /tf faster and on the camera's clock, or raise colour_wait"
        )


class TfBuffer:
    """Frame names are normalised ones (`normalize_frame_id`). Stamps are integer nanoseconds."""

    def __init__(self) -> None:
        self._links: dict[str, _Link] = {}  # by child frame
        self._cache: dict[tuple[Any, ...], Any] = {}  # cleared when the tree changes
        self.last_error = ""  # describes the last invalid transform, which was ignored

    def add_message(self, message: Any, *, static: bool = False, rank: int = 0) -> None:
        """Add a TFMessage. Where trees name the same child frame, the higher `rank` applies."""
        for each in message.transforms:
            values, stamp = get_transform_values(each.transform), get_stamp_ns(each)
            self.add_link(each.child_frame_id, each.header.frame_id, values, stamp, static, rank)

    def add_link(
        self,
        child: str,
        parent: str,
        values: TransformValues,
        stamp: int = 0,
        static: bool = True,
        rank: int = 0,
    ) -> None:
        child, parent = normalize_frame_id(child), normalize_frame_id(parent)
        link = self._links.get(child)
        if not (child and parent) or child == parent or (link and link.rank > rank):
            return
        try:
            _check_transform(child, values)
        except InputError as error:
            self.last_error = str(error)
            return
        if link is None or static or link.static or (link.parent, link.rank) != (parent, rank):
            link = self._links[child] = _Link(child, parent, static, rank)
            self._cache.clear()
        link.add_sample(stamp, values)

    def lookup_transform(
        self, source: str, target: str, stamp: int | None = None, *, may_wait: bool = False
    ) -> Pose | None:
        """Return the pose from `source` to `target` at `stamp` (None: the latest), if connected.

        Raises `InputError` if it is stale, or with `may_wait` if a newer sample is due.
        """
        pose: Pose | None = self._cache.get(("pose", source, target))
        if pose or (path := self._find_path(source, target)) is None:
            return pose
        matrices = [link.interpolate_pose(stamp, may_wait) for link, _ in path]
        pose = Pose.from_matrix(_compose_path(path, matrices).round(9))
        if all(link.static for link, _ in path):
            self._cache["pose", source, target] = pose
        return pose

    def lookup_odometry(self, frame: str, stamp: int, odom_frame: str = "") -> np.ndarray | None:
        """Return 4x4 from `frame` to the fixed frame. None without odometry, or if it is stale."""
        fixed_frame = normalize_frame_id(odom_frame) or self._find_fixed_frame(frame)
        path = self._find_path(frame, fixed_frame) or []
        dynamic = [link for link, _ in path if link.has_moved]
        if odom_frame or _is_odometry_name(fixed_frame):  # a standstill is odometry too
            dynamic += [link for link, _ in path if not link.static][-1:]
        try:
            matrices = [
                link.extrapolate_pose(stamp) if link in dynamic else link.interpolate_pose(None)
                for link, _ in path
            ]
        except InputError:
            return None
        return _compose_path(path, matrices) if dynamic else None

    def get_odometry_chain(self, frame: str, odom_frame: str = "") -> list[str]:
        """Return the frames between `frame` and the fixed frame, both included."""
        fixed_frame = normalize_frame_id(odom_frame) or self._find_fixed_frame(frame)
        path = self._find_path(frame, fixed_frame)
        if path is None:
            return [*self._get_ancestors(frame), fixed_frame]
        return [frame, *(link.parent if is_upward else link.child for link, is_upward in path)]

    def can_transform(self, source: str, target: str, *, statically: bool = False) -> bool:
        path = self._find_path(source, target)
        return path is not None and all(link.static or not statically for link, _ in path)

    def has_frame_near(self, frame: str, position: tuple[float, ...]) -> bool:
        """Whether any frame's origin is within 20% of `position`, given in `frame`."""
        if (key := ("origin", frame, position)) not in self._cache:
            poses = filter(None, (self.lookup_transform(f, frame) for f in self._get_frames()))
            distances = (math.dist(pose.translation, position) for pose in poses)
            self._cache[key] = min(distances, default=math.inf) < 0.2 * math.hypot(*position)
        return bool(self._cache[key])

    def _find_fixed_frame(self, frame: str) -> str:
        """Prefer `odom`, then a frame of similar name, to the root: `map` jumps."""
        if (key := ("fixed", frame)) not in self._cache:
            candidates = [
                (name.rpartition("/")[2] != "odom", len(path), name)
                for name in filter(_is_odometry_name, self._get_frames())
                if (path := self._find_path(frame, name))
                if not all(link.static for link, _ in path)
            ]
            self._cache[key] = min(candidates)[2] if candidates else self._get_ancestors(frame)[-1]
        return str(self._cache[key])

    def _find_path(self, source: str, target: str) -> list[tuple[_Link, bool]] | None:
        """Return the links from `source` to `target`, each with whether it leads to a parent."""
        upward, downward = self._get_ancestors(source), self._get_ancestors(target)
        if not (common := next((frame for frame in upward if frame in downward), "")):
            return None
        path = [(self._links[frame], True) for frame in upward[: upward.index(common)]]
        return path + [(self._links[f], False) for f in downward[: downward.index(common)][::-1]]

    def _get_ancestors(self, frame: str) -> list[str]:
        chain = [normalize_frame_id(frame)]
        while chain[-1] in self._links and self._links[chain[-1]].parent not in chain:
            chain.append(self._links[chain[-1]].parent)
        return chain

    def _get_frames(self) -> set[str]:
        return {*self._links, *(link.parent for link in self._links.values())}


def _compose_path(path: list[tuple[_Link, bool]], matrices: list[np.ndarray]) -> np.ndarray:
    total = np.eye(4)
    for (_, is_upward), matrix in zip(path, matrices, strict=True):
        total = (matrix if is_upward else np.linalg.inv(matrix)) @ total
    return total
