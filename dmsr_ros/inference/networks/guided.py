"""The guided network: a U-Net on cells of 4x4 pixels that assigns each pixel to one surface.

Attribute names of layers are stored in weights files, and FP16 and INT8 select layers by them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from dmsr_ros.inference.inputs import CELL_SIZE
from dmsr_ros.inference.networks.base import (
    Network,
    SurfaceHypotheses,
    Trunk,
    apply_activation,
    make_conv,
)

# Lengths are differences of log depth.
MIN_SCALE = 0.03  # added to the local range, so that noise on a wall does not look like an edge
FINE_UNIT = 0.008  # of corrections that do not grow with the step
MAX_EXTRAPOLATION = 0.4  # beyond the measured range: a thin object is mixed with its background
SNAP_FRACTION, MIN_SNAP_STEP, SNAP_TOLERANCE = 0.1, 0.3, 0.015
CONFIDENCE_BIAS = 3.0  # a logit

CELL_PIXELS = CELL_SIZE * CELL_SIZE
DEPTH_FEATURE_COUNT, WIDE_FEATURE_COUNT, AMPLITUDE_FEATURE_COUNT = CELL_PIXELS + 24 + 8, 12, 5
# Per pixel: residual, blend and near logit. Per cell: the near and the far offset.
HEAD_CHANNELS = (CELL_PIXELS, CELL_PIXELS, CELL_PIXELS, 1, 1)
# Per pixel: confidence. Per cell: the window weights of the near and of the far surface.
WIDE_HEAD_CHANNELS = (CELL_PIXELS, 2, 2)


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = make_conv(width, width)
        self.is_folded = False  # whether the kernel includes the identity shortcut

    def forward(self, x: Tensor) -> Tensor:
        return apply_activation(self.conv(x) if self.is_folded else x + self.conv(x))


class UNet(Trunk):
    def __init__(self, widths: Sequence[int], blocks: Sequence[int], stem: int) -> None:
        super().__init__()

        def make_stage(level: int, count: int) -> nn.Sequential:
            return nn.Sequential(*(ResidualBlock(widths[level]) for _ in range(count)))

        fine, middle, coarse = widths
        self.colour: nn.Module = make_conv(3 * CELL_PIXELS, fine, 1)
        if stem:
            first, second = make_conv(3, stem, 4, stride=2), make_conv(stem, fine, 4, stride=2)
            self.colour = nn.Sequential(first, nn.LeakyReLU(0.1), second)
        self.depth = make_conv(DEPTH_FEATURE_COUNT, fine, 1)
        self.fuse = make_conv(2 * fine, fine, 1)
        self.encode_fine, self.decode_fine = make_stage(0, blocks[0]), make_stage(0, blocks[4])
        self.encode_middle, self.decode_middle = make_stage(1, blocks[1]), make_stage(1, blocks[3])
        self.coarse = make_stage(2, blocks[2])
        self.down_middle = make_conv(fine, middle, stride=2)
        self.down_coarse = make_conv(middle, coarse, stride=2)
        self.up_middle, self.up_fine = make_conv(coarse, middle, 1), make_conv(middle, fine, 1)
        self.widen = make_conv(fine, 2 * fine, 1)
        self.colour_again = make_conv(fine, 2 * fine, 1)
        self.head = make_conv(2 * fine, sum(HEAD_CHANNELS), 1)
        self.head.weight.data *= 0.1

    def forward(self, depth: Tensor, colour: Tensor) -> Tensor:
        colour, depth = apply_activation(self.colour(colour)), apply_activation(self.depth(depth))
        fine = self.encode_fine(apply_activation(self.fuse(torch.cat([depth, colour], 1))))
        middle = self.encode_middle(apply_activation(self.down_middle(fine)))
        coarse = self.coarse(apply_activation(self.down_coarse(middle)))
        middle = self.decode_middle(middle + _upsample_features(self.up_middle(coarse)))
        fine = self.decode_fine(fine + _upsample_features(self.up_fine(middle)))
        return self.head(apply_activation(self.widen(fine) + self.colour_again(colour)))


def _upsample_features(features: Tensor) -> Tensor:
    return functional.interpolate(features, scale_factor=2.0)


def _limit_to_measurements(depth: Tensor, nearest: Tensor, farthest: Tensor) -> Tensor:
    """Clamp log `depth` near the measured range, and snap it to a surface at a high step."""
    step = farthest - nearest
    margin = (2 * step + FINE_UNIT).clamp(max=MAX_EXTRAPOLATION)
    depth = torch.maximum(torch.minimum(depth, farthest + margin), nearest - margin)
    # The trunk's errors grow with the step, and would become flying pixels at a high one.
    residual = depth - (nearest + (depth > nearest + step / 2).to(depth.dtype) * step)
    is_snapped = (residual.abs() < SNAP_FRACTION * (step - MIN_SNAP_STEP)).to(depth.dtype)
    return depth - is_snapped * (residual - residual.clamp(-SNAP_TOLERANCE, SNAP_TOLERANCE))


class _CellPrediction(NamedTuple):
    """Log depth is `base + blend * surface`, where `near_logit` selects `near` or `far`."""

    base: Tensor
    blend: Tensor
    near: Tensor
    far: Tensor
    near_logit: Tensor
    nearest: Tensor  # the measured depths that `near` and `far` are offsets from
    farthest: Tensor
    confidence_logit: Tensor | None


class GuidedNetwork(Network):
    """Reads only differences of log depth, so scaling the input scales the output.

    `widths` are the channels of the three levels, and `blocks` the convolutions of the five stages.
    `stem` is the width of the first colour convolution; with 0, as in files from 0.1.0, a cell
    reads only its own pixels and the output is not limited. `folded` blocks have no shortcut.
    A `wide` network reads the sensor statistics and the extremes of 5x5 and 9x9 samples, and
    returns confidence as a second channel. With `amplitude` it also reads the ToF amplitude.
    """

    to_pixels: Tensor
    to_detail: Tensor
    to_neighbours: Tensor

    def __init__(
        self,
        widths: Sequence[int] = (32, 64, 96),
        blocks: Sequence[int] = (1, 1, 3, 1, 2),
        stem: int = 0,
        folded: bool = False,
        wide: bool = False,
        amplitude: bool = False,
    ) -> None:
        super().__init__()
        self.options = {"widths": list(widths), "blocks": list(blocks), "stem": stem}
        self.inputs = ("rgb", "smooth", "cells")
        self.trunk = UNet(widths, blocks, stem)
        self.add_inputs(wide=wide, amplitude=amplitude)
        if folded:
            self.fold_shortcuts()
        # Fixed convolutions: runtimes do these faster than the equivalent reshuffling.
        pixels = torch.eye(CELL_PIXELS).view(-1, 1, CELL_SIZE, CELL_SIZE)
        detail = torch.block_diag(*[torch.eye(CELL_PIXELS) - 1 / CELL_PIXELS] * 3) / 16
        detail = detail.view(-1, 3, CELL_SIZE, CELL_SIZE)
        neighbours = (torch.eye(25) - torch.eye(25)[12])[torch.arange(25) != 12]
        self.register_buffer("to_pixels", pixels, persistent=False)
        self.register_buffer("to_detail", detail, persistent=False)
        self.register_buffer("to_neighbours", neighbours.view(-1, 1, 5, 5), persistent=False)

    def forward(self, *inputs: Tensor) -> Tensor:
        cells = self._predict_cells(*inputs)
        surface = cells.far + (cells.near_logit > 0).to(cells.far.dtype) * (cells.near - cells.far)
        depth = cells.base + cells.blend * surface
        if self.options["stem"]:
            depth = _limit_to_measurements(depth, cells.nearest, cells.farthest)
        output = functional.pixel_shuffle(depth.exp(), CELL_SIZE)
        if cells.confidence_logit is None:
            return output
        # OpenVINO spends a tenth of its time on two channels that are shuffled together.
        confidence = functional.pixel_shuffle(cells.confidence_logit.sigmoid(), CELL_SIZE)
        stacked = torch.cat([output, confidence], 2)
        return stacked.reshape(stacked.shape[0], 2, -1, stacked.shape[3])

    def predict_log_depth(self, *inputs: Tensor) -> SurfaceHypotheses:
        cells = self._predict_cells(*inputs)
        near, far = (cells.base + cells.blend * surface for surface in (cells.near, cells.far))
        parts = (near, far, cells.near_logit, cells.confidence_logit)
        return SurfaceHypotheses(
            *(functional.pixel_shuffle(part, CELL_SIZE) for part in parts if part is not None)
        )

    def add_inputs(self, *, wide: bool, amplitude: bool) -> None:
        """Add those inputs, and their outputs, with zero weights: the depth stays the same."""
        depth, head = self.trunk.depth, self.trunk.head
        assert head.bias is not None
        additions = [("wide", WIDE_FEATURE_COUNT, sum(WIDE_HEAD_CHANNELS))] * (wide or amplitude)
        additions += [("amplitude", AMPLITUDE_FEATURE_COUNT, 0)] * amplitude
        for name, inputs, outputs in additions:
            if name not in self.inputs:
                depth.weight = nn.Parameter(functional.pad(depth.weight.data, (0,) * 5 + (inputs,)))
                head.weight = nn.Parameter(functional.pad(head.weight.data, (0,) * 7 + (outputs,)))
                head.bias = nn.Parameter(functional.pad(head.bias.data, (0, outputs)))
                self.options[name], self.inputs = True, (*self.inputs, name)
        depth.in_channels, head.out_channels = depth.weight.shape[1], len(head.bias)

    def fold_shortcuts(self) -> None:
        """Move each identity shortcut into its kernel: the same function, faster to run."""
        for block in self.modules():
            if isinstance(block, ResidualBlock) and not block.is_folded:
                block.conv.weight.data[:, :, 1, 1].diagonal().add_(1)
                block.is_folded = True
        self.options["folded"] = True

    def _predict_cells(
        self, rgb: Tensor, smooth: Tensor, cells: Tensor, *optional: Tensor
    ) -> _CellPrediction:
        sample, nearest, farthest, context = cells.split([1, 1, 1, 5], 1)
        smooth = functional.conv2d(smooth, self.to_pixels, stride=CELL_SIZE)
        smooth = torch.maximum(torch.minimum(smooth, farthest), nearest)  # no bicubic ringing
        level, scale = smooth.mean(1, keepdim=True), farthest - nearest + MIN_SCALE
        padded = functional.pad(level, (2,) * 4, "replicate")
        neighbours = functional.conv2d(padded, self.to_neighbours)
        differences = torch.cat([smooth - level, neighbours, sample - level, nearest - level], 1)
        features = [(differences * (4 / scale)).clamp(-6, 6), scale.log() + 2.5, context]
        if optional:
            wide, *amplitude = optional
            nears = [nearest, *(torch.minimum(wide[:, i : i + 1], nearest) for i in (0, 2))]
            fars = [farthest, *(torch.maximum(wide[:, i : i + 1], farthest) for i in (1, 3))]
            scales = [fars[i] - nears[i] + MIN_SCALE for i in (1, 2)]
            extremes = (torch.cat([*nears, *fars], 1) - level) * (4 / scales[-1])
            features += [extremes, torch.cat(scales, 1).log() + 2.5, wide[:, 4:], *amplitude]
        colour = rgb.float().permute(0, 3, 1, 2)
        if self.options["stem"]:
            colour = colour / 64 - 2
        else:
            colour = functional.conv2d(colour, self.to_detail, stride=CELL_SIZE)

        head = self.trunk(torch.cat(features, 1), colour)
        outputs = head.split(HEAD_CHANNELS + WIDE_HEAD_CHANNELS * bool(optional), 1)
        (residual, blend, near_logit, near, far), confidence = outputs[:5], None
        if optional:
            confidence = 2 * outputs[5] + CONFIDENCE_BIAS
            nearest = self._interpolate_windows(nears, outputs[6])
            farthest = self._interpolate_windows(fars, outputs[7])

        # At a blend of 1 only fine corrections remain, so a pixel on a measured surface is exact
        # however high the step.
        free, step = 1 - (1.1 * blend.sigmoid()).clamp(max=1), scale / 8
        near = nearest + near * (FINE_UNIT + near.abs() * step)
        far = farthest + far * (FINE_UNIT + far.abs() * step)
        base = free * (smooth + residual * step) + residual * FINE_UNIT / 2
        return _CellPrediction(base, 1 - free, near, far, near_logit, nearest, farthest, confidence)

    def _interpolate_windows(self, extremes: list[Tensor], logits: Tensor) -> Tensor:
        """Blend the `extremes` of the 3x3, 5x5 and 9x9 windows by two weights from 0 to 1."""
        weights = logits.clamp(0, 1)
        if self.training:  # a saturated weight must still receive a gradient
            weights = weights + 0.05 * (logits - logits.detach())
        small, medium, large = extremes
        return small + weights[:, :1] * (medium - small) + weights[:, 1:] * (large - medium)
