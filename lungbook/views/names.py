"""Display names of models and metrics. Results files keep the short keys."""

import re
from collections.abc import Iterable

DEFAULT_RECOMMENDED = "our CNN"
DISPLAY_NAMES = {
    "recommended": DEFAULT_RECOMMENDED,
    "central_mean": "central brightness",
    "rim_mean": "brightness of the rim",
    "rim_noise": "noise of the rim",
    "radial": "radial method",
    "alexnet": "AlexNet",
    "alexnet_2d": "AlexNet, 2D",
    "alexnet_3d": "AlexNet, 3D",
    "resnet": "ResNet-50",
    "resnet_2d": "ResNet-50, 2D",
    "resnet_3d": "ResNet-50, 3D",
    "augmentation": "with our augmentation",
    "views": "with our views",
    "resolution": "at our resolution",
    "architecture": "with our layers",
    "pretraining": "from ImageNet",
    "resnet18": "ResNet-18 on a slice",
    "resnet18_imagenet": "the same, from ImageNet",
    "compact_2d": "our CNN on one slice",
    "frozen": "our CNN, not adapted",
    "mann": "memory network on pixels",
    "resnet_mann": "memory network on the ResNet",
    "frozen_mann": "memory network on our CNN",
    "frozen_controller": "LSTM alone on our CNN",
    "frozen_unshuffled": "memory network with fixed names",
    "merged": "memory network and ResNet, merged",
    "meta_mann": "memory network trained across sites",
    "head": "last layer refitted",
    "fine_tuned": "fine-tuned",
    "robust": "robust training",
    "imitation": "imitation, no labels",
    "batchnorm": "BatchNorm remeasured",
    "entropy": "Tent",
    "idf": "the paper's IDF",
    "loss": "largest loss",
    "laa950": "LAA-950",
    "perc15": "Perc15",
    "laa950_resized": "LAA-950, resized",
    "perc15_resized": "Perc15, resized",
    "laa950_normalised": "LAA-950, normalised",
    "darkness": "darkest voxels",
    "histograms": "forest on histograms",
    "cnn": "CNN",
    "mil_max": "MIL, max",
    "mil_mean": "MIL, mean",
    "mil_product": "MIL, product",
    "mil_attention": "MIL, attention",
    "cnn_3d": "3D CNN",
    "conv_lstm": "Conv-LSTM",
    "conv_lstm_one_way": "Conv-LSTM, one way",
    "conv_lstm_shuffled": "Conv-LSTM, shuffled",
    "detector": "detector alone",
    "grad_cam": "Grad-CAM",
    "nodule_iou": "overlap with nodules",
    "vessel_iou": "overlap with vessels",
    "wall_iou": "overlap with the wall",
    "like_untrained": "correlation with the untrained map",
    "slice_auc": "AUC over slices",
    "missed_among": "missed, of these",
    "missed_rest": "missed, of the rest",
    "missed_difference": "difference",
    "unet": "U-Net",
    "radiologist": "one radiologist",
    "size": "the U-Net's diameter alone",
    "given_size": "the given diameter alone",
    "dice": "Dice",
    "error_mm": "mean error (mm)",
    "bias_mm": "bias (mm)",
    "auc": "AUC",
    "brier": "Brier score",
    "cpm": "CPM",
    "f1": "F1",
    "f1_as_published": "F1 as published",
}
RECOMMENDED_BY_CHAPTER = {
    "noisy_labels": "cleanlab",
    "densitometry": "forest and CNN",
    "emphysema": "density profile",
    "your_scan": "both stages",
}
"""The chapters in which the key `recommended` is not the CNN, and its display name there."""


def set_default_chapter(chapter: str) -> None:
    """Give the key `recommended` a chapter's display name, in all later tables and figures.

    Args:
        chapter: a key of `RECOMMENDED_BY_CHAPTER`.
    """
    DISPLAY_NAMES["recommended"] = RECOMMENDED_BY_CHAPTER[chapter]


def get_display_name(key: object, chapter: str = "") -> str:
    """Look up the display name of a key.

    Args:
        key: a model or metric, or a phrase of them such as `resnet_3d minus resnet_2d`.
        chapter: the chapter whose `recommended` is meant, if not the default one.

    Returns:
        The display name. An unknown key has its underscores replaced by spaces.
    """
    display_names = dict(DISPLAY_NAMES)
    if chapter:
        display_names["recommended"] = RECOMMENDED_BY_CHAPTER.get(chapter, DEFAULT_RECOMMENDED)
    tokens = re.split(r"(\s?\bminus |, |: )", str(key))
    return "".join(display_names.get(token, token.replace("_", " ")) for token in tokens)


def join_display_names(keys: Iterable[object]) -> str:
    """List display names in a sentence.

    Args:
        keys: models or metrics.

    Returns:
        Their display names, separated by semicolons since some contain commas.
    """
    return "; ".join(map(get_display_name, keys))
