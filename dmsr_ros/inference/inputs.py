"""Resample a frame to the grids that the networks read. Shared by training and inference.

| Input       | Shape            | Content                                                         |
| `rgb`       | (1, h, w, 3)     | The guide, uint8                                                |
| `smooth`    | (1, 1, h, w)     | Bicubic log depth                                               |
| `cells`     | (1, 8, h/4, w/4) | Log depth and its 3x3 extremes, validity, log ratios, offsets   |
| `wide`      | (1, 8, h/4, w/4) | The 5x5 and 9x9 extremes, and the four sensor statistics        |
| `amplitude` | (1, 5, h/4, w/4) | Relative amplitude of each quadrant, wide contrast; 0 if absent |
"""

import math
from collections.abc import Collection, Mapping
from functools import lru_cache
from itertools import product
from statistics import median
from typing import Any, NamedTuple

import cv2
import numpy as np

from dmsr_ros.geometry.depth_frame import DepthFrame
from dmsr_ros.geometry.sensor_statistics import SensorStatistics, measure_sensor_statistics
from dmsr_ros.utils.image_ops import dilate_image, erode_image, pad_image, resize_image
from dmsr_ros.utils.interpolation import interpolate_bicubic
from dmsr_ros.utils.jit import clamp, float32, jit_inline
from dmsr_ros.utils.kernels import HOST, Array, Launcher

CELL_SIZE = 4  # output pixels along one side of a cell of the coarse grid
ALIGNMENT = 16  # the networks halve the image four times
LOG_DEPTH_STEPS = 2048  # per unit of log depth: rounding moves depth by 0.025% at most
AMPLITUDE_WINDOWS = (5, 15)  # samples: for mixing at edges, and for glare

CHANNEL_COUNTS = {"cells": 8, "wide": 8, "amplitude": 5}  # of the inputs on the coarse grid
_DEPTH_CHANNEL_COUNTS = {"cells": 3, "wide": 4}  # their first channels, which are log depth


class CellSources(NamedTuple):
    """The images of the sensor's size that each input on the coarse grid is gathered from."""

    cells: tuple[Array, ...]  # `filled`, `nearest`, `farthest` and `valid`
    wide: tuple[Array, ...]  # the four extremes, and the four encoded statistics. Empty if unused
    amplitude: tuple[Array, ...]  # relative amplitude and contrast. Empty if unused
    axes: tuple["_CellAxis", ...]  # rows, columns


def get_padded_size(height: int, width: int) -> tuple[int, int]:
    return height + -height % ALIGNMENT, width + -width % ALIGNMENT


def get_input_shape(name: str, height: int, width: int) -> tuple[int, ...]:
    """Return the shape of the input `name`, for a guide of this size."""
    height, width = get_padded_size(height, width)
    if name in CHANNEL_COUNTS:
        return 1, CHANNEL_COUNTS[name], height // CELL_SIZE, width // CELL_SIZE
    return (1, height, width, 3) if name == "rgb" else (1, 1, height, width)


def build_network_inputs(
    samples: DepthFrame,
    rgb: np.ndarray,
    names: Collection[str],
    unit: float | None = None,
    statistics: SensorStatistics | None = None,
) -> dict[str, np.ndarray]:
    """Return the graph inputs in `names`, padded to `get_padded_size` of `rgb`.

    With a `unit` in metres, log depth is taken in that unit and rounded. `statistics` are measured
    from this frame unless given.
    """
    if "wide" in names:
        statistics = statistics or measure_sensor_statistics(samples, rgb)
    sources, log_depth = (
        gather_cell_sources(samples, rgb.shape, names, statistics),
        samples.filled.copy(),
    )
    _convert_to_log(log_depth, unit)
    smooth = resize_image(log_depth, rgb.shape[1::-1], cv2.INTER_CUBIC)
    inputs = {"rgb": _pad_input(rgb)[None], "smooth": _pad_input(smooth)[None, None]}
    for name in filter(names.__contains__, CHANNEL_COUNTS):
        inputs[name] = np.empty(get_input_shape(name, *smooth.shape), np.float32)
        _launch_gathering(HOST, name, inputs[name][0], sources)
        _convert_to_log(inputs[name][0, : _DEPTH_CHANNEL_COUNTS.get(name, 0)], unit)
    return inputs


