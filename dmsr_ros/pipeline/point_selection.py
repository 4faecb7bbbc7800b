"""Downsample a depth image to the samples that may become obstacle points."""

import math
from typing import NamedTuple

import numpy as np

from dmsr_ros.geometry.depth_frame import SURFACE_TOLERANCE, DepthFrame
from dmsr_ros.utils.image_ops import dilate_image, erode_image, fill_masked
from dmsr_ros.utils.jit import float32, jit, uint32

# At 12 bytes a point this stays under 250 kB, which stock DDS delivers even at best effort.
MAX_POINT_COUNT = 20500
GRID_FRACTION = 0.61  # of the points: at most this many cells, which leaves room for further layers
# The following are relative to depth.
LAYER_GAP, MIN_STEP, MIN_KEPT_RESIDUAL, MIN_EDGE_RESIDUAL = 0.025, 0.04, 0.004, 0.01


class Selection(NamedTuple):
    """Sorted flat indices of samples that the frame itself measured."""

    smooth: np.ndarray
    edges: np.ndarray  # at a depth edge, protruding or isolated


def select_samples(frame: DepthFrame, max_count: int = MAX_POINT_COUNT) -> Selection:
    """Return at most `max_count` samples.

    They are, by priority: one for each depth layer of each grid cell, those of objects up to four
    samples wide, and those in front of their local plane, such as the top of a low object.
    """
    is_measured = (frame.latest or frame).valid  # a filtered frame also has earlier samples
    depth = fill_masked(frame.denoised, is_measured, float32(np.inf))
    side = math.ceil(math.sqrt(depth.size / (GRID_FRACTION * max_count)))
    while np.count_nonzero(mask := _select_layers(depth, side)) > max_count:
        side += 1
    closing, residual = erode_image(dilate_image(frame.farthest, 3), 5), frame.plane_residual
    is_narrow = closing > float32(1 + SURFACE_TOLERANCE) * depth  # black top-hat
    for extra_mask in is_narrow, (residual > MIN_KEPT_RESIDUAL) & is_measured:
        extra = np.flatnonzero(extra_mask & ~mask)
        count = min(max_count - int(np.count_nonzero(mask)), len(extra))
        mask.ravel()[extra[np.arange(count) * len(extra) // max(count, 1)]] = True
    is_curved = dilate_image(np.abs(residual) > MIN_EDGE_RESIDUAL, 3)  # a steep floor is not
    is_edge = frame.get_step_mask(MIN_STEP) & is_curved
    is_edge |= ~frame.confirmed | (residual > MIN_EDGE_RESIDUAL)
    return Selection(np.flatnonzero(mask & ~is_edge), np.flatnonzero(mask & is_edge))


@jit
def _select_layers(depth: np.ndarray, side: int) -> np.ndarray:
    """Mark the nearest sample of each depth layer, in each cell of `side` x `side` samples."""
    (height, width), mask, infinity = depth.shape, np.zeros(depth.shape, np.bool_), float32(np.inf)
    for top in range(0, height, side):
        rows = range(uint32(top), uint32(min(top + side, height)))
        for left in range(0, width, side):
            columns, nearest = range(uint32(left), uint32(min(left + side, width))), infinity
            for y in rows:
                for x in columns:
                    nearest = min(nearest, depth[y, x])
            while nearest < infinity:
                limit, following, index = nearest * float32(1 + LAYER_GAP), infinity, 0
                for y in rows:
                    for x in columns:
                        index = y * width + x if depth[y, x] == nearest else index
                        following = min(following, depth[y, x] if depth[y, x] > limit else infinity)
                mask.ravel()[index], nearest = True, following
    return mask
