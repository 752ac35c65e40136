"""The latent cache, and models that are trained on it."""

import functools
import json
import os
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
from external_checkpoints import write_vae
from helpers import (
    assert_trees_equal,
    create_tiny_config,
    hash_files,
    read_all_examples,
    read_log,
    replace_spec,
)
from PIL import Image

import pguide_jax
from pguide_jax import PGuideError
from pguide_jax.data.registry import open_dataset
from pguide_jax.data.sources.latents import open_latents
from pguide_jax.data.states import compute_state_moments, sample_data_states
from pguide_jax.main import main
from pguide_jax.pretrained.vae_loading import STABLE_DIFFUSION, WEIGHTS, read_latent_space
from pguide_jax.sampling import autoencoder
from pguide_jax.sampling.autoencoder import Autoencoder
from pguide_jax.workflows.model_data import open_model_data

SHORT_RUN = {"data.channels": 3, "data.flip": True, "train.steps": 4}


@pytest.fixture(scope="module")
def vae(tmp_path_factory):
    return write_vae(tmp_path_factory.mktemp("vaes") / "tiny")


@pytest.fixture(scope="module")
def latent_cache(tmp_path_factory, synthetic_dataset_path, vae):
    return pguide_jax.encode(
        synthetic_dataset_path, tmp_path_factory.mktemp("caches") / "a", image_size=8, vae=vae
    )


@pytest.fixture(scope="module")
def latent_workdir(tmp_path_factory, latent_cache):
    directory = tmp_path_factory.mktemp("runs") / "latent"
    pguide_jax.train(create_tiny_config(latent_cache, SHORT_RUN), directory)
    return directory


@pytest.fixture
def encode_flags(synthetic_dataset_path, vae, tmp_path):
    return [
        "encode",
        f"--data={synthetic_dataset_path}",
        f"--vae={vae}",
        "--image_size=8",
        f"--out={tmp_path}/out",
    ]


def test_cache_stores_the_posterior_of_each_image_and_its_flip(
    latent_cache, synthetic_dataset_path, vae
):
    images = open_dataset(str(synthetic_dataset_path), 8, 3)
    latents = open_dataset(str(latent_cache), 8, 3)
    assert latents.train.class_names == images.train.class_names
    assert latents.train.class_counts == (120, 60, 20)
    encode = Autoencoder(read_latent_space(str(vae))).encode_images
    for split in ("train", "held_out"):
        image_batch, latent_batch = (
            read_all_examples(getattr(data, split)) for data in (images, latents)
        )
        expected = np.stack(
            [encode(image_batch["image"]), encode(np.flip(image_batch["image"], 2))], axis=1
        )
        np.testing.assert_allclose(latent_batch["latents"], expected, rtol=1e-3, atol=1e-5)
        np.testing.assert_array_equal(latent_batch["label"], image_batch["label"])


def test_shard_has_the_documented_format(latent_cache):
    record_dtype = [("latents", "<f2", (2, 2, 4, 4, 4)), ("label", "<i4"), ("crc32", "<u4")]
    records = np.fromfile(latent_cache / "train-00001.bin", record_dtype)
    assert json.loads((latent_cache / "latents.json").read_text())["format_version"] == 1
    assert_trees_equal(
        records["latents"][3], open_dataset(str(latent_cache), 8, 3).train[19]["latents"]
    )


def test_encoding_resumes_with_the_missing_shards(latent_cache, encode_flags, tmp_path):
    output_directory = shutil.copytree(latent_cache, tmp_path / "out")
    expected_hashes = hash_files(output_directory)
    inode = (output_directory / "train-00000.bin").stat().st_ino
    (output_directory / "train-00003.bin").unlink()
    os.truncate(output_directory / "held_out-00001.bin", 10)
    with pytest.raises(PGuideError, match=r"train-00003\.bin is missing.*pguide encode"):
        open_dataset(str(output_directory), 8, 3)
    assert main(encode_flags) == 0
    assert hash_files(output_directory) == expected_hashes
    assert (output_directory / "train-00000.bin").stat().st_ino == inode


def test_flipped_bit_is_detected_and_repaired(latent_cache, encode_flags, tmp_path):
    shard = shutil.copytree(latent_cache, tmp_path / "out") / "train-00002.bin"
    content = bytearray(shard.read_bytes())
    content[700] ^= 1
    shard.write_bytes(content)
    with pytest.raises(PGuideError, match=r"train-00002\.bin is corrupt"):
        read_all_examples(open_dataset(str(tmp_path / "out"), 8, 3).train)
    assert main(encode_flags) == 0
    assert shard.read_bytes() == (latent_cache / shard.name).read_bytes()


