"""Data sets that are Python objects: arrays, and the data sets of PyTorch and Hugging Face."""

import hashlib
import math
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Shaped
from PIL import Image

from pguide_jax.config.decoding import DecodeSettings
from pguide_jax.config.image_size import ImageSize, get_sides
from pguide_jax.data import tables
from pguide_jax.data.decoding import ImageCache
from pguide_jax.data.image_io import preprocess_image
from pguide_jax.data.labeling import Indices, index_labels
from pguide_jax.data.source import UNLABELED_CLASS, Dataset, Example, count_classes
from pguide_jax.data.sources import npz
from pguide_jax.data.splits import TRAIN, find_split, select_splits
from pguide_jax.data.transforms import to_pillow
from pguide_jax.data.transparency import composite_over
from pguide_jax.data.vector_columns import PROBE_COUNT, select_condition_columns, stack_columns
from pguide_jax.data.vectors import Vectors, attach_vectors, validate_vectors
from pguide_jax.errors import PGuideError, wrap_errors
from pguide_jax.io.checksums import compute_cache_key
from pguide_jax.io.console import create_progress_bar, logger

OBJECT_PREFIX = "python:"  # Marks the name of an object in the records of a run.
_ITEM_HINT = (
    "Each item must be (image, label), a dictionary with both, or an image, where an image is a "
    "Pillow image, an array or a tensor on the CPU. A vector, such as [0.5], can replace the label."
)


