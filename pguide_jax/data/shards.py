"""Data sets in shards: large files whose encoded images are read by their byte ranges."""

import itertools
import json
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from pguide_jax.config.decoding import DecodeSettings
from pguide_jax.config.image_size import ImageSize
from pguide_jax.data.directory_tree import is_workdir
from pguide_jax.data.file_stores import DISK
from pguide_jax.data.image_io import get_image_extensions
from pguide_jax.data.labeling import open_labeled_files
from pguide_jax.data.source import Dataset
from pguide_jax.data.splits import SPLIT_NAME, find_directory_split, find_split, select_splits
from pguide_jax.data.tables import Table
from pguide_jax.data.vector_columns import select_condition_columns, stack_columns
from pguide_jax.errors import PGuideError, format_truncated_list, wrap_errors
from pguide_jax.io.cache import get_cache_directory, load_cache, save_cache
from pguide_jax.io.checksums import compute_cache_key
from pguide_jax.io.console import create_progress_bar

_INDEX_VERSION = 3  # Increase it when the content of a `ShardIndex` changes.
_NUMBER_RANGE = re.compile(r"(.*)\{(\d+)\.\.(\d+)\}(.*)")
_MAX_UNRELATED_IMAGES = 10  # A directory of shards may contain the figures of its README.
_HINT = "Download or write the shard again."


class ShardIndex(NamedTuple):
    """The images of one shard.

    Attributes:
        ranges: The offset and the length of each image, and 1 if it is in the shard's copy file.
        names: The name of each image in messages. Without names, images are numbered.
        columns: The other fields of each image.
        class_names: The class names of each column that the shard declares to be labels.
        lists: The first cells of each column that only `ReadLists` reads completely.
    """

    ranges: Int[np.ndarray, "n 3"]
    names: list[str]
    columns: Table
    class_names: dict[str, list[str]]
    lists: Table

    def get_cells(self, name: str) -> list[str]:
        """Return the cells of the column `name`, which are empty if this shard lacks it."""
        return self.columns.get(name) or [""] * len(self.ranges)


# Indexes a shard. Images that have no byte range in it are written to the second path.
IndexShard = Callable[[Path, Path, DecodeSettings], ShardIndex]
# Returns the cells of a shard's column as arrays, or None if they are not lists.
ReadLists = Callable[[Path, str], list[np.ndarray] | None]


def has_number_range(path: Path) -> bool:
    """Return whether `path` is a pattern of shards, such as train-{000..099}.tar."""
    return bool(_NUMBER_RANGE.fullmatch(path.name)) and path.parent.is_dir() and not path.exists()


def find_shards(source: str, extension: str) -> list[Path]:
    """Return the files with `extension` that a file, a pattern or a directory `source` refers to.

    The result is empty for a directory of images that also contains such files.
    """
    path = Path(source).expanduser()
    if not path.is_dir():
        paths = _expand_number_range(path) if has_number_range(path) else [path]
        return [path for path in paths if path.suffix.lower() == extension and path.is_file()]
    shards: list[Path] = []
    image_count, image_extensions = 0, tuple(get_image_extensions())
    for directory, subdirectories, names in os.walk(path, followlinks=True):
        if is_workdir({*subdirectories, *names}):
            subdirectories.clear()
            continue
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]
        visible_names = [name for name in names if not name.startswith(".")]
        image_count += sum(name.lower().endswith(image_extensions) for name in visible_names)
        if image_count > _MAX_UNRELATED_IMAGES:
            return []
        shards += (Path(directory, n) for n in visible_names if n.lower().endswith(extension))
    return sorted(shards)


def open_shards(
    source: str,
    extension: str,
    index_shard: IndexShard,
    size: ImageSize,
    channels: int,
    settings: DecodeSettings,
    read_lists: ReadLists = lambda path, name: None,
) -> Dataset:
    """Index and validate the shards of `source`. See `find_shards` and `registry.open_dataset`."""
    root = Path(source).expanduser()
    paths_by_split = _group_by_split(root, find_shards(source, extension))
    shards = [(s, path) for s in select_splits(paths_by_split, root) for path in paths_by_split[s]]
    indexes = []
    with create_progress_bar("indexing shards", len(shards), "shard", delay=1) as progress_bar:
        for _, path in shards:
            indexes.append(_load_index(path, index_shard, settings))
            progress_bar.update()
    files = _ShardFiles(root, [path for _, path in shards], indexes, settings)
    if not len(files):
        raise PGuideError(f"{root} contains no images. Use shards with an image in each example.")

    columns = {
        name: [cell for index in indexes for cell in index.get_cells(name)]
        for name in dict.fromkeys(name for index in indexes for name in index.columns)
    }
    declared_classes = indexes[0].class_names
    lists = {name: cells for index in reversed(indexes) for name, cells in index.lists.items()}
    column, vector_names = select_condition_columns(
        columns, settings, root, declared_classes, lists
    )
    class_names = declared_classes.get(column or "", [])
    for (_, path), index in zip(shards, indexes, strict=True):
        if index.class_names.get(column or "", class_names) != class_names:
            raise PGuideError(
                f"{path} has other class names than {shards[0][1]}. Use shards of one data set."
            )
    splits = [
        split for (split, _), index in zip(shards, indexes, strict=True) for _ in index.ranges
    ]
    labels = columns[column] if column else None
    vector_columns: dict[str, list[object]] = {name: [] for name in vector_names}
    for (_, path), index in zip(shards, indexes, strict=True):
        with wrap_errors(f"Cannot read {path}", _HINT):
            for name, cells in vector_columns.items():
                cells += read_lists(path, name) or index.get_cells(name)
    vectors = stack_columns(vector_columns, vector_names, root) if vector_names else None
    data = open_labeled_files(
        files, labels, splits, size, channels, settings, class_names, vectors, vector_names
    )
    return data.add_used_settings(
        "label_source", "label_column", "image_column", "condition_columns"
    )