def test_invalid_encode_arguments_are_rejected(
    latent_cache, encode_flags, assert_rejected, tmp_path
):
    assert_rejected([*encode_flags, "--image_size=7"], "multiple of 2")
    assert_rejected([*encode_flags, f"--vae={tmp_path}"], "There is no VAE")
    assert_rejected([*encode_flags, f"--data={latent_cache}"], f"--data={latent_cache}")
    other_vae = write_vae(tmp_path / "other", output_bias=1)
    (other_vae / "config.json").write_text('{"block_out_channels": [8, 16], "norm_num_groups": 2}')
    assert_rejected([*encode_flags, f"--vae={other_vae}"], "config.json")
    assert_rejected([*encode_flags, f"--out={other_vae}"], "contains other files")
    shutil.copytree(latent_cache, tmp_path / "out")
    assert_rejected([*encode_flags, "--image_size=16"], "image_size=8")
    assert_rejected([*encode_flags, "--data=mnist_subset"], "different images")


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("kind", ["image", "latents"])
def test_sampled_states_have_the_computed_moments(kind, flip):
    if kind == "image":
        example, moments = np.uint8([0, 255]).reshape(1, 2, 1), [[-1, 1], [1, 1]]
        flipped_moments = [[0, 0], [1, 1]]
    else:  # N(1, 2²), and N(−3, 1) for the flipped image
        example, moments = np.float16([[1, 2], [-3, 1]]).reshape(2, 2, 1, 1, 1), [[1], [5]]
        flipped_moments = [[-1], [7.5]]
    batch = {kind: np.stack([example] * 20_000), "label": np.zeros(20_000, int)}
    x = np.asarray(sample_data_states(batch, jax.random.key(0), flip)).reshape(20_000, -1)
    expected = flipped_moments if flip else moments
    np.testing.assert_allclose([x.mean(0), (x**2).mean(0)], expected, atol=0.15)
    np.testing.assert_allclose([m[0].ravel() for m in compute_state_moments(batch, flip)], expected)


def test_samples_are_decoded_in_chunks(latent_workdir, vae, monkeypatch):
    model = pguide_jax.load(latent_workdir)
    latents = model.sample([0, 1, 2, 0, 1], decode=False)
    assert latents.shape == (5, 4, 4, 4)
    (expected,) = Autoencoder(read_latent_space(str(vae))).decode_chunks(latents, pixels=False)
    monkeypatch.setattr(autoencoder, "_PIXELS_PER_DEVICE", 2 * 64)
    chunks = list(model.sample_chunks([0, 1, 2, 0, 1]))
    assert [chunk.shape for chunk in chunks] == [(n, 8, 8, 3) for n in (2, 2, 1)]
    np.testing.assert_allclose(
        np.concatenate(chunks), 127.5 * (expected.clip(-1, 1) + 1), atol=0.51
    )
    with Image.open(latent_workdir / "samples.png") as grid:
        assert grid.size == (3 * 10, 2 * 10)
    assert read_log(latent_workdir, "held_out_loss")


def test_trajectories_and_inversion_pass_through_the_vae(latent_workdir, vae):
    model, codec = pguide_jax.load(latent_workdir), Autoencoder(read_latent_space(str(vae)))
    paths, latents = (model.run([0, 1], trajectory=3, decode=decode) for decode in (True, False))
    (frames,) = codec.decode_chunks(latents.trajectory[1])
    assert_trees_equal(paths.trajectory[1], frames)
    expected = model.invert(codec.encode_images(paths.images)[:, 0], [0, 1])
    assert_trees_equal(model.invert(paths.images, [0, 1]), expected)


