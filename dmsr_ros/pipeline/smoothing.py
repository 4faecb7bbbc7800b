"""The first step of postprocessing: smooth planes, and clamp every pixel to the nearby samples.

A sample is smoothed where that changes less than the noise that the model removed. Inverse depth
is linear on a plane, so blurring it preserves planes. The CPU filters with OpenCV, and a GPU with
the kernels at the end of this file.
"""

import cv2
import numpy as np

from dmsr_ros.pipeline.samples import MAX_MARGIN, Samples, get_footprint
from dmsr_ros.utils.image_ops import dilate_image, resize_image
from dmsr_ros.utils.interpolation import average_area, interpolate_bilinear, reflect_index
from dmsr_ros.utils.jit import clamp, float32, jit, jit_inline
from dmsr_ros.utils.kernels import Array, Launcher, get_window

KERNEL_SIZE, SIGMA = 7, 1.6  # samples
MAX_SMOOTHED_DEPTH_RATIO = 1.3  # within the 3x3 neighbourhood of a smoothed sample
MAX_RELATIVE_NOISE = 0.015  # a larger residual is an edge, and must not raise the noise estimate
_GAUSSIAN = tuple(cv2.getGaussianKernel(KERNEL_SIZE, SIGMA, cv2.CV_32F).ravel())


def smooth_depth(predicted: np.ndarray, samples: Samples) -> np.ndarray:
    """Return a smoothed and clamped copy of `predicted`, which is float32 metres."""
    coarse = resize_image(predicted, samples.filled.shape[::-1], cv2.INTER_AREA)
    inverse, noise = _compute_filter_inputs(coarse, samples.filled, samples.unfiltered)
    smooth = 1 / cv2.GaussianBlur(inverse, (KERNEL_SIZE, KERNEL_SIZE), SIGMA)
    residual = dilate_image(cv2.absdiff(coarse, smooth), 3)
    is_planar = residual < cv2.blur(noise, (KERNEL_SIZE, KERNEL_SIZE))
    depth = resize_image(smooth, predicted.shape[::-1], cv2.INTER_LINEAR)
    _clamp_rows(depth, predicted, is_planar, samples)
    return depth


def launch_smoothing(launcher: Launcher, predicted: Array, samples: Samples) -> Array:
    """As `smooth_depth`, in kernels alone."""
    grid, depth = samples.filled.shape, launcher.allocate_array(predicted.shape)
    inputs, outputs = (launcher.allocate_array((3, *grid)) for _ in range(2))
    launcher.launch_kernel(
        _shrink_sample, grid, inputs, predicted.reshape(*depth.shape, 1), samples
    )
    launcher.launch_kernel(_blur_sample, grid, outputs, inputs)
    launcher.launch_kernel(_clamp_sample, grid, depth, predicted, outputs, samples)
    return depth


@jit_inline
def _compute_filter_inputs(coarse: Array, filled: Array, unfiltered: Array) -> tuple[Array, Array]:
    """Return the inverse depth to blur, and the noise that the model removed from a sample."""
    # The model's own errors are too broad to blur away, so the samples have half the weight.
    inverse = float32(0.5) / coarse + float32(0.5) / filled
    return inverse, np.minimum(abs(coarse - unfiltered), float32(MAX_RELATIVE_NOISE) * coarse)


@jit_inline
def _compute_bounds(samples: Samples, y: int, x: int) -> tuple[float, float, bool]:
    """Return the lowest and highest depth of a sample's pixels, and whether it may be smoothed."""
    near, far, margin = samples.nearest[y, x], samples.farthest[y, x], samples.margin[0]
    height, width = samples.filled.shape
    is_border = y == 0 or y == height - 1 or x == 0 or x == width - 1
    is_flat = far <= float32(MAX_SMOOTHED_DEPTH_RATIO) * near and not is_border
    if samples.mixed_mask[y, x]:  # the true surfaces may be some samples away
        near, far = samples.nearest_wide[y, x], samples.farthest_wide[y, x]
    if is_border:  # a slope continues beyond its last sample
        margin = min(margin + float32(0.5) * (far - near) / near, float32(MAX_MARGIN))
    return near - margin * near, far + margin * far, is_flat


@jit
def _clamp_rows(
    smooth: np.ndarray, predicted: np.ndarray, is_planar: np.ndarray, samples: Samples
) -> None:
    """Overwrite `smooth`. The bounds are expanded to a line of pixels, so that it vectorises."""
    lower, upper, is_smoothed = np.empty((3, predicted.shape[1]), np.float32)
    for y in range(is_planar.shape[0]):
        for x in range(is_planar.shape[1]):
            low, high, is_flat = _compute_bounds(samples, y, x)
            for column in get_footprint(samples, y, x)[1]:
                lower[column], upper[column] = low, high
                is_smoothed[column] = is_flat & is_planar[y, x]
        for row in get_footprint(samples, y, 0)[0]:
            out, line = smooth[row], predicted[row]
            for x in range(len(out)):
                smoothed, z = out[x], line[x]
                out[x] = clamp(smoothed if is_smoothed[x] else z, lower[x], upper[x])


@jit_inline
def _shrink_sample(y: int, x: int, out: Array, predicted: Array, samples: Samples) -> None:
    out[0, y, x] = coarse = average_area(predicted, y, x, 0, samples.filled.shape)
    filled, unfiltered = samples.filled[y, x], samples.unfiltered[y, x]
    out[1, y, x], out[2, y, x] = _compute_filter_inputs(coarse, filled, unfiltered)


@jit_inline
def _blur_sample(y: int, x: int, out: Array, inputs: Array) -> None:
    """Write the smoothed depth, its residual and the mean noise."""
    inverse, noise = float32(0), float32(0)
    for i in range(KERNEL_SIZE):
        v = reflect_index(y + i - KERNEL_SIZE // 2, out.shape[1])
        for j in range(KERNEL_SIZE):
            u = reflect_index(x + j - KERNEL_SIZE // 2, out.shape[2])
            inverse += _GAUSSIAN[i] * _GAUSSIAN[j] * inputs[1, v, u]
            noise += inputs[2, v, u]
    out[0, y, x] = smooth = float32(1) / inverse
    out[1, y, x], out[2, y, x] = abs(inputs[0, y, x] - smooth), noise / float32(KERNEL_SIZE**2)


@jit_inline
def _clamp_sample(
    y: int, x: int, depth: Array, predicted: Array, blurred: Array, samples: Samples
) -> None:
    (low, high, is_flat), (vs, us) = _compute_bounds(samples, y, x), get_window(blurred[0], y, x, 1)
    for v in vs:
        for u in us:
            is_flat &= blurred[1, v, u] < blurred[2, y, x]
    rows, columns = get_footprint(samples, y, x)
    for row in rows:
        for column in columns:
            z = predicted[row, column]
            if is_flat:
                z = interpolate_bilinear(blurred[0], row, column, depth.shape)
            depth[row, column] = clamp(z, low, high)
