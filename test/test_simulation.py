import numpy as np
import pytest

from dmsr_ros.geometry.camera import Camera
from dmsr_ros.geometry.depth_frame import DepthFrame
from dmsr_ros.geometry.rig import Pose, Rig
from dmsr_ros.pipeline.registration import register_guide
from dmsr_ros.pipeline.views import compute_views
from dmsr_ros.simulation import renderer
from dmsr_ros.simulation.assets import PROCEDURAL_COUNT, load_assets
from dmsr_ros.simulation.cameras import make_pose, render_scene, render_tof_frame
from dmsr_ros.simulation.scenes import generate_room, generate_scenes, make_primitives
from dmsr_ros.utils.errors import InputError

CAMERA = Camera(41, 41, 60, 60, 20, 20)
SENSOR_MODELS = ["phase", "linear", "smoothing", "ideal"]


@pytest.fixture(scope="module")
def sensors():
    pytest.importorskip("torch").manual_seed(0)
    from dmsr_ros.simulation import sensors

    return sensors


@pytest.mark.parametrize(
    ("kind", "area"), [(renderer.BOX, 625), (renderer.SPHERE, 323), (renderer.CYLINDER, 491)]
)
def test_primitive_has_its_analytic_depth_and_silhouette(kind, area):
    material, centre = np.zeros((1, renderer.PRIMITIVE_COLUMNS), np.float32), np.array([0, 0, 3])
    scene = make_primitives(material, kind, centre, np.eye(3), np.full((1, 3), 0.5))
    depth, _, index = render_scene(scene, CAMERA, np.eye(4))
    assert depth[20, 20] == pytest.approx(2.5)
    assert (index == 0).sum() == pytest.approx(area, rel=0.16)
    assert (depth[0, 0], index[0, 0]) == (0, -1)


def test_tof_frame_measures_the_floor_without_bias():
    room, pose = generate_room(np.random.default_rng(0), object_count=0), make_pose(1, 0.9)
    errors = render_tof_frame(room, CAMERA, pose).depth / render_scene(room, CAMERA, pose)[0] - 1
    assert np.abs(errors[2:-2, 2:-2]).max() < 0.003  # the blur is one-sided at the border


def test_assets_are_read_from_a_directory_and_an_unusable_one_is_refused(tmp_path):
    from dmsr_ros.files import write_png

    with pytest.raises(InputError, match=r"no \*\.jpg"):
        load_assets(tmp_path)
    write_png(tmp_path / "strip.png", np.full((96, 32, 3), 255, np.uint8))
    assert len(load_assets(tmp_path).masks) == PROCEDURAL_COUNT + 3
    (tmp_path / "empty.jpg").touch()
    with pytest.raises(InputError, match=r"empty\.jpg"):
        load_assets(tmp_path)


@pytest.mark.parametrize("name", SENSOR_MODELS)
def test_sensor_measures_a_wall_without_bias(sensors, name):
    import torch

    wall, draw = torch.full((64, 1, 32, 32), 2.0), sensors.ParameterSampler(64, "cpu")
    measurement = getattr(sensors, f"simulate_{name}_sensor")(wall, wall / 4, (8, 8), draw)
    depth = sensors.add_depth_faults(measurement, draw).depth
    assert (depth > 0).float().mean() > 0.9
    assert depth[depth > 0].median() == pytest.approx(2, rel=0.001)


def test_multipath_lengthens_a_corner_and_leaves_a_plane(sensors):
    import torch

    x = torch.linspace(-1, 1, 128).expand(64, 1, 128, 128)
    depth, errors = torch.stack([1 / (1 + 0.3 * x.abs()), 1 / (1 + 0.3 * x)]), []
    for each in depth:
        draw = sensors.ParameterSampler(64, "cpu")
        clean = sensors.simulate_phase_sensor(each, torch.ones_like(x), (32, 32), draw).clean
        errors.append((clean / sensors.shrink_images(each, (32, 32)) - 1)[..., 16, 16].max())
    assert errors[0] > 0.005 > errors[1]


def test_temporal_averaging_removes_noise_and_keeps_holes(sensors):
    import torch

    clean = torch.ones(64, 1, 8, 8)
    depth = (clean + 0.01 * torch.randn_like(clean)) * (torch.rand_like(clean) > 0.1)
    measurement = sensors.Measurement(clean, depth, 0 * clean)
    averaged = sensors.average_over_time(measurement, sensors.ParameterSampler(64, "cpu"))
    assert torch.equal(averaged > 0, depth > 0)
    assert averaged[depth > 0].std() < 0.009


def test_training_guide_matches_the_pipelines_registration(sensors):
    import torch

    from dmsr_ros.training import data

    parallax, side, depth = 7.0, 96, torch.ones(1, 1, 24, 24)
    depth[..., 5:15, 8:14] = 0.4
    ramp = torch.arange(side + 2.0 * data.COLOUR_MARGIN).expand(1, 3, 144, 144) + 50
    crops = data._Crops(
        torch.ones(1, 1, side, side), None, None, ramp, torch.tensor([parallax, 0]).view(1, 2, 1, 1)
    )
    draw = sensors.ParameterSampler(1, "cpu")
    draw.uniform = lambda low=0, high=1: torch.full((1, 1, 1, 1), (low + high) / 2)
    simulated = data._register_guide(crops, depth, draw, data.Domain.RIG)[0, 0].numpy()

    colour = Camera(144, 144, 400, 400, 71.5 - parallax / data.CENTRED_DEPTH, 71.5)
    rig = Rig(
        Camera(24, 24, 100, 100, 11.5, 11.5), colour, Pose(translation=(parallax / 400, 0, 0))
    )
    views, rgb = compute_views(rig, 0), ramp[0].permute(1, 2, 0).byte().contiguous().numpy()
    expected = register_guide(DepthFrame(depth[0, 0].numpy()), rgb, views, views.pose)[..., 0]
    assert 0.005 < np.mean(expected == 0) < 0.5
    assert np.mean(np.abs(simulated - expected) < 1) > 0.97
    assert np.mean(simulated[expected == 0] == 0) > 0.7


def test_resized_view_shows_the_same_scene_and_parallax_moves_it_by_inverse_depth(sensors):
    scenes = generate_scenes(np.random.default_rng(0), 4, 32)
    scenes.primitives[:, renderer.VELOCITY :][:, :3] = 0
    render = sensors.SceneRenderer(load_assets(), "cpu").render
    depth = render(scenes)[:, 0].numpy()
    finer = render(scenes.resize_view(3 * 40, margin=4))[:, 0, 13:-12:3, 13:-12:3].numpy()
    assert np.mean(np.abs(finer - depth) < 1e-3) > 0.99
    for index, z in enumerate(depth[:, 16, 16]):
        moved = scenes.move_view(np.full((4, 2), (3 * z, 0)), np.full((4, 2), (0, 2)))
        assert render(moved)[index, 0, 18, 19] == pytest.approx(z, rel=1e-3)
