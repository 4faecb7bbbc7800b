"""The report's measures find injected faults, and its sentences follow from its figures."""

import numpy as np
import pytest
from recordings import run_dmsr, run_evaluate
from scenes import (
    CARD_DEPTH_M,
    WALL_DEPTH_M,
    add_noise,
    downsample_area,
    make_card_frame,
    trace_card,
)

from dmsr_ros import files
from dmsr_ros.evaluation import metrics as measures
from dmsr_ros.evaluation.advice import build_summary, compare_methods
from dmsr_ros.evaluation.inputs import WARM_UP_LENGTH, plan_runs
from dmsr_ros.evaluation.observation import Observation
from dmsr_ros.evaluation.scenes import make_typical_rig
from dmsr_ros.evaluation.sensor_filter import FILTERED, Output, compute_cloud, filter_sensor_depth

RIG = make_typical_rig((80, 60), (160, 120))
_, RGB, TRUTH = make_card_frame(RIG)
MIXED = trace_card(RIG.depth, RIG.depth_to_rgb, samples=3)
EXACT = Output(TRUTH, compute_cloud(TRUTH, RIG.rgb, np.eye(4)))


def make_observation(seed=0, sensor=MIXED, **outputs):
    sensor = add_noise(sensor, seed)
    outputs = {FILTERED: filter_sensor_depth(sensor, RIG), "exact": EXACT} | outputs
    return Observation("card", sensor, RIG, RGB, outputs, TRUTH)


def test_the_filter_takes_out_noise_and_flying_pixels():
    def is_flying(z):
        return (z > 1.05 * CARD_DEPTH_M) & (z < 0.95 * WALL_DEPTH_M)

    depth, points = make_observation().outputs[FILTERED]
    assert is_flying(MIXED).any()
    assert not is_flying(points[:, 2]).any()
    assert len(points) > 0.95 * MIXED.size
    assert np.isfinite(depth).mean() > 0.85
    assert np.nanmedian(np.abs(depth / TRUTH - 1)) < 0.001  # the sensor's is 0.0027


def test_each_injected_fault_shows_in_its_own_measure():
    flying = TRUTH.copy()
    flying[:12, :16] = 1.5
    with_small_object = MIXED.copy()
    with_small_object[50:54, 10:14] = 2
    frame = make_observation(
        sensor=with_small_object,
        flying=Output(flying, np.vstack([EXACT.obstacles, [[0.5, 0, 1.5], [-0.5, 0, 1.5]]])),
        rough=EXACT._replace(
            depth=TRUTH + np.float32(0.004) * (-1) ** np.indices(TRUTH.shape).sum(0)
        ),
        holed=EXACT._replace(depth=np.where(np.arange(160) < 40, np.nan, TRUTH)),
    )
    results = measures.measure_obstacles(frame) | measures.measure_images(frame)
    results |= measures.measure_errors(frame)
    cells = results["hanging_cells"]
    assert (cells["exact"], cells["flying"]) == pytest.approx((0, 2), abs=0.2)
    assert results["hanging_pixels"]["exact"] == 0
    assert results["hanging_pixels"]["flying"] == pytest.approx(1, abs=0.1)
    assert results["things_lost"]["exact"] > results["things_lost"][FILTERED]
    assert results["roughness"]["exact"] < 0.01
    assert results["roughness"]["rough"] == pytest.approx(4, abs=0.2)
    assert (results["coverage"]["exact"], results["coverage"]["holed"]) == (100, 75)
    assert results["wrong"]["exact"] == 0
    assert results["wrong"]["holed"] == pytest.approx(25, abs=2)


def test_flicker_is_measured_only_while_still_and_motion_is_taken_out():
    dropout = EXACT._replace(depth=np.where(np.arange(160) < 16, np.nan, TRUTH))
    before = make_observation(dropout=EXACT)
    still = measures.measure_changes(before, make_observation(1, dropout=dropout), None)
    assert (still["flicker"]["exact"], still["flicker"]["dropout"]) == (0, 10)

    nearer = EXACT._replace(depth=TRUTH - np.float32(0.1))
    after, forward = make_observation(1, MIXED - 0.1, exact=nearer, dropout=EXACT), np.eye(4)
    assert not measures.measure_changes(before, after, None)
    forward[2, 3] = -0.1
    ((key, changes),) = measures.measure_changes(before, after, forward).items()
    assert key == "disagreement"
    assert (changes["exact"], changes["dropout"]) == pytest.approx((0, 100), abs=0.1)


