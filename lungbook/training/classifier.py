"""Inference with a trained classification network."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from numpy.typing import ArrayLike
from scipy.special import expit, softmax
from torch import Tensor, nn

from lungbook.data.arrays import Cases, as_array, as_cases_like
from lungbook.data.cohort import SHAPE, load_unlabelled_cohort
from lungbook.data.indexed import check_labels
from lungbook.errors import InputError
from lungbook.training.batch_loader import BatchLoader
from lungbook.training.calibration import fit_calibration
from lungbook.training.lineage import summarise_network, summarise_training
from lungbook.training.losses import as_logits
from lungbook.training.recipe import Recipe
from lungbook.training.trainer import History
from lungbook.utils import cache
from lungbook.utils.hardware import Hardware, to_channels_last

SHAPE_ERROR = re.compile(r"shape|size|dimension|channels|\dD\b.* input", re.IGNORECASE)
"""Matches torch's errors for an incompatible input shape. Other errors keep their traceback."""


@dataclass(frozen=True)
class Classifier:
    """A trained network with its recipe. Call it on cases to get their probabilities.

    It takes a patch set, a cohort, an array or a tensor. A model of whole scans also takes the
    path of a scan or of a table of scans, and a tensor from `read_ct`.

    An array is in HU, of shape (n, [1,] [z,] y, x), or is one image. If it has the shape of the
    training patches, and those all had the same spacing, that spacing is assumed. Otherwise each
    image is resized to the recipe's frame: use `from_arrays` to specify a spacing.
    """

    recipe: Recipe
    network: nn.Module
    hardware: Hardware
    history: History
    calibration: tuple[float, float] = (1.0, 0.0)
    """The slope and intercept that map the network's logits to calibrated log-odds."""
    trained_on: dict[str, Any] = field(default_factory=dict, compare=False)
    """A summary of the training data. Any previous trainings are listed under `earlier`."""

    def __repr__(self) -> str:
        class_count = len(self.trained_on.get("classes", ()))
        return (
            f"<Classifier {self.recipe.name!r}: {self.recipe.dims}D "
            f"{summarise_network(self.network)}, {class_count} classes, "
            f"{summarise_training(self.trained_on)}>"
        )

    def __call__(self, cases: Cases | ArrayLike) -> np.ndarray:
        """Predict calibrated probabilities, assuming that all classes are equally frequent.

        Args:
            cases: Any input that the model takes.

        Returns:
            The probability of label 1, shape (n,), or shape (n, classes) for more than two classes.
        """
        log_odds = self.log_odds(cases)
        return expit(log_odds) if log_odds.ndim == 1 else softmax(log_odds, axis=1)

    def log_odds(self, cases: Cases | ArrayLike) -> np.ndarray:
        """Compute the calibrated logits.

        Args:
            cases: Any input that the model takes.

        Returns:
            The log-odds of label 1, shape (n,), or shape (n, classes) for more than two classes.
        """
        slope, intercept = self.calibration
        return slope * self.logits(cases) + intercept

    def logits(self, cases: Cases | ArrayLike) -> np.ndarray:
        """Compute the uncalibrated logits, averaged over the recipe's `views`.

        Args:
            cases: Any input that the model takes.

        Returns:
            Shape (n,) for two classes, else (n, classes).
        """
        return self._run_inference(cases)[0].astype(float)

    def features(self, cases: Cases | ArrayLike) -> np.ndarray:
        """Extract the input of the layer `head` or, without one, of the last linear layer.

        Args:
            cases: Any input that the model takes.

        Returns:
            Shape (n, features). It has no columns if no such layer takes one row per case.
        """
        modules = self.network.named_modules()
        linear_names = [name for name, layer in modules if isinstance(layer, nn.Linear)]
        uses_head = hasattr(self.network, "head") or not linear_names
        return self._run_inference(cases, "head" if uses_head else linear_names[-1])[1]

    def calibrated(self, validation: Cases) -> Classifier:
        """Fit the calibration again, on other cases.

        Args:
            validation: Labelled cases that include every class.

        Returns:
            A classifier that shares this one's network.
        """
        class_count = len(self.trained_on["classes"])
        check_labels(validation.label, f"{validation.origin.display_name}: validation", class_count)
        return replace(self, calibration=fit_calibration(self.logits(validation), validation.label))

    def batches(self, cases: Cases | ArrayLike) -> Iterator[Tensor]:
        """Preprocess cases batch by batch.

        Args:
            cases: Any input that the model takes.

        Returns:
            An iterator of network inputs on the CPU, each of shape (batch, 1, [z,] y, x).
        """
        return iter(BatchLoader.from_recipe(self.recipe, self.as_cases(cases)))

    def images(self, cases: Cases | ArrayLike) -> Tensor:
        """Preprocess all cases at once.

        Args:
            cases: Any input that the model takes.

        Returns:
            The network inputs on the CPU, shape (n, 1, [z,] y, x).
        """
        return torch.cat(list(self.batches(cases)))

    @property
    def parameters(self) -> int:
        """The number of parameters of the network."""
        return sum(weight.numel() for weight in self.network.parameters())

    def _run_inference(
        self, cases: Cases | ArrayLike, feature_layer: str = "head"
    ) -> tuple[np.ndarray, np.ndarray]:
        loader = BatchLoader.from_recipe(self.recipe, self.as_cases(cases), self.hardware.device)
        network, views = self.network.eval(), self.recipe.views
        return _compute_outputs(network, loader, views, feature_layer, self.hardware)

    def as_cases(self, cases: Any) -> Cases:
        """Convert an input to a patch set or a cohort.

        Args:
            cases: Any input that the model takes, or a tuple of arguments for `from_arrays`.

        Returns:
            The patch set or cohort.
        """
        takes_scans = not self.recipe.frame and tuple(self.trained_on["shape"]) == SHAPE
        if takes_scans and (isinstance(cases, str | Path) or _is_scan_tensor(cases)):
            return load_unlabelled_cohort(cases)
        if isinstance(cases, str | Path):
            raise InputError(
                f"This model takes patches, got the path {cases}. For a scan, use find_nodules."
            )
        if not isinstance(cases, Cases | tuple) and as_array(cases).ndim == self.recipe.dims:
            cases = as_array(cases)[None]
        return as_cases_like(cases, self.trained_on["shape"], self.trained_on["spacing_mm"])


