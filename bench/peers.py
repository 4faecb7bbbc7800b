"""Error against time, for our models and OpenCV's filters. Needs opencv-contrib and matplotlib.

python bench/peers.py DIRECTORY PLOT.png   # DIRECTORY has rgb/, depth/ and tof_x4/
"""

import sys
import time
from pathlib import Path

import cv2
import numpy as np

from dmsr_ros import Upsampler
from dmsr_ros.files import read_depth
from dmsr_ros.files.datasets import find_examples
from dmsr_ros.geometry.depth_metrics import compute_depth_errors
from dmsr_ros.geometry.holes import fill_from_nearest, get_valid_mask
from dmsr_ros.utils.process import disable_heap_trimming


def upsample_bicubic(coarse, rgb):
    """With our filling of holes, which the filters lack."""
    filled = fill_from_nearest(coarse, get_valid_mask(coarse))
    return cv2.resize(filled, rgb.shape[1::-1], interpolation=cv2.INTER_CUBIC)


def apply_guided_filter(coarse, rgb):
    return cv2.ximgproc.guidedFilter(rgb, upsample_bicubic(coarse, rgb), 2, 100)


def apply_fast_global_smoother(coarse, rgb):
    return cv2.ximgproc.fastGlobalSmootherFilter(rgb, upsample_bicubic(coarse, rgb), 2, 12)


def apply_joint_bilateral(coarse, rgb):
    return cv2.ximgproc.jointBilateralFilter(
        rgb.astype(np.float32), upsample_bicubic(coarse, rgb), 9, 30, 2
    )


def apply_weighted_median(coarse, rgb):
    return cv2.ximgproc.weightedMedianFilter(rgb, upsample_bicubic(coarse, rgb), 3, sigma=25)


PEERS = {
    peer.__name__.removeprefix("apply_").replace("_", " "): peer
    for peer in (
        apply_guided_filter,
        apply_fast_global_smoother,
        apply_joint_bilateral,
        apply_weighted_median,
    )
}


def measure_median_ms(function, *arguments):
    time.sleep(0.2)  # for other libraries' threads to stop spinning
    function(*arguments)
    times, end = [], time.monotonic() + 0.7
    while len(times) < 3 or time.monotonic() < end:
        start = time.perf_counter()
        function(*arguments)
        times.append(1000 * (time.perf_counter() - start))
    return float(np.median(times))


def score_method(method, frames):
    errors = [
        compute_depth_errors(method(coarse, rgb), coarse, truth) for coarse, truth, rgb in frames
    ]
    coarse, _, rgb = frames[0]
    rmse, flying = (np.mean([row[key] for row in errors]) for key in ("rmse", "ghosts"))
    return measure_median_ms(method, coarse, rgb), rmse, flying


def plot_results(results, path):
    from matplotlib.figure import Figure

    figure = Figure((7, 4.2), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="ms for a VGA frame", ylabel="RMSE in cm")
    for name, (ms, rmse, _) in results.items():
        axes.plot(ms, rmse, "o", color="grey" if name in (*PEERS, "bicubic") else "tab:blue")
        is_left = name.startswith("fast")  # it lies right beside the guided filter
        offset, anchor = ((-7, -3), "right") if is_left else ((0, 6), "center")
        axes.annotate(name, (ms, rmse), offset, textcoords="offset points", ha=anchor, size=9)
    axes.margins(0.1)
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)


def main(directory, plot_path):
    frames = [
        (read_depth(directory / "tof_x4" / example.truth_path.name), *example.read_images())
        for example in find_examples(directory)
    ]
    ours = {name: Upsampler(name, "cpu") for name in ("realtime", "accurate", "idfe", "patch")}
    results = {}
    for name, method in (ours | PEERS | {"bicubic": upsample_bicubic}).items():
        results[name] = score_method(method, frames)
        print(
            "{:22}{:7.1f} ms, RMSE {:.2f}, flying pixels {:.1f}".format(name, *results[name]),
            flush=True,
        )
    plot_results(results, plot_path)


if __name__ == "__main__":
    disable_heap_trimming()
    main(*map(Path, sys.argv[1:]))
