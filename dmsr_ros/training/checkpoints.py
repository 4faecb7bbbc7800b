"""The state of a training run, and its checkpoint file."""

import pickle
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from dmsr_ros.inference.networks.base import Network
from dmsr_ros.training.optimizer import Optimizer
from dmsr_ros.training.recipes import Recipe
from dmsr_ros.utils.filesystem import replace_atomically


@dataclass
class TrainingRun:
    recipe: Recipe
    sources: dict[str, Any]  # identifies the training data and the initial weights
    network: Network
    optimizer: Optimizer
    step: int = 0
    elapsed_s: float = 0

    @property
    def progress(self) -> float:
        """From 0 to 1, by `recipe.minutes` if that is set, and otherwise by steps."""
        if self.recipe.minutes:
            return self.elapsed_s / 60 / self.recipe.minutes
        return self.step / self.recipe.steps

    def save_checkpoint(self, path: Path) -> None:
        state = {
            "identity": asdict(self.recipe) | self.sources,
            "progress": (self.step, self.elapsed_s),
            "network": self.network.state_dict(),
            "optimizer": [part.state_dict() for part in self.optimizer.parts],
        }
        with replace_atomically(path) as temporary_path:
            torch.save(state, temporary_path)

    def load_checkpoint(self, path: Path) -> None:
        """Raises `ValueError` for a damaged file, or one of a run with other settings or data."""
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
            stored = state["identity"]
        except (EOFError, OSError, RuntimeError, LookupError, pickle.UnpicklingError) as error:
            raise ValueError(
                f"the checkpoint {path} is damaged, or from another release: delete it to restart"
            ) from error
        expected = asdict(self.recipe) | self.sources
        if changed := [key for key, value in expected.items() if stored.get(key) != value]:
            raise ValueError(
                f"the checkpoint {path} is from a run with different {', '.join(changed)}: repeat "
                "that run's command to resume it, or choose another --out"
            )
        self.network.load_state_dict(state["network"])
        for part, part_state in zip(self.optimizer.parts, state["optimizer"], strict=True):
            part.load_state_dict(part_state)
        self.step, self.elapsed_s = state["progress"]
