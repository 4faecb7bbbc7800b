"""Random cluttered scenes for `renderer`, generated in batches.

A scene is one training crop: a square window of the depth camera's image, in that camera's
optical frame. Objects are sized in pixels of the crop. The background is about one unit away;
the networks are scale-invariant, so the unit is arbitrary.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dmsr_ros.simulation import renderer as table
from dmsr_ros.simulation.renderer import BOX, CARD, CYLINDER, SPHERE

FLOOR_INDEX = 0  # of the primitive, in every scene
SLAB_HALF_SIZE = (4.0, 4.0, 0.5)  # of the floor and the walls
MAX_DEPTH = 2.0  # of an object


@dataclass(frozen=True)
class Scenes:
    primitives: np.ndarray  # rows of all scenes, ordered by scene
    cameras: np.ndarray  # one row for each scene: the depth camera, `side` pixels square
    side: int

    @property
    def focal(self) -> np.ndarray:
        """(scenes,): in pixels of the crop."""
        return 1 / self.cameras[:, table.PITCH]

    def resize_view(self, side: int, margin: float = 0) -> "Scenes":
        """Return the view with `side` pixels across it, after adding `margin` pixels each side."""
        cameras, scale = self.cameras.copy(), (self.side + 2 * margin) / side
        pitch = cameras[:, table.PITCH : table.PITCH + 2]
        cameras[:, table.OFFSET : table.OFFSET + 2] += pitch * (scale / 2 - 0.5 - margin)
        pitch *= scale
        return Scenes(self.primitives, cameras, side)

    def move_view(self, parallax: np.ndarray, shift: np.ndarray) -> "Scenes":
        """Return the view from another position, one exposure later.

        A point at depth z moves by `parallax / z + shift` pixels. Both are (scenes, 2).
        """
        cameras, primitives = self.cameras.copy(), self.primitives.copy()
        cameras[:, table.ORIGIN : table.ORIGIN + 2] -= parallax / self.focal[:, None]
        cameras[:, table.OFFSET : table.OFFSET + 2] -= shift / self.focal[:, None]
        primitives[:, table.CENTRE :][:, :3] += primitives[:, table.VELOCITY :][:, :3]
        return Scenes(primitives, cameras, self.side)

    def make_sequences(self, parallax: np.ndarray, shift: np.ndarray, length: int) -> "Scenes":
        """Return `length` consecutive views of each scene, each moved as by `move_view`."""
        views = [self]
        for _ in range(length - 1):
            views.append(views[-1].move_view(parallax, shift))
        cameras = np.stack([view.cameras for view in views], 1)
        cameras[..., : table.END + 1] += np.arange(length)[:, None] * len(self.primitives)
        primitives = np.concatenate([view.primitives for view in views])
        return Scenes(primitives, cameras.reshape(-1, table.CAMERA_COLUMNS), self.side)


def sample_log_uniform(rng: np.random.Generator, low: Any, high: Any, size: Any = None) -> Any:
    return np.exp(rng.uniform(np.log(low), np.log(high), size))


def make_primitives(
    materials: np.ndarray, kind: Any, centre: np.ndarray, axes: np.ndarray, half_size: np.ndarray
) -> np.ndarray:
    """Return a copy of the rows `materials` with geometry added. The rows of `axes` are axes."""
    rows = materials.copy()
    rows[:, table.KIND], rows[:, table.RADIUS] = kind, np.linalg.norm(half_size, axis=1) + 1e-3
    rows[:, table.CENTRE :][:, :3], rows[:, table.HALF_SIZE :][:, :3] = centre, half_size
    rows[:, table.INVERSE :][:, :9] = (axes / half_size[:, :, None]).reshape(-1, 9)
    limit = np.where(rows[:, table.KIND] == CARD, np.inf, half_size.min(1) / 4)
    rows[:, table.BUMP] = np.minimum(rows[:, table.BUMP], limit)
    return rows


def _normalize(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-12)


class _Random:
    """Samples `count` rows from distributions, which name the methods as in NumPy."""

    def __init__(self, rng: np.random.Generator, count: int) -> None:
        self.rng, self.count = rng, count

    def uniform(self, low: Any, high: Any, width: int = 1) -> np.ndarray:
        return self.rng.uniform(low, high, (self.count, width))

    def log_uniform(self, low: Any, high: Any, width: int = 1) -> np.ndarray:
        return np.exp(self.uniform(np.log(low), np.log(high), width))

    def choose(self, probability: float, first: Any = True, second: Any = False) -> np.ndarray:
        return np.where(self.uniform(0, 1) < probability, first, second)

    def direction(self) -> np.ndarray:
        return _normalize(self.rng.standard_normal((self.count, 3)))

    def axes(self, z_axis: np.ndarray) -> np.ndarray:
        x_axis = _normalize(np.cross(z_axis, self.direction()))
        return np.stack([x_axis, np.cross(z_axis, x_axis), z_axis], 1)

    def materials(self, pixel_size: np.ndarray, bump_rate: float) -> np.ndarray:
        brightness = self.choose(0.15, self.uniform(0.02, 0.1), self.uniform(0.1, 0.9))
        saturation = self.choose(0.55, self.uniform(0, 0.15), self.uniform(0.15, 0.9))
        albedo = self.choose(0.65, brightness * self.uniform(0.6, 1.6), self.uniform(0.05, 0.9))
        wavelength = pixel_size * self.log_uniform(14, 120)
        rows = np.zeros((self.count, table.PRIMITIVE_COLUMNS))
        rows[:, [table.MASK, table.TEXTURE]] = self.uniform(0, 1 << 14, 2).round()
        rows[:, table.COLOUR : table.ALBEDO] = brightness * (1 - saturation * self.uniform(0, 1, 3))
        rows[:, [table.ALBEDO]] = albedo.clip(0.03, 0.95)
        rows[:, [table.TEXTURE_SCALE]] = self.log_uniform(0.2, 1.3) / pixel_size
        rows[:, [table.CONTRAST]] = self.choose(0.45, self.uniform(0, 0.12), self.uniform(0.2, 1))
        rows[:, [table.SPECULAR]] = self.choose(0.3, self.uniform(0, 0.8), 0)
        rows[:, [table.BUMP]] = self.choose(bump_rate, wavelength * self.uniform(0.01, 0.09), 0)
        rows[:, [table.BUMP_FREQUENCY]] = 2 * np.pi / wavelength
        return rows


@dataclass(frozen=True)
class _Anchors:
    """Where objects go. Each field has one row for each object."""

    scene: np.ndarray
    point: np.ndarray
    up: np.ndarray
    clearance: np.ndarray  # height of `point` above the floor
    is_on_floor: np.ndarray
    pixel_size: np.ndarray
    size: np.ndarray  # typical half size of a solid
    radius: np.ndarray  # of a rod
    materials: np.ndarray

    def make_rod(self, draw: _Random, start: np.ndarray, end: np.ndarray, kind: Any) -> np.ndarray:
        length = np.linalg.norm(end - start, axis=1, keepdims=True) + 1e-6
        axes = draw.axes(_normalize(end - start + 1e-9))
        half_size = np.hstack([self.radius, self.radius, length / 2])
        return make_primitives(self.materials, kind, (start + end) / 2, axes, half_size)


def _make_solids(at: _Anchors, draw: _Random) -> list[np.ndarray]:
    """Upright boxes, cylinders and ellipsoids. Some are flat, and some reach down to the floor."""
    half_size = at.size * draw.log_uniform(0.3, 1.35, 3)
    special = np.where(at.is_on_floor, at.pixel_size * draw.uniform(1, 8), at.clearance / 2 + 1e-4)
    half_size[:, 2:] = draw.choose(0.35, special, half_size[:, 2:])
    centre = at.point + at.up * half_size[:, 2:] * np.where(at.is_on_floor, 1, -1)
    kind = draw.rng.choice([BOX, BOX, CYLINDER, SPHERE], draw.count)
    return [make_primitives(at.materials, kind, centre, draw.axes(at.up), half_size)]


def _make_clusters(at: _Anchors, draw: _Random) -> list[np.ndarray]:
    parts = []
    for _ in range(3):
        kind = draw.rng.choice([BOX, SPHERE, SPHERE, CYLINDER], draw.count)
        centre, axes = at.point + at.size * draw.uniform(-0.9, 0.9, 3), draw.axes(draw.direction())
        half_size = at.size * draw.log_uniform(0.2, 1.1, 3)
        parts.append(make_primitives(at.materials, kind, centre, axes, half_size))
    return parts


def _make_poles(at: _Anchors, draw: _Random) -> list[np.ndarray]:
    direction = draw.choose(0.5, at.up, _normalize(draw.direction() + 0.9 * at.up))
    span = direction * at.pixel_size * draw.log_uniform(25, 400)
    start = at.point - span * draw.uniform(0, 1) * ~at.is_on_floor
    return [at.make_rod(draw, start, start + span, draw.choose(0.3, BOX, CYLINDER)[:, 0])]


def _make_cables(at: _Anchors, draw: _Random) -> list[np.ndarray]:
    """Polylines that hang, or lie on the floor."""
    segments, start, direction = [], at.point + at.up * at.radius, draw.direction()
    for _ in range(4):
        direction = direction + 0.6 * draw.direction()
        vertical = at.up * (direction * at.up).sum(1, keepdims=True)
        direction = _normalize(direction - vertical * at.is_on_floor)
        end = start + direction * at.pixel_size * draw.uniform(12, 60)
        segments.append(at.make_rod(draw, start, end, CYLINDER))
        start = end - 0.3 * direction * at.radius
    return segments


def _make_tables(at: _Anchors, draw: _Random) -> list[np.ndarray]:
    side, axes = at.pixel_size * draw.uniform(14, 70), draw.axes(at.up)
    leg = at.up * np.where(at.is_on_floor, side * draw.uniform(1.2, 2.5), at.clearance + 1e-4)
    top, kind = at.point + leg * at.is_on_floor, draw.choose(0.5, BOX, CYLINDER)[:, 0]
    half_size = np.hstack([side, side * draw.uniform(0.6, 1), at.pixel_size * draw.uniform(0.8, 6)])
    parts = [make_primitives(at.materials, BOX, top, axes, half_size)]
    for signs in (1, 1, 0), (1, -1, 0), (-1, 1, 0), (-1, -1, 0):
        corner = top + 0.87 * np.einsum("ni,nij->nj", half_size * signs, axes)
        parts.append(at.make_rod(draw, corner, corner - leg, kind))
    return parts


def _make_cards(at: _Anchors, draw: _Random) -> list[np.ndarray]:
    """Cut-outs that face the camera: furniture, foliage and grids."""
    axes = draw.axes(_normalize(_normalize(at.point) + 0.7 * draw.direction()))
    half_size = at.pixel_size * draw.uniform(25, 130) * draw.uniform(0.7, 1.2, 3) * (1, 1, 0.01)
    return [make_primitives(at.materials, CARD, at.point, axes, half_size)]


_OBJECT_KINDS = (_make_poles, _make_solids, _make_clusters, _make_cables, _make_tables, _make_cards)
_OBJECT_PROBABILITIES = np.array([0.2, 0.32, 0.14, 0.1, 0.1, 0.14])


def _make_objects(
    rng: np.random.Generator, anchors: _Anchors, probabilities: Any
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return blocks of primitives, and the scene index of each of their rows."""
    kinds = rng.choice(len(_OBJECT_KINDS), len(anchors.scene), p=probabilities)
    blocks: list[np.ndarray] = []
    owners: list[np.ndarray] = []
    for kind, make_parts in enumerate(_OBJECT_KINDS):
        at = _Anchors(**{name: rows[kinds == kind] for name, rows in vars(anchors).items()})
        blocks += make_parts(at, _Random(rng, len(at.scene)))
        owners += [at.scene] * (len(blocks) - len(owners))
    return blocks, owners


