"""Calibration as drivers and tools really give it: the right value, or the field and the cure."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import yaml
from recordings import make_camera_info
from scenes import make_side_by_side_rig

from dmsr_ros.geometry.calibration import read_rig, write_rig
from dmsr_ros.geometry.camera import Camera
from dmsr_ros.transport.camera_info import get_stereo_offset, parse_camera_info
from dmsr_ros.utils.errors import InputError

CAMERA, RIG = Camera(640, 480, 520, 521, 322, 236), make_side_by_side_rig()
IMPOSSIBLE = [
    ({"fx": 0, "fy": 0, "cx": 0, "cy": 0}, "not calibrated"),
    ({"fx": np.nan}, "not finite"),
    ({"fx": 1, "fy": 1, "cx": 0, "cy": 0}, "focal length of 1 by 1"),
    ({"fx": 3.6, "fy": 3.6}, "give it in pixels"),
    ({"fx": 0.81, "fy": 1.08, "cx": 0.5, "cy": 0.49}, "focal length"),
    ({"fx": 520000, "fy": 521000}, "focal length"),
    ({"fy": 52}, "focal length"),
    ({"cx": 0, "cy": 0}, "principal point at 0, 0"),
    ({"cy": 0}, "principal point"),
    ({"cx": 960, "cy": 540}, "calibration of this resolution"),
    ({"fx": 260, "fy": 260, "cx": 161, "cy": 118}, "calibration of this resolution"),
]


def matrix(**changes):
    values = {"fx": 520, "fy": 521, "cx": 322, "cy": 236} | changes
    return np.array([[values["fx"], 0, values["cx"]], [0, values["fy"], values["cy"]], [0, 0, 1]])


def projection(**changes):
    return np.hstack([matrix(**changes), np.zeros((3, 1))]).ravel()


@pytest.fixture
def calibration_directory(tmp_path):
    write_rig(tmp_path, RIG)
    return tmp_path


def rewrite(path, **changes):
    entries = yaml.safe_load(path.read_text()) | changes
    path.write_text(yaml.safe_dump({k: v for k, v in entries.items() if v is not None}))


@pytest.mark.parametrize(("changes", "cause"), IMPOSSIBLE)
@pytest.mark.parametrize("rectified", [False, True])
def test_of_k_and_p_the_plausible_one_is_used(calibration_directory, changes, cause, rectified):
    bad = {"k": matrix(**changes).ravel(), "p": projection(**changes)}
    for name in bad:
        message = replace(make_camera_info(CAMERA), **{name: bad[name]})
        assert replace(parse_camera_info(message, rectified=rectified), distortion=()) == CAMERA
    with pytest.raises(InputError, match=f"in {'P' if rectified else 'K'}, .*{cause}"):
        parse_camera_info(replace(make_camera_info(CAMERA), **bad), rectified=rectified)
    k, p = (values.tolist() for values in bad.values())
    rewrite(calibration_directory / "rgb_camera.yaml", camera_matrix=k, projection_matrix=p)
    with pytest.raises(InputError, match=f"rgb_camera.yaml: .*{cause}"):
        read_rig(calibration_directory, rgb_rectified=rectified)


@pytest.mark.parametrize(
    "camera",
    [
        Camera(640, 576, 504.6, 504.7, 332.8, 348.8),  # well off centre
        Camera(640, 280, 520, 520, 320, 40),  # cropped on one axis
        Camera(1024, 1024, 330, 330, 512, 512, (0.02, -0.01, 0, 0, 0), fisheye=True),
        Camera(1920, 1080, 12000, 12000, 960, 540),
    ],
)
def test_unusual_cameras_are_not_refused(camera):
    assert (
        parse_camera_info(make_camera_info(camera), rectified=False).matrix.tolist()
        == camera.matrix.tolist()
    )


def test_a_matrix_written_by_columns_and_a_lens_without_rays():
    message = replace(make_camera_info(CAMERA), k=matrix().T.ravel(), p=np.zeros(12))
    assert parse_camera_info(message, rectified=True) == CAMERA
    with pytest.raises(InputError, match="distortion coefficients D"):
        parse_camera_info(replace(message, d=[-25, 8, 0, 0, 0]), rectified=False)


@pytest.mark.parametrize(
    ("name", "fisheye"),
    [("Brown Conrady", False), ("Inverse Brown Conrady", False), ("Kannala Brandt4", True)],
)
def test_lens_models_by_the_realsense_sdks_names(name, fisheye):
    message = replace(make_camera_info(CAMERA), distortion_model=name, d=[0.01, 0, 0, 0, 0])
    expected = replace(CAMERA, distortion=(0.01, 0, 0, 0, 0), fisheye=fisheye)
    assert parse_camera_info(message, rectified=False) == expected


def test_a_stereo_baseline_is_in_metres():
    message = make_camera_info(CAMERA)
    message.p[3] = -520 * 0.05
    assert get_stereo_offset(message) == pytest.approx((-0.05, 0))
    message.p[3] = -520 * 50
    with pytest.raises(InputError, match="baseline of 50 m"):
        get_stereo_offset(message)


@pytest.mark.parametrize(
    "spoil", [lambda r: r * [[np.cos(0.105)], [1], [1]], lambda r: r.round(2), lambda r: 1.01 * r]
)
def test_a_rotation_that_is_nearly_right_becomes_the_nearest(calibration_directory, spoil):
    true = cv2.Rodrigues(np.array([-0.105, 0.02, 0.3]))[0]
    rewrite(calibration_directory / "depth_to_rgb.yaml", rotation=spoil(true).tolist())
    found = read_rig(calibration_directory).depth_to_rgb.matrix[:3, :3]
    np.testing.assert_allclose(found @ found.T, np.eye(3), atol=1e-9)
    np.testing.assert_allclose(found, true, atol=0.004)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"translation": [-3.2, -0.2, 0.4]}, "baseline of 3.231 m"),
        ({"rotation": [0, 0, 1, -1, 0, 0, 0, -1, 0]}, "optical frames"),
        ({"rotation": [0] * 9}, "not a rotation"),
        ({"rotation": [1, 0, 0, 0, 0.8, 0, 0, 0, 1]}, "not a rotation"),
    ],
)
def test_a_pose_that_no_rig_has(calibration_directory, changes, cause):
    rewrite(calibration_directory / "depth_to_rgb.yaml", **changes)
    with pytest.raises(InputError, match=cause):
        read_rig(calibration_directory)


@pytest.mark.parametrize("rectified", [False, True])
def test_a_file_without_distortion_is_a_pinhole(calibration_directory, rectified):
    absent = dict.fromkeys(("distortion_model", "distortion_coefficients", "projection_matrix"))
    rewrite(calibration_directory / "rgb_camera.yaml", **absent)
    assert read_rig(calibration_directory, rgb_rectified=rectified).rgb == replace(
        RIG.rgb, distortion=()
    )
    rewrite(calibration_directory / "rgb_camera.yaml", dist_coeffs=[0.1, 0, 0, 0])
    with pytest.raises(InputError, match="no entry 'distortion_coefficients'"):
        read_rig(calibration_directory)


def kalibr_camera(camera, topic):
    return {
        "camera_model": "pinhole",
        "intrinsics": [camera.fx, camera.fy, camera.cx, camera.cy],
        "distortion_model": "radtan",
        "distortion_coeffs": list(camera.distortion),
        "resolution": list(camera.size),
        "rostopic": topic,
    }


@pytest.mark.parametrize("depth_first", [True, False])
def test_kalibrs_chain_in_either_order(tmp_path, depth_first):
    cameras = [kalibr_camera(RIG.depth, "/tof/ir"), kalibr_camera(RIG.rgb, "/cam/image_raw")]
    first, second = cameras if depth_first else cameras[::-1]
    pose = RIG.depth_to_rgb.matrix
    second["T_cn_cnm1"] = (pose if depth_first else np.linalg.inv(pose)).tolist()
    path = tmp_path / "board-camchain.yaml"
    path.write_text(yaml.safe_dump({"cam0": first, "cam1": second}))
    for rig in read_rig(path), read_rig(tmp_path):
        assert (rig.depth, rig.rgb) == (RIG.depth, RIG.rgb)
        np.testing.assert_allclose(rig.depth_to_rgb.matrix, pose, atol=1e-12)
    path.write_text(path.read_text().replace("/tof/ir", "/other"))
    with pytest.raises(InputError, match="rostopic"):
        read_rig(path)


@pytest.mark.parametrize(
    "text",
    [
        "[image]\n\nwidth\n640\n\nheight\n480\n",
        "%YAML:1.0\ncameraMatrix: !!opencv-matrix\n  data: [520, 0, 320, 0, 520, 240, 0, 0, 1]\n",
        "520 0 320\n0 520 240\n0 0 1\n",
    ],
)
def test_another_tools_file_names_the_format_that_is_expected(calibration_directory, text):
    (calibration_directory / "depth_camera.yaml").write_text(text)
    with pytest.raises(InputError, match=r"depth_camera\.yaml.*ROS's camera calibration format"):
        read_rig(calibration_directory)
