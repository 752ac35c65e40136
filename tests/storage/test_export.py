"""The compiled sampler, the model card, and models from the Hub."""

import json
import re
import shutil
import subprocess
import sys

import huggingface_hub.constants
import jax
import numpy as np
import pytest
from external_checkpoints import write_vae
from helpers import ROOT, assert_trees_equal, create_tiny_config, randomize_params

import pguide_jax
from pguide_jax import PGuideError
from pguide_jax.config.architectures import UNetArchitecture
from pguide_jax.main import main
from pguide_jax.pretrained.vae_loading import read_latent_space
from pguide_jax.sampling import compiled_export
from pguide_jax.storage.export import create_abstract_weights
from pguide_jax.storage.provenance import strip_directories
from pguide_jax.storage.workdir import Workdir
from pguide_jax.storage.workdir_records import Run


def export_compiled_sampler(model, directory):
    program = (model.export(directory, compiled=True) / "sampler.jax").read_bytes()
    assert str(ROOT).encode() not in program
    exported = jax.export.deserialize(bytearray(program))
    assert exported.platforms == ("cpu", "cuda")
    return lambda labels, seed, scale: np.asarray(
        exported.call(np.int32(labels), np.uint32(seed), np.float32(scale))
    )


def assert_images_close(actual, expected):
    assert actual.dtype == expected.dtype
    np.testing.assert_allclose(actual.astype(int), expected, atol=1)


def read_card_section(export, title):
    text = (export / "README.md").read_text(encoding="utf-8")
    return json.loads(re.search(rf"## {title}\s+```json\n(.*?)\n```", text, re.DOTALL)[1])


def test_the_compiled_sampler_accepts_any_batch_size_labels_seed_and_scale(model, tmp_path):
    sample = export_compiled_sampler(model, tmp_path)
    assert_images_close(sample([2], 0, 1.1), model.sample([2]))
    assert_images_close(
        sample([0, 1, 3, 1, 2], 7, 1.5), model.sample([0, 1, 3, 1, 2], seed=7, w=1.5)
    )
    assert not sample([4, -1], 0, 1).any()


@pytest.mark.parametrize(
    ("changes", "defaults", "scale"),
    [
        ({}, {}, "w_cfg"),
        ({}, {"w_cfg": 2, "cfg_interval": (0.2, 0.6), "solver": "heun"}, "w_cfg"),
        ({"max_w_distill": 4, "has_offsets": True}, {"w": 1.2, "w_distill": 2}, "w_distill"),
        ({"has_offsets": True}, {"sde_noise": 0.5}, "w"),
    ],
)
def test_the_scale_argument_sets_the_models_guidance_method(
    plain_model, tmp_path, changes, defaults, scale
):
    sampling = plain_model.spec.sampling.model_copy(update=defaults)
    spec = plain_model.spec.model_copy(update=changes | {"sampling": sampling})
    weights = randomize_params(create_abstract_weights(spec))._replace(
        prior=plain_model.weights.prior
    )
    model = pguide_jax.Model(spec, weights)
    assert_images_close(
        export_compiled_sampler(model, tmp_path)([0, 2], 1, 3),
        model.sample([0, 2], 1, **{scale: 3}),
    )
    assert f"which is `{scale}`" in (tmp_path / "README.md").read_text()


@pytest.mark.slow
def test_a_latent_unet_is_compiled_with_its_decoder(model, tmp_path):
    changes = {"latents": read_latent_space(str(write_vae(tmp_path / "vae"))), "shape": (4, 4, 4)}
    changes["architecture"] = UNetArchitecture(width=8, multipliers=(1, 2), blocks=1)
    spec = model.spec.model_copy(update=changes)
    latent_model = pguide_jax.Model(spec, randomize_params(create_abstract_weights(spec)))
    assert_images_close(
        export_compiled_sampler(latent_model, tmp_path / "a")([0, 1, 2], 0, 1.1),
        latent_model.sample([0, 1, 2]),
    )


def test_a_model_too_large_to_compile_is_rejected(assert_rejected, workdir, tmp_path, monkeypatch):
    monkeypatch.setattr(compiled_export, "MAX_BYTES", 1000)
    flags = ["export", f"--model={workdir}", f"--out={tmp_path}/a", "--compiled"]
    assert_rejected(flags, "--compiled")


