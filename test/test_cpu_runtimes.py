import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import MagicMock

import numpy as np
import pytest

from dmsr_ros.inference import cpu, runtimes, selection
from dmsr_ros.inference.backend import BackendError
from dmsr_ros.inference.cpu import OnnxRuntimeBackend
from dmsr_ros.inference.inputs import build_example_inputs
from dmsr_ros.models import model_files
from dmsr_ros.node.installation_check import check_runtimes
from dmsr_ros.weights import read_weights

WEIGHTS = read_weights(model_files("realtime")[0])
INPUTS = build_example_inputs(32, 48, WEIGHTS.inputs)
ABORT = "import os, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); os.abort()"


@pytest.fixture(autouse=True)
def prefer_openvino(monkeypatch):
    monkeypatch.setattr(selection, "get_preferred_cpu_runtime", lambda: "openvino")


@pytest.fixture
def install_module(monkeypatch, tmp_path):
    """Shadow a runtime with a module of the given source."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(runtimes, "get_runtime_error", runtimes.get_runtime_error.__wrapped__)
    return lambda name, source: (tmp_path / f"{name}.py").write_text(source)


@pytest.fixture
def infer_mock(monkeypatch):
    """The `infer` of a mock of OpenVINO."""
    core = MagicMock()
    monkeypatch.setattr(
        cpu,
        "load_runtime",
        lambda name: core if name == "openvino" else runtimes.load_runtime(name),
    )
    return core.compile_model.return_value.create_infer_request.return_value.infer


@pytest.mark.parametrize(
    ("source", "cause"), [(ABORT, "Aborted"), ("raise OSError('no libtbb')", "no libtbb")]
)
def test_broken_openvino_falls_back_to_onnx_runtime(install_module, caplog, source, cause):
    install_module("openvino", source)
    output = selection.open_backend("cpu", WEIGHTS).run_network(INPUTS)
    np.testing.assert_array_equal(output, OnnxRuntimeBackend(WEIGHTS).run_network(INPUTS))
    assert cause in caplog.text


def test_abort_in_both_runtimes_is_reported(install_module):
    install_module("openvino", ABORT)
    install_module("onnxruntime", ABORT)
    with pytest.raises(BackendError, match="onnxruntime does not work on this machine: Aborted"):
        selection.open_backend("cpu", WEIGHTS)
    assert [finding.level for finding in check_runtimes()] == ["FAULT", "FAULT"]


def test_openvino_is_dropped_only_after_onnx_runtime_succeeds(infer_mock):
    infer_mock.side_effect = RuntimeError("no kernel")
    backend = selection.open_backend("cpu", WEIGHTS)
    with pytest.raises(BackendError):
        backend.run_network(INPUTS | {"smooth": INPUTS["smooth"][0]})
    for _ in range(2):
        np.testing.assert_array_equal(
            backend.run_network(INPUTS), OnnxRuntimeBackend(WEIGHTS).run_network(INPUTS)
        )
    assert infer_mock.call_count == 2


def test_only_first_inference_is_serialized(infer_mock):
    lock, barrier = threading.Lock(), threading.Barrier(2, timeout=60)
    output = [np.ones((1, 1, 32, 48), np.float32)]

    def run_exclusively(*_, **__):
        assert lock.acquire(blocking=False)
        time.sleep(0.1)
        lock.release()
        return output

    def run_concurrently(*_, **__):
        barrier.wait()
        return output

    backends = [cpu.OpenVinoBackend(WEIGHTS) for _ in range(2)]
    with ThreadPoolExecutor(2) as threads:
        for infer_mock.side_effect in (run_exclusively, run_concurrently):
            assert (
                len(list(threads.map(lambda backend: backend.run_network(INPUTS), backends))) == 2
            )
