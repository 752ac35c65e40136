"""Imports of REPA, LightningDiT and JiT, against the outputs of those projects' own models."""

import shutil
from pathlib import Path
from unittest import mock

import huggingface_hub
import jax
import numpy as np
import pytest
from external_checkpoints import create_ldm_vae_state, write_vae
from helpers import assert_trees_equal
from safetensors.numpy import save_file

import pguide_jax
from pguide_jax import PGuideError
from pguide_jax.main import main
from pguide_jax.pretrained.converters.state_dict import read_state_dict
from pguide_jax.sampling.autoencoder import Autoencoder

FIXTURES = Path(__file__).parent / "origin_fixtures"
FORMATS = ("repa", "lightningdit", "jit")


@pytest.fixture(scope="module")
def import_directory(tmp_path_factory):
    """A directory with an import of each format, and the VAEs."""
    directory = tmp_path_factory.mktemp("imports")
    save_file(create_ldm_vae_state(), directory / "vavae.safetensors")
    shutil.copy(FIXTURES / "latents_stats.pt", directory)
    flags = {
        "repa": ["--heads=2", f"--vae={write_vae(directory / 'vae')}"],
        "lightningdit": [f"--vae={directory / 'vavae.safetensors'}"],
        "jit": [],
    }
    for format in FORMATS:
        assert main([*create_flags(format, format, directory / format), *flags[format]]) == 0
    return directory


def create_flags(name, format, output_directory):
    return [
        "import",
        f"--checkpoint={FIXTURES / name}.pt",
        f"--format={format}",
        f"--out={output_directory}",
    ]


def import_tensors(tensors, format, directory, **options):
    save_file(tensors, directory / "a.safetensors")
    pguide_jax.import_checkpoint(directory / "a.safetensors", format, directory / "a", **options)
    return pguide_jax.load(directory / "a", precision="float32")


def read_tensors(name):
    return read_state_dict(f"{FIXTURES / name}.pt").tensors


def assert_close(actual, expected):
    """Assert that each example has a relative error below 1e-4."""
    assert actual.shape == expected.shape
    for example, expected_example in zip(np.asarray(actual), expected, strict=True):
        assert np.linalg.norm(example - expected_example) < 1e-4 * np.linalg.norm(expected_example)


@pytest.mark.parametrize("format", FORMATS)
def test_velocities_match_the_reference_implementation(import_directory, tmp_path, format):
    model = pguide_jax.load(import_directory / format, precision="float32")
    if format == "jit":  # A plain state dict has a noise scale of 1, and therefore JiT's own time.
        model = import_tensors(read_tensors(format), format, tmp_path)
    reference = np.load(FIXTURES / f"{format}.npz")
    assert model.num_classes in reference["labels"]
    velocity = jax.jit(model.velocity)(reference["x"], reference["t"], reference["labels"])
    assert_close(velocity, reference["velocity"])


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("lightningdit", {"cfg_interval": (0.125, 1), "cfg_channels": 3}),
        ("jit", {"cfg_interval": (0.0526, 1), "solver": "euler"}),
    ],
)
def test_guided_samples_match_the_reference_implementation(import_directory, format, options):
    model = pguide_jax.load(import_directory / format, precision="float32")
    reference = np.load(FIXTURES / f"{format}.npz")
    samples = model.sample(
        reference["labels"], noise=reference["x"], steps=4, w_cfg=2, decode=False, **options
    )
    assert_close(samples, reference["samples"])


@pytest.mark.parametrize("options", [{"cfg_channels": 3}, {"cfg_channels": 5, "w_cfg": 2}])
def test_invalid_cfg_channels_are_rejected(import_directory, options):
    with pytest.raises(PGuideError, match="cfg_channels"):
        pguide_jax.load(import_directory / "repa").sample([0], **options)


@pytest.mark.slow
def test_the_vae_matches_the_reference_with_normalized_latents(import_directory):
    autoencoder = Autoencoder(pguide_jax.load(import_directory / "lightningdit").spec.latents)
    reference = np.load(FIXTURES / "vavae.npz")
    posterior = autoencoder.encode_images(reference["images"])
    assert_close(posterior[:, 0], reference["mean"])
    assert_close(posterior[:, 1], reference["std"])
    decoded = np.concatenate(list(autoencoder.decode_chunks(reference["latents"], pixels=False)))
    assert_close(decoded, reference["decoded"])


