"""ODE and SDE solvers on a time grid, which may be non-uniform.

Each is called as (field, x, times) with states `x` (n, *shape) and `times` (steps + 1,), and
returns a `Solution`. `config.solvers` declares their costs.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from pguide_jax.config.solvers import SolverName
from pguide_jax.flow.fields import Field, State, Time
from pguide_jax.flow.gaussian import Gaussian
from pguide_jax.flow.path import compute_score

Times = Float[Array, " steps+1"]
# The final state, and the state after each step. XLA eliminates the second if it is unused.
Solution = tuple[State, Float[Array, "steps n *shape"]]
Solver = Callable[[Field, State, Times], Solution]


def one_step_solver(rule: Callable[[Field, State, Time, Time], State]) -> Solver:
    """Create a solver from a single-step update.

    Args:
        rule: A function (field, x, t, t_next) that returns the states at `t_next`, shaped like `x`.

    Returns:
        A solver (field, x, times) that applies `rule` to each interval of `times`. It returns the
        final states, (n, *shape), and the states after each step, (steps, n, *shape).
    """

    @functools.wraps(rule)
    def integrate_field(field: Field, x: State, times: Times) -> Solution:
        def take_step(x: State, interval: tuple[Time, Time]) -> tuple[State, State]:
            x = rule(field, x, *interval)
            return x, x

        return jax.lax.scan(take_step, x, (times[:-1], times[1:]))

    return integrate_field


@one_step_solver
def solve_euler(field: Field, x: State, t: Time, t_next: Time) -> State:
    """Integrate with Euler's first-order method, x ← x + h·v."""
    return x + (t_next - t) * field(x, t)


@one_step_solver
def solve_heun(field: Field, x: State, t: Time, t_next: Time) -> State:
    """Integrate with Heun's second-order method, which averages the slopes at both ends of a step.

    As in EDM, the step that ends at t = 1 is an Euler step. The field at t = 1 has no information
    about the noise, so averaging with it would leave half of that step's noise in the sample.
    """
    h, v = t_next - t, field(x, t)
    v_next = jax.lax.cond(t_next < 1, lambda: field(x + h * v, t_next), lambda: v)
    return x + h * (v + v_next) / 2


def solve_adams_bashforth(field: Field, x: State, times: Times) -> Solution:
    """Integrate with the second-order Adams–Bashforth method. The first step is an Euler step.

    x ← x + h·(v + r·(v − v_previous)), where r = h / (2·h_previous).
    """

    def take_step(
        carry: tuple[State, State], grid: tuple[Time, Time, Time]
    ) -> tuple[tuple[State, State], State]:
        (x, v_previous), (t, h, r) = carry, grid
        v = field(x, t)
        x += h * (v + r * (v - v_previous))
        return (x, v), x

    h = jnp.diff(times)
    r = jnp.pad(h[1:] / (2 * h[:-1]), (1, 0))
    (x, _), states = jax.lax.scan(take_step, (x, jnp.zeros_like(x)), (times[:-1], h, r))
    return x, states


def create_euler_maruyama_solver(
    source: Gaussian, level: ArrayLike, noise: Callable[[Int[Array, ""]], State]
) -> Solver:
    """Create a solver of dx = [v + ½·g²·σ² ⊙ ∇log p_t] dt + g·σ ⊙ dW, with g = level·(1 − t).

    This g cancels the score's pole at t = 1, and replaces the noise in x at a constant rate. It is
    evaluated at the end of each step, so that the last step adds no noise.

    Args:
        source: The start distribution (μ, σ) of the field's paths.
        level: The scalar noise level.
        noise: A function from the step index to standard normal noise, (n, *shape).

    Returns:
        The solver.
    """

    def integrate_field(field: Field, x: State, times: Times) -> Solution:
        def take_step(x: State, grid: tuple[Array, Time, Time]) -> tuple[State, State]:
            i, t, t_next = grid
            h, v, diffusion = t_next - t, field(x, t), level * (1 - t_next) * source.std
            drift = v + diffusion**2 / 2 * compute_score(v, x, t, source)
            x += h * drift + diffusion * jnp.sqrt(h) * noise(i)
            return x, x

        return jax.lax.scan(take_step, x, (jnp.arange(len(times) - 1), times[:-1], times[1:]))

    return integrate_field


# The solvers that integrate a velocity. `flow_map.solve_flow_map` takes a mean velocity.
SOLVERS: dict[SolverName, Solver] = {
    "euler": solve_euler,
    "ab2": solve_adams_bashforth,
    "heun": solve_heun,
}
