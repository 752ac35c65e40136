"""The files that commands read and write beside images: labels, vectors and noise."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, UInt8

from pguide_jax.config.decoding import DecodeSettings
from pguide_jax.config.image_size import get_image_size
from pguide_jax.data.decoding import read_image_files
from pguide_jax.errors import PGuideError, wrap_errors
from pguide_jax.sampling.conditions import (
    Conditions,
    convert_vectors,
    cycle_conditions,
    validate_conditions,
)
from pguide_jax.sampling.labels import Labels
from pguide_jax.sampling.model import Model
from pguide_jax.sampling.outputs import VECTORS_KEY
from pguide_jax.storage.loading import read_provenance


def read_labeled_images(
    model: Model, paths: Sequence[Path], labels: Labels | None, options: dict[str, Any]
) -> tuple[np.ndarray, Conditions, dict[str, Any]]:
    """Read existing images, and determine the condition of each.

    Args:
        model: The model.
        paths: Image files, or one `.npz` file from `pguide sample`.
        labels: One label or vector for each image or one for all. None takes the `.npz` file's.
        options: A command's options, which may include the fields of `DecodeSettings`.

    Returns:
        The images at the model's size, their conditions, and `options` without those fields.
    """
    options = dict(options)
    overrides = {name: options.pop(name, None) for name in DecodeSettings.model_fields}
    decoding = DecodeSettings.parse_values(overrides, "option").resolve_decoding(
        read_provenance(model.spec, model.directory).decoding
    )
    if len(paths) == 1 and paths[0].suffix.lower() == ".npz":
        images, stored_labels = _read_array_and_labels(
            paths[0], "arr_0", "arr_1", "`pguide sample` without --trajectory"
        )
    else:
        images, stored_labels = _read_images(paths, model, decoding), None

    labels = stored_labels if labels is None else labels
    if labels is None:
        if model.spec.vectors:
            raise PGuideError("The images have no vectors. Pass them with --conditions.")
        if model.num_classes > 1:
            raise PGuideError("The images have no labels. Pass their classes with --labels.")
        labels = [0]
    conditions = broadcast_conditions(len(images), validate_conditions(labels, model.spec))
    return images, conditions, options


def broadcast_conditions(count: int, conditions: Conditions) -> Conditions:
    """Return a condition for each of `count` images, from `count` `conditions` or a single one."""
    if len(conditions) not in (1, count):
        raise PGuideError(
            f"There are {len(conditions)} {'labels' if conditions.ndim == 1 else 'vectors'} for "
            f"{count} images. Pass one for each, or one for all."
        )
    return cycle_conditions(conditions, count)


def read_vector_file(path: Path, model: Model) -> Conditions:
    """Return the validated vectors in the `.npy` file `path`, for `model`."""
    hint = "It must be an array of numbers, (n, size), from numpy.save."
    with wrap_errors(f"Cannot read {path}", hint):
        vectors = np.lib.format.open_memmap(path, "r")  # Its shape is checked before it is read.
    return validate_conditions(convert_vectors(vectors, model.spec), model.spec)


def read_noise(path: Path) -> tuple[Float[np.ndarray, "n *shape"], Conditions | None]:
    """Return the noise in a file of `pguide invert`, and its labels or vectors if it has any."""
    return _read_array_and_labels(path, "noise", "labels", "`pguide invert`")


def _read_array_and_labels(
    path: Path, key: str, labels_key: str, command: str
) -> tuple[np.ndarray, Any]:
    hint = f"It must be an .npz with an array {key!r}, as {command} writes."
    with wrap_errors(f"Cannot read {path}", hint), np.load(path, allow_pickle=False) as arrays:
        if (values := arrays[key]).dtype.kind not in "uif" or not len(values):
            raise ValueError(f"{key} is empty or not numeric")
        return values, arrays.get(VECTORS_KEY, arrays.get(labels_key))


def _read_images(
    paths: Sequence[Path], model: Model, decoding: DecodeSettings
) -> UInt8[np.ndarray, "n h w c"]:
    if model.spec.generates_points:
        raise PGuideError(
            "The model generates points, not images. Pass an .npz from `pguide sample`."
        )
    shape = model.spec.image_shape
    return read_image_files(paths, get_image_size(shape), shape[2], decoding)
