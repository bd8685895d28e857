"""LUNA16's nodules as 50 mm cubes with masks, joined to its diameters and to LIDC's ratings."""

import hashlib
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from lungbook.ct.candidates import POSITION_COLUMNS
from lungbook.ct.hounsfield import replace_padding
from lungbook.ct.io.volume_files import open_volume
from lungbook.ct.resample import sample_points
from lungbook.ct.scan import Scan
from lungbook.data.patch_set import PatchSet
from lungbook.data.readers.patch_files import write_patch_set
from lungbook.datasets.manifests import Manifest, load_manifest
from lungbook.datasets.sources import lidc, luna16
from lungbook.utils.download import make_corruption_error
from lungbook.utils.progress import track_progress

CUBE_SIZE = 50
"""The edge length of a cube, in voxels of 1 mm."""
CORNER_COLUMNS = ["corner_x", "corner_y", "corner_z"]
"""The columns with the LPS position of a cube's first voxel, in mm."""
RATINGS = ("malignancy", "texture", "subtlety")
MAX_CENTRE_DISTANCE_MM = 7.0
"""A cube is skipped unless one of LUNA16's nodules is within this distance of its centre."""


def build_patch_set(manifest: Manifest, output_directory: Path) -> None:
    """Download the cubes, resample them to LPS, and write them with their annotations.

    Args:
        manifest: the manifest of `luna16-cubes`.
        output_directory: the directory of the patch set.
    """
    annotations = load_annotations(manifest)
    offsets = np.moveaxis(np.indices((CUBE_SIZE,) * 3), 0, -1)[..., ::-1]
    rows, cubes, masks = [], [], []
    with TemporaryDirectory(dir=output_directory.parent) as scratch_directory:
        for path in track_progress(_extract_cubes(manifest, Path(scratch_directory)), "cubes"):
            cube = read_crop(path)
            centre = cube.voxel_to_world(np.full(3, CUBE_SIZE / 2))
            annotation_row = find_central_nodule(path, centre, annotations)
            if annotation_row is None:
                continue
            # Some scans are stored mirrored, and some cubes are truncated at the scan's border.
            corner = cube.voxel_to_world(np.array([[0] * 3, [CUBE_SIZE - 1] * 3])).min(0)
            mask = read_crop(path.with_name(path.name.replace("_dcm_", "_seg_")))
            cubes.append(sample_points(cube, corner + offsets).round().astype(np.int16))
            masks.append(sample_points(mask, corner + offsets) > 0.5)
            rows.append([annotation_row, *corner, np.sign(cube.affine[0, 0])])

    index = build_index(rows, annotations).assign(spacing_xy=1.0, spacing_z=1.0)
    patches = PatchSet.of(np.stack(cubes), index, manifest.origin, np.stack(masks))
    write_patch_set(patches, output_directory)


def find_central_nodule(path: Path, centre: np.ndarray, annotations: pd.DataFrame) -> int | None:
    """Match a crop to the nodule that it is centred on.

    Args:
        path: the crop's file, whose name starts with the series UID and an underscore.
        centre: the crop's centre in LPS mm, shape (3,).
        annotations: the result of `load_annotations`.

    Returns:
        The row of the nearest nodule within `MAX_CENTRE_DISTANCE_MM`, or None.
    """
    nodules = annotations[annotations["series"] == path.name.split("_")[0]]
    distances = np.linalg.norm(nodules[POSITION_COLUMNS] - centre, axis=1)
    is_matched = (distances < MAX_CENTRE_DISTANCE_MM).any()
    return int(nodules.index[distances.argmin()]) if is_matched else None


def build_index(rows: list[list], annotations: pd.DataFrame) -> pd.DataFrame:
    """Join crops to their nodules' annotations, scans, ratings and split.

    Args:
        rows: for each crop, its row of `annotations`, its `CORNER_COLUMNS`, and the sign of its
            scan's x axis.
        annotations: the result of `load_annotations`.

    Returns:
        The index of a patch set, with the spacing of the scans.
    """
    index = pd.DataFrame(rows, columns=["annotation_row", *CORNER_COLUMNS, "direction"])
    index = index.join(annotations, on="annotation_row").join(lidc.load_scans(), on="series")
    index = index.join(load_ratings(index)).drop(columns="direction")
    numbers = load_manifest("luna16-cubes").settings["test_patients"]
    is_test = index["patient"].isin(map(lidc.format_patient, numbers))
    split = np.where(is_test, "test", "train")
    return index.assign(thickness_mm=index["spacing_z"], split=split, label=1)