def test_inpainting_generates_every_latent_that_a_mask_touches(latent_workdir, monkeypatch):
    model = pguide_jax.load(latent_workdir)
    monkeypatch.setattr(autoencoder, "_PIXELS_PER_DEVICE", 2 * 64)
    images = np.random.default_rng(0).integers(256, size=(3, 8, 8, 3), dtype=np.uint8)
    masks = np.zeros((3, 8, 8), bool)
    masks[0, 0, 0] = masks[1, 3, 7] = masks[2, 1:3, 4] = True
    assert_trees_equal((model.inpaint(images, masks, 0, steps=2) != images).any(axis=-1), masks)
    encoded = Autoencoder(model.spec.latents).encode_images(images)[:, 0]
    is_generated = model.inpaint(images, masks, 0, steps=2, decode=False) != encoded
    expected = [[0, 0, 0], [1, 1, 3], [2, 0, 2], [2, 1, 2]]
    assert np.argwhere(is_generated.any(axis=-1)).tolist() == expected


@pytest.mark.slow
def test_classifier_of_a_latent_model_requires_matching_data(
    latent_workdir, synthetic_dataset_path, latent_cache, tmp_path
):
    plain_model = replace_spec(
        pguide_jax.load(latent_workdir), prior_kind="standard", data_fingerprint=""
    )
    train = functools.partial(pguide_jax.train_classifier, plain_model, tmp_path, steps=2, width=8)
    with pytest.raises(PGuideError, match="--data"):
        train()
    with pytest.raises(PGuideError, match=r"classes dark, grey.* classes are 0, 1, 2, 3, 4 and 5"):
        train(data="mnist_subset")
    trained = train(data=synthetic_dataset_path)
    assert_trees_equal(train(data=latent_cache).weights, trained.weights)  # It is the same job.
    assert pguide_jax.load(tmp_path).run([0], w=1, w_classifier=2).classifier_passes == 4


@pytest.mark.slow
def test_a_latent_model_is_steered_and_distilled_from_one_encoding(
    latent_workdir, synthetic_dataset_path, tmp_path
):
    plain_model = replace_spec(pguide_jax.load(latent_workdir), prior_kind="standard")
    steered = pguide_jax.steer(plain_model, tmp_path / "a", data=synthetic_dataset_path, flip=True)
    means = plain_model.weights.prior.mean  # Training fitted these to the cache.
    np.testing.assert_allclose(steered.weights.offsets, means - means[-1], atol=1e-6)
    distilled = pguide_jax.distill(tmp_path / "a", tmp_path / "b", steps=1, batch_size=4)
    assert not (tmp_path / "b/latents").exists()
    for images, source in ((True, synthetic_dataset_path), (False, tmp_path / "a/latents")):
        assert open_model_data(distilled, None, images=images).source == str(source)
    assert distilled.sample([0], w=1.2, w_distill=2).shape == (1, 8, 8, 3)


