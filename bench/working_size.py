"""What each reduced working size costs in accuracy, and saves in CPU time.

usage: python bench/working_size.py [MODEL]

The rooms and measures are those of bench/rigs.py, with one aligned rig more.
"""

import sys
import time

import cv2
import numpy as np
from rigs import RIGS, ROOM_COUNT, print_scores, record

from dmsr_ros import Pipeline, Settings
from dmsr_ros.evaluation.scenes import make_typical_rig
from dmsr_ros.pipeline.views import list_reduced_factors

RIGS["160x120, aligned"] = make_typical_rig((160, 120), (640, 480), aligned=True), 0.55, 0.3


def score_rig(name, model):
    frames, seconds = [record(name, seed) for seed in range(ROOM_COUNT)], []
    pipeline = Pipeline(Settings(model=model, backend="cpu", threads=1), offline=True)

    def process_frame(frame):
        start_s = time.process_time()
        result = pipeline.process(frame.depth, frame.rgb, frame.rig, amplitude=frame.amplitude)
        seconds.append(time.process_time() - start_s)
        return result.depth, result.obstacles()

    first = pipeline.process(frames[0].depth, frames[0].rgb, frames[0].rig)
    for max_factor in (0, *list_reduced_factors(first.views)):
        pipeline.limit_working_size(max_factor, first)
        width, height = pipeline.process(frames[0].depth, None, frames[0].rig).working_size
        print_scores(name, f"{width}x{height}", process_frame, frames)
        print(f"  {1000 * np.median(seconds[-ROOM_COUNT:]):.0f} ms on one core, without obstacles")


if __name__ == "__main__":
    cv2.setNumThreads(1)
    for rig_name in RIGS:
        score_rig(rig_name, "".join(sys.argv[1:]) or "realtime")
