"""Loads the compiled loops, and compiles the missing ones in a subprocess.

In the node's own process, Numba's compiler would hold the GIL against the frames, and keep 200 MB.
"""

import gc
import os
import subprocess
import sys
import threading
from typing import Any

from dmsr_ros.pipeline import Pipeline
from dmsr_ros.settings import Settings
from dmsr_ros.utils.jit import event
from dmsr_ros.utils.process import trim_heap


class _CacheMiss(BaseException):
    """No `Exception`, so that no stage takes it for a fault and falls back."""


class _CacheMissListener(event.Listener):  # type: ignore[misc]
    """Aborts each compilation on this thread whose result a subprocess could cache."""

    def __init__(self) -> None:
        self._thread_id = threading.get_ident()

    def on_start(self, started: Any) -> None:
        if threading.get_ident() == self._thread_id and started.data["dispatcher"].stats.cache_path:
            raise _CacheMiss

    def on_end(self, ended: Any) -> None:
        pass


def run_warm_up(method_name: str) -> None:
    """Call this warm-up method of `Pipeline`. If the subprocess fails, this process compiles."""
    warm_up = getattr(_create_pipeline(), method_name)
    try:
        with event.install_listener("numba:compile", _CacheMissListener()):
            warm_up()
    except _CacheMiss:
        with subprocess.Popen(
            [sys.executable, "-m", __name__, method_name],
            stdin=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # it ends with the node, and needs no Ctrl-C
        ) as process:
            process.wait()
        warm_up()
    gc.freeze()  # a full collection of Numba's objects would hold the GIL for three frames
    trim_heap()


def _create_pipeline() -> Pipeline:
    return Pipeline(Settings(model="nearest", allow_fallback=False))  # which loads nothing


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the parent's end of the pipe closes
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    getattr(_create_pipeline(), sys.argv[1])()
