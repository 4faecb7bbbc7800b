"""Make a model's depth consistent with the samples, and give each pixel a confidence.

A network keeps only what resembles its training data, so this stage enforces two guarantees for
every model: no depth that was not measured nearby, and no loss of a measured object. Each rule is
a kernel, which the CPU and a GPU both run.
"""

import numpy as np

from dmsr_ros.geometry.depth_frame import FLYING, SLOPE, SURFACE, SURFACE_TOLERANCE, DepthFrame
from dmsr_ros.inference.method import DepthEstimate
from dmsr_ros.pipeline.samples import Samples, gather_samples, get_footprint
from dmsr_ros.pipeline.smoothing import smooth_depth
from dmsr_ros.utils.jit import clamp, float32, get_float_bits, jit_inline, uint32
from dmsr_ros.utils.kernels import HOST, Array, Launcher, fill_pixel, get_window, store_minimum
from dmsr_ros.utils.profiling import profile_stage

MAX_STEP_FRACTION = 0.7  # by which a pixel may differ from its flying sample, if `Samples.is_fine`
MAX_ERASED_DEPTH_RATIO = 0.85  # of a thin object to its background, for it to be more than noise
FLAT_CONFIDENCE, PROTECTED_CONFIDENCE = 0.99, 0.5  # the second is `min_output_confidence`'s default
# Upper limits at an edge, by the confirmed sample that a pixel agrees with.
OWN_CONFIDENCE, NEIGHBOUR_CONFIDENCE, UNSUPPORTED_CONFIDENCE = 0.9, 0.85, 0.35
_ABSENT, _UNCERTAIN, _PRESENT = range(3)  # how a sample's depth appears among its pixels
_TOLERANCE, _NEARER = float32(SURFACE_TOLERANCE), float32(1 - SURFACE_TOLERANCE)
_NO_OCCLUDER = uint32(0x7F800000)  # the bits of +inf


@profile_stage("guard")
def postprocess_depth(
    predicted: np.ndarray,
    confidence: np.ndarray | None,
    frame: DepthFrame,
    *,
    min_confidence: float = 0.0,
    misaligned_mask: np.ndarray | None = None,
    is_baseline: bool = False,
) -> DepthEstimate:
    """Smooth planes, clamp to the samples, snap edges, rate pixels and restore lost objects.

    `predicted` (float32 metres) and `confidence` (or None) are the model's output in the view of
    `frame`, and may be overwritten. Samples in `misaligned_mask` get a low confidence. Unfillable
    holes and pixels below `min_confidence` become NaN, except on a thin object: there they keep a
    depth with zero confidence, so that `reproject_depth` hides the background behind them.
    A baseline gets only the holes and the confidence.
    """
    predicted, is_learned = np.ascontiguousarray(predicted, np.float32), confidence is not None
    if confidence is None:
        confidence = np.full(predicted.shape, FLAT_CONFIDENCE, np.float32)
    samples = gather_samples(frame, predicted.shape, misaligned_mask)
    if is_baseline:
        minima = np.full_like(frame.filled, np.inf)
        arguments = predicted, confidence, minima, samples, is_learned, False
        HOST.launch_kernel(_refine_sample, minima.shape, *arguments)
        return DepthEstimate(predicted, confidence)
    estimate = DepthEstimate(smooth_depth(predicted, samples), confidence)
    launch_rules(HOST, estimate, predicted, samples, min_confidence, is_learned=is_learned)
    return estimate


def launch_rules(
    launcher: Launcher,
    estimate: DepthEstimate,
    predicted: Array,
    samples: Samples,
    min_confidence: float,
    *,
    is_learned: bool,
) -> None:
    """Apply the steps of `postprocess_depth` that follow smoothing to `estimate`, in place."""
    launch, grid, (depth, confidence) = launcher.launch_kernel, samples.filled.shape, estimate
    minima, presence = launcher.allocate_array(grid), launcher.allocate_array(grid, np.uint8)
    work = depth.size // 2
    launch(_find_minimum, grid, minima, predicted, samples)
    launch(_refine_sample, grid, depth, confidence, minima, samples, is_learned, True, work=work)
    launch(_find_presence, grid, presence, depth, confidence, minima, samples)
    launch(_restore_sample, grid, depth, confidence, presence, samples)
    if min_confidence:
        occluders, limit = launcher.allocate_array(depth.shape, np.uint32), float32(min_confidence)
        launch(fill_pixel, depth.shape, occluders, _NO_OCCLUDER)
        launch(
            _draw_occluders, grid, occluders, depth, confidence, predicted, minima, samples, limit
        )
        launch(_remove_pixel, depth.shape, depth, confidence, occluders.view(np.float32), limit)


@jit_inline
def _is_close(depth: float, reference: float) -> bool:
    return abs(depth - reference) <= _TOLERANCE * reference


@jit_inline
def _is_foreground(samples: Samples, y: int, x: int) -> bool:
    return samples.foreground_mask[y, x] and not samples.unknown[y, x]


