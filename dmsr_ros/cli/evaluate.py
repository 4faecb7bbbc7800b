"""Say whether the output beats the sensor's own filtered cloud, on a bag or a directory."""

import argparse
from pathlib import Path

from dmsr_ros.cli.options import (
    MODEL_HELP,
    add_settings_arguments,
    add_topic_arguments,
    read_settings,
    read_topics,
)
from dmsr_ros.settings.configuration import INPUT_TOPICS
from dmsr_ros.utils.errors import InputError
from dmsr_ros.utils.limits import MAX_RATIO


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="BAG_OR_DIRECTORY")
    parser.add_argument(
        "--report", type=Path, metavar="DIR", help="write metrics.json and index.html"
    )
    parser.add_argument(
        "--models", "--model", nargs="+", default=["realtime", "patch", "bicubic"], help=MODEL_HELP
    )
    parser.add_argument(
        "--ratio", nargs="+", type=float, default=[4], help="to shrink ground truth by (4)"
    )
    parser.add_argument(
        "--input",
        choices=("auto", "bicubic", "area", "tof"),
        default="auto",
        help="how to shrink; auto takes the directory's tof_xRATIO/ if it has one, else bicubic, "
        "and area for a recording",
    )
    parser.add_argument("--frames", type=int, default=150, help="the maximum to score (150)")
    add_settings_arguments(parser, model=False)
    add_topic_arguments(parser, *INPUT_TOPICS, "truth")


def run_command(options: argparse.Namespace) -> None:
    from dmsr_ros.evaluation import report
    from dmsr_ros.evaluation.inputs import PipelineCache
    from dmsr_ros.evaluation.scoring import score_models
    from dmsr_ros.evaluation.sources import BagSource, DirectorySource, Source, contains_images
    from dmsr_ros.geometry.calibration import get_calibration_paths
    from dmsr_ros.models import model_files

    if options.frames < 1 or not all(1 <= ratio <= MAX_RATIO for ratio in options.ratio):
        raise InputError(f"--frames must be positive, and --ratio from 1 to {MAX_RATIO}")
    if options.report:
        report.check_output_directory(options.report)
    path, protocol, max_frames = options.source, options.input, options.frames
    settings, models, cases = read_settings(options), list(dict.fromkeys(options.models)), []
    is_directory = contains_images(path)
    if is_directory and get_calibration_paths(path)[0].exists() and not settings.calibration:
        settings = read_settings(options, calibration=str(path))
    # The papers score every pixel, so figures compare with theirs only if none is dropped.
    for_papers = read_settings(options, {"min_output_confidence": 0}).min_output_confidence
    for model in models:
        model_files(model)  # a wrong name is reported before any work
    with PipelineCache() as pipelines:
        for ratio in options.ratio:
            source: Source
            if is_directory:
                source = DirectorySource(path, ratio, protocol, max_frames, settings, for_papers)
            else:
                source = BagSource(path, max_frames, settings, read_topics(options))
            cases.append(score_models(source, models, pipelines, ratio, protocol))
            if len(cases) == 1 or not source.is_recording:
                print(report.format_text(cases[-1]))
        if options.report:
            report.write_report(options.report, path.resolve().name, cases)
            print(f"wrote {options.report / 'index.html'} and metrics.json")
