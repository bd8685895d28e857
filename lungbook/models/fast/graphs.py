"""CUDA graphs, which remove the kernel launch overhead that dominates small networks on a GPU."""

from collections.abc import Callable

import torch
from monai.networks.blocks import ADN, Convolution
from monai.networks.nets import ResNet, ResNetBlock
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

CAPTURABLE_LAYERS = (
    *(ADN, Convolution, nn.Sequential, nn.Identity, nn.Flatten, nn.Linear, nn.Dropout),
    *(nn.ReLU, nn.Tanh, nn.Conv2d, nn.Conv3d, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d),
    *(nn.MaxPool2d, nn.MaxPool3d, nn.AdaptiveAvgPool2d, nn.AdaptiveAvgPool3d, ResNet, ResNetBlock),
)
"""The library layers of lungbook's classifiers. Any other may read a tensor's value on the host."""
HOOK_REGISTRIES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def is_package_code(value: object) -> bool:
    """Check whether a value is defined in lungbook.

    Args:
        value: A function, or an instance of a class.

    Returns:
        True if the function or class belongs to a lungbook module.
    """
    return (getattr(value, "__module__", None) or "").startswith("lungbook.")


def is_capturable_network(network: nn.Module) -> bool:
    """Check whether a network can be captured in a CUDA graph.

    A capture forbids `.item()` and `if tensor:`, and a replay runs no Python, so it skips hooks.

    Args:
        network: Any network.

    Returns:
        True if it is a lungbook network with no hook and no added layer that may synchronise.
    """
    hooks = [getattr(torch_modules, f"_global{name}") for name in HOOK_REGISTRIES]
    for weight in network.parameters():
        hooks += [weight._backward_hooks, weight._post_accumulate_grad_hooks]
    layers = network.modules()
    return is_package_code(network) and not any(hooks) and all(map(_is_capturable_layer, layers))


def _is_capturable_layer(layer: nn.Module) -> bool:
    is_known = is_package_code(layer) or type(layer) in CAPTURABLE_LAYERS
    is_patched = "forward" in vars(layer) or any(getattr(layer, name) for name in HOOK_REGISTRIES)
    # Without a momentum, BatchNorm reads its batch counter on the host.
    return is_known and not is_patched and getattr(layer, "momentum", 0) is not None


class CudaGraphStep:
    """Run a step eagerly `WARM_UP_STEPS` times, capture the next call, and replay it thereafter.

    Args:
        step: A function of CUDA tensors that never synchronises with the host.
    """

    WARM_UP_STEPS = 2

    def __init__(self, step: Callable[..., Tensor]) -> None:
        self.step = step
        self.call_count = 0

    def __call__(self, *batch: Tensor) -> Tensor:
        """Run one step.

        Args:
            *batch: The arguments of `step`. Shapes other than the captured ones run eagerly.

        Returns:
            The output of `step`.
        """
        self.call_count += 1
        if self.call_count <= self.WARM_UP_STEPS:
            return self.step(*batch)
        if self.call_count == self.WARM_UP_STEPS + 1:
            self.graph = torch.cuda.CUDAGraph()
            self.inputs = [tensor.clone() for tensor in batch]
            with torch.cuda.graph(self.graph):
                self.output = self.step(*self.inputs)
        if [tensor.shape for tensor in batch] != [tensor.shape for tensor in self.inputs]:
            return self.step(*batch)  # A graph is valid for one shape only.
        for static_input, tensor in zip(self.inputs, batch, strict=True):
            static_input.copy_(tensor)
        self.graph.replay()
        return self.output.clone()
