"""Parse DICOM files into CT slices: geometry, protocol values and pixels."""

import math
import re
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.errors import BytesLengthException
from pydicom.filereader import read_partial
from pydicom.multival import MultiValue
from pydicom.pixels import get_decoder, pixel_array
from pydicom.tag import Tag

from lungbook.ct.hounsfield import AIR, PADDING_MAX_HU
from lungbook.errors import InputError, raise_problems
from lungbook.utils.inputs import list_files

MAX_FILES = 20_000
CT_SOP_CLASSES = (
    uid.CTImageStorage,
    uid.EnhancedCTImageStorage,
    uid.LegacyConvertedEnhancedCTImageStorage,
)
GEOMETRY_TAGS = {"ImagePositionPatient": 3, "ImageOrientationPatient": 6, "PixelSpacing": 2}
"""The tags that define a slice's geometry, and the number of values in each."""
PADDING_TAGS = ("PixelPaddingValue", "PixelPaddingRangeLimit")
ESCAPE = b"\x1b"
"""Starts an ISO 2022 change of character set, as in Japanese names."""
FRAME_GROUPS = ("PlanePosition", "PlaneOrientation", "PixelMeasures", "PixelValueTransformation")
FRAME_TAGS = {
    "PixelMeasuresSequence": {"SliceThickness": "SliceThickness"},
    "CTReconstructionSequence": {"ConvolutionKernel": "ConvolutionKernel"},
    "CTImageFrameTypeSequence": {"ImageType": "FrameType"},
    "FrameContentSequence": {
        "AcquisitionNumber": "FrameAcquisitionNumber",
        "StackID": "StackID",
        "TemporalPositionIndex": "TemporalPositionIndex",
    },
    **{
        f"Unassigned{scope}ConvertedAttributesSequence": {"ConvolutionKernel": "ConvolutionKernel"}
        for scope in ("Shared", "PerFrame")
    },
}
"""Enhanced CT (PS3.3 C.8.15.3): functional group -> {classic keyword: keyword in that group}."""
LOSSY_SYNTAXES = (uid.JPEGBaseline8Bit, uid.JPEGLSNearLossless, uid.JPEG2000, uid.HTJ2K)
"""Transfer syntaxes that allow lossy compression."""
MAX_LOSSLESS_RATIO = 4.0
KEYWORDS = """
    SOPClassUID ImageType Modality VolumeBasedCalculationTechnique PatientName PatientBirthDate
    PatientID StudyDate SeriesInstanceUID SeriesNumber SeriesDescription AcquisitionNumber
    AcquisitionTime ConvolutionKernel SliceThickness RescaleSlope RescaleIntercept
    SharedFunctionalGroupsSequence PerFrameFunctionalGroupsSequence NumberOfFrames Rows Columns
    SamplesPerPixel PlanarConfiguration PhotometricInterpretation BitsAllocated BitsStored
    PixelRepresentation PixelData InstanceNumber LossyImageCompression LossyImageCompressionRatio
    StackID TemporalPositionIndex
"""
TAGS = {keyword: Tag(keyword) for keyword in (*KEYWORDS.split(), *GEOMETRY_TAGS, *PADDING_TAGS)}
"""The only tags that are parsed. Skipping the others makes reading faster."""


