"""Loading and resuming a workdir, including after corruption."""

import json
import re
import shutil
from pathlib import Path

import filelock
import numpy as np
import orbax.checkpoint as ocp
import pytest
from helpers import assert_trees_equal, create_tiny_config, hash_files

import pguide_jax
from pguide_jax import PGuideError


@pytest.fixture
def run_directory(workdir, tmp_path):
    return shutil.copytree(workdir, tmp_path / "run")


@pytest.fixture
def export_directory(workdir, tmp_path):
    return shutil.copytree(workdir / "export", tmp_path / "modèle [1]")


def edit_manifest(export, edit_values):
    manifest = json.loads((export / "model.json").read_text())
    edit_values(manifest)
    (export / "model.json").write_text(json.dumps(manifest))


def list_data_files(directory):
    return [path for path in directory.rglob("d/*") if path.is_file()]


def test_an_export_is_self_contained_and_stores_no_local_path(
    export_directory, model, synthetic_dataset_path
):
    loaded = pguide_jax.load(export_directory)
    assert_trees_equal(loaded.sample([0, 1, 2, 3]), model.sample([0, 1, 2, 3]))
    assert (loaded.num_classes, loaded.class_names) == (3, ["dark", "grey", "../light"])
    assert loaded.spec.class_counts == (120, 60, 20)
    assert not any(
        str(synthetic_dataset_path.parents[1]).encode() in path.read_bytes()
        for path in hash_files(export_directory)
    )


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_an_export_contains_the_ema_and_loads_with_orbax_alone(export_directory, workdir):
    with ocp.PyTreeCheckpointer() as checkpointer:
        weights = checkpointer.restore(export_directory / "weights")
        state = checkpointer.restore(workdir / "checkpoints/flow/200/default")
    assert_trees_equal(weights, {"params": state["ema"], "prior": state["frozen"]})
    assert (state["ema"]["out"]["kernel"] != state["params"]["out"]["kernel"]).any()
    assert weights["prior"]["std"].shape == (4, 8, 8, 1)


def test_loading_a_workdir_returns_its_newest_weights(run_directory, model):
    edit_manifest(run_directory / "export", lambda manifest: manifest.update(step=100))
    shutil.rmtree(run_directory / "export/weights")
    assert_trees_equal(pguide_jax.load(run_directory).weights, model.weights)
    shutil.rmtree(run_directory / "export")
    shutil.rmtree(run_directory / "checkpoints/flow/200")
    assert pguide_jax.load(run_directory).step == 100
    shutil.rmtree(run_directory / "checkpoints")
    with pytest.raises(PGuideError, match="checkpoint_every"):
        pguide_jax.load(run_directory)


def truncate_data_files(directory):
    for path in list_data_files(directory):
        path.write_bytes(b"")


def flip_one_bit(directory):
    path = max(list_data_files(directory), key=lambda path: path.stat().st_size)
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (shutil.rmtree, "not a directory"),
        (lambda export: (export / "model.json").unlink(), "model.json"),
        (lambda export: (export / "model.json").write_text('{"format_ver'), "model.json.*corrupt"),
        (lambda export: (export / "model.json").write_text("[]"), "model.json.*corrupt"),
        (
            lambda export: edit_manifest(
                export, lambda manifest: manifest.update(format_version=2)
            ),
            "version 2",
        ),
        (
            lambda export: edit_manifest(export, lambda manifest: manifest["model"].pop("shape")),
            "shape",
        ),
        (
            lambda export: edit_manifest(
                export, lambda manifest: manifest["model"]["architecture"].update(width=32)
            ),
            "weights.*model.json",
        ),
        (lambda export: shutil.rmtree(export / "weights"), "weights/.*missing"),
        (truncate_data_files, "weights/.*corrupt"),
        (flip_one_bit, "weights/.*corrupt"),
    ],
)
def test_a_corrupt_export_raises_an_error_that_names_the_file(export_directory, corrupt, message):
    corrupt(export_directory)
    with pytest.raises(PGuideError, match=message):
        pguide_jax.load(export_directory)


def assert_training_rejected(config, directory, message):
    expected_hashes = hash_files(directory)
    with pytest.raises(PGuideError, match=message):
        pguide_jax.train(config, directory)
    assert hash_files(directory) == expected_hashes


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.width": 32}, "model.width.*16.*32"),
        ({"prior.kind": "mean", "seed": 1}, "seed.*prior.kind"),
        ({"data.source": "mnist_subset"}, r"data.*\.npz"),
        ({"train.steps": 150}, "train.steps.*150.*200"),
    ],
)
def test_resuming_with_a_changed_config_is_rejected(
    run_directory, synthetic_dataset_path, changes, message
):
    assert_training_rejected(
        create_tiny_config(synthetic_dataset_path, changes), run_directory, message
    )


@pytest.mark.parametrize("name", ["samples.png", "run.json"])
def test_a_directory_with_unrelated_files_is_rejected(tmp_path, synthetic_dataset_path, name):
    (tmp_path / name).write_text('{"user_data": true}')
    assert_training_rejected(create_tiny_config(synthetic_dataset_path), tmp_path, name)


@pytest.mark.slow
def test_stage_2_settings_may_change_until_its_first_checkpoint(tmp_path, synthetic_dataset_path):
    changes = {"prior.fit": "network", "prior.widths": (4,), "prior.steps": 2, "train.steps": 5}
    with pytest.raises(PGuideError, match="diverged"):
        pguide_jax.train(
            create_tiny_config(synthetic_dataset_path, changes | {"train.learning_rate": 1e30}),
            tmp_path,
        )
    assert_training_rejected(
        create_tiny_config(synthetic_dataset_path, changes | {"prior.steps": 3}),
        tmp_path,
        "prior.steps.*2.*3",
    )
    assert pguide_jax.train(create_tiny_config(synthetic_dataset_path, changes), tmp_path).step == 5


