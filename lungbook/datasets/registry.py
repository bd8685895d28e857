"""Load a patch set by dataset name or by path: the value of `--nodules`."""

import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from lungbook.data.cubes import select_nodules
from lungbook.data.origin import Origin
from lungbook.data.patch_set import PatchSet
from lungbook.data.readers.patch_files import read_patch_set
from lungbook.data.readers.point_table import read_scan_table
from lungbook.data.readers.scan_list import is_table
from lungbook.datasets.downloads import download_dataset
from lungbook.datasets.manifests import Manifest, load_manifests, resolve_dataset_path
from lungbook.datasets.synthetic.nodules import PATIENT_COUNTS, make_phantoms
from lungbook.utils.choices import PROFILES, check_choice

SMOKE_ROW_COUNT = 240
MASKED_PHANTOM_COUNTS = {"smoke": 80, "quick": 240, "paper": 2000}
PATCH_SET_FILES = ("patches.npz", "index.csv", "index.xlsx")


def load_nodules(
    nodules: str | Path = "phantoms",
    *,
    profile: str = "quick",
    every_row: bool = False,
    labelled: bool = True,
    skip_unusable: bool = False,
) -> PatchSet:
    """Load CT patches of nodule candidates, with their labels and patients.

    Args:
        nodules: the name of a dataset, the directory of a patch set, or the path of a table of
            points in scans. A small public dataset is downloaded on first use.
        profile: `"smoke"`, `"quick"` or `"paper"`. It sets the number of phantoms. Any other data
            is validated in full, and `"smoke"` then subsamples it to a few hundred rows, plus all
            rows whose `split` is `test`.
        every_row: do not subsample at the profile `"smoke"`.
        labelled: require a label in every row. If False, a missing label is read as -1.
        skip_unusable: report and skip the rows of scans that cannot be read, instead of raising.
            This is always done for a public dataset.

    Returns:
        The patches in HU, of shape (N, y, x) or (N, z, y, x), with one row of `index` for each.

    Raises:
        InputError: if `nodules` is neither a dataset nor a path, or its content is invalid.

    Example:
        >>> patches = load_nodules("phantoms", profile="smoke")
        >>> patches.hu.shape
        (240, 32, 32, 32)
    """
    if nodules == "phantoms":
        return make_phantoms(PATIENT_COUNTS[check_choice("profile", profile, PROFILES)])
    manifests = {name: entry for name, entry in load_manifests().items() if entry.task == "nodules"}
    if isinstance(nodules, str) and nodules in manifests:
        patches = _load_public_dataset(manifests[nodules])
    else:
        path = resolve_dataset_path(nodules, manifests)
        directory = find_patch_set_directory(path)
        if is_table(path) and not directory:
            patches = read_scan_table(
                path, Origin(), labelled=labelled, skip_unusable=skip_unusable
            )
        else:
            patches = _identify_origin(read_patch_set(directory or path, labelled=labelled))
    return _subsample_rows(patches) if profile == "smoke" and not every_row else patches


def load_cubes(cubes: str, patches: PatchSet, profile: str = "quick") -> PatchSet | None:
    """Load the nodule cubes that a chapter's parameter `cubes` selects.

    Args:
        cubes: as `nodules` of `load_nodules`. If empty, the cubes that `patches` were cropped from.
        patches: the chapter's patches.
        profile: as for `load_nodules`.

    Returns:
        The cubes, or None if `cubes` is empty and `patches` were not cropped from public cubes.
    """
    is_cropped_from_cubes = patches.origin.public and patches.origin.name == "luna16-3d"
    name = cubes or ("luna16-cubes" if is_cropped_from_cubes else "")
    return load_nodules(name, profile=profile) if name else None


def load_masked_nodules(cubes: str | Path = "phantoms", profile: str = "quick") -> PatchSet:
    """Load 3D patches of nodules with their segmentation masks.

    Args:
        cubes: as `nodules` of `load_nodules`.
        profile: as for `load_nodules`. It also limits the phantoms to `MASKED_PHANTOM_COUNTS`.

    Returns:
        The patches that contain a nodule. Phantoms get LIDC's `texture`: 1 for ground glass, and
        5 for solid.
    """
    patches = load_nodules(cubes, profile=profile)
    if cubes == "phantoms":
        patches = patches[patches.mask.any((1, 2, 3))][: MASKED_PHANTOM_COUNTS[profile]]
        texture = np.where(patches.index["kind"] == "ground-glass", 1, 5)
        patches = replace(patches, index=patches.index.assign(texture=texture))
    return select_nodules(patches)


def find_patch_set_directory(path: Path) -> Path | None:
    """Find the patch set that a path refers to.

    Args:
        path: possibly the directory of a patch set, or one of its `PATCH_SET_FILES`.

    Returns:
        The patch set's directory, or None if `path` is neither.
    """
    if path.name in PATCH_SET_FILES and path.with_name("patches.npz").exists():
        return path.parent
    return path if any((path / name).exists() for name in PATCH_SET_FILES) else None


def hash_patch_set(patches: PatchSet) -> str:
    """Compute the digest that a manifest stores as `settings.content`.

    Args:
        patches: the patch set.

    Returns:
        The hexadecimal SHA-256 of the images and their labels. It is independent of row order.
    """
    rows = np.char.add(patches.digests[patches.rows], patches.label.astype(str))
    return hashlib.sha256(" ".join(sorted(rows)).encode()).hexdigest()


def _load_public_dataset(manifest: Manifest) -> PatchSet:
    if manifest.automatic and not manifest.is_ready:
        download_dataset(manifest.name)
    manifest.check_downloaded()
    if manifest.part:
        return read_scan_table(manifest.main_file, manifest.origin, skip_unusable=True)
    patches = read_patch_set(manifest.directory)
    if patches.origin.name == manifest.name:  # Otherwise the user copied a patch set here.
        return replace(patches, origin=manifest.origin)
    return _identify_origin(patches)


def _identify_origin(patches: PatchSet) -> PatchSet:
    """Give `patches` the origin of the public dataset with the same content, if there is one."""
    digest = hash_patch_set(patches)
    for manifest in load_manifests().values():
        if manifest.settings.get("content") == digest:
            return replace(patches, origin=manifest.origin)
    return patches


def _subsample_rows(patches: PatchSet) -> PatchSet:
    """Subsample for `smoke`. Keep every row marked `test`, because each must receive a score."""
    if "split" not in patches.index:
        return patches.sample(SMOKE_ROW_COUNT)
    subsets = (patches[patches.index["split"] == split] for split in ("train", "val"))
    sampled_rows = np.concatenate([subset.sample(SMOKE_ROW_COUNT).rows for subset in subsets])
    return patches[np.isin(patches.rows, sampled_rows) | (patches.index["split"] == "test")]
