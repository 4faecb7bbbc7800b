"""Blocked and frozen sensors, black objects, and walls beyond the unambiguous range."""

import cv2
import numpy as np
import pytest

from dmsr_ros import Pipeline, files
from dmsr_ros.geometry.camera import Camera
from dmsr_ros.geometry.depth_frame import DepthFrame
from dmsr_ros.geometry.phase_wrap import find_wrapped_samples
from dmsr_ros.geometry.rig import Pose, Rig
from dmsr_ros.settings import Settings
from dmsr_ros.simulation.cameras import make_pose, render_scene
from dmsr_ros.simulation.scenes import generate_room

SENSOR, SUPERSAMPLING = Camera(160, 120, 100, 100, 79.5, 59.5), 4
RIG = Rig(SENSOR, SENSOR.resized(320, 240), Pose())
RAYS = np.stack([*SENSOR.resized(640, 480).rays, np.ones((480, 640))], 2)
DIRECTIONS = RAYS / np.linalg.norm(RAYS, axis=2, keepdims=True)


@pytest.fixture(scope="module")
def pipeline():
    return Pipeline(Settings(model="patch"))


def make_plane(distance, albedo=0.7, normal=(0, 0, 1), mask=True):
    """Return each ray's range and Lambertian reflectance, for the part of a plane in `mask`."""
    cosines = DIRECTIONS @ normal / np.linalg.norm(normal)
    return np.where(mask & (cosines > 0.01), distance / cosines.clip(0.01), 1e3), albedo * cosines


def make_sphere(distance, radius, albedo):
    along = distance * DIRECTIONS[..., 2]
    half_chord = np.sqrt((radius**2 - distance**2 + along**2).clip(0))
    return np.where(half_chord > 0, along - half_chord, 1e3), albedo * half_chord / radius


def make_rectangle(distance, albedo, left, right, half_height):
    x, y = distance * RAYS[..., 0], distance * RAYS[..., 1]
    return make_plane(distance, albedo, mask=(x > left) & (x < right) & (abs(y) < half_height))


FLOOR = make_plane(0.5, 0.5, (0, 1, 0))


def measure_scene(surfaces, wrap=7.5, seed=0):
    """Return depth and amplitude of a continuous-wave ToF camera with shot noise and dropouts."""
    ranges, reflectances = np.stack(surfaces, 1)
    nearest = ranges.argmin(0)[None]
    ranges, reflectances = (np.take_along_axis(a, nearest, 0)[0] for a in (ranges, reflectances))
    phasors = (reflectances + 1e-9) / ranges**2 * np.exp(2j * np.pi * ranges / wrap)
    phasors = phasors.reshape(120, SUPERSAMPLING, 160, SUPERSAMPLING).mean((1, 3))
    phasors += 0.05 * (np.roll(phasors, 1, 1) + np.roll(phasors, -1, 1) - 2 * phasors)  # lens blur
    rng, amplitude = np.random.default_rng(seed), np.abs(phasors)
    sigma = np.hypot(0.002, 0.003 / np.sqrt(amplitude)) * wrap / 7.5
    ranges = np.angle(phasors) / (2 * np.pi) % 1 * wrap + sigma * rng.normal(size=sigma.shape)
    amplitude *= 1 + 0.04 * rng.normal(size=sigma.shape)
    depth = ranges / np.sqrt(1 + (SENSOR.rays**2).sum(0))
    return np.where((amplitude > 0.003) & (depth > 0), depth, np.nan), 9000 * amplitude


@pytest.mark.parametrize(
    ("level", "settings", "is_blind"),
    [
        (np.uint16(0), {}, True),
        (np.uint16(65535), {}, True),
        (np.uint16(30), {"min_depth": 0.2}, True),
        (np.float32(np.nan), {}, True),
        (np.float32(-np.inf), {}, True),
        (np.float32(np.inf), {}, False),
        (np.uint16(6000), {"max_depth": 4}, False),
        (np.uint16(2000), {}, False),
    ],
)
def test_blockage_is_reported_for_covered_sensor_but_not_open_space(level, settings, is_blind):
    raw = np.full((120, 160), level)
    raw[::4, ::5] = 2000 if raw.dtype == np.uint16 else 2  # isolated samples prove nothing
    assert bool(Pipeline(Settings(model="patch", **settings)).sense(raw, RIG).blind) == is_blind


@pytest.mark.parametrize("background", [0, 65535])
def test_blind_frame_keeps_measured_obstacle(pipeline, background):
    raw = np.full((120, 160), background, np.uint16)
    raw[50:60, 70:80] = 1500
    preprocessed = pipeline.sense(raw, RIG)
    assert preprocessed.blind
    assert len(preprocessed.obstacles()) >= 16
    np.testing.assert_allclose(preprocessed.obstacles()[:, 2], 1.5, atol=0.002)


