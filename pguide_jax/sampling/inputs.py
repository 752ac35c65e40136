"""Host-side validation of the arrays and guidance options that callers pass to a model."""

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float, Int, Shaped

from pguide_jax.data.transforms import to_model_space
from pguide_jax.errors import PGuideError
from pguide_jax.flow.gaussian import MAX_MIXED_STD_RATIO, mix_densities
from pguide_jax.io.console import logger
from pguide_jax.models.conditioning import Condition
from pguide_jax.models.vector_prior import Prior
from pguide_jax.sampling.autoencoder import Autoencoder
from pguide_jax.sampling.conditions import create_condition, cycle_conditions, validate_conditions
from pguide_jax.sampling.labels import Labels
from pguide_jax.sampling.options import SamplingOptions
from pguide_jax.storage.model_spec import ModelSpec

# A state in model space stays far below this, and a typical float image in [0, 255] exceeds it.
_MAX_PIXEL_STATE = 32


def check_shape(
    name: str, actual_shape: tuple[int, ...], count: int, shape: tuple[int, ...]
) -> None:
    """Reject the argument `name` unless its `actual_shape` is (count, *shape)."""
    if actual_shape != (expected := (count, *shape)):
        raise PGuideError(
            f"{name} has shape {actual_shape}. For {count} examples, pass {expected}."
        )


def validate_floats(
    name: str, values: ArrayLike, count: int, shape: tuple[int, ...]
) -> Float[np.ndarray, "n *shape"]:
    """Return the argument `name` as float32, if its `values` are finite and (count, *shape)."""
    array = np.asarray(values, np.float32)
    check_shape(name, array.shape, count, shape)
    if not np.isfinite(array).all():
        raise PGuideError(f"{name} contains NaN or infinity. Pass finite values.")
    return array


def validate_examples(
    images: ArrayLike, labels: Labels, spec: ModelSpec, name: str = "images"
) -> tuple[Shaped[np.ndarray, "n *shape"], Condition]:
    """Validate existing images and their labels or vectors.

    Args:
        images: uint8 images, (n, *spec.image_shape), or float states, (n, *spec.shape). A single
            channel may be omitted.
        labels: One label or vector for each image, or one for all.
        spec: The model's spec.
        name: The name of the argument `images`, for error messages.

    Returns:
        The images as uint8 or float32 with their channel axis, and their conditions.
    """
    array, conditions = np.asarray(images), validate_conditions(labels, spec)
    if array.ndim == 3 and spec.image_shape[2:] == (1,) and array.shape != spec.image_shape:
        array = array[..., None]
    if len(conditions) == 1 and array.ndim == len(spec.shape) + 1 and len(array):
        conditions = cycle_conditions(conditions, len(array))
    condition = create_condition(conditions, spec)
    check_null_label(np.asarray(condition.labels), spec)
    if array.dtype == np.uint8 and not spec.generates_points:
        check_shape(name, array.shape, len(conditions), spec.image_shape)
        return array, condition
    states = validate_floats(f"{name} (as float states)", array, len(conditions), spec.shape)
    if spec.generates_pixels and (array.dtype.kind != "f" or states.max() > _MAX_PIXEL_STATE):
        raise PGuideError(
            f"{name} has {array.dtype} values up to {states.max():g}. "
            "Pass uint8 pixels, or floats with −1 as black and 1 as white."
        )
    return states, condition


def convert_to_states(
    images: Shaped[np.ndarray, "n *shape"], vae: Autoencoder | None
) -> Float[np.ndarray, "n *shape"]:
    """Return `images` from `validate_examples` in model space. Latents are the posterior's mean."""
    if images.dtype != np.uint8:
        return images
    return vae.encode_images(images)[:, 0] if vae else to_model_space(images)


def get_max_label(spec: ModelSpec, sde_noise: float = 0) -> int:
    """Return the null label if a model can sample it at `sde_noise`, or else the last class."""
    null_label = len(spec.class_names)
    lacks_score = sde_noise and spec.prior_kind != "standard"
    return null_label - 1 if spec.conditioning == "labels" or lacks_score else null_label


def check_null_label(labels: Int[np.ndarray, " n"], spec: ModelSpec, sde_noise: float = 0) -> None:
    """Reject the null label among the class indices `labels`, if it exceeds `get_max_label`."""
    if labels.max() > get_max_label(spec):
        raise PGuideError(
            f"This model was not trained on the null label ({labels.max()}). Pass a class, "
            "or train with train.label_dropout > 0."
        )
    if labels.max() > get_max_label(spec, sde_noise):
        raise PGuideError(
            f"sde_noise={sde_noise:g} needs a score, and with a learned prior the null "
            "label's field gives none. Pass class labels, or set sde_noise to 0."
        )


def check_guidance_limits(
    options: SamplingOptions,
    labels: Int[np.ndarray, " n"],
    prior: Prior,
    spec: ModelSpec,
) -> None:
    """Warn where guidance has no effect on `labels`, and reject what is undefined for them.

    Args:
        options: The options of the call. Only explicit ones are reported as having no effect.
        labels: Class indices, (n,).
        prior: The model's prior, (classes + 1, *shape).
        spec: The model's spec.
    """
    null_label = len(spec.class_names)
    counts = np.bincount(labels, minlength=null_label + 1)
    check_null_label(labels, spec, options.sde_noise)
    if options.start_time and options.w_cfg != 1 and not len(options.cfg_step_indices):
        logger.warning(
            f"w_cfg has no effect: cfg_interval={options.cfg_interval} contains no step of an "
            f"edit that starts at t = {options.start_time:g}."
        )
    # Only autoguidance needs no class.
    scale_names = [
        name for name in options.active_scale_names if name in options.explicit_names - {"w_auto"}
    ]
    if scale_names and counts[null_label] == len(labels):
        logger.warning(
            f"{scale_names[0]} has no effect: the null label has no class to guide toward."
        )
    has_unit_std = spec.prior_kind == "mean" or spec.has_offsets
    for name in ("mean_only", "distribution_level"):
        if has_unit_std and name in options.explicit_names and getattr(options, name):
            logger.warning(
                f"{name} has no effect: this model's prior has σ = 1, so every kind of steering "
                "is the same (Eq. 65)."
            )
    classes = np.flatnonzero(counts[:null_label])
    if options.distribution_level and len(classes):
        _, is_bounded = mix_densities(
            prior.select_entries(classes), prior.select_entries(null_label), options.w, min_std=0
        )
        is_bounded_flat = np.asarray(is_bounded).reshape(len(classes), -1)
        bounded_count = int(counts[classes] @ is_bounded_flat.sum(axis=1))
        if bounded_count:
            logger.warning(
                f"Distribution-level CFG at w={options.w:g} has no Gaussian, or one over "
                f"{MAX_MIXED_STD_RATIO} times too wide, for {bounded_count:,} of "
                f"{counts[classes].sum() * is_bounded_flat.shape[1]:,} elements. They are bounded "
                "to their class's prior."
            )
