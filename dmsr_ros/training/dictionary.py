"""Build the patch method's dictionary."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from tqdm import tqdm

from dmsr_ros.geometry.holes import fill_from_nearest, get_valid_mask
from dmsr_ros.inference.patch import bands
from dmsr_ros.inference.patch.bands import PATCH_SIZE, VECTOR_LENGTH
from dmsr_ros.inference.patch.dictionary import Dictionary, write_dictionary
from dmsr_ros.simulation.downsampling import shrink_area, shrink_bicubic, simulate_tof_depth
from dmsr_ros.training.frames import FrameSet, load_split
from dmsr_ros.training.recipes import Recipe

EXAMPLES_PER_CROP = 48
OVERLAP_WEIGHT = 0.1
PUBLISHED_ENTRY_COUNT = 8192
ENTRY_COUNT = 128
CONTRAST_WEIGHT = 3.0
FLAT_LIMIT = 0.0015  # contrast below which a patch is skipped
RIDGE_WEIGHT = 0.05


def train_dictionary(
    directories: Sequence[Path], output: Path, recipe: Recipe, command: str
) -> None:
    """Write a dictionary of `recipe.steps` crops. Raises `ValueError` for too few edges."""
    rng, frames = np.random.default_rng(recipe.seed), load_split(directories, recipe)[0]
    build = _build_published if recipe.protocol == "bicubic" else _build_fitted
    dictionary = build(frames, recipe, rng)
    write_dictionary(output, dictionary, recipe.get_provenance(command, directories))


def _build_published(frames: FrameSet, recipe: Recipe, rng: np.random.Generator) -> Dictionary:
    """Raw examples, as in the paper."""
    vectors, patches, _ = _collect_examples(frames, recipe, 0, rng)
    order = rng.permutation(len(vectors))
    kept, others = np.split(order, [min(PUBLISHED_ENTRY_COUNT, len(order) // 2)])
    threshold = _compute_threshold(vectors[others[:2000]], vectors[kept], 95)
    entries = vectors[kept], patches[kept], np.zeros((0, PATCH_SIZE**2, VECTOR_LENGTH), np.float32)
    return Dictionary(*entries, OVERLAP_WEIGHT, 0, threshold, FLAT_LIMIT)


def _build_fitted(frames: FrameSet, recipe: Recipe, rng: np.random.Generator) -> Dictionary:
    """Clusters of examples, each with a linear fit of its high band, which averages noise out."""
    vectors, patches, contrasts = _collect_examples(frames, recipe, CONTRAST_WEIGHT, rng)
    keys = _cluster_vectors(vectors[rng.permutation(len(vectors))[:150_000]], rng)
    chunks = np.array_split(vectors, 100)
    labels = np.concatenate([_compute_ssd(chunk, keys).argmin(1) for chunk in chunks])
    means = np.zeros((len(keys), PATCH_SIZE**2), np.float32)
    slopes = np.zeros((len(keys), PATCH_SIZE**2, VECTOR_LENGTH), np.float32)
    for entry in np.unique(labels):
        rows = labels == entry
        offsets = vectors[rows] - keys[entry]
        means[entry], slopes[entry] = _fit_high_band(offsets, patches[rows], contrasts[rows])
    threshold = 2 * _compute_threshold(vectors[:: len(vectors) // 20_000 + 1], keys, 99.9)
    return Dictionary(keys, means, slopes, OVERLAP_WEIGHT, CONTRAST_WEIGHT, threshold, FLAT_LIMIT)


def _collect_examples(
    frames: FrameSet, recipe: Recipe, contrast_weight: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return search vectors, their normalized high bands, and their contrasts."""
    vectors, patches, contrasts = [], [], []
    size = (recipe.crop // 2,) * 2
    for frame in tqdm(frames.sample_frames(rng, recipe.steps), "collecting patches", mininterval=2):
        truth, known, rgb = frames.crop_frame(frame, rng)
        if recipe.protocol == "bicubic":
            low = shrink_bicubic(truth, size)
        elif rng.random() < 0.25:
            low = simulate_tof_depth(truth, rgb, size, rng)
        else:  # binned depth, with noise of up to 1.5%
            noise = 0.015 * rng.random() ** 2 * rng.standard_normal(size, np.float32)
            low = shrink_area(truth, size) * np.exp(noise)
        valid = get_valid_mask(low)
        if valid.mean() < 0.9:
            continue
        interpolated = bands.interpolate_depth(np.log(fill_from_nearest(low, valid)))
        mid, high = bands.extract_mid_band(interpolated), np.log(truth) - interpolated
        corners = np.s_[: len(truth) - PATCH_SIZE : 2, : len(truth) - PATCH_SIZE : 2]
        energy = cv2.blur(np.abs(mid), (bands.WINDOW_SIZE,) * 2, anchor=(0, 0))[corners]
        patch = np.ones((PATCH_SIZE, PATCH_SIZE), np.uint8)
        is_usable = cv2.erode(known, patch, anchor=(0, 0))[corners] > 0
        is_usable &= energy + bands.MIN_CONTRAST > FLAT_LIMIT
        if is_usable.sum() < EXAMPLES_PER_CROP:
            continue
        # Sampled by contrast, because most of a depth image is flat.
        weights = np.sqrt(energy * is_usable, dtype=float).ravel()
        for index in rng.choice(weights.size, EXAMPLES_PER_CROP, False, weights / weights.sum()):
            top, left = (2 * int(i) for i in divmod(index, energy.shape[1]))
            vector = np.empty(VECTOR_LENGTH, np.float32)
            contrast = bands.build_search_vector(
                mid, high, top, left, OVERLAP_WEIGHT, float(contrast_weight), vector
            )
            vectors.append(vector)
            patches.append(high[top:, left:][:PATCH_SIZE, :PATCH_SIZE].ravel() / contrast)
            contrasts.append(contrast)
    if len(vectors) < 2 * ENTRY_COUNT:
        raise ValueError("the training depth has too few edges for a dictionary: raise --steps")
    return np.array(vectors), np.array(patches, np.float32), np.array(contrasts)


def _compute_ssd(vectors: np.ndarray, keys: np.ndarray) -> np.ndarray:
    return np.asarray((vectors**2).sum(1)[:, None] - 2 * vectors @ keys.T + (keys**2).sum(1))


def _compute_threshold(vectors: np.ndarray, keys: np.ndarray, percentile: float) -> float:
    return float(np.percentile(_compute_ssd(vectors, keys).min(1), percentile))


def _cluster_vectors(vectors: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    cv2.setRNGSeed(int(rng.integers(2**31)))
    criteria = (cv2.TERM_CRITERIA_MAX_ITER, 15, 0.0)
    labels = np.empty((len(vectors), 1), np.int32)
    return cv2.kmeans(vectors, ENTRY_COUNT, labels, criteria, 1, cv2.KMEANS_PP_CENTERS)[2]


def _fit_high_band(
    offsets: np.ndarray, patches: np.ndarray, contrasts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Iteratively reweighted least squares for the L1 error, which blurs edges less."""
    design = np.column_stack([np.ones(len(offsets)), offsets])
    # The overlap is ground truth here, but an estimate in the scan, whose error would propagate.
    design[:, -1 - bands.OVERLAP : -1] = 0
    weights = contrasts / contrasts.mean()
    for _ in range(3):
        weighted = design.T * weights
        normal_matrix = weighted @ design + RIDGE_WEIGHT * np.eye(VECTOR_LENGTH + 1)
        solution = np.linalg.solve(normal_matrix, weighted @ patches)
        residuals = np.abs(design @ solution - patches).mean(1)
        weights = contrasts / (residuals + 0.3 * residuals.mean() + 1e-6)
        weights /= weights.mean()
    return solution[0], solution[1:].T
