"""Surface textures and cut-out masks for the renderer: procedural ones, and those in files."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from dmsr_ros.utils.errors import InputError

TILE_SIDE = 256
PROCEDURAL_COUNT = 64  # of textures, and of masks


class Assets(NamedTuple):
    textures: np.ndarray  # uint8 RGB (n, TILE_SIDE, TILE_SIDE, 3)
    masks: np.ndarray  # uint8 (m, TILE_SIDE, TILE_SIDE, 1): opaque above 127


def load_assets(directory: Path | None = None, photographs: Sequence[np.ndarray] = ()) -> Assets:
    """Return procedural assets, plus RGB `photographs` and the images in `directory`.

    Each `*.jpg` there gives textures, and each `*.png` gives masks, white where opaque. A tall
    image is split into squares. Raises `InputError` if there is no image, or one is unreadable.
    """
    rng = np.random.default_rng(0)
    textures = [_generate_pattern(rng) for _ in range(PROCEDURAL_COUNT)]
    masks = [_generate_mask(rng) for _ in range(PROCEDURAL_COUNT)]
    textures += [tile for photograph in photographs for tile in _split_tiles(photograph)]
    paths = sorted([*directory.glob("*.jpg"), *directory.glob("*.png")]) if directory else []
    if directory and not paths:
        raise InputError(f"{directory} has no *.jpg textures and no *.png masks")
    for path in paths:
        if (image := cv2.imread(str(path))) is None:
            raise InputError(f"{path} is not a readable image")
        if path.suffix == ".png":
            masks += _split_tiles(image[..., 0])
        else:
            textures += _split_tiles(image[..., ::-1])
    return Assets(np.stack(textures), np.stack(masks)[..., None])


def _split_tiles(image: np.ndarray) -> list[np.ndarray]:
    side = min(image.shape[:2])
    squares = (image[top : top + side, :side] for top in range(0, len(image) - side + 1, side))
    return [cv2.resize(each, (TILE_SIDE,) * 2, interpolation=cv2.INTER_AREA) for each in squares]


def _generate_noise(rng: np.random.Generator, octave_count: int) -> np.ndarray:
    """Fractal value noise with a standard deviation of 1."""
    noise = np.zeros((TILE_SIDE, TILE_SIDE))
    for octave in range(rng.integers(1, octave_count), octave_count + 1):
        knots = rng.standard_normal((2**octave + 1,) * 2) * rng.uniform(0.45, 0.9) ** octave
        noise += cv2.resize(knots, noise.shape, interpolation=cv2.INTER_CUBIC)
    return noise / noise.std()


def _generate_pattern(rng: np.random.Generator) -> np.ndarray:
    """Stripes, tiles or blobs: colour edges that are not depth edges."""
    y, x = np.indices((TILE_SIDE, TILE_SIDE)) / rng.uniform(6, 60) % 1
    first, second = rng.uniform(20, 255, (2, 1)) * rng.uniform(0.6, 1, (2, 3))
    width, noise = rng.uniform(0.05, 0.5), _generate_noise(rng, int(rng.integers(3, 8)))
    blends = x < width, np.minimum(x, y) < width / 2, noise > 0, noise / 5 + 0.5
    image = first + blends[rng.integers(len(blends))][..., None] * (second - first)
    return image.clip(0, 255).astype(np.uint8)


def _generate_mask(rng: np.random.Generator) -> np.ndarray:
    """A grid, a plant or a blob."""
    y, x = np.indices((TILE_SIDE, TILE_SIDE)) / (TILE_SIDE / 2) - 1
    kind, mask = rng.random(), np.zeros((TILE_SIDE, TILE_SIDE), np.uint8)
    if kind < 0.2:
        period, width = rng.uniform(0.15, 0.7), rng.uniform(0.08, 0.5)
        mask[(x / period % 1 < width) | (y / (period * rng.uniform(1, 5)) % 1 < width / 2)] = 255
    elif kind < 0.55:
        for _ in range(rng.integers(4, 30)):
            centre, length = rng.integers(45, TILE_SIDE - 45, 2).tolist(), rng.uniform(16, 88)
            axes = length, length * rng.uniform(0.1, 0.6)
            cv2.ellipse(mask, (centre, axes, rng.uniform(0, 180)), 255, -1)
            if rng.random() < 0.4:
                cv2.line(mask, centre, (TILE_SIDE // 2, TILE_SIDE), 255, int(rng.integers(2, 6)))
    else:
        noise = rng.uniform(0.08, 0.3) * _generate_noise(rng, int(rng.integers(2, 6)))
        mask[x * x + y * y < 0.47 + noise] = 255
    return cv2.GaussianBlur(mask, (0, 0), 0.8)
