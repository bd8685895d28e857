"""Baseline training loops and data loaders, as in MONAI's and PyTorch's tutorials."""

import math
from collections.abc import Callable, Iterator
from itertools import islice

import torch
from monai import transforms
from monai.data import CacheDataset, DataLoader
from monai.losses import DiceCELoss
from monai.utils import convert_to_tensor
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torch.utils.data import WeightedRandomSampler

from lungbook.augment import Frame, Window
from lungbook.benchmarks.timing import measure_seconds
from lungbook.data.patch_set import PatchSet
from lungbook.training.batch_loader import BatchLoader
from lungbook.utils.hardware import Hardware

Batches = Iterator[tuple[Tensor, Tensor]]
Loss = Callable[[nn.Module, Tensor, Tensor], Tensor]


def _compute_binary_loss(model: nn.Module, image: Tensor, label: Tensor) -> Tensor:
    return binary_cross_entropy_with_logits(model(image)[:, 0], label.float())


def compute_episode_loss(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    """Compute a memory network's cross-entropy over all time steps.

    Args:
        model: The memory network.
        inputs: Feature vectors, shape (B, T, F).
        labels: Shuffled class labels, shape (B, T).

    Returns:
        The scalar loss.
    """
    return cross_entropy(model(inputs, labels).flatten(0, 1), labels.flatten())


def compute_segmentation_loss(model: nn.Module, image: Tensor, mask: Tensor) -> Tensor:
    """Compute MONAI's Dice and cross-entropy loss, at a voxel size of 1 mm.

    Args:
        model: A `NoduleUNet`.
        image: Shape (B, 1, D, H, W).
        mask: Targets in [0, 1], of the same shape.

    Returns:
        The scalar loss.
    """
    logits, _ = model(image, torch.ones(len(image), device=image.device))
    return DiceCELoss(sigmoid=True)(logits, mask)


class BaselineTrainer:
    """A standard PyTorch training loop, with Adam.

    Args:
        model: The network. It is moved to the device of `hardware`.
        batches: An infinite iterator of inputs and targets.
        hardware: The device and the precision.
        loss: Maps the model, inputs and targets to a scalar. The default is binary cross-entropy.
    """

    def __init__(
        self,
        model: nn.Module,
        batches: Batches,
        hardware: Hardware,
        loss: Loss = _compute_binary_loss,
    ) -> None:
        self.model = model.to(hardware.device)
        self.optimizer = torch.optim.Adam(model.parameters())
        self.batches, self.hardware, self.loss = batches, hardware, loss

    def time_steps(self, step_count: int) -> float:
        """Continue the training.

        Args:
            step_count: The number of optimizer steps.

        Returns:
            The wall-clock time in seconds, including data loading.
        """
        return measure_seconds(lambda: self._run_steps(step_count))

    def _run_steps(self, step_count: int) -> None:
        self.model.train()
        device = self.hardware.device
        # cuDNN uses TF32 by default, which lungbook's float32 training does not.
        with torch.backends.cudnn.flags(True, allow_tf32=self.hardware.bfloat16):
            for inputs, targets in islice(self.batches, step_count):
                self.optimizer.zero_grad()
                with self.hardware.autocast():
                    loss = self.loss(self.model, inputs.to(device), targets.to(device))
                loss.backward()
                self.optimizer.step()
                loss.item()


def resample_patches(patches: PatchSet, frame: Frame | None) -> Tensor:
    """Resample and window patches, without augmentation.

    Args:
        patches: N patches.
        frame: The output grid, or None for the stored one.

    Returns:
        Images of shape (N, 1, ...).
    """
    return torch.cat(list(BatchLoader(patches, frame, transforms.Compose([Window()]))))


def iterate_patch_batches(
    patches: PatchSet, frame: Frame | None, batch_size: int, device: str
) -> Batches:
    """Load class-balanced batches, with the paper's augmentation applied per sample.

    Args:
        patches: Labelled patches. They are resampled once.
        frame: The output grid, or None for the stored one.
        batch_size: The number of patches in a batch, B.
        device: The training device, which determines the number of loader processes.

    Returns:
        An infinite iterator of images, shape (B, 1, ...), and labels, shape (B,).
    """
    angle = math.pi / 4 if patches.dims == 3 else math.pi / 2
    augment = [
        transforms.RandRotated("image", angle, angle, angle, prob=1.0),
        transforms.RandLambdad("image", lambda x: x * (torch.rand_like(x) >= 0.05)),
    ]
    images = resample_patches(patches, frame)
    cases = [{"image": x, "label": y} for x, y in zip(images, patches.label, strict=True)]
    data = CacheDataset(cases, transforms.Compose(augment), progress=False)
    weights = 1 / patches.index.groupby("label")["label"].transform("size")
    return _iterate_batches(data, weights.tolist(), batch_size, device)


def iterate_cube_batches(cubes: PatchSet, size: int, batch_size: int, device: str) -> Batches:
    """Load segmentation batches, with MONAI's equivalents of `fit_outliner`'s augmentation.

    Args:
        cubes: 3D patches with masks.
        size: The side length of the output, in voxels.
        batch_size: The number of cubes in a batch, B.
        device: The training device, which determines the number of loader processes.

    Returns:
        An infinite iterator of images and masks, each of shape (B, 1, size, size, size).
    """
    keys = ["image", "label"]
    pipeline = [
        transforms.EnsureChannelFirstd(keys, channel_dim="no_channel"),
        transforms.ScaleIntensityRanged("image", -1000, 800, 0, 1, clip=True),
        transforms.EnsureTyped(keys, dtype=torch.float32),
        transforms.RandAffined(
            keys,
            spatial_size=(size,) * 3,
            prob=1.0,
            rotate_range=(math.pi, 0.26, 0.26),
            translate_range=(1.5,) * 3,
            scale_range=(0.3,) * 3,
        ),
        transforms.RandAxisFlipd(keys, prob=0.5),
        transforms.RandShiftIntensityd("image", 0.1, prob=0.2),
        transforms.RandGaussianNoised("image", prob=0.2, std=0.04),
        transforms.RandGaussianSmoothd("image", prob=0.2),
        transforms.RandGaussianSharpend("image", prob=0.2),
    ]
    pairs = zip(cubes.hu, cubes.mask.astype("float32"), strict=True)
    cases = [{"image": hu, "label": mask} for hu, mask in pairs]
    data = CacheDataset(cases, transforms.Compose(pipeline), progress=False)
    return _iterate_batches(data, [1.0] * len(cases), batch_size, device)


def _iterate_batches(
    data: CacheDataset, weights: list[float], batch_size: int, device: str
) -> Batches:
    sampler = WeightedRandomSampler(weights, 10_000 * batch_size)
    # When a GPU trains, the tutorials run the transforms in worker processes on the idle CPU.
    worker_count = torch.get_num_threads() // 2 if device == "cuda" else 0
    while True:
        for batch in DataLoader(data, worker_count, batch_size=batch_size, sampler=sampler):
            yield batch["image"].as_tensor(), convert_to_tensor(batch["label"], track_meta=False)
