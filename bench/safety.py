"""The smallest and darkest objects that give obstacle points: the table in docs/safety.md.

usage: python bench/safety.py

Each object is 1.5 m ahead on a ray-traced floor, with a grey wall 2 m behind it. Each entry is the
fraction of its face that has a point within 5 cm, then the false points in a frame: those further
than 5 cm and 3% from the object, and at least 25 cm before the wall.
Only what is over 3 cm above the floor counts.
"""

import numpy as np
from scipy.spatial import cKDTree

from dmsr_ros import Pipeline
from dmsr_ros.evaluation.scenes import make_typical_rig
from dmsr_ros.evaluation.sensor_filter import filter_sensor_depth
from dmsr_ros.simulation import renderer
from dmsr_ros.simulation.cameras import make_pose, render_tof_frame
from dmsr_ros.simulation.scenes import make_primitives

RIG, POSE = make_typical_rig((160, 120), (640, 480)), make_pose(height=0.3, pitch=0.1)
DISTANCE_M, WALL_DISTANCE_M, TOLERANCE_M, MIN_HEIGHT_M = 1.5, 3.5, 0.05, 0.03
TRIAL_COUNT = 30
GREY, BLACK, BLACKEST = 0.5, 0.04, 0.005  # albedos
BACKGROUND = [((0, 0, -1), (30, 30, 1), GREY), ((WALL_DISTANCE_M + 1, 0, 0), (1, 30, 5), GREY)]
OBJECTS = {  # width, height and clearance in metres, and albedo
    **{f"Grey pole, {1000 * w:.0f} mm": (w, 0.8, 0, GREY) for w in (0.01, 0.013, 0.02)},
    **{f"Black pole, {1000 * w:.0f} mm": (w, 0.8, 0, BLACK) for w in (0.02, 0.03)},
    **{f"Level bar, {1000 * h:.0f} mm": (1, h, 0.4, GREY) for h in (0.01, 0.02)},
    "Grey cube, 40 mm": (0.04, 0.04, 0, GREY),
    "Black cube, 200 mm": (0.2, 0.2, 0, BLACK),
    "The same, with an albedo of 0.5%": (0.2, 0.2, 0, BLACKEST),
}


def build_scene(boxes):
    centres, half_sizes, albedos = (np.array(column, float) for column in zip(*boxes, strict=True))
    materials = np.zeros((len(boxes), renderer.PRIMITIVE_COLUMNS), np.float32)
    materials[:, renderer.ALBEDO] = albedos
    return make_primitives(materials, renderer.BOX, centres, np.eye(3), half_sizes)


def run_trial(pipeline, description, seed):
    """Score the filter, and obstacles without and with amplitude. `seed` places the object."""
    (width, height, clearance, albedo), rng = description, np.random.default_rng(seed)
    half_size = np.array([min(width, height), width, height]) / 2
    bottom = clearance and clearance + rng.uniform(0, 0.1)
    centre = np.array([DISTANCE_M, 0, bottom + height / 2])
    centre[:2] += rng.uniform((0, -0.3), (0.05, 0.3))
    scene = build_scene([*BACKGROUND, (centre, half_size, albedo)])
    frame = render_tof_frame(scene, RIG.depth, POSE)
    depth, to_world = frame.sample_depth(rng), POSE @ np.linalg.inv(RIG.depth_to_rgb.matrix)
    face = centre + half_size * np.c_[-np.ones(400), rng.uniform(-1, 1, (400, 2))]
    face = face[face[:, 2] > MIN_HEIGHT_M]

    def score_cloud(points):
        tolerances = np.maximum(TOLERANCE_M, 0.03 * np.linalg.norm(points, axis=1))
        points = points @ to_world[:3, :3].T + to_world[:3, 3]
        is_marking = (points[:, 2] > MIN_HEIGHT_M) & (points[:, 0] < WALL_DISTANCE_M - 0.25)
        distances = np.linalg.norm((np.abs(points - centre) - half_size).clip(0), axis=1)
        found = np.mean(cKDTree(points[is_marking]).query(face)[0] < TOLERANCE_M)
        return found, np.sum(is_marking & (distances > tolerances))

    clouds = [filter_sensor_depth(depth, RIG).obstacles]
    clouds += [pipeline.sense(depth, RIG, amplitude=frame.amplitude).obstacles()]
    return [score_cloud(cloud) for cloud in clouds]


if __name__ == "__main__":
    pipeline = Pipeline()
    print(f"A sample is {1000 * DISTANCE_M / RIG.depth.fx:.0f} mm wide there.")
    print("| Object | Filtered sensor | upsampled/obstacles |")
    for name, description in OBJECTS.items():
        scores = np.mean([run_trial(pipeline, description, seed) for seed in range(TRIAL_COUNT)], 0)
        entries = (f"{found:.0%}, {false_count:.1f}" for found, false_count in scores)
        print(f"| {name} |", " | ".join(entries), "|", flush=True)
