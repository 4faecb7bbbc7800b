"""sensor_msgs/Image and CompressedImage to arrays. Malformed messages raise `InputError`."""

import io
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import cv2
import numpy as np
from PIL import Image

from dmsr_ros.files.images import PNG_SIGNATURE
from dmsr_ros.transport import compressed
from dmsr_ros.utils.errors import InputError
from dmsr_ros.utils.limits import check_size

_SINGLE_CHANNEL_DTYPES = {"mono8": "u1", "8UC1": "u1", "mono16": "u2", "16UC1": "u2"}
_SINGLE_CHANNEL_DTYPES |= {"16SC1": "i2", "32SC1": "i4", "32FC1": "f4", "64FC1": "f8"}
_PLANAR_YUV = {"nv12": cv2.COLOR_YUV2RGB_NV12, "nv21": cv2.COLOR_YUV2RGB_NV21}
_COLOUR_FORMATS: dict[str, tuple[str, int, int | None]] = {  # dtype, channels, conversion to RGB
    name.format(bits): (f"u{bits // 8}", channel_count, conversion)
    for names, channel_count, conversion in (
        ("rgb{}", 3, None),
        ("bgr{} {}UC3", 3, cv2.COLOR_BGR2RGB),  # OpenCV's type names imply its channel order
        ("rgba{}", 4, cv2.COLOR_RGBA2RGB),
        ("bgra{} {}UC4", 4, cv2.COLOR_BGRA2RGB),
        ("mono{} {}UC1", 1, cv2.COLOR_GRAY2RGB),
        # OpenCV names a Bayer pattern by its second row, from the second pixel on.
        ("bayer_rggb{}", 1, cv2.COLOR_BayerBG2RGB),
        ("bayer_bggr{}", 1, cv2.COLOR_BayerRG2RGB),
        ("bayer_gbrg{}", 1, cv2.COLOR_BayerGR2RGB),
        ("bayer_grbg{}", 1, cv2.COLOR_BayerGB2RGB),
    )
    for name in names.split()
    for bits in (8, 16)
}
_COLOUR_FORMATS |= dict.fromkeys(("yuv422", "uyvy"), ("u1", 2, cv2.COLOR_YUV2RGB_UYVY))
_COLOUR_FORMATS |= dict.fromkeys(("yuv422_yuy2", "yuyv"), ("u1", 2, cv2.COLOR_YUV2RGB_YUY2))


def get_image_size(message: Any) -> tuple[int, int] | None:
    """Return (width, height) without decoding. None for clouds and bad images."""
    if hasattr(message, "point_step"):
        return None
    if hasattr(message, "width") and len(message.data) >= message.width * message.height > 0:
        return int(message.width), int(message.height)
    if getattr(message, "format", "") == "zstd" and len(message.data) >= 8:
        height, width = np.frombuffer(message.data, "<u4", 2).tolist()
        return width, height
    return _read_file_size(message.data)


def decode_depth(message: Any) -> np.ndarray:
    """Return (height, width) in the driver's type and unit. Also reads confidence images."""
    message = _unwrap_payload(message)
    if hasattr(message, "format"):
        return compressed.decode_depth(message)
    if message.encoding not in _SINGLE_CHANNEL_DTYPES:
        raise InputError(
            f"encoding {message.encoding!r} is not depth: expected 16UC1, mono16 or 32FC1"
        )
    return _view_pixels(message, _SINGLE_CHANNEL_DTYPES[message.encoding], 1)


def decode_amplitude(message: Any) -> np.ndarray:
    """Return (height, width) in the driver's type and unit. Unlike depth, it may be a JPEG."""
    message = _unwrap_payload(message)
    if hasattr(message, "format") and bytes(message.data[:3]) == compressed.JPEG_SIGNATURE:
        return cv2.cvtColor(decode_rgb(message), cv2.COLOR_RGB2GRAY)
    return decode_depth(message)