@pytest.mark.parametrize(
    ("key", "values", "standing"),
    [
        ("hanging_cells", [5, 6, 5], "better"),
        ("hanging_cells", [15, 16, 15], "worse"),
        ("hanging_cells", [9.4, 9.4, 9.4], "same"),
        ("hanging_cells", [0, 30, 10], "same"),
        ("coverage", [15, 16, 15], "better"),
    ],
)
def test_only_a_clear_difference_is_a_verdict(key, values, standing):
    frames = [{key: {"model": value, FILTERED: 10}} for value in values]
    assert compare_methods(frames, "model")[key]["standing"] == standing


@pytest.mark.parametrize(
    ("total", "max_scored"), [(10, 1), (7, 150), (41, 40), (3000, 150), (500, 25)]
)
def test_every_scored_frame_follows_those_before_it(total, max_scored):
    plan = plan_runs(total, max_scored)
    scored = [index for index, is_scored in plan.items() if is_scored]
    assert len(scored) == min(total, max_scored)
    assert set(plan) <= set(range(total))
    assert all(set(range(max(i - WARM_UP_LENGTH, 0), i)) <= plan.keys() for i in scored)


def test_a_directory_with_a_frame_table_is_a_recording_with_poses(tmp_path, capsys):
    directory, rows = tmp_path / "phone", ["name,seconds,focal,cx,cy,x,y,z,qx,qy,qz,qw"]
    for index, name in enumerate("cab"):
        files.write_depth(directory / f"tof/{name}.png", downsample_area(TRUTH, 2) - 0.1 * index)
        files.write_png(directory / f"rgb/{name}.png", RGB)
        rows.append(f"{name},{index},128,79.5,59.5,0,0,{index / 10},0,0,0,1")
    (directory / "frames.csv").write_text("\n".join(rows))
    case = run_evaluate(directory, "--models", "nearest")
    assert [frame["name"] for frame in case["frames"]] == list("cab")
    assert (case["rate_hz"], case["output_size"], case["has_truth"]) == (1, [160, 120], False)
    assert case["comparison"]["disagreement"]["means"]["nearest"] < 1
    assert "PSNR" not in (tmp_path / "report/index.html").read_text()

    for broken, cause in (
        (rows[:-1], "no row named b"),
        ([*rows[:-1], "b,soon"], "must be a plain number"),
    ):
        (directory / "frames.csv").write_text("\n".join(broken))
        assert run_dmsr("evaluate", directory) == 1
        assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("false_cells", "lost", "calibration", "expected"),
    [
        (1, 10, "aligned", ["Brake on upsampled/obstacles", "Use the dense image"]),
        (1, 20, "aligned", ["Inspect upsampled/obstacles", "loses more"]),
        (10, 10, "misaligned", ["not clearly better", "Do not rely on the dense image"]),
    ],
)
def test_advice_follows_the_metrics_and_the_calibration(false_cells, lost, calibration, expected):
    values = {"hanging_cells": false_cells, "things_lost": lost, "roughness": 1}
    frames = [{key: {"model": value, FILTERED: 10} for key, value in values.items()}]
    summary = build_summary(
        {
            "models": {"model": {"ms": 10, "backend": "cpu"}},
            "comparison": compare_methods(frames, "model"),
            "calibration_check": {"verdict": calibration, "text": ""},
            "colour_check": {"with": 2.0, "without": 3.0, "standing": "better"},
            "is_recording": True,
            "drops": {},
            "scored": 1,
        }
        | dict.fromkeys(("follows_papers", "has_truth", "blind_frames", "rate_hz"), 0)
    )
    assert all(text in summary["Verdict"] for text in expected)
    assert summary["Colour camera"].startswith("It helps: 2.0% of the pixels")
    assert ("calibration" in summary["Fix first"]) == (calibration == "misaligned")
