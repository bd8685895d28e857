"""Train the candidate detector, in rounds of hard negative mining."""

import numpy as np
import pandas as pd
import torch
from scipy.special import expit
from torch import Tensor, nn
from torch.nn.functional import smooth_l1_loss, softplus

from lungbook.augment import Batch, RandDegrade, RandScanner, Window
from lungbook.ct.candidates import POSITION_COLUMNS
from lungbook.models.detector import STRIDE, CandidateNet
from lungbook.screening.froc import compute_hit_matrix
from lungbook.training.detector import CELL_MM, VOXEL_MM, WINDOW, Detector
from lungbook.training.trainer import Schedule
from lungbook.utils.hardware import Hardware
from lungbook.utils.progress import track_progress
from shipped_weights.crops import Crop, View, make_offsets
from shipped_weights.lesions import insert_lesion, sample_lesion
from shipped_weights.rounds import train_round

SIDE = 32
BATCH = {"nodule": 6, "synthetic": 1, "hard negative": 7, "random": 2}
"""The number of patches of each source in a batch."""
ROUNDS = ((1000, 4e-3), (2500, 4e-3), (4500, 3e-3))
"""Each round's steps and peak learning rate. It continues from the previous round's weights."""
LESION_DIAMETERS_MM = (6.0, 40.0)
MAX_SHIFT_MM = 12.0
ZOOM = 0.25
IGNORED_MARGIN_MM = 2.5
"""Cells within this distance of a finding's surface are not negatives."""
BORDER_MM = 4.0
"""Nothing within this distance of a crop's faces is a negative, since its context is missing."""


def fit_detector(crops: list[Crop]) -> Detector:
    """Train the detector on real nodules, synthetic lesions and its own false positives.

    Args:
        crops: the training crops.

    Returns:
        The detector, without calibration.
    """
    hardware = Hardware.detect()
    with hardware.make_deterministic():
        detector = Detector(CandidateNet(), hardware)
    negatives = None
    for index, (steps, learning_rate) in enumerate(ROUNDS):
        if index:
            negatives = find_candidates(detector, crops).query("label == 0")
        schedule = Schedule(
            steps=steps,
            batch_size=sum(BATCH.values()),
            learning_rate=learning_rate,
            weight_decay=0.05,
        )
        task = _DetectionTask(crops, negatives, hardware)
        train_round(detector.network, task, schedule, index, f"detector, round {index + 1}")
    return detector


def find_candidates(detector: Detector, crops: list[Crop]) -> pd.DataFrame:
    """Run a detector on crops, and label its candidates.

    Args:
        detector: the detector.
        crops: the crops.

    Returns:
        The detector's columns, `crop` (an index into `crops`) and `label`: 1 on the crop's central
        nodule, 0 clear of all findings and of the crop's faces, and -1 elsewhere.
    """
    tables = []
    for index, crop in enumerate(track_progress(crops, "candidates")):
        table = detector(crop.scan)
        positions = table[POSITION_COLUMNS].to_numpy()
        is_hit = compute_hit_matrix(table, crop.row.to_frame().T)[:, 0]
        label = np.where(is_hit, 1, np.where(is_negative(crop, positions), 0, -1))
        tables.append(table.assign(crop=index, label=label))
    return pd.concat(tables, ignore_index=True)


def is_negative(crop: Crop, positions: np.ndarray) -> np.ndarray:
    """Test whether points are clear of all findings, and of the crop's faces.

    Args:
        crop: the crop.
        positions: LPS coordinates in mm, shape (n, 3).

    Returns:
        Booleans, shape (n,).
    """
    return is_interior(crop, positions) & (crop.measure_clearance(positions) > IGNORED_MARGIN_MM)


def is_interior(crop: Crop, positions: np.ndarray) -> np.ndarray:
    """Test whether points are inside a crop by more than `BORDER_MM`.

    Args:
        crop: the crop.
        positions: LPS coordinates in mm, shape (n, 3).

    Returns:
        Booleans, shape (n,).
    """
    low, high = crop.bounds
    return ((positions > low + BORDER_MM) & (positions < high - BORDER_MM)).all(1)


def simulate_protocols(hu: Tensor, voxel_mm: float, window: Window) -> Tensor:
    """Apply a window, then random contrast, noise, slice thickness, sharpening and blur.

    Args:
        hu: shape (n, z, y, x).
        voxel_mm: the voxel size.
        window: the network's window.

    Returns:
        Intensities in [0, 1], shape (n, 1, z, y, x).
    """
    batch = Batch(window.scale_intensity(hu[:, None]), hu.new_full((len(hu), 3), voxel_mm), None)
    blur = RandDegrade(coarse=1, blur=0.6 / voxel_mm, noise=0)
    return blur(RandScanner(window, share=0.25)(batch)).image


