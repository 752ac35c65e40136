"""The ADM U-Net (Dhariwal & Nichol 2021), as implemented in EDM (Karras et al. 2022)."""

import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from einops import rearrange, reduce
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from pguide_jax.models.conditioning import ConditionLike, embed_condition
from pguide_jax.models.kernels import (
    Conv,
    Dense,
    compute_attention,
    materialize_array,
    select_boundary_dtype,
)
from pguide_jax.models.layers import HEAD_SIZE, GroupNorm, upsample_nearest

_ZEROS = nn.initializers.zeros


def _downsample_mean(x: Float[Array, "n h w c"]) -> Float[Array, "n h/2 w/2 c"]:
    return reduce(x, "n (h 2) (w 2) c -> n h w c", "mean")


class Block(nn.Module):
    """A residual block that may change the resolution, with optional self-attention after it.

    With `scale_shift`, the embedding scales and shifts the second norm's output, as in ADM.
    Otherwise it is added to that norm's input, as in DDPM.
    """

    features: int
    dropout: float
    dtype: DTypeLike
    attention: bool = False
    resample: Callable[[Array], Array] | None = None
    head_size: int = HEAD_SIZE
    groups: int | None = None
    epsilon: float = 1e-5
    scale_shift: bool = True
    attention_norm: bool = True

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "n h w c"],
        embedding: Float[Array, "n e"],
        dropout_keys: PRNGKeyArray | None = None,
    ) -> Float[Array, "n h2 w2 features"]:
        conv = functools.partial(Conv, self.features, dtype=self.dtype)
        norm = functools.partial(GroupNorm, self.groups, self.epsilon)
        h = norm(name="norm_in")(x, activation=nn.silu)
        if self.resample:
            x, h = materialize_array(self.resample(x)), self.resample(h)
        h = conv(name="conv_in")(h, upsampled=self.resample is upsample_nearest)

        modulation = functools.partial(Dense, dtype=self.dtype, name="modulation")
        if self.scale_shift:
            scale, shift = jnp.split(modulation(2 * self.features)(embedding), 2, axis=-1)
        else:
            h += modulation(self.features)(embedding)[:, None, None]
            scale = shift = jnp.zeros(())
        activation: Callable[[Array], Array] = nn.silu
        if self.dropout and dropout_keys is not None:
            activation = self._create_dropout_activation(dropout_keys, h.shape[1:])
        h = norm(name="norm_out")(h, shift, scale, activation)
        h = conv(kernel_init=_ZEROS, name="conv_out")(h)

        if x.shape[-1] != self.features:
            x = Dense(self.features, dtype=self.dtype, name="skip")(x)
        x += h
        return x + self._apply_attention(x) if self.attention else x

    @nn.nowrap
    def _create_dropout_activation(
        self, keys: PRNGKeyArray, shape: tuple[int, ...]
    ) -> Callable[[Array], Array]:
        """Return SiLU followed by dropout, with a mask of `shape` for each of `keys`."""

        def sample_mask(key: PRNGKeyArray) -> Array:
            key = jax.random.fold_in(key, zlib.crc32(str(self.name).encode()))
            return jax.random.bernoulli(key, self.dropout, shape)

        is_dropped = jax.vmap(sample_mask)(keys)
        return lambda x: jnp.where(is_dropped, 0, nn.silu(x) / (1 - self.dropout))

    def _apply_attention(self, x: Float[Array, "n h w c"]) -> Float[Array, "n h w c"]:
        h = x
        if self.attention_norm:
            h = GroupNorm(self.groups, self.epsilon, name="attention_norm")(x)
        dense = Dense(3 * self.features, dtype=self.dtype, name="qkv")
        qkv = dense.compute_projections(
            h, lambda y: [y[..., i::3] for i in range(3)]
        )  # ADM interleaves them.
        heads = max(self.features // self.head_size, 1)
        heads = 1 if self.features % heads else heads
        q, k, v = (rearrange(y, "n h w (heads d) -> n (h w) heads d", heads=heads) for y in qkv)
        h = compute_attention(q, k, v).reshape(x.shape)
        return Dense(self.features, kernel_init=_ZEROS, dtype=self.dtype, name="attention_out")(h)


class UNet(nn.Module):
    """A convolutional velocity network.

    Dropout is active when `dropout_keys` has a key for each example, so that an example's mask
    does not depend on how the batch is partitioned.

    Attributes:
        num_classes: The number of classes, which is also the index of the null label.
        width: The base number of channels.
        multipliers: The channels of each resolution level, as multiples of `width`.
        blocks: The number of encoder blocks of each level.
        attention_at: The sides of the feature maps that have self-attention.
        patch_size: The side of the patches that are moved into channels first, which avoids the
            cost of the full resolution. It is 1 in ADM.
        dropout: The dropout rate.
        time_scale: The factor on t before its Fourier features.
        dtype: The dtype of the activations inside blocks.
        remat: Whether to recompute each block's activations in the backward pass.
    """

    num_classes: int
    width: int
    multipliers: Sequence[int]
    blocks: int
    attention_at: Sequence[int]
    patch_size: int = 1
    dropout: float = 0.0
    time_scale: float = 1.0
    dtype: DTypeLike = jnp.float32
    remat: bool = False

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "n h w c"],
        t: Float[Array, " n"],
        condition: ConditionLike,
        dropout_keys: PRNGKeyArray | None = None,
    ) -> Float[Array, "n h w c"]:
        embedding = embed_condition(
            t,
            condition,
            num_classes=self.num_classes,
            features=4 * self.width,
            fourier_features=self.width,
            time_scale=self.time_scale,
            learn_null=False,
            init_std=1.0,
        )

        def apply_block(h: Array, width: int, **options: Any) -> Array:
            block_class = nn.remat(Block) if self.remat else Block
            return block_class(width, self.dropout, self.dtype, **options)(
                h, embedding, dropout_keys
            )

        levels = [
            (level, self.width * multiplier) for level, multiplier in enumerate(self.multipliers)
        ]

        p = self.patch_size
        x = rearrange(x, "n (h p) (w q) c -> n h w (p q c)", p=p, q=p)
        boundary_conv = functools.partial(Conv, dtype=select_boundary_dtype(self.dtype))
        h = boundary_conv(levels[0][1], name="conv_in")(x).astype(self.dtype)
        skips = [h]
        for level, width in levels:
            if level > 0:
                h = apply_block(h, h.shape[-1], resample=_downsample_mean, name=f"down_{level}")
                skips.append(h)
            has_attention = h.shape[1] in self.attention_at
            for i in range(self.blocks):
                h = apply_block(h, width, attention=has_attention, name=f"encoder_{level}_{i}")
                skips.append(h)

        h = apply_block(h, h.shape[-1], attention=True, name="middle_0")
        h = apply_block(h, h.shape[-1], name="middle_1")

        for level, width in reversed(levels):
            has_attention = h.shape[1] in self.attention_at
            for i in range(self.blocks + 1):
                h = jnp.concatenate([h, skips.pop()], axis=-1)
                h = apply_block(h, width, attention=has_attention, name=f"decoder_{level}_{i}")
            if level > 0:
                h = apply_block(h, width, resample=upsample_nearest, name=f"up_{level}")

        h = GroupNorm(name="norm_out")(h, activation=nn.silu)
        h = boundary_conv(x.shape[-1], kernel_init=_ZEROS, name="conv_out")(h).astype(jnp.float32)
        return rearrange(h, "n h w (p q c) -> n (h p) (w q) c", p=p, q=p)
