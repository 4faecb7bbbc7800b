"""`evaluate` scores what the node publishes, from any source."""

import cv2
import numpy as np
import pytest
from recordings import (
    START_NS,
    camera_records,
    make_camera_info,
    make_image,
    run_convert,
    run_evaluate,
    write_bag,
)
from scenes import add_noise, downsample_area, make_box_scene, make_card_frame

from dmsr_ros import Upsampler, files
from dmsr_ros.cli import main
from dmsr_ros.evaluation import scoring
from dmsr_ros.geometry.calibration import write_rig
from dmsr_ros.geometry.camera import Camera
from dmsr_ros.geometry.depth_metrics import compute_depth_errors
from dmsr_ros.geometry.rig import Pose, Rig
from dmsr_ros.transport.images import decode_depth

COLOUR = Camera(192, 144, 170, 170, 95, 72, (0.08, -0.1, 0, 0, 0))
RIG = Rig(Camera(96, 80, 70, 70, 48, 39, (-0.1, 0, 0, 0)), COLOUR, Pose(translation=(0.06, 0, 0)))
RAW, RGB, TRUTH = make_card_frame(RIG)


@pytest.mark.parametrize(
    ("model", "options"), [("realtime", "max_depth:=9"), ("patch", "output_width:=96")]
)
def test_the_scored_image_is_the_one_that_convert_writes(tmp_path, monkeypatch, model, options):
    write_rig(tmp_path / "rig", RIG)
    source = write_bag(
        tmp_path / "in",
        [
            ("/tof/image", START_NS, make_image(RAW, "16UC1", START_NS, "tof")),
            ("/cam/image", START_NS, make_image(RGB, "rgb8", START_NS, "cam")),
            ("/cam/camera_info", START_NS, make_camera_info(COLOUR, START_NS, "cam")),
            ("/ground_truth", START_NS, make_image(TRUTH, "32FC1", START_NS, "cam")),
        ],
    )
    scored, options = [], ("--calibration", tmp_path / "rig", "--model", model, "-p", options)
    monkeypatch.setattr(
        scoring,
        "compute_depth_errors",
        lambda *images: scored.append(images[0]) or compute_depth_errors(*images),
    )
    assert run_evaluate(source, *options)["models"][model]["mad"] < 3
    written = decode_depth(run_convert(source, *options)["/upsampled/image"][0][1])
    np.testing.assert_allclose(scored, [written], rtol=1e-5)


@pytest.mark.parametrize("model", ["realtime", "patch", "bicubic"])
def test_an_aligned_directory_gives_upsamplers_figures(tmp_path, model):
    truth, rgb = make_box_scene()
    coarse = add_noise(downsample_area(truth, 4))
    coarse[5:9, 5:9] = np.nan
    for name, depth in (("depth", truth), ("tof_x4", coarse)):
        files.write_depth(tmp_path / f"set/{name}/a.npy", depth)
    files.write_png(tmp_path / "set/rgb/a.png", rgb)
    every_pixel = "-p", "min_output_confidence:=0"
    row = run_evaluate(tmp_path / "set", "--models", model, *every_pixel)["models"][model]
    expected = compute_depth_errors(Upsampler(model)(coarse, rgb), coarse, truth)
    assert {key: row[key] for key in expected} == pytest.approx(expected, abs=1e-3)


def test_a_tum_style_directory_pairs_by_stamp_and_has_5000_units_a_metre(tmp_path):
    for seed in range(3):
        truth, rgb = make_box_scene(seed=seed)
        stamp = 1305031229.95 + 0.05 * seed
        for directory, units, offset_s in (("tum", 5000, -0.012), ("plain", 1000, 0)):
            millimetres = np.rint(1000 * truth).astype(np.uint16)
            files.write_png(
                tmp_path / f"{directory}/depth/{stamp:.6f}.png", millimetres * (units // 1000)
            )
            files.write_png(tmp_path / f"{directory}/rgb/{stamp + offset_s:.6f}.png", rgb)
    files.write_png(tmp_path / "tum/depth/1305031231.000000.png", millimetres)
    tum, plain = (run_evaluate(tmp_path / name, "--models", "patch") for name in ("tum", "plain"))
    assert (tum["scored"], tum["drops"]) == (3, {"no_colour": 1})
    assert "5000" in tum["method"]
    assert tum["models"]["patch"]["rmse"] == pytest.approx(plain["models"]["patch"]["rmse"], 1e-3)
    assert tum["calibration_check"]["verdict"] == "aligned"


def test_a_frame_without_depth_is_counted_and_the_others_are_scored(tmp_path):
    records = camera_records(3, 240, 320)
    records[2][2].data[:] = 0
    case = run_evaluate(write_bag(tmp_path / "in", records), "--models", "nearest")
    assert (case["scored"], case["drops"]) == (2, {"not_scored": 1})


@pytest.mark.parametrize("names", [("depth/0.png", "rgb/0.png"), ("depth.png", "rgb.png")])
def test_a_directory_with_calibration_beside_the_images_is_a_rigs_recording(tmp_path, names):
    write_rig(directory := tmp_path / "set", RIG)
    files.write_png(directory / names[0], RAW)
    files.write_png(directory / names[1], cv2.GaussianBlur(RGB, (3, 3), 0))
    case = run_evaluate(directory, "--models", "patch", "--ratio", "2")
    assert "no ground truth" in case["method"]
    assert case["calibration_check"]["verdict"] == "aligned"
    assert case["models"]["patch"]["mad"] < 3
    assert case["models"]["patch"]["coverage"] > 90


def test_a_bag_without_a_colour_camera_is_judged_too(tmp_path):
    records = [record for record in camera_records(2, 240, 320) if "/tof/" in record[0]]
    case = run_evaluate(write_bag(tmp_path / "in", records), "--models", "patch", "--ratio", "2")
    assert (case["scored"], case["drops"], case["pairs"]) == (2, {}, 0)
    assert "no colour camera" in case["calibration_check"]["text"]
    assert case["comparison"]["coverage"]["standing"] == "better"


def test_benchmark_names_skipped_sizes_and_creates_the_json_directory(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("dmsr_ros.evaluation.benchmark.run_benchmark", lambda *_, **__: iter(()))
    path = tmp_path / "new" / "timings.json"
    assert main(["benchmark", "--models", "patch", "--sizes", "64x48", "--json", str(path)]) == 0
    assert "64x48 is skipped: too slow or too large" in capsys.readouterr().out
    assert path.read_text() == "[]"
