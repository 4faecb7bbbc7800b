"""The path of one frame, with a module for each step."""

from dmsr_ros.pipeline.pipeline import Pipeline
from dmsr_ros.pipeline.result import PreprocessedFrame, Result

__all__ = ["Pipeline", "PreprocessedFrame", "Result"]
