"""A Flax NNX module behind the Linen interface that training and sampling call."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float, Int


class NnxAdapter(nn.Module):
    """Applies `module` with Linen's parameters, which start as those of `module`.

    With a "dropout" key, the module runs in training mode, and its random streams derive from that
    key. Without one it runs in evaluation mode. `module` itself is never modified.
    """

    module: nnx.Module = dataclasses.field(repr=False)

    @nn.compact
    def __call__(
        self, x: Float[Array, "n *shape"], t: Float[Array, " n"], labels: Int[Array, " n"]
    ) -> Float[Array, "n *shape"]:
        parts: Any = nnx.split(self.module, nnx.Param, nnx.RngKey, nnx.RngCount, ...)
        graph, params, keys, counts, other_state = parts
        if paths := [".".join(map(str, path)) for path, _ in nnx.to_flat_state(other_state)]:
            raise ValueError(f"it has variables other than nnx.Param: {', '.join(paths)}")

        variables = {_convert_path(path): value for path, value in nnx.to_flat_state(params)}
        initial = unflatten_dict({path: value.get_value() for path, value in variables.items()})
        values = flatten_dict(
            {name: self.param(name, lambda _, name=name: initial[name]) for name in initial}
        )
        params = nnx.map_state(lambda path, old: old.replace(values[_convert_path(path)]), params)

        is_training = self.has_rng("dropout")
        if is_training:
            keys = jax.tree.map(
                lambda key: jax.random.split(self.make_rng("dropout"), key.shape), keys
            )
        counts = jax.tree.map(jnp.zeros_like, counts)
        module: Any = nnx.merge(graph, params, keys, counts, copy=True)
        if is_training:
            module.train()
        else:
            module.eval()
        return module(x, t, labels)


def _convert_path(path: tuple[Any, ...]) -> tuple[str, ...]:
    """Return a parameter's path as Linen names it: ("blocks", 0, "w") gives ("blocks_0", "w")."""
    names: list[str] = []
    for key in path:
        names.append(f"{names.pop()}_{key}" if names and isinstance(key, int) else str(key))
    return tuple(names)