def _expand_number_range(pattern: Path) -> list[Path]:
    match = _NUMBER_RANGE.fullmatch(pattern.name)
    assert match
    prefix, first, last, suffix = match.groups()
    paths = []
    for number in range(int(first), int(last) + 1):
        paths.append(pattern.with_name(f"{prefix}{number:0{len(first)}d}{suffix}"))
        if not paths[-1].is_file():
            raise PGuideError(f"{paths[-1]} does not exist. Correct the range in {pattern}.")
    return paths


def _group_by_split(root: Path, paths: Sequence[Path]) -> dict[str, list[Path]]:
    paths_by_split: dict[str, list[Path]] = {}
    subsets: dict[str, set[str]] = {}
    for path in paths:
        directories = path.parent.relative_to(root).parts if root.is_dir() else ()
        split = find_directory_split(directories) or find_split(path.stem)
        paths_by_split.setdefault(split, []).append(path)
        # The directories above a split separate a repository's subsets, which are alternatives.
        subset = itertools.takewhile(lambda name: not SPLIT_NAME.fullmatch(name), directories)
        subsets.setdefault(split, set()).add("/".join(subset) or ".")
    if len(names := max(subsets.values(), key=len)) > 1:
        raise PGuideError(
            f"{root} has shards in several directories: "
            f"{format_truncated_list(sorted(names), 20)}. Append one of them to the source."
        )
    return paths_by_split


def _get_cache_path(shard: Path, settings: DecodeSettings, extension: str) -> Path:
    key = compute_cache_key(_INDEX_VERSION, str(shard.resolve()), settings.image_column)
    return get_cache_directory("shards") / f"{key}{extension}"


def _load_index(path: Path, index_shard: IndexShard, settings: DecodeSettings) -> ShardIndex:
    """Return the cached index of `path`, or else compute and cache it."""
    cache_path, copy_path = (_get_cache_path(path, settings, e) for e in (".npz", ".bin"))

    def get_versions() -> str:
        return repr([DISK.get_version(str(file)) for file in (path, copy_path)])

    cached = load_cache(cache_path)
    if cached and cached["versions"] == get_versions():
        return ShardIndex(cached["ranges"], *json.loads(cached["fields"].tobytes()))
    with wrap_errors(f"Cannot read {path}", _HINT):
        index = index_shard(path, copy_path, settings)
    fields = np.frombuffer(json.dumps(index[1:]).encode(), np.uint8)
    save_cache(cache_path, {"versions": get_versions(), "ranges": index.ranges, "fields": fields})
    return index


class _ShardFiles:
    """The `ImageFiles` of all shards, with the class index 0. No file stays open."""

    hint = _HINT

    def __init__(
        self, root: Path, paths: list[Path], indexes: list[ShardIndex], settings: DecodeSettings
    ) -> None:
        self.location = str(root.absolute())
        self._paths = [(str(path), str(_get_cache_path(path, settings, ".bin"))) for path in paths]
        self._versions = [(DISK.get_version(str(path)), settings.image_column) for path in paths]
        self._names = [index.names for index in indexes]
        self._ranges = np.concatenate([index.ranges for index in indexes])
        counts = [len(index.ranges) for index in indexes]
        self._shards = np.repeat(np.arange(len(paths)), counts)

    def __len__(self) -> int:
        return len(self._ranges)

    def read_file(self, index: int) -> tuple[bytes, int]:
        offset, length, is_copied = self._ranges[index].tolist()
        descriptor = os.open(self._paths[self._shards[index]][is_copied], os.O_RDONLY)
        try:
            return os.pread(descriptor, length, offset), 0
        finally:
            os.close(descriptor)

    def get_name(self, index: int) -> str:
        shard = self._shards[index]
        row, names = index - self._shards.searchsorted(shard), self._names[shard]
        return f"{names[row] if names else f'row {row}'} of {self._paths[shard][0]}"

    def get_version(self, index: int) -> object:
        return self._versions[self._shards[index]], self._ranges[index].tolist()
