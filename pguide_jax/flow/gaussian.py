"""Diagonal Gaussians, the start distributions of flows. Equation numbers are P-Guide's."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax.scipy.stats import norm
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

MAX_MIXED_STD_RATIO = 10


class Gaussian(NamedTuple):
    """A batch of Gaussians with diagonal covariance."""

    mean: Float[Array, "n *shape"]
    std: Float[Array, "n *shape"]

    def select_entries(self, indices: Int[ArrayLike, "*m"]) -> Gaussian:
        """Return the Gaussians at `indices` of the batch axis, each field (*m, *shape)."""
        return Gaussian(self.mean[indices], self.std[indices])

    def transform_noise(self, noise: Float[ArrayLike, "n *shape"]) -> Float[Array, "n *shape"]:
        """Return z = μ + σ ⊙ ε (Eq. 5) for standard normal `noise` ε, (n, *shape)."""
        return self.mean + self.std * noise

    def compute_log_density(self, z: Float[Array, "n *shape"]) -> Float[Array, " n"]:
        """Return log N(z; μ, σ²) of each example of `z`, (n, *shape)."""
        return norm.logpdf(z, self.mean, self.std).reshape(len(z), -1).sum(axis=1)


def create_standard_gaussian(shape: tuple[int, ...]) -> Gaussian:
    """Return μ = 0 and σ = 1 of `shape`, the prior of standard flow matching."""
    return Gaussian(jnp.zeros(shape), jnp.ones(shape))


def extrapolate_from_null(
    conditional: Float[Array, "..."], null: Float[Array, "..."], w: ArrayLike
) -> Float[Array, "..."]:
    """Return null + w·(conditional − null), in a form that is bitwise exact at w = 1."""
    return conditional + (w - 1) * (conditional - null)


def steer_gaussian(
    conditional: Gaussian, null: Gaussian, w: ArrayLike, *, min_std: float, mean_only: bool = False
) -> Gaussian:
    """Extrapolate a class prior away from the null prior (Eq. 9).

    Args:
        conditional: The class priors, (n, *shape).
        null: The null prior, broadcastable to `conditional`.
        w: The steering scale.
        min_std: The lower bound of σ. Eq. 9 gives a negative σ where the variance of a class is
            much smaller than that of the data.
        mean_only: Whether to extrapolate only the mean (Eq. 68).

    Returns:
        The steered Gaussians, (n, *shape).
    """
    mean = extrapolate_from_null(conditional.mean, null.mean, w)
    if mean_only:
        return Gaussian(mean, conditional.std)
    return Gaussian(mean, jnp.maximum(extrapolate_from_null(conditional.std, null.std, w), min_std))


def shift_start(start: Gaussian, offsets: Float[Array, "n *shape"], w: ArrayLike) -> Gaussian:
    """Apply Eq. 9 at σ = 1 to the start distribution of a field that was trained from N(0, I).

    P-Guide's field is the standard one in translated coordinates, v(x − (1 − t)·μ_y) − μ_y, so its
    path from μ_∅ + w·(μ_y − μ_∅) + ε ends where the standard one from (w − 1)·(μ_y − μ_∅) + ε does.

    Args:
        start: The unsteered Gaussians, (n, *shape).
        offsets: μ_y − μ_∅, (n, *shape).
        w: The steering scale.

    Returns:
        `start` with its mean translated by (w − 1)·`offsets`.
    """
    return start._replace(mean=start.mean + (w - 1) * offsets)


def mix_densities(
    conditional: Gaussian, null: Gaussian, w: ArrayLike, *, min_std: float
) -> tuple[Gaussian, Bool[Array, "n *shape"]]:
    """Apply distribution-level CFG, p ∝ p_∅^(1 − w)·p_y^w (Eqs. 63–64).

    The mixed precision can be 0 or negative, in which case no such Gaussian exists. There, and
    where σ would exceed `MAX_MIXED_STD_RATIO` times the larger input σ, an element falls back to
    `conditional`.

    Args:
        conditional: The class priors, (n, *shape).
        null: The null prior, broadcastable to `conditional`.
        w: The guidance scale.
        min_std: The lower bound of σ.

    Returns:
        The mixed Gaussians, and a mask of the elements that fell back, each (n, *shape).
    """
    precision = extrapolate_from_null(conditional.std**-2, null.std**-2, w)
    uses_fallback = precision < (MAX_MIXED_STD_RATIO * jnp.maximum(conditional.std, null.std)) ** -2
    variance = jnp.where(uses_fallback, conditional.std**2, 1 / precision)
    shift = (w - 1) * (conditional.mean - null.mean) * variance / null.std**2
    mean = conditional.mean + jnp.where(uses_fallback, 0, shift)
    return Gaussian(mean, jnp.maximum(jnp.sqrt(variance), min_std)), uses_fallback


def compute_excess_nll(model: Gaussian, data: Gaussian) -> Float[Array, "n *shape"]:
    """Return Eq. 6 for `model`, averaged over data with the moments of `data`, minus its minimum.

        E[(x − μ)² / 2σ² + ½·log σ²] = (s² + (m − μ)²) / 2σ² + log σ,  minimal at μ = m, σ = s.

    The result is elementwise, (n, *shape). It has the gradient of the NLL, needs no examples, and
    is zero exactly at the optimum.
    """
    error = data.std**2 + (data.mean - model.mean) ** 2
    return error / (2 * model.std**2) + jnp.log(model.std / data.std) - 0.5
