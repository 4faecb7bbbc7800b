"""The temporal filter reduces noise and flicker, and never delays what a new frame measures."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from scenes import add_noise, downsample_area
from scipy.spatial.transform import Rotation

from dmsr_ros import Pipeline, files
from dmsr_ros.geometry.camera import Camera
from dmsr_ros.geometry.rig import Pose, Rig
from dmsr_ros.settings import Settings

COLOUR = Camera(192, 144, 150, 150, 95.5, 71.5)
SENSOR = COLOUR.resized(64, 48)
ALIGNED, OFFSET = Rig(SENSOR, COLOUR, Pose()), Rig(SENSOR, COLOUR, Pose(translation=(0.04, 0, 0)))
PERIOD_S, CARD_DEPTH = 1 / 30, 1.5
WALLS = np.array([[0, 1 / 0.8, 0], [0.12, 0, 1 / 3.5], [-0.2, 0, 1 / 4]])  # a floor and a corner


@pytest.fixture(scope="module")
def shared_pipeline():
    return Pipeline(Settings(backend="cpu"))


@pytest.fixture
def pipeline(shared_pipeline):
    shared_pipeline.reconfigure(Settings(backend="cpu"))
    return shared_pipeline


def make_pose(yaw=0.0, forward=0.0):
    matrix = np.eye(4)
    matrix[:3, :3], matrix[2, 3] = cv2.Rodrigues(np.array([0.0, yaw, 0]))[0], forward
    return matrix


def render_depth(camera, pose, card_x=None, card_depth=CARD_DEPTH, walls=WALLS):
    """Return depth, and the mask of the 40 cm square card."""
    rays, origin = (
        np.dstack([*camera.rays, np.ones(camera.size[::-1])]) @ pose[:3, :3].T,
        pose[:3, 3],
    )
    depth = 1 / (rays @ walls.T / (1 - walls @ origin)).max(2)
    to_card = (card_depth - origin[2]) / rays[..., 2]
    x, y, _ = np.moveaxis(origin + rays * to_card[..., None], 2, 0)
    card_mask = (np.abs(x - (np.inf if card_x is None else card_x)) < 0.2) & (np.abs(y) < 0.2)
    return np.where(card_mask, to_card, depth), card_mask


def render_frame(rig, pose, seed, colour_pose=None, **scene):
    """Return noisy depth, RGB, and the colour camera's true depth."""
    depth = add_noise(
        downsample_area(render_depth(SENSOR.resized(192, 144), pose, **scene)[0], 3), seed, 0.006
    )
    extrinsics = np.linalg.inv(rig.depth_to_rgb.matrix)
    card_mask = render_depth(
        COLOUR, (pose if colour_pose is None else colour_pose) @ extrinsics, **scene
    )[1]
    rgb = np.where(card_mask[..., None], [200, 60, 40], [90, 110, 130]).astype(np.uint8)
    return depth, rgb, render_depth(COLOUR, pose @ extrinsics, **scene)[0]


def count_wrong_pixels(depth, truth):
    """Count pixels with an error over 5% that are more than a sample from any depth edge."""
    window = np.ones((7, 7), np.uint8)
    is_inner = cv2.dilate(truth, window) < 1.25 * cv2.erode(truth, window)
    return np.count_nonzero(is_inner & (np.abs(depth / truth - 1) > 0.05))


def compute_median_error(depth, truth):
    return np.nanmedian(np.abs(depth / truth - 1))


CARD_EVENTS = {
    "appears": [None] * 4 + [0] * 2,
    "vanishes": [0] * 4 + [None] * 2,
    "crosses": 2 * PERIOD_S * np.arange(-3, 3),
}


