"""A patch set on disk: `patches.npz`, `index.csv` and, optionally, `about.json`."""

import json
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
import pandas as pd

from lungbook.data.intensities import describe_non_hu_patches
from lungbook.data.numbers import parse_numbers
from lungbook.data.origin import Origin
from lungbook.data.patch_set import SPACING_COLUMNS, PatchSet
from lungbook.data.readers.cases import COLUMNS, check_unique_mapping, read_cases
from lungbook.data.readers.patch_array import check_shape, read_masks, read_pixels
from lungbook.data.readers.tables import Table, format_csv
from lungbook.errors import InputError, raise_problems
from lungbook.utils.choices import BOOLEAN_WORDS
from lungbook.utils.files import write_atomically, write_text

FORMAT = 1
METADATA_KEYS = ("name", "synthetic", "credit", "classes")


def read_patch_set(directory: Path, *, labelled: bool = True) -> PatchSet:
    """Read and validate a patch set.

    Args:
        directory: contains `patches.npz`, and `index.csv` or `index.xlsx`.
        labelled: if false, a row may have no label, which is read as -1.

    Returns:
        The patch set.

    Raises:
        InputError: with every problem that was found.
    """
    index_paths = [
        path for path in (directory / "index.csv", directory / "index.xlsx") if path.exists()
    ]
    if len(index_paths) != 1 or not (directory / "patches.npz").exists():
        raise InputError(
            f"{directory} is not a patch set: it needs patches.npz and one index.csv or index.xlsx."
        )
    table = Table(index_paths[0], COLUMNS)
    origin = read_origin(directory)
    if not labelled and "label" in table.cells:
        _clear_missing_labels(table, has_metadata=(directory / "about.json").exists())
    try:
        hu = read_pixels(directory / "patches.npz", len(table))
    except InputError as error:
        read_cases(table, labelled=labelled and "label" in table.cells, classes=len(origin.classes))
        raise InputError(*table.problems, *error.problems) from None
    masks = read_masks(directory / "patches.npz", hu.shape)
    if masks is not None and "label" not in table.cells:  # Derive the labels from the masks.
        table.cells["label"] = np.where(masks.reshape(len(masks), -1).any(1), "1", "0")
    cases = read_cases(table, labelled=labelled, classes=len(origin.classes))
    patches = PatchSet.of(hu, cases, origin, masks)
    check_patches(table, patches)
    for problem in describe_non_hu_patches(hu, [patches.patient, patches.label]):
        table.problems.append(f"{directory / 'patches.npz'}: {problem}")
    if patches.dims == 3 and ("spacing_xy" in cases) != ("spacing_z" in cases):
        table.problems.append(f"{table.path}: give both spacing_xy and spacing_z, or neither.")
    raise_problems(table.problems)
    return patches


def check_patches(table: Table, patches: PatchSet) -> None:
    """Check for non-finite or constant patches, and for duplicates across patients.

    Args:
        table: each problem is added to `table.problems`.
        patches: the patches of the table's rows.
    """
    axes = tuple(range(1, patches.pixels.ndim))
    minimum, maximum = (
        patches.pixels.min(axes)[patches.rows],
        patches.pixels.max(axes)[patches.rows],
    )
    is_finite = np.isfinite(minimum) & np.isfinite(maximum)
    for row in patches.rows[~is_finite]:
        table.add_problem(row, "its patch contains NaN or infinity. Re-extract or delete it.")
    for row in patches.rows[is_finite & (minimum == maximum)]:
        value = patches.pixels[row].max()
        table.add_problem(row, f"its patch is a constant {value:g} HU. Re-extract or delete it.")
    images = patches.index[is_finite & (minimum != maximum)]
    images = images.assign(patch=patches.digests[images.index].astype("U12"))
    check_unique_mapping(
        table, images, "patch", "patient", "The pixels are identical: delete the copy."
    )


