"""The cloud that a robot brakes for."""

from typing import NamedTuple

import cv2
import numpy as np
import pytest
from scenes import (
    add_noise,
    downsample_area,
    make_box_scene,
    make_card_frame,
    make_grey_image,
    make_registered_rig,
    make_side_by_side_rig,
)
from scipy.spatial import cKDTree

from dmsr_ros import Pipeline
from dmsr_ros.evaluation.sensor_filter import filter_sensor_depth
from dmsr_ros.geometry.camera import Camera
from dmsr_ros.geometry.depth_frame import DepthFrame
from dmsr_ros.geometry.rig import Pose, Rig
from dmsr_ros.pipeline import point_classification
from dmsr_ros.pipeline.point_selection import MAX_POINT_COUNT, select_samples
from dmsr_ros.settings import Settings

VGA = Camera(640, 480, 520, 520, 319.5, 239.5)
SENSOR = VGA.resized(160, 120)
MIN_OBJECT_POINTS = 4  # Nav2's collision monitor needs as many by default
CAMERA_HEIGHT, WRAP_RANGE = 0.3, 7.5  # metres


class Strip(NamedTuple):
    """A parallelogram that faces the camera. Lengths are in metres."""

    depth: float
    left: float
    width: float
    bottom: float = 0
    top: float = 0.6
    albedo: float = 0.4
    slant: float = 0

    def contains(self, x, height, margin=0.0):
        offset = x - self.left - self.slant * (height - self.bottom)
        is_within = (offset > -margin) & (offset < self.width + margin)
        return is_within & (height > self.bottom - margin) & (height < self.top + margin)

    def select_points(self, points):
        """Those within 5 cm of the strip, and more than 5 cm above the floor."""
        x, height, z = points[:, 0], CAMERA_HEIGHT - points[:, 1], points[:, 2]
        is_near = self.contains(x, height, 0.05) & (np.abs(z - self.depth) < 0.05)
        return points[is_near & (height > 0.05)]


@pytest.fixture(scope="module")
def pipeline():
    return Pipeline(Settings(backend="cpu"))


@pytest.fixture
def rejecting_network(monkeypatch):
    """It gives every sample a confidence near 0."""
    layers = dict(point_classification.load_layers())
    layers["output_head"] = np.zeros_like(layers["output_head"])
    layers["output_head"][-1, 1:] = -20
    monkeypatch.setattr(point_classification, "load_layers", lambda: layers)


def detect_obstacles(pipeline, depth, camera=SENSOR, **options):
    return pipeline.sense(depth, Rig(camera, camera, Pose()), **options).obstacles()


def get_filtered_points(depth):
    return filter_sensor_depth(depth, Rig(SENSOR, SENSOR, Pose())).obstacles


def get_pixel_coordinates(points, camera=SENSOR):
    columns, rows = np.rint(camera.project_points(points.T)).astype(int)
    return rows, columns


def mix_phasors(depth, albedo=1.0):
    """Sum 4x4 rays in each sample, as a continuous-wave ToF camera does."""
    phasors = albedo * np.exp(2j * np.pi * depth / WRAP_RANGE) / depth**2
    parts = (cv2.GaussianBlur(part, (0, 0), 0.6) for part in (phasors.real, phasors.imag))
    return downsample_area(next(parts), 4) + 1j * downsample_area(next(parts), 4)


def measure_depth(phasors, seed=0):
    return add_noise(np.angle(phasors) % (2 * np.pi) * WRAP_RANGE / (2 * np.pi), seed, noise=0.003)


def render_strips(strips, wall_depth, camera_x=0.0):
    """Return the phasors of `strips` between a floor and a wall."""
    x, y = VGA.rays
    depth = np.minimum(CAMERA_HEIGHT / np.maximum(y, 1e-3), wall_depth)
    albedo = np.where(depth < wall_depth, 0.45 * y, 0.7)
    for strip in strips:
        is_hit = strip.contains(x * strip.depth + camera_x, CAMERA_HEIGHT - y * strip.depth)
        is_hit &= strip.depth < depth
        depth[is_hit], albedo[is_hit] = strip.depth, strip.albedo
    return mix_phasors(depth, albedo)