@pytest.mark.parametrize("rig", [ALIGNED, OFFSET], ids=["aligned", "offset"])
@pytest.mark.parametrize("speed", [0, 0.6])
@pytest.mark.parametrize("event", CARD_EVENTS)
def test_moving_card_is_correct_in_every_frame(pipeline, rig, speed, event):
    for index, card_x in enumerate(CARD_EVENTS[event]):
        pose = make_pose(speed * index * PERIOD_S, speed * index * PERIOD_S)
        depth, rgb, truth = render_frame(rig, pose, index, card_x=card_x)
        result = pipeline.process(depth, rgb, rig, stamp=index * PERIOD_S)
        assert count_wrong_pixels(result.depth, truth) == 0
        points = (result.obstacles() - rig.depth_to_rgb.translation) @ pose[:3, :3].T + pose[:3, 3]
        card_points = points[(points[:, 1] < 0.4) & (points[:, 2] < 1.1 * CARD_DEPTH)]
        if card_x is None:
            assert not len(card_points)
        else:
            assert len(card_points) >= 0.75 * (0.4 * SENSOR.fx / CARD_DEPTH) ** 2
            assert np.abs(card_points[:, 0] - card_x).max() < 0.23
            assert np.isfinite(result.depth[truth < 1.1 * CARD_DEPTH]).mean() > 0.85


@pytest.mark.parametrize("offset", [0.02, 0.04, 0.1])
def test_object_close_to_wall_resets_average(pipeline, offset):
    wall = np.array([[0, 0, 1 / CARD_DEPTH]])
    for index, card_x in enumerate([None] * 6 + [0]):
        scene = {"card_x": card_x, "card_depth": (1 - offset) * CARD_DEPTH, "walls": wall}
        depth, rgb, truth = render_frame(ALIGNED, make_pose(), index, **scene)
        result = pipeline.process(depth, rgb, ALIGNED, stamp=index * PERIOD_S)
    assert np.median(result.depth[truth < CARD_DEPTH - 0.001]) < (1 - 0.85 * offset) * CARD_DEPTH


def test_temporal_filter_clears_removed_object(pipeline):
    for index, card_x in enumerate([0, 0, 0, 0.03, 0.06, 0.12, None]):
        depth, rgb, truth = render_frame(ALIGNED, make_pose(), index, card_x=card_x)
        depth[depth > 2] = np.nan
        result = pipeline.process(depth, rgb, ALIGNED, stamp=index * PERIOD_S)
        single_frame = pipeline.process(depth, rgb, ALIGNED)
        added_mask = np.isfinite(result.depth) & np.isnan(single_frame.depth)
        assert not (added_mask & (truth > 2))[:100].any()


ODOMETRIES = {
    "right": lambda t: make_pose(0.8 * t, 0.5 * t),
    "none": lambda t: None,
    "stuck": lambda t: make_pose(),
    "mirrored": lambda t: make_pose(-0.8 * t, -0.5 * t),
    "slipping": lambda t: make_pose(t, 0.8 * t),
    "jumping": lambda t: make_pose(40 * t**2, 300 * t**2),
}


@pytest.mark.parametrize("odometry", ODOMETRIES)
def test_filter_reduces_noise_despite_odometry_errors(pipeline, odometry):
    for index in range(7):
        stamp = index * PERIOD_S
        depth, rgb, truth = render_frame(OFFSET, ODOMETRIES["right"](stamp), index, card_x=0.1)
        reported = ODOMETRIES[odometry](stamp)
        pose = None if reported is None else Pose.from_matrix(reported)
        result = pipeline.process(depth, rgb, OFFSET, stamp=stamp, pose=pose)
        assert count_wrong_pixels(result.depth, truth) == 0
    single_frame = pipeline.process(depth, rgb, OFFSET)
    assert compute_median_error(result.depth, truth) < 0.75 * compute_median_error(
        single_frame.depth, truth
    )


@pytest.mark.parametrize("rig", [ALIGNED, OFFSET], ids=["aligned", "offset"])
@pytest.mark.parametrize("delay", [-0.03, 0.03])
def test_colour_is_warped_to_depth_stamp(pipeline, rig, delay):
    for index in range(3):
        stamp = index * PERIOD_S
        poses = make_pose(0.8 * stamp), make_pose(0.8 * (stamp + delay))
        depth, rgb, truth = render_frame(rig, poses[0], index, poses[1], card_x=0)
        result = pipeline.process(depth, rgb, rig, stamp=stamp, rgb_stamp=stamp + delay)
    card_mask = (truth < 1.1 * CARD_DEPTH)[:110]
    assert ((rgb[:110, :, 0] > 145) != card_mask).sum() > 200
    assert ((result.rgb[:110, :, 0] > 145) != card_mask).sum() < 50
    assert ((result.depth[:110] < 1.1 * CARD_DEPTH) != card_mask).sum() < 80


