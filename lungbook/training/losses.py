"""Call a recipe's loss with the arguments that its type expects.

The rule, for a batch of n cases and c classes:

- torch's cross-entropy, multi-margin and NLL losses get class scores (n, c) and class indices (n,).
- MONAI's focal, Dice and Tversky losses get each case as an image of one pixel: logits (n, c, 1),
  and a label map (n, 1, 1) if they have `to_onehot_y`, else one-hot labels (n, c, 1).
- torch's element-wise losses get log-odds (n,) and float labels (n,) for two classes, and logits
  and one-hot labels (n, c) for more. Any other loss of torch or MONAI is rejected.
- Any other callable gets log-odds (n,) and float labels (n,) for two classes, and logits (n, c) and
  class indices (n,) for more.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lungbook.errors import InputError
from lungbook.training.transforms import get_name

Loss = Callable[[Tensor, Tensor], Tensor]
LOSS_MODULES = ("torch.nn.modules.loss", "torch.nn.functional", "monai.losses")
CLASS_INDEX_LOSSES = {"CrossEntropyLoss", "cross_entropy", "MultiMarginLoss", "multi_margin_loss"}
LOG_PROBABILITY_LOSSES = {"NLLLoss", "nll_loss"}
ELEMENTWISE_LOSSES = {
    *("BCEWithLogitsLoss", "binary_cross_entropy_with_logits", "MSELoss", "mse_loss"),
    *("MultiLabelSoftMarginLoss", "multilabel_soft_margin_loss", "L1Loss", "l1_loss"),
    *("SmoothL1Loss", "smooth_l1_loss", "HuberLoss", "huber_loss"),
}
MONAI_LOSSES = {
    *("FocalLoss", "DiceLoss", "DiceCELoss", "DiceFocalLoss", "TverskyLoss", "MaskedDiceLoss"),
    *("GeneralizedDiceLoss", "GeneralizedDiceFocalLoss"),
}


def cross_entropy(logits: Tensor, label: Tensor) -> Tensor:
    """Compute the default loss: binary or categorical cross-entropy.

    Args:
        logits: Log-odds of shape (n,), or class logits of shape (n, classes).
        label: Shape (n,). Floats for log-odds, else class indices.

    Returns:
        The mean loss, a scalar.
    """
    if logits.ndim == 1:
        return functional.binary_cross_entropy_with_logits(logits, label)
    return functional.cross_entropy(logits, label)


def as_logits(outputs: Tensor) -> Tensor:
    """Reduce a binary classifier's outputs to log-odds.

    Args:
        outputs: A network's outputs, shape (n, outputs).

    Returns:
        The log-odds of label 1, shape (n,), for one or two outputs. Otherwise `outputs`.
    """
    if outputs.shape[1] == 2:
        return outputs[:, 1] - outputs[:, 0]
    return outputs.squeeze(1)


def compute_loss(loss: Loss, outputs: Tensor, label: Tensor) -> Tensor:
    """Call `loss` by the rule in this module's docstring.

    Args:
        loss: A recipe's loss. A subclass or a `partial` is treated as its base class or function.
        outputs: A network's outputs, shape (n, classes), or (n, 1) for two classes.
        label: Class indices as floats, shape (n,).

    Returns:
        The loss, a scalar.

    Raises:
        InputError: If `loss` is an unsupported library loss, or does not return a scalar.
    """
    value = _call_loss(loss, outputs, label)
    if not isinstance(value, Tensor) or value.numel() != 1:
        actual = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise InputError(
            f"The loss {get_name(loss)} must return a scalar tensor, got {actual}. "
            'Use reduction="mean".'
        )
    return value.reshape(())


def _call_loss(loss: Any, outputs: Tensor, label: Tensor) -> Tensor:
    name = _get_library_loss_name(loss)
    is_binary = outputs.shape[1] <= 2
    if not name or (is_binary and name in ELEMENTWISE_LOSSES):
        with _BinaryCrossEntropyMode():
            return loss(as_logits(outputs), label if is_binary else label.long())
    logits = _to_class_logits(outputs)
    if name in CLASS_INDEX_LOSSES:
        return loss(logits, label.long())
    if name in LOG_PROBABILITY_LOSSES:
        return loss(logits.log_softmax(1), label.long())
    target = functional.one_hot(label.long(), logits.shape[1]).float()
    if name in ELEMENTWISE_LOSSES:
        return loss(logits, target)
    if name in MONAI_LOSSES:
        if not any(getattr(loss, option, True) for option in ("sigmoid", "softmax", "other_act")):
            raise InputError(f"The loss {name} gets logits, so it needs softmax=True.")
        takes_label_map = any(getattr(part, "to_onehot_y", False) for part in loss.modules())
        return loss(logits[..., None], (label[:, None] if takes_label_map else target)[..., None])
    raise InputError(
        f"The loss {name} does not take logits and class labels. Use BCEWithLogitsLoss, "
        "CrossEntropyLoss, MONAI's FocalLoss, or a function of (logits, labels)."
    )


def _get_library_loss_name(loss: Any) -> str:
    """Return the name of the torch or MONAI loss that `loss` is or derives from, if any."""
    function = getattr(loss, "func", loss)
    for source in (function, *type(function).__mro__):
        module = getattr(source, "__module__", None) or ""
        name = getattr(source, "__name__", "_")
        if module.startswith(LOSS_MODULES) and not name.startswith("_"):
            return name
    return ""


def _to_class_logits(outputs: Tensor) -> Tensor:
    """Expand log-odds (n, 1) to two logits with the same softmax. Return other shapes unchanged."""
    return outputs if outputs.shape[1] > 1 else torch.cat([-outputs, outputs], 1) / 2


class _BinaryCrossEntropyMode(TorchFunctionMode):
    """Let a custom loss pass log-odds of shape (n,) to torch's `cross_entropy`.

    Without this, torch would silently treat the batch as a single case with n classes.
    """

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func is functional.cross_entropy and args[0].ndim == args[1].ndim == 1:
            args = _to_class_logits(args[0][:, None]), args[1].long(), *args[2:]
        return func(*args, **kwargs or {})
