import importlib.util
import json
import logging
import re
import subprocess
import sys
from dataclasses import fields
from xml.etree import ElementTree

import pytest
import yaml
from conftest import ROOT
from recordings import camera_records, compute_cloud_fields, make_cloud, write_bag
from scenes import make_box_scene, make_registered_rig

from dmsr_ros.node.launch_plan import READY_MESSAGE, plan_launch
from dmsr_ros.settings import Settings
from dmsr_ros.settings.configuration import (
    INPUT_TOPICS,
    list_sensor_names,
    read_parameters,
    read_preset,
)
from dmsr_ros.transport.outputs import OUTPUT_TYPES
from dmsr_ros.utils.errors import InputError

NAV2 = yaml.safe_load((ROOT / "config/nav2.yaml").read_text())
VOXEL_LAYER = NAV2["local_costmap"]["local_costmap"]["ros__parameters"]["voxel_layer"]


def get_sources(section):
    names = section["observation_sources"]
    return [section[name] for name in (names.split() if isinstance(names, str) else names)]


def test_shipped_config_equals_defaults():
    plan = plan_launch({"model": "", "rviz": ""})
    assert (Settings.from_mapping(plan.parameters), plan.topics, plan.rviz) == (
        Settings(),
        {},
        False,
    )


@pytest.mark.parametrize("sensor", list_sensor_names())
def test_presets_are_valid(sensor):
    plan = plan_launch({"sensor": sensor})
    assert Settings.from_mapping(plan.parameters).uses_confidence <= ("confidence" in plan.topics)
    assert plan.topics.keys() <= INPUT_TOPICS.keys()
    assert all(topic.startswith("/") for topic in plan.topics.values())
    if read_preset(sensor).topics["rgb"] == "none":
        assert not {"rgb", "rgb_info"} & plan.topics.keys()
    else:
        assert plan.topics["rgb_info"] == plan.topics["rgb"].rpartition("/")[0] + "/camera_info"


def test_arguments_override_config_which_overrides_preset(tmp_path):
    config = tmp_path / "mine.yaml"
    text = "/**/upsample:\n ros__parameters:\n  model: idfe\n"
    text += "  confidence_mask: 3.0\n  depth_scale: 1e-3\n"
    text += "other:\n ros__parameters:\n  sync: exact\n"
    config.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    arguments = {"sensor": "ifm_o3r", "config": str(config), "model": "patch", "namespace": "front"}
    plan = plan_launch(arguments | {"rgb_topic": "/cam/image_raw/compressed"})
    expected = Settings(
        model="patch", confidence_mask=3, depth_scale=0.001, depth_is_radial=True, restamp=True
    )
    assert Settings.from_mapping(plan.parameters) == expected
    assert plan.topics["rgb_info"] == "/cam/camera_info"


def test_config_for_another_node_is_refused(tmp_path):
    (tmp_path / "c.yaml").write_text("upsampler:\n ros__parameters:\n  model: idfe\n")
    with pytest.raises(ValueError, match="no section"):
        read_parameters(tmp_path / "c.yaml", "")


def test_bag_is_replayed_with_simulated_time(tmp_path):
    bag = write_bag(tmp_path / "my bag; ls", camera_records(2))
    plan = plan_launch({"bag": str(bag), "rviz": "True"})
    assert plan.player_command[:5] == ["ros2", "bag", "play", str(bag), "--clock"]
    assert (plan.parameters["use_sim_time"], plan.rviz_options) == (True, ["-f", "camera"])
    assert (plan.topics["depth"], plan.topics["rgb_info"]) == ("/tof/image", "/cam/camera_info")


def test_cloud_preset_bag_needs_no_colour_or_camera_info(tmp_path):
    points = make_cloud(
        compute_cloud_fields(make_box_scene(24, 32)[0], make_registered_rig().depth), frame="tof"
    )
    bag = write_bag(tmp_path / "bag", [("/cloud", 1, points), *camera_records(1)])
    plan = plan_launch({"bag": str(bag), "sensor": "maixsense_a075"})
    assert (plan.topics, plan.rviz_options) == ({"depth": "/cloud"}, ["-f", "tof"])


def test_launch_plan_imports_only_yaml(tmp_path):
    bag = write_bag(tmp_path / "bag", camera_records(2))
    program = f"""
import json, sys
sys.modules.update(dict.fromkeys(["rosbags", "mcap", "numba", "numpy", "cv2", "onnx"]))
from dmsr_ros.node.launch_plan import plan_launch
print(json.dumps(plan_launch({{"bag": {str(bag)!r}}}).topics))
"""
    assert (
        json.loads(subprocess.check_output([sys.executable, "-c", program]))["depth"]
        == "/tof/image"
    )


def test_missing_bag_topic_error_lists_available_topics(tmp_path):
    bag = write_bag(tmp_path / "bag", camera_records(2))
    with pytest.raises(InputError, match=r"^\S+ has no depth topic /absent.*/tof/image"):
        plan_launch({"bag": str(bag), "depth_topic": "/absent"})


