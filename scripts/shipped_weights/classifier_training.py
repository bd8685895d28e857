"""Train the false positive reduction network on the detector's own errors."""

from functools import partial

import numpy as np
import pandas as pd
import torch
from monai.transforms import Compose
from scipy.special import expit
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from lungbook.augment import Frame, RandScanner, RandTurn
from lungbook.ct.candidates import POSITION_COLUMNS
from lungbook.data.patch_set import PatchSet
from lungbook.models.detector import FalsePositiveNet
from lungbook.screening.detection import compute_log_odds
from lungbook.training import lineage
from lungbook.training.classifier import Classifier
from lungbook.training.detector import WINDOW, Detector
from lungbook.training.recipe import Recipe
from lungbook.training.trainer import History, Schedule
from lungbook.utils import cache
from lungbook.utils.hardware import Hardware
from lungbook.utils.progress import track_progress
from shipped_weights.crops import Crop, View, make_offsets
from shipped_weights.detector_training import ZOOM, simulate_protocols
from shipped_weights.lesions import insert_lesion, sample_lesion
from shipped_weights.rounds import train_round

FRAME = Frame(32, 0.9)
BATCH = {"nodule": 6, "synthetic": 1, "negative": 9}
"""The number of patches of each source in a batch."""
ROUNDS = ((2500, 2e-3), (9500, 2e-3))
"""Each round's steps and peak learning rate. It continues from the previous round's weights."""
LESION_DIAMETERS_MM = (6.0, 34.0)
MINED_PER_CROP = 10
"""The mean number of a crop's false positives that the classifier scores between rounds."""
VIEWS = 4


def fit_classifier(
    detector: Detector, candidates: pd.DataFrame, crops: list[Crop], patches: PatchSet
) -> Classifier:
    """Fine-tune the detector's layers at a finer spacing, with hard negative mining.

    Args:
        detector: the trained detector.
        candidates: the result of `find_candidates` for it.
        crops: the training crops.
        patches: the same crops, whose provenance the model records.

    Returns:
        The classifier, without calibration.
    """
    negatives = candidates.query("label == 0")
    classifier = _make_classifier(detector, patches, len(negatives))
    weights = np.sqrt(expit(negatives["logit"]))
    for index, (steps, learning_rate) in enumerate(ROUNDS):
        if index:
            mined = negatives.nlargest(MINED_PER_CROP * len(crops), "logit")
            scores = np.sqrt(expit(score_candidates(classifier, mined, crops)))
            weights = (weights / weights.sum()).add(scores / scores.sum(), fill_value=0)
        schedule = Schedule(
            steps=steps,
            batch_size=sum(BATCH.values()),
            learning_rate=learning_rate,
            weight_decay=0.1,
        )
        task = _ClassificationTask(crops, negatives.assign(weight=weights), classifier.hardware)
        train_round(classifier.network, task, schedule, index, f"classifier, round {index + 1}")
    return classifier


def score_candidates(
    classifier: Classifier, candidates: pd.DataFrame, crops: list[Crop]
) -> pd.Series:
    """Apply a classifier to candidates in crops.

    Args:
        classifier: the classifier.
        candidates: rows of the result of `find_candidates`.
        crops: the crops that they refer to.

    Returns:
        The log-odds, with the index of `candidates`.
    """
    log_odds = pd.Series(np.nan, candidates.index)
    with cache.disable_cache():
        for index, rows in track_progress(candidates.groupby("crop"), "scoring"):
            positions = rows[POSITION_COLUMNS].to_numpy()
            log_odds[rows.index] = compute_log_odds(classifier, crops[index].scan, positions)
    return log_odds


def _make_classifier(detector: Detector, patches: PatchSet, negative_count: int) -> Classifier:
    """Wrap an untrained network. The recipe's augmentation and schedule are for fine-tuning."""
    recipe = Recipe(
        name="shipped classifier",
        network=partial(FalsePositiveNet),
        dims=3,
        frame=FRAME,
        schedule=Schedule(steps=1000, batch_size=16, learning_rate=3e-4, weight_decay=0.1),
        preprocess=Compose([WINDOW]),
        augment=Compose([RandScanner(WINDOW), RandTurn(180, tilt=20, mirror=True, shift_mm=1)]),
        views=VIEWS,
    )
    with detector.hardware.make_deterministic():
        network = FalsePositiveNet()
    network.fine.load_state_dict(detector.network.fine.state_dict())
    network.coarse.load_state_dict(detector.network.coarse.state_dict())
    trained_on = lineage.Lineage().record_training(patches).trained_on | {
        "patches": [negative_count, len(patches)],
        "shape": [FRAME.size] * 3,
        "spacing_mm": [[FRAME.voxel_mm] * 3] * 2,
    }
    lineage.set_lineage(network, lineage.Lineage(lineage.describe_network(recipe.network)))
    return Classifier(recipe, network, detector.hardware, History(), trained_on=trained_on)


class _ClassificationTask:
    def __init__(self, crops: list[Crop], negatives: pd.DataFrame, hardware: Hardware) -> None:
        self.crops, self.hardware = crops, hardware
        self.negatives = negatives[["crop", *POSITION_COLUMNS]].to_numpy()
        weights = negatives["weight"].to_numpy(float)
        self.probabilities = weights / weights.sum()

    def sample_batch(self, rng: np.random.Generator) -> tuple[Tensor, ...]:
        sources = np.repeat(list(BATCH), list(BATCH.values()))
        negatives = rng.choice(self.negatives, len(sources), p=self.probabilities)
        hu = [self._sample_patch(*pair, rng) for pair in zip(sources, negatives, strict=True)]
        return torch.stack(hu), torch.from_numpy(sources != "negative").float()

    def _sample_patch(self, source: str, negative: np.ndarray, rng: np.random.Generator) -> Tensor:
        """Sample a patch in HU, with the distances of `negative` to its crop's faces.

        Only negatives lie off-centre in a crop, so the padding would otherwise leak the label.
        """
        crop, position = self.crops[int(negative[0])], negative[1:]
        margins, diameter, lesion = np.abs(crop.bounds - position), 0.0, None
        if source == "nodule":
            crop = self.crops[rng.integers(len(self.crops))]
            position, diameter = crop.centre, crop.row["diameter_mm"]
        elif source == "synthetic":
            crop, position, lesion = sample_lesion(self.crops, LESION_DIAMETERS_MM, rng)
            diameter = lesion.diameter_mm
        margins = margins.clip(min=diameter / 2 + 3)
        bounds = np.clip([position - margins[0], position + margins[1]], *crop.bounds)

        view = View.sample_random(position, rng, ZOOM)
        shift = rng.normal(0, max(0.6, 0.06 * diameter), 3)
        view = view._replace(centre=position - view.matrix @ shift)
        offsets = make_offsets(FRAME.size) * FRAME.voxel_mm
        hu = view.sample_image(crop.scan, offsets, bounds)
        if lesion:
            hu, _ = insert_lesion(hu, offsets - offsets.new_tensor(shift), lesion, rng)
        return hu

    def compute_loss(self, network: nn.Module, hu: Tensor, label: Tensor) -> Tensor:
        image = simulate_protocols(hu, FRAME.voxel_mm, WINDOW)
        with self.hardware.autocast():
            logits = network(image)[:, 0].float()
        return binary_cross_entropy_with_logits(logits, label)
