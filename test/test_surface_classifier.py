"""The report's estimates of false and lost obstacles agree with the truth of simulated rooms."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy.spatial import cKDTree

from dmsr_ros.evaluation.metrics import measure_obstacles
from dmsr_ros.evaluation.observation import Observation
from dmsr_ros.evaluation.scenes import compute_surface_distances, make_pinhole
from dmsr_ros.evaluation.sensor_filter import FILTERED, RAW, Output, compute_cloud, filter_samples
from dmsr_ros.evaluation.surface_classifier import compute_logits, load_layers
from dmsr_ros.geometry.rig import Pose, Rig
from dmsr_ros.simulation import renderer
from dmsr_ros.simulation.cameras import make_pose, render_tof_frame
from dmsr_ros.simulation.scenes import generate_room, make_primitives

CAMERA, POSE = make_pinhole(120, 90, 90), make_pose(height=0.4, pitch=0.15)
RIG = Rig(CAMERA, CAMERA, Pose())
EMPTY = np.empty((0, 3), np.float32)


def make_scene(*shapes):
    """Each shape is its kind, centre and half size."""
    kinds, centres, half_sizes = (np.array(column, float) for column in zip(*shapes, strict=True))
    materials = np.zeros((len(shapes), renderer.PRIMITIVE_COLUMNS))
    materials[:, renderer.ALBEDO] = 0.5
    return make_primitives(materials, kinds, centres, np.eye(3), half_sizes).astype(np.float32)


def observe_scene(scene, **obstacles):
    tof = render_tof_frame(scene, CAMERA, POSE)
    depth = tof.sample_depth(np.random.default_rng(0))
    images = {RAW: depth, FILTERED: filter_samples(depth)}
    outputs = {m: Output(x, compute_cloud(x, CAMERA, np.eye(4))) for m, x in images.items()}
    return add_methods(Observation("", depth, RIG, None, outputs, None, tof.amplitude), **obstacles)


def add_methods(frame, **obstacles):
    outputs = {method: Output(frame.sensor, points) for method, points in obstacles.items()}
    return replace(frame, outputs=frame.outputs | outputs)


@cache
def observe_room(seed):
    room = generate_room(np.random.default_rng(seed))
    return room, observe_scene(room)


def transform_to_camera(points):
    return ((np.array(points) - POSE[:3, 3]) @ POSE[:3, :3]).astype(np.float32)


def compute_true_errors(scene, points):
    """Return world points, and their errors in tolerances: NaN outside the costmap."""
    ranges, points = np.linalg.norm(points, axis=1), points @ POSE[:3, :3].T + POSE[:3, 3]
    errors = compute_surface_distances(scene[1:], points) / np.maximum(0.05, 0.03 * ranges)
    return points, np.where((points[:, 2] > 0.03) & (ranges < 3.5), errors, np.nan)


FLOOR, WALL = (renderer.BOX, (0, 0, -1), (9, 9, 1)), (renderer.BOX, (5, 0, 0), (1, 9, 9))


@pytest.mark.parametrize(
    ("kind", "point", "expected"),
    [
        (renderer.BOX, (4, 5, 0), 5),
        (renderer.BOX, (0.9, 0, 0), 0.1),
        (renderer.SPHERE, (0, 3, 4), 4),
        (renderer.CYLINDER, (3, 4, 0.5), 4),
        (renderer.CYLINDER, (0, 0.5, 3), 2),
    ],
)
def test_surface_distance_of_unit_shapes(kind, point, expected):
    scene = make_scene((kind, (0, 0, 0), (1, 1, 1)))
    assert compute_surface_distances(scene, np.array([point])) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("has_amplitude", [True, False])
@pytest.mark.parametrize("method", [RAW, FILTERED])
def test_estimates_are_within_a_factor_of_two_of_the_truth(method, has_amplitude):
    estimates, truths = np.zeros((2, 2))
    for room, frame in map(observe_room, range(4)):
        results = measure_obstacles(frame if has_amplitude else replace(frame, amplitude=None))
        estimates += results["hanging_cells"][method], results["things_lost"][method]
        points, errors = compute_true_errors(room, frame.outputs[method].obstacles)
        samples, sample_errors = compute_true_errors(room, frame.outputs[RAW].obstacles)
        tolerances = np.maximum(0.05, 0.03 * np.linalg.norm(samples - POSE[:3, 3], axis=1))
        is_lost = cKDTree(points[errors <= 1]).query(samples)[0] > tolerances
        cells = np.unique(points[errors > 1, :2] // 0.05, axis=0)
        truths += len(cells), 100 * is_lost[sample_errors < 0.4].mean()
    assert 0.5 < estimates[0] / truths[0] < 2
    assert truths[1] / 2 <= estimates[1] <= 2 * truths[1]


def test_thin_pole_is_true_at_its_range_and_false_at_its_mixed_samples():
    scene = make_scene(FLOOR, WALL, (renderer.CYLINDER, (2, 0.1, 0), (0.01, 0.01, 1.2)))
    frame = observe_scene(scene)
    samples = frame.outputs[RAW].obstacles
    mixed = samples[compute_true_errors(scene, samples)[1] > 2]
    pole = transform_to_camera([(1.99, 0.1, z) for z in np.linspace(0.3, 1, 30)])
    frame = add_methods(frame, recovered=pole, mixed=mixed)
    assert len(mixed) > 30
    assert frame.find_false_obstacles("mixed").mean() > 0.5
    assert not frame.find_false_obstacles("recovered").any()


def test_false_cells_follow_the_limits_of_a_costmap():
    frame = observe_scene(
        make_scene(FLOOR, WALL),
        stacked=transform_to_camera([(2.02, 0.32, z) for z in (0.2, 0.5, 0.8)]),
        spread=transform_to_camera([(2.02, y, 0.5) for y in (-0.3, 0, 0.3)]),
        ignored=transform_to_camera([(2, 0, 0.02), (2, 0, -0.2), (3.6, 0, 0.5)]),
        empty=EMPTY,
    )
    counts = measure_obstacles(frame)["hanging_cells"]
    expected = {RAW: 0, FILTERED: 0, "stacked": 1, "spread": 3, "ignored": 0, "empty": 0}
    assert counts == pytest.approx(expected, abs=0.05)


def test_removed_object_is_lost_and_false_points_do_not_replace_it():
    frame = observe_scene(make_scene(FLOOR, WALL, (renderer.BOX, (2, 0, 0), (0.1, 0.2, 0.4))))
    displaced = frame.outputs[RAW].obstacles * np.float32(0.75)
    lost = measure_obstacles(add_methods(frame, empty=EMPTY, displaced=displaced))["things_lost"]
    assert lost[RAW] == 0
    assert lost["empty"] == pytest.approx(100)
    assert lost["displaced"] > 95


def test_measures_of_a_small_scene_do_not_depend_on_its_size():
    def measure_scaled_scene(factor):
        frame = observe_room(0)[1]
        outputs = {m: Output(x.depth, factor * x.obstacles) for m, x in frame.outputs.items()}
        return measure_obstacles(replace(frame, sensor=factor * frame.sensor, outputs=outputs))

    half, quarter = measure_scaled_scene(0.5), measure_scaled_scene(0.25)
    assert half["hanging_cells"][FILTERED] > 0
    for key, values in half.items():
        assert quarter[key] == pytest.approx(values, rel=0.02)


def test_table_top_is_not_the_floor():
    frame = observe_scene(make_scene(FLOOR, WALL, (renderer.BOX, (0.35, 0, 0), (0.35, 0.2, 0.25))))
    heights = [1 / np.linalg.norm(plane) for plane in frame.planes if plane[1] > abs(plane[2])]
    assert heights[:2] == pytest.approx([0.15, 0.4], abs=0.01)  # the table is larger
    assert 1 / np.linalg.norm(frame.floor) == pytest.approx(0.4, abs=0.01)


@pytest.mark.parametrize("amplitude", [0, np.nan, np.inf, -1])
def test_unusable_amplitude_counts_as_absent(amplitude):
    frame = observe_room(0)[1]
    unusable = replace(frame, amplitude=np.full_like(frame.sensor, amplitude))
    assert measure_obstacles(unusable) == measure_obstacles(replace(frame, amplitude=None))


def test_frame_without_samples_has_no_false_or_lost_obstacles():
    depth = np.full(CAMERA.size[::-1], np.nan, np.float32)
    frame = Observation("", depth, RIG, None, {FILTERED: Output(depth, EMPTY)}, None)
    assert measure_obstacles(frame) == {"hanging_cells": {FILTERED: 0}}


def test_training_fits_its_examples_in_the_shipped_format():
    pytest.importorskip("torch")
    from dmsr_ros.training.surface_classifier import generate_examples, train_layers

    features, labels = generate_examples(0)
    layers = train_layers(features, labels, step_count=100)
    assert [layer.shape for layer in layers] == [layer.shape for layer in load_layers()]
    assert ((compute_logits(layers, features) > 0) == labels).mean() > 0.9
