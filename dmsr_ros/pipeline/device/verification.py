"""Run one frame on the device, and compare each stage with the host's.

Each host stage starts from the device's previous result. The network amplifies rounding errors,
so a comparison of the final depth alone would need a tolerance that hides a faulty kernel.
"""

from functools import partial

import numpy as np

from dmsr_ros.geometry.projection import build_organised_cloud
from dmsr_ros.geometry.sensor_statistics import SensorStatistics, measure_sensor_statistics
from dmsr_ros.inference.backend import OUTPUT_NAME, BackendError
from dmsr_ros.inference.inputs import LOG_DEPTH_STEPS, build_network_inputs, select_depth_unit
from dmsr_ros.inference.method import DepthEstimate
from dmsr_ros.pipeline.dense import DenseInputs
from dmsr_ros.pipeline.device.graph import FrameGraph
from dmsr_ros.pipeline.edge_hysteresis import apply_edge_hysteresis
from dmsr_ros.pipeline.postprocessing import postprocess_depth
from dmsr_ros.pipeline.registration import register_guide, warp_rgb_to_depth_time
from dmsr_ros.pipeline.reprojection import reproject_depth

MAX_DIFFERING_FRACTION = 0.002  # of an image: at a threshold, rounding decides a pixel
DEPTH_TOLERANCE = 5e-4  # relative
CONFIDENCE_TOLERANCE, COLOUR_TOLERANCE = 0.002, 8  # a shift by 1/32 pixel changes at most 8 levels


def run_verified_frame(graph: FrameGraph, inputs: DenseInputs) -> SensorStatistics:
    """As `graph.run_frame`, but raise `BackendError`, naming the stage, if the host disagrees."""
    frame, rgb, extrinsics = inputs.frame, inputs.rgb, inputs.extrinsics
    depth, views, motion = frame.filtered, extrinsics.views, extrinsics.motion
    download = partial(graph.stream.download_array, is_pinned=False)
    tensors = graph.model.network.tensors
    held = (
        DepthEstimate(*map(download, graph.estimate)) if graph.is_hysteresis_due(inputs) else None
    )
    statistics = graph.run_frame(inputs)
    assert rgb is not None

    guide, warped = download(graph.guide), download(graph.rgb)
    expected = register_guide(depth, rgb, views, extrinsics.guide_extrinsics, motion)
    _compare_images("guide", guide, expected, COLOUR_TOLERANCE)
    expected = warp_rgb_to_depth_time(rgb, motion, depth, views)
    _compare_images("warped colour", warped, expected, COLOUR_TOLERANCE)
    mean = inputs.average_statistics(lambda: measure_sensor_statistics(frame.measured, guide))
    _compare_images("statistics", np.array(statistics), np.array(mean), 0.01)

    unit = select_depth_unit(depth) if graph.model.is_quantized else None
    names = tensors.keys() - {OUTPUT_NAME}
    network_inputs = {name: download(tensors[name]) for name in names}
    for name, expected in build_network_inputs(depth, guide, names, unit, statistics).items():
        _compare_images(f"input {name}", network_inputs[name], expected, 2 / LOG_DEPTH_STEPS)
    output = download(tensors[OUTPUT_NAME])
    expected = graph.model.network.run_network(network_inputs)  # outside this graph
    _compare_images("network output", output, expected, 0.01, 0.01)
    if graph.frame is None:
        return statistics

    output = output[0, :, : guide.shape[0], : guide.shape[1]]
    estimate = postprocess_depth(
        output[0] * (unit or 1),
        output[1].clip(0, 1),
        depth,
        min_confidence=inputs.min_confidence,
        misaligned_mask=extrinsics.misaligned_mask,
    )
    if held and inputs.previous:
        estimate = apply_edge_hysteresis(estimate, frame, inputs.previous.frame, held)
    computed = DepthEstimate(*map(download, graph.estimate))
    _compare_estimates("postprocessed", computed, estimate)

    reprojected = DepthEstimate(download(graph.depth), download(graph.confidence))
    _compare_estimates("reprojected", reprojected, reproject_depth(computed, depth, views))
    cloud = download(graph.enqueue_cloud(1))
    expected = build_organised_cloud(reprojected.depth, warped, views.output)
    points = expected.view(np.float32).reshape(cloud.shape)[..., :3]
    _compare_images("cloud", cloud.view(np.float32)[..., :3], points, 0, DEPTH_TOLERANCE)
    _compare_images("cloud colour", cloud[..., 3], expected["rgb"], 0)
    return statistics


def _compare_estimates(name: str, actual: DepthEstimate, expected: tuple[np.ndarray, ...]) -> None:
    _compare_images(f"{name} depth", actual.depth, expected[0], 0, DEPTH_TOLERANCE)
    _compare_images(f"{name} confidence", actual.confidence, expected[1], CONFIDENCE_TOLERANCE)


def _compare_images(
    name: str, actual: np.ndarray, expected: np.ndarray, absolute: float, relative: float = 0
) -> None:
    actual, expected = np.asarray(actual, np.float32), np.asarray(expected, np.float32)
    is_close = np.abs(actual - expected) <= absolute + relative * np.abs(expected)
    fraction = (
        1 - np.count_nonzero(is_close | (np.isnan(actual) & np.isnan(expected))) / actual.size
    )
    if fraction > MAX_DIFFERING_FRACTION:
        raise BackendError(
            f"the GPU's {name} differs from the host's in {fraction:.2%} of its values, "
            f"and the limit is {MAX_DIFFERING_FRACTION:.1%}"
        )
