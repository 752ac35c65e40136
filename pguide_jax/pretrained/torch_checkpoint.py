"""Conversion of PyTorch checkpoints to Flax parameters, without running code from the file."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import PyTree

from pguide_jax.errors import PGuideError, format_truncated_list, wrap_errors
from pguide_jax.pretrained.torch_format import read_torch_file

Tensors = dict[str, np.ndarray]
# Regular expressions and their replacements, applied to each name in this order.
Renames = Mapping[str, str]


def read_checkpoint(path: Path) -> Any:
    """Return the object that is stored in a `.safetensors` file or a file from `torch.save`."""
    if not path.is_file():
        raise PGuideError(f"{path} is not a file. Specify a .pth, .pt or .safetensors file.")
    with wrap_errors(f"Cannot read {path}", "If the file is incomplete, download it again."):
        if path.suffix.lower() == ".safetensors":
            return safetensors.numpy.load_file(path)
        return read_torch_file(path)


def convert_to_float32(state: Mapping[str, np.ndarray]) -> Tensors:
    """Return the arrays of a state dict in float32, detached from any read-only memory map."""
    return {name: np.require(x, np.float32, "W") for name, x in state.items()}


def rename_tensor(name: str, renames: Renames) -> str:
    """Return `name` after each substitution in `renames`."""
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    return name


def convert_to_flax(tensors: Tensors, renames: Renames, target: PyTree, problem: str) -> PyTree:
    """Rename and transpose PyTorch tensors to match a tree of Flax parameters.

    Args:
        tensors: The state dict.
        renames: The substitutions that turn PyTorch names into dotted Flax paths.
        target: The Flax parameters. Only their names and shapes are read.
        problem: The start of the error message.

    Returns:
        The parameters, with the structure of `target`.

    Raises:
        PGuideError: If a tensor is unexpected, missing, non-finite or of the wrong shape.
    """
    expected = flatten_dict(target, sep=".")
    params, unexpected, wrong_shapes = {}, [], []
    for torch_name, tensor in tensors.items():
        name = rename_tensor(torch_name, renames)
        name = re.sub(r"weight$", "kernel" if tensor.ndim > 1 else "scale", name)
        if name not in expected:
            unexpected.append(torch_name)
            continue
        params[name] = (
            _convert_kernel(tensor, expected[name].ndim) if name.endswith("kernel") else tensor
        )
        if params[name].shape != expected[name].shape:
            wrong_shapes.append(f"{torch_name} {tensor.shape}")
    mismatches = {
        "unexpected tensors:": unexpected,
        "missing parameters:": expected.keys() - params.keys(),
        "wrong shapes:": wrong_shapes,
        "non-finite tensors:": [k for k, x in tensors.items() if not np.isfinite(x).all()],
    }
    if details := [
        f"{kind} {format_truncated_list(sorted(names))}"
        for kind, names in mismatches.items()
        if names
    ]:
        raise PGuideError(f"{problem} ({'; '.join(details)}).")
    return unflatten_dict(params, sep=".")


def _convert_kernel(weight: np.ndarray, rank: int) -> np.ndarray:
    """Transpose (out, in, ...) to (..., in, out), and flatten it to a matrix if `rank` is 2."""
    kernel = np.moveaxis(weight, (0, 1), (-1, -2))
    return kernel.reshape(-1, len(weight)) if rank == 2 else kernel
