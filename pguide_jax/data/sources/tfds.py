"""Labeled image data sets of TensorFlow Datasets (TFDS), stored as ArrayRecord files.

Importing TFDS takes a second, so the functions that need it import it.
"""

import contextlib
import resource
import traceback
from pathlib import Path
from typing import Any

import numpy as np

from pguide_jax.config.decoding import DecodeSettings
from pguide_jax.config.image_size import ImageSize
from pguide_jax.data.decoding import open_image_files
from pguide_jax.data.source import TFDS_PREFIX, Dataset
from pguide_jax.errors import PGuideError, format_cause, wrap_errors
from pguide_jax.io.console import logger

DESCRIPTION = f"{TFDS_PREFIX}NAME"
_HELD_OUT_SPLITS = ("validation", "val", "valid", "test")
_RESERVED_FILE_DESCRIPTORS = 1024


class _RecordFiles:
    """The `ImageFiles` of one split, undecoded: TFDS's decoder does not convert to RGB."""

    def __init__(self, records: Any, image_key: str, label_key: str) -> None:
        from tensorflow_datasets.proto import tf_example_pb2

        self._parse_record = tf_example_pb2.Example.FromString
        self._records, self._image_key, self._label_key = records, image_key, label_key
        self.split = str(records.split)
        directory = records.dataset_info.data_dir
        self.location = f"{directory} ({records.split})"
        self.hint = f"Delete {directory} and prepare it again."
        shards = records.dataset_info.splits[records.split].filepaths
        stats = [Path(shard).stat() for shard in shards if "://" not in str(shard)]
        self._version = hash(tuple((stat.st_size, stat.st_ctime_ns) for stat in stats))

    def __len__(self) -> int:
        return len(self._records)

    def read_file(self, index: int) -> tuple[bytes, int]:
        features = self._parse_record(self._records[index]).features.feature
        image, label = features[self._image_key], features[self._label_key]
        return image.bytes_list.value[0], label.int64_list.value[0]

    def get_name(self, index: int) -> str:
        return f"record {index} of {self._records.split}"

    def get_version(self, index: int) -> object:
        return self._version, index

    def has_labels(self) -> bool:
        # TFDS stores the label −1 in test sets whose labels are not public.
        with wrap_errors(f"Cannot read {self.location}", self.hint):
            return len(self) > 0 and self.read_file(0)[1] >= 0


def can_open(source: str) -> bool:
    """Return whether `source` has the form tfds:NAME."""
    return source.startswith(TFDS_PREFIX)


def open_source(source: str, size: ImageSize, channels: int, settings: DecodeSettings) -> Dataset:
    """Open `source` in `$TFDS_DATA_DIR`, preparing it if needed. See `registry.open_dataset`."""
    splits = _open_splits(source)
    if "train" not in splits:
        raise PGuideError(
            f"{source} has no train split, only {', '.join(splits)}. Use another data set."
        )
    info = splits["train"].dataset_info
    image_key, label_key = _find_feature_keys(info)
    class_names = tuple(info.features[label_key].names)
    _increase_open_file_limit(sum(split.num_shards for split in info.splits.values()))

    train = _RecordFiles(splits["train"], image_key, label_key)
    if not train.has_labels():
        raise PGuideError(f"The train split of {source} has no labels. Use another data set.")
    candidates = (
        _RecordFiles(splits[name], image_key, label_key)
        for name in _HELD_OUT_SPLITS
        if name in splits
    )
    held_out = next((files for files in candidates if files.has_labels()), None)
    used_splits = [train, held_out] if held_out else [train]
    if unused_names := sorted(set(splits) - {files.split for files in used_splits}):
        logger.info(f"Not using these splits of {source}: {', '.join(unused_names)}.")
    return open_image_files(used_splits, class_names, size, channels, settings)


def _open_splits(source: str) -> dict[str, Any]:
    import tensorflow_datasets as tfds

    name = source.removeprefix(TFDS_PREFIX)
    hint = (
        "Check the name, and any manual download steps, at tensorflow.org/datasets/catalog. If it "
        "is prepared as TFRecord, set TFDS_DATA_DIR to a new directory: ArrayRecord is required."
    )
    with wrap_errors(f"Cannot open {source}", hint):
        try:
            builder = tfds.builder(name, file_format="array_record")
            if not builder.is_prepared():
                _find_feature_keys(builder.info)  # Fail before a long download.
                logger.info(f"Preparing {source} in {builder.data_dir}.")
            # TFDS's own parser imports TensorFlow.
            raw_bytes = tfds.decode.DeserializeMethod.RAW_BYTES
            return tfds.data_source(name, deserialize_method=raw_bytes)
        except Exception as error:
            _check_dependency_error(error, source)
            raise


def _check_dependency_error(error: Exception, source: str) -> None:
    """Raise a `PGuideError` if `error` comes from a missing package or a broken TensorFlow."""
    alternative = "set TFDS_DATA_DIR to a directory where it is prepared as ArrayRecord"
    if isinstance(error, ModuleNotFoundError):
        raise PGuideError(
            f"Preparing {source} requires more packages ({format_cause(error)}). Install the tfds "
            f'extra (pip install ".[tfds]"), or {alternative}.'
        ) from error
    if cause := _find_tensorflow_import_error(error):
        raise PGuideError(
            f"Preparing {source} requires TensorFlow, and `import tensorflow` fails "
            f"({type(cause).__name__}: {format_cause(cause)}). The installed TensorFlow may not "
            f"support NumPy {np.__version__}. Upgrade TensorFlow, or {alternative}; reading needs "
            "no TensorFlow. To prepare it, run `tfds build "
            f"{source.removeprefix(TFDS_PREFIX)} --file_format=array_record` in a separate "
            "environment with the NumPy version that TensorFlow supports."
        ) from error


def _find_tensorflow_import_error(error: BaseException | None) -> Exception | None:
    """Return the exception in the chain of `error` that `import tensorflow` raised, if any."""
    while isinstance(error, Exception):
        for frame, _ in traceback.walk_tb(error.__traceback__):
            is_import = frame.f_code.co_name == "<module>"
            if is_import and frame.f_globals.get("__name__") == "tensorflow":
                return error
        error = error.__cause__ or error.__context__
    return None


def _find_feature_keys(info: Any) -> tuple[str, str]:
    """Return the keys of the image and the class label; among several, the supervised ones."""
    from tensorflow_datasets import features

    def find_key(feature_type: type) -> str:
        keys = [key for key, feature in info.features.items() if isinstance(feature, feature_type)]
        if len(keys) > 1:
            keys = [key for key in keys if key in (info.supervised_keys or ("image", "label"))]
        if len(keys) != 1:
            raise PGuideError(
                f"tfds:{info.name} has no unique {feature_type.__name__} among its features "
                f"({', '.join(info.features)}). Use a data set with one label for each image."
            )
        return keys[0]

    return find_key(features.Image), find_key(features.ClassLabel)


def _increase_open_file_limit(shard_count: int) -> None:
    # Each shard stays open, and ImageNet has more than 1,024, which is the usual soft limit.
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    required_limit = shard_count + _RESERVED_FILE_DESCRIPTORS
    if 0 <= soft_limit < required_limit:
        with contextlib.suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (required_limit, hard_limit))
