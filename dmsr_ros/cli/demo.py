"""Replay a simulated rig through the node, and show it beside the sensor's own filtered depth."""

import argparse
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

from dmsr_ros.cli.options import MODEL_HELP
from dmsr_ros.models import model_files

DEPTH_SIZE, COLOUR_SIZE, RATE_HZ = (160, 120), (640, 480), 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="realtime", help=MODEL_HELP)
    parser.add_argument("--seconds", type=float, default=10, help="duration of the stream")
    parser.add_argument("--picture", type=Path, default=Path("demo.png"), help="image to write")


def run_command(options: argparse.Namespace) -> None:
    import numpy as np

    from dmsr_ros import files
    from dmsr_ros.evaluation.advice import format_number
    from dmsr_ros.evaluation.inputs import mask_invalid_depth
    from dmsr_ros.evaluation.metrics import MEASURES, measure_errors, measure_images
    from dmsr_ros.evaluation.observation import Observation
    from dmsr_ros.evaluation.scenes import BASELINE, make_typical_rig, simulate_scene
    from dmsr_ros.evaluation.sensor_filter import FILTERED, Output, filter_sensor_depth
    from dmsr_ros.evaluation.visualization import render_comparison

    model_files(model := options.model)
    print(
        "The scene is simulated: a ray-traced room, seen by a {}x{} ToF camera".format(*DEPTH_SIZE),
        "{:.0f} cm beside a {}x{} colour camera.".format(100 * BASELINE, *COLOUR_SIZE),
        flush=True,
    )
    scene = simulate_scene(make_typical_rig(DEPTH_SIZE, COLOUR_SIZE))
    run_stream = _run_node if find_spec("rclpy") else _run_pipeline
    dense_depth = run_stream(scene, model, max(1, round(RATE_HZ * options.seconds)))
    depth = mask_invalid_depth(scene.measure_depth_mm() / np.float32(1000))
    outputs = {
        FILTERED: filter_sensor_depth(depth, scene.rig),
        model: Output(dense_depth, np.empty((0, 3))),
    }
    observation = Observation("demo", depth, scene.rig, scene.rgb, outputs, scene.truth)
    print(f"\n{'':34}" + "".join(f"{method:>18}" for method in outputs))
    for key, values in (measure_images(observation) | measure_errors(observation)).items():
        title = f"{MEASURES[key].title}, {MEASURES[key].unit}"
        print(f"{title:34}" + "".join(f"{format_number(values[method]):>18}" for method in outputs))
    files.write_png(options.picture, render_comparison(observation, tuple(outputs)))
    print(f"\nWrote {options.picture.resolve()}: the filtered sensor beside {model}.")


def _run_node(scene: Any, model: str, frame_count: int) -> Any:
    """Stream `scene` through a live node, print its rate and latency, and return its depth."""
    from dmsr_ros.geometry.calibration import write_rig
    from dmsr_ros.node.harness import make_camera_messages, run_node_process
    from dmsr_ros.transport.images import decode_depth
    from dmsr_ros.transport.stamps import get_stamp_ns

    latencies_ms, image_stamps, last_image = dict[int, float](), set[int](), list[Any]()

    def record_image(image: Any) -> None:
        image_stamps.add(get_stamp_ns(image))
        last_image[:] = [image]

    def record_cloud(cloud: Any) -> None:
        latencies_ms[get_stamp_ns(cloud)] = (time.time_ns() - get_stamp_ns(cloud)) / 1e6

    print(f"Sending {frame_count} frames at {RATE_HZ} Hz to the node, over ROS.", flush=True)
    messages = make_camera_messages(scene.measure_depth_mm(), scene.rgb, scene.rig)
    with tempfile.TemporaryDirectory() as directory:
        write_rig(Path(directory), scene.rig)
        parameters = {"model": model, "calibration": directory, "colour_wait": 0.2}
        with run_node_process(parameters | {"allow_fallback": False}) as harness:
            harness.subscribe_topic("upsampled/image", record_image)
            harness.subscribe_topic("upsampled/points", record_cloud)
            harness.publish_until(messages, lambda: len(latencies_ms) > 2 and image_stamps)
            stamps = harness.publish_stream(messages, frame_count, RATE_HZ)
            harness.spin_until(time.monotonic() + 1, lambda: stamps[-1] in latencies_ms)
    if not (delivered := [latencies_ms[s] for s in image_stamps & latencies_ms.keys() & {*stamps}]):
        raise RuntimeError("no frame came back from the node: see its log")
    fraction = len(delivered) / frame_count
    print(f"rate     {RATE_HZ * fraction:.1f} Hz ({fraction:.0%} came back as image and cloud)")
    print(f"latency  {median(delivered):.1f} ms (median, from sending to receiving the cloud)")
    return decode_depth(last_image[0])


def _run_pipeline(scene: Any, model: str, frame_count: int) -> Any:
    """Stream `scene` through `Pipeline`, print its rate and latency, and return its depth."""
    from dmsr_ros import Pipeline, Settings

    print("ROS is not available here, so the pipeline runs directly, without the node.")
    pipeline, durations_s = Pipeline(Settings(model=model, allow_fallback=False)), []
    depth = scene.measure_depth_mm()
    for index in range(frame_count):
        start_time = time.perf_counter()
        result = pipeline.process(depth, scene.rgb, scene.rig, stamp=index / RATE_HZ)
        result.cloud()
        durations_s.append(time.perf_counter() - start_time)
    print(f"rate     {1 / median(durations_s):.1f} Hz at most")
    print(f"latency  {1000 * median(durations_s):.1f} ms (median, cloud included)")
    return result.depth
