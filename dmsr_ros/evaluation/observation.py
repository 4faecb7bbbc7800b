"""One frame as every method output it, and what the raw depth establishes about the scene.

A plane is the vector n for which its points p have n . p = 1. Then n . p - 1 is a point's
residual as a fraction of its range, which is how a depth camera's error scales.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.spatial import cKDTree

from dmsr_ros.evaluation.sensor_filter import FILTERED, Output, compute_cloud
from dmsr_ros.evaluation.surface_classifier import (
    CELL_SIZE_M,
    MAX_RANGE_M,
    MIN_HEIGHT_M,
    SurfaceClassifier,
)
from dmsr_ros.geometry.depth_frame import SURFACE_TOLERANCE
from dmsr_ros.geometry.projection import unproject_depth
from dmsr_ros.geometry.rig import Rig

MAX_PLANE_COUNT, MIN_PLANE_FRACTION, PLANE_TOLERANCE = 4, 0.05, 0.02
RANSAC_ITERATIONS, RANSAC_POINT_COUNT = 400, 3000
MAX_IMAGE_WIDTH, MAX_CLOUD_POINTS = 640, 30000  # larger outputs are subsampled
MIN_FLOOR_COSINE = 0.5  # between its normal and the camera's y axis
# A level plane with more than this fraction of the points well beneath it is a table.
MAX_BELOW_FLOOR_FRACTION, BELOW_FLOOR_RESIDUAL = 0.02, 0.1
ROOM_DEPTH_M = 3.0  # the costmap's lengths shrink in proportion to a lower third quartile of depth
FALSE_PROBABILITY, NEGLIGIBLE_PROBABILITY = 0.5, 0.001  # that a point is false
LIMIT_MARGIN = 0.2  # of the costmap's minimum height: noise alone moves samples across its limits


def find_largest_planes(cloud: np.ndarray) -> list[np.ndarray]:
    """Return the planes of `cloud` (n, 3) by seeded RANSAC, the largest first."""
    rng = np.random.default_rng(0)
    points = cloud[:: len(cloud) // RANSAC_POINT_COUNT + 1].astype(float)
    min_count, planes = max(MIN_PLANE_FRACTION * len(points), 30), list[np.ndarray]()
    while len(planes) < MAX_PLANE_COUNT and len(points) >= min_count:
        triples = points[rng.integers(len(points), size=(RANSAC_ITERATIONS, 3))]
        candidates = np.linalg.pinv(triples).sum(2)
        plane = candidates[is_on_plane(candidates.T, points).sum(0).argmax()]
        for _ in range(2):
            plane = fit_plane(points[is_on_plane(plane, points)])
        if (inliers := is_on_plane(plane, points)).sum() < min_count:
            break
        planes.append(plane)
        points = points[~inliers]
    return planes


def is_on_plane(
    plane: np.ndarray, points: np.ndarray, tolerance: float = PLANE_TOLERANCE
) -> np.ndarray:
    return np.asarray(np.abs(points @ plane - 1) < tolerance)


def fit_plane(points: np.ndarray) -> np.ndarray:
    return np.linalg.lstsq(points.astype(float), np.ones(len(points)), rcond=None)[0]


@dataclass(frozen=True)
class Observation:
    """Points are in metres in the frame of `rig.rgb`, the camera of every image but `sensor`."""

    name: str
    sensor: np.ndarray  # the depth camera's image in metres, NaN where invalid
    rig: Rig
    rgb: np.ndarray
    outputs: dict[str, Output]  # by method; one of them is `FILTERED`
    truth: np.ndarray | None
    amplitude: np.ndarray | None = None  # of `sensor`

    def subsample_images(self) -> "Observation":
        """Select pixels without blending, so that fractions and errors are preserved."""
        full = self.rig.rgb
        step = math.ceil(full.width / MAX_IMAGE_WIDTH)
        rgb, truth = (x if x is None else x[::step, ::step].copy() for x in (self.rgb, self.truth))
        assert rgb is not None
        pinhole = {name: getattr(full, name) / step for name in ("fx", "fy", "cx", "cy")}
        camera = replace(full, width=rgb.shape[1], height=rgb.shape[0], **pinhole)
        outputs = {
            method: Output(depth[::step, ::step].copy(), obstacles)
            for method, (depth, obstacles) in self.outputs.items()
        }
        rig = replace(self.rig, rgb=camera)
        return replace(self, rig=rig, rgb=rgb, outputs=outputs, truth=truth)

    def sample_cloud(self, method: str) -> np.ndarray:
        """Return (n, 3) points, evenly selected from the method's image."""
        points = compute_cloud(self.outputs[method].depth, self.rig.rgb, np.eye(4))
        count = min(len(points), MAX_CLOUD_POINTS)
        return points[np.linspace(0, len(points), count, endpoint=False, dtype=int)]

    @cached_property
    def planes(self) -> list[np.ndarray]:
        return find_largest_planes(self.outputs[FILTERED].obstacles)

    @cached_property
    def floor(self) -> np.ndarray | None:
        """The largest of `planes` that is below the camera and has nothing beneath it."""
        points = self.outputs[FILTERED].obstacles
        for plane in self.planes:
            is_level = plane[1] > MIN_FLOOR_COSINE * np.linalg.norm(plane)
            is_beneath = points @ plane - 1 > BELOW_FLOOR_RESIDUAL
            if is_level and is_beneath.mean() < MAX_BELOW_FLOOR_FRACTION:
                return plane
        return None

    def is_on_planes(self, points: np.ndarray) -> np.ndarray:
        mask = np.zeros(points.shape[:-1], bool)
        for plane in self.planes:
            mask |= is_on_plane(plane, points, SURFACE_TOLERANCE)
        return mask

    @cached_property
    def obstacle_sources(self) -> dict[str, str]:
        """Map each method to the first with the same obstacle points, as all models have."""
        sources: dict[bytes, str] = {}
        return {m: sources.setdefault(x.obstacles.tobytes(), m) for m, x in self.outputs.items()}

    def find_false_obstacles(self, method: str) -> np.ndarray:
        """Mask the method's obstacle points that probably mark a costmap where no obstacle is."""
        return self._false_probabilities[self.obstacle_sources[method]] > FALSE_PROBABILITY

    def estimate_false_cells(self, method: str) -> float:
        """Sum, over the costmap's cells, the highest probability that a point there is false."""
        probabilities = self._false_probabilities[self.obstacle_sources[method]]
        order = np.flatnonzero(probabilities > NEGLIGIBLE_PROBABILITY)
        order = order[np.argsort(-probabilities[order])]
        points = self.outputs[method].obstacles[order]
        cells = points @ self.level_axes[[0, 2]].T // (CELL_SIZE_M * self._scale)
        return float(probabilities[order[np.unique(cells, axis=0, return_index=True)[1]]].sum())

    @cached_property
    def level_axes(self) -> np.ndarray:
        """The rows are the camera's x, y and z axes, rotated so that y is the floor's normal."""
        y_axis = np.eye(3)[1] if self.floor is None else self.floor / np.linalg.norm(self.floor)
        x_axis = np.cross(y_axis, (0, 0, 1))
        x_axis /= np.linalg.norm(x_axis)
        return np.array([x_axis, y_axis, np.cross(x_axis, y_axis)])

    def find_false_pixels(self, method: str) -> np.ndarray:
        """Mask the points of `sample_cloud` that lie on no surface, at any height and range."""
        points = self.sample_cloud(method)
        mask = ~self.is_on_planes(points)
        sensor_points = self._transform_to_sensor(points[mask])
        mask[mask] = self._pixel_classifier.classify_points(sensor_points).false > FALSE_PROBABILITY
        return mask

    @cached_property
    def obstacle_weights(self) -> np.ndarray:
        """For each sample, the probability that it measured an obstacle within the costmap."""
        mask = self._is_within_costmap(self._samples, LIMIT_MARGIN * MIN_HEIGHT_M)
        weights = np.zeros(mask.shape, np.float32)
        weights[mask] = self._classifier.classify_points(self._samples[mask]).accurate
        return weights

    def compute_lost_weights(self, method: str) -> np.ndarray:
        """Return `obstacle_weights`, with 0 where the method has a point within tolerance."""
        points = self._transform_to_sensor(self.outputs[method].obstacles)
        points = points[self._is_within_costmap(points)]
        mask = self.obstacle_weights > 0
        tolerances = self._classifier.compute_tolerances(samples := self._samples[mask])
        tree = cKDTree(points, balanced_tree=False, compact_nodes=False)
        distances, _ = tree.query(samples, distance_upper_bound=tolerances.max(initial=0))
        mask[mask] = distances > tolerances
        return np.asarray(self.obstacle_weights * mask)

    @cached_property
    def _false_probabilities(self) -> dict[str, np.ndarray]:
        """By obstacle source, for each obstacle point. It is 0 outside the costmap's limits."""
        probabilities = {}
        for method in set(self.obstacle_sources.values()):
            points = self._transform_to_sensor(self.outputs[method].obstacles)
            mask = self._is_within_costmap(points)
            probabilities[method] = np.zeros(len(points), np.float32)
            probabilities[method][mask] = self._classifier.classify_points(points[mask]).false
        return probabilities

    def _is_within_costmap(self, sensor_points: np.ndarray, margin_m: float = 0) -> np.ndarray:
        heights = self._classifier.compute_heights(sensor_points) / self._scale
        ranges = np.linalg.norm(sensor_points, axis=-1) / self._scale
        return np.asarray((heights > MIN_HEIGHT_M + margin_m) & (ranges < MAX_RANGE_M - margin_m))

    @cached_property
    def _scale(self) -> float:
        depths = self.sensor[np.isfinite(self.sensor)]
        return min(float(np.percentile(depths, 75)) / ROOM_DEPTH_M, 1) if depths.size else 1

    @cached_property
    def _classifier(self) -> SurfaceClassifier:
        extrinsics, floor = self.rig.depth_to_rgb.matrix, self.floor
        if floor is not None:
            floor = floor @ extrinsics[:3, :3] / (1 - floor @ extrinsics[:3, 3])
        return SurfaceClassifier(self.sensor, self.amplitude, self.rig.depth, floor, self._scale)

    @cached_property
    def _pixel_classifier(self) -> SurfaceClassifier:
        return SurfaceClassifier(self.sensor, self.amplitude, self.rig.depth, None, self._scale)

    @cached_property
    def _samples(self) -> np.ndarray:
        """(height, width, 3), in the depth camera's frame."""
        return np.moveaxis(unproject_depth(self.rig.depth.rays, self.sensor, np.eye(3, 4)), 0, 2)

    def _transform_to_sensor(self, points: np.ndarray) -> np.ndarray:
        extrinsics = self.rig.depth_to_rgb.matrix.astype(np.float32)
        return (points - extrinsics[:3, 3]) @ extrinsics[:3, :3]
