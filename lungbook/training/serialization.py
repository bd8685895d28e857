"""Save and load models as safetensors files, with tensors and JSON metadata but no code.

Format 2. The tensors are the network's `state_dict`. The metadata has one key, `lungbook`, whose
JSON holds `format`, `written_by`, and a `checksum` of everything else. Files from releases 0.2.0
and 0.3.0 have no checksum. The other keys depend on the model's class:

- `Classifier`: `name`, `network` (a class name and arguments, or null), `preprocess`, `augment` and
  `loss` (each as in `specs`, or null), `tracks_spacing` (false if it was trained with
  `IgnoreSpacing`), `dims`, `plane`, `frame`, `views`, `lungs_only`, `calibration`, `schedule`,
  `trained_on` and `probe` (its logits for two synthetic images). For format 1, see `migration`.
- `MemoryModel`: `memory` (the network's arguments), `shuffle` and `losses`. The tensors `centre`
  and `spread` are its `mean` and `scale`.
- `Outliner`: `outliner` (the network's arguments), `rated` and `trained_on`.
- `Detector`: `detector` (the network's arguments), `calibration` and `trained_on`.
- `MassFinder`: `masses` (the network's arguments), `calibration` (absent up to 0.8.0) and
  `trained_on`.
- `ProfileModel`: `profile` (each candidate's AUC), `calibration` and `trained_on`. The tensors are
  those of `export_estimator`.
"""

from __future__ import annotations

import copy
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from monai.transforms import Compose
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from lungbook import __version__
from lungbook.augment import Frame
from lungbook.data.origin import Origin
from lungbook.data.patch_set import PatchSet
from lungbook.errors import InputError
from lungbook.models.detector import CandidateNet
from lungbook.models.memory import MemoryNetwork
from lungbook.models.resnet import ResNet50, make_feature_layers
from lungbook.models.unet import NoduleUNet, make_unet
from lungbook.training import lineage, migration
from lungbook.training.classifier import Classifier
from lungbook.training.density_profile import ProfileModel
from lungbook.training.detector import Detector
from lungbook.training.episodes import MemoryModel
from lungbook.training.losses import Loss
from lungbook.training.mass_segmentation import MassFinder
from lungbook.training.recipe import NotStored, Recipe
from lungbook.training.segmentation import Outliner
from lungbook.training.specs import from_spec, to_spec
from lungbook.training.trainer import History, Schedule
from lungbook.training.transforms import flatten_steps
from lungbook.utils import cache
from lungbook.utils.files import write_atomically
from lungbook.utils.hardware import Hardware

FORMAT = 2
RECIPE_FIELDS = ("name", "dims", "plane", "views", "lungs_only")
UNCHECKED_VERSIONS = ("0.2.0", "0.3.0")
Model = Classifier | MemoryModel | Outliner | Detector | MassFinder | ProfileModel


def save_model(model: Model, path: str | Path) -> None:
    """Write a model, its recipe and a summary of its training data to a safetensors file.

    Args:
        model: The result of `fit`, `fit_memory_network`, `fit_outliner` or `fit_profile`.
        path: The file to create. An existing file is never overwritten.

    Example:
        >>> import lungbook
        >>> model = lungbook.fit_memory_network(np.eye(4), [0, 1, 0, 1], steps=1)
        >>> lungbook.save_model(model, "memory.safetensors")
    """
    path = Path(path).expanduser()
    if not isinstance(model, Model):
        raise InputError(f"model must be a model trained by lungbook, got {type(model).__name__}.")
    if path.exists():
        raise InputError(f"{path} already exists. Choose a new name for the model.")
    state: dict = model.arrays if isinstance(model, ProfileModel) else model.network.state_dict()
    if isinstance(model, MemoryModel):
        state |= {"centre": model.mean, "spread": model.scale}
    weights = {k: torch.as_tensor(v).cpu().clone().contiguous() for k, v in state.items()}
    metadata = {"format": FORMAT, "written_by": __version__, **_describe_model(model)}
    metadata = json.loads(json.dumps(metadata, default=np.generic.item))
    metadata["checksum"] = _compute_checksum(metadata, weights)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save(weights, {"lungbook": json.dumps(metadata)}))


def _describe_model(model: Model) -> dict[str, Any]:
    """Return the metadata that is specific to the model's class."""
    if isinstance(model, Classifier):
        return _describe_classifier(model)
    if isinstance(model, MemoryModel):
        return _describe_memory_model(model)
    common = {"trained_on": model.trained_on}
    if isinstance(model, Outliner):
        arguments = {"widths": model.network.widths, "strides": model.network.strides}
        return common | {"outliner": arguments, "rated": model.rated}
    calibrated = common | {"calibration": model.calibration}
    if isinstance(model, ProfileModel):
        return calibrated | {"profile": dict(model.validation_auc)}
    if isinstance(model, Detector):
        return calibrated | {"detector": {"widths": model.network.widths}}
    unet = model.network
    return calibrated | {"masses": {"widths": unet.channels, "strides": unet.strides}}


