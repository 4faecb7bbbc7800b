"""The environment for ROS: large messages on Fast DDS, isolation from other hosts, and logging.

A default Fast DDS process sends through one 512 kB shared-memory segment, in which a colour image
overwrites the depth image before it. So the node receives over UDP, into a large socket buffer,
and sends through a segment that holds a whole frame. Its peers need no configuration.
"""

import fcntl
import os
import re
import shutil
import socket
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

SEGMENT_BYTES = 24 << 20  # all outputs of a 720p frame
SOCKET_BUFFER_BYTES, MIN_SOCKET_BUFFER_BYTES = 16 << 20, 2 << 20
SHARED_MEMORY_DIRECTORY = Path("/dev/shm")
_PROFILE_VARIABLES = ("FASTRTPS_DEFAULT_PROFILES_FILE", "FASTDDS_DEFAULT_PROFILES_FILE")  # 2.x, 3.x
_USER_VARIABLES = (*_PROFILE_VARIABLES, "FASTDDS_BUILTIN_TRANSPORTS", "ROS_DISCOVERY_SERVER")
_USER_FILES = ("DEFAULT_FASTRTPS_PROFILES.xml", "DEFAULT_FASTDDS_PROFILES.xml")

# The locator is the participant's: Fast DDS 2.6 gives a reader's own one a port that may be taken.
_PROFILE = """<?xml version="1.0" encoding="UTF-8"?>
<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <transport_descriptors>
    <transport_descriptor>
      <transport_id>shm</transport_id><type>SHM</type>
      <segment_size>{segment}</segment_size><port_queue_capacity>4096</port_queue_capacity>
    </transport_descriptor>
    <transport_descriptor>
      <transport_id>udp</transport_id><type>UDPv4</type>
      <receiveBufferSize>{buffer}</receiveBufferSize>{interfaces}
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="dmsr_ros" is_default_profile="true"><rtps>
    <userTransports><transport_id>shm</transport_id><transport_id>udp</transport_id></userTransports>
    <useBuiltinTransports>false</useBuiltinTransports>
    <defaultUnicastLocatorList><locator><udpv4/></locator></defaultUnicastLocatorList>
  </rtps></participant>
</profiles>
"""
_LOOPBACK = "<interfaceWhiteList><address>127.0.0.1</address></interfaceWhiteList>"


def build_profile(environment: Mapping[str, str], buffer_bytes: int, free_shm_bytes: int) -> str:
    """Return the Fast DDS profile for this socket buffer size and this much free shared memory."""
    # Not for a discovery range of LOCALHOST, which still admits hosts that list us as a peer.
    interfaces = _LOOPBACK if environment.get("ROS_LOCALHOST_ONLY") == "1" else ""
    segment_bytes = max(min(SEGMENT_BYTES, free_shm_bytes // 4), 1 << 19)  # Docker gives 64 MB
    return _PROFILE.format(segment=segment_bytes, buffer=buffer_bytes, interfaces=interfaces)


def can_configure() -> bool:
    """Return whether there is shared memory, and the user has not configured Fast DDS."""
    user_settings = *map(os.environ.get, _USER_VARIABLES), *map(os.path.exists, _USER_FILES)
    return not any(user_settings) and SHARED_MEMORY_DIRECTORY.exists()


def get_buffer_limit() -> int:
    """Return the bytes that a socket is granted. A container may hide `rmem_max`, yet obey it."""
    with socket.socket(type=socket.SOCK_DGRAM) as udp_socket:
        udp_socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, SOCKET_BUFFER_BYTES)
        return udp_socket.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF) // 2  # Linux doubles it


def get_buffer_warning(rmw_name: str) -> str:
    """Return a warning if `rmw_name` receives images over UDP and the kernel would lose them."""
    uses_udp = "cyclonedds" in rmw_name or ("fastrtps" in rmw_name and can_configure())
    if not uses_udp or get_buffer_limit() >= MIN_SOCKET_BUFFER_BYTES:
        return ""
    return (
        f"net.core.rmem_max is {get_buffer_limit()}, too small for camera images, so some will be "
        f"lost: run `sudo sysctl -w net.core.rmem_max={SOCKET_BUFFER_BYTES}` and restart the node"
    )


@contextmanager
def configure_large_messages() -> Iterator[None]:
    """Apply our profile to nodes created in the block, unless the user has configured Fast DDS."""
    if not can_configure():
        yield
        return
    variable = _PROFILE_VARIABLES[os.environ.get("ROS_DISTRO") not in ("humble", "iron", "jazzy")]
    remove_stale_segments()
    free_shm_bytes = shutil.disk_usage(SHARED_MEMORY_DIRECTORY).free
    with tempfile.NamedTemporaryFile("w", suffix=".xml") as file:
        print(build_profile(os.environ, get_buffer_limit(), free_shm_bytes), file=file, flush=True)
        os.environ[variable] = file.name
        try:
            yield
        finally:
            del os.environ[variable]


def remove_stale_segments(directory: Path = SHARED_MEMORY_DIRECTORY) -> None:
    """Delete Fast DDS segments over 1 MB whose owner was killed, and so has released its lock."""
    for segment in directory.iterdir():
        with suppress(OSError):  # locked, another user's, or deleted already
            is_segment = re.fullmatch(r"fast(rtps|dds)_[0-9a-f]+", segment.name)
            if is_segment and segment.stat().st_size > 1 << 20:
                with Path(f"{segment}_el").open("rb") as lock_file:
                    fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    segment.unlink()
                    Path(lock_file.name).unlink()


def ensure_log_directory() -> None:
    """Point ROS at a temporary log directory if its own is unwritable, or it would not start."""
    try:
        directory = Path(os.environ.get("ROS_HOME") or "~/.ros", "log").expanduser()
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except (OSError, RuntimeError):  # the latter if there is no home directory
        os.environ["ROS_LOG_DIR"] = os.environ.get("ROS_LOG_DIR") or tempfile.mkdtemp("-ros-log")


def restrict_to_localhost() -> None:
    """Let this process and its children find each other, and no other host, on any middleware."""
    peer_variables = "ROS_STATIC_PEERS", "ROS_DISCOVERY_SERVER", "CYCLONEDDS_URI"
    for variable in (*peer_variables, *_PROFILE_VARIABLES, "ZENOH_SESSION_CONFIG_URI"):
        os.environ.pop(variable, None)
    os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
    if os.environ.get("ROS_DISTRO") == "humble":
        os.environ["ROS_LOCALHOST_ONLY"] = "1"
    # Zenoh ignores both, and its router may lead to other hosts. So no router is used: the first
    # session listens on a free loopback port, and the others connect to that.
    with socket.create_server(("127.0.0.1", 0)) as server:
        endpoints = f'["tcp/127.0.0.1:{server.getsockname()[1]}"]'
    os.environ["ZENOH_ROUTER_CHECK_ATTEMPTS"] = "-1"
    os.environ["ZENOH_CONFIG_OVERRIDE"] = (
        f'mode="peer";connect/endpoints={endpoints};listen/endpoints={endpoints};'
        "listen/exit_on_failure=false;scouting/multicast/enabled=false"
    )
