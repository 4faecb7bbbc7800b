import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
from conftest import ROOT
from recordings import camera_records, compute_expected_depth, write_bag
from scenes import (
    add_noise,
    assert_card_recovered,
    downsample_area,
    make_box_scene,
    make_card_frame,
    make_side_by_side_rig,
)

from dmsr_ros import files
from dmsr_ros.cli import main
from dmsr_ros.geometry.calibration import write_rig
from dmsr_ros.geometry.depth_metrics import compute_depth_errors, compute_image_quality
from dmsr_ros.geometry.rig import make_aligned_rig
from dmsr_ros.settings import Settings


@pytest.fixture(autouse=True)
def write_frames(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed in range(3):
        truth, rgb = make_box_scene(seed=seed)
        files.write_depth(tmp_path / f"set/depth/{seed}.png", truth)
        files.write_depth(tmp_path / f"set/tof_x4/{seed}.png", add_noise(downsample_area(truth, 4)))
        files.write_png(tmp_path / f"set/rgb/{seed}.png", rgb)


def run_command(line):
    return main(line.split())


def test_upsample_file_in_either_unit(tmp_path):
    coarse = files.read_depth(tmp_path / "set/tof_x4/0.png")
    np.save("low.npy", coarse)
    assert run_command("upsample set/tof_x4/0.png set/rgb/0.png out.npy") == 0
    assert run_command("upsample low.npy set/rgb/0.png out.png") == 0
    expected = compute_expected_depth(
        coarse, make_box_scene()[1], make_aligned_rig(coarse, make_box_scene()[1])
    )
    np.testing.assert_allclose(np.load("out.npy"), expected, rtol=1e-3)
    np.testing.assert_allclose(
        cv2.imread("out.png", cv2.IMREAD_UNCHANGED), 1000 * np.nan_to_num(expected), atol=2
    )


def test_bad_file_does_not_stop_batch(tmp_path, caplog):
    (tmp_path / "set/tof_x4/1.png").write_bytes(b"")
    (tmp_path / "set/tof_x4/._0.png").write_bytes(b"")
    assert run_command("upsample set/tof_x4 set/rgb out") == 1
    assert "1.png is not a readable image" in caplog.text
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["0.png", "2.png"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("upsample set/tof_x4 set/rgb set/tof_x4 --overwrite", "is an input"),
        ("upsample set/tof_x4 set/rgb set/depth", "--overwrite"),
        ("upsample set/rgb/0.png set/rgb/0.png o.png", "one channel"),
        ("upsample missing.png set/rgb/0.png o.png", "does not exist"),
        ("upsample set/tof_x4/0.png set/rgb/0.png o.jpg", ".png"),
        ("upsample set/tof_x4/0.png set/rgb/0.png o.png --cloud c.ply", "--calibration"),
        (
            "upsample set/tof_x4/0.png set/rgb/0.png o.png -p depth_scal:=1",
            "did you mean depth_scale",
        ),
        ("upsample set/tof_x4/0.png set/rgb/0.png o.png -p cloud_stride:=0", "from 1 to 64"),
        ("upsample set/tof_x4/0.png set/rgb/0.png o.png -p temporal:=[", "true or false"),
        ("evaluate set/rgb", "no bag"),
        ("build-engine --model patch", "no network"),
    ],
)
def test_invalid_input_names_cause_and_changes_nothing(tmp_path, capsys, line, cause):
    def snapshot_files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    before = snapshot_files()
    assert run_command(line) == 1
    assert cause in capsys.readouterr().err
    assert snapshot_files() == before


@pytest.mark.parametrize("roll", [0, 90])
def test_upsample_with_calibration_directory(tmp_path, roll):
    rig = make_side_by_side_rig(roll)
    raw, rgb, truth = make_card_frame(rig)
    write_rig(tmp_path / "rig", rig)
    cv2.imwrite("raw.png", raw)
    files.write_png(tmp_path / "rgb.png", rgb)
    assert run_command("upsample raw.png rgb.png out.npy --calibration rig --cloud c.ply") == 0
    depth = np.load("out.npy")
    assert_card_recovered(depth, truth)
    header, _, body = (tmp_path / "c.ply").read_bytes().partition(b"end_header\n")
    points = np.frombuffer(body, [("xyz", "<f4", 3), ("rgb", "u1", 3)])
    assert f"element vertex {len(points)}".encode() in header
    np.testing.assert_array_equal(points["xyz"][:, 2], depth[np.isfinite(depth)])
    np.testing.assert_array_equal(points["rgb"], rgb[np.isfinite(depth)])


