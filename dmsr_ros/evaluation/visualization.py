"""The images of the report and of the demo."""

import base64
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from dmsr_ros.evaluation.observation import Observation
from dmsr_ros.evaluation.scoring import Case
from dmsr_ros.evaluation.sensor_filter import FILTERED, RAW
from dmsr_ros.files.visualization import (
    BACKGROUND,
    DepthRange,
    add_caption,
    colourise_depth,
    draw_error_map,
    draw_label,
    get_depth_range,
)
from dmsr_ros.geometry.depth_frame import SURFACE_TOLERANCE
from dmsr_ros.geometry.projection import unproject_depth
from dmsr_ros.utils.image_ops import dilate_image, resize_nearest

TOP_VIEW, SIDE_VIEW = "above", "the side"
VIEW_SIZES = {TOP_VIEW: (640, 480), SIDE_VIEW: (640, 300)}
HIGHLIGHT_COLOUR, GRID_COLOUR, LABEL_COLOUR = (255, 255, 255), (58, 58, 58), (190, 190, 190)
CLOSE_UP_COUNT, CLOSE_UP_SIDE, CLOSE_UP_SIZE = 4, 64, (256, 256)  # pixels, before and after zoom


class CloudRenderer:
    """Orthographic views that frame `cloud`. The rows of `axes` point right, down and ahead."""

    def __init__(self, cloud: np.ndarray, axes: np.ndarray, span: DepthRange) -> None:
        x_axis, y_axis, z_axis = axes
        self._rotations = {  # rows: image x, image y, and the direction to the viewer
            TOP_VIEW: np.array([x_axis, -z_axis, -y_axis]),
            SIDE_VIEW: np.array([z_axis, y_axis, x_axis]),
        }
        self._cloud, self._span = cloud if len(cloud) else np.ones((1, 3)), span

    def render_view(
        self, view: str, points: np.ndarray, highlight_mask: np.ndarray, size: tuple[int, int]
    ) -> np.ndarray:
        """Draw `points` (n, 3) coloured by depth, and the highlighted ones larger and white."""
        extent, rotation = np.array(size), self._rotations[view]
        low, high = np.percentile(self._cloud @ rotation[:2].T, [0.5, 99.5], 0)
        low, high = np.minimum(low, 0), np.maximum(high, 0)  # includes the camera
        scale = 0.88 * float((extent / (high - low + 1e-3)).min())
        origin = extent / 2 - scale * (low + high) / 2
        image, rotated = _draw_grid(size, origin, scale), points @ rotation.T
        pixels = np.rint(origin + scale * rotated[:, :2]).astype(int)
        is_inside = ((pixels >= 1) & (pixels < extent - 2)).all(1)
        order = np.flatnonzero(is_inside)[np.argsort(rotated[is_inside, 2])]
        if len(order):
            colours = colourise_depth(points[None, order, 2], self._span)[0]
            _draw_dots(image, pixels[order], colours, 2)
            _draw_dots(image, pixels[is_inside & highlight_mask] - 1, HIGHLIGHT_COLOUR, 3)
        x, y = origin.astype(int).tolist()
        cv2.circle(image, (x, y), 4, LABEL_COLOUR, 1, cv2.LINE_AA)
        draw_label(image, "camera", (max(x - 24, 2), y + 17), LABEL_COLOUR)
        return image


def _draw_dots(image: np.ndarray, pixels: np.ndarray, colours: Any, side: int) -> None:
    for dy, dx in np.ndindex(side, side):
        image[pixels[:, 1] + dy, pixels[:, 0] + dx] = colours


def _draw_grid(size: tuple[int, int], origin: np.ndarray, scale: float) -> np.ndarray:
    metres = next((m for m in (0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10) if m * scale > 40), 100)
    image, spacing = np.full((*size[::-1], 3), BACKGROUND, np.uint8), max(metres * scale, 1)
    columns, rows = (np.arange(origin[i] % spacing, size[i], spacing).astype(int) for i in (0, 1))
    image[rows], image[:, columns] = GRID_COLOUR, GRID_COLOUR
    draw_label(image, f"grid: {metres:g} m", (8, size[1] - 8), LABEL_COLOUR)
    return image


def render_comparison(frame: Observation, methods: Sequence[str]) -> np.ndarray:
    """Return a column for the input and for each method: its image, and its cloud from above."""
    span, size = get_depth_range(frame.sensor), frame.rig.rgb.size
    renderer = CloudRenderer(frame.sample_cloud(FILTERED), frame.level_axes, span)
    title = "depth as measured, {}x{}".format(*frame.rig.depth.size)
    columns = [{"colour": frame.rgb, title: colourise_depth(frame.sensor, span, size)}]
    for method in methods:
        points = frame.sample_cloud(method)
        top_view = renderer.render_view(TOP_VIEW, points, np.zeros(len(points), bool), size)
        depth = colourise_depth(frame.outputs[method].depth, span)
        columns.append({method: depth, f"{method}: cloud from above": top_view})
    return np.hstack([np.vstack([add_caption(x, t) for t, x in c.items()]) for c in columns])


