"""Reproject depth from the depth camera's view into the colour camera's, through a z-buffer.

Each pixel is rasterised as a small tilted rectangle, its splat. The splats of one surface stretch
to meet and those at a depth edge do not, so what the depth camera cannot see stays empty. An edge
is not exact, so both surfaces then grow a narrow margin into the empty pixels.

An entry of the z-buffer is the bits of a float32 depth, with the confidence in the lowest eight.
Entries sort as their depths do, so drawing is taking a minimum. A margin's entry gives up two more
bits for its priority, and sets the sign bit so that it sorts after every splat.
"""

import math
from typing import NamedTuple

import numpy as np

from dmsr_ros.geometry.camera import Camera
from dmsr_ros.geometry.depth_frame import (
    SLOPE,
    SURFACE_TOLERANCE,
    DepthFrame,
    find_pixel_coordinates,
)
from dmsr_ros.geometry.lens import LensModel
from dmsr_ros.geometry.projection import project_depth, project_pixel
from dmsr_ros.inference.method import DepthEstimate
from dmsr_ros.pipeline.resampling import enlarge_estimate
from dmsr_ros.pipeline.samples import Samples
from dmsr_ros.pipeline.views import Views
from dmsr_ros.utils.image_ops import fill_masked
from dmsr_ros.utils.jit import clamp, float32, get_float_bits, int32, jit, jit_inline, uint32
from dmsr_ros.utils.kernels import Array, Launcher, fill_pixel, store_minimum
from dmsr_ros.utils.profiling import profile_stage
from dmsr_ros.utils.threads import run_parallel_rows

MAX_LEVEL = 255  # of confidence in the z-buffer
MAX_RADIUS = 32  # of a splat or margin, in output pixels
MAX_RELATIVE_SLOPE = 0.15  # from one pixel of a surface to the next
MARGINS = (0.1, 0.5)  # samples, for the near surface and the far one, which nearly always continues
MIN_MARGIN_CONFIDENCE = 0.7
_EMPTY, _MARGIN_BIT, _PRIORITY_STEP, _MARGIN_DEPTH = 0xFFFFFF00, 1 << 31, 1 << 29, 0x1FFFFF00

Floats = tuple[float, ...]  # a point is u, v, z; a splat is its radii, slopes and depth range


class OutputGeometry(NamedTuple):
    """Where the working pixels lie in the output."""

    rays: Array  # of `Views.working`
    jacobians: Array  # of `Views`
    pose: Array  # float32 3x4


@profile_stage("register")
def reproject_depth(
    estimate: DepthEstimate, frame: DepthFrame, views: Views
) -> tuple[np.ndarray, np.ndarray]:
    """Return new images in `views.output`: depth, and confidence as float32 or as uint8 levels.

    A pixel of `estimate` with zero confidence occludes what is behind it, and becomes NaN.
    """
    depth, confidence = estimate
    if views.is_aligned:
        depth = fill_masked(depth, confidence > 0, float32(np.nan))
        confidence = fill_masked(confidence, ~np.isnan(depth), float32(0))
        return enlarge_estimate(DepthEstimate(depth, confidence), views.output.size)
    projected = project_depth(views.working, depth, views.pose, views.output, border=1)
    edges = find_pixel_coordinates(frame.edge_mask)
    margins = _find_margins(projected, confidence, edges, frame.farthest, frame.classes)
    return _rasterize_depth(projected, confidence, margins, views.output, views)


def reproject_measured_depth(frame: DepthFrame, views: Views) -> np.ndarray:
    """Return the uncropped `frame` in the output's view, at about the sensor's own density."""
    depth = views.crop_image(fill_masked(frame.depth, frame.valid, float32(np.nan)))
    if views.is_aligned:
        return depth
    target = views.output.resized(
        *(math.ceil(n / max(views.density, 1)) for n in views.output.size)
    )
    projected = project_depth(views.sensor, depth, views.pose, target, border=1)
    confidence, margins = np.ones(depth.shape, np.float32), np.empty((0, 5), np.float32)
    return _rasterize_depth(projected, confidence, margins, target, views)[0]


