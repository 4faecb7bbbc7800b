"""Run a guided network on any backend."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dmsr_ros.geometry.depth_frame import DepthFrame
from dmsr_ros.geometry.sensor_statistics import SensorStatistics, measure_sensor_statistics
from dmsr_ros.inference.inputs import build_network_inputs, get_padded_size, select_depth_unit
from dmsr_ros.inference.method import DeviceModel, Method
from dmsr_ros.inference.selection import open_backend
from dmsr_ros.utils.profiling import profile_stage
from dmsr_ros.weights import read_weights


class GuidedMethod(Method):
    """Runs a weights file, and names it in `weights_name`.

    Of the files of `idfe-paper` it runs the one of the closest ratio. Of two guided networks, it
    runs the one without the input `wide` on aligned, unsmoothed depth, and otherwise the other.

    Raises `InputError` for a damaged file, and `BackendError` if `backend` cannot run it.
    """

    def __init__(self, paths: Sequence[Path], backend: str, threads: int) -> None:
        self._weights = [read_weights(path) for path in paths]
        self._backends = [open_backend(backend, weights, threads) for weights in self._weights]
        self._ratios = [each.description["recipe"]["ratio"] or 1 for each in self._weights]
        self._index, self.weights_name = 0, paths[0].name
        self._is_choice_per_frame = False  # of the file, which only `predict_depth` can make
        # Files without `blank_guide` were trained with black guides if they have a colour stem.
        description = self._weights[0].description
        has_stem = description["options"].get("stem")
        self.works_without_colour = bool(description.get("blank_guide", has_stem))

    @property
    def backend(self) -> str:
        return self._backends[self._index].name

    def is_ready(self, height: int, width: int) -> bool:
        return all(backend.is_ready(*get_padded_size(height, width)) for backend in self._backends)

    def get_device_model(self, height: int, width: int) -> DeviceModel | None:
        weights, backend = self._weights[self._index], self._backends[self._index]
        network = backend.get_device_network()
        is_loaded = network and network.size == get_padded_size(height, width)
        if is_loaded and "wide" in weights.inputs and not self._is_choice_per_frame:
            return DeviceModel(network, bool(weights.description.get("ranges")))
        return None

    def predict_depth(
        self, frame: DepthFrame, guide: np.ndarray, statistics: SensorStatistics | None, /
    ) -> tuple[np.ndarray, np.ndarray | None]:
        height, width = guide.shape[:2]
        ratio = math.sqrt(height * width / frame.depth.size)
        index = int(np.abs(np.log(self._ratios) - np.log(ratio)).argmin())
        is_wide = ["wide" in each.inputs for each in self._weights]
        if any(is_wide) and not all(is_wide):
            statistics = statistics or measure_sensor_statistics(frame, guide)
            self._is_choice_per_frame = ratio >= 2 and not frame.is_unregistered
            index = is_wide.index(not self._is_choice_per_frame or _is_smoothed(statistics))
        weights = self._weights[index]
        self._index, self.weights_name = index, weights.path.name  # for reporting only
        with profile_stage("prepare"):
            unit = select_depth_unit(frame) if weights.description.get("ranges") else None
            inputs = build_network_inputs(frame, guide, weights.inputs, unit, statistics)
        with profile_stage("network"):
            output = self._backends[index].run_network(inputs)[0, :, :height, :width]
        return output[0] * (unit or 1), output[1].clip(0, 1) if len(output) > 1 else None

    def close(self) -> None:
        for backend in self._backends:
            backend.close()


def _is_smoothed(statistics: SensorStatistics) -> bool:
    """Return whether firmware seems to have smoothed the depth, and displaced its edges."""
    if statistics.noise > 0.0016:  # smoothing leaves less noise, or correlates it
        return statistics.broad_noise >= 1.6 * statistics.noise and statistics.edge_match <= 0.42
    return statistics.edge_match <= 0.38 + 2 * statistics.edge_blur
