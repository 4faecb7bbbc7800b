"""Load a CPU runtime, after a self-test in a subprocess has shown that it works.

A runtime that is incompatible with the machine aborts the process, which no `except` catches.
ONNX Runtime 1.19 to 1.26 do so on a Jetson with cores offline.
"""

import os
import signal
import subprocess
import sys
from functools import cache
from typing import Any

from dmsr_ros.inference.backend import BackendError
from dmsr_ros.utils.process import hide_module

OPENVINO, ONNX_RUNTIME = "openvino", "onnxruntime"
_SELF_TEST_TIMEOUT_S = 120
_SELF_TEST_GRAPH = (
    '<ir_version: 8, opset_import: ["": 17]> test (float[4] x) => (float[4] y) {y = Exp(x)}'
)


def load_runtime(name: str) -> Any:
    """Return OpenVINO's `Core` or the module `onnxruntime`, or raise `BackendError`."""
    if error := get_runtime_error(name):
        raise BackendError(f"backend cpu: {error}")
    return _import_runtime(name)


@cache
def get_runtime_error(name: str) -> str:
    """Return the cause if the self-test fails, and otherwise an empty string."""
    import onnx.parser  # here, because the self-test would take three times as long with it

    try:
        process = subprocess.run(
            [sys.executable, "-m", __name__, name],
            input=onnx.parser.parse_model(_SELF_TEST_GRAPH).SerializeToString(),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            capture_output=True,
            timeout=_SELF_TEST_TIMEOUT_S,
            start_new_session=True,  # Ctrl-C would look like a crash
            check=False,
        )
    except subprocess.TimeoutExpired:
        return f"{name} hangs on this machine"
    if not process.returncode:
        return ""
    cause = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    if process.returncode < 0:
        cause = f"{signal.strsignal(-process.returncode)}. {cause}".strip()
    return f"{name} does not work on this machine: {cause}"


@cache
def _import_runtime(name: str) -> Any:
    """Disable telemetry, which both runtimes send by default, and import one."""
    if name == ONNX_RUNTIME:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        return onnxruntime
    with hide_module("openvino_telemetry"):
        import openvino
    return openvino.Core()


def _run_self_test(name: str, graph: bytes) -> None:
    runtime = _import_runtime(name)
    if name == ONNX_RUNTIME:
        runtime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    else:
        runtime.compile_model(runtime.read_model(graph), "CPU")


if __name__ == "__main__":
    _run_self_test(sys.argv[1], sys.stdin.buffer.read())
