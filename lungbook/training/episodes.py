"""Episodic training and inference for the memory-augmented network."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.special import softmax
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, embedding

from lungbook.data.arrays import as_array, as_labels
from lungbook.data.indexed import check_labels
from lungbook.errors import InputError
from lungbook.models.memory import LABEL_NORM, MemoryNetwork
from lungbook.training.lineage import summarise_network
from lungbook.training.trainer import History, Schedule, train_network
from lungbook.utils.hardware import Hardware, get_batch_scale

EPISODE_LENGTH = 20
BATCH_SIZE = 16
INSTANCES = (1, 2, 3, 4, 5, 10)
PAIRS_PER_BATCH = 256
"""(episode, query) pairs. Each has its own memory, and a batch should fit the CPU cache."""


class Episodes(NamedTuple):
    """Sequences of cases. Each array has shape (episodes, steps).

    Attributes:
        cases: Indices into the dataset.
        label: Each case's label in the dataset.
        shuffled: Its label after a random permutation of the classes, one per episode.
    """

    cases: np.ndarray
    label: np.ndarray
    shuffled: np.ndarray

    def get_targets(self, shuffle: bool) -> np.ndarray:
        """Return the labels that the network receives as feedback and must predict.

        Args:
            shuffle: Whether the classes are permuted in each episode.

        Returns:
            Class indices, shape (episodes, steps).
        """
        return self.shuffled if shuffle else self.label

    @property
    def instance(self) -> np.ndarray:
        """How often each step's class has occurred in its episode, including that step."""
        same_class = self.label[:, :, None] == self.label[:, None, :]
        return np.tril(same_class).sum(axis=2)


def sample_episodes(label: np.ndarray, count: int, rng: np.random.Generator) -> Episodes:
    """Sample episodes in which each step's class is uniformly distributed.

    Args:
        label: The dataset's class indices, shape (n,). Every class must occur.
        count: The number of episodes.
        rng: The random generator.

    Returns:
        Episodes of `EPISODE_LENGTH` steps, with cases sampled with replacement.
    """
    class_count = label.max() + 1
    step_labels = rng.integers(class_count, size=(count, EPISODE_LENGTH))
    cases = np.empty_like(step_labels)
    for class_index in range(class_count):
        is_class = step_labels == class_index
        cases[is_class] = rng.choice(np.flatnonzero(label == class_index), is_class.sum())
    permutations = rng.permuted(np.tile(np.arange(class_count), (count, 1)), axis=1)
    return Episodes(cases, step_labels, np.take_along_axis(permutations, step_labels, axis=1))


