"""File listings and modification stamps, for cache keys."""

from contextlib import suppress
from pathlib import Path
from typing import Any


def list_files(path: str | Path) -> list[Path]:
    """List files recursively.

    Args:
        path: A file or a directory.

    Returns:
        The file itself, or the files under the directory, sorted.
    """
    root = Path(path)
    return [
        file for file in (sorted(root.rglob("*")) if root.is_dir() else [root]) if file.is_file()
    ]


def stat_files(path: str | Path) -> list[Any]:
    """Identify the current version of each file under a path.

    Args:
        path: A file or a directory, which need not exist.

    Returns:
        Each file's path, device, inode, size, modification time and change time.
    """
    stamps = []
    for file in list_files(path):
        with suppress(FileNotFoundError):
            status = file.stat()
            identity = [str(file), status.st_dev, status.st_ino]
            stamps.append([*identity, status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    return stamps
