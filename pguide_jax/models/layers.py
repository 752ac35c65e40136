"""Layers that the networks share."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from einops import repeat
from jax.typing import ArrayLike
from jaxtyping import Array, Float, UInt8

from pguide_jax.models.kernels import fuse_elementwise, round_gradient

HEAD_SIZE = 64


def apply_modulation(
    x: Float[Array, "n *space c"], shift: Float[Array, "n c"], scale: Float[Array, "n c"]
) -> Float[Array, "n *space c"]:
    """Return FiLM, x·(1 + scale) + shift, with `shift` and `scale` broadcast over positions."""
    spatial_axes = tuple(range(1, x.ndim - 1))
    return x * (1 + jnp.expand_dims(scale, spatial_axes)) + jnp.expand_dims(shift, spatial_axes)


class GroupNorm(nn.Module):
    """Group normalization in float32, followed by optional FiLM and an elementwise `activation`.

    The norm and FiLM are folded into one multiply-add, which `nn.GroupNorm` does not do.
    """

    groups: int | None = None  # by default at most 32, of at least 4 channels each
    epsilon: float = 1e-5

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "n h w c"],
        shift: Float[ArrayLike, "n c"] = 0.0,
        scale: Float[ArrayLike, "n c"] = 0.0,
        activation: Callable[[Array], Array] = jax.nn.identity,
    ) -> Float[Array, "n h w c"]:
        n, *_, channels = x.shape
        max_groups = min(32, channels // 4)
        groups = self.groups or max(g for g in range(1, max_groups + 1) if channels % g == 0)
        values = x.astype(jnp.float32)

        def compute_group_mean(y: Float[Array, "n h w c"]) -> Float[Array, "n c"]:
            means = y.mean(axis=(1, 2)).reshape(n, groups, -1).mean(axis=-1)
            return jnp.repeat(means, channels // groups, axis=-1)

        mean = compute_group_mean(values)
        variance = jnp.maximum(compute_group_mean(values * values) - mean * mean, 0)
        gain = self.param("scale", nn.initializers.ones, (channels,))
        gain *= jax.lax.rsqrt(variance + self.epsilon)
        bias = self.param("bias", nn.initializers.zeros, (channels,)) - mean * gain
        gain, bias = gain + gain * scale, bias + bias * scale + shift

        def apply_affine(x: Array, gain: Array, bias: Array) -> Array:
            y = x.astype(jnp.float32) * gain[:, None, None] + bias[:, None, None]
            return activation(round_gradient(y, x.dtype))

        return fuse_elementwise(apply_affine, x.dtype)(x, gain, bias)


def normalize_for_imagenet(images: UInt8[Array, "n h w c"]) -> Float[Array, "n h w 3"]:
    """Standardize grayscale or RGB `images` by ImageNet's channel statistics, to (n, h, w, 3)."""
    return (images / 255 - jnp.array([0.485, 0.456, 0.406])) / jnp.array([0.229, 0.224, 0.225])


def upsample_nearest(x: Float[Array, "n h w c"]) -> Float[Array, "n 2*h 2*w c"]:
    """Upsample `x` by a factor of 2 in height and width, by nearest-neighbor interpolation."""
    return repeat(x, "n h w c -> n (h 2) (w 2) c")
