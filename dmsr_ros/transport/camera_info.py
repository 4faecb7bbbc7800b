"""sensor_msgs/CameraInfo to a `Camera`, and to that camera's pose in its frame."""

import re
from typing import Any

import numpy as np

from dmsr_ros.geometry.camera import Camera
from dmsr_ros.geometry.validation import MAX_BASELINE_M, choose_camera
from dmsr_ros.utils.errors import InputError

MIN_BASELINE_M = 0.003  # ADI's driver stores other values in P, which give less than this
MIN_RECTIFICATION_TRACE = 2.7  # 32 degrees; a larger R is a mounting pose or a placeholder
_RECTIFIED_WORDS = re.compile(r"\b(?<!non )(?<!not )(rect|rectified|undist\w*|dewarp\w*)\b")


def split_words(name: str) -> str:
    """Return a topic or frame name as lower-case words, separated by single spaces."""
    return " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)).lower()


def is_rectified(geometry: str, topic: str) -> bool:
    """One CameraInfo serves the raw and the rectified image, so `auto` goes by the topic name."""
    if geometry != "auto":
        return geometry == "rectified"
    return bool(_RECTIFIED_WORDS.search(split_words(topic)))


def parse_camera_info(
    info: Any, *, rectified: bool, image_size: tuple[int, int] | None = None
) -> Camera:
    """Return the camera after ROI and binning. Raises `InputError` if it is implausible.

    `image_size` (width, height) replaces a size of zero, and overrules a binning that the driver
    has already applied to the size and the matrices.
    """
    size = int(info.width), int(info.height)
    size = image_size if image_size and not any(size) else size
    k, p, d = (tuple(np.asarray(values).tolist()) for values in (info.k, info.p, info.d))
    camera = choose_camera(size, k, p, info.distortion_model, d, rectified=rectified)
    left, top = int(info.roi.x_offset), int(info.roi.y_offset)
    if size == image_size and not (left or top):
        return camera
    bin_x, bin_y = int(info.binning_x or 1), int(info.binning_y or 1)
    width = int(info.roi.width or camera.width - left) // bin_x
    height = int(info.roi.height or camera.height - top) // bin_y
    return camera.crop_view(left, top, width * bin_x, height * bin_y).resized(width, height)


def get_stereo_offset(info: Any) -> tuple[float, float] | None:
    """Return P's last column in metres, or None if it holds no baseline.

    By ROS's convention, a stereo pair's second camera has the first one's frame id. Adding the
    offset to a point's x and y moves it from the first rectified camera to the second.
    """
    p = info.p
    if not (min(p[0], p[5]) > 1 and (p[3] or p[7])):
        return None
    offset = float(p[3] / p[0]), float(p[7] / p[5])
    if not (baseline := np.hypot(*offset)) <= MAX_BASELINE_M:
        raise InputError(
            f"a baseline of {baseline:.4g} m in P's last column is implausible: Tx must be the "
            "focal length times the baseline in metres"
        )
    return offset if baseline >= MIN_BASELINE_M else None


def get_rectification(info: Any) -> np.ndarray | None:
    """Return R as 4x4, from raw to rectified axes. None for the identity and for placeholders."""
    r = np.asarray(info.r, float).reshape(3, 3)
    if not MIN_RECTIFICATION_TRACE < r.trace() < 3 or not np.abs(r @ r.T - np.eye(3)).max() < 1e-3:
        return None
    matrix = np.eye(4)
    matrix[:3, :3] = r
    return matrix
