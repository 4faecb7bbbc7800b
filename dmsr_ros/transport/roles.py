"""Topic detection. Neither a name nor an encoding proves that an image is depth, or its unit."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from dmsr_ros.files.images import convert_to_metres
from dmsr_ros.settings import Settings
from dmsr_ros.settings.configuration import strip_transport
from dmsr_ros.transport.camera_info import split_words
from dmsr_ros.transport.clouds import is_cloud, read_valid_points
from dmsr_ros.transport.compressed import decompress_message
from dmsr_ros.transport.images import decode_amplitude, decode_depth
from dmsr_ros.utils.errors import InputError

MIN_MEDIAN_DEPTH_M, MAX_MEDIAN_DEPTH_M = 0.03, 150.0
MAX_NEAREST_DEPTH_M = 20.0  # a simulator's far sky is plausible behind something this near
# Median relative second difference. Real ToF depth has 0.1%, simulated 2%, and brightness 1 to 8%.
MAX_ROUGHNESS, MAX_NAMED_ROUGHNESS = 0.03, 0.08
# The same after block averaging, which removes noise but not albedo. Brightness rarely has holes.
COARSE_WIDTH, MAX_COARSE_ROUGHNESS, MAX_COARSE_ROUGHNESS_WITH_HOLES = 40, 0.02, 0.05
MIN_SAMPLE_COUNT = 200  # for a statistic of texture
MAX_DEPTH_SPREAD = 20.0  # 90th over 10th percentile; amplitude falls with the square of range
_NAME_PATTERN = re.compile(
    r"\b(?:(?P<confidence>conf|confidence|noise|status|sigma|flags|mask)"
    r"|(?P<intensity>ir|nir|infra|infrared|amp|ampl|amplitude|intensity|ab|reflectivity|brightness)"
    r"|(?P<grey>gr[ae]y(?:scale)?)|(?P<rgb>rgb|colou?r)|(?P<disparity>disparity)"
    r"|(?P<depth>depth(?! cam| sensor)|distance|range))\b"
)
_ROLE_PREFERENCES = {  # later roles apply only if no topic has an earlier one
    "depth": ("depth", "cloud"),
    "rgb": ("rgb", "grey"),
    "intensity": ("intensity", "grey"),
    "amplitude": ("intensity",),
}


def detect_roles(messages: Mapping[str, Any]) -> dict[str, str]:
    """Return each topic's role from one of its messages, comparing images with clouds.

    Roles are `depth`, `cloud`, `rgb`, `grey`, `intensity`, `confidence`, `truth` and `other`.
    """
    roles = {topic: detect_role(topic, message) for topic, message in messages.items()}
    clouds = {topic: message for topic, message in messages.items() if is_cloud(message)}
    for topic in [topic for topic in roles if clouds and roles[topic] in ("depth", "intensity")]:
        with suppress(InputError):
            name, image = _get_named_role(topic), decode_depth(messages[topic])
            matches = [
                _matches_cloud(image, cloud)
                for cloud_topic, cloud in clouds.items()
                if _is_same_sensor(topic, cloud_topic, messages)
                and (name != "depth" or cloud.width * cloud.height == image.size)
            ]
            if name != "intensity" and image.itemsize > 1 and True in matches:
                roles[topic] = "depth"
            elif False in matches:  # an image named depth may be in another unit, as Basler's is
                roles[topic] = "other" if name == "depth" else "intensity"
    return roles


def detect_role(topic: str, message: Any) -> str:
    """Return the role that one message's pixels and its topic name suggest."""
    if is_cloud(message):
        return "cloud"
    if (name := _get_named_role(topic)) in ("truth", "confidence", "intensity"):
        return name
    try:
        image = decode_depth(message)
    except InputError:  # JPEG or false-colour depth is neither depth nor a guide
        return "other" if name in ("depth", "disparity") else "rgb"
    if name == "disparity" or (name == "depth" and (image.ndim == 3 or image.itemsize == 1)):
        return "other"
    if image.ndim == 3 or "bayer" in getattr(message, "format", ""):
        return "rgb"
    if image.itemsize == 1 or name == "rgb":
        return "grey"
    if name == "depth":
        return "depth" if _measure_roughness(image) < MAX_NAMED_ROUGHNESS else "other"
    is_mono = "mono" in split_words(f"{topic} {getattr(message, 'encoding', '')}").split()
    return "intensity" if name == "grey" or is_mono or _has_texture(image) else "depth"


def find_candidate_topics(role: str, roles: Mapping[str, str]) -> list[str]:
    """Return the topics that can serve as `role`. Of several transports, the raw one is kept."""
    for preferred in _ROLE_PREFERENCES.get(role, (role,)):
        topics = [topic for topic in roles if roles[topic] == preferred]
        topics.sort(key=lambda topic: (topic.endswith(("/compressed", "/draco")), len(topic)))
        if topics:
            return sorted({strip_transport(topic): topic for topic in reversed(topics)}.values())
    return []


