"""8,105 axial patches of LUNA16 candidates, from the JPEG files of a public repository."""

import hashlib
import io
import re
from pathlib import Path

import numpy as np
from PIL import Image

from lungbook.ct.hounsfield import from_8_bit
from lungbook.data.patch_set import PatchSet
from lungbook.data.readers.patch_files import write_patch_set
from lungbook.datasets.manifests import Manifest
from lungbook.datasets.sources import luna16
from lungbook.utils.download import make_corruption_error

PATCH_SHAPE = (50, 50)


def build_patch_set(manifest: Manifest, output_directory: Path) -> None:
    """Download the images, and write those of `PATCH_SHAPE` with their rows of `candidates.csv`.

    Args:
        manifest: the manifest of `luna16-slices`.
        output_directory: the directory of the patch set.
    """
    archive_path = manifest.fetch_file("LungCancerDetection.zip")
    jpegs = _read_listed_jpegs(archive_path)
    # GitHub's archives are not byte-stable, so the checksum covers the images instead.
    digest = hashlib.sha256(b"".join(b"%d:%b" % item for item in jpegs.items())).hexdigest()
    if digest != manifest.settings["images_sha256"]:
        raise make_corruption_error(archive_path, "the checksum of its images does not match")
    images = {row: np.asarray(Image.open(io.BytesIO(jpeg))) for row, jpeg in jpegs.items()}
    rows = [row for row, image in images.items() if image.shape == PATCH_SHAPE]
    index = luna16.load_candidates(manifest).iloc[rows].assign(candidate_row=rows)
    hu = from_8_bit(np.stack([images[row] for row in rows]))
    write_patch_set(PatchSet.of(hu, index, manifest.origin), output_directory)


def _read_listed_jpegs(archive_path: Path) -> dict[int, bytes]:
    """Read the images that the label files list, by candidate row. The rest are rotated copies."""
    jpegs = {}
    with luna16.open_archive(archive_path) as archive:
        members = set(archive.namelist())
        for listing in (name for name in archive.namelist() if name.endswith("datalabels.txt")):
            for name, row in re.findall(r"(\w+/image_(\d+)\.jpg)", archive.read(listing).decode()):
                member = f"{listing.rpartition('/')[0]}/{name}"
                if member in members:  # A missing image fails the caller's checksum.
                    jpegs[int(row)] = archive.read(member)
    return dict(sorted(jpegs.items()))