def test_a_corrupt_export_is_rewritten_and_user_files_are_kept(
    run_directory, synthetic_dataset_path, model
):
    (run_directory / "export/model.json").write_text("{")
    (run_directory / "export/notes").mkdir()
    (run_directory / "export/notes/weights").write_text("user_data")
    assert_trees_equal(pguide_jax.load(run_directory).weights, model.weights)
    pguide_jax.train(create_tiny_config(synthetic_dataset_path), run_directory)
    assert_trees_equal(pguide_jax.load(run_directory / "export").weights, model.weights)
    assert (run_directory / "export/notes/weights").read_text() == "user_data"


def test_a_locked_workdir_is_rejected(run_directory, synthetic_dataset_path):
    with filelock.FileLock(run_directory / ".lock"):
        assert_training_rejected(
            create_tiny_config(synthetic_dataset_path), run_directory, "process"
        )


def test_an_export_without_its_checkpoint_is_not_overwritten(run_directory, synthetic_dataset_path):
    shutil.rmtree(run_directory / "checkpoints")
    assert_training_rejected(
        create_tiny_config(synthetic_dataset_path),
        run_directory,
        re.escape(str(run_directory / "export")),
    )


def corrupt_metadata(checkpoint):
    path = checkpoint / "_CHECKPOINT_METADATA"
    path.write_text(path.read_text().replace("item_handlers", "item_handlerr"))


@pytest.mark.parametrize(
    "corrupt",
    [
        truncate_data_files,
        flip_one_bit,
        corrupt_metadata,
        lambda checkpoint: (checkpoint / "_CHECKPOINT_METADATA").unlink(),
        lambda checkpoint: shutil.rmtree(checkpoint / "default"),
    ],
)
def test_a_corrupt_checkpoint_is_quarantined_and_the_previous_one_is_restored(
    run_directory, synthetic_dataset_path, model, corrupt, capfd
):
    corrupt(run_directory / "checkpoints/flow/200")
    expected_hashes = sorted(hash_files(run_directory / "checkpoints/flow/200").values())
    assert_trees_equal(
        pguide_jax.train(create_tiny_config(synthetic_dataset_path), run_directory).weights,
        model.weights,
    )
    assert re.search(r"flow/200 .*step 100", capfd.readouterr().err)
    assert (
        sorted(hash_files(run_directory / "checkpoints/damaged/flow/200").values())
        == expected_hashes
    )
    assert_trees_equal(
        pguide_jax.load(run_directory / "checkpoints/damaged/export").weights, model.weights
    )


def test_a_corrupt_older_checkpoint_does_not_block_training(run_directory, synthetic_dataset_path):
    corrupt_metadata(run_directory / "checkpoints/flow/100")
    (run_directory / "export/sampler.jax").write_text("of step 200")
    assert (
        pguide_jax.train(
            create_tiny_config(synthetic_dataset_path, {"train.steps": 201}), run_directory
        ).step
        == 201
    )
    assert [path.name for path in run_directory.glob("checkpoints/damaged/*/*")] == ["100"]
    assert not (run_directory / "export/sampler.jax").exists()


def test_an_interrupted_deletion_leaves_no_partial_checkpoint(
    run_directory, synthetic_dataset_path, monkeypatch
):
    def delete_partially(directory, delete=shutil.rmtree, **options):
        if not Path(directory).is_relative_to(run_directory / "checkpoints"):
            return delete(directory, **options)
        next(Path(directory).rglob("_CHECKPOINT_METADATA")).unlink()
        raise OSError("stopped")

    with monkeypatch.context() as patch, pytest.raises(PGuideError, match="stopped"):
        patch.setattr(shutil, "rmtree", delete_partially)
        pguide_jax.train(
            create_tiny_config(synthetic_dataset_path, {"train.steps": 201}), run_directory
        )
    pguide_jax.train(
        create_tiny_config(synthetic_dataset_path, {"train.steps": 202}), run_directory
    )
    assert sorted(path.name for path in run_directory.glob("checkpoints/*/*")) == ["201", "202"]


def test_loading_falls_back_to_an_older_checkpoint_without_modifying_files(run_directory):
    shutil.rmtree(run_directory / "export")
    truncate_data_files(run_directory / "checkpoints/flow/200")
    expected_hashes = hash_files(run_directory)
    assert pguide_jax.load(run_directory).step == 100
    assert hash_files(run_directory) == expected_hashes


def test_a_workdir_without_a_valid_checkpoint_is_not_modified(
    run_directory, synthetic_dataset_path
):
    truncate_data_files(run_directory / "checkpoints")
    assert_training_rejected(
        create_tiny_config(synthetic_dataset_path), run_directory, "flow/200 .*corrupt"
    )


def test_a_finished_run_accepts_new_sampling_defaults_without_training(
    run_directory, synthetic_dataset_path, model
):
    expected_hashes = hash_files(run_directory / "checkpoints")
    pguide_jax.train(create_tiny_config(synthetic_dataset_path, {"sample.w": 1.3}), run_directory)
    assert hash_files(run_directory / "checkpoints") == expected_hashes
    np.testing.assert_array_equal(
        pguide_jax.load(run_directory).sample([0]), model.sample([0], w=1.3)
    )
