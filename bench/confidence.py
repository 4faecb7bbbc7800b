"""Calibration of confidence: the fraction of pixels within 3%, in each tenth of its range.

usage: python bench/confidence.py MODEL [DIRECTORY ...]

Uses the rooms of rigs.py, and the frames that training holds out of each directory, through random
linear and smoothing sensors. Directories need torch.
"""

import sys
from pathlib import Path

import numpy as np
import rigs

from dmsr_ros import Pipeline
from dmsr_ros.geometry.rig import make_aligned_rig
from dmsr_ros.settings import Settings
from dmsr_ros.training.frames import load_split
from dmsr_ros.training.recipes import RECIPES

FRAME_COUNT = 24  # from each directory


def generate_rooms():
    for name in rigs.RIGS:
        for seed in range(3):
            frame = rigs.record(name, seed)
            yield frame.depth, frame.rgb, frame.rig, frame.truth


def generate_held_out_frames(directory):
    import torch

    from dmsr_ros.simulation import sensors

    torch.manual_seed(0)
    held_out = load_split([directory], RECIPES["realtime"])[1]
    for index, frame in enumerate(held_out.sample_frames(np.random.default_rng(0), FRAME_COUNT)):
        side = min(frame.depth.shape) // 4 * 4
        depth, known, rgb = (x[:side, :side].copy() for x in (frame.depth, frame.known, frame.rgb))
        strength = (rgb.mean(2, np.float32) + 30) / depth**2
        simulate = (sensors.simulate_linear_sensor, sensors.simulate_smoothing_sensor)[index % 2]
        rays = (torch.from_numpy(image)[None, None] for image in (depth, strength))
        low = simulate(*rays, (side // 4,) * 2, sensors.ParameterSampler(1, "cpu")).depth[0, 0]
        yield low.numpy(), rgb, make_aligned_rig(low.numpy(), rgb), np.where(known, depth, np.nan)


def count_pixels(pipeline, frames):
    """Return the counts of correct pixels, and of all pixels, in each tenth."""
    counts = np.zeros((2, 10))
    for *arguments, truth in frames:
        result = pipeline.process(*arguments)
        errors = np.abs(result.depth / truth - 1)
        bins = (10 * result.confidence[np.isfinite(errors)]).astype(int).clip(max=9)
        is_correct = errors[np.isfinite(errors)] < 0.03
        counts += np.bincount(bins, is_correct, 10), np.bincount(bins, None, 10)
    return counts


if __name__ == "__main__":
    pipeline = Pipeline(Settings(model=sys.argv[1], min_output_confidence=0), offline=True)
    sources = {name: generate_held_out_frames(Path(name)) for name in sys.argv[2:]}
    sources["rooms"] = generate_rooms()
    counts = {name: count_pixels(pipeline, frames) for name, frames in sources.items()}
    for name, (correct, total) in (counts | {"all": sum(counts.values())}).items():
        print(" ".join(f"{fraction:.2f}" for fraction in correct / total.clip(1)), name)
