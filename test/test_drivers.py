"""Recordings from real drivers and SDKs, and damaged ones, through the commands."""

import struct
import zlib
from dataclasses import replace

import cv2
import numpy as np
import pytest
from recordings import (
    FORMATS,
    PERIOD_NS,
    START_NS,
    camera_records,
    compute_expected_depth,
    make_camera_info,
    make_image,
    make_tf_message,
    run_convert,
    run_dmsr,
    run_evaluate,
    write_bag,
)
from rosbags import rosbag1
from rosbags.typesys import Stores, get_typestore
from scenes import CARD_DEPTH_M, make_card_frame

from dmsr_ros import Pipeline, files
from dmsr_ros.bags.message_types import get_standard_typestore, make_header, make_message
from dmsr_ros.bags.reader import BagReader
from dmsr_ros.geometry.calibration import write_rig
from dmsr_ros.geometry.camera import Camera
from dmsr_ros.geometry.rig import Pose, Rig
from dmsr_ros.transport.images import decode_depth, decode_rgb
from dmsr_ros.transport.stamps import get_stamp_ns
from dmsr_ros.utils.errors import InputError

COLOUR = Camera(128, 96, 104, 104, 63.5, 47.5)
RIG = Rig(COLOUR.resized(64, 48), COLOUR, Pose(translation=(0.05, 0, 0)))
RAW, RGB, TRUTH = make_card_frame(RIG, samples=1)
FAST_OPTIONS, IDENTITY = ("--model", "nearest", "-p", "threads:=1"), (0, 0, 0, 1)


def make_rig_records(change=lambda index, messages: None, prefix="", x=0.05, count=3):
    """`change` may edit each frame's messages, by topic."""
    records = []
    for index in range(count):
        stamp = START_NS + index * PERIOD_NS
        messages = {
            "/tf_static": make_tf_message(("cam", "tof", (x, 0, 0), IDENTITY)),
            "/tof/camera_info": make_camera_info(RIG.depth, stamp, "tof"),
            "/cam/camera_info": make_camera_info(RIG.rgb, stamp, "cam"),
            "/tof/image": make_image(RAW, "16UC1", stamp, "tof"),
            "/cam/image": make_image(RGB, "rgb8", stamp, "cam"),
        }
        change(index, messages)
        records += [(prefix + t, stamp + i, m) for i, (t, m) in enumerate(messages.items())]
    return records


def read_images(result):
    return [decode_depth(message) for _, message in result["/upsampled/image"]]


def assert_expected_depth(result, raw=RAW, rig=RIG, count=3):
    expected = compute_expected_depth(raw, RGB, rig, "nearest")
    np.testing.assert_allclose(read_images(result), [expected] * count, rtol=1e-4)


def make_compressed(message, image_format, data):
    data = np.frombuffer(data, np.uint8)
    return make_message("CompressedImage", header=message.header, format=image_format, data=data)


def compress_zstd(message):
    name = message.encoding.encode()
    head = struct.pack("<IIBII", message.height, message.width, 0, message.step, len(name))
    deflater = zlib.compressobj(wbits=31)
    return make_compressed(
        message, "zstd", head + name + deflater.compress(message.data) + deflater.flush()
    )


@pytest.mark.parametrize("keep_raw", [True, False])
def test_zstd_topics_are_decoded_and_are_not_rival_cameras(tmp_path, keep_raw):
    def change(_, messages):
        for topic in ("/tof/image", "/cam/image"):
            messages[f"{topic}/zstd"] = compress_zstd(
                messages[topic] if keep_raw else messages.pop(topic)
            )

    assert_expected_depth(
        run_convert(write_bag(tmp_path / "in", make_rig_records(change)), *FAST_OPTIONS)
    )
    message = compress_zstd(make_image(RGB, "rgb8", padding=3))
    np.testing.assert_array_equal(decode_rgb(message), RGB)
    for length in (5, 30, len(message.data) - 2):
        with pytest.raises(InputError, match="zstd"):
            decode_rgb(replace(message, data=message.data[:length]))


