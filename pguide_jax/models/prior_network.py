"""The paper's prior module (Figure 6): a FiLM ResNet from a condition to a Gaussian."""

from collections.abc import Sequence
from typing import ClassVar, Self

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

from pguide_jax.flow.gaussian import Gaussian
from pguide_jax.models.conditioning import Condition, ConditionEmbedding, ConditionLike
from pguide_jax.models.layers import apply_modulation


class Block(nn.Module):
    """Two convolutions, modulated by the label embedding, with a skip connection."""

    features: int

    @nn.compact
    def __call__(
        self, x: Float[Array, "n h w c"], condition: Float[Array, "n e"]
    ) -> Float[Array, "n h w features"]:
        h = nn.silu(nn.Conv(self.features, (3, 3), name="conv_in")(x))
        h = nn.Conv(self.features, (3, 3), name="conv_out")(h)
        film = nn.Dense(2 * self.features, kernel_init=nn.initializers.zeros, name="film")
        h = apply_modulation(h, *jnp.split(film(condition), 2, axis=-1))
        if x.shape[-1] != self.features:
            x = nn.Dense(self.features, name="skip")(x)
        return nn.silu(x + h)


class PriorNetwork(nn.Module):
    """A map from n conditions to Gaussians (n, *shape), which are standard at initialization."""

    num_classes: int
    shape: tuple[int, ...]
    widths: Sequence[int] = (64, 128, 128, 64)
    features: int = 256
    dtype: ClassVar[DTypeLike] = jnp.float32

    @classmethod
    def from_params(cls, params: PyTree, shape: tuple[int, ...]) -> Self:
        """Return the network that has the parameters `params`, for states of `shape`."""
        block_count = sum(name.startswith("block_") for name in params)
        widths = (len(params[f"block_{i}"]["conv_in"]["bias"]) for i in range(block_count))
        return cls(len(params["label"]["table"]) - 1, shape, tuple(widths))

    @nn.compact
    def __call__(self, condition: ConditionLike) -> Gaussian:
        if not isinstance(condition, Condition):
            condition = Condition(condition)
        embed_labels = ConditionEmbedding(
            self.num_classes, self.features, init_std=1.0, vector_init_std=1.0, name="label"
        )
        embedding = nn.Dense(self.features, name="condition")(embed_labels(condition))

        size, channels = self.shape[:-1] or (1, 1), self.shape[-1]  # A point is a 1×1 image.
        constant = self.param("constant", nn.initializers.normal(1.0), (*size, self.widths[0]))
        h = jnp.broadcast_to(constant, (len(embedding), *constant.shape))
        for i, width in enumerate(self.widths):
            h = Block(width, name=f"block_{i}")(h, embedding)

        h = nn.Conv(2 * channels, (3, 3), kernel_init=nn.initializers.zeros, name="out")(h)
        mean, log_variance = (half.reshape(-1, *self.shape) for half in jnp.split(h, 2, axis=-1))
        return Gaussian(mean, jnp.exp(log_variance / 2))
