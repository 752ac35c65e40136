"""Computing a network's modulations for all solver steps ahead of the sampling loop.

They depend on the time and the condition, but not on the state. At a small batch size, their
matmuls would otherwise read a third of a DiT's weights, in many small kernels, at every step.
"""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pguide_jax.flow.fields import Field, State, Time
from pguide_jax.flow.solvers import Times
from pguide_jax.models.kernels import Dense

# The limit on times × examples, which bounds the table to 230 MB for DiT-B/2 with CFG. With more
# examples, the modulations are a negligible part of a step.
MAX_TABLE_ROWS = 1024


def compute_modulations(field: Field, x: State, times: Times) -> list[Float[Array, "times *_"]]:
    """Evaluate each `Dense` layer of `field` whose name ends in "modulation", at all `times`.

    Args:
        field: A field without side effects, which calls its networks outside of any JAX
            transformation or control flow.
        x: States with the shape and dtype of the field's argument, (n, *shape).
        times: The solver's time grid, (steps + 1,).

    Returns:
        One table for each call of such a layer, with a row for each time.
    """

    def record_outputs(t: Time) -> list[Array]:
        outputs = []

        def record_output(apply_layer: Callable[[], Array]) -> Array:
            outputs.append(apply_layer())
            return outputs[-1]

        # XLA eliminates the rest of this pass. The NaNs expose a layer that does read the state.
        _intercept_modulations(field, record_output)(jnp.full_like(x, jnp.nan), t)
        return outputs

    return jax.vmap(record_outputs)(times)


def bind_modulations(field: Field, tables: list[Float[Array, "times *_"]], times: Times) -> Field:
    """Return `field` with the `tables` of `compute_modulations`. It is valid only at `times`."""

    def compute_field(x: State, t: Time) -> State:
        time_index = jnp.argmax(times == t)
        rows = (table[time_index] for table in tables)
        return _intercept_modulations(field, lambda _: next(rows))(x, t)

    return compute_field


def _intercept_modulations(field: Field, replace: Callable[[Callable[[], Array]], Array]) -> Field:
    """Return `field` with each modulation layer's call replaced by `replace(original call)`."""

    def intercept_method(
        method: Callable[..., Any], args: Any, kwargs: Any, context: nn.module.InterceptorContext
    ) -> Any:
        layer = context.module
        is_modulation = isinstance(layer, Dense) and str(layer.name).endswith("modulation")
        if is_modulation and context.method_name == "__call__":
            return replace(lambda: method(*args, **kwargs))
        return method(*args, **kwargs)

    return nn.intercept_methods(intercept_method)(field)