@dataclass(frozen=True)
class Slice:
    """One image of a series.

    Attributes:
        path: The file that contains it.
        header: The file's `TAGS`, with deferred pixel data.
        frame: Its index in a multi-frame file; otherwise None.
        position: The LPS position of its first pixel in mm, shape (3,).
        axes: The LPS steps to the next column and the next row in mm, shape (2, 3).
        slope: The rescale slope, or None if the header has none.
        intercept: The rescale intercept, or None if the header has none.
        frame_tags: Values from the frame's functional groups, which override those of `header`.
    """

    path: Path
    header: Dataset
    frame: int | None
    position: np.ndarray
    axes: np.ndarray
    slope: float | None
    intercept: float | None
    frame_tags: dict[str, str]

    def get_text(self, tag: str) -> str:
        """Get a tag's value as text.

        Args:
            tag: A keyword in `TAGS`.

        Returns:
            The values joined by spaces, or an empty string if the tag is absent.
        """
        return self.frame_tags.get(tag) or _get_text(self.header, tag)

    @property
    def instance_number(self) -> int | None:
        """The number that a viewer shows: InstanceNumber, or the frame number counted from 1."""
        if self.frame is not None and _parse_number(self.header, "NumberOfFrames") != 1:
            return self.frame + 1
        number = _parse_number(self.header, "InstanceNumber")
        return None if number is None else int(number)

    @property
    def lossy_ratio(self) -> float:
        """The ratio of lossy compression: 0 if there was none, and 1 if the ratio is unknown."""
        header, measured = self.header, 1.0
        if header.file_meta.TransferSyntaxUID in LOSSY_SYNTAXES:
            frame_count = _parse_number(header, "NumberOfFrames") or 1
            pixel_count = header.Rows * header.Columns * frame_count
            measured = pixel_count * header.BitsAllocated / 8 / self.path.stat().st_size
        # Some encoders and anonymisers omit the flag.
        if _parse_number(header, "LossyImageCompression") != 1 and measured <= MAX_LOSSLESS_RATIO:
            return 0
        return max([1, *(_parse_numbers(header, "LossyImageCompressionRatio") or [measured])])

    def decode_pixels(self) -> np.ndarray:
        """Decode the pixel data.

        Returns:
            The stored values before rescaling, shape (row, column).

        Raises:
            InputError: If the pixel data is truncated or corrupt.
        """
        deferred = self.header.get_item(TAGS["PixelData"], keep_deferred=True)
        try:
            pixels = pixel_array(self.header, index=self.frame)
        except MemoryError:
            raise
        except Exception as error:  # Each decoder raises its own exception types.
            cause = str(error).partition("\n")[0].partition(". ")[0]
            raise InputError(
                f"{self.path} is cut off or damaged ({cause}). Copy it again."
            ) from None
        if self.frame is None:
            # Release the raw bytes, which would double the memory use.
            self.header[TAGS["PixelData"]] = deferred
        return pixels

    def read_into(self, plane: np.ndarray) -> None:
        """Decode and rescale the pixels, and replace the header's padding values with air.

        Args:
            plane: The output array for the HU values, shape (row, column).
        """
        plane[:] = self.decode_pixels()
        slope, intercept = self.slope or 1, self.intercept or 0
        if slope != 1:
            plane *= slope
        plane += intercept
        limits = [limit * slope + intercept for limit in self._get_padding_limits()]
        if limits and max(limits) > PADDING_MAX_HU:  # `replace_padding` handles lower values.
            padding = (plane > min(limits) - slope / 2) & (plane < max(limits) + slope / 2)
            # The padding value is also a valid tissue value.
            if max(limits) >= -1024 and min(limits) <= 3071:
                padding = _select_border_runs(padding)
            plane[padding] = AIR

    def _get_padding_limits(self) -> list[int]:
        """Return the padding range as stored values; headers write -2000 also as 63536."""
        try:
            values = [
                self.header[TAGS[tag]].value for tag in PADDING_TAGS if TAGS[tag] in self.header
            ]
        except BytesLengthException:
            return []
        levels = 2**self.header.BitsStored
        min_value = -levels // 2 if self.header.PixelRepresentation else 0
        limits = [number for number in values if isinstance(number, int)]
        return [(number - min_value) % levels + min_value for number in limits]


@dataclass
class DirectoryContents:
    """The CT slices under a path, and the other content, which error messages describe.

    Attributes:
        slices: The CT slices that have a geometry.
        missing_tags: The geometry tags that other CT images lack.
        modalities: The modalities of the DICOM files that are not CT images.
        not_dicom: The remaining files.
    """

    slices: list[Slice] = field(default_factory=list)
    missing_tags: set[str] = field(default_factory=set)
    modalities: set[str] = field(default_factory=set)
    not_dicom: list[Path] = field(default_factory=list)


