"""Data sets in NumPy's `.npz` files."""

import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Shaped, UInt8

from pguide_jax.config.decoding import DecodeSettings, format_setting
from pguide_jax.config.image_size import ImageSize
from pguide_jax.data.pixel_checks import create_background_error
from pguide_jax.data.source import MAX_CLASSES, UNLABELED_CLASS, Dataset
from pguide_jax.data.sources.arrays import create_array_dataset
from pguide_jax.data.transforms import to_pillow
from pguide_jax.data.transparency import is_invisible_on
from pguide_jax.data.vectors import Vectors, attach_vectors, validate_vectors
from pguide_jax.errors import PGuideError, format_truncated_list, wrap_errors
from pguide_jax.io.console import logger

DESCRIPTION = "an .npz file"
# Case-insensitive pairs of image and label keys. The first pair in the file is used.
_SPLIT_KEYS = (("x_{}", "y_{}"), ("{}_x", "{}_y"), ("{}_images", "{}_labels"))
TRAIN_KEYS = [(x.format("train"), y.format("train")) for x, y in _SPLIT_KEYS]
TRAIN_KEYS += [("images", "labels"), ("image", "label"), ("data", "labels")]
TRAIN_KEYS += [("x", "y"), ("arr_0", "arr_1")]
HELD_OUT_KEYS = [
    (x.format(s), y.format(s)) for s in ("val", "valid", "test") for x, y in _SPLIT_KEYS
]
# The key of the vectors for each image key. With vectors, the labels are optional.
_VECTOR_KEYS = {f"x_{split}": f"c_{split}" for split in ("train", "val", "valid", "test")}
CHANNEL_COUNTS = (1, 3, 4)
MAX_GIB = 64
_ROUNDING_TOLERANCE = 1e-3


class Split(NamedTuple):
    """The examples of one split."""

    images: UInt8[np.ndarray, "n h w c"]
    labels: Shaped[np.ndarray, " n"]
    vectors: Vectors | None


def can_open(source: str) -> bool:
    """Return whether `source` is an `.npz`, or a ZIP file whose extension is not `.zip`."""
    path = Path(source).expanduser()
    extension = path.suffix.lower()
    if extension == ".zip" or not path.is_file():
        return False
    return extension == ".npz" or zipfile.is_zipfile(path)


def open_source(source: str, size: ImageSize, channels: int, settings: DecodeSettings) -> Dataset:
    """Read the file `source` into memory, without unpickling. See `registry.open_dataset`."""
    path = Path(source).expanduser()
    hint = "It must be a complete file from numpy.savez, with numbers or text, not objects."
    with wrap_errors(f"Cannot read {path}", hint), zipfile.ZipFile(path) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > MAX_GIB * 2**30:
            raise PGuideError(f"{path} exceeds {MAX_GIB} GiB uncompressed. Use a subset.")
        with np.load(path, allow_pickle=False) as arrays:
            unread_keys = {key.lower(): key for key in arrays.files}
            used_settings: set[str] = set()
            if "c_train" in unread_keys and not settings.condition_columns:
                used_settings.add("condition_columns")
            has_vectors = "c_train" in unread_keys and settings.condition_columns != ""
            train = _read_split(
                arrays, unread_keys, TRAIN_KEYS, has_vectors, path, settings, used_settings
            )
            if train is None:
                raise PGuideError(
                    f"{path} has no training images with labels among its arrays "
                    f"({', '.join(arrays.files)}). Save them as x_train and y_train, or as x_train "
                    "and c_train with vectors."
                )
            held_out = _read_split(
                arrays, unread_keys, HELD_OUT_KEYS, has_vectors, path, settings, used_settings
            )
            if held_out and has_vectors:
                train, held_out = _match_vector_splits(train, held_out, path)
            has_names = "class_names" in unread_keys and train.labels.dtype.kind == "i"
            stored_names = arrays[unread_keys.pop("class_names")] if has_names else None
            held_out_labels = held_out.labels if held_out else None
            values, names = resolve_classes(
                train.labels, stored_names, path, settings.first_label, held_out_labels
            )
    if unread_keys:
        logger.warning(f"Not using {', '.join(unread_keys.values())} in {path}.")

    train = train._replace(labels=np.searchsorted(values, train.labels))
    if held_out is not None:
        held_out = _index_held_out_labels(held_out, values)
    if has_names and len(names) != len(np.unique(train.labels)):
        used_settings.add("first_label")
    data = create_array_dataset(
        train[:2], held_out[:2] if held_out else None, names, size, channels, settings.background
    )
    if has_vectors:
        splits = filter(None, (train, held_out))
        data = attach_vectors(data, [s.vectors for s in splits if s.vectors is not None])
    return data.add_used_settings(*used_settings)