def test_evaluate_directory(tmp_path):
    assert run_command("evaluate set --ratio 4 8 --models realtime bicubic --report report") == 0
    recorded, downsampled = json.loads((tmp_path / "report/metrics.json").read_text())["cases"]
    assert "tof_x4" in recorded["method"]
    assert "shrunk x8" in downsampled["method"]
    # Only the papers' protocol keeps the pixels that the node drops.
    assert (recorded["min_output_confidence"], downsampled["min_output_confidence"]) == (
        Settings.min_output_confidence,
        0,
    )
    assert recorded["comparison"]["wrong"]["standing"] == "better"
    assert "Wrong or missing pixels: from" in recorded["summary"]["Better"]
    assert not downsampled["comparison"]
    ours, bicubic = recorded["models"].values()
    assert all(ours[key] < bicubic[key] for key in ("rmse", "mad", "ghosts"))
    assert all(ours[key] > bicubic[key] for key in ("psnr", "ssim", "vif"))
    (tmp_path / "report/index.html").write_text("my own page")
    assert run_command("evaluate set --report report") == 1


def test_metrics_on_known_errors():
    truth = np.tile(np.float32([1] * 22 + [2] * 22), (44, 1))
    output = truth + np.float32(0.01)
    assert compute_depth_errors(output, truth, truth) == pytest.approx(
        {"rmse": 1, "rmse_levels": 2.55, "mad": 1, "ghosts": 0, "coverage": 100}, rel=1e-4
    )
    assert compute_image_quality(output, truth, (0, 2.55)) == pytest.approx(
        {"psnr": 20 * np.log10(255), "ssim": 1, "vif": 1, "entropy": 1}, rel=1e-3
    )
    output[:, 22], output[:, 10] = 1.5, np.nan
    errors = compute_depth_errors(output, truth, truth)
    assert (errors["ghosts"], errors["coverage"]) == pytest.approx((1000 / 31, 100 * 31 / 32))


def test_demo_runs_without_ros(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "rclpy", None)
    assert run_command("demo --seconds 0.1") == 0
    output = capsys.readouterr().out
    assert all(words in output for words in ("without the node", "simulated", "filtered sensor"))
    assert files.read_rgb(tmp_path / "demo.png").shape[1] == 3 * 640


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_help_and_version_import_no_heavy_library(flag):
    command = [sys.executable, "-X", "importtime", "-m", "dmsr_ros", flag]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    log = subprocess.run(
        command, env=environment, capture_output=True, text=True, check=True
    ).stderr
    assert "argparse" in log.split()
    assert not {"numpy", "cv2", "numba", "torch"} & set(log.split())


def test_benchmark_reports_every_stage(tmp_path, capsys):
    line = f"benchmark --models realtime --backends cpu --sizes 64x48 --json {tmp_path}/t.json"
    assert main([*line.split(), "--seconds", "0", "--aligned"]) == 0
    assert "64x48 beside" in capsys.readouterr().out
    rows = json.loads((tmp_path / "t.json").read_text())
    assert [row["registered"] for row in rows] == [True, False]
    stages = ["decode", "clean", "steady", "register", "prepare", "network", "guard"]
    stages += ["obstacles", "cloud", "publish", "other", "total", "host"]
    assert all(list(row["median_ms"]) == list(row["p99_ms"]) == stages for row in rows)
    assert all(0 < row["median_ms"]["host"] < row["median_ms"]["total"] for row in rows)
    assert main(line.split()) == 1


def test_openvino_is_imported_without_its_telemetry():
    program = (
        "import sys, dmsr_ros; dmsr_ros.Upsampler(backend='cpu');"
        "assert not [name for name in sys.modules if name.startswith('openvino_telemetry')]"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_version_matches_package_manifest(capsys):
    with pytest.raises(SystemExit, match="0"):
        run_command("--version")
    version = ElementTree.parse(ROOT / "package.xml").findtext("version")
    assert capsys.readouterr().out == f"dmsr {version}\n"


def test_upsample_reports_its_outputs(capsys):
    assert run_command("upsample set/tof_x4/0.png set/rgb/0.png o.png --model nearest") == 0
    assert run_command("upsample set/tof_x4 set/rgb dense --model nearest") == 0
    single, batch = capsys.readouterr().out.splitlines()
    assert single.startswith("wrote o.png")
    assert batch.startswith("wrote 3 frames to dense")


@pytest.mark.parametrize(
    ("depth_size", "status"),
    [((51, 42), 1), ((24, 32), 1), ((32, 32), 1), ((32, 24), 0), ((18, 14), 0), ((43, 32), 0)],
)
def test_uncalibrated_images_need_equal_aspect_ratios(capsys, depth_size, status):
    files.write_depth("resized.png", cv2.resize(make_box_scene()[0], depth_size))
    assert run_command("upsample resized.png set/rgb/0.png o.png --model nearest") == status
    assert ("--calibration" in capsys.readouterr().err) == bool(status)
    assert Path("o.png").exists() != bool(status)


def test_compilation_is_reported_and_interruptible(tmp_path):
    write_bag(tmp_path / "in", camera_records(2))
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", "dmsr_ros", "convert", "in", "out"]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        assert any("compiling" in line for line in process.stderr)
        process.terminate()
        assert process.wait(10) == 130
    assert not list(tmp_path.glob("out*"))
