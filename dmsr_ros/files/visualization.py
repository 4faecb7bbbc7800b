"""Renders depth as uint8 RGB images."""

import cv2
import numpy as np

from dmsr_ros.geometry.holes import get_valid_mask
from dmsr_ros.utils.image_ops import resize_nearest

PREVIEW_WIDTH = 320  # of each half
BACKGROUND = 24  # the grey level of holes and captions
DepthRange = tuple[float, float]  # near and far, in metres


def get_depth_range(depth: np.ndarray) -> DepthRange:
    """Return the 1st and 99th percentiles of the valid pixels."""
    valid = depth[get_valid_mask(depth)]
    near, far = np.percentile(valid, [1, 99]) if valid.size else (1, 2)
    return float(near), float(max(far, 1.02 * near))


def _apply_colour_map(fraction: np.ndarray, valid_mask: np.ndarray, colour_map: int) -> np.ndarray:
    levels = (255 * np.where(valid_mask, fraction, 0).clip(0, 1)).astype(np.uint8)
    image = cv2.cvtColor(cv2.applyColorMap(levels, colour_map), cv2.COLOR_BGR2RGB)
    image[~valid_mask] = BACKGROUND
    return image


def colourise_depth(
    depth: np.ndarray, depth_range: DepthRange, size: tuple[int, int] | None = None
) -> np.ndarray:
    """Red is near, blue is far, and holes are dark. `size` is (width, height)."""
    depth, (near, far) = resize_nearest(depth, size) if size else depth, depth_range
    fraction = 0.08 + 0.84 * (far - depth) / (far - near)
    return _apply_colour_map(fraction, get_valid_mask(depth), cv2.COLORMAP_TURBO)


def draw_error_map(depth: np.ndarray, truth: np.ndarray, max_error: float) -> np.ndarray:
    error = np.abs(depth - truth)
    return _apply_colour_map(error / max_error, np.isfinite(error), cv2.COLORMAP_INFERNO)


def draw_preview(coarse: np.ndarray, dense: np.ndarray) -> np.ndarray:
    """Return the sensor's depth beside the output, on one colour scale."""
    height = min(max(1, PREVIEW_WIDTH * dense.shape[0] // dense.shape[1]), 4 * PREVIEW_WIDTH)
    size, depth_range = (PREVIEW_WIDTH, height), get_depth_range(coarse)
    return np.hstack([colourise_depth(depth, depth_range, size) for depth in (coarse, dense)])


def draw_label(
    image: np.ndarray,
    text: str,
    origin: tuple[int, int],
    colour: tuple[int, ...],
    font_scale: float = 0.45,
) -> None:
    cv2.putText(image, text, origin, cv2.FONT_HERSHEY_SIMPLEX, font_scale, colour, 1, cv2.LINE_AA)


def add_caption(image: np.ndarray, text: str) -> np.ndarray:
    title_bar = np.full((30, image.shape[1], 3), BACKGROUND, np.uint8)
    draw_label(title_bar, text, (8, 21), (255, 255, 255), 0.6)
    return np.vstack([title_bar, image])
