"""Store binary scikit-learn classifiers as arrays, which load in any version without pickle."""

from typing import Any

import numpy as np
from scipy.special import expit
from sklearn.ensemble import VotingClassifier
from sklearn.pipeline import Pipeline

Arrays = dict[str, np.ndarray]


def export_estimator(estimator: Any) -> Arrays:
    """Convert a fitted estimator to arrays.

    Args:
        estimator: A pipeline of a scaler and a logistic regression, a forest, or a soft
            `VotingClassifier` of one of each.

    Returns:
        The arrays for `predict_probability`. Their names are keys in saved models.
    """
    if isinstance(estimator, VotingClassifier):
        linear, forest = map(export_estimator, estimator.estimators_)
        return linear | forest
    if isinstance(estimator, Pipeline):
        scaler, regression = estimator.named_steps.values()
        weights = regression.coef_[0] / scaler.scale_
        return {"weights": weights, "bias": regression.intercept_ - weights @ scaler.mean_}
    trees = [member.tree_ for member in estimator.estimators_]
    roots = np.cumsum([0, *(tree.node_count for tree in trees[:-1])])
    children = []
    for tree, root in zip(trees, roots, strict=True):
        pairs = np.column_stack([tree.children_left, tree.children_right])
        # A leaf is its own child, so that all trees can be traversed together.
        children.append(root + np.where(pairs < 0, np.arange(tree.node_count)[:, None], pairs))
    return {
        "roots": roots,
        "children": np.concatenate(children),
        "feature": np.concatenate([tree.feature.clip(min=0) for tree in trees]),
        "threshold": np.concatenate([tree.threshold for tree in trees]),
        "share": np.concatenate([tree.value[:, 0, 1] for tree in trees]),
    }


def predict_probability(arrays: Arrays, features: np.ndarray) -> np.ndarray:
    """Evaluate an exported estimator.

    Args:
        arrays: The result of `export_estimator`.
        features: Shape (n, features).

    Returns:
        The probability of label 1, shape (n,).
    """
    probabilities = []
    if "weights" in arrays:
        probabilities.append(expit(features @ arrays["weights"] + arrays["bias"]))
    if "roots" in arrays:
        nodes, previous_nodes = np.tile(arrays["roots"], (len(features), 1)), None
        while not np.array_equal(nodes, previous_nodes):  # type: ignore[arg-type]
            values = np.take_along_axis(features.astype(np.float32), arrays["feature"][nodes], 1)
            goes_right = values > arrays["threshold"][nodes]
            nodes, previous_nodes = arrays["children"][nodes, goes_right.astype(int)], nodes
        probabilities.append(arrays["share"][nodes].mean(1))
    return np.mean(probabilities, axis=0)
