"""A widget that updates predictions as the user labels cases. It needs a running kernel."""

from collections.abc import Mapping

import ipywidgets as widgets
import numpy as np
from scipy.special import expit

from lungbook.adaptation.feedback import FeedbackRule
from lungbook.ct.hounsfield import to_8_bit
from lungbook.data.patch_set import PatchSet
from lungbook.views.stacks import encode_png


class Corrector(widgets.VBox):
    """Show each case with its current score and a dropdown for its label.

    Args:
        cases: the patches to show.
        rules: adaptation rules by name, each built with `cases` as its pool and its scored cases.
        initial_logits: the log-odds without feedback, of shape (cases,).
    """

    def __init__(
        self, cases: PatchSet, rules: Mapping[str, FeedbackRule], initial_logits: np.ndarray
    ) -> None:
        self._rules, self._initial_scores = rules, expit(initial_logits)
        self._labels: dict[int, int] = {}
        self._method = widgets.Dropdown(options=list(rules), description="method")
        options = [("no label", -1), *((name, c) for c, name in enumerate(cases.origin.classes))]
        self._dropdowns, self._captions, cards = [], [], []
        for row, pixels in zip(cases.rows, to_8_bit(cases.plane("axial").hu), strict=True):
            image = widgets.Image(value=encode_png(pixels), width=130)
            caption = widgets.HTML()
            dropdown = widgets.Dropdown(options=options, layout={"width": "130px"})
            self._captions.append(caption)
            self._dropdowns.append(dropdown)
            cards.append(widgets.VBox([image, widgets.Label(f"row {row}"), caption, dropdown]))
        super().__init__([self._method, widgets.HBox(cards, layout={"flex_flow": "row wrap"})])
        for control in (self._method, *self._dropdowns):
            control.observe(self._update_scores, "value")
        self._update_scores()

    def _update_scores(self, _: object = None) -> None:
        # A memory network is order-dependent, so keep the labels in their order of entry.
        selected = {i: menu.value for i, menu in enumerate(self._dropdowns) if menu.value >= 0}
        self._labels = {i: selected[i] for i in [*self._labels, *selected] if i in selected}
        scores = self._initial_scores
        if self._labels:
            indices, labels = np.array(list(self._labels.items())).T
            scores = expit(self._rules[self._method.value](indices[None], labels[None])[0])
        changes = scores - self._initial_scores
        for caption, score, change in zip(self._captions, scores, changes, strict=True):
            caption.value = f"score <b>{score:.2f}</b> ({change:+.2f})"
