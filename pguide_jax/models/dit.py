"""The diffusion transformer (Peebles & Xie 2023), and LightningDiT (Yao et al. 2025)."""

import functools

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pguide_jax.models import kernels
from pguide_jax.models.conditioning import Condition, ConditionLike, embed_condition
from pguide_jax.models.embeddings import (
    compute_grid_angles,
    compute_position_embedding,
)
from pguide_jax.models.kernels import compute_attention
from pguide_jax.models.layers import apply_modulation

Dense = functools.partial(kernels.Dense, kernel_init=nn.initializers.xavier_uniform())
ZeroDense = functools.partial(kernels.Dense, kernel_init=nn.initializers.zeros)


def apply_rope(
    x: Float[Array, "n tokens heads d"], angles: Float[np.ndarray, "tokens d/2"]
) -> Float[Array, "n tokens heads d"]:
    """Rotate each pair of adjacent channels of `x` by its entry of `angles`, in every head."""
    cos, sin = np.cos(angles)[:, None], np.sin(angles)[:, None]
    even, odd = rearrange(x, "... (d pair) -> pair ... d", pair=2)
    rotated = jnp.stack([even * cos - odd * sin, even * sin + odd * cos], axis=-1)
    return rotated.reshape(x.shape).astype(x.dtype)


def _create_norm(lightning: bool, name: str) -> nn.Module:
    if lightning:
        return nn.RMSNorm(dtype=jnp.float32, name=name)
    return kernels.create_layer_norm(name)