def launch_reprojection(
    launcher: Launcher,
    estimate: DepthEstimate,
    samples: Samples,
    geometry: OutputGeometry | None,
    views: Views,
) -> tuple[Array, Array]:
    """As `reproject_depth`, in kernels alone. Aligned `views` have no `geometry`."""
    launch, allocate, shape = (
        launcher.launch_kernel,
        launcher.allocate_array,
        views.output.size[::-1],
    )
    (depth, confidence), grid = estimate, estimate.depth.shape
    if geometry is None:
        output = DepthEstimate(allocate(shape), allocate(shape))
        launch(_remove_occluder, shape, output, estimate)
        return output
    projected = allocate((3, grid[0] + 2, grid[1] + 2))
    points = tuple(projected[axis].reshape(projected[axis].size) for axis in range(3))
    z_buffer, levels = allocate(shape, np.uint32), allocate(shape, np.uint8)
    sides = _compute_margin_sides(views.density, views.factor)
    launch(
        _project_padded_pixel, projected.shape[1:], projected, depth, geometry, views.output.lens
    )
    launch(fill_pixel, shape, z_buffer, uint32(_EMPTY))
    launch(_draw_pixel_splat, grid, z_buffer, points, confidence, geometry.jacobians, views.factor)
    launch(_draw_pixel_margin, grid, z_buffer, projected, confidence, samples, views.factor, sides)
    launch(_decode_pixel, shape, z_buffer, levels)
    return z_buffer.view(np.float32), levels


def _compute_margin_sides(density: float, factor: int) -> tuple[int, ...]:
    """Return the height of a working pixel and the sides of both margins, mostly rounded up."""
    sides = (density * (1 / factor + 2 * margin) for margin in (0, *MARGINS))
    return tuple(clamp(math.ceil(side - 0.2), 1, 2 * MAX_RADIUS) for side in sides)


def _rasterize_depth(
    projected: np.ndarray, confidence: np.ndarray, margins: np.ndarray, target: Camera, views: Views
) -> tuple[np.ndarray, np.ndarray]:
    assert views.jacobians is not None
    factor = confidence.shape[1] // views.sensor.width
    sides = _compute_margin_sides(views.density, factor)
    z_buffer, levels = (np.empty(target.size[::-1], dtype) for dtype in (np.uint32, np.uint8))
    scale = float32(target.width / views.output.width / factor)
    splats = projected, confidence, views.jacobians, scale

    def rasterize_rows(start: int, stop: int) -> None:
        z_buffer[start:stop] = _EMPTY
        _draw_splats(start, stop, z_buffer, *splats)
        _draw_margins(start, stop, z_buffer, margins, sides)
        _decode_rows(start, stop, z_buffer, levels)

    run_parallel_rows(rasterize_rows, target.height, 2 * z_buffer.size)
    return z_buffer.view(np.float32), levels


@jit_inline
def _differentiate_axis(
    before: Floats, here: Floats, after: Floats, du: float, dv: float
) -> Floats:
    """Return the steps of u, v and z along one axis, and the larger one-sided steps of u and v.

    `du` and `dv` are the steps for a pixel that has no neighbour on its surface.
    """
    (u, v, z), zero = here, float32(0)
    back, forward, limit = z - before[2], after[2] - z, float32(SURFACE_TOLERANCE) * z
    is_linear = (abs(forward - back) < limit) & (abs(forward) < float32(MAX_RELATIVE_SLOPE) * z)
    joins_back, joins_forward = is_linear | (abs(back) < limit), is_linear | (abs(forward) < limit)
    du, dv = (after[0] - u, after[1] - v) if joins_forward else (du, dv)
    back_u, back_v = (u - before[0], v - before[1]) if joins_back else (du, dv)
    du, dv = (du, dv) if joins_forward else (back_u, back_v)
    # The minmod limiter keeps a splat within the depths of its neighbours.
    dz = max(min(back, forward), zero) + min(max(back, forward), zero)
    dz = dz if joins_back & joins_forward else zero
    return du, dv, dz, max(abs(back_u), abs(du)), max(abs(back_v), abs(dv))


