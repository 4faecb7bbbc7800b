"""One pixel of OpenCV's resampling functions, for use in kernels."""

import numpy as np

from dmsr_ros.utils.jit import clamp, float32, int32, jit_inline, uint32
from dmsr_ros.utils.kernels import Array, Shape

_HALF, _ONE = float32(0.5), float32(1)


@jit_inline
def _locate_pixel(index: int, source_count: int, target_count: int) -> tuple[int, float]:
    """Return the source pixel at or before the centre of a resized one, and the distance to it."""
    position = (float32(index) + _HALF) * float32(source_count) / float32(target_count) - _HALF
    return int32(np.floor(position)), position - np.floor(position)


@jit_inline
def interpolate_bilinear(image: Array, y: int, x: int, shape: Shape) -> float:
    """Return a pixel of the float32 `image` resized to `shape`, as `cv2.INTER_LINEAR` does."""
    height, width = image.shape
    (top, dy), (left, dx) = _locate_pixel(y, height, shape[0]), _locate_pixel(x, width, shape[1])
    top, bottom = max(top, 0), min(top + 1, height - 1)
    left, right = max(left, 0), min(left + 1, width - 1)
    above = image[top, left] + dx * (image[top, right] - image[top, left])
    below = image[bottom, left] + dx * (image[bottom, right] - image[bottom, left])
    return above + dy * (below - above)


@jit_inline
def _compute_cubic_weight(distance: float) -> float:
    """Keys' cubic convolution kernel, with a = -0.75."""
    t = abs(distance)
    inner = (float32(1.25) * t - float32(2.25)) * t * t + _ONE
    outer = float32(-0.75) * (((t - float32(5)) * t + float32(8)) * t - float32(4))
    return inner if t <= _ONE else outer


@jit_inline
def interpolate_bicubic(image: Array, y: int, x: int, shape: Shape) -> float:
    """Return a pixel of the float32 `image` resized to `shape`, as `cv2.INTER_CUBIC` does."""
    (height, width), total = image.shape, float32(0)
    (top, dy), (left, dx) = _locate_pixel(y, height, shape[0]), _locate_pixel(x, width, shape[1])
    for i in range(-1, 3):
        for j in range(-1, 3):
            weight = _compute_cubic_weight(float32(i) - dy) * _compute_cubic_weight(float32(j) - dx)
            total += weight * image[clamp(top + i, 0, height - 1), clamp(left + j, 0, width - 1)]
    return total


@jit_inline
def average_area(image: Array, y: int, x: int, channel: int, shape: Shape) -> float:
    """Return one value of the 3D `image` shrunk to `shape`, as `cv2.INTER_AREA` does."""
    # In these units a source pixel is `rows` by `columns`, and a target pixel `height` by `width`.
    height, width, rows, columns = image.shape[0], image.shape[1], shape[0], shape[1]
    top, left, total = y * height, x * width, float32(0)
    for v in range(top // rows, (top + height - 1) // rows + 1):
        overlap_y = min(top + height, (v + 1) * rows) - max(top, v * rows)
        for u in range(left // columns, (left + width - 1) // columns + 1):
            overlap_x = min(left + width, (u + 1) * columns) - max(left, u * columns)
            total += float32(overlap_y * overlap_x) * float32(image[v, u, channel])
    return total / float32(height * width)


@jit_inline
def sample_rgb(out: Array, y: int, x: int, rgb: Array, u: float, v: float) -> None:
    """Write a pixel of `out` as a bilinear `cv2.remap` does, with black beyond `rgb`.

    `u` and `v` are multiples of 1/32, so the weights are exact in fixed point.
    """
    (height, width, _), red, green, blue = rgb.shape, 512, 512, 512
    fixed_u, fixed_v = int32(float32(32) * u), int32(float32(32) * v)
    left, top, du, dv = fixed_u >> 5, fixed_v >> 5, fixed_u & 31, fixed_v & 31
    for i in range(2):
        for j in range(2):
            row, column = uint32(top + i), uint32(left + j)
            if row < height and column < width:
                weight = (dv if i else 32 - dv) * (du if j else 32 - du)
                red += weight * rgb[row, column, 0]
                green += weight * rgb[row, column, 1]
                blue += weight * rgb[row, column, 2]
    out[y, x, 0], out[y, x, 1], out[y, x, 2] = red >> 10, green >> 10, blue >> 10


@jit_inline
def reflect_index(index: int, count: int) -> int:
    """Return the source of a pixel beyond the border, as `cv2.BORDER_REFLECT_101` does."""
    while count > 1 and not 0 <= index < count:
        index = -index if index < 0 else 2 * (count - 1) - index
    return index if count > 1 else 0
