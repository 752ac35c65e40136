"""The `tune` command: find a model's best sampling defaults within a budget of network passes."""

import os
from typing import Any

from pguide_jax.config.evaluation import DEFAULT_RANKING_METRICS, TUNE_SAMPLE_COUNT
from pguide_jax.config.sampling import SampleSettings
from pguide_jax.errors import PGuideError
from pguide_jax.evaluation.results import format_metric
from pguide_jax.evaluation.selection import select_metrics
from pguide_jax.io.atomic import write_text_atomically
from pguide_jax.io.console import format_metric_warnings, logger
from pguide_jax.sampling.model import Model, resolve_model
from pguide_jax.sampling.outputs import write_image_atomically
from pguide_jax.storage.loading import read_provenance
from pguide_jax.storage.model_spec import ModelSpec
from pguide_jax.sweeps.cache import SweepCache
from pguide_jax.sweeps.grid import STORED_DEFAULTS, Point
from pguide_jax.sweeps.results import PointResult, Sweep
from pguide_jax.sweeps.search import (
    INFINITE_COST,
    MODEL_NAME,
    Cost,
    Ranking,
    Search,
    find_boundary_settings,
)
from pguide_jax.workflows.jobs import finish_job, lock_job, open_job_workdir
from pguide_jax.workflows.prepare_evaluation import (
    DataName,
    EvaluatorBuilder,
    check_ranking_metric,
    pop_evaluation_settings,
)

_CANDIDATE_COUNT = 3
_ACCURACY_TOLERANCE = 0.01


def tune(
    model: Model | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    data: DataName = None,
    **options: Any,
) -> Model:
    """Export a copy of `model` with measured sampling defaults. A second call resumes.

    Args:
        model: A model or its directory.
        out: A new or empty output directory.
        data: The real, labelled images. The default is the model's training data.
        **options: `passes`, the maximum number of network passes for an image; `min_accuracy`,
            `methods`, `seed` and `batch_size`; and the options of `evaluate` that select its
            metrics.

    Returns:
        The model with its new defaults.
    """
    evaluation_settings = pop_evaluation_settings(options)
    evaluation_settings = evaluation_settings.model_copy(
        update={"num": evaluation_settings.num or TUNE_SAMPLE_COUNT}
    )
    check_ranking_metric(evaluation_settings)
    search = Search.parse_values(
        {name: value for name, value in options.items() if value is not None}, "option"
    )
    metric_names = select_metrics(evaluation_settings, DEFAULT_RANKING_METRICS, data is not None)
    has_accuracy = "classifier" in metric_names
    if search.min_accuracy and not has_accuracy:
        raise PGuideError(
            f"min_accuracy={search.min_accuracy:g} needs a classifier. Add classifier to --metrics."
        )
    workdir = open_job_workdir(out)
    model = resolve_model(model)
    spec, methods = model.spec, search.select_methods(model.spec)
    provenance = read_provenance(model.spec, model.directory)
    builder = EvaluatorBuilder.from_model(
        model, data, evaluation_settings, DEFAULT_RANKING_METRICS, provenance
    )

    real_data = builder.real_data
    has_accuracy = has_accuracy and bool(real_data and len(real_data.dataset.train.class_names) > 1)
    if search.min_accuracy and not has_accuracy:
        raise PGuideError(
            f"min_accuracy={search.min_accuracy:g} needs classes, and the data has none. Remove it."
        )

    recorded_options = search.model_dump(mode="json", exclude={"batch_size"})
    recorded_options |= evaluation_settings.model_dump(mode="json")
    with lock_job("tune", workdir, model, recorded_options, real_data, provenance):
        evaluator = builder.build_evaluator(measures_cost=False)
        cache = SweepCache(workdir.root / "points", evaluator, {MODEL_NAME: model})
        ranking = Ranking(search.min_accuracy or 0, rewards_accuracy=False)
        if search.min_accuracy is None and has_accuracy:
            ranking = _measure_default_ranking(search, spec, cache)
        trials = _run_trials(search, spec, methods, cache, ranking)
        logger.info("The best settings, on a new seed:")
        candidates = _select_candidates(trials, ranking)
        final_results = cache.evaluate_points(
            [point.with_seed(search.seed + 1) for point in candidates]
        )
        if not final_results:
            raise PGuideError("Every setting diverged. Check the model with `pguide sample`.")
        best_result = min(final_results, key=lambda result: ranking.compute_cost(result).distance)

        write_text_atomically(
            workdir.root / "tune.csv", Sweep(trials, final_results, None, []).format_csv()
        )
        write_image_atomically(workdir.sample_grid_path, cache.read_sample_grid(best_result.point))
        spec = spec.model_copy(update={"sampling": _create_defaults(best_result.point, spec)})
        tuned_model = finish_job(workdir, model, spec, model.weights)
    metrics = [
        f"{name} {format_metric(name, value)}"
        for name, value in best_result.evaluation.scores.items()
    ]
    logger.info(f"New defaults: {best_result.point.format_settings()}")
    logger.info(f"On the seed that selected them: {', '.join(metrics)}")
    for line in format_metric_warnings(best_result.evaluation.flags.items()):
        logger.warning(line)
    for name in find_boundary_settings(best_result.point, spec):
        logger.warning(
            f"{name}={best_result.point.arguments[name]:g} is at the edge of the search range, "
            "so a better value may lie beyond it."
        )
    if min(map(ranking.compute_cost, trials)).accuracy_shortfall:
        logger.warning(
            f"No trial reached an accuracy of {ranking.min_accuracy:.1%}, so the most accurate one "
            "was selected. Raise --passes, or lower --min_accuracy."
        )
    logger.info(
        f"The tuned model: {workdir.root}. Check its samples.png, because oversaturated images "
        "can have good metrics."
    )
    return tuned_model