class IndexedDataset(Protocol):
    """An object with random access to its items. See "Python objects" in docs/data.md."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> Any: ...


DataSource = str | os.PathLike[str] | IndexedDataset


def get_source_name(source: DataSource) -> str:
    """Return the value of `data.source` that stands for `source` in messages and records."""
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return OBJECT_PREFIX + type(source).__name__


def open_object(
    dataset: IndexedDataset, size: ImageSize, channels: int, settings: DecodeSettings
) -> Dataset:
    """Read and validate each item of `dataset` once. See `registry.open_dataset`."""
    source = get_source_name(dataset)
    named_parts = dataset if isinstance(dataset, Mapping) else {TRAIN: dataset}
    parts = {find_split(str(name)): part for name, part in named_parts.items()}
    if not parts or len(parts) < len(named_parts):
        raise PGuideError("The keys of dataset must be distinct splits: train, validation or test.")
    readers = {split: _ItemReader(parts[split], settings) for split in select_splits(parts, source)}
    train, *other_readers = readers.values()
    if any(reader.class_names not in ([], train.class_names) for reader in other_readers):
        raise PGuideError("The splits of dataset have different class names. Use the same classes.")
    if any(reader.vector_keys != train.vector_keys for reader in other_readers):
        raise PGuideError("The splits of dataset have different vectors. Use the same fields.")
    summaries = [reader.summarize_items() for reader in readers.values()]
    widest_dtype = max((summary.dtype for summary in summaries), key=lambda dtype: dtype.itemsize)
    value_range = np.array([summary.value_range for summary in summaries])
    white_level = npz.resolve_white_level(
        value_range.min(), value_range.max(), widest_dtype, "dataset", settings.white_level
    )

    if train.has_labels and not any(summaries[0].labels):
        raise PGuideError("No training item of dataset has a label. Set label_source to unlabeled.")
    labels = [label for summary in summaries for label in summary.labels]
    splits = [split for split, reader in readers.items() for _ in range(reader.count)]
    class_names, selections = index_labels(
        labels if train.has_labels else None, splits, source, "item {}".format, train.class_names
    )
    train_source, *held_out = (
        ObjectSource(
            reader,
            indices - start,
            class_indices,
            class_names,
            compute_cache_key(summary.digest, summary.labels, class_names, white_level),
            white_level,
            size,
            channels,
        )
        for reader, summary, start, (indices, class_indices) in zip(
            readers.values(), summaries, (0, train.count), selections, strict=False
        )
    )
    data = Dataset(train_source, held_out[0] if held_out else None)
    if train.vector_keys:
        fields = {
            key: [x for s in summaries for x in s.vector_fields[key]] for key in train.vector_keys
        }
        vectors = stack_columns(fields, train.vector_keys, "dataset")
        data = attach_vectors(
            data,
            [_select_vectors(vectors, indices) for indices, _ in selections],
            train.vector_keys,
        )
    return data.add_used_settings(*DecodeSettings.model_fields.keys() - {"first_label"})


def _select_vectors(vectors: Vectors, indices: Indices) -> Vectors:
    return validate_vectors(vectors[indices], lambda row: f"item {indices[row]} of dataset")


class _Summary(NamedTuple):
    labels: list[str]
    vector_fields: dict[str, list[np.ndarray]]
    value_range: tuple[float, float]
    dtype: np.dtype
    digest: str


class _ItemReader:
    """Converts the items of one split to an array and a condition. It serializes the reads."""

    def __init__(self, items: Any, settings: DecodeSettings) -> None:
        self.settings, self._lock = settings, threading.Lock()
        is_pair = (
            isinstance(items, tuple)
            and len(items) == 2
            and not isinstance(items[0], tuple | Mapping)
        )
        self._parts = items if is_pair else (items,)
        if not all(
            hasattr(part, name) for part in self._parts for name in ("__len__", "__getitem__")
        ):
            raise PGuideError(
                f"dataset is a {type(items).__name__}, which has no __len__ or no __getitem__. "
                "Pass a data set with random access, and not a loader or an iterator."
            )
        counts = list(map(len, self._parts))
        if len(set(counts)) > 1 or not counts[0]:
            raise PGuideError(
                f"dataset has the length {' and '.join(map(str, counts))}. Pass at least one "
                "image, and one label for each."
            )
        self.count = counts[0]
        self._probe_indices = np.linspace(0, self.count - 1, PROBE_COUNT, dtype=int).tolist()
        with wrap_errors("Cannot read dataset", _ITEM_HINT):
            self._select_fields(items)
            if not is_pair and isinstance(item := items[0], tuple | list) and len(item) > 2:
                logger.warning(
                    f"The items of dataset have {len(item)} elements, and only the first two are "
                    "read. To condition on a vector, return (image, vector) or a dictionary."
                )

    def read_item(self, index: int) -> tuple[Shaped[np.ndarray, "h w c"], str, list[np.ndarray]]:
        """Return the pixels of item `index`, its label, and the fields that form its vector."""
        with wrap_errors(f"Cannot read item {index} of dataset", _ITEM_HINT):
            fields = self._read_fields(index)
            label = UNLABELED_CLASS if self.vector_keys else ""
            if self._label_key:
                label = _format_label(fields[self._label_key])
            vector_fields = [np.asarray(fields[key]).astype(np.float32) for key in self.vector_keys]
            image = fields[self._image_key]
            if isinstance(image, Image.Image) and not image.mode.startswith(("I", "F")):
                image = composite_over(image, self.settings.background or "white")
                image = image if image.mode == "L" else image.convert("RGB")
            pixels = npz.to_nhwc(np.asarray(image)[None], f"Item {index} of dataset")[0]
            if pixels.dtype.kind not in "buif":
                raise ValueError(f"its image has the dtype {pixels.dtype}")
        # Hugging Face marks an image without a label with −1.
        return pixels, "" if self.class_names and label == "-1" else label, vector_fields

    def summarize_items(self) -> _Summary:
        for index in self._probe_indices:
            first, second = (self.read_item(index) for _ in range(2))
            if [x.tobytes() for x in (first[0], *first[2])] != [
                x.tobytes() for x in (second[0], *second[2])
            ]:
                raise PGuideError(
                    f"Item {index} of dataset changes between reads, so training could not resume "
                    "exactly. Remove its random transforms; data.flip adds random flips."
                )
        labels, ranges, dtype = [], np.zeros((self.count, 2)), np.dtype(np.uint8)
        digest = hashlib.sha256()
        vector_fields: dict[str, list[np.ndarray]] = {key: [] for key in self.vector_keys}
        with create_progress_bar("checking images", self.count, "image", delay=1) as progress_bar:
            for index in range(self.count):
                pixels, label, fields = self.read_item(index)
                if pixels.shape[-1] == 4:
                    raise PGuideError(
                        f"Item {index} of dataset has 4 channels. Return 1 or 3, or a Pillow image."
                    )
                labels.append(label)
                for key, values in zip(self.vector_keys, fields, strict=True):
                    vector_fields[key].append(values)
                ranges[index] = pixels.min(), pixels.max()
                dtype = np.promote_types(dtype, pixels.dtype)
                digest.update(repr(pixels.shape).encode() + pixels.tobytes())
                progress_bar.update()
        return _Summary(
            labels, vector_fields, (ranges.min(), ranges.max()), dtype, digest.hexdigest()
        )

    def _read_fields(self, index: int) -> dict[str, Any]:
        with self._lock:  # The object may share a file position between reads.
            item, *labels = (part[index] for part in self._parts)
        if isinstance(item, Mapping):
            return {tables.normalize_column_name(name): value for name, value in item.items()}
        if isinstance(item, tuple | list) and not labels:
            item, *labels = item
        return dict(zip(("image", "label"), (item, *labels), strict=False))

    def _select_fields(self, items: Any) -> None:
        settings, fields = self.settings, self._read_fields(0)
        images = [n for n, v in fields.items() if isinstance(v, Image.Image) or np.ndim(v) > 1]
        if not images:
            raise ValueError(f"none of its fields ({', '.join(fields)}) is an image")
        self._image_key = tables.select_column(
            "image_column", settings.image_column, images, "dataset"
        )
        features = getattr(items, "features", None)  # of Hugging Face
        declared_classes = {
            tables.normalize_column_name(name): feature.names
            for name, feature in (features.items() if isinstance(features, Mapping) else ())
            if hasattr(feature, "names")
        }
        probes = map(self._read_fields, sorted(set(self._probe_indices)))
        columns = tables.create_table(
            [
                {name: _convert_to_cell(probe[name]) for name in fields if name not in images}
                for probe in probes
            ]
        )
        # The second element of a pair is a vector whatever its values, if it has several.
        is_vector_pair = (
            fields.keys() == {"image", "label"} and math.prod(np.shape(fields["label"])) > 1
        )
        if is_vector_pair and settings.label_source is None and settings.condition_columns is None:
            settings = settings.model_copy(update={"condition_columns": "label"})
        self._label_key, self.vector_keys = select_condition_columns(
            columns, settings, "dataset", declared_classes
        )
        self.has_labels = bool(self._label_key or self.vector_keys)
        # torchvision stores the names as `classes`.
        names = declared_classes.get(self._label_key or "", getattr(items, "classes", ()))
        is_index = self._label_key and not isinstance(fields[self._label_key], str)
        self.class_names: Sequence[str] = list(map(tables.format_cell, names)) if is_index else []


def _convert_to_cell(value: Any) -> object:
    """Return an array or a tensor as a list, unless it is a single class index."""
    if not hasattr(value, "tolist"):
        return value
    array = np.asarray(value)
    is_index = array.size == 1 and (array.dtype.kind != "f" or array % 1 == 0)
    return array.item() if is_index else array.tolist()


def _format_label(value: object) -> str:
    label = np.asarray(value)
    if label.size != 1 or (label.dtype.kind == "f" and label % 1 != 0):
        raise ValueError("its label is not one integer or string")
    item = label.item()
    return tables.format_cell(item.decode() if isinstance(item, bytes) else item)


class ObjectSource:
    """The items of `reader` at `indices`. Resized images are cached in a temporary file."""

    requires_decoding = True

    def __init__(
        self,
        reader: _ItemReader,
        indices: Indices,
        labels: Indices,
        class_names: tuple[str, ...],
        fingerprint: str,
        white_level: int,
        size: ImageSize,
        channels: int,
    ) -> None:
        self._reader, self._indices, self._white_level = reader, indices, white_level
        self._size, self._shape = size, (*get_sides(size), channels)
        self._cache = ImageCache(len(indices), self._shape)
        self.labels, self.class_names, self.fingerprint = labels, class_names, fingerprint
        self.class_counts = count_classes(labels, class_names)

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Example:
        image = self._cache.read_image(index)
        if image is None:
            pixels, *_ = self._reader.read_item(int(self._indices[index]))
            image = npz.to_uint8(pixels, self._white_level)
            if image.shape != self._shape:
                image = preprocess_image(to_pillow(image), self._size, self._shape[2])
            self._cache.write_image(index, image)
        return {"image": image, "label": self.labels[index]}
