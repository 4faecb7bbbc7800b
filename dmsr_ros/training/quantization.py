"""Quantization-aware training for the INT8 convolutions of the CPU backend."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dmsr_ros.inference.networks.base import Network
from dmsr_ros.inference.networks.guided import GuidedNetwork
from dmsr_ros.inference.quantization import (
    MAX_QUANTIZED_WEIGHT,
    ActivationRanges,
    get_quantization_parameters,
)

CLIPPED_FRACTION = 1e-5  # of the activations at each end: a rare peak must not coarsen the rest
OVERFLOW_WEIGHT = 0.02  # of the mean squared overflow of a layer's input, in levels


def calibrate_ranges(network: Network, inputs: Sequence[Tensor]) -> ActivationRanges:
    """Return each convolution's input range on `inputs`, by the name of its weight.

    First folds the shortcuts and equalizes the last layers in place, which keeps the function.
    Raises `ValueError` unless `network` is a guided network.
    """
    if not isinstance(network, GuidedNetwork):
        raise ValueError("--eight-bits applies to realtime and accurate only")
    network.fold_shortcuts()
    trunk, quantiles = network.trunk, [CLIPPED_FRACTION, 1 - CLIPPED_FRACTION]
    # All channels share one step, and a few in the last layers are far larger than the others.
    peaks = _observe_inputs(network, inputs, lambda x: np.quantile(abs(x), quantiles[1], (0, 2, 3)))
    last = trunk.get_submodule(f"decode_fine.{len(trunk.decode_fine) - 1}.conv")
    _equalize_channels([last], trunk.widen, peaks["trunk.widen.weight"])
    _equalize_channels([trunk.widen, trunk.colour_again], trunk.head, peaks["trunk.head.weight"])
    ranges = _observe_inputs(network, inputs, lambda x: np.quantile(x, quantiles))
    return {name: [min(float(low), 0), max(float(high), 0)] for name, (low, high) in ranges.items()}


def _equalize_channels(sources: Sequence[nn.Module], reader: nn.Conv2d, peaks: np.ndarray) -> None:
    """Cross-layer equalization. It is partial, because it coarsens the weights of `reader`."""
    gains = reader.weight.new_tensor((np.median(peaks) / (peaks + 1e-3)) ** 0.7)
    for source in sources:
        source.get_parameter("weight").data.mul_(gains[:, None, None, None])
        source.get_parameter("bias").data.mul_(gains)
    reader.weight.data.div_(gains[:, None, None])


def _observe_inputs(
    network: Network, inputs: Sequence[Tensor], statistic: Callable[[np.ndarray], np.ndarray]
) -> dict[str, np.ndarray]:
    names = {module: name for name, module in network.named_modules()}
    results = {}

    def record(module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        if isinstance(module, nn.Conv2d):
            results[f"{names[module]}.weight"] = statistic(arguments[0].cpu().numpy())

    with torch.no_grad(), nn.modules.module.register_module_forward_pre_hook(record):
        network.eval()(*inputs)
    network.train()
    return results


@contextmanager
def simulate_quantization(network: Network, ranges: ActivationRanges) -> Iterator[None]:
    """Fake-quantize the convolutions in `ranges`. On exit, round their weights for all backends."""
    layers: list[Any] = [network.get_submodule(name.removesuffix(".weight")) for name in ranges]
    for layer, limits in zip(layers, ranges.values(), strict=True):
        layer.__class__ = _QuantizedConv
        layer.step, layer.zero_point = get_quantization_parameters(*limits)
    yield
    for layer in layers:
        layer.weight.data.copy_(torch.mul(*layer.quantize_weight()))
        layer.__class__ = nn.Conv2d


class _QuantizedConv(nn.Conv2d):
    step: float
    zero_point: int

    def quantize_weight(self) -> tuple[Tensor, Tensor]:
        """Return integer levels with a straight-through gradient, and each filter's step."""
        steps = self.weight.detach().abs().amax((1, 2, 3), True).clamp(1e-9) / MAX_QUANTIZED_WEIGHT
        levels = self.weight / steps
        return levels + (levels.round() - levels).detach(), steps

    def forward(self, features: Tensor) -> Tensor:
        assert self.bias is not None
        # The levels themselves are convolved, because bfloat16 represents them exactly.
        limits = -self.zero_point, 255 - self.zero_point
        levels = _Quantize.apply(features.float() / self.step, *limits)  # type: ignore[no-untyped-call]
        weight, steps = self.quantize_weight()
        total = self._conv_forward(levels, weight, None)
        return (total * (self.step * steps[:, 0]) + self.bias[:, None, None]).to(total.dtype)


class _Quantize(torch.autograd.Function):
    """Round and clip. The gradient penalizes overflow, because float backends do not clip."""

    @staticmethod
    def forward(context: Any, values: Tensor, low: int, high: int) -> Tensor:
        clipped = values.clamp(low, high)
        context.save_for_backward(values - clipped)
        return clipped.round_()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        (overflow,) = context.saved_tensors
        return gradient.add(overflow, alpha=OVERFLOW_WEIGHT / overflow.numel()), None, None
