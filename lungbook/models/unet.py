"""The 3D U-Net that segments a nodule and predicts its attributes."""

from collections.abc import Sequence

import torch
from monai.networks.nets import UNet
from torch import Tensor, nn

from lungbook.utils.hardware import to_channels_last

ATTRIBUTES = ("excess", "texture", "suspicion")


def make_unet(
    in_channels: int, out_channels: int, widths: Sequence[int], strides: Sequence[int]
) -> UNet:
    """Build MONAI's 3D U-Net, ending in a plain convolution.

    Args:
        in_channels: Number of input channels.
        out_channels: Number of output channels. The first holds the segmentation logits.
        widths: Number of channels at each resolution level.
        strides: Downsampling factor between consecutive levels.

    Returns:
        The network, with random weights.
    """
    network = UNet(
        3, in_channels, out_channels, widths, strides, num_res_units=1, act="relu", norm="batch"
    )
    # Drop MONAI's final BatchNorm and ReLU, which can block the gradient of so few channels.
    output_conv = network.get_submodule("model.2.0.conv")
    network.set_submodule("model.2", output_conv)
    # Channel 0 is a segmentation. Initialise it to the prior that most voxels are background.
    nn.init.constant_(output_conv.get_parameter("bias")[:1], -3)
    return network


class NoduleUNet(nn.Module):
    """A U-Net with one output channel for the segmentation and one for each of `ATTRIBUTES`.

    Nodules are resampled to a similar size in voxels, so a second input channel holds the log of
    the voxel size.

    Args:
        widths: Number of channels at each resolution level.
        strides: Downsampling factor between consecutive levels.
    """

    def __init__(self, widths: Sequence[int], strides: Sequence[int]) -> None:
        super().__init__()
        self.widths, self.strides = list(widths), list(strides)
        self.unet = make_unet(2, 1 + len(ATTRIBUTES), widths, strides)

    def forward(self, image: Tensor, voxel_mm: Tensor) -> tuple[Tensor, Tensor]:
        """Segment a batch, and average each attribute map over the soft mask.

        Args:
            image: Shape (n, 1, z, y, x).
            voxel_mm: Each image's voxel size in mm, shape (n,).

        Returns:
            The segmentation logits, shape (n, 1, z, y, x), and the attributes, shape (n, 3).
        """
        scale = voxel_mm.log().view(-1, 1, 1, 1, 1).expand_as(image)
        maps = self.unet(to_channels_last(torch.cat([image, scale], dim=1))).float()
        logits, attribute_maps = maps[:, :1], maps[:, 1:]
        soft_mask = logits.detach().sigmoid()
        attributes = (attribute_maps * soft_mask).sum((2, 3, 4)) / soft_mask.sum((2, 3, 4)).clamp(
            min=1e-3
        )
        return logits, attributes
