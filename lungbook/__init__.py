"""A study book on deep learning for lung CT. Not for clinical use."""

from importlib import import_module
from typing import Any

from lungbook.errors import InputError

__version__ = "0.9.0"

# Imported lazily, so that the command starts without importing torch.
_MODULE_BY_NAME = {
    "AlexNet": "models.alexnet",
    "Chapter": "book.chapter",
    "Classifier": "training.classifier",
    "ConvLSTM": "models.convlstm",
    "ConvLSTMNet": "models.convlstm",
    "Hardware": "utils.hardware",
    "MIL": "models.mil",
    "MemoryNetwork": "models.memory",
    "Outline": "ct.outline",
    "Outliner": "training.segmentation",
    "PatchSet": "data.patch_set",
    "Recipe": "training.recipe",
    "ResNet50": "models.resnet",
    "Review": "views.review",
    "Schedule": "training.trainer",
    "Scores": "metrics",
    "accelerate": "models.fast",
    "adapt": "adaptation.adaptation",
    "cross_validate": "training.cross_validation",
    "find_nodules": "screening.detection",
    "find_wrong_labels": "label_noise.label_issues",
    "fit": "training.fitting",
    "fit_memory_network": "training.episodes",
    "fit_outliner": "training.segmentation",
    "fit_profile": "training.density_profile",
    "from_arrays": "data.arrays",
    "inconsistency_density": "label_noise.inconsistency",
    "load_model": "training.serialization",
    "load_nodules": "datasets.registry",
    "load_volumes": "datasets.cohorts",
    "lung_density": "emphysema.density",
    "mil_pool": "models.mil",
    "read_ct": "ct.scan",
    "receptive_field": "interpretability.receptive_fields",
    "recipe": "training.presets",
    "scan": "screening.pipeline",
    "save_model": "training.serialization",
    "with_answers": "data.answers",
    "write_patch_set": "data.readers.patch_files",
}
_SUBMODULES = ("augment", "metrics")
__all__ = ["InputError"]
__all__ += _MODULE_BY_NAME


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"lungbook.{name}")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'lungbook' has no attribute {name!r}")
    return getattr(import_module(f"lungbook.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES]
