"""Starting a run from another model's weights, with `train.init_from`."""

import shutil

import jax
import numpy as np
import pytest
from helpers import assert_trees_equal, create_tiny_config, randomize_params, read_log

import pguide_jax
from pguide_jax import PGuideError
from pguide_jax.config.architectures import UNetArchitecture
from pguide_jax.data.class_mapping import match_classes
from pguide_jax.models.networks import create_abstract_params
from pguide_jax.storage.export import StoredModel, Weights
from pguide_jax.training.warm_start import inherit_architecture, inherit_params


def test_training_starts_from_the_weights_and_resumes_without_them(
    workdir, synthetic_dataset_path, tmp_path
):
    start = shutil.copytree(workdir / "export", tmp_path / "start")
    changes = {"train.init_from": start, "model.width": 64, "train.steps": 50}
    model = pguide_jax.train(create_tiny_config(synthetic_dataset_path, changes), tmp_path / "run")
    assert model.spec.architecture.width == 16
    # Both runs see the same batches, so without the warm start the ratio would be 1.
    assert read_log(tmp_path / "run", "loss")[0][1] < 0.9 * read_log(workdir, "loss")[0][1]
    shutil.rmtree(start)
    extended = create_tiny_config(synthetic_dataset_path, changes | {"train.steps": 51})
    assert pguide_jax.train(extended, tmp_path / "run").step == 51


def test_a_warm_start_adapts_to_new_classes_and_a_new_image_size(workdir, model, tmp_path):
    images = np.full((4, 12, 12), 99, np.uint8)
    np.savez(tmp_path / "other.npz", x=images, y=["grey", "blue", "dark", "red"])
    changes = {"train.init_from": workdir, "data.image_size": 12, "train.steps": 1}
    config = create_tiny_config(tmp_path / "other.npz", changes | {"train.learning_rate": 1e-12})
    trained = pguide_jax.train(config, tmp_path / "run")
    assert trained.class_names == ["blue", "dark", "grey", "red"]
    table = model.weights.params["label"]["table"][np.array([3, 0, 1, 3, 3])]
    expected = model.weights.params | {"label": {"table": table}}
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), trained.weights.params, expected
    )


def test_a_unet_keeps_its_attention_and_starts_new_classes_at_zero(model):
    unet = UNetArchitecture(width=8, multipliers=(1, 2), blocks=1, attention_at=(4,))
    spec = model.spec.model_copy(update={"architecture": unet})
    params = randomize_params(create_abstract_params(unet, 3, spec.shape))
    adapted_architecture = inherit_architecture(spec, UNetArchitecture(dropout=0.3), (16, 16, 1))
    assert (
        adapted_architecture.width,
        adapted_architecture.attention_at,
        adapted_architecture.dropout,
    ) == (8, (8,), 0.3)

    inherited = inherit_params(StoredModel(spec, Weights(params, None), 0), ["new", "dark"])
    assert_trees_equal(
        inherited["label"]["table"], np.stack([np.zeros(32), params["label"]["table"][0]])
    )
    assert_trees_equal(
        jax.tree.map(np.shape, inherited),
        jax.tree.map(np.shape, create_abstract_params(adapted_architecture, 2, (16, 16, 1))),
    )


def test_numbered_classes_match_in_order():
    assert match_classes(["0", "1"], ["cat", "dog"]) == [0, 1]
    assert match_classes(["0", "1", "2"], ["cat", "2"]) == [None, 2]
    assert match_classes(["dog", "cow"], ["cat", "dog"]) == [None, 0]


def test_an_incompatible_model_is_rejected_before_the_workdir_is_created(
    workdir, synthetic_dataset_path, tmp_path
):
    for changes, expected_fragment in (
        ({"data.channels": 3}, "data.channels"),
        ({"train.init_from": synthetic_dataset_path}, "pguide import"),
    ):
        with pytest.raises(PGuideError, match=expected_fragment):
            pguide_jax.train(
                create_tiny_config(synthetic_dataset_path, {"train.init_from": workdir} | changes),
                tmp_path / "run",
            )
    assert not (tmp_path / "run").exists()
