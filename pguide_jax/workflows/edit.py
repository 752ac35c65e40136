"""The `edit` and `inpaint` commands: write new versions of existing images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool
from PIL import Image

from pguide_jax.config.decoding import DecodeSettings
from pguide_jax.config.image_size import get_image_size
from pguide_jax.config.training import DEFAULT_SEED
from pguide_jax.data.image_io import decode_image, preprocess_image
from pguide_jax.errors import PGuideError, wrap_errors
from pguide_jax.io.console import logger
from pguide_jax.sampling.labels import Labels
from pguide_jax.sampling.model import Model
from pguide_jax.workflows.image_inputs import read_labeled_images
from pguide_jax.workflows.sample import check_sample_output, write_samples

_MASK_HINT = "A mask is white where pixels are generated, and black or transparent elsewhere."
_MAX_GRAY_FRACTION = 0.25  # of a mask's pixels; it allows for soft edges
_MIN_COVERAGE = 0.1  # of a resized pixel, for it to be generated


def edit_to_disk(
    model: Model,
    paths: Sequence[Path],
    mask_paths: Sequence[Path] | None,
    labels: Labels | None,
    out: Path,
    overwrite: bool,
    **options: Any,
) -> Path:
    """Edit or inpaint images, write the results, and return the output path.

    Args:
        model: The model.
        paths: Image files, or one `.npz` file from `pguide sample`.
        mask_paths: For inpainting, one mask file for each image or one for all.
        labels: One label or vector for each image or one for all. None takes the `.npz` file's.
        out: As for `sample_to_disk`.
        overwrite: Whether an existing file `out` may be replaced.
        **options: `strength`, the other options of `Model.inpaint`, and the fields of
            `DecodeSettings`.
    """
    images, conditions, options = read_labeled_images(model, paths, labels, options)
    output_format = check_sample_output(model, out, overwrite, len(images))
    masks = None
    if mask_paths is not None:
        if model.spec.generates_points:
            raise PGuideError("--masks are images, but the model generates points. Use Python.")
        if len(mask_paths) not in (1, len(images)):
            raise PGuideError(
                f"--masks has {len(mask_paths)} files for {len(images)} images. Pass one for each, "
                "or one for all."
            )
        masks = np.stack([_read_mask(path, model.spec.image_shape) for path in mask_paths])
    chunks = model.generate_edits(images, masks, conditions, **options)
    logger.info(f"Seed: {options.get('seed', DEFAULT_SEED)}. Another --seed gives other results.")
    return write_samples(model, chunks, conditions, out, output_format, overwrite)


def _read_mask(path: Path, image_shape: tuple[int, ...]) -> Bool[np.ndarray, "h w"]:
    """Read a mask, and resize and crop it as an image of the same size would be."""
    with wrap_errors(f"Cannot use the mask {path}", _MASK_HINT):
        image = decode_image(path.read_bytes(), DecodeSettings(background="black"))
        values = np.asarray(image.convert("L")) / 255
        if np.mean(np.abs(values - 0.5) < 0.4) > _MAX_GRAY_FRACTION:
            raise ValueError("it is not black and white")
        resized = preprocess_image(Image.fromarray(values > 0.5), get_image_size(image_shape), 1)
        mask = resized[..., 0] > 255 * _MIN_COVERAGE
        if not mask.any():
            raise ValueError(f"it has no white pixel at the model's size, {image_shape[:2]}")
    return mask
