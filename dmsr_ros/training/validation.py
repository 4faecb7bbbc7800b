"""Score a network on fixed crops of held-out frames and of scenes that training does not see."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from dmsr_ros.geometry.depth_frame import SURFACE_TOLERANCE
from dmsr_ros.inference.networks.base import Network
from dmsr_ros.training.data import Batch, Domain
from dmsr_ros.training.losses import average_pixels

METRICS = ("rmse", "mae", "outliers")


@torch.no_grad()
def validate_network(network: Network, batches: Sequence[Batch]) -> dict[str, dict[str, float]]:
    """Return, by domain and in per cent: RMSE, MAE, and the pixels that are over 3% off."""
    rows = defaultdict(list)
    for batch in batches:
        depth = network.eval()(*(batch[name] for name in network.inputs))[:, :1]
        error, mask = (depth.log() - batch["truth"]).abs(), (batch["weight"] > 0).float()
        rmse, mae = average_pixels(error**2, mask).sqrt(), average_pixels(error, mask)
        scores = rmse, mae, average_pixels(error > SURFACE_TOLERANCE, mask)
        rows[Domain(int(batch["domain"][0])).name.lower()].append([x.mean().item() for x in scores])
    network.train()
    means = {domain: (100 * np.mean(rows[domain], 0)).round(3).tolist() for domain in sorted(rows)}
    return {domain: dict(zip(METRICS, values, strict=True)) for domain, values in means.items()}
