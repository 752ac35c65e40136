"""The validated options of one sampling call, and their conversion for the compiled sampler."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Annotated, Any, Self

import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Float, PyTree
from pydantic import BeforeValidator, Field, StrictBool, StrictInt

from pguide_jax.config.methods import get_required_scales
from pguide_jax.config.sampling import SCALES, SampleSettings, SolverSettings
from pguide_jax.config.schema import format_suggestion
from pguide_jax.config.solvers import compute_start_scale
from pguide_jax.config.training import DEFAULT_SEED, Seed
from pguide_jax.errors import PGuideError, wrap_errors
from pguide_jax.flow.flow_map import solve_flow_map
from pguide_jax.flow.solvers import SOLVERS
from pguide_jax.sampling.guidance import GuidanceConfig, GuidanceScales, Networks
from pguide_jax.sampling.sampler import SamplerInputs, StaticSamplerConfig
from pguide_jax.storage.model_spec import ModelSpec

_SOLVER_HINT = "pguide_jax.one_step_solver builds a solver from a single step."
_CPU_LAYER_VALUES = 2**21  # 8 MB; four times as many values were 25% slower
# Arguments that turn off a model's stored guidance, and keep its solver settings.
UNGUIDED = SampleSettings().model_dump(
    exclude={"steps", "solver", "shift", "time_grid", "batch_size", "zero_steps"}
)


def _convert_numpy_scalar(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else value


class SamplingOptions(SampleSettings):
    """The options of one sampling call. Create them with `resolve_arguments`.

    Attributes:
        seed: The seed of the noise.
        decode: Whether to return images, or else the final states in model space.
        trajectory: The number of states to keep, True for all of them, or False for none.
        wrap_field: A function (field, context) that returns the field to integrate.
        custom_solver: The function that was passed as `solver`, if any.
        explicit_names: The names of the options that the caller set.
        start_time: The time at which an edit starts. The time grid is scaled to [start_time, 1].
    """

    seed: Seed = DEFAULT_SEED
    decode: bool = True
    trajectory: Annotated[StrictBool | StrictInt, BeforeValidator(_convert_numpy_scalar)] = False
    wrap_field: Callable[..., Any] | None = None
    custom_solver: Callable[..., Any] | None = Field(default=None, exclude=True)
    explicit_names: frozenset[str] = Field(default=frozenset(), exclude=True)
    start_time: float = Field(default=0.0, exclude=True)

    @classmethod
    def resolve_arguments(cls, spec: ModelSpec, arguments: dict[str, Any]) -> Self:
        """Return the validated options for a model of `spec`.

        Args:
            spec: The model's spec, which has its defaults and capabilities.
            arguments: Keyword arguments of `Model.run`. None stands for the model's default.
        """
        overrides = {name: value for name, value in arguments.items() if value is not None}
        known_names = [name for name, field in cls.model_fields.items() if not field.exclude]
        if unknown_names := overrides.keys() - known_names:
            name = min(unknown_names)
            raise PGuideError(
                f"There is no sampling option {name!r}. {format_suggestion(name, known_names)}"
            )
        explicit_names = frozenset(overrides)
        # An explicit option overrides a stored default that it conflicts with.
        if overrides.get("solver", "euler") != "euler":
            overrides.setdefault("sde_noise", 0)
        if overrides.get("sde_noise"):
            overrides.setdefault("solver", "euler")
        if overrides.get("mean_only") or overrides.get("distribution_level"):
            overrides = {"mean_only": False, "distribution_level": False} | overrides
        if overrides.get("w_auto", 1) != 1:
            overrides = {"w_cfg": 1, "w_classifier": 1} | overrides
        elif any(overrides.get(name, 1) != 1 for name in ("w_cfg", "w_classifier")):
            overrides.setdefault("w_auto", 1)
        if callable(overrides.get("solver")):
            overrides["custom_solver"] = overrides.pop("solver")

        values = spec.sampling.model_dump() | overrides | {"explicit_names": explicit_names}
        options = cls.parse_values(values, "sampling option")
        if spec.sampling.solver == "flow_map" and options._needs_velocity():
            solver = spec.velocity_solver or SolverSettings()
            options = options.model_copy(update=solver.model_dump(exclude=set(overrides)))
        options.check_compatibility(spec.capabilities)
        if options.cfg_channels > spec.shape[-1]:
            raise PGuideError(
                f"cfg_channels={options.cfg_channels} exceeds this model's {spec.shape[-1]} "
                "channels. Reduce it, or set it to 0 to guide all of them."
            )
        options._check_overrides(overrides)
        return options

    def _needs_velocity(self) -> bool:
        if self.solver != "flow_map" or self.custom_solver:
            return True
        is_modified = bool(self.velocity_option_names or self.wrap_field)
        return is_modified and "solver" not in self.explicit_names

    def _check_overrides(self, overrides: dict[str, Any]) -> None:
        defaults = SampleSettings()
        for name, scale in (get_required_scales() | {"cfg_channels": "w_cfg"}).items():
            # An explicit scale of 1 is valid, because sweeps include it.
            is_inactive = scale not in overrides and getattr(self, scale) == 1
            if is_inactive and name in overrides and getattr(self, name) != getattr(defaults, name):
                raise PGuideError(
                    f"{name}={getattr(self, name)} has no effect without {scale}. Set {scale} too."
                )
        if overrides.get("zero_steps") and not self.cfg_zero_star:
            raise PGuideError(
                f"zero_steps={self.zero_steps} has no effect without cfg_zero_star. Set that too."
            )
        if self.wrap_field and self.solver == "flow_map":
            raise PGuideError(
                "wrap_field modifies the velocity, which solver='flow_map' does not evaluate. "
                "Set solver to 'euler', 'ab2' or 'heun', with more steps."
            )
        if self.custom_solver and self.sde_noise:
            raise PGuideError(
                f"sde_noise={self.sde_noise:g} requires the SDE's own solver. "
                "With a custom solver, set sde_noise to 0."
            )
        if self.custom_solver:
            with wrap_errors("Cannot call solver(field, x, times)", _SOLVER_HINT):
                inspect.signature(self.custom_solver, follow_wrapped=False).bind(*range(3))
        if not isinstance(self.trajectory, bool) and self.trajectory < 2:
            raise PGuideError(
                f"trajectory is {self.trajectory}. Pass 2 or more frames, or True for all."
            )

    @property
    def times(self) -> Float[np.ndarray, " times"]:
        """The solver's time grid, scaled to start at `start_time`."""
        if not self.start_time:
            return super().times
        grid = super().times.astype(float)
        times = self.start_time + (1 - self.start_time) * (grid - grid[0]) / (1 - grid[0])
        return np.unique(times.astype(np.float32))  # Rounding can merge the times of a short path.

    def start_at(self, start_time: float) -> Self:
        """Return options that start at `start_time`. CFG-Zero* skips only steps near t = 0."""
        return self.model_copy(update={"start_time": min(start_time, 1 - 1e-6), "zero_steps": 0})

    @property
    def active_scale_names(self) -> list[str]:
        """The names of the guidance scales that differ from 1."""
        return [name for name in SCALES if getattr(self, name) != 1]

    @property
    def frame_indices(self) -> tuple[int, ...]:
        """The evenly spaced indices into `times` of a trajectory's frames, with both ends."""
        count = len(self.times)
        frame_count = count if self.trajectory is True else min(self.trajectory, count)
        return tuple(np.linspace(0, count - 1, frame_count).round().astype(int).tolist())

    def get_device_batch_size(self, spec: ModelSpec) -> int:
        """Return `batch_size`, reduced on a CPU until one layer's activations fit in its cache."""
        if jax.default_backend() != "cpu":
            return self.batch_size
        value_count = spec.architecture.count_layer_activations(spec.shape)
        if self.w_cfg != 1:
            value_count *= 2
        return min(self.batch_size, 2 ** max(int(math.log2(_CPU_LAYER_VALUES / value_count)), 0))

    def create_static_config(
        self, spec: ModelSpec, networks: Networks, count_passes: bool
    ) -> StaticSamplerConfig:
        """Return the compile-time part of these options. Guidance at a scale of 1 is omitted.

        Args:
            spec: The model's spec.
            networks: Its modules.
            count_passes: Whether the program counts its network passes.
        """
        return StaticSamplerConfig(
            guidance=GuidanceConfig.from_settings(self, spec, networks),
            min_std=spec.min_std,
            steering=self.steering,
            is_stochastic=self.sde_noise > 0,
            decode=self.decode and spec.generates_pixels,
            has_user_functions=bool(self.custom_solver or self.wrap_field),
            frame_indices=self.frame_indices,
            count_passes=count_passes,
            uses_mean_velocity=self.solver == "flow_map",
        )

    def reverse_time(self) -> Self:
        """Return options that guide the same steps in an inversion, where time decreases."""
        guided_steps = self.cfg_step_indices
        if len(guided_steps) in (0, len(self.times) - 1):
            return self
        start, end = self.times[guided_steps[[0, -1]] + 1]
        return self.model_copy(update={"cfg_interval": (start, np.nextafter(end, np.float32(2)))})

    def create_sampler_inputs(self, spec: ModelSpec, kernels: PyTree) -> SamplerInputs:
        """Return the run-time part of these options, with the `kernels` of `prepare_kernels`."""
        counts = np.asarray(spec.class_counts, np.float32)
        solver = solve_flow_map if self.solver == "flow_map" else SOLVERS[self.solver]
        return SamplerInputs(
            seed=np.uint32(self.seed),
            scales=GuidanceScales.from_settings(self),
            sde_noise=np.float32(self.sde_noise),
            times=self.times,
            start_time=np.float32(self.start_time),
            start_scale=np.float32(1 if self.start_time else compute_start_scale(self.time_grid)),
            class_frequencies=counts / counts.sum(),
            solver=_wrap_user_function(self.custom_solver)
            if self.custom_solver
            else Partial(solver),
            wrap_field=_wrap_user_function(self.wrap_field) if self.wrap_field else None,
            kernels=kernels,
        )


def _wrap_user_function(function: Callable[..., Any]) -> Partial:
    # A function may read variables that have changed since the last call, so a new wrapper forces
    # a new trace. A `Partial` passes its values as arguments, so it reuses its program.
    if isinstance(function, Partial):
        return function
    return Partial(functools.partial(function))
