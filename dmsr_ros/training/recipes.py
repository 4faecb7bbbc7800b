"""The default training settings of each model. Command-line options override them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from dmsr_ros.utils.limits import MAX_RATIO


@dataclass(frozen=True)
class Recipe:
    """Training settings, which are stored in weights files. Raises `ValueError` if invalid."""

    architecture: str
    options: dict[str, Any] = field(default_factory=dict)  # of the architecture
    protocol: str = "tof"  # or "bicubic": clean input and the plain L1 loss, as in the papers
    ratio: float = 0  # 0 mixes all from 1 to 16
    shrink: int = 1  # of the training frames, for the coarse half of a cascade
    rendered: float = 0.25  # fraction of the aligned crops that is rendered
    rooms: float = 0  # fraction of crops that two cameras see from different positions
    processed: float = 0  # fraction of crops from sensors whose firmware smooths depth
    assets: str = ""  # a directory of further textures and masks
    crop: int = 128
    batch: int = 8
    steps: int = 20000
    minutes: float = 0  # if set, train for this long instead
    learning_rate: float = 0.002
    ghost_weight: float = 1.0  # of the loss on flying pixels
    teacher: str = ""  # a guided network to distil on aligned, unsmoothed depth
    seed: int = 0
    eight_bits: bool = False  # calibrate INT8 ranges. Initial weights that have some keep them
    compiled: bool = False  # by torch.compile

    def __post_init__(self) -> None:
        if self.crop < 32 or self.crop % 16:
            raise ValueError("--crop must be a multiple of 16, from 32 up")
        if min(self.steps, self.batch, self.shrink) < 1 or not self.learning_rate > 0:
            raise ValueError("--steps, --batch, --shrink and --learning-rate must be positive")
        if not self.minutes >= 0:
            raise ValueError("--minutes must be positive")
        if min(self.rooms, self.processed) < 0 or self.rooms + self.processed > 1:
            raise ValueError("--rooms and --processed are fractions, and must add up to 1 at most")
        if self.ratio and not 1 <= self.ratio <= MAX_RATIO:
            raise ValueError(f"--ratio must be from 1 to {MAX_RATIO}")

    def get_provenance(self, command: str, directories: Sequence[Path]) -> dict[str, Any]:
        """Return the entries of a weights file's description that say how it was trained."""
        return {
            "command": command,
            "trained_on": [directory.resolve().name for directory in directories],
            "recipe": asdict(self),
            "blank_guide": self.protocol == "tof",
        }


_MIX: dict[str, Any] = {"rendered": 0.46, "rooms": 0.45, "processed": 0.22}
_REALTIME = {"widths": [48, 64, 128], "blocks": [1, 1, 3, 1, 2], "stem": 16, "amplitude": True}
_ACCURATE = {"widths": [96, 128, 160], "blocks": [2, 4, 5, 4, 4], "stem": 32, "amplitude": True}
RECIPES = {
    "realtime": Recipe("guided", _REALTIME, **_MIX),
    "accurate": Recipe("guided", _ACCURATE, **_MIX),
    "idfe": Recipe("idfe", crop=64, batch=6, steps=5000, **_MIX),
    "idfe-paper": Recipe(
        "idfe", protocol="bicubic", ratio=4, rendered=0, crop=48, steps=10000, learning_rate=0.003
    ),
    "patch": Recipe("patch", ratio=2, crop=64, steps=20000),
    "patch-paper": Recipe("patch", protocol="bicubic", ratio=2, rendered=0, crop=64, steps=1000),
}
