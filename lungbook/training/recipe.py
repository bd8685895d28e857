"""The configuration of a classifier's training."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

from monai.transforms import Compose
from torch import nn

from lungbook.augment import Frame, Window
from lungbook.data.arrays import ARRAY_INPUT_NAME, Cases
from lungbook.data.cohort import Cohort
from lungbook.data.readers.patch_array import SIDE_RANGE, check_hounsfield_patches
from lungbook.errors import InputError
from lungbook.training.losses import Loss, cross_entropy
from lungbook.training.trainer import Schedule
from lungbook.training.transforms import flatten_steps, get_name


@dataclass(frozen=True)
class NotStored:
    """The placeholder for an `augment` or `loss` that a loaded model's file lacks."""

    def __call__(self, *_: object) -> NoReturn:
        """Raise `InputError`, which tells the user to pass the missing field to `load_model`."""
        raise InputError(
            "The model file does not store this augment or loss. Pass it to load_model."
        )


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Everything that determines a trained classifier, except the data and the seed.

    Attributes:
        name: Labels progress bars, errors and saved files. It is not part of the cache key.
        network: A factory of networks that map (n, 1, [z,] y, x) to one logit per class, or to a
            single logit for two classes. A network instance is also accepted, and is copied.
        dims: 2 or 3. A 2D network takes the central slice of a 3D patch.
        schedule: The step count, batch size, learning rate and weight decay.
        plane: The orientation of that slice: "axial", "coronal" or "sagittal".
        frame: The grid that patches are resampled to. With None, images keep their own grid,
            which whole scans require.
        lungs_only: For whole scans, mask out everything but the lungs.
        preprocess: Applied first, to every image in HU. A MONAI transform that changes the voxel
            size updates the spacing, so `frame` keeps the physical scale.
        augment: Applied after `preprocess`, in training only.
        loss: A classification loss of torch or MONAI, or a function from logits and labels to a
            scalar. For two classes the function gets log-odds and float labels, both of shape
            (n,). For more, it gets logits of shape (n, classes) and class indices of shape (n,).
        views: The number of flipped and rotated views that are averaged in inference (test-time
            augmentation), from 1 to 8.
        note: A remark on this recipe, which the comparison chapter prints.

    Example:
        >>> from dataclasses import replace
        >>> from lungbook import Recipe, Schedule
        >>> network = nn.Sequential(nn.Flatten(), nn.Linear(32 * 32, 1))
        >>> recipe = Recipe(network=network, dims=2, schedule=Schedule(steps=100))
        >>> replace(recipe, views=8).views
        8
    """

    name: str = field(default="network", compare=False)
    network: Callable[[], nn.Module]
    dims: int
    schedule: Schedule
    plane: str = "sagittal"
    frame: Frame | None = field(default_factory=Frame)
    lungs_only: bool = False
    preprocess: Compose = field(default_factory=lambda: Compose([Window()]))
    augment: Compose = field(default_factory=lambda: Compose([]))
    loss: Loss = cross_entropy
    views: int = 1
    note: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        if self.dims not in (2, 3) or self.views not in range(1, 9):
            raise InputError(
                f"dims must be 2 or 3, and views 1 to 8; got {self.dims!r} and {self.views!r}."
            )
        if isinstance(self.network, nn.Module):  # Training starts from a copy of it.
            object.__setattr__(self, "network", partial(copy.deepcopy, self.network))
        for name in ("preprocess", "augment"):
            if not isinstance(steps := getattr(self, name), Compose):
                object.__setattr__(self, name, Compose(steps))

    def __repr__(self) -> str:
        grid = f"{self.frame.size} voxels of {self.frame.voxel_mm:.3g} mm" if self.frame else "none"
        return (
            f"<Recipe {self.name!r}: {self.dims}D {_get_network_name(self.network)}, frame {grid}, "
            f"{self.schedule.steps:,} steps of {self.schedule.batch_size}, "
            f"preprocess [{get_name(self.preprocess)}], augment [{get_name(self.augment)}], "
            f"loss {get_name(self.loss)}>"
        )

    def list_missing_fields(self) -> list[str]:
        """List the fields that a model file did not store, and that the caller has not replaced.

        Returns:
            A subset of "augment" and "loss".
        """
        fields = {"augment": flatten_steps(self.augment), "loss": [self.loss]}
        return [name for name, parts in fields.items() if NotStored in map(type, parts)]

    def prepare_cases(self, cases: Cases) -> Any:
        """Check that cases suit this recipe, and reduce them to its dimensionality.

        Args:
            cases: A patch set or a cohort.

        Returns:
            The central slices in `plane` for a 2D recipe, else `cases`.

        Raises:
            InputError: If the cases have the wrong kind, size or dimensionality, or are not in HU.
        """
        if isinstance(cases, Cohort):
            if self.frame or self.dims != 3:
                raise InputError(f"{self.name} takes patches, got a cohort of whole scans.")
            return cases
        if self.lungs_only:
            raise InputError(
                f"{self.name} needs each scan's lung mask. Pass a cohort from load_volumes, or "
                "train it with lungs_only=False."
            )
        if self.dims > cases.dims:
            raise InputError(
                f"{self.name} is 3D, but the patches of {cases.origin.display_name} are 2D."
            )
        if self.frame and max(cases.shape) > SIDE_RANGE[1]:
            raise InputError(
                f"{self.name} takes patches, not images of shape {cases.shape}. For a whole scan, "
                "use find_nodules."
            )
        has_window = any(isinstance(step, Window) for step in self.preprocess.transforms)
        if has_window and cases.origin.path == ARRAY_INPUT_NAME and len(cases):
            check_hounsfield_patches("The array", cases.pixels)
        return cases.plane(self.plane) if self.dims == 2 else cases


def _get_network_name(factory: Callable[[], nn.Module]) -> str:
    if isinstance(factory, partial):
        return get_name(factory.args[0] if factory.func is copy.deepcopy else factory.func)
    return get_name(factory)
