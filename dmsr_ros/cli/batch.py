"""Runs depth and colour files through the pipeline, for `dmsr upsample`."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from dmsr_ros import files
from dmsr_ros.geometry.calibration import get_calibration_paths
from dmsr_ros.geometry.rig import Rig, make_aligned_rig
from dmsr_ros.models import model_files
from dmsr_ros.pipeline import Pipeline
from dmsr_ros.settings import Settings
from dmsr_ros.transport.rig_tracker import load_configured_rig
from dmsr_ros.transport.roles import check_depth_unit
from dmsr_ros.utils.errors import InputError

_log = logging.getLogger(__name__)


class FilePair(NamedTuple):
    """The two input paths of one frame, and its output paths."""

    depth: Path
    rgb: Path
    output: Path
    cloud: Path | None


def find_file_pairs(depth: Path, rgb: Path, output: Path, cloud: Path | None) -> list[FilePair]:
    """`depth` and `rgb` are two files, or two directories whose files pair by name."""
    for path in (depth, rgb):
        if not path.exists():
            raise InputError(f"{path} does not exist")
    if (is_batch := depth.is_dir()) != rgb.is_dir():
        raise InputError("depth and colour must both be files, or both be directories")
    pairs = []
    for depth_path, rgb_path in files.pair_by_name(depth, rgb) if is_batch else [(depth, rgb)]:
        name = depth_path.stem + (".npy" if depth_path.suffix.lower() == ".npy" else ".png")
        output_path, cloud_path = output / name if is_batch or output.is_dir() else output, cloud
        if cloud and (is_batch or cloud.is_dir()):
            cloud_path = cloud / f"{depth_path.stem}.ply"
        pairs.append(FilePair(depth_path, rgb_path, output_path, cloud_path))
    return pairs


def check_outputs(
    pairs: Sequence[FilePair], settings: Settings, config: Path | None, *, overwrite: bool
) -> None:
    """Raise `InputError` if an output would replace an input, an output or an existing file."""
    inputs = [*(path for pair in pairs for path in pair[:2]), *model_files(settings.model), config]
    if settings.calibration:
        inputs += get_calibration_paths(Path(settings.calibration).expanduser())
    input_ids = {_get_file_id(path) for path in inputs if path}
    outputs = [path for pair in pairs for path in pair[2:] if path]
    use_counts = Counter(map(_get_file_id, outputs))
    use_counts.update({_get_file_id(parent) for path in outputs for parent in path.parents})
    for path in outputs:
        if _get_file_id(path) in input_ids:
            raise InputError(f"{path} is an input: write the result somewhere else")
        if use_counts[_get_file_id(path)] > 1:
            raise InputError(f"{path} is named for two outputs: give each its own name")
        if path.exists() and not overwrite:
            raise InputError(f"{path} exists: pass --overwrite to replace it")


def process_file_pairs(pairs: Sequence[FilePair], settings: Settings) -> None:
    """Write every usable frame, then raise `InputError` if any frame failed."""
    rig = load_configured_rig(settings)
    if not rig and (pairs[0].cloud or settings.depth_is_radial):
        raise InputError("a cloud, or radial depth, needs the focal length: pass --calibration")
    written_count = 0
    with closing(Pipeline(settings, offline=True)) as pipeline:
        for pair in tqdm(pairs, unit="frame", disable=len(pairs) == 1 or None):
            try:
                _process_pair(pair, rig, pipeline)
                written_count += 1
            except InputError as error:
                if len(pairs) == 1:
                    raise
                _log.error("%s: %s", pair.depth.name, error)
    paths = [str(path.parent if len(pairs) > 1 else path) for path in pairs[0][2:] if path]
    count = f"{written_count} frames to " if len(pairs) > 1 else ""
    assumption = "" if rig else " (no calibration: depth and colour must show the same view)"
    print(f"wrote {count}{' and '.join(paths)}{assumption}")
    if written_count < len(pairs):
        raise InputError(f"{len(pairs) - written_count} of {len(pairs)} frames failed")


def _process_pair(pair: FilePair, rig: Rig | None, pipeline: Pipeline) -> None:
    depth, rgb = files.read_raw_depth(pair.depth), files.read_rgb(pair.rgb)
    check_depth_unit(depth, pipeline.settings)
    if not rig:
        _check_aspect_ratio(depth, rgb)
    result = pipeline.process(depth, rgb, rig or make_aligned_rig(depth, rgb))
    if warning := result.blind or result.low_coverage:
        _log.warning("%s: %s", pair.depth.name, warning)
    files.write_depth(pair.output, result.depth)
    if pair.cloud:
        files.write_ply(pair.cloud, result.cloud(pipeline.settings.cloud_stride))


def _check_aspect_ratio(depth: np.ndarray, rgb: np.ndarray) -> None:
    """Images of one view have one scale on both axes, up to one depth pixel of rounding."""
    (rows, columns), (height, width) = depth.shape, rgb.shape[:2]
    if abs(columns / width - rows / height) > 1 / width + 1 / height:
        raise InputError(
            f"depth is {columns}x{rows} and colour is {width}x{height}: their aspect ratios "
            "differ, so they do not show the same view. Pass --calibration"
        )


def _get_file_id(path: Path) -> object:
    """Return a key that is equal for all names of one file, also on a case-insensitive disk."""
    return (path.stat().st_dev, path.stat().st_ino) if path.exists() else path.resolve()
