"""`frames.csv`: the stamps, and optionally the poses and intrinsics, of a directory's frames."""

import csv
import logging
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from dmsr_ros.geometry.rig import Pose
from dmsr_ros.utils.errors import InputError

FRAME_TABLE_NAME = "frames.csv"
_PINHOLE_COLUMNS, _POSE_COLUMNS = ("focal", "cx", "cy"), ("x", "y", "z", "qx", "qy", "qz", "qw")
_log = logging.getLogger(__name__)


class FrameRecord(NamedTuple):
    stamp: float  # in seconds
    rgb_stamp: float
    pose: Pose | None = None  # from the colour camera's optical frame to the world


class FrameTable(NamedTuple):
    records: dict[str, FrameRecord]  # by file stem
    pinhole: tuple[float, float, float] | None  # the colour camera's median focal, cx and cy


def read_frame_table(path: str | Path) -> FrameTable:
    """Read a table with the columns `name` and `seconds`. Raises `InputError` naming a bad line."""
    rows = _read_rows(Path(path))
    for columns in _POSE_COLUMNS, _PINHOLE_COLUMNS:
        if 0 < len(missing := [c for c in columns if c not in rows[min(rows)]]) < len(columns):
            _log.warning("%s lacks %s, so its columns %s are ignored", path, missing, columns)
    # A spreadsheet drops the leading zeros of a name, and people add the file's suffix.
    images = [*Path(path).parent.glob("*/[!.]*")]
    stems = {name: image.stem for image in images for name in (image.name, image.stem)}
    stems = {str(int(stem)): stem for stem in stems.values() if stem.isdecimal()} | stems
    records, pinholes = {}, []
    for line_number, row in rows.items():
        if stems and row["name"] not in stems:  # a row of units or totals, or a deleted frame
            continue
        try:
            (stamp,), pose = _parse_numbers(row, ("seconds",)), None
            if row.keys() >= set(_POSE_COLUMNS) and any(row[name] for name in _POSE_COLUMNS):
                values = _parse_numbers(row, _POSE_COLUMNS)
                rotation = Rotation.from_quat(values[3:]).as_matrix()
                pose = Pose.from_matrix(np.column_stack([rotation, values[:3]]))
            if row.keys() >= set(_PINHOLE_COLUMNS) and any(row[name] for name in _PINHOLE_COLUMNS):
                pinholes.append(_parse_numbers(row, _PINHOLE_COLUMNS))
        except ValueError as error:
            raise InputError(f"{path}, line {line_number}: {error}") from error
        records[stems.get(row["name"], row["name"])] = FrameRecord(stamp, stamp, pose)
    if not records:
        raise InputError(f"{path} has no row named like an image, such as {min(stems.values())}")
    return FrameTable(records, tuple(np.median(pinholes, 0).tolist()) if pinholes else None)


def _read_rows(path: Path) -> dict[int, dict[str, str]]:
    """Return the rows by line number. The header is the first line with the required columns."""
    lines = path.read_text("utf-8-sig", "replace").replace("\N{MINUS SIGN}", "-").splitlines()
    for delimiter in ",;\t| ":
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        header, rows = list[str](), {}
        for cells in ([cell.strip() for cell in row] for row in reader):
            if {"name", "seconds"} <= set(names := [cell.lower().strip("# ") for cell in cells]):
                header = names
            elif header and any(cells) and not cells[0].startswith("#"):
                if any(cells[len(header) :]) and delimiter == "," and "." not in "".join(cells):
                    raise InputError(f"{path}, line {reader.line_num}: write 0.5, not 0,5")
                rows[reader.line_num] = dict(zip(header, cells + [""] * len(header), strict=False))
        if rows:
            return rows
    raise InputError(f"{path} needs the columns name and seconds, and a row for each frame")


def _parse_numbers(row: dict[str, str], columns: tuple[str, ...]) -> list[float]:
    """Accepts a decimal point or comma, but no thousands separator, which would be ambiguous."""
    for name in columns:
        if not re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d\d?)?", row[name]):
            raise ValueError(f"{name} is {row[name]!r}: it must be a plain number, such as 1234.5")
    return [float(row[name].replace(",", ".")) for name in columns]