@pytest.mark.parametrize("other", ["/robot2", "/robot10", ""])
def test_each_robot_uses_its_own_tf_tree(tmp_path, other):
    records = make_rig_records(prefix="/robot1") + make_rig_records(prefix=other, x=-0.05)
    topics = "--depth-topic", "/robot1/tof/image", "--rgb-topic", "/robot1/cam/image"
    assert_expected_depth(run_convert(write_bag(tmp_path / "in", records), *FAST_OPTIONS, *topics))


def test_other_robots_tf_tree_is_not_used(tmp_path, capsys):
    records = make_rig_records(lambda _, m: m.pop("/tf_static"), "/a") + make_rig_records(
        prefix="/b"
    )
    topics = "--depth-topic", "/a/tof/image", "--rgb-topic", "/a/cam/image"
    result = run_convert(write_bag(tmp_path / "in", records), *FAST_OPTIONS, *topics)
    assert result["/upsampled/obstacles"][0][1].header.frame_id == "tof"
    assert "no transform leads" in capsys.readouterr().out


def test_single_namespaced_tf_tree_applies_to_all_cameras(tmp_path):
    records = make_rig_records(lambda _, m: m.update({"/robot/tf_static": m.pop("/tf_static")}))
    assert_expected_depth(run_convert(write_bag(tmp_path / "in", records), *FAST_OPTIONS))


def test_pan_in_a_bag_is_followed_with_late_transforms(tmp_path):
    def change(index, messages):
        half = np.radians(10 * max(index - 1, 0)) / 2
        link = ("cam", "tof", (0.05, 0, 0), (0, np.sin(half), 0, np.cos(half)))
        del messages["/tf_static"]
        messages["/tf"] = make_tf_message(link, stamp=START_NS + index * PERIOD_NS)

    result = run_convert(
        write_bag(tmp_path / "in", make_rig_records(change, count=4)), *FAST_OPTIONS
    )
    cards = [get_card_centre(cloud) for _, cloud in result["/upsampled/obstacles"]]
    distance, lateral_offset = CARD_DEPTH_M, cards[0] - 0.05
    angles = np.radians([0, 0, 10, 20])
    np.testing.assert_allclose(
        cards, 0.05 + lateral_offset * np.cos(angles) + distance * np.sin(angles), atol=1e-3
    )


def get_card_centre(cloud):
    points = cloud.data.view(np.float32).reshape(-1, cloud.point_step // 4)
    return points[points[:, 2] < 1.2, 0].mean()


def test_stereo_outputs_lie_in_their_stated_frame(tmp_path):
    def change(_, messages):
        del messages["/tf_static"]
        messages["/cam/camera_info"].p[3] = COLOUR.fx * 0.05
        for message in messages.values():
            message.header.frame_id = "first"

    result = run_convert(write_bag(tmp_path / "in", make_rig_records(change)), *FAST_OPTIONS)
    assert_expected_depth(result)
    assert result["/upsampled/camera_info"][0][1].p[3] == pytest.approx(COLOUR.fx * 0.05)
    for topic in ("/upsampled/obstacles", "/upsampled/points"):
        assert get_card_centre(result[topic][0][1]) == pytest.approx(0.02 - 0.05, abs=0.01)


def replace_fields(topic, **fields):
    return lambda _, messages: messages.update({topic: replace(messages[topic], **fields)})


def encode_as_video(_, messages):
    messages["/cam/image"] = make_compressed(messages["/cam/image"], "h264", bytes(range(200)))


def delay_colour_stamp(index, messages):
    messages["/cam/image"].header = make_header(START_NS + index * PERIOD_NS - 60 * 10**9, "cam")


def rotate_colour_away(_, messages):
    messages["/tf_static"] = make_tf_message(("cam", "tof", (0, 0, 0), (0, 0.6, 0, 0.8)))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (encode_as_video, "h264"),
        (delay_colour_stamp, "sync_clock:=arrival"),
        (rotate_colour_away, "share no view"),
        (replace_fields("/cam/image", step=3), "step 3"),
        (
            replace_fields("/cam/camera_info", k=np.zeros(9), p=np.zeros(12)),
            "CameraInfo of /cam/image",
        ),
        (lambda _, messages: messages.pop("/cam/camera_info"), "no CameraInfo"),
        (lambda _, messages: messages.pop("/tf_static"), "no transform leads"),
    ],
)
def test_unusable_colour_keeps_obstacles_and_reports_its_cause(tmp_path, capsys, change, cause):
    source = write_bag(tmp_path / "in", make_rig_records(change))
    clouds = run_convert(source, *FAST_OPTIONS)["/upsampled/obstacles"]
    assert [cloud.width > 0.9 * RAW.size for _, cloud in clouds] == [True] * 3
    output = capsys.readouterr().out
    assert "3 of them without colour" in output
    assert cause in output.partition("3 of 3 frames: serving without colour: ")[2]
    assert run_dmsr("evaluate", source, "--models", "nearest") == 1
    assert cause in capsys.readouterr().err


