"""The training loop, with checkpoints and caching. Callers supply the batches and the loss."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from lungbook.errors import InputError
from lungbook.models.fast import accelerate, is_library_code
from lungbook.models.fast.graphs import CudaGraphStep
from lungbook.utils import cache
from lungbook.utils.hardware import Hardware
from lungbook.utils.progress import track_progress

CHECKPOINT_SECONDS = 20.0
WARM_UP_FRACTION = 0.1
VALIDATION_COUNT = 8


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The hyperparameters of AdamW training.

    The length is in steps, never in seconds, so that results do not depend on the machine's speed.

    Args:
        steps: The number of optimizer steps.
        batch_size: The number of cases per step.
        learning_rate: The peak rate. It rises linearly over the first tenth of the steps, and
            then decays linearly to zero.
        weight_decay: AdamW's decoupled weight decay.

    Example:
        >>> Schedule(steps=500, learning_rate=3e-3)
        Schedule(steps=500, batch_size=32, learning_rate=0.003, weight_decay=0.0)
    """

    steps: int
    batch_size: int = 32
    learning_rate: float = 1e-3
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        if not (self.steps >= 1 and self.steps % 1 == 0 and self.batch_size >= 1):
            raise InputError(f"steps and batch_size must be integers >= 1, got {self}.")
        if not (0 <= self.learning_rate < np.inf and self.weight_decay >= 0):
            raise InputError(f"learning_rate and weight_decay must be finite and >= 0, got {self}.")

    def get_learning_rate(self, step: int) -> float:
        """Return the learning rate after linear warm-up and decay.

        Args:
            step: The step index, from 0.

        Returns:
            The learning rate at the middle of that step.
        """
        progress = (step + 0.5) / self.steps
        warm_up, decay = progress / WARM_UP_FRACTION, (1 - progress) / (1 - WARM_UP_FRACTION)
        return self.learning_rate * min(warm_up, decay)


@dataclass
class History:
    """The record of one training.

    Attributes:
        losses: The training loss at each step.
        seconds: The duration of the original training, also for a result from the cache.
        validation_history: The validation metrics, by the number of completed steps.
        kept_step: The step count at which the returned weights were taken.
    """

    losses: list[float] = field(default_factory=list)
    seconds: float = field(default=0.0, compare=False)
    validation_history: dict[int, dict[str, float]] = field(default_factory=dict)
    kept_step: int = 0

    def __repr__(self) -> str:
        last_loss = f", last loss {self.losses[-1]:.3g}" if self.losses else ""
        count = len(self.validation_history)
        return f"<History: {len(self.losses):,} steps{last_loss}, {count} validations>"

    @property
    def validation(self) -> pd.DataFrame:
        """The validation curve, with one row for each of up to eight steps."""
        rows = self.validation_history.items()
        return pd.DataFrame([{"step": step, **metrics} for step, metrics in rows])

    @property
    def best_step(self) -> int:
        """The step with the lowest validation loss."""
        return min(self.validation_history, key=lambda step: self.validation_history[step]["loss"])


