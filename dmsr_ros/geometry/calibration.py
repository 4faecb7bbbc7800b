"""Calibration files: a directory with two cameras and their extrinsics, or Kalibr's camchain."""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from dmsr_ros.geometry.camera import Camera
from dmsr_ros.geometry.rig import Pose, Rig
from dmsr_ros.geometry.validation import (
    check_pinhole,
    check_pose,
    choose_camera,
    orthonormalize_rotation,
)
from dmsr_ros.utils.errors import InputError
from dmsr_ros.utils.filesystem import open_yaml

DEPTH_FILE, RGB_FILE, POSE_FILE = "depth_camera.yaml", "rgb_camera.yaml", "depth_to_rgb.yaml"
_CAMERA_FORMAT = (
    "ROS's camera calibration format, as in camera_calibration's ost.yaml, or Kalibr's camchain "
    "(see docs/calibration.md)"
)
_POSE_FORMAT = "`rotation` with 9 values and `translation` with 3 (see docs/calibration.md)"
_DEPTH_KEYWORDS = {"depth", "tof", "ir", "amplitude", "intensity", "ab"}
_COLOUR_KEYWORDS = {"rgb", "color", "colour"}
_log = logging.getLogger(__name__)


def get_calibration_paths(source: Path) -> tuple[Path, Path, Path]:
    """Return the files that hold the depth camera, the colour camera and the extrinsics."""
    chains = [source] if source.is_file() else list(source.glob("*camchain.yaml"))
    chains = chains or list(source.glob("*camchain*.yaml"))
    if len(chains) == 1 and not (source / DEPTH_FILE).exists():
        return chains[0], chains[0], chains[0]
    return source / DEPTH_FILE, source / RGB_FILE, source / POSE_FILE


def read_rig(
    path: str | Path, *, depth_rectified: bool = False, rgb_rectified: bool = False
) -> Rig:
    """Read a calibration directory or a Kalibr camchain.

    A rectified camera takes the projection and rectification matrices, and no distortion. Raises
    `InputError` if a value is malformed or implausible, and `OSError` if a file cannot be read.
    """
    depth_path, rgb_path, pose_path = get_calibration_paths(Path(path))
    depth, depth_rotation = _read_camera(depth_path, "depth", rectified=depth_rectified)
    rgb, rgb_rotation = _read_camera(rgb_path, "rgb", rectified=rgb_rectified)
    matrix = rgb_rotation @ _read_pose(pose_path).matrix @ depth_rotation.T
    return Rig(depth, rgb, Pose.from_matrix(matrix))


def write_rig(directory: str | Path, rig: Rig) -> None:
    """Write a calibration directory, with each camera in ROS's camera calibration format."""

    def format_matrix(values: np.ndarray) -> dict[str, Any]:
        return {"rows": values.shape[0], "cols": values.shape[1], "data": values.ravel().tolist()}

    documents: dict[str, dict[str, Any]] = {}
    for name, camera in ((DEPTH_FILE, rig.depth), (RGB_FILE, rig.rgb)):
        model, coefficients = camera.ros_distortion
        documents[name] = {
            "image_width": camera.width,
            "image_height": camera.height,
            "camera_name": name.partition("_")[0],
            "camera_matrix": format_matrix(camera.matrix),
            "distortion_model": model,
            "distortion_coefficients": format_matrix(np.array([coefficients])),
            "rectification_matrix": format_matrix(np.eye(3)),
            "projection_matrix": format_matrix(camera.matrix @ np.eye(3, 4)),
        }
    pose = rig.depth_to_rgb
    documents[POSE_FILE] = {"rotation": list(pose.rotation), "translation": list(pose.translation)}
    Path(directory).mkdir(parents=True, exist_ok=True)
    for name, document in documents.items():
        text = yaml.safe_dump(document, sort_keys=False, default_flow_style=None)
        Path(directory, name).write_text(text)