class Block(nn.Module):
    """Attention and an MLP, each modulated and gated by the condition embedding (adaLN-Zero)."""

    heads: int
    lightning: bool
    qk_norm: bool
    grid: tuple[int, int]
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self, x: Float[Array, "n tokens width"], embedding: Float[Array, "n width"]
    ) -> Float[Array, "n tokens width"]:
        modulation = ZeroDense(6 * x.shape[-1], dtype=self.dtype, name="modulation")(embedding)
        shift1, scale1, gate1, shift2, scale2, gate2 = jnp.split(modulation, 6, axis=-1)
        h = apply_modulation(_create_norm(self.lightning, "attention_norm")(x), shift1, scale1)
        x += gate1[:, None] * self._apply_attention(h)
        h = apply_modulation(_create_norm(self.lightning, "mlp_norm")(x), shift2, scale2)
        return x + gate2[:, None] * self._apply_mlp(h)

    def _apply_attention(self, x: Float[Array, "n tokens width"]) -> Float[Array, "n tokens width"]:
        width = x.shape[-1]
        dense = Dense(3 * width, dtype=self.dtype, name="qkv")
        qkv = dense.compute_projections(x, lambda y: jnp.split(y, 3, axis=-1))
        q, k, v = (h.reshape(*x.shape[:2], self.heads, -1) for h in qkv)
        if self.qk_norm:
            q = nn.RMSNorm(dtype=self.dtype, name="q_norm")(q)
            k = nn.RMSNorm(dtype=self.dtype, name="k_norm")(k)
        if self.lightning:
            angles = compute_grid_angles(*self.grid, q.shape[-1] // 4)
            angles = angles.reshape(len(angles), -1)
            # Context tokens precede the patches, and are not rotated.
            angles = np.pad(angles, ((x.shape[1] - len(angles), 0), (0, 0)))
            q, k = apply_rope(q, angles), apply_rope(k, angles)
        return Dense(width, dtype=self.dtype, name="attention_out")(compute_attention(q, k, v))

    def _apply_mlp(self, x: Float[Array, "n tokens width"]) -> Float[Array, "n tokens width"]:
        width = x.shape[-1]
        mlp_in = functools.partial(Dense, dtype=self.dtype, name="mlp_in")
        if self.lightning:
            # In bfloat16, an activation would round after each operation, which is slower.
            h = mlp_in(2 * (8 * width // 3))(x).astype(jnp.float32)
            gate, value = jnp.split(h, 2, axis=-1)
            h = nn.silu(gate) * value
        else:
            h = mlp_in(4 * width, activation=nn.gelu)(x)
        return Dense(width, dtype=self.dtype, name="mlp_out")(h)


class DiT(nn.Module):
    """A transformer velocity network on patches.

    Attributes:
        num_classes: The number of classes, which is also the index of the null label.
        patch_size: The side of a patch.
        width: The number of features of a token.
        depth: The number of blocks.
        heads: The number of attention heads.
        lightning: Whether to use RMSNorm, SwiGLU and 2-D RoPE.
        qk_norm: Whether to apply RMSNorm to queries and keys.
        time_scale: The factor on t before its Fourier features.
        frequency_shift: As in `compute_frequencies`.
        block_embeddings: Whether each block embeds the time and the label itself, as in diffusers.
        context_tokens: The number of tokens that repeat the label's vector, as in JiT.
        context_start: The index of the first block that has those tokens.
        dtype: The dtype of the matmuls inside blocks.
        remat: Whether to recompute each block's activations in the backward pass.
    """

    num_classes: int
    patch_size: int
    width: int
    depth: int
    heads: int
    lightning: bool = False
    qk_norm: bool = False
    time_scale: float = 1.0
    frequency_shift: float = 0
    block_embeddings: bool = False
    context_tokens: int = 0
    context_start: int = 0
    dtype: DTypeLike = jnp.float32
    remat: bool = False

    @nn.compact
    def __call__(
        self, x: Float[Array, "n h w c"], t: Float[Array, " n"], condition: ConditionLike
    ) -> Float[Array, "n h w c"]:
        p = self.patch_size
        grid = (x.shape[1] // p, x.shape[2] // p)
        patches = rearrange(x, "n (rows p) (columns q) c -> n (rows columns) (p q c)", p=p, q=p)

        embedding_count = self.depth if self.block_embeddings else 1
        embedding = embed_condition(
            t,
            condition,
            num_classes=self.num_classes,
            features=embedding_count * self.width,
            fourier_features=256,
            time_scale=self.time_scale,
            frequency_shift=self.frequency_shift,
            groups=embedding_count,
        )
        embeddings = jnp.split(embedding, embedding_count, axis=-1)

        # The residual stream and the input and output layers carry x and are cheap, so they stay
        # in float32.
        # As the matmul's addend, the positions would first be copied for each example.
        h = kernels.materialize_array(Dense(self.width, name="patches")(patches))
        h += compute_position_embedding(*grid, self.width)
        block_class = nn.remat(Block) if self.remat else Block
        for i in range(self.depth):
            if self.context_tokens and i == self.context_start:
                h = jnp.concatenate([self._create_context_tokens(condition), h], axis=1)
            h = block_class(
                self.heads, self.lightning, self.qk_norm, grid, self.dtype, name=f"block_{i}"
            )(h, embeddings[i % embedding_count])
        h = h[:, self.context_tokens :]

        modulation = ZeroDense(2 * self.width, name="out_modulation")(embeddings[0])
        h = apply_modulation(
            _create_norm(self.lightning, "out_norm")(h), *jnp.split(modulation, 2, axis=-1)
        )
        h = ZeroDense(patches.shape[-1], name="out")(h)
        return rearrange(
            h, "n (rows columns) (p q c) -> n (rows p) (columns q) c", rows=grid[0], p=p, q=p
        )

    def _create_context_tokens(self, condition: ConditionLike) -> Float[Array, "n tokens width"]:
        labels = condition.labels if isinstance(condition, Condition) else condition
        table: Array = self.get_variable("params", "label")["table"]
        shape = (self.context_tokens, self.width)
        positions = self.param("context_positions", nn.initializers.normal(0.02), shape)
        return jnp.take(table, labels, axis=0)[:, None] + positions
