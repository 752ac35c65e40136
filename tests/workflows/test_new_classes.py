"""The three ways in which an unconditional model gains classes."""

import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from helpers import create_tiny_config

import pguide_jax
from pguide_jax import PGuideError
from pguide_jax.flow.gaussian import create_standard_gaussian
from pguide_jax.storage.export import Weights
from pguide_jax.training.warm_start import select_label_embeddings
from pguide_jax.workflows.model_data import open_model_data

LABELS = np.repeat([0, 2], 16)  # the darkest and the lightest class


@pytest.fixture(scope="module")
def unconditional_model(plain_model, tmp_path_factory):
    """The null label's field of a trained model, as a model without labels."""
    update = {"class_names": ("unlabeled",), "class_counts": (1,), "conditioning": "label_free"}
    params = select_label_embeddings(plain_model.spec, plain_model.weights.params, [None])
    weights = Weights(params, create_standard_gaussian((2, *plain_model.spec.shape)))
    model = pguide_jax.Model(plain_model.spec.model_copy(update=update), weights)
    return pguide_jax.load(model.export(tmp_path_factory.mktemp("unconditional")))


def compute_brightness_difference(model, **options):
    """Return the mean pixel value of the lightest class minus that of the darkest."""
    images = model.sample(LABELS, **options).astype(float)
    return images[16:].mean() - images[:16].mean()


def test_steer_adds_classes_that_act_by_default(
    unconditional_model, synthetic_dataset_path, tmp_path
):
    steered = pguide_jax.steer(unconditional_model, tmp_path, data=synthetic_dataset_path)
    assert pguide_jax.load(tmp_path).class_names == ["dark", "grey", "../light"]
    assert compute_brightness_difference(steered) > compute_brightness_difference(steered, w=1) + 30
    np.testing.assert_array_equal(
        steered.sample(LABELS, w=1), unconditional_model.sample(0 * LABELS)
    )


@pytest.mark.slow
def test_classifier_adds_classes_that_act_by_default_and_can_be_distilled(
    unconditional_model, synthetic_dataset_path, tmp_path
):
    guided = pguide_jax.train_classifier(
        unconditional_model,
        tmp_path / "classifier",
        data=synthetic_dataset_path,
        steps=150,
        width=8,
        batch_size=16,
    )
    assert (
        compute_brightness_difference(guided)
        > compute_brightness_difference(guided, w_classifier=1) + 30
    )
    student = pguide_jax.distill(guided, tmp_path / "student", min_scale=2, max_scale=2, steps=300)
    expected = compute_brightness_difference(guided, steps=16)
    assert compute_brightness_difference(student) == pytest.approx(expected, rel=0.3)


def test_fine_tuning_learns_classes_without_updating_other_kernels(
    unconditional_model, synthetic_dataset_path, tmp_path
):
    changes = {
        "prior.kind": "standard",
        "train.init_from": str(unconditional_model.directory),
        "train.trainable": "conditioning",
        "train.steps": 100,
        "train.learning_rate": 1e-3,
        "train.weight_decay": 0.1,
        "log.held_out_every": 0,
        "log.preview_every": 0,
    }
    tuned = pguide_jax.train(create_tiny_config(synthetic_dataset_path, changes), tmp_path)
    assert compute_brightness_difference(tuned) > 60
    before, after = (flatten_dict(m.weights.params, sep="/") for m in (unconditional_model, tuned))
    del before["label/table"]
    changed_layers = {
        name.rpartition("/")[0]
        for name in before
        if not np.allclose(before[name], after[name], atol=1e-5)
    }
    assert changed_layers == {"time/hidden", "time/out", "block_0/modulation", "out_modulation"}


def test_unconditional_model_is_evaluated_on_all_classes(
    unconditional_model, synthetic_dataset_path
):
    data = open_model_data(unconditional_model, synthetic_dataset_path)
    assert data.dataset.train.class_counts == (200,)


def test_invalid_requests_are_rejected(unconditional_model, synthetic_dataset_path, tmp_path):
    with pytest.raises(PGuideError, match="class_map"):
        pguide_jax.steer(
            unconditional_model, tmp_path, data=synthetic_dataset_path, class_map={"dark": 0}
        )
    config = create_tiny_config(synthetic_dataset_path, {"train.trainable": "conditioning"})
    with pytest.raises(PGuideError, match=r"train\.init_from"):
        pguide_jax.train(config, tmp_path)