def test_extrapolation_includes_angular_acceleration(pipeline):
    def get_pose(seconds):
        return make_pose(4 * seconds**2)

    for stamp in PERIOD_S * np.arange(2, 6):
        depth, pose = render_frame(OFFSET, get_pose(stamp), 0)[0], Pose.from_matrix(get_pose(stamp))
        preprocessed = pipeline.sense(depth, OFFSET, stamp=stamp, pose=pose)
    exact = np.linalg.inv(get_pose(stamp + 0.03)) @ get_pose(stamp)
    np.testing.assert_allclose(
        preprocessed.frame.extrapolate_motion(stamp + 0.03), exact, atol=0.002
    )


def test_preprocessed_frames_update_average_without_upsampling(pipeline):
    for index in range(12):
        depth, rgb, truth = render_frame(OFFSET, make_pose(), index)
        preprocessed = pipeline.sense(depth, OFFSET, stamp=index * PERIOD_S)
    filtered, single_frame = (
        pipeline.upsample(preprocessed, rgb),
        pipeline.process(depth, rgb, OFFSET),
    )
    assert compute_median_error(filtered.depth, truth) < 0.75 * compute_median_error(
        single_frame.depth, truth
    )


def test_edge_hysteresis_spans_skipped_frames_and_releases_changes(pipeline):
    outputs = []
    for index in range(22):
        depth, rgb, truth = render_frame(
            OFFSET, make_pose(), index, card_x=0.1 if index < 19 else -0.1
        )
        preprocessed = pipeline.sense(depth, OFFSET, stamp=index * PERIOD_S)
        if index % 3 == 0:
            outputs.append(pipeline.upsample(preprocessed, rgb).depth)
    assert (outputs[-2] == outputs[-3]).sum() > 300  # only a held pixel repeats to the last bit
    inside = cv2.erode(np.uint8(truth == truth[72, 86]), np.ones((7, 7))) > 0
    outside = cv2.erode(np.uint8(truth != truth[72, 86]), np.ones((7, 7))) > 0
    assert not (np.abs(outputs[-1] / truth - 1) > 0.05)[inside | outside].any()


def test_edge_hysteresis_releases_hole_measured_in_skipped_frames(pipeline):
    for index in range(12):
        depth, rgb, truth = render_frame(ALIGNED, make_pose(), index, card_x=0.1)
        if index < 6:
            depth[10:40, 20:50] = np.nan
        preprocessed = pipeline.sense(depth, ALIGNED, stamp=index * PERIOD_S)
        if index in (5, 11):
            outputs = pipeline.upsample(preprocessed, rgb).depth
    assert (np.abs(outputs[truth == CARD_DEPTH] / CARD_DEPTH - 1) < 0.03).mean() > 0.97


def test_frame_preprocessed_before_reconfigure_leaves_no_state(pipeline):
    depth, rgb, _ = render_frame(ALIGNED, make_pose(), 0, card_x=0.1)
    stale = [pipeline.sense(depth, ALIGNED, stamp=index * PERIOD_S) for index in range(4)][-1]
    pipeline.reconfigure(replace(pipeline.settings, output_width=128))
    assert pipeline.upsample(stale, rgb).depth.shape == (144, 192)
    fresh, results = Pipeline(pipeline.settings), []
    for item in pipeline, fresh:
        preprocessed = [
            item.sense(depth, ALIGNED, stamp=index * PERIOD_S) for index in range(4, 9)
        ][-1]
        results.append(item.upsample(preprocessed, rgb).depth)
    np.testing.assert_array_equal(*results)


