"""Dataset manifests: the description, URLs, checksums, licence and task of each dataset."""

import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lungbook.data.origin import Origin
from lungbook.errors import InputError, make_unknown_name_error
from lungbook.utils.choices import check_choice
from lungbook.utils.files import get_home_directory, get_shipped_directory


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The content of one TOML file in `data_manifests/`.

    Attributes:
        name: the file's name without its suffix.
        summary: the description that `lungbook data list` prints.
        licence: the licence of the data.
        citation: who created and labelled the data.
        classes: the class names, indexed by label.
        size: the size of the download, as text.
        source: the module of `lungbook.datasets.sources` that converts the downloaded files. It is
            empty for synthetic data.
        task: `nodules` or `volumes`: the command-line option that accepts this dataset.
        automatic: whether the dataset is downloaded on first use, without `lungbook data get`.
        part: for a dataset of whole scans, a description of the values of `--part`.
        files: for each file name, its `url` or the URL of its `zenodo` record; its `checksum`, if
            known; and for a table without a checksum, its number of `rows`.
        settings: further values that are specific to `source`.
    """

    name: str
    summary: str
    licence: str
    citation: str
    classes: tuple[str, ...] = ("non-nodule", "nodule")
    size: str = ""
    source: str = ""
    task: str = "nodules"
    automatic: bool = False
    part: str = ""
    files: dict[str, dict[str, Any]] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def directory(self) -> Path:
        """The directory of the converted dataset."""
        return get_home_directory() / "downloads" / self.name

    @property
    def main_file(self) -> Path:
        """The file whose existence marks the dataset as ready."""
        if self.task == "volumes":
            return self.directory / "scans.csv"
        return self.directory / ("nodules.csv" if self.part else "patches.npz")

    @property
    def is_ready(self) -> bool:
        """Whether the dataset can be loaded without a download."""
        return not self.source or self.main_file.exists()

    @property
    def credit(self) -> str:
        """The citation and the licence."""
        return f"{self.citation} Licence: {self.licence}."

    @property
    def origin(self) -> Origin:
        """The provenance that the loaded data carries."""
        return Origin(self.name, credit=self.credit, classes=tuple(self.classes), public=True)

    @property
    def originals_directory(self) -> Path:
        """The directory of the downloaded files. The user may also save a file there manually."""
        return get_home_directory() / "downloads" / "originals"

    @property
    def scan_directory(self) -> Path:
        """The directory of the scans. It is separate, so adding a part rewrites only the tables."""
        return self.originals_directory / self.name

    def check_downloaded(self) -> None:
        """Raise `InputError`, with the command to run, unless the dataset is ready."""
        if not self.is_ready:
            raise InputError(
                f"{self.name} is not downloaded automatically because of its size ({self.size}). "
                f"Run `lungbook data get {self.name}` first."
            )

    def get_relative_path(self, scan_path: Path) -> str:
        """Format the path of a scan for the `image` column of the dataset's tables.

        Args:
            scan_path: a file or directory under `scan_directory`.

        Returns:
            The path relative to `directory`, with forward slashes.
        """
        return f"../{scan_path.relative_to(self.directory.parent).as_posix()}"

    def fetch_file(self, name: str) -> Path:
        """Download one of the dataset's files, unless a verified copy exists.

        Args:
            name: a key of `files`.

        Returns:
            The file's path in `originals_directory`.
        """
        # Imported here, so that listing the datasets does not load requests.
        from lungbook.utils.download import download_file, download_from_zenodo

        entry, target = self.files[name], self.originals_directory / name
        if "zenodo" in entry:
            return download_from_zenodo(entry["zenodo"], target, entry.get("checksum"))
        return download_file(entry["url"], target, entry.get("checksum"))


def load_manifests() -> dict[str, Manifest]:
    """Read all manifests.

    Returns:
        The manifests by dataset name, in the order of their file names.
    """
    paths = sorted(get_shipped_directory("data_manifests").glob("*.toml"))
    return {p.stem: Manifest(name=p.stem, **tomllib.loads(p.read_text("utf-8"))) for p in paths}


def load_manifest(name: str) -> Manifest:
    """Read one manifest.

    Args:
        name: the dataset's name. An unknown name raises `InputError`.

    Returns:
        The dataset's manifest.
    """
    manifests = load_manifests()
    return manifests[check_choice("dataset", name, manifests)]


def resolve_dataset_path(value: str | Path, dataset_names: Iterable[str]) -> Path:
    """Interpret an argument that is not the name of a dataset as a path.

    Args:
        value: the user's argument.
        dataset_names: the names to suggest in the `InputError` if the path does not exist.

    Returns:
        The path, with `~` expanded.
    """
    path = Path(value).expanduser()
    if not str(value) or not path.exists():
        unknown_name = make_unknown_name_error("dataset", str(value), dataset_names)
        raise InputError(f"No such file or directory. {unknown_name}")
    return path
