"""NoduleMNIST3D. Every patch is a nodule, labelled benign or malignant."""

from pathlib import Path

import numpy as np
import pandas as pd

from lungbook.ct.hounsfield import from_8_bit
from lungbook.data.patch_set import PatchSet
from lungbook.data.readers.patch_files import write_patch_set
from lungbook.data.splits import SPLIT_NAMES
from lungbook.datasets.manifests import Manifest


def build_patch_set(manifest: Manifest, output_directory: Path) -> None:
    """Download the arrays, and write their distinct patches with the official split.

    Args:
        manifest: the manifest of `nodulemnist3d`.
        output_directory: the directory of the patch set.
    """
    with np.load(manifest.fetch_file("nodulemnist3d.npz")) as arrays:
        pixels = np.concatenate([arrays[f"{split}_images"] for split in SPLIT_NAMES])
        tables = [
            {"split": split, "label": arrays[f"{split}_labels"].ravel()} for split in SPLIT_NAMES
        ]
    index = pd.concat(map(pd.DataFrame, tables), ignore_index=True)
    # There are no patient IDs, so each nodule is a separate patient.
    index["patient"] = [f"nodule-{row}" for row in index.index]
    patches = PatchSet.of(from_8_bit(pixels), index, manifest.origin)
    write_patch_set(patches[~pd.Series(patches.digests).duplicated()], output_directory)