def generate_strips(rng, wall_depth):
    """Poles, posts, box edges and small objects, grey or dark."""
    for _ in range(rng.integers(2, 6)):
        depth = rng.uniform(0.7, min(wall_depth - 0.15, 2.2))
        sample_width, kind = depth / SENSOR.fx, rng.integers(4)
        width = sample_width * rng.uniform(*[(0.7, 2), (2, 5), (10, 30), (2, 4)][kind])
        bottom = rng.uniform(0.1, 0.5) * (kind == 3)
        top = bottom + width if kind == 3 else rng.uniform(0.2, 0.8)
        albedo, slant = rng.choice([0.06, 0.2, 0.5, 0.8]), rng.choice([0, rng.normal(0, 0.3)])
        yield Strip(depth, depth * rng.uniform(-0.45, 0.4), width, bottom, top, albedo, slant)


@pytest.mark.parametrize("has_amplitude", [True, False])
@pytest.mark.parametrize("seed", range(15))
def test_object_keeps_four_points_wherever_the_filter_does(pipeline, seed, has_amplitude):
    rng = np.random.default_rng(seed)
    wall_depth = rng.uniform(1.3, 4.5)
    strips = list(generate_strips(rng, wall_depth))
    phasors = render_strips(strips, wall_depth)
    depth, amplitude = measure_depth(phasors, seed), np.abs(phasors) if has_amplitude else None
    points = detect_obstacles(pipeline, depth, amplitude=amplitude)
    filtered = get_filtered_points(depth)
    for strip in strips:
        if len(strip.select_points(filtered)) >= MIN_OBJECT_POINTS:
            assert len(strip.select_points(points)) >= MIN_OBJECT_POINTS, strip


@pytest.mark.parametrize(
    ("front", "back", "has_amplitude"),
    [(1, 2.5, False), (2, 2.4, False), (0.4, 6, False), (1, 2.5, True), (2, 2.4, True)],
)
def test_edges_give_no_flying_pixels_at_any_phase_or_slant(pipeline, front, back, has_amplitude):
    y, x = np.indices((480, 640))
    tolerance = 0.04 if has_amplitude else 0.035  # for phasor mixing, and for linear mixing
    for slant in 0, 0.2, 1:
        for phase in range(4):
            truth = np.where(x + slant * y < 400 + phase, front, back).astype(float)
            phasors = mix_phasors(truth)
            depth = (
                measure_depth(phasors)
                if has_amplitude
                else add_noise(downsample_area(truth, 4), phase)
            )
            amplitude = np.abs(phasors) if has_amplitude else None
            z = detect_obstacles(pipeline, depth, amplitude=amplitude)[:, 2]
            assert np.minimum(np.abs(z / front - 1), np.abs(z / back - 1)).max() < tolerance


@pytest.mark.parametrize("back", [2.5, 5, 6.5])
def test_phase_wrapping_at_an_edge_gives_no_flying_pixels(pipeline, back):
    y, x = np.indices((480, 640))
    depth = measure_depth(mix_phasors(np.where(x + 0.1 * y < 300, 1.5, back)))
    assert (np.minimum(np.abs(depth / 1.5 - 1), np.abs(depth / back - 1)) > 0.05).sum() > 20
    z = detect_obstacles(pipeline, depth)[:, 2]
    assert np.minimum(np.abs(z / 1.5 - 1), np.abs(z / back - 1)).max() < 0.04


@pytest.mark.parametrize("slant", [0.03, 0.4, 1])
def test_mostly_mixed_pole_is_kept_along_its_length_at_its_range(pipeline, slant):
    y, x = np.indices((480, 640))
    on_pole = np.abs(x - 100 - slant * y) < 3 * np.hypot(1, slant)
    points = detect_obstacles(pipeline, measure_depth(mix_phasors(np.where(on_pole, 1.5, 3.0))))
    pole = points[points[:, 2] < 2.88]
    np.testing.assert_allclose(pole[:, 2], 1.5, rtol=0.07)
    rows = np.sort([0, *get_pixel_coordinates(pole)[0], 119])
    assert np.diff(rows).max() * 1.5 / SENSOR.fy < 0.12


@pytest.mark.parametrize("seed", range(6))
def test_top_of_a_low_cube_is_kept(pipeline, seed):
    y, x = np.indices((480, 640))
    floor = np.minimum(0.3 * VGA.fy / np.maximum(y - VGA.cy, 1), 3.5)
    foot = 340 + seed
    on_cube = (y <= foot) & (y > foot - 15) & (np.abs(x - 300 - seed) < 7)
    depth = measure_depth(mix_phasors(np.where(on_cube, floor[foot, 0], floor)))
    points = detect_obstacles(pipeline, depth)
    top = np.flatnonzero((downsample_area(on_cube, 4) == 1).any(1))[0]
    assert get_pixel_coordinates(points[points[:, 2] < 1.04 * floor[foot, 0]])[0].min() <= top


