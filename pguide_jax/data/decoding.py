"""A source that decodes image files as they are read."""

import hashlib
import math
import shutil
import tempfile
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import UInt8

from pguide_jax.config.decoding import DecodeSettings
from pguide_jax.config.image_size import ImageSize, get_sides
from pguide_jax.data.image_io import DECODER_VERSION, decode_image, preprocess_image
from pguide_jax.data.image_report import ImageReport, Trait
from pguide_jax.data.pixel_checks import check_pixels
from pguide_jax.data.source import Dataset, Example, count_classes
from pguide_jax.data.validation import ImageFiles, ValidatedFiles, validate_splits
from pguide_jax.errors import wrap_errors

MAX_CACHE_BYTES = 2**31
_SETTING_TRAITS = {"white_level": Trait.HAS_CONFIGURED_WHITE, "background": Trait.HAS_TRANSPARENCY}


class DecodingSource:
    """Validated image files. Decoded images are cached in a temporary file, not in memory.

    `fingerprint` depends on the files, and on the settings if they change a pixel.
    `decoder_version` is 0 unless some pixels depend on the version of the decoder.
    """

    requires_decoding = True

    def __init__(
        self,
        validated: ValidatedFiles,
        class_names: tuple[str, ...],
        size: ImageSize,
        channels: int,
    ) -> None:
        self._files, self._settings, self.labels, digest, traits = validated
        self._size, self._channels = size, channels
        self._cache = ImageCache(len(self._files), (*get_sides(size), channels))
        self.class_names = class_names
        self.class_counts = count_classes(self.labels, class_names)
        self.decoder_version = DECODER_VERSION if Trait.USES_METADATA in traits else 0
        if Trait.USES_SETTINGS in traits:
            digest += ascii((self._settings.white_level, self._settings.background)).encode()
        self.fingerprint = hashlib.sha256(digest + ascii(class_names).encode()).hexdigest()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Example:
        image = self._cache.read_image(index)
        if image is None:
            name = self._files.get_name(index)
            with wrap_errors(f"{name} changed during the run", self._files.hint):
                decoded = decode_image(self._files.read_file(index)[0], self._settings)
                image = preprocess_image(decoded, self._size, self._channels)
            self._cache.write_image(index, image)
        return {"image": image, "label": self.labels[index]}


def open_image_files(
    splits: Sequence[ImageFiles],
    class_names: tuple[str, ...],
    size: ImageSize,
    channels: int,
    settings: DecodeSettings,
) -> Dataset:
    """Validate image files, and return them as a data set.

    Args:
        splits: The training files, followed by the held-out files if there are any.
        class_names: The name of each class index.
        size: The height and width that images are resized to.
        channels: 1 or 3.
        settings: How to interpret ambiguous files.
    """
    validated = validate_splits(splits, settings)
    train, *held_out = (DecodingSource(files, class_names, size, channels) for files in validated)
    used_settings = frozenset(
        name for name, trait in _SETTING_TRAITS.items() if any(trait in v.traits for v in validated)
    )
    return Dataset(train, held_out[0] if held_out else None, used_settings)


def read_image_files(
    paths: Sequence[Path], size: ImageSize, channels: int, settings: DecodeSettings
) -> UInt8[np.ndarray, "n h w channels"]:
    """Return the images at `paths`, validated and resized as in `open_image_files`."""
    reports, images = [ImageReport() for _ in paths], []
    for path, report in zip(paths, reports, strict=True):
        with wrap_errors(f"Cannot read {path}", "Use image files in a supported format."):
            images.append(
                preprocess_image(decode_image(path.read_bytes(), settings, report), size, channels)
            )
    traits, max_values = np.array([(report.traits, report.max_value) for report in reports]).T
    check_pixels(traits, max_values, np.zeros(len(paths), int), lambda index: str(paths[index]))
    return np.stack(images)


class ImageCache:
    """A size-limited temporary file of resized images, which avoids decoding in every epoch."""

    def __init__(self, count: int, shape: tuple[int, int, int]) -> None:
        self._shape, self._image_bytes = shape, math.prod(shape)
        max_bytes = min(MAX_CACHE_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 4)
        self._capacity = max_bytes // self._image_bytes
        self._is_cached = np.zeros(count, bool)
        self._lock = threading.Lock()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (the finalizer closes it)
        weakref.finalize(self, self._file.close)

    def read_image(self, index: int) -> UInt8[np.ndarray, "h w c"] | None:
        """Return image `index`, or None if it is not cached."""
        if not self._is_cached[index]:
            return None
        with self._lock:
            self._file.seek(index * self._image_bytes)
            return np.frombuffer(self._file.read(self._image_bytes), np.uint8).reshape(self._shape)

    def write_image(self, index: int, image: UInt8[np.ndarray, "h w c"]) -> None:
        """Cache image `index`, if it is within the size limit."""
        if 0 <= index < self._capacity:
            with self._lock:
                self._file.seek(index * self._image_bytes)
                self._file.write(image.tobytes())
            self._is_cached[index] = True
