"""No measured object is lost and no depth is invented, at any position and for any model."""

from itertools import product

import cv2
import numpy as np
import pytest
from scenes import add_noise, make_grey_image

from dmsr_ros import Pipeline, Upsampler
from dmsr_ros.geometry.camera import Camera
from dmsr_ros.geometry.depth_frame import DepthFrame
from dmsr_ros.geometry.rig import Pose, Rig
from dmsr_ros.inference.guided import GuidedMethod
from dmsr_ros.pipeline.postprocessing import postprocess_depth
from dmsr_ros.settings import Settings
from dmsr_ros.utils.image_ops import resize_nearest

SIDE, FOCAL = 24, 60  # of the depth camera
LEG_M = 1.5
MODELS = ["realtime", "accurate", "idfe", "patch"]


def generate_shapes():
    """Pairs, squares, and wires at every 15 degrees, as offsets."""
    for dy, dx in (0, 1), (1, 0), (1, 1), (1, -1):
        yield [(0, 0), (dy, dx)]
    for side in 2, 3:
        yield list(product(range(side), repeat=2))
    for angle in np.radians(range(0, 180, 15)):
        yield [(round(t * np.sin(angle)), round(t * np.cos(angle))) for t in np.arange(-5, 5, 0.5)]


def generate_scenes(seed):
    """Clean layers, and the mask of the object. Position and depths change with each."""
    rng = np.random.default_rng(seed)
    for offsets in generate_shapes():
        near, object_mask = rng.uniform(0.5, 4), np.zeros((SIDE, SIDE), bool)
        object_mask[tuple((rng.integers(7, SIDE - 7, 2) + np.array(offsets)).T)] = True
        yield np.where(object_mask, near, near * rng.choice([1.12, 1.5, 3, 10])), object_mask
    for width in 2, 3:  # a post beside a nearer box
        depth = np.full((SIDE, SIDE), 3.0)
        depth[6:18, 12:18], depth[6:18, 12 - width : 12] = 1, 1.5
        yield depth, depth == 1.5


def make_guides(depth, side):
    """Colour that shows the scene, shows it elsewhere, or shows nothing."""
    shown = np.dstack([resize_nearest(np.uint8(depth < depth.max()), (side, side)) * 150 + 50] * 3)
    return shown, np.roll(shown, 7, 1), make_grey_image(side, side)


def assert_on_layers(points, depth):
    assert np.abs(points[:, None] / np.unique(depth) - 1).min(1).max() < 0.045


def assert_kept(dense, depth, object_mask):
    """Each of the object's samples has a pixel at its depth, at most one sample away."""
    level = np.uint8(np.abs(dense / depth[object_mask][0] - 1) < 0.045)
    is_present = cv2.resize(np.float32(level), depth.shape, interpolation=cv2.INTER_AREA) > 0
    assert cv2.dilate(np.uint8(is_present), np.ones((3, 3)))[object_mask].all()


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("ratio", [1.25, 2, 4])
def test_small_objects_are_kept_and_nothing_is_added(model, ratio):
    upsample = Upsampler(model, "cpu")
    for index, (depth, object_mask) in enumerate(generate_scenes([1, int(ratio)])):
        dense = upsample(
            add_noise(depth, index, 0.003), make_guides(depth, round(SIDE * ratio))[index % 3]
        )
        assert_kept(dense, depth, object_mask)
        assert_on_layers(dense.ravel(), depth)


@pytest.mark.parametrize("ratio", [1, 1.6, 3, 8])
@pytest.mark.parametrize(
    "corrupt",
    [
        lambda dense: np.full_like(dense, dense.max()),
        lambda dense: cv2.blur(dense, (15, 15)),
        lambda dense: dense * np.random.default_rng(0).uniform(0.3, 3, dense.shape).astype("f4"),
    ],
    ids=["erases", "blurs", "random"],
)
def test_guarantees_hold_for_faulty_weights(realtime, monkeypatch, corrupt, ratio):
    def predict_depth(_, samples, rgb, statistics):
        return corrupt(resize_nearest(samples.filled, rgb.shape[1::-1])), None

    monkeypatch.setattr(GuidedMethod, "predict_depth", predict_depth)
    for depth, object_mask in generate_scenes([2, int(ratio)]):
        dense = realtime(add_noise(depth, noise=0.003), make_grey_image(*[round(SIDE * ratio)] * 2))
        assert_kept(dense, depth, object_mask)
        assert_on_layers(dense.ravel(), depth)


@pytest.mark.parametrize("model", ["realtime", "patch"])
@pytest.mark.parametrize(("ratio", "baseline"), [(1.25, 0.03), (4, 0), (4, -0.03), (7, 0.03)])
def test_small_objects_reach_cloud_and_obstacles(model, ratio, baseline):
    pipeline, side = Pipeline(Settings(model=model, backend="cpu")), round(SIDE * ratio)
    sensor = Camera(SIDE, SIDE, FOCAL, FOCAL, 11.5, 11.5)
    rig = Rig(sensor, sensor.resized(side, side), Pose(translation=(baseline, 0, 0)))
    for index, (depth, object_mask) in enumerate(generate_scenes([3, int(ratio)])):
        result = pipeline.process(
            add_noise(depth, index, 0.003), (*make_guides(depth, side), None)[index % 4], rig
        )
        z, cloud = depth[object_mask], result.cloud().ravel()
        expected = np.c_[
            sensor.rays[0][object_mask] * z + baseline, sensor.rays[1][object_mask] * z
        ]
        dense = np.c_[cloud["x"], cloud["y"], cloud["z"]][np.isfinite(cloud["z"])]
        for points in dense, result.obstacles():
            assert_on_layers(points[:, 2], depth)
            level = points[np.abs(points[:, 2] / z[0] - 1) < 0.045, :2]
            gaps = np.abs(expected[:, None] - level).max(2).min(1)
            assert gaps.max() < 2 * z[0] / FOCAL


