"""Render image stacks as an HTML form. viewer.js adds the behaviour, and viewer.css the layout."""

import base64
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape

import numpy as np
from PIL import Image

PANEL_PIXELS = 300
ZOOM_LABELS = {"0.5": "½", "1": "1", "2": "2", "4": "4"}
SCALE_BARS_MM = (1, 2, 5, 10, 20, 50)


@dataclass(frozen=True)
class Stack:
    """A sequence of images for the viewer.

    Attributes:
        frames: uint8 images of shape (n, height, width) or (n, height, width, 3), by the name of
            their display window. A single window has the name "".
        captions: a caption for each frame.
        start: the index of the initial frame.
        aspect: the displayed width divided by the height. Pixels need not be square.
        width: the maximum displayed width in CSS pixels.
        orientation: the anatomical directions at the top, right, bottom and left; "" if unknown.
        width_mm: the physical width of a frame; NaN if unknown.
        centred: whether the centre of frame `start` is a point of interest, which enables the
            crosshair and the zoom.
    """

    frames: Mapping[str, np.ndarray]
    captions: Sequence[str]
    start: int = 0
    aspect: float = 1.0
    width: int = PANEL_PIXELS
    orientation: str = ""
    width_mm: float = np.nan
    centred: bool = False


def encode_png(pixels: np.ndarray) -> bytes:
    """Encode an image as PNG, with fast compression.

    Args:
        pixels: a uint8 image of shape (height, width) or (height, width, 3).

    Returns:
        The content of a PNG file.
    """
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "png", compress_level=1)
    return buffer.getvalue()


def render_viewer(stacks: Sequence[Stack]) -> str:
    """Render stacks side by side, below their shared controls.

    Args:
        stacks: stacks with the same display windows.

    Returns:
        The inner HTML of the viewer's form, or "" if there is no stack.
    """
    if not stacks:
        return ""
    controls = ""
    windows = list(stacks[0].frames)
    if len(windows) > 1:
        controls += render_radio_group("window", "w", {name: name for name in windows}, windows[0])
    if stacks[0].centred:
        controls += render_radio_group("zoom", "z", ZOOM_LABELS, "1")
        controls += render_radio_group("mark", "m", {"on": "on", "off": "off"}, "on")
    is_scrollable = any(len(stack.captions) > 1 for stack in stacks)
    if is_scrollable and stacks[0].centred:
        controls += render_button("centre", "c", "centre")
    hint = "The wheel steps through the pictures; after a click on one, so do the arrow keys."
    panels = "".join(map(_render_stack, stacks))
    return (
        f'<div class="lungbook-row">{controls}</div><div class="lungbook-stacks">{panels}</div>'
        f'<div class="lungbook-hint">{hint if is_scrollable else ""}</div>'
    )


def render_radio_group(name: str, key: str, labels: Mapping[str, str], selected: str) -> str:
    """Render a group of radio buttons.

    Args:
        name: the form field's name, which is also the group's label. It is not escaped.
        key: the keyboard shortcut that cycles through the options.
        labels: each option's label, by value.
        selected: the value that is checked initially.

    Returns:
        HTML.
    """
    options = ""
    for value, label in labels.items():
        checked = "checked" if value == selected else ""
        radio = f'<input type="radio" name="{name}" value="{escape(value)}" {checked}>'
        options += f"<label>{radio}{escape(label)}</label>"
    return (
        f'<span role="radiogroup" aria-label="{name}" data-key="{key}">'
        f"<span>{name}{_render_shortcut(key)}</span>{options}</span>"
    )


def render_button(label: str, key: str, action: str, attributes: str = "") -> str:
    """Render a button.

    Args:
        label: the button's text.
        key: its keyboard shortcut.
        action: its `value`, which identifies it to the script and the kernel. It is not escaped.
        attributes: further HTML attributes, which are not escaped.

    Returns:
        HTML.
    """
    return (
        f'<button type="button" value="{action}" data-key="{key}" {attributes}>'
        f"{escape(label)}{_render_shortcut(key)}</button>"
    )


def _render_shortcut(key: str) -> str:
    return f'<span class="lungbook-key" aria-hidden="true">{key.upper()}</span>'


def _render_stack(stack: Stack) -> str:
    crosshair = '<div class="lungbook-crosshair"></div>' if stack.centred else ""
    letters = "".join(f"<span>{letter}</span>" for letter in stack.orientation)
    last_index = len(stack.captions) - 1
    return (
        f'<div class="lungbook-stack" style="--width:{stack.width}px">'
        '<div class="lungbook-panel">'
        f'<div class="lungbook-viewport" style="aspect-ratio:{stack.aspect:.4f}">'
        f"{_render_image(stack)}{crosshair}{_render_scale_bar(stack.width_mm)}</div>"
        f'<div class="lungbook-orientation">{letters}</div></div>'
        f'<input type="range" max="{last_index}" value="{stack.start}" '
        f'aria-label="step through the images" {"" if last_index else "hidden"}>'
        f'<div class="lungbook-caption">{escape(stack.captions[stack.start])}</div></div>'
    )


def _render_image(stack: Stack) -> str:
    """Embed every frame of every window in the element, so that viewing needs no kernel."""
    frames = {name: list(map(_encode_data_uri, images)) for name, images in stack.frames.items()}
    initial_uri = next(iter(frames.values()))[stack.start]
    return (
        f'<img src="{initial_uri}" alt="{escape(stack.captions[stack.start])}" draggable="false" '
        f'data-frames="{escape(json.dumps(frames))}" '
        f'data-captions="{escape(json.dumps(list(stack.captions)))}">'
    )


def _encode_data_uri(pixels: np.ndarray) -> str:
    return "data:image/png;base64," + base64.b64encode(encode_png(pixels)).decode()


def _render_scale_bar(width_mm: float) -> str:
    """Render the longest bar that fits at the maximum zoom, or none if `width_mm` is NaN."""
    length = max((length for length in SCALE_BARS_MM if length < width_mm / 4.2), default=0)
    if not length:
        return ""
    fraction = length / width_mm
    return f'<div class="lungbook-scale" style="--fraction:{fraction:.4f}">{length} mm</div>'
