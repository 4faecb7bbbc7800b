import gc
import os
import socket
from contextlib import suppress
from pathlib import Path

import pytest

from dmsr_ros.node.dds import restrict_to_localhost


def claim_domain(claim):
    """A DDS domain that is ours while the socket `claim` is open."""
    for domain in range(70, 102):
        with suppress(OSError):
            claim.bind(("127.0.0.1", 7409 + 250 * domain))  # in the domain's range, but unused
            return domain
    raise RuntimeError("too many test runs at once")


ROOT = Path(__file__).resolve().parents[1]
restrict_to_localhost()
# The tests publish on /tf_static and look for cameras. They must meet neither a robot that runs on
# this machine, nor each other's.
CLAIM = socket.socket(type=socket.SOCK_DGRAM)
os.environ["ROS_DOMAIN_ID"] = str(claim_domain(CLAIM))
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# On a busy machine, the threads of torch and of NumPy wait on each other. Both read this on import.
os.environ["OMP_NUM_THREADS"] = "1"
# Subprocesses test this checkout, wherever they run.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))


def pytest_collection_finish():
    # A collection of all that is imported stalls a test's camera for longer than the node waits.
    gc.freeze()


@pytest.fixture(scope="session")
def realtime():
    from dmsr_ros import Upsampler

    return Upsampler(backend="cpu")


@pytest.fixture(scope="session")
def data():
    directory = ROOT.parent / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the public data sets are not beside the checkout")
    return directory


@pytest.fixture(autouse=True)
def isolate_engine_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