def test_oak_preset_uses_colour_camera_info_for_depth():
    plan = plan_launch({"sensor": "oak_tof"})
    assert plan.topics["depth_info"] == plan.topics["rgb_info"]
    assert plan.parameters["depth_geometry"] == "rectified"


def test_gazebo_preset_publishes_in_an_optical_frame():
    plan = plan_launch({"sensor": "gazebo"})
    assert plan.rviz_options == ["-f", plan.parameters["output_frame"]]
    assert "optical" in plan.parameters["output_frame"]


def test_package_declares_launch_dependencies():
    dependencies = {
        entry.text for entry in ElementTree.parse(ROOT / "package.xml").iter("exec_depend")
    }
    assert {
        "rviz2",
        "ros2bag",
        "rosbag2_storage_default_plugins",
        "rosbag2_storage_mcap",
    } <= dependencies


def test_rviz_and_nav2_topics_exist():
    displays = yaml.safe_load((ROOT / "config/upsample.rviz").read_text())["Visualization Manager"][
        "Displays"
    ]
    assert {display["Topic"]["Value"] for display in displays} <= {"depth/image_raw", *OUTPUT_TYPES}
    sources = [
        *get_sources(VOXEL_LAYER),
        *get_sources(NAV2["collision_monitor"]["ros__parameters"]),
    ]
    assert {source["topic"] for source in sources} == {"/upsampled/obstacles"}
    assert "upsampled/obstacles" in OUTPUT_TYPES


def test_floor_clears_costmap_without_marking():
    """Nav2 drops a source's points below its lowest height before it traces rays."""
    (marking,) = (source for source in get_sources(VOXEL_LAYER) if source["marking"])
    (clearing,) = (source for source in get_sources(VOXEL_LAYER) if source["clearing"])
    assert clearing["min_obstacle_height"] < -0.1 < 0.03 < marking["min_obstacle_height"]
    assert clearing["raytrace_max_range"] > marking["obstacle_max_range"]


def test_costmap_window_covers_the_marking_range():
    costmap = NAV2["local_costmap"]["local_costmap"]["ros__parameters"]
    marking_range = VOXEL_LAYER["tof_marking"]["obstacle_max_range"]
    assert min(costmap["width"], costmap["height"]) / 2 >= marking_range


def test_collision_threshold_is_below_nav2s_default_on_every_distribution():
    polygon = NAV2["collision_monitor"]["ros__parameters"]["approach"]
    assert 1 < polygon["min_points"] == polygon["max_points"] + 1 < 4


@pytest.mark.parametrize("sensor", ["azure_kinect", "ifm_o3r", "kinect_v2", "orbbec_femto"])
def test_colour_presets_read_amplitude_unless_disabled(sensor):
    assert {"rgb", "amplitude"} <= plan_launch({"sensor": sensor}).topics.keys()
    assert "amplitude" not in plan_launch({"sensor": sensor, "amplitude_topic": "none"}).topics


def test_presets_with_device_stamps_set_restamp():
    restamped = {
        name for name in list_sensor_names() if read_preset(name).parameters.get("restamp")
    }
    assert restamped == {"ifm_o3r", "maixsense_a075"}


def test_manual_gives_each_parameters_type_and_each_topics_type():
    manual = (ROOT / "docs/node.md").read_text()
    type_names = {str: "string", bool: "bool", int: "integer", float: "double"}
    for option in fields(Settings):
        assert re.search(rf"`{option.name}`[^|]*\| {type_names[type(option.default)]} \|", manual)
    for topic, type_name in OUTPUT_TYPES.items():
        assert f"| `{topic}` | `{type_name}` |" in manual


@pytest.fixture
def launch_file():
    pytest.importorskip("launch_ros")
    spec = importlib.util.spec_from_file_location("upsample", ROOT / "launch/upsample.launch.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    yield module
    logging.setLoggerClass(logging.Logger)  # with that of `launch`, caplog would hear nothing


def test_launch_file_starts_node_and_rviz(launch_file):
    from launch import LaunchContext

    context = LaunchContext()
    context.launch_configurations.update(dict.fromkeys(launch_file.ARGUMENTS, ""), rviz="true")
    assert [node.node_executable for node in launch_file.create_actions(context)] == [
        "upsample_node",
        "rviz2",
    ]


def test_playback_waits_for_ready_message(launch_file, tmp_path):
    from launch import LaunchDescription, LaunchService
    from launch.actions import ExecuteProcess

    order = tmp_path / "order"
    script = f'echo compiling >&2; sleep 0.3; echo node >> "$0"; echo "{READY_MESSAGE}" >&2'
    node = ExecuteProcess(cmd=["sh", "-c", script, str(order)])
    player = ["sh", "-c", 'echo player >> "$0"', str(order)]
    service = LaunchService()
    service.include_launch_description(
        LaunchDescription([launch_file.create_player_handler(node, player), node])
    )
    assert service.run() == 0
    assert order.read_text().split() == ["node", "player"]
