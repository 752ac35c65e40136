"""The optimum of stage 1 for vectors, with a linear μ and a shared σ: ridge regression."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

# The candidate penalties, relative to the example count. The vectors have unit variance.
_PENALTIES = np.geomspace(1e-6, 1e3, 28)


class Regression(NamedTuple):
    """x₁ ~ N(intercept + c·slopes, residual_std²) given a vector c, and N(mean, std²) without."""

    intercept: Float[np.ndarray, "*shape"]
    slopes: Float[np.ndarray, "size *shape"]
    residual_std: Float[np.ndarray, "*shape"]
    mean: Float[np.ndarray, "*shape"]
    std: Float[np.ndarray, "*shape"]


class VectorMoments:
    """Running sufficient statistics, in float64, of the regression of states on vectors."""

    def __init__(self, vector_size: int, shape: tuple[int, ...]) -> None:
        self._shape, state_size = shape, int(np.prod(shape))
        # The first regressor is the constant 1, so the first rows hold the count and the sums.
        self._gram = np.zeros((vector_size + 1, vector_size + 1))
        self._products = np.zeros((vector_size + 1, state_size))
        self._squares = np.zeros(state_size)

    def add_batch(
        self,
        first: Float[np.ndarray, "n *shape"],
        second: Float[np.ndarray, "n *shape"],
        vectors: Float[np.ndarray, "n size"],
    ) -> None:
        """Accumulate E[x] and E[x²] of each example, and its standardized vector."""
        regressors = np.column_stack([np.ones(len(vectors)), vectors])
        self._gram += regressors.T @ regressors
        self._products += regressors.T @ first.reshape(len(first), -1)
        self._squares += second.sum(axis=0).ravel()

    def merge_shards(self, gather: Callable[[np.ndarray], np.ndarray]) -> None:
        """Sum the accumulators of all shards. `gather` stacks an array over the shards."""
        self._gram, self._products, self._squares = (
            gather(sums).sum(axis=0) for sums in (self._gram, self._products, self._squares)
        )

    def solve_regression(self) -> Regression:
        """Fit the regression, with the penalty that generalized cross-validation (GCV) selects.

        `residual_std` is GCV's estimate of the error on new examples. The training error would be
        too small where there are few examples for each element of a vector.
        """
        count = self._gram[0, 0]
        vector_mean, mean = self._gram[0, 1:] / count, self._products[0] / count
        variance = np.maximum(self._squares / count - mean**2, 0)
        covariance = self._gram[1:, 1:] / count - np.outer(vector_mean, vector_mean)
        eigenvalues, basis = np.linalg.eigh(covariance)
        projections = basis.T @ (self._products[1:] / count - np.outer(vector_mean, mean))

        gains = 1 / (np.maximum(eigenvalues, 0) + _PENALTIES[:, None])
        explained = (2 * gains - eigenvalues * gains**2) @ projections**2
        free_fractions = np.maximum(1 - (1 + gains @ eigenvalues) / count, 1 / count)
        errors = np.maximum(variance - explained, 0) / free_fractions[:, None] ** 2
        # A fit that nearly interpolates has no reliable estimate of its error.
        is_reliable = free_fractions >= free_fractions.max() / 2
        best = np.argmin(np.where(is_reliable, errors.sum(axis=1), np.inf))

        slopes = basis @ (gains[best, :, None] * projections)
        arrays = mean - vector_mean @ slopes, slopes, np.sqrt(errors[best]), mean, np.sqrt(variance)
        return Regression(*(array.reshape(*array.shape[:-1], *self._shape) for array in arrays))
