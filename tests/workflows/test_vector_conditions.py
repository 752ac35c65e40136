"""Models that are conditioned on vectors, through every command.

The data's two halves have the brightness in their vector, so a sample shows whether it followed.
"""

import json

import jax
import numpy as np
import pytest
from external_checkpoints import write_vae
from helpers import assert_trees_equal, compute_rms, create_tiny_config, read_log

import pguide_jax
from pguide_jax import PGuideError
from pguide_jax.data.registry import open_dataset
from pguide_jax.data.vectors import read_vectors
from pguide_jax.main import main

REQUESTS = np.array([[70, 180, 5], [180, 70, 5], [100, 100, 5], [160, 140, 5]], np.float32)


def create_examples(count, seed=0):
    rng = np.random.default_rng(seed)
    brightness = rng.uniform(50, 200, (count, 2))
    images = np.repeat(brightness, 32, axis=1).reshape(count, 8, 8, 1)
    images = (images + rng.normal(0, 3, images.shape)).round().astype(np.uint8)
    return images, np.column_stack([brightness, np.full(count, 5)])  # The last is constant.


def measure_brightness(images):
    return images.reshape(len(images), 2, -1).mean(axis=2)


@pytest.fixture(scope="module")
def data_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("vectors") / "data.npz"
    arrays = *create_examples(300), *create_examples(32, seed=1)
    np.savez(path, **dict(zip(("x_train", "c_train", "x_test", "c_test"), arrays, strict=True)))
    return path


def train_model(data_path, name, changes):
    changes = {"log.preview_every": 0, "sample.w": 1.0} | changes
    return pguide_jax.train(create_tiny_config(data_path, changes), data_path.parent / name)


@pytest.fixture(scope="module")
def vector_model(data_path):
    return train_model(data_path, "learned", {})


@pytest.fixture(scope="module")
def plain_vector_model(data_path):
    return train_model(data_path, "plain", {"prior.kind": "standard", "train.steps": 500})


@pytest.fixture
def requests_path(tmp_path):
    np.save(tmp_path / "vectors.npy", REQUESTS)
    return tmp_path / "vectors.npy"


def test_the_prior_is_the_regression_on_the_vectors(vector_model):
    mean, std = vector_model.prior(conditions=REQUESTS)
    np.testing.assert_allclose(measure_brightness(mean + 1) * 127.5, REQUESTS[:, :2], atol=1)
    np.testing.assert_allclose(std, vector_model.spec.min_std)
    np.testing.assert_allclose(vector_model.prior("null").std * 127.5, 150 / 12**0.5, rtol=0.1)


def test_samples_follow_their_vectors_and_steering_extrapolates(vector_model):
    model = pguide_jax.load(vector_model.directory)
    images = model.sample(conditions=REQUESTS)
    np.testing.assert_allclose(measure_brightness(images), REQUESTS[:, :2], atol=8)
    np.testing.assert_array_equal(images, vector_model.sample(conditions=REQUESTS.tolist()))
    steered = measure_brightness(model.sample(conditions=REQUESTS, w=1.3))
    assert (np.abs(steered - 125) > np.abs(measure_brightness(images) - 125)).all()


def test_the_null_label_covers_the_training_vectors(vector_model):
    brightness = measure_brightness(vector_model.sample(["null"] * 200))
    np.testing.assert_allclose(brightness.mean(axis=0), 125, atol=10)
    np.testing.assert_allclose(brightness.std(axis=0), 150 / 12**0.5, rtol=0.2)


def test_the_network_reads_the_vectors_and_cfg_extrapolates(plain_vector_model):
    model = plain_vector_model
    images = model.sample(conditions=REQUESTS)
    error = compute_rms(measure_brightness(images) - REQUESTS[:, :2])
    assert error < 0.4 * REQUESTS[:, :2].std()
    noise = np.random.default_rng(0).normal(size=(4, 8, 8, 1))
    v_y = model.velocity(noise, np.zeros(4), conditions=REQUESTS)
    v_null = model.velocity(noise, np.zeros(4), ["null"] * 4)
    actual = model.sample(conditions=REQUESTS, noise=noise, steps=1, w_cfg=2, decode=False)
    np.testing.assert_allclose(actual, noise + 2 * v_y - v_null, atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"conditions": np.zeros((2, 4))}, "length 3"),
        ({"conditions": np.zeros((0, 3))}, "shape"),
        ({"conditions": [[1, np.nan, 5]]}, r"conditions\[0, 1\] is nan"),
        ({"conditions": [[1e60, 1, 5]]}, r"conditions\[0, 0\] is inf"),
        ({"conditions": [[1, 2, 5], [1, 2]]}, "conditions"),
        ({"conditions": ["a prompt"]}, "conditions"),
        ({"conditions": REQUESTS, "labels": ["null"]}, "mutually exclusive"),
        ({"labels": [0]}, "conditions"),
        ({"labels": [1]}, "conditions"),
        ({}, "conditions"),
    ],
)
def test_invalid_conditions_are_rejected(vector_model, arguments, message):
    with pytest.raises(PGuideError, match=message):
        vector_model.sample(**arguments)


