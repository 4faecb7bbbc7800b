import fcntl
import json
import os
import socket
from pathlib import Path
from xml.etree import ElementTree

import pytest
from conftest import claim_domain

from dmsr_ros.node import dds
from dmsr_ros.node.dds import build_profile, configure_large_messages, remove_stale_segments

MB = 1 << 20


def parse_profile(environment, buffer_limit=4 * MB, free_memory=4000 * MB):
    root = ElementTree.fromstring(build_profile(environment, buffer_limit, free_memory))
    return {element.tag.partition("}")[2]: element.text for element in root.iter()}


def test_profile_binds_to_loopback_only_with_ros_localhost_only():
    assert "address" not in parse_profile({})
    assert "address" not in parse_profile({"ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST"})
    assert parse_profile({"ROS_LOCALHOST_ONLY": "1"})["address"] == "127.0.0.1"


def test_profile_has_no_reader_locator():
    """Fast DDS 2.6 would give it the port of the first process on the machine."""
    assert "defaultUnicastLocatorList" in parse_profile({})
    assert "unicastLocatorList" not in parse_profile({})


def test_only_large_unlocked_segments_are_removed(tmp_path):
    sizes = {"fastrtps_dead": 24 * MB, "fastdds_dead": 24 * MB, "fastrtps_a1": 24 * MB}
    sizes |= {"fastrtps_05": MB // 2, "fastrtps_port7411": 24 * MB, "other_dead": 24 * MB}
    for name, size in sizes.items():
        (tmp_path / f"{name}_el").touch()
        (tmp_path / name).touch()
        os.truncate(tmp_path / name, size)
    with (tmp_path / "fastrtps_a1_el").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        remove_stale_segments(tmp_path)
    remaining = {path.name.removesuffix("_el") for path in tmp_path.iterdir()}
    assert sizes.keys() - remaining == {"fastrtps_dead", "fastdds_dead"}


@pytest.mark.parametrize("rmw_name", ["rmw_fastrtps_cpp", "rmw_cyclonedds_cpp"])
def test_small_buffer_is_reported_for_udp_middleware(monkeypatch, rmw_name):
    monkeypatch.setattr(dds, "can_configure", lambda: "fastrtps" in rmw_name)
    monkeypatch.setattr(dds, "get_buffer_limit", lambda: 212992)
    assert "sudo sysctl -w net.core.rmem_max=" in dds.get_buffer_warning(rmw_name)
    assert dds.get_buffer_warning("rmw_zenoh_cpp") == ""
    monkeypatch.setattr(dds, "get_buffer_limit", lambda: 4 * MB)
    assert dds.get_buffer_warning(rmw_name) == ""


def test_buffer_limit_is_measured_without_procfs(monkeypatch, tmp_path):
    limit = Path("/proc/sys/net/core/rmem_max")
    if not limit.exists():
        pytest.skip("the kernel's limit is not there to compare with")
    expected = min(int(limit.read_text()), dds.SOCKET_BUFFER_BYTES)

    def hide_limit(function):
        return lambda path, *args, **options: function(
            tmp_path / "absent" if path == limit else path, *args, **options
        )

    for name in ("exists", "open"):
        monkeypatch.setattr(Path, name, hide_limit(getattr(Path, name)))
    for variable in dds._USER_VARIABLES:
        monkeypatch.delenv(variable, raising=False)
    assert dds.can_configure()
    assert dds.get_buffer_limit() == expected


def test_profile_respects_buffer_and_shared_memory_limits():
    default_profile = parse_profile({}, buffer_limit=212992)
    assert "udpv4" in default_profile  # through shared memory, colour would overwrite depth
    assert default_profile["receiveBufferSize"] == "212992"
    assert parse_profile({}, free_memory=64 * MB)["segment_size"] == str(16 * MB)


@pytest.mark.parametrize(
    "variable", ["FASTRTPS_DEFAULT_PROFILES_FILE", "FASTDDS_BUILTIN_TRANSPORTS"]
)
def test_user_configuration_is_preserved(monkeypatch, variable):
    monkeypatch.setenv(variable, "mine")
    before = dict(os.environ)
    with configure_large_messages():
        assert os.environ == before


def test_localhost_restriction_removes_remote_peers_and_the_zenoh_router(monkeypatch):
    remote_peers = {
        "ROS_STATIC_PEERS": "robot.invalid",
        "ROS_DISCOVERY_SERVER": "robot.invalid:11811",
        "CYCLONEDDS_URI": "robot.invalid.xml",
        "ZENOH_SESSION_CONFIG_URI": "robot.invalid.json5",
        "ZENOH_CONFIG_OVERRIDE": 'connect/endpoints=["tcp/robot.invalid:7447"]',
    }
    monkeypatch.setattr(os, "environ", remote_peers)
    dds.restrict_to_localhost()
    assert "invalid" not in str(os.environ)
    assert int(os.environ["ZENOH_ROUTER_CHECK_ATTEMPTS"]) < 0
    pairs = (pair.split("=") for pair in os.environ["ZENOH_CONFIG_OVERRIDE"].split(";"))
    config = {key: json.loads(value) for key, value in pairs}
    (endpoint,) = config["listen/endpoints"]
    assert config["connect/endpoints"] == [endpoint]
    assert endpoint.startswith("tcp/127.0.0.1:")
    assert not endpoint.endswith(":7447")
    assert config["scouting/multicast/enabled"] is config["listen/exit_on_failure"] is False


def test_each_test_run_has_a_unique_domain():
    with socket.socket(type=socket.SOCK_DGRAM) as another:
        assert int(os.environ["ROS_DOMAIN_ID"]) not in (0, claim_domain(another))
