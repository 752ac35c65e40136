"""Generating flags and their help from the fields of settings classes."""

import argparse
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from pydantic.fields import FieldInfo

from pguide_jax.config.image_size import ImageSize
from pguide_jax.config.schema import Schema

FlagGroup = argparse._ActionsContainer  # a parser or one of its argument groups


def add_flag(group: FlagGroup, name: str, description: str, **options: Any) -> None:
    """Add `--name` and its hyphenated alias to `group`, with the `options` of `add_argument`."""
    spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
    group.add_argument(*spellings, help=description.replace("%", "%%"), **options)


def add_settings_flags(
    group: FlagGroup,
    settings_class: type[Schema],
    names: Iterable[str],
    *,
    defaults: Mapping[str, object] | None = None,
) -> None:
    """Add one flag for each of the fields `names`, with the field's type and description.

    A flag that is not passed is None, so that commands can tell explicit values from defaults.
    `settings_class` validates the values later, and splits comma-separated lists.

    Args:
        group: The parser or argument group to add the flags to.
        settings_class: The class that declares the fields.
        names: The names of the fields.
        defaults: By name, the defaults to show in place of the fields' own. None shows none.
    """
    for name in names:
        field = settings_class.model_fields[name]
        default = (defaults or {}).get(name, field.default)
        add_flag(group, name, format_help(field, default), **_get_parsing_options(field))


def format_help(field: FieldInfo, default: object) -> str:
    """Return the description of `field`, followed by its choices and by `default`.

    A description may end in its own "(default: ...)", in which "{default}" stands for `default`.
    """
    description, _, default_text = (field.description or "").partition(" (default: ")
    help_text = description.removesuffix(".")
    if choices := _get_choices(field.annotation):
        help_text += f" [{', '.join(map(str, choices))}]"
    if default_text:
        return f"{help_text} (default: {default_text.replace('{default}', format_value(default))}"
    if default in (None, ""):
        return help_text
    return f"{help_text} (default: {format_value(default)})"


def format_value(value: object) -> str:
    """Return `value` as it is written on the command line."""
    if isinstance(value, tuple):
        return ",".join(map(format_value, value))
    return f"{value:g}" if isinstance(value, float) else str(value)


def _unwrap_annotation(annotation: Any) -> Any:
    """Return `annotation` without `Annotated` and `| None`."""
    if typing.get_origin(annotation) in (Annotated, typing.Union, types.UnionType):
        return _unwrap_annotation(typing.get_args(annotation)[0])
    return annotation


def _get_choices(annotation: Any) -> tuple[object, ...]:
    annotation = _unwrap_annotation(annotation)
    if typing.get_origin(annotation) is tuple:
        return _get_choices(typing.get_args(annotation)[0])
    return typing.get_args(annotation) if typing.get_origin(annotation) is Literal else ()


def _get_parsing_options(field: FieldInfo) -> dict[str, Any]:
    if field.annotation == ImageSize:
        return {"metavar": "SIDE|HEIGHT,WIDTH"}
    annotation = _unwrap_annotation(field.annotation)
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation is bool:
        return {"action": argparse.BooleanOptionalAction}
    if origin is tuple and arguments[-1] is Ellipsis:
        return {"metavar": "A,B,..."}
    if origin is tuple:
        return {"type": _parse_interval, "metavar": "START,END"}
    if origin is Literal:
        return {"type": type(arguments[0])}
    if annotation in (int, float, str):
        return {"type": annotation}
    raise TypeError(f"Cannot generate a flag for a field of type {annotation}.")


def _parse_interval(text: str) -> tuple[float, float]:
    try:
        start, end = map(float, text.strip("()[]").split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"expected two numbers, such as 0.1,0.6, but got {text!r}"
        ) from None
    return start, end
