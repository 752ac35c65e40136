"""The `likelihood` command: report the log-likelihood of existing images under a model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pguide_jax.io.console import logger
from pguide_jax.sampling.labels import Labels
from pguide_jax.sampling.likelihood import convert_to_bits_per_dimension
from pguide_jax.sampling.model import Model
from pguide_jax.sampling.outputs import create_condition_arrays
from pguide_jax.workflows.image_inputs import read_labeled_images
from pguide_jax.workflows.invert import check_npz_output, write_arrays


def report_likelihood(
    model: Model,
    paths: Sequence[Path],
    labels: Labels | None,
    out: Path | None,
    overwrite: bool,
    **options: Any,
) -> None:
    """Log the mean `log_likelihood` of images and, for pixels, their `bits_per_dimension`.

    Args:
        model: The model.
        paths: Image files, or one `.npz` file from `pguide sample`.
        labels: One label or vector for each image or one for all. None takes the `.npz` file's.
        out: An `.npz` file for those two arrays and the conditions, with one entry for each image.
        overwrite: Whether `out` may be replaced.
        **options: The options of `Model.compute_log_likelihood` and the fields of `DecodeSettings`.
    """
    if out:
        check_npz_output(out, overwrite)
    images, conditions, options = read_labeled_images(model, paths, labels, options)
    log_likelihoods = model.compute_log_likelihood(images, conditions, **options)
    results = {"log_likelihood": log_likelihoods}
    if model.spec.generates_pixels and images.dtype == np.uint8:
        results["bits_per_dimension"] = convert_to_bits_per_dimension(
            log_likelihoods, model.spec.shape
        )
    for name, values in results.items():
        message = f"{name}: {values.mean():.3f}"
        if len(values) > 1:
            standard_error = values.std(ddof=1) / np.sqrt(len(values))
            message += f" ± {standard_error:.3f} (mean and standard error of {len(values):,})"
        logger.info(message)
    if out:
        logger.info(
            f"Values: {write_arrays(out, results | create_condition_arrays(conditions), overwrite)}"
        )
