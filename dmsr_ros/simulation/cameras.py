"""Whole frames of one scene in metres, in NumPy: for the demo and the benchmarks.

A `scene` is a table of primitives, as `generate_room` returns it. A `pose` (4x4) leads from a
camera's optical frame to the world. Lens distortion is ignored.
"""

from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np
from skimage import data

from dmsr_ros.geometry.camera import Camera
from dmsr_ros.simulation.assets import Assets, load_assets
from dmsr_ros.simulation.downsampling import shrink_area
from dmsr_ros.simulation.renderer import render_views

RAYS_PER_SAMPLE, LENS_BLUR, GLARE = 4, 0.25, 0.008  # along a side; in samples; of the light
AMBIGUITY_RANGE_M, NOISE_FLOOR_M = 10.0, 0.002
SHOT_NOISE_M, MIN_AMPLITUDE = 0.012, 0.02  # for an amplitude of 1, that of a grey wall at 2 m
LIGHT_POSITION, AMBIENT_LIGHT = (0.5, 1.2, 2.6), 0.55


def make_pose(height: float, pitch: float) -> np.ndarray:
    """Return the pose of a camera at `height` that looks along x, and down by `pitch` radians."""
    sin, cos = np.sin(pitch), np.cos(pitch)
    return np.array([[0, -sin, cos, 0], [-1, 0, 0, 0], [0, -cos, -sin, height], [0, 0, 0, 1]])


@cache
def _load_sample_assets() -> Assets:
    return load_assets(photographs=[data.astronaut(), data.coffee(), data.chelsea()] * 16)


def render_scene(
    scene: np.ndarray, camera: Camera, pose: np.ndarray, *, is_colour: bool = False
) -> np.ndarray:
    """Return (3, height, width), with the channels that `render_views` describes."""
    lens = -camera.cx / camera.fx, -camera.cy / camera.fy, 1 / camera.fx, 1 / camera.fy
    view = [0, len(scene), *pose[:3, 3], *pose[:3, :3].flat, *lens]
    cameras = np.array([[*view, *LIGHT_POSITION, 0, 0, 1, AMBIENT_LIGHT]], np.float32)
    output = np.empty((1, 3, camera.height, camera.width), np.float32)
    render_views(scene, cameras, *_load_sample_assets(), output, is_colour=is_colour)
    return output[0]


def render_rgb(scene: np.ndarray, camera: Camera, pose: np.ndarray) -> np.ndarray:
    """Return the uint8 RGB image of a colour camera."""
    radiance = np.dstack([*render_scene(scene, camera, pose, is_colour=True)])
    return cv2.convertScaleAbs(cv2.GaussianBlur(radiance, (5, 5), 0.7) ** 0.55, alpha=255)


@dataclass(frozen=True)
class TofFrame:
    """A frame of a continuous-wave ToF camera, before its noise."""

    depth: np.ndarray  # NaN below `MIN_AMPLITUDE`
    amplitude: np.ndarray
    relative_noise: np.ndarray

    def sample_depth(self, rng: np.random.Generator) -> np.ndarray:
        noise = rng.standard_normal(self.depth.shape, np.float32)
        return self.depth * np.exp(self.relative_noise * noise)


def render_tof_frame(scene: np.ndarray, camera: Camera, pose: np.ndarray) -> TofFrame:
    """Sum the phasors of each sample's rays, with lens blur and glare."""
    fine = camera.resized(RAYS_PER_SAMPLE * camera.width, RAYS_PER_SAMPLE * camera.height)
    depth, strength, _ = render_scene(scene, fine, pose)
    secant, wavenumber = np.sqrt(1 + np.square(fine.rays).sum(0)), 2 * np.pi / AMBIGUITY_RANGE_M
    light = np.dstack(cv2.polarToCart(8 * strength, np.asarray(wavenumber * depth * secant, "f")))
    light = shrink_area(cv2.GaussianBlur(light, (0, 0), RAYS_PER_SAMPLE * LENS_BLUR), camera.size)
    phasors = (light + GLARE * cv2.GaussianBlur(light, (0, 0), 5)) @ np.array([1, 1j])
    amplitude, ranges = abs(phasors) + 1e-9, np.angle(phasors) % (2 * np.pi) / wavenumber + 1e-9
    noise = np.hypot(NOISE_FLOOR_M, SHOT_NOISE_M / np.sqrt(amplitude)) / ranges
    depth = np.where(amplitude > MIN_AMPLITUDE, ranges / shrink_area(secant, camera.size), np.nan)
    return TofFrame(*np.array([depth, amplitude, noise.clip(max=0.06)], np.float32))
