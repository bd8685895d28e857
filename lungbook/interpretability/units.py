"""Network dissection: the overlap of units with tissue masks (Mobiny et al., section II-E)."""

from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lungbook.adaptation.shifts import replace_pixels
from lungbook.data.patch_set import PatchSet
from lungbook.interpretability.receptive_fields import Layer
from lungbook.metrics import Estimate
from lungbook.metrics.bootstrap import estimate_by_bootstrap
from lungbook.metrics.estimate import Sample
from lungbook.metrics.samples import count_event_patients, has_enough_patients
from lungbook.training.batch_loader import BatchLoader
from lungbook.training.recipe import Recipe
from lungbook.utils.cache import cached

ACTIVE_FRACTION = 0.04
"""The top fraction of a unit's activations that is active: about a nodule's area in a patch."""


@cached
def count_overlaps(
    layer: Layer, images: Tensor, masks: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Count the voxels in the intersection and union of each unit's active region with each mask.

    Args:
        layer: The layer whose units are compared.
        images: Patches with equal sides, shape (n, 1, [z,] y, x).
        masks: Boolean, shape (n, tissues, [z,] y, x).

    Returns:
        The intersection counts and the union counts, both of shape (n, units, tissues).
    """
    responses = layer(images).flatten(2)
    sample = responses[:, :, ::5].transpose(0, 1).flatten(1).numpy()
    thresholds = torch.from_numpy(np.quantile(sample, 1 - ACTIVE_FRACTION, axis=1))
    active = (responses > thresholds[:, None]).float()
    # Summing the masks onto the feature map's grid equals nearest-neighbour upsampling of units.
    dims, size = images.ndim - 2, images.shape[-1]
    positions = round(responses.shape[2] ** (1 / dims))
    nearest = (layer.compute_coordinates(size, positions) + 0.5).astype(int)
    position_index = np.ravel_multi_index(np.ix_(*[nearest] * dims), (positions,) * dims)
    position_indices = torch.from_numpy(position_index.ravel())
    flat_masks = torch.from_numpy(masks).flatten(2).float()
    mask_counts = torch.zeros(*flat_masks.shape[:2], responses.shape[2]).index_add_(
        2, position_indices, flat_masks
    )
    intersection = active @ mask_counts.mT
    area = active @ torch.bincount(position_indices, minlength=responses.shape[2]).float()
    return intersection.numpy(), (
        area[..., None] + flat_masks.sum(2)[:, None] - intersection
    ).numpy()


def estimate_iou(counts: pd.DataFrame) -> Estimate:
    """Estimate a unit's intersection over union.

    Args:
        counts: A row for each case, with its `patient` and the voxel counts `intersection` and
            `union`.

    Returns:
        The total intersection over the total union, with a bootstrap interval.
    """
    patient = counts["patient"].to_numpy()
    event_count = count_event_patients(counts["intersection"].to_numpy(), patient)
    sample = Sample(
        partial(_compute_iou, counts), patient, has_enough_patients(patient), event_count
    )
    return estimate_by_bootstrap(sample)


def estimate_iou_difference(counts: pd.DataFrame, baseline_counts: pd.DataFrame) -> Estimate:
    """Estimate the paired difference of two units' intersection over union.

    Args:
        counts: One unit's voxel counts, as for `estimate_iou`.
        baseline_counts: The baseline unit's, for the same cases.

    Returns:
        The first IoU minus the second, with a bootstrap interval and a p-value.
    """

    def compute_statistic(weights: np.ndarray) -> np.ndarray:
        return _compute_iou(counts, weights) - _compute_iou(baseline_counts, weights)

    patient = counts["patient"].to_numpy()
    differences = counts["intersection"].to_numpy() - baseline_counts["intersection"].to_numpy()
    event_count = count_event_patients(differences, patient)
    sample = Sample(compute_statistic, patient, has_enough_patients(patient), event_count, null=0)
    return estimate_by_bootstrap(sample)


def _compute_iou(counts: pd.DataFrame, weights: np.ndarray) -> np.ndarray:
    return weights @ counts["intersection"].to_numpy() / (weights @ counts["union"].to_numpy())


def resample_masks(patches: PatchSet, masks: np.ndarray, recipe: Recipe) -> np.ndarray:
    """Resample masks to the input grid of a recipe's network.

    Args:
        patches: The patches that the masks belong to.
        masks: Boolean, of the same shape as `patches.hu`.
        recipe: Supplies the frame and, for a 2D network, the plane.

    Returns:
        Boolean masks of shape (n, [z,] y, x).
    """
    as_patches = replace_pixels(patches, masks.astype(np.float32))
    selected = as_patches.plane(recipe.plane) if recipe.dims == 2 else as_patches
    return torch.cat(list(BatchLoader(selected, recipe.frame)))[:, 0].numpy() > 0.5
