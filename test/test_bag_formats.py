"""Storage formats, mixed and partly malformed bags, and topic selection. No pipeline runs."""

import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import zstandard
from mcap.writer import IndexType
from mcap.writer import Writer as McapWriter
from recordings import (
    START_NS,
    camera_records,
    compute_cloud_fields,
    make_camera_info,
    make_cloud,
    make_image,
    read_bag,
    write_bag,
)
from rosbags.typesys import Stores, get_typestore
from scenes import downsample_area, make_box_scene, make_registered_rig

from dmsr_ros.bags.message_types import CLOUD_TYPES, get_standard_typestore
from dmsr_ros.bags.reader import BagReader
from dmsr_ros.bags.topics import find_camera_topics
from dmsr_ros.bags.writer import BagWriter
from dmsr_ros.settings import Settings
from dmsr_ros.utils.errors import InputError

RECORDS = camera_records(3)
EXPECTED_IMAGES = [(t, m.data.tobytes()) for topic, t, m in RECORDS if topic == "/tof/image"]
PROTOBUF = ("/events", "google.protobuf.Timestamp", "protobuf", "protobuf")
JSON = ("/log", None, None, "json")


def write_mcap(path, records, profile="ros2", extra_channels=(), has_definitions=True, **options):
    """An extra channel is (topic, schema name, schema encoding, message encoding)."""
    typestore, channels = get_standard_typestore(), {}
    with path.open("wb") as file:
        writer = McapWriter(file, **options)
        writer.start(profile)
        for topic, name, schema_encoding, encoding in extra_channels:
            schema_id = writer.register_schema(name, schema_encoding, b"\xff\xfe") if name else 0
            writer.add_message(
                writer.register_channel(topic, encoding, schema_id), START_NS, b"{}", 0
            )
        for topic, log_time, message in records:
            name = message.__msgtype__
            data, definition = typestore.serialize_cdr(message, name), ""
            schema = name, "ros2msg"
            if profile == "ros1":
                data, schema = (
                    typestore.cdr_to_ros1(data, name),
                    (name.replace("/msg", ""), "ros1msg"),
                )
                definition = get_typestore(Stores.ROS1_NOETIC).generate_msgdef(name)[0]
            if (topic, name) not in channels:
                schema_id = writer.register_schema(*schema, definition.encode() * has_definitions)
                encoding = "ros1" if profile == "ros1" else "cdr"
                metadata = {"offered_qos_profiles": "- {malformed"}
                channels[topic, name] = writer.register_channel(
                    topic, encoding, schema_id, metadata
                )
            writer.add_message(channels[topic, name], log_time, bytes(data), log_time)
        writer.finish()
    return path


def read_images(bag):
    return [(t, message.data.tobytes()) for _, t, message in bag.read_messages(["/tof/image"])]


def find_topics_in(tmp_path, records, **named):
    with BagReader(write_mcap(tmp_path / "topics.mcap", records)) as bag:
        return find_camera_topics(bag, named, Settings())


@pytest.mark.parametrize("profile", ["ros2", "ros1", ""])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_chunking": False},
        {"use_statistics": False},
        {"index_types": IndexType.NONE, "repeat_channels": False, "repeat_schemas": False},
        {"has_definitions": False},
    ],
)
def test_intact_mcap_is_read_and_copied_without_foreign_channels(tmp_path, profile, options):
    source = write_mcap(tmp_path / "in.mcap", RECORDS, profile, [PROTOBUF, JSON], **options)
    with BagReader(source) as bag, BagWriter(tmp_path / "out") as writer:
        assert read_images(bag) == EXPECTED_IMAGES
        for connection in bag.connections:
            writer.add_connection(connection)
        for record in bag.read_records(bag.topics):
            writer.copy_record(*record)
    assert not bag.damage
    assert [connection.topic for connection in bag.foreign_connections] == ["/events", "/log"]
    copied = read_bag(tmp_path / "out")
    assert copied.keys() == {topic for topic, _, _ in RECORDS}
    assert [(t, m.data.tobytes()) for t, m in copied["/tof/image"]] == EXPECTED_IMAGES


def test_mcap_without_ros_messages_names_its_encoding(tmp_path):
    with pytest.raises(InputError, match="/events is protobuf"):
        BagReader(write_mcap(tmp_path / "in.mcap", [], "", [PROTOBUF]))


def test_invalid_ros1_definition_costs_only_its_topic(tmp_path):
    invalid = ("/custom", "my_msgs/Custom", "ros1msg", "ros1")
    source = write_mcap(tmp_path / "in.mcap", RECORDS, "ros1", [invalid])
    with BagReader(source) as bag, BagWriter(tmp_path / "out") as writer:
        with pytest.raises(InputError, match="/custom has no valid message definition"):
            writer.add_connection(bag.connections[0])
        assert read_images(bag) == EXPECTED_IMAGES


@pytest.mark.parametrize("storage", ["sqlite3", "mcap"])
@pytest.mark.parametrize("compression", ["FILE", "MESSAGE"])
@pytest.mark.parametrize("metadata", [None, "", "{not yaml"])
def test_compressed_bag_needs_no_metadata(tmp_path, storage, compression, metadata):
    source = write_bag(tmp_path / "in", RECORDS, storage, compression)
    (source / "metadata.yaml").unlink()
    (file,) = source.iterdir()
    if metadata is not None:
        (source / "metadata.yaml").write_text(metadata)
    with BagReader(file if metadata is None else source) as bag:
        assert (read_images(bag), bag.damage) == (EXPECTED_IMAGES, [])


