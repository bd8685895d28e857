"""Checks for the reader's answers to the lessons' exercises.

Each check takes the reader's function or class. If the answer is wrong, it raises
`IncorrectAnswerError` with a hint.
"""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class IncorrectAnswerError(Exception):
    """The answer runs, but its result is wrong."""


def grade_exercise(check: Callable[[Any], None], answer: Any) -> str:
    """Run a check with a fixed seed, and catch any exception from the reader's code.

    Args:
        check: one of this module's checks.
        answer: the reader's function or class.

    Returns:
        One sentence of feedback.
    """
    try:
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            check(answer)
    except NotImplementedError:
        return "Not written yet. Fill it in, and run this cell again."
    except IncorrectAnswerError as error:
        return f"Not right yet: {error}"
    except Exception as error:
        return f"Not right yet: your code raised {type(error).__name__}: {error}"
    return "Right."


def _assert_close(actual: Any, expected: Any, hint: str) -> None:
    if actual is None:
        raise IncorrectAnswerError("it returns nothing.")
    actual, expected = torch.as_tensor(actual).double(), torch.as_tensor(expected).double()
    if actual.shape != expected.shape:
        shapes = f"{tuple(actual.shape)}, not {tuple(expected.shape)}"
        raise IncorrectAnswerError(f"{hint}, the shape is {shapes}.")
    if not torch.allclose(actual, expected, atol=1e-4):
        index = (actual - expected).abs().nan_to_num(math.inf).argmax()
        actual, expected = actual.flatten()[index], expected.flatten()[index]
        raise IncorrectAnswerError(f"you have {actual:.4g} where {expected:.4g} is right ({hint}).")


def check_basic_block(make_block: Callable[[int, int], nn.Module]) -> None:
    """Check a ResNet basic block in 2D and 3D.

    Args:
        make_block: builds the block from the number of spatial dimensions and of channels.
    """
    for dims in (2, 3):
        block, x = make_block(dims, 4).eval(), torch.randn(2, 4, *[6] * dims)
        kernels = [weight for weight in block.parameters() if weight.ndim > 2]
        if [tuple(kernel.shape) for kernel in kernels] != [(4, 4, *[3] * dims)] * 2:
            raise IncorrectAnswerError(f"in {dims}D it should hold two convolutions of width 3.")
        norms = [module for module in block.modules() if hasattr(module, "running_mean")]
        if len(norms) != 2:
            raise IncorrectAnswerError("each convolution needs a BatchNorm of its own.")
        zeroed = copy.deepcopy(block)
        for weight in zeroed.parameters():
            nn.init.zeros_(weight)
        hint = "with all weights zero only the shortcut is left"
        _assert_close(zeroed(x.clone()), x.relu(), hint)
        first, second = (module for module in block.modules() if hasattr(module, "kernel_size"))
        for norm in norms:
            nn.init.normal_(norm.get_parameter("weight"))
        expected = (x + norms[1](second(norms[0](first(x)).relu()))).relu()
        _assert_close(block(x.clone()), expected, "on random input; check the order of the steps")


def check_dilated_field(field_width: Callable[[list[tuple[int, int, int]]], int]) -> None:
    """Check the receptive field width of a stack of dilated convolutions.

    Args:
        field_width: maps each layer's (kernel size, stride, dilation) to the width in pixels.
    """
    stacks = [[(3, 1, 1)], [(3, 1, 1), (2, 2, 1), (3, 1, 1)], [(3, 1, 2)]]
    for layers in [*stacks, [(5, 2, 1), (3, 1, 4), (2, 2, 1), (3, 1, 3)]]:
        # Measure the expected width as the span of inputs with a non-zero gradient.
        signal = features = torch.ones(1, 1, 200, requires_grad=True)
        for kernel, stride, dilation in layers:
            features = torch.conv1d(features, torch.ones(1, 1, kernel), None, stride, 0, dilation)
        [gradient] = torch.autograd.grad(features[0, 0, 0], signal)
        _assert_close(field_width(layers), gradient.nonzero()[:, 2].max() + 1, f"for {layers}")