def _read_camera(path: Path, role: str, *, rectified: bool) -> tuple[Camera, np.ndarray]:
    """Return the camera, and the 4x4 rotation from its raw axes to those of its image."""
    rotation = np.eye(4)
    with open_yaml(path, expected=_CAMERA_FORMAT) as document:
        entries = _convert_kalibr_camera(document, role) if "cam0" in document else document
        # Coefficients under another key must raise, and not be read as a pinhole camera.
        has_distortion = any(re.match("(?i)dist(?!ortion_model)|d$", str(key)) for key in entries)
        camera = choose_camera(
            (int(float(entries["image_width"])), int(float(entries["image_height"]))),
            _parse_matrix(entries["camera_matrix"]),
            _parse_matrix(entries.get("projection_matrix")),
            str(entries.get("distortion_model") or ""),
            _parse_matrix(entries["distortion_coefficients"] if has_distortion else None),
            rectified=rectified,
            allow_crop=True,
        )
        with suppress(InputError):  # an absent or placeholder matrix means no rotation
            values = _parse_matrix(entries.get("rectification_matrix") if rectified else None)
            rotation = Pose(orthonormalize_rotation(values)).matrix
    try:
        check_pinhole(camera)
    except InputError:
        _log.warning("%s: the principal point is far off centre; assuming a cropped image", path)
    return camera, rotation


def _read_pose(path: Path) -> Pose:
    with open_yaml(path, expected=_POSE_FORMAT) as document:
        entries = _convert_kalibr_extrinsics(document) if "cam0" in document else document
        rotation = orthonormalize_rotation(_parse_matrix(entries["rotation"]))
        pose = Pose(rotation, _parse_matrix(entries["translation"]))
        check_pose(pose)
        return pose


def _parse_matrix(entry: Any) -> tuple[float, ...]:
    """Return the row-major values of a list, a nested list or a `rows`, `cols`, `data` mapping."""
    values = entry["data"] if isinstance(entry, dict) else entry
    return () if values is None else tuple(np.array(values, float).ravel().tolist())


def _convert_kalibr_camera(chain: Mapping[str, Any], role: str) -> dict[str, Any]:
    camera = chain[_get_kalibr_keys(chain)[role] if "cam1" in chain else "cam0"]
    if str(camera["camera_model"]).lower() != "pinhole":
        raise InputError(
            f"Kalibr's camera model {camera['camera_model']!r} cannot be used: calibrate with "
            "pinhole-radtan or pinhole-equi"
        )
    (fx, fy, cx, cy), (width, height) = camera["intrinsics"], camera["resolution"]
    return {
        "image_width": width,
        "image_height": height,
        "camera_matrix": [fx, 0, cx, 0, fy, cy, 0, 0, 1],
        "distortion_model": camera.get("distortion_model"),
        "distortion_coefficients": camera.get("distortion_coeffs"),
    }


def _convert_kalibr_extrinsics(chain: Mapping[str, Any]) -> dict[str, Any]:
    matrix = np.array(chain["cam1"]["T_cn_cnm1"], float).reshape(4, 4)  # from cam0 to cam1
    if _get_kalibr_keys(chain)["depth"] == "cam1":
        matrix = np.linalg.inv(matrix)
    return {"rotation": matrix[:3, :3], "translation": matrix[:3, 3]}


def _get_kalibr_keys(chain: Mapping[str, Any]) -> dict[str, str]:
    """Return `cam0` or `cam1` by role, from the keywords in each camera's `rostopic`."""

    def score_depth(key: str) -> int:
        words = set(re.split(r"[^a-z]+", str(chain[key].get("rostopic")).lower()))
        return bool(words & _DEPTH_KEYWORDS) - bool(words & _COLOUR_KEYWORDS)

    if "cam2" in chain or score_depth("cam0") == score_depth("cam1"):
        raise InputError(
            "Kalibr's chain must hold two cameras that their `rostopic` tells apart: put `tof` "
            "in the depth camera's, or `rgb` in the colour camera's"
        )
    rgb_key, depth_key = sorted(("cam0", "cam1"), key=score_depth)
    return {"depth": depth_key, "rgb": rgb_key}