@jit_inline
def _compute_splat(
    points: tuple[np.ndarray, ...], index: int, stride: int, steps: Floats
) -> Floats:
    """Return the splat of one pixel. `steps` is the Jacobian at infinite depth, row by row."""
    here = _get_point(points, index)
    left, right = _get_point(points, index - 1), _get_point(points, index + 1)
    above, below = _get_point(points, index - stride), _get_point(points, index + stride)
    ux, vx, zx, width_x, height_x = _differentiate_axis(left, here, right, steps[0], steps[2])
    uy, vy, zy, width_y, height_y = _differentiate_axis(above, here, below, steps[1], steps[3])
    half, area = float32(0.505), ux * vy - uy * vx  # every splat covers at least one pixel
    radius_u, radius_v = half * (width_x + width_y), half * (height_x + height_y)
    has_area = abs(area) > float32(1e-6)
    return (
        min(radius_u, float32(MAX_RADIUS)) if radius_u > half else half,
        min(radius_v, float32(MAX_RADIUS)) if radius_v > half else half,
        (zx * vy - zy * vx) / area if has_area else float32(0),
        (zy * ux - zx * uy) / area if has_area else float32(0),
        float32(0.5) * (abs(zx) + abs(zy)),
    )


@jit_inline
def _get_point(points: tuple[np.ndarray, ...], index: int) -> Floats:
    return points[0][uint32(index)], points[1][uint32(index)], points[2][uint32(index)]


