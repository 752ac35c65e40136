"""Conversion between images and VAE latents, in chunks that bound the memory."""

import functools
from collections.abc import Iterator

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree, Shaped, UInt8

from pguide_jax.data.sources.latents import LatentSpace
from pguide_jax.data.transforms import to_model_space, to_pixels
from pguide_jax.models.kernels import use_fast_kernels
from pguide_jax.models.networks import apply_network
from pguide_jax.pretrained.vae_loading import ComponentName, VaeComponent, read_vae
from pguide_jax.runtime.batching import map_chunks
from pguide_jax.runtime.process import outer_jit
from pguide_jax.runtime.sharding import put_on_devices

# Four images of 256×256, for which Stable Diffusion's decoder needs about 1 GB.
_PIXELS_PER_DEVICE = 2**18


@functools.partial(outer_jit, static_argnames="network")
def _encode_chunk(network: nn.Module, params: PyTree, scale: float, images: Array) -> Array:
    with use_fast_kernels():
        return scale * jnp.stack(apply_network(network, params, to_model_space(images)), axis=1)


def decode_latents(
    network: nn.Module, params: PyTree, scale: float, latents: Array, pixels: bool
) -> Array:
    """Decode a batch of latents. This function can be traced.

    Args:
        network: The VAE's decoder.
        params: Its parameters.
        scale: The factor that `latents` were multiplied by when they were encoded.
        latents: Scaled latents, (n, h, w, c).
        pixels: Whether to return uint8 pixels, or else floats in model space.

    Returns:
        The images, (n, height, width, 3).
    """
    x = apply_network(network, params, latents / scale)
    return to_pixels(x) if pixels else x


@functools.partial(outer_jit, static_argnames=("network", "pixels"))
def _decode_chunk(
    network: nn.Module, params: PyTree, scale: float, z: Array, pixels: bool
) -> Array:
    with use_fast_kernels():
        return decode_latents(network, params, scale, z, pixels)


class Autoencoder:
    """The VAE of a latent space. The encoder and the decoder are each loaded on first use."""

    def __init__(self, space: LatentSpace, dtype: DTypeLike = jnp.float32) -> None:
        self.space = space
        self._decoder_dtype = dtype  # Latents are stored, so the encoder always uses float32.
        self._components: dict[ComponentName, VaeComponent] = {}

    def encode_images(
        self, images: UInt8[np.ndarray, "n height width 3"]
    ) -> Float[np.ndarray, "n 2 h w c"]:
        """Return the mean and the standard deviation, on axis 1, of the images' scaled latents."""
        encode = functools.partial(_encode_chunk, *self.load_component("encoder"), self.space.scale)
        batch_size = _compute_batch_size(*images.shape[1:3])
        return np.concatenate(list(map_chunks(encode, images, batch_size)))

    def decode_chunks(
        self, latents: Float[np.ndarray, "n h w c"], *, pixels: bool = True
    ) -> Iterator[Shaped[np.ndarray, "chunk height width 3"]]:
        """Yield the images of scaled `latents`: uint8, or the decoder's floats if not `pixels`."""
        decode = functools.partial(
            _decode_chunk, *self.load_component("decoder"), self.space.scale, pixels=pixels
        )
        sides = (self.space.factor * side for side in latents.shape[1:3])
        return map_chunks(decode, latents, _compute_batch_size(*sides))

    def load_component(self, name: ComponentName) -> VaeComponent:
        """Return the encoder or the decoder. Call it before long work to detect a missing VAE."""
        if name not in self._components:
            network, params = read_vae(self.space, name)
            if name == "decoder":
                network = network.clone(dtype=self._decoder_dtype)
            self._components[name] = VaeComponent(network, put_on_devices(params))
        return self._components[name]


def _compute_batch_size(height: int, width: int) -> int:
    return max(_PIXELS_PER_DEVICE // (height * width), 1)
