"""Metrics of feature moments and of logits, computed in float64 on the host."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

INCEPTION_SCORE_SPLIT = 5_000


class Statistics(NamedTuple):
    """A mean and an unbiased covariance."""

    mean: Float[np.ndarray, " d"]
    covariance: Float[np.ndarray, "d d"]


class RunningStatistics:
    """Accumulates the `Statistics` of feature vectors, one batch at a time.

    Args:
        center: A point near the mean. Sums are taken around it to avoid cancellation errors.
    """

    def __init__(self, center: Float[np.ndarray, " d"]) -> None:
        self._center = center.astype(np.float64)
        self._count = 0
        self._sum = np.zeros(len(center))
        self._outer_product_sum = np.zeros((len(center), len(center)))

    def add_batch(self, features: Float[np.ndarray, "n d"]) -> None:
        """Add n feature vectors to the sums."""
        offsets = features - self._center
        self._count += len(features)
        self._sum += offsets.sum(axis=0)
        self._outer_product_sum += offsets.T @ offsets

    def compute_statistics(self) -> Statistics:
        """Return the statistics of the vectors added so far, which must be at least two."""
        mean = self._sum / self._count
        covariance = (self._outer_product_sum - np.outer(self._sum, mean)) / (self._count - 1)
        return Statistics(self._center + mean, covariance)


def compute_frechet_distance(a: Statistics, b: Statistics) -> float:
    """Return |μ_a − μ_b|² + tr(Σ_a + Σ_b − 2·(Σ_a·Σ_b)^½).

    The trace of the square root is computed from the symmetric matrix Σ_a^½·Σ_b·Σ_a^½, so it is
    real even if a covariance is singular.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(a.covariance)
    root = eigenvectors * np.sqrt(eigenvalues.clip(0))
    cross_trace = np.sqrt(np.linalg.eigvalsh(root.T @ b.covariance @ root).clip(0)).sum()
    distance = (
        np.square(a.mean - b.mean).sum() + np.trace(a.covariance + b.covariance) - 2 * cross_trace
    )
    return max(float(distance), 0.0)


def compute_inception_score(logits: Float[np.ndarray, "n classes"]) -> float:
    """Return exp E[KL(p(y | x) ‖ p(y))], averaged over consecutive splits as in ADM's evaluator."""
    split_values, split_sizes = [], []
    for start in range(0, len(logits), INCEPTION_SCORE_SPLIT):
        split = logits[start : start + INCEPTION_SCORE_SPLIT].astype(np.float64)
        log_p = split - np.logaddexp.reduce(split, axis=1, keepdims=True)
        log_mean = np.logaddexp.reduce(log_p, axis=0) - np.log(len(split))
        split_values.append(np.exp((np.exp(log_p) * (log_p - log_mean)).sum(axis=1).mean()))
        split_sizes.append(len(split))
    # Weighting by size prevents a short last split from biasing the average downwards.
    return float(np.average(split_values, weights=split_sizes))
