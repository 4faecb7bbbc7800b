"""Score the pipeline on two-camera rigs in ray-traced rooms, beside the filtered sensor.

usage: python bench/rigs.py [MODEL ...]

The rooms come from the simulator that training uses, with other seeds and other photographs.
The rig rotates by up to 16 mrad between the two exposures, and its calibration is 1 mrad off.
"""

import sys
from typing import NamedTuple

import cv2
import numpy as np
from scipy.spatial import cKDTree

from dmsr_ros import Pipeline, Pose, Rig, Settings
from dmsr_ros.evaluation.scenes import make_pinhole
from dmsr_ros.evaluation.sensor_filter import FILTERED, compute_cloud, filter_sensor_depth
from dmsr_ros.geometry.projection import unproject_depth
from dmsr_ros.simulation.cameras import make_pose, render_rgb, render_scene, render_tof_frame
from dmsr_ros.simulation.scenes import generate_room

ROOM_COUNT = 8
CELL_SIZE_M, MIN_HEIGHT_M, MAX_RANGE_M = 0.05, 0.03, 3.5  # of the costmap
SUPERSAMPLING = 6


def make_rig(tof, colour, x, y):
    """Each camera is its width, height and focal length."""
    return Rig(make_pinhole(*tof), make_pinhole(*colour), Pose(translation=(x, y, 0)))


WIDE = make_rig((224, 172, 120), (1280, 720, 920), -0.05, 0)  # the rig that is timed
RIGS = {  # with the height above the floor, and the pitch
    "224x172": (make_rig((224, 172, 130), (1280, 720, 900), -0.05, 0), 0.35, 0.15),
    "100x100": (make_rig((100, 100, 85), (640, 480, 540), 0, 0.04), 0.55, 0.3),
    "320x240": (make_rig((320, 240, 270), (1280, 720, 960), 0.08, 0), 1.0, 0.4),
}


class Frame(NamedTuple):
    rig: Rig
    depth: np.ndarray
    rgb: np.ndarray
    to_world: np.ndarray  # from the colour camera
    truth: np.ndarray
    visible_mask: np.ndarray  # to both cameras
    floor_mask: np.ndarray
    surface_points: np.ndarray  # on every visible surface but the floor, in the world
    amplitude: np.ndarray | None = None


def record(name, seed):
    (rig, height, pitch), rng = RIGS[name], np.random.default_rng(seed)
    room, pose = generate_room(rng), make_pose(height, pitch)
    to_depth = np.linalg.inv(rig.depth_to_rgb.matrix)
    to_world, rotation = pose @ to_depth, np.eye(4)
    rotation_vector = rng.normal(0, 0.001, 3) + [0, rng.uniform(-0.016, 0.016), 0]
    rotation[:3, :3] = cv2.Rodrigues(rotation_vector)[0]
    rgb = render_rgb(room, rig.rgb, to_world @ rotation)
    tof = render_tof_frame(room, rig.depth, pose)
    depth = tof.sample_depth(rng)

    truth, _, indices = render_scene(room, rig.rgb, to_world)  # the floor has index 0
    fine = rig.depth.resized(*np.multiply(rig.depth.size, SUPERSAMPLING))
    fine_depth, _, fine_indices = render_scene(room, fine, pose)
    points = unproject_depth(rig.rgb.rays, truth, to_depth[:3])
    is_measured = np.isfinite(depth).repeat(SUPERSAMPLING, 0).repeat(SUPERSAMPLING, 1)
    hits = cv2.remap(
        np.where(is_measured, fine_depth, 0), *fine.project_points(points), cv2.INTER_NEAREST
    )
    is_visible = np.abs(hits / points[2] - 1) < 0.02
    is_floor = cv2.erode((is_visible & (indices == 0)).view(np.uint8), np.ones((31, 31), np.uint8))
    surfaces = compute_cloud(np.where(fine_indices > 0, fine_depth, np.nan), fine, pose)
    surfaces = surfaces[np.unique((surfaces // 0.005) @ [1, 1e4, 1e8], return_index=True)[1]]
    masks = is_visible, is_floor.view(bool)
    return Frame(rig, depth, rgb, to_world, truth, *masks, surfaces, tof.amplitude)


def score_outputs(frame, dense, obstacles):
    surfaces = cKDTree(frame.surface_points, balanced_tree=False, compact_nodes=False)

    def select_marking_points(points):
        """Return world points, their errors in units of their tolerances, and the tolerances."""
        ranges = np.linalg.norm(points, axis=1)
        points = points @ frame.to_world[:3, :3].T + frame.to_world[:3, 3]
        is_marking = (points[:, 2] > MIN_HEIGHT_M) & (ranges < MAX_RANGE_M)
        points, tolerances = points[is_marking], np.maximum(CELL_SIZE_M, 0.03 * ranges[is_marking])
        return points, surfaces.query(points, distance_upper_bound=0.2)[0] / tolerances, tolerances

    published, errors, _ = select_marking_points(obstacles)
    raw, raw_errors, tolerances = select_marking_points(
        compute_cloud(frame.depth, frame.rig.depth, frame.rig.depth_to_rgb.matrix)
    )
    is_real = (raw_errors < 0.4) & (raw[:, 2] > 1.2 * MIN_HEIGHT_M) & (tolerances < 0.1)
    is_lost = cKDTree(published[errors <= 1]).query(raw[is_real])[0] > tolerances[is_real]
    points = unproject_depth(frame.rig.rgb.rays, dense, frame.to_world[:3])
    relative_errors = np.abs(dense / frame.truth - 1)
    is_off = (relative_errors > 0.02) & (np.abs(points[2]) > 0.02 * dense)
    distances = surfaces.query(points[:, is_off].T, distance_upper_bound=0.2)[0]
    floor_heights = points[2][frame.floor_mask & np.isfinite(dense)]
    return {
        "false cells": len(np.unique(published[errors > 1, :2] // CELL_SIZE_M, axis=0)),
        "lost %": 100 * np.mean(is_lost),
        "wrong": 1000 * np.mean(~(relative_errors < 0.03)[frame.visible_mask]),
        "flying": 1000 * np.sum(distances > 0.02 * dense[is_off]) / np.isfinite(dense).sum(),
        "floor mm": 1000 * floor_heights.std() if floor_heights.size else np.nan,
    }


def make_method(model, *, has_colour=True):
    pipeline = Pipeline(Settings(model=model), offline=True)

    def process_frame(frame):
        rgb = frame.rgb if has_colour else None
        result = pipeline.process(frame.depth, rgb, frame.rig, amplitude=frame.amplitude)
        return result.depth, result.obstacles()

    return process_frame


def print_scores(name, label, method, frames):
    rows = [score_outputs(frame, *method(frame)) for frame in frames]
    figures = (f"{key} {np.nanmean([row[key] for row in rows]):.2f}" for key in rows[0])
    print(f"{name} {label:26}", ", ".join(figures), flush=True)


if __name__ == "__main__":
    models = sys.argv[1:] or ["realtime", "accurate", "patch"]
    methods = {FILTERED: lambda frame: filter_sensor_depth(frame.depth, frame.rig)}
    methods |= {model: make_method(model) for model in models}
    methods[f"{models[0]} without colour"] = make_method(models[0], has_colour=False)
    for name in RIGS:
        frames = [record(name, seed) for seed in range(ROOM_COUNT)]
        for label, method in methods.items():
            print_scores(name, label, method, frames)
