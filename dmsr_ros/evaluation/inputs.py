"""The frames to score, and the pipelines that process them."""

import math
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dmsr_ros.geometry.holes import get_valid_mask
from dmsr_ros.geometry.rig import Pose, Rig
from dmsr_ros.models import is_guided_model
from dmsr_ros.pipeline import Pipeline, Result
from dmsr_ros.pipeline.preprocessing import preprocess_depth
from dmsr_ros.settings import Settings
from dmsr_ros.utils.errors import InputError

RUN_LENGTH, WARM_UP_LENGTH = 10, 6  # consecutive scored frames, and unscored ones before them
_PREPROCESSING_SETTINGS = (
    *("depth_scale", "depth_offset", "depth_is_radial", "min_depth", "max_depth"),
    *("min_confidence", "confidence_mask", "output_width"),
)


@dataclass(frozen=True)
class EvaluationInput:
    """The arguments of `Pipeline.process`, and the settings to use."""

    depth: np.ndarray
    rgb: np.ndarray | None
    rig: Rig
    settings: Settings
    confidence: np.ndarray | None = None
    stamp: float | None = None
    rgb_stamp: float | None = None
    pose: Pose | None = None
    amplitude: np.ndarray | None = None

    @cached_property
    def sensor(self) -> np.ndarray:
        """The depth in metres, NaN where invalid."""
        depth = preprocess_depth(self.depth, self.rig.depth, self.settings, self.confidence)
        return mask_invalid_depth(depth)


@dataclass(frozen=True)
class Sample:
    """One frame of a source."""

    name: str
    inputs: EvaluationInput
    truth: np.ndarray | None = None  # metres, in the colour camera's view
    level_range: tuple[float, float] | None = None  # the depths of levels 0 and 255
    is_scored: bool = True  # otherwise it only warms up the temporal filter


class PipelineCache(ExitStack):
    """One pipeline for each model and settings, and another for frames without colour."""

    def __init__(self) -> None:
        super().__init__()
        self._pipelines: dict[tuple[Settings, bool], Pipeline] = {}

    def get_pipeline(self, model: str, inputs: EvaluationInput) -> Pipeline:
        """Return the cached pipeline. Raises `RuntimeError` if `model` does not load."""
        backend = inputs.settings.backend if is_guided_model(model) else "cpu"
        key = replace(inputs.settings, model=model, backend=backend), inputs.rgb is None
        if key not in self._pipelines:
            try:
                pipeline = Pipeline(key[0], offline=True)
            except InputError as error:  # must end the run, and not only drop one frame
                raise RuntimeError(error) from error
            self._pipelines[key] = self.enter_context(closing(pipeline))
        return self._pipelines[key]

    def process_input(self, model: str, inputs: EvaluationInput) -> Result:
        """Raises `InputError` after a fallback, which would be scored under the model's name."""
        result = self.get_pipeline(model, inputs).process(
            *(inputs.depth, inputs.rgb, inputs.rig, inputs.confidence),
            amplitude=inputs.amplitude,
            stamp=inputs.stamp,
            pose=inputs.pose,
            rgb_stamp=inputs.rgb_stamp,
        )
        if result.fallback:
            raise InputError(f"{model} cannot process it: {result.fallback}")
        return result


def make_evaluation_input(
    depth: np.ndarray, rgb: np.ndarray | None, rig: Rig, settings: Settings
) -> EvaluationInput:
    """Wrap `depth` that is preprocessed already, by resetting the preprocessing settings."""
    defaults = {name: getattr(Settings, name) for name in _PREPROCESSING_SETTINGS}
    return EvaluationInput(depth, rgb, rig, replace(settings, **defaults))


def mask_invalid_depth(depth: np.ndarray) -> np.ndarray:
    """Return a copy of `depth` with NaN wherever it is not positive and finite."""
    return np.where(get_valid_mask(depth), depth, np.float32(np.nan))


def plan_runs(frame_count: int, max_scored: int) -> dict[int, bool]:
    """Return the indices of the frames to process, in order, and whether each is scored."""
    count = min(max_scored, frame_count)
    run_count, scored = math.ceil(count / RUN_LENGTH), set[int]()
    for run in range(run_count):
        first, end = frame_count * run // run_count, frame_count * (run + 1) // run_count
        length = min(count * (run + 1) // run_count - count * run // run_count, end - first)
        start = (first + end - length + 1) // 2
        scored.update(range(start, start + length))
    processed = {max(index - lag, 0) for index in scored for lag in range(WARM_UP_LENGTH + 1)}
    return {index: index in scored for index in sorted(processed)}
