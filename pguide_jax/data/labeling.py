"""From a label as text for each image to the classes and the splits of a data set."""

import collections
from collections.abc import Callable, Collection, Sequence

import numpy as np
from jaxtyping import Int

from pguide_jax.config.decoding import DecodeSettings
from pguide_jax.config.image_size import ImageSize
from pguide_jax.data.decoding import open_image_files
from pguide_jax.data.source import MAX_CLASSES, UNLABELED_CLASS, Dataset
from pguide_jax.data.splits import TRAIN, select_splits
from pguide_jax.data.validation import ImageFiles
from pguide_jax.data.vectors import Vectors, attach_vectors, validate_vectors
from pguide_jax.errors import PGuideError, format_truncated_list
from pguide_jax.io.console import logger

Indices = Int[np.ndarray, " n"]


def sort_class_names(names: Collection[str], source: object) -> tuple[str, ...]:
    """Return the distinct `names` of the classes of `source`, by value if all are numbers."""
    if len(names) > MAX_CLASSES:
        raise PGuideError(
            f"{source} has {len(names):,} classes; the limit is {MAX_CLASSES:,}. Check that its "
            "labels are classes and not image IDs."
        )
    return tuple(
        sorted(sorted(names), key=int) if all(map(str.isdecimal, names)) else sorted(names)
    )


def index_labels(
    labels: Sequence[str] | None,
    splits: Sequence[str],
    source: object,
    get_name: Callable[[int], str],
    declared_names: Sequence[str] = (),
) -> tuple[tuple[str, ...], list[tuple[Indices, Indices]]]:
    """Determine the classes of a data set, and the examples of its splits.

    Args:
        labels: The label of each example, or "" to exclude it. None if the data is unlabeled.
        splits: The result of `find_split` for each example. An unnamed split is training data.
        source: The data set, for messages.
        get_name: Returns the name of the example at an index, for messages.
        declared_names: The class names, if the format stores them and `labels` index them.

    Returns:
        The class names. Then the example indices and their class indices for the training split,
        and for the held-out split if there is one.
    """
    if labels is None:
        logger.warning(f"Using the images in {source} without labels, as one class.")
        labels, declared_names = [UNLABELED_CLASS] * len(splits), ()
    members = collections.defaultdict(list)
    for index, (label, split) in enumerate(zip(labels, splits, strict=True)):
        if label:
            members[split or TRAIN].append(index)
    if not members:
        raise PGuideError(
            f"No image in {source} has a label. Add labels, or set label_source to unlabeled."
        )
    if missing := [index for index, label in enumerate(labels) if not label]:
        logger.warning(
            f"Skipping {len(missing):,} of {len(labels):,} images that have no label, such as "
            f"{', '.join(map(get_name, missing[:3]))}."
        )
    selected = [members[split] for split in select_splits(members, source)]

    train_labels = {labels[index] for index in selected[0]}
    if all(label.startswith(("[", "{")) for label in train_labels):
        raise PGuideError(
            f"The labels of {source} are lists or objects, such as {min(train_labels)[:50]}. Set "
            "label_column to a column with one class for each image, or label_source to unlabeled."
        )
    values = tuple(map(str, range(len(declared_names)))) or sort_class_names(train_labels, source)
    class_indices = {value: index for index, value in enumerate(values)}
    if invalid_labels := sorted(train_labels - class_indices.keys()):
        raise PGuideError(
            f"{source} has the labels {format_truncated_list(invalid_labels)}, which are not "
            f"indices into its {len(values):,} class names. Correct the labels or the names."
        )
    class_names = tuple(declared_names) or values
    if class_names != (UNLABELED_CLASS,):
        logger.info(f"Classes in {source}: {format_truncated_list(class_names, 10)}.")
    if len(set(map(str.casefold, values))) < len(values):
        logger.warning(f"Labels of {source} that differ only in letter case are separate classes.")
    if unknown_labels := sorted({labels[index] for index in selected[-1]} - class_indices.keys()):
        logger.warning(
            f"Skipping held-out classes of {source} that are not in the training split: "
            f"{format_truncated_list(unknown_labels)}."
        )
    pairs = (
        [
            (index, class_indices[labels[index]])
            for index in indices
            if labels[index] in class_indices
        ]
        for indices in selected
    )
    arrays = (np.array(split_pairs, np.int32) for split_pairs in pairs if split_pairs)
    return class_names, [(array[:, 0], array[:, 1]) for array in arrays]


def open_labeled_files(
    files: ImageFiles,
    labels: Sequence[str] | None,
    splits: Sequence[str],
    size: ImageSize,
    channels: int,
    settings: DecodeSettings,
    declared_names: Sequence[str] = (),
    vectors: Vectors | None = None,
    vector_columns: Sequence[str] = (),
) -> Dataset:
    """Validate the `files` of all splits, and return them as a data set with other labels.

    `vectors` has a row for each file, from `vector_columns`. The remaining arguments are those of
    `index_labels` and `open_image_files`.
    """
    if labels is None and vectors is not None:
        labels = [UNLABELED_CLASS] * len(files)
    class_names, selections = index_labels(
        labels, splits, files.location, files.get_name, declared_names
    )
    views = [_RelabeledFiles(files, *pair, number) for number, pair in enumerate(selections)]
    if vectors is None:
        return open_image_files(views, class_names, size, channels, settings)
    split_vectors = [
        validate_vectors(vectors[indices], view.get_name)
        for view, (indices, _) in zip(views, selections, strict=True)
    ]
    data = open_image_files(views, class_names, size, channels, settings)
    return attach_vectors(data, split_vectors, vector_columns)


class _RelabeledFiles:
    """The `ImageFiles` of one split: those of `files` at `indices`, with the classes `labels`."""

    def __init__(self, files: ImageFiles, indices: Indices, labels: Indices, number: int) -> None:
        self._files, self._indices, self._labels = files, indices.tolist(), labels.tolist()
        self.location, self.hint = f"{files.location} (split {number})", files.hint

    def __len__(self) -> int:
        return len(self._indices)

    def read_file(self, index: int) -> tuple[bytes, int]:
        return self._files.read_file(self._indices[index])[0], self._labels[index]

    def get_name(self, index: int) -> str:
        return self._files.get_name(self._indices[index])

    def get_version(self, index: int) -> object:
        return self._files.get_version(self._indices[index]), self._labels[index]
