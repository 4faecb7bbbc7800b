"""Time each stage that a frame passes in the node, on this machine."""

import multiprocessing
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from itertools import count, cycle
from typing import NamedTuple

import cv2
import numpy as np
import psutil

from dmsr_ros.bags.message_types import get_standard_typestore, make_header, make_message
from dmsr_ros.evaluation.scenes import make_typical_rig, simulate_scene
from dmsr_ros.geometry.rig import Rig
from dmsr_ros.pipeline import Pipeline
from dmsr_ros.settings import Settings
from dmsr_ros.transport.images import decode_depth, decode_rgb
from dmsr_ros.transport.outputs import (
    make_dense_message,
    make_image_message,
    make_obstacles_message,
)
from dmsr_ros.utils.image_ops import resize_nearest
from dmsr_ros.utils.process import disable_heap_trimming
from dmsr_ros.utils.profiling import profile_stage, record_stage_times

STAGES = (
    *("decode", "clean", "steady", "register", "prepare"),
    *("network", "guard", "obstacles", "cloud", "publish"),
)
COLUMNS = (*STAGES, "other", "total", "host")  # the host does all but `network`
MAX_FRAME_TIME_S = 2.0  # larger sizes are skipped
MAX_RENDER_WIDTH = 1280  # larger scenes are enlarged copies, since tracing them takes too long
NOISY_FRAME_COUNT, PERIOD_S = 4, 1 / 30  # the frames repeat cyclically
Size = tuple[int, int]  # width, height


class Timing(NamedTuple):
    """The result for one size. The fields are the keys of `dmsr benchmark --json`."""

    size: Size
    registered: bool
    frames: int
    median_ms: dict[str, float]  # of each of `COLUMNS`
    p99_ms: dict[str, float]
    cpu_ms: float  # of all threads, for a frame
    memory_mb: float

    def format_row(self) -> str:
        """Return a line with the size, `COLUMNS`, the total's p99, the CPU time and the memory."""
        case = "{}x{} {}".format(*self.size, "aligned" if self.registered else "beside")
        stages = "".join(f"{ms:10.1f}" for ms in (*self.median_ms.values(), self.p99_ms["total"]))
        return f"{case:20}{stages}{self.cpu_ms:8.1f}{self.memory_mb:7.0f}"


class Clip(NamedTuple):
    """A few noisy frames of a static scene."""

    rig: Rig
    depths: list[np.ndarray]
    amplitude: np.ndarray
    rgb: np.ndarray
    registered: bool


def run_benchmark(
    settings: Settings, sizes: Sequence[Size], ratio: float, seconds: float, *, aligned: bool
) -> Iterator[Timing]:
    """Time `sizes` in ascending order for `seconds` each, in a new process to isolate its memory.

    `ratio` is colour to depth. With `aligned`, each size is also timed with registered depth.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        last = None
        for size in sorted(sizes, key=lambda size: size[0] * size[1]):
            if last and not _is_affordable(size, last):
                return
            for registered in (True, False) if aligned else (False,):
                clip = _render_clip(size, ratio, registered)
                last = process.submit(_time_clip, settings, clip, seconds).result()
                yield last


@cache
def _render_clip(size: Size, ratio: float, registered: bool) -> Clip:
    def make_rig(zoom: float) -> Rig:
        depth, colour = (
            (max(2, round(size[0] * scale)), max(2, round(size[1] * scale)))
            for scale in (zoom / ratio, zoom)
        )
        return make_typical_rig(depth, colour, aligned=registered)

    rig, scene = make_rig(1), simulate_scene(make_rig(min(1, MAX_RENDER_WIDTH / size[0])))
    depths = [
        resize_nearest(scene.measure_depth_mm(n), rig.depth.size) for n in range(NOISY_FRAME_COUNT)
    ]
    amplitude = resize_nearest(scene.tof.amplitude, rig.depth.size)
    return Clip(rig, depths, amplitude, cv2.resize(scene.rgb, rig.rgb.size), registered)


def _is_affordable(size: Size, last: Timing) -> bool:
    growth = size[0] * size[1] / (last.size[0] * last.size[1])
    fits = growth * last.memory_mb * 1e6 < psutil.virtual_memory().available
    return fits and growth * last.median_ms["total"] < 1000 * MAX_FRAME_TIME_S


@cache
def _get_pipeline(settings: Settings) -> Pipeline:
    disable_heap_trimming()
    return Pipeline(settings, offline=True)


def _time_clip(settings: Settings, clip: Clip, seconds: float) -> Timing:
    pipeline, header = _get_pipeline(settings), make_header(0, "camera")
    depths = cycle(make_image_message(make_message, header, x, "16UC1") for x in clip.depths)
    colour = make_image_message(make_message, header, clip.rgb[..., ::-1].copy(), "bgr8")
    stamps = count(PERIOD_S, PERIOD_S)

    def time_frame() -> list[float]:
        depth, start = next(depths), time.perf_counter()
        with record_stage_times() as durations:
            with profile_stage("decode"):
                images = decode_depth(depth), decode_rgb(colour)
            preprocessed = pipeline.sense(
                images[0], clip.rig, amplitude=clip.amplitude, stamp=next(stamps)
            )
            obstacles = make_obstacles_message(make_message, header, preprocessed.obstacles())
            result = pipeline.upsample(preprocessed, images[1])
            dense, _ = result.depth, result.rgb  # their stages must not nest in those below
            with profile_stage("cloud"):
                cloud = make_dense_message(make_message, "upsampled/points", header, result, 1)
            with profile_stage("publish"):
                image = make_image_message(make_message, header, dense, "32FC1")
                for message in obstacles, cloud, image:
                    get_standard_typestore().serialize_cdr(message, message.__msgtype__)
        total, stages = time.perf_counter() - start, [durations[name] for name in STAGES]
        return [*stages, total - sum(stages), total, total - durations["network"]]

    for _ in range(2):  # these compile, or build an engine
        time_frame()
    frames: list[list[float]] = []
    end, cpu = time.monotonic() + seconds, time.process_time()
    while len(frames) < 3 or time.monotonic() < end:
        frames.append(time_frame())
    cpu_ms = 1000 * (time.process_time() - cpu) / len(frames)
    percentiles_ms = (1000 * np.percentile(frames, [50, 99], 0)).tolist()
    median, p99 = (dict(zip(COLUMNS, row, strict=True)) for row in percentiles_ms)
    memory_mb = psutil.Process().memory_info().rss / 1e6
    return Timing(clip.rig.rgb.size, clip.registered, len(frames), median, p99, cpu_ms, memory_mb)
