"""Real emphysema patches. Mild, moderate and severe are grades of the centrilobular subtype."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.io import loadmat

from lungbook.data.patch_set import PatchSet
from lungbook.data.readers.patch_files import write_patch_set
from lungbook.datasets.manifests import Manifest

CLASS_CODES = ("NT", "CL1", "CL2", "CL3", "PL", "PS")
"""The file's class codes, indexed by label."""
GROUPS_PER_CLASS = 25


def build_patch_set(manifest: Manifest, output_directory: Path) -> None:
    """Download the MATLAB file, and write its distinct patches.

    The file has no patient IDs, and adjacent patches may be of one patient. Each class is therefore
    divided into contiguous groups, which serve as patients so that a split keeps them whole.

    Args:
        manifest: the manifest of `emphysema-patches`.
        output_directory: the directory of the patch set.
    """
    content = loadmat(manifest.fetch_file("EmphysemaPatches.mat"), squeeze_me=True)
    stacks = dict(zip(content["classLabel"], content["EmphyPatch"], strict=True))
    hu = np.concatenate([np.moveaxis(stacks[code], -1, 0) for code in CLASS_CODES])
    labels = np.repeat(range(len(CLASS_CODES)), [stacks[code].shape[-1] for code in CLASS_CODES])
    index = pd.DataFrame({"label": labels})
    by_class = index.groupby("label")
    groups = GROUPS_PER_CLASS * by_class.cumcount() // by_class["label"].transform("size")
    index["patient"] = [
        f"{CLASS_CODES[label]}-{group:02}" for label, group in zip(labels, groups, strict=True)
    ]
    patches = PatchSet.of(hu, index, manifest.origin)
    write_patch_set(patches[~pd.Series(patches.digests).duplicated()], output_directory)
