"""The Conv-LSTM network of Braman et al., which processes a scan as a sequence of slices."""

from collections.abc import Sequence

import torch
from monai.networks.blocks import Convolution
from torch import Tensor, nn

ALTERNATING_DIRECTIONS = (False, True, False, True)
"""The `descending` flag of each unit. Slices are stored from inferior to superior."""


class ConvLSTM(nn.Module):
    """An LSTM whose input, states and gates are feature maps (Shi et al. 2015).

    Args:
        inputs: Number of channels of each input slice.
        hidden: Number of channels of the hidden state and of the cell state.
        descending: Process the slices from last to first.

    Example:
        >>> ConvLSTM(inputs=3, hidden=8)(torch.zeros(2, 5, 3, 16, 16)).shape
        torch.Size([2, 5, 8, 16, 16])
    """

    def __init__(self, inputs: int, hidden: int, descending: bool = False) -> None:
        super().__init__()
        self.hidden = hidden
        self.descending = descending
        self.gates = nn.Conv2d(inputs + hidden, 4 * hidden, kernel_size=3, padding=1)
        _, forget_bias, _, _ = self.gates.get_parameter("bias").data.chunk(4)
        forget_bias.fill_(1)  # Retain the cell state early in training.

    def step(self, x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        """Update the states with one slice.

        Args:
            x: The slice, shape (scans, inputs, y, x).
            h: The hidden state, shape (scans, hidden, y, x).
            c: The cell state, of the same shape as `h`.

        Returns:
            The new hidden state and the new cell state.
        """
        i, f, g, o = self.gates(torch.cat([x, h], dim=1)).chunk(4, dim=1)
        c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
        h = torch.sigmoid(o) * torch.tanh(c)
        return h, c

    def forward(self, maps: Tensor) -> Tensor:
        """Process all slices, starting from zero states.

        Args:
            maps: Shape (scans, slices, inputs, y, x).

        Returns:
            The hidden state at each slice, in the input's order: (scans, slices, hidden, y, x).
        """
        scan_count, _, _, height, width = maps.shape
        h = c = maps.new_zeros(scan_count, self.hidden, height, width)
        direction = -1 if self.descending else 1
        states = []
        for x in maps.unbind(1)[::direction]:
            h, c = self.step(x, h, c)
            states.append(h)
        return torch.stack(states[::direction], dim=1)


def make_conv_block(spatial_dims: int, in_channels: int, out_channels: int) -> nn.Module:
    """Build a convolution of size 3 followed by BatchNorm and ReLU.

    Unlike AlexNet's block it has a bias, which the published parameter counts include.

    Args:
        spatial_dims: 2 or 3.
        in_channels: Number of input channels.
        out_channels: Number of output channels.

    Returns:
        The three layers as one module.
    """
    activation = ("relu", {"inplace": True})
    return Convolution(spatial_dims, in_channels, out_channels, norm="batch", act=activation)


def apply_per_slice(layer: nn.Module, maps: Tensor) -> Tensor:
    """Apply a 2D layer to every slice, by merging the slice axis into the batch axis.

    Args:
        layer: A module that takes (n, channels, y, x).
        maps: Shape (scans, slices, channels, y, x).

    Returns:
        The layer's output, shape (scans, slices, ...).
    """
    return layer(maps.flatten(0, 1)).unflatten(0, maps.shape[:2])


class Unit(nn.Module):
    """Two convolutions and a max pooling on each slice, then a Conv-LSTM along the slices.

    Args:
        in_channels: Number of input channels.
        out_channels: Number of output channels.
        descending: Process the slices from last to first.
    """

    def __init__(self, in_channels: int, out_channels: int, descending: bool) -> None:
        super().__init__()
        self.convolutions = nn.Sequential(
            make_conv_block(2, in_channels, out_channels),
            make_conv_block(2, out_channels, out_channels),
            nn.MaxPool2d(2),
        )
        self.lstm = ConvLSTM(out_channels, out_channels, descending)
        self.norm = nn.BatchNorm2d(out_channels)

    def forward(self, maps: Tensor) -> Tensor:
        """Apply the unit.

        Args:
            maps: Shape (scans, slices, in_channels, y, x).

        Returns:
            Shape (scans, slices, out_channels, y // 2, x // 2).
        """
        maps = apply_per_slice(self.convolutions, maps)
        states = self.lstm(maps)
        return apply_per_slice(self.norm, states)


def get_unit_channels(width: int) -> list[tuple[int, int]]:
    """List the channels of the four units that all of the paper's networks have.

    Args:
        width: Output channels of the first two units.

    Returns:
        `(in_channels, out_channels)` for each unit.
    """
    return [(1, width), (width, width), (width, 2 * width), (2 * width, 2 * width)]


def count_slice_features(shape: Sequence[int], width: int) -> int:
    """Count the features of one slice after four units, each of which halves both sides.

    Args:
        shape: The scan's (slices, rows, columns).
        width: Output channels of the first two units.

    Returns:
        The length of the slice's flattened feature maps.
    """
    return 2 * width * (shape[-2] // 16) * (shape[-1] // 16)


class ConvLSTMNet(nn.Module):
    """Four Conv-LSTM units, and a linear layer on the last unit's final hidden state.

    Args:
        shape: The scan's (slices, rows, columns).
        width: Channels of the first two units. The last two have twice as many.
        descending: For each of the four units, whether it processes the slices from last to first.
        outputs: Number of logits. Binary classification needs one.

    Example:
        >>> ConvLSTMNet(shape=(6, 32, 32), width=4)(torch.zeros(2, 1, 6, 32, 32)).shape
        torch.Size([2, 1])
    """

    def __init__(
        self,
        shape: Sequence[int] = (35, 128, 128),
        width: int = 32,
        descending: Sequence[bool] = ALTERNATING_DIRECTIONS,
        outputs: int = 1,
    ) -> None:
        super().__init__()
        self.units = nn.Sequential()
        for channels, is_descending in zip(get_unit_channels(width), descending, strict=True):
            self.units.append(Unit(*channels, is_descending))
        self.final_slice_index = 0 if descending[-1] else -1
        self.head = nn.Linear(count_slice_features(shape, width), outputs)

    def forward(self, volume: Tensor) -> Tensor:
        """Classify a batch of scans.

        Args:
            volume: Shape (scans, 1, slices, rows, columns).

        Returns:
            Logits of shape (scans, outputs).
        """
        states = self.units(volume.transpose(1, 2))
        final_state = states[:, self.final_slice_index]
        return self.head(final_state.flatten(1))


class ShuffledConvLSTMNet(ConvLSTMNet):
    """An ablation of `ConvLSTMNet`, with the same arguments, that cannot use the slice order."""

    def forward(self, volume: Tensor) -> Tensor:
        """Permute each scan's slices at random, in evaluation mode too, and classify it.

        Args:
            volume: Shape (scans, 1, slices, rows, columns).

        Returns:
            Logits of shape (scans, outputs).
        """
        scan_count, _, slice_count, _, _ = volume.shape
        order = torch.rand(scan_count, 1, slice_count, 1, 1, device=volume.device).argsort(dim=2)
        return super().forward(volume.take_along_dim(order, dim=2))
