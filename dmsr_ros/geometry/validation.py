"""Plausibility checks of calibration from messages and files. Each raises `InputError`.

Placeholders and wrong units are well-formed numbers, but they displace or erase obstacles.
"""

from functools import lru_cache

import numpy as np

from dmsr_ros.geometry.camera import Camera
from dmsr_ros.geometry.rig import Pose
from dmsr_ros.utils.errors import InputError

MIN_FOCAL_LENGTH, MAX_FOCAL_LENGTH = 0.1, 20.0  # in image sides: 157 to 3 degrees of view
MAX_CENTRE_OFFSET = 0.15  # of the image, on both axes at once: a crop may move one axis further
MAX_BASELINE_M = 2.0
MAX_ANGLE_DEG = 80.0  # between the optical axes; a body frame is 90 from its optical frame
MAX_ORTHONORMALITY_ERROR = 0.05  # a Femto's factory rotation has 0.011


@lru_cache(maxsize=8)  # a driver repeats its calibration with every frame
def choose_camera(
    size: tuple[int, int],
    k: tuple[float, ...],
    p: tuple[float, ...],
    model: str,
    distortion: tuple[float, ...],
    *,
    rectified: bool,
    allow_crop: bool = False,
) -> Camera:
    """P describes a rectified image and K a raw one, but many drivers fill in only one of them."""
    choices = [("P", p, ()), ("K", k, ())] if rectified else [("K", k, distortion), ("P", p, ())]
    errors = []
    for name, matrix, coefficients in choices:
        try:
            check_pinhole(Camera.from_matrix(size, matrix), allow_crop=allow_crop)
        except InputError as error:
            errors.append(f"in {name}, {error}")
            continue
        camera = Camera.from_matrix(size, matrix, model, coefficients)
        if any(camera.distortion) and np.isfinite(camera.resized(16, 12).rays).mean() <= 0.25:
            raise InputError(
                f"the distortion coefficients D, {list(camera.distortion)}, leave most pixels "
                "without a direction: check their order and the distortion model"
            )
        return camera
    raise InputError(f"{errors[0]} ({choices[1][0]} is no better)")


def check_pinhole(camera: Camera, *, allow_crop: bool = False) -> None:
    """`allow_crop` accepts a principal point far off centre on both axes if the view is narrow."""
    size, focals = f"{camera.width}x{camera.height}", (camera.fx, camera.fy)
    if (
        min(camera.fx / camera.width, camera.fy / camera.height) < MIN_FOCAL_LENGTH
        or max(focals) > MAX_FOCAL_LENGTH * max(camera.size)
        or max(focals) > 4 * min(focals)
    ):
        raise InputError(
            f"a focal length of {camera.fx:.4g} by {camera.fy:.4g} cannot be right for {size} "
            "pixels: calibrate the camera, and give it in pixels"
        )
    offsets = np.abs(np.add((camera.cx, camera.cy), 0.5) / camera.size - 0.5)
    # The K of a lower resolution is off centre too, but implies a view of over 110 degrees.
    is_crop = allow_crop and max(camera.cx, camera.width - camera.cx) <= 1.5 * camera.fx
    is_off_centre = offsets.min() > MAX_CENTRE_OFFSET and not is_crop
    if is_off_centre or offsets.max() >= 0.5 or min(camera.cx, camera.cy) <= 0:
        raise InputError(
            f"a principal point at {camera.cx:.4g}, {camera.cy:.4g} cannot be right for {size} "
            "pixels: supply the calibration of this resolution, and give a crop as the ROI"
        )


def orthonormalize_rotation(values: tuple[float, ...]) -> tuple[float, ...]:
    """Return the nearest rotation (SVD) to 9 nearly orthonormal values, and others unchanged."""
    if len(values) != 9:
        return values
    matrix = np.reshape(values, (3, 3))
    if not 1e-5 < np.abs(matrix @ matrix.T - np.eye(3)).max() < MAX_ORTHONORMALITY_ERROR:
        return values
    left, _, right = np.linalg.svd(matrix)
    return tuple((left @ right).ravel().tolist())


def check_pose(pose: Pose) -> None:
    if (baseline := np.linalg.norm(pose.translation)) > MAX_BASELINE_M:
        raise InputError(
            f"a baseline of {baseline:.4g} m cannot be right: the translation must be in metres"
        )
    if (angle := np.degrees(np.arccos(np.clip(pose.rotation[8], -1, 1)))) > MAX_ANGLE_DEG:
        raise InputError(
            f"the rotation points the cameras {angle:.0f} degrees apart, so they share no view: "
            "it must be between their optical frames, where z is forward"
        )