@jit_inline
def _is_protected(minima: Array, samples: Samples, y: int, x: int) -> bool:
    """Return whether the depth of a sample must appear in the output."""
    if not (_is_foreground(samples, y, x) and samples.confirmed_depth[y, x] < float32(np.inf)):
        return False
    # An object thinner than a sample is mixed with its background and measured too far away, so
    # its sample is not protected if the model predicts a nearer depth that was measured close by.
    is_exempt = max(minima[y, x], samples.nearest_wide[y, x]) < _NEARER * samples.filled[y, x]
    return not (is_exempt and samples.max_class_wide[y, x] == FLYING)


@jit_inline
def _find_minimum(y: int, x: int, minima: Array, depth: Array, samples: Samples) -> None:
    """Write the smallest depth among the pixels of a foreground sample, and inf for any other."""
    minimum = float32(np.inf)
    if _is_foreground(samples, y, x):
        rows, columns = get_footprint(samples, y, x)
        for row in rows:
            for column in columns:
                minimum = min(minimum, depth[row, column])
    minima[y, x] = minimum


@jit_inline
def _refine_sample(
    y: int,
    x: int,
    depth: Array,
    confidence: Array,
    minima: Array,
    samples: Samples,
    is_learned: bool,
    is_snapped: bool,
) -> None:
    """Snap and rate the pixels of a sample, and blank them in an unfillable hole."""
    is_edge, is_confirmed = samples.edge_mask[y, x], samples.confirmed_depth[y, x] < float32(np.inf)
    is_unknown, is_misaligned = samples.unknown[y, x], samples.misaligned_mask[y, x]
    is_clamped = minima[y, x] < _NEARER * samples.nearest[y, x]
    if is_confirmed and not (is_edge | is_unknown | is_misaligned | is_clamped):
        return
    is_clamped = is_clamped and not _is_protected(minima, samples, y, x)
    is_outlier, kind = samples.valid[y, x] and not is_confirmed, samples.classes[y, x]
    # A learned confidence is reliable at flying samples, but not at outliers and filled holes.
    is_trusted = is_learned and (is_confirmed or kind == FLYING)
    rows, columns = get_footprint(samples, y, x)
    for row in rows:
        for column in columns:
            if is_unknown:
                depth[row, column], confidence[row, column] = np.nan, 0
                continue
            z, probability = depth[row, column], confidence[row, column]
            if is_edge and is_snapped:
                z = _snap_pixel(z, samples, y, x)
            if (is_edge or is_outlier) and kind != SLOPE:
                probability = _rate_pixel(z, probability, samples, y, x, is_trusted)
            if is_misaligned or (is_clamped and _is_close(z, samples.nearest[y, x])):
                probability = min(probability, float32(UNSUPPORTED_CONFIDENCE))
            depth[row, column], confidence[row, column] = z, probability


@jit_inline
def _snap_pixel(z: float, samples: Samples, y: int, x: int) -> float:
    """Move a depth between two cleanly measured layers onto the closer one."""
    own, margin = samples.filled[y, x], samples.margin[0]
    if not samples.mixed_mask[y, x] and abs(z - own) > margin * z:
        below, above, (vs, us) = float32(0), float32(np.inf), get_window(samples.filled, y, x, 1)
        for v in vs:
            for u in us:
                other = samples.filled[v, u]
                below = max(below, other) if other <= z else below
                above = min(above, other) if other >= z else above
        if above - below > _TOLERANCE * z:
            layer = below if below > 0 and z - below < above - z else above
            z = clamp(z, layer - margin * layer, layer + margin * layer)
    if not samples.is_fine:
        return z
    step = float32(MAX_STEP_FRACTION) * (samples.farthest[y, x] - samples.nearest[y, x])
    max_error = float32(2 * SURFACE_TOLERANCE) * own if samples.classes[y, x] == SURFACE else step
    return own if abs(z - own) > max_error else z


@jit_inline
def _rate_pixel(
    z: float, probability: float, samples: Samples, y: int, x: int, is_trusted: bool
) -> float:
    """Lower the model's `probability` for a pixel that no confirmed sample supports."""
    if is_trusted and probability > float32(NEIGHBOUR_CONFIDENCE):
        return probability
    if _is_close(samples.confirmed_depth[y, x], z):
        return min(probability, float32(OWN_CONFIDENCE))
    vs, us = get_window(samples.filled, y, x, 2 if is_trusted else 1)
    for v in vs:
        for u in us:
            if _is_close(samples.confirmed_depth[v, u], z):
                return min(probability, float32(NEIGHBOUR_CONFIDENCE))
    if is_trusted:
        return float32(0.5) * probability
    return min(probability, float32(UNSUPPORTED_CONFIDENCE))


@jit_inline
def _get_presence(depth: Array, confidence: Array, samples: Samples, y: int, x: int) -> int:
    """Return how the depth of a confirmed sample appears among its pixels."""
    presence, (rows, columns) = _ABSENT, get_footprint(samples, y, x)
    for row in rows:
        for column in columns:
            if _is_close(depth[row, column], samples.confirmed_depth[y, x]):
                if confidence[row, column] >= float32(PROTECTED_CONFIDENCE):
                    return _PRESENT
                presence = _UNCERTAIN
    return presence


