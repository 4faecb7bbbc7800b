import os
import shutil
import sqlite3
import subprocess
from contextlib import closing

import cv2
import numpy as np
import pytest
from recordings import (
    FORMATS,
    PERIOD_NS,
    START_NS,
    camera_records,
    compute_expected_depth,
    load_tum_records,
    make_camera_info,
    make_image,
    make_tf_message,
    read_bag,
    run_convert,
    run_dmsr,
    run_evaluate,
    write_bag,
)
from scenes import (
    assert_card_recovered,
    make_box_scene,
    make_card_frame,
    make_registered_rig,
    make_side_by_side_rig,
    trace_card,
)

from dmsr_ros.bags.reader import BagReader
from dmsr_ros.bags.writer import BagWriter
from dmsr_ros.cli.convert import OUTPUTS
from dmsr_ros.geometry.calibration import write_rig
from dmsr_ros.geometry.camera import Camera
from dmsr_ros.transport.images import decode_depth, decode_rgb
from dmsr_ros.transport.outputs import OUTPUT_TYPES
from dmsr_ros.transport.stamps import get_stamp_ns

RECORDS = camera_records()


@pytest.mark.parametrize(
    ("storage", "compression"),
    [
        *((storage, None) for storage in FORMATS),
        ("mcap", "STORAGE"),
        ("sqlite3", "FILE"),
        ("sqlite3", "MESSAGE"),
        ("ros1", "LZ4"),
    ],
)
def test_convert_keeps_the_original_and_adds_the_outputs(tmp_path, storage, compression):
    source = write_bag(tmp_path / "in", RECORDS, storage, compression)
    result = run_convert(source, "-p", "temporal:=false")  # every frame shows another scene
    for topic in ("/tof/image", "/cam/image"):
        expected = [
            (time, message.data.tobytes()) for name, time, message in RECORDS if name == topic
        ]
        assert [(time, message.data.tobytes()) for time, message in result[topic]] == expected
    for name in ("image", "image_raw", "camera_info", "points", "obstacles", "rgb"):
        assert [get_stamp_ns(m) for _, m in result[f"/upsampled/{name}"]] == [
            START_NS + i * PERIOD_NS for i in range(8)
        ]
    expected = compute_expected_depth(
        decode_depth(result["/tof/image"][3][1]), make_box_scene(seed=3)[1], make_registered_rig()
    )
    np.testing.assert_allclose(decode_depth(result["/upsampled/image"][3][1]), expected, rtol=1e-4)


def test_rectified_depth_colour_and_camera_info_share_one_pinhole(tmp_path):
    rig = make_side_by_side_rig()
    raw, rgb, _ = make_card_frame(rig)
    write_rig(tmp_path / "rig", rig)
    records = [
        ("/a", START_NS, make_image(raw, "16UC1", START_NS)),
        ("/b", START_NS, make_image(rgb, "rgb8", START_NS)),
    ]
    options = "--calibration", tmp_path / "rig", "-p", "rectify:=true", "-p", "output_width:=320"
    result = run_convert(write_bag(tmp_path / "in", records), *options)
    depth, colour, camera = (
        result[f"/upsampled/{n}"][0][1] for n in ("image", "rgb", "camera_info")
    )
    assert len({(m.width, m.height, str(m.header)) for m in (depth, colour, camera)}) == 1
    assert not camera.d.any()
    np.testing.assert_array_equal(camera.p.reshape(3, 4)[:, :3].ravel(), camera.k)
    on_card = trace_card(Camera.from_matrix((320, 240), camera.k)) < 1
    assert ((decode_depth(depth) < 1) != on_card).mean() < 0.005
    assert ((decode_rgb(colour)[..., 0] > 145) != on_card).mean() < 0.005


def test_convert_offers_every_output_of_the_node():
    assert {f"upsampled/{name}" for name in OUTPUTS} == OUTPUT_TYPES.keys()


def test_static_transforms_from_ros1_are_latched(tmp_path):
    link = make_tf_message(("base", "camera", (0, 0, 0), (0, 0, 0, 1)))
    source = write_bag(
        tmp_path / "in", [*camera_records(1), ("/tf_static", START_NS, link)], "ros1"
    )
    run_convert(source, "--model", "nearest")
    with BagReader(tmp_path / "converted") as bag:
        (qos,) = (c.ext.offered_qos_profiles for c in bag.connections if c.topic == "/tf_static")
    assert [each.durability.name for each in qos] == ["TRANSIENT_LOCAL"]


