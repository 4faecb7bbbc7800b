"""Training sequences for the obstacle network: rendered frames, their edge samples and labels.

Samples are selected and encoded on the host, by the code that does so at inference.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dmsr_ros.geometry.depth_frame import SURFACE_TOLERANCE, DepthFrame
from dmsr_ros.pipeline.point_classification import (
    FEATURE_COUNT,
    MAX_CORRECTION,
    MIN_CORRECTION,
    compute_features,
)
from dmsr_ros.pipeline.point_selection import select_samples
from dmsr_ros.simulation import renderer as table
from dmsr_ros.simulation import sensors
from dmsr_ros.simulation.scenes import (
    FLOOR_INDEX,
    SLAB_HALF_SIZE,
    Scenes,
    generate_scenes,
    sample_log_uniform,
)
from dmsr_ros.training.data import Batch

SIDE, RAYS_PER_SAMPLE = 96, 5  # of a frame, in samples; along one side of a sample
SEQUENCE_LENGTH, POINT_COUNT = 2, 1280  # frames; edge samples of a frame
CORRECTION_COUNT, DISTANCE_UNIT = 64, 0.0004  # of the table of true distances along each ray
MIN_OBSTACLE_HEIGHT = 0.012  # above the floor, relative to depth
MIN_NARROW_COVERAGE = 0.14  # of a sample's rays, for a narrow object to be its target
_SENSORS = (
    sensors.simulate_phase_sensor,
    sensors.simulate_linear_sensor,
    sensors.simulate_unmixed_sensor,
    sensors.simulate_smoothing_sensor,
)
_SENSOR_PROBABILITIES = (0.8, 0.09, 0.07, 0.04)


class SequenceGenerator:
    """Generates batches of (sequences, `SEQUENCE_LENGTH`, `POINT_COUNT`, ...) tensors.

    | `features`, `indices`, `mask` | The network's input. `mask` is False for padding          |
    | `next_indices`, `has_moved`   | Each point's sample in the next frame; whether that moved |
    | `measured`, `target`          | Log depth as measured, and of the surface to publish      |
    | `is_narrow`, `is_novel`       | See `Classification`. The second: of target and measured  |
    | `distances`                   | To any obstacle at each correction, in `DISTANCE_UNIT`    |
    | `floor`                       | Height over depth is `floor[0] / depth + floor[1]`        |
    """

    def __init__(self, renderer: sensors.SceneRenderer) -> None:
        self._renderer, self.device = renderer, torch.device(renderer.device)

    def generate_batch(self, count: int, seed: list[int]) -> Batch:
        """Return `count` sequences of one kind of sensor. Reseeds torch."""
        rng = np.random.default_rng(seed)
        torch.manual_seed(rng.integers(1 << 62))
        scenes, flow = _generate_sequences(rng, count)
        rays = self._renderer.render(scenes.resize_view(SIDE * RAYS_PER_SAMPLE))
        draw = sensors.ParameterSampler(len(rays), self.device, SEQUENCE_LENGTH)
        simulate = _SENSORS[rng.choice(len(_SENSORS), p=_SENSOR_PROBABILITIES)]
        measurement = simulate(rays[:, :1], rays[:, 1:2], (SIDE, SIDE), draw)
        measurement = sensors.add_depth_faults(measurement, draw)
        depth = sensors.average_over_time(measurement, draw).nan_to_num(0, 0, 0)
        depth = depth * (depth > 1e-3) * (depth < 1e3)
        batch = _encode_frames(torch.cat([depth, measurement.amplitude], 1), scenes, rng)
        batch |= self._label_points(batch, depth, rays[:, :1], scenes)
        del batch["is_smooth"]
        motion = depth.new_tensor(flow)[:, None]
        steps = (motion[..., :2] / batch["measured"].exp()[..., None] + motion[..., 2:]).round()
        u = (batch["indices"] % SIDE + steps[..., 0].long()).clamp(0, SIDE - 1)
        v = (batch["indices"] // SIDE + steps[..., 1].long()).clamp(0, SIDE - 1)
        batch |= {"next_indices": v * SIDE + u, "has_moved": motion.any(2)}
        return {name: x.unflatten(0, (count, SEQUENCE_LENGTH)) for name, x in batch.items()}

    def _label_points(self, batch: Batch, depth: Tensor, truth: Tensor, scenes: Scenes) -> Batch:
        indices, cameras = batch["indices"], depth.new_tensor(scenes.cameras)[:, None]
        every = torch.arange(SIDE * SIDE, device=self.device)
        pixels = torch.stack([every % SIDE, every // SIDE], 1)
        rays = cameras[..., table.OFFSET :][..., :2] + cameras[..., table.PITCH, None] * pixels
        rays, up = functional.pad(rays, (0, 1), value=1), cameras[..., table.UP :][..., :3]
        floors = scenes.primitives[scenes.cameras[:, table.FIRST].astype(int) + FLOOR_INDEX]
        centres = depth.new_tensor(floors)[:, None, table.CENTRE :][..., :3]
        offsets = cameras[..., table.ORIGIN :][..., :3] - centres
        camera_height, slopes = (offsets * up).sum(2) - SLAB_HALF_SIZE[2], (rays * up).sum(2)

        z = depth.flatten(1).gather(1, indices) * batch["mask"]
        points = rays.take_along_dim(indices[..., None], 1) * z[..., None]
        corrections = torch.linspace(MIN_CORRECTION, MAX_CORRECTION, CORRECTION_COUNT).to(depth)
        distances = self._renderer.measure_distances(scenes, points, corrections.exp())
        measured = z.clamp(min=1e-3).log()
        target, is_narrow = _find_targets(truth, indices, measured)

        heights = (camera_height / depth.flatten(1) + slopes).view_as(depth)
        is_covering = batch["is_smooth"] & (heights > MIN_OBSTACLE_HEIGHT)
        covering = gather_windows(depth * is_covering, indices, 5)
        steps = torch.arange(-5, 6, device=self.device).square()
        lateral = (steps[:, None] + steps).flatten() * cameras[..., table.PITCH, None].square()
        candidates = torch.stack([target, measured], 2).exp()[..., None]
        squares = lateral[:, :, None] + (covering[:, :, None] / candidates - 1).square()
        return {
            "measured": measured,
            "target": target,
            "is_narrow": is_narrow,
            "is_novel": (squares < (0.8 * SURFACE_TOLERANCE) ** 2).sum(3) < 2,
            "distances": (distances / DISTANCE_UNIT).round().byte(),
            "floor": torch.stack([camera_height.expand_as(z), slopes.gather(1, indices)], 2),
        }


def gather_windows(images: Tensor, indices: Tensor, radius: int) -> Tensor:
    """Return (frames, points, window area) around the flat `indices`, padded with zeros."""
    width, steps = SIDE + 2 * radius, torch.arange(2 * radius + 1, device=images.device)
    corners = indices // SIDE * width + indices % SIDE
    flat = corners[..., None] + (steps[:, None] * width + steps).flatten()
    padded = functional.pad(images.view(-1, SIDE, SIDE), (radius,) * 4).flatten(1)
    return padded.gather(1, flat.flatten(1)).view(flat.shape)


def _generate_sequences(rng: np.random.Generator, count: int) -> tuple[Scenes, np.ndarray]:
    """Return the frames, and each one's parallax and shift to the next, in samples."""
    pixel_count = int(SIDE * rng.uniform(2.5, 4))
    pole_fraction, clutter = rng.uniform(0, 0.35), rng.uniform(0.12, 0.4)
    scenes = generate_scenes(rng, count, pixel_count, pole_fraction, 0.65, clutter)
    scenes.primitives[scenes.cameras[:, table.FIRST].astype(int) + FLOOR_INDEX, table.BUMP] = 0
    flow = rng.uniform(-1, 1, (count, 4)) * (0.6, 0.1, 1.5, 0.4) * (rng.random((count, 1)) < 0.6)
    scenes = scenes.resize_view(SIDE).make_sequences(flow[:, :2], flow[:, 2:], SEQUENCE_LENGTH)
    return scenes, flow.repeat(SEQUENCE_LENGTH, 0)


