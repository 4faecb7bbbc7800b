"""Muon for the hidden layers and AdamW for the rest. A step can be captured in a CUDA graph."""

from collections import defaultdict

import torch
from torch import Tensor, nn

MOMENTUM, WEIGHT_DECAY = 0.95, 0.03
MIN_FAN_IN = 18  # of a layer that Muon updates


def get_rate_fraction(step: int, warm_up_steps: float, progress: float) -> float:
    """Warm up, hold, then decay linearly over the last 70% of `progress`, which runs to 1."""
    return max(min((step + 1) / warm_up_steps, 1, (1 - progress) / 0.7), 0)


class Muon(torch.optim.Optimizer):
    """Muon on convolution kernels, with one batched iteration for all kernels of one shape.

    `torch.optim.Muon` takes only matrices, and iterates on each in bfloat16, which is slower.
    """

    def __init__(self, kernels: list[nn.Parameter]) -> None:
        by_shape = defaultdict(list)
        for kernel in kernels:
            by_shape[kernel.shape].append(kernel)
        super().__init__([{"params": group} for group in by_shape.values()], {"lr": 0.0})

    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            kernels, rate = group["params"], group["lr"]
            gradients = torch.stack([kernel.grad.flatten(1) for kernel in kernels])
            momentum = self.state[kernels[0]].setdefault("momentum", torch.zeros_like(gradients))
            momentum.lerp_(gradients, 1 - MOMENTUM)
            # The scale matches the RMS of an AdamW update, so one learning rate suits both.
            scale = 0.2 * max(gradients.shape[1:]) ** 0.5
            updates = scale * _orthogonalize(gradients.lerp(momentum, MOMENTUM)).float()
            updates = updates.reshape(-1, *kernels[0].shape) + WEIGHT_DECAY * torch.stack(kernels)
            for kernel, update in zip(kernels, rate * updates, strict=True):
                kernel.sub_(update)


def _orthogonalize(matrices: Tensor) -> Tensor:
    """Move all singular values of each matrix near 1, by five Newton-Schulz iterations."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize(matrices.mT).mT
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(1e-7)
    x = x.bfloat16() if x.is_cuda else x
    for _ in range(5):
        gram = x @ x.mT
        gram = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, gram, x, beta=3.4445)
    return x


class Optimizer:
    """Updates all parameters of `network`, which must be on its final device."""

    def __init__(self, network: nn.Module, learning_rate: float) -> None:
        self._network, self._learning_rate = network, learning_rate
        hidden: list[nn.Parameter] = []
        others: list[nn.Parameter] = []
        for name, weight in network.named_parameters():
            is_hidden = weight.ndim > 1 and weight[0].numel() >= MIN_FAN_IN and "head" not in name
            (hidden if is_hidden else others).append(weight)
        adam = torch.optim.AdamW(others, betas=(0.9, 0.99), weight_decay=0.01, fused=True)
        self.parts = [Muon(hidden), adam]

    @torch.no_grad()
    def step(self, rate_fraction: Tensor) -> None:
        """Clip the gradients, step at `rate_fraction` (0-d) of the learning rate, zero them."""
        nn.utils.clip_grad_norm_(self._network.parameters(), 1.0, foreach=True)
        rate = self._learning_rate * rate_fraction
        for part in self.parts:
            for group in part.param_groups:
                group.update(lr=rate, capturable=rate.is_cuda)
            part.step()
        self._network.zero_grad()
