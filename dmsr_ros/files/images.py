"""Image and cloud codecs. Bad content raises `InputError`, and files are replaced atomically."""

import io
import warnings
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from dmsr_ros.utils.errors import InputError
from dmsr_ros.utils.filesystem import write_file
from dmsr_ros.utils.limits import check_size

PNG_SIGNATURE = b"\x89PNG"


def decode_image(data: bytes, description: str, flags: int = cv2.IMREAD_UNCHANGED) -> np.ndarray:
    """Return pixels in OpenCV's channel order. The size in the header is checked first."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            width, height = Image.open(io.BytesIO(data)).size
    except Image.DecompressionBombError as error:
        raise InputError(f"{description} claims a size beyond the limit") from error
    except (OSError, ValueError) as error:
        raise InputError(f"{description} is not a readable image") from error
    check_size(width, height, description)
    image = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    if image is None:
        raise InputError(f"{description} is cut off or damaged")
    return image


def read_rgb(path: str | Path) -> np.ndarray:
    """Return uint8 (height, width, 3) as stored: depth does not follow the EXIF orientation."""
    flags = cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION
    return cv2.cvtColor(decode_image(Path(path).read_bytes(), str(path), flags), cv2.COLOR_BGR2RGB)


def read_disparity(path: str | Path) -> np.ndarray:
    """Return 8-bit levels divided by 100, so that an error in centimetres is one in levels."""
    levels = decode_image(Path(path).read_bytes(), str(path), cv2.IMREAD_GRAYSCALE)
    return levels.astype(np.float32) / 100


def read_raw_depth(path: str | Path) -> np.ndarray:
    """Return (height, width) from an image or .npy file, in its stored type and unit."""
    if Path(path).suffix.lower() == ".npy":
        try:
            raw = np.load(path, mmap_mode="r", allow_pickle=False).squeeze()
        except (ValueError, EOFError, AttributeError) as error:
            raise InputError(f"{path} is not a readable array of numbers") from error
    else:
        raw = decode_image(Path(path).read_bytes(), str(path))
    if raw.ndim != 2 or raw.dtype.kind not in "uif" or raw.itemsize == 1:
        raise InputError(
            f"{path} holds {raw.dtype} {raw.shape}: depth is one channel of 16-bit millimetres "
            "or float metres"
        )
    check_size(raw.shape[1], raw.shape[0], str(path))
    return np.array(raw)


def read_depth(path: str | Path) -> np.ndarray:
    """Return float32 (height, width) in metres, from integer millimetres or float metres."""
    return convert_to_metres(read_raw_depth(path))


def convert_to_metres(raw: np.ndarray, scale: float = 0) -> np.ndarray:
    """`scale` is metres per unit. With 0, integers are millimetres and floats are metres."""
    return raw.astype(np.float32) / (1 / (scale or (1 if raw.dtype.kind == "f" else 0.001)))


def convert_to_millimetres(depth: np.ndarray) -> np.ndarray:
    """Return uint16, with 0 for NaN and for depth beyond 65.535 m."""
    millimetres = np.rint(depth * 1000)
    millimetres[~(millimetres <= 65535)] = 0
    return millimetres.astype(np.uint16)


def write_depth(path: str | Path, depth: np.ndarray) -> None:
    """Write (height, width) metres to a .png in millimetres, or to a .npy in metres."""
    if (suffix := Path(path).suffix.lower()) == ".png":
        write_png(path, convert_to_millimetres(np.maximum(depth, 0)))  # -inf marks "too near"
    elif suffix == ".npy":
        np.save(buffer := io.BytesIO(), depth)
        write_file(Path(path), buffer.getvalue())
    else:
        raise InputError(f"{path} must end in .png (millimetres) or .npy (metres)")


def write_png(path: str | Path, image: np.ndarray) -> None:
    """Write a grey (height, width) or RGB (height, width, 3) image."""
    _, data = cv2.imencode(".png", image if image.ndim == 2 else image[..., ::-1])
    write_file(Path(path), data.tobytes())


def write_ply(path: str | Path, cloud: np.ndarray) -> None:
    """Write the finite points of `Result.cloud()` as a binary PLY file with colours."""
    points = cloud[np.isfinite(cloud["z"])]
    properties = "float x", "float y", "float z", "uchar red", "uchar green", "uchar blue"
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(points)}"]
    header += [f"property {entry}" for entry in properties] + ["end_header\n"]
    vertices = points.view(np.uint8).reshape(-1, 16)[:, [*range(12), 14, 13, 12]]  # BGRA to RGB
    write_file(Path(path), "\n".join(header).encode() + vertices.tobytes())
