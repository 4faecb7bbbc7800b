"""Output messages, built through a factory: rclpy's classes in the node, rosbags' in a bag."""

import array
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np

from dmsr_ros.files.images import convert_to_millimetres
from dmsr_ros.files.visualization import draw_preview
from dmsr_ros.geometry.camera import Camera
from dmsr_ros.geometry.rig import Pose
from dmsr_ros.pipeline.result import Result

OBSTACLES, CAMERA_INFO = SPARSE_TOPICS = "upsampled/obstacles", "upsampled/camera_info"
PREVIEW = "upsampled/preview/compressed"
OUTPUT_TYPES = {  # in the order of publishing
    OBSTACLES: "PointCloud2",
    CAMERA_INFO: "CameraInfo",
    **{f"upsampled/{name}": "Image" for name in ("image", "image_raw", "confidence", "rgb")},
    "upsampled/points": "PointCloud2",
    PREVIEW: "CompressedImage",
}
# Takes the name of a sensor_msgs type, and its fields. `data` is a memoryview of the output array.
MessageFactory = Callable[..., Any]
_FLOAT32 = 7  # sensor_msgs/PointField


def make_image_message(make: MessageFactory, header: Any, image: np.ndarray, encoding: str) -> Any:
    height, width = image.shape[:2]
    return make(
        "Image", header=header, height=height, width=width, encoding=encoding,
        is_bigendian=0, step=image.nbytes // height, data=_view_bytes(image),
    )  # fmt: skip


def make_info_message(
    make: MessageFactory, header: Any, camera: Camera, pose: Pose | None = None
) -> Any:
    """`pose`, from the camera to the header's frame, is stated in R and in P's last column."""
    model, coefficients = camera.ros_distortion
    inverse = np.linalg.inv(pose.matrix) if pose else np.eye(4)
    projection = camera.matrix @ np.c_[np.eye(3), inverse[:3, 3]]
    return make(
        "CameraInfo", header=header, height=camera.height, width=camera.width,
        distortion_model=model, d=array.array("d", coefficients), k=camera.matrix.ravel(),
        r=inverse[:3, :3].ravel(), p=projection.ravel(), binning_x=0, binning_y=0,
        roi=make("RegionOfInterest", x_offset=0, y_offset=0, height=0, width=0, do_rectify=False),
    )  # fmt: skip


def make_obstacles_message(make: MessageFactory, header: Any, points: np.ndarray) -> Any:
    """`points` is float32 (n, 3), in metres."""
    return _make_cloud(make, header, ("x", "y", "z"), (1, len(points)), _view_bytes(points))


def make_dense_message(
    make: MessageFactory, topic: str, header: Any, result: Result, cloud_stride: int
) -> Any:
    """`topic` is a key of `OUTPUT_TYPES` that is not in `SPARSE_TOPICS`."""
    if topic == PREVIEW:
        preview = draw_preview(result.coarse, result.depth)[..., ::-1]
        data = _view_bytes(cv2.imencode(".jpg", preview, [cv2.IMWRITE_JPEG_QUALITY, 80])[1])
        image_format = "bgr8; jpeg compressed bgr8"
        return make("CompressedImage", header=header, format=image_format, data=data)
    if topic == "upsampled/points":
        cloud = result.cloud(cloud_stride)
        return _make_cloud(make, header, ("x", "y", "z", "rgb"), cloud.shape, _view_bytes(cloud))
    if topic == "upsampled/image_raw":
        return make_image_message(make, header, convert_to_millimetres(result.depth), "16UC1")
    if topic == "upsampled/confidence":
        levels = cv2.convertScaleAbs(result.confidence, alpha=255)
        return make_image_message(make, header, levels, "mono8")
    if topic == "upsampled/rgb":
        return make_image_message(make, header, result.rgb, "rgb8")
    return make_image_message(make, header, result.depth, "32FC1")


def transform_cloud(message: Any, pose: Pose) -> None:
    """Apply `pose` to an output cloud, in place."""
    if len(message.data):
        points = np.frombuffer(message.data, np.float32).reshape(-1, message.point_step // 4)
        matrix = pose.matrix.astype(np.float32)
        points[:, :3] = points[:, :3] @ matrix[:3, :3].T + matrix[:3, 3]


def _make_cloud(
    make: MessageFactory, header: Any, names: tuple[str, ...], shape: tuple[int, ...], data: Any
) -> Any:
    fields = [
        make("PointField", name=name, offset=4 * index, datatype=_FLOAT32, count=1)
        for index, name in enumerate(names)
    ]
    return make(
        "PointCloud2", header=header, height=shape[0], width=shape[1], fields=fields,
        is_bigendian=False, point_step=4 * len(names), row_step=4 * len(names) * shape[1],
        data=data, is_dense="rgb" not in names,  # only the coloured cloud keeps its holes
    )  # fmt: skip


def _view_bytes(values: np.ndarray) -> memoryview:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
