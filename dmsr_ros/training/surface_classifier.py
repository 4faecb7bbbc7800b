"""Train the report's surface classifier on simulated rooms. Needs torch.

usage: python -m dmsr_ros.training.surface_classifier weights/report.npz

The query points are raw, filtered, displaced and true ones. None comes from the pipeline.
"""

import sys
from itertools import pairwise

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from tqdm import trange

from dmsr_ros.evaluation.scenes import compute_surface_distances
from dmsr_ros.evaluation.sensor_filter import filter_samples
from dmsr_ros.evaluation.surface_classifier import (
    ACCURATE_FRACTION,
    MAX_RANGE_M,
    SurfaceClassifier,
)
from dmsr_ros.geometry.camera import Camera
from dmsr_ros.simulation import sensors
from dmsr_ros.simulation.cameras import make_pose, render_scene
from dmsr_ros.simulation.scenes import FLOOR_INDEX, generate_room, sample_log_uniform

FIRST_SEED = 1_000_000  # the benchmarks' rooms have lower ones
ROOM_COUNT, SENSORS_PER_ROOM, POINTS_PER_FRAME = 4000, 2, 600
SIDE, RAYS_PER_SAMPLE = 88, 4  # of a frame in samples, and along a sample's side
SENSOR_PROBABILITIES = {
    sensors.simulate_phase_sensor: 0.8,
    sensors.simulate_linear_sensor: 0.12,
    sensors.simulate_smoothing_sensor: 0.08,
}
QUERY_PROBABILITIES = 0.22, 0.36, 0.27, 0.15  # raw, filtered, displaced and true
HIDDEN_WIDTHS, STEP_COUNT, BATCH_SIZE, LEARNING_RATE = (160, 96, 64), 60_000, 512, 3e-3


def generate_examples(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return float16 features and boolean (n, 2) labels, from one view of one room."""
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    room, focal = generate_room(rng, int(rng.integers(15, 45))), sample_log_uniform(rng, 60, 400)
    height = sample_log_uniform(rng, 0.15, 1.5)
    pitch = np.arctan2(height - rng.uniform(0, 0.6), rng.uniform(1.5, 3.5))
    pose = make_pose(height, pitch)
    pose[:2, 3] = rng.uniform(-0.3, 0.7), rng.uniform(-0.5, 0.5)
    centre = (SIDE - 1) / 2 + focal * rng.uniform(-1, 1, 2) * (0.45, 0.1)  # a crop of a larger view
    rotation = Rotation.from_euler("xz", rng.normal(0, (0.03, 0.15))).as_matrix()
    pose[:3, :3] = rotation @ pose[:3, :3]
    camera = Camera(SIDE, SIDE, focal, focal, *centre)
    fine = camera.resized(*(SIDE * RAYS_PER_SAMPLE,) * 2)
    fine_depth, strength, _ = render_scene(room, fine, pose)
    fine_range, secant = fine_depth * _compute_secants(fine), _compute_secants(camera)
    front = fine_range.reshape(SIDE, RAYS_PER_SAMPLE, SIDE, -1).min((1, 3)) / secant
    ray_range, ray_strength = [
        torch.from_numpy(image)[None, None] for image in (fine_range, strength)
    ]
    features, labels = [], []
    for _ in range(SENSORS_PER_ROOM):
        index = rng.choice(len(SENSOR_PROBABILITIES), p=list(SENSOR_PROBABILITIES.values()))
        simulate, draw = list(SENSOR_PROBABILITIES)[index], sensors.ParameterSampler(1, "cpu")
        measured = sensors.add_depth_faults(
            simulate(ray_range, ray_strength, (SIDE, SIDE), draw), draw
        )
        depth, amplitude = measured.depth[0, 0].numpy() / secant, measured.amplitude[0, 0].numpy()
        depth[~(depth > 0)] = np.nan
        floor = -pose[2, :3] / height if rng.random() < 0.8 else None
        scale = sample_log_uniform(rng, 0.7, 1.4)
        classifier = SurfaceClassifier(depth, amplitude, camera, floor, scale)
        points = _sample_queries(rng, depth, front, camera)
        is_near = np.linalg.norm(points, axis=1) < MAX_RANGE_M * rng.uniform(1, 1.6)
        points = points[is_near & classifier.is_above_floor(points)]
        points = rng.permutation(points[classifier.triage_points(points)[1]])[:POINTS_PER_FRAME]
        obstacles = room if floor is None else np.delete(room, FLOOR_INDEX, 0)
        distances = compute_surface_distances(obstacles, points @ pose[:3, :3].T + pose[:3, 3])
        errors = distances / classifier.compute_tolerances(points)
        features.append(classifier.compute_features(points).astype(np.float16))
        labels.append(np.column_stack([errors > 1, errors < ACCURATE_FRACTION]))
    return np.concatenate(features), np.concatenate(labels)


def _compute_secants(camera: Camera) -> np.ndarray:
    return np.asarray(np.sqrt(1 + np.square(camera.rays).sum(0)), np.float32)


def _sample_queries(
    rng: np.random.Generator, depth: np.ndarray, front: np.ndarray, camera: Camera
) -> np.ndarray:
    """Return at most one point for each sample. `front` is the nearest true depth within it."""
    noise = rng.standard_normal((2, *depth.shape))
    spread = sample_log_uniform(rng, 0.01, 0.25, depth.shape)
    displaced = np.where(np.isnan(depth), front, depth) * np.exp(spread * (noise[0] - 0.5))
    candidates = depth, filter_samples(depth), displaced, front * np.exp(0.01 * noise[1])
    kinds = rng.choice(len(candidates), depth.shape, p=QUERY_PROBABILITIES)
    z, is_shifted = np.choose(kinds, candidates), (kinds > 1) & (rng.random(depth.shape) < 0.4)
    rays = camera.rays + is_shifted * rng.uniform(-0.5, 0.5, camera.rays.shape) / camera.fx
    return np.asarray(np.dstack([*(rays * z), z])[z > 0], np.float32)


def train_layers(
    features: np.ndarray, labels: np.ndarray, step_count: int = STEP_COUNT
) -> list[np.ndarray]:
    """Minimize the cross entropy, and return float16 layers in the format of `load_layers`."""
    torch.manual_seed(0)
    widths = features.shape[1], *HIDDEN_WIDTHS, labels.shape[1]
    linears = [torch.nn.Linear(*pair) for pair in pairwise(widths)]
    network = torch.nn.Sequential(*[x for layer in linears for x in (torch.nn.ReLU(), layer)][1:])
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.03, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, LEARNING_RATE, step_count, pct_start=0.05
    )
    inputs, targets = torch.from_numpy(features), torch.from_numpy(labels)
    for _ in trange(step_count, disable=None):
        batch = torch.randint(len(inputs), (BATCH_SIZE,))
        logits = network(inputs.index_select(0, batch).float())
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, targets[batch].float())
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        schedule.step()
    return [torch.vstack([x.weight.T, x.bias]).detach().half().numpy() for x in linears]


if __name__ == "__main__":
    (output_path,) = sys.argv[1:]
    torch.set_flush_denormal(True)
    examples = [generate_examples(FIRST_SEED + i) for i in trange(ROOM_COUNT, disable=None)]
    all_features, all_labels = map(np.concatenate, zip(*examples, strict=True))
    np.savez(output_path, *train_layers(all_features, all_labels))
