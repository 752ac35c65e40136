"""The `evaluate` command: metrics of a model, or of existing samples from any program."""

import os
from pathlib import Path
from typing import Any

from pguide_jax.config.evaluation import DEFAULT_EVALUATE_METRICS, EvaluationSettings
from pguide_jax.data.sample_files import open_images
from pguide_jax.errors import PGuideError
from pguide_jax.evaluation.evaluator import EvaluatedImages, Evaluator
from pguide_jax.evaluation.results import Evaluation
from pguide_jax.evaluation.selection import has_reference_statistics, requires_data, select_metrics
from pguide_jax.evaluation.target_classes import pair_sample_classes
from pguide_jax.io.atomic import check_new_directory, write_atomically
from pguide_jax.io.console import logger
from pguide_jax.runtime.process import prepare_process
from pguide_jax.sampling.model import Model, resolve_model
from pguide_jax.sampling.options import SamplingOptions
from pguide_jax.workflows.prepare_evaluation import (
    DataName,
    EvaluatorBuilder,
    check_image_count,
    open_real_images,
    pop_evaluation_settings,
)


def evaluate(
    model: Model | str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    samples: str | os.PathLike[str] | None = None,
    data: DataName = None,
    **options: Any,
) -> Evaluation:
    """Compare a model, or existing samples, with real images. See docs/evaluation.md.

    Args:
        model: A model or its directory.
        out: A new or empty directory for `metrics.json` and images, or None to write nothing.
        samples: An `.npz` file or a directory of images to evaluate instead of `model`.
        data: The real, labelled images. By default, the training data of `model`.
        **options: `metrics`, `num`, `reference`, `num_reference`, `classifier`, `resnet56`,
            `inception`, `dinov2`, `class_map` and the fields of `DecodeSettings`; and with `model`,
            `seed` and any other sampling option.

    Returns:
        The value, the protocol and any warnings of each metric.
    """
    settings = pop_evaluation_settings(options)
    output_directory = None if out is None else Path(out).expanduser()
    if output_directory:
        check_new_directory(output_directory)
    if model is not None and samples is None:
        evaluator, result = _evaluate_model(resolve_model(model), data, settings, options)
    elif samples is not None and model is None:
        if options:
            raise PGuideError(f"{min(options)} has no effect on existing samples. Remove it.")
        evaluator, result = _evaluate_samples(Path(samples).expanduser(), data, settings)
    else:
        raise PGuideError("Specify exactly one of model and samples.")
    logger.info(str(result.evaluation))
    if output_directory:
        path = write_atomically(
            output_directory, lambda directory: evaluator.write_results(directory, result)
        )
        logger.info(f"Metrics and images: {path}")
    return result.evaluation


def _evaluate_model(
    model: Model, data: DataName, settings: EvaluationSettings, overrides: dict[str, Any]
) -> tuple[Evaluator, EvaluatedImages]:
    options = SamplingOptions.resolve_arguments(model.spec, overrides)
    if options.trajectory or not options.decode:
        raise PGuideError("Metrics need the final, decoded images. Remove trajectory and decode.")
    evaluator = EvaluatorBuilder.from_model(
        model, data, settings, DEFAULT_EVALUATE_METRICS
    ).build_evaluator()
    return evaluator, evaluator.evaluate_model(model, options)


def _evaluate_samples(
    path: Path, data: DataName, settings: EvaluationSettings
) -> tuple[Evaluator, EvaluatedImages]:
    prepare_process()
    metric_names = select_metrics(settings, DEFAULT_EVALUATE_METRICS, data is not None)
    if requires_data(settings, metric_names):
        if data is None:
            raise PGuideError(
                "Specify the real images with --data. Without labelled images, use --reference "
                "with --metrics=dinov2 or inception."
            )
    # DINOv2 falls back to the images of `data` if a statistics file has none of the right shape.
    elif data is not None and not ("dinov2" in metric_names and has_reference_statistics(settings)):
        raise PGuideError(
            f"--data has no effect: --metrics={','.join(metric_names)} reads only --reference. "
            "Remove one of the two."
        )
    images = open_images(path, settings.num, settings=settings)
    check_image_count(images.count, str(path))
    if settings.num and images.count < settings.num:
        logger.warning(f"{path} has only {images.count:,} images, fewer than --num={settings.num}.")
    real_data = None if data is None else open_real_images(data, images.shape, settings)
    if real_data and "classifier" in metric_names:
        images, dataset = pair_sample_classes(images, real_data.dataset, settings)
        real_data = real_data._replace(dataset=dataset)
    elif settings.class_map is not None:
        raise PGuideError(
            "--class_map has no effect on --samples without the classifier metric. Remove it."
        )
    evaluator = EvaluatorBuilder(settings, metric_names, images.shape, real_data).build_evaluator()
    return evaluator, evaluator.evaluate_images(images, path.resolve().name)