def decode_rgb(message: Any) -> np.ndarray:
    """Return (height, width, 3) uint8 RGB, possibly as a view of the message's data."""
    message = _unwrap_payload(message)
    if hasattr(message, "format"):
        image, encoding = compressed.decode_colour(message)
    elif (encoding := message.encoding) in _COLOUR_FORMATS:
        image = _view_pixels(message, *_COLOUR_FORMATS[encoding][:2])
    elif encoding in (*_PLANAR_YUV, "nv24"):
        return _decode_planar(message)
    else:
        return _decode_with_cv_bridge(message)
    if image.dtype == np.uint16:  # sensors of 10 or 12 bits fill only the low bits
        bit_count = max(int(image.max()).bit_length(), 8)
        image = cv2.convertScaleAbs(image, alpha=255 / (2**bit_count - 1))
    conversion = _COLOUR_FORMATS[encoding][2]
    return image if conversion is None else _convert_colour(image, conversion, encoding)


def _read_file_size(data: Any) -> tuple[int, int] | None:
    with suppress(OSError, ValueError, Image.DecompressionBombError):
        return Image.open(io.BytesIO(data), formats=("JPEG", "PNG", "TIFF")).size
    return None


def _unwrap_payload(message: Any) -> Any:
    """Undo `zstd`, and treat an Image whose data is a JPEG or PNG file as a CompressedImage."""
    message = compressed.decompress_message(message)
    is_file = bytes(message.data[:4]).startswith((compressed.JPEG_SIGNATURE, PNG_SIGNATURE))
    if is_file and hasattr(message, "encoding") and _read_file_size(message.data):
        return SimpleNamespace(format=f"{message.encoding}; jpeg or png", data=message.data)
    return message


def _view_pixels(message: Any, kind: str, channel_count: int, row_count: int = 0) -> np.ndarray:
    """Return the pixels in native byte order without row padding, copying only if necessary."""
    height, width, step = row_count or message.height, message.width, message.step
    check_size(width, message.height, f"the {message.encoding} image")
    dtype = np.dtype((">" if message.is_bigendian else "<") + kind)
    strides = step, channel_count * dtype.itemsize, dtype.itemsize
    if step < width * strides[1]:
        raise InputError(f"step {step} is too small for {width} pixels of {message.encoding}")
    if (byte_count := len(message.data)) < height * step:
        raise InputError(f"the image has {byte_count} bytes, and its size needs {height * step}")
    image = np.ndarray((height, width, channel_count), dtype, message.data, 0, strides)
    return np.require(image[..., 0] if channel_count == 1 else image, kind, ["C", "A"])


def _convert_colour(image: np.ndarray, conversion: int, encoding: str) -> np.ndarray:
    try:
        return cv2.cvtColor(image, conversion)
    except cv2.error as error:
        raise InputError(f"shape {image.shape} is not valid for {encoding}") from error


def _decode_planar(message: Any) -> np.ndarray:
    height, width, step = message.height, message.width, message.step
    if message.encoding in _PLANAR_YUV:
        planes = _view_pixels(message, "u1", 1, height + (height + 1) // 2)
        return _convert_colour(planes, _PLANAR_YUV[message.encoding], message.encoding)
    # NV24 has full-size chroma, which OpenCV cannot read, so it is repacked as 4:2:2.
    luma = _view_pixels(message, "u1", 1, 3 * height)[:height]
    chroma = np.ndarray((height, width, 2), "u1", message.data, height * step, (2 * step, 2, 1))
    packed = np.dstack([luma, chroma[:, ::2].reshape(height, -1)[:, :width]])
    return _convert_colour(packed, cv2.COLOR_YUV2RGB_YUY2, message.encoding)


def _decode_with_cv_bridge(message: Any) -> np.ndarray:
    check_size(message.width, message.height, "the colour image")
    try:
        from cv_bridge import CvBridge

        return np.asarray(CvBridge().imgmsg_to_cv2(message, "rgb8"))
    except (ImportError, TypeError, RuntimeError) as error:  # CvBridgeError is a TypeError
        raise InputError(f"colour encoding {message.encoding!r} cannot be read: {error}") from error
