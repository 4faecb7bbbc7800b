"""Training batches: real or rendered crops, measured by simulated sensors.

Rendering and the sensor models run on the training device. The network's inputs are then built on
the host, by the code that builds them at inference.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dmsr_ros.geometry.depth_frame import DepthFrame
from dmsr_ros.geometry.sensor_statistics import SensorStatistics, measure_sensor_statistics
from dmsr_ros.inference.inputs import build_network_inputs
from dmsr_ros.pipeline.registration import convert_amplitude_to_rgb
from dmsr_ros.simulation import sensors
from dmsr_ros.simulation.scenes import generate_scenes, sample_log_uniform
from dmsr_ros.simulation.sensors import ParameterSampler, dilate_images, erode_images
from dmsr_ros.training.frames import FrameSet
from dmsr_ros.training.recipes import Recipe

Batch = dict[str, Tensor]
GROUP_SIZE = 4  # crops of one sensor. Together they give statistics about as stable as a frame's
COLOUR_MARGIN = 24  # pixels that the colour camera of a rig sees around the crop
CENTRED_DEPTH = 0.75  # at which the two views of a rig coincide
PIXEL_WEIGHT, THIN_OBJECT_WEIGHT = 2, 3  # in the loss. A thin object is up to two samples wide


class Domain(IntEnum):
    """The kind of a crop, which selects the weights of the loss."""

    SOFT = 0  # real ground truth whose edges are ramps
    PLAIN = 1  # sharp ground truth, measured in the colour camera's view
    PROCESSED = 2  # the same through smoothing firmware
    RIG = 3  # two cameras apart


class _Crops(NamedTuple):
    truth: Tensor  # depth at the output's pixels, 0 where unknown
    depth: Tensor  # at the depth sensor's rays, and their return strength
    strength: Tensor
    rgb: Tensor  # 0 to 255, with `COLOUR_MARGIN` if there is parallax
    parallax: Tensor | None = None  # (crops, 2, 1, 1): pixels times depth


class BatchGenerator:
    """Generates batches with the network inputs `names`, and the targets.

    Those are `truth` (log depth), `weight` (uint8 per pixel, 0 where unknown) and `domain`.
    """

    def __init__(
        self,
        frames: FrameSet,
        renderer: sensors.SceneRenderer,
        recipe: Recipe,
        names: tuple[str, ...],
    ) -> None:
        self._frames, self._renderer, self._recipe, self._names = frames, renderer, recipe, names
        self.device = torch.device(renderer.device)

    def generate_batch(self, count: int, seed: list[int]) -> Batch:
        """Return `count` crops of one domain and ratio. `count` is even. Reseeds torch."""
        rng, recipe = np.random.default_rng(seed), self._recipe
        torch.manual_seed(rng.integers(1 << 62))
        draw = ParameterSampler(count, self.device, np.gcd(count, GROUP_SIZE))
        domain, is_rendered = self._sample_domain(rng)
        size = self._sample_size(rng, domain)
        if is_rendered:
            crops = self._render_crops(rng, draw, size, is_rig=domain == Domain.RIG)
        else:
            crops = self._cut_crops(rng, draw, domain)
        if recipe.protocol == "bicubic":
            measurement = sensors.simulate_ideal_sensor(crops.depth, crops.strength, size, draw)
            filtered, guide = measurement.depth, crops.rgb
        else:
            simulate = _SENSORS[rng.choice(len(_SENSORS), p=_SENSOR_PROBABILITIES[domain])]
            measurement = simulate(crops.depth, crops.strength, size, draw)
            measurement = sensors.add_depth_faults(measurement, draw)
            filtered = measurement.depth
            if domain == Domain.RIG or rng.random() < 0.25:
                filtered = sensors.average_over_time(measurement, draw)
            guide = _register_guide(crops, filtered, draw, domain)
        batch = self._build_inputs(measurement, filtered, guide, rng)
        batch["truth"] = crops.truth.clamp(min=1e-4).log()
        batch["weight"] = _get_pixel_weights(crops.truth, filtered, domain)
        return batch | {"domain": torch.full((count, 1, 1, 1), int(domain), device=self.device)}

    def _sample_domain(self, rng: np.random.Generator) -> tuple[Domain, bool]:
        """Return a domain, and whether its crops are rendered."""
        recipe, kind = self._recipe, rng.random()
        if kind < recipe.rooms:
            return Domain.RIG, True
        if kind < recipe.rooms + recipe.processed:  # only sharp truth says where an edge belongs
            return Domain.PROCESSED, rng.random() < 1.6 * recipe.rendered
        is_rendered = rng.random() < recipe.rendered
        is_sharp = is_rendered or rng.random() < self._frames.get_sharp_fraction()
        return Domain.PLAIN if is_sharp else Domain.SOFT, is_rendered

    def _sample_size(self, rng: np.random.Generator, domain: Domain) -> sensors.Size:
        if domain == Domain.RIG:  # the pipeline upsamples a rig by a whole factor
            ratios = [rng.choice([1, 2, 3, 4], p=[0.04, 0.22, 0.18, 0.56])] * 2
        elif domain == Domain.PROCESSED:
            ratios = [rng.choice([4, 4, sample_log_uniform(rng, 2, 8)])] * 2
        elif rng.random() < 0.7:
            ratios = [rng.choice([2, 4, 8], p=[0.1, 0.65, 0.25])] * 2
        else:
            ratio, stretch = sample_log_uniform(rng, (1, 0.6), (rng.choice([2.5, 7, 16]), 1.6))
            ratios = [ratio, np.clip(ratio * stretch, 1, 16) if rng.random() < 0.2 else ratio]
        rows, columns = (round(self._recipe.crop / (self._recipe.ratio or r)) for r in ratios)
        return rows, columns

    def _render_crops(
        self, rng: np.random.Generator, draw: ParameterSampler, size: sensors.Size, *, is_rig: bool
    ) -> _Crops:
        count, side, render = draw.batch_size, self._recipe.crop, self._renderer.render
        room_fraction, clutter = (0.7, 0.7) if is_rig else (0.2, 1)
        scenes = generate_scenes(rng, count, side, 0, room_fraction, clutter)
        rays = render(scenes)
        truth = rays[:, :1]
        if is_rig or rng.random() < 0.5:  # a sample integrates over more than the output's pixels
            rays = render(scenes.resize_view(side * 3 // 2 if size[1] * 3 <= side else 2 * side))
        angle = rng.integers(4, size=count) * np.pi / 2 + rng.normal(0, 0.1, count)
        length = sample_log_uniform(rng, 1.5, 18, count) * is_rig
        parallax = np.stack([np.cos(angle), np.sin(angle)], 1) * length[:, None]
        # The shift keeps the scene inside the colour view, and `_register_guide` repeats it.
        view = scenes.move_view(parallax, -parallax / CENTRED_DEPTH)
        view = view.resize_view(side + 2 * COLOUR_MARGIN, COLOUR_MARGIN) if is_rig else view
        rgb = sensors.simulate_colour_camera(render(view, is_colour=True), draw)
        on_device = torch.from_numpy(parallax).to(truth)[..., None, None] if is_rig else None
        return _Crops(truth, rays[:, :1], rays[:, 1:2], rgb, on_device)

    def _cut_crops(
        self, rng: np.random.Generator, draw: ParameterSampler, domain: Domain
    ) -> _Crops:
        frames = self._frames.sample_frames(rng, draw.batch_size, domain != Domain.SOFT)
        crops = zip(*(self._frames.crop_frame(frame, rng) for frame in frames), strict=True)
        depth, known, rgb = (torch.from_numpy(np.stack(x)).to(self.device).float() for x in crops)
        depth, rgb = depth[:, None], rgb.permute(0, 3, 1, 2)
        reflectance = (rgb.mean(1, keepdim=True) + 30) / 160
        if self._recipe.protocol == "tof":
            radiance = (rgb[:, rng.permutation(3).tolist()] / 255).square()
            is_augmented = draw.bernoulli(0.25 if domain == Domain.SOFT else 0.6)
            rgb = torch.where(is_augmented, sensors.simulate_colour_camera(radiance, draw), rgb)
        return _Crops(depth * known[:, None], depth, reflectance / depth.square(), rgb)

    def _build_inputs(
        self,
        measurement: sensors.Measurement,
        filtered: Tensor,
        guide: Tensor,
        rng: np.random.Generator,
    ) -> Batch:
        planes = torch.cat([measurement.depth, filtered, measurement.amplitude], 1).cpu().numpy()
        guides = guide.round().byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()
        rows, group_size = [], np.gcd(len(planes), GROUP_SIZE)
        for group in np.arange(len(planes)).reshape(-1, group_size):
            has_amplitude = planes[group[0], 2].any()
            if has_amplitude and not guides[group].any() and rng.random() < 0.8:
                size = guides.shape[1:3]
                guides[group] = [convert_amplitude_to_rgb(planes[i, 2], size) for i in group]
            each = [measure_sensor_statistics(DepthFrame(planes[i, 0]), guides[i]) for i in group]
            statistics = SensorStatistics(*np.mean(each, 0).tolist())
            for i in group:
                frame = DepthFrame(planes[i, 1], amplitude=planes[i, 2] if has_amplitude else None)
                rows += [build_network_inputs(frame, guides[i], self._names, statistics=statistics)]
        arrays = {name: np.concatenate([row[name] for row in rows]) for name in self._names}
        return {name: torch.from_numpy(array).to(self.device) for name, array in arrays.items()}


_SENSORS = (
    sensors.simulate_phase_sensor,
    sensors.simulate_linear_sensor,
    sensors.simulate_ideal_sensor,
    sensors.simulate_smoothing_sensor,
)
_SENSOR_PROBABILITIES = {
    # Noiseless ramps would look like smoothing firmware, whose ramps must become steps.
    Domain.SOFT: (0, 1, 0, 0),
    Domain.PLAIN: (0.2, 0.7, 0.1, 0),
    Domain.PROCESSED: (0, 0, 0, 1),
    Domain.RIG: (0.82, 0.11, 0, 0.07),
}


def _register_guide(crops: _Crops, depth: Tensor, draw: ParameterSampler, domain: Domain) -> Tensor:
    """Look colour up as `pipeline.registration` does, with a calibration error. Some is blank."""
    side, columns = crops.truth.shape[3], depth.shape[3]
    level, is_rig = draw.uniform(), crops.parallax is not None
    error = torch.where(level < 0.86, 0.17, torch.where(level < 0.97, 0.4, 1.5))  # in samples
    error = torch.where(level < (0.58 if is_rig else 0.86), 0.06 * is_rig, error)
    direction = torch.cat([draw.uniform(-1.7, 1.7), draw.uniform(-1.7, 1.7)], 1)
    shift = direction * error * min(side / columns, 4) * (domain != Domain.SOFT)
    is_visible = draw.uniform() > (0.01 if domain == Domain.SOFT else 0.09)
    if crops.parallax is not None:
        inverse = torch.where(depth > 0, 1 / depth, 0)
        nearest = dilate_images(inverse)
        nearest = torch.where(nearest > 0, nearest, dilate_images(nearest, 7).clamp(min=0.5))
        parallax = crops.parallax * (nearest * draw.uniform(0.98, 1.02) - 1 / CENTRED_DEPTH)
        margin = COLOUR_MARGIN * columns // side + 1
        indices = _get_pixel_grid(columns, depth.device) + 0.5 + margin
        x, y = (indices + parallax * columns / side).long().split(1, 1)
        width = columns + 2 * margin
        is_inside = (x.minimum(y) > 0) & (x.maximum(y) < width - 1)
        cells = ((y * width + x) * is_inside).flatten(1)
        # A z-buffer of the samples on the nearest surface around them, flying samples included.
        is_flying = inverse > 1.025 * erode_images(torch.where(depth > 0, inverse, nearest))
        solid = nearest * ((inverse > 0.9 * nearest) | is_flying) * is_inside
        buffer = depth.new_zeros(len(depth), width * width)
        buffer.scatter_reduce_(1, cells, solid.flatten(1), "amax")
        front = dilate_images(buffer.view(-1, 1, width, width)).flatten(1).gather(1, cells)
        is_visible = is_visible & is_inside & (0.9 * front.view_as(depth) <= nearest)
        shift = shift + parallax + COLOUR_MARGIN
    shift, mask = _resize_nearest(shift, side), _resize_nearest(is_visible.float(), side)
    positions = _get_pixel_grid(side, depth.device) + shift
    grid = ((2 * positions + 1) / crops.rgb.shape[3] - 1).movedim(1, 3)
    return functional.grid_sample(crops.rgb, grid, "bilinear", "border", False) * mask


def _get_pixel_grid(side: int, device: torch.device) -> Tensor:
    """Return the column and the row of each pixel."""
    return torch.stack(torch.meshgrid(*[torch.arange(side, device=device)] * 2, indexing="xy"))


def _resize_nearest(images: Tensor, side: int) -> Tensor:
    return functional.interpolate(images, (side, side), mode="nearest-exact")


def _get_pixel_weights(truth: Tensor, depth: Tensor, domain: Domain) -> Tensor:
    # Deep inside a hole there is nothing to learn, and nothing is published.
    weights = ((truth > 0) & (_resize_nearest(dilate_images(depth), truth.shape[3]) > 0)).byte()
    if domain == Domain.RIG:
        kernel_size = 2 * round(truth.shape[3] / depth.shape[3]) + 1
        closed = erode_images(dilate_images(truth, kernel_size), kernel_size)
        return weights * torch.where(closed > 1.08 * truth, THIN_OBJECT_WEIGHT, PIXEL_WEIGHT).byte()
    return weights * PIXEL_WEIGHT
