"""The base class of validated settings, and the formatting of validation errors."""

import difflib
import numbers
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Self

import pydantic

from pguide_jax.errors import PGuideError

_MAX_LISTED_NAMES = 50


def _convert_to_tuple(value: object) -> object:
    if isinstance(value, str):
        return tuple(element.strip() for element in value.split(","))
    return (value,) if isinstance(value, numbers.Number) else value


def _convert_path_to_text(value: object) -> object:
    return str(value) if isinstance(value, os.PathLike) else value


# Makes a tuple field also accept a single number or a comma-separated string.
AsTuple = pydantic.BeforeValidator(_convert_to_tuple)
PathText = Annotated[str, pydantic.BeforeValidator(_convert_path_to_text)]


class Schema(pydantic.BaseModel):
    """An immutable record that rejects unknown keys and non-finite numbers."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse_values(cls, values: Mapping[str, Any], subject: str) -> Self:
        """Return the validated `values`, or raise a `PGuideError` that names `subject`."""
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            message = "; ".join(_format_error(details, cls) for details in error.errors())
            raise PGuideError(f"Invalid {subject}: {message.removesuffix('.')}.") from None


def _format_error(details: Mapping[str, Any], schema: type[Schema]) -> str:
    key = ".".join(str(part) for part in details["loc"])
    match details["type"]:
        case "extra_forbidden":
            closest_key = _find_closest_name(key, _list_field_keys(schema))
            hint = f"remove it or use {closest_key!r}" if closest_key else "remove it"
            return f"{key} is not a known key, so {hint}"
        case "missing":
            return f"{key} is missing"
        case "value_error":
            return str(details["ctx"]["error"])
        case _:
            return f"{key} is {details['input']!r}, but {details['msg'].replace('Input', 'it', 1)}"


def _list_field_keys(schema: type[Schema]) -> list[str]:
    keys = []
    for name, field in schema.model_fields.items():
        keys.append(name)
        if isinstance(field.annotation, type) and issubclass(field.annotation, Schema):
            keys += [f"{name}.{key}" for key in _list_field_keys(field.annotation)]
    return keys


def flatten_mapping(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (`prefix` + dotted key, value) for each leaf of the nested mappings in `values`."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten_mapping(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def describe_changes(
    before: Mapping[str, Any], after: Mapping[str, Any], may_change: Callable[[str], bool]
) -> list[str]:
    """Return one phrase for each key whose value differs between `before` and `after`.

    Keys that only one mapping has, and keys for which `may_change` is true, are ignored.
    """
    return [
        f"{key} was {before[key]!r} and is now {value!r}"
        for key, value in after.items()
        if before.get(key, value) != value and not may_change(key)
    ]


def format_suggestion(name: str, known_names: Sequence[str], *, find_similar: bool = True) -> str:
    """Return a sentence that helps to correct the unknown `name`.

    Args:
        name: The name that the user wrote.
        known_names: The valid names. The sentence lists them if none is similar to `name`.
        find_similar: Whether to search for a similar name.
    """
    if find_similar and (closest_name := _find_closest_name(name, known_names)):
        return f"Did you mean {closest_name!r}?"
    suffix = ", ..." if len(known_names) > _MAX_LISTED_NAMES else "."
    return f"Choose from: {', '.join(known_names[:_MAX_LISTED_NAMES])}{suffix}"


def _find_closest_name(name: str, known_names: Sequence[str]) -> str | None:
    """Return the name that `name` abbreviates, or else the one with the most similar spelling."""
    for known_name in known_names:
        section, dot, field_name = known_name.rpartition(".")
        initials = "".join(word[:1] for word in field_name.split("_"))
        if len(initials) > 1 and name == f"{section}{dot}{initials}":
            return known_name
    matches = difflib.get_close_matches(name, known_names, n=1)
    return matches[0] if matches else None