@jit_inline
def _encode_entry(bits: int, confidence: float) -> int:
    level = int32(np.ceil(float32(MAX_LEVEL) * confidence))
    return uint32((bits + MAX_LEVEL // 2) & ~MAX_LEVEL | level)


@jit_inline
def _evaluate_splat(centre: Floats, splat: Floats, confidence: float, row: int, column: int) -> int:
    """Return the z-buffer entry of a splat at one output pixel."""
    du, dv = float32(int32(column)) - centre[0], float32(int32(row)) - centre[1]
    dz = clamp(splat[2] * du + splat[3] * dv, -splat[4], splat[4])
    return _encode_entry(get_float_bits(centre[2] + dz), confidence)


@jit_inline
def _compute_span(centre: float, radius: float, start: int, stop: int) -> tuple[int, int]:
    """Return the first and last pixel of a splat on one axis: 1 and 0 if it covers none."""
    first = max(np.ceil(centre - radius), float32(start))
    last = min(np.floor(centre + radius), float32(stop - 1))
    is_visible = (first <= last) & (not np.isnan(centre))
    return int32(first if is_visible else float32(1)), int32(last if is_visible else float32(0))


@jit_inline
def _draw_splat(
    z_buffer: Array, centre: Floats, splat: Floats, confidence: float, box: tuple[int, ...]
) -> None:
    left, right, top, bottom = box
    for row in range(uint32(top), uint32(bottom + 1)):
        for column in range(uint32(left), uint32(right + 1)):
            entry = _evaluate_splat(centre, splat, confidence, row, column)
            store_minimum(z_buffer, row, column, entry)


@jit_inline
def _get_splat(splats: np.ndarray, x: int) -> Floats:
    return splats[0, x], splats[1, x], splats[2, x], splats[3, x], splats[4, x]


@jit
def _draw_splats(
    start: int,
    stop: int,
    z_buffer: np.ndarray,
    projected: np.ndarray,
    confidence: np.ndarray,
    jacobians: np.ndarray,
    scale: float,
) -> None:
    """Draw the output rows from `start` to `stop`, in separate loops so that each vectorises."""
    (height, width), factor = confidence.shape, len(confidence) // jacobians.shape[2]
    points = projected[0].ravel(), projected[1].ravel(), projected[2].ravel()
    splats, steps = np.empty((5, width), np.float32), np.empty((4, width), np.float32)
    boxes, corners = np.empty((2, 4, width), np.uint32)
    min_v, max_v, steps_row = float32(start - MAX_RADIUS), float32(stop + MAX_RADIUS), -1
    for y in range(height):
        visible_count, vs = 0, projected[1, y + 1]
        for x in range(len(vs)):
            visible_count += (min_v < vs[x]) & (vs[x] < max_v)
        if not visible_count:
            continue
        if steps_row != y // factor:
            steps_row = y // factor
            for entry in range(4):
                line = jacobians[entry // 2, entry % 2, steps_row]
                for dx in range(factor):
                    for x in range(width // factor):
                        steps[entry, uint32(x * factor + dx)] = scale * line[x]
        first = (y + 1) * (width + 2) + 1
        for x in range(width):
            jacobian = steps[0, x], steps[1, x], steps[2, x], steps[3, x]
            splat = _compute_splat(points, first + x, width + 2, jacobian)
            splats[0, x], splats[1, x], splats[2, x], splats[3, x], splats[4, x] = splat
        centres, line = (points[0][first:], points[1][first:], points[2][first:]), confidence[y]
        for x in range(width):
            span = _compute_span(centres[0][x], splats[0, x], 0, z_buffer.shape[1])
            boxes[0, x], boxes[1, x] = span
        for x in range(width):
            boxes[2, x], boxes[3, x] = _compute_span(centres[1][x], splats[1, x], start, stop)
        for corner in range(4):
            columns, rows, entries = boxes[corner % 2], boxes[2 + corner // 2], corners[corner]
            for x in range(width):
                centre, splat = (centres[0][x], centres[1][x], centres[2][x]), _get_splat(splats, x)
                entries[x] = _evaluate_splat(centre, splat, line[x], rows[x], columns[x])
        for x in range(width):
            left, right, top, bottom = boxes[0, x], boxes[1, x], boxes[2, x], boxes[3, x]
            if uint32(right - left) | uint32(bottom - top) < 2:
                # Most splats are only corners. Branching on which coincide would be slower.
                a = min(z_buffer[top, left], corners[0, x])
                b = min(z_buffer[top, right], corners[1, x])
                c = min(z_buffer[bottom, left], corners[2, x])
                d = min(z_buffer[bottom, right], corners[3, x])
                z_buffer[top, left], z_buffer[top, right] = a, b
                z_buffer[bottom, left], z_buffer[bottom, right] = c, d
            else:
                box = left, right, top, bottom
                _draw_splat(z_buffer, _get_point(centres, x), _get_splat(splats, x), line[x], box)


@jit_inline
def _get_margin(projected: Array, confidence: Array, y: int, x: int, min_far: float) -> Floats:
    """Return u, v, z, confidence and 1 if far. The confidence is 0 unless a surface ends here."""
    zs, row, column, probability = projected[2], uint32(y + 1), uint32(x + 1), confidence[y, x]
    z = zs[row, column]
    dxx = zs[row, x] + zs[row, uint32(x + 2)] - z - z
    dyy = zs[y, column] + zs[uint32(y + 2), column] - z - z
    is_smooth = abs(dxx) + abs(dyy) < float32(SURFACE_TOLERANCE) * z
    is_margin = probability >= float32(MIN_MARGIN_CONFIDENCE) and not is_smooth and z > 0
    u, v = projected[0, row, column], projected[1, row, column]
    return u, v, z, probability if is_margin else float32(0), float32(z > min_far)


@jit_inline
def _get_min_far_depth(farthest: float, kind: int) -> float:
    """Return the depth beyond which a pixel is on the far surface. A floor always continues."""
    return float32(0) if kind == SLOPE else float32(1 - 2 * SURFACE_TOLERANCE) * farthest


@jit_inline
def _draw_margin(
    start: int, stop: int, z_buffer: Array, margin: Floats, sides: tuple[int, ...]
) -> None:
    u, v, z, confidence, is_far = margin
    if not (float32(start - MAX_RADIUS) < v < float32(stop + MAX_RADIUS) and abs(u) < float32(1e6)):
        return
    width, bits = sides[1 + int(is_far)], _encode_entry(get_float_bits(z) >> 2, confidence)
    left = int32(np.ceil(u - float32(0.5) * float32(width)))
    columns = range(uint32(max(left, 0)), uint32(clamp(left + width, 0, z_buffer.shape[1])))
    # Growth along the row has priority, because a floor's depth changes fast between rows.
    for priority, height in (int(is_far), sides[0]), (2 + int(is_far), width):
        entry = uint32(_MARGIN_BIT + priority * _PRIORITY_STEP + bits)
        top = int32(np.ceil(v - float32(0.5) * float32(height)))
        for row in range(max(top, start), min(top + height, stop)):
            for column in columns:
                store_minimum(z_buffer, uint32(row), column, entry)


@jit
def _find_margins(
    projected: np.ndarray,
    confidence: np.ndarray,
    edges: np.ndarray,
    farthest: np.ndarray,
    classes: np.ndarray,
) -> np.ndarray:
    """Return (n, 5): the margins of the pixels of the samples at `edges`."""
    factor, count = len(confidence) // len(classes), 0
    margins = np.empty((len(edges) * factor**2, 5), np.float32)
    for top, left in edges:
        min_far = _get_min_far_depth(farthest[top, left], classes[top, left])
        for y in range(uint32(factor * top), uint32(factor * top + factor)):
            for x in range(uint32(factor * left), uint32(factor * left + factor)):
                margin = _get_margin(projected, confidence, y, x, min_far)
                if margin[3]:
                    margins[count], count = margin, count + 1
    return margins[:count]


@jit
def _draw_margins(
    start: int, stop: int, z_buffer: np.ndarray, margins: np.ndarray, sides: tuple[int, ...]
) -> None:
    for index in range(len(margins)):
        u, v, z, confidence, is_far = margins[index]
        _draw_margin(start, stop, z_buffer, (u, v, z, confidence, is_far), sides)


@jit
def _decode_rows(start: int, stop: int, z_buffer: np.ndarray, levels: np.ndarray) -> None:
    for y in range(start, stop):
        for x in range(z_buffer.shape[1]):
            _decode_pixel(y, x, z_buffer, levels)


@jit_inline
def _decode_pixel(y: int, x: int, z_buffer: Array, levels: Array) -> None:
    """Split an entry into a confidence level and float32 bits, NaN where the level is zero."""
    entry = z_buffer[y, x]
    bits = (entry & _MARGIN_DEPTH) << 2 if entry >= _MARGIN_BIT else entry & ~MAX_LEVEL
    levels[y, x] = entry & MAX_LEVEL
    z_buffer[y, x] = uint32(bits if entry & MAX_LEVEL else _EMPTY)


@jit_inline
def _remove_occluder(y: int, x: int, output: DepthEstimate, estimate: DepthEstimate) -> None:
    z, probability = estimate.depth[y, x], estimate.confidence[y, x]
    output.depth[y, x] = z if probability > 0 else float32(np.nan)
    output.confidence[y, x] = float32(0) if np.isnan(z) else probability


@jit_inline
def _project_padded_pixel(
    y: int, x: int, out: Array, depth: Array, geometry: OutputGeometry, lens: LensModel
) -> None:
    u = v = z = float32(np.nan)
    if 0 < y <= depth.shape[0] and 0 < x <= depth.shape[1]:
        u, v, z = project_pixel(
            y - 1, x - 1, depth[y - 1, x - 1], geometry.rays, geometry.pose, lens
        )
    out[0, y, x], out[1, y, x], out[2, y, x] = u, v, z


@jit_inline
def _draw_pixel_splat(
    y: int,
    x: int,
    z_buffer: Array,
    points: tuple[Array, ...],
    confidence: Array,
    jacobians: Array,
    factor: int,
) -> None:
    stride, scale = confidence.shape[1] + 2, float32(1) / float32(factor)
    index, matrix = (y + 1) * stride + x + 1, jacobians[:, :, y // factor, x // factor]
    steps = scale * matrix[0, 0], scale * matrix[0, 1], scale * matrix[1, 0], scale * matrix[1, 1]
    centre, splat = _get_point(points, index), _compute_splat(points, index, stride, steps)
    columns = _compute_span(centre[0], splat[0], 0, z_buffer.shape[1])
    rows = _compute_span(centre[1], splat[1], 0, z_buffer.shape[0])
    _draw_splat(z_buffer, centre, splat, confidence[y, x], columns + rows)


@jit_inline
def _draw_pixel_margin(
    y: int,
    x: int,
    z_buffer: Array,
    projected: Array,
    confidence: Array,
    samples: Samples,
    factor: int,
    sides: tuple[int, ...],
) -> None:
    v, u = y // factor, x // factor
    if samples.edge_mask[v, u]:
        min_far = _get_min_far_depth(samples.farthest[v, u], samples.classes[v, u])
        margin = _get_margin(projected, confidence, y, x, min_far)
        if margin[3]:
            _draw_margin(0, z_buffer.shape[0], z_buffer, margin, sides)