def read_headers(path: Path) -> DirectoryContents:
    """Parse the headers of all DICOM files under a path, deferring the pixel data.

    Args:
        path: A directory, which is searched recursively, or a file.

    Returns:
        The CT slices and a summary of the other files.

    Raises:
        InputError: If a file is unreadable, truncated or corrupt, or there are over `MAX_FILES`.
    """
    files = list_files(path)
    if len(files) > MAX_FILES:
        raise InputError(
            f"{path} contains over {MAX_FILES:,} files. Pass the directory of one scan."
        )
    contents, damaged = DirectoryContents(), []
    for file in files:
        if file.name.startswith("._"):  # AppleDouble metadata files.
            continue
        try:
            with file.open("rb") as stream:
                _add_file(contents, file, stream)
        except PermissionError:
            raise InputError(f"{file} is not readable. Change its permissions.") from None
        except Exception:  # pydicom raises many exception types for a corrupt file.
            damaged.append(file)
    # A file that is truncated before the DICM prefix is recognised by its name pattern.
    if contents.not_dicom:
        patterns = {_get_name_pattern(image.path) for image in contents.slices}
        damaged += [file for file in contents.not_dicom if _get_name_pattern(file) in patterns]
    raise_problems(
        [f"{file} is cut off or damaged. Copy it again, or remove it." for file in damaged]
    )
    return contents


def check_pixels(slices: list[Slice]) -> None:
    """Check from the headers that the pixel data is complete and has a decoder.

    Args:
        slices: The slices of one series.

    Raises:
        InputError: If a file is truncated or its transfer syntax is unsupported.
    """
    problems = []
    for image in {image.path: image for image in slices}.values():
        header, syntax = image.header, image.header.file_meta.TransferSyntaxUID
        if not _has_decoder(syntax):
            raise InputError(
                f"{image.path} is compressed as {syntax.name}, which lungbook cannot decode. "
                "Export the series uncompressed, or with a lossless compression."
            )
        if syntax.is_compressed or syntax.is_deflated:
            continue
        pixels: Any = header.get_item(TAGS["PixelData"], keep_deferred=True)
        byte_count = min(pixels.length, image.path.stat().st_size - pixels.value_tell)
        frames = 1 if image.frame is None else image.frame + 1
        if byte_count < frames * header.Rows * header.Columns * header.BitsAllocated // 8:
            problems.append(f"{image.path} is cut off: it lacks some pixels. Copy it again.")
    raise_problems(problems)


@cache
def _has_decoder(syntax: uid.UID) -> bool:
    if syntax == uid.JPEGExtended12Bit:  # pydicom's decoders for it support only 8 bits.
        return False
    try:
        return get_decoder(syntax).is_available
    except NotImplementedError:
        return False


def _add_file(contents: DirectoryContents, file: Path, stream: BinaryIO) -> None:
    start = stream.read(512)
    if not _is_dicom(file, start):
        contents.not_dicom.append(file)
        return
    # Check the SOP class first: parsing a structured report takes as long as 50 slices.
    if uid.CTImageStorage.encode() not in start:
        stream.seek(0)
        partial_header = read_partial(stream, lambda tag, *_: tag > TAGS["Modality"], force=True)
        if _get_sop_class(partial_header) not in CT_SOP_CLASSES:
            contents.modalities.add(_get_text(partial_header, "Modality"))
            return
    stream.seek(0)
    header = pydicom.dcmread(stream, defer_size=4096, force=True, specific_tags=[*TAGS.values()])
    is_localizer = "LOCALIZER" in _get_text(header, "ImageType")
    if _get_sop_class(header) not in CT_SOP_CLASSES or is_localizer:
        return
    if "PixelData" not in header or not (header.Rows and header.Columns and header.BitsAllocated):
        raise EOFError
    if not header.file_meta.get("TransferSyntaxUID"):
        header.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    if "PerFrameFunctionalGroupsSequence" not in header:
        _add_slice(contents, file, header, None, [header] * 4, {})
        return
    shared = (header.get("SharedFunctionalGroupsSequence") or [Dataset()])[0]
    names = [f"{group}Sequence" for group in FRAME_GROUPS]
    shared_tags = _read_frame_tags(shared)
    for frame, per_frame in enumerate(header.PerFrameFunctionalGroupsSequence):
        groups = [(per_frame.get(name) or shared.get(name) or [header])[0] for name in names]
        frame_tags = shared_tags | _read_frame_tags(per_frame)
        if "LOCALIZER" not in frame_tags.get("ImageType", ""):
            _add_slice(contents, file, header, frame, groups, frame_tags)