def get_crop_scan(crops: PatchSet, row: int) -> Scan:
    """Wrap one crop as a scan in patient coordinates.

    Args:
        crops: the patch set `luna16-cubes` or `luna22-crops`, or a subset of it.
        row: one of `crops.rows`.

    Returns:
        A scan that shares the patch's voxels.
    """
    affine = np.diag([*crops.voxel_mm[row][::-1], 1.0])
    affine[:3, 3] = crops.index.loc[row, CORNER_COLUMNS].to_numpy(float)
    return Scan(crops.pixels[row], affine)


def load_annotations(manifest: Manifest) -> pd.DataFrame:
    """Download LUNA16's nodules.

    Args:
        manifest: a manifest that lists `annotations.csv`.

    Returns:
        `series`, `x`, `y`, `z` (LPS, in mm) and `diameter_mm` for each nodule.
    """
    return pd.read_csv(manifest.fetch_file("annotations.csv")).rename(columns=luna16.COLUMNS)


def _extract_cubes(manifest: Manifest, directory: Path) -> list[Path]:
    """Extract the images and masks to `directory`, and return the paths of the images."""
    archive_path = manifest.fetch_file("node21_generation_baseline.zip")
    digest = hashlib.sha256()  # GitHub's archives are not byte-stable, so hash the images instead.
    with luna16.open_archive(archive_path) as archive:
        for name in sorted(archive.namelist()):
            if Path(name).match("nodule_patches/*.mha"):
                content = archive.read(name)
                digest.update(Path(name).name.encode() + content)
                (directory / Path(name).name).write_bytes(content)
    if digest.hexdigest() != manifest.settings["images_sha256"]:
        raise make_corruption_error(archive_path, "the checksum of its images does not match")
    return sorted(directory.glob("*_dcm_*.mha"))


def read_crop(path: Path) -> Scan:
    """Read a small volume, without the checks for a whole chest.

    Args:
        path: a MetaImage or NIfTI file.

    Returns:
        The volume, with its padding replaced by air.
    """
    volume = open_volume(path)
    hu = volume.read()
    replace_padding(hu)
    return Scan(hu, volume.affine)


def load_ratings(cubes: pd.DataFrame) -> pd.DataFrame:
    """Look up LIDC's ratings of LUNA16's nodules.

    Args:
        cubes: rows of `load_annotations`, with their scan's `spacing_xy`, and the sign of its x
            axis as `direction`.

    Returns:
        For each row, the mean of each of `RATINGS`, and each reader's as in `malignancy_1`. LIDC's
        readers are anonymous, so `_1` is not the same radiologist for every nodule.
    """
    nodules = lidc.load_nodule_groups()
    nodules = nodules[nodules["readers"] >= lidc.MIN_READER_COUNT]
    by_series = nodules.groupby("series")
    nodule_ids = pd.concat(
        _match_nodules(rows, by_series.get_group(uid)) for uid, rows in cubes.groupby("series")
    )
    annotations = lidc.load_annotations()
    annotations = annotations.assign(reader=annotations.groupby("nodule").cumcount() + 1)
    table = nodules[["readers", *RATINGS]].round(4)
    for rating in RATINGS:
        by_reader = annotations.pivot(index="nodule", columns="reader", values=rating)
        table = table.join(by_reader.astype("Int64").add_prefix(f"{rating}_"))
    return table.loc[nodule_ids].set_axis(nodule_ids.index)


def _match_nodules(cubes: pd.DataFrame, nodules: pd.DataFrame) -> pd.Series:
    """Assign each cube of one scan to a LIDC nodule ID, by position and diameter.

    LIDC's database has a nodule's z, but not the scan's in-plane origin. Each (cube, nodule) pair
    implies an origin; the origin whose optimal assignment has the lowest cost is used.
    """
    cube_features = cubes[[*POSITION_COLUMNS, "diameter_mm"]].to_numpy()
    nodule_features = nodules[["column", "row", "z", "diameter_mm"]].to_numpy(copy=True)
    nodule_features[:, :2] *= cubes["spacing_xy"].iloc[0] * cubes["direction"].iloc[0]
    assignments = []
    for origin in (cube_features[:, None] - nodule_features).reshape(-1, 4) * [1, 1, 0, 0]:
        costs = cdist(cube_features, nodule_features + origin)
        assignment = linear_sum_assignment(costs)
        assignments.append((costs[assignment].sum(), assignment))
    _, (cube_indices, nodule_indices) = min(assignments, key=lambda item: item[0])
    return pd.Series(nodules.index[nodule_indices], cubes.index[cube_indices])
