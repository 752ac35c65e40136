"""Matching the classes of a data set to those of a model."""

import collections
import json
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from pguide_jax.config.schema import format_suggestion
from pguide_jax.errors import PGuideError, format_truncated_list, wrap_errors
from pguide_jax.io.console import logger

# From a class of the data to a name or an index of the model's, or to None to exclude it.
ClassMap = Mapping[str, str | int | None] | str | os.PathLike[str]
# The index of the model's class for each class of the data, as a job stores it.
StoredClassMap = Mapping[str, int | None]
MODEL_CLASS_NAMES_KEY = "model_class_names"  # In an .npz of samples: the names that labels index.
_MAP_FORMAT_HINT = (
    """Use a JSON object from data classes to model classes, as in {"kitten": "cat"}."""
)
_NUMBER_WIDTH = 20  # Numbers in names are padded to this many digits to sort them by value.


class AmbiguousClassesError(PGuideError):
    """Classes can be matched in more than one way, so a class map is required."""

    @classmethod
    def from_cause(cls, cause: str, option: str = "--class_map") -> Self:
        """Return the error for `cause`, which asks for a map through the flag `option`."""
        return cls(f"{cause}. Map the classes with {option}=FILE. {_MAP_FORMAT_HINT}")


def match_classes(
    model_names: Sequence[str],
    data_names: Sequence[str],
    class_map: ClassMap | None = None,
    stored_map: StoredClassMap | None = None,
    option: str = "--class_map",
) -> list[int | None]:
    """Match the data's classes to a model's: by a map, by name, or else in order.

    Args:
        model_names: The model's class names.
        data_names: The data's class names.
        class_map: The user's map. Classes that it omits are matched by name, never in order.
        stored_map: An earlier command's map. It applies without `class_map`, if it is for data
            with these class names.
        option: How the user passes `class_map`, for error messages.

    Returns:
        For each class of the data, the index of the model's class, or None.

    Raises:
        AmbiguousClassesError: Neither a map nor the names determine the result.
    """
    pairs: dict[str, int | None] = {}
    if class_map is not None:
        targets = read_class_map(class_map, data_names)
        pairs = {name: _resolve_target(target, model_names) for name, target in targets.items()}
    elif stored_map and stored_map.keys() == set(data_names):
        logger.info("Using the class map that is stored with the model.")
        # A map has one entry for a name, even where two classes of both share it.
        has_same_names = list(model_names) == list(data_names)
        counts = collections.Counter(data_names)
        pairs = {
            n: index for n, index in stored_map.items() if counts[n] == 1 or not has_same_names
        }
    elif (
        _is_numbered(model_names)
        and len(model_names) == len(data_names)
        and set(model_names) != set(data_names)
    ):
        if is_order_ambiguous(data_names):
            raise AmbiguousClassesError.from_cause(
                "The model's classes have only numbers, and the order of the data's classes "
                f"({format_truncated_list(data_names)}) is ambiguous",
                option,
            )
        return list(range(len(model_names)))

    if list(model_names) == list(data_names):  # Two classes may share a name.
        return [pairs.get(name, index) for index, name in enumerate(data_names)]
    counts = collections.Counter(map(_normalize_name, model_names))
    if duplicates := [
        name for name in data_names if counts[_normalize_name(name)] > 1 and name not in pairs
    ]:
        names = format_truncated_list(dict.fromkeys(duplicates))
        cause = f"Several classes of the model are named {names}"
        raise AmbiguousClassesError.from_cause(cause, option)
    indices = {_normalize_name(name): index for index, name in enumerate(model_names)}
    return [pairs.get(name, indices.get(_normalize_name(name))) for name in data_names]


def has_same_classes(model_names: Sequence[str], data_names: Sequence[str]) -> bool:
    """Return whether the data's class i unambiguously matches the model's class i, for all i."""
    try:
        return match_classes(model_names, data_names) == list(range(len(model_names)))
    except AmbiguousClassesError:
        return False


def is_order_ambiguous(names: Sequence[str]) -> bool:
    """Return whether the index i could mean another class than `names[i]`."""
    indices = set(map(str, range(len(names))))
    has_misplaced_number = any(name in indices and int(name) != i for i, name in enumerate(names))
    return has_misplaced_number or depends_on_sort_order(names)


def depends_on_sort_order(names: Sequence[str]) -> bool:
    """Return whether `names` are sorted, and sorting as text and by number give other orders.

    Sorting as text puts class_10 before class_2. Any order that sorting cannot have produced was
    chosen by the data's author, and so is unambiguous.
    """
    by_text = sorted(names)
    by_number = sorted(
        by_text, key=lambda name: re.sub(r"\d+", lambda m: m[0].zfill(_NUMBER_WIDTH), name)
    )
    is_sorted = list(names) == (by_number if all(map(str.isdecimal, names)) else by_text)
    return is_sorted and by_text != by_number and not _is_numbered(names)


def read_class_map(class_map: ClassMap, names: Sequence[str]) -> dict[str, object]:
    """Return the entries of `class_map`, whose keys must be among the data's class `names`."""
    with wrap_errors("Cannot read the class map", _MAP_FORMAT_HINT):
        if isinstance(class_map, str | os.PathLike):
            content = Path(class_map).expanduser().read_bytes()
            class_map = json.loads(content, object_pairs_hook=_reject_conflicts)
        entries = dict(class_map).items()
    names_by_key = {_normalize_name(name): name for name in names}
    targets: dict[str, object] = {}
    for key, target in entries:
        if (name := _normalize_name(str(key))) not in names_by_key:
            hint = format_suggestion(name, list(names))
            raise PGuideError(f"The class_map key {name!r} is not a class of the data. {hint}")
        targets[names_by_key[name]] = target
    return targets


def _reject_conflicts(entries: list[tuple[str, object]]) -> dict[str, object]:
    targets = dict(entries)
    if conflicts := [name for name, target in entries if targets[name] != target]:
        raise ValueError(f"it has several entries for {format_truncated_list(conflicts)}")
    return targets


def _is_numbered(names: Sequence[str]) -> bool:
    return list(names) == list(map(str, range(len(names))))


def _resolve_target(target: object, model_names: Sequence[str]) -> int | None:
    if target is None:
        return None
    normalized_names = list(map(_normalize_name, model_names))
    if isinstance(target, str) and normalized_names.count(_normalize_name(target)) == 1:
        return normalized_names.index(_normalize_name(target))
    if (
        isinstance(target, int | np.integer)
        and not isinstance(target, bool)
        and 0 <= target < len(model_names)
    ):
        return int(target)
    raise PGuideError(
        f"The class_map value {target!r} does not identify one class of the model. Use an index "
        f"from 0 to {len(model_names) - 1}, one of {format_truncated_list(model_names)}, or null."
    )


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # An accented letter has two Unicode forms.