def test_convert_writes_ros1_for_bag_suffix(tmp_path):
    assert (
        run_dmsr("convert", write_bag(tmp_path / "in", RECORDS, "ros1"), tmp_path / "out.bag") == 0
    )
    result = read_bag(tmp_path / "out.bag")
    assert result["/upsampled/camera_info"][0][1].K[0] == result["/cam/camera_info"][0][1].K[0]
    assert result["/upsampled/points"][0][1].width == 128


@pytest.mark.parametrize(
    ("storage", "compression"),
    [*((storage, None) for storage in FORMATS), ("ros1", "BZ2"), ("mcap", "STORAGE")],
)
def test_truncated_bag_yields_complete_messages(tmp_path, caplog, storage, compression):
    source = write_bag(tmp_path / "in", camera_records(16, 240, 320), storage, compression)
    file = source if storage == "ros1" else next(source.glob("in*"))
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 7 // 10])
    if storage != "ros1":
        (source / "metadata.yaml").unlink()
    assert 5 <= len(run_convert(source, "--model", "nearest")["/upsampled/image"]) < 16
    assert "cut off" in caplog.text


def test_bag_without_message_definitions(tmp_path):
    source = write_bag(tmp_path / "in", RECORDS, "sqlite3")
    with closing(sqlite3.connect(next(source.glob("*.db3")))) as database:
        database.executescript(
            "DROP TABLE message_definitions; UPDATE schema SET schema_version = 3;"
        )
    assert len(run_convert(source)["/upsampled/image"]) == 8


def test_split_bag_is_read_in_natural_order(tmp_path):
    (tmp_path / "in").mkdir()
    for number, records in ((9, RECORDS[:10]), (10, RECORDS[10:])):
        part = write_bag(tmp_path / f"part{number}", records)
        next(part.glob("*.mcap")).rename(tmp_path / "in" / f"in_{number}.mcap")
    stamps = [
        get_stamp_ns(message) for _, message in run_convert(tmp_path / "in")["/upsampled/image"]
    ]
    assert stamps == [START_NS + index * PERIOD_NS for index in range(8)]


@pytest.mark.parametrize(("storage", "topic"), [("mcap", "/tf_static"), ("ros1", "/tf")])
def test_late_calibration_applies_from_start(tmp_path, capsys, storage, topic):
    rig, late_stamp = make_side_by_side_rig(90), START_NS + 5 * 10**9
    raw, rgb, truth = make_card_frame(rig)
    rotation_vector = cv2.Rodrigues(rig.depth_to_rgb.matrix[:3, :3])[0].ravel()
    angle = np.linalg.norm(rotation_vector)
    link = (
        "cam",
        "tof",
        rig.depth_to_rgb.translation,
        (*(rotation_vector / angle * np.sin(angle / 2)), np.cos(angle / 2)),
    )
    records = [
        ("/a/image", START_NS, make_image(raw, "16UC1", START_NS, "tof")),
        ("/b/image", START_NS, make_image(rgb, "rgb8", START_NS, "cam")),
        ("/first_info", late_stamp, make_camera_info(rig.depth, late_stamp, "tof")),
        ("/second_info", late_stamp, make_camera_info(rig.rgb, late_stamp, "cam")),
    ]
    no_tf = write_bag(tmp_path / "no_tf", records, storage)
    assert run_dmsr("convert", no_tf, tmp_path / "converted", "-p", "allow_fallback:=false") == 1
    assert "from 'tof' to 'cam'" in capsys.readouterr().err
    result = run_convert(
        write_bag(tmp_path / "in", [*records, (topic, late_stamp, make_tf_message(link))], storage)
    )
    assert_card_recovered(decode_depth(result["/upsampled/image"][0][1]), truth)


def test_ambiguous_role_lists_candidates_and_flag(tmp_path, capsys):
    infrared = [
        ("/tof/ir", time, message) for name, time, message in RECORDS if name == "/tof/image"
    ]
    second = [record for record in camera_records(prefix="/rear") if "/tof/" in record[0]]
    source = write_bag(tmp_path / "in", RECORDS + infrared + second)
    assert run_dmsr("convert", source, tmp_path / "out") == 1
    assert "--depth-topic with one of: /rear/tof/image, /tof/image\n" in capsys.readouterr().err
    assert len(run_convert(source, "--depth-topic", "tof/image")["/upsampled/image"]) == 8


