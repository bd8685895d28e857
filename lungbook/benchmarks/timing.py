"""Timing of a lungbook implementation (the candidate) against a baseline."""

import time
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from lungbook.utils.hardware import Hardware

Round = Callable[[int], float]
"""Runs one round, with the round's index as its seed, and returns items per second."""


class Result(NamedTuple):
    """One benchmark's measurements. The field names are the keys of the JSON output.

    Attributes:
        stock: The baseline's measurement.
        ours: The candidate's measurement.
        unit: The unit of both.
        ratio: The candidate's speedup.
        peak_share: The candidate's FLOP/s, as a fraction of a large matrix product's.
    """

    stock: float
    ours: float
    unit: str
    ratio: float
    peak_share: float | None = None


def measure_seconds(function: Callable[[], object]) -> float:
    """Time one call, including any pending CUDA kernels.

    Args:
        function: The function to call.

    Returns:
        The wall-clock time in seconds.
    """
    start = time.perf_counter()
    function()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def compare_throughput(
    baseline: Round, candidate: Round, unit: str, round_count: int = 3
) -> Result:
    """Run both implementations in alternating rounds, after one warm-up round.

    Args:
        baseline: One round of the baseline.
        candidate: One round of lungbook's implementation.
        unit: The items that are counted, such as "patches".
        round_count: The number of measured rounds.

    Returns:
        The median throughputs and their ratio.
    """
    rates = [(baseline(index), candidate(index)) for index in range(round_count + 1)][1:]
    baseline_rate, candidate_rate = map(median, zip(*rates, strict=True))
    return Result(baseline_rate, candidate_rate, f"{unit}/s", candidate_rate / baseline_rate)


def add_peak_fraction(
    result: Result, model: nn.Module, batch: Tensor, hardware: Hardware
) -> Result:
    """Compare the candidate's FLOP/s with that of a large matrix product.

    Args:
        result: Training throughputs, in samples per second.
        model: The network whose forward and backward FLOPs are counted. It is moved to the meta
            device, and loses its weights.
        batch: An input of `model`. Only its shape is used.
        hardware: The device and precision of the matrix product.

    Returns:
        A copy of `result` with `peak_share`.
    """
    with FlopCounterMode(display=False) as counter:
        model.to("meta")(batch.to("meta")).sum().backward()
    size = 8192 if hardware.device == "cuda" else 2048
    dtype = torch.bfloat16 if hardware.bfloat16 else torch.float32
    matrix = torch.randn(size, size, dtype=dtype, device=hardware.device)
    peak = 2 * size**3 / min(measure_seconds(lambda: matrix @ matrix) for _ in range(8))
    return result._replace(peak_share=result.ours * counter.get_total_flops() / len(batch) / peak)
