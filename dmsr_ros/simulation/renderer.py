"""A ray tracer for boxes, ellipsoids, cylinders and cut-out cards. One source for CPU and CUDA.

Scenes and cameras are float32 tables, whose columns are named below. A primitive is a unit shape
(-1 to 1 on each axis, cylinders along z) under an affine transform.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from dmsr_ros.utils.jit import float32, jit

BOX, SPHERE, CYLINDER, CARD = range(4)

# Columns of a primitive. RADIUS bounds it, and INVERSE (3x3) maps offsets into the unit shape.
KIND, CENTRE, RADIUS, INVERSE, HALF_SIZE, VELOCITY, MASK = 0, 1, 4, 5, 14, 17, 20
COLOUR, ALBEDO, TEXTURE, TEXTURE_SCALE, CONTRAST, SPECULAR = 21, 24, 25, 26, 27, 28
BUMP, BUMP_FREQUENCY, MIRROR, PRIMITIVE_COLUMNS = 29, 30, 31, 32

# Columns of a camera. It sees the primitives from FIRST up to END. The ray of a pixel is
# ROTATION (3x3) times (OFFSET + PITCH * (column, row), 1).
FIRST, END, ORIGIN, ROTATION, OFFSET, PITCH = 0, 1, 2, 5, 14, 16
LIGHT, UP, AMBIENT, CAMERA_COLUMNS = 18, 21, 24, 25

NO_HIT = 1e6
CUDA_BLOCK_SIZE = 128
Vector = tuple[float, float, float]
Arrays = tuple[np.ndarray, ...]
Body = Callable[[Arrays, int], None]


@jit
def read_vector(row: np.ndarray, column: int) -> Vector:
    return row[column] + 0.0, row[column + 1] + 0.0, row[column + 2] + 0.0


@jit
def dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@jit
def add_scaled(a: Vector, scale: float, b: Vector) -> Vector:
    return a[0] + scale * b[0], a[1] + scale * b[1], a[2] + scale * b[2]


@jit
def _normalize(a: Vector) -> Vector:
    return add_scaled((0.0, 0.0, 0.0), 1 / math.sqrt(dot(a, a) + 1e-30), a)


@jit
def transform_vector(row: np.ndarray, column: int, a: Vector) -> Vector:
    """Multiply `a` by the 3x3 matrix that starts at `column`."""
    x, y = dot(read_vector(row, column), a), dot(read_vector(row, column + 3), a)
    return x, y, dot(read_vector(row, column + 6), a)


@jit
def sample_texture(textures: np.ndarray, index: int, u: float, v: float, channel: int) -> float:
    """Bilinear lookup with mirrored repeat, from 0 to 1."""
    last = textures.shape[1] - 1.001
    u = abs(u - 2 * last * math.floor(u / (2 * last)) - last)
    v = abs(v - 2 * last * math.floor(v / (2 * last)) - last)
    x, y = (min(max(int(u), 0), int(last)), min(max(int(v), 0), int(last)))
    image, u, v = textures[index % textures.shape[0]], u - x, v - y
    top = image[y, x, channel] * (1 - u) + image[y, x + 1, channel] * u
    bottom = image[y + 1, x, channel] * (1 - u) + image[y + 1, x + 1, channel] * u
    return (top * (1 - v) + bottom * v) / 255


@jit
def _intersect_primitive(row: np.ndarray, masks: np.ndarray, origin: Vector, ray: Vector) -> float:
    """Return the distance at which `ray` enters the primitive, or -1 (slab method)."""
    start = transform_vector(row, INVERSE, add_scaled(origin, -1.0, read_vector(row, CENTRE)))
    (x, y, z), (dx, dy, dz) = start, transform_vector(row, INVERSE, ray)
    iz = 1 / (dz + 1e-12)
    if row[KIND] == CARD:
        u, v, side = x - z * iz * dx, y - z * iz * dy, (masks.shape[1] - 1) / 2
        if abs(u) >= 1 or abs(v) >= 1:
            return -1.0
        opacity = sample_texture(masks, int(row[MASK]), (u + 1) * side, (v + 1) * side, 0)
        return -z * iz if opacity > 0.5 else -1.0
    if row[KIND] == BOX:
        ix, iy = 1 / (dx + 1e-12), 1 / (dy + 1e-12)
        near = max(-x * ix - abs(ix), -y * iy - abs(iy))
        far = min(-x * ix + abs(ix), -y * iy + abs(iy))
    else:
        weight = 1.0 if row[KIND] == SPHERE else 0.0
        a, b = dx * dx + dy * dy + weight * dz * dz + 1e-12, x * dx + y * dy + weight * z * dz
        root = math.sqrt(max(b * b - a * (x * x + y * y + weight * z * z - 1), 0.0))
        near, far = (-b - root) / a, (-b + root) / a
    near = max(near, -z * iz - abs(iz))
    return near if near < min(far, -z * iz + abs(iz)) else -1.0


@jit
def _trace_ray(
    scene: np.ndarray, masks: np.ndarray, origin: Vector, ray: Vector
) -> tuple[float, int]:
    """Return the distance to the first primitive along the unit `ray`, and its index or -1."""
    distance, hit_index = NO_HIT, -1
    ox, oy, oz = float32(origin[0]), float32(origin[1]), float32(origin[2])
    dx, dy, dz = float32(ray[0]), float32(ray[1]), float32(ray[2])
    for i in range(scene.shape[0]):
        x, y, z = ox - scene[i, CENTRE], oy - scene[i, CENTRE + 1], oz - scene[i, CENTRE + 2]
        along = x * dx + y * dy + z * dz
        if x * x + y * y + z * z - along * along < scene[i, RADIUS] * scene[i, RADIUS]:
            entry = _intersect_primitive(scene[i], masks, origin, ray)
            if 1e-4 < entry < distance:
                distance, hit_index = entry, i
    return distance, hit_index


@jit
def _get_surface(
    row: np.ndarray, textures: np.ndarray, point: Vector, ray: Vector
) -> tuple[float, Vector, Vector]:
    """Return the bump displacement along `ray`, the unit normal and the RGB texture factors."""
    x, y, z = transform_vector(row, INVERSE, add_scaled(point, -1.0, read_vector(row, CENTRE)))
    a, b, c = x * row[HALF_SIZE], y * row[HALF_SIZE + 1], z * row[HALF_SIZE + 2]
    if row[KIND] == SPHERE:
        u, v = a + 0.5 * b, c + 0.5 * b
    elif row[KIND] == CARD or abs(z) > 0.99999:
        x, y, z, u, v = 0.0, 0.0, 1.0, a, b
    elif row[KIND] == CYLINDER:
        z, u, v = 0.0, a + b, c
    elif abs(x) > abs(y):
        x, y, z, u, v = 1.0, 0.0, 0.0, b, c
    else:
        x, y, z, u, v = 0.0, 1.0, 0.0, a, c
    x_axis, y_axis = read_vector(row, INVERSE), read_vector(row, INVERSE + 3)
    normal = add_scaled(add_scaled((0.0, 0.0, 0.0), x, x_axis), y, y_axis)
    normal = _normalize(add_scaled(normal, z, read_vector(row, INVERSE + 6)))
    if dot(normal, ray) > 0:
        normal = add_scaled(normal, -2.0, normal)
    bump, frequency, displacement = row[BUMP], row[BUMP_FREQUENCY], 0.0
    if bump > 0:
        first = frequency * (u + 0.3 * v) + 1.3 * math.sin(0.37 * frequency * v)
        second = frequency * (0.6 * v - 0.4 * u) + 1.1 * math.sin(0.29 * frequency * u)
        displacement, slope = bump * (math.sin(first) + 0.7 * math.sin(second)), bump * frequency
        normal = add_scaled(normal, -slope * math.cos(first), _normalize(x_axis))
        normal = add_scaled(normal, -0.7 * slope * math.cos(second), _normalize(y_axis))
    index, contrast = int(row[TEXTURE]), row[CONTRAST]
    u, v = u * row[TEXTURE_SCALE] + 71 * index, v * row[TEXTURE_SCALE] + 37 * index
    red = 1 + contrast * (3 * sample_texture(textures, index, u, v, 0) ** 2 - 0.97)
    green = 1 + contrast * (3 * sample_texture(textures, index, u, v, 1) ** 2 - 0.97)
    blue = 1 + contrast * (3 * sample_texture(textures, index, u, v, 2) ** 2 - 0.97)
    return displacement, _normalize(normal), (red, green, blue)


@jit
def _get_ray(camera: np.ndarray, column: float, row: float) -> tuple[Vector, float]:
    """Return the unit ray of a pixel, and its cosine to the optical axis."""
    x, y = camera[OFFSET] + camera[PITCH] * column, camera[OFFSET + 1] + camera[PITCH + 1] * row
    ray = _normalize((x, y, 1.0))
    return transform_vector(camera, ROTATION, ray), ray[2]


@jit
def _shade_ray(
    scene: np.ndarray, camera: np.ndarray, textures: np.ndarray, masks: np.ndarray, ray: Vector
) -> Vector:
    """Return the radiance along `ray`: Phong shading with a shadow ray and one mirror bounce."""
    point, radiance, weight = read_vector(camera, ORIGIN), (0.0, 0.0, 0.0), 1.0
    for bounce in range(2):
        distance, index = _trace_ray(scene, masks, point, ray)
        if index < 0:
            return add_scaled(radiance, weight, (0.7, 0.8, 0.9))
        row, point = scene[index], add_scaled(point, distance, ray)
        _, normal, (red, green, blue) = _get_surface(row, textures, point, ray)
        point = add_scaled(point, -2e-4, ray)
        offset = add_scaled(read_vector(camera, LIGHT), -1.0, point)
        to_light = _normalize(offset)
        direct = max(dot(normal, to_light), 0.0)
        if direct > 0 and bounce == 0:
            direct *= _trace_ray(scene, masks, point, to_light)[0] ** 2 > dot(offset, offset)
        ray = add_scaled(ray, -2 * dot(normal, ray), normal)
        highlight = row[SPECULAR] * min(4 * direct, 1.0) * max(dot(ray, to_light), 0.0) ** 24
        sky = 0.8 + 0.25 * dot(normal, read_vector(camera, UP))
        light = camera[AMBIENT] * sky + 1.5 * (1 - camera[AMBIENT]) * direct
        colour = row[COLOUR] * red, row[COLOUR + 1] * green, row[COLOUR + 2] * blue
        radiance = add_scaled(radiance, weight * light, colour)
        radiance = add_scaled(radiance, weight * highlight, (1.0, 1.0, 1.0))
        weight *= row[MIRROR]
        if weight == 0:
            break
    return radiance


@jit
def _locate_pixel(arrays: Arrays, pixel: int) -> tuple[np.ndarray, np.ndarray, int, int, int]:
    """Return the scene and the camera of a flat `pixel` of the output, its view, row and column."""
    primitives, cameras, _, _, output = arrays
    height, width = output.shape[2], output.shape[3]
    view, y, x = pixel // (height * width), pixel // width % height, pixel % width
    camera = cameras[view]
    return primitives[int(camera[FIRST]) : int(camera[END])], camera, view, y, x


@jit
def _render_colour(arrays: Arrays, pixel: int) -> None:
    (_, _, textures, masks, output), values = arrays, (0.0, 0.0, 0.0)
    scene, camera, view, y, x = _locate_pixel(arrays, pixel)
    for sample in range(2):  # antialiasing
        ray, _ = _get_ray(camera, x + 0.5 * sample - 0.25, y + 0.5 * sample - 0.25)
        values = add_scaled(values, 0.5, _shade_ray(scene, camera, textures, masks, ray))
    output[view, 0, y, x], output[view, 1, y, x], output[view, 2, y, x] = values


@jit
def _render_depth(arrays: Arrays, pixel: int) -> None:
    (_, _, textures, masks, output), values = arrays, (0.0, 0.0, -1.0)
    scene, camera, view, y, x = _locate_pixel(arrays, pixel)
    origin, (ray, cosine) = read_vector(camera, ORIGIN), _get_ray(camera, x + 0.0, y + 0.0)
    distance, index = _trace_ray(scene, masks, origin, ray)
    if index >= 0:
        point = add_scaled(origin, distance, ray)
        bump, normal, texture = _get_surface(scene[index], textures, point, ray)
        albedo = scene[index, ALBEDO] * (0.4 + 0.6 * texture[0])
        strength = albedo * (abs(dot(normal, ray)) + 0.01) / distance**2
        values = max(distance - bump, 0.02) * cosine, strength, index + 0.0
    output[view, 0, y, x], output[view, 1, y, x], output[view, 2, y, x] = values


@cache
def _make_cpu_loop(body: Body) -> Body:
    def loop(arrays: Arrays, count: int) -> None:
        for thread in range(count):
            body(arrays, thread)

    return jit(loop)


@cache
def _make_cuda_kernel(body: Body) -> Any:
    if not hasattr(np, "row_stack"):  # numba-cuda 0.30 refers to it, and NumPy 2.5 removed it
        setattr(np, "row_stack", np.vstack)  # noqa: B010
    from numba import cuda

    def kernel(arrays: Arrays, count: int) -> None:
        thread = cuda.grid(1)
        if thread < count:
            body(arrays, thread)

    return cuda.jit(kernel, fastmath=True)


def launch_threads(body: Body, count: int, arrays: tuple[Any, ...]) -> None:
    """Call `body(arrays, thread)` for `count` threads, on the device that holds `arrays`."""
    if not hasattr(arrays[0], "__cuda_array_interface__"):
        _make_cpu_loop(body)(tuple(map(np.asarray, arrays)), count)
        return
    kernel = _make_cuda_kernel(body)
    from numba.cuda import as_cuda_array

    on_device = tuple(as_cuda_array(array, sync=False) for array in arrays)
    kernel[math.ceil(count / CUDA_BLOCK_SIZE), CUDA_BLOCK_SIZE](on_device, count)


def render_views(
    primitives: Any, cameras: Any, textures: Any, masks: Any, output: Any, *, is_colour: bool
) -> None:
    """Render each row of `cameras` into `output`, float32 (views, 3, height, width).

    With `is_colour` the channels are linear RGB radiance. Otherwise they are depth along the
    optical axis, the strength of a ToF return (albedo * cosine / range^2), and the index of the
    primitive in its scene; a ray without a hit gives 0, 0 and -1. `textures` is uint8
    (n, side, side, 3) and `masks` is uint8 (m, side, side, 1). All five are host arrays, or all
    are CUDA tensors, which are rendered on the default stream.
    """
    arrays = primitives, cameras, textures, masks, output
    launch_threads(
        _render_colour if is_colour else _render_depth, math.prod(output.shape) // 3, arrays
    )
