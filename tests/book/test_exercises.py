"""The checks reject common mistakes. `test_book` verifies that they accept the solutions."""

import pytest
import torch
from monai.networks.layers import Conv, Norm
from torch import nn

from lungbook.book import exercises


def make_block_without_shortcut(dims, channels):
    def make_layers():
        return Conv["conv", dims](channels, channels, 3, padding=1), Norm["batch", dims](channels)

    return nn.Sequential(*make_layers(), nn.ReLU(), *make_layers(), nn.ReLU())


def step_without_reset_gate(x, h, gates, candidate):
    z = gates(torch.cat([x, h], 1)).sigmoid()[:, :3]
    return (1 - z) * h + z * candidate(torch.cat([x, h], 1)).tanh()


@pytest.mark.parametrize(
    ("check", "answer"),
    [
        (exercises.check_basic_block, make_block_without_shortcut),
        (exercises.check_dilated_field, lambda layers: 1 + sum((k - 1) * d for k, _, d in layers)),
        (
            exercises.check_sharp_read,
            lambda slots, key, beta: (beta * slots @ key).softmax(0) @ slots,
        ),
        (exercises.check_soft_inconsistency, lambda logits, _: logits.softmax(2)[:, :, 0].mean(1)),
        (exercises.check_conv_gru, step_without_reset_gate),
        (exercises.check_top_k_pooling, lambda logits, k: logits[:, :k].mean(1)),
        (exercises.check_top_k_pooling, lambda logits, k: None),
        (exercises.check_tversky_loss, lambda p, mask, _: 2 * p @ mask / (p + mask).sum()),
    ],
)
def test_wrong_answer_gets_a_hint(check, answer):
    feedback = exercises.grade_exercise(check, answer)
    assert feedback.startswith("Not right yet")
    assert "raised" not in feedback


def test_exception_in_an_answer_is_reported():
    assert "raised ZeroDivisionError" in exercises.grade_exercise(
        exercises.check_dilated_field, lambda _: 1 / 0
    )


@pytest.mark.parametrize(
    ("pool", "expected"),
    [
        (lambda logits, k: logits.topk(k).values.mean(1), "Right."),
        (
            lambda logits, k: logits.topk(k).values.sum(1),
            "Not right yet: you have 8 where 4 is right (for k = 2).",
        ),
        (lambda logits, k: logits, "Not right yet: for k = 1, the shape is (2, 4), not (2,)."),
    ],
)
def test_feedback_names_the_largest_error_or_the_shape(pool, expected):
    assert exercises.grade_exercise(exercises.check_top_k_pooling, pool) == expected
