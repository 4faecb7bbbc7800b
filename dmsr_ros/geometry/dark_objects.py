"""Find the samples that a thin black object covers in part.

It returns no light, so these samples report the background, with a weak return. That shows as a
valley in amplitude or, without amplitude, as a line of holes or of excess noise.
"""

import cv2
import numpy as np

from dmsr_ros.geometry.holes import find_large_components
from dmsr_ros.utils.image_ops import dilate_image, erode_image
from dmsr_ros.utils.jit import float32, jit, jit_inline, uint32

MAX_WIDTH, MIN_LENGTH, FLANK_WIDTH = 4, 12, 4  # samples: the strip, and the background beside it
MAX_DEVIATION = 0.05  # relative depth difference of a sample that reports the background
WEAK_AMPLITUDE, DIMMED_AMPLITUDE = 0.2, 0.85  # fractions of the background's: strip, and border
MIN_MEAN_RESIDUAL, MAX_RESIDUAL = 0.003, 0.02  # fractions of depth, in the noise test
MIN_NOISE_RATIO = 1.7  # of a strip to its flanks
MAX_STEP_RATIO = 2.5  # of the depth step across a strip to its mean residual


def find_shadowed_samples(
    inverse: np.ndarray, amplitude: np.ndarray | None, unfillable: np.ndarray
) -> np.ndarray:
    """Return the (h, w) mask of strips of weak returns within one surface, with their borders.

    `inverse` is unfiltered inverse depth. A sample in front of that surface is never included.
    """
    if amplitude is None:
        noisy_rows = cv2.transpose(_find_noisy_columns(cv2.transpose(inverse)))
        weak = unfillable | (_find_noisy_columns(inverse) | noisy_rows).view(bool)
        dimmed = np.ones_like(weak)
    else:
        background = erode_image(dilate_image(amplitude, 7), 7)  # morphological closing
        weak = amplitude < WEAK_AMPLITUDE * background
        dimmed = amplitude < DIMMED_AMPLITUDE * background
    is_start = weak.copy()  # of a run along a row or a column
    is_start[1:, 1:] &= ~(weak[:-1, 1:] & weak[1:, :-1])
    shadowed = _mark_strips(inverse, weak, dimmed, np.flatnonzero(is_start))
    # Amplitude is specific enough to bridge gaps. Without it, that would join unrelated holes.
    strips = shadowed if amplitude is None else dilate_image(shadowed, 3)
    shadowed &= find_large_components(strips, MIN_LENGTH * (MAX_WIDTH + 4), MIN_LENGTH)
    return shadowed


@jit
def _mark_strips(
    inverse: np.ndarray, weak: np.ndarray, dimmed: np.ndarray, flat_indices: np.ndarray
) -> np.ndarray:
    shadowed, width, flat_weak = np.zeros_like(weak), weak.shape[1], weak.ravel()
    for index in flat_indices:
        if not flat_weak[uint32(max(index - 1, 0))]:
            _mark_run(inverse, weak, dimmed, shadowed, index // width, index % width)
        if not flat_weak[uint32(max(index - width, 0))]:
            _mark_run(inverse.T, weak.T, dimmed.T, shadowed.T, index % width, index // width)
    return shadowed


@jit_inline
def _mark_run(
    inverse: np.ndarray, weak: np.ndarray, dimmed: np.ndarray, mask: np.ndarray, y: int, start: int
) -> None:
    """Mark the run of `weak` that begins at (`y`, `start`), if it is narrow and on one surface."""
    if not FLANK_WIDTH <= start <= weak.shape[1] - MAX_WIDTH - FLANK_WIDTH:
        return
    end = start + 1
    while end < start + MAX_WIDTH and weak[y, end]:
        end += 1
    background = (inverse[y, start - 2] + inverse[y, end + 1]) / 2
    for x in range(start - FLANK_WIDTH, end + FLANK_WIDTH):
        is_inner_hole = start <= x < end and np.isnan(inverse[y, x])
        if not (is_inner_hole or abs(inverse[y, x] - background) < MAX_DEVIATION * background):
            return
    for x in range(start - 1, end + 1):
        mask[y, x] |= dimmed[y, x] and not weak[y, end]


@jit
def _find_noisy_columns(inverse: np.ndarray) -> np.ndarray:
    """Return a uint8 mask of column segments that are noisier than the columns 2 and 3 away.

    Residuals of both signs must be in excess, as they are not on a ridge. A hole counts as both.
    The two sides must be coplanar, because a ragged depth step also has residuals of both signs.
    """
    (height, width), limit, zero = inverse.shape, float32(MAX_RESIDUAL), float32(0)
    noisy, sums = np.zeros((height, width), np.uint8), np.zeros((2, 4, width), np.float32)
    for block in range(height // MIN_LENGTH):
        sums[block % 2] = 0
        front, behind, flanks = sums[block % 2, 0], sums[block % 2, 1], sums[block % 2, 2]
        steps = sums[block % 2, 3]
        for y in range(block * MIN_LENGTH, (block + 1) * MIN_LENGTH):
            row = inverse[y]
            for x in range(width - 6):
                a, b, centre, c, d = row[x], row[x + 1], row[x + 3], row[x + 5], row[x + 6]
                scale = float32(4) / (a + b + c + d)
                residual = scale * centre - float32(1)
                residual = residual if abs(residual) < float32(MAX_DEVIATION) else zero
                hole = float32(0.5) * limit if np.isnan(centre) else zero
                # Two contrasts that vanish on a plane, weighted to match the mean of `front`.
                even, odd = abs(a - b - c + d), float32(2) * (a - d) - float32(3) * (b - c)
                noise = scale * (float32(0.14) * even + float32(0.055) * abs(odd))
                front[x] += min(max(residual, hole), limit) if noise >= 0 else zero
                behind[x] += min(max(-residual, hole), limit) if noise >= 0 else zero
                flanks[x] += noise if noise >= 0 else zero
                steps[x] += scale * odd if noise >= 0 else zero
        totals = sums[0] + sums[1]
        for x in range(5, width - 5 if block else 0):
            # The contrasts underestimate noise that firmware has correlated. Other columns do not.
            nearby = (totals[0, x - 5] + totals[1, x - 5] + totals[0, x + 5] + totals[1, x + 5]) / 4
            threshold = MIN_NOISE_RATIO * max(totals[2, x], 1.15 * nearby)
            threshold = max(threshold, 2 * MIN_LENGTH * MIN_MEAN_RESIDUAL)
            if min(totals[0, x], totals[1, x]) > max(threshold, abs(totals[3, x]) / MAX_STEP_RATIO):
                noisy[(block - 1) * MIN_LENGTH : (block + 1) * MIN_LENGTH, x + 3] = 1
    return noisy
