"""Limits on the size of input images."""

from dmsr_ros.utils.errors import InputError

MAX_SIDE = 16384
MAX_PIXELS = 1 << 26  # 67 megapixels: twice 8K
MAX_RATIO = 16  # of the output size to the depth size


def check_size(width: int, height: int, description: str) -> None:
    """Raise `InputError`, starting with `description`, if the image is empty or too large."""
    if min(width, height) < 1:
        raise InputError(f"{description} is empty ({width}x{height})")
    if max(width, height) > MAX_SIDE or width * height > MAX_PIXELS:
        raise InputError(
            f"{description} is {width}x{height}: the limit is {MAX_SIDE} a side and "
            f"{MAX_PIXELS // 10**6} megapixels"
        )
