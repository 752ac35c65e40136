"""Finding the files that label the images of a directory tree, and reading their labels."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pguide_jax.config.decoding import DecodeSettings, format_setting
from pguide_jax.data import tables
from pguide_jax.data.directory_layout import has_generic_names, is_flat
from pguide_jax.data.directory_tree import DirectoryTree
from pguide_jax.data.image_index import AMBIGUOUS, MISSING, ImageIndex
from pguide_jax.data.source import UNLABELED_CLASS
from pguide_jax.data.splits import TRAIN, UNNAMED, find_split, is_held_out
from pguide_jax.data.vector_columns import (
    find_vector_columns,
    select_condition_columns,
    stack_columns,
)
from pguide_jax.data.vectors import Vectors
from pguide_jax.errors import PGuideError, format_truncated_list, wrap_errors
from pguide_jax.io.console import logger

# These files take precedence over directory names.
_STANDARD_NAMES = ("metadata.csv", "metadata.jsonl", "dataset.json")
_UNSUPPORTED_EXTENSIONS = (".parquet", ".xlsx", ".xls", ".ods", ".mat")
_LABEL_FILE_STEM = re.compile(r"dataset$|metadata|train$|.*label|annotation", re.IGNORECASE)
# These files describe other images, whose numbers may equal those of the training images.
_PREDICTIONS_STEM = re.compile(r"submission|prediction", re.IGNORECASE)


class LabelFile:
    """A table under `root`, whose rows are matched with the images of `index`.

    Attributes:
        path: The file.
        columns: The table, without the column that names the images.
        cells: That column, which is empty if there is none.
        images: The result of `ImageIndex.find_images` for each row.
        splits: The split of each row, from a column, the file's name or the image's directory.
    """

    def __init__(
        self, path: Path, root: DirectoryTree, index: ImageIndex, settings: DecodeSettings
    ) -> None:
        self.path, self.index, self._settings = path, index, settings
        if ".." in path.parts[len(root.path.parts) :] or not path.is_relative_to(root.path):
            raise PGuideError(f"label_source must be a path inside {root.path}, got {path}.")
        hint = (
            "Use a CSV file in UTF-8. To ignore it, set label_source to directories or unlabeled."
        )
        with wrap_errors(f"Cannot read the labels in {path}", hint):
            content = root.store.read_file(str(path))
            self.table = tables.parse_table(content, path, self._is_data_row)
        self._image_columns = self._find_image_columns()
        self.columns = {n: cells for n, cells in self.table.items() if n not in self._image_columns}
        self.cells = self.table[self._image_columns[0]] if self._image_columns else []
        split_names = _find_split_column(self.columns) if self.cells else []
        split_names = split_names or [""] * len(self.cells)
        splits_by_name = {name: find_split(name or path.stem) for name in set(split_names)}
        self._unknown_splits = sorted(n for n, split in splits_by_name.items() if n and not split)
        splits = [splits_by_name[name] for name in split_names]
        self.images = index.find_images(self.cells, splits, path.parent)
        self.splits = [
            index.splits[image] if image >= 0 and not split else split
            for image, split in zip(self.images, splits, strict=True)
        ]

    @property
    def has_standard_name(self) -> bool:
        """Whether Hugging Face or StyleGAN defines the file's name."""
        return self.path.name.lower() in _STANDARD_NAMES

    @property
    def is_held_out(self) -> bool:
        """Whether all rows belong to held-out splits."""
        return all(map(is_held_out, set(self.splits) or {find_split(self.path.stem)}))

    def check_rows(self) -> None:
        """Reject an ambiguous column or cell, and report the rows that name no image."""
        if not self._image_columns:
            raise PGuideError(
                f"No column of {self.path} ({format_truncated_list(self.table, 20)}) names the "
                "images in its directory. Correct the file names, or set label_source to "
                "directories or unlabeled."
            )
        tables.select_column(
            "image_column", self._settings.image_column, self._image_columns, self.path
        )
        if AMBIGUOUS in self.images:
            raise PGuideError(
                f"{self.cells[self.images.index(AMBIGUOUS)]!r} in {self.path} matches several "
                "images. Write the path of each image relative to that file."
            )
        if self._unknown_splits:
            logger.warning(
                f"The rows of the splits {format_truncated_list(self._unknown_splits)} in "
                f"{self.path} may be used for training. Name splits train, validation or test."
            )
        rows = zip(self.cells, self.images, strict=True)
        if missing := [repr(cell) for cell, image in rows if image == MISSING]:
            logger.warning(
                f"Skipping {len(missing):,} of {len(self.cells):,} rows of {self.path} whose image "
                f"does not exist: {format_truncated_list(missing, 3)}."
            )

    def _is_data_row(self, row: list[str]) -> bool:
        has_label_name = any(map(tables.is_label_name, map(tables.normalize_column_name, row)))
        has_stem = any(map(self.index.has_name, row)) and not has_label_name
        return has_stem or any(map(self.index.has_extension, row))

    def _find_image_columns(self) -> list[str]:
        """Return the columns that may name the images, starting with the most probable."""
        for name in (tables.normalize_column_name(self._settings.image_column or ""), "file_name"):
            if name in self.table:
                return [name]
        matches = {
            name: set(filter(self.index.has_name, set(cells)))
            for name, cells in self.table.items()
            if not tables.is_label_name(name)
        }
        # A column of row numbers may equal the stems of numbered files, so file names precede it.
        file_names = {n: m for n, m in matches.items() if any(map(self.index.has_extension, m))}
        counts = {name: len(cells) for name, cells in (file_names or matches).items() if cells}
        names = sorted(counts, key=counts.__getitem__, reverse=True)
        return [name for name in names if 2 * counts[name] > counts[names[0]]]


