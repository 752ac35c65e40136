"""Deciding which directories of a tree are splits and which are classes."""

import dataclasses
import re

from pguide_jax.config.decoding import format_setting
from pguide_jax.data.directory_tree import DirectoryTree
from pguide_jax.data.labeling import sort_class_names
from pguide_jax.data.splits import SPLIT_NAME, SPLIT_WORDS
from pguide_jax.errors import PGuideError, format_truncated_list
from pguide_jax.io.console import logger

LAYOUT_HINT = (
    "Put the images in one subdirectory for each class, as in DIRECTORY/cat/1.jpg, or add a label "
    "file, such as a metadata.csv with the columns file_name and label."
)
_UNLABELED_HINT = (
    f"If the images have no labels, set {format_setting('label_source', 'unlabeled')}."
)
_TRAIN_WORD, *_HELD_OUT_WORDS = SPLIT_WORDS.values()
_CONTAINER_NAME = re.compile(r"(images|imgs)[ _-]?\d*|(shard|chunk)[ _-]?\d+", re.IGNORECASE)
# Typical shard names, which some data sets also use for classes.
_GENERIC_NAME = re.compile(r"0\d\d+|\d{5,}|(part|batch|fold|folder)[ _-]?\d+", re.IGNORECASE)
# Split names that are class names when their counterpart is a class too.
_COUNTERPARTS = {"valid": "invalid", "test": "control"}


def find_splits(root: DirectoryTree) -> tuple[DirectoryTree, DirectoryTree | None]:
    """Return the parent of the training classes in `root`, and that of any held-out classes.

    Raises:
        PGuideError: A directory may be either the training split or a class.
    """
    root = _skip_wrappers(root)
    candidates = _find_training_splits(root)
    if not candidates:
        for child in root.children:
            if _find_training_splits(_skip_wrappers(child)):
                raise PGuideError(
                    f"{child.path} contains a training split, so it is probably not a class of "
                    f"{root.path}. Use that path as the source, or rename the split."
                )
        return root, None
    train = min(candidates, key=lambda tree: len(tree.name))
    has_exact_name = bool(_TRAIN_WORD.fullmatch(train.name))
    if len(candidates) > 1 and not has_exact_name:
        raise PGuideError(
            f"{root.path} contains several training splits: "
            f"{format_truncated_list(tree.name for tree in candidates)}. Use one of them as the "
            "source, or merge them."
        )
    held_out_splits = [tree for tree in _find_held_out_splits(root) if tree is not train]
    held_out = next((tree for tree in held_out_splits if tree.has_class_directories), None)
    if unused := [tree for tree in root.children if tree is not train and tree is not held_out]:
        unused_names = format_truncated_list(tree.name for tree in unused)
        is_minority = sum(tree.image_count for tree in unused) >= train.image_count
        if not held_out_splits or (is_minority and not has_exact_name):
            raise PGuideError(
                f"{train.path} has subdirectories, so it may be the training split or one class "
                f"beside {unused_names}. If it is the split, use that path as the source. If it is "
                "a class, move its images out of the subdirectories."
            )
        logger.warning(f"Not using {unused_names} in {root.path}.")
    return _skip_wrappers(train), _skip_wrappers(held_out) if held_out else None


def separate_held_out(root: DirectoryTree) -> tuple[DirectoryTree, DirectoryTree | None]:
    """Return `root` without held-out splits among its classes, and the first such split.

    An example is val/cat/ beside cat/.
    """
    splits = [
        tree
        for tree in _find_held_out_splits(root)
        if SPLIT_NAME.fullmatch(tree.name)
        and tree.has_class_directories
        and root.child_names & tree.child_names
    ]
    if not splits:
        return root, None
    held_out, *unused = splits
    logger.info(f"Using {held_out.path} as the held-out split.")
    if unused:
        unused_names = format_truncated_list(tree.name for tree in unused)
        logger.warning(f"Not using {unused_names} in {root.path}.")
    classes = [tree for tree in root.children if tree not in splits]
    return dataclasses.replace(root, children=classes), held_out


