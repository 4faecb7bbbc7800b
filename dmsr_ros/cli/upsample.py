"""Upsample a depth file, or a directory of them. PNG is in millimetres, .npy in metres."""

import argparse
from pathlib import Path

from dmsr_ros.cli.options import add_settings_arguments, read_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("depth", type=Path)
    parser.add_argument("rgb", type=Path, help="in directories, files pair up by name")
    parser.add_argument("out", type=Path)
    parser.add_argument("--cloud", type=Path, help="also write this .ply file or directory")
    parser.add_argument("--overwrite", action="store_true", help="replace results that exist")
    add_settings_arguments(parser)


def run_command(options: argparse.Namespace) -> None:
    from dmsr_ros.cli.batch import check_outputs, find_file_pairs, process_file_pairs

    settings = read_settings(options, allow_fallback=False)
    pairs = find_file_pairs(options.depth, options.rgb, options.out, options.cloud)
    check_outputs(pairs, settings, options.config, overwrite=options.overwrite)
    process_file_pairs(pairs, settings)
