"""One resumable training run of a shipped network."""

from pathlib import Path
from typing import Any

from torch import nn

from lungbook.training.trainer import History, Schedule, train_network

SOURCES = [path.read_bytes() for path in sorted(Path(__file__).parent.parent.rglob("*.py"))]
"""Part of the cache key, which otherwise covers only the package's code."""


def train_round(network: nn.Module, task: Any, schedule: Schedule, seed: int, name: str) -> History:
    """Train a network in place, or resume from the checkpoint of an interrupted call.

    Args:
        network: the network, with its initial weights.
        task: has `hardware`, and the methods `sample_batch` and `compute_loss`.
        schedule: the steps and the optimizer's hyperparameters.
        seed: the random seed of the batches.
        name: labels the progress bar and the checkpoint.

    Returns:
        The training losses and duration.
    """
    history = train_network(
        network,
        key=(name, SOURCES),
        sample_batch=task.sample_batch,
        loss=task.compute_loss,
        schedule=schedule,
        seed=seed,
        hardware=task.hardware,
        description=name,
    )
    last_losses = history.losses[-200:]
    print(f"{name}: {history.seconds:.0f} s, loss {sum(last_losses) / len(last_losses):.3f}")
    return history
