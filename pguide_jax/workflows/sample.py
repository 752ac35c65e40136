"""The `sample` command: write samples to a file or a directory."""

import collections
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pguide_jax.config.sampling import DEFAULT_IMAGES_PER_LABEL, MAX_IMAGES, SampleLayout
from pguide_jax.errors import PGuideError
from pguide_jax.io.atomic import check_new_directory, check_new_file, write_atomically
from pguide_jax.io.console import create_progress_bar, logger
from pguide_jax.sampling import image_grid, outputs
from pguide_jax.sampling.conditions import (
    Conditions,
    create_condition,
    cycle_conditions,
    validate_conditions,
)
from pguide_jax.sampling.labels import NULL_NAME, Labels
from pguide_jax.sampling.model import Model
from pguide_jax.sampling.options import SamplingOptions
from pguide_jax.sampling.samples import Samples, concatenate_samples
from pguide_jax.workflows.image_inputs import broadcast_conditions, read_noise

MAX_GRID_PIXELS = 2**26
_DEFAULT_POINT_COUNT = 512
_DEFAULT_VECTOR_COUNT = 64
_MAX_ALIGNED_LABELS = 32


def sample_to_disk(
    model: Model,
    out: Path | None,
    labels: Labels | None,
    num: int | None,
    overwrite: bool,
    noise_file: Path | None = None,
    layout: SampleLayout | None = None,
    **options: Any,
) -> Path:
    """Generate samples, write them, and return the output path.

    Args:
        model: The model.
        out: A `.png` file for a grid, an `.npz` file for arrays, or a directory for one file for
            each image. None writes a grid under an unused name.
        labels: The labels or vectors that the samples cycle through. None stands for all classes,
            or for vectors from `Model.sample_conditions`.
        num: The number of samples. None is one for each vector, or a number that suits a grid.
        overwrite: Whether an existing file `out` may be replaced.
        noise_file: A file from `pguide invert`, whose noise and labels are used.
        layout: The layout of a directory `out`. None is flat.
        **options: The options of `Model.run`.
    """
    cycle = None if labels is None else validate_conditions(labels, model.spec)
    explicit_count, noise = 0 if cycle is None else len(cycle), None
    if noise_file:
        noise, stored_labels = read_noise(noise_file)
        if num not in (None, len(noise)):
            raise PGuideError(
                f"--num={num}, but {noise_file} has noise for {len(noise)} images. Remove --num."
            )
        num = len(noise)
        if cycle is None and stored_labels is not None:
            cycle = validate_conditions(stored_labels, model.spec)
        if cycle is not None:
            cycle = broadcast_conditions(num, cycle)
    if num is not None and not 1 <= num <= MAX_IMAGES:
        raise PGuideError(f"--num is {num:,}. Choose from 1 to {MAX_IMAGES:,}.")
    sampling_options = SamplingOptions.resolve_arguments(model.spec, options)
    draws_vectors = cycle is None and model.spec.vectors is not None
    if draws_vectors:
        logger.info("Sampling vectors from the model's mixture. Set --conditions to specify them.")
        cycle = model.sample_conditions(num or _DEFAULT_VECTOR_COUNT, sampling_options.seed)
    elif cycle is None:
        cycle = np.arange(model.num_classes, dtype=np.int32)
    frame_count = len(sampling_options.frame_indices)
    # Besides the initial noise, the seed selects the SDE's noise and the null label's prior.
    has_null_label = model.num_classes in np.asarray(create_condition(cycle, model.spec).labels)
    has_random_prior = model.spec.prior_kind != "standard" and has_null_label
    uses_seed = noise is None or sampling_options.sde_noise > 0 or has_random_prior or draws_vectors
    if "seed" in options and not uses_seed:
        raise PGuideError("--seed has no effect: --noise replaces the seed's noise. Remove one.")
    if num is None and cycle.ndim == 2:
        num = len(cycle)
    elif num is None:
        num = max(_get_default_count(model, len(cycle), frame_count > 0), explicit_count)
    output_format = check_sample_output(model, out, overwrite, num * max(frame_count, 1))
    if layout and output_format != "directory":
        raise PGuideError(f"--layout={layout} has no effect on a file. Set --out to a directory.")
    if layout == "class_directories":
        model.spec.require_classes(f"--layout={layout}")

    conditions = cycle_conditions(cycle, num)
    chunks = model.generate_chunks(conditions, sampling_options, noise)
    if uses_seed:
        logger.info(f"Seed: {sampling_options.seed}. Another --seed gives other samples.")
    columns = 1 if frame_count else _compute_column_count(num, len(cycle))
    return write_samples(model, chunks, conditions, out, output_format, overwrite, columns, layout)


