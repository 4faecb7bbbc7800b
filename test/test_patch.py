"""The patch method."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from scenes import add_noise, downsample_area, make_box_scene

from dmsr_ros import Upsampler
from dmsr_ros.geometry.depth_metrics import compute_depth_errors
from dmsr_ros.inference.patch import bands
from dmsr_ros.inference.patch.dictionary import read_dictionary
from dmsr_ros.inference.patch.method import PatchMethod
from dmsr_ros.models import model_files


def search_brute_force(interpolated, dictionary):
    """Reference implementation of the raster scan."""
    height, width = interpolated.shape
    mid, high = bands.extract_mid_band(interpolated), np.zeros((height + 5, width + 5))
    for top in range(0, height, 4):
        for left in range(0, width, 4):
            window = mid[top : top + bands.WINDOW_SIZE, left : left + bands.WINDOW_SIZE].ravel()
            contrast = np.abs(window).mean() + bands.MIN_CONTRAST
            overlap = np.r_[high[top, left : left + 5], high[top + 1 : top + 5, left]]
            level = dictionary.contrast_weight * np.log(contrast / bands.MIN_CONTRAST)
            vector = np.r_[window / contrast, dictionary.overlap_weight * overlap / contrast, level]
            ssd = ((dictionary.keys - vector) ** 2).sum(1)
            best = ssd.argmin()
            if contrast >= dictionary.min_contrast and ssd[best] <= dictionary.max_ssd:
                patch = dictionary.patches[best]
                if len(dictionary.jacobians):
                    patch = patch + dictionary.jacobians[best] @ (vector - dictionary.keys[best])
                high[top : top + 5, left : left + 5] = contrast * patch.reshape(5, 5)
    return high[:height, :width]


@pytest.fixture(params=["patch", "patch-paper"])
def dictionary(request):
    return read_dictionary(model_files(request.param)[0])


@pytest.mark.parametrize("seed", range(3))
def test_compiled_search_equals_brute_force(dictionary, seed):
    interpolated = bands.interpolate_depth(
        np.log(add_noise(downsample_area(make_box_scene(46, 62, seed)[0], 2), seed))
    )
    expected = search_brute_force(interpolated, dictionary)
    assert np.abs(expected).max() > 0.05
    np.testing.assert_allclose(
        PatchMethod(dictionary).predict_high_band(interpolated, dictionary.min_contrast),
        expected,
        atol=1e-4,
    )


def test_search_adds_nothing_above_max_ssd(dictionary):
    interpolated = cv2.blur(np.log(add_noise(make_box_scene()[0])), (3, 3))
    assert (
        not PatchMethod(replace(dictionary, max_ssd=1e-9))
        .predict_high_band(interpolated, dictionary.min_contrast)
        .any()
    )


@pytest.mark.parametrize("ratio", [2, 3, 4, 8])
def test_patch_ignores_colour_and_has_fewer_flying_pixels_than_bicubic(ratio):
    truth, rgb = make_box_scene(192, 240)
    low = add_noise(downsample_area(truth, ratio))
    dense = Upsampler("patch")(low, rgb)
    np.testing.assert_array_equal(dense, Upsampler("patch")(low, 0 * rgb))
    patch, bicubic = (
        compute_depth_errors(d, low, truth) for d in (dense, Upsampler("bicubic")(low, rgb))
    )
    assert patch["ghosts"] < 0.7 * bicubic["ghosts"]
