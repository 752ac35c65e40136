"""Recognizing the names of splits, and selecting the training and the held-out split."""

import re
from collections.abc import Collection, Iterable

from pguide_jax.io.console import logger

TRAIN, UNNAMED = "train", ""
# The words in names such as train, Training, seg_train and TestSet. Validation precedes test.
SPLIT_WORDS = {
    split: re.compile(rf"(?<![a-z])({words})(sets?|data|images)?(?![a-z])", re.IGNORECASE)
    for split, words in {
        TRAIN: "train|training",
        "validation": "val|valid|validation|eval|dev",
        "test": "test|testing",
    }.items()
}
# Complete names that describe a split, not the content of the images.
SPLIT_NAME = re.compile(
    r"(train(ing)?|val|valid|validation|eval|dev|test(ing)?)"
    r"[ _-]?(sets?|data|images|imgs?)?[ _-]?\d*",
    re.IGNORECASE,
)


def find_split(name: str) -> str:
    """Return the key of `SPLIT_WORDS` that a word in `name` stands for, or `UNNAMED`."""
    return next((split for split, word in SPLIT_WORDS.items() if word.search(name)), UNNAMED)


def find_directory_split(directory_names: Iterable[str]) -> str:
    """Return the split of the first of `directory_names` that names one, or `UNNAMED`."""
    return find_split(next(filter(SPLIT_NAME.fullmatch, directory_names), ""))


def is_held_out(split: str) -> bool:
    """Return whether `split`, a result of `find_split`, is the validation or the test split."""
    return split not in (TRAIN, UNNAMED)


def select_splits(splits: Collection[str], source: object) -> list[str]:
    """Return the training split among `splits` of `source`, followed by any held-out split."""
    train, *others = (
        split for split in dict.fromkeys([TRAIN, UNNAMED, *SPLIT_WORDS]) if split in splits
    )
    held_out = [split for split in others if is_held_out(split)][:1]
    if is_held_out(train):
        logger.warning(f"Using the {train} split of {source}, because it has no training split.")
    for split in others:
        if split not in held_out:
            logger.warning(f"Not using the {split or 'unnamed'} split of {source}.")
    return [train, *held_out]
