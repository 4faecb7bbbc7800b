"""Real RGB-D frames: loading, the validation split, and random crops. Needs no torch."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from tqdm import tqdm

from dmsr_ros.files.datasets import Example, find_examples
from dmsr_ros.geometry.holes import fill_from_nearest, get_valid_mask
from dmsr_ros.simulation.downsampling import shrink_area, shrink_bicubic
from dmsr_ros.training.recipes import Recipe
from dmsr_ros.utils.image_ops import resize_nearest

VALIDATION_FRACTION = 0.05


@dataclass(frozen=True)
class Frame:
    depth: np.ndarray  # with holes filled, so that the simulated sensor measures something there
    known: np.ndarray
    rgb: np.ndarray
    edge_pixels: np.ndarray  # (256, 2) rows and columns, sampled by the depth step there
    is_sharp: bool  # whether its edges are steps, rather than ramps left by inpainting


def load_frame(example: Example, recipe: Recipe) -> Frame:
    """Raises `ValueError` for unreadable files, or a frame smaller than `recipe.crop`."""
    truth, rgb = example.read_images()
    if example.is_disparity and recipe.protocol == "tof":
        truth = 1 / truth  # the nearer surface must be the one that occludes the other
    known = get_valid_mask(truth)
    depth = fill_from_nearest(truth, known)
    if (shrink := recipe.shrink) > 1:
        size = (depth.shape[1] // shrink, depth.shape[0] // shrink)
        depth = np.maximum(shrink_bicubic(depth, size), depth.min())
        known, rgb = shrink_area(known.astype(np.float32), size) > 0.5, shrink_area(rgb, size)
    if min(depth.shape) < recipe.crop:
        raise ValueError(f"{example.rgb_path} is smaller than --crop {recipe.crop}")
    window = np.ones((3, 3), np.uint8)
    nearest, farthest = cv2.erode(depth, window), cv2.dilate(depth, window)
    steps = np.log(farthest[::2, ::2] / nearest[::2, ::2])
    cumulative = np.cumsum(steps.astype(np.float64) ** 1.5 + 1e-9)
    indices = np.searchsorted(cumulative, (np.arange(256) + 0.5) / 256 * cumulative[-1])
    edge_pixels = 2 * np.stack(np.unravel_index(indices, steps.shape), 1)
    is_edge = farthest > 1.08 * nearest
    is_ramp = np.minimum(depth - nearest, farthest - depth) > 0.15 * (farthest - nearest)
    is_sharp = bool((is_ramp & is_edge).sum() < 0.2 * is_edge.sum())
    return Frame(depth, known, rgb, edge_pixels, is_sharp)


class FrameSet:
    """The frames of several directories. A frame of a small directory is sampled more often."""

    def __init__(self, directories: Sequence[Sequence[Frame]], recipe: Recipe) -> None:
        self.frames, self._recipe = [frame for frames in directories for frame in frames], recipe
        self._weights = np.array([len(frames) ** -0.5 for frames in directories for _ in frames])
        self._is_sharp = np.array([frame.is_sharp for frame in self.frames])

    def get_sharp_fraction(self) -> float:
        return float(np.average(self._is_sharp, weights=self._weights))

    def sample_frames(
        self, rng: np.random.Generator, count: int, is_sharp: bool | None = None
    ) -> list[Frame]:
        """Sample with replacement, from frames of that sharpness if there are any."""
        weights = self._weights * ((self._is_sharp == is_sharp) + 1e-9)
        indices = rng.choice(len(weights), count, p=weights / weights.sum())
        return [self.frames[index] for index in indices]

    def crop_frame(self, frame: Frame, rng: np.random.Generator) -> list[np.ndarray]:
        """Return depth, its uint8 mask and RGB of an augmented crop, usually around an edge."""
        crop = self._recipe.crop
        is_scaled = self._recipe.protocol == "tof" and rng.random() < (0.3, 0.8)[frame.is_sharp]
        side = min(round(crop * rng.uniform(1, 1.8)), *frame.depth.shape) if is_scaled else crop
        limits = np.array(frame.depth.shape) - side
        corner = rng.choice(frame.edge_pixels) - rng.integers(side // 8, side * 7 // 8, 2)
        top, left = corner.clip(0, limits) if rng.random() < 0.8 else rng.integers(limits + 1)
        window = np.s_[top : top + side, left : left + side]
        images = [frame.depth[window], frame.known[window].view(np.uint8), frame.rgb[window]]
        if is_scaled:  # seen from further away, with higher or lower steps
            depth, known = (resize_nearest(image, (crop, crop)) for image in images[:2])
            depth = depth ** float(np.exp(rng.uniform(-0.35, 0.4)))
            images = [depth, known, shrink_area(images[2], (crop, crop))]
        if rng.random() < 0.5:
            images = [cv2.flip(image, 1) for image in images]
        if rng.random() < (0.2, 0.7)[frame.is_sharp]:
            rotation = int(rng.integers(3))
            images = [cv2.rotate(image, rotation) for image in images]
        return images


def load_split(directories: Sequence[Path], recipe: Recipe) -> tuple[FrameSet, FrameSet]:
    """Return the training and validation frames. Raises `ValueError` for an unusable directory.

    The end of each directory is held out, because neighbouring frames often show one scene.
    """
    training, validation = [], []
    for directory in directories:
        examples = find_examples(directory)
        if len(examples) < 2:
            raise ValueError(f"{directory} needs two frames or more: one is held out")
        with ThreadPoolExecutor() as pool:
            loaded = pool.map(partial(load_frame, recipe=recipe), examples)
            frames = list(tqdm(loaded, f"reading {directory}", len(examples), False, mininterval=2))
        count = int(np.ceil(VALIDATION_FRACTION * len(frames)))
        training.append(frames[:-count])
        validation.append(frames[-count:])
    return FrameSet(training, recipe), FrameSet(validation, recipe)
