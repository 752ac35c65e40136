"""Generated or reference images in an `.npz` or a directory, with or without labels."""

import collections
import dataclasses
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from pguide_jax.config.decoding import DEFAULT_DECODING, DecodeSettings
from pguide_jax.config.image_size import get_image_size
from pguide_jax.data.class_mapping import MODEL_CLASS_NAMES_KEY
from pguide_jax.data.decoding import DecodingSource
from pguide_jax.data.directory_tree import find_image_files
from pguide_jax.data.image_io import FORMATS, preprocess_image
from pguide_jax.data.image_sets import (
    ImageSet,
    ImageShape,
    Pixels,
    create_image_set,
    select_indices,
)
from pguide_jax.data.sources import npz
from pguide_jax.data.streamed_arrays import StreamedArray
from pguide_jax.data.transforms import to_pillow
from pguide_jax.data.validation import validate_splits
from pguide_jax.errors import PGuideError, wrap_errors
from pguide_jax.io.checksums import compute_cache_key, compute_sha256
from pguide_jax.io.console import logger

MAX_SIDE = 2048
_NPZ_HINT = "It must be a complete file from numpy.savez, with the images as arr_0."


def open_images(
    path: Path,
    max_count: int | None = None,
    shape: ImageShape | None = None,
    settings: DecodeSettings = DEFAULT_DECODING,
) -> ImageSet:
    """Open and validate the images at `path`.

    Args:
        path: An `.npz` or a directory.
        max_count: The maximum number of images to use.
        shape: The shape to convert them to. By default, their most common size.
        settings: How to interpret ambiguous files.

    Returns:
        The images, with their labels if the files have any.
    """
    if path.is_dir():
        return _open_directory(path, max_count, shape, settings)
    if not path.is_file() or path.suffix.lower() != ".npz":
        problem = "is not an .npz file" if path.exists() else "does not exist"
        raise PGuideError(f"{path} {problem}. Use an .npz of images, or a directory of PNG files.")
    with wrap_errors(f"Cannot read {path}", _NPZ_HINT):
        return _open_npz(path, max_count, shape, settings)


def _select_shape(height: int, width: int, is_grayscale: bool, path: Path) -> ImageShape:
    if (side := min(height, width)) > MAX_SIDE:
        raise PGuideError(
            f"The short side of the images in {path} is {side} pixels; the limit is {MAX_SIDE}. "
            "Downsample them."
        )
    return min(height, MAX_SIDE), min(width, MAX_SIDE), 1 if is_grayscale else 3


def _is_grayscale(chunks: Iterable[Pixels]) -> bool:
    """Detect grayscale images that were saved as RGB, so that they are compared as grayscale."""
    return all((chunk[..., 1:3] == chunk[..., :1]).all() for chunk in chunks)


def _open_directory(
    root: Path, max_count: int | None, shape: ImageShape | None, settings: DecodeSettings
) -> ImageSet:
    files = find_image_files(root)
    (validated,) = validate_splits([files], settings)
    paths = [Path(files.get_name(index)) for index in range(len(files))]
    sizes: collections.Counter[tuple[int, int]] = collections.Counter()
    formats = set()
    for path in paths:
        with Image.open(path, formats=FORMATS) as image:  # This reads only the header.
            sizes[image.height, image.width] += 1
            formats.add(image.format)
    names = np.array([_parse_class_name(path.relative_to(root)) for path in paths])

    def create_resized_set(shape: ImageShape) -> ImageSet:
        return create_image_set(
            DecodingSource(validated, ("",), get_image_size(shape), shape[2]), max_count, names
        )

    if shape is None:
        ((common_size, _),) = sizes.most_common(1)
        color_images = create_resized_set(_select_shape(*common_size, False, root))
        shape = _select_shape(*common_size, _is_grayscale(color_images.read_chunks()), root)
    if set(sizes) != {shape[:2]}:
        logger.info(f"The images in {root} are cropped and resized to {shape[0]}×{shape[1]}.")
    images = create_resized_set(shape)
    labels = images.labels if all(names) else None
    return dataclasses.replace(images, labels=labels, has_jpegs=bool(formats & {"JPEG", "MPO"}))


