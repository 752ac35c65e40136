"""Image-to-image editing and inpainting: sampling from a partly noised image, under a mask."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
from einops import reduce
from jax.typing import ArrayLike
from jaxtyping import Bool

from pguide_jax.config.editing import MIN_INPAINTING_STEPS, EditSettings
from pguide_jax.errors import PGuideError
from pguide_jax.sampling import inputs
from pguide_jax.sampling.chunks import ChunkRunner
from pguide_jax.sampling.labels import Labels
from pguide_jax.sampling.options import SamplingOptions
from pguide_jax.sampling.sampler import Chunk
from pguide_jax.sampling.samples import Samples
from pguide_jax.storage.model_spec import ModelSpec


def generate_edits(
    runner: ChunkRunner,
    images: ArrayLike,
    masks: ArrayLike | None,
    labels: Labels,
    strength: float,
    arguments: dict[str, Any],
) -> Iterator[Samples]:
    """Validate the arguments of `Model.inpaint`, and return an iterator over its chunks.

    If `masks` is None, they are those of `Model.edit`.
    """
    spec, arguments = runner.spec, dict(arguments)
    noise = arguments.pop("noise", None)
    strength = EditSettings.parse_values({"strength": strength}, "argument").strength
    options = _resolve_options(spec, strength, masks is not None, arguments)
    images, condition = inputs.validate_examples(images, labels, spec)
    if noise is not None:
        noise = inputs.validate_floats("noise", noise, len(images), spec.shape)
    if masks is not None:
        masks = _validate_masks(masks, images.shape)
    if strength == 0:
        masks = np.broadcast_to(False, images.shape)

    state_masks, is_encoded = masks, spec.latents is not None and images.dtype == np.uint8
    if masks is not None and is_encoded:
        # A latent is generated if any of its pixels is.
        pattern = "n (h rows) (w columns) c -> n h w 1"
        height, width, *_ = list(spec.shape)
        state_masks = reduce(masks, pattern, "any", h=height, w=width)
    states = inputs.convert_to_states(images, runner.vae)
    chunk = Chunk.from_condition(condition, noise=noise, states=states, masks=state_masks)
    chunks = runner.generate_samples(chunk, options, count_passes=True)
    if masks is not None and is_encoded and options.decode:
        return _restore_known_pixels(chunks, images, masks)
    return chunks


def _restore_known_pixels(
    chunks: Iterator[Samples], images: np.ndarray, masks: Bool[np.ndarray, "n *shape"]
) -> Iterator[Samples]:
    """Copy `images` outside `masks`, since the VAE's round trip changes every pixel."""
    end = 0
    for chunk in chunks:
        start, end = end, end + len(chunk.images)
        composite = np.where(masks[start:end], chunk.images, images[start:end])
        yield dataclasses.replace(chunk, images=composite)


def _resolve_options(
    spec: ModelSpec, strength: float, has_masks: bool, arguments: dict[str, Any]
) -> SamplingOptions:
    if has_masks and arguments.get("steps") is None:
        arguments["steps"] = max(spec.sampling.steps, MIN_INPAINTING_STEPS)
    options = SamplingOptions.resolve_arguments(spec, arguments)
    if options.trajectory:
        raise PGuideError("edit and inpaint return only images. Remove trajectory.")
    if has_masks and strength == 1 and len(options.times) == 2:
        raise PGuideError(
            f"With steps={options.steps}, the network's only input is noise, so the result would "
            "ignore the pixels outside the mask. Increase steps."
        )
    # At a strength of 0, an empty mask keeps the images, because the time grid would be empty.
    return options.start_at(1 - strength) if 0 < strength < 1 else options


def _validate_masks(masks: ArrayLike, shape: tuple[int, ...]) -> Bool[np.ndarray, "n *shape"]:
    """Return `masks` as booleans, broadcast to the `shape` of the images."""
    array = np.asarray(masks)
    if array.dtype != bool:
        white = 255 if array.dtype == np.uint8 and array.max(initial=0) > 1 else 1
        if array.dtype.kind not in "uif" or not np.isin(array, (0, white)).all():
            raise PGuideError(
                f"masks has {array.dtype} values other than 0 and {white}. Pass booleans that are "
                "True where pixels are generated, such as masks > 127."
            )
    count, *sides = shape[:3]
    actual_shape, valid_shapes = array.shape, [shape, (1, *shape[1:]), shape[1:]]
    if len(shape) == 4:
        batch_shapes = [(count, *sides), (1, *sides), tuple(sides)]
        if actual_shape in batch_shapes:
            array = array[..., None]
        valid_shapes += [(*batch_shape, 1) for batch_shape in batch_shapes]
    if array.shape not in valid_shapes:
        raise PGuideError(
            f"masks has shape {actual_shape}, but images has shape {shape}. Pass {shape[:3]}, or "
            f"{tuple(sides)} for one mask for all images."
        )
    return np.broadcast_to(array != 0, shape)
