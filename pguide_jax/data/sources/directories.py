"""Directories of images, labeled by subdirectories, by a label file, by file names, or not."""

import re
from pathlib import Path

from pguide_jax.config.decoding import DecodeSettings
from pguide_jax.config.image_size import ImageSize
from pguide_jax.data import directory_layout
from pguide_jax.data.decoding import open_image_files
from pguide_jax.data.directory_tree import (
    DirectoryFiles,
    DirectoryTree,
    SkippedEntries,
    scan_directory,
)
from pguide_jax.data.image_index import ImageIndex
from pguide_jax.data.label_files import Annotations, LabelFile, find_label_files, read_annotations
from pguide_jax.data.labeling import open_labeled_files
from pguide_jax.data.source import Dataset
from pguide_jax.data.tables import TABLE_EXTENSIONS, format_cell
from pguide_jax.errors import PGuideError, format_truncated_list
from pguide_jax.io.console import logger

DESCRIPTION = "a directory of images, with class subdirectories, a label file or no labels"
_SAMPLE_FILE_NAME = re.compile(r"(\d{6,7})-([\w-]+)\.png")  # as `pguide sample` writes them


def can_open(source: str) -> bool:
    """Return whether `source` is a directory, or a label file in one."""
    path = Path(source).expanduser()
    return path.is_dir() or (path.suffix.lower() in TABLE_EXTENSIONS and path.is_file())


def open_source(source: str, size: ImageSize, channels: int, settings: DecodeSettings) -> Dataset:
    """List and validate the images of `source`. See `registry.open_dataset`."""
    path = Path(source).expanduser()
    if not path.is_dir():
        path, settings = path.parent, settings.model_copy(update={"label_source": path.name})
    return open_tree(*scan_directory(path), size, channels, settings)


def open_tree(
    root: DirectoryTree,
    skipped: SkippedEntries,
    size: ImageSize,
    channels: int,
    settings: DecodeSettings,
) -> Dataset:
    """Determine the labels and splits of a result of `scan_directory`, and validate its images."""
    if not root.image_count:
        detail = f" (only {others})" if (others := skipped.format_files()) else ""
        raise PGuideError(f"{root.path} contains no images{detail}. {directory_layout.LAYOUT_HINT}")
    label_files = []
    if settings.label_source in (None, "directories"):
        train, held_out = directory_layout.find_splits(root)
        if settings.label_source is None:
            if held_out is None:
                train, held_out = directory_layout.separate_held_out(train)
            label_files = find_label_files(root, train, settings)
        if settings.label_source or not (label_files or directory_layout.is_flat(train)):
            skipped.log_warnings()
            data = _open_class_directories(root, train, held_out, size, channels, settings)
            return data.add_used_settings("label_source")
    elif settings.label_source != "unlabeled":
        path = root.path / settings.label_source
        label_files = [LabelFile(path, root, ImageIndex(root), settings)]

    used_settings = ["label_source"]
    if label_files:
        annotations = read_annotations(label_files, settings)
        used_settings += "label_column", "image_column", "condition_columns"
    else:
        labels = None if settings.label_source else _parse_sample_names(root)
        annotations = Annotations(labels, ImageIndex(root).splits)
    labels, splits, used_paths, vectors, names = annotations
    for path in used_paths:
        skipped.remove_file(path)
    skipped.log_warnings()
    files = DirectoryFiles(root, [(0, root)])
    data = open_labeled_files(
        files, labels, splits, size, channels, settings, vectors=vectors, vector_columns=names
    )
    return data.add_used_settings(*used_settings)


def _parse_sample_names(root: DirectoryTree) -> list[str] | None:
    """Return the class in each file name if `root` is an output of `pguide sample`, or None."""
    matches = list(filter(None, map(_SAMPLE_FILE_NAME.fullmatch, root.images)))
    indices, labels = {int(m[1]) for m in matches}, [format_cell(m[2]) for m in matches]
    # Other programs use this pattern for a date and a title, or for a number and a seed.
    has_indices = len(indices) == root.image_count and min(indices) < 100_000
    if not has_indices or len(set(labels)) == len(labels):
        return None
    logger.info(f"Reading the labels from the file names in {root.path}.")
    return labels


def _open_class_directories(
    root: DirectoryTree,
    train: DirectoryTree,
    held_out: DirectoryTree | None,
    size: ImageSize,
    channels: int,
    settings: DecodeSettings,
) -> Dataset:
    if settings.label_source is None:
        directory_layout.check_class_directories(train)
    class_names = directory_layout.get_class_names(train)
    logger.info(f"Classes in {train.path}: {format_truncated_list(class_names, 10)}.")
    common_names = set.intersection(*(tree.child_names for tree in train.children))
    if len(common_names) > 1:
        logger.warning(
            f"Each class directory contains {format_truncated_list(sorted(common_names))}. If "
            "those are the classes, use their parent directory as the source."
        )
    splits = [train, held_out] if held_out else [train]
    _log_unlabeled_images(root, splits)
    files = [_list_class_files(split, class_names) for split in splits]
    return open_image_files(list(filter(len, files)), class_names, size, channels, settings)


def _list_class_files(split: DirectoryTree, class_names: tuple[str, ...]) -> DirectoryFiles:
    labels = {name: label for label, name in enumerate(class_names)}
    if unknown_names := sorted(split.child_names - labels.keys()):
        logger.warning(
            f"Skipping classes of {split.path} that are not in the training split: "
            f"{format_truncated_list(unknown_names)}."
        )
    classes = ((labels[tree.name], tree) for tree in split.children if tree.name in labels)
    return DirectoryFiles(split, classes)


def _log_unlabeled_images(root: DirectoryTree, splits: list[DirectoryTree]) -> None:
    ancestors = {tree.path: tree for split in splits for tree in root.find_ancestors(split)}
    for tree in ancestors.values():
        if tree.images:
            logger.warning(
                f"Skipping {len(tree.images):,} images in {tree.path} that are in no class "
                f"directory: {format_truncated_list(tree.images, 3)}."
            )
