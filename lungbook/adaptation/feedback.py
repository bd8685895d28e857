"""Few-shot adaptation: each method builds a `FeedbackRule` from a few target labels."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.spatial.distance import cdist
from scipy.special import expit
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from lungbook.data.patch_set import PatchSet
from lungbook.models.compact import CentredNet, CompactNet
from lungbook.training.classifier import Classifier, run_network
from lungbook.training.episodes import MemoryModel
from lungbook.training.losses import as_logits
from lungbook.utils.cache import cached

SUPPORT_SIZE = 10
SAMPLING_STRATEGIES = ("random", "balanced", "errors only")

FeedbackRule = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps support sets, as indices into a pool and their labels, both of shape (draws, support size),
to the log-odds of the query cases given each support set, shape (draws, queries)."""


def sample_feedback(
    kind: str, label: np.ndarray, log_odds: np.ndarray, draw_count: int, seed: int = 0
) -> np.ndarray:
    """Sample support sets of `SUPPORT_SIZE` cases from a pool.

    Args:
        kind: One of `SAMPLING_STRATEGIES`. If there are too few errors for "errors only", the
            correct cases with the smallest margins complete the set.
        label: The pool's labels, 0 or 1, shape (n,).
        log_odds: The model's predictions for the pool, shape (n,).
        draw_count: Number of support sets.
        seed: Seeds the sampling.

    Returns:
        Indices into the pool, shape (draw_count, min(SUPPORT_SIZE, n)).
    """
    rng, support_size = (
        np.random.default_rng([seed, SAMPLING_STRATEGIES.index(kind)]),
        min(SUPPORT_SIZE, len(label)),
    )
    margin = log_odds * (2 * label - 1)

    def sample_once() -> np.ndarray:
        order = rng.permutation(len(label))
        class_rank = np.where(label[order], label[order].cumsum(), (1 - label[order]).cumsum())
        rank = {
            "random": 0 * class_rank,
            "balanced": class_rank,
            "errors only": margin[order].clip(0),
        }[kind]
        return rng.permutation(order[np.argsort(rank, kind="stable")[:support_size]])

    return np.array([sample_once() for _ in range(draw_count)])


def make_identity_rule(model: Classifier, scored: PatchSet) -> FeedbackRule:
    """Build the baseline that ignores the feedback.

    Args:
        model: The classifier.
        scored: The query patches.

    Returns:
        A rule that returns the model's log-odds for every support set.
    """
    log_odds = model.log_odds(scored)
    return lambda draws, _: np.tile(log_odds, (len(draws), 1))


def make_memory_rule(
    learner: MemoryModel,
    model: Classifier,
    pool: PatchSet,
    scored: PatchSet,
    *,
    merged: bool = False,
) -> FeedbackRule:
    """Build a rule that presents the support set to a memory network as an episode.

    Args:
        learner: A memory network trained on the features of `model`.
        model: The feature extractor.
        pool: The patches that the support sets index.
        scored: The query patches.
        merged: Add the log-odds of `model` to those of the memory network.

    Returns:
        The rule.
    """
    pool_features, queries = model.features(pool), model.features(scored)
    prior = model.log_odds(scored) if merged else 0
    return lambda draws, labels: (
        prior + _compute_memory_log_odds(learner, pool_features[draws], labels, queries)
    )


@cached
def _compute_memory_log_odds(
    learner: MemoryModel, support: np.ndarray, labels: np.ndarray, queries: np.ndarray
) -> np.ndarray:
    logits = learner.logits(support, labels, queries)
    return logits[:, :, 1] - logits[:, :, 0]


def make_prototype_rule(
    model: Classifier, source: PatchSet, pool: PatchSet, scored: PatchSet
) -> FeedbackRule:
    """Build a nearest-centroid rule in feature space, as in prototypical networks.

    Args:
        model: The feature extractor.
        source: Labelled patches that supply the centroid of a class absent from the support set.
        pool: The patches that the support sets index.
        scored: The query patches.

    Returns:
        The rule.
    """
    pool_features, queries, source_features = (
        model.features(part) for part in (pool, scored, source)
    )
    source_means = [source_features[source.label == c].mean(0) for c in (0, 1)]

    def score_draw(features: np.ndarray, label: np.ndarray) -> np.ndarray:
        means = [features[label == c].mean(0) if c in label else source_means[c] for c in (0, 1)]
        distance = cdist(queries, means, "sqeuclidean")
        return (distance[:, 0] - distance[:, 1]) / (2 * source_features.var(0).sum())

    return lambda draws, labels: np.array(list(map(score_draw, pool_features[draws], labels)))