def _match_vector_splits(train: Split, held_out: Split, path: Path) -> tuple[Split, Split]:
    """Check that two splits have vectors of one length. Keep their labels only if both have any."""
    assert train.vectors is not None and held_out.vectors is not None
    if train.vectors.shape[1] != held_out.vectors.shape[1]:
        raise PGuideError(
            f"The training vectors in {path} have length {train.vectors.shape[1]}, and the "
            f"held-out ones {held_out.vectors.shape[1]}. Save vectors of one length."
        )
    if UNLABELED_CLASS not in (str(train.labels[0]), str(held_out.labels[0])):
        return train, held_out
    train, held_out = (
        split._replace(labels=np.full(len(split.labels), UNLABELED_CLASS))
        for split in (train, held_out)
    )
    return train, held_out


def _index_held_out_labels(split: Split, values: Shaped[np.ndarray, " classes"]) -> Split | None:
    """Replace the labels with indices into `values`, and drop the examples of other classes."""
    images, labels, vectors = split
    is_known = np.isin(labels, values)
    if not is_known.all():
        logger.warning(
            f"Skipping {np.sum(~is_known)} held-out images of classes that are not in the training "
            f"split: {format_truncated_list(np.unique(labels[~is_known]))}."
        )
        images, labels = images[is_known], labels[is_known]
        vectors = None if vectors is None else vectors[is_known]
    return Split(images, np.searchsorted(values, labels), vectors) if len(labels) else None


def _read_split(
    arrays: np.lib.npyio.NpzFile,
    unread_keys: dict[str, str],
    keys: list[tuple[str, str]],
    has_vectors: bool,
    path: Path,
    settings: DecodeSettings,
    used_settings: set[str],
) -> Split | None:
    """Read the first of `keys` that the file has. Update `unread_keys` and `used_settings`."""
    pairs = [
        (x, y)
        for x, y in keys
        if x in unread_keys and (_VECTOR_KEYS.get(x) if has_vectors else y) in unread_keys
    ]
    if not pairs:
        return None
    image_key, label_key = unread_keys.pop(pairs[0][0]), unread_keys.pop(pairs[0][1], None)
    images, vectors = arrays[image_key], None
    labels = arrays[label_key] if label_key else np.full(len(images), UNLABELED_CLASS)
    if len(images) != len(labels):
        raise PGuideError(
            f"{path} has {len(images)} images in {image_key} but {len(labels)} labels in "
            f"{label_key}. Save one label for each image, along the first axis."
        )
    if not len(images):
        return None
    if has_vectors:
        vector_key = unread_keys.pop(_VECTOR_KEYS[pairs[0][0]])
        vectors = _parse_vectors(arrays[vector_key], len(images), f"{vector_key} in {path}")
    array_name = f"{image_key} in {path}"
    images = to_nhwc(images, array_name)
    value_range = float(images.min()), float(images.max())
    white_level = resolve_white_level(*value_range, images.dtype, array_name, settings.white_level)
    if white_level == settings.white_level:
        used_settings.add("white_level")
    images = to_uint8(images, white_level)
    if images.shape[-1] == 4:
        used_settings.update(("fourth_channel", "background"))
        images = images[..., : count_used_channels([images], settings, array_name)]
    labels = parse_labels(labels, f"{label_key} in {path}")
    if labels.dtype.kind == "U" and np.char.isdecimal(labels).all():
        labels = labels.astype(np.int64)  # so that "10" comes after "9"
    return Split(images, labels, vectors)


