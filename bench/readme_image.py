"""One real frame beside the filtered sensor: the README's image.

usage: python bench/image_path.py DIRECTORY IMAGE   # a recording with its calibration
"""

import sys
from pathlib import Path

import cv2

from dmsr_ros.evaluation.inputs import PipelineCache
from dmsr_ros.evaluation.scoring import score_models
from dmsr_ros.evaluation.sensor_filter import FILTERED
from dmsr_ros.evaluation.sources import DirectorySource
from dmsr_ros.evaluation.visualization import render_comparison
from dmsr_ros.settings import Settings

directory, image_path = sys.argv[1:]
source = DirectorySource(Path(directory), 4, "auto", 1, Settings(calibration=directory), 0)
with PipelineCache() as pipelines:
    case = score_models(source, ["realtime"], pipelines, 4, "auto")
print(*case.metrics["summary"].values(), sep="\n")
image = render_comparison(case.shown[0], (FILTERED, "realtime"))
cv2.imwrite(image_path, image[: len(image) // 2, :, ::-1], [cv2.IMWRITE_JPEG_QUALITY, 88])
