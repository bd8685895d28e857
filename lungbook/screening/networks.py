"""The four networks that process a scan, and the provenance of each."""

import hashlib
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from lungbook.data.origin import Origin
from lungbook.errors import InputError
from lungbook.training import lineage
from lungbook.training.classifier import Classifier
from lungbook.training.detector import Detector
from lungbook.training.mass_segmentation import MassFinder
from lungbook.training.segmentation import Outliner
from lungbook.training.serialization import Model, load_model, save_model
from lungbook.utils.files import WEIGHTS

ROLES = ("detector", "classifier", "outliner", "masses")
"""The fields of `Networks`, and the names of the shipped weight files."""
SHIPPED_PATHS = {role: WEIGHTS / f"{role}.safetensors" for role in ROLES}
CHECKSUM_LENGTH = 12


class ModelCard(NamedTuple):
    """One network's provenance, as written to the outputs. It contains no file name.

    Attributes:
        role: One of `ROLES`.
        checksum: The start of the SHA-256 of the model's file.
        is_shipped: Whether it is the package's model.
        training_data: The names of the datasets that it was trained on.
    """

    role: str
    checksum: str
    is_shipped: bool
    training_data: str


@dataclass(frozen=True)
class Networks:
    """The two stages of detection and the two segmenters, with their `cards`."""

    detector: Detector
    classifier: Classifier
    outliner: Outliner
    masses: MassFinder
    cards: tuple[ModelCard, ...]

    @classmethod
    def load_shipped(cls) -> "Networks":
        """Load the package's networks.

        Returns:
            The networks.
        """
        models: dict[str, Any] = {role: load_model(SHIPPED_PATHS[role]) for role in ROLES}
        return cls(**models, cards=tuple(map(_create_shipped_card, ROLES)))

    def replace_model(
        self, model: Model | str | Path | None, allow_synthetic: bool = False
    ) -> "Networks":
        """Replace the network of the same kind with a user's model.

        Args:
            model: A model, its file, or None to replace nothing.
            allow_synthetic: Accept a model that was trained on synthetic images only.

        Returns:
            A copy with that model and its card.
        """
        if model is None:
            return self
        loaded: Any = load_model(model) if isinstance(model, str | Path) else model
        role = _get_role(loaded)
        trainings = lineage.list_trainings(loaded.trained_on)
        if not allow_synthetic and all(training["kind"] == "synthetic" for training in trainings):
            raise InputError(
                "model was trained on synthetic images alone, so its scores are not valid for a "
                "real scan. Train it on real CT, or in Python pass allow_synthetic=True."
            )
        if role == "classifier" and tuple(loaded.trained_on["classes"]) != Origin.classes:
            raise InputError(
                f"model must be a nodule classifier, with the classes {Origin.classes}, got "
                f"{tuple(loaded.trained_on['classes'])}."
            )
        datasets = dict.fromkeys(
            f"{training.get('dataset', 'scans')} ({training['kind']})" for training in trainings
        )
        card = ModelCard(role, _hash_model(model), False, ", ".join(datasets))
        if card.checksum == (shipped_card := _create_shipped_card(role)).checksum:
            card = shipped_card
        cards = tuple(card if other.role == role else other for other in self.cards)
        return replace(self, **{role: loaded}, cards=cards)

    @property
    def cache_key(self) -> list[object]:
        """The precision, and each shipped network's checksum or else the custom model itself."""
        models = [c.checksum if c.is_shipped else getattr(self, c.role) for c in self.cards]
        return [self.detector.hardware.bfloat16, *models]

    def format_checksums(self) -> str:
        """Name the networks in one line.

        Returns:
            Each role, its checksum, and whether the model is the shipped one or a custom one.
        """
        return "; ".join(
            f"{card.role} {card.checksum} ({'shipped' if card.is_shipped else 'custom'})"
            for card in self.cards
        )


@cache
def _create_shipped_card(role: str) -> ModelCard:
    return ModelCard(role, _hash_model(SHIPPED_PATHS[role]), True, "LIDC-IDRI")


def _get_role(model: object) -> str:
    for role, model_type in zip(ROLES, (Detector, Classifier, Outliner, MassFinder), strict=True):
        if isinstance(model, model_type):
            return role
    raise InputError(f"model must be a Classifier or an Outliner, got {type(model).__name__}.")


def _hash_model(model: Model | str | Path) -> str:
    """Hash a model's file. For a model in memory, hash the file that `save_model` writes."""
    if isinstance(model, str | Path):
        content = Path(model).expanduser().read_bytes()
        return hashlib.sha256(content).hexdigest()[:CHECKSUM_LENGTH]
    with TemporaryDirectory() as directory:
        save_model(model, Path(directory, "model"))
        return _hash_model(Path(directory, "model"))
