"""The memory-augmented network of Santoro et al., following section III-A of Mobiny et al."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, one_hot

from lungbook.errors import InputError

USAGE_DECAY = 0.95
LABEL_NORM = 10.0
"""The norm of an encoded label, and the typical norm of an input. A label of norm 1 among hundreds
of unit-variance features delays convergence by thousands of steps."""


def read_memory(memory: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """Read by content, with a softmax over cosine similarities (equation 1).

    Args:
        memory: Shape (episodes, slots, width).
        key: Shape (episodes, heads, width).

    Returns:
        The read vectors (episodes, heads, width) and the read weights (episodes, heads, slots).
    """
    cosine = normalize(key, dim=2) @ normalize(memory, dim=2, eps=1e-6).mT
    read_weights = cosine.softmax(dim=2)
    return read_weights @ memory, read_weights


def select_least_used(usage: Tensor, heads: int) -> Tensor:
    """Assign one of the least used slots to each head.

    Args:
        usage: Shape (episodes, slots).
        heads: Number of write heads.

    Returns:
        One-hot weights of shape (episodes, heads, slots). Head 0 has the least used slot.
    """
    slots = usage.topk(heads, largest=False).indices
    return one_hot(slots, usage.shape[1]).to(usage.dtype)


def write_memory(
    memory: Tensor, add: Tensor, read_weights: Tensor, free: Tensor, alpha: Tensor
) -> tuple[Tensor, Tensor]:
    """Write to a mixture of the last read slots and the least used ones (equations 2 and 3).

    Args:
        memory: Shape (episodes, slots, width).
        add: The vectors to write, shape (episodes, heads, width).
        read_weights: The previous step's read weights, shape (episodes, heads, slots).
        free: The least used slots, from `select_least_used`.
        alpha: The logit of the weight of `read_weights` in the mixture, shape (heads, 1).

    Returns:
        The new memory, and the write weights of shape (episodes, heads, slots).
    """
    gate = torch.sigmoid(alpha)
    write_weights = gate * read_weights + (1 - gate) * free
    memory = memory * (1 - free[:, 0, :, None])  # Clear the least used slot.
    return memory + write_weights.mT @ add, write_weights


class State(NamedTuple):
    """The recurrent state of a `MemoryNetwork`, for a batch of episodes.

    Attributes:
        hidden: The controller's hidden state, shape (episodes, hidden).
        cell: The controller's cell state, shape (episodes, hidden).
        memory: Shape (episodes, slots, width).
        usage: The decaying sum of read and write weights, shape (episodes, slots).
        reading: The read vectors, shape (episodes, heads, width).
        read_weights: Shape (episodes, heads, slots).
        write_weights: Shape (episodes, heads, slots).
    """

    hidden: Tensor
    cell: Tensor
    memory: Tensor
    usage: Tensor
    reading: Tensor
    read_weights: Tensor
    write_weights: Tensor


class MemoryNetwork(nn.Module):
    """An LSTM controller with an external memory. Each input comes with the previous one's label.

    Args:
        inputs: Length of an input vector.
        classes: Number of classes.
        hidden: Size of the controller's hidden state.
        slots: Number of memory slots.
        width: Length of the vector in a slot.
        heads: Number of vectors written and read at each step. 0 disables the memory.

    Example:
        >>> inputs, labels = torch.randn(4, 10, 32), torch.randint(2, (4, 10))
        >>> MemoryNetwork(inputs=32)(inputs, labels).shape
        torch.Size([4, 10, 2])
    """

    def __init__(
        self,
        inputs: int,
        classes: int = 2,
        *,
        hidden: int = 200,
        slots: int = 128,
        width: int = 40,
        heads: int = 4,
    ) -> None:
        super().__init__()
        self.classes, self.heads, self.slots, self.width = classes, heads, slots, width
        self.controller = nn.LSTMCell(inputs + classes + heads * width, hidden)
        self.output = nn.Linear(hidden + heads * width, classes)
        if heads:
            self.to_add = nn.Linear(hidden, heads * width)
            self.to_key = nn.Linear(hidden, heads * width)
            self.alpha = nn.Parameter(torch.zeros(heads, 1))

    def step(self, x: Tensor, last_label: Tensor, state: State) -> tuple[Tensor, State]:
        """Process one step of each episode.

        Args:
            x: Shape (episodes, inputs).
            last_label: The previous step's label as a one-hot vector of norm `LABEL_NORM`, shape
                (episodes, classes). Zeros at the first step.
            state: The state after the previous step.

        Returns:
            Logits of shape (episodes, classes), and the new state.
        """
        hidden, cell, memory, usage, reading, read_weights, write_weights = state
        controller_input = torch.cat([x, last_label, reading.flatten(1)], dim=1)
        hidden, cell = self.controller(controller_input, (hidden, cell))
        if self.heads:
            add = torch.tanh(self.to_add(hidden)).view(-1, self.heads, self.width)
            key = torch.tanh(self.to_key(hidden)).view(-1, self.heads, self.width)
            free = select_least_used(usage, self.heads)
            memory, write_weights = write_memory(memory, add, read_weights, free, self.alpha)
            reading, read_weights = read_memory(memory, key)
            usage = USAGE_DECAY * usage + (read_weights + write_weights).sum(dim=1).detach()
        logits = self.output(torch.cat([hidden, reading.flatten(1)], dim=1))
        return logits, State(hidden, cell, memory, usage, reading, read_weights, write_weights)

    def run(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, list[State]]:
        """Process whole episodes, and keep the intermediate states.

        Args:
            inputs: Shape (episodes, steps, inputs).
            labels: Class indices, shape (episodes, steps).

        Returns:
            Logits of shape (episodes, steps, classes), and the state after each step.
        """
        state = self._make_initial_state(inputs)
        last_label = inputs.new_zeros(len(inputs), self.classes)
        step_logits, states = [], []
        for x, label in zip(inputs.unbind(1), self._encode_labels(labels).unbind(1), strict=True):
            logits, state = self.step(x, last_label, state)
            last_label = label  # The label is presented one step after its input.
            step_logits.append(logits)
            states.append(state)
        return torch.stack(step_logits, dim=1), states

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """Classify each input, given the earlier inputs and labels of its episode.

        Args:
            inputs: Shape (episodes, steps, inputs).
            labels: Class indices, shape (episodes, steps).

        Returns:
            Logits of shape (episodes, steps, classes).
        """
        return self.run(inputs, labels)[0]

    def classify_queries(self, state: State, labels: Tensor, queries: Tensor) -> Tensor:
        """Classify each query independently, as the next step of each episode.

        Args:
            state: The state after the episodes' last step.
            labels: The labels of that step, shape (episodes,).
            queries: Shape (queries, inputs).

        Returns:
            Logits of shape (episodes, queries, classes).
        """
        repeated_state = State(*(part.repeat_interleave(len(queries), dim=0) for part in state))
        last_label = self._encode_labels(labels).repeat_interleave(len(queries), dim=0)
        logits, _ = self.step(queries.repeat(len(labels), 1), last_label, repeated_state)
        return logits.view(len(labels), len(queries), self.classes)

    def _make_initial_state(self, inputs: Tensor) -> State:
        episode_count = len(inputs)
        return State(
            hidden=inputs.new_zeros(episode_count, self.controller.hidden_size),
            cell=inputs.new_zeros(episode_count, self.controller.hidden_size),
            memory=inputs.new_zeros(episode_count, self.slots, self.width),
            usage=inputs.new_zeros(episode_count, self.slots),
            reading=inputs.new_zeros(episode_count, self.heads, self.width),
            read_weights=inputs.new_zeros(episode_count, self.heads, self.slots),
            write_weights=inputs.new_zeros(episode_count, self.heads, self.slots),
        )

    def _encode_labels(self, labels: Tensor) -> Tensor:
        # On a GPU this check would synchronise, and `one_hot` has a device-side assertion.
        if labels.is_cpu and not set(labels.unique().tolist()) <= set(range(self.classes)):
            raise InputError(
                f"labels must be integers in [0, {self.classes - 1}], got "
                f"{labels.unique().tolist()[:6]}. For more classes, set `classes`."
            )
        return LABEL_NORM * one_hot(labels.long(), self.classes)