def _describe_classifier(model: Classifier) -> dict[str, Any]:
    recipe = model.recipe
    steps = flatten_steps(recipe.preprocess)
    return {
        "network": _get_network_spec(model.network),
        **{name: to_spec(getattr(recipe, name)) for name in ("preprocess", "augment", "loss")},
        "tracks_spacing": migration.IgnoreSpacing not in map(type, steps),
        **{name: getattr(recipe, name) for name in RECIPE_FIELDS},
        "frame": asdict(recipe.frame) if recipe.frame else None,
        "schedule": asdict(recipe.schedule),
        "calibration": model.calibration,
        "trained_on": model.trained_on,
        "probe": _compute_probe_logits(model, FORMAT),
    }


def _describe_memory_model(model: MemoryModel) -> dict[str, Any]:
    network = model.network
    arguments = {name: getattr(network, name) for name in ("classes", "slots", "width", "heads")}
    arguments |= {"inputs": len(model.mean), "hidden": network.controller.hidden_size}
    return {"memory": arguments, "shuffle": model.shuffle, "losses": model.history.losses}


def load_model(
    path: str | Path,
    *,
    network: Callable[[], nn.Module] | None = None,
    preprocess: Compose | Sequence[Callable] | None = None,
    augment: Compose | Sequence[Callable] | None = None,
    loss: Loss | None = None,
) -> Model:
    """Load a saved model, and verify its checksum and, for a classifier, its stored logits.

    A file contains no code and nothing is unpickled, so custom parts of a classifier's recipe must
    be passed again.

    Args:
        path: A file that `save_model` wrote.
        network: The recipe's `network`, if the file does not store it.
        preprocess: The recipe's `preprocess`, if the file does not store it.
        augment: Replaces the stored augmentation. If the file stores none, inference still works,
            but `fit` and `adapt` require this argument.
        loss: Replaces the stored loss, in the same way.

    Returns:
        A model of the class that was saved, on the detected device.

    Example:
        >>> import lungbook
        >>> hu = np.random.default_rng(0).normal(-800, 100, (8, 32, 32))
        >>> patches = lungbook.from_arrays(hu, [0, 1] * 4)
        >>> model = lungbook.fit(lungbook.recipe("alexnet_2d", patches, "smoke"), patches)
        >>> lungbook.save_model(model, "alexnet.safetensors")
        >>> np.allclose(lungbook.load_model("alexnet.safetensors")(hu), model(hu))
        True
    """
    path = Path(path).expanduser()
    metadata, weights = _read_file(path)
    hardware = Hardware.detect()
    if "profile" in metadata:
        arrays = {name: tensor.numpy() for name, tensor in weights.items()}
        calibration, aucs = tuple(metadata["calibration"]), pd.Series(metadata["profile"])
        return ProfileModel(arrays, calibration, aucs, metadata["trained_on"])
    if "memory" in metadata:
        mean, scale = weights.pop("centre").numpy(), weights.pop("spread").numpy()
        module = _load_weights(MemoryNetwork(**metadata["memory"]), weights, hardware, path)
        history = History(metadata["losses"])
        return MemoryModel(module, mean, scale, metadata["shuffle"], hardware, history)
    if "outliner" in metadata:
        module = _load_weights(NoduleUNet(**metadata["outliner"]), weights, hardware, path)
        rated = tuple(metadata["rated"])
        return Outliner(module, hardware, History(), rated, metadata["trained_on"])
    if "masses" in metadata:
        module = _load_weights(make_unet(1, 1, **metadata["masses"]), weights, hardware, path)
        calibration = tuple(metadata.get("calibration", migration.MASS_CALIBRATION))
        return MassFinder(module, hardware, calibration, metadata["trained_on"])
    if "detector" in metadata:
        module = _load_weights(CandidateNet(**metadata["detector"]), weights, hardware, path)
        return Detector(module, hardware, tuple(metadata["calibration"]), metadata["trained_on"])

    if metadata["format"] == 1:
        metadata = migration.upgrade_metadata(metadata)
    network = network or lineage.make_network_factory(metadata["network"])
    preprocess = _load_field(metadata["preprocess"], preprocess, None)
    if network is None or preprocess is None:
        missing = "network" if network is None else "preprocess"
        raise InputError(
            f"{path} does not hold its {missing}, since a model file holds no code. Pass the one "
            f"that it was trained with, as load_model(path, {missing}=...)."
        )
    recipe = Recipe(
        network=network,
        preprocess=preprocess,
        augment=_load_field(metadata["augment"], augment, NotStored()),
        loss=_load_field(metadata["loss"], loss, NotStored()),
        frame=Frame(**metadata["frame"]) if metadata["frame"] else None,
        schedule=Schedule(**metadata["schedule"]),
        **{name: metadata[name] for name in RECIPE_FIELDS if name in metadata},
    )
    if not metadata["tracks_spacing"]:
        recipe = replace(recipe, preprocess=migration.ignore_spacing(recipe.preprocess))
    module = _load_weights(_restore_legacy_widths(network(), weights), weights, hardware, path)
    calibration, trained_on = tuple(metadata["calibration"]), metadata["trained_on"]
    lineage.set_lineage(module, lineage.Lineage(lineage.describe_network(network), trained_on))
    model = Classifier(recipe, module, hardware, History(), calibration, trained_on)
    probe_logits = _compute_probe_logits(model, metadata["format"])
    if not np.allclose(probe_logits, metadata["probe"], rtol=0.01, atol=0.01):
        raise InputError(
            f"{path} does not reproduce the logits that were stored with it. The file is "
            "damaged, or this is not the network or preprocessing that it was trained with."
        )
    return model


