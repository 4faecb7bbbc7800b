"""Registration and reprojection between two separate cameras."""

import cv2
import numpy as np
import pytest
from scenes import (
    WALL_DEPTH_M,
    add_noise,
    downsample_area,
    make_box_scene,
    make_card_frame,
    make_grey_image,
    make_registered_rig,
    make_side_by_side_rig,
)

from dmsr_ros import Pipeline, Upsampler, files
from dmsr_ros.geometry.calibration import read_rig
from dmsr_ros.geometry.camera import Camera
from dmsr_ros.geometry.depth_frame import DepthFrame
from dmsr_ros.geometry.projection import unproject_depth
from dmsr_ros.geometry.rig import Pose, Rig
from dmsr_ros.pipeline.prediction import DepthPredictor
from dmsr_ros.pipeline.registration import register_guide
from dmsr_ros.pipeline.views import compute_uncropped_views, compute_views
from dmsr_ros.settings import Settings
from dmsr_ros.utils.errors import InputError

VGA = Camera(640, 480, 520, 520, 319.5, 239.5)


@pytest.fixture(scope="module")
def pipeline():
    return Pipeline(Settings(backend="cpu"))


@pytest.mark.parametrize("roll", [0, 37, 90, 180])
def test_guide_shows_foreground_once_at_its_depth_position(roll):
    rig = make_side_by_side_rig(roll)
    raw, rgb, _ = make_card_frame(rig)
    views = compute_views(rig, 0)
    raw = views.crop_image(raw)
    red = register_guide(DepthFrame(raw / 1000), rgb, views, views.pose)[..., 0] > 160
    card = cv2.resize(np.uint8(raw < 1600), views.working.size, interpolation=cv2.INTER_NEAREST)
    sample = np.ones((2 * views.factor + 1,) * 2)
    assert red[cv2.erode(card, sample) > 0].all()
    assert not red[cv2.dilate(card, sample) == 0].any()


@pytest.mark.parametrize("rotation_mrad", [(0, 16), (-12, -8)])
def test_rotation_between_exposures_is_removed_from_guide(monkeypatch, rotation_mrad):
    guides, predict_depth = [], DepthPredictor.predict_depth

    def record_guide(self, frame, guide, *arguments, **options):
        guides.append(guide.astype(int))
        return predict_depth(self, frame, guide, *arguments, **options)

    monkeypatch.setattr(DepthPredictor, "predict_depth", record_guide)
    truth, rgb = make_box_scene(480, 640, count=6)
    rotation = cv2.Rodrigues(np.array([*rotation_mrad, 0]) / 1000)[0]
    homography = VGA.matrix @ rotation @ np.linalg.inv(VGA.matrix)
    rotated = cv2.warpPerspective(rgb, homography, VGA.size, borderMode=cv2.BORDER_REPLICATE)
    rig = Rig(VGA.resized(160, 120), VGA, Pose(translation=(1e-4, 0, 0)))
    Pipeline(Settings(model="nearest")).process(add_noise(downsample_area(truth, 4)), rotated, rig)
    before, after = (
        (np.abs(image - rgb.astype(int)).max(2) > 40)[16:-16, 16:-16].sum()
        for image in (rotated, guides[0])
    )
    assert after < 0.4 * before


