"""Errors of one frame against its ground truth."""

from functools import partial

import cv2
import numpy as np
from skimage.measure import shannon_entropy
from skimage.metrics import structural_similarity

from dmsr_ros.geometry.holes import fill_from_nearest, get_valid_mask
from dmsr_ros.utils.errors import InputError
from dmsr_ros.utils.image_ops import resize_nearest

INNER = np.s_[6:-6, 6:-6]  # the papers leave this border out
FLYING_PIXEL_TOLERANCE = 0.03


def compute_depth_errors(
    output: np.ndarray, measured: np.ndarray, truth: np.ndarray
) -> dict[str, float]:
    """Errors in cm where `measured` and `truth` are valid, flying pixels per 1000, coverage.

    All three are depth in metres of one view. `measured` replaces the holes of `output`, so that
    dropping pixels earns nothing. Raises `InputError` if no pixel can be scored.
    """
    measured = resize_nearest(measured, truth.shape[::-1])
    is_valid, is_known = get_valid_mask(output), get_valid_mask(truth)
    scored = (is_known & get_valid_mask(measured))[INNER]
    if not scored.any():
        raise InputError("the frame has no pixel with both input and ground truth")
    error = 100 * (np.where(is_valid, output, measured) - truth)[INNER][scored].astype(np.float64)
    rmse = float(np.sqrt(np.mean(error**2)))
    is_flying = find_flying_pixels(output, truth)[INNER][(is_valid & is_known)[INNER]]
    return {
        "rmse": rmse,
        "rmse_levels": rmse * 2.55 / max(float(np.ptp(truth[is_known])), 1e-3),
        "mad": float(np.abs(error).mean()),
        "ghosts": 1000 * int(is_flying.sum()) / max(is_flying.size, 1),
        "coverage": 100 * float(is_valid[INNER][scored].mean()),
    }


def find_flying_pixels(output: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Return the mask of `output` pixels over 3% from all of `truth` in their 5x5 window."""
    padded, (height, width) = np.pad(truth, 2, "edge"), truth.shape
    distance = np.full_like(truth, np.inf)
    for y, x in np.ndindex(5, 5):
        np.fmin(distance, np.abs(output - padded[y : y + height, x : x + width]), out=distance)
    return distance > FLYING_PIXEL_TOLERANCE * output


def compute_image_quality(
    output: np.ndarray, truth: np.ndarray, span: tuple[float, float] | None
) -> dict[str, float]:
    """PSNR, SSIM, VIF and entropy, on 0-255 levels over `span` or the range of `truth`."""
    is_known = get_valid_mask(truth)
    reference = fill_from_nearest(truth, is_known)
    compared = is_known & get_valid_mask(output)
    result = np.where(compared, output, reference)  # holes are no error
    span = span or (float(reference.min()), float(reference.max()))
    gain = 255 / max(span[1] - span[0], 1e-3)
    result, reference = (
        gain * (image[INNER].astype(np.float64) - span[0]) for image in (result, reference)
    )
    squared = ((result - reference) ** 2).sum() / max(compared[INNER].sum(), 1)
    return {
        "psnr": float(10 * np.log10(255**2 / max(squared, 1e-10))),
        "ssim": float(structural_similarity(reference, result, data_range=255)),
        "vif": compute_vif(reference, result),
        "entropy": float(shannon_entropy(result.clip(0, 255).round().astype(np.uint8))),
    }


def compute_vif(reference: np.ndarray, result: np.ndarray) -> float:
    """Visual information fidelity (Sheikh and Bovik), in the pixel domain over four scales."""
    neural_noise, preserved_information, reference_information = 2.0, 1e-10, 1e-10
    for side in (17, 9, 5, 3):
        blur = partial(cv2.GaussianBlur, ksize=(side, side), sigmaX=side / 5)
        if side < 17:
            reference, result = blur(reference)[::2, ::2], blur(result)[::2, ::2]
        mean_reference, mean_result = blur(reference), blur(result)
        variance = np.maximum(blur(reference**2) - mean_reference**2, 0)
        covariance = np.maximum(blur(reference * result) - mean_reference * mean_result, 0)
        gain = covariance / (variance + 1e-10)
        distortion = np.maximum(blur(result**2) - mean_result**2 - gain * covariance, 0)
        preserved_information += np.log1p(gain**2 * variance / (distortion + neural_noise)).sum()
        reference_information += np.log1p(variance / neural_noise).sum()
    return float(preserved_information / reference_information)
