"""Mapping of the labels in a sample file, from any program, to the classes of the real data."""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int, Shaped

from pguide_jax.config.evaluation import EvaluationSettings
from pguide_jax.data.class_mapping import (
    AmbiguousClassesError,
    ClassMap,
    depends_on_sort_order,
    match_classes,
    read_class_map,
)
from pguide_jax.data.image_sets import ImageSet
from pguide_jax.data.source import Dataset
from pguide_jax.data.views import remap_classes
from pguide_jax.errors import PGuideError, format_truncated_list
from pguide_jax.sampling.labels import NULL_NAME
from pguide_jax.sampling.outputs import sanitize_filename


def pair_sample_classes(
    images: ImageSet, dataset: Dataset, settings: EvaluationSettings
) -> tuple[ImageSet, Dataset]:
    """Determine which class of the real data each label of a sample file refers to.

    Args:
        images: The samples, with the labels of their file.
        dataset: The real images.
        settings: `class_map` maps the classes of `dataset` to the labels of the samples, and
            `first_label` is the integer label of the first class.

    Returns:
        The samples and the dataset, relabelled as `resolve_target_classes` requires.

    Raises:
        PGuideError: If the pairing is ambiguous, or `class_map` does not match the labels.
    """
    class_names, labels = dataset.train.class_names, images.labels
    if settings.class_map is not None:
        return _apply_class_map(images, dataset, settings.class_map)
    if labels is None or labels.dtype.kind == "U":
        return images, dataset
    if images.class_names:
        if match_classes(images.class_names, class_names) != list(range(len(images.class_names))):
            labels = _get_label_names(labels, images.class_names)
        return dataclasses.replace(images, labels=labels, has_file_labels=False), dataset
    try:
        if _are_class_names(labels, class_names):
            return images, dataset
    except LookupError as error:
        cause = "The samples' labels could be class indices or class names"
        raise AmbiguousClassesError.from_cause(cause) from error
    if depends_on_sort_order(class_names):
        raise AmbiguousClassesError.from_cause(
            "The samples' labels are numbers, and the data's classes "
            f"({format_truncated_list(class_names)}) have more than one sort order"
        )
    class_count = len(class_names)
    if labels.min() > 0 and labels.max() == class_count and len(np.unique(labels)) > 1:
        if settings.first_label is None:
            raise PGuideError(
                f"The samples' labels range from {labels.min()} to {class_count}. They may count "
                f"from 1, or from 0 with {class_count} as the null label. Set --first_label to 1 "
                "or 0."
            )
        labels = labels - settings.first_label
    return dataclasses.replace(images, labels=labels, has_file_labels=False), dataset


def _get_label_names(
    labels: Int[np.ndarray, " n"], class_names: Sequence[str]
) -> Shaped[np.ndarray, " n"]:
    names_by_index = dict(enumerate([*class_names, NULL_NAME]))
    return np.array([names_by_index.get(label, str(label)) for label in labels.tolist()])


def _apply_class_map(
    images: ImageSet, dataset: Dataset, class_map: ClassMap
) -> tuple[ImageSet, Dataset]:
    if images.labels is None:
        raise PGuideError("The samples have no labels, so --class_map has no effect. Remove it.")
    class_names = dataset.train.class_names
    targets: Sequence[object]
    if images.class_names:
        targets = match_classes(images.class_names, class_names, class_map)
    else:
        mapping = read_class_map(class_map, class_names)
        targets = [mapping.get(name, name) for name in class_names]
    # The classes of the samples, in the order of the dataset's classes.
    sample_classes = tuple(dict.fromkeys(str(target) for target in targets if target is not None))
    labels = images.labels.astype(str)
    null_index = str(len(images.class_names or sample_classes))
    if images.labels.dtype.kind != "U" and null_index not in sample_classes:
        labels = np.where(labels == null_index, NULL_NAME, labels)
    try:
        indices = resolve_target_classes(dataclasses.replace(images, labels=labels), sample_classes)
    except LookupError as error:
        raise PGuideError(
            f"--class_map does not match the samples. {error} Pair each label with a class."
        ) from error
    indices_by_name = {name: index for index, name in enumerate(sample_classes)}
    matches = [None if target is None else indices_by_name[str(target)] for target in targets]
    if len(sample_classes) < len(class_names):
        dataset = remap_classes(dataset, sample_classes, matches)
    return dataclasses.replace(images, labels=indices, has_file_labels=False), dataset


def resolve_target_classes(images: ImageSet, class_names: Sequence[str]) -> Int[np.ndarray, " n"]:
    """Return each image's index into `class_names`, or `len(class_names)` for the null label.

    Raises:
        LookupError: If the labels are missing, unknown, ambiguous or all null.
    """
    if images.labels is None:
        raise LookupError("The samples have no labels.")
    labels = indices = images.labels
    null_index = len(class_names)
    if labels.dtype.kind == "U" or (
        images.has_file_labels and _are_class_names(labels, class_names)
    ):
        # If two class names have the same sanitized file name, that name matches neither class.
        spelling_counts = collections.Counter(map(sanitize_filename, class_names))
        indices_by_name = {NULL_NAME: null_index} | {
            spelling: index
            for index, name in enumerate(class_names)
            for spelling in (name, sanitize_filename(name))
            if spelling_counts[spelling] < 2
        }
        indices = np.array([indices_by_name.get(str(label), -1) for label in labels])
    if (is_unknown := (indices < 0) | (indices > null_index)).any():
        label = str(labels[is_unknown][0])
        raise LookupError(f"The label {label!r} does not match exactly one class of the data.")
    if (indices == null_index).all():
        raise LookupError("All samples have the null label.")
    return indices


def _are_class_names(labels: Int[np.ndarray, " n"], class_names: Sequence[str]) -> bool:
    """Return whether integer `labels` are numeric class names, such as 1 to 10, and not indices."""
    values = np.unique(labels).tolist()
    label_names = set(map(str, values))
    if not label_names <= set(class_names):
        return False
    if label_names == set(class_names) or not 0 <= values[0] <= values[-1] <= len(class_names):
        return True
    if any(class_names.index(str(value)) != value for value in values):
        raise LookupError("The labels could be class indices or names. Save the names as strings.")
    return False
