"""The one definition of the node's parameters, a config file's keys and `Pipeline`'s settings."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from dmsr_ros.utils.limits import MAX_SIDE

NAMED_BACKENDS = ("tensorrt", "cuda", "cpu")  # in the order that `auto` tries them
BACKENDS = ("auto", *NAMED_BACKENDS)
Value = TypeVar("Value")
_GEOMETRIES = ("auto", "raw", "rectified")
_RELIABILITIES = ("auto", "reliable", "best_effort")


def _make_field(
    default: Value,
    description: str,
    *,
    choices: tuple[str, ...] = (),
    limits: tuple[float, float] | None = None,
) -> Value:
    metadata = {"description": description, "choices": choices, "limits": limits}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Immutable, validated settings. Raises `ValueError`, naming the setting, for a bad value."""

    model: str = _make_field("realtime", "A model's name, or a file from `dmsr train`")
    backend: str = _make_field("auto", "The inference backend", choices=BACKENDS)
    threads: int = _make_field(
        0, "CPU threads for the network and OpenCV; 0 is one for each core", limits=(0, 256)
    )
    adaptive_size: bool = _make_field(
        True, "The node lowers the model's working size if the CPU cannot keep the sensor's rate"
    )
    allow_fallback: bool = _make_field(
        True, "Continue without colour, and with the patch method if the network fails"
    )

    sync: str = _make_field(
        "nearest", "The pairing policy", choices=("nearest", "approximate", "exact")
    )
    sync_tolerance: float = _make_field(
        0.0, "Largest gap in a pair, in s; 0 is 0.6 colour periods, up to 0.1 s", limits=(0, 10)
    )
    sync_offset: float = _make_field(
        0.0, "Added to colour stamps before pairing, in s", limits=(-3600, 3600)
    )
    sync_clock: str = _make_field(
        "stamp", "Use arrival if the cameras' clocks differ", choices=("stamp", "arrival")
    )
    restamp: bool = _make_field(
        False, "Replace stamps by the time of arrival, for drivers that stamp with a device counter"
    )
    colour_wait: float = _make_field(
        0.0, "Timeout for the colour image, in s; 0 is one depth period", limits=(0, 10)
    )
    depth_reliability: str = _make_field(
        "auto", "Depth QoS reliability; auto matches the publisher", choices=_RELIABILITIES
    )
    rgb_reliability: str = _make_field(
        "auto", "Colour QoS reliability; auto matches the publisher", choices=_RELIABILITIES
    )

    calibration: str = _make_field("", "A calibration directory, used instead of CameraInfo and TF")
    depth_geometry: str = _make_field(
        "auto", "Depth image geometry; auto infers it from the topic name", choices=_GEOMETRIES
    )
    rgb_geometry: str = _make_field(
        "auto", "Colour image geometry; auto infers it from the topic name", choices=_GEOMETRIES
    )

    depth_width: int = _make_field(
        0, "Columns of an unorganised depth cloud; 0 is automatic", limits=(0, MAX_SIDE)
    )
    depth_height: int = _make_field(
        0, "Rows of a depth cloud that omits invalid points", limits=(0, MAX_SIDE)
    )
    depth_scale: float = _make_field(
        0.0, "Metres per unit; 0 is millimetres for integers, metres for floats", limits=(0, 1000)
    )
    depth_offset: float = _make_field(0.0, "Added to each measurement, in m", limits=(-100, 100))
    depth_is_radial: bool = _make_field(
        False, "Depth is the distance along the ray, not along the optical axis"
    )
    min_depth: float = _make_field(0.0, "Nearer measurements stay unknown, in m", limits=(0, 10000))
    max_depth: float = _make_field(
        0.0, "Farther measurements are holes, in m; 0 is no limit", limits=(0, 10000)
    )
    min_confidence: float = _make_field(
        0.0, "Pixels of lower confidence are holes; 0 is off", limits=(0, 1e9)
    )
    confidence_mask: int = _make_field(
        0, "Confidence bits that mark a pixel as a hole; 0 is off", limits=(0, 2**32 - 1)
    )

    temporal: bool = _make_field(
        True, "Enable the temporal filter, which reduces noise and flicker"
    )
    odom_frame: str = _make_field("", "The fixed frame for odometry; empty finds it in TF")
    min_output_confidence: float = _make_field(
        0.5, "Output pixels of lower confidence are holes; 0 is off", limits=(0, 1)
    )
    output_width: int = _make_field(
        0, "In pixels; 0 is the colour width, or else twice the depth width", limits=(0, MAX_SIDE)
    )
    rectify: bool = _make_field(False, "Undistort the outputs to an ideal pinhole camera")
    output_frame: str = _make_field("", "Publish under this frame id; the axes stay optical")
    cloud_stride: int = _make_field(1, "The cloud takes every nth row and column", limits=(1, 64))
    preview_rate: float = _make_field(2.0, "Maximum preview rate, in Hz", limits=(0.01, 60))

    def __post_init__(self) -> None:
        for option in fields(self):
            value = _coerce_value(option.name, getattr(self, option.name), type(option.default))
            object.__setattr__(self, option.name, value)
            choices, limits = option.metadata["choices"], option.metadata["limits"]
            if choices and value not in choices:
                raise ValueError(f"{option.name} is {value!r}: choose from {', '.join(choices)}")
            if limits and not limits[0] <= value <= limits[1]:
                raise ValueError(
                    f"{option.name} is {value}: it must be from {limits[0]} to {limits[1]}"
                )
        if self.max_depth and self.max_depth <= self.min_depth:
            raise ValueError("max_depth must be greater than min_depth")
        if self.depth_height and not self.depth_width:
            raise ValueError("depth_height needs depth_width too")

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> "Settings":
        """Like `Settings(**values)`, but an unknown name raises `ValueError` with a suggestion."""
        for name in values:
            if name not in cls.__dataclass_fields__:
                hint = f": did you mean {similar}?" if (similar := find_similar_name(name)) else ""
                raise ValueError(f"there is no parameter {name!r}{hint}")
        return cls(**values)

    @property
    def uses_confidence(self) -> bool:
        return bool(self.min_confidence or self.confidence_mask)


def find_similar_name(name: str, min_similarity: float = 0.6) -> str | None:
    """Return the setting whose name is closest to `name`, if any is similar enough."""
    names = difflib.get_close_matches(str(name), Settings.__dataclass_fields__, 1, min_similarity)
    return names[0] if names else None


def _coerce_value(name: str, value: Any, value_type: type) -> Any:
    """Accept 1 for 1.0, 2.0 for 2, and numbers as text, which is how YAML 1.1 parses 1e-3."""
    if value_type in (int, float) and not isinstance(value, bool):
        try:
            number = float(value)
        except (TypeError, ValueError):
            pass
        else:
            if value_type is float or number.is_integer():
                return value_type(number)
    elif type(value) is value_type:
        return value
    expected = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
    raise ValueError(f"{name} is {value!r}: it must be {expected[value_type]}")
