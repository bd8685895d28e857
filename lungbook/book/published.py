"""The papers' published figures, loaded from `book/claims.toml`, which cites their sources."""

import tomllib

import pandas as pd

from lungbook.utils.files import get_shipped_directory

CLAIMS_PATH = get_shipped_directory("book") / "claims.toml"
PAPER_DATA = tomllib.loads(CLAIMS_PATH.read_text("utf-8"))
_NODULES, _EMPHYSEMA = PAPER_DATA["nodules"], PAPER_DATA["emphysema"]

NODULE_PREVALENCE = _NODULES["prevalence"]
TABLE_1 = pd.DataFrame.from_dict(_NODULES["table_1"], "index")
RESNET_ERROR = _NODULES["table_1"]["resnet_3d"]["error"]
TABLE_2 = _NODULES["table_2"] | {
    "error_ratio": _NODULES["table_1"]["radial"]["error"] / RESNET_ERROR
}
TABLE_3 = {
    model: {int(instance): accuracy for instance, accuracy in row.items()}
    for model, row in _NODULES["table_3"].items()
}
FIGURE_4 = _NODULES["figure_4"]
MISMATCH_COUNTS = tuple(_NODULES["mismatch_counts"])
MISMATCH = MISMATCH_COUNTS[0] / MISMATCH_COUNTS[1]
RELABELLED = _NODULES["relabelled_counts"][0] / _NODULES["relabelled_counts"][1]

EMPHYSEMA = pd.DataFrame.from_dict(_EMPHYSEMA["table_1"], "index", dtype=float)
# The published F1 does not follow from the test set's class counts, so derive the one that does.
_POSITIVES, _NEGATIVES = _EMPHYSEMA["test_counts"]
_TRUE_POSITIVES = EMPHYSEMA["sensitivity"] * _POSITIVES
_FALSE_POSITIVES = (1 - EMPHYSEMA["specificity"]) * _NEGATIVES
EMPHYSEMA["f1"] = 2 * _TRUE_POSITIVES / (_POSITIVES + _TRUE_POSITIVES + _FALSE_POSITIVES)