@pytest.mark.parametrize(
    ("level", "row_count", "settings", "expected"),
    [
        (0, 113, {}, "only 5.8% of the depth pixels are valid: the scene may be out of range"),
        (5, 119, {"max_depth": 3}, "99.2% are beyond max_depth, 3 m"),
        (0.1, 48, {"min_depth": 0.3}, "40% of the depth pixels are saturated or too close (min_"),
        (0, 72, {}, ""),
        (np.inf, 119, {}, ""),
        (5, 72, {"max_depth": 3}, ""),
    ],
)
def test_low_coverage_names_its_cause(level, row_count, settings, expected):
    depth = np.full((120, 160), 2.0)
    depth[:row_count] = level
    message = Pipeline(Settings(model="patch", **settings)).sense(depth, RIG).low_coverage
    assert expected in message if expected else not message


def get_frozen_flags(frames, rig=RIG, **settings):
    pipeline = Pipeline(Settings(model="patch", **settings))
    return [bool(pipeline.sense(raw, rig, stamp=i / 10).frozen) for i, raw in enumerate(frames)]


@pytest.mark.parametrize("temporal", [True, False])
@pytest.mark.parametrize("is_integer", [True, False])
def test_repeated_noisy_frame_is_frozen_until_it_changes(is_integer, temporal):
    frames = [measure_scene([FLOOR, make_plane(3)], seed=seed)[0] for seed in range(2)]
    if is_integer:
        frames = [np.nan_to_num(1000 * depth).astype(np.uint16) for depth in frames]
    flags = get_frozen_flags([frames[0]] * 5 + [frames[1]] * 2, temporal=temporal)
    assert flags == [False] * 3 + [True] * 2 + [False] * 2


@pytest.mark.parametrize(("side", "noise_mm"), [(8, 15), (100, 2)])
def test_freeze_is_detected_for_small_and_quiet_sensors(side, noise_mm):
    raw = np.random.default_rng(0).normal(1500, noise_mm, (side, side)).astype(np.uint16)
    camera = Camera(side, side, side, side, side / 2, side / 2)
    assert get_frozen_flags([raw] * 4, Rig(camera, camera, Pose()))[-1]


@pytest.mark.parametrize("stride", [1, 3, 15])
@pytest.mark.parametrize("unit", [0, 0.001, 0.02])
@pytest.mark.parametrize("scale", [0.15, 1])
def test_noise_free_simulator_is_never_frozen(scale, unit, stride):
    poles = [make_rectangle(2, 0.5, x, x + 0.05, 1) for x in np.arange(-1.5, 1.5, 0.4)]
    walls = [FLOOR, make_plane(3, normal=(0.3, 0.1, 1)), make_sphere(1.5, 0.4, 0.5), *poles]
    depth = (scale * np.stack(walls, 1)[0].min(0) * DIRECTIONS[..., 2])[
        :: 4 * stride, :: 4 * stride
    ]
    raw = np.rint(depth / unit).astype(np.uint16) if unit else depth
    camera = SENSOR.resized(*depth.shape[::-1])
    assert not any(get_frozen_flags([raw] * 5, Rig(camera, camera, Pose()), depth_scale=unit))


@pytest.mark.parametrize("seed", range(4))
def test_cluttered_noise_free_room_is_never_frozen(seed):
    depth = render_scene(generate_room(np.random.default_rng(seed)), SENSOR, make_pose(0.5, 0.2))[0]
    assert not any(get_frozen_flags([depth] * 4))


def test_repeated_kinect_frame_is_frozen(data):
    camera = SENSOR.resized(640, 480)
    for path in sorted((data / "tum_fr1_rpy" / "depth").iterdir())[::5]:
        frames = [files.read_depth(path) / 5] * 4
        assert get_frozen_flags(frames, Rig(camera, camera, Pose()), temporal=False)[-1]


def test_repeated_frame_without_stamps_is_never_frozen(pipeline):
    depth = measure_scene([FLOOR, make_plane(3)])[0]
    assert not any(pipeline.sense(depth, RIG).blind for _ in range(12))


