"""Estimate the error of the extrinsics over a recording, for `evaluate` and for `calibrate`."""

from itertools import compress
from typing import Any

import cv2
import numpy as np

from dmsr_ros.evaluation.inputs import EvaluationInput
from dmsr_ros.geometry.depth_frame import DepthFrame
from dmsr_ros.pipeline import extrinsic_refinement as refinement
from dmsr_ros.pipeline.temporal_filter import FilteredFrame, apply_temporal_filter
from dmsr_ros.utils.errors import InputError

MAX_KEYFRAME_COUNT, MAX_EDGE_COUNT, MAX_IMAGE_WIDTH = 32, 1500, 1280
MIN_MATCHED_FRACTION = 0.3  # of the keyframes
PASS_COUNT = 6
TOLERANCE_RAD = 0.0025  # the error of a good calibration
ADVICE = "Record a few seconds of large objects at several distances, in good light."


class ExtrinsicCalibrator:
    """Keeps evenly spaced keyframes of a recording, and fits one correction to all of them."""

    def __init__(self) -> None:
        self.keyframes: list[refinement.EdgeObservation] = []
        self.frame: FilteredFrame | None = None
        self._count, self._stride = 0, 1

    def add_frame(self, inputs: EvaluationInput) -> None:
        """Take the next frame of the recording."""
        if inputs.rgb is None:
            return
        rig = inputs.rig
        if self.frame and self.frame.rig != rig:  # a correction applies to one calibration
            self.keyframes, self._count, self._stride = [], 0, 1
        depth = DepthFrame(inputs.sensor, amplitude=inputs.amplitude)
        self.frame = apply_temporal_filter(depth, rig, inputs.stamp, inputs.pose, self.frame)
        self._count += 1
        if self._count % self._stride:
            return
        width = min(rig.rgb.width, MAX_IMAGE_WIDTH)
        camera = rig.rgb.resized(width, max(1, rig.rgb.height * width // rig.rgb.width))
        rgb = cv2.resize(inputs.rgb, camera.size, interpolation=cv2.INTER_AREA)
        geometry = rig.depth, camera, rig.depth_to_rgb.matrix[:3]
        if observation := refinement.observe_edges(
            self.frame, rgb, inputs.rgb_stamp, *geometry, MAX_EDGE_COUNT
        ):
            self.keyframes.append(observation)
        if len(self.keyframes) > MAX_KEYFRAME_COUNT:
            self.keyframes, self._stride = self.keyframes[::2], 2 * self._stride

    def estimate_correction(self) -> tuple[refinement.ExtrinsicEstimate, list[float]]:
        """Return the correction, and each keyframe's weight in it: 0 if it does not match colour.

        Raises `InputError` if there are no edges, or too few keyframes match.
        """
        if self.frame is None:
            raise InputError("There is no colour camera, so there is no calibration to check.")
        if not self.keyframes:
            raise InputError(f"The depth has too few edges to align with colour. {ADVICE}")
        correction = np.zeros(7)
        for index in range(PASS_COUNT):  # the first searches globally, the others refine
            starts = [
                (each, refinement.search_locally(each, correction)) for each in self.keyframes
            ]
            results = [refinement.measure_frame(*each, float(index == 0)) for each in starts]
            if not (measurements := [each for each in results if each]):
                break
            estimate = refinement.fuse_measurements(measurements, free_rotation=True)
            correction = estimate.unconstrained if index < PASS_COUNT // 2 else estimate.correction
        if len(measurements) < MIN_MATCHED_FRACTION * len(results):
            raise InputError(
                f"Depth edges match colour edges in {len(measurements)} of {len(results)} frames, "
                f"at rotations of up to 5 degrees about each axis. {ADVICE}"
            )
        return estimate, [each.weight if each else 0 for each in results]

    def check_alignment(self) -> dict[str, Any]:
        """Return `calibration_check` of metrics.json, as docs/calibration.md describes it."""
        try:
            estimate, weights = self.estimate_correction()
        except InputError as error:
            return {"verdict": "unknown", "text": str(error)}
        assert self.frame
        correction, colour = estimate.unconstrained, self.frame.rig.rgb
        keyframes = compress(self.keyframes, np.divide(weights, max(weights)) > 0.3)
        edges = zip(*(each.project_edges(correction) for each in keyframes), strict=True)
        _, normals, jacobian = (np.concatenate(each, -1) for each in edges)
        jacobian *= colour.width / self.keyframes[0].camera.width
        normal_jacobian = np.einsum("an,apn->np", normals, jacobian, dtype=float)
        # Upper quartiles over the edges, since a roll displaces only the outer ones.
        distance = float(np.percentile(np.abs(normal_jacobian @ correction), 75))
        sigma = (
            np.percentile((normal_jacobian @ estimate.covariance * normal_jacobian).sum(1), 75)
            ** 0.5
        )
        uncertainty = float(np.hypot(2 * sigma, TOLERANCE_RAD * colour.fx))
        angles = np.degrees(estimate.correction[:3])
        is_misaligned = distance > uncertainty
        if not is_misaligned and estimate.sigma[:2].max() > self.keyframes[0].resolution:
            return {"verdict": "unknown", "text": f"The edges determine no rotation. {ADVICE}"}
        text = (
            f"Colour edges lie {distance:.1f} px from depth edges, with an uncertainty of "
            f"{uncertainty:.1f} px. "
        )
        advice = (
            f"The rotation between the cameras is about {np.linalg.norm(angles):.1f} degrees off, "
            "or else the translation or sync_offset is wrong: run dmsr calibrate --targetless."
        )
        return {
            "verdict": "misaligned" if is_misaligned else "aligned",
            "shift_px": np.median(correction @ jacobian, 1).round(2).tolist(),
            "distance_px": round(distance, 2),
            "uncertainty_px": round(uncertainty, 2),
            "rotation_deg": angles.round(3).tolist(),
            "text": text + (advice if is_misaligned else "No fault shows."),
        }