def train_network(
    network: nn.Module,
    *,
    key: object,
    sample_batch: Callable[[np.random.Generator], tuple[Tensor, ...]],
    loss: Callable[..., Tensor],
    schedule: Schedule,
    seed: int,
    hardware: Hardware,
    capturable: bool = False,
    validate: Callable[[nn.Module], dict[str, float]] | None = None,
    keep_best: bool = False,
    description: str = "training",
) -> History:
    """Train a network in place with AdamW, or resume or load that training from the cache.

    Args:
        network: The network. It ends on the device, in evaluation mode.
        key: The cache key: the caller, and everything that `sample_batch` and `loss` depend on.
        sample_batch: Samples one batch from a random generator, as tensors on any device.
        loss: Takes the network and those tensors, on the training device, and returns a scalar.
        schedule: The number of steps and the optimizer's hyperparameters.
        seed: Seeds NumPy's generator and torch at each step.
        hardware: The device and precision.
        capturable: Whether `loss` runs the same kernels at each step, so that it can be captured
            in a CUDA graph.
        validate: Returns metrics of the network, in evaluation mode, at eight evenly spaced steps.
        keep_best: End with the weights for which `validate` returned the lowest "loss".
        description: Labels the progress bar and errors.

    Returns:
        The training losses and validation metrics.
    """
    if not any(weight.requires_grad for weight in network.parameters()):
        raise InputError(f"{description} has no weight to train. Leave a layer unfrozen.")
    # The untrained network is part of the key: it covers the architecture and pretrained weights.
    settings = schedule, seed, hardware, validate, keep_best, torch.get_float32_matmul_precision()
    with cache.lock_entry("networks", train_network, key, network, settings) as checkpoint:
        hardware.move_network(network)
        description += f" (not cached: {checkpoint.reason})" if checkpoint.reason else ""
        state = checkpoint.load() or {"history": History(), "network": network.state_dict()}
        history: History = state["history"]
        network.load_state_dict(state["network"])
        steps = range(len(history.losses), schedule.steps)
        if not steps:
            network.eval()
            return history

        accelerated = accelerate(network) if is_library_code(*network.modules()) else network
        _set_training_mode(accelerated)
        optimizer, learning_rate = _make_optimizer(accelerated, schedule, state.get("optimizer"))

        def run_step(*batch: Tensor) -> Tensor:
            optimizer.zero_grad()
            value = loss(accelerated, *batch)
            value.backward()
            optimizer.step()
            return value.detach()

        use_graph = capturable and hardware.device == "cuda"
        take_step = CudaGraphStep(run_step) if use_graph else run_step
        pending_losses: list[Tensor] = []  # Reading each loss would synchronise the GPU.
        checkpoint_time = time.perf_counter()
        with hardware.make_deterministic():
            for step in track_progress(steps, description):
                # Seed each step, so that a resumed run is identical to an uninterrupted one.
                rng = np.random.default_rng([seed, step])
                hardware.set_seed(int(rng.integers(2**63)))
                learning_rate.fill_(schedule.get_learning_rate(step))
                pending_losses.append(take_step(*map(hardware.move_tensor, sample_batch(rng))))
                step_count = step + 1

                if validate and step_count * VALIDATION_COUNT % schedule.steps < VALIDATION_COUNT:
                    with torch.no_grad():
                        history.validation_history[step_count] = validate(accelerated.eval())
                    _set_training_mode(accelerated)
                    if keep_best and history.best_step == step_count:
                        state["best"] = copy.deepcopy(network.state_dict())
                        history.kept_step = step_count

                is_finished = step_count == schedule.steps
                if is_finished or time.perf_counter() - checkpoint_time > CHECKPOINT_SECONDS:
                    history.losses += torch.stack(pending_losses).tolist()
                    history.seconds += time.perf_counter() - checkpoint_time
                    if not np.isfinite(history.losses).all():
                        raise FloatingPointError(f"{description}: the loss is NaN or infinite.")
                    if is_finished:
                        network.load_state_dict(state.pop("best", network.state_dict()))
                        history.kept_step = history.kept_step or step_count
                    state["network"] = network.state_dict()
                    state["optimizer"] = None if is_finished else optimizer.state_dict()
                    checkpoint.store(state)
                    pending_losses, checkpoint_time = [], time.perf_counter()
    network.eval()
    return history


def _set_training_mode(network: nn.Module) -> None:
    """Call `network.train()`, but keep the BatchNorm statistics of frozen modules fixed."""
    network.train()
    for part in network.modules():
        trainable = [weight.requires_grad for weight in part.parameters()]
        if trainable and not any(trainable):
            for layer in part.modules():
                if getattr(layer, "track_running_stats", False):
                    layer.eval()


def _make_optimizer(
    network: nn.Module, schedule: Schedule, state: dict[str, Any] | None
) -> tuple[torch.optim.AdamW, Tensor]:
    """Return AdamW and its learning rate, which is a tensor so that a CUDA graph sees it change."""
    learning_rate = torch.zeros((), device=next(network.parameters()).device)
    optimizer = torch.optim.AdamW(
        network.parameters(),
        learning_rate,
        weight_decay=schedule.weight_decay,
        fused=True,
        capturable=learning_rate.is_cuda,
    )
    if state:
        optimizer.load_state_dict(state)
        optimizer.param_groups[0]["lr"] = learning_rate
    return optimizer, learning_rate
