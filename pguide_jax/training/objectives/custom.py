"""Construction, validation and identification of user-defined objectives."""

import dis
import functools
import hashlib
import inspect
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from pguide_jax.errors import wrap_errors
from pguide_jax.storage.export import create_abstract_weights
from pguide_jax.storage.model_spec import ModelSpec
from pguide_jax.storage.workdir_records import ObjectiveIdentity
from pguide_jax.training.objectives.base import Objective
from pguide_jax.training.objectives.velocity import ObjectiveFactory, VelocityObjective

_INTERFACE_HINT = (
    "Pass a function from the default objective to a pguide_jax.Objective, whose sample_inputs "
    "returns arrays with one entry for each example, and whose compute_loss returns a scalar."
)


def describe_objective(
    create_objective: ObjectiveFactory, default: VelocityObjective, spec: ModelSpec, batch_size: int
) -> ObjectiveIdentity:
    """Trace a user-defined objective on an abstract batch, and identify it by values and code.

    Args:
        create_objective: The `objective` argument of `train`.
        default: The objective that it replaces.
        spec: The model that is trained.
        batch_size: The global batch size.

    Raises:
        PGuideError: If the objective does not implement the interface of `Objective`.
    """
    with wrap_errors("Cannot use the objective argument", _INTERFACE_HINT):
        objective = create_objective(default)
        if not isinstance(objective, Objective):
            raise TypeError(f"it returns a {type(objective).__name__}")
        params, prior, *_ = create_abstract_weights(spec)
        batch = _create_abstract_batch(spec, batch_size)
        inputs = jax.eval_shape(objective.sample_inputs, prior, batch, jax.random.key(0))
        for leaf in jax.tree.leaves(inputs):
            if leaf.shape[:1] != (batch_size,):
                raise ValueError(
                    f"sample_inputs returns shape {leaf.shape} for {batch_size} examples"
                )
        loss = jax.eval_shape(objective.compute_loss, params, prior, inputs)
        if getattr(loss, "shape", None) != ():
            raise ValueError(f"compute_loss returns {jax.tree.map(np.shape, loss)}, not a scalar")
    values: dict[str, str] = {}
    code: dict[str, str] = {}
    _collect_identity("objective", objective, values, code, ancestors=())
    return ObjectiveIdentity(
        name=type(objective).__name__,
        values=values,
        code=code,
        interpreter=sys.implementation.cache_tag,
    )


def _create_abstract_batch(spec: ModelSpec, batch_size: int) -> PyTree:
    shape: tuple[int, ...]
    name, shape, dtype = "image", spec.shape, jnp.uint8
    if spec.generates_points:
        name, dtype = "point", jnp.float32
    elif spec.latents:
        name, shape, dtype = "latents", (2, 2, *spec.shape), jnp.float16
    batch = {
        name: jax.ShapeDtypeStruct((batch_size, *shape), dtype),
        "label": jax.ShapeDtypeStruct((batch_size,), jnp.int32),
    }
    if spec.vectors:
        batch["vector"] = jax.ShapeDtypeStruct((batch_size, spec.vector_size), jnp.float32)
    return batch


def _collect_identity(
    path: str,
    value: object,
    values: dict[str, str],
    code: dict[str, str],
    ancestors: tuple[int, ...],
) -> None:
    """Add the constants and the bytecode that `value` contains or refers to, keyed by their paths.

    Other objects, such as networks, are skipped: they have no description that is stable across
    processes.
    """
    children: Mapping[Any, object] = {}
    if id(value) in ancestors:
        return
    if isinstance(value, int | float | str | None):
        values[path] = repr(value)
    elif isinstance(value, np.ndarray | np.generic | jax.Array):
        if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        values[path] = _hash_bytes(np.asarray(value).tobytes())
    elif isinstance(value, list | tuple):
        children = {"length": len(value), **{str(i): item for i, item in enumerate(value)}}
    elif isinstance(value, dict):
        children = value
    elif isinstance(value, Objective):
        children = _list_members(value)
    elif isinstance(value, functools.partial):
        children = {"func": value.func, "args": value.args, **value.keywords}
    elif inspect.isfunction(function := _unwrap_function(value)):
        code[path] = _hash_code(function.__code__)
        children = _list_references(function)
    elif callable(value):
        values[path] = getattr(value, "__name__", "")
    for name, child in children.items():
        _collect_identity(f"{path}.{name}", child, values, code, (*ancestors, id(value)))


def _list_members(objective: Objective) -> dict[object, object]:
    """Return the attributes of `objective`, and the members of its user-defined classes."""
    members: dict[object, object] = {}
    for cls in reversed(type(objective).__mro__):
        if not cls.__module__.startswith("pguide_jax."):
            members |= {name: member for name, member in vars(cls).items() if name[:2] != "__"}
    return members | vars(objective)


def _list_references(function: Callable[..., object]) -> dict[object, object]:
    """Return the defaults of `function`, and the constants and helper functions that it names."""
    variables = inspect.getclosurevars(function)
    references: dict[object, object] = {"defaults": function.__defaults__ or ()}
    for name, value in {**variables.globals, **variables.nonlocals}.items():
        is_library = callable(value) and getattr(value, "__module__", "") != function.__module__
        if not (is_library or isinstance(value, list | dict)):  # These often accumulate results.
            references[name] = value
    return references


def _unwrap_function(value: object) -> object:
    """Return the function inside decorators such as `jax.jit` and `staticmethod`, or `value`."""
    return inspect.unwrap(value) if callable(value) else value


def _hash_code(code: types.CodeType) -> str:
    def format_constant(constant: object) -> str:
        if isinstance(constant, types.CodeType):
            return _hash_code(constant)
        if isinstance(constant, frozenset):  # Its order differs between processes.
            return repr(sorted(map(repr, constant)))
        return repr(constant)

    # Unlike `co_consts`, the instructions do not include the docstring.
    instructions = [(i.opname, format_constant(i.argval)) for i in dis.get_instructions(code)]
    return _hash_bytes(repr(instructions).encode())


def _hash_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