@jit_inline
def _find_presence(
    y: int,
    x: int,
    presence: Array,
    depth: Array,
    confidence: Array,
    minima: Array,
    samples: Samples,
) -> None:
    """Write whether a confident pixel shows a protected sample, there or one sample away."""
    measured, found = samples.confirmed_depth, _PRESENT
    if _is_protected(minima, samples, y, x):
        found = _get_presence(depth, confidence, samples, y, x)
    if found != _PRESENT:
        vs, us = get_window(measured, y, x, 1)
        for v in vs:
            for u in us:
                if _is_close(measured[v, u], measured[y, x]):
                    found = max(found, _get_presence(depth, confidence, samples, v, u))
                # Pasting a sample of a steep slope would put a step into it.
                is_nearer = measured[v, u] < _NEARER * measured[y, x]
                if samples.classes[v, u] == SLOPE and (is_nearer or (v == y and u == x)):
                    found = max(found, _UNCERTAIN)
    presence[y, x] = found


@jit_inline
def _restore_sample(
    y: int, x: int, depth: Array, confidence: Array, presence: Array, samples: Samples
) -> None:
    """Paste the depth of an absent sample, and raise the confidence of an uncertain one."""
    if presence[y, x] == _PRESENT:
        return
    measured, (rows, columns) = samples.confirmed_depth[y, x], get_footprint(samples, y, x)
    for row in rows:
        for column in columns:
            if presence[y, x] == _ABSENT:
                depth[row, column] = measured
            if _is_close(depth[row, column], measured):
                rated = min(confidence[row, column], float32(OWN_CONFIDENCE))
                confidence[row, column] = max(rated, float32(PROTECTED_CONFIDENCE))


@jit_inline
def _is_thin(samples: Samples, y: int, x: int) -> bool:
    """Return whether a 3x3 closing removes the sample: a black top-hat."""
    closing, (vs, us) = float32(np.inf), get_window(samples.farthest, y, x, 1)
    for v in vs:
        for u in us:
            closing = min(closing, samples.farthest[v, u])
    return closing > float32(1 + 2 * SURFACE_TOLERANCE) * samples.filled[y, x]


@jit_inline
def _is_erased(depth: Array, minima: Array, samples: Samples, y: int, x: int) -> bool:
    """Return whether the model shows nothing of an object that two or more samples measured."""
    limit = float32(MAX_ERASED_DEPTH_RATIO) * samples.farthest[y, x]
    is_erased, near_count = samples.filled[y, x] < limit and samples.classes[y, x] != FLYING, 0
    vs, us = get_window(minima, y, x, 1)
    for v in vs:
        for u in us:
            is_erased &= min(minima[v, u], depth[samples.rows[v], samples.columns[u]]) > limit
            near_count += samples.valid[v, u] and samples.filled[v, u] < limit
    return is_erased and near_count > 1


@jit_inline
def _draw_occluders(
    y: int,
    x: int,
    occluders: Array,
    depth: Array,
    confidence: Array,
    predicted: Array,
    minima: Array,
    samples: Samples,
    min_confidence: float,
) -> None:
    """Draw the removed and erased pixels of a thin object into a z-buffer of float32 bits."""
    if not (_is_foreground(samples, y, x) and _is_thin(samples, y, x)):
        return
    background = float32(1 - 2 * SURFACE_TOLERANCE) * samples.farthest[y, x]
    is_erased = _is_erased(depth, minima, samples, y, x)
    rows, columns = get_footprint(samples, y, x)
    for row in rows:
        for column in columns:
            z = depth[row, column]
            if z < background and confidence[row, column] < min_confidence:
                z = clamp(predicted[row, column], float32(0.5) * z, z)  # mixing only adds distance
            elif z > background and is_erased:
                z = samples.filled[y, x]
            else:
                continue
            store_minimum(occluders, row, column, get_float_bits(z))
            # An object that is nearer than measured is also located less exactly.
            if z < _NEARER * samples.nearest[y, x] and not samples.is_fine:
                vs, us = get_window(depth, row, column, 1)
                for v in vs:
                    for u in us:
                        is_unsure = confidence[v, u] < float32(NEIGHBOUR_CONFIDENCE)
                        if is_unsure and depth[v, u] > background and (v == row or u == column):
                            store_minimum(occluders, v, u, get_float_bits(z))


@jit_inline
def _remove_pixel(
    y: int, x: int, depth: Array, confidence: Array, occluders: Array, min_confidence: float
) -> None:
    """Replace a pixel by its occluder with zero confidence, or by NaN below `min_confidence`."""
    z, probability, occluder = depth[y, x], confidence[y, x], occluders[y, x]
    z = z if probability >= min_confidence else float32(np.nan)
    depth[y, x] = occluder if occluder < float32(np.inf) else z
    confidence[y, x] = float32(0) if occluder < float32(np.inf) else probability