def test_an_import_samples_in_the_fast_precision(import_directory):
    assert pguide_jax.load(import_directory / "repa").spec.precision == "auto"


def test_a_repa_state_dict_with_decoder_blocks_has_the_same_weights(import_directory, tmp_path):
    tensors = {
        name.replace("blocks.1.", "decoder_blocks.0."): x
        for name, x in read_tensors("repa").items()
    }
    expected = pguide_jax.load(import_directory / "repa").weights
    assert_trees_equal(import_tensors(tensors, "repa", tmp_path, heads=2).weights, expected)


@pytest.mark.parametrize("actual_format", FORMATS)
def test_another_format_is_rejected_with_the_correct_one(assert_rejected, tmp_path, actual_format):
    for format in {"lfm", "sit", *FORMATS} - {actual_format}:
        flags = create_flags(actual_format, format, tmp_path / "a")
        assert_rejected(flags, f"--format={actual_format}")


@pytest.mark.parametrize("has_projectors", [True, False])
def test_an_ambiguous_time_direction_is_reported(tmp_path, capfd, has_projectors):
    tensors = {
        name: x
        for name, x in read_tensors("repa").items()
        if has_projectors or "projectors" not in name
    }
    import_tensors(tensors, "repa", tmp_path, heads=2)
    assert ("--format=repa" in capfd.readouterr().err) != has_projectors


def test_missing_or_invalid_statistics_are_rejected(assert_rejected, import_directory, tmp_path):
    flags = create_flags("lightningdit", "lightningdit", tmp_path / "a")
    flags.append(f"--vae={import_directory / 'vavae.safetensors'}")
    for std in (np.zeros(6), np.ones(4)):
        save_file({"mean": 0 * std, "std": std}, tmp_path / "stats.safetensors")
        assert_rejected([*flags, f"--latent_stats={tmp_path}/stats.safetensors"], "--latent_stats")
    assert_rejected([*flags[:-1], f"--vae={tmp_path}/vae.pt"], "--latent_stats")
    assert_rejected(
        [*create_flags("jit", "jit", tmp_path / "a"), "--latent_stats=a"], "lightningdit"
    )


def test_a_checkpoint_and_the_default_vae_are_downloaded(import_directory, tmp_path, monkeypatch):
    paths = {
        "model.pt": FIXTURES / "lightningdit.pt",
        "latents_stats.pt": FIXTURES / "latents_stats.pt",
        "vavae-imagenet256-f16d32-dinov2.pt": import_directory / "vavae.safetensors",
    }
    mock_download = mock.Mock(side_effect=lambda repository, name, revision: paths[name])
    mock_list_files = mock.Mock(return_value=["README.md", "model.pt"])
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock_download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", mock_list_files)

    model = pguide_jax.import_checkpoint("hf:owner/name@v1", "lightningdit", tmp_path / "a")
    assert mock_download.mock_calls[0] == mock.call("owner/name", "model.pt", revision="v1")
    expected = pguide_jax.load(import_directory / "lightningdit")
    assert_trees_equal(model.weights, expected.weights)
    assert Path(model.spec.latents.vae).is_relative_to(tmp_path)

    mock_list_files.return_value = ["model.pt", "other.pt"]
    with pytest.raises(PGuideError, match=r"model\.pt, other\.pt"):
        pguide_jax.import_checkpoint("hf:owner/name", "lightningdit", tmp_path / "b")


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_an_import_is_compiled(import_directory, tmp_path, format):
    model = pguide_jax.load(import_directory / format, precision="float32")
    export = model.export(tmp_path, compiled=True)
    sampler = jax.export.deserialize(bytearray((export / "sampler.jax").read_bytes()))
    images = sampler.call(np.int32([0, 2]), np.uint32(5), np.float32(2))
    np.testing.assert_allclose(np.int32(images), model.sample([0, 2], seed=5, w_cfg=2), atol=1)
