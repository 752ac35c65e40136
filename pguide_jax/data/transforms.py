"""Conversions between uint8 pixels, model space (floats in [−1, 1]) and Pillow images."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8
from PIL import Image


def to_model_space[A: (np.ndarray, Array)](images: A) -> A:
    """Map `images` of any shape from [0, 255] to float32 in [−1, 1]."""
    return images.astype(np.float32) / 127.5 - 1


def to_pixels(x: Float[Array | np.ndarray, "..."]) -> UInt8[Array, "..."]:
    """Map `x` from [−1, 1] to uint8 in [0, 255], with rounding and clipping."""
    return jnp.clip(jnp.round((x + 1) * 127.5), 0, 255).astype(jnp.uint8)


def to_pillow(image: UInt8[np.ndarray, "h w c"]) -> Image.Image:
    """Return `image` in the mode L, RGB or RGBA, depending on its channel count."""
    return Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image)
