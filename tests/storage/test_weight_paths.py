"""Weights under unusual paths, and saves that cannot be reopened."""

import logging
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest
from etils import epath
from helpers import assert_trees_equal, hash_files

import pguide_jax
from pguide_jax import PGuideError
from pguide_jax.runtime.sharding import create_replicated_shapes
from pguide_jax.storage import checkpoints
from pguide_jax.storage.export import StoredModel, write_export


def create_state(step):
    # Large enough that TensorStore stores it outside its index.
    values = jax.random.normal(jax.random.key(step), (2_000,))
    return checkpoints.TrainState(jnp.int32(step), values, values + 1, values + 2, values + 3)


def save_steps(directory, *steps):
    with checkpoints.open_checkpoint_writer(directory, max_to_keep=1) as save:
        for step in steps:
            save(step, create_state(step))


def assert_restores(directory, step):
    expected = create_state(step)._asdict()
    assert_trees_equal(
        checkpoints.restore_newest(directory, create_replicated_shapes(expected)), (step, expected)
    )


@pytest.mark.parametrize("name", ["project [2027]", "w=**?", "back\\slash", "logs:"])
def test_weights_are_saved_and_restored_under_special_characters(model, tmp_path, name):
    root = tmp_path / name
    save_steps(root / "flow", 1, 2)
    assert checkpoints.list_saved_steps(root / "flow") == [2]
    assert_restores(root / "flow", 2)
    assert_trees_equal(pguide_jax.load(model.export(root / "export")).weights, model.weights)
    assert list(tmp_path.iterdir()) == [root]
    for arrays in ("export/weights", "flow/2/default"):  # Orbax alone needs the merged manifest.
        assert (root / arrays / "manifest.ocdbt").is_file()


@pytest.mark.parametrize(
    "command",
    [
        "train --config=toy2d --workdir=gs://bucket/run",
        "export --model=MODEL --out=s3://bucket/model",
        "export --model=MODEL --out=hf:someone/model",
        "steer --model=MODEL --out=gs://bucket/job",
        "sample --model=MODEL --out=gs://bucket/a.png",
        "encode --data=mnist_subset --vae=absent --out=gs://bucket/latents",
    ],
)
def test_a_url_is_rejected_before_anything_is_written(
    command, workdir, assert_rejected, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert_rejected([word.replace("MODEL", str(workdir)) for word in command.split()], "local path")


def delete_manifest(directory):
    (directory / "manifest.ocdbt").unlink()


def truncate_largest_data_file(directory):
    path = max(directory.glob("ocdbt.process_0/d/*"), key=lambda path: path.stat().st_size)
    path.write_bytes(path.read_bytes()[:100])


@pytest.fixture(params=[delete_manifest, truncate_largest_data_file])
def start_corrupting_saves(request, monkeypatch):
    """A function that makes every later Orbax save unreadable, without raising an error."""
    finalize = ocp.PyTreeCheckpointHandler.finalize

    def finalize_and_corrupt(self, directory):
        finalize(self, directory)
        request.param(Path(directory))

    return lambda: monkeypatch.setattr(
        ocp.PyTreeCheckpointHandler, "finalize", finalize_and_corrupt
    )


def test_an_unreadable_checkpoint_does_not_expire_its_predecessor(tmp_path, start_corrupting_saves):
    save_steps(tmp_path, 1)
    start_corrupting_saves()
    with pytest.raises(PGuideError):
        save_steps(tmp_path, 2, 3)
    assert checkpoints.list_saved_steps(tmp_path) == [1]
    assert_restores(tmp_path, 1)


def test_an_unreadable_export_does_not_replace_its_predecessor(
    model, workdir, tmp_path, start_corrupting_saves
):
    export = shutil.copytree(workdir / "export", tmp_path / "export")
    expected_hashes = hash_files(tmp_path)
    start_corrupting_saves()
    with pytest.raises(PGuideError):
        write_export(export, StoredModel(model.spec, model.weights, 300), replace=True)
    assert hash_files(tmp_path) == expected_hashes


def test_warnings_during_a_save_are_logged(tmp_path, caplog):
    with checkpoints.open_checkpoint_writer(tmp_path, max_to_keep=1):
        ocp.PyTreeCheckpointHandler().finalize(epath.Path(tmp_path))  # Nothing to merge.
    assert ("absl", logging.WARNING) in [record[:2] for record in caplog.record_tuples]
