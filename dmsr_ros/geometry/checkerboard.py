"""Calibrate both cameras and their extrinsics from views of a checkerboard (Zhang's method)."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from dmsr_ros.geometry.camera import Camera
from dmsr_ros.geometry.rig import Pose, Rig
from dmsr_ros.geometry.validation import check_pinhole, check_pose
from dmsr_ros.utils.errors import InputError

MIN_VIEW_COUNT, MAX_VIEW_COUNT = 6, 60
MAX_REPROJECTION_ERROR_PX = 1.5  # RMS
MAX_RAY_SIGMA_DEG = 0.6  # 2 cm at 2 m, for nine tenths of an image's pixels


@dataclass(frozen=True)
class Board:
    """A checkerboard of `columns` by `rows` inner corners, `square_m` metres apart."""

    columns: int
    rows: int
    square_m: float

    def __post_init__(self) -> None:
        if min(self.columns, self.rows) < 3 or self.columns == self.rows:
            raise InputError("--board needs two different corner counts of 3 or more, such as 8x5")
        if not 0 < self.square_m < 1:
            raise InputError(f"--square is {self.square_m}: give it in metres")

    @property
    def points(self) -> np.ndarray:
        """(n, 3) corners in the board's frame."""
        y, x = np.indices((self.rows, self.columns), np.float32).reshape(2, -1) * self.square_m
        return np.column_stack([x, y, np.zeros_like(x)])

    def find_corners(self, image: np.ndarray) -> np.ndarray:
        """Return (n, 2) pixel coordinates, all NaN if the grey or RGB `image` shows no board."""
        grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) if image.ndim == 3 else image
        grey = np.nan_to_num(grey.astype(np.float32), posinf=0, neginf=0)
        zoom = max(1, round(640 / max(grey.shape)))  # the detector misses squares of a few pixels
        grey = cv2.resize(grey, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_CUBIC)
        grey = (255 * grey / max(float(np.percentile(grey, 99.5)), 1e-9)).clip(0, 255)
        is_found, corners = cv2.findChessboardCornersSB(
            grey.astype(np.uint8), (self.columns, self.rows), flags=cv2.CALIB_CB_ACCURACY
        )
        if not is_found:
            return np.full((self.rows * self.columns, 2), np.nan, np.float32)
        grid = (corners.reshape(self.rows, self.columns, 2) + 0.5) / zoom - 0.5
        # A board is seen from the front, which leaves only a 180 degree ambiguity.
        is_mirrored = np.linalg.det([grid[0, -1] - grid[0, 0], grid[-1, 0] - grid[0, 0]]) < 0
        return np.ascontiguousarray(grid[::-1] if is_mirrored else grid, np.float32).reshape(-1, 2)


def calibrate_rig(
    image_pairs: Iterable[tuple[np.ndarray, np.ndarray]], board: Board
) -> tuple[Rig, float, int]:
    """From (intensity, colour) pairs, return the rig, its RMS error in pixels and the view count.

    Each lens is fitted to all views of its camera, and the extrinsics to those of both.
    Raises `InputError` if the views do not determine them.
    """
    corners, sizes = _find_distinct_views(image_pairs, board)
    depth = _fit_camera(corners[:, 0], board, sizes[0], "depth")
    colour = _fit_camera(corners[:, 1], board, sizes[1], "colour")
    lenses = [(camera.matrix, np.array(camera.distortion)) for camera in (depth, colour)]
    corners = corners[np.isfinite(corners).all((1, 2, 3))]
    rotations = [
        [cv2.Rodrigues(cv2.solvePnP(board.points, view, *lens)[1])[0] for view in corners[:, i]]
        for i, lens in enumerate(lenses)
    ]
    is_reversed = _find_reversed_views(*np.array(rotations))
    corners[is_reversed, 0] = corners[is_reversed, 0, ::-1]

    def fit_extrinsics(views: np.ndarray) -> Any:
        calibrate: Any = cv2.stereoCalibrateExtended  # its stubs cannot follow the unpacking
        points = [board.points] * len(views), list(views[:, 0]), list(views[:, 1])
        start = *lenses[0], *lenses[1], sizes[0], np.eye(3), np.zeros((3, 1))
        return calibrate(*points, *start, flags=cv2.CALIB_FIX_INTRINSIC)

    view_errors = fit_extrinsics(corners)[-1].max(1)  # large if the board moved between exposures
    corners = corners[view_errors <= 2.5 * np.median(view_errors)]
    error, *_, rotation, translation = fit_extrinsics(corners)[:7]
    if not error <= MAX_REPROJECTION_ERROR_PX:
        raise InputError(f"the reprojection error is {error:.1f} px: hold a flat board still")
    pose = Pose(tuple(rotation.ravel().tolist()), tuple(translation.ravel().tolist()))
    check_pose(pose)
    return Rig(depth, colour, pose), error, len(corners)