def find_label_files(
    root: DirectoryTree, split: DirectoryTree, settings: DecodeSettings
) -> list[LabelFile]:
    """Return the label files under `root`, or none if its directory names are the labels.

    Args:
        root: The source.
        split: The directory whose subdirectories would be the training classes.
        settings: A `label_column` selects the files that have it, and `condition_columns` all.

    Raises:
        PGuideError: A file and the directories are equally plausible, and disagree.
    """
    is_generic = has_generic_names(split)
    files = list(_read_candidates(root, split, is_generic, settings))
    column = tables.normalize_column_name(settings.label_column or "")
    if not files or settings.condition_columns or any(column in file.columns for file in files):
        return files
    # The class that its directory would give each image, in the order of `ImageIndex`.
    parents = {tree.path: c.name for c in split.children for tree in c.iterate_directories()}
    classes = [parents.get(directory, "") for directory, _ in root.iterate_images()]
    has_alternative = len(split.children) > 1 and not is_flat(split)
    conflicts = []
    for file in files:
        if file.is_held_out and split.children:
            continue
        is_used = [
            image >= 0 and not (split.children and (is_held_out(row_split) or not classes[image]))
            for image, row_split in zip(file.images, file.splits, strict=True)
        ]
        directories = [classes[image] for image in itertools.compress(file.images, is_used)]
        columns = {n: list(itertools.compress(cells, is_used)) for n, cells in file.columns.items()}
        label_columns = list(filter(tables.is_label_name, columns))
        candidates = label_columns or tables.find_categorical_columns(columns)
        matches = [_is_same_partition(columns[name], directories) for name in candidates]
        # Any constant column matches a single directory, so that one needs all of them.
        matches_directories = (
            any(directories) and any(matches) and (has_alternative or all(matches))
        )
        if matches_directories and not (is_generic and file.has_standard_name):
            if set(directories) == split.child_names:
                return []  # This file confirms all classes, which overrides the other files.
        elif is_generic:
            # StyleGAN writes {"labels": null} for unlabeled images.
            declares_no_labels = file.path.name.lower() == "dataset.json" and not file.table
            # Labels that match no image are an error, unless the directories can be classes.
            has_conditions = candidates or find_vector_columns(columns, settings, file.path)
            if declares_no_labels or (has_conditions and (directories or not has_alternative)):
                conflicts.append(file)
        elif any(len(set(columns[name])) < len(directories) for name in label_columns):
            conflicts.append(file)
    if conflicts and not (is_generic or conflicts[0].has_standard_name):
        raise PGuideError(
            f"The labels in {conflicts[0].path} differ from the directories in {split.path}. Set "
            f"{format_setting('label_source', conflicts[0].path.relative_to(root.path))}, or set "
            "it to directories."
        )
    return files if conflicts else []


class Annotations(NamedTuple):
    """What label files state about each image.

    Attributes:
        labels: Its label, which is "" if it has no row. None if the files have no conditions.
        splits: Its split.
        paths: The files that were used.
        vectors: Its vector, if the files have vectors.
        vector_columns: The columns that form the vectors.
    """

    labels: list[str] | None
    splits: list[str]
    paths: Sequence[Path] = ()
    vectors: Vectors | None = None
    vector_columns: Sequence[str] = ()


