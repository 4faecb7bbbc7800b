"""Print the extra pip requirements of this machine, for an environment with system packages."""

import ctypes
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

JETSON_RELEASE_FILE = Path("/etc/nv_tegra_release")


def get_cuda_major_version() -> int:
    """Return the CUDA major version that the driver supports, or 0 without a driver."""
    version = ctypes.c_int(0)
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


def list_requirements() -> list[str]:
    requirements = []
    with suppress(ImportError):
        import numpy

        if numpy.__version__.startswith("1."):  # the system's OpenCV and ROS were built against it
            requirements.append("numpy<2")
    if not find_spec("cv2"):
        requirements.append("opencv-python-headless")
    has_tensorrt, is_jetson = bool(find_spec("tensorrt")), JETSON_RELEASE_FILE.exists()
    if (has_tensorrt or is_jetson) and (cuda_major := get_cuda_major_version()):
        requirements += [f"cuda-bindings=={cuda_major}.*", f"numba-cuda[cu{cuda_major}]>=0.30"]
    if is_jetson and not has_tensorrt:
        print("TensorRT is missing: sudo apt install python3-libnvinfer", file=sys.stderr)
    return requirements


if __name__ == "__main__":
    print(*list_requirements())
