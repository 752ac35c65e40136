"""The backbone registry in `config/architectures.py`."""

import subprocess
import sys
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from helpers import assert_trees_equal, create_tiny_config, read_log
from jax.typing import DTypeLike

import pguide_jax
from pguide_jax import PGuideError
from pguide_jax.config.architectures import (
    ARCHITECTURES,
    Backbone,
    ClassifierArchitecture,
    CustomArchitecture,
    DiTArchitecture,
    MLPArchitecture,
    UNetArchitecture,
    register_backbone,
)
from pguide_jax.config.training import Settings
from pguide_jax.models.conditioning import embed_condition
from pguide_jax.models.networks import build_network, create_abstract_params, init_classifier


class ToyNetwork(nn.Module):
    num_classes: int
    hidden_size: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x, t, condition):
        embedding = embed_condition(
            t,
            condition,
            num_classes=self.num_classes,
            features=self.hidden_size,
            fourier_features=8,
        )
        h = nn.Dense(self.hidden_size, name="in")(x.reshape(len(x), -1)) + embedding
        h = nn.silu(nn.Dense(self.hidden_size, name="hidden")(h))
        return nn.Dense(x[0].size, name="out")(h).reshape(x.shape)


class ToyArchitecture(Backbone):
    module_path = f"{__name__}:ToyNetwork"
    muon_parameters = ("hidden/kernel",)

    kind: Literal["toy"] = "toy"
    hidden_size: int = 16


@pytest.fixture
def toy_config(synthetic_dataset_path):
    """Register the toy backbone for one test, and yield a config that trains it."""
    register_backbone(ToyArchitecture)
    try:
        changes = {"train.steps": 100, "log.preview_every": 0, "log.held_out_every": 0}
        config = create_tiny_config(synthetic_dataset_path, changes)
        with config.unlocked():
            config.model = pguide_jax.default_config("toy").model
        yield config
    finally:
        del ARCHITECTURES["toy"]


def test_registered_backbone_trains_with_muon_and_reloads(toy_config, tmp_path):
    toy_config.model.hidden_size = 32
    toy_config.train.optimizer = "muon"
    model = pguide_jax.train(toy_config, tmp_path / "run")
    losses = [loss for _, loss in read_log(tmp_path / "run", "loss")]
    assert losses[-1] < losses[0]
    reloaded = pguide_jax.load(tmp_path / "run/export")
    assert reloaded.spec.architecture == ToyArchitecture(hidden_size=32)
    assert_trees_equal(reloaded.weights, model.weights)
    assert np.isfinite(reloaded.sample([0, 1], decode=False)).all()


def test_registered_backbone_gets_the_parameters_of_every_condition_field():
    params = create_abstract_params(ToyArchitecture(), 3, (2,), flow_map=True)
    assert set(params["label"]) == {"table", "scale", "class_scale", "flow_map"}


def test_validation_reads_the_registry(toy_config, tmp_path):
    with pytest.raises(PGuideError, match=r"model\.kind.*'toy'.*'unknown'"):
        Settings.parse_values({"model": {"kind": "unknown"}}, "config")
    with pytest.raises(PGuideError, match=r"model\.hidden_size"):
        Settings.parse_values({"model": {"kind": "toy", "hidden_size": "wide"}}, "config")
    toy_config.train.remat = True
    with pytest.raises(PGuideError, match=r"train\.remat.*'toy'"):
        pguide_jax.train(toy_config, tmp_path / "run")


def test_duplicate_kind_is_rejected():
    with pytest.raises(ValueError, match=r"kind.*'dit'"):
        register_backbone(DiTArchitecture)


def test_registry_does_not_import_jax():
    script = "import sys, pguide_jax.config.architectures; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


def is_stored_as_muon_parameter(path):
    """The selection that the optimizer states in released checkpoints have."""
    return len(path) == 3 and path[0] != "time" and path[1] != "modulation" and path[2] == "kernel"


def assert_muon_selection_is_stable(architecture, params):
    paths = list(flatten_dict(params))
    expected = list(filter(is_stored_as_muon_parameter, paths))
    assert expected
    assert list(filter(architecture.is_muon_parameter, paths)) == expected


@pytest.mark.parametrize(
    "architecture",
    [
        DiTArchitecture(width=16, depth=1, heads=2, lightning=True, qk_norm=True),
        UNetArchitecture(width=8, multipliers=(1, 2), blocks=1, attention_at=(4,)),
        MLPArchitecture(depth=1),
    ],
    ids=lambda architecture: architecture.kind,
)
def test_muon_selection_matches_stored_optimizer_states(architecture):
    params = create_abstract_params(architecture, 3, (4, 4, 1), flow_map=True)
    assert_muon_selection_is_stable(architecture, params)
    assert_muon_selection_is_stable(CustomArchitecture(name="Copy", fields={}, layout=""), params)


@pytest.mark.parametrize("shape", [(2,), (16, 16, 1)])
def test_muon_selection_of_the_classifier(shape):
    architecture = ClassifierArchitecture(width=8)
    network = build_network(architecture, 3, jnp.float32)
    params = jax.eval_shape(lambda: init_classifier(network, jax.random.key(0), shape))
    assert_muon_selection_is_stable(architecture, params)
