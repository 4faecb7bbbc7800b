"""Resolves each frame's rig from CameraInfo and TF, or from the `calibration` setting."""

from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dmsr_ros.geometry.calibration import read_rig
from dmsr_ros.geometry.camera import Camera
from dmsr_ros.geometry.rig import Pose, Rig, make_depth_only_rig
from dmsr_ros.geometry.validation import check_pose
from dmsr_ros.settings import Settings
from dmsr_ros.transport.camera_info import (
    get_rectification,
    get_stereo_offset,
    is_rectified,
    parse_camera_info,
)
from dmsr_ros.transport.clouds import CloudLayout, CloudLensEstimator, is_cloud
from dmsr_ros.transport.images import get_image_size
from dmsr_ros.transport.stamps import get_stamp_ns
from dmsr_ros.transport.statistics import DropError
from dmsr_ros.transport.synchronizer import QUEUE_SIZE, MessagePair
from dmsr_ros.transport.tf_buffer import TfBuffer, normalize_frame_id
from dmsr_ros.utils.errors import InputError

POSE_TOLERANCE = 5e-4  # metres or radians; the pipeline rebuilds its tables for each new pose
MAX_UNCONFIRMED_PIXELS = 1920 * 1080  # of a colour camera, until an image of its size arrives


def load_configured_rig(
    settings: Settings, depth_topic: str = "", rgb_topic: str = ""
) -> Rig | None:
    """Return the rig of `settings.calibration`, if set. Raises `InputError` or `OSError`."""
    if not settings.calibration:
        return None
    return read_rig(
        Path(settings.calibration).expanduser(),
        depth_rectified=is_rectified(settings.depth_geometry, depth_topic),
        rgb_rectified=is_rectified(settings.rgb_geometry, rgb_topic),
    )


class ResolvedRig(NamedTuple):
    """A rig, and the TF frame of its outputs."""

    rig: Rig
    frame_id: str  # of the clouds
    image_frame_id: str  # differs if `frame_id` does not have optical axes
    camera_pose: Pose | None  # from the output camera to `frame_id`; None if they coincide
    layout: CloudLayout | None  # if the depth is a cloud
    without_colour: str = ""  # why the rig omits an existing colour camera
    depth_only: "ResolvedRig | None" = None  # the fallback if the colour camera is unusable


class _Sensor(NamedTuple):
    camera: Camera
    frame_id: str
    is_rectified: bool = False
    rectification: np.ndarray | None = None  # 4x4, CameraInfo's R
    stereo_offset: tuple[float, float] | None = None
    layout: CloudLayout | None = None

    def get_pose(self, other: "_Sensor | None" = None) -> np.ndarray | None:
        """Return 4x4 from this camera to its frame id, or None if they coincide.

        A frame id has the axes of its raw image, as CameraInfo specifies, unless a rectified or
        second stereo camera shares it: then it has the rectified axes, as in stereo_image_proc.
        """
        if self.layout:
            return self.layout.camera_pose.matrix if self.layout.camera_pose else None
        if not (self.is_rectified or self.stereo_offset):
            return None
        rotation = None if self.stereo_offset else self.rectification
        if other and other.frame_id == self.frame_id:
            if other.is_rectified or other.stereo_offset:
                rotation = None
            elif other.rectification is not None:
                rotation = other.rectification
        if not self.stereo_offset:
            return None if rotation is None else rotation.T
        is_raw = not self.is_rectified and self.rectification is not None
        matrix = np.array(self.rectification) if is_raw else np.eye(4)
        matrix[:2, 3] -= self.stereo_offset
        return matrix if rotation is None else rotation.T @ matrix


