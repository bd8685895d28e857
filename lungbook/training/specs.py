"""Transforms and losses as JSON: a constructor's name and its arguments, and never code.

A spec is `{"class": name, "arguments": {...}}`. Only the names in `CLASSES` and `CONSTANTS` can be
loaded, and none of those reads a file or evaluates a string.
"""

import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from operator import attrgetter
from typing import Any

import monai.losses
import monai.transforms
import numpy as np
import torch
from torch import nn
from torch.nn import functional

from lungbook import augment
from lungbook.training.losses import cross_entropy

PACKAGE_TRANSFORMS = ("Window", "Darkness", "RandTurn", "RandPepper", "RandDegrade", "RandScanner")
MONAI_MODULES = tuple(
    f"monai.transforms.{name}" for name in ("compose", "croppad", "intensity", "spatial")
)
MONAI_UTILITIES = (
    *("CastToType", "EnsureChannelFirst", "EnsureType", "Identity", "RepeatChannel"),
    *("ToNumpy", "ToTensor", "Transpose"),
)
MONAI_LOSSES = ("DiceLoss", "DiceCELoss", "DiceFocalLoss", "FocalLoss", "TverskyLoss")
TORCH_LOSSES = ("BCEWithLogitsLoss", "CrossEntropyLoss", "MultiMarginLoss", "NLLLoss")
CLASSES: dict[str, type] = {
    **{f"lungbook.{name}": getattr(augment, name) for name in PACKAGE_TRANSFORMS},
    **{f"torch.{name}": getattr(nn, name) for name in TORCH_LOSSES},
    **{f"monai.{name}": getattr(monai.losses, name) for name in MONAI_LOSSES},
    **{
        f"monai.{name}": cls
        for name, cls in inspect.getmembers(monai.transforms, inspect.isclass)
        if name == cls.__name__
        and (cls.__module__.startswith(MONAI_MODULES) or name.removesuffix("d") in MONAI_UTILITIES)
    },
}
CONSTANTS: dict[str, Any] = {
    "lungbook.cross_entropy": cross_entropy,
    "torch.cross_entropy": functional.cross_entropy,
    "torch.nll_loss": functional.nll_loss,
    "torch.binary_cross_entropy_with_logits": functional.binary_cross_entropy_with_logits,
    **{f"numpy.{name}": getattr(np, name) for name in ("float32", "float64")},
    **{f"torch.{name}": getattr(torch, name) for name in ("float32", "float64")},
}
ARGUMENT_GETTERS: dict[str, Callable[[Any], Any]] = {
    "channel_dim": lambda part: part.input_channel_dim,
    "magnitude_range": lambda part: part.magnitude,
    "normalized": lambda part: not part.norm_coord,
    "num_transforms": lambda part: (part.min_num_transforms, part.max_num_transforms),
    "pad_kwargs": lambda part: part.kwargs,
    "weight": lambda part: part.class_weight,
}
"""Getters for the constructor arguments that MONAI stores under another name or encoding."""
IGNORED_PARAMETERS = ("lazy", "device", "size_average", "reduce")
"""They do not change the result, or are deprecated forms of `reduction`."""


def to_spec(value: object) -> Any:
    """Serialize a transform or loss.

    Args:
        value: A transform, a `Compose` or a loss.

    Returns:
        A JSON-compatible spec, or None if `value` cannot be rebuilt from one.
    """
    try:
        spec = _encode_value(value)
        return (
            spec if _round_floats(_encode_value(from_spec(spec))) == _round_floats(spec) else None
        )
    except (TypeError, ValueError):
        return None


def _round_floats(spec: Any) -> str:
    """Return JSON with 12 digits per float, since `OneOf` renormalises its weights when rebuilt."""
    return json.dumps(json.loads(json.dumps(spec), parse_float=lambda text: f"{float(text):.12g}"))


def from_spec(spec: Any) -> Any:
    """Deserialize a transform or loss.

    Args:
        spec: The result of `to_spec`.

    Returns:
        A new transform or loss.

    Raises:
        ValueError: If `spec` has an unknown name or argument.
    """
    match spec:
        case {"class": str(name), "arguments": dict(arguments)} if name in CLASSES:
            arguments = {key: from_spec(value) for key, value in arguments.items()}
            try:
                return CLASSES[name](**arguments)
            except TypeError as error:
                raise ValueError(f"{name}: {error}") from error
        case {"constant": str(name)} if name in CONSTANTS:
            return CONSTANTS[name]
        case {"tensor": values}:
            return torch.tensor(values)
        case {"tuple": list(items)}:
            return tuple(map(from_spec, items))
        case list():
            return list(map(from_spec, spec))
        case dict():
            raise ValueError(f"{spec.get('class', spec)} is not a known transform or loss")
    return spec


def _encode_value(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, torch.Tensor):
        return {"tensor": value.tolist()}
    if isinstance(value, list | tuple):
        items = list(map(_encode_value, value))
        return {"tuple": items} if isinstance(value, tuple) else items
    for name, constant in CONSTANTS.items():
        if value is constant:
            return {"constant": name}
    for name, cls in CLASSES.items():
        if type(value) is cls:
            arguments = {key: _encode_value(item) for key, item in _get_arguments(value).items()}
            return {"class": name, "arguments": arguments}
    raise TypeError(f"{type(value).__name__} has no spec")


def _get_arguments(instance: object) -> dict[str, Any]:
    """Recover the constructor's arguments from the instance's attributes."""
    arguments: dict[str, Any] = {}
    for name, parameter in inspect.signature(type(instance)).parameters.items():
        if name in IGNORED_PARAMETERS:
            continue
        value = _find_argument(instance, name)
        if parameter.kind is parameter.VAR_KEYWORD:
            arguments |= value
        elif not (callable(value) and value is parameter.default):
            arguments[name] = value
    return arguments


def _find_argument(instance: object, name: str) -> Any:
    """Search `instance`, then the transforms or modules that it delegates to, breadth first."""
    queue = [instance]
    for part in queue:
        for get_value in (attrgetter(name), ARGUMENT_GETTERS.get(name, attrgetter(name))):
            with suppress(AttributeError):
                return get_value(part)
        members = part.children() if isinstance(part, nn.Module) else vars(part).values()
        queue += [m for m in members if isinstance(m, monai.transforms.Transform | nn.Module)]
    raise TypeError(f"{type(instance).__name__} does not store its argument {name}")
