"""Hysteresis on the depth edges of the dense output, which stops flicker at a standstill.

A pixel at a depth edge may belong to either surface, and sensor noise flips the network's choice.
Where the samples are unchanged, a pixel keeps its value until its confidence changes clearly.
"""

import numpy as np

from dmsr_ros.geometry.depth_frame import SURFACE_TOLERANCE
from dmsr_ros.inference.method import DepthEstimate
from dmsr_ros.pipeline.temporal_filter import FilteredFrame
from dmsr_ros.utils.image_ops import Footprints, dilate_image, get_footprints
from dmsr_ros.utils.jit import float32, jit_inline
from dmsr_ros.utils.kernels import HOST, Array
from dmsr_ros.utils.profiling import profile_stage

MIN_AVERAGED_FRAMES = 3  # before that, each frame still improves the edge
CONFIDENCE_THRESHOLD = 0.6  # the change in the previous value's probability that releases a pixel
MAX_RELATIVE_DRIFT = 0.006  # a larger depth error would shift the edge in the colour view


@profile_stage("steady")
def apply_edge_hysteresis(
    estimate: DepthEstimate,
    frame: FilteredFrame,
    previous_frame: FilteredFrame,
    previous_estimate: DepthEstimate,
) -> DepthEstimate:
    """Hold the pixels of `previous_estimate` at the static edges of `frame`, and return them.

    Modifies `estimate` in place. Both frames belong to one stream and have the same crop.
    """
    if frame.is_stationary_since(previous_frame):
        static_mask = find_static_edges(frame, previous_frame)
        footprints = get_footprints(static_mask.shape, estimate.depth.shape)
        arguments = estimate, previous_estimate, static_mask, footprints
        HOST.launch_kernel(hold_sample, static_mask.shape, *arguments)
    return estimate


def find_static_edges(frame: FilteredFrame, previous_frame: FilteredFrame) -> np.ndarray:
    """Return the mask of unchanged edge samples. The camera must not have moved in between."""
    assert frame.average is not None
    current, previous = frame.filtered, previous_frame.filtered
    # The frames in between were filtered but not upsampled.
    previous_counts = frame.average.counts - (frame.count - previous_frame.count)
    has_changed = previous.valid & (~current.valid | (previous_counts < 1))
    is_converged = current.valid & (previous_counts + 1 >= MIN_AVERAGED_FRAMES)
    is_filled_hole = ~(current.valid | previous.unknown)
    is_static = ~dilate_image(has_changed, 3) & (is_converged | is_filled_hole)
    return is_static & current.edge_mask & ~current.unknown


@jit_inline
def hold_sample(
    sample_y: int,
    sample_x: int,
    estimate: DepthEstimate,
    previous: DepthEstimate,
    static_mask: Array,
    footprints: Footprints,
) -> None:
    """The kernel of `apply_edge_hysteresis`."""
    if not static_mask[sample_y, sample_x]:
        return
    (depth, confidence), (rows, columns) = estimate, footprints
    for y in range(rows[sample_y], rows[sample_y + 1]):
        for x in range(columns[sample_x], columns[sample_x + 1]):
            change = abs(depth[y, x] - previous.depth[y, x])  # NaN if either is a hole
            has_flipped = change > float32(SURFACE_TOLERANCE) * depth[y, x]
            probability = float32(1) - confidence[y, x] if has_flipped else confidence[y, x]
            if abs(probability - previous.confidence[y, x]) < float32(CONFIDENCE_THRESHOLD):
                confidence[y, x] = previous.confidence[y, x]
                if has_flipped or not change > float32(MAX_RELATIVE_DRIFT) * depth[y, x]:
                    depth[y, x] = previous.depth[y, x]
