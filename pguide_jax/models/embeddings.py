"""Sinusoidal embeddings of time and position."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


def compute_frequencies(count: int, shift: float = 0) -> Float[np.ndarray, " count"]:
    """Return `count` frequencies that decrease geometrically from 1 toward 1/10,000.

    With a `shift` of 1, as in DDPM, the last one is exactly 1/10,000.
    """
    return 10_000.0 ** (-np.arange(count) / (count - shift))


class TimeEmbedding(nn.Module):
    """A two-layer MLP on the cosine, then the sine features of `scale`·t, all in float32.

    With several `groups`, each equal part of the result has an independent MLP.
    """

    fourier_features: int
    features: int
    scale: float
    frequency_shift: float = 0
    groups: int = 1

    @nn.compact
    def __call__(self, t: Float[Array, " n"]) -> Float[Array, "n features"]:
        frequencies = compute_frequencies(self.fourier_features // 2, self.frequency_shift)
        angles = t[:, None] * (self.scale * frequencies).astype(np.float32)
        h = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1)
        h = nn.silu(nn.Dense(self.features, precision="highest", name="hidden")(h))
        if self.groups == 1:
            return nn.Dense(self.features, precision="highest", name="out")(h)
        width = self.features // self.groups
        out = nn.Einsum(
            (self.groups, width, width), "ngi,gio->ngo", precision="highest", name="out"
        )
        return out(h.reshape(len(h), self.groups, width)).reshape(h.shape)


def compute_grid_angles(rows: int, columns: int, count: int) -> Float[np.ndarray, "tokens 2 count"]:
    """Return each token's row and column index, in that order, times `count` frequencies.

    The tokens are the cells of a `rows` × `columns` grid in row-major order.
    """
    positions = np.indices((rows, columns)).reshape(2, -1).T
    return (positions[..., None] * compute_frequencies(count)).astype(np.float32)


def compute_position_embedding(
    rows: int, columns: int, width: int
) -> Float[np.ndarray, "tokens width"]:
    """Return DiT's fixed position embedding of a `rows` × `columns` grid, (tokens, width).

    The features are the sines, then the cosines of the column index, followed by those of the row.
    """
    angles = compute_grid_angles(rows, columns, width // 4)[:, ::-1]
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=-1).reshape(-1, width)
