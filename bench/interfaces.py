"""Time each interface on a rig that nothing was tuned to, at two lengths, and the CPU runtimes.

python bench/interfaces.py [python] [node] [convert] [evaluate]   # by default all four
python bench/interfaces.py rigs      # one frame of the usual rigs, through Pipeline
python bench/interfaces.py int8      # the network in INT8 and in float32
python bench/interfaces.py aligned   # Upsampler beside OpenCV's filters; needs opencv-contrib
"""

import pickle
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

import cv2
import psutil
from peers import PEERS, measure_median_ms
from rigs import WIDE, make_rig

from dmsr_ros import Pipeline, Settings, Upsampler
from dmsr_ros.bags.message_types import make_header, make_message
from dmsr_ros.bags.writer import BagWriter
from dmsr_ros.evaluation.scenes import make_typical_rig, simulate_scene
from dmsr_ros.geometry.calibration import write_rig
from dmsr_ros.inference.cpu import OnnxRuntimeBackend, OpenVinoBackend
from dmsr_ros.inference.inputs import build_example_inputs
from dmsr_ros.models import model_files
from dmsr_ros.transport.outputs import make_image_message
from dmsr_ros.utils.process import disable_heap_trimming
from dmsr_ros.weights import read_weights

UNTUNED_RIG = make_rig((176, 132, 150), (1032, 772, 830), 0.03, -0.04)
FRAME_COUNTS, PERIOD_NS = (30, 300), 33_000_000
ALIGNED_SIZES = [((640, 480), 4), ((741, 499), 3), ((1280, 720), 2.5), ((3840, 2160), 6)]
USUAL_RIGS = (
    make_rig((100, 100, 85), (640, 480, 540), 0, 0.04),
    WIDE,
    make_rig((320, 240, 270), (1280, 720, 960), 0.08, 0),
    make_rig((640, 576, 505), (1280, 720, 610), 0.032, 0),
)
PYTHON_SCRIPT = """
import pickle, sys, dmsr_ros, dmsr_ros.utils.process
dmsr_ros.utils.process.disable_heap_trimming()
(depths, rgb, rig), pipeline = pickle.load(sys.stdin.buffer), dmsr_ros.Pipeline()
for index in range(int(sys.argv[1])):
    pipeline.process(depths[index % 8], rgb, rig, stamp=index / 30).obstacles()
"""
CLI_SCRIPT = "import sys, dmsr_ros.cli; dmsr_ros.cli.main(sys.argv[1:])"
USAGE_SCRIPT = """
import time
print(time.process_time(), open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


@cache
def render_clip(rig):
    """Return eight noisy depth frames of one view, and its colour image."""
    scene = simulate_scene(rig)
    return [scene.measure_depth_mm(seed) for seed in range(8)], scene.rgb


def run_script(script, *arguments, stdin=b""):
    """Like each `run_` function, return wall seconds, CPU seconds and memory in MB."""
    command = [sys.executable, "-c", script + USAGE_SCRIPT, *map(str, arguments)]
    start_s = time.time()
    output = subprocess.check_output(command, input=stdin, stderr=subprocess.DEVNULL)
    cpu_s, kilobytes = map(float, output.split()[-2:])
    return time.time() - start_s, cpu_s, kilobytes / 1000


def run_python(frame_count, directory):
    inputs = pickle.dumps((*render_clip(UNTUNED_RIG), UNTUNED_RIG))
    return run_script(PYTHON_SCRIPT, frame_count, stdin=inputs)


def run_node(frame_count, directory):
    """Each frame is sent when the last one's image has arrived, so that none is skipped."""
    from dmsr_ros.node.harness import make_camera_messages, run_node_process

    (depths, rgb), images = render_clip(UNTUNED_RIG), []
    frames = [make_camera_messages(depth, rgb, UNTUNED_RIG) for depth in depths]
    parameters = {"calibration": directory, "adaptive_size": False, "colour_wait": 1}
    with run_node_process(parameters, subprocess.DEVNULL) as harness:
        harness.subscribe_topic("upsampled/obstacles", id)
        harness.subscribe_topic("upsampled/image", lambda message: images.append(message.header))
        harness.publish_until(frames[0], lambda: images)
        harness.spin_until(time.monotonic() + 1)
        process = psutil.Process(harness.process.pid)
        start_s, start_cpu_s = time.time(), sum(process.cpu_times()[:2])
        for index in range(frame_count):
            images.clear()
            harness.publish_messages(frames[index % 8], 10**9 + index * PERIOD_NS)
            harness.spin_until(time.monotonic() + 3, lambda: images)
        cpu_s = sum(process.cpu_times()[:2]) - start_cpu_s
        return time.time() - start_s, cpu_s, process.memory_info().rss / 1e6