@pytest.mark.parametrize("gap", [3, 5, 8])
def test_nearer_post_does_not_suppress_a_dark_leg(pipeline, gap):
    leg = Strip(1.18, 0.002, 0.02, top=0.55, albedo=0.08)
    post = Strip(1.03, (0.022 / 1.18 + gap / SENSOR.fx) * 1.03, 0.035, top=0.8)
    depth = measure_depth(render_strips([leg, post], 1.3))
    assert len(leg.select_points(detect_obstacles(pipeline, depth))) >= 20


@pytest.mark.parametrize("has_amplitude", [True, False])
@pytest.mark.parametrize("phase", range(4))
def test_dark_leg_close_to_a_wall_keeps_its_measured_points(pipeline, phase, has_amplitude):
    leg = Strip(1.18, phase * 1.18 / VGA.fx, 0.02, top=0.55, albedo=0.08)
    phasors = render_strips([leg], 1.3)
    amplitude = np.abs(phasors) if has_amplitude else None
    points = detect_obstacles(pipeline, measure_depth(phasors), amplitude=amplitude)
    assert len(leg.select_points(points)) >= 10


@pytest.mark.parametrize("camera", [SENSOR, VGA])
def test_objects_of_2x2_samples_keep_four_points_beside_mixed_edges(pipeline, camera):
    y, x = np.indices((4 * camera.height, 4 * camera.width))
    depth = measure_depth(mix_phasors(np.where(x + 0.002 * y < 202, 1.0, 3.0)))
    tops = np.arange(5, 110, 11)
    for top in tops:
        depth[top : top + 2, 54:56] = 1.2 + top / 100
    points = detect_obstacles(pipeline, depth, camera)
    assert [(np.abs(points[:, 2] - 1.2 - top / 100) < 0.03).sum() for top in tops] == [4] * 10


@pytest.mark.parametrize("fraction", [0.05, 0.2, 1])
def test_random_phase_gives_no_more_points_than_the_filter(pipeline, fraction):
    rng, counts = np.random.default_rng(0), np.zeros(2)
    for seed in range(5):
        depth = add_noise(np.full((120, 160), 3.0), seed)
        depth[30:70, 50:110] = rng.uniform(0.2, 7.5, (40, 60)) * (rng.random((40, 60)) < fraction)
        clouds = get_filtered_points(depth), detect_obstacles(pipeline, depth)
        counts += [(points[:, 2] < 2.5).sum() for points in clouds]
    assert counts[1] <= counts[0] + 2


def test_each_measured_sample_gives_one_point_and_holes_give_none(pipeline):
    rig, depth = make_registered_rig(), add_noise(np.full((24, 32), 2.0))
    depth[3::5, 2::6] = 0
    result = pipeline.process(depth, make_grey_image(96, 128), rig)
    pixels = np.rint(rig.depth.project_points(result.obstacles().T)).astype(int)
    assert sorted(pixels[::-1].T.tolist()) == np.argwhere(depth > 0).tolist()


def test_frame_without_measurements_gives_an_empty_cloud(pipeline):
    assert detect_obstacles(pipeline, np.zeros((120, 160), np.float32)).shape == (0, 3)


@pytest.mark.parametrize("value", [0, np.nan, np.inf, -1, 3e38])
def test_unusable_amplitude_loses_no_object(pipeline, value):
    post = Strip(1.5, 0, 0.04)
    depth = measure_depth(render_strips([post], 3))
    points = detect_obstacles(pipeline, depth, amplitude=np.full_like(depth, value))
    assert len(post.select_points(points)) >= 40


def test_large_sensor_keeps_each_layer_within_the_point_limit(pipeline):
    depth = np.full((480, 640), 4.0)
    for index, left in enumerate(range(20, 600, 37)):
        depth[100:300, left : left + 2], depth[100:300, left + 2 : left + 9] = 2 + index / 16, 1
    points = detect_obstacles(pipeline, add_noise(depth, noise=0.001), VGA)
    assert len(points) <= MAX_POINT_COUNT
    true_depths = depth[get_pixel_coordinates(points, VGA)]
    np.testing.assert_allclose(points[:, 2], true_depths, rtol=0.01)
    assert min((true_depths == layer).sum() for layer in np.unique(depth)) >= 30


def test_obstacles_depend_on_neither_colour_nor_model(pipeline):
    rig = make_side_by_side_rig()
    raw, rgb, _ = make_card_frame(rig)
    expected = pipeline.sense(raw, rig).obstacles()
    np.testing.assert_array_equal(pipeline.process(raw, rgb[::-1], rig).obstacles(), expected)
    patch = Pipeline(Settings(model="patch"))
    np.testing.assert_array_equal(patch.process(raw, None, rig).obstacles(), expected)