def get_class_names(split: DirectoryTree) -> tuple[str, ...]:
    """Return the subdirectory names of `split`, sorted by value if all are numbers."""
    if not split.has_class_directories:
        raise _create_missing_classes_error(split)
    return sort_class_names(split.child_names, split.path)


def has_generic_names(split: DirectoryTree) -> bool:
    """Return whether the subdirectories of `split` may be shards, splits or containers."""
    patterns = _CONTAINER_NAME, _GENERIC_NAME, SPLIT_NAME
    return (
        len(split.children) < 2
        or not split.has_class_directories
        or all(any(pattern.fullmatch(tree.name) for pattern in patterns) for tree in split.children)
    )


def is_flat(split: DirectoryTree) -> bool:
    """Return whether all images are directly in `split`, or directly in its train/, val/ etc."""
    if not split.children:
        return True
    return (
        len(split.children) > 1
        and not split.images
        and all(SPLIT_NAME.fullmatch(tree.name) and not tree.children for tree in split.children)
        and any(_TRAIN_WORD.match(tree.name) for tree in split.children)
    )


def check_class_directories(split: DirectoryTree) -> None:
    """Raise a `PGuideError` if the subdirectories of `split` may not be classes."""
    names = split.child_names
    words = _TRAIN_WORD, *_HELD_OUT_WORDS
    are_all_splits = all(any(word.fullmatch(name) for word in words) for name in names)
    if are_all_splits or not split.has_class_directories:
        raise _create_missing_classes_error(split)
    if len(names) == 1:
        return
    if all(map(_GENERIC_NAME.fullmatch, names)):
        logger.warning(
            f"Using {format_truncated_list(sorted(names))} in {split.path} as classes, although "
            f"they are named like shards. {_UNLABELED_HINT}"
        )
    lowercase_names = set(map(str.lower, names))
    allowed_names = {name for name, other in _COUNTERPARTS.items() if other in lowercase_names}
    allowed_names.add("train")  # The vehicle.
    for tree in split.children:
        is_split = SPLIT_NAME.fullmatch(tree.name) and tree.name.lower() not in allowed_names
        if is_split or _repeats_classes(tree, names) or _CONTAINER_NAME.fullmatch(tree.name):
            raise PGuideError(
                f"{tree.path} appears to be a split or a container of images, not a class. Use the "
                f"layout train/CLASS/ and val/CLASS/, or move it elsewhere. {_UNLABELED_HINT} "
                "If the directories are the classes, set it to directories."
            )


def _repeats_classes(tree: DirectoryTree, class_names: set[str]) -> bool:
    """Return whether `tree` contains a copy of several classes, as backup/cat/ and backup/dog/."""
    repeated_names = (class_names & tree.child_names) - {tree.name}
    # Numbered classes often have numbered subdirectories, as in SUBJECT/SESSION/.
    stems = {name.rstrip("0123456789") for name in (tree.name, *repeated_names)}
    return len(repeated_names) > 1 and len(stems) > 1


def _create_missing_classes_error(split: DirectoryTree) -> PGuideError:
    return PGuideError(
        f"The images in {split.path} are not sorted into classes. {LAYOUT_HINT} {_UNLABELED_HINT}"
    )


def _find_training_splits(root: DirectoryTree) -> list[DirectoryTree]:
    # "train" is also a valid class name, but a class directory contains its images directly.
    return [
        tree
        for tree in root.children
        if _TRAIN_WORD.search(tree.name) and tree.has_class_directories
    ]


def _find_held_out_splits(root: DirectoryTree) -> list[DirectoryTree]:
    return [tree for word in _HELD_OUT_WORDS for tree in root.children if word.search(tree.name)]


def _skip_wrappers(tree: DirectoryTree) -> DirectoryTree:
    """Descend through directories with a single child, which extracting an archive creates."""
    while len(tree.children) == 1 and tree.children[0].has_class_directories:
        tree = tree.children[0]
    return tree