def generate_room(rng: np.random.Generator, object_count: int = 24) -> np.ndarray:
    """Return the primitives of a furnished room in metres: x ahead, z up, the floor at z = 0."""
    centres = np.array([(0, 0, -1), (0, 0, 4), (6, 0, 0), (0, 4, 0), (0, -4, 0)], float)
    materials = _Random(rng, 5).materials(np.full((5, 1), 0.004), 0)
    materials[:, table.COLOUR : table.TEXTURE] = rng.uniform(0.45, 0.75, (5, 1))
    walls = make_primitives(materials, BOX, centres, np.eye(3), np.where(centres, 1.0, 8.0))
    draw, ones = _Random(rng, object_count), np.ones((object_count, 1))
    point = draw.uniform(1.1, 4) * draw.uniform((1, -0.7, 0), (1, 0.7, 0), 3)
    size, radius = draw.log_uniform(0.05, 0.25), draw.log_uniform(0.007, 0.035)
    placement = ones, point, ones * (0, 0, 1), 0 * ones, ones > 0, 0.006 * ones
    anchors = _Anchors(*placement, size, radius, draw.materials(0.003 * ones, 0))
    objects, _ = _make_objects(rng, anchors, (0.2, 0.5, 0, 0.08, 0.22, 0))
    return np.concatenate([walls, *objects]).astype(np.float32)