class RigTracker:
    """Roles are `depth` and `rgb`. Transforms go to `tf_buffer`."""

    def __init__(self, settings: Settings, depth_topic: str, rgb_topic: str) -> None:
        self._topics = {"depth": depth_topic, "rgb": rgb_topic}
        self._infos = {role: deque[Any](maxlen=QUEUE_SIZE) for role in self._topics}
        self._frame_ids: dict[str, str] = {}  # of the latest images
        self._sizes: dict[str, tuple[int, int] | None] = {}  # of the latest images
        self._confirmed_size = (0, 0)  # the last colour size that image and calibration agreed on
        self._extrinsics = Pose()
        self._settings = settings
        self._configured_rig = load_configured_rig(settings, depth_topic, rgb_topic)
        self._cloud_lens = CloudLensEstimator(settings)
        self.tf_buffer = TfBuffer()
        self.has_colour_camera = True

    def reconfigure(self, settings: Settings) -> None:
        """Load a new `calibration`, or reload it if no setting differs. Atomic if that raises."""
        if settings.calibration != self._settings.calibration or settings == self._settings:
            self._configured_rig = load_configured_rig(settings, *self._topics.values())
        self._settings = settings

    def add_info(self, role: str, info: Any) -> None:
        self._infos[role].append(info)

    def record_image(self, role: str, image: Any) -> None:
        self._frame_ids[role], self._sizes[role] = image.header.frame_id, get_image_size(image)

    def has_pose(self, *, static: bool = False) -> bool:
        frame_ids = self._get_frame_id("depth"), self._get_frame_id("rgb")
        return self.tf_buffer.can_transform(*frame_ids, statically=static)

    @property
    def needs_extrinsics(self) -> bool:
        """Whether the pose between the cameras may have to come from /tf."""
        return self.has_colour_camera and not (self._configured_rig or self.has_pose(static=True))

    def get_odometry_frames(self) -> list[str]:
        """Return the frames between the depth camera and the fixed frame."""
        frame_id = self._get_frame_id("depth")
        frame_id = self._get_depth_override(frame_id) or frame_id
        return self.tf_buffer.get_odometry_chain(frame_id, self._settings.odom_frame)

    def lookup_odometry(self, resolved: ResolvedRig, stamp: int) -> Pose | None:
        """Return the pose from the depth camera's optical frame to the fixed frame, if known."""
        depth = resolved.depth_only or resolved
        matrix = self.tf_buffer.lookup_odometry(depth.frame_id, stamp, self._settings.odom_frame)
        if matrix is None:
            return None
        return Pose.from_matrix(matrix @ depth.camera_pose.matrix if depth.camera_pose else matrix)

    def resolve_rig(self, pair: MessagePair, *, may_wait: bool) -> ResolvedRig:
        """Raises `DropError` if depth has no calibration. A colour fault costs only the colour."""
        image, colour_image = pair.depth.message, pair.colour and pair.colour.message
        depth = self._resolve_cloud(image) if is_cloud(image) else self._resolve_sensor(image)
        width = 0 if self.has_colour_camera else self._settings.output_width
        try:
            rig = make_depth_only_rig(depth.camera, width)
        except InputError as error:
            raise DropError("bad_output_width", str(error)) from error
        override = self._get_depth_override(depth.frame_id, colour_image)
        if not self.has_colour_camera:
            return _attach_frame(rig, depth, depth, depth.get_pose(), override)
        try:
            colour = self._resolve_sensor(colour_image, "rgb", get_stamp_ns(image))
            poses = depth.get_pose(colour), colour.get_pose(depth)
            if colour.frame_id == depth.frame_id and depth.layout and poses[0] is not None:
                colour, poses = colour._replace(layout=depth.layout), (poses[0], poses[0])
            colour_rig = self._configured_rig or self._build_rig(
                depth, colour, poses, pair.depth.stamp_ns, may_wait
            )
        except DropError as error:
            if not self._settings.allow_fallback:
                raise
            depth_only = _attach_frame(rig, depth, depth, depth.get_pose(), override)
            return depth_only._replace(without_colour=str(error))
        resolved = _attach_frame(colour_rig, depth, colour, poses[1], self._settings.output_frame)
        return resolved._replace(depth_only=_attach_frame(rig, depth, depth, poses[0], override))

    def _get_depth_override(self, depth_frame_id: str, colour_image: Any = None) -> str:
        """`output_frame` replaces the colour frame id, and the depth's only if that is the same."""
        is_shared = depth_frame_id in ("", self._get_frame_id("rgb", colour_image))
        return self._settings.output_frame if is_shared or not self.has_colour_camera else ""

    def _get_frame_id(self, role: str, image: Any = None) -> str:
        frame_id = image.header.frame_id if image else self._frame_ids.get(role, "")
        if not normalize_frame_id(frame_id) and self._infos[role]:
            frame_id = self._infos[role][-1].header.frame_id
        return normalize_frame_id(frame_id)

    def _resolve_sensor(self, image: Any, role: str = "depth", default_stamp: int = 0) -> _Sensor:
        frame_id, topic = self._get_frame_id(role, image), self._topics[role]
        size = get_image_size(image) if hasattr(image, "width") else self._sizes.get(role)
        if self._configured_rig:
            if not (role in self._frame_ids or frame_id or self._settings.output_frame):
                raise DropError("no_colour", f"nothing has arrived on {topic}")
            return _Sensor(getattr(self._configured_rig, role), frame_id)
        if not (infos := self._infos[role]):
            raise DropError(
                "no_camera_info",
                f"no CameraInfo has arrived for {topic}: check its topic, or set `calibration`",
            )
        stamp = get_stamp_ns(image) if image else default_stamp  # calibration may change
        info = next((info for info in reversed(infos) if get_stamp_ns(info) <= stamp), infos[-1])
        rectified = is_rectified(getattr(self._settings, f"{role}_geometry"), topic)
        try:
            camera = parse_camera_info(info, rectified=rectified, image_size=size)
            if role == "rgb":
                self._confirm_size(camera, size)
            # Many drivers give the second camera its own frame as well, which has the baseline.
            offset = None if "right" in frame_id.lower() else get_stereo_offset(info)
        except InputError as error:
            raise DropError("bad_camera_info", f"the CameraInfo of {topic}: {error}") from error
        if offset and self.tf_buffer.has_frame_near(frame_id, (*offset, 0)):
            offset = None
        return _Sensor(camera, frame_id, rectified, get_rectification(info), offset)

    def _confirm_size(self, camera: Camera, size: tuple[int, int] | None) -> None:
        """The colour camera sizes the outputs, so its CameraInfo must match a real image."""
        if camera.size in (size, self._confirmed_size):
            self._confirmed_size = camera.size
        elif size or camera.width * camera.height > MAX_UNCONFIRMED_PIXELS:
            actual = f"the image is {size[0]}x{size[1]}" if size else "no such image has arrived"
            raise InputError(
                f"it is for {camera.width}x{camera.height}, but {actual}: supply the calibration "
                "of this resolution"
            )

    def _resolve_cloud(self, cloud: Any) -> _Sensor:
        """The points determine the lens. A CameraInfo only saves the fit."""
        prior = None
        with suppress(DropError):
            prior = self._resolve_sensor(cloud).camera
        layout = self._cloud_lens.get_layout(cloud, prior)
        camera = self._configured_rig.depth if self._configured_rig else layout.lens.camera
        return _Sensor(camera, self._get_frame_id("depth", cloud), layout=layout)

    def _build_rig(
        self, depth: _Sensor, colour: _Sensor, poses: tuple[Any, Any], stamp: int, may_wait: bool
    ) -> Rig:
        """`poses` are those of the two cameras in their frames, from `_Sensor.get_pose`."""
        source, target = depth.frame_id, colour.frame_id
        try:
            if not (source and target):
                topic = self._topics["rgb" if source else "depth"]
                raise InputError(f"the frame_id of {topic} is empty: set it in the driver")
            pose = self.tf_buffer.lookup_transform(source, target, stamp, may_wait=may_wait)
            if pose is None:
                fix = self.tf_buffer.last_error or "publish one on /tf_static"
                raise InputError(f"no transform leads between them: {fix}")
            if source.endswith("_ir_optical_frame") and "_rgb_" in target and pose == Pose():
                raise InputError("the baseline is zero, as an uncalibrated kinect2 driver has it")
            if any(each is not None for each in poses):
                first, second = (np.eye(4) if each is None else each for each in poses)
                pose = Pose.from_matrix(np.linalg.inv(second) @ pose.matrix @ first)
            check_pose(pose)
        except InputError as error:
            context = f"the pose from {source!r} to {target!r} needs `calibration` or valid TF"
            raise DropError("no_transform", f"{context}; {error}") from error
        if pose != self._extrinsics:
            is_jitter = np.abs(pose.matrix - self._extrinsics.matrix).max() <= POSE_TOLERANCE
            self._extrinsics = self._extrinsics if is_jitter else pose
        return Rig(depth.camera, colour.camera, self._extrinsics)


def _attach_frame(
    rig: Rig, depth: _Sensor, output: _Sensor, pose: np.ndarray | None, override: str
) -> ResolvedRig:
    if override or pose is None:
        frame_id = override or output.frame_id
        return ResolvedRig(rig, frame_id, frame_id, None, depth.layout)
    # Points can be transformed into a driver's non-optical frame, but an image cannot.
    image_frame_id = f"{output.frame_id}_optical" if output.layout else output.frame_id
    return ResolvedRig(rig, output.frame_id, image_frame_id, Pose.from_matrix(pose), depth.layout)
