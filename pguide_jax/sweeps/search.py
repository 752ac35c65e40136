"""The search for the best sampling settings within a budget of network passes."""

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from pguide_jax.config.methods import (
    METHODS,
    TunableMethodName,
    find_incompatibility,
    list_ranked_methods,
)
from pguide_jax.config.sampling import SCALES, SampleSettings
from pguide_jax.config.sweeps import SearchSettings
from pguide_jax.errors import PGuideError
from pguide_jax.sampling.options import UNGUIDED
from pguide_jax.storage.model_spec import ModelSpec
from pguide_jax.sweeps.grid import (
    STORED_DEFAULTS,
    Point,
    fit_steps,
    get_scale_names,
    get_solver_defaults,
)
from pguide_jax.sweeps.results import PointResult

MODEL_NAME = "the model"  # `Point.model` in a search, which has only one
_CFG_SCALES = (1.1, 1.25, 1.5, 1.75, 2.0, 2.5, 3.0, 4.0, 5.0, 7.0, 10.0)
_FLOW_MAP_STEPS = (1, 2, 3, 4, 6, 8, 12, 16)
_INITIAL_FLOW_MAP_STEPS = 4
_CANDIDATES: dict[str, Sequence[Any]] = {
    "w": (0.9, 1.0, 1.05, 1.1, 1.2, 1.35, 1.5, 1.75, 2.0, 2.5, 3.0),
    "w_cfg": _CFG_SCALES,
    "w_auto": _CFG_SCALES,
    "interval_start": (0.0, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5),
    "interval_end": (0.1, 0.2, 0.3, 0.4, 0.6, 0.8, 1.0),
    "solver": ("euler", "ab2", "heun"),
    "shift": (0.2, 0.3, 0.5, 0.7, 1.0, 1.4, 2.0, 3.0, 5.0),
}
_INITIAL_VALUES = {
    "w": 1.1,
    "w_cfg": 2,
    "w_auto": 1.5,
    "w_distill": 2,
    "interval_start": 0.1,
    "interval_end": 0.6,
    "solver": "ab2",
    "shift": 1,
}


class Cost(NamedTuple):
    """The rank of a trial. Lower is better, and the fields are compared in order.

    Attributes:
        accuracy_shortfall: How far the accuracy is below the minimum, or 0.
        distance: The ranking distance, which `Ranking` may have divided by the accuracy.
    """

    accuracy_shortfall: float
    distance: float


INFINITE_COST = Cost(math.inf, math.inf)


class Ranking(NamedTuple):
    """How trials are compared.

    Attributes:
        min_accuracy: A trial below it ranks after all that reach it.
        rewards_accuracy: Whether to divide each distance by the accuracy. A distance alone barely
            distinguishes scales whose accuracies are ten points apart.
    """

    min_accuracy: float
    rewards_accuracy: bool

    def compute_cost(self, result: PointResult) -> Cost:
        """Return the cost of `result`. Without an accuracy, only its distance counts."""
        accuracy = result.evaluation.scores.get("accuracy", 1)
        distance = result.distance
        if self.rewards_accuracy:
            distance = distance / accuracy if accuracy else math.inf
        return Cost(max(self.min_accuracy - accuracy, 0), distance)