def launch_network_inputs(
    launcher: Launcher, inputs: Mapping[str, Array], guide: Array, sources: CellSources, unit: Array
) -> None:
    """As `build_network_inputs`, in kernels alone. `unit` holds one float32: 0 for None."""
    launch, filled = launcher.launch_kernel, sources.cells[0]
    log_depth, rgb = launcher.allocate_array(filled.shape), inputs["rgb"][0]
    launch(_store_log_depth, filled.shape, log_depth, filled, unit)
    launch(_store_pixel_inputs, rgb.shape, rgb, inputs["smooth"][0][0], guide, log_depth)
    for name in filter(inputs.__contains__, CHANNEL_COUNTS):
        _launch_gathering(launcher, name, inputs[name][0], sources)
        if count := _DEPTH_CHANNEL_COUNTS.get(name):
            # The first `count` channels, as one image.
            depth = inputs[name].reshape(count * inputs[name].shape[2], inputs[name].shape[3])
            launch(_store_log_depth, depth.shape, depth, depth, unit)


def gather_cell_sources(
    frame: DepthFrame,
    shape: tuple[int, ...],
    names: Collection[str],
    statistics: SensorStatistics | None,
) -> CellSources:
    """Return what the inputs in `names` need, for a guide of `shape`. `wide` needs `statistics`."""
    wide: tuple[Array, ...] = ()
    amplitude: tuple[Array, ...] = ()
    if statistics and "wide" in names:
        wide = erode_image(frame.nearest, 3), dilate_image(frame.farthest, 3)
        wide += frame.nearest_wide, frame.farthest_wide, _encode_statistics(statistics)
    if "amplitude" in names and frame.amplitude is None:
        amplitude = (np.zeros_like(frame.depth),) * 2
    elif "amplitude" in names and frame.amplitude is not None:
        amplitude = _encode_amplitude(frame.amplitude)
    cells = frame.filled, frame.nearest, frame.farthest, frame.valid
    return CellSources(cells, wide, amplitude, tuple(map(_get_cell_axis, frame.depth.shape, shape)))


