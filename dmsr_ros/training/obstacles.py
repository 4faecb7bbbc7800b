"""Train the obstacle network on ray-traced sequences: python -m dmsr_ros.training.obstacles."""

import argparse
import time
from itertools import count
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dmsr_ros.simulation.assets import load_assets
from dmsr_ros.simulation.sensors import SceneRenderer
from dmsr_ros.training.data import Batch
from dmsr_ros.training.obstacle_data import SequenceGenerator
from dmsr_ros.training.obstacle_network import LOSS_WEIGHTS, ObstacleNetwork, compute_losses
from dmsr_ros.training.optimizer import Optimizer, get_rate_fraction
from dmsr_ros.training.pool import CropPool
from dmsr_ros.training.step import STEPS_PER_SYNC, open_training_step
from dmsr_ros.utils.filesystem import replace_atomically

REPORT_INTERVAL_S = 60


def train_obstacle_network(options: argparse.Namespace) -> None:
    """Write `options.out` at each report. Raises `ValueError` if training diverges."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(options.seed)
    torch.set_flush_denormal(True)
    network = ObstacleNetwork().to(device)
    if options.init:
        network.import_layers(dict(np.load(options.init)))
    generator = SequenceGenerator(SceneRenderer(load_assets(options.assets), device))
    pool = CropPool(generator, options.batch, options.seed, 0)
    mean_losses = torch.zeros(len(LOSS_WEIGHTS), device=device)

    def compute_loss(batch: Batch) -> Tensor:
        losses = compute_losses(network(batch), batch)
        mean_losses.lerp_(losses.detach(), 0.01)
        return losses.sum()

    with open_training_step(compute_loss, Optimizer(network, options.learning_rate), pool) as step:
        started = reported = time.monotonic()
        for index in count():
            progress = (time.monotonic() - started) / (60 * options.minutes)
            loss = step(index, get_rate_fraction(index, 300, progress))
            is_due = time.monotonic() > reported + REPORT_INTERVAL_S or progress >= 1
            if (is_due or index % STEPS_PER_SYNC == 0) and not loss.isfinite():
                raise ValueError(f"training diverged at step {index}: lower --learning-rate")
            if is_due:
                terms = (f"{n} {x:.3f}" for n, x in zip(LOSS_WEIGHTS, mean_losses, strict=True))
                print(f"step {index}, {pool.chunk_count} chunks:", ", ".join(terms), flush=True)
                with replace_atomically(options.out) as temporary_path:
                    np.savez(temporary_path, **network.export_layers())  # type: ignore[arg-type]
                reported = time.monotonic()
            if progress >= 1:
                return


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", required=True, type=Path, help="the .npz file to write")
    parser.add_argument("--init", type=Path, help="an .npz file to start from")
    parser.add_argument("--assets", type=Path, help="further textures and cut-out masks")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--batch", type=int, default=24, help="sequences in a step")
    parser.add_argument("--learning-rate", type=float, default=0.004)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.out.exists():
        parser.error(f"{arguments.out} exists, and is never overwritten: choose another name")
    train_obstacle_network(arguments)