@pytest.mark.slow
def test_the_docs_example_needs_only_jax(model, workdir, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    python = (tmp_path / "venv/bin/python", "-I")
    requirements = (f"jax=={jax.__version__}", "flatbuffers")
    subprocess.run([*python, "-m", "pip", "install", "--quiet", *requirements], check=True)
    assert subprocess.run([*python, "-c", "import pguide_jax"]).returncode == 1

    assert main(["export", f"--model={workdir}", f"--out={tmp_path}/digits", "--compiled"]) == 0
    page = (ROOT / "docs/import_export.md").read_text(encoding="utf-8")
    example = re.search(r"## The compiled sampler.*?```python\n(.*?)```", page, re.DOTALL)[1]
    script = f"{example}\nnp.save('images.npy', images)"
    subprocess.run([*python, "-c", script], cwd=tmp_path, check=True)
    assert_images_close(np.load(tmp_path / "images.npy"), model.sample([0, 1, 2], seed=5, w=1.2))


def test_the_card_lists_the_data_the_config_and_the_versions(workdir, tmp_path):
    export = pguide_jax.load(workdir / "export").export(tmp_path)
    assert huggingface_hub.ModelCard.load(export / "README.md").data.library_name == "pguide-jax"
    data = read_card_section(export, "Data")
    assert (data["source"], data["examples"], data["classes"]) == ("synthetic.npz", 200, 3)
    (command,) = read_card_section(export, "Config")
    assert command["train"]["train"]["learning_rate"] == 5e-3
    assert read_card_section(export, "Versions")["jax"] == jax.__version__
    assert "## Scores\n\nNot measured." in (export / "README.md").read_text()


def test_metrics_are_added_to_the_card_only_for_the_evaluated_weights(
    model, plain_model, synthetic_dataset_path, tmp_path
):
    result = pguide_jax.evaluate(model, tmp_path / "scores", num=8, metrics="memorisation")
    export = model.export(tmp_path / "a", scores=tmp_path / "scores")
    assert read_card_section(export, "Scores")["scores"] == result.scores
    assert pguide_jax.load(export).history.evaluation["flags"] == result.flags
    with pytest.raises(PGuideError, match="different weights"):
        plain_model.export(tmp_path / "b", scores=tmp_path / "scores")
    (tmp_path / "scores/metrics.json").write_text('{"samples": {}}')
    with pytest.raises(PGuideError, match="--scores"):
        model.export(tmp_path / "b", scores=tmp_path / "scores")


def test_a_later_command_is_added_to_the_card(plain_model, tmp_path):
    pguide_jax.steer(plain_model, tmp_path)
    commands = read_card_section(tmp_path / "export", "Config")
    assert [name for command in commands for name in command] == ["train", "steer"]


@pytest.mark.parametrize("edited", [False, True])
def test_training_rewrites_the_card_unless_it_was_edited(
    workdir, synthetic_dataset_path, tmp_path, edited, capfd
):
    workdir_copy = shutil.copytree(workdir, tmp_path / "run")
    if edited:
        with (workdir_copy / "export/README.md").open("a") as card:
            card.write("My licence.")
    for w in (1.3, 1.4):
        pguide_jax.train(create_tiny_config(synthetic_dataset_path, {"sample.w": w}), workdir_copy)
    assert (workdir_copy / "export/README.md").read_text().endswith("My licence.") == edited
    assert read_card_section(workdir_copy / "export", "Model")["sampling"]["w"] == (
        1.1 if edited else 1.4
    )
    pguide_jax.load(workdir_copy).export(tmp_path / "shared")
    assert ("Copy any licence" in capfd.readouterr().err) == edited


def test_the_card_keeps_public_names_and_omits_directories():
    public_names = {"source": "tfds:imagenet_resized/32x32", "vae": "stabilityai/sd-vae-ft-mse"}
    assert strip_directories({"data": public_names}) == {"data": public_names}
    assert strip_directories({"source": "me/cats", "vae": "/home/me/a"}) == {
        "source": "cats",
        "vae": "a",
    }


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty cache of the Hub, offline."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "hub"


@pytest.fixture
def cached_repository(hub, workdir):
    """`someone/model` in the Hub's cache. Returns the directory of its references."""
    repository, commit = hub / "models--someone--model", "a" * 40
    for name in ("refs", "blobs"):
        (repository / name).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    for index, path in enumerate(filter(lambda path: path.is_file(), workdir.glob("export/**/*"))):
        link = repository / "snapshots" / commit / path.relative_to(workdir / "export")
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(shutil.copy(path, repository / "blobs" / str(index)))
    return repository / "refs"


def test_a_repository_loads_with_the_prefix_at_its_revision(cached_repository, model):
    assert_trees_equal(pguide_jax.load("hf:someone/model").weights, model.weights)
    assert main(["sample", "--model=hf:someone/model"]) == 0
    (cached_repository / "main").rename(cached_repository / "v1")
    assert_trees_equal(pguide_jax.load("hf:someone/model@v1").weights, model.weights)
    with pytest.raises(PGuideError, match="hf:someone/model@v2"):
        pguide_jax.load("hf:someone/model@v2")


def test_a_name_without_the_prefix_is_a_path(cached_repository, workdir, assert_rejected):
    name = "someone/model"
    for flags in (
        ["sample", f"--model={name}"],
        ["steer", f"--model={name}", "--out=out"],
        ["figures", f"--model={workdir}", f"--baseline={name}", "--out=out"],
        ["train", "--config=toy2d", f"--config.train.init_from={name}"],
    ):
        assert_rejected(flags, f"hf:{name}")
    for invalid in ("hf:model", "hf://someone/model", "hf:someone/model@"):
        assert_rejected(["sample", f"--model={invalid}"], "hf:OWNER/NAME[@REVISION]")
    assert_rejected(["sample", "--model=gs://bucket/run"], "local path")


def test_a_run_resumes_after_init_from_gains_the_prefix(workdir, tmp_path):
    workdir_copy = Workdir(shutil.copytree(workdir, tmp_path / "run"))

    def create_record(init_from):
        values = Run.read_json(workdir).model_dump()
        values["settings"]["train"]["init_from"] = init_from
        return Run.parse_values(values, "run")

    create_record("someone/model").write_json(workdir_copy.root)
    other_record = create_record("hf:someone/other")
    with pytest.raises(PGuideError, match=r"train\.init_from"), workdir_copy.lock(other_record):
        pass
    with workdir_copy.lock(create_record("hf:someone/model")):
        (command,) = Run.read_json(workdir_copy.root).history.commands
    assert command["train"]["train"]["init_from"] == "hf:someone/model"


def test_grid_returns_a_pillow_image(model):
    images = model.sample([0, 1, 2])
    image = pguide_jax.grid(images, columns=2, zoom=3)
    assert image.size == (60, 60)
    assert_trees_equal(np.array(image)[33:57:3, 3:27:3], images[2, ..., 0])
    with pytest.raises(PGuideError, match="uint8"):
        pguide_jax.grid(images / 255)
