"""The network of `pipeline.point_classification` in torch, and its loss."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from dmsr_ros.geometry.depth_frame import SURFACE_TOLERANCE
from dmsr_ros.pipeline import point_classification as runtime
from dmsr_ros.pipeline.point_classification import (
    MAX_CORRECTION,
    MIN_CORRECTION,
    compress_difference,
    expand_correction,
)
from dmsr_ros.training.data import Batch
from dmsr_ros.training.obstacle_data import (
    CORRECTION_COUNT,
    DISTANCE_UNIT,
    MIN_OBSTACLE_HEIGHT,
    SEQUENCE_LENGTH,
    SIDE,
    gather_windows,
)
from dmsr_ros.utils.mlp import LANE_COUNT

POINT_LAYERS = {"encoder": (runtime.FEATURE_COUNT, 64), "embedding": (64, 32), "mixer": (96, 64)}
POINT_LAYERS |= {"decoder": (64, 48), "estimate_head": (48, 4)}
POINT_LAYERS |= {"refiner": (55, 32), "output_head": (32, 8)}
CELL_LAYERS = {"down0": (32, 32), "down1": (32, 48), "down2": (48, 64), "down3": (64, 64)}
CELL_LAYERS |= {"up3": (64, 64), "up2": (64, 48), "up1": (48, 32), "up0": (32, 32)}
POOLED_COUNT = 448  # of a frame's points at most, the most uncertain ones
LOSS_WEIGHTS = {"range": 1, "sigma": 0.2, "confidence": 8, "measured confidence": 6}
LOSS_WEIGHTS |= {"novelty": 1, "measured novelty": 2.5, "narrowness": 1}
MEASURED_TOLERANCE = 0.013  # of depth: a measured point is novel only if it is this accurate


class Prediction(NamedTuple):
    """Each is (sequences, frames, points)."""

    estimate: Tensor  # log depth before pooling
    log_sigma: Tensor
    final: Tensor
    logits: Tensor  # with a last axis for the five probabilities of `Classification`


class ObstacleNetwork(nn.ModuleDict):
    """`classify_points` on sequences. Cells are dense images, whose empty cells are masked."""

    def __init__(self) -> None:
        super().__init__({name: nn.Linear(*sizes) for name, sizes in POINT_LAYERS.items()})
        self.update({name: nn.Conv2d(*sizes, 3, padding=1) for name, sizes in CELL_LAYERS.items()})

    def forward(self, batch: Batch) -> Prediction:
        features, indices, mask = batch["features"], batch["indices"], batch["mask"]
        with torch.autocast(features.device.type, torch.bfloat16, features.is_cuda):
            local = self["encoder"](features if features.is_cuda else features.float()).relu()
            embedded = self["embedding"](local).relu()
            context = self._compute_context(*(x.flatten(0, 1) for x in (embedded, indices, mask)))
            hidden = self["mixer"](torch.cat([local, context.view_as(embedded)], 3)).relu()
            hidden = self["decoder"](hidden).relu()
        hidden = hidden.float()
        correction, log_sigma, log_weight, log_bandwidth = self["estimate_head"](hidden).unbind(3)
        estimate = batch["measured"] + expand_correction(correction)

        sigmas, selected = log_sigma.detach().where(mask, -99).topk(POOLED_COUNT)
        sharpness = 30 * (-log_bandwidth.clamp(-3, 3)).exp()
        query = [x.gather(2, selected) for x in (indices, estimate.detach(), sharpness)]
        query += [selected, sigmas > runtime.MIN_POOLED_LOG_SIGMA]
        own = indices, estimate.detach(), log_weight.clamp(-12, 6).exp(), mask
        flat = [x.flatten(0, 1) for x in (*own, *query)]
        spatial = _pool_evidence(runtime.RADIUS, *flat).unflatten(0, mask.shape[:2])
        temporal, finals, logits = torch.zeros_like(spatial[:, 0]), [], []
        for t in range(SEQUENCE_LENGTH):
            flags = temporal[..., 3:] * batch["has_moved"][:, t, None]
            inputs = torch.cat([hidden[:, t], spatial[:, t, :, 1:], temporal[..., 1:], flags], 2)
            outputs = self["output_head"](self["refiner"](inputs).relu())
            shifts = torch.stack([spatial[:, t, :, 0], temporal[..., 0]], 2)
            shift = (outputs[..., 1:3].sigmoid() * shifts).sum(2)
            finals.append(estimate[:, t] + shift + expand_correction(outputs[..., 0]))
            logits.append(outputs[..., 3:])
            if t + 1 < SEQUENCE_LENGTH:
                history = finals[t].detach(), outputs[..., 3].detach().sigmoid(), mask[:, t]
                arguments = batch["next_indices"][:, t], *history, *(x[:, t + 1] for x in query)
                temporal = _pool_evidence(runtime.HISTORY_RADIUS, *arguments)
        return Prediction(estimate, log_sigma, torch.stack(finals, 1), torch.stack(logits, 1))

    def _compute_context(self, features: Tensor, indices: Tensor, mask: Tensor) -> Tensor:
        stride, side = runtime.CELL_STRIDES[0], SIDE // runtime.CELL_STRIDES[0]
        cells = (indices // SIDE // stride * side + indices % SIDE // stride)[..., None]
        # Padding is spread over the cells, because atomic operations on one cell are slow.
        spread = torch.arange(mask.shape[1], device=mask.device)[:, None] % (side * side)
        cells = cells.where(mask[..., None], spread)
        features = functional.pad(features, (1, 0), value=1).float() * mask[..., None]
        grid = features.new_zeros(len(mask), side * side, features.shape[2])
        grid = grid.scatter_reduce(1, cells.expand_as(features), features, "amax")
        grid = grid.unflatten(1, (side, side)).movedim(3, 1)
        levels, occupied, grid = [], grid[:, :1].detach(), grid[:, 1:]
        for level in range(len(runtime.CELL_STRIDES)):
            if level:
                grid, occupied = functional.max_pool2d(grid, 2), functional.max_pool2d(occupied, 2)
            grid = self[f"down{level}"](grid).relu() * occupied
            levels.append((grid, occupied))
        for level, (skip, occupied) in reversed(list(enumerate(levels))):
            if level < len(levels) - 1:
                skip = skip + functional.interpolate(grid, scale_factor=2.0) * occupied
            grid = self[f"up{level}"](skip).relu() * occupied
        return grid.flatten(2).mT.gather(1, cells.expand(-1, -1, grid.shape[1]))

    def export_layers(self) -> dict[str, np.ndarray]:
        """Return the weights in the layout of `apply_layer`."""
        layers = {}
        for name, layer in self.items():
            state = layer.state_dict()
            matrix = torch.vstack([state["weight"].movedim(1, -1).flatten(1).T, state["bias"]])
            layers[name] = functional.pad(matrix, (0, -matrix.shape[1] % LANE_COUNT)).cpu().numpy()
        return layers

    def import_layers(self, layers: dict[str, np.ndarray]) -> None:
        """The inverse of `export_layers`."""
        for name, layer in self.items():
            state = layer.state_dict()
            matrix = torch.from_numpy(layers[name][:, : len(state["bias"])])
            weight = state["weight"].movedim(1, -1)
            weight.copy_(matrix[:-1].T.reshape(weight.shape))
            state["bias"].copy_(matrix[-1])


def _pool_evidence(radius: int, *arguments: Tensor) -> Tensor:
    """Return (frames, points, 4): the mean shift and its features, or 0 for unpooled points."""
    indices, log_depth, weight, mask, centres, estimate, sharpness, selected, is_pooled = arguments
    image, indices = weight.new_zeros(len(mask), SIDE * SIDE + 1), indices.where(mask, SIDE * SIDE)
    others, weights = (
        gather_windows(image.scatter(1, indices, values)[:, :-1].contiguous(), centres, radius)
        for values in (log_depth, weight)
    )
    differences = others - estimate[..., None]
    weights = weights * runtime.compute_affinity(differences, sharpness[..., None])
    total, weighted = weights.sum(2) + 0.01, weights * differences
    shift, variance = weighted.sum(2) / total, (weighted * differences).sum(2) / total
    features = [compress_difference(shift, 0.03), compress_difference(variance, 0.001)]
    pooled = torch.stack([shift, *features, (100 * total).log() / 6], 2) * is_pooled[..., None]
    return pooled.new_zeros(*mask.shape, 4).scatter(
        1, selected[..., None].expand_as(pooled), pooled
    )


def label_points(batch: Batch, log_depth: Tensor, tolerance: float) -> tuple[Tensor, Tensor]:
    """Return soft labels of the points at `log_depth`: on a surface, and on an obstacle.

    `tolerance` is the second's distance, relative to depth.
    """
    correction = (log_depth - batch["measured"]).clamp(MIN_CORRECTION, MAX_CORRECTION)
    position = (correction - MIN_CORRECTION) / (MAX_CORRECTION - MIN_CORRECTION)
    position = position[..., None] * (CORRECTION_COUNT - 1.001)
    low, high = (batch["distances"].gather(3, position.long() + i).float() for i in range(2))
    distance = DISTANCE_UNIT * low.lerp(high, position.frac())[..., 0]
    height = (
        batch["floor"][..., 0] / (batch["measured"] + correction).exp() + batch["floor"][..., 1]
    )
    is_near = ((SURFACE_TOLERANCE - distance) / 0.0015).sigmoid()
    is_raised = ((height - MIN_OBSTACLE_HEIGHT) / 0.0007).sigmoid()
    is_floor = (1 - is_raised) * ((height + SURFACE_TOLERANCE) / 0.0015).sigmoid()
    return is_near.maximum(is_floor), ((tolerance - distance) / 0.0015).sigmoid() * is_raised


def compute_losses(prediction: Prediction, batch: Batch) -> Tensor:
    """Return the terms of `LOSS_WEIGHTS`, each weighted and averaged over the points."""
    estimate, log_sigma, final, logits = prediction
    measured, is_narrow = batch["measured"], batch["is_narrow"].float()
    target = batch["target"].clamp(measured + MIN_CORRECTION, measured + MAX_CORRECTION)
    errors = torch.stack([estimate, final]) - target
    cauchy = ((errors / 0.015).square().log1p() + 3 * errors.abs()).mean(0)
    sigma = (log_sigma - (100 * errors[0].detach().abs()).clamp(0.1, 30).log()).abs()
    corrected_labels = label_points(batch, final.detach(), SURFACE_TOLERANCE)
    pairs = zip(corrected_labels, label_points(batch, measured, MEASURED_TOLERANCE), strict=True)
    is_surface, is_obstacle = (torch.stack(pair, 3) for pair in pairs)
    labels = torch.cat([is_surface, is_obstacle * batch["is_novel"], is_narrow[..., None]], 3)
    entropies = functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")
    terms = cauchy * (0.3 + 2.5 * is_narrow), sigma, *entropies.unbind(3)
    losses = torch.stack([*map(torch.mul, terms, LOSS_WEIGHTS.values())])
    weights = batch["mask"] / (
        batch["mask"].sum(2, keepdim=True) + 300
    )  # clutter must not dominate
    return (losses * weights).sum((1, 2, 3)) / weights.sum().clamp(min=1e-3)
