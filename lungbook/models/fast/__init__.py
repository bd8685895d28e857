"""Optimisations that are applied to a plain network without changing its function."""

import copy

from torch import Tensor, nn

from lungbook.models.fast import small_maps
from lungbook.models.resnet import ResNet50
from lungbook.utils.hardware import convert_to_channels_last


def accelerate(network: nn.Module) -> nn.Module:
    """Make an equivalent network that trains faster on small 3D feature maps.

    `fit` applies this internally, and returns the plain network.

    Args:
        network: A network that is already on its device. It is converted to the channels-last
            memory format in place.

    Returns:
        A copy that shares the parameters and buffers of `network`, so training it trains both.

    Example:
        >>> network = ResNet50(dims=3, width=0.25)
        >>> accelerate(network).head[0].weight is network.head[0].weight
        True
    """
    tensors = [*network.parameters(), *network.buffers()]
    for layer in network.modules():  # Weight normalisation stores a tensor as a plain attribute.
        tensors += [value for value in vars(layer).values() if isinstance(value, Tensor)]
    memo = {id(tensor): tensor for tensor in tensors}
    accelerated = copy.deepcopy(convert_to_channels_last(network), memo)
    for layer in accelerated.modules():
        if small_maps.is_supported(layer):
            layer.__class__ = small_maps.SmallMapConv3d
        if isinstance(layer, ResNet50) and _pools_after_relu(stem := layer.features):
            # Max pooling commutes with ReLU, which then runs on fewer values.
            stem.act, stem.maxpool = stem.maxpool, stem.act
    return accelerated


def _pools_after_relu(stem: nn.Module) -> bool:
    has_max_pool = type(getattr(stem, "maxpool", None)) in (nn.MaxPool2d, nn.MaxPool3d)
    return has_max_pool and type(getattr(stem, "act", None)) is nn.ReLU


def is_library_code(*values: object) -> bool:
    """Check that no value is user code, which may have data-dependent control flow or state.

    Args:
        *values: Functions or instances.

    Returns:
        True if all are defined in lungbook, torch or MONAI.
    """
    module_names = [getattr(value, "__module__", "") for value in values]
    return all(name.startswith(("lungbook.", "torch.", "monai.")) for name in module_names)
