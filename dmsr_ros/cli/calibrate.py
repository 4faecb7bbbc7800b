"""Calibrate a rig from a checkerboard, or refine its extrinsics from an ordinary recording."""

import argparse
import math
from pathlib import Path

from dmsr_ros.cli.options import (
    add_settings_arguments,
    add_topic_arguments,
    parse_image_size,
    read_settings,
    read_topics,
)
from dmsr_ros.settings.configuration import INPUT_TOPICS
from dmsr_ros.utils.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="BAG_OR_DIRECTORY")
    parser.add_argument("out", type=Path, help="the calibration directory to create")
    method = parser.add_mutually_exclusive_group(required=True)
    method.add_argument("--targetless", action="store_true", help="align depth and colour edges")
    method.add_argument("--board", type=parse_image_size, metavar="CxR", help="inner corners: 8x5")
    parser.add_argument("--square", type=float, help="side of the board's squares, in metres")
    add_settings_arguments(parser, model=False)
    add_topic_arguments(parser, "intensity", *INPUT_TOPICS)


def run_command(options: argparse.Namespace) -> None:
    from dmsr_ros.evaluation.targetless import calibrate_from_edges
    from dmsr_ros.utils.filesystem import replace_atomically

    if options.out.exists() and any(options.out.iterdir()):
        raise InputError(f"{options.out} is not empty and is never overwritten: use another name")
    if options.targetless == (options.square is not None):
        raise InputError("--square is required with --board, and not allowed with --targetless")
    with replace_atomically(options.out) as directory:
        if options.targetless:
            settings, topics = read_settings(options), read_topics(options)
            summary = calibrate_from_edges(options.source, settings, topics, directory)
        else:
            summary = _calibrate_from_board(options, directory)
    print(f"{options.out}: {summary}")


def _calibrate_from_board(options: argparse.Namespace, directory: Path) -> str:
    from dmsr_ros.bags.board_views import read_bag_pairs, read_directory_pairs
    from dmsr_ros.geometry.calibration import write_rig
    from dmsr_ros.geometry.checkerboard import Board, calibrate_rig

    board, path = Board(options.board[0], options.board[1], options.square), options.source
    pairs = (
        read_directory_pairs(path)
        if (path / "rgb").is_dir()
        else read_bag_pairs(path, read_topics(options))
    )
    rig, error, view_count = calibrate_rig(pairs, board)
    write_rig(directory, rig)
    baseline_mm = 1000 * math.hypot(*rig.depth_to_rgb.translation)
    return f"{view_count} views, {error:.2f} px RMS, cameras {baseline_mm:.1f} mm apart"
