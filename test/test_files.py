"""Config, calibration and CSV files as people and spreadsheets save them."""

import argparse
from dataclasses import replace

import cv2
import numpy as np
import pytest
import yaml
from scenes import make_box_scene, make_side_by_side_rig

from dmsr_ros import files
from dmsr_ros.cli.options import add_settings_arguments, read_settings
from dmsr_ros.files.frame_table import read_frame_table
from dmsr_ros.geometry.calibration import read_rig, write_rig
from dmsr_ros.geometry.camera import Camera
from dmsr_ros.settings import Settings
from dmsr_ros.utils.errors import InputError

TABLE = """name,seconds,focal,cx,cy,x,y,z,qx,qy,qz,qw
007,1.5,500.5,320,240,0.25,0,0,0,0,0,1
008,2.5,500.5,320,240,0.5,0,0,0,0,0,1
"""
SECTION = "/**:\n  ros__parameters:\n    model: bicubic\n"


def parse_settings(tmp_path, config, *arguments):
    (tmp_path / "config.yaml").write_bytes(config.encode())
    add_settings_arguments(parser := argparse.ArgumentParser())
    return read_settings(parser.parse_args(["--config", str(tmp_path / "config.yaml"), *arguments]))


def test_png_stores_unrepresentable_depth_as_holes(tmp_path):
    depth = np.float32([[-np.inf, -1, np.nan], [np.inf, 70, 1.5]])
    files.write_depth(tmp_path / "depth.png", depth)
    assert files.read_raw_depth(tmp_path / "depth.png").tolist() == [[0, 0, 0], [0, 0, 1500]]


def test_paths_may_be_strings(tmp_path):
    (depth, rgb), rig = make_box_scene(), make_side_by_side_rig()
    files.write_depth(f"{tmp_path}/depth/a.npy", depth)
    files.write_png(f"{tmp_path}/rgb/a.png", rgb)
    write_rig(f"{tmp_path}/rig", rig)
    ((depth_path, rgb_path),) = files.pair_by_name(f"{tmp_path}/depth", f"{tmp_path}/rgb")
    np.testing.assert_array_equal(files.read_depth(str(depth_path)), depth)
    np.testing.assert_array_equal(files.read_rgb(str(rgb_path)), rgb)
    assert read_rig(f"{tmp_path}/rig").rgb == rig.rgb


@pytest.mark.parametrize(
    "text",
    [
        TABLE.replace(",", ";"),
        TABLE.replace(",", ";").replace(".", ","),
        TABLE.replace(",", "\t"),
        TABLE.replace(",", " , "),
        TABLE.upper(),
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        "\n" + TABLE.replace("\n", "\n\n") + ",,,\n",
        "sep=;\nRun 3, kitchen\n" + TABLE.replace(",", ";"),
        "# " + TABLE + "# end\n",
        TABLE.replace("\n00", "\n"),
        TABLE.replace("007", "007.png"),
        TABLE.replace("\n", ",\n"),
        TABLE.replace("qw\n", "qw\n-,s,px\n") + "Total,4,1001,640,480\n",
    ],
)
def test_frame_table_dialects(tmp_path, text):
    for name in "007", "008":
        files.write_png(tmp_path / f"rgb/{name}.png", make_box_scene()[1])
    (tmp_path / "frames.csv").write_bytes(text.encode())
    records, pinhole = read_frame_table(tmp_path / "frames.csv")
    actual = {name: (record.stamp, record.pose.translation[0]) for name, record in records.items()}
    assert actual == {"007": (1.5, 0.25), "008": (2.5, 0.5)}
    assert pinhole == (500.5, 320, 240)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TABLE.replace("2.5", "nan"), "line 3: seconds is 'nan'"),
        (TABLE.replace("2.5", '"1,002.5"'), "line 3: seconds is '1,002.5'"),
        (TABLE.replace(".", ","), "line 2"),
        (TABLE.replace("seconds", "time"), "columns name and seconds"),
    ],
)
def test_invalid_frame_table_names_cause(tmp_path, text, cause):
    (tmp_path / "frames.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_frame_table(tmp_path / "frames.csv")


@pytest.mark.parametrize(
    "config",
    [
        SECTION + "    max_depth: 4\n",
        SECTION + "  max_depth: 4\n",
        SECTION + "max_depth: 4\nauthor: me\n",
        SECTION + "other:\n  ros__parameters: {}\n  max_depth: 9\nupsample:\n  max_depth: 4\n",
        SECTION + "upsample:\n  ros_parameters:\n    max_depth: 4\n",
        SECTION + "    max_depth:\t4\t# metres\n---\n",
        SECTION + "    max_depth: 4\n    use_sim_time: true\n    qos_overrides: {/tf: {}}\n",
        "/**:\n  ros__parameters:\n  model: bicubic\n  max_depth: 4\n",
        "upsample:\n\tmodel: bicubic\n\tmax_depth: 4\n",
        "model: bicubic\nmax_depth:\xa04\n",
    ],
)
def test_config_setting_applies_at_any_indentation(tmp_path, config):
    assert parse_settings(tmp_path, config) == Settings(model="bicubic", max_depth=4)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (SECTION + "model: patch\n", "model is set both inside and outside"),
        (SECTION + "  max_dept: 4\n", "did you mean max_depth"),
        ("upsampler:\n  ros__parameters:\n    model: patch\nmax_depth: 4\n", "no section"),
    ],
)
def test_ambiguous_config_names_cause(tmp_path, config, cause):
    with pytest.raises(ValueError, match=cause):
        parse_settings(tmp_path, config)


@pytest.mark.parametrize("assignment", ["temporal:=false", "temporal=No", "temporal := off"])
def test_boolean_parameter_spellings(tmp_path, assignment):
    assert not parse_settings(tmp_path, SECTION, "-p", assignment).temporal


@pytest.mark.parametrize("principal_point", [(215, 160), (460, 350), (60, 420)])
def test_calibration_of_cropped_image_opens_with_warning(tmp_path, caplog, principal_point):
    camera = Camera(640, 480, 900, 900, *principal_point)
    write_rig(tmp_path, replace(make_side_by_side_rig(), rgb=camera))
    np.testing.assert_array_equal(read_rig(tmp_path).rgb.matrix, camera.matrix)
    assert "rgb_camera.yaml: the principal point is far off centre" in caplog.text


@pytest.mark.parametrize("is_rectified", [False, True])
def test_rectification_rotation_applies_to_rectified_image_only(tmp_path, is_rectified):
    write_rig(tmp_path, rig := make_side_by_side_rig())
    rotation, path = cv2.Rodrigues(np.array([0, 0.03, 0]))[0], tmp_path / "depth_camera.yaml"
    entries = yaml.safe_load(path.read_text()) | {"rectification_matrix": rotation.tolist()}
    path.write_text(yaml.safe_dump(entries))
    raw_point = np.array([0.1, 0.2, 1])
    point = rotation @ raw_point if is_rectified else raw_point
    actual = read_rig(tmp_path, depth_rectified=is_rectified).depth_to_rgb.matrix @ [*point, 1]
    np.testing.assert_allclose(actual, rig.depth_to_rgb.matrix @ [*raw_point, 1])
