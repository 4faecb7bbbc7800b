"""Upsampling of depth that is already registered to a colour image."""

import os

import numpy as np

from dmsr_ros.geometry.depth_frame import DepthFrame
from dmsr_ros.geometry.rig import check_ratio
from dmsr_ros.models import BASELINES
from dmsr_ros.pipeline.postprocessing import postprocess_depth
from dmsr_ros.pipeline.prediction import open_method
from dmsr_ros.settings import BACKENDS


class Upsampler:
    """Upsamples depth to the size of a colour image of the same view.

    `model` is a name from `dmsr_ros.models.MODELS`, or a file from `dmsr train`. `threads` limits
    the CPU threads, and 0 allows all. Raises `ValueError` for a bad name or file, and
    `BackendError` if the backend cannot run: there is no fallback.
    """

    def __init__(
        self, model: str | os.PathLike[str] = "realtime", backend: str = "auto", *, threads: int = 0
    ) -> None:
        if backend not in BACKENDS:
            raise ValueError(f"backend {backend!r} is not one of {', '.join(BACKENDS)}")
        self.model = os.fspath(model)
        self._method = open_method(self.model, backend, threads)

    @property
    def backend(self) -> str:
        """The backend in use: with `auto`, `cpu` until an engine is built."""
        return self._method.backend

    def is_ready(self, height: int, width: int) -> bool:
        """Return False if a call at this size would wait for an engine, and start its build."""
        return self._method.is_ready(height, width)

    def __call__(self, depth: np.ndarray, rgb: np.ndarray) -> np.ndarray:
        """Return float32 metres at the size of `rgb`, NaN where unknown.

        `depth` is (height, width) float metres, with holes as NaN, 0 or ±inf. `rgb` is uint8 RGB,
        1 to 16 times as large. Raises `TypeError` or `ValueError` for other inputs.
        """
        for name, array in (("depth", depth), ("rgb", rgb)):
            if not isinstance(array, np.ndarray):
                raise TypeError(f"{name} must be a NumPy array, not {type(array).__name__}")
        if depth.dtype.kind != "f":
            raise TypeError(
                f"depth must be float32 metres, not {depth.dtype}: divide millimetres by 1000"
            )
        if rgb.dtype != np.uint8:
            raise TypeError(f"rgb must be uint8, not {rgb.dtype}")
        if depth.ndim != 2:
            raise ValueError(f"depth must have the shape (height, width), not {depth.shape}")
        if rgb.shape[2:] != (3,):
            raise ValueError(f"rgb must have the shape (height, width, 3), not {rgb.shape}")
        check_ratio(depth, rgb)
        frame = DepthFrame(depth)
        predicted = self._method.predict_depth(frame, rgb, None)
        return postprocess_depth(*predicted, frame, is_baseline=self.model in BASELINES).depth

    def close(self) -> None:
        """Release GPU memory. Call it on the thread that used the GPU."""
        self._method.close()
