import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from scenes import add_noise, downsample_area, make_box_scene

from dmsr_ros import Upsampler, files
from dmsr_ros.cli import main
from dmsr_ros.geometry.depth_frame import DepthFrame
from dmsr_ros.geometry.depth_metrics import compute_depth_errors
from dmsr_ros.inference.guided import GuidedMethod
from dmsr_ros.inference.inputs import build_network_inputs
from dmsr_ros.models import model_files
from dmsr_ros.utils.filesystem import get_resource_directory
from dmsr_ros.weights import read_weights

TRUTH, RGB = make_box_scene(seed=99)
OLD_WEIGHTS = Path(__file__).parent / "data" / "guided-0.3.0.onnx"
LOW = add_noise(downsample_area(TRUTH, 4))


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("frames")
    for seed in range(4):
        depth, rgb = make_box_scene(seed=seed)
        files.write_depth(directory / "depth" / f"{seed}.png", depth)
        files.write_png(directory / "rgb" / f"{seed}.png", rgb)
    return directory


def run_training(directory, out, options):
    if out.suffix == ".onnx":
        pytest.importorskip("torch")
    return main(
        [
            "train",
            str(directory),
            "--out",
            str(out),
            "--crop",
            "32",
            "--batch",
            "2",
            *options.split(),
        ]
    )


def compute_errors(model):
    return compute_depth_errors(Upsampler(model, "cpu")(LOW, RGB), LOW, TRUTH)


def test_training_learns_and_its_result_loads_as_a_model(directory, tmp_path, capsys):
    options = "--steps 150 --batch 4 --rooms 0 --processed 0"
    assert run_training(directory, tmp_path / "new.onnx", options) == 0
    assert "held out" in capsys.readouterr().out
    assert compute_errors(tmp_path / "new.onnx")["mad"] < 0.95 * compute_errors("bicubic")["mad"]
    assert run_training(directory, tmp_path / "new.onnx", "--steps 1") == 1


def test_an_interrupted_run_resumes_to_the_same_weights(directory, tmp_path, monkeypatch, capsys):
    assert run_training(directory, tmp_path / "straight.onnx", "--steps 8") == 0
    monkeypatch.setattr("dmsr_ros.training.loop.CHECKPOINT_INTERVAL_S", 0)
    with monkeypatch.context() as patch:

        def interrupt(*_):
            raise KeyboardInterrupt

        patch.setattr("dmsr_ros.training.loop.validate_network", interrupt)
        assert run_training(directory, tmp_path / "resumed.onnx", "--steps 8") == 130
    assert [path.name for path in tmp_path.glob("resumed*")] == ["resumed.onnx.checkpoint"]
    assert run_training(directory, tmp_path / "resumed.onnx", "--steps 9") == 1
    assert "with different steps" in capsys.readouterr().err
    other = shutil.copytree(directory, tmp_path / "other" / directory.name)
    files.write_png(other / "rgb" / "0.png", RGB)
    assert run_training(other, tmp_path / "resumed.onnx", "--steps 8") == 1
    assert "with different training data" in capsys.readouterr().err
    assert run_training(directory, tmp_path / "resumed.onnx", "--steps 8") == 0
    straight, resumed = (
        read_weights(tmp_path / f"{n}.onnx").parameters() for n in ("straight", "resumed")
    )
    for name, values in straight.items():
        np.testing.assert_allclose(resumed[name], values, atol=1e-6)


def test_fine_tuning_starts_from_shipped_weights(directory, tmp_path):
    assert (
        run_training(
            directory, tmp_path / "tuned.onnx", "--steps 2 --init realtime --learning-rate 1e-6"
        )
        == 0
    )
    assert compute_errors(tmp_path / "tuned.onnx")["mad"] == pytest.approx(
        compute_errors(get_resource_directory("weights") / "realtime.onnx")["mad"], rel=0.05
    )
    assert read_weights(tmp_path / "tuned.onnx").description["started_from"][0]["trained_on"]


def test_int8_calibration_keeps_the_function_and_rounds_the_weights(directory, tmp_path):
    assert run_training(directory, tmp_path / "float.onnx", "--steps 20") == 0
    options = f"--init {tmp_path}/float.onnx --eight-bits --steps 1 --learning-rate 1e-9"
    assert run_training(directory, tmp_path / "rounded.onnx", options) == 0
    before, after = (
        Upsampler(tmp_path / f"{n}.onnx", "cpu")(LOW, RGB) for n in ("float", "rounded")
    )
    assert np.median(np.abs(after / before - 1)) < 0.0005
    weights = read_weights(tmp_path / "rounded.onnx")
    assert weights.description["options"]["folded"]
    kernels = weights.parameters()
    for name in weights.description["ranges"]:
        levels = 63 * kernels[name] / np.abs(kernels[name]).max((1, 2, 3), keepdims=True)
        np.testing.assert_allclose(levels, levels.round(), atol=1e-3)


def test_quantization_penalizes_activations_that_overflow():
    torch = pytest.importorskip("torch")
    from dmsr_ros.training.quantization import simulate_quantization

    network = torch.nn.Sequential(torch.nn.Conv2d(1, 1, 1))
    values = torch.tensor([-3.0, 0.5, 4.0]).view(1, 1, 1, 3).requires_grad_()
    with simulate_quantization(network, {"0.weight": [-1, 1]}):
        (0 * network(values)).sum().backward()
    assert values.grad.sign().ravel().tolist() == [-1, 0, 1]


