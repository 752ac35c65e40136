"""Extraction of the weights and the training arguments from a checkpoint file."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from pguide_jax.errors import PGuideError, format_truncated_list
from pguide_jax.io.console import logger
from pguide_jax.pretrained.hub import resolve_checkpoint_file
from pguide_jax.pretrained.torch_checkpoint import Tensors, convert_to_float32, read_checkpoint

# In order of preference.
_WEIGHT_KEYS = ("ema", "model_ema1", "model", "model_dict", "state_dict")


class Checkpoint(NamedTuple):
    """The content of a state dict or a training checkpoint.

    Attributes:
        tensors: The weights in float32, without the prefixes of wrapper modules.
        arguments: The flags or the config of the training script. A plain state dict has none.
        weights_key: The key of the weights in a training checkpoint, or None.
        has_module_prefix: Whether the weights were saved from a data-parallel wrapper.
    """

    tensors: Tensors
    arguments: Mapping[str, Any]
    weights_key: str | None
    has_module_prefix: bool


def read_state_dict(name: str) -> Checkpoint:
    """Read the checkpoint `name`. If it has EMA weights, only those are returned."""
    content = _require_mapping(read_checkpoint(resolve_checkpoint_file(name)))
    arguments = content.get("args") or content.get("config") or {}
    key = next((k for k in _WEIGHT_KEYS if k in content), None)
    if key:
        logger.info(f"Using the weights under {key!r} in {name}.")
    state = _require_mapping(content[key]) if key else content
    if non_tensors := [k for k, value in state.items() if not isinstance(value, np.ndarray)]:
        raise ValueError(
            f"it contains {format_truncated_list(non_tensors)} where tensors should be"
        )
    # Data parallelism, torch.compile and JiT's wrapper module add these prefixes.
    tensors = {re.sub(r"^(module\.|_orig_mod\.|net\.)+", "", k): x for k, x in state.items()}
    return Checkpoint(
        convert_to_float32(tensors),
        arguments if isinstance(arguments, Mapping) else vars(arguments),
        key,
        any(k.startswith("module.") for k in state),
    )


def _require_mapping(content: object) -> Mapping[str, Any]:
    if not isinstance(content, Mapping):
        raise ValueError(f"it contains a {type(content).__name__}, not a state dict")
    return content


def check_arguments(arguments: Mapping[str, Any], **supported_values: object) -> None:
    """Raise `PGuideError` if `arguments` has another value for one of `supported_values`."""
    for name, supported in supported_values.items():
        if arguments.get(name, supported) != supported:
            raise PGuideError(
                f"This model was trained with {name}={arguments[name]}. "
                f"Only {name}={supported} is supported."
            )


def remove_variance_outputs(
    tensors: Tensors, layer: str, in_channels: int, out_channels: int
) -> None:
    """Keep the first `in_channels` of each pixel's `out_channels` in the output `layer`."""
    if out_channels not in (in_channels, 2 * in_channels):
        raise ValueError(
            f"out_channels={out_channels} is neither in_channels={in_channels} nor twice that"
        )
    for name in (f"{layer}.weight", f"{layer}.bias"):
        trailing_shape = tensors[name].shape[1:]
        outputs = tensors[name].reshape(-1, out_channels, *trailing_shape)
        tensors[name] = outputs[:, :in_channels].reshape(-1, *trailing_shape)


def find_integers(tensors: Tensors, pattern: str) -> set[int]:
    """Return the integers that the first group of `pattern` matches in the names of `tensors`."""
    return {int(match[1]) for name in tensors if (match := re.match(pattern, name))}


def count_blocks(tensors: Tensors, pattern: str) -> int:
    """Return the largest result of `find_integers` plus 1, or 0 if there is none."""
    return max(find_integers(tensors, pattern), default=-1) + 1
