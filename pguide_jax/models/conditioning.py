"""The inputs of a backbone besides the state and the time, and their embedding.

To add an input, add a field to `Condition` and its term to `ConditionEmbedding`.
"""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pguide_jax.flow.fields import Velocity
from pguide_jax.flow.flow_map import MeanVelocity
from pguide_jax.models.embeddings import TimeEmbedding

# Stored weights depend on the constants below.
_MIX_COEFFICIENT = 0.15
_SCALE_GAIN = 30  # It lets zero-initialized vectors converge in a short run.
# A flow map is smooth in its inputs, so low frequencies suffice.
_FLOW_MAP_FREQUENCIES = np.geomspace(0.5, 8, 16, dtype=np.float32)
_FLOW_MAP_WIDTH = 256


class Condition(NamedTuple):
    """The conditioning inputs of a batch. A field that is None has no term and no parameters.

    Attributes:
        labels: Class indices, where `num_classes` is the null label.
        w: The CFG scale of a distilled network or a flow map.
        r: The end time of a flow map's step from t. It requires `w`.
        timesteps: A diffusion model's τ, which its time embedding takes in place of t.
        vectors: Standardized vectors, such as text embeddings. The null label ignores its vector.
    """

    labels: Int[Array, " n"]
    w: Float[Array, " n"] | None = None
    r: Float[Array, " n"] | None = None
    timesteps: Float[Array, " n"] | None = None
    vectors: Float[Array, "n size"] | None = None


# A label array stands for `Condition(labels)`. It is the only form that user-defined networks take.
ConditionLike = Condition | Int[Array, " n"]


def embed_condition(
    t: Float[Array, " n"],
    condition: ConditionLike,
    *,
    num_classes: int,
    features: int,
    fourier_features: int,
    time_scale: float = 1.0,
    frequency_shift: float = 0,
    groups: int = 1,
    learn_null: bool = True,
    init_std: float = 0.02,
) -> Float[Array, "n features"]:
    """Compute the vector that modulates a backbone's blocks: SiLU(time term + condition terms).

    Call it from the backbone's compact method, to which it adds the submodules "time" and "label".

    Args:
        t: Times, (n,).
        condition: A `Condition`, or labels, (n,).
        num_classes: The number of classes, which is also the index of the null label.
        features: The size of the result.
        fourier_features: The number of Fourier features of the time.
        time_scale: The factor on `t` before its Fourier features.
        frequency_shift: As in `compute_frequencies`.
        groups: The number of independent embeddings that are concatenated in the result.
        learn_null: Whether the null label has a learned vector. Otherwise its vector is zero.
        init_std: The initial standard deviation of the label vectors.

    Returns:
        The float32 embedding, (n, features).
    """
    if not isinstance(condition, Condition):
        condition = Condition(condition)
    time_embedding = TimeEmbedding(
        fourier_features, features, time_scale, frequency_shift, groups, name="time"
    )
    embedding = ConditionEmbedding(num_classes, features, learn_null, init_std, name="label")
    time_input = t if condition.timesteps is None else condition.timesteps
    return nn.silu(time_embedding(time_input) + embedding(condition, t))


def bind_flow_map(network: Velocity, condition: Condition) -> MeanVelocity:
    """Return u(x, t, r) for `condition`, from a flow map that is called as (x, t, condition)."""
    return lambda x, t, r: network(x, t, condition._replace(r=r))