def generate_scenes(
    rng: np.random.Generator,
    count: int,
    side: int,
    pole_fraction: float = 0,
    room_fraction: float = 0,
    clutter: float = 1,
) -> Scenes:
    """Return `count` scenes, each with a floor, up to two walls and objects in a `side` px window.

    Focal lengths are 280 to 1900 px, and rods are 1.4 to 16 px wide. `pole_fraction` of the
    objects are replaced by poles. `room_fraction` of the scenes are a low robot's view: a wide
    angle, the floor at a grazing angle, and most objects standing on it. `clutter` scales the
    number of objects.
    """
    draw = _Random(rng, count)
    is_room = draw.choose(room_fraction)
    focal = draw.log_uniform(280, np.where(is_room, 800, 1900))
    centre = draw.uniform((-0.5, -0.4, 1), (0.5, 0.4, 1), 3)
    forward, roll = _normalize(centre), draw.uniform(-1, 1) * draw.choose(0.2, np.pi, 0.06)
    right = _normalize(np.cross(np.hstack([np.sin(roll), np.cos(roll), 0 * roll]), forward))
    pitch = draw.choose(0.65, draw.uniform(-0.15, 0.35), draw.uniform(0.35, 1.3))
    pitch = np.where(is_room, draw.uniform(-0.08, 0.25), pitch)
    up = -np.cos(pitch) * np.cross(forward, right) - np.sin(pitch) * forward
    height = np.maximum(np.sin(pitch), draw.uniform(0.05, 0.25)) * draw.uniform(0.5, 1.3)
    height = np.where(is_room, draw.log_uniform(0.04, 0.3), height)
    ahead, planes = np.cross(up, right), [(-up, height)]
    for probability, max_yaw in (0.96, 0.9), (0.3, 1.4):
        yaw = draw.uniform(-max_yaw, max_yaw)
        distance = draw.uniform(0.8, 1.5) * np.maximum(np.cos(yaw) * np.cos(pitch), 0.25)
        normal = np.cos(yaw) * ahead + np.sin(yaw) * right
        planes.append((normal, draw.choose(probability, distance, 1e4)))  # 1e4 is out of sight
    parts, slab = [], np.tile(SLAB_HALF_SIZE, (count, 1))
    for normal, distance in planes:
        materials, middle = draw.materials(0.8 / focal, 0.06), (distance + 0.5) * normal
        parts.append(make_primitives(materials, BOX, middle, draw.axes(normal), slab))
    parts[FLOOR_INDEX][:, table.MIRROR :] = draw.choose(0.2, draw.uniform(0.05, 0.35), 0)

    counts = np.ceil(clutter * draw.log_uniform(2.5, 40)[:, 0] * (side / 192) ** 1.5).astype(int)
    anchors = _sample_anchors(draw, counts, side, focal, centre, planes, is_room)
    probabilities = _OBJECT_PROBABILITIES * (1 - pole_fraction)
    probabilities[0] += pole_fraction
    objects, owners = _make_objects(rng, anchors, probabilities)
    owner = np.concatenate([np.arange(count)] * len(parts) + owners)

    part_counts = np.bincount(owner)[:, None]
    ends = part_counts.cumsum(0)
    columns = [ends - part_counts, ends, 0 * up, np.tile(np.eye(3).ravel(), (count, 1))]
    columns += [centre[:, :2] - (side - 1) / 2 / focal, 1 / focal, 1 / focal]
    light = up * draw.uniform(0.1, 1.2) + right * draw.uniform(-1, 1)
    columns += [light + ahead * draw.uniform(-0.5, 0.5), up, draw.uniform(0.2, 0.95)]
    primitives = np.concatenate(parts + objects, dtype="f")[np.argsort(owner, kind="stable")]
    return Scenes(primitives, np.hstack(columns).astype(np.float32), side)


