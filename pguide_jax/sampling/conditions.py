"""Validation of what a sample is conditioned on: class labels, or vectors."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Shaped

from pguide_jax.config.sampling import MAX_IMAGES
from pguide_jax.errors import PGuideError, wrap_errors
from pguide_jax.models.conditioning import Condition
from pguide_jax.sampling.labels import NULL_NAME, Labels, resolve_labels
from pguide_jax.storage.model_spec import ModelSpec

# The validated form: class indices, (n,), or for a model without classes, vectors in the user's
# units, (n, size), or the null label's name, (n,).
Conditions = Shaped[np.ndarray, "n *size"]

_ARRAY_HINT = "Pass an array of numbers, (n, size)."
_MAX_STANDARD_SCORE = 1e4  # Beyond it, a vector is in other units than the training vectors.


def merge_condition_arguments(
    spec: ModelSpec, labels: Labels | None, conditions: ArrayLike | None
) -> Labels:
    """Return whichever of a method's arguments `labels` and `conditions` was passed."""
    if labels is not None and conditions is not None:
        raise PGuideError("labels and conditions are mutually exclusive. Pass one of them.")
    if labels is not None:
        return labels
    if conditions is None:
        raise PGuideError(f"This model needs {'conditions' if spec.vectors else 'labels'}.")
    return convert_vectors(conditions, spec)


def convert_vectors(conditions: ArrayLike, spec: ModelSpec) -> Any:
    """Return `conditions`, which may be traced, as an array (n, size) for a model of `spec`."""
    if spec.vectors is None:
        raise PGuideError(
            "This model was not trained on vectors, so it takes no conditions. Pass labels."
        )
    vectors: Any
    if isinstance(conditions, Array):
        vectors = conditions.astype(float)
    else:
        with wrap_errors("Cannot read conditions", _ARRAY_HINT):
            vectors = np.asarray(conditions)
            if vectors.dtype.kind not in "buif":
                raise ValueError(f"its dtype is {vectors.dtype}")
    size = spec.vectors.size
    if vectors.ndim == 1:  # One vector or, if a vector is one number, one for each image.
        vectors = vectors[:, None] if size == 1 else vectors[None]
    if vectors.shape[1:] != (size,) or not 1 <= len(vectors) <= MAX_IMAGES:
        raise PGuideError(
            f"conditions has shape {vectors.shape}, but this model takes vectors of length {size}. "
            f"Pass an array (n, {size}), with 1 to {MAX_IMAGES:,} rows."
        )
    return vectors


def validate_conditions(labels: Labels, spec: ModelSpec) -> Conditions:
    """Return the result of `merge_condition_arguments` as int32 or float32 `Conditions`."""
    if spec.vectors is None:
        return resolve_labels(labels, spec.class_names)
    with wrap_errors("Cannot read conditions", _ARRAY_HINT):
        values = np.atleast_1d(np.asarray(labels))
    if values.ndim == 1 and values.dtype.kind != "f":
        if set(values.tolist()) != {NULL_NAME}:
            raise PGuideError(
                f"This model is conditioned on vectors of length {spec.vectors.size}, and has no "
                f"classes. Pass conditions, or the label {NULL_NAME!r} for unconditional samples."
            )
        return np.full(len(values), NULL_NAME)
    with np.errstate(over="ignore"):
        vectors = np.asarray(convert_vectors(values, spec), np.float32)
        scores = np.abs(spec.vectors.standardize_vectors(vectors))
    if not (is_valid := scores <= _MAX_STANDARD_SCORE).all():
        row, column = np.argwhere(~is_valid)[0]
        raise PGuideError(
            f"conditions[{row}, {column}] is {vectors[row, column]:g}. Pass finite values in the "
            f"units of the training vectors, whose mean is {spec.vectors.mean[column]:.3g} there."
        )
    return vectors


def create_condition(conditions: Any, spec: ModelSpec) -> Condition:
    """Return the labels and any standardized vectors of validated or traced `conditions`."""
    if spec.vectors is None:
        return Condition(conditions)
    xp: Any = np if isinstance(conditions, np.ndarray) else jnp
    if conditions.ndim == 1:  # null labels
        vectors = xp.zeros((conditions.shape[0], spec.vectors.size), np.float32)
        return Condition(xp.ones(len(conditions), np.int32), vectors=vectors)
    labels = xp.zeros(conditions.shape[0], np.int32)
    return Condition(labels, vectors=spec.vectors.standardize_vectors(conditions))


def cycle_conditions(conditions: Conditions, count: int) -> Conditions:
    """Repeat or truncate `conditions` to `count` entries."""
    return conditions[np.arange(count) % len(conditions)]