def _parse_vectors(array: np.ndarray, image_count: int, array_name: str) -> Vectors:
    if array.shape[:1] != (image_count,) or array.ndim > 2 or array.dtype.kind not in "buif":
        raise PGuideError(
            f"{array_name} has shape {array.shape} and dtype {array.dtype}. Save one vector of "
            f"numbers for each image, as an array ({image_count}, size)."
        )
    vectors = array[:, None] if array.ndim == 1 else array
    return validate_vectors(vectors, lambda row: f"row {row} of {array_name}")


def to_nhwc(array: np.ndarray, array_name: str) -> Shaped[np.ndarray, "n h w c"]:
    """Return an NHWC view of the NHW, NHWC or NCHW `array`, which errors call `array_name`."""
    if array.ndim == 3:
        array = array[..., None]
    elif (
        array.ndim == 4
        and array.shape[1] in CHANNEL_COUNTS
        and array.shape[3] not in CHANNEL_COUNTS
    ):
        array = array.transpose(0, 2, 3, 1)
    if array.ndim != 4 or array.shape[3] not in CHANNEL_COUNTS or not array.size:
        raise PGuideError(
            f"{array_name} has shape {array.shape}. Reshape it to (N, H, W), (N, H, W, C) or "
            "(N, C, H, W), with 1, 3 or 4 channels."
        )
    return array


def resolve_white_level(
    min_value: float, max_value: float, dtype: np.dtype, array_name: str, configured: int | None
) -> int:
    """Return the value of white in an array of images.

    Args:
        min_value: The minimum of the array.
        max_value: Its maximum.
        dtype: Its dtype.
        array_name: Its name, for messages.
        configured: The setting `white_level`. It applies to dtypes of more than 8 bits, unless
            the values lie between 0 and 1.

    Raises:
        PGuideError: The range of the values does not determine black and white.
    """
    if min_value >= -_ROUNDING_TOLERANCE and max_value <= 1 + _ROUNDING_TOLERANCE:
        logger.info(f"Reading {array_name} with 0 as black and 1 as white.")
        return 1
    configured = configured if dtype.itemsize > 1 else None
    is_in_range = (
        min_value >= -_ROUNDING_TOLERANCE and max_value <= (configured or 255) + _ROUNDING_TOLERANCE
    )
    if configured and is_in_range:
        return configured
    if not is_in_range or (dtype.kind == "f" and max_value < 128):
        raise PGuideError(
            f"{array_name} has {dtype} values from {min_value:g} to {max_value:g}, so black and "
            "white are ambiguous. Save uint8 from 0 to 255, or floats from 0 to 1. If black is 0, "
            f"set the value of white with {format_setting('white_level', 'N')}."
        )
    if max_value < 64:
        logger.warning(
            f"The maximum of {array_name} is {max_value:g} and white is 255: the images are dark."
        )
    return 255


def to_uint8(
    array: Shaped[np.ndarray, "n h w c"], white_level: int
) -> UInt8[np.ndarray, "n h w c"]:
    """Scale `array` so that `white_level` becomes 255, and return it as contiguous uint8."""
    if white_level == 1:
        array = array * np.uint8(255)
    elif white_level != 255:
        array = array * np.float32(255 / white_level)
    return np.ascontiguousarray(array.round() if array.dtype.kind == "f" else array, np.uint8)


