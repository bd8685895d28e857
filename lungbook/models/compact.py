"""Small VGG-style CNNs that converge in few training steps."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from monai.networks.layers import Pool
from torch import Tensor, nn
from torch.nn.functional import avg_pool3d

from lungbook.models.alexnet import make_conv_block


class CompactNet(nn.Module):
    """A stem, stages of one max pooling and two convolutions, and global average pooling.

    In 3D, feature maps at full resolution would dominate the run time. The input is therefore
    converted to two channels of half the side: a centre crop, and the whole patch downsampled by 2.
    The final average then covers only the centre, where the candidate lies.

    Args:
        dims: Number of spatial dimensions, 2 or 3.
        widths: Channels of the stem, then of each stage.
        outputs: Number of logits.
    """

    def __init__(self, dims: int, widths: Sequence[int], outputs: int = 1) -> None:
        super().__init__()
        self.is_multiscale = self.pools_centre = dims == 3
        stem = make_conv_block(dims, 2 if self.is_multiscale else 1, widths[0], 3, 1)
        self.maps = nn.Sequential(stem)
        for in_channels, out_channels in pairwise(widths):
            self.maps.append(Pool["max", dims](2))
            self.maps.append(make_conv_block(dims, in_channels, out_channels, 3, 1))
            self.maps.append(make_conv_block(dims, out_channels, out_channels, 3, 1))
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(widths[-1], outputs))

    def forward_trunk(self, image: Tensor) -> Tensor:
        """Apply the layers that precede the last two convolutions.

        Args:
            image: Shape (n, 1, [z,] y, x).

        Returns:
            The feature maps that `forward_tail` takes.
        """
        if self.is_multiscale:
            downsampled = avg_pool3d(image, 2)
            image = torch.cat([_crop_centre(image, downsampled.shape[2:]), downsampled], dim=1)
        return self.maps[:-2](image)

    def forward_tail(self, maps: Tensor) -> Tensor:
        """Apply the last two convolutions, the average pooling and the head.

        Args:
            maps: The output of `forward_trunk`.

        Returns:
            Logits of shape (n, outputs).
        """
        maps = self.maps[-2:](maps)
        if self.pools_centre:
            maps = _crop_centre(maps, [side - 2 * (side // 4) for side in maps.shape[2:]])
        return self.head(maps.flatten(2).mean(2))

    def forward(self, image: Tensor) -> Tensor:
        """Classify a batch.

        Args:
            image: Shape (n, 1, [z,] y, x).

        Returns:
            Logits of shape (n, outputs).
        """
        return self.forward_tail(self.forward_trunk(image))


class CentredNet(CompactNet):
    """A single-scale `CompactNet` that averages over the centre, for small patches and slices.

    Args:
        dims: Number of spatial dimensions, 2 or 3.
        widths: Channels of the stem, then of each stage.
        outputs: Number of logits.
    """

    def __init__(self, dims: int, widths: Sequence[int], outputs: int = 1) -> None:
        super().__init__(dims, widths, outputs)
        self.is_multiscale, self.pools_centre = False, True
        self.maps[0] = make_conv_block(dims, 1, widths[0], 3, 1)


def _crop_centre(maps: Tensor, shape: Sequence[int]) -> Tensor:
    for axis, side in enumerate(shape, start=2):
        maps = maps.narrow(axis, (maps.shape[axis] - side) // 2, side)
    return maps
