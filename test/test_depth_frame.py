"""Preprocessing, holes, sample classes and sensor statistics."""

import cv2
import numpy as np
import pytest
from scenes import add_noise, downsample_area, make_box_scene

from dmsr_ros.geometry.camera import Camera
from dmsr_ros.geometry.depth_frame import FLYING, SLOPE, SURFACE, DepthFrame
from dmsr_ros.geometry.holes import find_unfillable_holes, get_valid_mask
from dmsr_ros.geometry.sensor_statistics import measure_sensor_statistics
from dmsr_ros.pipeline.preprocessing import preprocess_depth
from dmsr_ros.settings import Settings
from dmsr_ros.utils.errors import InputError

CAMERA = Camera(3, 1, 1, 1, 1, 0)


@pytest.mark.parametrize(
    ("raw", "settings", "expected"),
    [
        (np.uint16([0, 1500, 65535]), {}, [np.nan, 1.5, -np.inf]),
        (np.float32([0, np.inf, -np.inf]), {}, [np.nan, np.inf, -np.inf]),
        (np.uint16([0, 4000, 8000]), {"depth_scale": 25e-5, "depth_offset": 1}, [np.nan, 2, 3]),
        (np.float32([0.1, 1, 9]), {"min_depth": 0.2, "max_depth": 5}, [-np.inf, 1, np.inf]),
        (np.float32([2, 2, 2]), {"depth_is_radial": True}, [2**0.5, 2, 2**0.5]),
        (np.float32([1, 1, 1]), {"min_confidence": 3}, [np.nan, 1, 1]),
        (np.float32([1, 1, 1]), {"confidence_mask": 1}, [1, np.nan, 1]),
    ],
)
def test_preprocessing_converts_units_and_marks_invalid_samples(raw, settings, expected):
    original = raw.copy()
    depth = preprocess_depth(raw[None], CAMERA, Settings(**settings), np.uint16([[2, 3, 4]]))
    np.testing.assert_allclose(depth[0], expected, rtol=1e-6)
    np.testing.assert_array_equal(raw, original)


@pytest.mark.parametrize("shape", [(1, 2), (1, 3, 3)])
def test_preprocessing_rejects_amplitude_of_wrong_shape(shape):
    with pytest.raises(InputError, match="amplitude"):
        preprocess_depth(np.ones((1, 3)), CAMERA, Settings(), amplitude=np.ones(shape))


def test_amplitude_is_float32_and_cropped_with_depth():
    amplitude = np.arange(20, dtype=np.uint16).reshape(4, 5)
    cropped = DepthFrame(np.ones((4, 5)), amplitude=amplitude).crop_window(np.s_[1:3, 2:4])
    assert cropped.amplitude.dtype == np.float32
    assert cropped.amplitude.tolist() == [[7, 8], [12, 13]]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ([1, 1, 1, 1.25, 3, 3, 3], [0, 0, 0, FLYING, 0, 0, 0]),
        ([1, 1, 1.5, 2.5, 3, 3, 3], [0, 0, FLYING, FLYING, 0, 0, 0]),
        ([3, 3, 3, 1, 3, 3, 3], [SURFACE] * 7),
        (1 / np.linspace(1, 0.4, 7), [0, *[SLOPE] * 5, 0]),
    ],
)
def test_classes_separate_flying_pixels_from_poles_and_slopes(line, expected):
    depth = np.array([line] * 5, np.float32)
    assert DepthFrame(depth).classes[2].tolist() == expected
    assert DepthFrame(depth.T).classes[:, 2].tolist() == expected


@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize("angle", range(0, 180, 15))
@pytest.mark.parametrize("slope", [0, 0.06])
def test_black_pole_is_unfillable(angle, width, slope):
    y, x = np.indices((40, 40)) - 19.7
    cos, sin = np.cos(np.radians(angle)), np.sin(np.radians(angle))
    pole = np.abs(x * cos + y * sin) < width / 2 * max(abs(cos), abs(sin))
    depth = np.where(pole, 0, add_noise(3 * np.exp(slope * y)))
    np.testing.assert_array_equal(find_unfillable_holes(depth, get_valid_mask(depth)), pole)


@pytest.mark.parametrize(("width", "expected_count"), [(1, 0), (2, 0), (3, 60)])
def test_only_thin_seam_along_depth_edge_is_filled(width, expected_count):
    depth = np.where(np.arange(20) < 10, 1, 2) * np.ones((20, 1), np.float32)
    depth[:, 10 : 10 + width] = 0
    for image in depth, depth.T.copy():
        assert find_unfillable_holes(image, get_valid_mask(image)).sum() == expected_count


@pytest.mark.parametrize(
    ("run_length", "is_filled"), [(2, True), (4, True), (5, False), (6, False)]
)
def test_diagonal_seam_is_filled_up_to_the_same_width(run_length, is_filled):
    offsets = np.indices((30, 30)).sum(0) - 28
    is_seam = (offsets >= 0) & (offsets < run_length)
    depth = np.where(is_seam, 0, np.where(offsets < 0, 1, 2)).astype(np.float32)
    for flip in np.asarray, np.fliplr:
        holes = flip(find_unfillable_holes(flip(depth).copy(), flip(depth) > 0))
        np.testing.assert_array_equal(holes[5:-5, 5:-5], is_seam[5:-5, 5:-5] & (not is_filled))


@pytest.mark.parametrize("hole_fraction", [0.05, 0.2, 0.4])
def test_flood_fill_matches_opencv_connected_components(hole_fraction):
    holes = np.random.default_rng(0).random((60, 80)) < hole_fraction
    _, labels, stats, _ = cv2.connectedComponentsWithStats(holes.view(np.uint8))
    is_large = ((stats[:, 4] > 8) | (stats[:, 2:4].max(1) > 4))[labels] & holes
    np.testing.assert_array_equal(find_unfillable_holes(np.float32(~holes), ~holes), is_large)


@pytest.mark.parametrize("noise", [0.002, 0.01])
def test_statistics_separate_smoothed_from_raw_depth(noise):
    truth, rgb = make_box_scene(480, 640, count=6)
    raw = add_noise(downsample_area(truth, 4), noise=noise)
    smoothed = cv2.GaussianBlur(
        add_noise(downsample_area(cv2.erode(truth, np.ones((9, 9))), 4)), (0, 0), 1.2
    )
    sharp, soft = (measure_sensor_statistics(DepthFrame(depth), rgb) for depth in (raw, smoothed))
    assert sharp.noise == pytest.approx(noise, rel=0.15)
    assert sharp.broad_noise == pytest.approx(noise, rel=0.2)
    assert soft.broad_noise > 2 * soft.noise
    assert sharp.edge_blur < 0.05 < 0.2 < soft.edge_blur
    assert sharp.edge_match > 0.7 > 0.3 > soft.edge_match
