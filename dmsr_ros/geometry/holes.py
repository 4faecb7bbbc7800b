"""Holes in a depth image: nearest-neighbour filling, and which holes must stay unknown.

The loops visit only the holes, in flattened images whose zero border replaces bounds checks.
The flood fill is about 3 to 9 times faster than `cv2.connectedComponentsWithStats`.
"""

import cv2
import numpy as np

from dmsr_ros.utils.image_ops import fill_masked
from dmsr_ros.utils.jit import float32, jit, uint32

MAX_SEAM_WIDTH, MIN_SEAM_STEP = 2, 0.04  # samples; relative depth difference across the seam
MAX_DROPOUT_AREA, MAX_DROPOUT_SIDE = 8, 4  # samples, of the largest hole that is filled
_SEAM_BORDER = MAX_SEAM_WIDTH + 1
_AXIAL_COST, _DIAGONAL_COST, _UNREACHED = 5, 7, 1 << 30  # 5-7 chamfer metric
_BACKGROUND, _UNVISITED, _LARGE = 0, 1, 2  # flood fill labels


def get_valid_mask(depth: np.ndarray) -> np.ndarray:
    """Return where `depth` is positive and finite."""
    return (depth > 0) & (depth < np.inf)


def fill_from_nearest(depth: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Give each hole the depth of the nearest `valid` pixel, of which there must be one."""
    if valid.all():
        return depth
    filled = _pad_zeros(depth)
    holes = np.flatnonzero(_pad_zeros((~valid).view(np.uint8)).view(bool))
    distances = np.zeros(filled.shape, np.int32)
    distances[[0, -1]] = distances[:, [0, -1]] = _UNREACHED
    _propagate_depth(filled.ravel(), distances.ravel(), holes, filled.shape[1])
    return filled[1:-1, 1:-1].copy()


def find_unfillable_holes(depth: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Return the mask of holes that may hide an obstacle: large ones, long ones, and -inf.

    Seams are exempt: thin gaps along a depth edge, where the driver removed flying pixels.
    """
    if valid.all():
        return ~valid
    holes = _pad_zeros((~valid).view(np.uint8), _SEAM_BORDER).view(bool)
    measured = _pad_zeros(fill_masked(depth, valid, float32(0)), _SEAM_BORDER)
    _close_seams(holes.ravel(), measured.ravel(), np.flatnonzero(holes), holes.shape[1])
    holes = holes[_SEAM_BORDER:-_SEAM_BORDER, _SEAM_BORDER:-_SEAM_BORDER]
    return find_large_components(holes, MAX_DROPOUT_AREA, MAX_DROPOUT_SIDE) | (depth == -np.inf)


def find_large_components(mask: np.ndarray, max_area: int, max_side: int) -> np.ndarray:
    """Keep the 8-connected components of `mask` that exceed `max_area` or `max_side`."""
    labels = _pad_zeros(mask.view(np.uint8))
    seeds = np.flatnonzero(labels.view(bool))
    _label_large_components(labels.ravel(), seeds, labels.shape[1], max_area, max_side)
    return np.equal(labels[1:-1, 1:-1], _LARGE)


def _pad_zeros(image: np.ndarray, width: int = 1) -> np.ndarray:
    return cv2.copyMakeBorder(image, *(width,) * 4, cv2.BORDER_CONSTANT)


@jit
def _propagate_depth(
    depth: np.ndarray, distances: np.ndarray, holes: np.ndarray, width: int
) -> None:
    """Two-pass chamfer distance transform that carries the depth of the nearest source."""
    for hole in holes:
        distances[uint32(hole)] = _UNREACHED
    for sign in -1, 1:
        for hole in holes[::-sign]:
            best, source = distances[uint32(hole)], hole
            for offset in width + 1, width, width - 1, 1:
                cost = _AXIAL_COST if offset == 1 or offset == width else _DIAGONAL_COST
                distance = distances[uint32(hole + sign * offset)] + cost
                if distance < best:
                    best, source = distance, hole + sign * offset
            distances[uint32(hole)], depth[uint32(hole)] = best, depth[uint32(source)]


@jit
def _label_large_components(
    labels: np.ndarray, seeds: np.ndarray, width: int, max_area: int, max_side: int
) -> None:
    """Breadth-first flood fill that stops once a component is large or touches a large one."""
    queue = np.empty(max_area + 9, np.int64)
    for seed in seeds:
        if labels[uint32(seed)] != _UNVISITED:
            continue
        if labels[uint32(seed - 1)] == _LARGE:
            labels[uint32(seed)] = _LARGE
            continue
        queue[0], labels[seed], count, head, is_large = seed, _BACKGROUND, 1, 0, False
        while head < count and not is_large:
            for centre in range(queue[head] - width, queue[head] + width + 1, width):
                for neighbour in range(centre - 1, centre + 2):
                    is_large |= labels[neighbour] == _LARGE
                    if labels[neighbour] == _UNVISITED:
                        queue[count], labels[neighbour], count = neighbour, _BACKGROUND, count + 1
            head, is_large = head + 1, is_large or count > max_area
        for first in queue[:count]:
            for second in queue[:count]:
                dy, dx = first // width - second // width, first % width - second % width
                is_large = is_large or max(dy, dx) >= max_side
            if is_large:
                break
        for index in queue[: count * is_large]:
            labels[index] = _LARGE


@jit
def _close_seams(holes: np.ndarray, depth: np.ndarray, indices: np.ndarray, width: int) -> None:
    """Clear the seams from the flat mask `holes`, across rows, columns and both diagonals.

    `depth` is 0 in holes, and on a border of `_SEAM_BORDER` samples.
    """
    for stride in 1, width, width - 1, width + 1:
        for start in indices:
            before = depth[uint32(start - stride)]
            if before == 0:
                continue
            length = 1
            while length < MAX_SEAM_WIDTH and depth[uint32(start + length * stride)] == 0:
                length += 1
            end = start + length * stride
            after, first, last = depth[end], depth[start - 2 * stride], depth[end + stride]
            # Depth also differs across a black cable on a floor, but only by the floor's slope.
            slope = min(
                abs(before - first) if first else np.inf, abs(after - last) if last else np.inf
            )
            step = abs(after - before) - 1.5 * (length + 1) * slope
            if after > 0 and step > MIN_SEAM_STEP * min(before, after):
                for index in range(start, end, stride):
                    holes[index] = False
    # Diagonals alternate in length, and would leave a checkerboard in a strip that is too wide.
    for index in indices:
        vertical_count = int(holes[index - width]) + int(holes[index + width])
        holes[index] |= vertical_count + int(holes[index - 1]) + int(holes[index + 1]) > 2
