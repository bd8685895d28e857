"""The provenance of a network: its constructor and its training data.

It is stored as an attribute of the network, so that it follows the weights into further training.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from monai.networks import nets
from torch import nn

from lungbook.data.arrays import Cases
from lungbook.models.alexnet import AlexNet
from lungbook.models.compact import CentredNet, CompactNet
from lungbook.models.convlstm import ConvLSTMNet, ShuffledConvLSTMNet
from lungbook.models.detector import FalsePositiveNet
from lungbook.models.mil import CNN3D, MIL
from lungbook.models.pretrained import PretrainedResNet
from lungbook.models.resnet import ResNet50

PATCH_NETWORKS = (AlexNet, CompactNet, CentredNet, FalsePositiveNet, PretrainedResNet, ResNet50)
SCAN_NETWORKS = (ConvLSTMNet, ShuffledConvLSTMNet, MIL, CNN3D)
MONAI_NETWORKS = ("Classifier", "DenseNet", "DenseNet121", "EfficientNetBN", "ResNet", "SEResNet50")
MONAI_RESNETS = ("resnet10", "resnet18", "resnet34", "resnet50")
NETWORKS: dict[str, Callable[..., nn.Module]] = {
    **{cls.__name__: cls for cls in PATCH_NETWORKS + SCAN_NETWORKS},
    "SliceTwin": CentredNet,  # Its name in files up to 0.4.0.
    **{f"monai.{name}": getattr(nets, name) for name in MONAI_NETWORKS + MONAI_RESNETS},
}
"""The allowlist of network constructors, by their name in saved files."""
ATTRIBUTE = "lungbook_lineage"


@dataclass(frozen=True)
class Lineage:
    """The provenance that a saved model records. It contains no patient id or path.

    Attributes:
        network: A name in `NETWORKS` with its arguments, or None for any other network.
        trained_on: A summary of the last training's data. Previous trainings are listed under
            `earlier`, oldest first.
    """

    network: dict[str, Any] | None = None
    trained_on: dict[str, Any] = field(default_factory=dict)

    def record_training(self, training: Cases) -> "Lineage":
        """Append a training.

        Args:
            training: The cases that were trained on.

        Returns:
            A new lineage, whose `trained_on` summarises `training`.
        """
        summary = {
            "dataset": training.origin.name,
            "kind": training.origin.kind,
            "credit": training.origin.credit,
            "classes": list(training.origin.classes),
            "patches": np.bincount(training.label.astype(int), minlength=2).tolist(),
            "patients": len(set(training.patient)),
            "shape": list(training.shape),
            "spacing_mm": np.quantile(training.spacing, [0, 1], axis=0).tolist(),
        }
        if self.trained_on:
            summary["earlier"] = list_trainings(self.trained_on)
        return Lineage(self.network, summary)


def list_trainings(trained_on: dict[str, Any]) -> list[dict[str, Any]]:
    """List all trainings of a model.

    Args:
        trained_on: The model's `trained_on`.

    Returns:
        One summary per training, oldest first.
    """
    last = dict(trained_on)
    return [*last.pop("earlier", []), last]


def summarise_training(trained_on: dict[str, Any]) -> str:
    """Describe the last training's data, for a model's `repr`.

    Args:
        trained_on: The model's `trained_on`.

    Returns:
        A phrase with the case count and the dataset's name and kind.
    """
    size = f"{sum(trained_on['patches']):,} cases of " if "patches" in trained_on else ""
    source = trained_on.get("dataset", "unnamed data")
    return f"trained on {size}{source} ({trained_on.get('kind', 'unknown kind')})"


def summarise_network(network: nn.Module) -> str:
    """Describe a network, for a model's `repr`.

    Args:
        network: Any network.

    Returns:
        A phrase with its class name and parameter count.
    """
    parameter_count = sum(weight.numel() for weight in network.parameters())
    return f"{type(network).__name__} with {parameter_count:,} parameters"


def get_lineage(network: nn.Module) -> Lineage:
    """Read a network's lineage.

    Args:
        network: Any network.

    Returns:
        Its lineage, which is empty if it has none.
    """
    return getattr(network, ATTRIBUTE, Lineage())


def set_lineage(network: nn.Module, lineage: Lineage) -> None:
    """Attach a lineage to a network.

    Args:
        network: The network, which is modified in place.
        lineage: Replaces any previous lineage.
    """
    setattr(network, ATTRIBUTE, lineage)


def pop_lineage(network: nn.Module, factory: Callable[[], nn.Module]) -> Lineage:
    """Remove and return the lineage of a network that is about to be trained.

    A lineage does not affect the weights, so it must not be part of the cache key.

    Args:
        network: The network. Lineages are removed from its submodules too.
        factory: The callable that created it.

    Returns:
        Its lineage or else a new one, which inherits the training data of a trained submodule.
    """
    lineage, *others = (vars(module).pop(ATTRIBUTE, None) for module in network.modules())
    inherited: dict[str, Any] = next((part.trained_on for part in others if part), {})
    return lineage or Lineage(describe_network(factory), inherited)


def describe_network(factory: Callable[[], nn.Module]) -> dict[str, Any] | None:
    """Serialize a network factory.

    Args:
        factory: A constructor, or a `partial` of one.

    Returns:
        A spec with the keys `class`, `args` and `keywords`, or None if the constructor is not in
        `NETWORKS` or its arguments are not JSON.
    """
    factory = partial(factory)
    name = next((name for name in NETWORKS if NETWORKS[name] is factory.func), None)
    # A saved file contains all weights, so loading must not download pretrained ones.
    if factory.func is PretrainedResNet:
        outputs = factory.args[1] if len(factory.args) > 1 else factory.keywords.get("outputs", 1)
        return {"class": name, "args": [None, outputs], "keywords": {}}
    keywords = dict(factory.keywords)
    if "pretrained" in keywords:
        keywords["pretrained"] = False
    spec = name and {"class": name, "args": factory.args, "keywords": keywords}
    try:
        return json.loads(json.dumps(spec))
    except TypeError:
        return None


def make_network_factory(spec: dict[str, Any] | None) -> Callable[[], nn.Module] | None:
    """Deserialize a network factory.

    Args:
        spec: The result of `describe_network`.

    Returns:
        The factory, or None if `spec` is None or names a class outside `NETWORKS`.
    """
    if not spec or spec["class"] not in NETWORKS:
        return None
    keywords = dict(spec["keywords"])
    keywords.pop("plain", None)  # An argument of ResNet50 in files from 0.3.0.
    return partial(NETWORKS[spec["class"]], *spec["args"], **keywords)