def count_used_channels(
    chunks: Iterable[UInt8[np.ndarray, "n h w 4"]], settings: DecodeSettings, array_name: str
) -> int:
    """Return 4 if the fourth channel of an array is alpha, and 3 if it is ignored.

    Args:
        chunks: The images of the array.
        settings: Provides `fourth_channel` and `background`.
        array_name: The name of the array, for error messages.

    Raises:
        PGuideError: The result depends on a field of `settings` that is not set.
    """
    if settings.fourth_channel == "ignore":
        return 3
    for chunk in chunks:
        transparent = np.flatnonzero(chunk[..., 3].min(axis=(1, 2)) < 255)
        if len(transparent) and settings.fourth_channel is None:
            raise PGuideError(
                f"{array_name} has a fourth channel, which may be alpha or, for example, depth. "
                f"Set {format_setting('fourth_channel', 'alpha')}, or ignore to use only RGB."
            )
        if settings.background is None and any(
            is_invisible_on(to_pillow(chunk[index]), "white") for index in transparent
        ):
            raise create_background_error(array_name)
    return 4


def parse_labels(array: np.ndarray, array_name: str) -> Shaped[np.ndarray, " n"]:
    """Return `array` as a vector of int64 or text. Errors call it `array_name`."""
    if array.size != len(array):
        raise PGuideError(
            f"{array_name} has shape {array.shape}. Save one label for each image; for one-hot "
            "labels, use y.argmax(axis=1). Save vectors as c_train."
        )
    array = array.reshape(-1)
    if array.dtype.kind in "SU":
        return np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array
    if not (np.isfinite(array).all() and (array % 1 == 0).all()):
        raise PGuideError(f"{array_name} has non-integer values. Labels must be integers or text.")
    return array.astype(np.int64)


def resolve_classes(
    labels: Shaped[np.ndarray, " n"],
    stored_names: Shaped[np.ndarray, " classes"] | None,
    path: Path,
    first_label: int | None,
    held_out_labels: Shaped[np.ndarray, " m"] | None = None,
) -> tuple[Shaped[np.ndarray, " classes"], tuple[str, ...]]:
    """Determine the classes of an `.npz`.

    Args:
        labels: The labels, as stored.
        stored_names: The array `class_names`, if the labels are integers and the file has it.
        path: The file, for error messages.
        first_label: The label of the first name, for labels that fit both 0 and 1.
        held_out_labels: Further labels, which may determine the first label.

    Returns:
        The sorted label values of the classes, and the name of each.
    """
    values = names = np.unique(labels)
    if stored_names is not None:
        names = parse_labels(stored_names, f"class_names in {path}")
        if len(names) != len(values):  # Some class has no image, so labels must be indices.
            start = _find_first_label(values, held_out_labels, len(names), first_label, path)
            values = start + np.arange(len(names))
        if not np.isin(labels, values).all() or len(set(names)) < len(names):
            raise PGuideError(
                f"{path} has labels from {labels.min()} to {labels.max()} and {len(set(names))} "
                "distinct class_names. Save one unique name for each class."
            )
    if len(names) > MAX_CLASSES:
        raise PGuideError(
            f"{path} has {len(names):,} classes; the limit is {MAX_CLASSES:,}. "
            "Check that its labels are classes and not image IDs."
        )
    return values, tuple(str(name) for name in names)


def _find_first_label(
    values: Shaped[np.ndarray, " n"],
    held_out_labels: Shaped[np.ndarray, " m"] | None,
    class_count: int,
    configured: int | None,
    path: Path,
) -> int:
    """Return whether the labels count from 0 or from 1, given their sorted distinct `values`."""
    if values[0] <= 0 or values[-1] >= class_count:
        return int(values[0] > 0)
    if configured is not None:
        return configured
    held_out_values = set() if held_out_labels is None else set(held_out_labels.tolist())
    if (0 in held_out_values) != (class_count in held_out_values):
        return int(class_count in held_out_values)
    raise PGuideError(
        f"{path} has {class_count} class_names and labels from {values[0]} to {values[-1]}, which "
        f"may count from 0 or from 1. Set {format_setting('first_label', 0)}, or 1."
    )
