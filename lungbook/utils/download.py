"""Resumable downloads. A file appears at its target path only once it is complete and verified."""

import hashlib
import json
import random
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import requests
from filelock import FileLock
from requests.adapters import HTTPAdapter
from urllib3 import Retry

from lungbook import __version__
from lungbook.errors import WriteError
from lungbook.utils.files import write_atomically, write_text
from lungbook.utils.progress import track_progress

TIMEOUT_SECONDS = 60
CHUNK_BYTES = 1 << 16
MAX_RETRIES = 5
RETRY_STATUSES = (429, 500, 502, 503, 504)
MAX_CONSECUTIVE_FAILURES = 5


class DownloadError(OSError):
    """A file could not be downloaded, or failed verification."""

    def _render_traceback_(self) -> list[str]:
        """Return the lines that IPython shows instead of a traceback."""
        return [str(self)]


def download_file(url: str, target: Path, checksum: str | None) -> Path:
    """Download a file unless a verified copy exists, and resume a partial download.

    Args:
        url: the file's URL.
        target: the path to write.
        checksum: the expected digest, as `md5:...` or `sha256:...`. None accepts any content.

    Returns:
        `target`.

    Raises:
        DownloadError: if the request fails after its retries, or the checksum does not match.
        WriteError: if the file cannot be written.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_name(target.name + ".lock")):
        if _is_verified(target, checksum):
            return target
        partial_path = target.with_name(target.name + ".part")
        try:
            _download_with_retries(url, partial_path)
        except requests.RequestException as error:
            raise _make_download_error(url, describe_cause(error), target) from None
        except OSError as error:
            raise WriteError(error.errno, error.strerror, str(target)) from error
        if not _is_verified(partial_path, checksum):
            partial_path.unlink()
            raise _make_download_error(url, f"its checksum is not {checksum}", target)
        partial_path.replace(target)
    return target


def download_from_hub(repo: str, revision: str, name: str, target: Path, checksum: str) -> Path:
    """Download a file through huggingface_hub, whose cache and settings (`HF_ENDPOINT`) apply.

    Args:
        repo: the repository, as `owner/name`.
        revision: the commit.
        name: the file's name in the repository.
        target: the path to copy the file to. If a verified copy is there, no request is made.
        checksum: the expected digest, as for `download_file`.

    Returns:
        `target`.
    """
    if _is_verified(target, checksum):
        return target
    from huggingface_hub import hf_hub_download, hf_hub_url

    url = hf_hub_url(repo, name, revision=revision)
    try:
        cached_path = Path(hf_hub_download(repo, name, revision=revision)).resolve()
    except Exception as error:  # Its transports have no common exception class.
        raise _make_download_error(url, describe_cause(error), target) from None
    if not _is_verified(cached_path, checksum):
        reason = f"the checksum of {cached_path} is not {checksum}; delete that file"
        raise _make_download_error(url, reason, target)
    with write_atomically(target) as temporary_path:
        shutil.copyfile(cached_path, temporary_path)
    return target


def download_from_zenodo(record_url: str, target: Path, checksum: str | None) -> Path:
    """Download a file of a Zenodo record.

    A record is immutable, so its checksums are requested once and saved next to `target`. A file
    that the user saved before then is accepted without a request, and its reader must validate it.

    Args:
        record_url: the record's URL in Zenodo's API.
        target: the path to write. Its name is the file's name in the record.
        checksum: the expected digest, as for `download_file`. None uses the record's.

    Returns:
        `target`.
    """
    url = f"{record_url}/files/{target.name}/content"
    checksums_path = target.with_name(f"zenodo-{record_url.rpartition('/')[2]}.json")
    if not (checksum or checksums_path.exists() or target.exists()):
        try:
            files = json.loads(read_url(record_url))["files"]
        except (requests.RequestException, ValueError) as error:
            reason = f"its record cannot be read: {describe_cause(error)}"
            raise _make_download_error(url, reason, target) from None
        write_text(checksums_path, json.dumps({file["key"]: file["checksum"] for file in files}))
    if not checksum and checksums_path.exists():
        checksum = json.loads(checksums_path.read_bytes()).get(target.name)
    return download_file(url, target, checksum)


def download_parts(
    download_part: Callable[[str], object], names: Sequence[str], description: str
) -> list[str]:
    """Download many parts, and continue after a failure unless the host appears to be down.

    Args:
        download_part: downloads the part with the given name, or raises `DownloadError`.
        names: the names of the parts.
        description: the label of the progress bar.

    Returns:
        The error message of each part that failed. After `MAX_CONSECUTIVE_FAILURES`, the remaining
        parts are neither attempted nor listed.
    """
    failures = []
    consecutive_failures = 0
    # Shuffle, so that a few broken parts cannot block the same later ones on every run.
    for name in track_progress(random.Random().sample(names, len(names)), description):
        try:
            download_part(name)
            consecutive_failures = 0
        except DownloadError as error:
            print(f"{name} failed.", file=sys.stderr)
            failures.append(str(error))
            consecutive_failures += 1
        if consecutive_failures == MAX_CONSECUTIVE_FAILURES:
            print(f"Stopped after {consecutive_failures} consecutive failures.", file=sys.stderr)
            break
    return failures


def read_url(url: str) -> bytes:
    """Read a small response, such as a listing, into memory.

    Args:
        url: the URL to request.

    Returns:
        The response's body.

    Raises:
        requests.RequestException: if the request fails after its retries.
    """
    with _get_session().get(url, timeout=TIMEOUT_SECONDS) as response:
        response.raise_for_status()
        return response.content


def compute_checksum(path: Path, algorithm: str = "sha256") -> str:
    """Hash a file.

    Args:
        path: the file.
        algorithm: the name of a `hashlib` algorithm.

    Returns:
        The digest, as `<algorithm>:<hexadecimal digits>`.
    """
    with path.open("rb") as file:
        return f"{algorithm}:{hashlib.file_digest(file, algorithm).hexdigest()}"


def make_corruption_error(path: Path, reason: str) -> DownloadError:
    """Create the error for a download that has no checksum and proves invalid when it is read.

    Args:
        path: the downloaded file or directory.
        reason: what is wrong with it, as a clause.

    Returns:
        The error to raise.
    """
    return DownloadError(f"{path} is truncated or corrupt ({reason}). Delete it and try again.")


def describe_cause(error: BaseException) -> str:
    """Describe the root cause of a failed request.

    Args:
        error: the last exception of a chain.

    Returns:
        The HTTP status if the server responded, or else the message of the first exception, such
        as "Connection refused".
    """
    while (response := getattr(error, "response", None)) is None:
        cause = error.__cause__ or error.__context__
        if cause is None:
            return str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        error = cause
    return f"HTTP {response.status_code}"


def _is_verified(path: Path, checksum: str | None) -> bool:
    if not path.is_file():
        return False
    return checksum is None or compute_checksum(path, checksum.partition(":")[0]) == checksum


def _make_download_error(url: str, reason: str, target: Path) -> DownloadError:
    note = " The existing file at that path has the wrong checksum." if target.exists() else ""
    return DownloadError(
        f"Could not download {url} ({reason}). Run the same command to resume, or save that file "
        f"manually as {target}.{note}"
    )


@cache
def _get_session() -> requests.Session:
    retry = Retry(
        MAX_RETRIES,
        connect=2,
        read=2,
        status_forcelist=RETRY_STATUSES,
        backoff_factor=1,
        raise_on_status=False,
    )
    session = requests.Session()
    session.headers["User-Agent"] = f"lungbook/{__version__}"  # Zenodo has rejected the default.
    for scheme in ("http://", "https://"):
        session.mount(scheme, HTTPAdapter(max_retries=retry))
    return session


def _download_with_retries(url: str, partial_path: Path) -> None:
    """Resume after a dropped connection. The session retries only until the body starts."""
    for _ in range(MAX_RETRIES):
        with suppress(requests.exceptions.ChunkedEncodingError):
            return _download_remainder(url, partial_path)
    _download_remainder(url, partial_path)


def _download_remainder(url: str, partial_path: Path) -> None:
    offset = partial_path.stat().st_size if partial_path.exists() else 0
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={offset}-"} if offset else {})
    with _get_session().get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
        if offset and response.status_code == requests.codes.range_not_satisfiable:
            return  # The partial file is already complete.
        response.raise_for_status()
        if response.status_code != requests.codes.partial_content:
            offset = 0  # The server ignores the Range header, and sends the whole file.
        length = response.headers.get("Content-Length")
        size = {"total": offset + int(length) if length else None, "initial": offset}
        progress_bar = track_progress(None, partial_path.stem, unit="B", unit_scale=True, **size)
        with progress_bar, partial_path.open("ab" if offset else "wb") as file:
            for chunk in response.iter_content(CHUNK_BYTES):
                progress_bar.update(file.write(chunk))
