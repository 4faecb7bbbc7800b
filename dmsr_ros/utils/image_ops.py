"""Morphology, padding and resizing of images. A `size` is width, height."""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import cv2
import numpy as np

from dmsr_ros.utils.jit import jit, jit_inline

Footprints = tuple[np.ndarray, np.ndarray]  # rows, columns


@cache
def get_square_kernel(side: int) -> np.ndarray:
    """Return the structuring element of a square neighbourhood. Do not modify it."""
    return np.ones((side, side), np.uint8)


def dilate_image(image: np.ndarray, side: int) -> np.ndarray:
    """Return the maximum over a square around each pixel. `image` may be a mask."""
    if image.shape[1] == 1:  # OpenCV for ARM crashes on a single column of bytes
        return dilate_image(np.repeat(image, 2, 1), side)[:, :1].copy()
    numeric = image.view(np.uint8) if image.dtype == bool else image
    return cv2.dilate(numeric, get_square_kernel(side)).view(image.dtype)


def erode_image(image: np.ndarray, side: int) -> np.ndarray:
    """Return the minimum over a square around each pixel."""
    return cv2.erode(image, get_square_kernel(side))


def pad_image(image: np.ndarray, top: int, bottom: int, left: int, right: int) -> np.ndarray:
    """Return `image` with its border replicated."""
    return cv2.copyMakeBorder(image, top, bottom, left, right, cv2.BORDER_REPLICATE)


@jit
def fill_masked(image: np.ndarray, keep_mask: np.ndarray, fill_value: float) -> np.ndarray:
    """Return `np.where(keep_mask, image, fill_value)` as float32, several times faster."""
    filled = np.empty(image.shape, np.float32)
    for y in range(image.shape[0]):
        for x in range(image.shape[1]):
            filled[y, x] = image[y, x] if keep_mask[y, x] else np.float32(fill_value)
    return filled


def resize_nearest(image: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Return a nearest-neighbour copy, of any dtype, with the pixel centres of `cv2.resize`."""
    rows, columns = map(get_source_indices, image.shape[:2], size[::-1])
    return image.take(columns, 1).take(rows, 0)


def resize_image(image: np.ndarray, size: Sequence[int], interpolation: int) -> np.ndarray:
    """As `cv2.resize`, but return `image` itself if it has that size."""
    if image.shape[1::-1] == tuple(size):
        return image
    return cv2.resize(image, size, interpolation=interpolation)


@jit_inline
def quantize_coordinates(coordinates: Any) -> Any:
    """Round to 1/32 pixel, as `remap` does in OpenCV 4, so that every version samples alike."""
    return np.rint(coordinates * np.float32(32)) * np.float32(1 / 32)


@lru_cache(maxsize=256)
def get_source_indices(source_count: int, target_count: int) -> np.ndarray:
    """Return the source row of each row of a resized image."""
    # Plain INTER_NEAREST would shift the image by half a pixel.
    rows, size = np.arange(source_count, dtype=np.int32)[None], (target_count, 1)
    return cv2.resize(rows, size, interpolation=cv2.INTER_NEAREST_EXACT)[0].astype(np.intp)


@lru_cache(maxsize=64)
def get_footprints(small: tuple[int, int], large: tuple[int, int]) -> Footprints:
    """Row y of the shape `small` covers `rows[y]` up to `rows[y + 1]` of `large`; columns alike."""
    rows, columns = (
        np.searchsorted(get_source_indices(count, total), np.arange(count + 1)).astype(np.uint32)
        for count, total in zip(small, large, strict=True)
    )
    return rows, columns
