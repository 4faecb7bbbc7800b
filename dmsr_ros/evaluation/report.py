"""Write the metrics as text, as metrics.json and as one self-contained page."""

import json
import textwrap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2

from dmsr_ros.evaluation.advice import Metrics, format_number
from dmsr_ros.evaluation.metrics import MEASURES, OBSTACLE_MEASURES
from dmsr_ros.evaluation.scoring import Case
from dmsr_ros.evaluation.sensor_filter import FILTERED, RAW
from dmsr_ros.evaluation.visualization import render_illustrations
from dmsr_ros.utils.errors import InputError
from dmsr_ros.utils.filesystem import replace_atomically

FORMAT_VERSION = 1
PAPERS_METRICS = {  # title, decimals, the function that selects the best value, and the meaning
    "rmse": ("RMSE, {unit}", 3, min, "Root mean square error."),
    "rmse_levels": ("RMSE, levels of range", 3, min, "In 1/255 of the frame's range of depth."),
    "mad": ("MAD, {unit}", 3, min, "Mean absolute error."),
    "psnr": ("PSNR, dB", 2, max, "Peak signal-to-noise ratio."),
    "ssim": ("SSIM", 4, max, "Structural similarity; 1 is identical."),
    "vif": ("VIF", 4, max, "Visual information fidelity; 1 is identical."),
    "entropy": ("Entropy, bits", 3, None, "Of the output's levels. Neither end is better."),
    "ghosts": ("Flying pixels, per thousand", 1, min, MEASURES["ghost_pixels"].meaning),
    "coverage": ("Coverage, %", 1, max, "Of the measured pixels, those that the output keeps."),
}
_GENERATOR_TAG = b'<meta name="generator" content="dmsr_ros">'


class Row(NamedTuple):
    """One measure in a table."""

    title: str
    meaning: str
    cells: dict[str, str]  # by column title
    best: str  # the text of the best cells, unless all are equal
    standing: str = ""


def build_tables(metrics: Metrics) -> dict[str, list[Row]]:
    """Return the rows of each table. Obstacles have one column, since no model affects them."""
    obstacle_rows, rows, models = list[Row](), list[Row](), metrics["models"]
    if metrics["follows_papers"]:
        for key, (title, decimals, select, meaning) in PAPERS_METRICS.items():
            cells = {name: f"{row[key]:.{decimals}f}" for name, row in models.items()}
            rows.append(Row(title.format(**metrics), meaning, cells, _select_best(cells, select)))
    for key, entry in metrics["comparison"].items():
        measure, cells = MEASURES[key], {m: format_number(x) for m, x in entry["means"].items()}
        if key in OBSTACLE_MEASURES:
            columns = {RAW: RAW, FILTERED: FILTERED, "upsampled/obstacles": next(iter(models))}
            cells = {title: cells[method] for title, method in columns.items()}
        best = _select_best(cells, max if measure.higher_is_better else min)
        title = f"{measure.title}, {measure.unit}"
        row = Row(title, measure.meaning, cells, best, entry["standing"])
        (obstacle_rows if key in OBSTACLE_MEASURES else rows).append(row)
    times = dict.fromkeys(rows[0].cells, "-")
    times |= {name: format_number(row["ms"]) for name, row in models.items()}
    rows.append(Row("Time, ms", "The median for a frame's image and obstacles.", times, ""))
    return ({"Obstacles": obstacle_rows} if obstacle_rows else {}) | {"Dense image": rows}


def _select_best(cells: Mapping[str, str], select: Callable[..., str] | None) -> str:
    return select(cells.values(), key=float) if select and len(set(cells.values())) > 1 else ""


def describe_input(metrics: Metrics) -> str:
    """Return a paragraph on the frames, their sizes and the protocol."""
    count = metrics["scored"]
    sizes = "from {}x{} to {}x{}".format(*metrics["depth_size"], *metrics["output_size"])
    sentences = [f"{count} frame{'s' * (count != 1)} of depth, upsampled {sizes}."]
    if metrics["has_truth"]:
        sentences.append(metrics["method"])
    else:
        sentences += ["There is no ground truth.", metrics["remark"]]
    if metrics["follows_papers"] and not metrics["min_output_confidence"]:
        sentences.append(
            "This is the papers' protocol, which scores every pixel: min_output_confidence is 0. "
            "The node's default drops those of low confidence."
        )
    return " ".join(filter(None, sentences))


def format_text(case: Case) -> str:
    """Return the summary and the tables, for a terminal."""
    metrics = case.metrics
    paragraphs = [describe_input(metrics)]
    paragraphs += [f"{heading}: {text}" for heading, text in metrics["summary"].items()]
    if metrics["is_recording"]:
        paragraphs.append(f"Calibration: {metrics['calibration_check']['text']}")
    if metrics["drops"]:
        paragraphs.append(metrics["drops_explained"])
    lines = [textwrap.fill(text, 100, subsequent_indent="  ") for text in paragraphs]
    for heading, rows in build_tables(metrics).items():
        title_width = max(len(row.title) for row in rows)
        lines.append("")
        for row in Row(heading, "", {name: name for name in rows[0].cells}, ""), *rows:
            cells = (text.rjust(max(len(name), 8) + 2) for name, text in row.cells.items())
            lines.append(row.title.ljust(title_width) + "".join(cells))
    return "\n".join(lines)


def check_output_directory(directory: Path) -> None:
    """Raise `InputError` if writing would replace files other than an earlier report's."""
    page, metrics = directory / "index.html", directory / "metrics.json"
    is_report = page.exists() and _GENERATOR_TAG in page.read_bytes()
    if (page.exists() or metrics.exists()) and not is_report:
        raise InputError(
            f"{directory} has an index.html or metrics.json that is no report: choose another"
        )


def write_report(directory: Path, source: str, cases: Sequence[Case]) -> None:
    """Write index.html and metrics.json to `directory`. `source` names the input."""
    template = Path(__file__).with_name("report.html").read_text("utf-8")
    jinja = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    # A recording looks the same at every ratio: only its downsampled copy differs.
    shown = cases[:1] if cases[0].metrics["is_recording"] else cases
    html = jinja.from_string(template).render(
        source=source,
        cases=map(render_illustrations, shown),
        build_tables=build_tables,
        describe_input=describe_input,
    )
    metrics = {"format": FORMAT_VERSION, "source": source, "cases": [x.metrics for x in cases]}
    # Neither replaces an earlier report's file unless both fit on the disk.
    with (
        replace_atomically(directory / "metrics.json") as metrics_path,
        replace_atomically(directory / "index.html") as page_path,
    ):
        metrics_path.write_text(json.dumps(metrics, indent=1), "utf-8")
        page_path.write_text(html, "utf-8", "backslashreplace")