def test_filter_reduces_flicker_at_standstill(pipeline):
    def count_flickering_pixels(**timing):
        outputs = []
        for index in range(10):
            depth, rgb, _ = render_frame(OFFSET, make_pose(), index, card_x=0.1)
            depth[5:15, 5:25][np.random.default_rng(index).random((10, 20)) < 0.4] = np.nan
            stamp = {name: index * period for name, period in timing.items()}
            result = pipeline.process(depth, rgb, OFFSET, **stamp)
            outputs.append(np.nan_to_num(result.depth, nan=99))
        assert len(result.obstacles()) <= np.isfinite(depth).sum()
        return np.count_nonzero(np.abs(np.diff(np.log(outputs[5:]), axis=0)) > 0.05)

    assert count_flickering_pixels(stamp=PERIOD_S) < count_flickering_pixels() / 5


RESET_CAUSES = {
    "no stamp": {"stamp": None},
    "the same stamp": {"stamp": PERIOD_S},
    "a step back": {"stamp": -5.0},
    "a gap": {"stamp": 1.0},
    "other intrinsics": {"rig": replace(OFFSET, depth=replace(SENSOR, cx=SENSOR.cx + 0.1))},
    "other extrinsics": {"rig": replace(OFFSET, depth_to_rgb=Pose(translation=(0.041, 0, 0)))},
    "temporal off": {},
}


@pytest.mark.parametrize("cause", RESET_CAUSES)
def test_filter_resets(pipeline, cause):
    pipeline.reconfigure(Settings(backend="cpu", temporal=cause != "temporal off"))
    for index in range(2):
        pipeline.process(
            *render_frame(OFFSET, make_pose(), index)[:2], OFFSET, stamp=index * PERIOD_S
        )
    images, last = (
        render_frame(OFFSET, make_pose(), 2)[:2],
        {"rig": OFFSET, "stamp": 2 * PERIOD_S} | RESET_CAUSES[cause],
    )
    result = pipeline.process(*images, **last)
    pipeline.reconfigure(Settings(backend="cpu"))
    np.testing.assert_array_equal(result.depth, pipeline.process(*images, last["rig"]).depth)


def test_filter_keeps_edges_of_real_moving_sequence(pipeline, data):
    """Taken half a second apart, but stamped as if consecutive, so that they are averaged."""
    directory = data / "iphone_sequence"
    rows = np.loadtxt(directory / "frames.csv", delimiter=",", skiprows=1)[:5]
    for index, (name, _, _, _, _, *pose_values) in enumerate(rows):
        depth = files.read_raw_depth(directory / f"tof/{name:05.0f}.png")
        rgb = files.read_rgb(directory / f"rgb/{name:05.0f}.jpg")
        colour = Camera(*rgb.shape[1::-1], rows[0, 2], *rows[0, 2:5]).resized(512, 384)
        rig = Rig(colour.resized(*depth.shape[::-1]), colour, Pose())
        rgb = cv2.resize(rgb, colour.size, interpolation=cv2.INTER_AREA)
        pose = Pose(
            tuple(Rotation.from_quat(pose_values[3:]).as_matrix().ravel()), tuple(pose_values[:3])
        )
        filtered = pipeline.process(depth, rgb, rig, stamp=index * PERIOD_S, pose=pose).depth
    single_frame = pipeline.process(depth, rgb, rig).depth
    steps = [
        np.nanpercentile(np.abs(np.diff(np.log(item))), 99.5) for item in (filtered, single_frame)
    ]
    assert not np.array_equal(filtered, single_frame, equal_nan=True)
    assert steps[0] > 0.95 * steps[1]
    assert np.mean(np.abs(filtered / single_frame - 1) > 0.03) < 0.01