class _DetectionTask:
    def __init__(
        self, crops: list[Crop], negatives: pd.DataFrame | None, hardware: Hardware
    ) -> None:
        self.crops, self.hardware, self.negatives = crops, hardware, None
        if negatives is not None and len(negatives):
            self.negatives = negatives[["crop", *POSITION_COLUMNS]].to_numpy()
            weights = np.sqrt(expit(negatives["logit"].to_numpy(float)))
            self.probabilities = weights / weights.sum()

    def sample_batch(self, rng: np.random.Generator) -> tuple[Tensor, ...]:
        sources = np.repeat(list(BATCH), list(BATCH.values()))
        samples = [self._sample_patch(source, rng) for source in sources]
        return tuple(map(torch.stack, zip(*samples, strict=True)))

    def _sample_patch(self, source: str, rng: np.random.Generator) -> tuple[Tensor, ...]:
        """Return the HU, the mask of negative cells, and the lesion's (x, y, z, diameter) in mm."""
        crop, lesion = self.crops[rng.integers(len(self.crops))], None
        if source == "nodule":
            position = crop.centre
        elif source == "synthetic":
            crop, position, lesion = sample_lesion(self.crops, LESION_DIAMETERS_MM, rng)
        elif source == "hard negative" and self.negatives is not None:
            index, *coordinates = rng.choice(self.negatives, p=self.probabilities)
            crop, position = self.crops[int(index)], np.array(coordinates)
        else:
            position = rng.uniform(*crop.bounds)

        view = View.sample_random(position, rng, ZOOM)
        max_shift = MAX_SHIFT_MM / (2 if lesion else 1)
        shift = rng.uniform(-max_shift, max_shift, 3)
        view = view._replace(centre=position - view.matrix @ shift)
        offsets = make_offsets(SIDE) * VOXEL_MM
        hu = view.sample_image(crop.scan, offsets, crop.bounds)
        diameter = 0.0
        if lesion:
            hu, _ = insert_lesion(hu, offsets - offsets.new_tensor(shift), lesion, rng)
            diameter = lesion.diameter_mm
        elif source == "nodule":
            diameter = crop.row["diameter_mm"] / np.cbrt(abs(np.linalg.det(view.matrix)))
        cells = view.compute_positions(make_offsets(SIDE // STRIDE) * CELL_MM)
        negative_cells = torch.from_numpy(is_negative(crop, cells.flatten(0, 2).numpy()))
        return hu, negative_cells, hu.new_tensor([*shift, diameter])

    def compute_loss(
        self, network: nn.Module, hu: Tensor, negative_cells: Tensor, lesions: Tensor
    ) -> Tensor:
        image = simulate_protocols(hu, VOXEL_MM, WINDOW)
        with self.hardware.autocast():
            maps = network(image).flatten(2)
        logits, has_lesion = maps[:, 0], lesions[:, 3] > 0
        offsets = lesions[:, None, :3] / CELL_MM - make_offsets(SIDE // STRIDE).flatten(0, 2).to(hu)
        distances, radii = offsets.norm(dim=-1), lesions[:, 3:] / 2 / CELL_MM
        is_near = (distances < radii + IGNORED_MARGIN_MM / CELL_MM) & has_lesion[:, None]
        negative_loss = (softplus(logits) * (negative_cells & ~is_near)).sum()

        # A lesion is detected if any cell near its centre responds: multiple instance learning.
        maps, offsets, distances, radii = (t[has_lesion] for t in (maps, offsets, distances, radii))
        core_logits = maps[:, 0].masked_fill(distances > (radii / 2).clamp(min=0.9), -torch.inf)
        positive_loss = softplus(-core_logits.logsumexp(1)).sum()

        offset_errors = (maps[:, 1:4].mT - offsets.flip(-1)) / radii.clamp(min=1)[..., None]
        errors = torch.cat([offset_errors, (maps[:, 4] - (2 * radii).log())[..., None]], -1)
        errors = smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none", beta=0.2)
        is_inside = distances < radii.clamp(min=1.1)
        regression_loss = ((errors.sum(-1) * is_inside).sum(1) / is_inside.sum(1)).sum()
        return (negative_loss + 2 * positive_loss + regression_loss) / len(hu)