def _parse_class_name(path: Path) -> str:
    """Return the parent directory's name, or the class in a file name from `pguide sample`."""
    match = re.fullmatch(r"\d{6,}-(.+)", path.stem)
    return unicodedata.normalize("NFC", path.parent.name or (match[1] if match else ""))


def _open_npz(
    path: Path, max_count: int | None, shape: ImageShape | None, settings: DecodeSettings
) -> ImageSet:
    with np.load(path, allow_pickle=False) as arrays:
        keys = {key.lower(): key for key in arrays.files}
        pairs = [*npz.TRAIN_KEYS, *npz.HELD_OUT_KEYS, ("samples", "labels")]
        key_pairs = [(keys[x], keys.get(y)) for x, y in pairs if x in keys]
        if not key_pairs and len(keys) != 1:
            raise PGuideError(f"{path} has no images among {', '.join(arrays.files)}. {_NPZ_HINT}")
        key, label_key = key_pairs[0] if key_pairs else (arrays.files[0], None)
        labels = (
            npz.parse_labels(arrays[label_key], f"{label_key} in {path}") if label_key else None
        )
        model_class_names = tuple(arrays.get(MODEL_CLASS_NAMES_KEY, np.array([])).tolist())
        if labels is not None and labels.dtype.kind == "i" and "class_names" in keys:
            stored_names = arrays[keys["class_names"]]
            values, names = npz.resolve_classes(labels, stored_names, path, settings.first_label)
            labels, model_class_names = np.searchsorted(values, labels), names
    array_name = f"{key} in {path}"

    array = StreamedArray(path, key)
    nhwc_shape = npz.to_nhwc(np.broadcast_to(0, array.shape), array_name).shape
    count, stored_shape = nhwc_shape[0], nhwc_shape[1:]
    if labels is not None and len(labels) != count:
        raise PGuideError(
            f"{path} has {count} images but {len(labels)} labels. Save one label for each image."
        )
    white_level = 255
    if array.dtype != np.uint8:
        ranges = np.array([(chunk.min(), chunk.max()) for chunk in array], float)
        white_level = npz.resolve_white_level(
            ranges.min(), ranges.max(), array.dtype, array_name, settings.white_level
        )
    indices = select_indices(count, max_count, labels)

    def read_stored_chunks(channel_count: int | None = None) -> Iterator[Pixels]:
        start = 0
        for chunk in array:
            first, last = np.searchsorted(indices, [start, start + len(chunk)])
            selected = npz.to_nhwc(chunk, array_name)[indices[first:last] - start]
            yield npz.to_uint8(selected[..., :channel_count], white_level)
            start += len(chunk)

    channel_count = stored_shape[2]
    if channel_count == 4:
        channel_count = npz.count_used_channels(read_stored_chunks(), settings, array_name)
    height, width = stored_shape[:2]
    target_shape = shape or _select_shape(
        height, width, stored_shape[2] == 1 or _is_grayscale(read_stored_chunks()), path
    )

    def read_converted_chunks() -> Iterator[Pixels]:
        for image in itertools.chain.from_iterable(read_stored_chunks(channel_count)):
            size, channels = get_image_size(target_shape), target_shape[2]
            yield preprocess_image(to_pillow(image), size, channels, settings.background)[None]

    if stored_shape != target_shape:
        logger.info(f"Converting images of shape {stored_shape} to {target_shape}.")
    overrides = settings.resolve_decoding().model_dump(exclude_none=True)
    return ImageSet(
        count=len(indices),
        shape=target_shape,
        read_chunks=read_stored_chunks if stored_shape == target_shape else read_converted_chunks,
        fingerprint=compute_cache_key(
            compute_sha256(path), target_shape, indices.tolist(), *overrides.items()
        ),
        labels=None if labels is None else labels[indices],
        has_file_labels=True,
        class_names=model_class_names,
        is_grouped_by_class=labels is not None
        and bool(np.sum(labels[1:] == labels[:-1]) > 0.9 * count),
    )
