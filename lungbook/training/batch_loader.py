"""Load patches or whole scans as batches of network inputs."""

import copy
import math
from collections.abc import Iterator

import numpy as np
import torch
from monai.transforms import Compose
from torch import Tensor

from lungbook.augment import Batch, Frame
from lungbook.data.arrays import Cases
from lungbook.data.cohort import Cohort
from lungbook.training.recipe import Recipe
from lungbook.training.transforms import apply_transforms, get_name, make_shape_error
from lungbook.utils.hardware import get_batch_scale
from lungbook.utils.progress import track_progress

VOXELS_PER_BATCH = 2**18
MAX_CACHED_BYTES = {"cpu": 2**28, "cuda": 2**32}
"""The maximum size of one loader's cache of preprocessed scans, by device."""


class BatchLoader:
    """Read and preprocess cases in batches.

    Patches are in memory, and are preprocessed batch by batch. Whole scans are on disk, so each is
    preprocessed as it is read, and the first ones are cached on the device.

    Args:
        cases: A patch set or a cohort.
        frame: The grid to resample patches to, or None to keep their own.
        preprocess: Transforms of images in HU. They are copied and seeded.
        device: "cpu" or "cuda".
        lungs_only: For whole scans, set voxels outside the lung mask to 0 HU.

    Attributes:
        remaining: The preprocessing that `read` leaves to its caller.
    """

    def __init__(
        self,
        cases: Cases,
        frame: Frame | None,
        preprocess: Compose | None = None,
        device: str = "cpu",
        lungs_only: bool = False,
    ) -> None:
        self.cases, self.frame, self.device, self.lungs_only = cases, frame, device, lungs_only
        self.preprocess = copy.deepcopy(preprocess or Compose([])).set_random_state(0)
        self.remaining = Compose([]) if isinstance(cases, Cohort) else self.preprocess
        self._cache = torch.empty(0)
        self._cache_indices: dict[int, int] = {}
        self._shape: torch.Size | None = None

    @classmethod
    def from_recipe(cls, recipe: Recipe, cases: Cases, device: str = "cpu") -> "BatchLoader":
        """Make a loader with a recipe's plane, frame and preprocessing.

        Args:
            recipe: The recipe. Its augmentation is not applied.
            cases: A patch set or a cohort.
            device: "cpu" or "cuda".

        Returns:
            The loader.
        """
        return cls(
            recipe.prepare_cases(cases), recipe.frame, recipe.preprocess, device, recipe.lungs_only
        )

    def __fingerprint__(self) -> list[object]:
        preprocess = copy.deepcopy(self.preprocess).set_random_state(0)
        return [self.cases, self.frame, preprocess, self.lungs_only]

    def read(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        """Read cases without applying `remaining` or the frame.

        Args:
            rows: Values from `cases.rows`, shape (n,).

        Returns:
            Images of shape (n, 1, [z,] y, x), and their spacing in mm, shape (n, dims), which is
            NaN for whole scans.
        """
        if isinstance(self.cases, Cohort):
            images = torch.cat([self._load_scan(self.cases, row) for row in rows])
            return images, torch.full((len(rows), 3), torch.nan)
        images = torch.from_numpy(self.cases.pixels[rows])
        return images[:, None], torch.from_numpy(self.cases.voxel_mm[rows])

    def __iter__(self) -> Iterator[Tensor]:
        """Yield all network inputs in order, in batches of about `VOXELS_PER_BATCH` voxels."""
        shape = self.cases.shape
        voxel_count = max(math.prod(shape), self.frame.size ** len(shape) if self.frame else 0)
        batch_size = max(1, VOXELS_PER_BATCH * get_batch_scale(self.device) // voxel_count)
        for start in track_progress(range(0, len(self.cases), batch_size), "scoring"):
            image, spacing = self.read(self.cases.rows[start : start + batch_size])
            batch = Batch(image.to(self.device).float(), spacing.to(self.device), self.frame)
            batch = apply_transforms(self.remaining, batch).resample_to_frame()
            yield self._check_shape(batch.image)

    def _check_shape(self, images: Tensor) -> Tensor:
        """Return `images`, or raise `InputError` if their shape differs from earlier batches."""
        self._shape = self._shape or images.shape[1:]
        if images.shape[1:] != self._shape:
            raise make_shape_error(get_name(self.preprocess), [self._shape, images.shape[1:]])
        return images

    def _load_scan(self, cohort: Cohort, row: int) -> Tensor:
        if row in self._cache_indices:
            return self._cache[self._cache_indices[row]]
        hu, lung_labels = cohort.load_volume(row)
        if self.lungs_only:
            hu = hu * (lung_labels > 0)  # 0 HU is water.
        image = torch.from_numpy(hu[None, None].astype(np.float32)).to(self.device)
        batch = Batch(image, image.new_full((1, 3), torch.nan), None)
        image = self._check_shape(apply_transforms(self.preprocess, batch).image)
        if not self._cache_indices:  # Allocate once: many small tensors would fragment the heap.
            capacity = min(len(cohort), MAX_CACHED_BYTES[self.device] // image.nbytes)
            self._cache = image.new_empty(capacity, *image.shape)
        if len(self._cache_indices) < len(self._cache):
            self._cache[len(self._cache_indices)] = image
            self._cache_indices[row] = len(self._cache_indices)
        return image