def _sample_anchors(
    per_scene: _Random,
    counts: np.ndarray,
    side: int,
    focal: np.ndarray,
    centre: np.ndarray,
    planes: list[tuple[np.ndarray, np.ndarray]],
    is_room: np.ndarray,
) -> _Anchors:
    """Place objects on the floor, or between the camera and the `planes` (normal, distance)."""
    scene = np.arange(per_scene.count).repeat(counts)
    draw, focal, up = _Random(per_scene.rng, len(scene)), focal[scene], -planes[0][0][scene]
    ray = centre[scene] + draw.uniform(-0.65, 0.65, 3) * (1, 1, 0) * side / focal
    depths = [d[scene] / (n[scene] * ray).sum(1, keepdims=True).clip(1e-6) for n, d in planes]
    background = np.min(depths, 0).clip(max=MAX_DEPTH)
    is_on_floor = (depths[FLOOR_INDEX] == background) & draw.choose(0.6)
    spread = per_scene.choose(0.25, per_scene.uniform(0.08, 0.5), per_scene.uniform(0.5, 1.7))
    spread = np.where(is_room, 1.5, spread)
    depth = background * np.exp(-spread[scene] * draw.uniform(0, 1) ** 1.1 * ~is_on_floor)
    point, pixel_size = ray * depth, depth / focal
    materials = draw.materials(pixel_size, 0.2)
    appearance = materials[:, table.COLOUR : table.BUMP]
    appearance[:] = draw.choose(0.15, np.roll(appearance, 1, 0), appearance)  # camouflage
    is_moving = per_scene.choose(0.25)[scene] & draw.choose(0.2)
    velocity = pixel_size * draw.uniform(-1, 1, 3) * (7, 2, 6)
    materials[:, table.VELOCITY :][:, :3] = velocity * is_moving
    clearance = (planes[0][1][scene] + (point * up).sum(1, keepdims=True)).clip(0)
    is_on_floor |= is_room[scene] & draw.choose(0.7)
    point = point - up * clearance * is_on_floor
    size = pixel_size * draw.log_uniform(5, per_scene.log_uniform(35, 130)[scene])
    radius = pixel_size * draw.log_uniform(0.7, 8)
    return _Anchors(scene, point, up, clearance, is_on_floor, pixel_size, size, radius, materials)
