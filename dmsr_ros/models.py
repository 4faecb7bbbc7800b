"""Model names, and the files behind them."""

import os
from pathlib import Path
from typing import Any

from dmsr_ros.utils.filesystem import get_resource_directory

FORMAT_VERSION = 1  # of dictionaries, and of networks that do not read amplitude
READABLE_FORMATS = (1, 2)
NETWORK_SUFFIX, DICTIONARY_SUFFIX = ".onnx", ".npz"
INTERPOLATIONS = ("bicubic", "nearest")
_BUNDLED_WEIGHTS = {
    "realtime": ["realtime.onnx", "realtime-plain.onnx"],
    "accurate": ["accurate.onnx", "realtime.onnx"],  # the first knows only plain depth
    "idfe": ["idfe.onnx"],
    "idfe-paper": ["idfe-paper-x4.onnx", "idfe-paper-x8.onnx", "idfe-paper-x16.onnx"],
    "patch": ["patch.npz"],
    "patch-paper": ["patch-paper.npz"],
}
BASELINES = (*INTERPOLATIONS, "idfe-paper", "patch-paper")  # for comparison, so never corrected
MODELS = (*_BUNDLED_WEIGHTS, *INTERPOLATIONS)


def model_files(model: str | os.PathLike[str]) -> list[Path]:
    """Return the files of a model name or path: none for an interpolation.

    Raises `ValueError` if `model` is neither a known name nor a file.
    """
    if model in INTERPOLATIONS:
        return []
    if model in _BUNDLED_WEIGHTS:
        return [get_resource_directory("weights") / name for name in _BUNDLED_WEIGHTS[str(model)]]
    path = Path(model).expanduser()
    if not path.is_file():
        raise ValueError(f"model {str(model)!r} is neither a file nor one of {', '.join(MODELS)}")
    return [path]


def is_guided_model(model: str) -> bool:
    """Return whether the model name or path is a network, which reads a guide image."""
    if model in INTERPOLATIONS:
        return False
    return not _BUNDLED_WEIGHTS.get(model, [model])[0].endswith(DICTIONARY_SUFFIX)


def check_format(path: Path, description: dict[str, Any]) -> None:
    """Raise `ValueError` unless this release reads the format in `description`."""
    if description.get("format") not in READABLE_FORMATS:
        raise ValueError(
            f"{path} has format {description.get('format')}, and this release reads formats "
            f"{READABLE_FORMATS}: upgrade dmsr_ros"
        )
