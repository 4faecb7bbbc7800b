"""The reduced working size, and the controller that chooses it."""

import math
from itertools import pairwise

import numpy as np
import pytest
from scenes import (
    assert_card_recovered,
    downsample_area,
    make_box_scene,
    make_card_frame,
    make_registered_rig,
    make_side_by_side_rig,
)

from dmsr_ros import Pipeline, Settings
from dmsr_ros.evaluation.scenes import make_typical_rig
from dmsr_ros.inference.method import DepthEstimate
from dmsr_ros.node.working_size import MAX_HOLD_S, DenseTiming, WorkingSizeController
from dmsr_ros.pipeline.resampling import enlarge_estimate, shrink_rgb
from dmsr_ros.pipeline.views import compute_views, list_reduced_factors, reduce_views

VIEWS = compute_views(make_typical_rig((224, 172), (1280, 720)), 0)
PERIOD_S = 1 / 30


def simulate_worker(get_load, duration_s, get_delay=lambda sequence: 0):
    """Return (time, factor) of each processed frame. `get_load(time, factor)` is in periods."""
    controller, max_factor, sequence, now_s, history = WorkingSizeController(), 0, 0, 0.0, []
    while now_s < duration_s:
        views = reduce_views(VIEWS, max_factor)
        frame_s = PERIOD_S * get_load(now_s, views.factor)
        history.append((now_s, views.factor))
        timing = DenseTiming(sequence, sequence * PERIOD_S, frame_s)
        if (chosen := controller.choose_factor(timing, VIEWS, views.working.size)) is not None:
            max_factor = chosen
        now_s = max(now_s, timing.arrival_s) + frame_s + get_delay(sequence)
        sequence = max(sequence + 1, math.floor(now_s / PERIOD_S))
    return history


def list_changes(history):
    return [b for a, b in pairwise(history) if a[1] != b[1]]


def scale_load(full_load, factor):
    return full_load * (0.2 + 0.8 * (factor / 4) ** 2)


@pytest.mark.parametrize(("full_load", "expected"), [(0.95, []), (1.3, [3]), (2.3, [2]), (9, [2])])
def test_controller_settles_on_largest_size_that_keeps_the_rate(full_load, expected):
    changes = list_changes(simulate_worker(lambda _, factor: scale_load(full_load, factor), 60))
    assert [factor for _, factor in changes] == expected
    assert all(time_s < 3 for time_s, _ in changes)


def test_controller_restores_full_size_after_overload():
    history = simulate_worker(lambda t, factor: scale_load(3 if t < 10 else 0.5, factor), 30)
    assert (list_changes(history)[0][1], history[-1][1]) == (2, 4)


def test_controller_ignores_skips_that_a_smaller_size_would_not_prevent():
    history = simulate_worker(lambda *_: 0.4, 30, lambda sequence: 0.1 * (sequence % 10 == 0))
    assert not list_changes(history)
    history = simulate_worker(lambda *_: 0.9, 30, lambda sequence: 0.2 * (sequence % 100 == 0))
    assert not list_changes(history)


def test_controller_backs_off_if_raising_keeps_failing():
    history = simulate_worker(lambda _, factor: 1.5 if factor == 4 else 0.3, 3 * MAX_HOLD_S)
    raise_times = [time_s for time_s, factor in list_changes(history) if factor == 4]
    assert 3 < len(raise_times) < 9
    assert raise_times[-1] - raise_times[-2] > MAX_HOLD_S


@pytest.mark.parametrize(
    ("depth_size", "expected"),
    [((80, 60), [6, 4, 3, 2]), ((160, 120), [3, 2]), ((256, 192), [2]), ((320, 240), [])],
)
def test_aligned_depth_is_reduced_to_no_less_than_twice_its_size(depth_size, expected):
    views = compute_views(make_typical_rig(depth_size, (640, 480), aligned=True), 0)
    assert list_reduced_factors(views) == expected
    assert reduce_views(views, 9) is reduce_views(views, 0) is views


@pytest.mark.parametrize("factor", [2, 3])
def test_reduced_rig_keeps_camera_obstacles_and_stream(factor):
    rig, pipeline = make_side_by_side_rig(), Pipeline(Settings(backend="cpu"), offline=True)
    raw, rgb, truth = make_card_frame(rig)
    for index in range(3):
        full = pipeline.process(raw, rgb, rig, stamp=0.03 * index)
    pipeline.limit_working_size(factor, full)
    reduced = pipeline.process(raw, rgb, rig, stamp=0.09)
    assert reduced.working_size == tuple(factor * side for side in full.views.sensor.size)
    assert (reduced.camera, reduced.frame.count) == (full.camera, 4)
    np.testing.assert_allclose(reduced.obstacles(), full.obstacles(), atol=1e-5)
    assert_card_recovered(reduced.depth, truth)
    pipeline.limit_working_size(0, reduced)
    assert pipeline.process(raw, rgb, rig, stamp=0.12).working_size == full.working_size


@pytest.mark.parametrize("factor", [2, 3])
def test_reduced_aligned_outputs_keep_their_size_and_colour(factor):
    (truth, rgb), pipeline = make_box_scene(), Pipeline(Settings(backend="cpu"), offline=True)
    inputs = downsample_area(truth, 4), rgb, make_registered_rig()
    pipeline.limit_working_size(factor, pipeline.process(*inputs))
    result = pipeline.process(*inputs)
    assert result.working_size == (32 * factor, 24 * factor)
    np.testing.assert_array_equal(result.rgb, rgb)
    np.testing.assert_array_equal(result.confidence > 0, np.isfinite(result.depth))
    blocks = inputs[0].repeat(4, 0).repeat(4, 1)
    ours, theirs = (np.mean(np.abs(depth / truth - 1) < 0.03) for depth in (result.depth, blocks))
    assert ours > theirs


def test_enlarging_interpolates_slopes_and_adds_no_flying_pixel():
    depth = np.tile(np.float32([1, 1.02, 1.04, 1.06, 3, 3, np.nan, np.nan]), (2, 1))
    enlarged = enlarge_estimate(DepthEstimate(depth, np.ones_like(depth)), (32, 8)).depth[0]
    np.testing.assert_allclose(np.diff(enlarged[2:14]), 0.005, atol=1e-6)
    np.testing.assert_allclose(enlarged[14:], [1.06] * 2 + [3] * 8 + [np.nan] * 8, rtol=1e-6)


def test_shrinking_does_not_alias():
    stripes = np.zeros((96, 128, 3), np.uint8)
    stripes[:, ::4] = 200
    np.testing.assert_array_equal(shrink_rgb(stripes, (32, 24)), 50)
