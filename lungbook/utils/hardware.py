"""Select the device, the precision and the number of threads."""

import ctypes
import os
import platform
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from joblib import cpu_count

from lungbook.utils.progress import print_notice


@dataclass(frozen=True)
class Hardware:
    """Where networks run. It is part of every training's cache key, since it affects rounding.

    Attributes:
        device: "cpu" or "cuda".
        bfloat16: Whether training uses mixed precision.
        threads: The number of CPU threads.
    """

    device: str
    bfloat16: bool
    threads: int

    @classmethod
    def detect(cls, *, float32: bool = False) -> "Hardware":
        """Select a GPU if there is one, and bfloat16 only where it is native.

        Args:
            float32: Disable bfloat16, as `LUNGBOOK_FLOAT32=1` does.

        Returns:
            The settings for this machine.

        Example:
            >>> Hardware.detect(float32=True).bfloat16
            False
        """
        if _has_usable_gpu():
            device, is_native = "cuda", torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            device, is_native = "cpu", torch.cpu._is_avx512_bf16_supported()
        use_float32 = float32 or os.environ.get("LUNGBOOK_FLOAT32") == "1"
        threads = torch.get_num_threads()
        if device == "cpu" and not os.environ.get("OMP_NUM_THREADS"):
            # OpenMP threads busy-wait, so preempting one stalls all of them at every barrier.
            # Leave one core free for other processes.
            threads = min(threads, max(1, cpu_count() - 1))
        return cls(device, is_native and not use_float32, threads)

    def autocast(self) -> torch.autocast:
        """Return the mixed-precision context for a forward pass."""
        # Cached casts would go stale inside a replayed CUDA graph.
        return torch.autocast(self.device, torch.bfloat16, self.bfloat16, cache_enabled=False)

    def move_network(self, network: torch.nn.Module) -> torch.nn.Module:
        """Move a network to the device in place, in channels-last layout.

        Args:
            network: Any module.

        Returns:
            `network`.
        """
        return convert_to_channels_last(network.to(self.device))

    def set_seed(self, seed: int) -> None:
        """Seed torch's generators for the CPU and this device.

        Args:
            seed: A non-negative integer.
        """
        torch.default_generator.manual_seed(seed)
        if self.device == "cuda":
            torch.cuda.manual_seed(seed)

    @contextmanager
    def limit_threads(self) -> Iterator[None]:
        """Use `threads` threads within the block, then restore the previous number."""
        previous_count = torch.get_num_threads()
        torch.set_num_threads(self.threads)
        try:
            yield
        finally:
            torch.set_num_threads(previous_count)

    @contextmanager
    def make_deterministic(self, seed: int = 0) -> Iterator[None]:
        """Use deterministic kernels within the block, then restore the random state.

        Args:
            seed: The seed for the block.
        """
        keep_freed_memory()
        devices = [torch.cuda.current_device()] if self.device == "cuda" else []
        cudnn = torch.backends.cudnn.flags(True, deterministic=True, allow_tf32=self.bfloat16)
        with torch.random.fork_rng(devices), cudnn, self.limit_threads():
            self.set_seed(seed)
            yield

    def move_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copy a tensor to the device asynchronously, so that the next batch can be sampled.

        Args:
            tensor: A tensor on any device.

        Returns:
            The tensor on `device`.
        """
        if tensor.is_cpu and self.device == "cuda":
            return tensor.pin_memory().cuda(non_blocking=True)
        return tensor

    def __str__(self) -> str:
        precision = "bfloat16" if self.bfloat16 else "float32"
        if self.device == "cuda":
            return f"{torch.cuda.get_device_name()}, {precision}"
        threads = "1 thread" if self.threads == 1 else f"{self.threads} threads"
        return f"{_get_processor_name()}, {threads}, {precision}"


def get_batch_scale(device: str) -> int:
    """Get the factor for inference batch sizes, which should fit a CPU's cache but fill a GPU.

    Args:
        device: "cpu" or "cuda".

    Returns:
        The multiple of the CPU's batch size.
    """
    return 16 if device == "cuda" else 1


def to_channels_last(tensor: torch.Tensor) -> torch.Tensor:
    """Convert a tensor to channels-last layout, in which convolutions are faster.

    Args:
        tensor: Shape (n, channels, [z,] y, x). One with other dimensions is left unchanged.

    Returns:
        A tensor with the same shape and values.
    """
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.ndim)
    return tensor.to(memory_format=layout) if layout else tensor


def convert_to_channels_last(network: torch.nn.Module) -> torch.nn.Module:
    """Convert a network's weights to channels-last layout, in place.

    Args:
        network: Any module.

    Returns:
        `network`.
    """
    for weight in network.parameters():
        weight.data = to_channels_last(weight.data)
    return network


def _has_usable_gpu() -> bool:
    """Run one kernel, since `is_available` is true even if torch has no kernels for the GPU."""
    # torch's own warnings take a dozen lines, and do not say that the CPU is used.
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            if torch.cuda.is_available():
                return torch.ones(1, device="cuda").item() == 1
            # torch warns on its first attempt only. It counts devices through NVML, without CUDA.
            has_gpu, cause = torch.cuda.device_count() > 0, ""
        except RuntimeError as error:
            has_gpu, cause = True, str(error)
    if "out of memory" in cause:
        return True
    if "no kernel image" in cause:
        build = "cu126" if torch.cuda.get_device_capability() < (7, 5) else "cu130"
        print_notice(
            f"Using the CPU: torch {torch.__version__} has no kernels for the "
            f'{torch.cuda.get_device_name()}. To use it, run `"{sys.executable}" -m pip install '
            f"torch=={torch.__version__.partition('+')[0]}+{build} --extra-index-url "
            f"https://download.pytorch.org/whl/{build}`."
        )
    elif has_gpu or any("CUDA initialization" in str(warning.message) for warning in caught):
        print_notice(
            f"Using the CPU: torch {torch.__version__} cannot start CUDA on this machine's GPU. "
            "To use the GPU, update the driver (CUDA 13 needs 580 or newer), and check that "
            "`nvidia-smi` lists it as available."
        )
    return False


def _get_processor_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor() or platform.machine()


def keep_freed_memory() -> None:
    """Stop glibc from unmapping freed tensors, whose page faults slow training and `scan` 1.4x."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, -1)
        libc.mallopt(mmap_threshold, 1 << 30)


def release_freed_memory() -> None:
    """Return the free pages of a fragmented glibc heap to the system."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
