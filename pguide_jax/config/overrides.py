"""Overriding config keys with command-line text, as `ml_collections.config_flags` does.

That library takes each flag's type from the key's current value. It would therefore reject
`train.steps=1e3`, every key that is None, and the keys of another `model.kind`.
"""

import ast
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from pguide_jax.config.loading import default_config
from pguide_jax.config.schema import flatten_mapping, format_suggestion
from pguide_jax.config.training import USER_SECTION, Settings
from pguide_jax.errors import PGuideError, wrap_errors

# The text after "=", or a bool for `--config.KEY` and `--noconfig.KEY`.
FlagValue = str | bool
# A repeated flag has a list of its values.
Overrides = Mapping[str, FlagValue | list[FlagValue]]

_KEY_PATTERN = re.compile(r"\w+(\.\w+|\[-?\d+\])*")
_BOOLEAN_BY_TEXT = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0"), False),
}
_UNTYPED = (object, type(None))
_ACCEPTED_TYPES: dict[type, tuple[type, ...]] = {
    bool: (bool,),
    int: (int,),
    float: (int, float),
    dict: (dict,),
}


def apply_overrides(config: ConfigDict, overrides: Overrides) -> dict[str, Any]:
    """Set keys of `config` in place, and return its values with all references evaluated.

    Args:
        config: The config to modify. It may omit keys, which then have their defaults.
        overrides: The flag values by dotted key, in order. A key may include indices, as in
            "model.multipliers[0]".

    Returns:
        Nested dictionaries, which `Settings.parse_values` validates.

    Raises:
        PGuideError: If a key does not exist, or a value has the wrong form for its key.
    """
    # Locking and reading the config evaluate its references, which can raise any exception.
    with (
        wrap_errors(f"Cannot apply the overrides {dict(overrides)}", "Check their values."),
        config.unlocked(),
        config.ignore_type(),
    ):
        kind = _select_backbone(config, overrides)
        defaults = dict(flatten_mapping(default_config(kind).to_dict()))
        for key, flag_values in overrides.items():
            values = flag_values if isinstance(flag_values, list) else [flag_values]
            _apply_override(config, key, values, defaults)
        return config.to_dict()


def remove_indices(key: str) -> str:
    """Return the config key that an override changes: "prior.widths[0]" gives "prior.widths"."""
    return key.partition("[")[0]


def _select_backbone(config: ConfigDict, overrides: Overrides) -> str:
    """Set and return `model.kind`. Another backbone has other keys, so a change resets them."""
    configured_kind = config.get("model.kind", Settings().model.kind)
    override = overrides.get("model.kind", configured_kind)
    kind = override[-1] if isinstance(override, list) else override
    if kind != configured_kind or "model" not in config:
        config["model"] = ConfigDict(type_safe=False)
    if "kind" not in config.model:
        config.model.kind = kind
    return str(kind)


def _apply_override(
    config: ConfigDict, key: str, values: Sequence[FlagValue], defaults: Mapping[str, Any]
) -> None:
    name = remove_indices(key)
    is_user_key = key.startswith(f"{USER_SECTION}.")
    if not _KEY_PATTERN.fullmatch(key) or not (is_user_key or name in defaults):
        raise PGuideError(
            f"The config has no key {key!r}. {format_suggestion(key, list(defaults))}"
        )
    if not is_user_key:
        _insert_default(config, name, defaults[name])

    # The containers from the config down to the one that holds the value.
    path = [int(index) if index else part for part, index in re.findall(r"(\w+)|\[(.+?)\]", key)]
    containers: list[Any] = [config]
    for part in path:
        containers.append(_get_element(containers[-1], part, key))
    current_value = containers.pop()

    value: Any
    if is_user_key:
        value_type = _get_declared_type(containers[-1], path[-1])
        value = _parse_values(key, values, value_type)
        _check_user_value(key, value, value_type)
    elif defaults[name] == "" and values[-1] == "None":
        value = ""  # An unset path is "".
    else:
        example_value = defaults.get(key, current_value)
        # No optional setting is a boolean, and `_parse_literal` also returns None and strings.
        value = _parse_values(key, values, int if example_value is None else type(example_value))

    # Tuples are immutable, so copy each sequence up to the innermost section.
    while not isinstance(containers[-1], ConfigDict | dict):
        sequence = containers.pop()
        elements = list(sequence)
        elements[int(path.pop())] = value
        value = tuple(elements) if isinstance(sequence, tuple) else elements
    containers[-1][path[-1]] = value


def _insert_default(config: ConfigDict, key: str, default: object) -> None:
    """Add `key` if `config` omits it."""
    *section_names, name = key.split(".")
    section = config
    for section_name in section_names:
        if section_name not in section:
            section[section_name] = ConfigDict(type_safe=False)
        section = section[section_name]
    if name not in section:
        section[name] = default


def _get_element(container: object, part: str | int, key: str) -> Any:
    if isinstance(container, ConfigDict | dict):
        if part in container:
            return container[part]
        names = [str(name) for name in container]
        hint = format_suggestion(str(part), names) if names else "Define it in the config file."
        raise PGuideError(f"The config has no key {key!r}. {hint}")
    if isinstance(container, tuple | list) and part in range(-len(container), len(container)):
        return container[int(part)]
    raise PGuideError(
        f"Cannot set {key}: {container!r} has no element {part!r}. Set the complete value."
    )


def _get_declared_type(container: Any, part: str | int) -> type:
    """Return the type of an element, which a placeholder declares while its value is None."""
    if isinstance(container[part], ConfigDict):
        return dict
    return container.get_type(part) if isinstance(container, ConfigDict) else type(container[part])


def _parse_values(key: str, values: Sequence[FlagValue], value_type: type) -> object:
    """Return the last value, except that repeated single elements of a sequence accumulate."""
    last_value = values[-1]
    if isinstance(last_value, bool):
        if value_type not in (bool, *_UNTYPED):
            raise PGuideError(f"{key} is not a boolean. Set it with --config.{key}=VALUE.")
        return last_value
    if value_type is str:
        return last_value
    if value_type is bool:
        return _BOOLEAN_BY_TEXT.get(last_value.lower(), _parse_literal(last_value))
    if value_type in (tuple, list):
        texts = [str(value) for value in values]
        if len(texts) > 1 and all(re.fullmatch(r"[^,()\[\]]+", text) for text in texts):
            return value_type(map(_parse_literal, texts))
        return value_type(_parse_sequence(last_value))
    if value_type in _UNTYPED and last_value.lower() in ("true", "false"):
        return last_value.lower() == "true"
    return _parse_literal(last_value)


def _parse_sequence(text: str) -> Sequence[object]:
    value = _parse_literal(text or "()")
    if isinstance(value, tuple | list):
        return value
    return [_parse_literal(element.strip()) for element in text.split(",")]


def _parse_literal(text: str) -> object:
    """Return the Python literal in `text`, or else `text`, which validation converts or rejects."""
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text
    return text if isinstance(value, bool) else value  # True would pass as the number 1.


def _check_user_value(key: str, value: object, value_type: type) -> None:
    """Check the type of a user-defined key, which `Settings` does not validate."""
    accepted_types = _ACCEPTED_TYPES.get(value_type, (object,))
    if value is not None and not isinstance(value, accepted_types):
        raise PGuideError(
            f"{key} is {value!r}, but the config file defines it as {value_type.__name__}. "
            "Pass a value of that type."
        )
