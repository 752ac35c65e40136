"""The grid of sampling settings that a sweep evaluates."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from pguide_jax.config.methods import (
    METHODS,
    MethodName,
    find_incompatibility,
    get_method_for_scale,
)
from pguide_jax.config.sampling import SCALES, SampleSettings, SolverSettings
from pguide_jax.config.solvers import SolverName
from pguide_jax.config.sweeps import DEFAULT_FLOW_MAP_STEPS, DEFAULT_SWEEP_METHODS, GridSettings
from pguide_jax.errors import PGuideError
from pguide_jax.io.console import logger
from pguide_jax.sampling.options import UNGUIDED, SamplingOptions
from pguide_jax.storage.model_spec import ModelSpec

STORED_DEFAULTS = "defaults"  # the `method` of a point that has a model's stored settings
SHARED_OPTIONS = ("shift", "cfg_interval")
MAX_POINTS = 10_000


def get_scale_names(method: str) -> tuple[str, ...]:
    """Return the names of the scales of `method`, a key of `METHODS` or `STORED_DEFAULTS`."""
    return SCALES if method == STORED_DEFAULTS else METHODS[method].scale_names


def get_solver_defaults(spec: ModelSpec, uses_flow_map: bool) -> SolverSettings:
    """Return a model's stored solver settings, for its flow map or else for its velocity."""
    if spec.sampling.solver == "flow_map" and not uses_flow_map:
        return spec.velocity_solver or SolverSettings()
    return spec.sampling


def fit_steps(spec: ModelSpec, arguments: Mapping[str, Any], passes: int) -> SampleSettings | None:
    """Return valid settings that take at most `passes`, or None if there are none.

    Args:
        spec: The spec of the model.
        arguments: Fields of `SampleSettings`. The result has the largest valid step count, up to
            `steps` if that is among them.
        passes: The maximum number of network passes per image.
    """
    for steps in range(min(passes, arguments.get("steps", passes)), 0, -1):
        settings = SampleSettings.parse_values({**arguments, "steps": steps}, "sampling option")
        if settings.passes <= passes:
            with contextlib.suppress(PGuideError):
                settings.check_compatibility(spec.capabilities)
                return settings
    return None


class Point(NamedTuple):
    """One row of a sweep.

    Attributes:
        model: The name of the model.
        method: A key of `METHODS`, or `STORED_DEFAULTS`.
        arguments: The keyword arguments of `Model.sample`.
        pass_budget: The number of passes that its step count was fitted to, if any.
    """

    model: str
    method: str
    arguments: dict[str, Any]
    pass_budget: int | None = None

    @property
    def scale_name(self) -> str:
        """The name of the scale that varies along this point's curve."""
        return (get_scale_names(self.method) or SCALES[:1])[-1]

    @property
    def scale(self) -> float:
        """The value of the scale that varies along this point's curve."""
        return self.arguments[self.scale_name]

    @property
    def cost(self) -> int:
        """The `pass_budget`, or the step count if there is none."""
        return self.pass_budget or self.arguments["steps"]

    @property
    def family_key(self) -> tuple[Any, ...]:
        """The model, method, solver and cost: everything but the scales and the seed."""
        return self.model, self.method, self.arguments["solver"], self.cost

    @property
    def curve_key(self) -> tuple[Any, ...]:
        """A key that is equal for points that differ only in `scale_name` and in their seed."""
        outer_scales = (self.arguments[name] for name in get_scale_names(self.method)[:-1])
        return *self.family_key, *outer_scales

    def __str__(self) -> str:
        seed = self.arguments["seed"]
        return f"{self.method} on {self.model}, {self.format_settings()} seed={seed}"

    def format_settings(self) -> str:
        """Return `name=value` for the scales, solver, steps and non-default shared options."""
        defaults = SampleSettings()
        changed_names = [
            name for name in SHARED_OPTIONS if self.arguments[name] != getattr(defaults, name)
        ]
        names = *get_scale_names(self.method), "solver", "steps", *changed_names
        return " ".join(f"{name}={self.arguments[name]}" for name in names)

    def format_cost(self) -> str:
        """Return `cost` with its unit, such as "4 steps" or "1 pass"."""
        singular, plural = ("pass", "passes") if self.pass_budget else ("step", "steps")
        return f"{self.cost} {singular if self.cost == 1 else plural}"

    def with_seed(self, seed: int) -> Point:
        """Return a copy of this point that samples with `seed`."""
        return self._replace(arguments=self.arguments | {"seed": seed})


