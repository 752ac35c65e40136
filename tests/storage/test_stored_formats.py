"""Files of format version 1 must always load. Add to `stored/`, but never regenerate it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import hash_files, read_all_examples

import pguide_jax
from pguide_jax.data.registry import open_dataset
from pguide_jax.storage.workdir_records import Run

STORED = Path(__file__).parents[1] / "stored/version_1"


@pytest.fixture
def stored_arrays(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    return np.load("expected.npz")


def compute_velocity(model, stored_arrays):
    return model.velocity(stored_arrays["x"], np.array([0.2, 0.5, 0.9]), [0, 1, 2])


@pytest.mark.parametrize("directory", ["export", "run"])
def test_the_weights_give_the_same_field_and_prior(stored_arrays, directory):
    model = pguide_jax.load(directory)
    assert (model.step, model.class_names) == (20, ["dark", "light"])
    np.testing.assert_allclose(
        compute_velocity(model, stored_arrays), stored_arrays["velocity"], atol=1e-4
    )
    np.testing.assert_array_equal(model.prior([0, 1, 2]), stored_arrays["prior"])
    images = model.sample([0, 1], noise=stored_arrays["x"][:2]).astype(int)
    np.testing.assert_allclose(images, stored_arrays["images"], atol=1)


def test_the_run_resumes_from_its_checkpoint(stored_arrays, capfd):
    config = Run.read_json(Path("run")).settings.model_dump()
    config["train"]["steps"] = 21
    model = pguide_jax.train(config, "run")
    assert "20 of 21" in capfd.readouterr().err
    change = np.abs(compute_velocity(model, stored_arrays) - stored_arrays["velocity"]).max()
    assert 0 < change < 0.5 * np.abs(stored_arrays["velocity"]).max()


def test_the_latent_cache_gives_the_same_examples(stored_arrays):
    examples = read_all_examples(open_dataset("latents", 4, 3).train)
    np.testing.assert_array_equal(examples["latents"], stored_arrays["latents"])
    np.testing.assert_array_equal(examples["label"], np.load("data.npz")["y_train"])


def assert_matches_release(model, name, stored, **scales):
    """Compare `model` with the outputs of release 0.1.0 that are stored under `name`."""
    expected, x = np.load("expected_models.npz"), stored["x"]
    times, w_distill = np.array([0.2, 0.5, 0.9]), scales.get("w_distill", 1)
    actual = {
        "velocity": model.velocity(x, times, [0, 1, 2], w_distill=w_distill),
        "prior": model.prior([0, 1, 2]),
        "samples": model.sample([0, 1], noise=x[:2], decode=False, **scales),
    }
    for key, value in actual.items():
        np.testing.assert_allclose(value, expected[f"{name}.{key}"], atol=1e-4, err_msg=key)


@pytest.mark.parametrize(
    ("name", "scales"),
    [
        ("dit", {}),
        ("mlp", {"w_cfg": 2}),
        ("steered", {"w": 1.5}),
        ("distilled", {"w_distill": 2}),
        ("classifier", {"w_classifier": 3}),
    ],
)
def test_each_kind_of_model_gives_the_released_outputs(stored_arrays, name, scales):
    model = pguide_jax.load(name)
    assert (model.step, model.class_names) == (20, ["dark", "light"])
    assert_matches_release(model, name, stored_arrays, **scales)


@pytest.mark.slow
@pytest.mark.optimized
def test_a_job_resumes_to_the_released_result(stored_arrays):
    settings = json.loads(Path("classifier/job.json").read_text())["settings"] | {"steps": 12}
    model = pguide_jax.train_classifier("mlp", "classifier", data="data.npz", **settings)
    assert_matches_release(model, "classifier.resumed", stored_arrays, w_classifier=3)


@pytest.mark.parametrize("has_export", [True, False])
def test_distill_returns_a_released_student_and_keeps_its_files(stored_arrays, has_export):
    if not has_export:
        shutil.rmtree("distilled/export")
    expected_hashes = hash_files(Path("distilled"))
    with pytest.raises(pguide_jax.PGuideError, match=r"steps.*--out"):
        pguide_jax.distill("mlp", "distilled", steps=12)
    with pytest.raises(pguide_jax.PGuideError, match=r"model.*--out"):
        pguide_jax.distill("dit", "distilled")
    student = pguide_jax.distill("mlp", "distilled", data="data.npz", steps=6)
    assert_matches_release(student, "distilled", stored_arrays, w_distill=2)
    assert hash_files(Path("distilled")).items() >= expected_hashes.items()


@pytest.mark.parametrize("source", ["export", "checkpoints"])
def test_a_run_written_under_brackets_opens_without_being_modified(stored_arrays, source):
    if source == "checkpoints":
        shutil.rmtree("a[1]/run/export")
    expected_hashes = hash_files(Path("a[1]"))
    assert_matches_release(pguide_jax.load("a[1]/run"), "a[1]", stored_arrays)
    assert hash_files(Path("a[1]")) == expected_hashes
    assert not Path("a[1]/run/checkpoints/damaged").exists()


def test_a_run_resumes_twice_in_its_released_order(stored_arrays):
    config = Run.read_json(Path("a[1]/run")).settings.model_dump()
    for steps in (23, 26):
        config["train"]["steps"] = steps
        pguide_jax.train(config, "a[1]/run")
    assert_matches_release(pguide_jax.load("a[1]/run"), "a[1].resumed", stored_arrays)


def test_a_job_that_resumes_keeps_its_stored_keys_and_data_order(stored_arrays):
    path = Path("classifier/job.json")
    before = json.loads(path.read_text())
    options = before["settings"] | {"fsdp": True, "checkpoint_every": 7}
    pguide_jax.train_classifier("mlp", "classifier", data="data.npz", **options)
    after = json.loads(path.read_text())
    assert after["shuffle_version"] == 1
    assert after["settings"].items() >= before["settings"].items()
    assert not {"fsdp", "checkpoint_every"} & after["settings"].keys()
