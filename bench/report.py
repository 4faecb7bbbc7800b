"""The obstacle measures of `dmsr evaluate` beside the truth: the table in docs/report.md.

usage: python bench/report.py [ROOM_COUNT]

Each room gives a drive and a standstill. The classifier was trained on other rooms, and on other
sensor models. Each entry is upsampled/obstacles, the filtered sensor, and their ratio.
"""

import sys

import numpy as np
from rigs import RIGS
from scipy.spatial import cKDTree
from scipy.spatial.transform import Rotation

from dmsr_ros import Pipeline, Pose, Settings
from dmsr_ros.evaluation.metrics import OBSTACLE_MEASURES, measure_obstacles
from dmsr_ros.evaluation.observation import Observation
from dmsr_ros.evaluation.scenes import compute_surface_distances
from dmsr_ros.evaluation.sensor_filter import FILTERED, Output, compute_cloud, filter_samples
from dmsr_ros.evaluation.surface_classifier import CELL_SIZE_M, MAX_RANGE_M, MIN_HEIGHT_M
from dmsr_ros.simulation.cameras import make_pose, render_tof_frame
from dmsr_ros.simulation.scenes import FLOOR_INDEX, generate_room

FRAME_COUNT, SCORED_INDICES, PERIOD_S = 8, (4, 7), 1 / 15
SPEED_M_S, YAW_RATE_RAD_S = 0.4, 0.4
METHODS = "upsampled/obstacles", FILTERED


def measure_truth(frame, room, pose):
    """Return what `measure_obstacles` estimates. `pose` leads from the depth camera to the room."""

    def select_marking_points(points, margin_m=0.0):
        ranges, points = np.linalg.norm(points, axis=1), points @ pose[:3, :3].T + pose[:3, 3]
        mask = (points[:, 2] > MIN_HEIGHT_M + margin_m) & (ranges < MAX_RANGE_M - margin_m)
        tolerances = np.maximum(CELL_SIZE_M, 0.03 * ranges[mask])
        distances = compute_surface_distances(np.delete(room, FLOOR_INDEX, 0), points[mask])
        return points[mask], distances / tolerances, tolerances

    samples = compute_cloud(frame.sensor, frame.rig.depth, np.eye(4))
    samples, errors, tolerances = select_marking_points(samples, 0.2 * MIN_HEIGHT_M)
    samples, tolerances = samples[errors < 0.4], tolerances[errors < 0.4]
    extrinsics, results = frame.rig.depth_to_rgb.matrix, {key: {} for key in OBSTACLE_MEASURES}
    for method, (_, points) in frame.outputs.items():
        points, errors, _ = select_marking_points((points - extrinsics[:3, 3]) @ extrinsics[:3, :3])
        cells = np.unique(points[errors > 1, :2] // CELL_SIZE_M, axis=0)
        is_lost = cKDTree(points[errors <= 1]).query(samples)[0] > tolerances
        results["hanging_cells"][method] = len(cells)
        results["things_lost"][method] = 100 * is_lost.mean()
    return results


def score_sequence(pipeline, name, seed, is_driving):
    """Return the means as (report or truth, measure, method)."""
    (rig, height, pitch), rng = RIGS[name], np.random.default_rng(seed)
    room, rows = generate_room(rng), []
    for index in range(FRAME_COUNT):
        pose, seconds = make_pose(height, pitch), index * PERIOD_S * is_driving
        pose[:3, :3] = Rotation.from_euler("z", YAW_RATE_RAD_S * seconds).as_matrix() @ pose[:3, :3]
        pose[0, 3] = SPEED_M_S * seconds
        if is_driving or index == 0:
            tof = render_tof_frame(room, rig.depth, pose)
        depth, stamp = tof.sample_depth(rng), 100 * (2 * seed + is_driving) + index * PERIOD_S
        obstacles = pipeline.sense(
            depth, rig, amplitude=tof.amplitude, stamp=stamp, pose=Pose.from_matrix(pose)
        ).obstacles()
        if index in SCORED_INDICES:
            filtered = compute_cloud(filter_samples(depth), rig.depth, rig.depth_to_rgb.matrix)
            outputs = {METHODS[0]: Output(None, obstacles), FILTERED: Output(None, filtered)}
            frame = Observation(name, depth, rig, None, outputs, None, tof.amplitude)
            tables = measure_obstacles(frame), measure_truth(frame, room, pose)
            rows.append([[[x[k][m] for m in METHODS] for k in OBSTACLE_MEASURES] for x in tables])
    return np.mean(rows, 0)


def count_agreements(sequences):
    """Count the false-cell ratios within a factor of two of the truth, or both under 0.25."""
    ratios = sequences[:, :, 0, 0] / (sequences[:, :, 0, 1] + 1e-9)
    return np.sum((ratios.max(1) <= 2 * ratios.min(1)) | (ratios.max(1) < 0.25))


if __name__ == "__main__":
    seeds = range(int(sys.argv[1]) if sys.argv[1:] else 4)
    pipeline = Pipeline(Settings(model="bicubic"), offline=True)
    print("| | False cells: report | truth | Ratios that agree | Lost, %: report | truth |")
    for name in RIGS:
        for motion in "drive", "standstill":
            sequences = np.array(
                [score_sequence(pipeline, name, x, motion == "drive") for x in seeds]
            )
            means = sequences.mean(0).swapaxes(0, 1).reshape(-1, 2)
            cells = [f"{ours:.1f} / {base:.1f} = {ours / base:.2f}" for ours, base in means]
            cells.insert(2, f"{count_agreements(sequences)} of {len(seeds)}")
            print(f"| {name}, {motion} |", " | ".join(cells), "|", flush=True)