def find_amplitude_topic(depth_topic: str, messages: Mapping[str, Any]) -> str | None:
    """Return the intensity topic that has the depth's sensor, size and rectification, if any."""
    depth, depth_words, scores = messages[depth_topic], split_words(depth_topic).split(), {}
    for topic in find_candidate_topics("amplitude", detect_roles(messages)):
        words = split_words(topic).split()
        # A stereo camera's infrared image shows its projector's pattern, not a ToF amplitude.
        if {"infra", "left", "right"} & (set(words) - set(depth_words)):
            continue
        with suppress(InputError):
            size = decode_amplitude(messages[topic]).size
            if is_cloud(depth):  # a one-row cloud may omit points
                has_size = depth.height == 1 or size == depth.width * depth.height
            else:
                has_size = size == decode_depth(depth).size
            if has_size and topic != depth_topic and _is_same_sensor(topic, depth_topic, messages):
                scores[topic] = ("rect" in words) == ("rect" in depth_words), "amplitude" in words
    return max(scores, key=scores.__getitem__, default=None)


def _get_named_role(topic: str) -> str:
    """The last keyword decides, so that /ir_camera/depth is depth and /depth/ir is not."""
    words = re.sub(r"\b(to|in) \w+", "", split_words(strip_transport(topic)))
    if {"truth", "gt", "groundtruth"} & set(words.split()):
        return "truth"
    names = [match.lastgroup or "" for match in _NAME_PATTERN.finditer(words)]
    return names[-1] if names else ""


def _is_same_sensor(first: str, second: str, messages: Mapping[str, Any]) -> bool:
    """Whether two topics share their frame id or their outermost namespace."""
    is_same_frame = messages[first].header.frame_id == messages[second].header.frame_id
    return is_same_frame or first.strip("/").split("/")[0] == second.strip("/").split("/")[0]


def _has_texture(image: np.ndarray) -> bool:
    """Whether the image varies as brightness does: between pixels, between blocks, or in range."""
    values = np.where((image > 0) & (image < 65535), image, np.nan).astype(np.float32)
    if np.count_nonzero(is_valid := np.isfinite(values)) < MIN_SAMPLE_COUNT:
        return False
    low, high = np.percentile(values[is_valid], (10, 90))
    side = max(image.shape[1] // COARSE_WIDTH, 1)
    rows, columns = image.shape[0] // side, image.shape[1] // side
    blocks = values[: rows * side, : columns * side].reshape(rows, side, columns, side).mean((1, 3))
    limit = MAX_COARSE_ROUGHNESS if is_valid.mean() > 0.98 else MAX_COARSE_ROUGHNESS_WITH_HOLES
    blocks = np.nan_to_num(blocks).astype(image.dtype)  # integers keep their quantization margin
    is_rough = _measure_roughness(image) > MAX_ROUGHNESS or _measure_roughness(blocks) > limit
    return is_rough or bool(high > MAX_DEPTH_SPREAD * low)


def _measure_roughness(image: np.ndarray) -> float:
    """Return the median relative second difference of the valid pixels, or 0 for too few."""
    rows = image[:: max(len(image) // 32, 1)].astype(float)
    rows[~((rows > 0) & (rows < 65535))] = np.nan
    quantization = 0 if image.dtype.kind == "f" else 2
    differences = (np.abs(np.diff(rows, 2)) - quantization) / rows[:, 1:-1]
    differences = differences[np.isfinite(differences)]
    return float(np.median(differences)) if differences.size >= MIN_SAMPLE_COUNT else 0


def _matches_cloud(image: np.ndarray, cloud: Any) -> bool | None:
    """Whether the image's quantiles are those of the cloud's x, z or range. None without data."""
    points, values = read_valid_points(decompress_message(cloud))[0], image[np.isfinite(image)]
    if not (len(points) and (values := values[(values > 0) & (values != 65535)]).size):
        return None
    ranges = np.c_[points[:, ::2], np.linalg.norm(points, axis=1)]
    expected, actual = (np.percentile(a, (10, 50, 90), axis=0).T for a in (ranges, values))
    return any(np.allclose(actual * unit, row, 0.1) for row in expected for unit in (1, 0.001))


def check_depth_unit(raw: np.ndarray, settings: Settings) -> None:
    """Raise `InputError` for implausible depth: millimetres read as metres look like free space."""
    if raw.ndim != 2 or (raw.itemsize == 1 and not settings.depth_scale):
        return  # the pipeline rejects these with a specific message
    stride = max(raw.shape[1] // 32, 1)
    samples = raw[::stride, ::stride]
    saturated = np.inf if raw.dtype.kind == "f" else np.iinfo(raw.dtype).max
    valid = np.sort(samples[(samples > 0) & (samples < saturated)])
    if valid.size < max(samples.size // 100, 1):
        return
    with np.errstate(over="ignore"):
        quantiles = valid[[valid.size // 50, valid.size // 2]]
        nearest, median = convert_to_metres(quantiles, settings.depth_scale) + settings.depth_offset
    is_too_far = median > max(MAX_MEDIAN_DEPTH_M, settings.max_depth)
    if median < MIN_MEDIAN_DEPTH_M or (is_too_far and nearest > MAX_NEAREST_DEPTH_M):
        raise InputError(
            f"a median depth of {median:.4g} m is implausible: set depth_scale to the metres in "
            "one unit, such as 0.001 for millimetres"
        )