def _is_scan_tensor(cases: object) -> bool:
    """Return whether `cases` is one volume with a geometry, as `read_ct` returns it."""
    if not isinstance(cases, MetaTensor) or cases.ndim != 4 or len(cases) != 1:
        return False
    return not np.array_equal(cases.affine, np.eye(4))


def run_network(network: nn.Module, image: Tensor) -> Tensor:
    """Run a network, and report an incompatible input shape as an `InputError`.

    Args:
        network: A classification network.
        image: Shape (n, 1, [z,] y, x), on the network's device.

    Returns:
        The outputs in float32, shape (n, outputs).
    """
    try:
        output = network(to_channels_last(image))
    except (RuntimeError, ValueError) as error:
        if isinstance(error, torch.OutOfMemoryError) or not SHAPE_ERROR.search(str(error)):
            raise
        raise InputError(
            f"The network cannot take a batch of shape {tuple(image.shape)} ({error}). Make it "
            f"with one input channel and {image.ndim - 2} spatial dimensions, or change the "
            "recipe's `dims` or `frame`."
        ) from error
    return output.float().reshape(len(image), -1)


def _iterate_views(image: Tensor) -> Iterator[Tensor]:
    """Yield the eight dihedral symmetries of the last two axes, the most dissimilar first."""
    for transpose, flips in itertools.product((False, True), ([], [-1, -2], [-1], [-2])):
        yield (image.mT if transpose else image).flip(flips)


@cache.cached
def _compute_outputs(
    network: nn.Module, loader: BatchLoader, views: int, feature_layer: str, hardware: Hardware
) -> tuple[np.ndarray, np.ndarray]:
    """Return each case's logits and the input of `feature_layer`, averaged over the views."""
    head_inputs: list[Tensor] = []
    head = dict(network.named_modules()).get(feature_layer, nn.Identity())
    hook = head.register_forward_pre_hook(lambda _, inputs: head_inputs.append(inputs[0]))
    logits: list[Any] = []
    features = np.empty((len(loader.cases), 0), np.float32)
    with hook, torch.no_grad(), hardware.make_deterministic():
        for image in loader:
            head_inputs.clear()
            batch_views = itertools.islice(_iterate_views(image), views)
            outputs = torch.stack([run_network(network, view) for view in batch_views])
            # Store no tensor: a small one per batch would prevent reuse of the freed heap.
            if [len(inputs) for inputs in head_inputs] == [len(image)] * views:
                mean = torch.stack(head_inputs).float().mean(0).flatten(1).cpu().numpy()
                if not logits:
                    features = np.empty((len(loader.cases), mean.shape[1]), np.float32)
                features[len(logits) : len(logits) + len(image)] = mean
            logits += as_logits(outputs.mean(0)).tolist()
    return np.array(logits, np.float32), features
