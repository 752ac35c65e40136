"""`Model.sample`: its equations, labels, chunks and argument checks."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import create_zero_velocity_model, replace_spec
from hypothesis import given
from hypothesis import strategies as st

from pguide_jax import PGuideError
from pguide_jax.runtime.batching import compute_chunk_size, map_chunks
from pguide_jax.runtime.memory import OutOfMemoryError
from pguide_jax.sampling import model as model_module
from pguide_jax.sampling.labels import resolve_labels
from pguide_jax.sampling.sampler import sample_chunk

LABELS = [0, 1, 2, 1]
NOISE = np.random.default_rng(0).normal(size=(4, 8, 8, 1)).astype(np.float32)
assert_close = functools.partial(np.testing.assert_allclose, atol=2e-5)


@pytest.fixture(autouse=True)
def use_full_precision_matmuls():
    with jax.default_matmul_precision("highest"):
        yield


def test_samples_are_uint8_images_of_their_class(model):
    images = model.sample(["dark", 1, "../light"] * 32, w=1, steps=16)
    assert (type(images), images.dtype, images.shape) == (np.ndarray, np.uint8, (96, 8, 8, 1))
    np.testing.assert_allclose(images.reshape(32, 3, -1).mean((0, 2)), [50, 125, 200], atol=8)
    # The prior's pixels are independent, with a std of 15. Only the flow correlates them.
    assert images.std(axis=(1, 2)).mean() < 12


@pytest.mark.parametrize(
    ("w", "mean_only", "w_cfg"), [(1, False, 1), (1.3, False, 1), (1.3, True, 1), (1.2, False, 2)]
)
def test_the_sampler_matches_algorithm_2(model, w, mean_only, w_cfg):
    (mu_y, sigma_y), (mu_0, sigma_0) = model.prior(LABELS), model.prior([3] * 4)
    sigma = sigma_y if mean_only else np.maximum(sigma_0 + w * (sigma_y - sigma_0), 0.05)
    x = mu_0 + w * (mu_y - mu_0) + sigma * NOISE
    for i in range(4):
        v_y, v_0 = (model.velocity(x, np.full(4, i / 4), y) for y in (LABELS, [3] * 4))
        x += (v_0 + w_cfg * (v_y - v_0)) / 4

    options = {"w": w, "mean_only": mean_only, "w_cfg": w_cfg, "noise": NOISE}
    assert_close(model.sample(LABELS, **options, decode=False), x)


def test_decoding_rounds_and_clips(model):
    x = model.sample(LABELS, w=2, noise=5 * NOISE, decode=False)
    assert x.min() < -1 < 1 < x.max()
    images = model.sample(LABELS, w=2, noise=5 * NOISE)
    np.testing.assert_allclose(images, (x.clip(-1, 1) + 1) * 127.5, atol=0.501)


@pytest.mark.parametrize("solver", ["euler", "ab2"])
@pytest.mark.parametrize(("w", "w_cfg", "passes"), [(1.5, 1, 1), (1, 2, 2), (1.5, 2, 2)])
def test_network_passes_per_step(model, solver, w, w_cfg, passes):
    recording_model = create_zero_velocity_model(model)
    recording_model.sample(LABELS, steps=5, solver=solver, w=w, w_cfg=w_cfg)
    jax.effects_barrier()
    assert [len(labels) for labels in recording_model.network.calls] == [passes * len(LABELS)] * 5


def test_only_switching_cfg_recompiles(model):
    model.sample(LABELS, steps=3)
    program_count = sample_chunk._cache_size()
    model.sample(LABELS[::-1], seed=2**32 - 1, steps=3, w=1)
    model.sample([3, 3, 0, 0], seed=np.int64(5), steps=3, w=np.float32(1.4))
    assert sample_chunk._cache_size() == program_count
    for w_cfg in (2, 3.5, 0):
        model.sample(LABELS, steps=3, w_cfg=w_cfg)
    assert sample_chunk._cache_size() == program_count + 1


def test_an_image_depends_only_on_seed_index_and_label(model):
    sample = functools.partial(model.sample, decode=False)
    labels = [0, 3, 1, 2, 3, 0, 0]
    expected = sample(labels, seed=1)
    assert_close(sample(labels, seed=1, batch_size=3), expected)
    assert_close(sample([2, 3, 1], seed=1)[1:], expected[1:3])
    assert np.abs(expected[5] - expected[6]).max() > 0.05
    assert np.abs(sample(labels, seed=2) - expected).max() > 0.05


def test_the_seeds_noise_is_standard_normal(model):
    mean, std = model.prior([1])
    noise = (create_zero_velocity_model(model).sample([1] * 500, w=1, decode=False) - mean) / std
    assert_close([noise.mean(), noise.std()], [0, 1], atol=0.02)


def test_the_null_label_starts_from_a_class_sampled_by_frequency(model):
    recording_model = create_zero_velocity_model(model)
    starts = recording_model.sample(
        [3] * 2000, w=1.5, noise=np.zeros((2000, 8, 8, 1)), decode=False
    )
    means = np.asarray(model.prior([0, 1, 2]).mean)
    matches = np.abs(starts[:, None] - means).max(axis=(2, 3, 4)) < 1e-6
    assert matches.sum() == 2000
    np.testing.assert_allclose(matches.mean(0), [0.6, 0.3, 0.1], atol=0.03)
    assert set(np.concatenate(recording_model.network.calls)) == {3}


def test_a_label_free_network_receives_only_the_null_label(model):
    label_free_model = create_zero_velocity_model(model, conditioning="label_free")
    label_free_model.velocity(NOISE, np.zeros(4), LABELS)
    starts = label_free_model.sample(LABELS, w=1, noise=0 * NOISE, decode=False)
    assert set(np.concatenate(label_free_model.network.calls)) == {3}
    assert_close(starts, model.prior(LABELS).mean)


def test_the_weights_are_hashed_once_until_they_are_assigned(model, monkeypatch):
    hash_weights = mock.Mock(wraps=model_module.compute_weights_fingerprint)
    monkeypatch.setattr(model_module, "compute_weights_fingerprint", hash_weights)
    copy = replace_spec(model)
    fingerprint = copy.weights_fingerprint
    assert (copy.weights_fingerprint, hash_weights.call_count) == (fingerprint, 1)

    prior = copy.weights.prior
    copy.weights = copy.weights._replace(prior=prior._replace(mean=prior.mean + 1))
    assert copy.weights_fingerprint != fingerprint


def test_omitted_arguments_take_the_stored_defaults(model):
    assert_close(model.sample(LABELS), model.sample(LABELS, seed=0, steps=4, solver="euler", w=1.1))
    assert (model.sample(LABELS) != model.sample(LABELS, w=1)).any()


@given(count=st.integers(1, 10**6), max_per_device=st.integers(1, 512))
def test_chunks_are_bounded_in_size_and_minimal_in_number(count, max_per_device):
    size, limit = compute_chunk_size(count, max_per_device), max_per_device * jax.device_count()
    assert size <= limit
    assert -(-count // size) == -(-count // limit)


@given(count=st.integers(1, 70), max_per_device=st.integers(1, 20))
def test_chunks_cover_every_example_once(count, max_per_device):
    chunks = map_chunks(lambda examples: examples, np.arange(count), max_per_device)
    np.testing.assert_array_equal(np.concatenate(list(chunks)), np.arange(count))


@pytest.mark.parametrize(
    ("labels", "names", "indices"),
    [
        (1, ["a", "b"], [1]),
        ("b", ["a", "b"], [1]),
        (["b", 0, "null", "1", "2"], ["a", "b"], [1, 0, 2, 1, 2]),
        (np.array(["b", "a"]), ["a", "b"], [1, 0]),
        (jnp.array([1, 0], jnp.uint8), ["a", "b"], [1, 0]),
        (list(jnp.arange(2)), ["a", "b"], [0, 1]),
        (["1", "2", 1], ["1", "2"], [0, 1, 1]),
        (["null"], ["null", "b"], [0]),
    ],
)
def test_labels_resolve_by_index_and_name(labels, names, indices):
    assert resolve_labels(labels, names).tolist() == indices


def test_an_ambiguous_class_name_is_rejected():
    names = ["crane", "cat", "crane"]
    assert resolve_labels(["cat", "2"], names).tolist() == [1, 2]
    with pytest.raises(PGuideError, match=r"\[0, 2\].*'crane'"):
        resolve_labels(["crane"], names)


def test_a_numeral_is_not_an_index_if_class_names_are_other_numerals():
    with pytest.raises(PGuideError, match=r"'0'.* 1, 2"):
        resolve_labels(["0"], ["1", "2"])


@pytest.mark.parametrize(
    ("changes", "arguments", "pattern"),
    [
        ({}, {"labels": [4]}, "Label 4 .* 0 to 2"),
        ({}, {"labels": [-1]}, "Label -1 "),
        ({}, {"labels": np.array([2**32])}, f"Label {2**32} "),
        ({}, {"labels": [0.5]}, "labels .* 0.5"),
        ({}, {"labels": []}, r"labels .*\(0,\)"),
        ({}, {"labels": ["gray"]}, "'gray'.*'grey'"),
        ({}, {"w": float("nan")}, r"\bw\b.*nan"),
        ({}, {"w_cfg": float("inf")}, "w_cfg.*inf"),
        ({}, {"steps": 0}, r"steps.*\b0"),
        ({}, {"seed": -1}, "seed.*-1"),
        ({}, {"solver": "rk4"}, "solver.*'rk4'"),
        ({}, {"noise": NOISE}, r"noise .*\(1, 8, 8, 1\)"),
        ({}, {"noise": np.nan * NOISE[:1]}, "noise .*NaN"),
        ({}, {"w_distill": 2}, "w_distill=2.*pguide distill"),
        ({"prior_kind": "standard"}, {"w": 1.2}, "w=1.2.* prior"),
        ({"conditioning": "labels"}, {"w_cfg": 2}, "w_cfg=2.*label_dropout"),
        ({"conditioning": "label_free"}, {"w_cfg": 2}, "w_cfg=2.*label_free"),
        ({"conditioning": "labels"}, {"labels": [3]}, r"\(3\).*label_dropout"),
    ],
)
def test_invalid_arguments_are_rejected(model, changes, arguments, pattern):
    with pytest.raises(PGuideError, match=pattern):
        replace_spec(model, **changes).sample(**{"labels": [0]} | arguments)


def test_an_out_of_memory_error_names_the_batch_size(model, monkeypatch):
    def raise_out_of_memory(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes.")

    monkeypatch.setattr("pguide_jax.sampling.chunks.sample_chunk", raise_out_of_memory)
    with pytest.raises(OutOfMemoryError, match="--batch_size"):
        model.sample([0])