def read_annotations(files: Sequence[LabelFile], settings: DecodeSettings) -> Annotations:
    """Read the labels and vectors in `files`, which share an `ImageIndex`."""
    index = files[0].index
    files = [file for file in files if file.cells] or files
    training_files = [file for file in files if not file.is_held_out] or files
    columns: tables.Table = {}
    for file in training_files:
        for name, cells in file.columns.items():
            columns.setdefault(name, []).extend(cells)
    source = format_truncated_list(file.path for file in training_files)
    column, vector_names = select_condition_columns(columns, settings, source)
    if column is None and not vector_names:
        return Annotations(None, index.splits)

    names = {*vector_names, column} - {None}
    if not (files := [file for file in files if names <= file.columns.keys()]):
        raise PGuideError(f"No single file of {source} has all selected columns. Merge the files.")
    paths = [file.path for file in files]
    if column:
        logger.info(
            f"Reading the labels from the column {column!r} of {format_truncated_list(paths)}."
        )
    labels, splits = [""] * len(index.paths), [UNNAMED] * len(index.paths)
    for file in files:
        file.check_rows()
        cells = file.columns[column] if column else [UNLABELED_CLASS] * len(file.images)
        for image, label, split in zip(file.images, cells, file.splits, strict=True):
            if image == MISSING or not label:
                continue
            if labels[image] not in ("", label):
                raise PGuideError(
                    f"{index.paths[image]} has the labels {labels[image]!r} and {label!r} in "
                    f"{format_truncated_list(paths)}. Keep one label for each image, or select one "
                    "file with label_source."
                )
            # A named split precedes a file of all labels. Training precedes the other splits.
            labels[image] = label
            if split == TRAIN or splits[image] == UNNAMED:
                splits[image] = split
    return Annotations(labels, splits, paths, _read_vectors(files, vector_names), vector_names)


def _read_vectors(files: Sequence[LabelFile], names: Sequence[str]) -> Vectors | None:
    """Return the columns `names` in the order of the images, with NaN for those without a row."""
    if not names:
        return None
    source, image_paths = format_truncated_list(file.path for file in files), files[0].index.paths
    columns = {name: [cell for file in files for cell in file.columns[name]] for name in names}
    images = np.concatenate([file.images for file in files]).astype(int)
    rows, images = stack_columns(columns, names, source)[images >= 0], images[images >= 0]
    vectors = np.full((len(image_paths), rows.shape[1]), np.nan, rows.dtype)
    vectors[images] = rows
    if (differs := ~np.isclose(vectors[images], rows, atol=0, equal_nan=True).all(axis=1)).any():
        raise PGuideError(
            f"{image_paths[images[differs][0]]} has several vectors in {source}. Keep one row for "
            "each image."
        )
    return vectors


def _read_candidates(
    root: DirectoryTree, split: DirectoryTree, is_generic: bool, settings: DecodeSettings
) -> Iterator[LabelFile]:
    """Yield the tables in `split` and its ancestors, and those with a standard name anywhere."""
    ancestors = {tree.path for tree in root.find_ancestors(split)}
    create_index = functools.cache(lambda: ImageIndex(root))
    for tree in root.iterate_directories():
        names = [name for name in tree.other_files if name.lower() in _STANDARD_NAMES]
        if tree.path in ancestors:
            # A file with the stem of an image is its caption.
            image_stems = {name.rpartition(".")[0] for name in tree.images}
            names = [
                name
                for name in tree.other_files
                if name.lower().endswith(tables.TABLE_EXTENSIONS + _UNSUPPORTED_EXTENSIONS)
                and name.rpartition(".")[0] not in image_stems
                and not _PREDICTIONS_STEM.search(name)
            ]
        for path in (tree.path / name for name in sorted(names)):
            try:
                file = LabelFile(path, root, create_index(), settings)
            except PGuideError:
                if is_generic and _LABEL_FILE_STEM.match(path.stem):
                    raise
                continue
            if not _is_class_table(file.table, split.child_names):
                yield file


def _find_split_column(table: tables.Table) -> list[str]:
    """Return the cells of the column that assigns the rows to splits, or []."""
    columns = (cells for name, cells in table.items() if tables.SPLIT_COLUMN.fullmatch(name))
    return next((cells for cells in columns if any(map(find_split, set(cells)))), [])


def _is_class_table(table: tables.Table, class_names: set[str]) -> bool:
    """Return whether `table` has one row for each class, as a table from IDs to names does."""
    class_ids = {name.lstrip("0").lower() for name in class_names}
    for header, cells in table.items():
        for column in (cells, [header, *cells]):  # The file may have no header row.
            ids = {cell.lstrip("0").lower() for cell in column}
            if len(column) == len(class_ids) and ids == class_ids:
                return True
    return False


def _is_same_partition(first: Sequence[str], second: Sequence[str]) -> bool:
    return len(set(first)) == len(set(second)) == len(set(zip(first, second, strict=True)))
