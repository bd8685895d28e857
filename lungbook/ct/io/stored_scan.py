"""A scan's header values, and checks of a file's size that run before memory is allocated."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from lungbook.errors import InputError

MAX_COMPRESSION_RATIO = 16
"""CT compresses by 2 to 4. Above this ratio, the decompressed size is verified before reading."""
SURPLUS_BYTES = 2**24
"""Corruption can lengthen a stream. Read this far past the declared size to reach the checksum."""


@dataclass(frozen=True)
class ScanMetadata:
    """Protocol values from a DICOM header. Other formats have the defaults.

    Attributes:
        kernel: The reconstruction kernel, or an empty string.
        thickness_mm: The nominal slice thickness, which can differ from the slice spacing.
        instance_numbers: The number that a viewer shows for each stored slice; empty if unknown.
        lossy_ratio: The ratio of lossy compression: 0 if none, and 1 if the ratio is unknown.
    """

    kernel: str = ""
    thickness_mm: float | None = None
    instance_numbers: tuple[int | None, ...] = ()
    lossy_ratio: float = 0

    @property
    def notes(self) -> tuple[str, ...]:
        """Warnings about the pixel data, to show with every result."""
        if not self.lossy_ratio:
            return ()
        ratio = f"{self.lossy_ratio:.3g}:1" if self.lossy_ratio > 1 else "not stated"
        return (
            f"The images have lossy compression (ratio {ratio}), which changes LAA-950 and Perc15 "
            "and can hide small nodules. Use the uncompressed series if it exists.",
        )


@dataclass(frozen=True)
class StoredScan:
    """A scan with parsed headers and unread voxels.

    Attributes:
        shape: The (slice, row, column) shape.
        affine: From (column, row, slice) to LPS millimetres, shape (4, 4).
        read: A function that reads the voxels as float32.
        series: The DICOM series UID, or an empty string.
        metadata: Protocol values from the DICOM header.
    """

    shape: tuple[int, ...]
    affine: np.ndarray
    read: Callable[[], np.ndarray]
    series: str = ""
    metadata: ScanMetadata = field(default_factory=ScanMetadata)


def check_file_size(path: Path, declared_bytes: int, actual_bytes: int) -> None:
    """Check that a file contains as many bytes as its header declares.

    Args:
        path: The file, for error messages.
        declared_bytes: The size that the header declares.
        actual_bytes: The size that the file provides.

    Raises:
        InputError: If the file is truncated.
    """
    if actual_bytes < declared_bytes:
        raise InputError(
            f"{path} is cut off: its header declares {declared_bytes:,} bytes, and it holds "
            f"{max(actual_bytes, 0):,}. Copy it again."
        )


def check_decompressed_size(path: Path, declared_bytes: int, chunks: Iterable[bytes]) -> None:
    """Check the decompressed size of a file, in constant memory.

    Args:
        path: The file, for error messages.
        declared_bytes: The size that the header declares.
        chunks: The decompressed content.

    Raises:
        InputError: If the file is truncated.
    """
    actual_bytes = 0
    for chunk in chunks:
        actual_bytes += len(chunk)
        if actual_bytes > declared_bytes + SURPLUS_BYTES:
            return
    check_file_size(path, declared_bytes, actual_bytes)


def exceeds_compression_ratio(path: Path, declared_bytes: int) -> bool:
    """Test whether a compressed file is implausibly small for its declared content.

    Args:
        path: The compressed file.
        declared_bytes: The decompressed size that its header declares.

    Returns:
        True if the implied ratio exceeds `MAX_COMPRESSION_RATIO`.
    """
    return declared_bytes > MAX_COMPRESSION_RATIO * path.stat().st_size


def iterate_chunks(stream: Any) -> Iterator[bytes]:
    """Read a stream in chunks of 1 MiB.

    Args:
        stream: A binary file object.

    Returns:
        An iterator over the chunks.
    """
    return iter(partial(stream.read, 2**20), b"")


def decompress_chunks(stream: IO[bytes]) -> Iterator[bytes]:
    """Decompress a zlib or gzip stream incrementally. A wrong checksum raises `zlib.error`.

    Args:
        stream: A binary file object at the start of the compressed data.

    Yields:
        Decompressed chunks.
    """
    decompressor = zlib.decompressobj(wbits=32 + zlib.MAX_WBITS)  # 32 detects the header type.
    while not decompressor.eof:
        compressed = stream.read(2**15)
        if not compressed:
            raise EOFError
        yield decompressor.decompress(compressed)
