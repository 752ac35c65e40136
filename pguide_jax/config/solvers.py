"""The solvers' names, costs and time grid, importable without JAX. `flow/` implements them."""

from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Float

from pguide_jax.config.parameterization import NoiseSchedule

SolverName = Literal["euler", "ab2", "heun", "flow_map"]
TimeGrid = Literal["uniform", "linear_beta", "scaled_linear_beta", "cosine_beta"]

# The schedules of DDPM, of Stable Diffusion and of Nichol & Dhariwal 2021.
_GRID_SCHEDULES: dict[TimeGrid, NoiseSchedule] = {
    "linear_beta": NoiseSchedule(),
    "scaled_linear_beta": NoiseSchedule(kind="scaled_linear", beta_start=0.00085, beta_end=0.012),
    "cosine_beta": NoiseSchedule(kind="cosine"),
}


class SolverCost(NamedTuple):
    """Where a solver evaluates its field. Each evaluation is one pass, or two with CFG.

    Attributes:
        nodes: The position of each evaluation within a step, from 0 (start) to 1 (end), as in a
            Butcher tableau. No solver evaluates the field at t = 1.
    """

    nodes: tuple[float, ...]

    def compute_evaluation_times(
        self, times: Float[np.ndarray, " steps+1"]
    ) -> Float[np.ndarray, " evaluations"]:
        """Return the time of each field evaluation on the increasing grid `times`, unsorted."""
        stages = [(1 - node) * times[:-1] + node * times[1:] for node in self.nodes]
        evaluation_times = np.concatenate(stages)
        return evaluation_times[evaluation_times < 1]


SOLVER_COSTS: dict[SolverName, SolverCost] = {
    "euler": SolverCost(nodes=(0,)),
    "ab2": SolverCost(nodes=(0,)),
    "heun": SolverCost(nodes=(0, 1)),
    "flow_map": SolverCost(nodes=(0,)),
}


def create_time_grid(
    steps: int, shift: float = 1.0, grid: TimeGrid = "uniform"
) -> Float[np.ndarray, " steps+1"]:
    """Return t = u / (u + shift·(1 − u)) for `steps` + 1 evenly spaced u from 0 to 1.

    A `shift` above 1 takes smaller steps near t = 0. A `grid` other than "uniform" reads the result
    as a fraction of that diffusion schedule's timesteps, which is diffusers' "trailing" spacing.
    Such a grid starts at the schedule's noisiest timestep, slightly after t = 0.
    """
    u = np.arange(steps + 1) / steps
    fractions = u / (u + shift * (1 - u))
    if grid == "uniform":
        return fractions
    times = np.append(_GRID_SCHEDULES[grid].compute_times()[::-1], 1)
    return np.interp(fractions, np.linspace(0, 1, len(times)), times)


def compute_start_scale(grid: TimeGrid) -> float:
    """Return the factor from a sample of the prior to the state at the first time of `grid`.

    It makes that sample a diffusion model's first input, as in DDIM. It is 1 for "uniform".
    """
    t = create_time_grid(1, grid=grid)[0]
    return float(np.hypot(t, 1 - t))


def select_time_grid(schedule: NoiseSchedule) -> TimeGrid:
    """Return the grid whose steps are even in the timesteps of a schedule of the same kind."""
    return next(grid for grid, other in _GRID_SCHEDULES.items() if other.kind == schedule.kind)


def is_in_interval(t: Any, interval: Any) -> Any:
    """Return start ≤ `t` < end elementwise, for NumPy or JAX arrays and `interval` (start, end).

    A step therefore counts by its start time. An end of 1 includes t = 1.
    """
    start, end = interval
    return (start <= t) & ((t < end) | (end >= 1))
