"""The prior of a model that is conditioned on vectors, and the evaluation of any prior."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from pguide_jax.config.vector_space import VectorSpace
from pguide_jax.flow.gaussian import Gaussian
from pguide_jax.flow.mixture import Mixture
from pguide_jax.models.conditioning import Condition
from pguide_jax.models.networks import apply_network
from pguide_jax.models.prior_network import PriorNetwork

VectorsLike = Float[ArrayLike, "*n size"]


class VectorPrior(NamedTuple):
    """A table like a class prior's, whose first row is corrected for each standardized vector c.

    With the network's output (μ', σ'), the prior is N(mean₀ + c·slopes + std₀·μ', (std₀·σ')²).

    Attributes:
        mean: The intercept of the regression, and the null prior's mean.
        std: The regression's shared σ, and the null prior's.
        mixture: The approximate distribution of the standardized training vectors.
        slopes: The regression's coefficients, or None for the standard prior.
        network: The parameters of a `PriorNetwork`, if one was trained.
        learns_std: 1 if σ' applies, or 0 if σ is fixed. None without a network.
    """

    mean: Float[Array, "2 *shape"]
    std: Float[Array, "2 *shape"]
    mixture: Mixture
    slopes: Float[Array, "size *shape"] | None = None
    network: PyTree = None
    learns_std: Float[Array, ""] | None = None

    def select_entries(self, indices: Int[ArrayLike, "*m"]) -> Gaussian:
        """Return the rows `indices` of the table, without the correction for any vector."""
        return Gaussian(self.mean[indices], self.std[indices])


Prior = Gaussian | VectorPrior


def evaluate_prior(
    prior: Prior, labels: Int[ArrayLike, "*n"], vectors: VectorsLike | None, min_std: float
) -> Gaussian:
    """Return the unsteered prior of each example, (*n, *shape).

    Args:
        prior: A model's `weights.prior`.
        labels: Class indices. With `vectors`, they are 0, or 1 for the null label.
        vectors: Standardized vectors, or None for a class prior.
        min_std: The lower bound of a σ that a network computes.
    """
    rows = prior.select_entries(labels)
    if not isinstance(prior, VectorPrior) or prior.slopes is None:
        return rows
    assert vectors is not None
    mean, std = rows.mean + project_vectors(vectors, prior.slopes), rows.std
    if prior.network is not None:
        network = PriorNetwork.from_params(prior.network, prior.mean.shape[1:])
        batch = jnp.reshape(vectors, (-1, len(prior.slopes)))
        condition = Condition(jnp.zeros(len(batch), int), vectors=batch)
        shift, gain = (
            x.reshape(std.shape) for x in apply_network(network, prior.network, condition)
        )
        mean, std = mean + std * shift, jnp.maximum(std * gain**prior.learns_std, min_std)
    is_null = jnp.reshape(labels, jnp.shape(labels) + (1,) * (prior.mean.ndim - 1)) > 0
    return Gaussian(jnp.where(is_null, rows.mean, mean), jnp.where(is_null, rows.std, std))


def project_vectors(
    vectors: VectorsLike, slopes: Float[Array, "size *shape"]
) -> Float[Array, "..."]:
    """Return c·slopes for each of `vectors`, (*n, *shape), in full float32."""
    return jnp.tensordot(jnp.asarray(vectors), slopes, axes=1, precision="highest")


def init_prior_network(key: PRNGKeyArray, space: VectorSpace, shape: tuple[int, ...]) -> PyTree:
    """Return the parameters of a prior network for states of `shape` that corrects nothing yet."""
    condition = Condition(jnp.zeros(1, int), vectors=jnp.zeros((1, space.size)))
    return PriorNetwork(1, shape, space.prior_widths).init(key, condition)["params"]


def create_abstract_vector_prior(
    space: VectorSpace, shape: tuple[int, ...], is_learned: bool
) -> VectorPrior:
    """Return the shapes of the prior for states of `shape`, which is standard unless learned."""

    def create_prior() -> VectorPrior:
        table, components = jnp.zeros((2, *shape)), jnp.zeros((space.component_count, space.size))
        prior = VectorPrior(table, table, Mixture(components[:, 0], components, components))
        if is_learned:
            prior = prior._replace(slopes=jnp.zeros((space.size, *shape)))
        if space.prior_widths:
            network = init_prior_network(jax.random.key(0), space, shape)
            prior = prior._replace(network=network, learns_std=jnp.ones(()))
        return prior

    return jax.eval_shape(create_prior)
