"""A Gaussian mixture, which lets a model draw plausible vector conditions without its data."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

_MAX_FITTED_VECTORS = 2**14
_ITERATION_COUNT = 10


class Mixture(NamedTuple):
    """Gaussians with diagonal covariance, and the probability of each."""

    probabilities: Float[Array, " components"]
    means: Float[Array, "components size"]
    stds: Float[Array, "components size"]

    def sample_vector(self, key: PRNGKeyArray) -> Float[Array, " size"]:
        """Draw one vector."""
        component_key, noise_key = jax.random.split(key)
        index = jax.random.choice(component_key, len(self.means), p=self.probabilities)
        noise = jax.random.normal(noise_key, self.means.shape[1:], self.means.dtype)
        return self.means[index] + self.stds[index] * noise


def fit_mixture(
    vectors: Float[np.ndarray, "n size"], component_count: int, min_component_size: int
) -> Mixture:
    """Cluster `vectors` by k-means, and return the moments of each cluster.

    Args:
        vectors: The examples. A fixed random subset of a large array is used.
        component_count: The number of components, of which unused ones have probability 0.
        min_component_size: The vectors of a smaller cluster join the nearest large one, so that
            no component reveals an individual vector.
    """
    order = np.random.default_rng(0).permutation(len(vectors))
    vectors = vectors[order[:_MAX_FITTED_VECTORS]]
    centers = vectors[:component_count]
    for _ in range(_ITERATION_COUNT):
        clusters = _split_clusters(vectors, _assign_clusters(vectors, centers))
        centers = np.stack([cluster.mean(axis=0) for cluster in clusters])
    assignments = _assign_clusters(vectors, centers)
    counts = np.bincount(assignments, minlength=len(centers))
    large_centers = centers[counts >= min(min_component_size, int(counts.max()))]
    clusters = _split_clusters(vectors, _assign_clusters(vectors, large_centers))

    probabilities = np.zeros(component_count)
    means, stds = np.zeros((2, component_count, vectors.shape[1]))
    for index, cluster in enumerate(clusters):
        probabilities[index] = len(cluster) / len(vectors)
        means[index], stds[index] = cluster.mean(0, dtype=float), cluster.std(0, dtype=float)
    return Mixture(*(jnp.asarray(array, jnp.float32) for array in (probabilities, means, stds)))


def _assign_clusters(vectors: np.ndarray, centers: np.ndarray) -> Int[np.ndarray, " n"]:
    return np.argmin(np.square(centers).sum(axis=1) - 2 * vectors @ centers.T, axis=1)


def _split_clusters(vectors: np.ndarray, assignments: Int[np.ndarray, " n"]) -> list[np.ndarray]:
    return [vectors[assignments == index] for index in np.unique(assignments)]
