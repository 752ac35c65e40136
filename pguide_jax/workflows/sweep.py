"""The `sweep` command: evaluate a grid of settings on the same noise, resumably."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pguide_jax.config.evaluation import DEFAULT_RANKING_METRICS, MIN_IMAGE_COUNT
from pguide_jax.data.image_sets import create_image_set
from pguide_jax.errors import PGuideError
from pguide_jax.io.atomic import is_unused_directory, lock_directory, write_text_atomically
from pguide_jax.io.console import logger
from pguide_jax.io.records import Record
from pguide_jax.sampling import image_grid
from pguide_jax.sampling.model import Model, resolve_model
from pguide_jax.storage.workdir import find_workdir
from pguide_jax.sweeps.cache import SweepCache
from pguide_jax.sweeps.grid import Grid
from pguide_jax.sweeps.results import Sweep
from pguide_jax.visualization import sweep_plots
from pguide_jax.visualization.figure_files import write_figure_atomically
from pguide_jax.workflows.model_data import check_same_data
from pguide_jax.workflows.prepare_evaluation import (
    DataName,
    EvaluatorBuilder,
    check_generates_images,
    check_ranking_metric,
    pop_evaluation_settings,
)

_ModelOrPath = Model | str | os.PathLike[str]
_MAX_SAMPLE_ROWS = 100


class SweepRecord(Record):
    """`sweep.json`, which marks a sweep's directory and records the latest options."""

    FILE = "sweep.json"
    VERSION = 1

    models: tuple[str, ...]
    settings: dict[str, Any]


def sweep(
    model: _ModelOrPath | Sequence[_ModelOrPath],
    out: str | os.PathLike[str],
    *,
    data: DataName = None,
    **options: Any,
) -> Sweep:
    """Evaluate each setting of a grid, and write tables and plots. A second call resumes.

    Args:
        model: A model or its directory, or several models of the same data.
        out: A new or empty directory, or that of an earlier sweep, whose results are reused.
        data: The real, labelled images. The default is the first model's training data.
        **options: One or several values for each of `methods`, `w`, `w_cfg`, `w_distill`,
            `w_classifier`, `w_auto`, `solver`, and `steps` or `passes`; `repeats`, `seed`, `shift`,
            `sde_noise`, `cfg_interval`, `classifier_base` and `batch_size`; and the options of
            `evaluate` that select its metrics.

    Returns:
        The metrics of each setting.
    """
    settings = pop_evaluation_settings(options)
    grid = Grid.parse_values(
        {name: value for name, value in options.items() if value is not None}, "option"
    )
    output_directory = Path(out).expanduser()
    SweepRecord.check_directory(output_directory)
    if not is_unused_directory(output_directory):
        SweepRecord.read_json(output_directory)  # Other tools write a file of that name too.
    check_ranking_metric(settings)
    models = _load_named_models([model] if isinstance(model, Model | str | os.PathLike) else model)
    points = grid.create_points({name: loaded.spec for name, loaded in models.items()})
    builder = EvaluatorBuilder.from_model(
        next(iter(models.values())), data, settings, DEFAULT_RANKING_METRICS
    )

    with lock_directory(output_directory, "sweeping"):
        recorded_options = grid.model_dump(mode="json", exclude_unset=True) | {"num": settings.num}
        SweepRecord(models=tuple(models), settings=recorded_options).write_json(output_directory)
        cache = SweepCache(output_directory / "points", builder.build_evaluator(), models)
        results, repeats = cache.evaluate_points(points), []
        if not results:
            raise PGuideError("Every setting diverged. Use scales nearer to 1, or more steps.")
        for point, _ in Sweep(results, [], None, []).best():
            repeats += [
                point.with_seed(grid.seed + offset) for offset in range(1, grid.repeats + 1)
            ]
        held_out, real_data = None, builder.real_data
        if (
            real_data
            and real_data.dataset.held_out
            and len(real_data.dataset.held_out) >= MIN_IMAGE_COUNT
        ):
            images = create_image_set(real_data.dataset.held_out, cache.evaluator.sample_count)
            held_out = cache.evaluate_images(images, "held-out images")
        sweep_result = Sweep(results, cache.evaluate_points(repeats), held_out, cache.diverged)
        _write_reports(
            output_directory,
            sweep_result,
            [cache.read_sample_row(point) for point, _ in results[:_MAX_SAMPLE_ROWS]],
        )
    logger.info(sweep_result.format_markdown(includes_warnings=False))
    for warning in sweep_result.list_warnings():
        logger.warning(warning)
    logger.info(f"Tables and plots: {output_directory}")
    return sweep_result


def _load_named_models(models_or_paths: Sequence[_ModelOrPath]) -> dict[str, Model]:
    """Return the models under unique names, which come from their directories."""
    if not models_or_paths:
        raise PGuideError("model is an empty list. Pass at least one model to sweep.")
    models: dict[str, Model] = {}
    for index, model in enumerate(map(resolve_model, models_or_paths), 1):
        check_generates_images(model.spec)
        name = "model"
        if model.directory:  # Every run's export has the same name.
            workdir = find_workdir(model.directory) if model.directory.name == "export" else None
            name = (workdir or model.directory).resolve().name
        name = os.fsencode(name).decode(errors="replace")
        check_same_data(next(iter(models.values()), model).spec, model.spec, name)
        while name in models:
            name = f"{name} ({index})"
        models[name] = model
    return models


def _write_reports(
    output_directory: Path, sweep_result: Sweep, sample_rows: list[image_grid.Image]
) -> None:
    tables = {
        "sweep.csv": sweep_result.format_csv(),
        "sweep.md": sweep_result.format_markdown(),
        "sweep.tex": sweep_result.format_latex(),
        "best.tex": sweep_result.format_latex(is_best_only=True),
    }
    for name, text in tables.items():
        write_text_atomically(output_directory / name, text)
    figures = {
        "scale": sweep_plots.plot_metrics_by_scale(sweep_result),
        "passes": sweep_plots.plot_metrics_by_passes(sweep_result),
        "tradeoff": sweep_plots.plot_tradeoffs(sweep_result),
        "samples": sweep_plots.plot_sample_rows(sweep_result, sample_rows),
    }
    for name, figure in figures.items():
        write_figure_atomically(output_directory / name, figure)
