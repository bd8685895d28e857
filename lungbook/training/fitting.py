"""Train a classifier from a recipe."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from monai.transforms import Compose
from sklearn.metrics import balanced_accuracy_score
from torch import Tensor, nn

from lungbook.augment import AssumeSpacing, Batch, BatchTransform
from lungbook.data.arrays import Cases, as_cases, as_cases_like
from lungbook.data.indexed import check_labels
from lungbook.errors import InputError
from lungbook.models.fast.graphs import is_capturable_network, is_package_code
from lungbook.training import lineage, losses
from lungbook.training.batch_loader import BatchLoader
from lungbook.training.calibration import compute_log_likelihoods
from lungbook.training.classifier import Classifier, run_network
from lungbook.training.recipe import Recipe
from lungbook.training.trainer import train_network
from lungbook.training.transforms import apply_transforms, flatten_steps, get_name
from lungbook.utils.choices import check_choice
from lungbook.utils.hardware import Hardware


def fit(
    recipe: Recipe,
    training: Cases | tuple,
    validation: Cases | tuple | None = None,
    *,
    keep: str = "last",
    freeze: str | Sequence[str] = (),
    seed: int = 0,
    hardware: Hardware | None = None,
) -> Classifier:
    """Train a classifier on class-balanced batches, or load the result from the cache.

    Args:
        recipe: The network, transforms, schedule and loss.
        training: A patch set, a cohort, or `(images, labels)` with images in HU, of shape
            (n, [z,] y, x).
        validation: Cases for calibrating the scores, and for the curve `history.validation`.
        keep: Return the weights of the "last" step, or the "best": those with the lowest
            validation loss.
        freeze: The names of layers that are not trained, such as "features".
        seed: Seeds the initial weights, the batches and the augmentation.
        hardware: The device and precision; by default `Hardware.detect()`.

    Returns:
        The trained `Classifier`, calibrated on `validation` if that is given.

    Example:
        >>> import lungbook
        >>> hu = np.random.default_rng(0).normal(-800, 100, (8, 32, 32))
        >>> patches = lungbook.from_arrays(hu, [0, 1] * 4, spacing_mm=1.0)
        >>> model = lungbook.fit(lungbook.recipe("alexnet_2d", patches, "smoke"), patches)
        >>> model(hu[:3]).shape
        (3,)
    """
    check_complete(recipe)
    hardware = hardware or Hardware.detect()
    if not isinstance(training, Cases | tuple):
        raise InputError(
            "training must be a patch set, a cohort or a tuple (images, labels), got "
            f"{type(training).__name__}."
        )
    training = as_cases(training)
    class_count = len(training.origin.classes)
    check_labels(training.label, f"{training.origin.display_name}: training", class_count)
    validate = None
    if validation is not None:
        validation = as_cases_like(validation, training.shape, training.spacing)
        check_labels(validation.label, f"{validation.origin.display_name}: validation", class_count)
        batch_loader = BatchLoader.from_recipe(recipe, validation, hardware.device)
        validate = partial(_compute_validation_metrics, batch_loader, validation.label)
    if check_choice("choice of weights", keep, ("last", "best")) == "best" and not validate:
        raise InputError('keep="best" needs validation cases, to select the best step.')

    with hardware.make_deterministic(seed):
        network = recipe.network()
        task = _ClassificationTask(recipe, training, hardware)
    previous_lineage = lineage.pop_lineage(network, recipe.network)
    frozen = _get_trainable_parameters(network, [freeze] if isinstance(freeze, str) else freeze)
    for weight in frozen:
        weight.requires_grad_(False)
    history = train_network(
        network,
        key=task,
        sample_batch=task.sample_batch,
        loss=task.compute_loss,
        schedule=recipe.schedule,
        seed=seed,
        hardware=hardware,
        capturable=is_capturable_network(network) and is_package_code(recipe.loss),
        validate=validate,
        keep_best=keep == "best",
        description=recipe.name,
    )
    for weight in frozen:
        weight.requires_grad_(True)
    new_lineage = previous_lineage.record_training(training)
    lineage.set_lineage(network, new_lineage)
    model = Classifier(recipe, network, hardware, history, trained_on=new_lineage.trained_on)
    return model if validation is None else model.calibrated(validation)


def check_complete(recipe: Recipe) -> None:
    """Check that a recipe can be trained.

    Args:
        recipe: A recipe, possibly that of a loaded model.

    Raises:
        InputError: If the model's file did not store its `augment` or `loss`.
    """
    if missing := recipe.list_missing_fields():
        arguments = ", ".join(f"{name}=..." for name in missing)
        raise InputError(
            f"The file of the model {recipe.name!r} does not hold its recipe's "
            f"{' or '.join(missing)}, which further training needs. Pass the original, as "
            f"load_model(path, {arguments}). For no augmentation pass augment=[], and for the "
            "default loss pass torch.nn.CrossEntropyLoss()."
        )


class _ClassificationTask:
    """The batch sampler and loss for `train_network`. Its attributes are the cache key."""

    def __init__(self, recipe: Recipe, training: Cases, hardware: Hardware) -> None:
        self.hardware = hardware
        self.batch_size = recipe.schedule.batch_size
        self.batch_loader = BatchLoader.from_recipe(recipe, training, hardware.device)
        self.class_count = len(training.origin.classes)
        self.class_indices = [np.flatnonzero(training.label == c) for c in range(self.class_count)]
        steps = [self.batch_loader.remaining, AssumeSpacing(), recipe.augment]
        self.transforms = copy.deepcopy(Compose(steps))
        self.transforms.set_random_state(0)
        self.criterion = recipe.loss
        if isinstance(self.criterion, nn.Module):  # Its class weights must be on the device.
            self.criterion = copy.deepcopy(self.criterion).to(hardware.device)
        # `compute_loss` may be captured in a CUDA graph, which only lungbook's transforms allow.
        self.transform_in_loss = all(map(_is_capturable, flatten_steps(self.transforms)))
        self.transform_names = get_name(Compose([recipe.preprocess, recipe.augment]))

    def sample_batch(self, rng: np.random.Generator) -> tuple[Tensor, ...]:
        first_class = rng.integers(self.class_count)
        label = np.sort((first_class + np.arange(self.batch_size)) % self.class_count)
        rows = self.batch_loader.cases.rows[[rng.choice(self.class_indices[c]) for c in label]]
        image, spacing = map(self.hardware.move_tensor, self.batch_loader.read(rows))
        if not self.transform_in_loss:
            self.transforms.set_random_state(int(rng.integers(2**31)))
            image = self._apply_transforms(image, spacing)
        return image, spacing, torch.from_numpy(label).float()

    def compute_loss(
        self, network: nn.Module, image: Tensor, spacing: Tensor, label: Tensor
    ) -> Tensor:
        if self.transform_in_loss:
            image = self._apply_transforms(image, spacing)
        try:
            with self.hardware.autocast():
                outputs = run_network(network, image)
        except InputError as error:
            raise InputError(f"{error} Its transforms are [{self.transform_names}].") from error
        if max(2, outputs.shape[1]) != self.class_count:
            raise InputError(
                f"The network gives {outputs.shape[1]} values a case, for {self.class_count} "
                "classes. It must return one logit per class, or a single logit for two classes."
            )
        return losses.compute_loss(self.criterion, outputs, label)

    def _apply_transforms(self, image: Tensor, spacing: Tensor) -> Tensor:
        batch = Batch(image.float(), spacing, self.batch_loader.frame)
        return apply_transforms(self.transforms, batch).resample_to_frame().image


def _compute_validation_metrics(
    batch_loader: BatchLoader, label: np.ndarray, network: nn.Module
) -> dict[str, float]:
    """Compute cross-entropy and accuracy, with classes weighted equally as in training."""
    # Store no tensor: a small one per batch would prevent reuse of the freed heap.
    batches = [losses.as_logits(run_network(network, image)).tolist() for image in batch_loader]
    logits, weights = np.concatenate(batches), 1 / np.bincount(label)[label]
    loss = np.average(-compute_log_likelihoods(logits, label), weights=weights)
    predictions = logits >= 0 if logits.ndim == 1 else logits.argmax(1)
    return {"loss": float(loss), "balanced_accuracy": balanced_accuracy_score(label, predictions)}


def _get_trainable_parameters(network: nn.Module, names: Sequence[str]) -> list[nn.Parameter]:
    layers = dict(network.named_modules())
    weights = []
    for name in names:
        layer = layers[check_choice("layer", name, layers)]
        weights += [weight for weight in layer.parameters() if weight.requires_grad]
    return weights


def _is_capturable(step: object) -> bool:
    return isinstance(step, BatchTransform) and is_package_code(step) and step.capturable
