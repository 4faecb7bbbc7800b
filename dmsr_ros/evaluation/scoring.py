"""Run the models over a source of frames, and collect their metrics and a few frames to show."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple

import cv2
import numpy as np
from tqdm import tqdm

from dmsr_ros.evaluation import metrics, sensor_filter
from dmsr_ros.evaluation.advice import build_summary, compare_methods, compare_paired
from dmsr_ros.evaluation.alignment import ExtrinsicCalibrator
from dmsr_ros.evaluation.downsampling import DESCRIPTIONS, downsample_input
from dmsr_ros.evaluation.inputs import EvaluationInput, PipelineCache, Sample
from dmsr_ros.evaluation.observation import Observation
from dmsr_ros.evaluation.sensor_filter import FILTERED, RAW, Output
from dmsr_ros.evaluation.sources import Source
from dmsr_ros.geometry.camera import Camera
from dmsr_ros.geometry.depth_metrics import compute_depth_errors, compute_image_quality
from dmsr_ros.geometry.projection import unproject_depth
from dmsr_ros.models import is_guided_model
from dmsr_ros.pipeline import Result
from dmsr_ros.utils.errors import InputError
from dmsr_ros.utils.image_ops import resize_nearest

WITHOUT_COLOUR = "without colour"  # the first model, as a method of its own
MAX_SHOWN_FRAMES, WORST_FRAME_COUNT = 12, 3
MIN_IMAGE_SIDE = 20  # the excluded border, and SSIM's window
MIN_COLOUR_GAIN = 0.03  # as a fraction of the wrong pixels
# Scoring evicts a rig's tables from the CPU caches, so several frames run before any is scored.
BATCH_SIZE = 5


class ModelOutput(NamedTuple):
    """What one method returned for one frame."""

    result: Result
    output: Output
    milliseconds: float  # for the image and the obstacles


@dataclass
class Case:
    """The evaluation of one source at one ratio."""

    metrics: dict[str, Any] = field(default_factory=dict)  # as metrics.json holds them
    shown: list[Observation] = field(default_factory=list)  # evenly spaced
    worst: list[tuple[float, Observation]] = field(default_factory=list)  # by the first RMSE
    lossiest: list[tuple[float, Observation]] = field(default_factory=list)  # by obstacles lost


def score_models(
    source: Source, models: Sequence[str], pipelines: PipelineCache, ratio: float, protocol: str
) -> Case:
    """Score `models`. Raises `InputError` if no frame can be scored.

    `ratio` and `protocol` say how to downsample a recording that has no ground truth.
    """
    scorer = _Scorer(source, models, pipelines, ratio, "area" if protocol == "auto" else protocol)
    samples = iter(source)
    with tqdm(total=source.count, unit="frame", disable=None) as progress:
        while batch := list(islice(samples, BATCH_SIZE)):
            for sample, outputs in [(sample, scorer.run_methods(sample)) for sample in batch]:
                if outputs:
                    scorer.add_frame(sample, outputs)
                progress.update(sample.is_scored)
    return scorer.finish_case()


class _Scorer:
    def __init__(
        self,
        source: Source,
        models: Sequence[str],
        pipelines: PipelineCache,
        ratio: float,
        protocol: str,
    ) -> None:
        self._source, self._models, self._pipelines = source, models, pipelines
        self._ratio, self._protocol, self._case = ratio, protocol, Case()
        self._alignment = ExtrinsicCalibrator()
        self._frames: list[dict[str, Any]] = []
        self._wrong_percentages: list[tuple[float, float]] = []  # with colour, and without
        self._previous_input: EvaluationInput | None = None
        self._previous_frame: Observation | None = None
        self._setup: dict[str, Any] = {"blind_frames": 0}
        self._warm_rig: object = None

    def run_methods(self, sample: Sample) -> dict[str, ModelOutput]:
        """Return each method's output, or nothing for a frame that one of them rejects."""
        inputs, methods, outputs = sample.inputs, list(self._models), {}
        has_colour = inputs.rgb is not None and not self._source.follows_papers
        if has_colour and is_guided_model(methods[0]) and inputs.settings.allow_fallback:
            methods.append(WITHOUT_COLOUR)
        for method in methods:
            try:
                if inputs.rig != self._warm_rig:  # an untimed run compiles and builds tables
                    self._run_method(method, replace(inputs, stamp=None, rgb_stamp=None, pose=None))
                outputs[method] = self._run_method(method, inputs)
            except InputError as error:
                if method != WITHOUT_COLOUR:  # which not every model supports
                    self._source.statistics.record_drop("not_scored", f"{sample.name}: {error}")
                    return {}
        self._warm_rig = inputs.rig
        return outputs

    def _run_method(self, method: str, inputs: EvaluationInput) -> ModelOutput:
        start = time.perf_counter()
        if method == WITHOUT_COLOUR:
            inputs = replace(inputs, rgb=None, rgb_stamp=None)
        model = self._models[0] if method == WITHOUT_COLOUR else method
        result = self._pipelines.process_input(model, inputs)
        output = Output(result.depth, result.obstacles())
        return ModelOutput(result, output, 1000 * (time.perf_counter() - start))

    def add_frame(self, sample: Sample, outputs: dict[str, ModelOutput]) -> None:
        """Update the history with `sample`, and measure its `outputs` if it is scored."""
        inputs, model, case = sample.inputs, self._models[0], self._case
        result = outputs[model].result
        self._alignment.add_frame(inputs)
        motion, self._previous_input = _get_motion(self._previous_input, inputs, result), inputs
        previous, self._previous_frame = self._previous_frame, None
        if not sample.is_scored:
            return
        self._setup["blind_frames"] += bool(result.blind)
        try:
            full_frame = _build_observation(sample, outputs)
            errors = self._compute_errors(sample, full_frame.truth, outputs)
        except InputError as error:
            self._source.statistics.record_drop("not_scored", f"{sample.name}: {error}")
            return
        frame, measures = full_frame.subsample_images(), {}
        if not self._source.follows_papers:
            measures = metrics.measure_obstacles(frame) | metrics.measure_images(frame)
            measures |= metrics.measure_errors(full_frame)
        if previous:
            measures |= metrics.measure_changes(previous, frame, motion)
        if inputs.stamp is not None:
            self._previous_frame = frame
        if len(self._frames) % -(-self._source.count // MAX_SHOWN_FRAMES) == 0:
            case.shown.append(frame)
        if sample.truth is not None:
            _insert_ranked(case.worst, errors[model]["rmse"], frame)
        if loss := measures.get("things_lost", {}).get(model):
            _insert_ranked(case.lossiest, loss, frame)
        rows = {"models": _round_values(errors), "measures": _round_values(measures)}
        self._frames.append({"name": sample.name, **rows})
        self._setup |= {
            "depth_size": inputs.rig.depth.size,
            "output_size": result.camera.size,
            "min_output_confidence": inputs.settings.min_output_confidence,
            "backends": {m: self._pipelines.get_pipeline(m, inputs).backend for m in self._models},
        }

    def finish_case(self) -> Case:
        """Aggregate the frames' metrics. Raises `InputError` if there are none."""
        source, frames, report = self._source, self._frames, self._case.metrics
        report |= source.get_metadata()
        report["drops"] = source.statistics.drops
        report["drops_explained"] = source.statistics.describe_drops()
        if not frames:
            raise InputError(f"no frame can be scored: {report['drops_explained']}")
        method = report["method"] or (
            "The recording has no ground truth, so for the errors under `models` the recorded "
            f"depth was shrunk x{self._ratio:g} {DESCRIPTIONS[self._protocol]} and restored. "
            "Its own noise counts as error."
        )
        models = {
            name: _average_rows([frame["models"][name] for frame in frames]) | {"backend": backend}
            for name, backend in self._setup.pop("backends").items()
        }
        report |= self._setup | {
            "method": f"{method} {report['remark']}".strip(),
            "has_truth": source.has_truth,
            "is_recording": source.is_recording,
            "follows_papers": source.follows_papers,
            "scored": len(frames),
            "models": models,
            "comparison": compare_methods([x["measures"] for x in frames], self._models[0]),
            "calibration_check": self._alignment.check_alignment(),
            "colour_check": self._compare_colour(),
        }
        report |= {"summary": build_summary(report), "frames": frames}
        return self._case

    def _compare_colour(self) -> dict[str, Any]:
        if not self._wrong_percentages:
            return {}
        guided, unguided = np.transpose(self._wrong_percentages)
        wrong = metrics.MEASURES["wrong"]._replace(negligible=0.02)
        standing = compare_paired(wrong, guided, unguided, MIN_COLOUR_GAIN)
        return {"with": guided.mean(), "without": unguided.mean(), "standing": standing}

    def _compute_errors(
        self, sample: Sample, truth: np.ndarray | None, outputs: dict[str, ModelOutput]
    ) -> metrics.Measurements:
        """Return the papers' metrics by model: of a downsampled copy, if `truth` is None."""
        inputs, restored, model = sample.inputs, outputs, self._models[0]
        if truth is None:
            result = outputs[model].result
            inputs, truth = downsample_input(inputs, result, self._ratio, self._protocol)
            restored = {method: self._run_method(method, inputs) for method in outputs}
        if min(truth.shape) < MIN_IMAGE_SIDE:
            raise InputError(f"it is smaller than {MIN_IMAGE_SIDE} pixels")
        rig = replace(inputs.rig, rgb=restored[model].result.camera)
        measured, errors = sensor_filter.register_sensor_depth(inputs.sensor, rig), {}
        for name in self._models:
            depth = restored[name].output.depth
            errors[name] = compute_depth_errors(depth, measured, truth)
            errors[name] |= compute_image_quality(depth, truth, sample.level_range)
            errors[name]["ms"] = outputs[name].milliseconds
        if WITHOUT_COLOUR in restored:
            guided, unguided = (
                metrics.measure_wrong_pixels(restored[name].output.depth, measured, truth)
                for name in (model, WITHOUT_COLOUR)
            )
            self._wrong_percentages.append((guided, unguided))
        return errors


def _build_observation(sample: Sample, outputs: dict[str, ModelOutput]) -> Observation:
    inputs, result, truth = sample.inputs, next(iter(outputs.values())).result, sample.truth
    rig = replace(inputs.rig, rgb=result.camera)
    if truth is not None:
        inputs.rig.rgb.check_image_size(truth, "ground truth")
        truth = _resample_truth(truth, inputs.rig.rgb, result.camera)
    methods = {RAW: sensor_filter.get_raw_output(inputs.sensor, rig)}
    methods[FILTERED] = sensor_filter.filter_sensor_depth(inputs.sensor, rig)
    methods |= {name: entry.output for name, entry in outputs.items()}
    return Observation(
        sample.name, inputs.sensor, rig, result.rgb, methods, truth, inputs.amplitude
    )


def _resample_truth(truth: np.ndarray, colour: Camera, output: Camera) -> np.ndarray:
    """The output may be smaller than the colour image, and rectified."""
    if output.distortion == colour.distortion:
        return resize_nearest(truth, output.size)
    u, v = colour.project_points(unproject_depth(output.rays, 1, np.eye(3, 4)))
    return cv2.remap(truth, u, v, cv2.INTER_NEAREST, borderValue=np.nan)


def _get_motion(
    previous: EvaluationInput | None, inputs: EvaluationInput, result: Result
) -> np.ndarray | None:
    """Return the pipeline's estimate, or else the poses' difference."""
    if previous is None or previous.rig.depth != inputs.rig.depth:
        return None
    if result.motion is None and previous.pose and inputs.pose:
        return np.asarray(np.linalg.inv(inputs.pose.matrix) @ previous.pose.matrix)
    return result.motion


def _insert_ranked(ranking: list[tuple[float, Observation]], key: float, item: Observation) -> None:
    ranking[:] = sorted([*ranking, (key, item)], key=lambda entry: -entry[0])[:WORST_FRAME_COUNT]


def _round_values(table: metrics.Measurements) -> metrics.Measurements:
    return {name: {key: round(x, 5) for key, x in row.items()} for name, row in table.items()}


def _average_rows(rows: Sequence[dict[str, float]]) -> dict[str, Any]:
    return {
        key: round(float((np.median if key == "ms" else np.mean)([row[key] for row in rows])), 4)
        for key in rows[0]
    }
