"""Losses on log depth, so that near and far errors count alike."""

from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

from dmsr_ros.geometry.depth_frame import SURFACE_TOLERANCE
from dmsr_ros.inference.networks.base import SurfaceHypotheses
from dmsr_ros.training.data import Batch

# One column for each `Domain`: soft, plain, processed, rig. Soft edges lie only roughly where the
# colour has them, so they cannot say which surface a pixel is on, and count only on average.
DOMAIN_TABLE = (
    (0.0, 2.5, 3.0, 5.0),  # sharpness of the posterior: higher trades RMSE for fewer flying pixels
    (2.5, 1.4, 0.8, 0.2),  # weight of the RMSE
    (0.25, 1.3, 1.6, 2.0),  # of flying pixels
    (0.0, 0.03, 0.06, 0.15),  # of outliers
    (1.1, 0.9, 0.8, 1.0),  # of the whole crop
)
CONFIDENCE_WEIGHT, DISTILLATION_WEIGHT = 0.5, 4.0


def average_pixels(values: Tensor, weight: Tensor) -> Tensor:
    """Return the weighted mean of each crop, as (batch, 1, 1, 1)."""
    return (values * weight).sum((1, 2, 3), True) / (weight.sum((1, 2, 3), True) + 1)


def compute_l1_loss(log_depth: Tensor, batch: Batch) -> Tensor:
    return average_pixels((log_depth - batch["truth"]).abs(), batch["weight"].float()).mean()


def _dilate_5x5(image: Tensor) -> Tensor:
    """Shifted maxima are many times faster than `max_pool2d` on one channel."""
    padded, (height, width) = functional.pad(image, (2,) * 4, "replicate"), image.shape[2:]
    rows = reduce(torch.maximum, (padded[:, :, y : y + height] for y in range(5)))
    return reduce(torch.maximum, (rows[..., x : x + width] for x in range(5)))


def compute_depth_loss(
    prediction: Tensor | SurfaceHypotheses, batch: Batch, flying_weight: float
) -> Tensor:
    """Return L1 + RMSE + saturating costs of outliers and flying pixels + cross-entropy terms.

    Each hypothesis is regressed with its posterior probability as the weight. The choice between
    them is a cost-sensitive logistic loss, and confidence a plain one.
    """
    truth, weight = batch["truth"], batch["weight"].float()
    nearest, farthest = -_dilate_5x5(-truth), _dilate_5x5(truth)
    sharpness, rmse_weight, per_flying_pixel, per_outlier, domain_weight = (
        reduce(torch.add, (value * (batch["domain"] == i) for i, value in enumerate(values)))
        for values in DOMAIN_TABLE
    )
    if isinstance(prediction, Tensor):
        prediction = SurfaceHypotheses(prediction, prediction, torch.zeros_like(prediction))
    near, far, near_logit, confidence_logit = prediction
    near_error, far_error = ((surface - truth).abs().clamp(max=2) for surface in (near, far))
    # A hypothesis that is clearly wrong gets no gradient, or it would move between the surfaces.
    evidence = sharpness * (far_error - near_error) / (far - near).abs().clamp(0.1, 1)
    posterior = (near_logit + evidence).detach().sigmoid()
    squared = torch.lerp(far_error.square(), near_error.square(), posterior).detach()
    # The square divided by twice the current RMSE has the gradient of the RMSE.
    per_square = rmse_weight / (2 * average_pixels(squared, weight).sqrt() + 0.002)

    def get_cost(surface: Tensor, error: Tensor) -> Tensor:
        to_surfaces = torch.minimum((surface - nearest).abs(), (surface - farthest).abs())
        gap, square = (torch.minimum(error, to_surfaces) - 0.01).relu(), error.square()
        flying = flying_weight * per_flying_pixel * 0.1 * gap / (gap + 0.05)
        outlier = per_outlier * square / (square + SURFACE_TOLERANCE**2)  # Geman-McClure
        return error + per_square * square + flying + outlier

    near_cost, far_cost = get_cost(near, near_error), get_cost(far, far_error)
    cost, gain = torch.lerp(far_cost, near_cost, posterior), (far_cost - near_cost).detach()
    # This gives the gradient of the square root, so that cluttered crops do not dominate.
    balance = domain_weight * (average_pixels(cost.detach(), weight) + 0.001).rsqrt()
    cost = cost + 0.5 * gain.abs() * functional.softplus(-gain.sign() * near_logit)
    loss = balance * average_pixels(cost, weight)
    if confidence_logit is not None:
        is_correct = torch.where(near_logit > 0, near_error, far_error) < SURFACE_TOLERANCE
        entropy = functional.softplus(torch.where(is_correct, -confidence_logit, confidence_logit))
        loss = loss + CONFIDENCE_WEIGHT * average_pixels(entropy, weight.clamp(max=1))
    return loss.mean()


def compute_distillation_loss(
    student: SurfaceHypotheses, teacher: SurfaceHypotheses, weight: Tensor
) -> Tensor:
    """Return the L1 distance of the hypotheses, plus the KL divergence of the choice."""
    probability, step = teacher.near_logit.sigmoid(), (teacher.far - teacher.near).abs()
    cost = (student.far - teacher.far).abs().lerp((student.near - teacher.near).abs(), probability)
    divergence = functional.softplus(student.near_logit) - functional.softplus(teacher.near_logit)
    divergence = divergence - probability * (student.near_logit - teacher.near_logit)
    cost = average_pixels(cost + 2 * step.clamp(max=1) * divergence, weight.float())
    return DISTILLATION_WEIGHT * (cost * (cost.detach() + 0.002).rsqrt()).mean()