def test_convert_never_overwrites_or_leaves_partial_output(tmp_path, monkeypatch):
    source = write_bag(tmp_path / "in", RECORDS)
    (tmp_path / "taken").mkdir()
    assert run_dmsr("convert", source, tmp_path / "taken") == 1

    def raise_disk_full(*_):
        raise OSError("no space left")

    monkeypatch.setattr(BagWriter, "write_message", raise_disk_full)
    assert run_dmsr("convert", source, tmp_path / "out") == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "taken"]


def test_evaluate_reports_missing_ground_truth(tmp_path):
    case = run_evaluate(write_bag(tmp_path / "in", camera_records(4, 240, 320)))
    assert "no ground truth" in case["method"]
    assert (case["pairs"], case["stamp_skew_ms"]["median"], case["drops"]) == (4, 5, {})
    assert list(case["models"]) == ["realtime", "patch", "bicubic"]


def test_evaluate_uses_a_ground_truth_topic(tmp_path):
    stamps = [START_NS + index * PERIOD_NS for index in range(8)]
    truths = [
        ("/sim/ground_truth", t, make_image(make_box_scene(seed=i)[0], "32FC1", t))
        for i, t in enumerate(stamps)
    ]
    case = run_evaluate(write_bag(tmp_path / "in", RECORDS + truths))
    assert "/sim/ground_truth" in case["method"]
    assert case["scored"] == 8
    assert case["models"]["realtime"]["mad"] < case["models"]["bicubic"]["mad"] / 2


@pytest.mark.parametrize("shift", [(0, 0), (4, 0), (0, -4), (-7, 9)])
def test_calibration_check_finds_shift(tmp_path, shift):
    source = write_bag(tmp_path / "in", camera_records(3, 240, 320, shift))
    check = run_evaluate(source, "--models", "nearest")["calibration_check"]
    assert check["verdict"] == ("misaligned" if any(shift) else "aligned")
    assert np.hypot(*np.subtract(check["shift_px"], shift)) <= 1.5


@pytest.mark.parametrize("storage", FORMATS)
def test_real_recording_needs_no_options(tmp_path, data, storage):
    source = write_bag(tmp_path / "in", load_tum_records(data / "tum_fr1_rpy"), storage)
    fast_options = ("--outputs", "image", *(() if storage == "mcap" else ("--model", "nearest")))
    assert len(run_convert(source, *fast_options)["/upsampled/image"]) == 40
    assert run_evaluate(source, "--frames", 3)["pairs"] >= 38


def test_spot_bags_require_calibration_or_topic(data, capsys):
    assert run_dmsr("evaluate", data / "bags" / "spot_raw.bag") == 1
    assert "pass --" in capsys.readouterr().err
    with BagReader(data / "bags" / "spot_compressed.bag") as bag:
        assert not bag.damage


def test_report_runs_in_browser_and_escapes_names(tmp_path):
    markup_name = "<img src=x onerror=alert(1)>"
    source = write_bag(tmp_path / markup_name, camera_records(2, 240, 320, prefix="/<b>bold"))
    run_evaluate(source)
    page = (tmp_path / "report/index.html").read_text()
    assert markup_name not in page
    assert "<b>bold" not in page
    assert "http" not in page.replace("base64,", "\0").split("\0")[0]
    if not (browser := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    script = """<script>onload = () => {
      const input = document.querySelector(".slider input");
      input.value = 20;
      input.dispatchEvent(new Event("input"));
      document.body.textContent = JSON.stringify([
        document.querySelector("h1").textContent,
        [...document.images].every(image => image.naturalWidth && image.src.startsWith("data:")),
        getComputedStyle(document.querySelector(".before")).clipPath]);
    }</script>"""
    (tmp_path / "probe.html").write_text(page + script)
    flags = "headless disable-gpu no-first-run disable-background-networking dump-dom"
    flags += " disable-component-update disable-sync disable-quic" + " no-sandbox" * (
        os.geteuid() == 0
    )
    command = [
        browser,
        *(f"--{flag}" for flag in flags.split()),
        f"--user-data-dir={tmp_path}/profile",
    ]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", (tmp_path / "probe.html").as_uri()]
    body = subprocess.check_output(command, text=True, timeout=90).split("<body>")[1]
    assert body.startswith('["&lt;img src=x onerror=alert(1)&gt;",true,"inset(0px 80% 0px 0px)"]')
