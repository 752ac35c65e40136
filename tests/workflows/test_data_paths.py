"""Later commands find a model's training data, and no other data of the same name."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_trees_equal, hash_files, read_all_examples

import pguide_jax
from pguide_jax import PGuideError
from pguide_jax.data import registry
from pguide_jax.storage.workdir_records import Run
from pguide_jax.workflows.model_data import open_model_data

STORED = Path(__file__).parents[1] / "stored/version_1"
IMAGES = np.load(STORED / "data.npz")["x_train"]


def create_config(source):
    config = json.loads((STORED / "a[1]/run/run.json").read_text())["settings"]
    config["data"]["source"], config["train"]["steps"] = source, 2
    config["prior"]["kind"] = "standard"
    return config


def read_default_images(model):
    return read_all_examples(open_model_data(pguide_jax.load(model), None).dataset.train)["image"]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A run and a job on `mine/mnist_subset`, an .npz file, outside the directory of the data."""
    root = tmp_path_factory.mktemp("project")
    (root / "home/mine").mkdir(parents=True)
    shutil.copy(STORED / "data.npz", root / "home/mine/mnist_subset")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root / "home")
        model = pguide_jax.train(create_config("mine/mnist_subset"), root / "run")
        pguide_jax.steer(model, root / "job").export(root / "export")
    return root


@pytest.fixture(autouse=True)
def other_directory(tmp_path, monkeypatch):
    """Change the working directory, and replace the built-in `mnist_subset` by inverted images."""
    arrays = dict(np.load(STORED / "data.npz")) | {"x_train": 255 - IMAGES}
    np.savez(tmp_path / "inverted.npz", **arrays)
    monkeypatch.setitem(registry.EMBEDDED, "mnist_subset", tmp_path / "inverted.npz")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def empty_cache(project, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def test_a_standalone_export_finds_its_data_without_storing_the_path(project):
    assert_trees_equal(read_default_images(project / "export"), IMAGES)
    for path in hash_files(project / "export"):
        assert b"mine/" not in path.read_bytes() and project.name.encode() not in path.read_bytes()


@pytest.mark.parametrize("name", ["run", "run/export", "job"])
def test_a_relative_source_resolves_from_another_directory(project, empty_cache, name):
    assert_trees_equal(read_default_images(project / name), IMAGES)


@pytest.mark.parametrize("class_map", [None, {"dark": "light", "light": "dark"}])
def test_a_copied_export_rejects_the_built_in_data_of_that_name(project, empty_cache, class_map):
    with pytest.raises(PGuideError, match="--data"):
        pguide_jax.steer(project / "export", "out", class_map=class_map)
    assert not Path("out").exists()


def test_a_job_keeps_the_training_data_that_was_passed_to_it(project, empty_cache):
    pguide_jax.steer(project / "export", "out", data=project / "home/mine/mnist_subset")
    assert_trees_equal(read_default_images("out"), IMAGES)


def test_a_run_resumes_from_another_directory(project, empty_cache):
    config = create_config("mine/mnist_subset")
    shutil.copytree(project / "run", "run")
    config["train"]["steps"] = 3
    assert pguide_jax.train(config, "run").step == 3
    assert Run.read_json(Path("run")).settings.data.source == "mine/mnist_subset"


@pytest.mark.parametrize("name", ["run", "steered"])
def test_a_released_run_or_job_finds_its_data_and_exports_the_fingerprint(name):
    shutil.copytree(STORED, "moved")
    assert_trees_equal(read_default_images(f"moved/{name}"), IMAGES)
    export = pguide_jax.load(f"moved/{name}").export("export")
    expected = Run.read_json(STORED / "run").data_fingerprint
    assert json.loads((export / "model.json").read_text())["model"]["data_fingerprint"] == expected


def test_a_released_export_uses_built_in_data_only_if_the_class_counts_match():
    path = shutil.copytree(STORED / "mlp", Path("export")) / "model.json"
    manifest = json.loads(path.read_text())
    manifest["model"]["data_source"] = "mnist_subset"
    path.write_text(json.dumps(manifest))
    assert_trees_equal(read_default_images("export"), 255 - IMAGES)
    manifest["model"]["class_counts"] = [7, 5]
    path.write_text(json.dumps(manifest))
    with pytest.raises(PGuideError, match="--data"):
        read_default_images("export")
