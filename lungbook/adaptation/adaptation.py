"""Unsupervised domain adaptation of a patch classifier."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from monai.transforms import Compose
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.optim.swa_utils import update_bn

from lungbook.adaptation.scanner_simulation import (
    ScannerSimulation,
    fit_scanner_simulation,
    match_pixel_spacing,
)
from lungbook.adaptation.shifts import apply_shift
from lungbook.augment import Batch, BatchTransform, RandDegrade, Window
from lungbook.data.indexed import check_labels
from lungbook.data.patch_set import PatchSet
from lungbook.data.splits import select_validation_rows
from lungbook.errors import InputError
from lungbook.training.classifier import Classifier, run_network
from lungbook.training.fitting import check_complete, fit
from lungbook.training.lineage import Lineage
from lungbook.training.losses import as_logits
from lungbook.training.serialization import load_model
from lungbook.training.trainer import Schedule, train_network
from lungbook.training.transforms import flatten_steps, get_name

MAX_IMAGES = 512
MIN_SCORE_CHANGE = 0.02
"""A scanner simulation that changes the scores by less than this, on average, is negligible."""
MAX_DISAGREEMENT_RATIO = 1.5
"""A domain is shifted if the frozen and robust models disagree this many times more on it."""
SIMULATION_PROBABILITY = 0.6
NORMALIZATION_LAYERS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.GroupNorm, nn.LayerNorm),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
)


def adapt(
    model: Classifier,
    source: PatchSet | tuple,
    target: PatchSet | ArrayLike,
    *,
    steps: int | None = None,
    seed: int = 0,
) -> Classifier:
    """Adapt a classifier to a target domain, such as a new scanner, without target labels.

    The model is first fine-tuned with random noise, blur and downsampling. It is then fine-tuned on
    source patches under a scanner simulation that is fitted to the target images.

    Args:
        model: A binary patch classifier. Its recipe's augmentation and loss are reused. It is not
            modified.
        source: Labelled patches from the domain that `model` was trained on, or `(images, labels)`.
        target: Patches or images in HU from the target domain, preferably a few hundred.
        steps: Training steps of the second stage; the first has three times as many. Defaults to a
            quarter of the steps that `model` was trained for.
        seed: Seeds the validation split, the batches and the augmentation.

    Returns:
        A classifier calibrated for the target domain, or `model` itself if the domain shift has no
        measurable effect on its scores.

    Example:
        >>> import lungbook
        >>> rng, labels = np.random.default_rng(0), np.arange(20) % 2
        >>> hu = rng.normal(-800 + 600 * labels[:, None, None], 30, (20, 16, 16))
        >>> source = lungbook.from_arrays(hu, labels)
        >>> model = lungbook.fit(lungbook.recipe("alexnet_2d", source, "smoke"), source)
        >>> noisy_hu = rng.normal(hu, 100)
        >>> adapt(model, source, noisy_hu, steps=1)(noisy_hu).shape
        (20,)
    """
    _check_adaptable(model)
    source_cases, target_cases = model.as_cases(source), model.as_cases(target)
    if not (isinstance(source_cases, PatchSet) and isinstance(target_cases, PatchSet)):
        raise InputError("adapt supports patch classifiers only, but model takes whole scans.")
    check_labels(source_cases.label, f"{source_cases.origin.display_name}: adapt")
    if source_cases.dims != target_cases.dims:
        source_cases, target_cases = (
            model.recipe.prepare_cases(source_cases),
            model.recipe.prepare_cases(target_cases),
        )
    is_validation = np.isin(source_cases.rows, select_validation_rows(source_cases.index, seed))
    if not is_validation.any():
        raise InputError(
            "source needs at least two patients with each label, to hold some out for validation."
        )
    training, validation = source_cases[~is_validation], source_cases[is_validation]
    robust, steps = plan_robust_training(model, training, validation, steps, seed)
    return fine_tune_on_simulation(
        model, robust, training, validation, target_cases, steps=steps, seed=seed
    )[0]


def load_adaptable(path: str, source: PatchSet) -> Classifier:
    """Load a saved classifier, and check that every adaptation method supports it.

    Args:
        path: A file written by `save_model`.
        source: Patches that the model must accept.

    Returns:
        The classifier.
    """
    model: Any = load_model(path)
    try:
        _check_adaptable(model)
        if not model.features(source[:2]).size:
            raise InputError(
                "The network has neither a layer `head` nor a linear layer, so it has no features "
                "for the feedback methods. Use lungbook.adapt, which needs no features."
            )
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return model


def _check_adaptable(model: object) -> None:
    if not isinstance(model, Classifier) or len(model.trained_on["classes"]) != 2:
        raise InputError(f"model must be a classifier of two classes from `fit`, got {model!r}.")
    transforms = flatten_steps(model.recipe.preprocess)
    if list(map(type, transforms)) != [Window] or vars(transforms[0]) != vars(Window()):
        raise InputError(
            f"model must be a patch classifier whose preprocess is only {Window()!r}, "
            f"got [{get_name(model.recipe.preprocess)}]."
        )
    check_complete(model.recipe)


def plan_robust_training(
    model: Classifier,
    training: PatchSet,
    validation: PatchSet,
    steps: int | None = None,
    seed: int = 0,
) -> tuple[Classifier, int]:
    """Run the first stage of `adapt`, and choose the length of the second.

    Args:
        model: The classifier to adapt.
        training: Source patches to train on.
        validation: Source patches to calibrate on.
        steps: Steps of the second stage. Defaults to a quarter of the model's training steps.
        seed: Seeds the batches and the augmentation.

    Returns:
        The model after `3 * steps` steps of `fine_tune_robust`, and `steps`.
    """
    steps = steps or max(1, model.recipe.schedule.steps // 4)
    return fine_tune_robust(model, training, validation, 3 * steps, seed), steps


def fine_tune_robust(
    model: Classifier, training: PatchSet, validation: PatchSet, steps: int, seed: int = 0
) -> Classifier:
    """Fine-tune with `RandDegrade`, which needs no data from the target domain.

    Args:
        model: The classifier to start from. It is not modified.
        training: Source patches to train on.
        validation: Source patches, which are degraded too and used for calibration.
        steps: Number of training steps.
        seed: Seeds the batches and the augmentation.

    Returns:
        The fine-tuned classifier.
    """
    degrade = RandDegrade()
    return fine_tune_classifier(
        model, training, apply_shift(validation, degrade, seed), steps, seed, degrade
    )


def fine_tune_on_simulation(
    frozen: Classifier,
    robust: Classifier,
    training: PatchSet,
    validation: PatchSet,
    target: PatchSet,
    *,
    steps: int,
    seed: int = 0,
) -> tuple[Classifier, ScannerSimulation]:
    """Fit a scanner simulation to the target domain, and fine-tune on simulated source patches.

    Args:
        frozen: The unadapted classifier.
        robust: The classifier to start from, as `fine_tune_robust` returns it.
        training: Source patches to train on.
        validation: Source patches, which are simulated too and used for calibration.
        target: Patches from the target domain. Their labels are not read.
        steps: Number of training steps.
        seed: Seeds the simulation, the batches and the augmentation.

    Returns:
        The adapted classifier, or `frozen` itself if the shift does not affect it; and the
        simulation, which has the spatial dimensions of `training`.
    """
    if frozen.recipe.dims < training.dims:
        # A 2D network trains on slices, which need their own 2D simulation.
        slices = map(frozen.recipe.prepare_cases, (training, validation, target))
        adapted, _ = fine_tune_on_simulation(frozen, robust, *slices, steps=steps, seed=seed)
        training = match_pixel_spacing(training, target)
        if adapted is not frozen:  # A bare array takes its spacing from the recorded 3D grid.
            grid = Lineage().record_training(training).trained_on
            grid = {key: grid[key] for key in ("shape", "spacing_mm")}
            adapted = replace(adapted, trained_on=adapted.trained_on | grid)
        return adapted, fit_scanner_simulation(training, target, min(100, steps), seed)
    source_gap, target_gap = (np.abs(frozen(p) - robust(p)).mean() for p in (validation, target))
    source_scores = frozen(validation)
    training, validation = (match_pixel_spacing(part, target) for part in (training, validation))
    simulation = fit_scanner_simulation(training, target, min(100, steps), seed)
    validation = apply_shift(validation, simulation, seed)
    score_change = np.abs(frozen(validation) - source_scores).mean()
    if score_change < MIN_SCORE_CHANGE and target_gap <= MAX_DISAGREEMENT_RATIO * source_gap:
        return frozen, simulation
    # The simulation may be inaccurate, so keep random degradation in the augmentation.
    augmentation = _RandChoice(
        simulation.to(frozen.hardware.device), RandDegrade(), SIMULATION_PROBABILITY
    )
    return fine_tune_classifier(robust, training, validation, steps, seed, augmentation), simulation


@dataclass(frozen=True)
class _RandChoice(BatchTransform):
    """Apply `first` to each image with `probability`, and otherwise `second`."""

    first: BatchTransform
    second: BatchTransform
    probability: float

    def apply_to_batch(self, data: Batch) -> Batch:
        uniform = torch.rand(
            len(data.image), *[1] * (data.image.ndim - 1), device=data.image.device
        )
        image = torch.where(
            uniform < self.probability, self.first(data).image, self.second(data).image
        )
        return replace(data, image=image)


def fine_tune_classifier(
    model: Classifier,
    training: PatchSet,
    validation: PatchSet,
    steps: int,
    seed: int = 0,
    *extra_transforms: BatchTransform,
) -> Classifier:
    """Continue training at half the recipe's learning rate, and recalibrate.

    Args:
        model: The classifier to start from. It is not modified.
        training: Patches to train on.
        validation: Patches to calibrate on.
        steps: Number of training steps.
        seed: Seeds the batches and the augmentation.
        *extra_transforms: Augmentations that run before those of the recipe.

    Returns:
        The fine-tuned classifier, with the recipe of `model`.
    """
    recipe = model.recipe
    learning_rate = recipe.schedule.learning_rate / 2
    fine_tuning_recipe = replace(
        recipe,
        network=model.network,
        schedule=replace(recipe.schedule, steps=steps, learning_rate=learning_rate),
        augment=Compose([*extra_transforms, recipe.augment]),
    )
    trained = fit(fine_tuning_recipe, training, seed=seed, hardware=model.hardware)
    return replace(trained.calibrated(validation), recipe=recipe)


def recalibrate_for_target(
    method: Callable[[Classifier, PatchSet], Classifier],
    model: Classifier,
    validation: PatchSet,
    target: PatchSet,
) -> Classifier:
    """Apply a test-time adaptation method, with a calibration fitted on the source domain.

    Training batches are class-balanced and target data are not, so new BatchNorm statistics bias
    the scores even without a domain shift. The method is also applied to `validation`, whose labels
    measure that bias.

    Args:
        method: A function such as `adapt_batch_norm`.
        model: The classifier to adapt.
        validation: Labelled source patches.
        target: Patches from the target domain. Their labels are not read.

    Returns:
        The adapted, recalibrated classifier.
    """
    source_model = method(model, validation).calibrated(validation)
    return replace(method(model, target), calibration=source_model.calibration)


def adapt_batch_norm(model: Classifier, target: PatchSet) -> Classifier:
    """Re-estimate the BatchNorm statistics on the target domain (AdaBN).

    Args:
        model: The classifier to adapt. It is not modified.
        target: Patches from the target domain, of which at most `MAX_IMAGES` are used.

    Returns:
        The adapted classifier.
    """
    network, images = copy.deepcopy(model.network), _sample_images(model, target)
    batches = images.tensor_split(max(1, len(images) // 64))
    with model.hardware.make_deterministic():
        update_bn(batches, network, torch.device(model.hardware.device))
    return replace(model, network=network)


def minimize_entropy(model: Classifier, target: PatchSet, steps: int) -> Classifier:
    """Minimise prediction entropy over the normalization parameters (Tent, Wang et al. 2021).

    Args:
        model: The classifier to adapt. It is not modified.
        target: Patches from the target domain, of which at most `MAX_IMAGES` are used.
        steps: Number of training steps.

    Returns:
        The adapted classifier. If the network has no such parameters, only its BatchNorm statistics
        are updated.
    """
    adapted, images = adapt_batch_norm(model, target), _sample_images(model, target)
    network = adapted.network
    for module in network.modules():
        for weight in module.parameters(recurse=False):
            weight.requires_grad_(isinstance(module, NORMALIZATION_LAYERS))
    if not any(weight.requires_grad for weight in network.parameters()):
        return adapt_batch_norm(model, target)

    def compute_entropy(network: nn.Module, image: Tensor) -> Tensor:
        logit = as_logits(run_network(network, image))
        return (softplus(logit) - logit * logit.sigmoid()).mean()

    train_network(
        network,
        key=(minimize_entropy, images),
        sample_batch=lambda rng: (images[torch.from_numpy(rng.integers(len(images), size=32))],),
        loss=compute_entropy,
        schedule=Schedule(steps=steps),
        seed=0,
        hardware=model.hardware,
    )
    return adapted


def _sample_images(model: Classifier, patches: PatchSet) -> Tensor:
    return model.images(patches[np.random.default_rng(0).permutation(len(patches))[:MAX_IMAGES]])