def make_linear_probe_rule(model: Classifier, pool: PatchSet, scored: PatchSet) -> FeedbackRule:
    """Build a logistic regression on the features, with a weak prior centred on the model's head.

    Args:
        model: The classifier.
        pool: The patches that the support sets index.
        scored: The query patches.

    Returns:
        The rule.
    """
    pool_features, queries = model.features(pool), model.features(scored)
    pool_log_odds, prior = model.log_odds(pool), model.log_odds(scored)
    centre, variance = queries.mean(0), queries.var(0).sum() or 1

    def compute_kernel(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return 4 * (1 + (first - centre) @ (second - centre).T / variance)

    def score_draw(draw: np.ndarray, label: np.ndarray) -> np.ndarray:
        """Add the MAP estimate, which is solved in its dual form, to the model's log-odds."""
        gram = compute_kernel(pool_features[draw], pool_features[draw])
        weight, alpha = _compute_class_weights(label), np.zeros(len(draw))
        # Bound the logistic curvature by 1/4. Unlike Newton's method, this cannot overshoot.
        preconditioner = np.linalg.inv(np.eye(len(draw)) + weight[:, None] * gram / 4)
        for _ in range(100):
            alpha += preconditioner @ (
                weight * (label - expit(pool_log_odds[draw] + gram @ alpha)) - alpha
            )
        return prior + compute_kernel(queries, pool_features[draw]) @ alpha

    return lambda draws, labels: np.array(list(map(score_draw, draws, labels)))


def _compute_class_weights(label: np.ndarray) -> np.ndarray:
    """Weight the cases so that each class has half of the total, as the scores assume."""
    return len(label) / 2 / np.bincount(label, minlength=2)[label]


def make_fine_tuning_rule(model: Classifier, pool: PatchSet, scored: PatchSet) -> FeedbackRule:
    """Build a rule that fine-tunes the last two convolutions and the head for ten Adam steps.

    Args:
        model: The classifier. Each support set trains a copy, with frozen BatchNorm statistics.
        pool: The patches that the support sets index.
        scored: The query patches.

    Returns:
        The rule.
    """
    prior = model.log_odds(scored)
    return lambda draws, labels: (
        prior + _compute_fine_tuning_changes(model, pool, scored, draws, labels)
    )


@cached
def _compute_fine_tuning_changes(
    model: Classifier, pool: PatchSet, scored: PatchSet, draws: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """The change in `scored`'s log-odds after fine-tuning on each draw, shape (draws, cases)."""
    network: Any = model.network.eval()
    slope, intercept = model.calibration
    device = model.hardware.device
    # A compact network's frozen layers are computed once. Other networks run in full.
    is_compact = type(network) in (CompactNet, CentredNet)

    @torch.no_grad()
    def compute_inputs(patches: PatchSet) -> list[Tensor]:
        images = (image.to(device) for image in model.batches(patches))
        return [network.forward_trunk(image) if is_compact else image for image in images]

    def compute_log_odds(tuned: Any, inputs: Tensor) -> Tensor:
        outputs = tuned.forward_tail(inputs) if is_compact else run_network(tuned, inputs)
        return slope * as_logits(outputs) + intercept

    @torch.no_grad()
    def score_queries(tuned: nn.Module) -> np.ndarray:
        return torch.cat([compute_log_odds(tuned, part) for part in queries]).cpu().numpy()

    used_rows, indices = np.unique(draws, return_inverse=True)
    support, queries = torch.cat(compute_inputs(pool[used_rows])), compute_inputs(scored)
    tuned_log_odds = []
    for draw, label in zip(indices.reshape(draws.shape), labels, strict=True):
        tuned = copy.deepcopy(network)
        optimizer = torch.optim.Adam(_unfreeze_last_layers(tuned), 1e-4, fused=True)
        target, weight = (
            torch.tensor(v).float().to(device) for v in (label, _compute_class_weights(label))
        )
        for _ in range(10):
            optimizer.zero_grad()
            log_odds = compute_log_odds(tuned, support[draw])
            binary_cross_entropy_with_logits(log_odds, target, weight).backward()
            optimizer.step()
        tuned_log_odds.append(score_queries(tuned))
    return np.array(tuned_log_odds) - score_queries(network)


def _unfreeze_last_layers(network: nn.Module) -> list[Tensor]:
    """Leave only the last two convolutions and all later layers trainable; return their weights."""
    layers = list(network.requires_grad_(False).modules())
    convolutions = [i for i, layer in enumerate(layers) if isinstance(layer, nn.Conv2d | nn.Conv3d)]
    last_layers = layers[min(convolutions[-2:], default=0) :]
    return [w.requires_grad_() for layer in last_layers for w in layer.parameters(recurse=False)]