def _measure_default_ranking(search: Search, spec: ModelSpec, cache: SweepCache) -> Ranking:
    """Return the ranking that requires the accuracy of the model's defaults, at their own cost."""
    settings = spec.sampling.model_copy(
        update={"batch_size": search.batch_size or spec.sampling.batch_size}
    )
    result = cache.evaluate_point(search.create_point(STORED_DEFAULTS, settings), "Reference:")
    accuracy = result.evaluation.scores.get("accuracy", 0) if result else 0
    # Rounding ensures that a trial exactly at the tolerance has no shortfall.
    min_accuracy = max(round(accuracy - _ACCURACY_TOLERANCE, 10), 0)
    logger.info(f"The minimum accuracy is {min_accuracy:.1%}; --min_accuracy changes it.")
    return Ranking(min_accuracy, rewards_accuracy=True)


def _run_trials(
    search: Search, spec: ModelSpec, methods: list[str], cache: SweepCache, ranking: Ranking
) -> list[PointResult]:
    """Search each method and, unless `search.methods` is set, try the model's stored defaults."""
    trials: list[PointResult] = []

    def measure_cost(point: Point) -> Cost:
        result = cache.evaluate_point(point, f"Trial {len(trials) + len(cache.diverged) + 1}:")
        if result is None:
            return INFINITE_COST
        trials.append(result)
        return ranking.compute_cost(result)

    for method in methods:
        search.search_method(spec, method, measure_cost)
    # A classifier's passes are outside the budget, so its guidance is turned off.
    stored_values = spec.sampling.model_dump() | {"w_classifier": 1}
    if spec.sampling.solver != "flow_map":
        del stored_values["steps"]
    if not search.methods and (stored_settings := search.fit_steps(spec, stored_values)):
        stored_point = search.create_point(STORED_DEFAULTS, stored_settings)
        if stored_point.arguments not in [trial.point.arguments for trial in trials]:
            measure_cost(stored_point)
    return trials


def _select_candidates(trials: list[PointResult], ranking: Ranking) -> list[Point]:
    """Return the best trials and the stored defaults, of those with the least accuracy shortfall.

    The search seed alone decides the shortfall. On a new seed, sampling noise could otherwise
    eliminate every trial near the minimum accuracy, in favour of one with a far larger distance.
    """
    trials = sorted(trials, key=ranking.compute_cost)
    shortfalls = [ranking.compute_cost(trial).accuracy_shortfall for trial in trials]
    return [
        point
        for index, (point, _) in enumerate(trials)
        if shortfalls[index] == shortfalls[0]
        and (index < _CANDIDATE_COUNT or point.method == STORED_DEFAULTS)
    ]


def _create_defaults(point: Point, spec: ModelSpec) -> SampleSettings:
    tuned_values = {name: value for name, value in point.arguments.items() if name != "seed"}
    unchanged_values = spec.sampling.model_dump(include={"batch_size", "classifier_base"})
    return SampleSettings.model_validate(tuned_values | unchanged_values)
