"""Pairs the depth and colour files of two directories, for batches, training and evaluation."""

import re
from bisect import bisect
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dmsr_ros.files.images import convert_to_metres, read_disparity, read_raw_depth, read_rgb
from dmsr_ros.geometry.holes import get_valid_mask
from dmsr_ros.utils.errors import InputError

DEPTH_SUFFIXES = (".png", ".npy", ".tif", ".tiff", ".pgm")
COLOUR_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
MAX_STAMP_GAP_S = 0.02


@dataclass(frozen=True)
class Example:
    """A colour image, and its ground truth in the same view."""

    truth_path: Path
    rgb_path: Path
    is_disparity: bool
    unit: float = 0  # the ground truth's `scale`, as in `convert_to_metres`

    def read_images(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the ground truth in metres, NaN where unknown, and the RGB image."""
        if self.is_disparity:
            truth = read_disparity(self.truth_path)
        else:
            truth = convert_to_metres(read_raw_depth(self.truth_path), self.unit)
        rgb = read_rgb(self.rgb_path)
        if truth.shape != rgb.shape[:2]:
            raise InputError(
                f"{self.truth_path} and {self.rgb_path} differ in size: true depth must be in the "
                "colour image's view"
            )
        if not (valid_mask := get_valid_mask(truth)).any():
            raise InputError(f"{self.truth_path} holds no depth")
        return np.where(valid_mask, truth, np.float32(np.nan)), rgb


def find_examples(directory: str | Path) -> list[Example]:
    """Return the examples of a data set that has rgb/ beside depth/ or disparity/."""
    for name in ("depth", "disparity"):
        if Path(directory, name).is_dir() and Path(directory, "rgb").is_dir():
            pairs = pair_by_name(Path(directory, name), Path(directory, "rgb"))
            return [Example(truth, rgb, name == "disparity") for truth, rgb in pairs]
    raise InputError(f"{directory} needs a directory rgb/ beside depth/ or disparity/")


def pair_by_name(depth_directory: str | Path, rgb_directory: str | Path) -> list[tuple[Path, Path]]:
    """Return (depth, colour) paths with equal stems. Raises `InputError` if colour is missing."""
    depths = _index_by_stem(depth_directory, DEPTH_SUFFIXES)
    colours = _index_by_stem(rgb_directory, COLOUR_SUFFIXES)
    if unpaired := [path.name for stem, path in depths.items() if stem not in colours]:
        raise InputError(
            f"{len(unpaired)} of {len(depths)} depth files, {unpaired[0]} first, have no colour "
            f"image of the same name in {rgb_directory}"
        )
    return [(path, colours[stem]) for stem, path in depths.items()]


def pair_by_stamp(
    depth_directory: str | Path, rgb_directory: str | Path
) -> tuple[list[tuple[Path, Path]], int]:
    """Return (depth, colour) paths by nearest stamp, and the number of depth files.

    There are no pairs unless every file is named in seconds, as in the TUM RGB-D data set.
    """
    depths = _index_by_stem(depth_directory, DEPTH_SUFFIXES)
    colours = _index_by_stem(rgb_directory, COLOUR_SUFFIXES)
    if not all(re.fullmatch(r"\d+\.\d+", stem) for stem in (*depths, *colours)):
        return [], len(depths)
    colour_stems, pairs = sorted(colours, key=float), []
    for stem in sorted(depths, key=float):
        index = bisect(colour_stems, float(stem), key=float)
        neighbours = colour_stems[max(index - 1, 0) : index + 1]
        gap, nearest = min((abs(float(other) - float(stem)), other) for other in neighbours)
        if gap <= MAX_STAMP_GAP_S:
            pairs.append((depths[stem], colours[nearest]))
    return pairs, len(depths)


def _index_by_stem(directory: str | Path, suffixes: tuple[str, ...]) -> dict[str, Path]:
    paths: dict[str, Path] = {}
    for path in sorted(Path(directory).iterdir()):
        is_image = path.suffix.lower() in suffixes and not path.name.startswith(".")
        if is_image and paths.setdefault(path.stem, path) != path:
            raise InputError(f"{paths[path.stem]} and {path} have the same name: keep one")
    if not paths:
        raise InputError(f"{directory} has no file that ends in {', '.join(suffixes)}")
    return paths