def run_convert(frame_count, directory):
    outputs = "--outputs", "image", "obstacles"
    return run_cli(frame_count, directory, "convert", directory / "out", *outputs)


def run_evaluate(frame_count, directory):
    return run_cli(frame_count, directory, "evaluate", "--model", "realtime")


def run_cli(frame_count, directory, command, *arguments):
    depths, rgb = render_clip(UNTUNED_RIG)
    with BagWriter(directory / "in") as writer:
        for index in range(frame_count):
            stamp = 10**9 + index * PERIOD_NS
            for name, *image in ("depth", depths[index % 8], "16UC1"), ("rgb", rgb, "rgb8"):
                message = make_image_message(make_message, make_header(stamp, name), *image)
                writer.write_message(f"/{name}/image", stamp, message)
    return run_script(CLI_SCRIPT, command, directory / "in", *arguments, "--calibration", directory)


INTERFACES = {
    "python": run_python,
    "node": run_node,
    "convert": run_convert,
    "evaluate": run_evaluate,
}


def time_interface(name):
    runs = []
    for frame_count in FRAME_COUNTS:
        with tempfile.TemporaryDirectory() as directory:
            write_rig(Path(directory), UNTUNED_RIG)
            runs.append(INTERFACES[name](frame_count, Path(directory)))
        print(name, f"{frame_count} frames: %.1f s, %.1f s of CPU, %.0f MB" % runs[-1], flush=True)
    added_count = FRAME_COUNTS[1] - FRAME_COUNTS[0]
    wall_ms, cpu_ms, _ = (1000 * (b - a) / added_count for a, b in zip(*runs, strict=True))
    print(f"{name}, each further frame: {wall_ms:.0f} ms, {cpu_ms:.0f} ms of CPU", flush=True)


def time_rigs():
    for rig in USUAL_RIGS:
        (depths, rgb), pipeline = render_clip(rig), Pipeline()

        def process_frame(pipeline=pipeline, inputs=(depths[0], rgb, rig)):
            result = pipeline.process(*inputs)
            return result.working_size, result.cloud(), result.obstacles()

        sizes = f"{rig.depth.size} beside {rig.rgb.size}, working at {process_frame()[0]}"
        print(f"{sizes}: {measure_median_ms(process_frame):.0f} ms", flush=True)


def time_runtimes():
    weights = read_weights(model_files(Settings().model)[0])
    float_weights = replace(weights, description=weights.description | {"ranges": {}})
    inputs = build_example_inputs(400, 800, weights.inputs)
    for name, backend in {
        "OpenVINO, INT8": OpenVinoBackend(weights, 1),
        "OpenVINO, float32": OpenVinoBackend(float_weights, 1),
        "ONNX Runtime, float32": OnnxRuntimeBackend(weights, 1),
    }.items():
        times_ms = []
        for _ in range(8):
            start_s = time.process_time()
            backend.run_network(inputs)
            times_ms.append(1000 * (time.process_time() - start_s))
        print(f"{name}: {min(times_ms):.0f} ms at 800x400 on one core", flush=True)


def time_aligned():
    methods = {name: Upsampler(name) for name in ("realtime", "accurate", "patch")} | PEERS
    depths, rgb = render_clip(make_typical_rig((160, 120), (640, 480), aligned=True))
    for size, ratio in ALIGNED_SIZES:
        depth_size = [round(side / ratio) for side in size]
        depth = cv2.resize(depths[0], depth_size, interpolation=cv2.INTER_NEAREST)
        pair = depth.astype("f4") / 1000, cv2.resize(rgb, size)
        times_ms = {name: round(measure_median_ms(run, *pair), 1) for name, run in methods.items()}
        print(size, f"x{ratio}", times_ms, flush=True)


if __name__ == "__main__":
    disable_heap_trimming()
    others = {"rigs": time_rigs, "int8": time_runtimes, "aligned": time_aligned}
    Pipeline().warm_up()  # so that no interface is timed while it compiles
    for part in sys.argv[1:] or INTERFACES:
        others[part]() if part in others else time_interface(part)
