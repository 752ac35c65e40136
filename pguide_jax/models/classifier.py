"""The time-conditioned classifier of classifier guidance."""

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pguide_jax.models import mlp, unet
from pguide_jax.models.embeddings import TimeEmbedding
from pguide_jax.models.kernels import Conv
from pguide_jax.models.layers import GroupNorm

_MAX_FINAL_SIDE = 4


class NoisyClassifier(nn.Module):
    """The logits of p_t(y | x_t), (n, num_classes), for images, latents or points.

    They are bias + t·f(x, t). At t = 0 the state is independent of the class, and the factor t
    cancels the pole of classifier guidance's (1 − t)/t for any f.
    """

    num_classes: int
    width: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(
        self, x: Float[Array, "n *shape"], t: Float[Array, " n"]
    ) -> Float[Array, "n classes"]:
        embedding = nn.silu(TimeEmbedding(64, 4 * self.width, 30.0, name="time")(t))
        h = self._encode_points(x, embedding) if x.ndim == 2 else self._encode_images(x, embedding)
        f = nn.Dense(self.num_classes, kernel_init=nn.initializers.zeros, name="out")(h)
        return self.param("bias", nn.initializers.zeros, (self.num_classes,)) + t[:, None] * f

    def _encode_points(
        self, x: Float[Array, "n d"], embedding: Array
    ) -> Float[Array, "n features"]:
        h = nn.Dense(self.width, name="in")(x)
        for i in range(2):
            h = mlp.Block(self.dtype, name=f"block_{i}")(h, embedding)
        return h

    def _encode_images(
        self, x: Float[Array, "n h w c"], embedding: Array
    ) -> Float[Array, "n features"]:
        level = 0
        while level == 0 or x.shape[1] > _MAX_FINAL_SIDE:
            width = self.width * 2 ** min(level, 2)
            x = Conv(width, stride=2, dtype=self.dtype, name=f"down_{level}")(x)
            x = unet.Block(width, 0.0, self.dtype, name=f"block_{level}")(x, embedding)
            level += 1
        return nn.silu(GroupNorm(name="norm_out")(x)).reshape(len(x), -1)
