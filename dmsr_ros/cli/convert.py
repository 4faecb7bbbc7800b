"""Copy a bag and add upsampled/* to it. Needs no ROS."""

import argparse
from pathlib import Path

from dmsr_ros.cli.options import (
    add_settings_arguments,
    add_topic_arguments,
    read_settings,
    read_topics,
)
from dmsr_ros.settings.configuration import INPUT_TOPICS

OUTPUTS = (
    "camera_info",
    "image",
    "image_raw",
    "points",
    "obstacles",
    "confidence",
    "rgb",
    "preview/compressed",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bag", type=Path, help="a ROS 2 directory, or a .mcap, .db3 or .bag file")
    parser.add_argument("out_bag", type=Path, help="a new directory, or NAME.bag for ROS 1")
    parser.add_argument(
        "--outputs",
        nargs="+",
        choices=OUTPUTS,
        default=OUTPUTS[:-1],
        help="by default all but the preview",
    )
    add_settings_arguments(parser)
    add_topic_arguments(parser, *INPUT_TOPICS)


def run_command(options: argparse.Namespace) -> None:
    from dmsr_ros.bags.convert import convert_bag

    outputs = [f"upsampled/{name}" for name in dict.fromkeys(options.outputs)]
    statistics, topics = convert_bag(
        options.bag, options.out_bag, read_settings(options), read_topics(options), outputs
    )
    if "rgb" in topics:
        detail = f"{statistics.fallbacks} of them without colour (fallback)"
    else:
        inputs = [topics[role] for role in ("depth", "amplitude") if role in topics]
        detail = f"from {' and '.join(inputs)} alone"
    print(f"wrote {options.out_bag}: {statistics.published} frames, {detail}")
    for line in statistics.describe_notices():
        print(line)
    if statistics.drops:
        print(statistics.describe_drops())