def test_minutes_limit_a_run(directory, tmp_path):
    assert run_training(directory, tmp_path / "a.onnx", "--minutes 0.0001 --steps 1000000") == 0
    assert read_weights(tmp_path / "a.onnx").description["steps_taken"] >= 1


@pytest.mark.parametrize(
    ("options", "absent"),
    [
        ("--without cce", "enhance"),
        ("--without dhlf", ".low."),
        ("--without chlf --width 64", "low_pass"),
    ],
)
def test_each_ablation_trains_and_exports(directory, tmp_path, options, absent):
    assert (
        run_training(directory, tmp_path / "a.onnx", f"--model idfe-paper --steps 1 {options}") == 0
    )
    whole = read_weights(get_resource_directory("weights") / "idfe-paper-x4.onnx").parameters()
    assert any(absent in name for name in whole)
    assert not any(absent in name for name in read_weights(tmp_path / "a.onnx").parameters())
    assert compute_errors(tmp_path / "a.onnx")["coverage"] == 100


def test_two_networks_make_a_cascade(directory, tmp_path):
    assert (
        run_training(
            directory,
            tmp_path / "c.onnx",
            "--model idfe-paper --ratio 16 --steps 1 --init idfe idfe",
        )
        == 0
    )
    assert read_weights(tmp_path / "c.onnx").description["architecture"] == "idfe-cascade"


def test_group_convolution_is_the_same_in_training():
    torch = pytest.importorskip("torch")
    from dmsr_ros.inference.networks.idfe import GroupConv

    torch.manual_seed(0)
    layer, features = GroupConv(32, 8), torch.randn(1, 32, 6, 6)
    torch.testing.assert_close(layer.train()(features), layer.eval()(features))


@pytest.mark.parametrize("model", ["patch", "patch-paper"])
def test_a_built_dictionary_loads_as_a_model(directory, tmp_path, model):
    assert (
        run_training(directory, tmp_path / "d.npz", f"--model {model} --steps 800 --crop 64") == 0
    )
    assert compute_errors(tmp_path / "d.npz")["mad"] < compute_errors("bicubic")["mad"]


@pytest.mark.parametrize(
    "path", sorted(get_resource_directory("weights").glob("*.onnx")), ids=lambda path: path.stem
)
def test_shipped_weights_record_their_provenance(path):
    description = read_weights(path).description
    assert description["command"].startswith("dmsr train")
    assert all(name.endswith("_train") for name in description["trained_on"])


@pytest.mark.parametrize("contents", [b"", b"PK\x03\x04 truncated", b"text"])
def test_a_damaged_checkpoint_is_reported_and_kept(directory, tmp_path, capsys, contents):
    (tmp_path / "a.onnx.checkpoint").write_bytes(contents)
    assert run_training(directory, tmp_path / "a.onnx", "--steps 1") == 1
    assert "a.onnx.checkpoint is damaged" in capsys.readouterr().err
    assert (tmp_path / "a.onnx.checkpoint").read_bytes() == contents


def test_weights_of_format_1_give_the_output_that_their_release_gave():
    stored = np.load(OLD_WEIGHTS.with_suffix(".npz"))
    frame = DepthFrame(stored["depth"], amplitude=np.ones_like(stored["depth"]))
    output = GuidedMethod([OLD_WEIGHTS], "cpu", 1).predict_depth(frame, stored["rgb"], None)
    np.testing.assert_allclose(output, stored["expected"], rtol=1e-4, atol=1e-4)


def test_fine_tuning_format_1_adds_amplitude_and_keeps_the_function(directory, tmp_path):
    options = f"--init {OLD_WEIGHTS} --teacher {OLD_WEIGHTS} --steps 1 --learning-rate 1e-9"
    assert run_training(directory, tmp_path / "a.onnx", options) == 0
    weights = read_weights(tmp_path / "a.onnx")
    assert (weights.description["format"], weights.inputs[-1]) == (2, "amplitude")
    before, after = (Upsampler(path, "cpu")(LOW, RGB) for path in (OLD_WEIGHTS, weights.path))
    assert np.mean(np.abs(after / before - 1) < 1e-4) > 0.999


def test_amplitude_input_ignores_the_unit_and_invalid_values():
    def encode(amplitude):
        frame = DepthFrame(LOW, amplitude=amplitude)
        return build_network_inputs(frame, RGB, ["amplitude"])["amplitude"]

    amplitude = np.random.default_rng(0).uniform(0.1, 1, LOW.shape).astype(np.float32)
    amplitude[0, :4] = np.nan, np.inf, -1, 0
    np.testing.assert_allclose(
        encode(1e4 * amplitude), encode(amplitude), atol=1e-5, equal_nan=False
    )
    assert encode(amplitude).mean() > 2
    assert not encode(None).any()
    assert not encode(np.zeros_like(amplitude)).any()


@pytest.mark.parametrize(
    ("model", "plain_file"), [("realtime", "realtime-plain.onnx"), ("accurate", "accurate.onnx")]
)
def test_method_names_the_file_that_it_selects_for_each_sensor(model, plain_file):
    method = GuidedMethod(model_files(model), "cpu", 1)
    for frame, expected in (
        (DepthFrame(LOW), plain_file),
        (DepthFrame(LOW, is_unregistered=True), "realtime.onnx"),
        (DepthFrame(cv2.GaussianBlur(downsample_area(TRUTH, 4), (0, 0), 1.5)), "realtime.onnx"),
    ):
        method.predict_depth(frame, RGB, None)
        assert method.weights_name == expected