def render_illustrations(case: Case) -> dict[str, Any]:
    """Return the template variables of one case, with each image as a data URL."""
    metrics, model = case.metrics, next(iter(case.metrics["models"]))
    follows_papers = metrics["follows_papers"]
    span = get_depth_range(np.concatenate([frame.sensor.ravel() for frame in case.shown]))
    max_error = 3 * max(row["rmse"] for row in metrics["models"].values()) + 1e-3
    ramp = np.linspace(0, 1, 256, dtype=np.float32)[None]
    methods = [*metrics["models"]] if follows_papers else [FILTERED, *metrics["models"]]
    return {
        "metrics": metrics,
        "model": model,
        "span": span,
        "depth_bar": _encode_url(colourise_depth(span[0] + ramp * (span[1] - span[0]), span)),
        "frames": [_render_frame(frame, model, span, follows_papers) for frame in case.shown],
        "close_ups": [] if follows_papers else _render_close_ups(case.shown, model),
        "losses": [_render_losses(frame, model, span) for _, frame in case.lossiest],
        "max_error": max_error,
        "error_bar": _encode_url(draw_error_map(ramp, 0 * ramp, 1)),
        "worst": [_render_errors(*entry, methods, max_error / 100) for entry in case.worst],
    }


def _render_frame(
    frame: Observation, model: str, span: DepthRange, follows_papers: bool
) -> dict[str, Any]:
    clouds: dict[str, dict[str, str]] = {}
    if not follows_papers:
        renderer = CloudRenderer(frame.outputs[FILTERED].obstacles, frame.level_axes, span)
        for method, title in (FILTERED, FILTERED), (model, "upsampled/obstacles"):
            points = frame.outputs[method].obstacles
            is_false = frame.find_false_obstacles(method)
            for view, size in VIEW_SIZES.items():
                image = renderer.render_view(view, points, is_false, size)
                clouds.setdefault(view, {})[title] = _encode_url(image)
    before, after = (
        _encode_url(colourise_depth(frame.outputs[method].depth, span))
        for method in (RAW if follows_papers else FILTERED, model)
    )
    images = {"rgb": _encode_url(frame.rgb), "before": before, "after": after}
    return {"name": frame.name, "clouds": clouds, **images}


def _render_close_ups(frames: Sequence[Observation], model: str) -> list[dict[str, str]]:
    """Crop the windows where `model` and the filter differ most, at most one for each region."""
    candidates = []
    for frame in frames:
        depth, filtered = frame.outputs[model].depth, frame.outputs[FILTERED].depth
        differs = np.abs(depth / filtered - 1) > SURFACE_TOLERANCE
        differs |= np.isnan(depth) != np.isnan(filtered)
        points = np.moveaxis(unproject_depth(frame.rig.rgb.rays, depth, np.eye(3, 4)), 0, 2)
        differs &= ~frame.is_on_planes(points)  # the filter's holes in a floor would dominate
        side = min(CLOSE_UP_SIDE, *depth.shape)
        scores = cv2.blur(differs.astype(np.float32), (side, side), anchor=(0, 0))
        scores = scores[: depth.shape[0] - side + 1, : depth.shape[1] - side + 1]
        for _ in range(-(-CLOSE_UP_COUNT // len(frames))):
            y, x = divmod(int(scores.argmax()), scores.shape[1])
            candidates.append((scores[y, x], frame, np.s_[y : y + side, x : x + side]))
            scores[max(y - side, 0) : y + side, max(x - side, 0) : x + side] = 0
    close_ups = []
    for score, frame, window in sorted(candidates, key=lambda entry: -entry[0])[:CLOSE_UP_COUNT]:
        if score > 0:
            crops = {name: frame.outputs[name].depth[window] for name in (RAW, FILTERED, model)}
            span = get_depth_range(crops[RAW])
            images = {f"Frame {frame.name}": resize_nearest(frame.rgb[window], CLOSE_UP_SIZE)}
            images |= {name: colourise_depth(x, span, CLOSE_UP_SIZE) for name, x in crops.items()}
            close_ups.append({name: _encode_url(image) for name, image in images.items()})
    return close_ups


def _render_losses(frame: Observation, model: str, span: DepthRange) -> dict[str, str]:
    """Mark the samples that each method loses, in the depth camera's view."""
    size, images = (640, max(640 * frame.sensor.shape[0] // frame.sensor.shape[1], 1)), {}
    for method, title in (FILTERED, FILTERED), (model, "upsampled/obstacles"):
        weights = frame.compute_lost_weights(method)
        image = colourise_depth(frame.sensor, span, size) // 2
        image[dilate_image(resize_nearest(weights > 0.5, size), 3)] = HIGHLIGHT_COLOUR
        caption = f"Frame {frame.name}: {title} loses about {weights.sum():.0f} samples"
        images[caption] = _encode_url(image)
    return images


def _render_errors(
    rmse: float, frame: Observation, methods: Sequence[str], max_error_m: float
) -> dict[str, str]:
    assert frame.truth is not None
    images = {f"{frame.name}: RMSE {rmse:.2f}": frame.rgb}
    images |= {m: draw_error_map(frame.outputs[m].depth, frame.truth, max_error_m) for m in methods}
    return {name: _encode_url(image) for name, image in images.items()}


def _encode_url(image: np.ndarray) -> str:
    _, data = cv2.imencode(".jpg", image[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 90])
    return "data:image/jpeg;base64," + base64.b64encode(data.tobytes()).decode()
