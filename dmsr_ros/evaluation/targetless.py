"""The work of `dmsr calibrate --targetless`: from a recording to a calibration directory."""

import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from scipy.spatial.transform import Rotation
from tqdm import tqdm

from dmsr_ros import files
from dmsr_ros.evaluation.alignment import ADVICE, ExtrinsicCalibrator
from dmsr_ros.evaluation.sources import BagSource, DirectorySource, Source, contains_images
from dmsr_ros.geometry.calibration import write_rig
from dmsr_ros.geometry.rig import Pose, convert_twist_to_matrix
from dmsr_ros.settings import Settings
from dmsr_ros.transport.rig_tracker import ResolvedRig
from dmsr_ros.utils.errors import InputError

MAX_FRAME_COUNT, MAX_ROTATION_SIGMA_DEG = 200, 0.5
IMAGE_NAME = "before_after.png"
_LABELS = "pitch (x)", "yaw (y)", "roll (z)", "x", "y", "z", "sync_offset"
_UNITS = [("deg", 180 / np.pi)] * 3 + [("mm", 1000)] * 3 + [("ms", 1000)]


def calibrate_from_edges(
    path: Path, settings: Settings, topics: Mapping[str, str], directory: Path
) -> str:
    """Write the refined rig of the recording at `path` to `directory`, and return a summary.

    Raises `InputError` if the recording does not determine the rotation.
    """
    source: Source
    if contains_images(path):
        settings = replace(settings, calibration=settings.calibration or str(path))
        source = DirectorySource(path, 1, "auto", MAX_FRAME_COUNT, settings, 0)
    else:
        source = BagSource(path, MAX_FRAME_COUNT, settings, topics)
    calibrator = ExtrinsicCalibrator()
    for sample in tqdm(source, unit="frame", disable=None):
        calibrator.add_frame(sample.inputs)
    if not calibrator.frame and source.statistics.drops:
        raise InputError(f"no frame is usable: {source.statistics.describe_drops()}")
    (correction, sigma, *_), weights = calibrator.estimate_correction()
    if (worst := np.degrees(sigma[:3].max())) > MAX_ROTATION_SIGMA_DEG:
        raise InputError(
            f"the edges leave the {_LABELS[sigma[:3].argmax()]} uncertain by {worst:.1f} degrees, "
            f"over {MAX_ROTATION_SIGMA_DEG}. {ADVICE}"
        )
    assert calibrator.frame
    rig = calibrator.frame.rig
    extrinsics = convert_twist_to_matrix(correction[:6]) @ rig.depth_to_rgb.matrix
    write_rig(directory, replace(rig, depth_to_rgb=Pose.from_matrix(extrinsics)))
    keyframe = calibrator.keyframes[np.argmax(weights)]
    images = [keyframe.rgb // 2 + 32 for _ in range(2)]
    for image, applied in zip(images, (np.zeros(7), correction), strict=True):
        for u, v in keyframe.project_edges(applied)[0].T[keyframe.weights > 0.05].round():
            cv2.circle(image, (int(u), int(v)), 1, (255, 255, 0), -1)
    files.write_png(directory / IMAGE_NAME, np.hstack(images))

    lines = [f"{np.count_nonzero(weights)} of {len(weights)} frames match; see {IMAGE_NAME}"]
    for label, (unit, scale), value, error in zip(_LABELS, _UNITS, correction, sigma, strict=True):
        change = f"{scale * value:+.2f}" if value else "kept"
        lines.append(f"  {label:12}{change:>7} +/- {scale * error:5.2f} {unit}")
    if correction[6]:
        lines.append(f"Set the parameter sync_offset:={settings.sync_offset + correction[6]:.4f}")
    lines.append("Pass that directory as `calibration`, or replace the transform in TF with:")
    view = source.view if isinstance(source, BagSource) else None
    return "\n".join([*lines, _format_publisher(extrinsics, view)])


def _format_publisher(extrinsics: np.ndarray, view: ResolvedRig | None) -> str:
    """Return the command that publishes the colour camera's frame as a child of the depth's."""
    pose, names = np.linalg.inv(extrinsics), ["DEPTH_OPTICAL_FRAME", "COLOUR_OPTICAL_FRAME"]
    if view and (depth := view.depth_only) and "" != depth.frame_id != view.frame_id != "":
        # A driver's frame need not be its camera's optical frame.
        parent, child = ((each.camera_pose or Pose()).matrix for each in (depth, view))
        pose, names = parent @ pose @ np.linalg.inv(child), [depth.frame_id, view.frame_id]
    values = *pose[:3, 3], *Rotation.from_matrix(pose[:3, :3]).as_quat()
    flags = "--x {:.5f} --y {:.5f} --z {:.5f} --qx {:.6f} --qy {:.6f} --qz {:.6f} --qw {:.6f}"
    frames = "--frame-id {} --child-frame-id {}".format(*map(shlex.quote, names))
    return f"ros2 run tf2_ros static_transform_publisher {flags.format(*values)} {frames}"
