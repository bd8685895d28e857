"""Train the mass segmenter on real chest with synthetic masses and enlarged real nodules."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from monai.losses import DiceLoss
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.optim.swa_utils import update_bn

from lungbook.augment import Batch, RandScanner
from lungbook.ct.scan import Scan
from lungbook.data.patch_set import PatchSet
from lungbook.datasets.sources.luna16_cubes import get_crop_scan
from lungbook.models.unet import make_unet
from lungbook.training.mass_segmentation import MIN_DIAMETER_MM, VOXEL_MM, WINDOW, MassFinder
from lungbook.training.trainer import Schedule
from lungbook.utils.hardware import Hardware, to_channels_last
from shipped_weights.crops import Crop
from shipped_weights.mass_samples import Background
from shipped_weights.rounds import train_round

CHANNELS, STRIDES = (16, 32, 64, 96), (2, 2, 2)
ROUNDS = ((4000, 5e-3), (3000, 3e-3))
"""Each round's steps and peak learning rate. It continues from the previous round's weights."""
STATISTICS_BATCH_COUNT = 60
BATCH = (3, 5, 1)
"""The number of samples in a batch from each field of `Backgrounds`."""


class Backgrounds(NamedTuple):
    """The real images that samples are taken from."""

    chests: list[Background]
    crops: list[Background]
    large_nodules: list[Background]


def make_backgrounds(
    scans: list[tuple[Scan, pd.DataFrame]], crops: list[Crop], cubes: PatchSet
) -> Backgrounds:
    """Resample whole scans and crops.

    Args:
        scans: whole scans, each with `x, y, z, diameter_mm` of its real lesions.
        crops: the crops.
        cubes: `luna16-cubes`, which has the masks of the crops' nodules.

    Returns:
        The backgrounds.
    """
    cube_rows = dict(zip(cubes.get_numbers("annotation_row"), cubes.rows, strict=True))
    chests = [Background.from_scan(scan, lesions.to_numpy(float)) for scan, lesions in scans]
    backgrounds = Backgrounds(chests, [], [])
    for crop in crops:
        row = cube_rows.get(float(crop.row["annotation_row"]))
        if row is not None and crop.row["diameter_mm"] >= MIN_DIAMETER_MM:
            mask = Scan(cubes.at_rows([row]).mask[0].astype("f4"), get_crop_scan(cubes, row).affine)
            backgrounds.large_nodules.append(Background.from_crop(crop, mask))
        else:
            backgrounds.crops.append(Background.from_crop(crop, None))
    return Backgrounds(*([item for item in part if len(item.lung_voxels)] for part in backgrounds))


def fit_mass_finder(backgrounds: Backgrounds) -> MassFinder:
    """Train a 3D U-Net to segment masses.

    Args:
        backgrounds: the training images.

    Returns:
        The model, without calibration.
    """
    hardware = Hardware.detect()
    with hardware.make_deterministic():
        network = make_unet(1, 1, CHANNELS, STRIDES)
    task = _MassTask(backgrounds, hardware)
    for index, (steps, learning_rate) in enumerate(ROUNDS):
        schedule = Schedule(
            steps=steps, batch_size=sum(BATCH), learning_rate=learning_rate, weight_decay=0.05
        )
        train_round(network, task, schedule, index, f"masses, round {index + 1}")
    # Chests and crops were normalised in separate batches. Inference needs the chests' statistics.
    rng = np.random.default_rng(0)
    chests = (task.sample_batch(rng)[0][:, :1] for _ in range(STATISTICS_BATCH_COUNT))
    update_bn(map(WINDOW.scale_intensity, chests), network, torch.device(hardware.device))
    trained_on = {"dataset": "LIDC-IDRI and synthetic lesions", "kind": "semi-synthetic"}
    return MassFinder(network, hardware, trained_on=trained_on)


class _MassTask:
    def __init__(self, backgrounds: Backgrounds, hardware: Hardware) -> None:
        self.backgrounds, self.hardware = backgrounds, hardware
        self.augmentation = RandScanner(WINDOW, share=0.4, thickness_mm=12)
        self.dice_loss = DiceLoss(batch=True, smooth_nr=1, smooth_dr=1)

    def sample_batch(self, rng: np.random.Generator) -> tuple[Tensor, ...]:
        chests, crops, nodules = (
            [part[index].sample_example(rng) for index in rng.integers(len(part), size=count)]
            for part, count in zip(self.backgrounds, BATCH, strict=True)
        )
        return torch.stack(chests), torch.stack(crops + nodules)

    def compute_loss(self, network: nn.Module, *batches: Tensor) -> Tensor:
        outputs = []
        for batch in batches:
            spacing = batch.new_full((len(batch), 3), VOXEL_MM)
            image = self.augmentation(Batch(WINDOW.scale_intensity(batch[:, :1]), spacing, None))
            with self.hardware.autocast():
                logits = network(to_channels_last(image.image)).float()
            outputs.append([tensor.flatten() for tensor in (logits, batch[:, 1], batch[:, 2])])
        logits, target, valid = (torch.cat(part)[None, None] for part in zip(*outputs, strict=True))
        cross_entropy = binary_cross_entropy_with_logits(logits, target, weight=valid)
        return self.dice_loss(logits.sigmoid() * valid, target * valid) + 3 * cross_entropy