@dataclass(frozen=True)
class MemoryModel:
    """A trained memory network, with the standardisation of its inputs.

    Attributes:
        network: The network.
        mean: Subtracted from the inputs, shape (features,).
        scale: Divides the centred inputs, shape (features,).
        shuffle: Whether it was trained with label shuffling.
        hardware: The device and precision.
        history: The training losses and validation curve.
    """

    network: MemoryNetwork
    mean: np.ndarray
    scale: np.ndarray
    shuffle: bool
    hardware: Hardware
    history: History

    def __repr__(self) -> str:
        return (
            f"<MemoryModel: {summarise_network(self.network)}, {len(self.mean)} inputs, "
            f"{self.network.classes} classes, trained for {len(self.history.losses):,} steps>"
        )

    def __call__(self, support: ArrayLike, labels: ArrayLike, queries: ArrayLike) -> np.ndarray:
        """Classify queries after one episode of labelled examples.

        Args:
            support: The examples in order, shape (steps, features), or one image per step.
            labels: Their class indices, shape (steps,).
            queries: The cases to classify, shape (n, features), or n images.

        Returns:
            The probability of label 1, shape (n,), or shape (n, classes) for more than two classes.
        """
        support = as_vectors(support)
        labels = as_labels(labels, len(support), self.network.classes)
        logits = self.logits(support[None], labels[None], as_vectors(queries))
        probabilities = softmax(logits[0], axis=1)
        return probabilities[:, 1] if self.network.classes == 2 else probabilities

    @property
    def learnt(self) -> bool:
        """Whether the training loss fell below chance level; if not, outputs are meaningless."""
        losses, chance_loss = self.history.losses, np.log(self.network.classes)
        return len(losses) >= 50 and bool(np.mean(losses[-50:]) < chance_loss - 0.015)

    @torch.no_grad()
    def evaluate_episodes(self, inputs: np.ndarray, episodes: Episodes) -> np.ndarray:
        """Run episodes, and compare each prediction with its target.

        Args:
            inputs: The dataset's features, shape (n, features).
            episodes: Episodes that index `inputs`.

        Returns:
            Whether each prediction is correct, shape (episodes, steps).
        """
        targets = episodes.get_targets(self.shuffle)
        labels = torch.tensor(targets, device=self.hardware.device)
        logits = self.network(self.standardise_inputs(inputs[episodes.cases]), labels)
        return logits.argmax(dim=2).cpu().numpy() == targets

    @torch.no_grad()
    def logits(self, support: np.ndarray, labels: np.ndarray, queries: np.ndarray) -> np.ndarray:
        """Classify every query independently after each episode.

        Args:
            support: The episodes' inputs, shape (episodes, steps, features).
            labels: Their class indices, shape (episodes, steps).
            queries: Shape (queries, features).

        Returns:
            Logits of shape (episodes, queries, classes).
        """
        pair_count = PAIRS_PER_BATCH * get_batch_scale(self.hardware.device)
        chunks = self.standardise_inputs(queries).split(pair_count)
        batch_size = max(1, pair_count // max(1, len(queries)))
        logits = np.empty((len(support), len(queries), self.network.classes))
        for start in range(0, len(support), batch_size):
            batch = slice(start, start + batch_size)
            targets = torch.tensor(labels[batch], device=self.hardware.device)
            state = self.network.run(self.standardise_inputs(support[batch]), targets)[1][-1]
            parts = [
                self.network.classify_queries(state, targets[:, -1], chunk) for chunk in chunks
            ]
            logits[batch] = torch.cat(parts, dim=1).cpu().numpy()
        return logits

    def standardise_inputs(self, inputs: np.ndarray) -> Tensor:
        """Standardise inputs as in training.

        Args:
            inputs: Shape (..., features).

        Returns:
            A float32 tensor of the same shape, on the model's device.
        """
        if inputs.shape[-1] != len(self.mean):
            raise InputError(
                f"The network was trained on {len(self.mean)} features per case, got "
                f"{inputs.shape[-1]}. Pass the same features, with one row per case."
            )
        values = (inputs - self.mean) / self.scale
        return torch.tensor(values, dtype=torch.float32, device=self.hardware.device)


def as_vectors(inputs: ArrayLike) -> np.ndarray:
    """Flatten each case to a feature vector.

    Args:
        inputs: Finite numbers, shape (n, ...).

    Returns:
        A float32 array of shape (n, features).
    """
    values = as_array(inputs)
    if values.dtype.kind not in "biuf" or not values.size or not np.isfinite(values).all():
        raise InputError(
            "The inputs must be a non-empty array of finite numbers, with one row per case; got "
            f"shape {values.shape} and dtype {values.dtype}."
        )
    return values.reshape(len(values), -1).astype(np.float32)


def fit_memory_network(
    inputs: ArrayLike,
    labels: ArrayLike,
    *,
    steps: int = 300,
    shuffle: bool = True,
    memory: bool = True,
    sites: ArrayLike | None = None,
    validation: tuple[ArrayLike, ArrayLike] | None = None,
    seed: int = 0,
    hardware: Hardware | None = None,
) -> MemoryModel:
    """Train a memory-augmented network on batches of 16 episodes of 20 cases.

    Args:
        inputs: Shape (n, features), such as a CNN's features, or n images.
        labels: Class indices from 0, shape (n,).
        steps: The number of optimizer steps.
        shuffle: Permute the class labels in each episode, so that the network must use feedback.
        memory: If False, train the LSTM controller without external memory.
        sites: Each case's site, shape (n,). Each episode is then sampled from a single site.
        validation: Inputs and labels for the curve `history.validation`. They do not affect
            the weights.
        seed: Seeds the initial weights and the episodes.
        hardware: The device and precision; by default `Hardware.detect()`.

    Returns:
        A model. `model(support, labels, queries)` gives the queries' probabilities after the
        labelled examples. Check `model.learnt`, and increase `steps` if it is False.

    Example:
        >>> import lungbook
        >>> features, labels = np.random.default_rng(0).normal(size=(12, 4)), [0, 1] * 6
        >>> model = lungbook.fit_memory_network(features, labels, steps=2)
        >>> model(features[:8], labels[:8], features[8:]).shape
        (4,)
        >>> model.learnt
        False
    """
    hardware = hardware or Hardware.detect()
    vectors = as_vectors(inputs)
    label = as_labels(labels, len(vectors))
    site = np.zeros(len(label)) if sites is None else as_array(sites)
    groups = [np.flatnonzero(site == name) for name in np.unique(site)]
    class_count = max(2, int(label.max()) + 1)
    for group in groups:
        check_labels(label[group], "A memory network", class_count)

    with hardware.make_deterministic(seed):
        network = MemoryNetwork(vectors.shape[1], class_count, heads=4 if memory else 0)
    scale = vectors.std(axis=0)
    # Floor the standard deviation, so that near-constant features are not amplified.
    scale = np.maximum(scale, scale.mean() / 2 or 1)
    scale = scale * len(scale) ** 0.5 / LABEL_NORM
    model = MemoryModel(network, vectors.mean(axis=0), scale, shuffle, hardware, History())
    features = model.standardise_inputs(vectors)

    def sample_batch(rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        cases, targets = [], []
        for group_index in rng.integers(len(groups), size=BATCH_SIZE):
            episode = sample_episodes(label[groups[group_index]], 1, rng)
            cases.append(groups[group_index][episode.cases[0]])
            targets.append(episode.get_targets(shuffle)[0])
        return torch.tensor(np.array(cases)), torch.tensor(np.array(targets))

    def compute_loss(network: nn.Module, cases: Tensor, targets: Tensor) -> Tensor:
        logits = network(embedding(cases, features), targets)
        return cross_entropy(logits.flatten(0, 1), targets.flatten())

    validate = None
    if validation is not None:
        held_out = as_vectors(validation[0])
        held_out_label = as_labels(validation[1], len(held_out))
        check_labels(held_out_label, "A memory network's validation", class_count)
        validate = partial(_measure_accuracy, model, held_out, held_out_label)
    history = train_network(
        network,
        key=(fit_memory_network, vectors, label, groups, shuffle),
        sample_batch=sample_batch,
        loss=compute_loss,
        schedule=Schedule(steps=steps, batch_size=BATCH_SIZE),
        seed=seed,
        hardware=hardware,
        capturable=True,
        validate=validate,
        description="memory network",
    )
    return replace(model, history=history)


def _measure_accuracy(
    model: MemoryModel, inputs: np.ndarray, label: np.ndarray, _: nn.Module
) -> dict[str, float]:
    """Measure the accuracy over the second half of each episode, after some feedback."""
    episodes = sample_episodes(label, 100, np.random.default_rng(0))
    return {
        "accuracy": float(
            model.evaluate_episodes(inputs, episodes)[:, EPISODE_LENGTH // 2 :].mean()
        )
    }
