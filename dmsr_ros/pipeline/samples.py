"""The features of a `DepthFrame` as one argument of the dense stages' kernels."""

from typing import NamedTuple

import numpy as np

from dmsr_ros.geometry.depth_frame import DepthFrame
from dmsr_ros.utils.image_ops import get_footprints
from dmsr_ros.utils.jit import clamp, jit_inline
from dmsr_ros.utils.kernels import Array

MIN_MARGIN, MAX_MARGIN = 0.002, 0.02  # relative depth by which a pixel may exceed the samples
FINE_RATIO = 2  # below this upsampling ratio, colour locates no edge better than the samples do


class Samples(NamedTuple):
    """Images of the sensor's size. The fields before `misaligned_mask` are `DepthFrame`'s."""

    filled: Array
    unfiltered: Array
    confirmed_depth: Array
    nearest: Array
    farthest: Array
    nearest_wide: Array
    farthest_wide: Array
    classes: Array
    max_class_wide: Array
    valid: Array
    unknown: Array
    edge_mask: Array
    mixed_mask: Array
    foreground_mask: Array
    misaligned_mask: Array
    rows: Array  # sample row y covers the pixel rows from rows[y] up to rows[y + 1]
    columns: Array
    margin: Array  # one float32, from `MIN_MARGIN` to `MAX_MARGIN`
    is_fine: bool


_FEATURES = Samples._fields[: Samples._fields.index("misaligned_mask")]


def gather_samples(
    frame: DepthFrame, shape: tuple[int, ...], misaligned_mask: np.ndarray | None = None
) -> Samples:
    """Return the features of `frame`, for upsampling it to the (height, width) `shape`."""
    return Samples._make([
        *(getattr(frame, name) for name in _FEATURES),
        np.zeros_like(frame.valid) if misaligned_mask is None else misaligned_mask,
        *get_footprints(frame.depth.shape, shape),
        np.array([clamp(2 * frame.noise[1], MIN_MARGIN, MAX_MARGIN)], np.float32),
        shape[0] * shape[1] < FINE_RATIO**2 * frame.depth.size,
    ])  # fmt: skip


@jit_inline
def get_footprint(samples: Samples, y: int, x: int) -> tuple[range, range]:
    """Return the pixel rows and columns of one sample."""
    rows, columns = samples.rows, samples.columns
    return range(rows[y], rows[y + 1]), range(columns[x], columns[x + 1])
