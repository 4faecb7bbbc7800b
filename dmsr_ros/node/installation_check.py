"""Checks of libraries, runtimes and models for `dmsr doctor`. Each is imported only when tested."""

import logging
from collections.abc import Iterator
from contextlib import closing
from importlib import import_module
from typing import Literal, NamedTuple

from dmsr_ros.models import MODELS, is_guided_model, model_files
from dmsr_ros.settings import NAMED_BACKENDS, Settings
from dmsr_ros.utils.process import hide_module

_REQUIRED_MODULES = "numpy", "cv2", "numba", "onnx", "PIL", "psutil", "rosbags", "scipy", "skimage"
_PACKAGE_NAMES = {"cv2": "opencv-python-headless", "PIL": "pillow", "skimage": "scikit-image"}
_ROS_FEATURES = {  # by the module that each needs
    "rclpy": "the node",
    "tf2_msgs.msg": "extrinsics and odometry from TF",
    "message_filters": "sync:=approximate and exact",
    "launch_ros": "the launch file",
}


class Finding(NamedTuple):
    """One line of the output of `dmsr doctor`."""

    level: Literal["ok", "note", "FAULT"]
    subject: str
    text: str


def check_libraries() -> Iterator[Finding]:
    """Import each library. A missing ROS module is only a note."""
    logger_class = logging.getLoggerClass()
    for name in (*_REQUIRED_MODULES, *_ROS_FEATURES):
        try:
            with hide_module("coverage"):  # Numba fails beside an old one
                module = import_module(name)
        except Exception as error:  # a build for another NumPy raises more than ImportError
            if name in _ROS_FEATURES:
                yield Finding("note", name, f"{error}; for {_ROS_FEATURES[name]}, source ROS 2")
            else:
                package = _PACKAGE_NAMES.get(name, name)
                yield Finding("FAULT", name, f"{error}: pip install {package}")
        else:
            yield Finding("ok", name, getattr(module, "__version__", "imports"))
    logging.setLoggerClass(logger_class)  # that of `launch` does not propagate records


def check_runtimes() -> Iterator[Finding]:
    """Load a network in each CPU runtime that the `cpu` backend may use."""
    from dmsr_ros.inference.runtimes import ONNX_RUNTIME, get_runtime_error
    from dmsr_ros.inference.selection import get_preferred_cpu_runtime

    for name in dict.fromkeys((get_preferred_cpu_runtime(), ONNX_RUNTIME)):
        if error := get_runtime_error(name):
            yield Finding("FAULT", name, f"{error}: pip install another release of {name}")
        else:
            yield Finding("ok", name, "loads a network")


def check_models(settings: Settings) -> Iterator[Finding]:
    """Look for the shipped weights, and run the model on each backend, and its fallback."""
    missing = [path.name for model in MODELS for path in model_files(model) if not path.is_file()]
    if missing:
        yield Finding("FAULT", "weights", f"{', '.join(missing)} not found: reinstall dmsr_ros")
    for backend in NAMED_BACKENDS if is_guided_model(settings.model) else ["cpu"]:
        is_required = backend in ("cpu", settings.backend)
        yield _check_model(settings.model, backend, is_required=is_required)
    if settings.model != "patch":
        yield _check_model("patch", "cpu", is_required=settings.allow_fallback)


def _check_model(model: str, backend: str, *, is_required: bool) -> Finding:
    import numpy as np

    from dmsr_ros import Upsampler
    from dmsr_ros.inference.backend import RejectedModelError

    subject, rgb = f"{model} on {backend}", np.full((480, 640, 3), 99, np.uint8)
    try:
        with closing(Upsampler(model, backend)) as upsampler:
            depth = upsampler(np.full((120, 160), 2, np.float32), rgb)
    except (ValueError, OSError, RuntimeError) as error:
        is_required |= isinstance(error, RejectedModelError)  # `auto` would leave the GPU unused
        return Finding("FAULT" if is_required else "note", subject, str(error))
    if not np.abs(depth - 2).max() < 0.05:
        return Finding("FAULT", subject, f"a wall at 2 m comes out at up to {depth.max():.2f} m")
    return Finding("ok", subject, "upsamples a frame")
