"""Compare the metrics with the filtered sensor's, and derive advice from the result."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dmsr_ros.evaluation.metrics import MEASURES, OBSTACLE_MEASURES, Measure, Measurements
from dmsr_ros.evaluation.sensor_filter import FILTERED

BETTER, WORSE, SAME = "better", "worse", "same"
MIN_RELATIVE_DIFFERENCE = 0.1
MAX_DROPPED_FRACTION = 0.05
MAX_STAMP_OFFSET_MS = 10
Metrics = Mapping[str, Any]  # one case of metrics.json


def compare_methods(frames: Sequence[Measurements], model: str) -> dict[str, Any]:
    """Return, for each measure that a frame has, the means and `model`'s standing."""
    comparison = {}
    for key, measure in MEASURES.items():
        if rows := [frame[key] for frame in frames if key in frame]:
            columns = {method: np.array([row[method] for row in rows]) for method in rows[0]}
            comparison[key] = {
                "unit": measure.unit,
                "frames": len(rows),
                "means": {name: round(float(x.mean()), 4) for name, x in columns.items()},
                "standing": compare_paired(measure, columns[model], columns[FILTERED]),
            }
    return comparison


def compare_paired(
    measure: Measure,
    values: np.ndarray,
    baseline: np.ndarray,
    min_fraction: float = MIN_RELATIVE_DIFFERENCE,
) -> str:
    """Return `BETTER` or `WORSE` if the mean difference matters and is over two standard errors."""
    gains = values - baseline if measure.higher_is_better else baseline - values
    relative = 0 if measure.higher_is_better else min_fraction * min(values.mean(), baseline.mean())
    if abs(gains.mean()) <= max(measure.negligible, relative, 2 * gains.std() / len(gains) ** 0.5):
        return SAME
    return BETTER if gains.mean() > 0 else WORSE


def format_number(value: float) -> str:
    """Return two or three significant digits, without an exponent."""
    decimals = sum(value < limit for limit in (99.95, 0.995, 0.0995))
    return f"{value:.{decimals}f}" if value >= 0.0005 else "0"


def build_summary(metrics: Metrics) -> dict[str, str]:
    """Return the advice for the first model, by heading."""
    model = next(iter(metrics["models"]))
    if metrics["follows_papers"]:
        ranked = sorted(metrics["models"].items(), key=lambda item: item[1]["rmse"])
        errors = ", ".join(f"{name} {row['rmse']:.2f}" for name, row in ranked)
        error = f"RMSE in {metrics['unit']}, lowest first: {errors}."
        return {"Error": error, "Speed": _describe_speed(metrics, model)}
    summary = {
        "Verdict": f"{_advise_on_obstacles(metrics)} {_advise_on_image(metrics, model)}",
        "Colour camera": _advise_on_colour(metrics),
        "Fix first": _select_first_fix(metrics, model),
        "Better": _describe_changes(metrics, model, BETTER),
        "Worse": _describe_changes(metrics, model, WORSE),
        "No clear change": _describe_changes(metrics, model, SAME),
        "Speed": _describe_speed(metrics, model),
    }
    return {heading: text for heading, text in summary.items() if text}


def _get_standing(metrics: Metrics, key: str) -> str:
    return str(metrics["comparison"].get(key, {}).get("standing", ""))


def _advise_on_obstacles(metrics: Metrics) -> str:
    false_points, loss = (_get_standing(metrics, key) for key in OBSTACLE_MEASURES)
    gains = [
        text
        for standing, text in ((false_points, "has fewer false points"), (loss, "loses less"))
        if standing == BETTER
    ]
    if WORSE in (false_points, loss):
        fault = "loses more measured points" if loss == WORSE else "has more false points"
        text = f"Inspect upsampled/obstacles before you brake on it: it {fault} than the filter"
        text += f", though it {gains[0]}." if gains else "."
    elif gains:
        text = f"Brake on upsampled/obstacles: it {' and '.join(gains)} than the filtered sensor."
    else:
        text = "upsampled/obstacles is as good as the filtered sensor here, and not clearly better."
    return text