def test_missing_frame_id_is_reported(tmp_path, capsys):
    def change(_, messages):
        for topic in ("/tof/image", "/cam/image", "/tof/camera_info", "/cam/camera_info"):
            messages[topic].header.frame_id = ""

    write_rig(tmp_path / "rig", RIG)
    source = write_bag(tmp_path / "in", make_rig_records(change))
    assert_expected_depth(run_convert(source, *FAST_OPTIONS, "--calibration", tmp_path / "rig"))
    assert "3 of 3 frames: the outputs have no frame_id" in capsys.readouterr().out


def test_each_drop_cause_is_reported(tmp_path, capsys):
    faults = [
        replace_fields("/tof/image", step=3),
        replace_fields("/tof/image", height=99),
        lambda *_: None,
    ]
    source = write_bag(tmp_path / "in", make_rig_records(lambda index, m: faults[index](index, m)))
    assert_expected_depth(
        run_convert(source, *FAST_OPTIONS, "--depth-topic", "/tof/image"), count=1
    )
    output = capsys.readouterr().out
    assert "1 dropped: step 3" in output
    assert "1 dropped: the image has" in output


@pytest.mark.parametrize("step", ["sense", "upsample"])
def test_internal_error_stops_convert(tmp_path, monkeypatch, capsys, step):
    monkeypatch.setattr(Pipeline, step, lambda *_, **__: np.ones(2).reshape(3))
    assert (
        run_dmsr(
            "convert",
            write_bag(tmp_path / "in", make_rig_records()),
            tmp_path / "out",
            *FAST_OPTIONS,
        )
        == 1
    )
    assert "dropped" not in capsys.readouterr().err


def test_obstacles_alone_never_run_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr(Pipeline, "upsample", lambda *_, **__: pytest.fail("the model ran"))
    result = run_convert(
        write_bag(tmp_path / "in", make_rig_records()), *FAST_OPTIONS, "--outputs", "obstacles"
    )
    assert len(result["/upsampled/obstacles"]) == 3


