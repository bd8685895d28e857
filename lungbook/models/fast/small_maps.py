"""3D convolutions as matrix products, for feature maps on which overhead dominates a convolution.

A ResNet on a patch of side 32 ends in feature maps of side 2 and 1, where most taps of a 3x3x3
kernel cover only padding. On one Xeon thread, a training step of `ResNet50(3)` on 32 patches takes
208 ms of process time with this module and 235 ms without it in bfloat16, and 323 ms and 384 ms in
float32. Removing it would therefore cost 12% to 16% of the throughput.
"""

from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

MAX_CPU_SIDE = 2


def is_supported(layer: nn.Module) -> bool:
    """Check whether `SmallMapConv3d` can replace a layer.

    Args:
        layer: Any module.

    Returns:
        True if `SmallMapConv3d` computes the same function.
    """
    if type(layer) is not nn.Conv3d:
        return False
    geometry = (layer.kernel_size, layer.padding)
    is_plain = layer.bias is None and layer.groups == 1 and layer.dilation == (1, 1, 1)
    is_isotropic = len(set(layer.stride)) == 1 and layer.padding_mode == "zeros"
    return (
        is_plain and is_isotropic and geometry in [((1, 1, 1), (0, 0, 0)), ((3, 3, 3), (1, 1, 1))]
    )


class SmallMapConv3d(nn.Conv3d):
    """An `nn.Conv3d` without bias, of kernel size 1, or of kernel size 3 with padding 1."""

    def forward(self, maps: Tensor) -> Tensor:
        """Convolve by a matrix product where that is faster, and otherwise as `nn.Conv3d` does.

        Args:
            maps: Shape (n, in_channels, z, y, x).

        Returns:
            Feature maps with `out_channels` channels.
        """
        stride, sides = self.stride[0], maps.shape[2:]
        is_small = max(sides) == min(sides) <= MAX_CPU_SIDE
        is_faster = is_small if maps.is_cpu else self.kernel_size[0] == 1
        if maps.ndim != 5 or not is_faster:
            return super().forward(maps)
        voxels, taps = maps.movedim(1, -1), self.weight.movedim(1, -1).flatten(1, 3)
        if self.kernel_size[0] == 1:
            return linear(voxels[:, ::stride, ::stride, ::stride], taps[:, 0]).movedim(-1, 1)
        # Unroll the kernel into a dense matrix from all input voxels to all output voxels.
        tap_indices = _compute_tap_indices(sides[0], stride)
        matrix = taps.index_select(1, tap_indices.flatten()).view(
            self.out_channels * len(tap_indices), -1
        )
        side = (sides[0] - 1) // stride + 1
        return linear(voxels.flatten(1), matrix).view(-1, self.out_channels, side, side, side)


@lru_cache
def _compute_tap_indices(side: int, stride: int) -> Tensor:
    """Index the kernel tap (0 to 26) that connects each output voxel (row) to each input voxel."""
    inputs = torch.cartesian_prod(*[torch.arange(side)] * 3)
    outputs = torch.cartesian_prod(*[torch.arange(0, side, stride)] * 3)
    return ((inputs - outputs[:, None] + 1) * torch.tensor([9, 3, 1])).sum(2)
