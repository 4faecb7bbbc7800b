"""Distances from points to the surfaces of a scene, hidden ones too: the truth for obstacles."""

import math
from typing import Any

import numpy as np

from dmsr_ros.simulation import renderer as table
from dmsr_ros.simulation.renderer import (
    Arrays,
    Vector,
    add_scaled,
    dot,
    launch_threads,
    read_vector,
    sample_texture,
    transform_vector,
)
from dmsr_ros.simulation.scenes import FLOOR_INDEX
from dmsr_ros.utils.jit import jit

MAX_DISTANCE = 0.06  # relative to depth
CARD_SEARCH_RADIUS = 0.015  # relative to depth: how far beside a point a cut-out's mask is read
_BOX, _SPHERE, _CARD = table.BOX, table.SPHERE, table.CARD


@jit
def _compute_distance(row: np.ndarray, masks: np.ndarray, offset: Vector, depth: float) -> float:
    """Return the distance to a primitive's surface, from the point at `offset` from its centre."""
    x, y, z = transform_vector(row, table.INVERSE, offset)
    a, b, c = read_vector(row, table.HALF_SIZE)
    if row[table.KIND] == _CARD:
        side, step = (masks.shape[1] - 1) / 2, CARD_SEARCH_RADIUS * depth
        distance = MAX_DISTANCE * depth + row[table.BUMP]
        if abs(z) * c > distance:
            return abs(z) * c
        for tap in range(9):
            du, dv = (tap % 3 - 1) * step, (tap // 3 - 1) * step
            u, v = x + du / a, y + dv / b
            opacity = sample_texture(masks, int(row[table.MASK]), (u + 1) * side, (v + 1) * side, 0)
            if max(abs(u), abs(v)) < 1 and opacity > 0.5:
                distance = min(distance, math.sqrt(du * du + dv * dv + z * z * c * c))
        return distance
    first, second, third = (abs(x) - 1) * a, (abs(y) - 1) * b, (abs(z) - 1) * c
    if row[table.KIND] != _BOX:  # the first-order distance to an ellipse or an ellipsoid
        w = z if row[table.KIND] == _SPHERE else 0.0
        radius = math.sqrt(x * x + y * y + w * w)
        gradient = math.sqrt(dot((x / a, y / b, w / c), (x / a, y / b, w / c)) + 1e-12)
        first, second = radius * (radius - 1) / gradient, -1e6
    outside = max(first, 0.0), max(second, 0.0), max(third, 0.0)
    return math.sqrt(dot(outside, outside)) - min(max(first, max(second, third)), 0.0)


@jit
def _measure_ray(arrays: Arrays, thread: int) -> None:
    primitives, cameras, masks, points, scales, output = arrays
    view, index = thread // points.shape[1], thread % points.shape[1]
    camera, (x, y, z) = cameras[view], read_vector(points[view, index], 0)
    origin, ray = read_vector(camera, table.ORIGIN), (x, y, z)
    for step in range(len(scales)):
        output[view, index, step] = MAX_DISTANCE
    for i in range(int(camera[table.FIRST]) + FLOOR_INDEX + 1, int(camera[table.END]) * (z > 0)):
        row = primitives[i]
        start = add_scaled(origin, -1.0, read_vector(row, table.CENTRE))
        margin = MAX_DISTANCE * z * scales[len(scales) - 1]
        radius = row[table.RADIUS] + margin
        if dot(start, start) - dot(start, ray) ** 2 / dot(ray, ray) > radius * radius:
            continue
        next_scale = 0.0
        for step in range(len(scales)):
            if scales[step] < next_scale:
                continue
            depth = scales[step] * z
            distance = _compute_distance(row, masks, add_scaled(start, scales[step], ray), depth)
            distance = max(distance - row[table.BUMP], 0.0)
            output[view, index, step] = min(output[view, index, step] + 0.0, distance / depth)
            # Sphere tracing: no surface is met before this scale.
            next_scale = scales[step] + (distance - margin) / math.sqrt(dot(ray, ray))


def measure_distances(
    primitives: Any, cameras: Any, masks: Any, points: Any, scales: Any, output: Any
) -> None:
    """Write the distance of each of `points`, times the rising `scales`, to anything but the floor.

    `points` is (views, n, 3) in the frames of the unrotated `cameras`; a depth of 0 skips one.
    `output` is (views, n, scales): relative to depth, and at most `MAX_DISTANCE`. All are float32
    arrays on one device, as for `render_views`.
    """
    arrays = primitives, cameras, masks, points, scales, output
    launch_threads(_measure_ray, math.prod(points.shape[:2]), arrays)
