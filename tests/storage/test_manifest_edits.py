"""Edits to an export's `model.json` are preserved by a rerun of the command that wrote it."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import create_tiny_config

import pguide_jax
from pguide_jax.storage.export import read_export, update_export

STORED = Path(__file__).parents[1] / "stored/version_1"


def edit_model(export, sampling, **fields):
    manifest = json.loads((export / "model.json").read_text())
    manifest["model"] |= fields | {"sampling": manifest["model"]["sampling"] | sampling}
    (export / "model.json").write_text(json.dumps(manifest))


def test_a_rerun_job_keeps_edits_and_inherits_changes_of_its_parent(plain_workdir, tmp_path):
    parent, job = shutil.copytree(plain_workdir, tmp_path / "parent"), tmp_path / "job"
    pguide_jax.steer(parent, job)
    edit_model(job / "export", {"w": 1.3}, class_names=["a", "b", "c"])
    edit_model(parent / "export", {"steps": 7})
    for _ in range(2):
        spec = pguide_jax.steer(parent, job).spec
        assert (spec.sampling.w, spec.sampling.steps) == (1.3, 7)
        assert spec.class_names == ("a", "b", "c")
        assert pguide_jax.load(job).spec == spec


def test_a_released_job_keeps_edits(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    edit_model(Path("steered/export"), {"w": 1.3})
    pguide_jax.steer("mlp", "steered", data="data.npz", min_class_size=1)
    assert pguide_jax.load("steered").spec.sampling.w == 1.3


def test_new_defaults_replace_those_of_a_released_tune_job(tmp_path):
    export = shutil.copytree(STORED / "steered/export", tmp_path / "export")
    manifest = json.loads((export / "model.json").read_text())
    manifest["history"]["commands"].append({"tune": {}})
    (export / "model.json").write_text(json.dumps(manifest))
    model = read_export(export)
    sampling = model.spec.sampling.model_copy(update={"steps": 77})
    update_export(export, model._replace(spec=model.spec.model_copy(update={"sampling": sampling})))
    assert pguide_jax.load(export).spec.sampling.steps == 77


@pytest.mark.parametrize("has_hashes", [True, False], ids=["current", "released"])
def test_a_changed_config_key_overrides_only_its_own_edit(
    workdir, synthetic_dataset_path, tmp_path, has_hashes
):
    run_directory = shutil.copytree(workdir, tmp_path / "run")
    if not has_hashes:
        manifest = json.loads((run_directory / "export/model.json").read_text())
        del manifest["generated_hashes"]
        (run_directory / "export/model.json").write_text(json.dumps(manifest))
    edit_model(run_directory / "export", {"w": 1.3, "shift": 2})
    pguide_jax.train(
        create_tiny_config(synthetic_dataset_path, {"sample.w": 1.2, "sample.batch_size": 64}),
        run_directory,
    )
    sampling = pguide_jax.load(run_directory).spec.sampling
    assert (sampling.w, sampling.shift, sampling.batch_size) == (1.2, 2, 64)