def select_depth_unit(frame: DepthFrame) -> float:
    """Return a typical depth in metres. In that unit, a scaled scene gives identical inputs.

    INT8 layers amplify a change in the last bit until an edge pixel changes surfaces.
    """
    height, width = frame.filled.shape
    grid = product((1, 5, 9), repeat=2)
    return median(float(frame.filled[y * height // 11, x * width // 11]) for y, x in grid)


def build_example_inputs(height: int, width: int, names: Collection[str]) -> dict[str, np.ndarray]:
    """Return the inputs for a noisy disc before a slanted wall, for tracing and engine checks."""
    y, x = np.indices((height, width), np.float32)
    disc = np.hypot(x - width / 2, y - height / 2) < min(height, width) / 4
    scene = np.where(disc, np.float32(1.2), 3 + 4 * x / width)
    size = (-(-width // CELL_SIZE), -(-height // CELL_SIZE))
    depth = cv2.resize(scene, size, interpolation=cv2.INTER_AREA)
    rng = np.random.default_rng(0)
    depth = depth * (1 + 0.004 * rng.standard_normal(depth.shape, np.float32))
    rgb = rng.integers(60, 90, (height, width, 3), np.uint8)
    rgb[disc] += 120
    return build_network_inputs(DepthFrame(depth), rgb, names)


def _encode_statistics(statistics: SensorStatistics) -> np.ndarray:
    """Scale each to a few units, and round it so that its last bit cannot change a whole frame."""
    blur, match, noise, broad = statistics
    noises = math.log(noise / 0.002), 4 * math.log(broad / noise) - 1
    scaled = _round_statistic(4 * blur**0.5 - 1), encode_edge_match(match)
    return np.array([*scaled, *map(_round_statistic, noises)], np.float32)


@jit_inline
def encode_edge_match(match: float) -> float:
    """Return the second of the statistics in the input `wide`."""
    return _round_statistic(8 * match - 4)


@jit_inline
def _round_statistic(value: float) -> float:
    return np.rint(8 * clamp(value, -4.0, 4.0)) / 8


def _convert_to_log(depth: np.ndarray, unit: float | None) -> None:
    depth[...] = np.log(depth) if unit is None else _compute_rounded_log(depth, unit)


@jit_inline
def _compute_rounded_log(depth: Any, unit: float) -> Any:
    return np.rint(np.log(depth / unit) * float32(LOG_DEPTH_STEPS)) * float32(1 / LOG_DEPTH_STEPS)


def _encode_amplitude(amplitude: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return amplitude over its local mean, and that over a wider mean, compressed to within 6."""
    amplitude = np.where((amplitude > 0) & (amplitude < 1e12), amplitude, np.float32(0))
    local, wide = (np.maximum(cv2.blur(amplitude, (n, n)), 1e-20) for n in AMPLITUDE_WINDOWS)
    return 3 * np.sqrt(np.minimum(amplitude / local, 4)), 2 * np.log((local / wide).clip(0.05, 20))


def _pad_input(image: np.ndarray) -> np.ndarray:
    height, width = image.shape[:2]
    rows, columns = get_padded_size(height, width)
    if (rows, columns) == (height, width) and image.flags.c_contiguous:
        return image
    return pad_image(image, 0, rows - height, 0, columns - width)


class _CellAxis(NamedTuple):
    """Where each cell lies among the samples, along one axis."""

    indices: Array  # (cells, 5): the samples under its centre, its two halves and its two ends
    offsets: Array  # of the cell's centre from that sample's, -1 to 1
    log_ratio: np.float32  # of the sizes of a sample and a cell


@lru_cache(maxsize=256)
def _get_cell_axis(sample_count: int, pixel_count: int) -> _CellAxis:
    starts = np.arange(0, pixel_count + -pixel_count % ALIGNMENT, CELL_SIZE)[:, None]
    pixels = np.minimum(starts + np.array([1.5, 0.5, 2.5, 0, 3]), pixel_count - 1)
    positions = (pixels + 0.5) * sample_count / pixel_count
    return _CellAxis(
        indices=positions.astype(np.uint32),
        offsets=(2 * (positions[:, 0] % 1) - 1).astype(np.float32),
        log_ratio=np.float32(math.log(pixel_count / sample_count / CELL_SIZE)),
    )


def _launch_gathering(launcher: Launcher, name: str, out: Array, sources: CellSources) -> None:
    kernel = {"cells": _gather_cell, "wide": _gather_wide, "amplitude": _gather_amplitude}[name]
    launcher.launch_kernel(kernel, out.shape[1:], out, getattr(sources, name), *sources.axes)


@jit_inline
def _gather_cell(
    y: int, x: int, out: Array, images: tuple[Array, ...], rows: _CellAxis, columns: _CellAxis
) -> None:
    (filled, nearest, farthest, valid), near, far = images, float32(np.inf), float32(0)
    # The two surfaces that a mixed sample blends lie one sample further out.
    for v in range(rows.indices[y, 3], rows.indices[y, 4] + 1):
        for u in range(columns.indices[x, 3], columns.indices[x, 4] + 1):
            near, far = min(near, nearest[v, u]), max(far, farthest[v, u])
    row, column = rows.indices[y, 0], columns.indices[x, 0]
    out[0, y, x], out[1, y, x], out[2, y, x] = filled[row, column], near, far
    out[3, y, x], out[4, y, x], out[5, y, x] = valid[row, column], rows.log_ratio, columns.log_ratio
    out[6, y, x], out[7, y, x] = rows.offsets[y], columns.offsets[x]


@jit_inline
def _gather_wide(
    y: int, x: int, out: Array, images: tuple[Array, ...], rows: _CellAxis, columns: _CellAxis
) -> None:
    row, column, extremes, statistics = (
        rows.indices[y, 0],
        columns.indices[x, 0],
        images[:4],
        images[4],
    )
    for i in range(4):
        out[i, y, x], out[4 + i, y, x] = extremes[i][row, column], statistics[i]


@jit_inline
def _gather_amplitude(
    y: int, x: int, out: Array, images: tuple[Array, ...], rows: _CellAxis, columns: _CellAxis
) -> None:
    relative, contrast = images
    for i in range(4):
        out[i, y, x] = relative[rows.indices[y, 1 + i // 2], columns.indices[x, 1 + i % 2]]
    out[4, y, x] = contrast[rows.indices[y, 0], columns.indices[x, 0]]


@jit_inline
def _store_log_depth(y: int, x: int, out: Array, depth: Array, unit: Array) -> None:
    out[y, x] = _compute_rounded_log(depth[y, x], unit[0]) if unit[0] else np.log(depth[y, x])


@jit_inline
def _store_pixel_inputs(
    y: int, x: int, rgb: Array, smooth: Array, guide: Array, log_depth: Array
) -> None:
    row, column = min(y, guide.shape[0] - 1), min(x, guide.shape[1] - 1)  # replicates the border
    smooth[y, x] = interpolate_bicubic(log_depth, row, column, guide.shape)
    for channel in range(3):
        rgb[y, x, channel] = guide[row, column, channel]