@pytest.mark.parametrize("dropout_rate", [0, 0.15])
@pytest.mark.parametrize("slope", [0, 0.5, 1])
def test_wire_close_to_wall_appears_and_vanishes_without_delay(pipeline, slope, dropout_rate):
    rows, columns = np.indices(SENSOR.size[::-1])
    wire = (rows % 8 == np.rint(slope * columns) % 8) & (rows > 15) & (rows < 32)
    rgb = np.full((*COLOUR.size[::-1], 3), 128, np.uint8)
    for index, is_present in enumerate([False] * 5 + [True] * 5 + [False]):
        truth = np.where(wire & is_present, 1.9, 2.0)
        is_dropout = ~wire & (np.random.default_rng(index).random(wire.shape) < dropout_rate)
        depth = np.where(is_dropout, np.nan, add_noise(truth, index, 0.003))
        result = pipeline.process(depth, rgb, ALIGNED, stamp=index * PERIOD_S)
        nearest = np.fmin.reduce(result.depth.reshape(48, 3, 64, 3), (1, 3))
        assert np.median(nearest[wire]) == pytest.approx(truth[wire][0], rel=0.015)


def test_modifying_result_does_not_affect_later_frames(pipeline):
    outputs = []
    for gain in 1, 1.003:
        for index in range(5):
            images = render_frame(ALIGNED, make_pose(), index, card_x=0)[:2]
            depth = pipeline.process(*images, ALIGNED, stamp=index * PERIOD_S).depth
            last = depth.copy()
            depth *= gain
        outputs.append(last)
    np.testing.assert_array_equal(*outputs)


@pytest.mark.parametrize("size", [(1, 1), (9, 1), (1, 9), (3, 2), (64, 48)])
def test_filter_accepts_any_size_and_hole_sequence(pipeline, size):
    sensor, rng = SENSOR.resized(*size), np.random.default_rng(0)
    rig = Rig(sensor, sensor.resized(2 * size[0], 2 * size[1]), Pose())
    for index, hole in enumerate([2, np.nan, np.inf, -np.inf, 0, np.nan, 2, 2]):
        is_hole = rng.random(size[::-1]) < (0.3, 1)[index % 2]
        depth = np.where(is_hole, hole, add_noise(np.full(size[::-1], 2), index))
        pose = Pose(translation=(0.1 * index, 0, 0)) if index > 4 else None
        result = pipeline.process(depth, None, rig, stamp=index * PERIOD_S, pose=pose)
        assert not (np.abs(result.depth - 2) > 0.06).any()
        assert len(result.obstacles()) <= np.count_nonzero(np.isfinite(depth) & (depth > 0))


def filter_wall_with_dropouts(pipeline, dropout_rate, black_mask, frame_count):
    """Yield the filtered frames of a wall, in front of which `black_mask` is in the last ten."""
    rng = np.random.default_rng(0)
    for index in range(frame_count):
        depth = add_noise(np.full(black_mask.shape, 3.0), index, 0.006)
        depth[rng.random(depth.shape) < dropout_rate] = np.nan
        depth[black_mask & (index >= frame_count - 10)] = np.nan
        yield pipeline.sense(depth, ALIGNED, stamp=index * PERIOD_S).frame.filtered


@pytest.mark.parametrize("frame_count", [14, 50])
@pytest.mark.parametrize("dropout_rate", [0.03, 0.15, 0.4])
@pytest.mark.parametrize(("dx", "dy", "width"), [(1, 0, 1), (1, 0, 4), (0, 1, 2), (1, 1, 3)])
def test_arriving_black_pole_is_not_held_as_wall(
    pipeline, dx, dy, width, dropout_rate, frame_count
):
    rows, columns = np.indices(SENSOR.size[::-1])
    pole = (dx * (columns - 32) + dy * (rows - 24)) // width == 0
    for filtered in list(filter_wall_with_dropouts(pipeline, dropout_rate, pole, frame_count))[
        -10:
    ]:
        assert filtered.unknown[pole].mean() > 1 - dropout_rate / 4


@pytest.mark.parametrize("dropout_rate", [0.15, 0.4])
def test_random_dropouts_are_held(pipeline, dropout_rate):
    no_pole = np.zeros(SENSOR.size[::-1], bool)
    *_, filtered = filter_wall_with_dropouts(pipeline, dropout_rate, no_pole, 20)
    assert filtered.valid.mean() > 0.99
