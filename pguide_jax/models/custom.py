"""Identification and validation of user-defined velocity networks."""

import dataclasses
import hashlib
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict

from pguide_jax.config.architectures import CustomArchitecture
from pguide_jax.errors import wrap_errors

if TYPE_CHECKING:
    from flax import nnx

# A module, or a function from the number of classes to a module.
type Network = nn.Module | nnx.Module | Callable[[int], nn.Module | nnx.Module]

_INTERFACE_HINT = (
    "A velocity network is a Flax Linen or NNX module that is called as (x, t, labels), takes "
    "labels from 0 to num_classes inclusive, returns an array shaped like x, and has no variables "
    "but float32 parameters."
)


def describe_network(
    network: Network, num_classes: int, shape: tuple[int, ...]
) -> CustomArchitecture:
    """Identify a user-defined network by its name, fields and parameter shapes.

    Args:
        network: The module, or a function from `num_classes` to the module.
        num_classes: The number of classes.
        shape: The shape of one state.

    Returns:
        The architecture, with the module attached.

    Raises:
        PGuideError: If `network` is not a hashable module that can be initialized on `shape`.
    """
    with wrap_errors("Cannot use the network argument", _INTERFACE_HINT):
        module, class_name, values = _resolve_network(network, num_classes)
        hash(module)
        inputs = jnp.zeros((1, *shape)), jnp.zeros(1), jnp.zeros(1, int)
        variables = jax.eval_shape(module.init, jax.random.key(0), *inputs)
    leaf_shapes = [
        (jax.tree_util.keystr(path), leaf.shape)
        for path, leaf in jax.tree.leaves_with_path(variables)
    ]
    fields = {name: value for name, value in values.items() if _is_serializable(value)}
    return CustomArchitecture(
        name=class_name,
        fields=json.loads(json.dumps(fields), parse_constant=str),  # JSON has no infinity.
        layout=hashlib.sha256(repr(leaf_shapes).encode()).hexdigest()[:16],
    ).attach_module(module)


def check_forward_pass(module: nn.Module, shape: tuple[int, ...], max_label: int) -> None:
    """Run `module` once on states of `shape`, with the labels 0 and `max_label`.

    Raises:
        PGuideError: If `module` does not implement the interface of a velocity network.
    """
    inputs = jnp.ones((2, *shape)), jnp.full(2, 0.5), jnp.array([0, max_label])
    problem = f"Cannot use the network argument on inputs of shape {shape}"
    with wrap_errors(problem, _INTERFACE_HINT):
        variables = jax.jit(module.init)(jax.random.key(0), *inputs)
        if list(variables) != ["params"]:
            raise ValueError(f"its variables are {list(variables)}")
        if any(isinstance(box, nn.meta.AxisMetadata) for box in flatten_dict(variables).values()):
            raise ValueError("its parameters are boxed, as by nn.with_partitioning")
        if any(leaf.dtype != jnp.float32 for leaf in jax.tree.leaves(variables)):
            raise ValueError("some of its parameters are not float32")
        velocity = jax.jit(module.apply)(variables, *inputs)
        if velocity.shape != inputs[0].shape:
            raise ValueError(f"it returns shape {velocity.shape[1:]}")
        if not jnp.isfinite(velocity).all():
            raise ValueError(f"it returns NaN, as when label {max_label} has no embedding")


def _resolve_network(network: Network, num_classes: int) -> tuple[nn.Module, str, dict[str, Any]]:
    """Return `network` as a Linen module that JAX can hash, its class name and its fields."""
    # Imported here, because NNX is slow to import and the built-in backbones do not need it.
    from flax import nnx

    from pguide_jax.models.nnx_adapter import NnxAdapter

    module = network if isinstance(network, nn.Module | nnx.Module) else network(num_classes)
    if isinstance(module, NnxAdapter):
        module = module.module
    class_name = type(module).__name__
    if isinstance(module, nnx.Module):
        names = sorted(name for name in vars(module) if not name.startswith("_"))
        # JAX caches compiled programs by the module's identity, so later changes must not reach it.
        adapter = NnxAdapter(nnx.clone(module))
        return adapter, class_name, {name: getattr(module, name) for name in names}
    if not isinstance(module, nn.Module):
        raise TypeError(f"it is a {class_name}")
    names = sorted({field.name for field in dataclasses.fields(module)} - {"name", "parent"})
    values = {name: getattr(module, name) for name in names}
    # JAX caches compiled programs by the module's hash, and lists are unhashable.
    tuple_fields: dict[str, Any] = {
        name: tuple(value) for name, value in values.items() if isinstance(value, list)
    }
    return module.clone(**tuple_fields), class_name, values


def _is_serializable(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_serializable, value))
    return isinstance(value, int | float | str | None)