@pytest.mark.parametrize("width", [160, 640, 1920])
def test_confidence_is_reprojected_with_depth(width):
    rig = make_side_by_side_rig()
    rig = Rig(rig.depth, rig.rgb.resized(width, 3 * width // 4), rig.depth_to_rgb)
    raw, rgb, truth = make_card_frame(rig)
    result = Pipeline(Settings(model="patch", min_output_confidence=0.85)).process(raw, rgb, rig)
    known = np.isfinite(result.depth)
    assert np.median(np.abs(result.depth - truth)[known]) < 0.002 * WALL_DEPTH_M  # the noise
    assert np.median(result.confidence[known]) == pytest.approx(0.99, abs=1 / 255)
    assert 0.85 <= result.confidence[known].min() < 0.91
    assert not result.confidence[~known].any()


@pytest.mark.parametrize("distance", [0.15, 0.5, 3])
def test_cropping_to_colour_view_loses_no_pixel(monkeypatch, distance):
    rig, patch = make_side_by_side_rig(), Pipeline(Settings(model="patch"))
    coarse = add_noise(np.full((172, 224), distance), noise=0.001)
    cropped = patch.process(coarse, make_grey_image(480, 640), rig)
    monkeypatch.setattr("dmsr_ros.pipeline.pipeline.compute_views", compute_uncropped_views)
    uncropped = patch.process(coarse, make_grey_image(480, 640), rig)
    assert cropped.views.sensor.width * cropped.views.sensor.height < 0.85 * coarse.size
    np.testing.assert_allclose(cropped.depth, uncropped.depth, rtol=0.004)
    np.testing.assert_array_equal(cropped.obstacles(), uncropped.obstacles())


@pytest.mark.parametrize("error", [(0, 0, 0), (0, 3, 0), (-2.5, 1.5, 0)])
def test_stream_corrects_extrinsics_of_dense_outputs_only(error):
    truth, rgb = make_box_scene(480, 640, count=6)
    extrinsics = np.eye(4)
    extrinsics[:3, :3], extrinsics[0, 3] = cv2.Rodrigues(np.array(error) / 1000)[0], 1e-4
    rig = Rig(VGA.resized(160, 120), VGA, Pose.from_matrix(extrinsics))
    patch, coarse = (
        Pipeline(Settings(model="patch")),
        add_noise(downsample_area(truth, 4), noise=0.001),
    )
    for index in range(6):
        result = patch.process(coarse, rgb, rig, stamp=index / 30)
    single = patch.process(coarse, rgb, rig)
    before, after = (
        (~(np.abs(output.depth / truth - 1) < 0.1)).sum() for output in (single, result)
    )
    assert after < (0.8 if any(error) else 1.02) * before
    np.testing.assert_allclose(result.obstacles(), single.obstacles(), atol=1e-4)


def test_network_runs_without_colour_only_if_trained_for_it():
    coarse = add_noise(np.full((24, 32), 2.0))
    for model, falls_back in ("realtime", False), ("accurate", False), ("idfe-paper", True):
        result = Pipeline(Settings(model=model, backend="cpu")).process(
            coarse, None, make_registered_rig()
        )
        assert bool(result.fallback) == falls_back
        np.testing.assert_allclose(result.depth, 2, rtol=0.015)
    with pytest.raises(InputError, match="allow_fallback"):
        Pipeline(Settings(backend="cpu", allow_fallback=False)).process(
            coarse, None, make_registered_rig()
        )


@pytest.mark.parametrize("baseline", [0, 0.05])
def test_too_coarse_sensor_is_refused_but_large_output_is_not(pipeline, baseline):
    pose = Pose(translation=(baseline, 0, 0))
    with pytest.raises(InputError, match=r"8x8.*ratio"):
        pipeline.process(
            np.ones((8, 8), "f4"), make_grey_image(480, 640), Rig(VGA.resized(8, 8), VGA, pose)
        )
    rig = Rig(VGA.resized(48, 36), VGA.resized(1280, 960), pose)
    depth = pipeline.process(np.full((36, 48), 2, "f4"), make_grey_image(960, 1280), rig).depth
    np.testing.assert_allclose(depth[:, 40:], 2, rtol=0.005)


def test_confidence_is_low_at_edges_and_thresholded():
    truth, rgb = make_box_scene()
    for model in "realtime", "patch":
        results = [
            Pipeline(
                Settings(model=model, backend="cpu", min_output_confidence=min_confidence)
            ).process(add_noise(downsample_area(truth, 4)), 0 * rgb, make_registered_rig())
            for min_confidence in (0, 0.8)
        ]
        confidence, is_right = results[0].confidence, np.abs(results[0].depth / truth - 1) < 0.03
        assert confidence.dtype == np.float32
        assert confidence[is_right].mean() > 0.9 > 0.7 > confidence[~is_right].mean()
        is_removed = np.isnan(results[1].depth)
        assert is_removed[confidence < 0.8].all()
        # The NaN of a thin object may be one pixel wider.
        assert not is_removed[cv2.erode(confidence, np.ones((3, 3))) >= 0.8].any()
        assert not results[1].confidence[confidence < 0.8].any()


@pytest.mark.parametrize(
    ("directory", "depth", "rgb", "max_count"),
    [
        ("azure_kinect", "depth.png", "rgb.jpg", 12),
        ("kinect_v2", "depth/0000.png", "rgb/0000.jpg", 119),
    ],
)
def test_real_frames_gain_no_outliers(pipeline, data, directory, depth, rgb, max_count):
    from scipy.spatial import cKDTree

    directory = data / "real_tof" / directory
    rig, raw = read_rig(directory), files.read_raw_depth(directory / depth)
    cloud = pipeline.process(raw, files.read_rgb(directory / rgb), rig).cloud().ravel()
    points = np.c_[cloud["x"], cloud["y"], cloud["z"]][np.isfinite(cloud["z"])]
    preprocessed = unproject_depth(rig.depth.rays, raw / 1000, rig.depth_to_rgb.matrix[:3])[
        :, raw > 0
    ].T
    gaps = cKDTree(preprocessed[np.isfinite(preprocessed[:, 0])]).query(
        points, distance_upper_bound=0.06
    )[0]
    assert (gaps > 0.05).sum() <= max_count


@pytest.mark.parametrize("model", ["realtime", "patch"])
def test_floor_is_smoothed_and_low_box_is_kept(model):
    y = np.indices((60, 80))[0]
    floor = 1 / (0.4 + y / 100)
    coarse = add_noise(floor, noise=0.005)
    coarse[40:46, 60:70] *= 0.97
    dense = Upsampler(model, "cpu")(coarse, make_grey_image(240, 320))
    heights = dense * (0.4 + (np.indices(dense.shape)[0] - 1.5) / 400) - 1
    assert heights[20:-20, 20:200].std() < 0.0013
    assert heights[166:178, 246:274].mean() == pytest.approx(-0.03, abs=0.006)
