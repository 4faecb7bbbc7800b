"""Time the rig `wide` through `Pipeline` on a GPU backend, with and without the GPU's stages.

usage: python bench/gpu.py cuda|tensorrt|host

`host` needs no GPU. It measures the CPU time of a frame with the device's work stubbed out:
everything that the host does, including its copies to pinned memory, but not the driver's calls.
"""

import sys
import time
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import cv2
import numpy as np
from rigs import WIDE

from dmsr_ros import Pipeline, Settings
from dmsr_ros.evaluation.scenes import simulate_scene
from dmsr_ros.pipeline.device.stages import DeviceStages
from dmsr_ros.utils.process import disable_heap_trimming
from dmsr_ros.utils.profiling import record_stage_times

FRAME_COUNT, WARM_UP_COUNT = 140, 40
OUTPUTS = {
    "image": lambda result: result.depth,
    "image, cloud": lambda result: (result.depth, result.cloud()),
    "all outputs": lambda result: (result.depth, result.cloud(), result.obstacles()),
}


def print_frame_times(label, pipeline, depths, rgb, clock=time.perf_counter):
    """Print medians, for single frames and for a stream at a standstill."""
    for is_stream in False, True:
        for name, read_outputs in OUTPUTS.items():
            totals, stages = [], defaultdict(list)
            for index in range(FRAME_COUNT):
                stamp, start = index / 30 if is_stream else None, clock()
                with record_stage_times() as seconds:
                    result = pipeline.process(depths[index % len(depths)], rgb, WIDE, stamp=stamp)
                    read_outputs(result)
                totals.append(clock() - start)
                for stage, value in seconds.items():
                    stages[stage].append(value)
                is_on_gpu, result = result.is_on_gpu, None  # a live result would be downloaded
            parts = ", ".join(f"{key} {1000 * np.median(x):.2f}" for key, x in stages.items())
            print(
                f"{label}, {'GPU' if is_on_gpu else 'CPU'} stages, "
                f"{'stream' if is_stream else 'single'}, {name}: "
                f"{1000 * np.median(totals[WARM_UP_COUNT:]):.2f} ms ({parts})",
                flush=True,
            )


def print_host_times(depths, rgb):
    sys.path.append(str(Path(__file__).parents[1] / "test"))
    import pytest
    from fake_tensorrt import FakeGpu

    cv2.setNumThreads(1)
    with pytest.MonkeyPatch.context() as monkeypatch, TemporaryDirectory() as directory:
        monkeypatch.setenv("XDG_CACHE_HOME", directory)  # no fake engine may reach the real cache
        gpu, pipeline = FakeGpu(monkeypatch), Pipeline(Settings(backend="tensorrt"), offline=True)
        for index in range(8):  # verifies the kernels, at a standstill too
            pipeline.process(depths[index % len(depths)], rgb, WIDE, stamp=index / 30)
        gpu.is_stubbed = True
        with patch("time.perf_counter", time.thread_time):
            print_frame_times("host only", pipeline, depths, rgb, time.thread_time)


def print_gpu_times(backend, depths, rgb, models=("realtime", "accurate")):
    for model in models:
        for context in nullcontext(), patch.object(DeviceStages, "run_stages", lambda *_: None):
            pipeline = Pipeline(Settings(model=model, backend=backend), offline=True)
            with context:
                print_frame_times(f"{model} on {backend}", pipeline, depths, rgb)
            pipeline.close()


if __name__ == "__main__":
    disable_heap_trimming()
    scene = simulate_scene(WIDE)
    frames = [scene.measure_depth_mm(seed) for seed in range(8)], scene.rgb
    print_host_times(*frames) if sys.argv[1] == "host" else print_gpu_times(sys.argv[1], *frames)
