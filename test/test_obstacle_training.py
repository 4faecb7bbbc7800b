"""The obstacle network's training data, and the torch twin of its runtime."""

from argparse import Namespace

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from dmsr_ros.pipeline import point_classification as runtime  # noqa: E402
from dmsr_ros.simulation import renderer as table  # noqa: E402
from dmsr_ros.simulation.assets import load_assets  # noqa: E402
from dmsr_ros.simulation.scenes import Scenes, generate_scenes, make_primitives  # noqa: E402
from dmsr_ros.simulation.sensors import SceneRenderer  # noqa: E402
from dmsr_ros.training import obstacle_data, pool  # noqa: E402
from dmsr_ros.training.obstacle_network import ObstacleNetwork, label_points  # noqa: E402
from dmsr_ros.training.obstacles import train_obstacle_network  # noqa: E402


@pytest.fixture(scope="module")
def renderer():
    return SceneRenderer(load_assets(), "cpu")


@pytest.fixture(scope="module")
def sequences(renderer):
    """A batch, and the arguments with which the runtime encoded each of its frames."""
    frames = []

    def record_frame(*arguments):
        frames.append(arguments)
        return runtime.compute_features(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(obstacle_data, "compute_features", record_frame)
        return obstacle_data.SequenceGenerator(renderer).generate_batch(3, [5]), frames


def test_targets_lie_on_surfaces_more_often_than_measurements(sequences):
    batch, _ = sequences
    target, measured = (
        label_points(batch, batch[name], 0.03)[0][batch["mask"]].mean()
        for name in ("target", "measured")
    )
    assert target > 0.95 > measured > 0.4


def test_runtime_matches_the_torch_network(sequences):
    (batch, frames), network = sequences, ObstacleNetwork()
    network.import_layers(runtime.load_layers())
    for name, layer in network.export_layers().items():
        np.testing.assert_array_equal(layer, runtime.load_layers()[name])
    with torch.no_grad():
        expected = network(batch)
    for index, arguments in enumerate(frames):
        sequence, t = divmod(index, obstacle_data.SEQUENCE_LENGTH)
        if t == 0:
            history = runtime.NO_EVIDENCE
        valid = sequence, t, np.s_[: len(arguments[1])]
        has_moved = bool(batch["has_moved"][sequence, t])
        points = runtime.classify_points(*arguments, history, has_moved=has_moved)
        log_depth, confidence = np.log(points.depth[0]), points.confidence[0]
        # Training pools only the most uncertain points of a cluttered frame.
        assert np.percentile(np.abs(log_depth - expected.final[valid].numpy()), 70) < 2e-4
        probabilities = expected.logits[valid].sigmoid().numpy().T
        assert np.percentile(np.abs(points.confidence - probabilities[:2]), 70) < 2e-3
        history = runtime.Evidence(batch["next_indices"][valid].numpy(), log_depth, confidence)


@pytest.mark.parametrize("kind", [table.BOX, table.SPHERE, table.CYLINDER])
def test_distance_along_a_ray_is_zero_on_both_sides_of_a_solid(renderer, kind):
    view = generate_scenes(np.random.default_rng(0), 1, 64)
    view.cameras[0, [table.FIRST, table.END]] = 0, 2
    centres, axes = np.array([[0, 0, 1.0], [0, 0, 2.0]]), np.eye(3)[[0, 2, 1]]
    materials = np.zeros((2, table.PRIMITIVE_COLUMNS))
    solids = make_primitives(materials, kind, centres, axes, np.full((2, 3), 0.2))  # floor first
    scenes, depths = Scenes(solids.astype("f"), view.cameras, 64), torch.linspace(0.8, 2.4, 81)
    distances = renderer.measure_distances(scenes, torch.tensor([[[0, 0, 1.0]]]), depths)[0, 0]
    expected = (((depths - 2).abs() - 0.2).abs() / depths).clamp(max=0.06)
    is_defined = (depths - 2).abs() > 0.01  # an ellipsoid's centre has no gradient
    np.testing.assert_allclose(distances[is_defined], expected[is_defined], atol=1e-3)


def test_training_changes_the_weights_and_keeps_their_layout(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "INITIAL_CHUNK_COUNT", 1)
    start, output = tmp_path / "start.npz", tmp_path / "out.npz"
    np.savez(start, **runtime.load_layers())
    options = {"assets": None, "minutes": 0.002, "batch": 2, "learning_rate": 0.002, "seed": 0}
    train_obstacle_network(Namespace(out=output, init=start, **options))
    with np.load(output) as trained:
        for name, layer in runtime.load_layers().items():
            assert 0 < np.abs(trained[name] - layer).max() < 0.05