def check_sharp_read(read: Callable[[Tensor, Tensor, float], Tensor]) -> None:
    """Check a content-based memory read with a sharpness parameter.

    Args:
        read: maps a memory (slots, width), a key (width,) and a sharpness to a vector (width,).
    """
    memory, key = torch.tensor([[2.0, 0], [0, 3], [-1, 0]]), torch.tensor([5.0, 0])
    uniform = read(memory, key, 0.0)
    _assert_close(uniform, [1 / 3, 1], "with a sharpness of 0 all slots count alike")
    _assert_close(read(memory, key, 50.0), [2, 0], "with a sharpness of 50")
    # The cosine similarities are 1, 0 and -1, so the weights are in the ratio 4 : 2 : 1.
    _assert_close(read(memory, key, math.log(2)), [1, 6 / 7], "with a sharpness of log 2")


def check_soft_inconsistency(score: Callable[[Tensor, Tensor], Tensor]) -> None:
    """Check an inconsistency score that is computed from probabilities.

    Args:
        score: maps logits (seeds, cases, 2) and labels (cases,) to scores (seeds,).
    """
    label = torch.tensor([1, 0, 0])
    positive = torch.tensor([[0.9, 0.2, 0.1], [0.1, 0.8, 0.9], [0.5, 0.5, 0.5], [1.0, 1.0, 0.0]])
    logits = torch.stack([1 - positive, positive], dim=2).clamp(min=1e-9).log() + 3
    _assert_close(score(logits, label), [0.4 / 3, 2.6 / 3, 0.5, 1 / 3], "for four seeds")


def check_conv_gru(step: Callable[[Tensor, Tensor, nn.Module, nn.Module], Tensor]) -> None:
    """Check one step of a convolutional GRU.

    Args:
        step: maps the input, the state, and the gate and candidate convolutions to the next state.
    """
    x, h = torch.randn(2, 1, 4, 5), torch.randn(2, 3, 4, 5)
    gates, candidate = nn.Conv2d(4, 6, 3, padding=1), nn.Conv2d(4, 3, 3, padding=1)
    saturated_gates = copy.deepcopy(gates)
    nn.init.constant_(saturated_gates.get_parameter("bias"), -50)
    state = step(x, h, saturated_gates, candidate)
    _assert_close(state, h, "with the update gate shut the state must stay")
    update, reset = gates(torch.cat([x, h], dim=1)).sigmoid().chunk(2, dim=1)
    expected = h.lerp(candidate(torch.cat([x, reset * h], dim=1)).tanh(), update)
    _assert_close(step(x, h, gates, candidate), expected, "on random input")


def check_top_k_pooling(pool: Callable[[Tensor, int], Tensor]) -> None:
    """Check top-k pooling for multiple instance learning.

    Args:
        pool: maps logits (scans, slices) and k to the mean of each scan's k largest logits.
    """
    logits = torch.tensor([[1.0, 5, -2, 3], [0, -1, -4, -3]])
    for k, expected in {1: [5, 0], 2: [4, -0.5], 4: [1.75, -2]}.items():
        _assert_close(pool(logits, k), expected, f"for k = {k}")


def check_box_iou(compute_iou: Callable[[Tensor, Tensor], Tensor]) -> None:
    """Check the intersection over union of two boxes.

    Args:
        compute_iou: maps two boxes to a ratio. A box is its two extreme corners, shape (2, 3).
    """
    box = torch.tensor([[0.0, 0, 0], [2, 2, 2]])
    for shift, expected, hint in (
        (0, 1.0, "for equal boxes it should be 1"),
        (1, 1 / 15, "the union counts the intersection once"),
        (3, 0.0, "for disjoint boxes it should be 0"),
    ):
        _assert_close(compute_iou(box, box + shift), expected, hint)


def check_tversky_loss(index: Callable[[Tensor, Tensor, float], Tensor]) -> None:
    # The soft counts are 1.5 true positives, 0.5 false negatives and 1 false positive.
    """Check the Tversky index.

    Args:
        index: maps probabilities, a mask of the same shape and the weight of false negatives to
            the index.
    """
    predicted, mask = torch.tensor([1.0, 0.5, 1.0, 0.0]), torch.tensor([1.0, 1.0, 0.0, 0.0])
    for weight, expected, hint in (
        (0.5, 2 / 3, "with a weight of 0.5 it should be the Dice"),
        (1.0, 0.75, "with a weight of 1 only what is missed counts"),
        (0.0, 0.6, "with a weight of 0 only what is wrongly drawn counts"),
    ):
        _assert_close(index(predicted, mask, weight), expected, hint)
