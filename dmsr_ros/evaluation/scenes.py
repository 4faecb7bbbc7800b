"""The ray-traced room of the demo and the benchmark."""

from dataclasses import dataclass

import numpy as np

from dmsr_ros.files.images import convert_to_millimetres
from dmsr_ros.geometry.camera import Camera
from dmsr_ros.geometry.rig import Pose, Rig
from dmsr_ros.simulation import renderer
from dmsr_ros.simulation.cameras import (
    TofFrame,
    make_pose,
    render_rgb,
    render_scene,
    render_tof_frame,
)
from dmsr_ros.simulation.scenes import generate_room

BASELINE = 0.05  # metres between the two cameras
DEMO_ROOM_SEED = 6


@dataclass(frozen=True)
class SimulatedScene:
    """A room as both cameras of `rig` see it."""

    rig: Rig
    tof: TofFrame
    rgb: np.ndarray
    truth: np.ndarray  # in the colour camera's view

    def measure_depth_mm(self, seed: int = 0) -> np.ndarray:
        """Return a uint16 depth frame in millimetres, with the noise of `seed`."""
        return convert_to_millimetres(self.tof.sample_depth(np.random.default_rng(seed)))


def make_pinhole(width: int, height: int, focal: float) -> Camera:
    """Return a centred camera without distortion. `focal` is in pixels."""
    return Camera(width, height, focal, focal, (width - 1) / 2, (height - 1) / 2)


def make_typical_rig(
    depth_size: tuple[int, int], colour_size: tuple[int, int], *, aligned: bool = False
) -> Rig:
    """The depth camera sits beside the colour camera and sees a little more, unless `aligned`."""
    colour = make_pinhole(*colour_size, 0.8 * colour_size[0])
    if aligned:
        return Rig(colour.resized(*depth_size), colour, Pose())
    depth = make_pinhole(*depth_size, 0.72 * depth_size[0])
    return Rig(depth, colour, Pose(translation=(-BASELINE, 0, 0)))


def simulate_scene(rig: Rig) -> SimulatedScene:
    """Render the demo's room from a height of 0.45 m, pitched down by 0.2 rad."""
    room, depth_pose = generate_room(np.random.default_rng(DEMO_ROOM_SEED)), make_pose(0.45, 0.2)
    colour_pose = depth_pose @ np.linalg.inv(rig.depth_to_rgb.matrix)
    return SimulatedScene(
        rig,
        render_tof_frame(room, rig.depth, depth_pose),
        render_rgb(room, rig.rgb, colour_pose),
        render_scene(room, rig.rgb, colour_pose)[0],
    )


def compute_surface_distances(primitives: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the distance from each world point (n, 3) to the nearest of a room's `primitives`.

    It is exact for boxes and circular cylinders, and first-order for elliptical shapes.
    """
    kinds = primitives[:, renderer.KIND, None]
    half_size = primitives[:, renderer.HALF_SIZE :][:, :3, None]
    offsets = points.T.astype(np.float32) - primitives[:, renderer.CENTRE :][:, :3, None]
    unit = primitives[:, renderer.INVERSE :][:, :9].reshape(-1, 3, 3) @ offsets
    is_round = np.stack([kinds != renderer.BOX] * 2 + [kinds == renderer.SPHERE], 1)
    radius, gradient = (np.linalg.norm(x * is_round, axis=1) for x in (unit, unit / half_size))
    radial = radius * (radius - 1) / (gradient + 1e-9)
    excess = np.where(is_round, -np.inf, (np.abs(unit) - 1) * half_size)
    excess[:, 0] = np.where(is_round[:, 0], radial, excess[:, 0])
    signed = np.linalg.norm(excess.clip(min=0), axis=1) + excess.max(1).clip(max=0)
    return np.asarray(np.abs(signed).min(0))