def _find_distinct_views(
    image_pairs: Iterable[tuple[np.ndarray, np.ndarray]], board: Board
) -> tuple[np.ndarray, list[tuple[int, int]]]:
    """Return corners as (view, camera, corner, xy), and the two image sizes."""
    views, sizes = np.empty((0, 2, len(board.points), 2), np.float32), list[tuple[int, int]]()
    for images in image_pairs:
        previous_sizes, sizes = sizes, [(image.shape[1], image.shape[0]) for image in images]
        if previous_sizes not in ([], sizes):
            raise InputError("the images change size during the recording")
        view = np.array([board.find_corners(image) for image in images])
        shifts = np.abs(np.nan_to_num(views) - np.nan_to_num(view)).mean((2, 3))
        if np.isfinite(view).any() and (shifts > 0.005 * np.array(sizes)[:, 0]).any(1).all():
            views = np.concatenate([views, [view]])
    is_shared = np.isfinite(views).all((1, 2, 3))
    if is_shared.sum() < MIN_VIEW_COUNT:
        raise InputError(
            f"a board of {board.columns}x{board.rows} inner corners shows in both images in "
            f"{is_shared.sum()} different views, and {MIN_VIEW_COUNT} are needed"
        )
    groups = views[is_shared], views[~is_shared]
    return np.concatenate([each[:: len(each) // MAX_VIEW_COUNT + 1] for each in groups]), sizes


def _fit_camera(corners: np.ndarray, board: Board, size: tuple[int, int], name: str) -> Camera:
    """Fit a plumb_bob lens, and propagate the covariance of its 8 parameters to the pixels."""
    views = list(corners[np.isfinite(corners).all((1, 2))])
    calibrate: Any = cv2.calibrateCamera
    error, matrix, distortion, *poses = calibrate(
        [board.points] * len(views), views, size, None, None, flags=cv2.CALIB_FIX_K3
    )
    information = np.zeros((8, 8))
    for rotation, translation in zip(*poses, strict=True):
        jacobian = cv2.projectPoints(board.points, rotation, translation, matrix, distortion)[1]
        by_pose, by_lens = jacobian[:, :6], jacobian[:, 6:14]
        by_lens = by_lens - by_pose @ np.linalg.lstsq(by_pose, by_lens, rcond=None)[0]
        information += by_lens.T @ by_lens  # with the board's pose marginalised out
    pixels = np.indices((11, 11)).reshape(2, -1).T * np.divide(size, 10)
    rays = np.c_[pixels, np.ones(len(pixels))] @ np.linalg.inv(matrix).T
    jacobian = cv2.projectPoints(rays, np.zeros(3), np.zeros(3), matrix, distortion)[1][:, 6:14]
    variances = (jacobian * np.linalg.solve(information, jacobian.T).T).reshape(-1, 16).sum(1)
    sigma = np.degrees(error * np.percentile(np.abs(variances) / 2, 90) ** 0.5 / matrix[0, 0])
    if not sigma <= MAX_RAY_SIGMA_DEG:
        raise InputError(
            f"the views leave the {name} camera's rays uncertain by {sigma:.1f} degrees, over "
            f"{MAX_RAY_SIGMA_DEG}: bring the board nearer, tilt it by 20 degrees or more both "
            f"ways, and cover the corners of the {name} camera's image"
        )
    camera = Camera.from_matrix(size, matrix.ravel(), "plumb_bob", distortion.ravel())
    check_pinhole(camera)
    return camera


def _find_reversed_views(depth_rotations: np.ndarray, colour_rotations: np.ndarray) -> np.ndarray:
    """Mask the views in which the two cameras numbered the corners from opposite ends."""
    inverses = depth_rotations.transpose(0, 2, 1)
    options = np.stack([colour_rotations @ np.diag([s, s, 1]) @ inverses for s in (1, -1)])
    # Only the true rotation between the cameras is the same however the board is tilted.
    errors = [np.linalg.norm(options - each, axis=(2, 3)) for each in options.reshape(-1, 3, 3)]
    return np.asarray(min(errors, key=lambda error: error.min(0).sum()).argmin(0) == 1)
