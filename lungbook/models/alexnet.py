"""The AlexNet of Mobiny et al.: BatchNorm throughout, and a first kernel of size 4, stride 1."""

from monai.networks.blocks import Convolution
from monai.networks.layers import Pool
from torch import nn

PUBLISHED_CHANNELS = (96, 256, 384, 384, 256)


def make_conv_block(
    spatial_dims: int, in_channels: int, out_channels: int, kernel_size: int, padding: int
) -> nn.Module:
    """Build a convolution followed by BatchNorm and ReLU.

    Args:
        spatial_dims: 2 or 3.
        in_channels: Number of input channels.
        out_channels: Number of output channels.
        kernel_size: Side of the kernel, in voxels.
        padding: Zero padding on each side, in voxels.

    Returns:
        The three layers as one module.
    """
    return Convolution(
        spatial_dims,
        in_channels,
        out_channels,
        kernel_size=kernel_size,
        padding=padding,
        bias=False,  # BatchNorm has its own bias.
        norm="batch",
        act=("relu", {"inplace": True}),
    )


def make_dense_block(in_features: int, out_features: int) -> nn.Module:
    """Build a fully connected layer followed by BatchNorm, ReLU and dropout.

    Args:
        in_features: Length of the input vector.
        out_features: Length of the output vector.

    Returns:
        The four layers as one module.
    """
    linear = nn.Linear(in_features, out_features, bias=False)
    return nn.Sequential(linear, nn.BatchNorm1d(out_features), nn.ReLU(), nn.Dropout(0.5))


class AlexNet(nn.Sequential):
    """Five convolutions and three fully connected layers, applied in order of definition.

    Maps patches of shape (n, 1, [z,] y, x) to logits of shape (n, outputs).

    Args:
        dims: Number of spatial dimensions, 2 or 3.
        width: Multiplier of the published channel counts, which are rounded to multiples of 8.
        outputs: Number of logits. Binary classification needs one.

    Example:
        >>> import torch
        >>> AlexNet(dims=2, width=0.25)(torch.zeros(4, 1, 32, 32)).shape
        torch.Size([4, 1])
    """

    def __init__(self, dims: int, width: float = 1.0, outputs: int = 1) -> None:
        super().__init__()
        channels = [8 * max(1, round(count * width / 8)) for count in PUBLISHED_CHANNELS]
        max_pool = Pool["max", dims]  # nn.MaxPool2d or nn.MaxPool3d.

        self.conv1 = make_conv_block(dims, 1, channels[0], kernel_size=4, padding=0)
        self.pool1 = max_pool(2, ceil_mode=True)
        self.conv2 = make_conv_block(dims, channels[0], channels[1], kernel_size=5, padding=2)
        self.pool2 = max_pool(2, ceil_mode=True)
        self.conv3 = make_conv_block(dims, channels[1], channels[2], kernel_size=3, padding=1)
        self.conv4 = make_conv_block(dims, channels[2], channels[3], kernel_size=3, padding=1)
        self.conv5 = make_conv_block(dims, channels[3], channels[4], kernel_size=3, padding=1)
        self.pool5 = max_pool(2, ceil_mode=True)
        self.resize = Pool["adaptiveavg", dims](4)  # The identity for patches of side 32.
        self.flatten = nn.Flatten()
        self.dense1 = make_dense_block(channels[4] * 4**dims, 200)
        self.dense2 = make_dense_block(200, 75)
        self.output = nn.Linear(75, outputs)
