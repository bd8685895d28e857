"""Classify emphysema from lung density profiles, with models small enough for a few scans."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, logit
from sklearn.base import BaseEstimator
from sklearn.ensemble import ExtraTreesClassifier, VotingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from lungbook.ct.densitometry import summarise_profiles
from lungbook.ct.scan import ScanInput
from lungbook.data.cohort import Cohort, load_unlabelled_cohort
from lungbook.data.splits import assign_patient_folds
from lungbook.training.calibration import fit_calibration
from lungbook.training.exported import Arrays, export_estimator, predict_probability
from lungbook.training.lineage import Lineage, summarise_training
from lungbook.utils.cache import cached


def make_estimators(seed: int) -> dict[str, BaseEstimator]:
    """Make the candidate estimators for model selection.

    Args:
        seed: Seeds the trees.

    Returns:
        Unfitted estimators by name. The simplest comes first, and so wins a tie.
    """

    def make_linear_model(l2_penalty: float) -> BaseEstimator:
        regression = LogisticRegression(C=1 / l2_penalty, class_weight="balanced", max_iter=1000)
        return make_pipeline(StandardScaler(), regression)

    trees = ExtraTreesClassifier(
        100, min_samples_leaf=2, class_weight="balanced", random_state=seed
    )
    ensemble = VotingClassifier([("a", make_linear_model(3)), ("b", trees)], voting="soft")
    return {
        "stiff linear": make_linear_model(30),
        "loose linear": make_linear_model(1),
        "trees": trees,
        "linear and trees": ensemble,
    }


@dataclass(frozen=True)
class ProfileModel:
    """A fitted classifier of density profiles.

    Attributes:
        arrays: The selected estimator, from `export_estimator`.
        calibration: The slope and intercept that are applied to its logits.
        validation_auc: The out-of-fold AUC of every candidate estimator.
        trained_on: A summary of the training data.
    """

    arrays: Arrays
    calibration: tuple[float, float]
    validation_auc: pd.Series
    trained_on: dict[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        estimator = self.validation_auc.idxmax()
        return f"<ProfileModel {estimator!r}: {summarise_training(self.trained_on)}>"

    def __call__(self, cohort: Cohort | ScanInput) -> np.ndarray:
        """Predict the calibrated probability of label 1.

        Args:
            cohort: A cohort, the path of a scan or of a table of scans, or a tensor from `read_ct`.

        Returns:
            One probability per scan, shape (n,).
        """
        scans = cohort if isinstance(cohort, Cohort) else load_unlabelled_cohort(cohort)
        slope, intercept = self.calibration
        features = summarise_profiles(scans.profiles).to_numpy()
        logits = _compute_bounded_logit(predict_probability(self.arrays, features))
        return expit(slope * logits + intercept)

    def compute_slice_evidence(self, cohort: Cohort) -> np.ndarray:
        """Score each axial slab as if it were the least dense part of its scan.

        Args:
            cohort: The scans.

        Returns:
            The negative log-probability of label 0, shape (n, slabs). A slab without lung gets
            the minimum of its scan.
        """
        slabs, whole_lung = np.broadcast_arrays(*np.split(cohort.profiles, [-1], 1))
        stacked = np.stack([slabs, slabs, slabs, whole_lung], 2)
        features = summarise_profiles(stacked.reshape(-1, *stacked.shape[2:]).astype(float))
        # The calibrated score is bounded, so most slabs of a severe case would tie on it.
        healthy = 1 - predict_probability(self.arrays, features.to_numpy()).reshape(slabs.shape[:2])
        values = -np.log(healthy + 1e-300)
        return np.where(np.isnan(slabs[..., 0, 0]), values.min(1, keepdims=True), values)


def fit_profile(training: Cohort, seed: int = 0) -> ProfileModel:
    """Train an emphysema classifier on lung density profiles.

    The estimator is selected and calibrated by cross-validation over patients, since the validation
    set of a small cohort is too small for that. It also stays free for choosing a threshold.

    Args:
        training: A cohort with labels 0 and 1.
        seed: Seeds the folds and the trees.

    Returns:
        A model. Call it on a cohort or a scan for the probability of label 1, shape (n,).
    """
    cases = training.index[["patient", "label"]].astype({"patient": str})
    fold_count = min(5, cases.groupby("label")["patient"].nunique().min())
    fold = assign_patient_folds(cases["patient"], cases["label"], fold_count, seed)
    model = _select_and_fit(training.profiles, training.label, fold, seed)
    return replace(model, trained_on=Lineage().record_training(training).trained_on)


@cached
def _select_and_fit(
    profiles: np.ndarray, label: np.ndarray, fold: np.ndarray, seed: int
) -> ProfileModel:
    features = summarise_profiles(profiles)
    models, folds = make_estimators(seed), PredefinedSplit(fold)
    if len(set(fold)) == 1:  # A class with a single patient cannot be cross-validated.
        name, simplest = next(iter(models.items()))
        arrays = export_estimator(simplest.fit(features, label))
        return ProfileModel(arrays, (1.0, 0.0), pd.Series({name: 0.5}))
    logits = {}
    for name, model in models.items():
        probabilities = cross_val_predict(model, features, label, cv=folds, method="predict_proba")
        logits[name] = _compute_bounded_logit(probabilities[:, 1])
    aucs = pd.Series({name: roc_auc_score(label, values) for name, values in logits.items()})
    best = aucs.idxmax()
    arrays = export_estimator(models[best].fit(features, label))
    return ProfileModel(arrays, fit_calibration(logits[best], label), aucs)


def _compute_bounded_logit(probabilities: np.ndarray) -> np.ndarray:
    return logit(probabilities.astype(float) * 0.998 + 0.001)
