"""Messages and bags for tests, written and read with rosbags alone."""

import json
from dataclasses import replace
from functools import cache

import cv2
import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from scenes import add_noise, downsample_area, make_box_scene, make_registered_rig

from dmsr_ros import Pipeline
from dmsr_ros.bags.message_types import get_standard_typestore, make_header, make_message
from dmsr_ros.cli import main
from dmsr_ros.files import read_raw_depth, read_rgb
from dmsr_ros.geometry.camera import Camera
from dmsr_ros.geometry.rig import Pose
from dmsr_ros.settings import Settings
from dmsr_ros.transport.outputs import make_image_message, make_info_message

START_NS, PERIOD_NS = 1_700_000_000 * 10**9, 33_333_333
FORMATS = ("mcap", "sqlite3", "ros1")


@cache
def _get_pipeline(model):
    return Pipeline(Settings(model=model, backend="cpu"), offline=True)


def compute_expected_depth(depth, rgb, rig, model="realtime"):
    """Return the depth image that the node and the commands must publish."""
    return _get_pipeline(model).process(depth, rgb, rig).depth


def make_image(pixels, encoding, stamp=0, frame="camera", padding=0):
    message = make_image_message(make_message, make_header(stamp, frame), pixels, encoding)
    rows = np.pad(message.data.reshape(len(pixels), -1), ((0, 0), (0, padding)), constant_values=9)
    return replace(message, step=rows.shape[1], data=rows.ravel())


def make_camera_info(camera, stamp=0, frame="camera"):
    return make_info_message(make_message, make_header(stamp, frame), camera)


def make_cloud(fields, stamp=0, frame="camera", kind="<f4", padding=0):
    """`fields` are images by name. `padding` bytes follow each point, and each row."""
    height, width = fields["x"].shape
    point = np.dtype([*((name, kind) for name in fields), ("padding", "u1", (padding,))])
    points = np.zeros((height, width), point)
    for name, values in fields.items():
        points[name] = values
    rows = np.frombuffer(points.tobytes(), np.uint8).reshape(height, -1)
    rows, code = np.pad(rows, ((0, 0), (0, padding))), {"i2": 3, "f4": 7, "f8": 8}[kind[1:]]
    return make_message(
        "PointCloud2", header=make_header(stamp, frame), height=height, width=width,
        fields=[make_message("PointField", name=name, offset=point.fields[name][1], datatype=code,
                             count=1) for name in fields],
        is_bigendian=kind[0] == ">", point_step=point.itemsize, row_step=rows.shape[1],
        data=rows.ravel(), is_dense=False,
    )  # fmt: skip


def compute_cloud_fields(depth, camera, pose=None):
    """The fields of a depth image's cloud, in the frame that `pose` leads to."""
    matrix = (pose or Pose()).matrix
    points = np.array([*camera.rays * depth, depth], float)
    moved = np.tensordot(matrix[:3, :3], points, 1) + matrix[:3, 3, None, None]
    return dict(zip("xyz", moved, strict=True))


def make_tf_message(*links, stamp=0):
    """Each link is (parent, child, translation, quaternion as xyzw)."""
    types = get_standard_typestore().types

    def make_geometry(name, *values):
        return types[f"geometry_msgs/msg/{name}"](*values)

    return types["tf2_msgs/msg/TFMessage"](
        [
            make_geometry(
                "TransformStamped", make_header(stamp, parent), child,
                make_geometry(
                    "Transform", make_geometry("Vector3", *t), make_geometry("Quaternion", *q)
                ),
            )
            for parent, child, t, q in links
        ]
    )  # fmt: skip


