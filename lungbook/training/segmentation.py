"""Train the nodule U-Net, and segment nodules at given positions in a scan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.losses import DiceCELoss
from numpy.typing import ArrayLike
from scipy.ndimage import center_of_mass
from torch import Tensor, nn
from torch.nn.functional import smooth_l1_loss

from lungbook.augment import Batch, Frame, RandScanner, RandTurn, Window
from lungbook.ct.outline import Outline
from lungbook.ct.resample import extract_patches
from lungbook.ct.scan import Scan, ScanInput, to_scan
from lungbook.data import cubes as cube_data
from lungbook.data.patch_set import PatchSet
from lungbook.errors import InputError
from lungbook.models.unet import NoduleUNet
from lungbook.training import lineage
from lungbook.training.trainer import History, Schedule, train_network
from lungbook.utils.choices import PROFILES, check_choice
from lungbook.utils.hardware import Hardware

SIDE = 24
WINDOW = Window(-1000, 800)
"""Wide enough to distinguish calcification from soft tissue."""
WIDTHS, STRIDES = (32, 64, 96), (2, 2)
STEPS = {"smoke": (1, 3), "quick": (7, 5000), "paper": (25, 20_000)}
"""The steps per nodule and the maximum steps, by profile."""
FLIP_AXES: tuple[list[int], ...] = ([], [2, 3, 4], [2, 3], [4], [2, 4], [3], [3, 4], [2])
MIDDLE_RATING = 3.0
INFERENCE_BATCH_SIZE = 8
INITIAL_DIAMETER_MM = 15.0
BATCH_SIZE = 8


def _choose_voxel_size(diameter_mm: Any) -> Any:
    """Return the voxel size in mm at which a nodule spans a third to a half of the input."""
    return 0.4 + diameter_mm / 16


@dataclass(frozen=True)
class Outliner:
    """A trained U-Net that segments nodules. Call it on 3D patches, or use `at` on scans.

    Attributes:
        network: The U-Net.
        hardware: The device and precision.
        history: The training losses.
        rated: Which of the ratings "texture" and "suspicion" it was trained to predict.
        trained_on: A summary of the training data.
    """

    network: NoduleUNet
    hardware: Hardware
    history: History
    rated: tuple[str, ...]
    trained_on: dict[str, Any] = field(default_factory=dict, compare=False)

    def __repr__(self) -> str:
        training = lineage.summarise_training(self.trained_on)
        return f"<Outliner: {lineage.summarise_network(self.network)}, {training}>"

    def __call__(self, cubes: PatchSet, views: int = 4) -> list[Outline]:
        """Segment the nodule at the centre of each patch.

        Args:
            cubes: 3D patches with a spacing.
            views: The number of flipped views to average, from 1 to 8.

        Returns:
            One segmentation per patch.
        """
        return self.at(cube_data.as_scans(cubes), np.zeros((len(cubes), 3)), views)

    def at(
        self, scans: ScanInput | Sequence[ScanInput | Scan], positions: ArrayLike, views: int = 4
    ) -> list[Outline]:
        """Segment the nodule at each position.

        A first pass estimates its size, and a second segments it at a resolution to suit that.

        Args:
            scans: A path or a tensor from `read_ct`: one for all positions, or one for each.
            positions: LPS coordinates in mm, shape (n, 3) or (3,).
            views: The number of mirror images to average in the second pass, from 1 to 8.

        Returns:
            A segmentation for each position.
        """
        points = np.atleast_2d(np.asarray(positions, float))
        inputs: list[Any] = list(scans) if isinstance(scans, list | tuple) else [scans]
        if points.shape[1:] != (3,) or len(inputs) not in (1, len(points)):
            raise InputError(
                f"positions must have shape (n, 3), with 1 or n scans; got shape {points.shape} "
                f"and {len(inputs)} scans."
            )
        inputs *= len(points) if len(inputs) == 1 else 1
        outlines: list[Outline] = []
        # Only one batch's scans are in memory, and each is read once if its positions are adjacent.
        volumes: dict[object, Scan] = {}
        for start in range(0, len(points), INFERENCE_BATCH_SIZE):
            batch, centres = (
                inputs[start : start + INFERENCE_BATCH_SIZE],
                points[start : start + INFERENCE_BATCH_SIZE],
            )
            keys = [scan if isinstance(scan, str | Path) else id(scan) for scan in batch]
            distinct = dict(zip(keys, batch, strict=True))
            volumes = {key: volumes.get(key) or to_scan(scan) for key, scan in distinct.items()}
            batch_scans = [volumes[key] for key in keys]
            for scan, volume, centre in zip(batch, batch_scans, centres, strict=True):
                if not isinstance(scan, Scan) and not volume.contains(centre):
                    raise InputError(
                        f"{centre.tolist()} is outside its scan. positions must be in LPS mm."
                    )
            first_pass = self._segment_batch(
                batch_scans, centres, np.full(len(batch), INITIAL_DIAMETER_MM), views=1
            )
            diameters = np.array([outline.diameter_mm for outline in first_pass])
            outlines += self._segment_batch(batch_scans, centres, diameters, views)
        return outlines

    def _segment_batch(
        self, scans: Sequence[Scan], centres: np.ndarray, diameters: np.ndarray, views: int
    ) -> list[Outline]:
        voxel_sizes = _choose_voxel_size(diameters)
        crops = []
        for scan, centre, voxel_mm in zip(scans, centres, voxel_sizes, strict=True):
            crops.append(extract_patches(scan, centre[None], voxel_mm, (SIDE,) * 3))
        logits, regressions = self._predict_views(np.array(crops, np.float32), voxel_sizes, views)

        outlines = []
        predictions = zip(logits, regressions, centres, voxel_sizes, strict=True)
        for maps, regression, centre, voxel_mm in predictions:
            affine = np.diag([voxel_mm, voxel_mm, voxel_mm, 1])
            affine[:3, 3] = centre - voxel_mm * (SIDE - 1) / 2
            predicted = Outline.of(Scan(maps[0], affine))
            diameter_bias, *ratings = regression.tolist()
            texture, suspicion = np.clip(MIDDLE_RATING + np.array(ratings), 1, 5)
            outline = Outline(
                predicted.depth,
                diameter_mm=max(predicted.diameter_mm - diameter_bias, predicted.diameter_mm / 2),
                texture=texture if "texture" in self.rated else np.nan,
                suspicion=suspicion if "suspicion" in self.rated else np.nan,
            )
            outlines.append(outline)
        return outlines

    @torch.no_grad()
    def _predict_views(
        self, hu: np.ndarray, voxel_sizes: np.ndarray, views: int
    ) -> list[np.ndarray]:
        voxel_mm = torch.tensor(voxel_sizes, dtype=torch.float32, device=self.hardware.device)
        image = WINDOW.scale_intensity(torch.from_numpy(hu).to(self.hardware.device))
        logits, regressions = [], []
        for axes in FLIP_AXES[:views]:
            view_logits, view_regressions = self.network.eval()(image.flip(axes), voxel_mm)
            logits.append(view_logits.flip(axes))
            regressions.append(view_regressions)
        return [torch.stack(outputs).mean(0).cpu().numpy() for outputs in (logits, regressions)]


def fit_outliner(
    cubes: PatchSet,
    profile: str = "quick",
    *,
    steps: int | None = None,
    seed: int = 0,
    hardware: Hardware | None = None,
) -> Outliner:
    """Train the nodule segmentation U-Net, or load the result from the cache.

    If the index has `diameter_mm`, the network also learns the difference between that and the
    mask's equivalent diameter. If it has `texture` or `malignancy`, it learns those ratings.

    Args:
        cubes: 3D patches with masks and a spacing, each centred on a nodule.
        profile: "smoke", "quick" or "paper", which sets the default number of steps.
        steps: The number of optimizer steps, instead of that default.
        seed: Seeds the initial weights, the batches and the augmentation.
        hardware: The device and precision; by default `Hardware.detect()`.

    Returns:
        The trained `Outliner`.

    Example:
        >>> import lungbook
        >>> patches = lungbook.load_nodules("phantoms", profile="smoke")
        >>> nodules = patches[patches.label == 1][:4]
        >>> outliner = lungbook.fit_outliner(nodules, steps=1)
        >>> [outline] = outliner(nodules[:1], views=1)
    """
    hardware = hardware or Hardware.detect()
    cubes = cube_data.select_nodules(cubes)
    steps_per_nodule, max_steps = STEPS[check_choice("profile", profile, PROFILES)]
    steps = steps or min(max(300, steps_per_nodule * len(cubes)), max_steps)
    with hardware.make_deterministic(seed):
        network = NoduleUNet(WIDTHS, STRIDES)
    task = _SegmentationTask(cubes, hardware)
    schedule = Schedule(steps=steps, batch_size=BATCH_SIZE, learning_rate=6e-3, weight_decay=0.05)
    history = train_network(
        network,
        key=task,
        sample_batch=task.sample_batch,
        loss=task.compute_loss,
        schedule=schedule,
        seed=seed,
        hardware=hardware,
        capturable=True,
        description="U-Net",
    )
    has_rating = np.isfinite(task.targets[:, 1:]).any(0)
    rated = tuple(np.array(["texture", "suspicion"])[has_rating].tolist())
    trained_on = lineage.Lineage().record_training(cubes).trained_on
    return Outliner(network, hardware, history, rated, trained_on)


class _SegmentationTask:
    """The batch sampler and loss for `train_network`. Its attributes are the cache key."""

    def __init__(self, cubes: PatchSet, hardware: Hardware) -> None:
        self.cubes, self.masks, self.hardware = cubes, cubes.mask, hardware
        truth = cube_data.get_ground_truth(cubes)
        ratings = truth[["texture", "malignancy"]] - MIDDLE_RATING
        self.diameters = truth["diameter_mm"].to_numpy(np.float32)
        self.targets = np.column_stack([truth["mask_mm"] - self.diameters, ratings]).astype("f4")
        centres = np.array([center_of_mass(mask) for mask in self.masks])
        self.centres = ((centres - (np.array(cubes.shape) - 1) / 2) * cubes.spacing).astype("f4")
        self.rotation = RandTurn(180, tilt=15, mirror=True, shift_mm=1.5)
        self.scanner = RandScanner(WINDOW, share=0.2)
        self.mask_loss = DiceCELoss(sigmoid=True)

    def sample_batch(self, rng: np.random.Generator) -> tuple[Tensor, ...]:
        # Oversample large nodules, which are rare.
        probabilities = np.sqrt(self.diameters) / np.sqrt(self.diameters).sum()
        indices = rng.choice(len(self.cubes), BATCH_SIZE, p=probabilities)
        # A quarter of the samples simulate the first pass; all have an error in the size estimate.
        is_first_pass = rng.random(len(indices)) < 0.25
        estimated_mm = np.where(is_first_pass, INITIAL_DIAMETER_MM, self.diameters[indices])
        voxel_mm = _choose_voxel_size(estimated_mm) * np.exp(rng.normal(0, 0.15, len(indices)))
        rows = self.cubes.rows[indices]
        batch = (
            self.cubes.pixels[rows],
            self.masks[indices],
            self.cubes.voxel_mm[rows],
            self.centres[indices],
            voxel_mm.astype(np.float32),
            self.targets[indices],
        )
        return tuple(map(torch.from_numpy, batch))

    def compute_loss(
        self,
        network: nn.Module,
        hu: Tensor,
        mask: Tensor,
        spacing: Tensor,
        centre: Tensor,
        voxel_mm: Tensor,
        target: Tensor,
    ) -> Tensor:
        # Transform image and mask together. In units of output voxels, all samples share a frame.
        unit_mm, channels = voxel_mm[:, None], torch.stack([hu.float(), mask.float()], 1)
        batch = Batch(channels, spacing / unit_mm, Frame(SIDE, 1))
        matrix, shift = self.rotation.sample_affine(batch)
        hu, mask = batch.resample_to_frame(matrix, shift + centre / unit_mm).image.chunk(2, 1)
        image = self.scanner(Batch(WINDOW.scale_intensity(hu), unit_mm.expand(-1, 3), None)).image
        with self.hardware.autocast():
            logits, regressions = network(image, voxel_mm)
        errors = smooth_l1_loss(regressions, target.nan_to_num(), reduction="none", beta=0.3)
        diameter_bias, texture, suspicion = (errors * target.isfinite()).mean(0)
        return self.mask_loss(logits, mask) + 0.3 * diameter_bias + 0.1 * texture + 0.15 * suspicion
