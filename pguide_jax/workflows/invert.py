"""The `invert` command: write the noise from which a model generates existing images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pguide_jax.errors import PGuideError
from pguide_jax.io.atomic import check_new_file, write_atomically
from pguide_jax.sampling.labels import Labels
from pguide_jax.sampling.model import Model
from pguide_jax.sampling.outputs import create_condition_arrays
from pguide_jax.workflows.image_inputs import read_labeled_images


def invert_to_disk(
    model: Model,
    paths: Sequence[Path],
    labels: Labels | None,
    out: Path,
    overwrite: bool,
    **options: Any,
) -> Path:
    """Invert images, write their `noise` and conditions to an `.npz` file, and return its path.

    Args:
        model: The model.
        paths: Image files, or one `.npz` file from `pguide sample`.
        labels: One label or vector for each image or one for all. None takes the `.npz` file's.
        out: The output file.
        overwrite: Whether `out` may be replaced.
        **options: The options of `Model.invert` and the fields of `DecodeSettings`.
    """
    check_npz_output(out, overwrite)
    images, conditions, options = read_labeled_images(model, paths, labels, options)
    noise = model.invert(images, conditions, **options)
    return write_arrays(out, {"noise": noise} | create_condition_arrays(conditions), overwrite)


def check_npz_output(out: Path, overwrite: bool) -> None:
    """Reject `out` unless it is an `.npz` file that is new, or that `overwrite` may replace."""
    if out.suffix.lower() != ".npz":
        raise PGuideError(f"--out={out} must end with .npz, because the result is a set of arrays.")
    check_new_file(out, overwrite)


def write_arrays(out: Path, arrays: dict[str, Any], overwrite: bool) -> Path:
    """Write the named `arrays` to the `.npz` file `out` atomically, and return its path."""

    def write_file(path: Path) -> None:
        with path.open("wb") as file:
            np.savez(file, **arrays)

    return write_atomically(out, write_file, replace=overwrite)