def camera_records(count=8, height=96, width=128, shift=0, prefix=""):
    """Return (topic, log time, message) with unequal stamps, padded rows, CameraInfo once."""
    rig = make_registered_rig(height, width)
    records = [(f"{prefix}/tof/camera_info", START_NS, make_camera_info(rig.depth))]
    records.append((f"{prefix}/cam/camera_info", START_NS, make_camera_info(rig.rgb)))
    for index in range(count):
        truth, rgb = make_box_scene(height, width, index)
        stamp = START_NS + index * PERIOD_NS
        depth = np.rint(1000 * add_noise(downsample_area(truth, 4), index)).astype(np.uint16)
        records.append((f"{prefix}/tof/image", stamp, make_image(depth, "16UC1", stamp, padding=6)))
        stamp += 5_000_000
        colour = make_image(np.roll(rgb, shift, (1, 0)[: np.size(shift)]), "rgb8", stamp, padding=4)
        records.append((f"{prefix}/cam/image", stamp, colour))
    return records


def load_tum_records(directory, count=None):
    """TUM's freiburg1 camera and stamps: depth decimated x4, padded rows, CameraInfo once."""
    camera = Camera(640, 480, 517.3, 516.5, 318.6, 255.3)
    records = []
    for path in [*sorted(directory.glob("depth/*.*.*"))[:count], *directory.glob("rgb/*.*.*")]:
        stamp = int(path.stem.replace(".", "")) * 1000
        if path.parent.name == "rgb":
            records.append(
                ("/cam/image", stamp, make_image(read_rgb(path), "rgb8", stamp, padding=4))
            )
        else:
            depth = cv2.resize(
                read_raw_depth(path), (160, 120), interpolation=cv2.INTER_NEAREST_EXACT
            )
            records.append(
                ("/tof/image", stamp, make_image((depth + 2) // 5, "16UC1", stamp, padding=6))
            )
    first = min(stamp for _, stamp, _ in records)
    infos = [
        ("/cam/camera_info", first, make_camera_info(camera)),
        ("/tof/camera_info", first, make_camera_info(camera.resized(160, 120))),
    ]
    return sorted(infos + records, key=lambda record: record[1])


def write_bag(path, records, kind="mcap", compression=None):
    store = definitions = get_standard_typestore()
    if kind == "ros1":
        path, definitions = path.with_suffix(".bag"), get_typestore(Stores.ROS1_NOETIC)
        text = "geometry_msgs/TransformStamped[] transforms"
        definitions.register(get_types_from_msg(text, "tf2_msgs/msg/TFMessage"))
        writer = rosbag1.Writer(path)
        writer.chunk_threshold = 100_000
        if compression:
            writer.set_compression(writer.CompressionFormat[compression])
    else:
        writer = rosbag2.Writer(path, version=8, storage_plugin=rosbag2.StoragePlugin[kind.upper()])
        if compression:
            writer.set_compression(
                rosbag2.CompressionMode[compression], rosbag2.CompressionFormat.ZSTD
            )
    connections = {}
    with writer:
        for topic, log_time, message in sorted(records, key=lambda record: record[1]):
            name = message.__msgtype__
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, name, typestore=definitions)
            data = store.serialize_cdr(message, name)
            writer.write(
                connections[topic],
                log_time,
                store.cdr_to_ros1(data, name) if kind == "ros1" else data,
            )
    return path


def run_dmsr(*arguments):
    return main(list(map(str, arguments)))


def read_bag(path):
    """Return [(log time, message)] by topic, read with rosbags from the bag's definitions."""
    messages = {}
    with AnyReader([path], default_typestore=get_standard_typestore()) as reader:
        for connection, time, raw in reader.messages():
            messages.setdefault(connection.topic, []).append(
                (time, reader.deserialize(raw, connection.msgtype))
            )
    return messages


def run_convert(source, *options):
    target = source.with_name("converted")
    assert run_dmsr("convert", source, target, *options) == 0
    return read_bag(target)


def run_evaluate(source, *options):
    assert run_dmsr("evaluate", source, "--report", source.with_name("report"), *options) == 0
    return json.loads((source.with_name("report") / "metrics.json").read_text())["cases"][0]
