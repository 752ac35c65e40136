"""Flax NNX modules as the velocity network."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_trees_equal, create_tiny_config

import pguide_jax
from pguide_jax import PGuideError
from pguide_jax.models.custom import describe_network


class NnxNetwork(nnx.Module):
    def __init__(self, num_classes, gain=1.0, seed=0):
        rngs = nnx.Rngs(seed)
        self.gain = gain
        self.embedding = nnx.Embed(num_classes + 1, 4, rngs=rngs)
        self.layers = nnx.List([nnx.Linear(69, 64, rngs=rngs), nnx.Linear(64, 64, rngs=rngs)])
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x, t, labels):
        h = jnp.column_stack([x.reshape(len(x), -1), t, self.embedding(labels)])
        h = self.dropout(nnx.silu(self.layers[0](h)))
        return self.gain * self.layers[1](h).reshape(x.shape)


def test_the_adapter_matches_the_module_and_drops_only_with_a_key():
    network = NnxNetwork(3)
    adapter = describe_network(network, 3, (8, 8, 1)).module
    inputs = np.ones((2, 8, 8, 1), np.float32), np.float32([0.2, 0.7]), np.int32([0, 3])
    variables = adapter.init(jax.random.key(0), *inputs)
    assert list(variables["params"]) == ["embedding", "layers_0", "layers_1"]

    apply = jax.jit(adapter.apply)
    first, repeated, second = (
        apply(variables, *inputs, rngs={"dropout": jax.random.key(seed)}) for seed in (1, 1, 2)
    )
    assert np.array_equal(first, repeated) and not np.array_equal(first, second)
    actual = apply(variables, *inputs)
    assert not network.dropout.deterministic
    network.eval()
    np.testing.assert_allclose(actual, network(*inputs), atol=1e-5)


def test_an_nnx_network_trains_and_reloads(synthetic_dataset_path, tmp_path):
    changes = {"log.preview_every": 0, "log.held_out_every": 0}
    config = create_tiny_config(synthetic_dataset_path, changes)
    trained = pguide_jax.train(config, tmp_path, network=NnxNetwork)
    images = trained.sample([0, 1, 2] * 8)
    np.testing.assert_allclose(images.reshape(8, 3, -1).mean((0, 2)), [50, 125, 200], atol=20)

    loaded = pguide_jax.load(tmp_path, network=NnxNetwork(3, seed=1))
    assert_trees_equal(loaded.sample([0, 1, 2] * 8), images)
    with pytest.raises(PGuideError, match=r"NnxNetwork\(gain=1\.0\).*gain=2"):
        pguide_jax.load(tmp_path, network=NnxNetwork(3, gain=2))


def test_variables_other_than_parameters_are_rejected():
    network = NnxNetwork(3)
    network.norm = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
    with pytest.raises(PGuideError, match=r"norm\.mean"):
        describe_network(network, 3, (8, 8, 1))
