"""Imports of diffusers' pipelines, against diffusers' own outputs."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from diffusers_reference import FIXTURES
from external_checkpoints import write_vae

import pguide_jax
from pguide_jax import PGuideError
from pguide_jax.main import main

DDPM = "google/ddpm-cifar10-32"


def import_fixture(name, output_directory, **options):
    return pguide_jax.import_checkpoint(FIXTURES / name, "diffusers", output_directory, **options)


def load_float32(directory):
    return pguide_jax.load(directory, precision="float32")


def copy_with_changes(name, file, changes, directory):
    """Return a copy of a fixture, with `changes` to one of its JSON files."""
    path = shutil.copytree(FIXTURES / name, directory / name) / file
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
    return directory / name


@pytest.mark.parametrize(
    ("name", "time_grid"),
    [("unet", "scaled_linear_beta"), ("dit", "cosine_beta"), ("tied_dit", "linear_beta")],
)
def test_velocity_matches_diffusers_for_classes_and_the_null_label(name, time_grid, tmp_path):
    import_fixture(name, tmp_path, num_classes=3)
    model, expected = load_float32(tmp_path), np.load(FIXTURES / f"{name}.npz")
    assert (model.spec.conditioning, model.spec.sampling.time_grid) == ("both", time_grid)
    assert getattr(model.spec.architecture, "block_embeddings", False) == (name == "dit")
    actual = model.velocity(expected["x"], expected["t"], expected["labels"])
    np.testing.assert_allclose(actual, expected["velocity"], atol=1e-4, rtol=1e-4)


def test_unet_has_no_null_label_by_default(tmp_path):
    model = import_fixture("unet", tmp_path)
    assert (model.num_classes, model.spec.conditioning) == (4, "labels")


def test_an_import_has_a_finite_jvp_at_both_ends(tmp_path):
    model = import_fixture("tied_dit", tmp_path)
    x, t = jnp.ones((2, *model.spec.shape)), jnp.array([0.0, 1.0])
    results = jax.jit(
        lambda: jax.jvp(lambda x, t: model.velocity(x, t, [0, 3]), (x, t), (x, t + 1))
    )()
    assert np.isfinite(results).all() and np.any(results[1])


def test_the_pipelines_vae_is_used(tmp_path):
    index = {"vae": ["diffusers", "AutoencoderKL"]}
    pipeline = copy_with_changes("dit", "model_index.json", index, tmp_path)
    write_vae(pipeline / "vae")
    # The VAE has 4 channels. Without it, the network's 3 would be imported as pixels.
    with pytest.raises(PGuideError, match="3 input channels"):
        pguide_jax.import_checkpoint(pipeline, "diffusers", tmp_path / "out")


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("unet/config.json", "_class_name", "UNet2DConditionModel"),
        ("unet/config.json", "time_embedding_type", "fourier"),
        ("unet/config.json", "down_block_types", ["DownBlock2D", "SkipDownBlock2D"]),
        ("unet/config.json", "center_input_sample", True),
        ("unet/config.json", "out_channels", 4),
        ("scheduler/scheduler_config.json", "beta_schedule", "sigmoid"),
        ("scheduler/scheduler_config.json", "prediction_type", "flow_prediction"),
        ("scheduler/scheduler_config.json", "rescale_betas_zero_snr", True),
        ("model_index.json", "vqvae", ["diffusers", "VQModel"]),
    ],
)
def test_unsupported_configurations_are_rejected_by_name(file, key, value, tmp_path):
    pipeline = copy_with_changes("unet", file, {key: value}, tmp_path)
    with pytest.raises(PGuideError, match=key):
        pguide_jax.import_checkpoint(pipeline, "diffusers", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_network_without_its_scheduler_is_rejected(tmp_path):
    with pytest.raises(PGuideError, match=r"scheduler_config\.json"):
        import_fixture("unet/unet", tmp_path)


@pytest.mark.slow
def test_an_import_runs_through_tune_and_compiled_export(synthetic_dataset_path, tmp_path):
    imported, tuned, exported = (tmp_path / name for name in ("imported", "tuned", "exported"))
    import_fixture("tied_dit", imported)
    flags = [f"--data={synthetic_dataset_path}", "--passes=2", "--num=12", "--methods=unguided"]
    assert main(["tune", f"--model={imported}", f"--out={tuned}", *flags]) == 0
    assert main(["export", f"--model={tuned}", f"--out={exported}", "--compiled"]) == 0
    assert pguide_jax.load(exported).spec.sampling.time_grid == "linear_beta"
    assert (exported / "sampler.jax").is_file()


@pytest.mark.slow
def test_euler_steps_of_the_real_ddpm_equal_ddim(tmp_path):
    import diffusers
    import torch

    assert (
        main(["import", "--format=diffusers", f"--checkpoint=hf:{DDPM}", f"--out={tmp_path}"]) == 0
    )
    model, network = load_float32(tmp_path), diffusers.UNet2DModel.from_pretrained(DDPM)
    assert model.class_names == ["unlabeled"]
    scheduler = diffusers.DDIMScheduler.from_pretrained(
        DDPM, clip_sample=False, timestep_spacing="trailing"
    )
    scheduler.set_timesteps(5)
    noise = np.random.default_rng(0).standard_normal((1, 32, 32, 3), np.float32)
    state = torch.tensor(noise).permute(0, 3, 1, 2)
    with torch.no_grad():
        for timestep in scheduler.timesteps:
            state = scheduler.step(network(state, timestep).sample, timestep, state).prev_sample
    actual = model.sample([0], noise=noise, steps=5, decode=False)
    np.testing.assert_allclose(actual, state.permute(0, 2, 3, 1), atol=1e-4)
