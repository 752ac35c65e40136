"""The `diagnose` command: the first-order diagnostic of a model, as a table and a plot."""

import csv
import os
from pathlib import Path
from typing import Any

import numpy as np

from pguide_jax.config.analysis import DiagnoseSettings
from pguide_jax.errors import PGuideError
from pguide_jax.evaluation.first_order import (
    MEASURES,
    Diagnosis,
    measure_first_order,
)
from pguide_jax.io.atomic import check_new_directory, write_atomically
from pguide_jax.io.console import logger
from pguide_jax.sampling.model import Model, resolve_model
from pguide_jax.visualization.diagnosis_plot import plot_diagnosis
from pguide_jax.visualization.figure_files import write_figure
from pguide_jax.workflows.model_data import check_same_data

_SUMMARY_TIMES = np.array([0.1, 0.25, 0.5, 0.75, 1])


def diagnose(
    model: Model | str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    baseline: Model | str | os.PathLike[str] | None = None,
    **options: Any,
) -> Diagnosis:
    """Measure how closely steering the prior matches CFG, at each solver step. See docs/method.md.

    Args:
        model: A model with a learned prior and label dropout, or its directory.
        out: A new or empty directory for `diagnosis.csv` and `diagnosis.png`, or None to write
            nothing.
        baseline: A model of the same data to apply CFG to. By default, `model` itself.
        **options: The guidance scale `w`, and `steps`, `num`, `seed` and `batch_size`.

    Returns:
        Every measure for each sample and time.
    """
    settings = DiagnoseSettings.parse_values(options, "option")
    output_directory = None if out is None else Path(out).expanduser()
    if output_directory:
        check_new_directory(output_directory)
    steered_model = _load_in_float32(model)
    cfg_model = steered_model if baseline is None else _load_in_float32(baseline)
    _check_models(steered_model, cfg_model)

    diagnosis = measure_first_order(
        steered_model,
        cfg_model,
        w=settings.w,
        steps=settings.steps,
        sample_count=settings.num,
        seed=settings.seed,
        batch_size=settings.batch_size,
    )
    logger.info(_format_summary(diagnosis))
    if output_directory:
        write_atomically(output_directory, lambda directory: _write_results(directory, diagnosis))
        logger.info(f"Table and plot: {output_directory}")
    return diagnosis


def _load_in_float32(source: Model | str | os.PathLike[str]) -> Model:
    # The differences between trajectories are smaller than the rounding error of bfloat16.
    model = resolve_model(source)
    return Model(model.spec.model_copy(update={"precision": "float32"}), model.weights)


def _check_models(steered_model: Model, cfg_model: Model) -> None:
    spec, cfg_spec = steered_model.spec, cfg_model.spec
    spec.require_classes("The diagnostic")
    if (min_scale := max(spec.min_w_distill, cfg_spec.min_w_distill)) > 1:
        raise PGuideError(
            "The diagnostic needs the unguided velocity, which a flow map with "
            f"min_scale={min_scale:g} was not trained on. Use its teacher."
        )
    if spec.prior_kind == "standard":
        raise PGuideError(
            "The diagnostic needs a learned prior, and this model has the standard prior. Use a "
            "model with prior.kind 'mean' or 'gaussian'. This model can be its baseline."
        )
    if {spec.conditioning, cfg_spec.conditioning} != {"both"}:
        raise PGuideError(
            "The diagnostic needs both the labelled and the null field. Use models trained "
            "with train.label_dropout > 0 and without train.label_free."
        )
    check_same_data(spec, cfg_spec, "The baseline")
    if spec.shape != cfg_spec.shape:
        raise PGuideError(
            f"The model's inputs have shape {spec.shape}, and the baseline's {cfg_spec.shape}. "
            "Use two models of pixels, or two of the same latents."
        )


def _format_summary(diagnosis: Diagnosis) -> str:
    step_indices = np.unique(np.ceil(len(diagnosis.times) * _SUMMARY_TIMES).astype(int) - 1)
    lines = ["Medians:", "around     t" + "".join(f"{measure:>16}" for measure in MEASURES)]
    for reference_path in diagnosis.values:
        medians = [diagnosis.compute_quartiles(reference_path, name)[1] for name in MEASURES]
        for index in step_indices:
            cells = "".join(f"{median[index]:16.3f}" for median in medians)
            lines.append(f"{reference_path:6}{diagnosis.times[index]:6.2f}{cells}")
    return "\n".join(lines)


def _write_results(output_directory: Path, diagnosis: Diagnosis) -> None:
    output_directory.mkdir()
    write_figure(output_directory / "diagnosis", plot_diagnosis(diagnosis))
    with (output_directory / "diagnosis.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["around", "measure", "t", "lower_quartile", "median", "upper_quartile"])
        for reference_path in diagnosis.values:
            for measure in MEASURES:
                quartiles = diagnosis.compute_quartiles(reference_path, measure)
                for row in zip(diagnosis.times, *quartiles, strict=True):
                    writer.writerow([reference_path, measure, *(f"{value:.6g}" for value in row)])
