"""What the output guarantees, for our own networks. Freshness is in test_node.py."""

from itertools import product

import numpy as np
import pytest
from motorcycle import load_motorcycle_scene
from scenes import add_noise, downsample_area, make_box_scene, make_grey_image

from dmsr_ros import Upsampler
from dmsr_ros.evaluation.downsampling import downsample_depth
from dmsr_ros.files import read_depth
from dmsr_ros.files.datasets import find_examples
from dmsr_ros.geometry.depth_metrics import compute_depth_errors, find_flying_pixels

HEIGHT, WIDTH = 240, 320
ratios = pytest.mark.parametrize("ratio", [4, 8])


@pytest.fixture(scope="module", params=["realtime", "accurate"])
def network(request):
    return Upsampler(request.param, "cpu")


def make_wall(ratio, distance=2.0):
    return np.full((HEIGHT // ratio, WIDTH // ratio), distance)


@ratios
@pytest.mark.parametrize("model", ["realtime", "accurate", "idfe", "patch"])
@pytest.mark.parametrize("factor", [0.1, 12])
def test_output_scales_with_depth(model, ratio, factor):
    truth, rgb = make_box_scene()
    upsample, coarse = Upsampler(model, "cpu"), add_noise(downsample_area(truth, ratio))
    deviation = np.abs(upsample(coarse * factor, rgb) / upsample(coarse, rgb) / factor - 1)
    assert np.percentile(deviation, 99.9) < 0.01


@ratios
@pytest.mark.parametrize("outlier", [0.01, 60])
def test_outlier_changes_only_its_neighbourhood(network, ratio, outlier):
    coarse, rgb = add_noise(make_wall(ratio)), make_grey_image(HEIGHT, WIDTH)
    before = network(coarse, rgb)
    coarse[120 // ratio, 160 // ratio] = outlier
    changed = np.abs(network(coarse, rgb) / before - 1) > 0.01
    changed[120 - 3 * ratio : 120 + 4 * ratio, 160 - 3 * ratio : 160 + 4 * ratio] = False
    assert not changed.any()


def count_flying_pixels(upsample, ratio, front, back):
    """Per row, for every phase of a step with mixed pixels, upright and slanted, lit and dark."""
    y, x = np.indices((HEIGHT, WIDTH))
    counts = []
    for brightness, slant, offset in product([1, 0], [0, 0.2], range(ratio)):
        near = x + slant * y < 160 + offset
        rgb = np.dstack([brightness * np.where(near, 170, 70)] * 3).astype(np.uint8)
        dense = upsample(
            add_noise(downsample_area(np.where(near, front, back), ratio), offset), rgb
        )
        is_flying = (np.abs(dense / front - 1) > 0.03) & (np.abs(dense / back - 1) > 0.03)
        misplaced = np.abs(dense - np.where(near, front, back)) > back / 25
        assert misplaced.sum() / HEIGHT < ratio / 2
        counts.append(is_flying.sum() / HEIGHT)
    return np.array(counts)


@ratios
@pytest.mark.parametrize("step", [(1, 2.5), (2, 2.4), (1, 1.5), (0.4, 6)])
def test_mixed_step_leaves_no_flying_pixels(network, ratio, step):
    assert count_flying_pixels(network, ratio, *step).max() <= 0.05


@ratios
@pytest.mark.parametrize("model", ["realtime", "accurate", "idfe", "patch"])
@pytest.mark.parametrize(("pole", "background"), [(1.4, 3.0), (0.8, 2.5), (2.0, 2.4)])
def test_pole_invisible_in_colour_is_kept(model, ratio, pole, background):
    coarse = make_wall(ratio, background)
    coarse[:, 17] = pole
    dense = Upsampler(model, "cpu")(add_noise(coarse), make_grey_image(HEIGHT, WIDTH))
    nearest = dense[:, 17 * ratio : 18 * ratio].min(1)
    assert (np.abs(nearest / pole - 1) < 0.03).all()


@ratios
@pytest.mark.parametrize("square", [8, 20, 40])
def test_texture_is_not_copied_into_depth(network, ratio, square):
    white = (np.indices((HEIGHT, WIDTH)) // square).sum(0) % 2 == 1
    coarse = add_noise(make_wall(ratio))
    dense = network(coarse, np.dstack([np.where(white, 235, 20)] * 3).astype(np.uint8))
    assert abs(dense[white].mean() - dense[~white].mean()) <= 0.001
    assert abs(dense.mean() - 2) <= 0.002
    assert dense.std() <= coarse.std() / 2


@ratios
@pytest.mark.parametrize("model", ["realtime", "accurate", "idfe", "patch"])
def test_only_small_dropouts_are_filled(model, ratio):
    coarse = add_noise(make_wall(ratio))
    coarse[3, 3], coarse[3, 9], coarse[9, 3] = np.nan, 0, np.inf
    unknown = np.zeros(coarse.shape, bool)
    unknown[12:20, 20:30] = unknown[25, 5] = True
    coarse[12:20, 20:30], coarse[25, 5] = np.nan, -np.inf
    dense = Upsampler(model, "cpu")(coarse, make_grey_image(HEIGHT, WIDTH))
    np.testing.assert_array_equal(np.isnan(dense), unknown.repeat(ratio, 0).repeat(ratio, 1))
    assert np.nanmax(np.abs(dense - 2)) < 0.04


@ratios
def test_static_scene_flickers_less_than_input(network, ratio):
    truth, rgb = make_box_scene(HEIGHT, WIDTH)
    frames = [add_noise(downsample_area(truth, ratio), seed) for seed in range(8)]
    outputs = [network(coarse, rgb) for coarse in frames]
    assert np.std(outputs, 0).mean() < np.std(frames, 0).mean()


@pytest.mark.parametrize("ratio", [1.25, 1.6, 2, 2.5, 3.2, 4, 5, 6.4])
@pytest.mark.parametrize("source", ["rendered", "motorcycle", "middlebury2014_test"])
def test_beats_bicubic_on_clean_depth(network, request, source, ratio):
    if source == "rendered":
        scenes = [make_box_scene(HEIGHT, WIDTH, seed) for seed in range(3)]
    elif source == "motorcycle":
        scene = load_motorcycle_scene()
        scenes = [(scene.truth, scene.rgb)]
    else:
        scenes = [
            example.read_images()
            for example in find_examples(request.getfixturevalue("data") / source)
        ]
    errors = []
    for truth, rgb in scenes:
        coarse = downsample_depth(truth, rgb, ratio, "area")
        errors.append(
            [
                compute_depth_errors(m(coarse, rgb), coarse, truth)["rmse"]
                for m in (network, Upsampler("bicubic"))
            ]
        )
    network_error, bicubic = np.mean(errors, 0)
    assert network_error < bicubic * (0.85 if ratio >= 2 else 1)


def test_beats_bicubic_with_colour_15_pixels_off(network, data):
    scores = []
    for example in find_examples(data / "middlebury2014_test"):
        truth, rgb = example.read_images()
        coarse = read_depth(data / "middlebury2014_test" / "tof_x4" / example.truth_path.name)
        outputs = network(coarse, np.roll(rgb, 15, 1)), Upsampler("bicubic")(coarse, rgb)
        scores.append(
            [
                (
                    compute_depth_errors(o, coarse, truth)["rmse"],
                    find_flying_pixels(o, truth).mean(),
                )
                for o in outputs
            ]
        )
    network_error, bicubic = np.mean(scores, 0)
    assert (network_error < bicubic).all()
