"""Topic detection."""

import cv2
import numpy as np
import pytest
from recordings import compute_cloud_fields, make_cloud, make_image
from scenes import make_box_scene

from dmsr_ros.geometry.camera import Camera
from dmsr_ros.transport.roles import detect_roles, find_amplitude_topic, find_candidate_topics

METRES, RGB = make_box_scene(60, 80)
MILLIMETRES = np.uint16(1000 * METRES)
CLOUD = make_cloud(compute_cloud_fields(METRES, Camera(80, 60, 70, 70, 40, 30)))
FLAT_AMPLITUDE = np.where(np.median(METRES) > METRES, 320, 1120).astype(np.uint16)
TEXTURED_AMPLITUDE = np.uint16(np.random.default_rng(0).uniform(600, 1000, METRES.shape))
DEPTH, INFRARED = make_image(MILLIMETRES, "16UC1"), make_image(FLAT_AMPLITUDE, "16UC1")


def find_depth_topics(messages):
    return find_candidate_topics("depth", detect_roles(messages))


@pytest.mark.parametrize("name", ["image_mono16", "image_raw", "gray", "depth/image_raw"])
@pytest.mark.parametrize(
    ("encoding", "dtype"), [("mono16", "u2"), ("16UC1", "u2"), ("32FC1", "f4")]
)
def test_image_that_disagrees_with_the_cloud_is_not_depth(name, encoding, dtype):
    messages = {
        f"/tof/{name}": make_image(FLAT_AMPLITUDE.astype(dtype), encoding),
        "/tof/points": CLOUD,
    }
    assert find_depth_topics(messages) == ["/tof/points"]
    expected = None if "depth" in name else f"/tof/{name}"
    assert find_amplitude_topic("/tof/points", messages) == expected


@pytest.mark.parametrize(
    "message", [make_image(MILLIMETRES, "mono16"), make_image(METRES, "32FC1")]
)
def test_image_that_agrees_with_the_cloud_is_depth(message):
    assert find_depth_topics({"/tof/image": message, "/tof/points": CLOUD}) == ["/tof/image"]


@pytest.mark.parametrize(
    ("topic", "message", "is_depth"),
    [
        ("/tof/image", DEPTH, True),
        ("/cam1/depth_image", make_image(MILLIMETRES, "mono16"), True),
        ("/ir_camera/depth/image_raw", DEPTH, True),
        ("/camera/aligned_depth_to_infra1/image_raw", DEPTH, True),
        ("/camera/depth_to_rgb/image_raw", DEPTH, True),
        ("/tof/image", make_image(FLAT_AMPLITUDE, "mono16"), False),
        ("/tof/image", make_image(TEXTURED_AMPLITUDE, "16UC1"), False),
        ("/depth/image", make_image(TEXTURED_AMPLITUDE, "16UC1"), False),
        ("/depth_camera/image_mono16", INFRARED, False),
        ("/camera/depth/ir", INFRARED, False),
        ("/camera/grayImage", INFRARED, False),
        ("/stereo/disparity", INFRARED, False),
        ("/camera/distance_noise", INFRARED, False),
    ],
)
def test_single_image_is_depth_by_name_and_texture(topic, message, is_depth):
    assert find_depth_topics({topic: message}) == [topic] * is_depth


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("dark_column_count", [0, 40])
def test_low_noise_infrared_under_a_neutral_name_is_not_depth(seed, dark_column_count):
    albedo = np.random.default_rng(seed).uniform(400, 1200, (15, 20))
    pixels = cv2.resize(albedo, (320, 240), interpolation=cv2.INTER_CUBIC).astype(np.uint16)
    pixels[:, :dark_column_count] = 0
    assert detect_roles({"/tof/image": make_image(pixels, "16UC1")}) == {"/tof/image": "intensity"}


@pytest.mark.parametrize("shape", [(8, 8), (2, 640), (100, 100), (240, 320)])
def test_noisy_depth_under_a_neutral_name_is_depth(shape):
    noise = np.random.default_rng(0).normal(1, 0.01, shape)
    depth = cv2.resize(MILLIMETRES, shape[::-1], interpolation=cv2.INTER_NEAREST) * noise
    assert find_depth_topics({"/tof/image": make_image(np.uint16(depth), "16UC1")}) == [
        "/tof/image"
    ]


@pytest.mark.parametrize("shape", [(16, 90), (60, 80)])
def test_another_sensors_cloud_does_not_replace_a_depth_image(shape):
    other = make_cloud({axis: np.full(shape, 9.0) for axis in "xyz"}, frame="other")
    assert find_depth_topics({"/tof/image": DEPTH, "/other/points": other}) == ["/tof/image"]


@pytest.mark.parametrize("message", [make_image(RGB, "rgb8"), make_image(RGB[..., 0], "mono8")])
def test_visualization_of_depth_is_not_a_guide(message):
    roles = detect_roles({"/tof/depth": message, "/tof/rgb_to_depth/image": message})
    assert find_candidate_topics("rgb", roles) == ["/tof/rgb_to_depth/image"]


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        ({"/tof/reflectivity": INFRARED, "/tof/amplitude": INFRARED}, "/tof/amplitude"),
        ({"/tof/image_ir": INFRARED, "/tof/image_ir_rect": INFRARED}, "/tof/image_ir"),
        ({"/tof/ir": make_image(cv2.resize(FLAT_AMPLITUDE, (40, 30)), "mono16")}, None),
        ({"/other/ir": make_image(FLAT_AMPLITUDE, "mono16", frame="other")}, None),
        ({"/tof/infra1/image_rect_raw": INFRARED}, None),
    ],
)
def test_amplitude_is_the_depth_sensors_own(others, expected):
    messages = {"/tof/depth": DEPTH, "/cam/image": make_image(RGB, "rgb8"), **others}
    assert find_amplitude_topic("/tof/depth", messages) == expected
