"""Flow maps: the mean velocity u(x, t, r) of a flow from t to r, so x_r = x_t + (r − t)·u.

The objective is a discrete-time form of that of MeanFlow (Geng et al. 2025) and Align Your Flow
(Sabour et al. 2025). A finite step replaces their derivative du/dt, which amplifies the student's
error and needs forward-mode kernels.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from einops import reduce
from jaxtyping import Array, Float, PRNGKeyArray

from pguide_jax.flow.fields import Field, State, Time, expand_examples
from pguide_jax.flow.solvers import one_step_solver

BatchTimes = Float[Array, " n"]
# u(x, t, r), with a start time t and an end time r for each example.
MeanVelocity = Callable[[State, BatchTimes, BatchTimes], State]

_MAX_TEACHER_STEP = 0.125
_GRID_STEP_COUNTS = 1, 2, 4
_KIND_PROBABILITIES = 0.2, 0.25, 0.3, 0.15, 0.1  # of each grid, of a uniform r, and of r = t
_PRIOR_PROBABILITY = 0.15  # of t = 0, for the last two kinds
_ENDPOINT_PROBABILITY = 0.15
_LOSS_EPSILON = 1e-3


def advance_state(mean_velocity: MeanVelocity, x: State, t: BatchTimes, r: BatchTimes) -> State:
    """Return x_r = x + (r − t)·u(x, t, r), for states `x` (n, *shape) and times (n,)."""
    return x + _scale_examples(r - t, mean_velocity(x, t, r).astype(x.dtype))


@one_step_solver
def solve_flow_map(mean_velocity: Callable[..., State], x: State, t: Time, t_next: Time) -> State:
    """Apply `advance_state` on each interval of a time grid. The field is a `MeanVelocity`."""
    return advance_state(mean_velocity, x, jnp.full(len(x), t), jnp.full(len(x), t_next))


def compute_target(
    mean_velocity: MeanVelocity,
    field: Field,
    x: State,
    t: BatchTimes,
    r: BatchTimes,
    max_step: float = _MAX_TEACHER_STEP,
    *,
    uses_euler_midpoint: bool = False,
) -> State:
    """Return the regression target of u(x, t, r): one step of `field`, and then u up to r.

    With h = min(r − t, `max_step`), and v the field at the midpoint x + h/2·u(x, t, t + h/2):

        target = (h·v + (r − t − h)·u(x + h·v, t + h, r)) / (r − t)

    The fixed point is the flow map of `field`, up to the midpoint rule's error of O(h²). At r = t
    the target is the field itself.

    Args:
        mean_velocity: u(x, t, r). No gradient passes through the target.
        field: v(x, t), with a time for each example.
        x: States at time `t`, (n, *shape).
        t: Start times, (n,).
        r: End times, (n,).
        max_step: The bound on h.
        uses_euler_midpoint: Whether `field`, in place of u, gives the step to the midpoint.

    Returns:
        The target, (n, *shape).
    """
    h = jnp.minimum(r - t, max_step)
    slope = field(x, t) if uses_euler_midpoint else mean_velocity(x, t, t + h / 2)
    velocity = field(x + _scale_examples(h / 2, slope.astype(x.dtype)), t + h / 2)
    remaining_velocity = mean_velocity(x + _scale_examples(h, velocity), t + h, r)
    remaining_fraction = (r - t - h) / jnp.maximum(r - t, max_step)
    return jax.lax.stop_gradient(
        velocity + _scale_examples(remaining_fraction, remaining_velocity - velocity)
    )


def compute_adaptive_loss(residual: State) -> Float[Array, ""]:
    """Return the mean of e / stop_gradient(√(e + 0.001)) over the examples of `residual`.

    e is an example's mean squared residual. The weight bounds the gradient of an example with
    a large error.
    """
    errors = reduce(jnp.square(residual), "n ... -> n", "mean")
    return jnp.mean(errors * jax.lax.stop_gradient(jax.lax.rsqrt(errors + _LOSS_EPSILON)))


def sample_intervals(key: PRNGKeyArray, count: int) -> tuple[BatchTimes, BatchTimes]:
    """Sample training times t ≤ r, each (count,).

    For three quarters, t is a multiple of the teacher's step, and r ends a step of the even grid of
    1, 2 or 4 steps. For the rest, t is uniform or 0, and r is uniform above t, for any other grid,
    or equal to t, where u is the velocity.
    """
    kind_key, time_key = jax.random.split(key)
    start, end = jax.random.uniform(time_key, (2, count))
    grid_t = jnp.floor(start / _MAX_TEACHER_STEP) * _MAX_TEACHER_STEP
    t = jnp.maximum(start - _PRIOR_PROBABILITY, 0) / (1 - _PRIOR_PROBABILITY)
    candidates = [(grid_t, (jnp.floor(steps * start) + 1) / steps) for steps in _GRID_STEP_COUNTS]
    candidates += [(t, t + end * (1 - t)), (t, t)]
    kinds = jax.random.choice(kind_key, len(candidates), (count,), p=jnp.array(_KIND_PROBABILITIES))
    t, r = jnp.array(candidates)[kinds, :, jnp.arange(count)].T
    return t, r


def sample_scales(
    key: PRNGKeyArray, count: int, min_scale: float, max_scale: float
) -> Float[Array, " n"]:
    """Sample `count` guidance scales: 15% at each bound, and the rest log-uniform between them.

    Without the point masses, a regression on the scale is biased toward the middle of the range
    at its bounds.
    """
    uniform = jax.random.uniform(key, (count,))
    fraction = jnp.clip((uniform - _ENDPOINT_PROBABILITY) / (1 - 2 * _ENDPOINT_PROBABILITY), 0, 1)
    return min_scale * (max_scale / min_scale) ** fraction


def _scale_examples(factors: Float[Array, " n"], x: State) -> State:
    return expand_examples(factors, x) * x
