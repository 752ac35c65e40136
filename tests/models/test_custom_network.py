"""Training and loading a user-defined velocity network."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_trees_equal, create_tiny_config, read_log

import pguide_jax
from pguide_jax import PGuideError


class CustomNetwork(nn.Module):
    num_classes: int
    widths: list[int]
    gain: float = 1.0
    fault: str = ""
    limit: float = float("inf")

    @nn.compact
    def __call__(self, x, t, labels):
        embedding_count = self.num_classes + (self.fault != "no null")
        h = jnp.column_stack([x.reshape(len(x), -1), t, nn.Embed(embedding_count, 4)(labels)])
        for width in self.widths:
            h = nn.silu(nn.Dense(width)(h))
        if self.fault == "state":
            h = nn.BatchNorm(use_running_average=True)(h)
        if self.fault == "boxed":
            h += self.param("b", nn.with_partitioning(nn.initializers.zeros, (None,)), (1,))
        h = nn.Dropout(0.01, deterministic=not self.has_rng("dropout"))(h)
        h = self.gain * nn.Dense(x[0].size, dtype=jnp.bfloat16)(h)
        return h if self.fault == "flat" else h.reshape(x.shape)


class EditedNetwork(CustomNetwork):
    @nn.compact
    def __call__(self, x, t, labels):
        return nn.Dense(1)(x)


def create_network(num_classes=3, **fields):
    return CustomNetwork(num_classes, [64], **fields)


@pytest.fixture(scope="module")
def custom_workdir(tmp_path_factory, synthetic_dataset_path):
    directory = tmp_path_factory.mktemp("runs") / "custom"
    pguide_jax.train(create_tiny_config(synthetic_dataset_path), directory, network=create_network)
    return directory


def test_custom_network_trains_and_reloads(custom_workdir):
    losses = [loss for _, loss in read_log(custom_workdir, "loss")]
    assert losses[-1] < losses[0]
    model = pguide_jax.load(
        custom_workdir / "export", network=create_network(), precision="float32"
    )
    images = model.sample([0, 1, 2] * 8, solver="ab2", w_cfg=1.1, w=1)
    np.testing.assert_allclose(images.reshape(8, 3, -1).mean((0, 2)), [50, 125, 200], atol=20)
    assert_trees_equal(
        pguide_jax.load(custom_workdir, network=create_network).weights, model.weights
    )


def test_invalid_baseline_is_rejected_before_training(synthetic_dataset_path, tmp_path):
    config = create_tiny_config(
        synthetic_dataset_path, {"baseline": True, "train.label_dropout": 0}
    )
    with pytest.raises(PGuideError, match="label 3"):
        pguide_jax.train(config, tmp_path / "run", network=create_network(fault="no null"))
    assert not (tmp_path / "run").exists()


def test_loading_requires_the_same_module(custom_workdir, workdir):
    for directory in (custom_workdir, custom_workdir / "export"):
        with pytest.raises(PGuideError, match=r"CustomNetwork\(.*network=CustomNetwork"):
            pguide_jax.load(directory)
        with pytest.raises(PGuideError, match=r"gain=1\.0.*CustomNetwork.*gain=2"):
            pguide_jax.load(directory, network=create_network(gain=2))
        with pytest.raises(PGuideError, match="EditedNetwork"):
            pguide_jax.load(directory, network=EditedNetwork(3, [64]))
    with pytest.raises(PGuideError, match=r"\bdit\b"):
        pguide_jax.load(workdir, network=create_network)


def test_resuming_requires_the_same_module(custom_workdir, synthetic_dataset_path, tmp_path):
    for other_network in (None, create_network(gain=2), EditedNetwork(3, [64])):
        with pytest.raises(PGuideError, match="CustomNetwork"):
            pguide_jax.train(
                create_tiny_config(synthetic_dataset_path), custom_workdir, network=other_network
            )
    assert (
        pguide_jax.train(
            create_tiny_config(synthetic_dataset_path), custom_workdir, network=create_network
        ).step
        == 200
    )
    config = create_tiny_config(
        synthetic_dataset_path, {"train.init_from": custom_workdir, "train.steps": 50}
    )
    pguide_jax.train(config, tmp_path, network=create_network)
    assert read_log(tmp_path, "loss")[0][1] < read_log(custom_workdir, "loss")[0][1]


@pytest.mark.parametrize(
    ("network", "pattern"),
    [
        (create_network(fault="no null"), "label 3"),
        (create_network(fault="state"), "batch_stats"),
        (create_network(fault="flat"), r"shape \(64,\)"),
        (create_network(fault="boxed"), "with_partitioning"),
        (nn.Dense(3), r"\(x, t, labels\)"),
        (lambda num_classes: "custom", r"\bstr\b"),
    ],
)
def test_invalid_module_is_rejected_before_training(
    synthetic_dataset_path, tmp_path, network, pattern
):
    with pytest.raises(PGuideError, match=pattern):
        pguide_jax.train(
            create_tiny_config(synthetic_dataset_path), tmp_path / "run", network=network
        )
    assert not (tmp_path / "run").exists()
