"""The interface of an inference runtime."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

Inputs = Mapping[str, np.ndarray]  # by ONNX input name, as `build_network_inputs` returns them
OUTPUT_NAME = "depth"
PROBABILITY_OVERSHOOT = 1e-3  # by which a runtime's approximate sigmoid may exceed 0 and 1
_Built = TypeVar("_Built")


class BackendError(RuntimeError):
    """A network cannot run, or returned an invalid result."""


class RejectedModelError(BackendError):
    """The backend itself works, but not with this model."""


@contextmanager
def wrap_backend_errors(backend: str) -> Iterator[None]:
    """Convert any exception to `BackendError`: each runtime raises classes of its own."""
    try:
        yield
    except BackendError:
        raise
    except Exception as error:
        raise BackendError(f"backend {backend}: {type(error).__name__}: {error}") from error


def start_build(build: Callable[[], _Built]) -> Future[_Built]:
    """Run `build` on a daemon thread, which, unlike a pool's, does not delay the exit."""
    future: Future[_Built] = Future()

    def run_build() -> None:
        try:
            future.set_result(build())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run_build, daemon=True).start()
    return future


class Backend(ABC):
    """Runs one weights file. Concurrent calls are serialized, because buffers are reused."""

    name: str

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def is_ready(self, height: int, width: int) -> bool:
        """Return whether this padded size runs without an engine build, or else start one."""
        return True

    def get_device_network(self) -> Any:
        """Return the `DeviceNetwork` that ran the last frame, or None if there is none."""
        return None

    def run_network(self, inputs: Inputs) -> np.ndarray:
        """Return a new (1, channels, height, width) float32 array: depth, then probabilities.

        Raises `BackendError` if the runtime fails, or if any value is out of range.
        """
        with self._lock, wrap_backend_errors(self.name):
            output = self._execute_graph(inputs)
        depth, probabilities = output[0, 0], output[0, 1:]
        if not (depth.min() > 0 and depth.max() < np.inf):
            raise BackendError(f"backend {self.name} returned non-finite or non-positive depth")
        lowest, highest = probabilities.min(initial=0), probabilities.max(initial=1)
        if not (lowest >= -PROBABILITY_OVERSHOOT and highest <= 1 + PROBABILITY_OVERSHOOT):
            raise BackendError(f"backend {self.name} returned probabilities outside 0 to 1")
        return output

    @abstractmethod
    def _execute_graph(self, inputs: Inputs) -> np.ndarray: ...

    def close(self) -> None:  # noqa: B027  (only GPU backends hold anything to release)
        """Release device memory."""
