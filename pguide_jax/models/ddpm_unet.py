"""The U-Net of DDPM (Ho et al. 2020), with the options of diffusers' `UNet2DModel`."""

import functools
from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from pguide_jax.models.conditioning import ConditionLike, embed_condition
from pguide_jax.models.kernels import Conv, select_boundary_dtype
from pguide_jax.models.layers import GroupNorm, upsample_nearest
from pguide_jax.models.unet import Block


class DDPMUNet(nn.Module):
    """A U-Net that, unlike `UNet`, changes the resolution with plain convolutions.

    Attributes:
        num_classes: The number of classes, which is also the index of the null label.
        widths: The channels of each resolution level, from the highest resolution to the lowest.
        blocks: The number of encoder blocks of each level.
        encoder_attention: The indices of the levels whose encoder blocks have self-attention.
        decoder_attention: The same for the decoder blocks.
        middle_attention: Whether there is self-attention between the two middle blocks.
        middle_attention_norm: Whether a group norm precedes it.
        head_size: The channels of an attention head, or 0 for a single head.
        groups: The number of groups of each group norm.
        epsilon: The constant that a group norm adds to the variance.
        scale_shift: As in `Block`.
        downsample_padding: The zeros above and to the left of a strided convolution's input.
        embedding_width: The size of the condition embedding.
        frequency_shift: As in `compute_frequencies`.
        dropout: The dropout rate, which is active as in `UNet`.
        dtype: The dtype of the activations inside blocks.
        remat: Whether to recompute each block's activations in the backward pass.
    """

    num_classes: int
    widths: Sequence[int]
    blocks: int
    encoder_attention: Sequence[int]
    decoder_attention: Sequence[int]
    middle_attention: bool
    middle_attention_norm: bool
    head_size: int
    groups: int
    epsilon: float
    scale_shift: bool
    downsample_padding: int
    embedding_width: int
    frequency_shift: float
    dropout: float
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
            features=self.embedding_width,
            fourier_features=self.widths[0],
            frequency_shift=self.frequency_shift,
        )

        def apply_block(h: Array, width: int, attention: bool, name: str) -> Array:
            block = (nn.remat(Block) if self.remat else Block)(
                width,
                self.dropout,
                self.dtype,
                attention,
                head_size=self.head_size or width,
                groups=self.groups,
                epsilon=self.epsilon,
                scale_shift=self.scale_shift,
                attention_norm=self.middle_attention_norm or name != "middle_0",
                name=name,
            )
            return block(h, embedding, dropout_keys)

        conv = functools.partial(Conv, dtype=self.dtype)
        boundary_conv = functools.partial(Conv, dtype=select_boundary_dtype(self.dtype))
        h = boundary_conv(self.widths[0], name="conv_in")(x).astype(self.dtype)
        skips = [h]
        for level, width in enumerate(self.widths):
            for i in range(self.blocks):
                h = apply_block(h, width, level in self.encoder_attention, f"encoder_{level}_{i}")
                skips.append(h)
            if level < len(self.widths) - 1:
                padding = ((self.downsample_padding, 1),) * 2
                h = conv(width, stride=2, padding=padding, name=f"down_{level}")(h)
                skips.append(h)

        h = apply_block(h, self.widths[-1], self.middle_attention, "middle_0")
        h = apply_block(h, self.widths[-1], False, "middle_1")

        for level, width in reversed(list(enumerate(self.widths))):
            for i in range(self.blocks + 1):
                h = jnp.concatenate([h, skips.pop()], axis=-1)
                h = apply_block(h, width, level in self.decoder_attention, f"decoder_{level}_{i}")
            if level > 0:
                h = conv(width, name=f"up_{level}")(upsample_nearest(h), upsampled=True)

        h = GroupNorm(self.groups, self.epsilon, name="norm_out")(h, activation=nn.silu)
        conv_out = boundary_conv(x.shape[-1], kernel_init=nn.initializers.zeros, name="conv_out")
        return conv_out(h).astype(jnp.float32)
