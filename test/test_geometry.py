import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
from recordings import make_camera_info, make_tf_message
from scenes import make_grey_image, make_side_by_side_rig

from dmsr_ros.files.images import convert_to_millimetres
from dmsr_ros.geometry.calibration import read_rig, write_rig
from dmsr_ros.geometry.camera import Camera
from dmsr_ros.geometry.projection import build_organised_cloud
from dmsr_ros.geometry.rig import Pose, Rig
from dmsr_ros.transport.camera_info import is_rectified, parse_camera_info
from dmsr_ros.transport.tf_buffer import TfBuffer

LENSES = [
    ("plumb_bob", ()),
    ("plumb_bob", (-0.25, 0.08, 0.001, -0.002)),
    ("plumb_bob", (0.1, -0.2, 0.001, 0.001, 0.09)),
    ("plumb_bob", (0.33, -2.49, -1.6e-4, -1.3e-4, 1.45, 0.21, -2.30, 1.375)),
    ("rational_polynomial", (0.55, -0.02, 0, 0, -0.003, 0.89, 0.086, -0.014)),
    ("rational_polynomial", (0.5, 0, 0, 0, 0, 0.8, 0.1, 0, 0.002, -0.001, 0.003, 0.001)),
    ("equidistant", (0.02, -0.01, 0.003, 0)),
    ("equidistant", (0, 0, 0, 0)),
]


@pytest.mark.parametrize(("model", "coefficients"), LENSES)
@pytest.mark.parametrize("stride", [1, 3])
def test_every_point_reprojects_onto_its_pixel(model, coefficients, stride):
    camera = Camera.from_matrix((160, 120), [100, 0, 81, 0, 101, 58, 0, 0, 1], model, coefficients)
    depth = np.random.default_rng(0).uniform(0.2, 50, (120, 160)).astype(np.float32)
    cloud = build_organised_cloud(depth, make_grey_image(120, 160), camera, stride)
    points = np.dstack([cloud[axis] for axis in "xyz"]).astype(float).reshape(-1, 1, 3)
    published = make_camera_info(camera)
    project = (cv2.fisheye if published.distortion_model == "equidistant" else cv2).projectPoints
    pixels = project(points, np.zeros(3), np.zeros(3), published.k.reshape(3, 3), published.d)[0]
    expected = np.indices(depth.shape)[::-1, ::stride, ::stride].reshape(2, -1)
    assert np.abs(pixels[:, 0].T - expected).max() < 0.05
    assert np.abs(camera.project_points(points[:, 0].T) - expected).max() < 0.05


def test_cloud_packs_colour_and_keeps_holes():
    depth = np.array([[1, np.nan]], np.float32)
    cloud = build_organised_cloud(
        depth, np.array([[[1, 2, 3]] * 2], np.uint8), Camera(2, 1, 1, 1, 0, 0)
    )
    assert cloud["rgb"][0, 0] == 0x010203
    assert all(np.isnan(cloud[axis][0, 1]) for axis in "xyz")


def test_points_outside_the_lens_do_not_fold_back_into_the_image():
    camera = Camera(160, 120, 100, 100, 80, 60, (-0.2, 0, 0, 0))
    assert np.isnan(camera.project_points(np.array([[2.2, 0, 1], [0, 0, -1]]).T)).all()


def test_millimetres_round_and_never_wrap():
    depth = np.array([1.2346, np.nan, 65.535, 65.6, np.inf], np.float32)
    assert convert_to_millimetres(depth).tolist() == [1235, 0, 65535, 0, 0]


def test_roi_and_binning_keep_each_ray():
    full = Camera(640, 480, 500, 500, 320, 240, (0.1, 0, 0, 0, 0))
    message = make_camera_info(full)
    roi = replace(message.roi, x_offset=100, y_offset=40, width=400, height=300)
    camera = parse_camera_info(replace(message, roi=roi, binning_x=2, binning_y=3), rectified=False)
    assert camera.size == (200, 100)
    np.testing.assert_allclose(
        camera.rays[:, 10, 20], full.rays[:, 70:73, 140:142].mean((1, 2)), atol=1e-5
    )


