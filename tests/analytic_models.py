"""Models whose network is the closed-form velocity of `mixtures`."""

import flax.linen as nn
import mixtures
import numpy as np

import pguide_jax
from pguide_jax.config.sampling import SampleSettings
from pguide_jax.flow.gaussian import Gaussian
from pguide_jax.models.custom import describe_network
from pguide_jax.storage.export import Weights
from pguide_jax.storage.model_spec import ModelSpec


class MixtureNetwork(nn.Module):
    learned_prior: bool

    @nn.compact
    def __call__(self, x, t, labels):
        prior = mixtures.LEARNED if self.learned_prior else mixtures.STANDARD
        bias = self.param("bias", nn.initializers.zeros, (2,))
        return mixtures.compute_velocity(x, t, labels, prior) + bias


def create_mixture_model(learned_prior=False, bias=0.0):
    """Return a model of the mixtures, whose velocity has the error `bias`."""
    spec = ModelSpec(
        architecture=describe_network(MixtureNetwork(learned_prior), 2, (2,)),
        shape=(2,),
        class_names=("a", "b"),
        class_counts=(3, 7),
        prior_kind="gaussian" if learned_prior else "standard",
        min_std=0.01,
        conditioning="both",
        precision="float32",
        sampling=SampleSettings(),
        data_source="mixtures",
    )
    mean, std = mixtures.LEARNED if learned_prior else mixtures.STANDARD
    prior = Gaussian(np.float32([*mean, [0, 0]]), np.float32([*std, [1, 1]]))
    return pguide_jax.Model(spec, Weights({"bias": np.full(2, bias, np.float32)}, prior))