def test_decompressed_copy_is_not_read_twice_and_missing_file_is_reported(tmp_path):
    source = write_bag(tmp_path / "in", RECORDS, "sqlite3", "FILE")
    (file,) = source.glob("*.zstd")
    with zstandard.open(file) as stream:
        file.with_suffix("").write_bytes(stream.read())
    with BagReader(source) as bag:
        assert (read_images(bag), bag.damage) == (EXPECTED_IMAGES, [])
    file.unlink()
    with BagReader(source) as bag:
        assert read_images(bag) == EXPECTED_IMAGES
        assert "missing" in bag.damage[0]


def test_sqlite_with_foreign_topic_and_unknown_definitions(tmp_path):
    source = write_bag(tmp_path / "in", RECORDS, "sqlite3")
    with closing(sqlite3.connect(next(source.glob("*.db3")))) as database:
        database.executescript(
            "UPDATE message_definitions SET encoding = 'unknown';"
            "UPDATE topics SET serialization_format = 'protobuf' WHERE name = '/cam/image';"
        )
    with BagReader(source) as bag:
        assert (read_images(bag), bag.damage) == (EXPECTED_IMAGES, [])
        assert "/cam/image" not in bag.topics


def test_message_of_another_type_on_image_topic_is_skipped(tmp_path):
    text = get_standard_typestore().types["std_msgs/msg/String"]("hello")
    source = write_mcap(tmp_path / "in.mcap", [("/tof/image", START_NS - 1, text), *RECORDS])
    with BagReader(source) as bag:
        assert read_images(bag) == EXPECTED_IMAGES
        assert "is not a sensor_msgs/msg/Image" in bag.damage[0]


def test_malformed_first_image_does_not_decide_role(tmp_path):
    depth = next(message for topic, _, message in RECORDS if topic == "/tof/image")
    truncated = ("/tof/image", START_NS - 1, replace(depth, data=depth.data[:10]))
    topics = find_topics_in(tmp_path, [truncated, *RECORDS])
    assert (topics["depth"], topics["rgb"]) == ("/tof/image", "/cam/image")


@pytest.mark.parametrize(
    ("named", "expected"), [("", "/tof/ir"), ("/preset/ir", "/tof/ir"), ("none", None)]
)
def test_amplitude_is_found_beside_colour(tmp_path, named, expected):
    amplitude = (
        "/tof/ir",
        START_NS,
        make_image(np.full((24, 32), 300, np.uint16), "mono16", START_NS),
    )
    topics = find_topics_in(tmp_path, [*RECORDS, amplitude], amplitude=named)
    assert (topics["rgb"], topics.get("amplitude")) == ("/cam/image", expected)


@pytest.mark.parametrize(
    "channel",
    [
        ("/cam/image/ffmpeg", "ffmpeg_image_transport_msgs/msg/FFMPEGPacket", "ros2msg", "cdr"),
        ("/cam/image/theora", "theora_image_transport/msg/Packet", "ros2msg", "cdr"),
        ("/cam/video", "foxglove.CompressedVideo", "protobuf", "protobuf"),
    ],
)
def test_undecodable_colour_topic_is_named(tmp_path, caplog, channel):
    records = [record for record in RECORDS if record[0] != "/cam/image"]
    with BagReader(write_mcap(tmp_path / "in.mcap", records, extra_channels=[channel])) as bag:
        assert "rgb" not in find_camera_topics(bag, {}, Settings())
    assert channel[0] in caplog.text


@pytest.mark.parametrize("is_compressed", [False, True])
def test_cloud_finds_camera_info_by_frame_id_and_size(tmp_path, is_compressed):
    rig = make_registered_rig()
    fields = compute_cloud_fields(downsample_area(make_box_scene()[0], 4), rig.depth)
    message = make_cloud(
        {name: values.reshape(1, -1) for name, values in fields.items()}, START_NS, "tof"
    )
    if is_compressed:
        values = {k: v for k, v in vars(message).items() if k not in ("data", "__msgtype__")}
        data = np.frombuffer(zstandard.compress(message.data.tobytes()), np.uint8)
        message_type = get_standard_typestore().types[CLOUD_TYPES[1]]
        message = message_type(**values, compressed_data=data, format="zstd")
    records = [
        ("/points", START_NS, message),
        ("/large/camera_info", START_NS, make_camera_info(rig.rgb, START_NS, "tof")),
        ("/depth/camera_info", START_NS, make_camera_info(rig.depth, START_NS, "tof")),
        ("/ir/camera_info", START_NS, make_camera_info(rig.depth, START_NS, "tof")),
        (
            "/other/camera_info",
            START_NS,
            make_camera_info(replace(rig.depth, fx=40), START_NS, "other"),
        ),
    ]
    topics = find_topics_in(tmp_path, records)
    assert topics == {"depth": "/points", "depth_info": "/depth/camera_info"}