@pytest.mark.parametrize("model", ["bicubic", "patch-paper", "idfe-paper"])
def test_baselines_are_not_corrected(model):
    depth = np.where(np.arange(SIDE) < 12, 1, 3) * np.ones((SIDE, 1), np.float32)
    dense = Upsampler(model, "cpu")(depth, make_grey_image(96, 96))
    corrected, _ = postprocess_depth(dense.copy(), None, DepthFrame(depth))
    assert np.abs(corrected / dense - 1).max() > 0.01


def make_leg_scene(seed, width_m, wall_m, baseline_m):
    """A grey leg at `LEG_M`: mixed depth, colour, the rig, and its mask in the colour view."""
    rng, sensor = np.random.default_rng([4, seed]), Camera(48, 32, 120, 120, 23.5, 15.5)
    rig = Rig(sensor, sensor.resized(336, 224), Pose(translation=(baseline_m, 0, 0)))
    offset, angle = rng.uniform(-0.04, 0.04), rng.choice([0, 0.03, 0.4])

    def find_leg(camera, shift):
        x, y = LEG_M * camera.rays
        return np.abs(x - shift - offset - angle * y) < width_m / 2

    is_leg = find_leg(sensor.resized(240, 160), 0)
    depth = np.where(is_leg, LEG_M, wall_m)
    phasors = np.where(is_leg, 0.4, 0.7) / depth**2 * np.exp(2j * np.pi * depth / 10)
    phasors = phasors.reshape(32, 5, 48, 5).mean((1, 3))
    mixed = np.angle(phasors) % (2 * np.pi) * 10 / (2 * np.pi)
    mask = find_leg(rig.rgb, baseline_m)
    return (
        add_noise(mixed, seed),
        np.dstack([np.where(mask, 110, 200)] * 3).astype(np.uint8),
        rig,
        mask,
    )


@pytest.mark.parametrize("baseline_m", [0, 0.05, -0.05])
@pytest.mark.parametrize(("width_m", "wall_m"), [(0.012, 2), (0.012, 3), (0.012, 4.5), (0.02, 3)])
def test_thin_leg_is_never_replaced_by_background(width_m, wall_m, baseline_m):
    pipeline, lost_rows, lost_pixels = Pipeline(Settings(backend="cpu")), [], []
    for seed in range(6):
        depth, rgb, rig, mask = make_leg_scene(seed, width_m, wall_m, baseline_m)
        is_wall = np.abs(pipeline.process(depth, rgb, rig).depth / wall_m - 1) < 0.06
        lost_rows.append((is_wall | ~mask).all(1).mean())
        lost_pixels.append(is_wall[mask].mean())
        assert is_wall[cv2.dilate(mask.view(np.uint8), np.ones((1, 57))) == 0].mean() > 0.85
    assert np.mean(lost_rows) < 0.03
    assert np.mean(lost_pixels) < 0.3


@pytest.mark.parametrize("baseline_m", [0, 0.05])
@pytest.mark.parametrize("transpose", [False, True])
def test_thin_object_erased_by_model_becomes_nan(monkeypatch, transpose, baseline_m):
    wall = np.full((SIDE, SIDE), 3, np.float32)
    monkeypatch.setattr(
        GuidedMethod, "predict_depth", lambda *_: (resize_nearest(wall, (96, 96)), None)
    )
    depth = wall.copy()
    depth[4:19, 12] = [1.9, 2.1] * 7 + [1.9]  # mixed in varying parts, so that no two samples agree
    sensor = Camera(SIDE, SIDE, FOCAL, FOCAL, 11.5, 11.5)
    translation = (0, baseline_m, 0) if transpose else (baseline_m, 0, 0)
    rig = Rig(sensor, sensor.resized(96, 96), Pose(translation=translation))
    dense = Pipeline().process(depth.T if transpose else depth, make_grey_image(96, 96), rig).depth
    column = round(49.5 + 4 * FOCAL * baseline_m / 2)
    assert np.isnan((dense.T if transpose else dense)[16:76, column]).all()


def test_restoring_samples_leaves_slopes_smooth():
    rows = (np.arange(4 * SIDE, dtype=np.float32)[:, None] + 0.5) / 4 + np.zeros(4 * SIDE, "f4")
    floor = 1 / (0.1 + 0.02 * rows)
    depth = 1 / (0.1 + 0.02 * (np.indices((SIDE, SIDE), "f4")[0] + 0.5))
    dense, _ = postprocess_depth(1.08 * floor, None, DepthFrame(depth))
    assert (np.diff(dense[8:-8], axis=0) < 0).all()  # a pasted sample would be level


def test_misaligned_samples_become_nan_but_objects_stay():
    depth = np.full((SIDE, SIDE), 3, np.float32)
    depth[10:12, 10:12] = 1
    mask = np.zeros(depth.shape, bool)
    mask[8:14, 8:14] = True
    predicted = resize_nearest(depth, (96, 96))
    dense, _ = postprocess_depth(
        predicted.copy(), None, DepthFrame(depth), min_confidence=0.5, misaligned_mask=mask
    )
    np.testing.assert_array_equal(np.isnan(dense), resize_nearest(mask, (96, 96)) & (predicted > 1))
