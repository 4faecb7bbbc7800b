import subprocess
import sys
import time

import pytest
from scenes import downsample_area, make_box_scene, make_registered_rig

from dmsr_ros.cli import main


@pytest.fixture
def without_ros(monkeypatch):
    monkeypatch.setitem(sys.modules, "rclpy", None)


def test_doctor_passes_without_ros_or_gpu(without_ros, capsys):
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert "ok    realtime on cpu" in output
    assert "note  rclpy" in output


def test_missing_library_is_reported_with_its_package(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "skimage", None)
    assert main(["doctor"]) == 1
    assert "pip install scikit-image" in capsys.readouterr().out


def test_requested_backend_is_required(without_ros, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    assert main(["doctor", "--backend", "tensorrt"]) == 1
    assert "FAULT realtime on tensorrt" in capsys.readouterr().out


@pytest.mark.ros
def test_other_middleware_is_not_checked_as_fast_dds(monkeypatch):
    pytest.importorskip("rclpy")
    from dmsr_ros.node import camera_check

    monkeypatch.setattr(camera_check, "get_rmw_implementation_identifier", lambda: "rmw_zenoh_cpp")
    level, subject, text = camera_check.check_middleware()
    assert (level, subject) == ("note", "rmw_zenoh_cpp")
    assert "only Fast DDS" in text


@pytest.mark.ros
def test_live_camera_is_detected_and_its_fault_reported():
    pytest.importorskip("rclpy")
    from dmsr_ros.node.harness import make_camera_messages, run_node_process

    truth, rgb = make_box_scene()
    messages = make_camera_messages(downsample_area(truth, 4), rgb, make_registered_rig())
    messages["depth"].header.frame_id = "tof"
    command = [sys.executable, "-m", "dmsr_ros", "doctor", "--backend", "cpu"]
    with (
        run_node_process({"model": "nearest"}, subprocess.DEVNULL) as harness,
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as doctor,
    ):
        while doctor.poll() is None:
            harness.publish_messages(messages)
            time.sleep(0.05)
        last_line = doctor.stdout.read().splitlines()[-1]
    assert doctor.returncode == 1
    assert "/depth/image_raw with " in last_line
    assert "from 'tof' to 'camera'" in last_line