def _advise_on_image(metrics: Metrics, model: str) -> str:
    if metrics["calibration_check"]["verdict"] == "misaligned":
        return "Do not rely on the dense image or cloud until the calibration is fixed."
    image_keys = MEASURES.keys() - OBSTACLE_MEASURES.keys()
    if BETTER not in (_get_standing(metrics, key) for key in image_keys):
        return f"The dense image of {model} improves nothing measurable here."
    text = f"Use the dense image of {model} for mapping and perception"
    if WORSE in (_get_standing(metrics, key) for key in ("hanging_pixels", "ghost_pixels")):
        return f"{text}, but not for braking: it has more flying pixels than the filter's."
    return f"{text}."


def _advise_on_colour(metrics: Metrics) -> str:
    if not (check := metrics["colour_check"]):
        return ""
    advice = {BETTER: "It helps", WORSE: "It does harm", SAME: "It makes no clear difference"}
    protocol = "" if metrics["has_truth"] else " when the recorded depth is shrunk and restored"
    return (
        f"{advice[check['standing']]}: {format_number(check['with'])}% of the pixels are wrong "
        f"with it and {format_number(check['without'])}% without{protocol}. "
        "Obstacles never use colour."
    )


def _describe_changes(metrics: Metrics, model: str, standing: str) -> str:
    sentences = []
    for key, entry in metrics["comparison"].items():
        if entry["standing"] == standing:
            before, after = (format_number(entry["means"][name]) for name in (FILTERED, model))
            unit = entry["unit"] if entry["unit"] == "%" else f" {entry['unit']}"
            change = "" if standing == SAME else f": from {before} to {after}{unit}"
            sentences.append(f"{MEASURES[key].title}{change}.")
    return " ".join(sentences)


def _is_too_slow(metrics: Metrics, model: str) -> bool:
    return bool(metrics["rate_hz"] and metrics["models"][model]["ms"] * metrics["rate_hz"] > 1000)


def _describe_speed(metrics: Metrics, model: str) -> str:
    row, rate = metrics["models"][model], metrics["rate_hz"]
    max_rate = 1000 / row["ms"]
    text = (
        f"{model} takes {format_number(row['ms'])} ms for a frame's image and obstacles on this "
        f"machine's {row['backend']} backend, enough for {format_number(max_rate)} Hz."
    )
    if _is_too_slow(metrics, model):
        return (
            f"{text} That does not keep up with the recording's {format_number(rate)} Hz: the node "
            f"would skip about {1 - max_rate / rate:.0%} of the images."
        )
    return f"{text} That keeps up with the recording's {format_number(rate)} Hz." if rate else text


def _select_first_fix(metrics: Metrics, model: str) -> str:
    """Rank what costs obstacles before what costs accuracy, and that before speed."""
    drop_count, check = sum(metrics["drops"].values()), metrics["calibration_check"]
    stamp_offset_ms = abs(metrics.get("stamp_skew_ms", {}).get("median", 0))
    if count := metrics["blind_frames"]:
        return f"The depth camera is blocked or saturated in {count} of the scored frames."
    if metrics.get("damage"):
        return f"The recording is damaged: {metrics['damage'][0]}"
    if drop_count > MAX_DROPPED_FRACTION * metrics.get("depth_frames", metrics["scored"]):
        return f"Frames could not be scored. {metrics['drops_explained']}."
    if check["verdict"] == "misaligned":
        return f"The calibration. {check['text']}"
    if _is_too_slow(metrics, model):
        return "The speed. Lower output_width, lower the camera's rate, or use a GPU backend."
    if stamp_offset_ms > MAX_STAMP_OFFSET_MS:
        return (
            f"Nothing urgent. Colour and depth are stamped {stamp_offset_ms:.0f} ms apart: "
            "triggering them together would help edges while the robot turns."
        )
    is_unchecked = metrics["is_recording"] and check["verdict"] == "unknown"
    return "Nothing that this report can find." + " No calibration was checked." * is_unchecked
