"""Colour-guided upsampling of time-of-flight depth."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dmsr_ros.geometry.camera import Camera
    from dmsr_ros.geometry.rig import Pose, Rig
    from dmsr_ros.pipeline import Pipeline
    from dmsr_ros.pipeline.upsampler import Upsampler
    from dmsr_ros.settings import Settings

__all__ = ["Camera", "Pipeline", "Pose", "Rig", "Settings", "Upsampler"]
_MODULES = {
    "Camera": "geometry.camera",
    "Pipeline": "pipeline",
    "Pose": "geometry.rig",
    "Rig": "geometry.rig",
    "Settings": "settings",
    "Upsampler": "pipeline.upsampler",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `dmsr --help` does not wait for NumPy and OpenCV.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
