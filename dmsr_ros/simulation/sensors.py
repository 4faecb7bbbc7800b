"""Randomized models of depth sensors and colour cameras, on batches of torch tensors.

Images are float32 (batch, channels, side, side). A depth model takes the true `depth` and return
`strength` of each ray, both 0 without a hit, and integrates them into `size` (rows, columns)
samples. It returns a `Measurement`. Sensor parameters come from a `ParameterSampler`.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dmsr_ros.simulation.assets import Assets
from dmsr_ros.simulation.distances import measure_distances
from dmsr_ros.simulation.renderer import render_views
from dmsr_ros.simulation.scenes import Scenes

Size = tuple[int, int]  # rows, columns


class Measurement(NamedTuple):
    clean: Tensor  # depth before noise
    depth: Tensor  # 0 for holes
    amplitude: Tensor  # in an arbitrary unit; all 0 for a sensor that reports none


class SceneRenderer:
    """Renders `Scenes` on a torch device."""

    def __init__(self, assets: Assets, device: torch.device | str) -> None:
        self.device = device
        self._textures, self._masks = (torch.from_numpy(array).to(device) for array in assets)

    def render(self, scenes: Scenes, *, is_colour: bool = False) -> Tensor:
        """Return (scenes, 3, side, side), with the channels that `render_views` describes."""
        output = torch.empty(len(scenes.cameras), 3, scenes.side, scenes.side, device=self.device)
        primitives, cameras = self._upload_tables(scenes)
        render_views(primitives, cameras, self._textures, self._masks, output, is_colour=is_colour)
        return output.nan_to_num_(0, 0, 0)

    def measure_distances(self, scenes: Scenes, points: Tensor, scales: Tensor) -> Tensor:
        """Return (scenes, points, scales), as `distances.measure_distances` describes it."""
        output = points.new_empty(*points.shape[:2], len(scales))
        primitives, cameras = self._upload_tables(scenes)
        measure_distances(primitives, cameras, self._masks, points.contiguous(), scales, output)
        return output

    def _upload_tables(self, scenes: Scenes) -> list[Tensor]:
        return [torch.from_numpy(x).to(self.device) for x in (scenes.primitives, scenes.cameras)]


class ParameterSampler:
    """Draws (batch, 1, 1, 1) values, which `group_size` consecutive images share."""

    def __init__(self, batch_size: int, device: torch.device | str, group_size: int = 1) -> None:
        self.batch_size, self.device, self.group_size = batch_size, device, group_size

    def uniform(self, low: float = 0, high: float = 1) -> Tensor:
        values = torch.empty(self.batch_size // self.group_size, 1, 1, 1, 1, device=self.device)
        return values.uniform_(low, high).expand(-1, self.group_size, 1, 1, 1).flatten(0, 1)

    def log_uniform(self, low: float, high: float) -> Tensor:
        return self.uniform(math.log(low), math.log(high)).exp()

    def bernoulli(self, probability: float) -> Tensor:
        return self.uniform() < probability

    def field(self, knot_count: int, size: tuple[int, ...], channels: int = 1) -> Tensor:
        """Smooth normal noise, which differs in each image."""
        knots = torch.randn(self.batch_size, channels, knot_count, knot_count, device=self.device)
        rows, columns = (_get_cubic_matrix(knot_count, count, self.device) for count in size)
        return rows @ knots @ columns.T


@lru_cache(maxsize=512)
def _get_cubic_matrix(source: int, target: int, device: torch.device) -> Tensor:
    """(target, source) weights of antialiased bicubic resampling."""
    identity = torch.eye(source)[None, None]
    matrix = functional.interpolate(identity, (target, source), mode="bicubic", antialias=True)
    return matrix[0, 0].to(device)


@lru_cache(maxsize=512)
def _get_area_matrix(source: int, target: int, device: torch.device) -> Tensor:
    """(target, source) weights of area resampling."""
    borders = np.arange(target + 1)[:, None] * source / target
    overlaps = np.diff((borders - np.arange(source)).clip(0, 1), axis=0)
    return torch.tensor(overlaps * target / source, dtype=torch.float32, device=device)


def blur_images(images: Tensor, sigma: Tensor, size: Size | None = None) -> Tensor:
    """Apply a Gaussian with one `sigma` (input pixels) per image, then shrink by area to `size`."""
    kernels = []
    for axis, count in enumerate(images.shape[2:]):
        x = torch.arange(count, device=images.device, dtype=torch.float32)
        kernel = ((x[:, None] - x).square() * (-0.5 / (sigma + 1e-3).square())).softmax(-1)
        kernels.append(_get_area_matrix(count, size[axis], x.device) @ kernel if size else kernel)
    return kernels[0] @ images @ kernels[1].mT


def shrink_images(images: Tensor, size: Size, *, is_bicubic: bool = False) -> Tensor:
    """Resample to `size` by area, or with the antialiased bicubic kernel."""
    get_matrix = _get_cubic_matrix if is_bicubic else _get_area_matrix
    rows, columns = (get_matrix(images.shape[2 + i], size[i], images.device) for i in range(2))
    return rows @ images @ columns.T


def dilate_images(images: Tensor, kernel_size: int = 3) -> Tensor:
    rows = functional.max_pool2d(images, (kernel_size, 1), 1, (kernel_size // 2, 0))
    return functional.max_pool2d(rows, (1, kernel_size), 1, (0, kernel_size // 2))


def erode_images(images: Tensor, kernel_size: int = 3) -> Tensor:
    return -dilate_images(-images, kernel_size)


def _get_mean(images: Tensor) -> Tensor:
    return images.mean((2, 3), keepdim=True)


def _fill_misses(depth: Tensor) -> Tensor:
    return torch.where(depth > 0, depth, depth.amax((2, 3), keepdim=True) + 1e-2)


def _normalize_strength(strength: Tensor) -> Tensor:
    return strength / (_get_mean(strength.sqrt()).square() + 1e-9)


def _sample_noise(like: Tensor, draw: ParameterSampler, correlated_fraction: float) -> Tensor:
    """Unit normal noise. Some sensors correlate it spatially, and some have heavy tails."""
    sigma = draw.uniform(0.4, 1.3) * draw.bernoulli(correlated_fraction)
    noise = blur_images(torch.randn_like(like), sigma) * (3 * sigma).clamp(min=1)
    return noise * (1 + 2 * (torch.rand_like(like) < draw.uniform(-0.15, 0.05)))


def simulate_phase_sensor(
    depth: Tensor, strength: Tensor, size: Size, draw: ParameterSampler
) -> Measurement:
    """A continuous-wave ToF camera: each sample sums the phasors of its rays.

    Models lens blur, glare, multipath in concave corners, shot noise, an amplitude threshold, and
    random phase from sunlight or interference. Three sensors in four report amplitude.
    """
    rays_per_sample, is_hit = depth.shape[3] / size[1], depth > 0
    depth, strength = _fill_misses(depth), _normalize_strength(strength)
    max_depth = depth.amax((2, 3), keepdim=True)
    wavenumber = 2 * math.pi / (max_depth * draw.log_uniform(1.15, 4))
    weight = (strength + 1e-4) ** draw.uniform(0.4, 7).clamp(max=1) * is_hit
    phase = wavenumber * depth
    light = torch.cat([weight * phase.cos(), weight * phase.sin(), weight, strength], 1)
    sigma = torch.where(draw.bernoulli(0.88), draw.uniform(0.05, 0.35), draw.uniform(0.35, 0.7))
    light = blur_images(light, rays_per_sample * sigma, size)
    glare = draw.log_uniform(0.002, 0.025) * draw.bernoulli(0.88)
    light = light + glare * blur_images(light, draw.uniform(2.5, 7))
    cosine, sine, total, strength = light.split(1, 1)
    clean = torch.atan2(sine, cosine) % (2 * math.pi) / wavenumber + 1e-3
    coherence = torch.hypot(cosine, sine) / (total + 1e-9)
    amplitude = strength * coherence
    # Screen-space multipath: indirect light lengthens the path where inverse depth is concave.
    inverse = 1 / shrink_images(depth, size)
    concavity = (blur_images(inverse, draw.uniform(2, 6)) / inverse - 1).clamp(min=0)
    concavity *= concavity < 0.08  # more is an occlusion, and not a corner
    clean = clean * (1 + draw.uniform(0, 0.2) * draw.bernoulli(0.15) * concavity)
    clean = clean * (amplitude + 0.01) ** (draw.uniform(-0.005, 0.005) * draw.bernoulli(0.1))

    variance = draw.uniform(0.1, 1) + (amplitude + 1e-3) ** -draw.uniform(0.7, 1.5)
    spread = draw.log_uniform(0.001, 0.011) * _get_mean(clean) * variance.sqrt()
    measured = clean + torch.minimum(spread, 0.07 * clean) * _sample_noise(clean, draw, 0.12)
    is_outlier = (coherence < 0.93) & (torch.rand_like(clean) < draw.uniform(-5, 0.5))
    measured = measured * (0.5 * torch.randn_like(clean) * is_outlier).exp()
    is_dazzled = (draw.field(4, size) > draw.uniform(-0.5, 1.2)) & draw.bernoulli(0.04)
    is_random = torch.rand_like(clean) < draw.uniform(0.1, 1.2).square()
    random_depth = torch.rand_like(clean) * draw.uniform(1, 3) * max_depth
    disturbed = torch.where(is_random, random_depth, measured * draw.bernoulli(0.4))
    measured = torch.where(is_dazzled, disturbed, measured)

    shot_noise = draw.log_uniform(0.003, 0.05) * (amplitude + 0.1).sqrt()
    amplitude = (amplitude + shot_noise * torch.randn_like(clean)).abs()
    is_valid = (amplitude > draw.log_uniform(0.01, 0.25)) & (measured > 0.01) & (total > 0.001)
    # Drivers add ambient light, saturate, or apply a gamma curve.
    amplitude = amplitude + 1e-3 + draw.uniform(-2, 0.4).clamp(min=0)
    amplitude = amplitude.minimum(draw.log_uniform(1.5, 5e3)) ** draw.uniform(0.45, 3).clamp(max=1)
    return Measurement(clean, measured * is_valid, amplitude * draw.bernoulli(0.75))


def simulate_linear_sensor(
    depth: Tensor, strength: Tensor, size: Size, draw: ParameterSampler
) -> Measurement:
    """Binned or decimated depth: a weighted mean of the rays, or the central ray, with noise."""
    is_valid, depth = shrink_images((depth > 0).float(), size) > 0.99, _fill_misses(depth)
    relative = depth / _get_mean(depth)
    reflectance = _normalize_strength(strength * relative.square()) + 0.02
    is_weighted = draw.bernoulli(0.55)
    weight = reflectance ** (draw.uniform(-0.3, 1.5).clamp(0, 1) * is_weighted)
    weight = weight / relative ** (draw.uniform(-0.5, 3.5).clamp(0, 2) * is_weighted)
    sigma = draw.uniform(0.1, 0.4) * draw.bernoulli(0.12) * depth.shape[3] / size[1]
    sums = blur_images(torch.cat([weight * depth, weight, reflectance], 1), sigma, size)
    clean, darkness = sums[:, :1] / sums[:, 1:2], sums[:, 2:] ** -draw.uniform(0, 0.7)
    central = functional.interpolate(depth, size, mode="nearest-exact")
    clean = torch.where(draw.bernoulli(0.14) & ((central / clean - 1).abs() > 0.01), central, clean)
    spread = draw.log_uniform(0.0015, 0.018) * draw.bernoulli(0.88) * darkness
    spread = (spread * (clean / _get_mean(clean)) ** draw.uniform(0, 1)).clamp(max=0.05)
    measured = clean * (spread * _sample_noise(clean, draw, 0.05)).exp()
    dropout_rate = draw.log_uniform(0.002, 0.04) * draw.bernoulli(0.6) * darkness
    is_valid &= torch.rand_like(clean) >= dropout_rate
    return Measurement(clean, measured * is_valid, torch.zeros_like(clean))


def simulate_ideal_sensor(
    depth: Tensor, strength: Tensor, size: Size, draw: ParameterSampler
) -> Measurement:
    """The protocol of the papers: antialiased bicubic downsampling, without noise."""
    is_valid, depth = shrink_images((depth > 0).float(), size) > 0.99, _fill_misses(depth)
    clean = shrink_images(depth, size, is_bicubic=True).clamp(min=1e-3)
    return Measurement(clean, clean * is_valid, torch.zeros_like(clean))


def simulate_unmixed_sensor(
    depth: Tensor, strength: Tensor, size: Size, draw: ParameterSampler
) -> Measurement:
    """A direct ToF or structured-light camera: each sample is one ray, with noise."""
    clean = functional.interpolate(depth, size, mode="nearest-exact")
    noise = draw.log_uniform(0.0008, 0.012) * _sample_noise(clean, draw, 0.1)
    return Measurement(_fill_misses(clean), clean * noise.exp(), torch.zeros_like(clean))


def simulate_smoothing_sensor(
    depth: Tensor, strength: Tensor, size: Size, draw: ParameterSampler
) -> Measurement:
    """Firmware as in phones: a dilated foreground, warped and blurred edges, correlated noise."""
    side, log_depth = depth.shape[3], _fill_misses(depth).log()
    rays_per_sample, is_valid = side / size[1], shrink_images((depth > 0).float(), size) > 0.99
    reflectance = shrink_images(_normalize_strength(strength * depth.square()), size)
    radius = torch.where(draw.bernoulli(0.72), draw.uniform(0, 1.15), draw.uniform(-0.6, 0))
    grown = -radius.sign() * log_depth
    for step in range(math.ceil(1.15 * rays_per_sample)):  # squares and crosses make an octagon
        rows = functional.max_pool2d(grown, (3, 1), 1, (1, 0))
        columns = functional.max_pool2d(grown if step % 2 else rows, (1, 3), 1, (0, 1))
        is_growing = radius.abs() * rays_per_sample > step + 0.5
        grown = torch.where(is_growing, rows.maximum(columns), grown)
    log_depth = torch.where(radius == 0, log_depth, -radius.sign() * grown)
    flow = draw.field(max(size[1] // 3, 2), (side, side), 2) * draw.uniform(0, 0.35)
    flow += draw.field(max(size[1] // 10, 2), (side, side), 2) * draw.uniform(0, 0.45)
    flow += draw.field(1, (side, side), 2) * draw.log_uniform(0.08, 0.7)
    axis = (torch.arange(side, device=depth.device) + 0.5) * 2 / side - 1
    grid = torch.stack(torch.meshgrid(axis, axis, indexing="xy")) + flow * 2 / size[1]
    log_depth = functional.grid_sample(log_depth, grid.movedim(1, 3), "nearest", "border", False)
    sigma = draw.uniform(-0.6, 0.7).clamp(min=0) * rays_per_sample
    mixed = blur_images(log_depth.exp(), sigma, size).log()
    central = functional.interpolate(log_depth, size, mode="nearest-exact")
    low = torch.where(draw.bernoulli(0.25) & ((central - mixed).abs() > 0.01), central, mixed)
    blend = draw.uniform(0.2, 1.4).clamp(max=1) * draw.bernoulli(0.75)
    low = low.lerp(blur_images(low, draw.log_uniform(0.4, 2.2)), blend)
    glare = draw.uniform(-0.15, 0.1).clamp(min=0)
    low = low.lerp(blur_images(low, draw.uniform(3, 6)), glare)
    low = low + draw.uniform(-0.003, 0.008) * draw.bernoulli(0.4) * (1 - reflectance.clamp(max=2))
    noise = blur_images(torch.randn_like(low), draw.log_uniform(0.5, 2.5))
    noise = noise * _get_mean(noise.square()).rsqrt() * draw.log_uniform(0.0005, 0.008)
    measured = (low + noise * draw.bernoulli(0.65)).exp()
    return Measurement(low.exp(), measured * is_valid, torch.zeros_like(low))


def add_depth_faults(measurement: Measurement, draw: ParameterSampler) -> Measurement:
    """Add what any driver may do: remove edge samples, leave holes, report outliers, quantize."""
    clean, depth, amplitude = measurement
    size, log_depth = depth.shape[2:], clean.log()
    behind, before = log_depth - erode_images(log_depth), dilate_images(log_depth) - log_depth
    step = torch.where(draw.bernoulli(0.7), behind.minimum(before), behind.maximum(before) / 3)
    is_hole = (step > draw.uniform(0.03, 0.15)) & draw.bernoulli(0.13)
    is_hole &= torch.rand_like(depth) < draw.uniform(0.3, 2)
    occluder = log_depth.roll(1, 3).minimum(log_depth.roll(2, 3))  # shadows of registration
    is_hole |= (log_depth > occluder + 0.1) & draw.bernoulli(0.04)
    is_hole |= draw.field(max(size[1] // 4, 2), size) > draw.uniform(1, 14)
    is_hole |= torch.rand_like(depth) < draw.log_uniform(0.001, 0.4) * draw.bernoulli(0.08)
    is_outlier = torch.rand_like(depth) < draw.log_uniform(2e-4, 5e-3) * draw.bernoulli(0.1)
    depth = depth * (draw.log_uniform(0.3, 3) * torch.randn_like(depth) * is_outlier).exp()
    quantum = draw.log_uniform(1e-5, 3e-3) * _get_mean(clean)
    return Measurement(clean, (depth / quantum).round() * quantum * ~is_hole, amplitude)


def average_over_time(measurement: Measurement, draw: ParameterSampler) -> Tensor:
    """Return the depth that the temporal filter leaves: less noise, at edges only when static."""
    clean, depth, _ = measurement
    is_edge = dilate_images(clean) > erode_images(clean) * draw.log_uniform(1.06, 1.5)
    is_averaged = ((depth / clean - 1).abs() < 0.06) & ~(is_edge & draw.bernoulli(0.6))
    gain = draw.log_uniform(1, 10).rsqrt()
    return torch.where(is_averaged & draw.bernoulli(0.5), clean.lerp(depth, gain), depth)


def simulate_colour_camera(radiance: Tensor, draw: ParameterSampler) -> Tensor:
    """Return RGB from 0 to 255, after exposure, blur, gamma, noise and sharpening."""
    shading = draw.uniform(0, 0.35) * draw.field(4, radiance.shape[2:])
    radiance = radiance.clamp(min=0) * (shading + 0.08 * draw.field(1, (1, 1), 3)).exp()
    exposure = draw.log_uniform(0.12, 0.6)
    exposure = exposure * torch.where(draw.bernoulli(0.07), draw.log_uniform(0.004, 0.2), 1)
    radiance = radiance * exposure / (radiance.mean((1, 2, 3), keepdim=True) + 0.02)
    sigma = torch.where(draw.bernoulli(0.88), draw.uniform(0.1, 0.85), draw.uniform(0.85, 2.8))
    radiance = blur_images(radiance, sigma) + draw.uniform(0, 0.02) * exposure
    rgb = radiance.clamp(1e-5, 1) ** draw.uniform(0.42, 0.75)
    noise = blur_images(torch.randn_like(rgb), draw.uniform(0.2, 0.8))
    rgb = rgb + draw.log_uniform(0.001, 0.025) * (noise + draw.uniform(0, 2) * noise[:, :1])
    luma = rgb.mean(1, keepdim=True)
    chroma = blur_images(rgb - luma, draw.log_uniform(0.2, 1.8)) * draw.uniform(0.6, 1.4)
    detail = luma - blur_images(luma, draw.uniform(0.8, 1.6))
    luma = luma + draw.uniform(-1.5, 1.2).clamp(min=0) * detail
    return (255 * (luma + chroma * draw.bernoulli(0.9))).clamp(0, 255)
