"""Iterative depth feature enhancement, as published. docs/methods.md lists our choices."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from dmsr_ros.inference.networks.base import Network, Trunk, apply_activation, make_conv

STAGE_COUNT = 3
GAIN = 20.0  # brings steps in log depth to the size of colour features


class ColourHighFrequency(nn.Module):
    """Colour features less their own low-pass copy: one prediction for each stage."""

    def __init__(self, width: int, *, decompose: bool) -> None:
        super().__init__()
        self.low_pass = None
        if decompose:
            self.low_pass = nn.Sequential(
                make_conv(width, width, stride=2), nn.ConvTranspose2d(width, width, 2, 2)
            )
        self.predict = make_conv(width, width)

    def forward(self, colour: Tensor) -> Tensor:
        return self.predict(colour if self.low_pass is None else colour - self.low_pass(colour))


class HighFrequencyUpdate(nn.Module):
    """One stage: an octave convolution splits depth, and colour detail joins the high part."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.high, self.low = make_conv(width, width // 2), make_conv(width, width // 2)
        self.merge = make_conv(width // 2 + width, width)
        self.restore = make_conv(width // 2, width)

    def forward(self, depth: Tensor, colour: Tensor) -> tuple[Tensor, Tensor]:
        high = apply_activation(self.high(depth))
        low = apply_activation(self.low(functional.avg_pool2d(depth, 2)))
        low = functional.interpolate(low, scale_factor=2.0, mode="bilinear")
        return self.merge(torch.cat([high, colour], 1)) + self.restore(low), low


class PlainUpdate(nn.Module):
    """The stage without the high-low decomposition, for the ablation."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.merge = make_conv(2 * width, width)

    def forward(self, depth: Tensor, colour: Tensor) -> tuple[Tensor, None]:
        return self.merge(torch.cat([apply_activation(depth), colour], 1)), None


class GroupConv(nn.Conv2d):
    """Trains as a block-diagonal dense convolution, which is several times faster on a CPU."""

    def __init__(self, width: int, groups: int) -> None:
        super().__init__(width, width, 3, padding=1, groups=groups)

    def forward(self, features: Tensor) -> Tensor:
        if not self.training:
            return super().forward(features)
        group = (
            torch.arange(self.in_channels, device=features.device) * self.groups // self.in_channels
        )
        dense = (
            self.weight.repeat(1, self.groups, 1, 1) * (group[:, None] == group)[..., None, None]
        )
        return functional.conv2d(features, dense, self.bias, padding=1)


class CrissCrossEnhancement(nn.Module):
    """Three chained branches of group convolution (4, 8, 16 groups) and point-wise convolution."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.grouped = nn.ModuleList(GroupConv(width, groups) for groups in (4, 8, 16))
        self.pointwise = nn.ModuleList(make_conv(width, width, 1) for _ in self.grouped)
        self.shrink = make_conv(3 * width, width, 1)

    def forward(self, features: Tensor) -> Tensor:
        branches, source = [], features
        for grouped, pointwise in zip(self.grouped, self.pointwise, strict=True):
            groups = grouped(source)
            branches.append(source + pointwise(apply_activation(groups)))
            source = features + groups
        return self.shrink(torch.cat(branches, 1))


class Reconstruction(nn.Module):
    """One stage: a linear and a non-linear path, summed and then enhanced."""

    def __init__(self, width: int, *, enhance: bool) -> None:
        super().__init__()
        self.linear, self.nonlinear = make_conv(width, width), make_conv(width, width)
        self.enhance = CrissCrossEnhancement(width) if enhance else nn.Identity()

    def forward(self, features: Tensor, linear: Tensor) -> tuple[Tensor, Tensor]:
        linear = self.linear(linear)
        return self.enhance(self.nonlinear(apply_activation(features)) + linear), linear


class IdfeTrunk(Trunk):
    def __init__(self, width: int, *, cce: bool, dhlf: bool, chlf: bool) -> None:
        super().__init__()
        self.depth = make_conv(width, width, 1)
        self.colour = nn.Sequential(
            make_conv(3, width), nn.LeakyReLU(0.1), make_conv(width, width, 1)
        )
        self.colour_detail = ColourHighFrequency(width, decompose=chlf)
        update = HighFrequencyUpdate if dhlf else PlainUpdate
        self.updates = nn.ModuleList(update(width) for _ in range(STAGE_COUNT))
        self.aggregate = make_conv(width + dhlf * STAGE_COUNT * (width // 2), width, 1)
        self.stages = nn.ModuleList(Reconstruction(width, enhance=cce) for _ in range(STAGE_COUNT))
        self.head = make_conv(width, 1)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d) and layer.bias is not None:
                layer.weight.data *= 1.5  # the default lets the signal fade over so many layers
                layer.bias.data.zero_()
        self.head.weight.data *= 0.05

    def forward(self, depth: Tensor, rgb: Tensor) -> Tensor:
        depth, colour = self.depth(apply_activation(depth)), self.colour_detail(self.colour(rgb))
        lows = []
        for update in self.updates:
            depth, low = update(depth, colour)
            lows += [] if low is None else [low]
        features = linear = self.aggregate(torch.cat([*lows, depth], 1))
        for stage in self.stages:
            features, linear = stage(features, linear)
        return self.head(features)


class Idfe(Network):
    """`cce`, `dhlf` and `chlf` switch the three parts that the paper ablates."""

    inputs = ("rgb", "smooth")

    def __init__(
        self, width: int = 32, *, cce: bool = True, dhlf: bool = True, chlf: bool = True
    ) -> None:
        super().__init__()
        self.options = {"width": width, "cce": cce, "dhlf": dhlf, "chlf": chlf}
        self.first = make_conv(1, width)
        self.trunk = IdfeTrunk(width, cce=cce, dhlf=dhlf, chlf=chlf)

    def forward(self, rgb: Tensor, smooth: Tensor) -> Tensor:
        return self.predict_log_depth(rgb, smooth).exp()

    def predict_log_depth(self, *inputs: Tensor) -> Tensor:
        rgb, smooth = inputs
        return self.refine_depth(_normalize_rgb(rgb), smooth)

    def refine_depth(self, colour: Tensor, smooth: Tensor) -> Tensor:
        # Kernels that sum to zero see only steps in log depth, whatever the distance.
        kernels = GAIN * (self.first.weight - self.first.weight.mean((2, 3), keepdim=True))
        padded = functional.pad(smooth, (1,) * 4, "replicate")
        return (
            smooth + self.trunk(functional.conv2d(padded, kernels, self.first.bias), colour) / GAIN
        )


class IdfeCascade(Network):
    """The paper's x16: the x4 network twice, first at a quarter of the size."""

    inputs = Idfe.inputs

    def __init__(self, width: int = 32, **switches: bool) -> None:
        super().__init__()
        self.coarse, self.fine = Idfe(width, **switches), Idfe(width, **switches)
        self.options = self.fine.options

    def forward(self, rgb: Tensor, smooth: Tensor) -> Tensor:
        return self.predict_log_depth(rgb, smooth).exp()

    def predict_log_depth(self, *inputs: Tensor) -> Tensor:
        colour, smooth = _normalize_rgb(inputs[0]), inputs[1]
        quarter = self.coarse.refine_depth(*(functional.avg_pool2d(x, 4) for x in (colour, smooth)))
        enlarged = functional.interpolate(quarter, scale_factor=4.0, mode="bicubic")
        return self.fine.refine_depth(colour, enlarged)


def _normalize_rgb(rgb: Tensor) -> Tensor:
    return rgb.float().permute(0, 3, 1, 2) / 64 - 2
