"""The settings of `edit`, `inpaint` and `likelihood`, besides the sampling settings."""

from pydantic import Field

from pguide_jax.config.sampling import SampleSettings
from pguide_jax.config.schema import Schema

DEFAULT_EDIT_STRENGTH = 0.6
MIN_INPAINTING_STEPS = 20  # unless `steps` is set
MAX_EXACT_DIMENSIONS = 16  # unless `probes` is set
# Unguided, and with small steps near the data, where the divergence grows as 1 / (1 − t).
LIKELIHOOD_DEFAULTS = SampleSettings(steps=50, solver="heun", shift=0.1)


class EditSettings(Schema):
    """The options of `edit` and `inpaint`."""

    strength: float = Field(
        default=DEFAULT_EDIT_STRENGTH,
        ge=0,
        le=1,
        description="The fraction of noise, from 0 (no change) to 1 (new content)",
    )


class LikelihoodSettings(Schema):
    """The options of `compute_log_likelihood`."""

    probes: int | None = Field(
        default=None,
        ge=1,
        lt=2**31,
        description="The number of probes of each divergence (default: 1, or exact up to "
        f"{MAX_EXACT_DIMENSIONS} dimensions)",
    )