class Grid(GridSettings):
    """The options of `sweep`, and their expansion into points."""

    def create_points(self, specs: Mapping[str, ModelSpec]) -> list[Point]:
        """Return the validated points of each method on each model that supports it.

        Args:
            specs: The spec of each model, by name. The first supplies the default solver, step
                count and shift of every point that does not use a flow map.
        """
        if self.steps and self.passes:
            raise PGuideError("steps and passes both set the step counts. Remove one of them.")
        defaults = get_solver_defaults(next(iter(specs.values())), uses_flow_map=False)
        pairs = self._pair_models_with_methods(specs, defaults)
        self._check_options_are_used([method for _, method in pairs])
        if self.seed + self.repeats >= 2**32:
            raise PGuideError(
                f"seed={self.seed} plus repeats={self.repeats} exceeds 2³² − 1. Lower --seed."
            )

        all_points = itertools.chain.from_iterable(
            self._iterate_points(name, specs[name], method, defaults) for name, method in pairs
        )
        points = list(itertools.islice(all_points, MAX_POINTS + 1))
        if len(points) > MAX_POINTS:
            raise PGuideError(
                f"The grid has over {MAX_POINTS:,} settings. List fewer scales, steps or solvers."
            )
        if not points:
            raise PGuideError(f"No method fits in passes={max(self.passes or ())}. Raise --passes.")
        uses_flow_map = any(point.arguments["solver"] == "flow_map" for point in points)
        if "flow_map" in (self.solver or ()) and not uses_flow_map:
            name, method = pairs[0]
            reason = self._find_solver_errors(specs[name], method, defaults)["flow_map"]
            raise PGuideError(f"Cannot sweep the solver flow_map: {reason}")
        return points

    def _check_options_are_used(self, method_names: list[MethodName]) -> None:
        """Reject a scale or a method's option that is set, but that no method takes."""
        options = {name: {*row.scale_names, *row.free_options} for name, row in METHODS.items()}
        used_names = {option for name in method_names for option in options[name]}
        unused_names = (self.model_fields_set & set().union(*options.values())) - used_names
        if unused_names:
            raise PGuideError(
                f"None of the methods takes {min(unused_names)}. Add one that does to --methods."
            )

    def _get_free_option(self, name: str, spec: ModelSpec) -> Any:
        """Return the grid's value of an option, or the model's if the grid has none."""
        value = getattr(self, name)
        return getattr(spec.sampling, name) if value is None else value

    def _find_solver_errors(
        self, spec: ModelSpec, method: MethodName, defaults: SolverSettings
    ) -> dict[SolverName, str | None]:
        """Map each solver of the grid to its `find_incompatibility` for this model and method."""
        default_solver: SolverName = "flow_map" if spec.is_flow_map else defaults.solver
        if self.sde_noise:
            default_solver = "euler"
        base = self._get_free_option("classifier_base", spec)
        return {
            solver: find_incompatibility(
                method, spec.capabilities, solver=solver, classifier_base=base
            )
            for solver in self.solver or (default_solver,)
        }

    def _pair_models_with_methods(
        self, specs: Mapping[str, ModelSpec], defaults: SolverSettings
    ) -> list[tuple[str, MethodName]]:
        """Return the (model name, method name) pairs to evaluate."""
        requested_methods = self.methods or [
            get_method_for_scale(scale) for scale in SCALES if scale in self.model_fields_set
        ]
        methods = list(dict.fromkeys(requested_methods or DEFAULT_SWEEP_METHODS))
        pairs, reasons = [], {}
        for (name, spec), method in itertools.product(specs.items(), methods):
            solver_reasons = list(self._find_solver_errors(spec, method, defaults).values())
            if None in solver_reasons:
                pairs.append((name, method))
            else:
                reasons[name, method] = solver_reasons[0]
        for name in specs:
            if any((name, method) not in reasons for method in methods):
                continue
            unguided_reasons = self._find_solver_errors(specs[name], "unguided", defaults).values()
            if requested_methods or None not in unguided_reasons:
                raise PGuideError(f"No method applies to {name}: {reasons[name, methods[0]]}")
            pairs.append((name, "unguided"))
        for method in requested_methods:
            if all((name, method) in reasons for name in specs):
                raise PGuideError(f"Cannot sweep {method}: {reasons[next(iter(specs)), method]}")

        # CFG on a flow map's velocity would repeat the rows of its teacher.
        teacher_methods = {
            method
            for name, method in pairs
            if METHODS[method].is_dual_pass and not specs[name].is_flow_map
        }
        pairs = [
            (name, method)
            for name, method in pairs
            if not (
                method in teacher_methods
                and specs[name].is_flow_map
                and (name, "distilled") in pairs
            )
        ]
        # The fair baseline is CFG on the standard prior, so other models get it only on request.
        baseline_names = {
            name
            for name, method in pairs
            if method == "cfg" and specs[name].prior_kind == "standard"
        }
        if baseline_names and not self.methods and "pguide" in methods:
            return [
                (name, method)
                for name, method in pairs
                if method != "cfg" or name in baseline_names
            ]
        return pairs

    def _iterate_points(
        self, model_name: str, spec: ModelSpec, method_name: MethodName, defaults: SolverSettings
    ) -> Iterator[Point]:
        for solver, reason in self._find_solver_errors(spec, method_name, defaults).items():
            if reason is not None:
                continue
            default_steps: tuple[int, ...] = (defaults.steps,)
            shift = defaults.shift
            if solver == "flow_map":
                default_steps, shift = DEFAULT_FLOW_MAP_STEPS, spec.sampling.shift
            options = {
                "solver": solver,
                "shift": shift if self.shift is None else self.shift,
                "time_grid": get_solver_defaults(spec, solver == "flow_map").time_grid,
            }
            for cost in dict.fromkeys(self.passes or self.steps or default_steps):
                family = self._iterate_scale_arguments(spec, method_name, options)
                if self.passes:
                    family = _fit_family(spec, itertools.islice(family, MAX_POINTS + 1), cost)
                    if not family:
                        logger.info(f"Skipping {method_name} with {solver} at passes={cost}.")
                for arguments in family:
                    arguments = {"steps": cost} | arguments | {"seed": self.seed}
                    # An invalid point fails before any sampling.
                    SamplingOptions.resolve_arguments(spec, arguments)
                    yield Point(model_name, method_name, arguments, cost if self.passes else None)

    def _iterate_scale_arguments(
        self, spec: ModelSpec, method_name: MethodName, solver_options: dict[str, Any]
    ) -> Iterable[dict[str, Any]]:
        """Yield the settings of each combination of a method's scales, without a step count."""
        method = METHODS[method_name]
        method_options = {name: self._get_free_option(name, spec) for name in method.free_options}
        method_options |= method.fixed_options
        # The model's stored guidance must not apply to the rows of another method.
        shared_options = UNGUIDED | solver_options
        shared_options["sde_noise"] = self.sde_noise
        shared_options["batch_size"] = self.batch_size or spec.sampling.batch_size
        axes = (dict.fromkeys(self._get_scale_values(name, spec)) for name in method.scale_names)
        for scales in itertools.product(*axes):
            arguments = shared_options | dict(zip(method.scale_names, scales, strict=True))
            # At a scale of 1 the methods are identical, so they share one cached evaluation.
            if set(scales) != {1} or not method.needs_scale:
                arguments |= method_options
            yield arguments

    def _get_scale_values(self, scale_name: str, spec: ModelSpec) -> tuple[float, ...]:
        if scale_name == "w_distill" and scale_name not in self.model_fields_set:
            return tuple(map(spec.clip_w_distill, self.w_distill))
        return getattr(self, scale_name)


def _fit_family(
    spec: ModelSpec, family: Iterable[dict[str, Any]], passes: int
) -> list[dict[str, Any]]:
    """Add to each setting the step count that fits `passes`. Return none unless all fit."""
    fitted_family = []
    for arguments in family:
        settings = fit_steps(spec, arguments, passes)
        if settings is None:
            # This raises an error if the cause is not the budget.
            SamplingOptions.resolve_arguments(spec, arguments | {"steps": SampleSettings().steps})
            return []
        fitted_family.append(arguments | {"steps": settings.steps})
    return fitted_family