def test_obstacles_are_invariant_to_the_scales_of_depth_and_amplitude(pipeline):
    phasors = mix_phasors(make_box_scene(480, 640)[0])
    depth, amplitude = measure_depth(phasors), np.abs(phasors)
    expected = 8 * detect_obstacles(pipeline, depth, amplitude=amplitude)
    scaled = detect_obstacles(pipeline, 8 * depth, amplitude=1024 * amplitude)
    np.testing.assert_allclose(scaled, expected, 1e-5)


@pytest.mark.usefixtures("rejecting_network")
def test_small_objects_are_kept_if_the_network_rejects_everything(pipeline):
    truth, wire = np.full((120, 160), 3.0), np.arange(40, 80)
    truth[10, 10:12], truth[wire, wire] = 1, 2
    points = detect_obstacles(pipeline, add_noise(truth))
    np.testing.assert_allclose(points[:, 2], truth[get_pixel_coordinates(points)], rtol=0.02)
    assert (points[:, 2] < 1.1).sum() == 2
    assert (np.abs(points[:, 2] - 2) < 0.1).sum() >= len(wire) / 2


@pytest.mark.parametrize("depth", [0.6, 1.4, 2.5])
def test_unmixed_post_beside_a_nearer_box_keeps_its_measured_range(pipeline, depth):
    truth = np.full((120, 160), 3.2)
    truth[40:70, 78:80], truth[40:70, 80:96] = depth, 0.7 * depth
    points = detect_obstacles(pipeline, add_noise(truth, noise=0.003))
    np.testing.assert_allclose(points[:, 2], truth[get_pixel_coordinates(points)], rtol=0.03)
    assert (np.abs(points[:, 2] / depth - 1) < 0.03).sum() >= 15


def render_leaning_poles(width, camera_x=0.0):
    """Return grey poles that are `width` samples wide, and their phasors."""
    placements = (1.0, -0.4, 0.1), (1.3, -0.1, -0.2), (1.6, 0.4, 0.3)
    poles = [Strip(z, left, width * z / SENSOR.fx, slant=slant) for z, left, slant in placements]
    return poles, render_strips(poles, 3, camera_x)


def test_pole_thinner_than_a_sample_is_moved_to_its_range(pipeline):
    poles, phasors = render_leaning_poles(0.8)
    depth = measure_depth(phasors)
    clouds = (
        detect_obstacles(pipeline, depth, amplitude=np.abs(phasors)),
        get_filtered_points(depth),
    )
    heights = np.linspace(0.1, 0.6, 30)
    axes = np.concatenate(
        [np.c_[x.left + x.slant * heights, CAMERA_HEIGHT - heights, [x.depth] * 30] for x in poles]
    )
    ours, filtered = (np.mean(cKDTree(cloud).query(axes)[0] < 0.05) for cloud in clouds)
    assert ours >= max(0.7, filtered + 0.2)
    raised = clouds[0][(clouds[0][:, 2] < 2.8) & (clouds[0][:, 1] < CAMERA_HEIGHT - 0.05)]
    assert sum(len(pole.select_points(raised)) for pole in poles) >= 0.8 * len(raised)


def test_history_pulls_an_uncertain_range_and_leaves_no_trail():
    poles, phasors = render_leaning_poles(0.8)
    frame = DepthFrame(measure_depth(phasors), amplitude=np.abs(phasors))
    edges = select_samples(frame).edges
    points = point_classification.classify_points(frame, edges, SENSOR.fx)
    log_depth, is_uncertain = np.log(points.depth[0]), points.confidence[0] < 0.8
    shifts = []
    for offset in -0.02, 0.02:
        history = point_classification.Evidence(edges, log_depth + offset, np.ones_like(log_depth))
        pulled = point_classification.classify_points(frame, edges, SENSOR.fx, history)
        shifts.append(np.mean((np.log(pulled.depth[0]) - log_depth)[is_uncertain]))
    assert shifts[1] > shifts[0] + 0.004
    pipeline = Pipeline(Settings(model="nearest"))
    for index, scene in enumerate([phasors] * 3 + [render_strips([], 3)]):
        depth, options = measure_depth(scene, index), {"stamp": 1 + index / 30}
        cloud = detect_obstacles(pipeline, depth, amplitude=np.abs(scene), **options)
    assert not any(len(pole.select_points(cloud)) for pole in poles)