def _encode_frames(images: Tensor, scenes: Scenes, rng: np.random.Generator) -> Batch:
    """`images` are depth and amplitude. The point limit varies, as it does with a sensor's size."""
    count = len(images)
    features = torch.zeros(count, POINT_COUNT, FEATURE_COUNT, pin_memory=images.is_cuda)
    indices, mask = np.zeros((count, POINT_COUNT), np.int64), np.zeros((count, POINT_COUNT), bool)
    is_smooth = np.zeros((count, 1, SIDE, SIDE), bool)
    for i, (depth, amplitude) in enumerate(images.cpu().numpy()):
        if i % SEQUENCE_LENGTH == 0:
            fraction = rng.choice([2, sample_log_uniform(rng, 0.05, 0.5), rng.uniform(0.25, 0.6)])
            position = rng.random()
        frame = DepthFrame(depth, amplitude=amplitude)
        smooth, edges = select_samples(frame, int(fraction * depth.size))
        start = int(position * max(len(edges) - POINT_COUNT, 0))
        by_column = edges[np.argsort(edges % SIDE, kind="stable")]
        edges = np.sort(by_column[start : start + POINT_COUNT])  # upright objects stay whole
        features.numpy()[i, : len(edges)] = compute_features(frame, edges, scenes.focal[i])
        indices[i, : len(edges)], mask[i, : len(edges)] = edges, True
        is_smooth[i].put(smooth, True)
    arrays = {"indices": indices, "mask": mask, "is_smooth": is_smooth}
    batch = {name: torch.from_numpy(array).to(images.device) for name, array in arrays.items()}
    return batch | {"features": features.to(images.device).half()}


def _find_targets(truth: Tensor, indices: Tensor, measured: Tensor) -> tuple[Tensor, Tensor]:
    """Return each sample's log depth to publish, and whether that is of a narrow object.

    It is that of a narrow object in the sample, or else of the surface closest to `measured`.
    """
    rays = functional.pixel_unshuffle(torch.where(truth > 0, truth, 50), RAYS_PER_SAMPLE)
    centres = rays[:, RAYS_PER_SAMPLE**2 // 2, None]
    closing = sensors.erode_images(sensors.dilate_images(centres), 5)  # wider, for steep floors
    rays, closing = (
        x.flatten(2).take_along_dim(indices[:, None], 2).log() for x in (rays, closing)
    )
    is_narrow = rays + SURFACE_TOLERANCE < closing
    is_narrow &= rays < rays.where(is_narrow, 9).amin(1, keepdim=True) + SURFACE_TOLERANCE
    narrow_depth = (rays * is_narrow).sum(1) / is_narrow.sum(1).clamp(min=1)
    closest = rays.gather(1, (rays - measured[:, None]).abs().argmin(1, keepdim=True))
    is_same = (rays - closest).abs() < 2 * SURFACE_TOLERANCE
    has_narrow = is_narrow.float().mean(1) > MIN_NARROW_COVERAGE
    return narrow_depth.where(has_narrow, (rays * is_same).sum(1) / is_same.sum(1)), has_narrow