def test_rectified_images_use_the_projection_matrix():
    message = make_camera_info(Camera(640, 480, 500, 500, 320, 240, (0.1, 0, 0, 0, 0)))
    message.p[0] = 450
    assert parse_camera_info(message, rectified=True) == Camera(640, 480, 450, 500, 320, 240)
    assert is_rectified("auto", "/camera/depth/image_rect_raw")
    assert not is_rectified("auto", "/direct/image_raw")
    assert not is_rectified("raw", "/camera/image_rect")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"k": np.zeros(9), "p": np.zeros(12)}, "not calibrated"),
        ({"distortion_model": "ds", "d": [1]}, "unknown"),
        ({"d": [np.nan]}, "finite"),
    ],
)
def test_unusable_camera_info_is_refused(change, cause):
    with pytest.raises(ValueError, match=cause):
        parse_camera_info(
            replace(make_camera_info(Camera(4, 4, 1, 1, 2, 2)), **change), rectified=False
        )


def test_transforms_chain_over_several_hops_and_never_assume_identity():
    tf_buffer, yaw_90, identity = TfBuffer(), (0, 0, 0.5**0.5, 0.5**0.5), (0, 0, 0, 1)
    tf_buffer.add_message(
        make_tf_message(("base", "mount", (1, 0, 0), yaw_90), ("/base", "rgb", (0, 2, 0), identity))
    )
    assert tf_buffer.lookup_transform("tof", "rgb") is None
    tf_buffer.add_message(make_tf_message(("mount", "tof", (3, 0, 0), identity)))
    np.testing.assert_allclose(
        tf_buffer.lookup_transform("/tof", "rgb").matrix @ [1, 0, 0, 1], [1, 2, 0, 1]
    )
    tf_buffer.add_message(make_tf_message(("tof", "base", (0, 0, 0), identity)))  # a loop
    assert tf_buffer.lookup_transform("tof", "elsewhere") is None


@pytest.fixture
def directory(tmp_path):
    write_rig(tmp_path / "rig", make_side_by_side_rig())
    return tmp_path / "rig"


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("0.001,", "1e-3,").replace(".0,", ",").encode(),
        lambda text: (
            "%YAML:1.0\n---\n" + text.replace("matrix:", "matrix: !!opencv-matrix")
        ).encode(),
    ],
)
def test_calibration_files_as_people_save_them(directory, save):
    for path in directory.iterdir():
        path.write_bytes(save(path.read_text()))
    assert read_rig(directory) == make_side_by_side_rig()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("rotation: [1,0,0,0,1,0,0,0,1]\ntranslation: [60,0,0]", "metres"),
        ("rotation: [1,0,0,0,1,0,0,0,-1]\ntranslation: [0,0,0]", "not a rotation"),
        ("rotation: [1,0,0,0,1,0,0,0,1]", "translation"),
        ("rotation: [0,0,0,1]\ntranslation: [0,0,0]", "9 values"),
        ("translation: [0,0,0]\ntranslation: [1,0,0]", "twice"),
        ("", "`name: value`"),
    ],
)
def test_a_wrong_pose_file_names_its_cause(directory, text, cause):
    (directory / "depth_to_rgb.yaml").write_text(text)
    with pytest.raises(ValueError, match=f"depth_to_rgb.yaml.*{cause}"):
        read_rig(directory)
    shutil.rmtree(directory)
    with pytest.raises(OSError, match="depth_camera"):
        read_rig(directory)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *((name, True) for name in ("image_undistorted", "imageRect", "undistort/image_raw")),
        *((name, False) for name in ("image_unrectified", "non_rectified", "image_distorted")),
    ],
)
def test_topic_name_tells_whether_an_image_is_rectified(name, expected):
    assert is_rectified("auto", f"/camera/{name}") == expected


@pytest.mark.parametrize("change", [{"binning_x": 2, "binning_y": 2}, {"width": 0, "height": 0}])
def test_image_size_overrules_applied_binning_and_a_missing_size(change):
    camera = Camera(320, 240, 250, 250, 160, 120, (0,) * 5)
    message = replace(make_camera_info(camera), **change)
    assert parse_camera_info(message, rectified=False, image_size=(320, 240)) == camera


def test_rig_is_built_from_arrays():
    k = np.array([[100, 0, 80], [0, 101, 60], [0, 0, 1]])
    camera = Camera.from_matrix((160, 120), k, distortion=np.array([[0.1, 0, 0, 0, 0]]))
    expected = Camera(160, 120, 100, 101, 80, 60, [0.1, 0, 0, 0, 0])
    rig = Rig(camera, camera, Pose(np.eye(3), np.array([[0.05], [0], [0]])))
    assert {rig} == {Rig(expected, expected, Pose(translation=(0.05, 0, 0)))}
    assert Rig(camera, camera).depth_to_rgb == Pose()