def _read_frame_tags(functional_groups: Dataset) -> dict[str, str]:
    """Return the non-empty `FRAME_TAGS` of one functional groups item, by classic keyword."""
    frame_tags = {}
    for sequence, keywords in FRAME_TAGS.items():
        for item in functional_groups.get(sequence) or []:
            for classic_keyword, keyword in keywords.items():
                if value := _format_value(item.get(keyword)):
                    frame_tags[classic_keyword] = value
    return frame_tags


def _is_dicom(file: Path, start: bytes) -> bool:
    """Detect DICOM by its prefix, its suffix or, without a preamble, a tag of group 2 or 8."""
    has_prefix = start[128:132] == b"DICM"
    begins_with_tag = re.match(
        rb"[\x02\x08]\x00[\x00-\x16]\x00([A-Z]{2}|.\x00\x00\x00)", start, re.S
    )
    return has_prefix or bool(begins_with_tag) or file.suffix.lower() in (".dcm", ".ima")


def _get_sop_class(header: Dataset) -> str:
    if not len(header):
        raise EOFError
    return header.file_meta.get("MediaStorageSOPClassUID") or header.SOPClassUID


def _add_slice(
    contents: DirectoryContents,
    file: Path,
    header: Dataset,
    frame: int | None,
    groups: list[Dataset],
    frame_tags: dict[str, str],
) -> None:
    *geometry_groups, rescale_group = groups
    geometry = []
    for group, (tag, count) in zip(geometry_groups, GEOMETRY_TAGS.items(), strict=True):
        numbers = _parse_numbers(group, tag)
        if len(numbers) != count:  # Such as a dose report saved as a CT image.
            contents.missing_tags.add(tag)
            return
        geometry.append(np.array(numbers))
    position, directions, spacing = geometry
    axes = directions.reshape(2, 3) * spacing[::-1, None]  # Row spacing comes first.
    slope = _parse_number(rescale_group, "RescaleSlope")
    intercept = _parse_number(rescale_group, "RescaleIntercept")
    image = Slice(file, header, frame, position, axes, slope or None, intercept, frame_tags)
    contents.slices.append(image)


def _get_text(header: Dataset, tag: str) -> str:
    """Return a tag's values joined by single spaces, or an empty string if it is absent."""
    element = header.get_item(TAGS[tag])
    value = None if element is None else element.value
    if isinstance(value, bytes):
        # Bypass pydicom's value conversion for ASCII, since it dominates the parsing time.
        is_plain = value.isascii() and ESCAPE not in value
        value = value.decode().replace("\\", " ") if is_plain else header.get(tag)
    return _format_value(value)


def _format_value(value: object) -> str:
    if isinstance(value, MultiValue):
        value = " ".join(map(str, value))
    return "" if value is None else " ".join(str(value).strip("\0").split())


def _parse_numbers(header: Dataset, tag: str) -> list[float]:
    """Return a tag's values, or an empty list unless all are finite numbers."""
    try:
        numbers = [float(word) for word in _get_text(header, tag).split()]
    except ValueError:
        return []
    return numbers if all(map(math.isfinite, numbers)) else []


def _parse_number(header: Dataset, tag: str) -> float | None:
    numbers = _parse_numbers(header, tag)
    return numbers[0] if numbers else None


def _select_border_runs(mask: np.ndarray) -> np.ndarray:
    """Select the runs of true pixels that touch the first or last column."""
    from_left = np.logical_and.accumulate(mask, axis=1)
    from_right = np.logical_and.accumulate(mask[:, ::-1], axis=1)[:, ::-1]
    return from_left | from_right


def _get_name_pattern(file: Path) -> Path:
    return file.with_name(re.sub(r"\d+", "0", file.name))