def test_a_class_model_rejects_vectors_and_keeps_its_format(model, workdir):
    with pytest.raises(PGuideError, match="conditions"):
        model.sample(conditions=[[0.0]])
    assert "vectors" not in json.loads((workdir / "export/model.json").read_text())["model"]


def test_the_commands_pass_vectors_through_their_files(vector_model, requests_path, monkeypatch):
    monkeypatch.chdir(requests_path.parent)
    flag = f"--model={vector_model.directory}"
    assert main(["sample", flag, f"--conditions={requests_path}", "--out=a.npz"]) == 0
    samples = np.load("a.npz")
    np.testing.assert_array_equal(samples["arr_0"], vector_model.sample(conditions=REQUESTS))
    assert main(["invert", flag, "--images=a.npz", "--steps=40", "--out=noise.npz"]) == 0
    assert main(["sample", flag, "--noise=noise.npz", "--steps=40", "--out=b.npz"]) == 0
    np.testing.assert_allclose(np.load("b.npz")["arr_0"], samples["arr_0"], atol=2)
    np.testing.assert_array_equal(np.load("b.npz")["conditions"], REQUESTS)

    np.save("one.npy", REQUESTS[0])
    flags = "--images=a.npz", "--conditions=one.npy", "--strength=1", "--out=c.npz"
    assert main(["edit", flag, *flags]) == 0
    np.testing.assert_allclose(measure_brightness(np.load("c.npz")["arr_0"]), [[70, 180]] * 4, 0.15)
    assert main(["sample", flag, "--num=4", "--out=drawn.npz"]) == 0
    np.testing.assert_array_equal(
        np.load("drawn.npz")["conditions"], vector_model.sample_conditions(4)
    )


def test_commands_name_what_needs_classes(plain_vector_model, requests_path, assert_rejected):
    flags = f"--model={plain_vector_model.directory}", f"--out={requests_path.parent / 'out'}"
    for command in (["classifier"], ["figures"], ["sample", "--layout=class_directories"]):
        assert_rejected([*command, *flags], "needs classes")
    np.save(requests_path, np.array([{}]), allow_pickle=True)
    assert_rejected(["sample", *flags, f"--conditions={requests_path}"], "vectors.npy")


def test_the_pure_sampler_is_differentiable_in_the_vectors(vector_model):
    sample = vector_model.build_sampler()

    def compute_brightness(vectors):
        x_1 = sample(vector_model.weights, np.zeros((1, 8, 8, 1)), conditions=vectors)
        return 127.5 * x_1[:, :4].mean()

    np.testing.assert_allclose(jax.grad(compute_brightness)(REQUESTS[2:3]), [[1, 0, 0]], atol=0.2)


def test_steer_extrapolates_from_the_mean_of_its_data(plain_vector_model, tmp_path):
    images, vectors = create_examples(600)
    is_bright = vectors[:, 0] > 125
    np.savez(tmp_path / "bright.npz", x_train=images[is_bright], c_train=vectors[is_bright])
    pguide_jax.steer(plain_vector_model, tmp_path / "steered", data=tmp_path / "bright.npz")
    steered = pguide_jax.load(tmp_path / "steered")
    differences = (REQUESTS - vectors[is_bright].mean(axis=0))[:, :2] / 127.5
    offsets = np.repeat(differences, 32, axis=1).reshape(4, 8, 8, 1)
    actual = steered.sample(REQUESTS, noise=0 * offsets, w=1.5, decode=False)
    expected = plain_vector_model.sample(REQUESTS, noise=0.5 * offsets, decode=False)
    assert compute_rms(actual - expected) < 0.01


@pytest.mark.slow
def test_the_likelihood_is_highest_for_an_images_own_vector(vector_model):
    images, vectors = create_examples(4, seed=2)
    own, other = (
        vector_model.compute_log_likelihood(images, conditions=conditions, steps=8)
        for conditions in (vectors, vectors + np.array([30, -30, 0]))
    )
    assert (own > other).all()


@pytest.mark.slow
def test_the_compiled_export_takes_vectors(vector_model, tmp_path):
    program = (vector_model.export(tmp_path / "export", compiled=True) / "sampler.jax").read_bytes()
    sample = jax.export.deserialize(bytearray(program)).call
    actual = sample(REQUESTS, np.uint32(3), np.float32(1.2))
    np.testing.assert_allclose(actual, vector_model.sample(REQUESTS, 3, w=1.2).astype(int), atol=1)


