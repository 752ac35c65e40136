"""Vector fields, which solvers integrate. Guidance turns a conditional velocity into a field."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from einops import rearrange
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, PyTree

from pguide_jax.config.solvers import is_in_interval
from pguide_jax.flow.gaussian import extrapolate_from_null

State = Float[Array, "n *shape"]
Time = Float[Array, ""]
Field = Callable[[State, Time], State]
# The condition is any tree of arrays with a leading batch axis.
Velocity = Callable[[State, Float[Array, " n"], PyTree], State]
# log p_t(y | x) of each example's class.
LogPosterior = Callable[[State, Time], Float[Array, " n"]]


def create_conditional_field(velocity: Velocity, condition: PyTree) -> Field:
    """Return the field (x, t) ↦ `velocity`(x, t, `condition`), which costs one network pass."""
    return lambda x, t: velocity(x, jnp.full(len(x), t), condition).astype(x.dtype)


def create_cfg_velocity(
    velocity: Velocity,
    null: PyTree,
    w: Float[ArrayLike, "*n"],
    *,
    project: bool = False,
    channel_count: int = 0,
) -> Velocity:
    """Apply classifier-free guidance, v_∅ + w·(v_y − v_∅) (Eq. 3), to `velocity`.

    Args:
        velocity: The conditional velocity. Both passes run in one call, on 2n examples.
        null: The null condition of n examples, with the same tree structure as a condition.
        w: The guidance scale, scalar or (n,).
        project: Whether to replace v_∅ with the projection of v_y onto it, which is the optimized
            scale of CFG-Zero* (Fan et al. 2025).
        channel_count: If positive, only this many leading channels are guided. The rest are v_y.

    Returns:
        The guided velocity, which is called as (x, t, condition).
    """

    def compute_guided_velocity(x: State, t: Float[Array, " n"], condition: PyTree) -> State:
        paired_inputs = jax.tree.map(_interleave_examples, (x, t, condition), (x, t, null))
        paired_velocities = velocity(*paired_inputs).astype(x.dtype)
        v_y, v_null = rearrange(paired_velocities, "(n two) ... -> two n ...", two=2)
        if project:
            v_null *= _compute_inner_products(v_y, v_null) / (
                _compute_inner_products(v_null, v_null) + 1e-8
            )
        guided = extrapolate_from_null(v_y, v_null, expand_examples(w, x))
        if channel_count:
            return jnp.where(jnp.arange(x.shape[-1]) < channel_count, guided, v_y)
        return guided

    return compute_guided_velocity


def create_cfg_field(
    velocity: Velocity, condition: PyTree, null: PyTree, w: ArrayLike, **options: Any
) -> Field:
    """Return `create_cfg_velocity(velocity, null, w, **options)` bound to `condition`."""
    return create_conditional_field(create_cfg_velocity(velocity, null, w, **options), condition)


def create_autoguidance_field(main: Field, guide: Field, w: Float[ArrayLike, "*n"]) -> Field:
    """Return guide + w·(main − guide) (Karras et al. 2024), for `w` scalar or (n,).

    `guide` is the field of a weaker network for the same condition, whose errors are similar to
    those of `main` but larger.
    """
    return lambda x, t: extrapolate_from_null(main(x, t), guide(x, t), expand_examples(w, x))


def create_interval_field(inside: Field, outside: Field, interval: Float[Array, " 2"]) -> Field:
    """Return a field that is `inside` where `is_in_interval(t, interval)`, else `outside`.

    Only the selected field is evaluated. With one t for each example, that is `inside` if any t is
    in the interval.
    """
    return lambda x, t: jax.lax.cond(jnp.any(is_in_interval(t, interval)), inside, outside, x, t)


def create_classifier_field(
    base: Field, log_posterior: LogPosterior, w: ArrayLike, mean_shift: State
) -> Field:
    """Apply classifier guidance for the standard prior: base + w·b_t·∇log p_t(y | x).

    Args:
        base: The field to guide.
        log_posterior: log p_t(y | x) of each example, (n,).
        w: The weight of the guidance term, scalar or (n,).
        mean_shift: E[x₁ | y] − E[x₁], (n, *shape). It is the limit of b_t·∇log p_t(y | x) at
            t = 0, where b_t = (1 − t)/t diverges.

    Returns:
        The guided field, whose t is scalar or (n,).
    """

    def compute_field(x: State, t: Time) -> State:
        gradient = jax.grad(lambda x: log_posterior(x, t).sum())(x)
        times = expand_examples(t, x)
        b = (1 - times) / jnp.where(times > 0, times, 1)
        return base(x, t) + expand_examples(w, x) * jnp.where(times > 0, b * gradient, mean_shift)

    return compute_field


def create_inpainting_field(
    field: Callable[..., State], x_1: State, masks: Bool[Array, "n *shape"]
) -> Callable[..., State]:
    """Return `field` where `masks` is true, and elsewhere the straight path's (x₁ − x)/(1 − t).

    The known elements of `x_1` then have the noise level of time t whenever `field` reads them.
    `field` may also be a flow map (x, t, r), since a straight path's mean velocity is its velocity.
    """

    def compute_field(x: State, t: Time, *end_time: Time) -> State:
        remaining_time = expand_examples(jnp.where(t < 1, 1 - t, 1), x)
        return jnp.where(masks, field(x, t, *end_time), (x_1 - x) / remaining_time)

    return compute_field


def expand_examples(values: Float[ArrayLike, "*n"], x: State) -> Float[Array, "n *ones"]:
    """Reshape `values`, a scalar or one for each example, to broadcast against `x` (n, *shape)."""
    return jnp.reshape(values, (-1, *[1] * (x.ndim - 1)))


def _compute_inner_products(a: State, b: State) -> Float[Array, "n *ones"]:
    return jnp.sum(a * b, axis=tuple(range(1, a.ndim)), keepdims=True)


def _interleave_examples(a: Array, b: Array) -> Array:
    # Unlike concatenation, this keeps both passes of an example on the same device.
    return rearrange([a, b], "two n ... -> (n two) ...")
