"""A config key or flag that would have no effect is rejected before any work."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import ROOT, create_tiny_config, replace_spec, write_config

import pguide_jax
from pguide_jax import PGuideError
from pguide_jax.config.architectures import UNetArchitecture
from pguide_jax.main import main
from pguide_jax.models.networks import create_abstract_params
from pguide_jax.storage.workdir import Workdir
from pguide_jax.storage.workdir_records import Run


class ChecksPassedError(Exception):
    """Training has reached the point where it would write to the workdir."""


@pytest.fixture
def create_command(synthetic_dataset_path, tmp_path, monkeypatch):
    """Return a function that creates the flags of a run that raises `ChecksPassedError`."""

    def raise_checks_passed(*_, **__):
        raise ChecksPassedError

    monkeypatch.setattr(Workdir, "lock", raise_checks_passed)
    tiny_config_path = write_config(
        tmp_path / "tiny.py", create_tiny_config(synthetic_dataset_path, {"sample.w": 1.0})
    )

    def create_flags(overrides, config=tiny_config_path):
        flags = [f"--config.{override}" for override in overrides.split()]
        return ["train", f"--config={config}", f"--workdir={tmp_path / 'run'}", *flags]

    return create_flags


@pytest.mark.parametrize(
    ("override", "unused_with", "used_with"),
    [
        ("model.attention_at=4,3", "model.kind=unet", None),
        ("model.attention_at=8", "model.kind=unet model.patch_size=2 model.multipliers=1", None),
        ("model.attention_at=8,1", None, "model.kind=unet"),
        ("prior.widths=8", "", "prior.fit=network"),
        ("prior.steps=9", "", "prior.fit=network"),
        ("prior.fit=network", "prior.kind=standard", ""),
        ("prior.min_std=0.5", "prior.kind=mean", ""),
        ("sample.w=1.2", "prior.kind=standard", "prior.kind=mean"),
        ("sample.mean_only=True", "prior.kind=standard", ""),
        ("sample.classifier_base=label", "", "prior.kind=standard"),
        ("sample.cfg_zero_star=True", "train.label_dropout=0", ""),
        ("train.label_dropout=0.3", "train.label_free=True", "train.label_free=True baseline=True"),
        ("log.held_out_batches=2", "log.held_out_every=0", ""),
        ("log.score_metrics=memorisation", "", "log.score_every=9"),
        ("log.score_classifier=trained", "log.score_every=9 log.score_metrics=memorisation", None),
        ("data.image_size=8", "data.source=two_clusters model.kind=mlp", ""),
    ],
)
def test_an_override_must_have_an_effect(
    create_command, assert_rejected, override, unused_with, used_with
):
    if unused_with is not None:
        assert_rejected(create_command(f"{override} {unused_with}"), override.partition("=")[0])
    if used_with is not None:
        with pytest.raises(ChecksPassedError):
            main(create_command(f"{override} {used_with}"))


def test_a_model_override_must_agree_with_init_from(create_command, assert_rejected, workdir):
    assert_rejected(create_command(f"train.init_from={workdir} model.width=32"), "model.width")
    with pytest.raises(ChecksPassedError):
        main(create_command(f"train.init_from={workdir} model.width=16"))


def test_a_preset_for_another_prior_is_only_reported(create_command, synthetic_dataset_path, capfd):
    with pytest.raises(ChecksPassedError):
        main(create_command(f"data.source={synthetic_dataset_path} prior.kind=standard", "cifar10"))
    assert "prior.steps=300" in capfd.readouterr().err


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("configs/[!_]*.py")))
def test_the_built_in_configs_pass(create_command, synthetic_dataset_path, workdir, name):
    overrides = "" if name == "toy2d" else f"data.source={synthetic_dataset_path}"
    if name == "cifar10_ddpm":  # A small model replaces the imported DDPM.
        overrides += f" train.init_from={workdir} data.image_size=8 data.channels=1"
    if name.startswith("imagenet"):  # Images with the latents' side length replace the latents.
        overrides += " data.vae= data.image_size=32"
    with pytest.raises(ChecksPassedError):
        main(create_command(overrides, name))


def test_the_accepted_sides_are_those_that_add_attention():
    def count_parameters(attention_at):
        unet = architecture.model_copy(update={"attention_at": attention_at})
        return len(jax.tree.leaves(create_abstract_params(unet, 2, (12, 12, 1))))

    architecture = UNetArchitecture(width=4, multipliers=(1, 1), blocks=1, patch_size=2)
    sides = [
        side
        for side in range(1, 25)
        if not architecture.model_copy(update={"attention_at": (side,)}).find_unused_fields(
            (12, 12, 1)
        )
    ]
    assert sides == [3, 6]
    other_sides = tuple(set(range(1, 25)) - set(sides))
    assert count_parameters(()) == count_parameters(other_sides)
    assert all(count_parameters((side,)) > count_parameters(()) for side in sides)


def test_a_stored_run_with_unused_settings_loads_and_resumes(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/version_1", tmp_path / "stored"))
    record = json.loads(Path("run/run.json").read_text())
    for architecture in (record["settings"]["model"], record["model"]["architecture"]):
        architecture["attention_at"] = [16]
    record["settings"]["log"]["score_num"] = 9
    Path("run/run.json").write_text(json.dumps(record))
    assert pguide_jax.load("run").step == 20

    config = Run.read_json(Path("run")).settings.model_dump()
    with pytest.raises(PGuideError, match=r"log\.score_num.*model\.attention_at"):
        pguide_jax.train(config, "new_run")
    assert not Path("new_run").exists()
    assert pguide_jax.train(config, "run").step == 20
    assert "model.attention_at" in capfd.readouterr().err


def test_sample_rejects_unused_flags(workdir, assert_rejected, tmp_path):
    np.savez(tmp_path / "noise.npz", noise=np.zeros((2, 8, 8, 1)), labels=[0, 1])
    command = ["sample", f"--model={workdir}", f"--out={tmp_path / 'samples'}"]
    assert_rejected([*command, f"--noise={tmp_path / 'noise.npz'}", "--seed=1"], "--seed")
    assert_rejected([*command, "--overwrite"], "--overwrite")


def test_figures_reject_a_scale_for_a_model_without_guidance(plain_model, tmp_path):
    with pytest.raises(PGuideError, match="w=2"):
        pguide_jax.draw_figures(replace_spec(plain_model, conditioning="labels"), tmp_path, w=2)
