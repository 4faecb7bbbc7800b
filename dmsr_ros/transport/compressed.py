"""Codecs of image_transport and point_cloud_transport: JPEG, PNG, RVL, zlib and Zstandard."""

import struct
import zlib
from types import SimpleNamespace
from typing import Any

import numpy as np
import zstandard

from dmsr_ros.files.images import PNG_SIGNATURE, decode_image
from dmsr_ros.utils.errors import InputError
from dmsr_ros.utils.jit import jit
from dmsr_ros.utils.limits import check_size

JPEG_SIGNATURE = b"\xff\xd8\xff"
MAX_DECOMPRESSED_BYTES = 1 << 28
_DEPTH_HEADER = struct.Struct("<iffII")  # format, A and B of inverse depth; RVL's width and height
_ZSTD_HEADER = struct.Struct("<IIBII")  # height, width, is_bigendian, step, encoding length
_CLOUD_FIELDS = "header", "height", "width", "fields", "is_bigendian", "point_step", "row_step"


def decode_colour(message: Any) -> tuple[np.ndarray, str]:
    """Return a CompressedImage's pixels and their ROS encoding. Raises `InputError`."""
    image = decode_image(bytes(message.data), f"the compressed colour image ({message.format})")
    if image.dtype.kind != "u" or image.itemsize > 2:
        raise InputError(f"the compressed colour image holds {image.dtype}")
    if image.ndim == 3:
        return image, "bgr8" if image.shape[2] == 3 else "bgra8"
    pattern = message.format.strip()[:10]
    is_bayer = pattern in ("bayer_rggb", "bayer_bggr", "bayer_gbrg", "bayer_grbg")
    return image, f"{pattern}8" if is_bayer else "mono8"


def decode_depth(message: Any) -> np.ndarray:
    """Return a `compressed` or `compressedDepth` image as stored. Raises `InputError`."""
    data = bytes(message.data)
    if data.startswith(JPEG_SIGNATURE) and "compressedDepth" not in message.format:
        raise InputError(
            "JPEG depth has lost its values: use the topic that ends in /compressedDepth, "
            "or the raw image, instead of /compressed"
        )
    if "compressedDepth" not in message.format or data.startswith(PNG_SIGNATURE):
        return decode_image(data, "the compressed depth image")
    if len(data) < _DEPTH_HEADER.size:
        raise InputError("the compressedDepth message is shorter than its header")
    _, a, b, width, height = _DEPTH_HEADER.unpack_from(data)
    if data.startswith(PNG_SIGNATURE, 12):
        stored = decode_image(data[12:], "the compressedDepth image")
    else:
        check_size(width, height, "the RVL depth image")
        words = np.frombuffer(data, "<u4", len(data) // 4)[_DEPTH_HEADER.size // 4 :].copy()
        stored = np.zeros((height, width), np.uint16)
        if not _decode_rvl(words, stored.reshape(-1)):
            raise InputError("the RVL depth image is truncated or damaged")
    if not message.format.startswith("32F"):
        return stored
    if not (0 < a < np.inf and np.isfinite(b)):
        raise InputError(f"the compressedDepth header has no valid inverse depth (A={a}, B={b})")
    with np.errstate(divide="ignore", over="ignore"):
        return np.where(stored > 0, a / (stored.astype(np.float32) - b), np.float32(np.nan))


@jit
def _read_varint(words: np.ndarray, position: int) -> tuple[int, int]:
    """Return the value at nibble `position` (-1 if truncated), and the position after it."""
    value = 0
    for shift in range(0, 33, 3):
        if position >= 8 * len(words):
            break
        nibble = int(words[position // 8]) >> (28 - 4 * (position % 8)) & 15
        position += 1
        value |= (nibble & 7) << shift
        if nibble < 8:
            return value, position
    return -1, position


@jit
def _decode_rvl(words: np.ndarray, depth: np.ndarray) -> bool:
    """Wilson's run-length, variable-length coding. Fills `depth`, and returns success."""
    position, index, previous = 0, 0, 0
    while index < len(depth):
        zero_count, position = _read_varint(words, position)
        value_count, position = _read_varint(words, position)
        if min(zero_count, value_count) < 0 or index + zero_count + value_count > len(depth):
            return False
        index += zero_count
        for _ in range(value_count):
            zigzag, position = _read_varint(words, position)
            if zigzag < 0:
                return False
            previous = (previous + ((zigzag >> 1) ^ -(zigzag & 1))) & 0xFFFF
            depth[index] = previous
            index += 1
    return True


def decompress_message(message: Any) -> Any:
    """Return the Image or PointCloud2 inside a `zstd` or `zlib` message; others pass through."""
    if hasattr(message, "compressed_data"):
        size = message.height * max(message.row_step, message.width * message.point_step)
        data = _decompress_bytes(bytes(message.compressed_data), size, f"{message.format} cloud")
        return SimpleNamespace(data=data, **{key: getattr(message, key) for key in _CLOUD_FIELDS})
    if getattr(message, "format", "") != "zstd":
        return message
    if len(data := bytes(message.data)) < _ZSTD_HEADER.size:
        raise InputError("the zstd image is shorter than its header")
    height, width, is_bigendian, step, length = _ZSTD_HEADER.unpack_from(data)
    start = _ZSTD_HEADER.size + length
    return SimpleNamespace(
        header=message.header, height=height, width=width, is_bigendian=is_bigendian, step=step,
        encoding=data[_ZSTD_HEADER.size : start].decode(errors="replace"),
        data=_decompress_bytes(data[start:], 3 * height * step, "zstd image"),  # NV24 has 3 planes
    )  # fmt: skip


def _decompress_bytes(data: bytes, max_size: int, description: str) -> bytes:
    """Zstandard, or else gzip, which image_transport's `zstd` plugin writes despite its name."""
    max_size = min(max_size, MAX_DECOMPRESSED_BYTES) + 1
    try:
        if data.startswith(zstandard.FRAME_HEADER):
            return zstandard.ZstdDecompressor().stream_reader(data).read(max_size)
        decompressor = zlib.decompressobj(zlib.MAX_WBITS | 32)
        output = decompressor.decompress(data, max_size)
    except (zlib.error, zstandard.ZstdError) as error:
        raise InputError(f"the {description} is not valid zstd or zlib data: {error}") from error
    if not decompressor.eof:
        raise InputError(f"the {description} is truncated, or larger than its header states")
    return output