@pytest.mark.parametrize("has_amplitude", [True, False])
@pytest.mark.parametrize("wall_depth", [2.2, 3.5])
@pytest.mark.parametrize("left", [0.15, 0.154, 0.158])
def test_black_leg_is_not_filled_with_wall(pipeline, left, wall_depth, has_amplitude):
    leg = make_rectangle(1.5, 0, left, left + 0.03, 0.5)  # two samples wide
    depth, amplitude = measure_scene([make_plane(wall_depth), leg])
    dense = pipeline.process(depth, None, RIG, amplitude=amplitude if has_amplitude else None).depth
    leg_mask = leg[0][::2, ::2] < 10
    assert (dense[leg_mask] > 1.7).mean() < 0.15
    assert np.isnan(dense).sum() < 4 * leg_mask.sum()


@pytest.mark.parametrize("has_amplitude", [True, False])
@pytest.mark.parametrize(("distance", "albedo"), [(1.5, 0.5), (1.5, 0.04), (2.7, 0.03)])
def test_measured_pole_is_never_unknown(distance, albedo, has_amplitude):
    pole = make_rectangle(distance, albedo, 0, 0.03 * distance, 0.6)
    depth, amplitude = measure_scene([make_plane(3), pole])
    unknown = DepthFrame(depth, amplitude=amplitude if has_amplitude else None).unknown
    assert (depth < 2.82).sum() > 40
    assert not unknown[depth < 2.82].any()


@pytest.mark.parametrize("step", [0.015, 0.04])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_ragged_depth_step_is_not_a_black_object(step, is_transposed):
    rng = np.random.default_rng(0)
    is_behind = np.arange(160) > 80 + rng.integers(0, 2, (120, 1))
    depth = 2 * (1 + step * is_behind + 0.001 * rng.normal(size=is_behind.shape))
    assert not DepthFrame(depth.T if is_transposed else depth).unknown.any()


@pytest.mark.parametrize(
    ("distance", "normal", "wrap"),
    [(8.5, (0, 0, 1), 7.5), (9.5, (0, 0, 1), 7.5), (7.8, (0.3, 0, 1), 7.5), (6, (0, 0.2, 1), 5)],
)
def test_wrapped_wall_gives_no_obstacles(pipeline, distance, normal, wrap):
    depth, amplitude = measure_scene([FLOOR, make_plane(distance, normal=normal)], wrap)
    clouds = (pipeline.sense(depth, RIG, amplitude=a).obstacles() for a in (amplitude, None))
    count, unfiltered_count = (np.count_nonzero(points[:, 1] < 0) for points in clouds)
    assert unfiltered_count > 500
    assert count < 0.01 * unfiltered_count


@pytest.mark.parametrize("albedo", [0.004, 0.02, 0.04, 0.5])
@pytest.mark.parametrize("distance", [0.7, 1])
def test_dark_object_in_front_of_wrapped_wall_is_kept(distance, albedo):
    box = make_rectangle(distance, albedo, -0.1, 0.15, 0.2)
    depth, amplitude = measure_scene([FLOOR, make_plane(8.5), box])
    wrapped = find_wrapped_samples(depth, amplitude, SENSOR.rays)
    box_mask = cv2.erode(np.uint8(box[0][::4, ::4] < 10), np.ones((3, 3), np.uint8)) > 0
    assert wrapped[:55].sum() > 0.8 * (np.isfinite(depth) & ~box_mask)[:55].sum()
    assert not wrapped[box_mask].any()


@pytest.mark.parametrize("seed", range(24))
def test_real_dark_surfaces_are_never_rejected_as_wrapped(seed):
    rng = np.random.default_rng(seed)
    distance = rng.uniform(0.5, 2.5)
    albedo, tilt = distance**2 * rng.uniform(0.005, 0.02), rng.uniform(0, 1)
    wedge = [make_plane(distance, albedo, (s * tilt, 0, 1), s * RAYS[..., 0] < 0) for s in (-1, 1)]
    objects = [
        [make_sphere(1.9 * distance, rng.uniform(0.6, 1.3) * distance, albedo)],
        [make_plane(distance, albedo, (*rng.uniform(-0.6, 0.6, 2), 1))],
        wedge,
    ]
    depth, amplitude = measure_scene([FLOOR, make_plane(4.5), *objects[seed % 3]], seed=seed)
    for exponent in 1, 0.3:  # some drivers compress the amplitude's dynamic range
        assert not find_wrapped_samples(depth, amplitude**exponent, SENSOR.rays).any()


@pytest.mark.parametrize("level", [0, 7, -1, np.nan, np.inf])
def test_constant_amplitude_rejects_nothing(pipeline, level):
    depth = measure_scene([FLOOR, make_plane(3), make_sphere(2, 1, 0.3)])[0]
    frame = pipeline.sense(depth, RIG, amplitude=np.full(depth.shape, level)).frame.measured
    np.testing.assert_array_equal(frame.valid, np.isfinite(depth))
    assert not frame.unknown[frame.valid].any()