def test_convert_withholds_a_blocked_sensors_empty_cloud(tmp_path, capsys):
    def cover(index, messages):
        if index == 1:
            messages["/tof/image"].data[:] = 0

    result = run_convert(write_bag(tmp_path / "in", make_rig_records(cover)), *FAST_OPTIONS)
    assert (len(result["/upsampled/image"]), len(result["/upsampled/obstacles"])) == (3, 2)
    assert "1 of 3 frames: obstacles withheld: the depth camera is blind" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("raw", "encoding", "unit"), [(np.float32(RAW), "32FC1", 0.001), (RAW // 500, "16UC1", 0.5)]
)
def test_every_command_refuses_an_implausible_unit(tmp_path, capsys, raw, encoding, unit):
    def change(index, messages):
        messages["/tof/image"] = make_image(raw, encoding, START_NS + index * PERIOD_NS, "tof")

    source, depth = (
        write_bag(tmp_path / "in", make_rig_records(change)),
        tmp_path / "set/depth/0.npy",
    )
    files.write_png(rgb := tmp_path / "set/rgb/0.png", cv2.resize(RGB, raw.shape[::-1]))
    files.write_depth(depth, raw)
    for command in (
        ("convert", source, tmp_path / "out", *FAST_OPTIONS),
        ("evaluate", source, "--models", "nearest"),
        ("evaluate", tmp_path / "set", "--models", "nearest"),
        ("upsample", depth, rgb, tmp_path / "out", *FAST_OPTIONS),
    ):
        assert run_dmsr(*command) == 1
        assert "set depth_scale" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
    assert_expected_depth(
        run_convert(source, *FAST_OPTIONS, "-p", f"depth_scale:={unit}"), np.float32(raw * unit)
    )


def test_zero_stamps_pair_by_arrival_in_a_bag(tmp_path, capsys):
    def change(index, messages):
        messages["/cam/image"].data[:] = 50 * index
        for topic in ("/tof/image", "/cam/image"):
            messages[topic].header = make_header(0, messages[topic].header.frame_id)

    result = run_convert(
        write_bag(tmp_path / "in", make_rig_records(change, count=4)), *FAST_OPTIONS
    )
    assert [cloud.data[12] for _, cloud in result["/upsampled/points"]] == [0, 50, 100, 150]
    assert "stamps are zero or stand still" in capsys.readouterr().out


def write_realsense_bag(path, unit, version, reference):
    """`reference` is where, in x, the point lies from which the SDK gives each stream's pose."""
    depth, colour = "/device_0/sensor_0/Depth_0", "/device_0/sensor_1/Color_0"
    types, bare = get_standard_typestore(), {"p": np.zeros(12), "distortion_model": "Brown Conrady"}
    rotation = (0, 0, 0.6, 0.8)  # both streams alike, so the cameras stay parallel
    rows = [
        ("/device_0/sensor_0/option/Depth Units/value", types.types["std_msgs/msg/Float32"](unit))
    ]
    for stream, camera, x in ((depth, RIG.depth, reference), (colour, RIG.rgb, reference + 0.05)):
        rows.append(
            (f"{stream}/info/camera_info", replace(make_camera_info(camera, 0, ""), **bare))
        )
        rows.append(
            (
                f"{stream}/tf/0",
                make_tf_message(("", "", (x, 0, 0), rotation)).transforms[0].transform,
            )
        )
    counts = np.rint(RAW * 0.001 / unit).astype(np.uint16)
    for stamp in range(START_NS, START_NS + 3 * PERIOD_NS, PERIOD_NS):
        rows.append((f"{depth}/image/data", make_image(counts, "mono16", stamp, version)))
        rows.append((f"{colour}/image/data", make_image(RGB, "rgb8", stamp, version)))
    connections, definitions = {}, get_typestore(Stores.ROS1_NOETIC)
    with rosbag1.Writer(path) as writer:
        for time, (topic, message) in enumerate(rows):
            kind = message.__msgtype__
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, kind, typestore=definitions)
            data = bytes(types.cdr_to_ros1(types.serialize_cdr(message, kind), kind))
            if version == "1" and topic.endswith("/data"):
                data += struct.pack("<f", unit)
            writer.write(connections[topic], 1 + time * PERIOD_NS // 2, data)
    return path


@pytest.mark.parametrize(("unit", "version", "reference"), [(0.001, "0", 0), (0.00025, "1", 0.02)])
def test_realsense_sdk_recording(tmp_path, caplog, unit, version, reference):
    result = run_convert(
        write_realsense_bag(tmp_path / "in.bag", unit, version, reference), *FAST_OPTIONS
    )
    assert_expected_depth(result)
    assert result["/upsampled/points"][0][1].header.frame_id == "camera_color_optical_frame"
    assert len(result["/device_0/sensor_0/Depth_0/image/data"]) == 3
    assert not caplog.text


def test_real_realsense_viewer_recording(tmp_path, data):
    (source := tmp_path / "in.bag").symlink_to(data / "bags/realsense_viewer.bag")
    result = run_convert(source, *FAST_OPTIONS, "-p", "sync_tolerance:=0.3")
    recorded = decode_depth(result["/device_0/sensor_0/Depth_0/image/data"][0][1])[140:340, 220:440]
    assert len(read_images(result)) == 2
    middle = np.nanmedian(read_images(result)[0][83:397, 140:490])
    assert middle == pytest.approx(np.median(recorded[recorded > 0]) / 1000, rel=0.05)
    assert run_evaluate(source, "--models", "nearest")["scored"] == 1  # it has one colour image


@pytest.mark.parametrize(
    ("kind", "compression"),
    [*((kind, None) for kind in FORMATS), ("mcap", "STORAGE"), ("ros1", "LZ4")],
)
@pytest.mark.parametrize(("noise", "length"), [(False, 50_000), (True, 50_000), (False, 250_000)])
def test_damage_in_the_middle_is_reported_and_the_rest_is_read(
    tmp_path, kind, compression, noise, length
):
    rng, times = np.random.default_rng(0), range(START_NS, START_NS + 300 * PERIOD_NS, PERIOD_NS)
    records = [
        ("/a", t, make_image(rng.integers(256, size=(100, 200), dtype="u1"), "mono8"))
        for t in times
    ]
    source = write_bag(tmp_path / "in", records, kind, compression)
    file = source if kind == "ros1" else next(source.glob("in*"))
    with file.open("r+b") as opened:
        opened.seek(file.stat().st_size * 9 // 20)
        opened.write(rng.bytes(length) if noise else bytes(length))
    with BagReader(source) as bag:
        read = [time for _, time, _ in bag.read_messages(["/a"])]
    assert (read[0], read[-1]) == (times[0], times[-1])
    assert 190 <= len(read) < 300
    assert read == sorted(set(read))
    assert "cut off or damaged" in " ".join(bag.damage)


@pytest.mark.parametrize("name", ["run #1", "what?", "100%41"])
@pytest.mark.parametrize(("kind", "compression"), [("sqlite3", "MESSAGE"), ("mcap", None)])
def test_path_with_uri_characters(tmp_path, name, kind, compression):
    plain = write_bag(tmp_path / "plain", camera_records(2), kind, compression)
    (storage,) = plain.glob("plain*")
    storage.rename(renamed := storage.with_stem(name))
    metadata = plain / "metadata.yaml"
    metadata.write_text(metadata.read_text().replace(storage.name, f"'{renamed.name}'"))
    with BagReader(plain.rename(tmp_path / name)) as bag:
        assert len(list(bag.read_messages(bag.topics))) == 6
    assert bag.damage == []


def test_convert_publishes_what_a_blocked_sensor_measures(tmp_path, capsys):
    def saturate(_, messages):
        depth = messages["/tof/image"].data.view(np.uint16)
        depth[depth > 1500] = 65535

    result = run_convert(write_bag(tmp_path / "in", make_rig_records(saturate)), *FAST_OPTIONS)
    centres = [get_card_centre(cloud) for _, cloud in result["/upsampled/obstacles"]]
    assert centres == pytest.approx([0.02] * 3, abs=0.02)
    assert "withheld" not in capsys.readouterr().out


def test_restamp_gives_outputs_the_log_time(tmp_path):
    def use_device_counter(index, messages):
        messages["/tof/image"].header = make_header(7 * index, "tof")

    source = write_bag(tmp_path / "in", make_rig_records(use_device_counter))
    result = run_convert(source, *FAST_OPTIONS, "-p", "restamp:=true")
    assert_expected_depth(result)
    stamps = [get_stamp_ns(cloud) for _, cloud in result["/upsampled/obstacles"]]
    assert stamps == [time for time, _ in result["/tof/image"]]
