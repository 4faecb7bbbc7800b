"""Low-resolution depth from one ground-truth image, in NumPy. `size` is (width, height)."""

import cv2
import numpy as np
from PIL import Image

Size = tuple[int, int]
RELATIVE_NOISE = 0.005  # of depth, for mid grey at the mean depth
DROPOUT_RATE = 0.005


def shrink_bicubic(truth: np.ndarray, size: Size) -> np.ndarray:
    """The protocol of the papers: antialiased bicubic, without noise."""
    return np.array(Image.fromarray(truth).resize(size, Image.Resampling.BICUBIC))


def shrink_area(image: np.ndarray, size: Size) -> np.ndarray:
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)


def simulate_tof_depth(
    truth: np.ndarray, rgb: np.ndarray, size: Size, rng: np.random.Generator
) -> np.ndarray:
    """Return float32 depth with mixed pixels, dropouts (NaN) and noise, from hole-free `truth`.

    A sample is the mean of its pixels, weighted by brightness over depth squared. Noise grows with
    range and darkness.
    """
    reflectance = (cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY).astype(np.float32) + 30) / 160
    weight = reflectance / (truth / truth.mean()) ** 2
    sums = shrink_area(cv2.merge([weight * truth, weight]), size)
    depth, darkness = sums[..., 0] / sums[..., 1], shrink_area(reflectance, size) ** -0.5
    spread = RELATIVE_NOISE * darkness * (depth / depth.mean()) ** 0.5
    depth *= np.exp(np.minimum(spread, 0.05) * rng.standard_normal(depth.shape, np.float32))
    depth[rng.random(depth.shape) < DROPOUT_RATE * darkness] = np.nan
    return depth