class Search(SearchSettings):
    """The options of `tune`, and the search that they define."""

    def select_methods(self, spec: ModelSpec) -> list[TunableMethodName]:
        """Return the validated `methods`, or the default methods for a model.

        The default is the best-ranked single-pass method that the model supports and, unless the
        model is distilled, the dual-pass methods.
        """
        if self.methods:
            for name in self.methods:
                if reason := self._find_incompatibility(spec, name):
                    raise PGuideError(f"Cannot tune {name}: {reason}")
            return list(dict.fromkeys(self.methods))
        names = [
            name
            for name in list_ranked_methods()
            if METHODS[name].is_tunable and self._find_incompatibility(spec, name) is None
        ]
        single_pass_names = [name for name in names if not METHODS[name].is_dual_pass]
        if spec.is_distilled or spec.is_flow_map:
            return single_pass_names[:1]
        return single_pass_names[:1] + [name for name in names if METHODS[name].is_dual_pass]

    def search_method(
        self,
        spec: ModelSpec,
        method_name: TunableMethodName,
        measure_cost: Callable[[Point], Cost],
    ) -> None:
        """Minimize `measure_cost` over a method's settings by coordinate descent.

        It is called once for each distinct setting, and the caller records the results.
        """
        method = METHODS[method_name]
        has_interval = "cfg_interval" in method.free_options
        costs: dict[Hashable, Cost] = {}

        def compute_cost(coordinates: dict[str, Any]) -> Cost:
            values = {**UNGUIDED, **method.fixed_options, **coordinates}
            if has_interval:
                values["cfg_interval"] = values.pop("interval_start"), values.pop("interval_end")
            settings = self.fit_steps(spec, values)
            if settings is None:
                return INFINITE_COST
            key = _compute_equivalence_key(settings)
            if key not in costs:
                costs[key] = measure_cost(self.create_point(method_name, settings))
            return costs[key]

        candidates = _CANDIDATES | {"w_distill": _list_distilled_scales(spec)}
        initial_values = _INITIAL_VALUES | {"w_distill": spec.clip_w_distill(2)}
        interval_names = ("interval_start", "interval_end") if has_interval else ()
        names = [*method.scale_names, *interval_names, "solver", "shift"]
        if spec.is_flow_map and not method.is_dual_pass:
            # A flow map's errors accumulate over its steps, so fewer steps can be better.
            candidates["solver"], initial_values["solver"] = ("flow_map",), "flow_map"
            candidates["steps"] = sorted({min(steps, self.passes) for steps in _FLOW_MAP_STEPS})
            initial_values["steps"] = min(_INITIAL_FLOW_MAP_STEPS, self.passes)
            names.append("steps")
        run_coordinate_descent(
            {name: candidates[name] for name in names},
            {name: initial_values[name] for name in names},
            compute_cost,
        )

    def fit_steps(self, spec: ModelSpec, values: dict[str, Any]) -> SampleSettings | None:
        """Return `grid.fit_steps` for the search's budget, on the model's `time_grid`."""
        values = values | {
            "batch_size": self.batch_size or spec.sampling.batch_size,
            "time_grid": get_solver_defaults(spec, values["solver"] == "flow_map").time_grid,
        }
        return fit_steps(spec, values, self.passes)

    def create_point(self, method: str, settings: SampleSettings) -> Point:
        """Return the point that samples with `settings` and the seed of the search."""
        return Point(MODEL_NAME, method, settings.arguments | {"seed": self.seed})

    def _find_incompatibility(self, spec: ModelSpec, method_name: str) -> str | None:
        if METHODS[method_name].is_dual_pass and self.passes < 2:
            return f"one guided step takes two passes, but passes={self.passes}. Raise --passes."
        return find_incompatibility(
            method_name, spec.capabilities, classifier_base=spec.sampling.classifier_base
        )


def find_boundary_settings(point: Point, spec: ModelSpec) -> list[str]:
    """Return the names of the searched settings of `point` that equal a limit of their range."""
    if point.method == STORED_DEFAULTS:
        return []
    limits: dict[str, Collection[Any]] = {
        name: (values[0], values[-1]) for name, values in _CANDIDATES.items()
    }
    # No model takes a w_distill below 1, and one step is the same for every shift.
    has_scale_range = spec.min_w_distill < spec.max_w_distill
    limits["w_distill"] = {spec.min_w_distill, spec.max_w_distill} - {1} if has_scale_range else ()
    if point.arguments["steps"] == 1:
        limits["shift"] = ()
    names = (*get_scale_names(point.method), "shift")
    return [name for name in names if point.arguments[name] in limits[name]]


def run_coordinate_descent(
    candidates: Mapping[str, Sequence[Any]],
    initial_values: dict[str, Any],
    compute_cost: Callable[[dict[str, Any]], Any],
) -> dict[str, Any]:
    """Return a local minimum of `compute_cost`, found one coordinate at a time.

    Each coordinate moves in both directions until the cost increases, and the rounds repeat until
    none improves. Strings have no order, so all candidates of such a coordinate are tried.

    Args:
        candidates: The values of each coordinate, in order.
        initial_values: One of the candidates for each coordinate.
        compute_cost: Returns a comparable value. It may be called again with the same coordinates.
    """
    best, min_cost, has_improved = initial_values, compute_cost(initial_values), True
    while has_improved:
        has_improved = False
        for name, values in candidates.items():
            index, is_ordered = values.index(best[name]), not isinstance(best[name], str)
            for direction in (values[:index][::-1], values[index + 1 :]):
                for value in direction:
                    cost = compute_cost(best | {name: value})
                    if is_ordered and cost > min_cost:
                        break
                    if cost < min_cost:
                        best, min_cost, has_improved = best | {name: value}, cost, True
                if is_ordered and best[name] != values[index]:
                    break
    return best


def _list_distilled_scales(spec: ModelSpec) -> list[float]:
    return sorted({spec.clip_w_distill(scale) for scale in (1, *_CFG_SCALES, math.inf)})


def _compute_equivalence_key(settings: SampleSettings) -> Hashable:
    """Return a key that is equal for settings of one method that give the same samples."""
    # Many intervals contain the same steps, and one step is the same for every velocity solver.
    solver = settings.solver if settings.steps > 1 or settings.solver == "flow_map" else ""
    scales = tuple(getattr(settings, name) for name in SCALES)
    return (
        scales,
        solver,
        settings.times.tobytes(),
        settings.cfg_step_indices.tobytes(),
        settings.passes,
    )
