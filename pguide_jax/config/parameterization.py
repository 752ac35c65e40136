"""What a network predicts, and the noise schedule of a diffusion model. It does not import JAX."""

from typing import Literal

import numpy as np
from jaxtyping import Float
from pydantic import Field

from pguide_jax.config.schema import Schema

# The noise ε, a diffusion model's v = a·ε − b·x₁, or the clean sample x₁.
Prediction = Literal["epsilon", "v", "x"]
BetaSchedule = Literal["linear", "scaled_linear", "cosine"]

_COSINE_OFFSET = 0.008  # Nichol & Dhariwal 2021
_MAX_COSINE_BETA = 0.999


class NoiseSchedule(Schema):
    """A variance-preserving schedule x_τ = a_τ·x₁ + b_τ·ε, where a_τ² = Π (1 − β).

    Attributes:
        kind: Whether β or √β is linear in τ, or a_τ is a cosine, which ignores the two β.
        timestep_count: The number of training timesteps τ. The least noisy is 0.
        beta_start: β at the first timestep.
        beta_end: β at the last timestep.
    """

    kind: BetaSchedule = "linear"
    timestep_count: int = Field(default=1000, ge=2, le=100_000)
    beta_start: float = Field(default=1e-4, gt=0, lt=1)
    beta_end: float = Field(default=0.02, gt=0, lt=1)

    def compute_times(self) -> Float[np.ndarray, " timesteps"]:
        """Return t = a / (a + b) of each timestep, at which our path has its signal-to-noise ratio.

        The result decreases, and stays strictly between 0 and 1.
        """
        if self.kind == "cosine":
            u = np.linspace(0, 1, self.timestep_count + 1)
            variances = np.cos((u + _COSINE_OFFSET) / (1 + _COSINE_OFFSET) * np.pi / 2) ** 2
            betas = np.minimum(1 - variances[1:] / variances[:-1], _MAX_COSINE_BETA)
        else:
            power = 2 if self.kind == "scaled_linear" else 1
            start, end = self.beta_start ** (1 / power), self.beta_end ** (1 / power)
            betas = np.linspace(start, end, self.timestep_count) ** power
        signal_variances = np.cumprod(1 - betas)
        a, b = np.sqrt(signal_variances), np.sqrt(1 - signal_variances)
        return a / (a + b)


class Parameterization(Schema):
    """The inputs and the output of a network that does not map (x_t, t) to our velocity.

    Attributes:
        prediction: What the network returns.
        schedule: If set, the network takes a diffusion model's (x_τ, τ) in place of (x_t, t).
        min_divisor: The lower bound on the t or 1 − t that divides a prediction of ε or of x₁.
        noise_scale: The standard deviation of the noise in the network's own linear path.
    """

    prediction: Prediction
    schedule: NoiseSchedule | None = None
    min_divisor: float = Field(default=0.005, gt=0, lt=1)
    noise_scale: float = Field(default=1.0, ge=0.01, le=100)
