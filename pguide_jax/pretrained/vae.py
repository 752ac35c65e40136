"""Stable Diffusion's VAE (Rombach et al. 2022)."""

import functools
from collections.abc import Sequence
from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pguide_jax.flow.gaussian import Gaussian
from pguide_jax.models import layers
from pguide_jax.models.kernels import Conv, Dense, compute_attention
from pguide_jax.models.layers import upsample_nearest

GroupNorm = functools.partial(layers.GroupNorm, epsilon=1e-6)


class ResidualBlock(nn.Module):
    """A residual block of two convolutions, computed in the dtype of its input."""

    features: int
    groups: int

    @nn.compact
    def __call__(self, x: Float[Array, "n h w c"]) -> Float[Array, "n h w features"]:
        h = nn.silu(GroupNorm(self.groups, name="norm_in")(x))
        h = Conv(self.features, dtype=x.dtype, name="conv_in")(h)
        h = nn.silu(GroupNorm(self.groups, name="norm_out")(h))
        h = Conv(self.features, dtype=x.dtype, name="conv_out")(h)
        if x.shape[-1] != self.features:
            x = Dense(self.features, dtype=x.dtype, name="skip")(x)
        return x + h


class AttentionBlock(nn.Module):
    """Residual single-head self-attention."""

    groups: int

    @nn.compact
    def __call__(self, x: Float[Array, "n h w c"]) -> Float[Array, "n h w c"]:
        n, *_, width = x.shape
        h = GroupNorm(self.groups, name="attention_norm")(x).reshape(n, -1, 1, width)
        dense = functools.partial(Dense, width, x.dtype)
        h = compute_attention(*(dense(name=name)(h) for name in ("query", "key", "value")))
        return x + dense(name="attention_out")(h).reshape(x.shape)


class MiddleBlock(nn.Module):
    """Self-attention between two residual blocks."""

    groups: int

    @nn.compact
    def __call__(self, x: Float[Array, "n h w c"]) -> Float[Array, "n h w c"]:
        x = ResidualBlock(x.shape[-1], self.groups, name="block_0")(x)
        x = AttentionBlock(self.groups, name="attention")(x)
        return ResidualBlock(x.shape[-1], self.groups, name="block_1")(x)


class Encoder(nn.Module):
    """Maps images in [−1, 1] to the posterior distribution of their unscaled latents.

    Attributes:
        widths: The number of channels at each resolution, from the highest to the lowest.
        blocks: The number of residual blocks at each resolution.
        groups: The number of groups in each group norm.
        channels: The number of latent channels.
        attention_levels: The indices into `widths` at which attention follows each residual block.
    """

    widths: Sequence[int]
    blocks: int
    groups: int
    channels: int
    attention_levels: Sequence[int] = ()
    dtype: ClassVar[DTypeLike] = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "n h w 3"]) -> Gaussian:
        h = Conv(self.widths[0], name="conv_in")(x)
        for level, width in enumerate(self.widths):
            for i in range(self.blocks):
                h = ResidualBlock(width, self.groups, name=f"block_{level}_{i}")(h)
                if level in self.attention_levels:
                    h = AttentionBlock(self.groups, name=f"attention_{level}_{i}")(h)
            if level < len(self.widths) - 1:
                h = Conv(width, stride=2, padding=((0, 1), (0, 1)), name=f"resample_{level}")(h)
        h = MiddleBlock(self.groups, name="middle")(h)
        h = nn.silu(GroupNorm(self.groups, name="norm_out")(h))
        h = Conv(2 * self.channels, name="conv_out")(h)
        mean, log_variance = jnp.split(nn.Dense(2 * self.channels, name="latent")(h), 2, axis=-1)
        return Gaussian(mean, jnp.exp(jnp.clip(log_variance, -30, 20) / 2))


class Decoder(nn.Module):
    """Maps unscaled latents to images that are approximately in [−1, 1].

    Attributes:
        widths: As in `Encoder`.
        blocks: As in `Encoder`. The decoder has one more block at each resolution.
        groups: As in `Encoder`.
        dtype: The dtype of the middle and upsampling blocks.
        attention_levels: As in `Encoder`, but counted from the lowest resolution.
    """

    widths: Sequence[int]
    blocks: int
    groups: int
    dtype: DTypeLike = jnp.float32
    attention_levels: Sequence[int] = ()

    @nn.compact
    def __call__(self, z: Float[Array, "n h w c"]) -> Float[Array, "n height width 3"]:
        h = Conv(self.widths[-1], name="conv_in")(nn.Dense(z.shape[-1], name="latent")(z))
        h = MiddleBlock(self.groups, name="middle")(h.astype(self.dtype))
        for level, width in enumerate(reversed(self.widths)):
            for i in range(self.blocks + 1):
                h = ResidualBlock(width, self.groups, name=f"block_{level}_{i}")(h)
                if level in self.attention_levels:
                    h = AttentionBlock(self.groups, name=f"attention_{level}_{i}")(h)
            if level < len(self.widths) - 1:
                h = Conv(width, dtype=h.dtype, name=f"resample_{level}")(
                    upsample_nearest(h), upsampled=True
                )
        return Conv(3, name="conv_out")(nn.silu(GroupNorm(self.groups, name="norm_out")(h)))
