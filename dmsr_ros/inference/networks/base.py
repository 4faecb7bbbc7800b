"""Base classes and layers that all networks share."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class SurfaceHypotheses(NamedTuple):
    """Each pixel's log depth on the near and on the far surface. All are (batch, 1, h, w)."""

    near: Tensor
    far: Tensor
    near_logit: Tensor  # positive selects `near`
    confidence_logit: Tensor | None = None  # that the selected depth is within 3%


class Network(nn.Module):
    """Maps the tensors of `build_network_inputs`, in the order of `inputs`, to depth in metres."""

    inputs: tuple[str, ...]
    options: dict[str, Any]  # the constructor's arguments, stored with the weights

    def predict_log_depth(self, *inputs: Tensor) -> Tensor | SurfaceHypotheses:
        """Return what the loss is computed on: log depth, or its two hypotheses."""
        raise NotImplementedError


class Trunk(nn.Module):
    """The layers that see only normalized values, and so tolerate reduced precision.

    They run in their weights' dtype, or in bfloat16 while training if `trains_in_bfloat16` is set.
    Everything outside a trunk handles absolute depth and needs float32.
    """

    trains_in_bfloat16 = False

    def __call__(self, *inputs: Tensor) -> Tensor:
        is_bfloat16 = self.training and self.trains_in_bfloat16
        dtype = torch.bfloat16 if is_bfloat16 else next(self.parameters()).dtype
        if dtype == torch.float32 and not self.training:
            return super().__call__(*inputs)
        with torch.autocast(inputs[0].device.type, dtype, dtype != torch.float32):
            packed = (x.to(dtype, memory_format=torch.channels_last) for x in inputs)
            output = super().__call__(*packed)
        return output.to(torch.float32, memory_format=torch.contiguous_format)


def make_conv(inputs: int, outputs: int, kernel_size: int = 3, *, stride: int = 1) -> nn.Conv2d:
    """Return a padded convolution. An even `kernel_size` with stride 2 keeps the grid centred."""
    return nn.Conv2d(inputs, outputs, kernel_size, stride, (kernel_size - 1) // 2)


def apply_activation(features: Tensor) -> Tensor:
    return nn.functional.leaky_relu(features, 0.1)