def check_sample_output(model: Model, out: Path | None, overwrite: bool, image_count: int) -> str:
    """Validate `out` for `image_count` images. Return its format: ".png", ".npz" or "directory"."""
    output_format = _check_output(out, overwrite) if out else ".png"
    if output_format == "directory" and model.spec.generates_points:
        raise PGuideError(
            "The model generates points, not images. End --out with .png for a plot, or with .npz."
        )
    if output_format == "directory" and overwrite:
        raise PGuideError("--overwrite has no effect: it never replaces a directory. Remove it.")
    pixel_count = image_count * math.prod(model.spec.image_shape[:2])
    if output_format == ".png" and pixel_count > MAX_GRID_PIXELS:
        raise PGuideError(
            f"One grid cannot hold {image_count:,} images. Set --out to an .npz or a directory."
        )
    return output_format


def write_samples(
    model: Model,
    chunks: Iterator[Samples],
    conditions: Conditions,
    out: Path | None,
    output_format: str,
    overwrite: bool,
    columns: int | None = None,
    layout: SampleLayout | None = None,
) -> Path:
    """Write samples as they are generated, with a progress bar, and return the output path.

    Args:
        model: The model that generates them.
        chunks: The samples.
        conditions: The label or vector of each sample.
        out: As for `sample_to_disk`.
        output_format: The result of `check_sample_output`.
        overwrite: Whether an existing file `out` may be replaced.
        columns: The number of images in a row of a grid. By default, the grid is nearly square.
        layout: The layout of a directory. None is flat.
    """
    labels = np.asarray(create_condition(conditions, model.spec).labels)
    chunks, names = _report_progress(chunks, len(labels)), [*model.class_names, NULL_NAME]
    columns = columns or _compute_column_count(len(labels), 1)

    def write_output(path: Path) -> None:
        if output_format == ".png":
            samples = concatenate_samples(chunks)
            outputs.write_image(path, image_grid.render_samples(samples, labels, names, columns))
        elif output_format == ".npz":
            outputs.write_npz(path, chunks, conditions, model.class_names)
        else:
            images = itertools.chain.from_iterable(map(image_grid.create_tiles, chunks))
            outputs.write_directory(path, images, labels, names, layout or "flat")

    return write_atomically(
        out or Path("samples.png"),
        write_output,
        replace=overwrite and output_format != "directory",
        on_other_hosts=lambda: collections.deque(chunks, maxlen=0),  # Every host must sample.
    )


def _get_default_count(model: Model, label_count: int, has_trajectory: bool) -> int:
    if model.spec.generates_points:
        return _DEFAULT_POINT_COUNT
    return (
        min(label_count, 16) if has_trajectory else min(DEFAULT_IMAGES_PER_LABEL * label_count, 256)
    )


def _check_output(out: Path, overwrite: bool) -> str:
    """Validate `out`, and return its format: ".png", ".npz" or "directory"."""
    extension = out.suffix.lower()
    if extension in (".png", ".npz"):
        check_new_file(out, overwrite)
        return extension
    if extension in (".npy", ".pt", ".zip", *Image.registered_extensions()):
        raise PGuideError(
            f"Cannot write {extension} files. End --out with .png for a grid or .npz for arrays, "
            "or pass a directory for one PNG file for each image."
        )
    check_new_directory(out)
    return "directory"


def _compute_column_count(image_count: int, label_count: int) -> int:
    """Return the columns of a nearly square grid, with one label in each if there are few."""
    side = math.ceil(math.sqrt(image_count))
    if label_count > _MAX_ALIGNED_LABELS:
        return side
    return min(math.ceil(side / label_count) * label_count, image_count)


def _report_progress(chunks: Iterator[Samples], total: int) -> Iterator[Samples]:
    with create_progress_bar("sampling", total, "image", delay=2) as bar:
        for chunk in chunks:
            bar.update(len(chunk.images))
            yield chunk
    message = f"Network passes per image: {chunk.passes:g}"
    if chunk.classifier_passes:
        message += f", and {chunk.classifier_passes:g} of the classifier"
    logger.info(f"{message}.")
