"""The disk cache of GPU machine code. Each file has a checksum: damaged code may crash a driver."""

import hashlib
import os
from pathlib import Path

from dmsr_ros.inference.backend import BackendError
from dmsr_ros.utils.filesystem import write_file

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def get_cache_directory() -> Path:
    """Return the directory of engines and kernels, which may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dmsr_ros"


def read_cache_file(path: Path) -> bytes:
    """Return the content. Raises `OSError`, or `BackendError` if the file is damaged."""
    stored = path.read_bytes()
    checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    if hashlib.sha256(content).digest() != checksum:
        raise BackendError("checksum mismatch")
    return content


def write_cache_file(path: Path, content: bytes) -> None:
    """Replace `path` atomically. Raises `OSError`."""
    write_file(path, hashlib.sha256(content).digest() + content)
