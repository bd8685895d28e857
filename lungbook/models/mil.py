"""The Conv-LSTM's baselines: multiple instance learning (MIL) over slices, and a 3D CNN."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from lungbook.models.convlstm import (
    apply_per_slice,
    count_slice_features,
    get_unit_channels,
    make_conv_block,
)
from lungbook.utils.choices import check_choice


def max_pooling(logits: Tensor) -> Tensor:
    """Pool by P = max p. The largest probability has the largest logit.

    Args:
        logits: The logit of each slice's p, shape (scans, slices).

    Returns:
        The logit of P, shape (scans,).
    """
    return logits.amax(dim=1)


def mean_pooling(logits: Tensor) -> Tensor:
    """Pool by P = mean p, whose odds are sum(p) / sum(1 - p).

    Args:
        logits: The logit of each slice's p, shape (scans, slices).

    Returns:
        The logit of P, shape (scans,).
    """
    log_p, log_not_p = logsigmoid(logits), logsigmoid(-logits)
    return log_p.logsumexp(dim=1) - log_not_p.logsumexp(dim=1)


def product_pooling(logits: Tensor) -> Tensor:
    """Pool by P = 1 - prod(1 - p), the probability that any slice is diseased (noisy-OR).

    Args:
        logits: The logit of each slice's p, shape (scans, slices).

    Returns:
        The logit of P, shape (scans,).
    """
    log_p, log_not_p = logsigmoid(logits), logsigmoid(-logits)
    # P would round to 1. Its odds equal the sum of p_i / prod(1 - p_j for j <= i), which is stable.
    return (log_p - log_not_p.cumsum(dim=1)).logsumexp(dim=1)


POOLING_FUNCTIONS = {"max": max_pooling, "mean": mean_pooling, "product": product_pooling}


def mil_pool(logits: Tensor, pooling: str = "max") -> Tensor:
    """Pool the logits of each scan's slices into one logit.

    Args:
        logits: Shape (scans, slices).
        pooling: How the slices' probabilities are combined: `max`, `mean` or `product` (noisy-OR).

    Returns:
        Logits of shape (scans,).

    Example:
        >>> logits = torch.tensor([[0.5, 0.5]]).logit()
        >>> mil_pool(logits, "product").sigmoid()
        tensor([0.7500])
    """
    check_choice("pooling", pooling, POOLING_FUNCTIONS)
    return POOLING_FUNCTIONS[pooling](torch.as_tensor(logits))


class MIL(nn.Module):
    """Multiple instance learning: a 2D CNN scores each slice, and the scores are pooled.

    Args:
        pooling: `max`, `mean`, `product`, or `attention`, which learns a weight for each slice.
        shape: The scan's (slices, rows, columns).
        width: Channels of the first two of the CNN's four units. The last two have twice as many.
        outputs: Number of logits. Binary classification needs one.
        skip_blank: Exclude all-zero slices from `max` and `product` pooling.

    Example:
        >>> network, volume = MIL("max", shape=(6, 32, 32), width=4), torch.rand(2, 1, 6, 32, 32)
        >>> network(volume).shape, network.slice_logits(volume).shape
        (torch.Size([2, 1]), torch.Size([2, 6, 1]))
    """

    def __init__(
        self,
        pooling: str,
        shape: Sequence[int] = (35, 128, 128),
        width: int = 64,
        outputs: int = 1,
        skip_blank: bool = False,
    ) -> None:
        super().__init__()
        self.pooling = check_choice("pooling", pooling, (*POOLING_FUNCTIONS, "attention"))
        self.skip_blank = skip_blank and pooling in ("max", "product")
        self.cnn = nn.Sequential()
        for in_channels, out_channels in get_unit_channels(width):
            self.cnn.append(make_conv_block(2, in_channels, out_channels))
            self.cnn.append(make_conv_block(2, out_channels, out_channels))
            self.cnn.extend([nn.MaxPool2d(2), nn.BatchNorm2d(out_channels)])
            self.cnn.append(make_conv_block(2, out_channels, out_channels))
        self.cnn.append(nn.Flatten())
        features = count_slice_features(shape, width)
        self.score = nn.Linear(features, outputs)
        if pooling == "product":  # Initialise the pooled probability, not each slice's, near 0.5.
            nn.init.constant_(self.score.bias, math.log(2 ** (1 / shape[0]) - 1))
        if pooling == "attention":
            self.attention = nn.Sequential(nn.Linear(features, 32), nn.Tanh(), nn.Linear(32, 1))

    def slice_logits(self, volume: Tensor) -> Tensor:
        """Score each slice.

        Args:
            volume: Shape (scans, 1, slices, rows, columns).

        Returns:
            Logits of shape (scans, slices, outputs). With attention pooling, each is multiplied by
            its attention weight.
        """
        features = apply_per_slice(self.cnn, volume.transpose(1, 2))
        logits = self.score(features).float()
        if self.pooling == "attention":
            return logits * self.attention(features).float().softmax(dim=1)
        return logits

    def forward(self, volume: Tensor) -> Tensor:
        """Classify a batch of scans.

        Args:
            volume: Shape (scans, 1, slices, rows, columns).

        Returns:
            Logits of shape (scans, outputs).
        """
        logits = self.slice_logits(volume)
        if self.pooling == "attention":
            return logits.sum(dim=1)
        if self.skip_blank:  # Blank slices are equal in all scans, and can absorb the gradient.
            is_blank = volume.amax(dim=(1, 3, 4)) == 0
            logits = logits.masked_fill(is_blank[..., None], -30)
        return mil_pool(logits, self.pooling)


class CNN3D(nn.Sequential):
    """Four units of three 3D convolutions and a max pooling, then a linear layer.

    Args:
        shape: The scan's (slices, rows, columns). The slice axis is pooled until its length is 1.
        width: Channels of the first two units. The last two have twice as many.
        outputs: Number of logits.
    """

    def __init__(
        self, shape: Sequence[int] = (35, 128, 128), width: int = 36, outputs: int = 1
    ) -> None:
        super().__init__()
        slice_count = shape[0]
        for in_channels, out_channels in get_unit_channels(width):
            self.append(make_conv_block(3, in_channels, out_channels))
            self.append(make_conv_block(3, out_channels, out_channels))
            self.append(make_conv_block(3, out_channels, out_channels))
            self.append(nn.MaxPool3d((min(2, slice_count), 2, 2)))
            slice_count = max(1, slice_count // 2)
        self.append(nn.Flatten())
        self.append(nn.Linear(slice_count * count_slice_features(shape, width), outputs))