def _load_weights(
    network: nn.Module, weights: dict[str, Tensor], hardware: Hardware, path: Path
) -> Any:
    """Return `network` with `weights` loaded, on the device and in evaluation mode."""
    try:
        network.load_state_dict(weights)
    except RuntimeError:
        raise InputError(
            f"{path} holds the weights of another network than this {type(network).__name__}. "
            "Pass the network that it was trained with."
        ) from None
    return hardware.move_network(network).eval()


def _load_field(spec: Any, argument: Any, default: Any) -> Any:
    """Return `argument` if given, else `spec` rebuilt if this MONAI can, else `default`."""
    if argument is None and spec is not None:
        with suppress(ValueError):
            return from_spec(spec)
    return default if argument is None else argument


def _read_file(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    if not path.is_file():
        raise InputError(f"{path} does not exist. Check the path.")
    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            metadata = json.loads(file.metadata()["lungbook"])
            weights = {name: file.get_tensor(name) for name in names}
        is_newer = metadata["format"] > FORMAT
        has_checksum = "checksum" in metadata or metadata["written_by"] not in UNCHECKED_VERSIONS
    except (SafetensorError, KeyError, TypeError, ValueError):
        raise InputError(f"{path} is cut off, or is not a model saved by lungbook.") from None
    if is_newer:
        raise InputError(f"{path} has format {metadata['format']}. Upgrade lungbook to read it.")
    if has_checksum and metadata.pop("checksum", "") != _compute_checksum(metadata, weights):
        raise InputError(f"{path} has been changed or damaged since it was saved. Copy it again.")
    return metadata, weights


def _compute_checksum(metadata: dict[str, Any], weights: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(json.dumps(metadata, sort_keys=True).encode())
    for name in sorted(weights):
        digest.update(name.encode())
        digest.update(weights[name].flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _get_network_spec(network: nn.Module) -> dict[str, Any] | None:
    """Return the network's spec, or None if its layers were modified after construction."""
    spec = lineage.get_lineage(network).network
    factory = lineage.make_network_factory(spec)
    with torch.random.fork_rng([]):
        rebuilt = factory and _restore_legacy_widths(factory(), network.state_dict())
    return spec if repr(rebuilt) == repr(network) else None


def _restore_legacy_widths(network: nn.Module, weights: Mapping[str, Tensor]) -> nn.Module:
    """Give each ResNet50 in `network` the widths of releases up to 0.4.0, if `weights` has them."""
    for name, part in network.named_modules():
        stem = weights.get(f"{name}.features.conv1.weight".lstrip("."), ())
        if isinstance(part, ResNet50) and len(stem) == int(16 * part.width):
            inner = [int(base_width * part.width) for base_width in (16, 32, 64, 128)]
            stages = [(n, w, 4 * w) for n, w in zip((3, 4, 6, 3), inner, strict=True)]
            part.features = make_feature_layers(part.dims, inner[0], stages)
            if part.head[0].in_features != 4 * inner[-1]:  # Those releases rounded it differently.
                part.head[0] = nn.Linear(4 * inner[-1], 50)
    return network


def _compute_probe_logits(model: Classifier, file_format: int) -> list[float]:
    """Return the logits for two fixed synthetic images, computed in float32 on the CPU."""
    recipe = replace(model.recipe, lungs_only=False)
    shape, spacing = model.trained_on["shape"], 1.0
    if file_format > 1:  # The preprocessing may suit the training data's shape and spacing only.
        spacing = np.nan_to_num(model.trained_on["spacing_mm"][0], nan=1.0)
    elif recipe.frame:
        shape = [32] * recipe.dims
    grid = np.indices((2, *shape))
    hu = -500 + 600 * np.prod(np.cos((grid[1:] - 15.5) * (0.1 + 0.2 * grid[0])), 0)
    patches = PatchSet.of(hu.astype("f4"), pd.DataFrame(index=range(2)), Origin("probe"))
    patches = replace(patches, voxel_mm=np.full((2, len(shape)), spacing, np.float32))
    network = copy.deepcopy(model.network).cpu()
    cpu_model = replace(model, recipe=recipe, network=network, hardware=Hardware("cpu", False, 1))
    with cache.disable_cache():
        return cpu_model.logits(patches).tolist()