def test_class_of_a_cache_can_be_excluded(latent_workdir, latent_cache):
    two_class_model = replace_spec(
        pguide_jax.load(latent_workdir), class_names=("../light", "dark")
    )
    all_examples = read_all_examples(open_latents(latent_cache).train)
    subset = open_model_data(two_class_model, latent_cache).dataset.train
    is_included = all_examples["label"] != 1
    assert_trees_equal(read_all_examples(subset)["latents"], all_examples["latents"][is_included])
    assert_trees_equal(subset.labels, 1 - all_examples["label"][is_included] // 2)


def test_sample_files_have_the_shape_of_the_images(latent_workdir, tmp_path):
    assert main(["sample", f"--model={latent_workdir}", "--num=3", f"--out={tmp_path}/a.npz"]) == 0
    assert_trees_equal(
        np.load(tmp_path / "a.npz")["arr_0"], pguide_jax.load(latent_workdir).sample([0, 1, 2])
    )


def test_training_on_images_with_a_vae_encodes_them_first(
    latent_workdir, synthetic_dataset_path, vae, latent_cache, tmp_path
):
    model = pguide_jax.train(
        create_tiny_config(synthetic_dataset_path, SHORT_RUN | {"data.vae": vae}), tmp_path
    )
    assert_trees_equal(model.weights, pguide_jax.load(latent_workdir).weights)
    assert (
        pguide_jax.train(
            create_tiny_config(latent_cache, SHORT_RUN | {"train.steps": 5}), tmp_path
        ).step
        == 5
    )
    with pytest.raises(PGuideError, match="the data differs"):
        pguide_jax.train(
            create_tiny_config(synthetic_dataset_path, SHORT_RUN | {"train.steps": 5}), tmp_path
        )


def test_export_copies_a_local_vae_and_omits_its_path(latent_workdir, vae, tmp_path):
    expected = pguide_jax.load(latent_workdir).sample([0])
    pguide_jax.load(latent_workdir).export(tmp_path / "a")
    moved_export = (tmp_path / "a").rename(tmp_path / "b")
    assert str(vae.parent) not in (moved_export / "model.json").read_text()
    assert pguide_jax.load(moved_export).spec.latents.vae == str(moved_export / "vae")
    assert_trees_equal(pguide_jax.load(moved_export).sample([0]), expected)

    shutil.rmtree(moved_export / "vae")
    other_vae = write_vae(moved_export / "vae", output_bias=1)
    with pytest.raises(PGuideError, match="SHA-256"):
        pguide_jax.load(moved_export).sample([0])
    assert pguide_jax.load(moved_export, vae=other_vae).sample([0]).mean() > expected.mean() + 50


def test_mismatched_vae_is_rejected(latent_cache, workdir, tmp_path):
    other_vae = write_vae(tmp_path / "other", output_bias=1)
    with pytest.raises(PGuideError, match=r"data\.vae="):
        pguide_jax.train(
            create_tiny_config(latent_cache, {"data.vae": other_vae}), tmp_path / "run"
        )
    with pytest.raises(PGuideError, match="vae="):
        pguide_jax.load(workdir, vae=other_vae)


@pytest.mark.slow
@pytest.mark.parametrize("is_pretrained", [False, True])
@pytest.mark.optimized
def test_the_vae_matches_diffusers(reference_data, tmp_path, is_pretrained):
    import diffusers
    import torch

    name = STABLE_DIFFUSION.vae if is_pretrained else str(tmp_path)
    if not is_pretrained:  # Another architecture, with the current parameter names of diffusers.
        torch.manual_seed(0)
        diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 3,
            up_block_types=["UpDecoderBlock2D"] * 3,
            block_out_channels=[8, 16, 24],
            norm_num_groups=4,
            latent_channels=6,
            scaling_factor=0.7,
        ).save_pretrained(name)
    space = read_latent_space(name)
    assert (space == STABLE_DIFFUSION) == is_pretrained
    codec, reference = Autoencoder(space), diffusers.AutoencoderKL.from_pretrained(name)
    photos = open_dataset(str(reference_data / "photos"), 256, 3).train
    images = np.stack([photos[0]["image"], photos[100]["image"]])

    with torch.no_grad():
        posterior = reference.encode(
            torch.tensor(images).permute(0, 3, 1, 2) / 127.5 - 1
        ).latent_dist
        decoded = reference.decode(posterior.mean).sample.permute(0, 2, 3, 1).numpy()
    scale = reference.config.scaling_factor
    mean, std = (scale * x.permute(0, 2, 3, 1).numpy() for x in (posterior.mean, posterior.std))
    with jax.default_matmul_precision("highest"):
        actual = (
            *codec.encode_images(images).swapaxes(0, 1),
            *codec.decode_chunks(mean, pixels=False),
        )
    for a, b in zip(actual, (mean, std, decoded), strict=True):
        assert np.linalg.norm(a - b) < 1e-3 * np.linalg.norm(b)


@pytest.mark.slow
def test_latent_model_is_evaluated_and_plotted_in_pixel_space(
    latent_workdir, synthetic_dataset_path, vae, tmp_path
):
    with pytest.raises(PGuideError, match=r"latent cache.*--data"):
        pguide_jax.evaluate(latent_workdir)
    changes = SHORT_RUN | {"data.vae": str(vae), "log.score_every": 4, "log.score_num": 8}
    model = pguide_jax.train(create_tiny_config(synthetic_dataset_path, changes), tmp_path / "run")
    result = pguide_jax.evaluate(model, num=8)
    assert result.samples["shape"] == [8, 8, 3]
    assert read_log(tmp_path / "run", "scores/fd_classifier") == [
        (4, result.scores["fd_classifier"])
    ]

    other_vae = shutil.copytree(vae, tmp_path / "other")
    tensors = safetensors.numpy.load_file(other_vae / WEIGHTS)
    tensors["decoder.conv_out.bias"] += 0.5
    safetensors.numpy.save_file(tensors, other_vae / WEIGHTS)
    biased_result = pguide_jax.evaluate(pguide_jax.load(tmp_path / "run", vae=other_vae), num=8)
    assert biased_result.scores["fd_classifier"] != result.scores["fd_classifier"]
    assert (pguide_jax.draw_figures(model, tmp_path / "figures") / "prior.png").is_file()
