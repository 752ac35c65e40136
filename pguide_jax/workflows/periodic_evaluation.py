"""Evaluation of the EMA weights during training, every `log.score_every` steps."""

import contextlib
import functools
import math
from collections.abc import Callable
from pathlib import Path

from pguide_jax.config.evaluation import EvaluationSettings
from pguide_jax.data.class_mapping import has_same_classes
from pguide_jax.data.vectors import check_vector_space
from pguide_jax.errors import PGuideError
from pguide_jax.evaluation.evaluator import Evaluator
from pguide_jax.evaluation.results import DISTANCES, Evaluation, format_metric
from pguide_jax.io.atomic import write_atomically
from pguide_jax.io.console import format_metric_warnings, logger
from pguide_jax.sampling.chunks import FlowDivergedError
from pguide_jax.sampling.model import Model
from pguide_jax.sampling.options import SamplingOptions
from pguide_jax.storage.checkpoints import TrainState
from pguide_jax.storage.export import StoredModel, Weights
from pguide_jax.storage.workdir import Workdir
from pguide_jax.storage.workdir_records import Run
from pguide_jax.training.best_snapshot import BestSnapshot
from pguide_jax.training.loop import Callback
from pguide_jax.training.writers import LogWriter
from pguide_jax.workflows.plan import RunPlan
from pguide_jax.workflows.prepare_data import PreparedData
from pguide_jax.workflows.prepare_evaluation import (
    EvaluatorBuilder,
    check_generates_images,
    open_real_images,
)


def plan_periodic_evaluation(plan: RunPlan, workdir: Workdir) -> Callable[[], Callback]:
    """Validate the `log.score_*` settings of a run before it starts.

    Args:
        plan: The run and its training data.
        workdir: Receives the metrics of each evaluated step, and the best snapshot.

    Returns:
        A function that computes the features of the real images and returns the training callback.
    """
    spec, log = plan.run.model, plan.run.settings.log
    check_generates_images(spec)
    real_data = _open_evaluation_data(plan)
    metric_names = tuple(dict.fromkeys(log.score_metrics))
    options = {"classifier": log.score_classifier, "num_reference": log.score_num_reference or None}
    # This metric has no reference, but a stored run may still set `log.score_num_reference`.
    if metric_names == ("memorisation",):
        del options["num_reference"]
    settings = EvaluationSettings.parse_values(options, "log.score_num_reference")
    settings = settings.model_copy(update={"num": log.score_num})
    builder = EvaluatorBuilder(settings, metric_names, spec.image_shape, real_data)
    sampling = SamplingOptions.resolve_arguments(spec, {})

    def create_callback() -> Callback:
        evaluator = builder.build_evaluator()

        def compute_distance(weights: Weights) -> float:
            result = evaluator.evaluate_model(Model(spec, weights), sampling)
            return _get_distance(result.evaluation)

        best = BestSnapshot(workdir, spec, compute_distance)
        evaluate = functools.partial(
            _evaluate_state, evaluator, sampling, plan.run, workdir.metrics_directory, best
        )
        return Callback(log.score_every, evaluate)

    return create_callback


def _open_evaluation_data(plan: RunPlan) -> PreparedData:
    """Return the images of `log.score_data`, or else those of the training data."""
    settings, spec = plan.run.settings, plan.run.model
    source, real_data = settings.log.score_data or settings.data.source, plan.data
    if settings.log.score_data or not (spec.generates_pixels or plan.data.needs_encoding):
        location = plan.run.locations.get(source, source)
        real_data = open_real_images(location, spec.image_shape, settings.data, "log.score_data")
    train = real_data.dataset.train
    if spec.vectors:
        check_vector_space(train, spec.vectors, source)
    elif not has_same_classes(spec.class_names, train.class_names):
        raise PGuideError(
            f"log.score_data={source} has other classes than the training data. Use images of the "
            "same classes."
        )
    return real_data._replace(source=source)


def _evaluate_state(
    evaluator: Evaluator,
    sampling: SamplingOptions,
    run: Run,
    metrics_directory: Path,
    best: BestSnapshot,
    step: int,
    state: TrainState,
    writer: LogWriter,
) -> None:
    model = StoredModel(run.model, Weights(state.ema, state.frozen), step, run.history)
    try:
        result = evaluator.evaluate_model(Model(*model), sampling)
    except FlowDivergedError as error:
        # Sampling from a partly trained model may diverge, which must not stop training.
        logger.warning(f"No metrics at step {step:,}. {error}")
        return
    write_atomically(
        metrics_directory / f"{step:07d}",
        lambda directory: evaluator.write_results(directory, result),
        replace=True,
    )
    values = result.evaluation.scores
    writer.write_scalars(step, {f"scores/{name}": value for name, value in values.items()})
    main_names = [name for name in (*DISTANCES, "accuracy", "copies") if name in values]
    summary = ", ".join(f"{name} {format_metric(name, values[name])}" for name in main_names)
    logger.info(f"Step {step:,}: {summary}")
    protocol_changes = _find_protocol_changes(metrics_directory, step, result.evaluation)
    for line in format_metric_warnings([*result.evaluation.flags.items(), *protocol_changes]):
        logger.warning(line)
    best.save_if_better(model, _get_distance(result.evaluation))


def _get_distance(evaluation: Evaluation) -> float:
    """Return the first of `DISTANCES` that was computed, or infinity if there is none."""
    values = evaluation.scores
    return next((values[name] for name in DISTANCES if name in values), math.inf)


def _find_protocol_changes(
    metrics_directory: Path, step: int, evaluation: Evaluation
) -> list[tuple[str, str]]:
    """Return a warning for each distance whose previous value has another protocol."""
    steps = (int(path.name) for path in metrics_directory.iterdir() if path.name.isdecimal())
    previous_step = max((other for other in steps if other < step), default=0)
    previous_protocols = {}
    with contextlib.suppress(PGuideError):  # There may be no previous evaluation.
        previous_protocols = Evaluation.read_json(
            metrics_directory / f"{previous_step:07d}"
        ).protocols
    text = f"The protocol has changed since step {previous_step:,}. Do not compare the values."
    # Stored protocols have been through JSON, which has no tuples.
    protocols = evaluation.model_dump(mode="json")["protocols"]
    shared_names = [name for name in DISTANCES if name in protocols and name in previous_protocols]
    return [(name, text) for name in shared_names if protocols[name] != previous_protocols[name]]
