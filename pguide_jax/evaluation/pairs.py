"""Metrics over all pairs of two sets of vectors, computed in chunks across the devices."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree, Shaped

from pguide_jax.runtime.batching import map_chunks
from pguide_jax.runtime.sharding import put_on_devices

NEIGHBOR_COUNT = 3
_QUERIES_PER_DEVICE = 512
FeatureMatrix = Float[np.ndarray, "n d"]


class Neighbors(NamedTuple):
    """The nearest keys of each query, by ascending distance."""

    squared_distances: Float[np.ndarray, "n k"]
    indices: Int[np.ndarray, "n k"]


def find_nearest_neighbors(
    queries: Shaped[np.ndarray, "n views d"], keys: Shaped[np.ndarray, "m d"], k: int
) -> Neighbors:
    """Return the min(`k`, m) `keys` with the smallest distance to any view of each query."""
    find_nearest = functools.partial(_find_nearest, k=min(k, len(keys)))
    return Neighbors(*_map_queries(find_nearest, queries, keys))


class Manifold:
    """The union of the balls around `centers` that reach their `NEIGHBOR_COUNT`-th neighbours."""

    def __init__(self, centers: FeatureMatrix) -> None:
        # The nearest neighbour of a centre is the centre itself.
        neighbors = find_nearest_neighbors(centers[:, None], centers, NEIGHBOR_COUNT + 1)
        self.centers, self._squared_radii = centers, neighbors.squared_distances[:, -1]

    def compute_fraction_inside(self, points: FeatureMatrix) -> float:
        """Return the fraction of `points` that are inside at least one ball."""
        is_inside = _map_queries(_is_inside_any_ball, points, self.centers, self._squared_radii)
        return float(is_inside.mean())


def compute_precision_and_recall(
    samples: FeatureMatrix, reference: Manifold
) -> tuple[float, float]:
    """Return the precision and recall of Kynkäänniemi et al. (2019).

    Precision is the fraction of `samples` inside `reference`. Recall exchanges the two sets.
    """
    precision = reference.compute_fraction_inside(samples)
    return precision, Manifold(samples).compute_fraction_inside(reference.centers)


def compute_kernel_distance(a: FeatureMatrix, b: FeatureMatrix) -> float:
    """Return KID (Bińkowski et al. 2018): the unbiased MMD² under the kernel (x·y / d + 1)³."""

    def sum_kernel(x: FeatureMatrix, y: FeatureMatrix) -> float:
        return _map_queries(_sum_kernel_rows, x, y).sum(dtype=np.float64)

    def average_off_diagonal(x: FeatureMatrix) -> float:
        diagonal = (np.square(x).mean(axis=1, dtype=np.float64) + 1) ** 3
        return (sum_kernel(x, x) - diagonal.sum()) / (len(x) * (len(x) - 1))

    cross_term = 2 * sum_kernel(a, b) / (len(a) * len(b))
    return float(average_off_diagonal(a) + average_off_diagonal(b) - cross_term)


def _map_queries(
    function: Callable[..., PyTree], queries: np.ndarray, *replicated: np.ndarray
) -> PyTree:
    """Compute `function(queries, *replicated)` in sharded chunks of `queries`."""
    on_devices = put_on_devices(replicated)
    results = map_chunks(lambda chunk: function(chunk, *on_devices), queries, _QUERIES_PER_DEVICE)
    return jax.tree.map(lambda *chunks: np.concatenate(chunks), *results)


def _compute_dot_products(x: Float[Array, "*n d"], y: Float[Array, "m d"]) -> Float[Array, "*n m"]:
    return jnp.matmul(x, y.T, precision="highest")


def _compute_squared_distances(
    x: Shaped[Array, "*n d"], y: Shaped[Array, "m d"]
) -> Float[Array, "*n m"]:
    center = y.mean(axis=0, dtype=jnp.float32)  # Centring reduces the cancellation error.
    x, y = x - center, y - center
    squared_norms = jnp.square(x).sum(axis=-1, keepdims=True) + jnp.square(y).sum(axis=-1)
    return jnp.maximum(squared_norms - 2 * _compute_dot_products(x, y), 0)


@functools.partial(jax.jit, static_argnames="k")
def _find_nearest(
    queries: Array, keys: Array, k: int
) -> tuple[Float[Array, "n k"], Int[Array, "n k"]]:
    negated, indices = jax.lax.top_k(-_compute_squared_distances(queries, keys).min(axis=1), k)
    return -negated, indices


@jax.jit
def _is_inside_any_ball(points: Array, centers: Array, squared_radii: Array) -> Bool[Array, " n"]:
    return (_compute_squared_distances(points, centers) <= squared_radii).any(axis=1)


@jax.jit
def _sum_kernel_rows(x: Array, y: Array) -> Float[Array, " n"]:
    return ((_compute_dot_products(x, y) / x.shape[1] + 1) ** 3).sum(axis=1)
