"""Reads and writes depth, colour and point cloud files. Every path may be a `str` or a `Path`."""

from dmsr_ros.files.datasets import pair_by_name
from dmsr_ros.files.images import (
    read_depth,
    read_disparity,
    read_raw_depth,
    read_rgb,
    write_depth,
    write_ply,
    write_png,
)

__all__ = [
    "pair_by_name",
    "read_depth",
    "read_disparity",
    "read_raw_depth",
    "read_rgb",
    "write_depth",
    "write_ply",
    "write_png",
]