@pytest.mark.slow
def test_a_lone_export_is_distilled_without_data(plain_vector_model, tmp_path):
    teacher = pguide_jax.load(plain_vector_model.export(tmp_path / "export"))
    pguide_jax.distill(teacher, tmp_path / "student", min_scale=3, max_scale=3, steps=400)
    student = pguide_jax.load(tmp_path / "student")
    vectors = create_examples(32, seed=2)[1]
    guided, unguided = (teacher.sample(vectors, w_cfg=w, steps=32, decode=False) for w in (3, 1))
    error = compute_rms(student.sample(vectors, decode=False) - guided)
    assert error < 0.6 * compute_rms(unguided - guided)


@pytest.mark.slow
def test_distances_rank_settings_and_the_accuracy_needs_classes(vector_model, tmp_path):
    good, bad = (pguide_jax.evaluate(vector_model, num=300, w=w) for w in (1, 2))
    assert good.scores["fd_classifier"] < bad.scores["fd_classifier"] / 3
    assert "accuracy" not in good.scores
    assert "needs classes" in good.flags["accuracy"]
    with pytest.raises(PGuideError, match="min_accuracy"):
        pguide_jax.tune(vector_model, tmp_path / "tuned", passes=2, min_accuracy=0.5)
    tuned = pguide_jax.tune(vector_model, tmp_path / "tuned", passes=2, methods="pguide", num=64)
    assert tuned.spec.sampling.passes <= 2
    assert len(pguide_jax.sweep(tuned, tmp_path / "sweep", w=[1, 1.5], num=64).rows) == 2


@pytest.mark.slow
def test_labels_beside_the_vectors_give_the_accuracy(vector_model, tmp_path):
    images, vectors = create_examples(300)
    np.savez(tmp_path / "a.npz", x_train=images, c_train=vectors, y_train=vectors[:, 0] > 125)
    assert pguide_jax.evaluate(vector_model, data=tmp_path / "a.npz").scores["accuracy"] > 0.9


@pytest.mark.slow
def test_the_prior_network_learns_a_nonlinear_mean_and_stops_on_noise(tmp_path):
    rng = np.random.default_rng(0)
    vectors = rng.uniform(-1, 1, (400, 1))
    images = rng.normal(50 + 150 * vectors[..., None, None] ** 2, 8, (400, 8, 8, 1)).astype("u1")
    changes = {"prior.fit": "network", "prior.widths": (8,), "prior.steps": 400, "train.steps": 1}
    config = create_tiny_config("", changes)
    pguide_jax.train(config, tmp_path / "run", dataset=(images, vectors))
    mean, std = pguide_jax.load(tmp_path / "run").prior(conditions=[-0.8, 0, 0.8])
    np.testing.assert_allclose(127.5 * (mean.mean((1, 2, 3)) + 1), [146, 50, 146], atol=8)
    assert 6 < 127.5 * std.mean() < 15  # The noise is 8, and a linear mean would leave 45.

    dataset = images[:40], rng.normal(size=(40, 16))
    model = pguide_jax.train(config, tmp_path / "noise", dataset=dataset)
    assert read_log(tmp_path / "noise", "held_out_loss", "prior")[-1][0] < 400
    assert 127.5 * model.prior(conditions=dataset[1]).std.mean() > 30


@pytest.mark.slow
def test_fine_tuning_keeps_the_vectors_units_or_adds_vectors(vector_model, model, tmp_path):
    images, vectors = create_examples(40, seed=2)
    changes = {"train.steps": 1, "train.learning_rate": 1e-9}
    x, t = np.zeros((4, 8, 8, 1)), np.full(4, 0.5)
    for index, (start, labels) in enumerate([(vector_model, REQUESTS), (model, ["null"] * 4)]):
        config = create_tiny_config("", changes | {"train.init_from": str(start.directory)})
        tuned = pguide_jax.train(config, tmp_path / str(index), dataset=(images, vectors))
        expected = start.velocity(x, t, labels)
        np.testing.assert_allclose(tuned.velocity(x, t, REQUESTS), expected, atol=1e-4)


@pytest.mark.slow
def test_a_resumed_run_equals_an_uninterrupted_one(vector_model, data_path):
    train_model(data_path, "resumed", {"train.steps": 100})
    assert_trees_equal(train_model(data_path, "resumed", {}).weights, vector_model.weights)


@pytest.mark.slow
def test_the_latent_cache_keeps_the_vectors(data_path, tmp_path):
    vae = write_vae(tmp_path / "vae")
    cache = pguide_jax.encode(data_path, tmp_path / "latents", image_size=16, vae=vae)
    expected = create_examples(300)[1].astype(np.float32)
    np.testing.assert_array_equal(read_vectors(open_dataset(cache, 16, 3).train), expected)
    changes = {"train.steps": 1, "data.channels": 3, "data.image_size": 16}
    model = pguide_jax.train(create_tiny_config(cache, changes), tmp_path / "run")
    assert model.sample(conditions=REQUESTS).shape == (4, 16, 16, 3)
