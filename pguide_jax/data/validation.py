"""Checking that every image file decodes. The result for each file is cached."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import grain
import numpy as np
from jaxtyping import Bool, Int, Shaped

from pguide_jax.config.decoding import DecodeSettings
from pguide_jax.data.image_io import DECODER_VERSION, decode_image
from pguide_jax.data.image_report import ImageReport, Trait
from pguide_jax.data.pixel_checks import check_pixels
from pguide_jax.data.reading import iterate_with_threads
from pguide_jax.errors import PGuideError, format_cause
from pguide_jax.io.cache import get_cache_directory, load_cache, save_cache
from pguide_jax.io.console import create_progress_bar

# The cache record of a valid image. "stamp" is a hash of `ImageFiles.get_version`, and "content" a
# hash of the file. Changing the fields requires a new DECODER_VERSION.
_RECORD_DTYPE = np.dtype(
    [
        ("stamp", "<u8"),
        ("content", "<u8"),
        ("label", "<i4"),
        ("max_value", "<u2"),
        ("traits", "<u2"),
    ]
)
_MAX_LISTED_ERRORS = 20


class ImageFiles(Protocol):
    """The image files of one split, on disk or inside records."""

    @property
    def location(self) -> str:
        """An identifier of this split that is unique on the machine."""

    @property
    def hint(self) -> str:
        """How the user can fix a corrupt file, for error messages."""

    def __len__(self) -> int: ...

    def read_file(self, index: int) -> tuple[bytes, int]:
        """Return the content and the class index of file `index`."""

    def get_name(self, index: int) -> str:
        """Return the name of file `index`, for messages."""

    def get_version(self, index: int) -> object:
        """Return a cheap value whose `repr` changes whenever `read_file(index)` does."""


class ValidatedFiles(NamedTuple):
    """Files that all decode under `settings`.

    Attributes:
        files: The files.
        settings: The settings that they were decoded with.
        labels: The class index of each file.
        digest: A hash of the contents and labels.
        traits: The union of the files' traits.
    """

    files: ImageFiles
    settings: DecodeSettings
    labels: Int[np.ndarray, " n"]
    digest: bytes
    traits: Trait


def validate_splits(splits: Sequence[ImageFiles], settings: DecodeSettings) -> list[ValidatedFiles]:
    """Decode each file of a data set that is not cached as valid.

    Args:
        splits: The files of each split.
        settings: How to interpret ambiguous files.

    Returns:
        The result for each split.

    Raises:
        PGuideError: A file does not decode, or its pixels depend on a setting that is not set.
    """
    split_records = [_validate_files(files, settings) for files in splits]

    def get_name(index: int) -> str:
        for files in splits:
            if index < len(files):
                break
            index -= len(files)
        return files.get_name(index)

    all_records = np.concatenate(split_records)
    check_pixels(all_records["traits"], all_records["max_value"], all_records["label"], get_name)
    return [
        ValidatedFiles(
            files,
            settings,
            records["label"].copy(),
            hashlib.sha256(records["content"].tobytes() + records["label"].tobytes()).digest(),
            Trait(int(np.bitwise_or.reduce(records["traits"]))),
        )
        for files, records in zip(splits, split_records, strict=True)
    ]


def _validate_files(files: ImageFiles, settings: DecodeSettings) -> Shaped[np.ndarray, " n"]:
    """Return the cache record of each file, or raise if any file does not decode."""
    key = files.location, DECODER_VERSION, len(Trait), settings.white_level, settings.background
    path = get_cache_directory("checked") / f"{_compute_hash(ascii(key).encode()):016x}.npz"
    records = np.zeros(len(files), _RECORD_DTYPE)
    versions = map(files.get_version, range(len(files)))
    records["stamp"] = [_compute_hash(ascii(version).encode()) for version in versions]
    cached = (load_cache(path) or {"rows": np.zeros(0, _RECORD_DTYPE)})["rows"]
    is_valid = np.isin(records["stamp"], cached["stamp"])
    records[is_valid] = cached[np.searchsorted(cached["stamp"], records["stamp"][is_valid])]

    if not is_valid.all():
        try:
            errors = _decode_files(files, settings, records, is_valid)
        finally:  # Keep the progress after an interrupt or a corrupt file.
            save_cache(path, {"rows": records[is_valid][np.argsort(records["stamp"][is_valid])]})
        if errors:
            raise _create_decode_error(files, errors)
    return records


def _decode_files(
    files: ImageFiles,
    settings: DecodeSettings,
    records: Shaped[np.ndarray, " n"],
    is_valid: Bool[np.ndarray, " n"],
) -> list[str]:
    """Update `records` and `is_valid` for the uncached files, and return their error messages."""

    def decode_file(index: int) -> str:
        report = ImageReport()
        try:
            content, label = files.read_file(index)
            decode_image(content, settings, report, thumbnail=True)
        except Exception as error:  # Decoders raise many exception types.
            return f"{files.get_name(index)} ({format_cause(error)})"
        stamp = records["stamp"][index]
        records[index] = stamp, _compute_hash(content), label, report.max_value, report.traits
        is_valid[index] = True
        return ""

    indices = np.flatnonzero(~is_valid)
    errors: list[str] = []
    with create_progress_bar("checking images", len(indices), "image", delay=1) as progress_bar:
        batches = grain.MapDataset.source(indices).map(decode_file).batch(64, batch_fn=list)
        for messages in iterate_with_threads(batches):
            errors += filter(None, messages)
            progress_bar.update(len(messages))
    return errors


def _create_decode_error(files: ImageFiles, errors: Sequence[str]) -> PGuideError:
    details = "; ".join(errors[:_MAX_LISTED_ERRORS])
    if len(errors) > _MAX_LISTED_ERRORS:
        details += f"; and {len(errors) - _MAX_LISTED_ERRORS:,} more"
    return PGuideError(
        f"Cannot read {len(errors):,} of {len(files):,} images: {details}. {files.hint}"
    )


def _compute_hash(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])
