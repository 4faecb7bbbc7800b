"""The patch dictionary and its file."""

import json
import zipfile
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dmsr_ros.inference.patch.bands import PATCH_SIZE, VECTOR_LENGTH
from dmsr_ros.models import FORMAT_VERSION, check_format
from dmsr_ros.utils.filesystem import replace_atomically


@dataclass(frozen=True)
class Dictionary:
    """Search vectors, and the contrast-normalised high-band patch that each predicts."""

    keys: np.ndarray  # (n, VECTOR_LENGTH)
    patches: np.ndarray  # (n, PATCH_SIZE²)
    jacobians: np.ndarray  # (n, PATCH_SIZE², VECTOR_LENGTH) of patch by key. Empty in patch-paper
    overlap_weight: float
    contrast_weight: float
    max_ssd: float  # the largest sum of squared differences that counts as a match
    min_contrast: float  # below it, a patch keeps its interpolated values


# The names under which the fields are stored, in field order.
_ARRAY_NAMES = ("keys", "patches", "slopes")
_SCALAR_NAMES = ("overlap_weight", "contrast_weight", "threshold", "flat")


def write_dictionary(path: Path, dictionary: Dictionary, provenance: dict[str, Any]) -> None:
    """Write a .npz file with float16 arrays, and `provenance` in its JSON description."""
    values = dict(zip(_ARRAY_NAMES + _SCALAR_NAMES, astuple(dictionary), strict=True))
    scalars = {name: float(values[name]) for name in _SCALAR_NAMES}
    description = json.dumps({"format": FORMAT_VERSION, **scalars, **provenance})
    arrays = {name: values[name].astype(np.float16) for name in _ARRAY_NAMES}
    with replace_atomically(path) as temporary_path:
        np.savez_compressed(temporary_path, description=description, **arrays)


def read_dictionary(path: Path) -> Dictionary:
    """Read a file from `write_dictionary`. Raises `ValueError` if it is damaged or too new."""
    try:
        with np.load(path, allow_pickle=False) as stored:
            description = json.loads(str(stored["description"]))
            arrays = [np.ascontiguousarray(stored[name], np.float32) for name in _ARRAY_NAMES]
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is damaged, or no dictionary from `dmsr train`") from error
    check_format(path, description)
    # The compiled search does not check its bounds.
    keys, patches, jacobians = arrays
    count, area = len(keys), PATCH_SIZE**2
    if (
        not count
        or (keys.shape, patches.shape) != ((count, VECTOR_LENGTH), (count, area))
        or jacobians.shape not in ((0, area, VECTOR_LENGTH), (count, area, VECTOR_LENGTH))
    ):
        raise ValueError(f"{path} is damaged: its arrays do not fit each other")
    return Dictionary(keys, patches, jacobians, *(float(description[n]) for n in _SCALAR_NAMES))
