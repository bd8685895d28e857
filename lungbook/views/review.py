"""A widget for blinded label review.

The browser receives only a case's pixels, spacing and position in the queue, and never its label.
"""

import hashlib
from functools import lru_cache
from html import escape
from pathlib import Path
from typing import Any

from lungbook.data.answers import ANSWERS, REASONS, AnswerLog, AnswerRecord
from lungbook.data.origin import Origin
from lungbook.data.patch_set import PatchSet
from lungbook.errors import InputError
from lungbook.views.stacks import render_button, render_radio_group, render_viewer
from lungbook.views.viewer import ViewerWidget, make_plane_stacks

NAME_PROMPT = "Type your name and press Enter. The same name resumes a review."


class Review(ViewerWidget):
    """A Jupyter widget in which a reviewer labels each patch as nodule, non-nodule or unsure.

    Each answer is saved immediately. A review resumes at the reviewer's first unanswered case.

    Args:
        patches: the cases, including any controls. Their order has no effect.
        reviewer: the reviewer's name. If it is empty, the widget prompts for one.
        folder: the directory in which answers are saved.

    Example:
        >>> import lungbook
        >>> patches = lungbook.load_nodules("phantoms", profile="smoke")[:3]
        >>> review = lungbook.Review(patches, reviewer="Ann")  # Display it in a notebook.
        >>> "Case 1 of 3" in review.page["html"]
        True
    """

    def __init__(
        self, patches: PatchSet, reviewer: str = "", folder: str | Path = "reviews"
    ) -> None:
        super().__init__()
        self._patches, self._directory = patches, folder
        self._rows = dict(zip(patches.digests[patches.rows].tolist(), patches.rows, strict=True))
        self._render_cached_images = lru_cache(3)(self._render_images)
        self._version = self._failure_count = 0
        self._start_session(reviewer)
        self.on_msg(lambda _, message, __: self._handle_action(message))

    def _handle_action(self, message: dict[str, Any]) -> None:
        """Handle a browser message with the keys `action`, `version`, `reviewer` and `reason`."""
        action = message["action"]
        if action == "reviewer":
            self._start_session(message["reviewer"])
        elif message["version"] != self._version:
            return  # The message refers to a case that is no longer displayed.
        elif action in ANSWERS:
            if self._save_answer(action, message["reason"]):
                self._show_case(self._count_answered())
        elif action == "reason" and (saved := self._get_saved_answer()):
            if self._save_answer(saved["answer"], message["reason"]):
                self._update_page("The reason is saved.")
        elif action == "back":
            self._show_case(self._index - 1)
        elif action == "next":
            self._show_case(self._index + 1)

    def _start_session(self, reviewer: str) -> None:
        self._reviewer = reviewer
        self._queue: list[str] = []
        self._answers: dict[str, AnswerRecord] = {}
        if not reviewer.strip():
            return self._show_case(0, NAME_PROMPT)
        try:
            self._log = AnswerLog(reviewer, self._directory)
            self._answers = self._log.read()
        except InputError as error:
            return self._show_case(0, str(error))
        answered = [case for case in self._answers if case in self._rows]
        pending = [case for case in self._rows if case not in self._answers]
        # Order by a hash of reviewer and content: it reveals no label, and is stable on resuming.
        pending.sort(key=lambda case: hashlib.sha256((self._log.person + case).encode()).digest())
        self._queue = answered + pending
        self._show_case(len(answered), "" if self._queue else "There are no cases to review.")

    def _count_answered(self) -> int:
        return sum(case in self._answers for case in self._queue)

    def _get_saved_answer(self) -> AnswerRecord:
        """Return the latest answer to the displayed case, or an empty dict."""
        return self._answers.get(self._queue[self._index], {})

    def _save_answer(self, answer: str, reason: str) -> bool:
        case = self._queue[self._index]
        try:
            self._answers[case] = self._log.add(case, answer, reason)
        except OSError as error:
            # The count makes `page` change. The browser keeps its controls disabled until it does.
            self._failure_count += 1
            alert = f"Not saved, at attempt {self._failure_count} ({error}). Answer again."
            self._update_page(alert)
            return False
        return True

    def _show_case(self, index: int, alert: str = "") -> None:
        self._index = min(max(index, 0), self._count_answered())
        self._version += 1
        self._failure_count = 0
        self._update_page(alert)
        # Prefetch the next case while the reviewer reads this one.
        if self._index + 1 < len(self._queue):
            self._render_cached_images(self._queue[self._index + 1])

    def _update_page(self, alert: str) -> None:
        name = f'<label>reviewer <input name="reviewer" value="{escape(self._reviewer)}"></label>'
        buttons = render_button("back", "b", "back", "" if self._index else "disabled")
        total = len(self._queue)
        if self._index < total:
            status, case = f"Case {self._index + 1} of {total}", self._render_case()
            attributes = "" if self._get_saved_answer() else "disabled"
            buttons += render_button("next", "n", "next", attributes)
        else:
            status, case = f"All {total} cases are saved." if total else "", ""
        navigation = f'<fieldset class="lungbook-row">{buttons}</fieldset>' if total else ""
        html = (
            f'<div class="lungbook-row">{name}{navigation}<span role="status">{status}</span></div>'
            f'{case}<div role="alert">{escape(alert)}</div>'
        )
        self.page = {"html": html, "version": self._version}

    def _render_images(self, case: str) -> str:
        row = self._rows[case]
        stacks = make_plane_stacks(self._patches.pixels[row], self._patches.voxel_mm[row])
        return render_viewer(stacks)

    def _render_case(self) -> str:
        saved = self._get_saved_answer()
        # The log stores label 1 as "nodule", whatever the patch set's class names are.
        negative, positive = classes = self._patches.origin.classes
        question = "a lung nodule" if classes == Origin.classes else f"{positive} or {negative}"
        labels = {"nodule": positive, "non-nodule": negative, "unsure": "unsure"}
        buttons = ""
        for key, (answer, label) in enumerate(labels.items(), 1):
            pressed = "true" if answer == saved.get("answer") else "false"
            buttons += render_button(label, str(key), answer, f'aria-pressed="{pressed}"')
        reason = saved.get("reason", "")
        options = {value: value or "none" for value in (*REASONS, reason)}
        reasons = render_radio_group("reason", "r", options, reason)
        return (
            f'<div class="lungbook-question">Is the marked structure, at the centre, '
            f"{escape(question)}?</div>{self._render_cached_images(self._queue[self._index])}"
            f'<fieldset class="lungbook-row">{reasons}</fieldset>'
            f'<fieldset class="lungbook-row lungbook-answers">{buttons}</fieldset>'
        )
