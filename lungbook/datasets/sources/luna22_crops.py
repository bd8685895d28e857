"""LUNA22's crops: about 90 mm of chest around each LUNA16 nodule, at the scan's own spacing."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from lungbook.data.patch_set import PatchSet
from lungbook.data.readers.patch_files import write_patch_set
from lungbook.datasets.manifests import Manifest, load_manifest
from lungbook.datasets.sources import luna16, luna16_cubes
from lungbook.utils.progress import track_progress


def build_patch_set(manifest: Manifest, output_directory: Path) -> None:
    """Download the crops, and write each with the annotation of its central nodule.

    A crop with no nodule at its centre is skipped. Most such crops are from scans with flipped
    axes, whose direction their headers have lost.

    Args:
        manifest: the manifest of `luna22-crops`.
        output_directory: the directory of the patch set.
    """
    annotations = luna16_cubes.load_annotations(load_manifest("luna16-cubes"))
    rows, crops, spacings = [], [], []
    with (
        luna16.open_archive(manifest.fetch_file("LIDC-IDRI_1176.zip")) as archive,
        TemporaryDirectory(dir=output_directory.parent) as scratch_directory,
    ):
        names = sorted(name for name in archive.namelist() if Path(name).match("1.*.nii.gz"))
        for name in track_progress(names, "crops"):
            path = Path(archive.extract(name, scratch_directory))
            crop = luna16_cubes.read_crop(path)
            path.unlink()
            centre = crop.voxel_to_world(np.array(crop.hu.shape) / 2)
            annotation_row = luna16_cubes.find_central_nodule(path, centre, annotations)
            if annotation_row is not None:
                crops.append(crop.hu.astype(np.int16))
                spacings.append(crop.spacing[:2])
                rows.append([annotation_row, *crop.affine[:3, 3], 1])

    index = luna16_cubes.build_index(rows, annotations)
    index[["spacing_z", "spacing_xy"]] = spacings
    write_patch_set(PatchSet.of(np.stack(crops), index, manifest.origin), output_directory)
