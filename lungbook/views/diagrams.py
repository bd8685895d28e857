"""Architecture diagrams for the lessons."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import seaborn as sns
import torch
from matplotlib.figure import Figure
from matplotlib.text import Text

from lungbook.models.memory import State
from lungbook.views import galleries, style

DATA_COLOUR, LAYER_COLOUR, STATE_COLOUR = "#eeeeee", "#cfe3f3", "#fbe3bd"


class Canvas:
    """A figure of boxes and arrows. Coordinates are in inches from the bottom left.

    Args:
        height: the figure's height in inches.
    """

    def __init__(self, height: float) -> None:
        self.figure = Figure(figsize=(style.WIDTH, height))
        self.axes = self.figure.add_axes((0, 0, 1, 1), xlim=(0, style.WIDTH), ylim=(0, height))
        self.axes.set_axis_off()

    def add_box(self, x: float, y: float, text: str, colour: str = LAYER_COLOUR) -> Text:
        """Add a rounded box.

        Args:
            x: the horizontal position of its centre.
            y: the vertical position of its centre.
            text: its label.
            colour: its fill colour.

        Returns:
            The box, for `add_arrow`.
        """
        bbox = {"boxstyle": "round,pad=0.45", "facecolor": colour, "edgecolor": "0.4"}
        return self.axes.text(x, y, text, ha="center", va="center", size=9.5, bbox=bbox)

    def add_label(self, x: float, y: float, text: str) -> None:
        """Add text without a box.

        Args:
            x: the horizontal position of its centre.
            y: the vertical position of its centre.
            text: the label.
        """
        self.axes.text(x, y, text, ha="center", va="center", size=9, color="0.25")

    def add_arrow(
        self, start: Text, end: Text, curvature: float = 0.0, arrowstyle: str = "-|>"
    ) -> None:
        """Connect two boxes.

        Args:
            start: the box at the tail.
            end: the box at the head.
            curvature: `rad` of Matplotlib's connection style `arc3`.
            arrowstyle: a Matplotlib arrow style.
        """
        arrowprops = {
            "arrowstyle": arrowstyle,
            "color": "0.25",
            "connectionstyle": f"arc3,rad={curvature}",
            "patchA": start.get_bbox_patch(),
            "patchB": end.get_bbox_patch(),
        }
        self.axes.annotate("", end.get_position(), start.get_position(), arrowprops=arrowprops)

    def add_sequence(self, y: float, texts: Sequence[str]) -> list[Text]:
        """Add a row of connected boxes, of which the first and the last are coloured as data.

        Args:
            y: the vertical position of the row.
            texts: the labels, from left to right.

        Returns:
            The boxes.
        """
        boxes = []
        for index, x in enumerate(np.linspace(0.55, style.WIDTH - 0.55, len(texts))):
            colour = LAYER_COLOUR if 0 < index < len(texts) - 1 else DATA_COLOUR
            boxes.append(self.add_box(x, y, texts[index], colour))
            if index:
                self.add_arrow(boxes[-2], boxes[-1])
        return boxes


def draw_alexnet() -> Figure:
    """Draw the layers of AlexNet.

    Returns:
        The diagram.
    """
    canvas = Canvas(0.9)
    convolutions = ["4-wide conv\npool", "5-wide conv\npool", "3-wide conv\n(three)"]
    canvas.add_sequence(0.45, ["patch", *convolutions, "pool", "dense\n(three)", "logit"])
    return canvas.figure


def draw_residual_block() -> Figure:
    """Draw a bottleneck block with its skip connection.

    Returns:
        The diagram.
    """
    canvas = Canvas(1.6)
    convolutions = ["1-wide\nconv", "3-wide\nconv", "1-wide\nconv"]
    boxes = canvas.add_sequence(0.45, ["x", *convolutions, "+", "ReLU", "y"])
    canvas.add_arrow(boxes[0], boxes[4], curvature=-0.38)
    canvas.add_label(2.7, 1.42, "the shortcut: x itself")
    return canvas.figure


def draw_unet() -> Figure:
    """Draw a three-level U-Net with the shapes of its feature maps.

    Returns:
        The diagram.
    """
    canvas = Canvas(2.5)
    encoder = [
        canvas.add_box(0.9, 2.1, "patch\n1 x 24³", DATA_COLOUR),
        canvas.add_box(1.9, 1.5, "16 x 12³"),
        canvas.add_box(2.8, 0.9, "32 x 6³"),
        canvas.add_box(3.75, 0.3, "64 x 6³"),
    ]
    decoder = [
        canvas.add_box(4.7, 0.9, "(32 + 64) x 6³"),
        canvas.add_box(5.6, 1.5, "(16 + 16) x 12³"),
        canvas.add_box(6.6, 2.1, "logits\n1 x 24³", DATA_COLOUR),
    ]
    for start, end in pairwise(encoder + decoder):
        canvas.add_arrow(start, end)
    canvas.add_arrow(encoder[1], decoder[1])
    canvas.add_arrow(encoder[2], decoder[0])
    canvas.add_label(3.75, 1.65, "detail goes across")
    return canvas.figure


def draw_receptive_field() -> Figure:
    """Draw the receptive field of one unit after a convolution, a pooling and a convolution.

    Returns:
        The diagram.
    """
    canvas = Canvas(2.3)
    # Each layer's name, unit count, cumulative stride and offset.
    layers = [("input", 16, 1, 0), ("conv 3", 14, 1, 1), ("pool 2", 7, 2, 1.5)]
    layers.append(("conv 3 ", 5, 2, 3.5))
    field_units = [range(4, 12), range(4, 10), range(2, 5), range(2, 3)]
    positions = []
    for row, (name, count, stride, offset) in enumerate(layers):
        x, y = 1.4 + 0.38 * (offset + stride * np.arange(count)), 0.25 + 0.6 * row
        colours = [style.ORANGE if i in field_units[row] else DATA_COLOUR for i in range(count)]
        canvas.axes.scatter(x, [y] * count, 130, colours, edgecolors="0.4", zorder=2)
        canvas.add_label(0.55, y, name)
        positions.append(x)
    for row, (kernel, stride) in enumerate([(3, 1), (2, 2), (3, 1)], start=1):
        heights = [0.25 + 0.6 * (row - 1), 0.25 + 0.6 * row]
        for unit in field_units[row]:
            for x in positions[row - 1][unit * stride : unit * stride + kernel]:
                canvas.axes.plot([x, positions[row][unit]], heights, color="0.5", zorder=1)
    return canvas.figure


def draw_episode(slices: np.ndarray, labels: np.ndarray) -> Figure:
    """Draw the first steps of an episode, where each input carries the previous step's label.

    Args:
        slices: images in HU, of shape (steps, height, width). Five steps fit.
        labels: each step's label, of shape (steps,).

    Returns:
        The diagram.
    """
    canvas, previous_controller = Canvas(3.7), None
    for step, (hu, label) in enumerate(zip(slices, labels, strict=True)):
        x = 0.85 + 1.45 * step
        inset = canvas.axes.inset_axes((x - 0.4, 0, 0.8, 0.8), transform=canvas.axes.transData)
        galleries.draw_hu(inset, hu)
        label_text = f"last label: {labels[step - 1]}" if step else "no label yet"
        inputs = canvas.add_box(x, 1.12, f"case {step + 1}\n{label_text}", DATA_COLOUR)
        controller = canvas.add_box(x, 1.95, "LSTM")
        memory = canvas.add_box(x + 0.55, 2.65, "memory", STATE_COLOUR)
        canvas.add_arrow(inputs, controller)
        canvas.add_arrow(controller, memory, arrowstyle="<|-|>")
        canvas.add_arrow(controller, canvas.add_box(x, 3.4, f"should say {label}", DATA_COLOUR))
        if previous_controller:
            canvas.add_arrow(previous_controller, controller)
        previous_controller = controller
    return canvas.figure


def draw_memory_access(states: Sequence[State], labels: np.ndarray) -> Figure:
    """Plot the write weights, read weights and final memory of a batch's first episode.

    Args:
        states: the memory network's state after each step.
        labels: each step's label, of shape (steps,).

    Returns:
        Three heatmaps over the slots that were written.
    """
    writes = torch.stack([state.write_weights[0].sum(0) for state in states]).cpu().numpy()
    reads = torch.stack([state.read_weights[0].sum(0) for state in states]).cpu().numpy()
    slots = np.flatnonzero(writes.max(0) > 0.25)
    slots = slots[np.argsort(writes[:, slots].argmax(0), kind="stable")]
    figure = style.create_figure(3.6)
    *panels, memory_axes = figure.subplots(1, 3, sharey=True, width_ratios=[3, 3, 2])
    ticks = list(labels)
    for axes, title, weights in zip(panels, ("written", "read"), (writes, reads), strict=True):
        sns.heatmap(weights[:, slots].T, cmap="Blues", cbar=False, xticklabels=ticks, ax=axes)
        axes.set(title=f"Slots {title}", xlabel="steps, marked by their labels")
        axes.tick_params(axis="x", labelrotation=0, length=0)
    memory = states[-1].memory[0].cpu().numpy()[slots]
    sns.heatmap(memory, cmap="vlag", center=0, cbar=False, xticklabels=False, ax=memory_axes)
    memory_axes.set(title="The memory at the end", xlabel="the numbers in a slot", yticks=[])
    panels[0].set_ylabel("slots, in order of first use")
    return figure


def draw_inconsistency_test() -> Figure:
    """Draw how the inconsistency score separates correct from incorrect labels.

    Returns:
        The diagram.
    """
    canvas = Canvas(1.7)
    steps = ["memory\nnetwork", "asked about each\ntrusted case"]
    for y, label, errors in ((1.25, "right", "few"), (0.4, "wrong", "nearly all")):
        canvas.add_sequence(y, [f"one seed,\n{label} label", *steps, f"{errors}\nmissed"])
    return canvas.figure


def draw_slice_models() -> Figure:
    """Draw multiple instance learning, which pools slice scores, beside a recurrent Conv-LSTM.

    Returns:
        The diagram.
    """
    canvas = Canvas(2.9)

    def add_slice_column(x: float, index: int, text: str, colour: str) -> Text:
        cnn = canvas.add_box(x, 0.9, "CNN")
        canvas.add_arrow(canvas.add_box(x, 0.25, f"slice {index + 1}", DATA_COLOUR), cnn)
        output = canvas.add_box(x, 1.6, text, colour)
        canvas.add_arrow(cnn, output)
        return output

    canvas.add_label(1.6, 2.75, "Multiple-instance learning")
    pooled = canvas.add_box(1.6, 2.3, "pooled score", DATA_COLOUR)
    for index in range(3):
        canvas.add_arrow(add_slice_column(0.6 + index, index, "score", DATA_COLOUR), pooled)
    canvas.add_label(5.7, 2.75, "Conv-LSTM")
    states = [add_slice_column(4.5 + 1.2 * i, i, "h, c", STATE_COLOUR) for i in range(3)]
    for start, end in pairwise([*states, canvas.add_box(6.9, 2.3, "score", DATA_COLOUR)]):
        canvas.add_arrow(start, end)
    return canvas.figure
