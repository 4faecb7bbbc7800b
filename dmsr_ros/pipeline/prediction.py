"""Load the configured model and run it, with the patch method as its fallback."""

import time

import numpy as np

from dmsr_ros.geometry.depth_frame import DepthFrame
from dmsr_ros.geometry.sensor_statistics import SensorStatistics
from dmsr_ros.inference.backend import BackendError, wrap_backend_errors
from dmsr_ros.inference.method import InterpolationMethod, Method
from dmsr_ros.models import is_guided_model, model_files
from dmsr_ros.pipeline.dense import DenseInputs, DenseOutputs
from dmsr_ros.pipeline.device.stages import DeviceStages
from dmsr_ros.pipeline.views import Views
from dmsr_ros.settings import Settings
from dmsr_ros.utils.errors import InputError

RETRY_INTERVAL_S = 5.0  # between attempts to load a model


class NoFallbackError(InputError):
    """The model cannot process this frame, and `allow_fallback` is false."""


def open_method(model: str, backend: str, threads: int) -> Method:
    """Load `model`. Raises `ValueError` for a bad name or file, and else `BackendError`."""
    paths = model_files(model)
    if is_guided_model(model):
        with wrap_backend_errors(backend):  # the patch method must run where onnx is broken
            from dmsr_ros.inference.guided import GuidedMethod
        return GuidedMethod(paths, backend, threads)
    if backend not in ("auto", "cpu"):
        raise BackendError(f"model {model} runs on the CPU only, not on backend {backend}")
    if not paths:
        return InterpolationMethod(is_bicubic=model == "bicubic")
    from dmsr_ros.inference.patch.dictionary import read_dictionary
    from dmsr_ros.inference.patch.method import PatchMethod

    method = PatchMethod(read_dictionary(paths[0]), threads)
    method.weights_name = paths[0].name
    return method


class DepthPredictor:
    """The model of one `Settings`. See `Pipeline` for `offline`.

    A model that fails to load is retried later, unless `must_load`, `offline` or
    `allow_fallback=False` makes the constructor raise the error.
    """

    def __init__(self, settings: Settings, *, offline: bool, must_load: bool = False) -> None:
        model_files(settings.model)  # an unknown name always raises
        self.settings, self._offline = settings, offline
        self._is_required = offline or not settings.allow_fallback
        self.method: Method | None = None
        self._device_stages = DeviceStages(offline=offline)
        self.max_factor = 0  # see `Pipeline.limit_working_size`
        self.weights_name, self._load_error, self._retry_time = "", "", 0.0
        self._load_method(must_load or self._is_required)
        self._fallback = (
            open_method("patch", "cpu", settings.threads) if settings.allow_fallback else None
        )

    def predict_depth(
        self, frame: DepthFrame, guide: np.ndarray, statistics: SensorStatistics, has_guide: bool
    ) -> tuple[np.ndarray, np.ndarray | None, str]:
        """Return the output of `Method.predict_depth`, and the reason for a fallback or "".

        Raises `NoFallbackError`, or `BackendError` if offline.
        """
        (height, width), settings = guide.shape[:2], self.settings
        if self.method is None and time.monotonic() >= self._retry_time:
            self._load_method(must_load=False)
        if self.method is None:
            reason = self._load_error
        elif not has_guide and not (
            self.method.works_without_colour
            and (settings.allow_fallback or not is_guided_model(settings.model))
        ):
            reason = "no colour image to go with the depth"
        else:
            try:
                if self._is_required or self.method.is_ready(height, width):
                    predicted = self.method.predict_depth(frame, guide, statistics)
                    self.weights_name = self.method.weights_name
                    return *predicted, ""
                reason = f"the TensorRT engine for {width}x{height} is being built"
            except BackendError as error:
                if self._offline:
                    raise
                reason = str(error)
        if self._fallback is None:
            raise NoFallbackError(f"{reason}, and allow_fallback is false")
        self.weights_name = self._fallback.weights_name
        return *self._fallback.predict_depth(frame, guide, statistics), reason

    def run_device_stages(self, inputs: DenseInputs, views: Views) -> DenseOutputs | None:
        """Run the model and the stages around it on a GPU. None if the host must run this frame."""
        if self.method and (outputs := self._device_stages.run_stages(self.method, inputs, views)):
            self.weights_name = self.method.weights_name
            return outputs
        return None

    def close(self) -> None:
        """Release GPU memory."""
        self._device_stages.close()
        if self.method:
            self.method.close()

    def _load_method(self, must_load: bool) -> None:
        settings = self.settings
        try:
            self.method = open_method(settings.model, settings.backend, settings.threads)
        except (BackendError, ValueError, OSError) as error:
            if must_load:
                raise
            self._load_error, self._retry_time = str(error), time.monotonic() + RETRY_INTERVAL_S