class ConditionEmbedding(nn.Module):
    """The sum of one term for each field of a `Condition`.

    A label y has the embedding e_y. The null label's, e_∅, is learned or zero. A vector c adds a
    linear function of c to e_y, a_y and b_y, and a learned term to e_∅. A scale w adds

        (w − 1)·(m·(e_y − e_∅) + a + a_y) + log w·(b + b_y)

    which vanishes at w = 1. The mixed embedding is m = 1 with no a or b; it saturates a U-Net,
    whose vectors are large. An end time r adds `FlowMapEmbedding`, which needs `t`.
    """

    num_classes: int
    features: int
    learn_null: bool = True
    init_std: float = 0.02
    vector_init_std: float = 0  # With 0, directions that no training vector has stay ignored.

    @nn.compact
    def __call__(
        self, condition: Condition, t: Float[Array, " n"] | None = None
    ) -> Float[Array, "n features"]:
        labels, w = condition.labels, condition.w
        shape = (self.num_classes + self.learn_null, self.features)
        table = self.param("table", nn.initializers.normal(self.init_std), shape)
        embedding = _look_up_labels(table, labels)
        e_null = _look_up_labels(table, jnp.array([self.num_classes]))
        vectors = condition.vectors
        if vectors is not None:
            is_null = (labels >= self.num_classes)[:, None]
            # This scale makes the rate of learning nearly independent of the vectors' size.
            vectors = jnp.where(is_null, 0, vectors) / np.sqrt(vectors.shape[1])
            null_term = self.param("vector_null", nn.initializers.zeros, (self.features,))
            init = nn.initializers.normal(self.vector_init_std)
            kernel = self.param("vector", init, (vectors.shape[1], self.features))
            embedding += jnp.where(is_null, null_term, vectors @ kernel)
            e_null += null_term
        if w is not None:
            w = jnp.where(labels < self.num_classes, w, 1)
            embedding = self._add_scale_term(embedding, e_null, labels, vectors, w[:, None])
        if condition.r is not None:
            if w is None or t is None:
                raise ValueError("Condition.r requires Condition.w and t, but one of them is None.")
            flow_map = FlowMapEmbedding(self.num_classes, self.features, name="flow_map")
            embedding += flow_map(labels, vectors, w, t, condition.r)
        return embedding

    def _add_scale_term(
        self,
        e_y: Float[Array, "n features"],
        e_null: Float[Array, "1 features"],
        labels: Int[Array, " n"],
        vectors: Float[Array, "n size"] | None,
        w: Float[Array, "n 1"],
    ) -> Float[Array, "n features"]:
        zeros = nn.initializers.zeros
        shared = self.param("scale", zeros, (2, self.features))
        per_class = self.param("class_scale", zeros, (self.num_classes, 2, self.features))
        coefficients = shared + _look_up_labels(per_class, labels)
        if vectors is not None:
            kernel = self.param("vector_scale", zeros, (vectors.shape[1], 2, self.features))
            coefficients += jnp.tensordot(vectors, kernel, axes=1)
        a, b = _SCALE_GAIN * coefficients.swapaxes(0, 1)
        return e_y + (w - 1) * (_MIX_COEFFICIENT * (e_y - e_null) + a) + jnp.log(w) * b


class FlowMapEmbedding(nn.Module):
    """A flow map's term of the condition vector, in float32:

        f(y, t, r − t, log w) − f(y, t, 0, 0),  f = a two-layer MLP on Fourier features

    The hidden layer mixes all four inputs, since the effect of a scale depends on the class and
    on the times. The term is zero at initialization, and always for r = t with w = 1. Each output
    sums 256 weights, so Adam moves it about as fast as a vector with a gain of 30 or more.
    """

    num_classes: int
    features: int

    @nn.compact
    def __call__(
        self,
        labels: Int[Array, " n"],
        vectors: Float[Array, "n size"] | None,
        w: Float[Array, " n"],
        t: Float[Array, " n"],
        r: Float[Array, " n"],
    ) -> Float[Array, "n features"]:
        def embed_scalars(values: Float[Array, " n"], name: str) -> Float[Array, "n width"]:
            angles = values[:, None] * _FLOW_MAP_FREQUENCIES
            fourier_features = jnp.concatenate([jnp.sin(angles), jnp.cos(angles) - 1], axis=-1)
            return nn.Dense(_FLOW_MAP_WIDTH, use_bias=False, name=name)(fourier_features)

        shape = (self.num_classes + 1, _FLOW_MAP_WIDTH)
        context = _look_up_labels(self.param("classes", nn.initializers.normal(1.0), shape), labels)
        context += embed_scalars(t, "time")
        if vectors is not None:
            init = nn.initializers.normal(1.0)
            context += nn.Dense(_FLOW_MAP_WIDTH, False, kernel_init=init, name="vector")(vectors)
        offset = embed_scalars(r - t, "interval") + embed_scalars(jnp.log(w), "scale")
        hidden = nn.silu(context + offset) - nn.silu(context)
        zeros = nn.initializers.zeros
        return nn.Dense(self.features, use_bias=False, kernel_init=zeros, name="out")(hidden)


def _look_up_labels(
    table: Float[Array, "classes *shape"], labels: Int[Array, " n"]
) -> Float[Array, "n *shape"]:
    """Index `table`, with zeros for a label beyond its end."""
    return jnp.take(table, labels, axis=0, mode="fill", fill_value=0)
