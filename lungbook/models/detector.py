"""The two networks of nodule detection: candidate generation and false positive reduction."""

import math
from collections.abc import Sequence

from monai.networks.blocks import Convolution
from monai.networks.blocks.feature_pyramid_network import FeaturePyramidNetwork
from monai.networks.utils import pixelunshuffle
from torch import Tensor, nn

from lungbook.models.alexnet import make_conv_block
from lungbook.utils.hardware import to_channels_last

STRIDE = 2
"""The side of an output cell of `CandidateNet`, in input voxels."""
PRIOR_PROBABILITY = 1e-3
"""The initial probability that a cell is a nodule's centre (Lin et al. 2017)."""


class SpaceToDepth(nn.Module):
    """Move each block of 2 x 2 x 2 voxels into 8 channels, which halves the side losslessly.

    On a CPU, this plus a convolution is three times as fast as one strided convolution.
    """

    def forward(self, image: Tensor) -> Tensor:
        """Rearrange a batch.

        Args:
            image: Shape (n, 1, z, y, x), with even sides.

        Returns:
            Shape (n, 8, z / 2, y / 2, x / 2).
        """
        return to_channels_last(pixelunshuffle(image, 3, STRIDE))


def _make_stem(out_channels: int) -> nn.Sequential:
    """Build a downsampling of the image by 2, followed by two convolutions of side 3."""
    return nn.Sequential(
        SpaceToDepth(),
        make_conv_block(3, STRIDE**3, out_channels, 3, 1),
        make_conv_block(3, out_channels, out_channels, 3, 1),
    )


def _make_stage(in_channels: int, out_channels: int, conv_count: int) -> nn.Sequential:
    """Build a downsampling by 2, followed by `conv_count` convolutions of side 3."""
    downsampling = Convolution(
        3, in_channels, out_channels, strides=2, kernel_size=2, padding=0, norm="batch", act="relu"
    )
    convolutions = [make_conv_block(3, out_channels, out_channels, 3, 1) for _ in range(conv_count)]
    return nn.Sequential(downsampling, *convolutions)


class CandidateNet(nn.Module):
    """A fully convolutional, anchor-free detector with a feature pyramid of two levels.

    Args:
        widths: The number of channels of the fine and the coarse level.
    """

    def __init__(self, widths: Sequence[int] = (32, 64)) -> None:
        super().__init__()
        self.widths = fine, coarse = list(widths)
        self.fine = _make_stem(fine)
        self.coarse = _make_stage(fine, coarse, 3)
        self.pyramid = FeaturePyramidNetwork(3, self.widths, fine)
        output_conv = nn.Conv3d(fine, 5, 1)
        nn.init.constant_(output_conv.get_parameter("bias")[:1], math.log(PRIOR_PROBABILITY))
        self.head = nn.Sequential(nn.BatchNorm3d(fine), nn.ReLU(inplace=True), output_conv)

    def forward(self, image: Tensor) -> Tensor:
        """Predict a nodule for each cell of 2 x 2 x 2 voxels.

        Args:
            image: Shape (n, 1, z, y, x), with sides that are multiples of 4.

        Returns:
            Shape (n, 5, z / 2, y / 2, x / 2). The channels are the logit that the cell is a
            nodule's centre, the (z, y, x) offset to that centre in cells, and the logarithm of the
            nodule's diameter in cells.
        """
        fine = self.fine(image)
        return self.head(self.pyramid({"fine": fine, "coarse": self.coarse(fine)})["fine"]).float()


class FalsePositiveNet(nn.Module):
    """A CNN that classifies the candidate at the centre of a 3D patch.

    Its first two levels are those of `CandidateNet`, so that it can start from their weights.

    Args:
        widths: The number of channels of the three levels.
    """

    def __init__(self, widths: Sequence[int] = (32, 64, 96)) -> None:
        super().__init__()
        fine, coarse, last = widths
        self.fine, self.coarse = _make_stem(fine), _make_stage(fine, coarse, 3)
        self.last = _make_stage(coarse, last, 1)
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(last, 1))

    def forward(self, image: Tensor) -> Tensor:
        """Classify a batch, from the mean of the last feature maps without their border.

        Args:
            image: Shape (n, 1, z, y, x), with sides of 24 or more that are multiples of 8.

        Returns:
            Logits of shape (n, 1).
        """
        maps = self.last(self.coarse(self.fine(image)))
        return self.head(maps[..., 1:-1, 1:-1, 1:-1].mean((2, 3, 4)))