def _clear_missing_labels(table: Table, *, has_metadata: bool) -> None:
    """Replace the label -1, which release 0.7.0 wrote for an unlabelled patch, by an empty cell."""
    labels = parse_numbers(table.cells["label"]).values
    # Only -1 and +1, in a set that `write_patch_set` did not write, may encode two classes.
    if has_metadata or set(labels.dropna()) != {-1, 1}:
        table.cells.loc[labels == -1, "label"] = ""


def write_patch_set(patches: PatchSet, folder: str | Path) -> None:
    """Save a patch set, so that `load_nodules` returns the same patches.

    The pixels, masks, spacing, patients, labels and class names are preserved exactly. A set with
    unlabelled patches is loaded with `labelled=False`.

    Args:
        patches: 2D or 3D patches, with sides of 8 to 256 pixels.
        folder: a new or empty directory. An existing patch set is never overwritten.

    Example:
        >>> import numpy as np, lungbook
        >>> hu = np.random.default_rng(0).normal(-850, 40, (4, 32, 32))
        >>> lungbook.write_patch_set(lungbook.from_arrays(hu, [0, 1, 0, 1]), "my-patches")
        >>> lungbook.load_nodules("my-patches").label
        array([0, 1, 0, 1])
    """
    directory = Path(folder).expanduser()
    if not len(patches):
        raise InputError(f"There are no patches to write to {directory}.")
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise InputError(f"{directory} already exists. Choose a new directory for the patch set.")
    check_shape(directory, (len(patches), *patches.shape), patches.pixels.dtype, len(patches))
    index_csv = format_csv(_build_stored_index(patches), float_format=None)
    with write_atomically(directory) as temporary_path:
        write_text(temporary_path / "index.csv", index_csv)
        masks = {} if patches.masks is None else {"mask": patches.mask}
        # `np.savez_compressed` has no choice of level. Its default takes three times as long.
        with ZipFile(temporary_path / "patches.npz", "w", ZIP_DEFLATED, compresslevel=1) as archive:
            for name, array in {"hu": patches.hu, **masks}.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                    np.save(file, array)
        metadata = {"format": FORMAT} | {key: getattr(patches.origin, key) for key in METADATA_KEYS}
        write_text(temporary_path / "about.json", json.dumps(metadata, indent=1))


def _build_stored_index(patches: PatchSet) -> pd.DataFrame:
    """Return the index with the current spacing, and with an empty cell for each missing label."""
    index = patches.index.copy()
    # `plane` and rescaling change `patches.spacing`, and leave the index's columns as they were.
    columns = SPACING_COLUMNS[-patches.dims :]
    index[columns] = patches.spacing
    if np.isnan(patches.spacing).all():
        index = index.drop(columns=columns)
    elif index["spacing_row"].equals(index["spacing_xy"]):
        index = index.drop(columns="spacing_row")
    if "label" in index:
        index["label"] = index["label"].astype(object).mask(index["label"] == -1, "")
    return index


def read_origin(directory: Path) -> Origin:
    """Read a patch set's `about.json`.

    Args:
        directory: the patch set's directory.

    Returns:
        The provenance, with defaults if the file or a key is absent. `public` is always false.
    """
    path = directory / "about.json"
    try:
        metadata = json.loads(path.read_bytes()) if path.exists() else {}
        is_newer = metadata.get("format", FORMAT) > FORMAT
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{path} cannot be read ({error}). Fix or delete it.") from None
    if is_newer:
        raise InputError(f"{path} has format {metadata['format']}. Upgrade lungbook to read it.")
    synthetic = str(metadata.get("synthetic") or False).strip().lower()
    classes = metadata.get("classes", list(Origin.classes))
    if synthetic not in BOOLEAN_WORDS:
        raise InputError(f"{path}: synthetic is {metadata['synthetic']!r}. Give true or false.")
    if not isinstance(classes, list) or len(classes) < 2:
        raise InputError(f"{path}: classes is {classes!r}. Give a list of two names or more.")
    return Origin(
        name=str(metadata.get("name") or Origin.name),
        synthetic=BOOLEAN_WORDS[synthetic],
        credit=str(metadata.get("credit") or ""),
        classes=tuple(map(str, classes)),
        path=str(directory),
    )
