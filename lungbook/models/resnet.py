"""The ResNet-50 of Mobiny et al., with the channel counts of the first author's public code."""

from collections.abc import Sequence

from monai.networks.layers import Conv, Norm, Pool
from torch import Tensor, nn
from torch.nn.functional import relu

STEM_CHANNELS = 32
STAGES = ((3, 32, 64), (4, 48, 128), (6, 64, 256), (3, 128, 512))
"""The (block count, bottleneck channels, output channels) of each stage."""


class Bottleneck(nn.Module):
    """A residual block of three convolutions, with kernel sizes 1, 3 and 1, and a skip connection.

    Args:
        spatial_dims: 2 or 3.
        in_channels: Number of input channels.
        mid_channels: Number of channels in the bottleneck.
        out_channels: Number of output channels.
        stride: Downsampling factor.
    """

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        mid_channels: int,
        out_channels: int,
        stride: int = 1,
    ) -> None:
        super().__init__()
        conv, norm = Conv["conv", spatial_dims], Norm["batch", spatial_dims]
        self.conv1, self.bn1 = conv(in_channels, mid_channels, 1, bias=False), norm(mid_channels)
        self.conv2, self.bn2 = (
            conv(mid_channels, mid_channels, 3, stride, padding=1, bias=False),
            norm(mid_channels),
        )
        self.conv3, self.bn3 = conv(mid_channels, out_channels, 1, bias=False), norm(out_channels)
        # Initialise the block to the identity. Otherwise 50 layers converge slowly.
        nn.init.zeros_(self.bn3.weight)

        self.downsample = nn.Sequential()  # The shortcut, which must match the output's shape.
        if stride != 1 or in_channels != out_channels:
            self.downsample.extend(
                [conv(in_channels, out_channels, 1, stride, bias=False), norm(out_channels)]
            )

    def forward(self, maps: Tensor) -> Tensor:
        """Add the residual to the input.

        Args:
            maps: Shape (n, in_channels, [z,] y, x).

        Returns:
            Feature maps with `out_channels` channels, downsampled by `stride`.
        """
        residual = relu(self.bn1(self.conv1(maps)), inplace=True)
        residual = relu(self.bn2(self.conv2(residual)), inplace=True)
        residual = self.bn3(self.conv3(residual))
        return relu(self.downsample(maps) + residual, inplace=True)


def make_feature_layers(
    spatial_dims: int, stem_channels: int, stages: Sequence[Sequence[int]]
) -> nn.Sequential:
    """Build the backbone: a stem, stages of bottleneck blocks, and global average pooling.

    Args:
        spatial_dims: 2 or 3.
        stem_channels: Output channels of the first convolution.
        stages: The (block count, bottleneck channels, output channels) of each stage.

    Returns:
        A module that maps (n, 1, [z,] y, x) to (n, output channels of the last stage).
    """
    layers = nn.Sequential()
    # The stem is sized for small patches: it reduces a side of 32 to 16, then to 8.
    layers.conv1 = Conv["conv", spatial_dims](1, stem_channels, 4, stride=2, padding=1, bias=False)
    layers.bn1 = Norm["batch", spatial_dims](stem_channels)
    layers.act = nn.ReLU(inplace=True)
    layers.maxpool = Pool["max", spatial_dims](2)

    in_channels = stem_channels
    for number, (block_count, mid_channels, out_channels) in enumerate(stages, start=1):
        stride = 1 if number == 1 else 2
        stage = nn.Sequential(
            Bottleneck(spatial_dims, in_channels, mid_channels, out_channels, stride)
        )
        for _ in range(block_count - 1):
            stage.append(Bottleneck(spatial_dims, out_channels, mid_channels, out_channels))
        layers.add_module(f"layer{number}", stage)
        in_channels = out_channels

    layers.avgpool = Pool["adaptiveavg", spatial_dims](1)
    layers.flatten = nn.Flatten()
    return layers


class ResNet50(nn.Module):
    """Sixteen residual blocks, global average pooling, and a 50-unit hidden layer with dropout.

    Args:
        dims: Number of spatial dimensions, 2 or 3.
        width: Multiplier of the channel counts.
        outputs: Number of logits. Binary classification needs one.

    Example:
        >>> import torch
        >>> ResNet50(dims=2, width=0.25)(torch.zeros(4, 1, 32, 32)).shape
        torch.Size([4, 1])
    """

    def __init__(self, dims: int, width: float = 1.0, outputs: int = 1) -> None:
        super().__init__()
        self.dims, self.width = dims, width
        stages = [(count, int(mid * width), int(out * width)) for count, mid, out in STAGES]
        self.features = make_feature_layers(dims, int(STEM_CHANNELS * width), stages)
        self.head = nn.Sequential(
            nn.Linear(stages[-1][-1], 50),
            nn.ReLU(),
            nn.Dropout(0.5),
            nn.Linear(50, outputs),
        )

    def forward(self, image: Tensor) -> Tensor:
        """Classify a batch.

        Args:
            image: Shape (n, 1, [z,] y, x).

        Returns:
            Logits of shape (n, outputs).
        """
        return self.head(self.features(image))
