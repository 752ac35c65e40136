"""Sampling with `precision="float8"`."""

import importlib.util
import os
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT, replace_spec

import pguide_jax
from pguide_jax.errors import PGuideError
from pguide_jax.models.float8 import quantize_layer


def compute_relative_error(actual, expected):
    return np.linalg.norm(np.float32(actual) - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("magnitude", [1e-6, 1, 1e6])
def test_the_matmul_has_the_error_of_three_mantissa_bits_at_any_magnitude(magnitude):
    x, kernel = magnitude * np.random.default_rng(0).standard_normal((2, 64, 64), np.float32)
    layer = quantize_layer([kernel], x)
    assert layer.kernels[0].dtype == jnp.float8_e4m3fn
    assert 0.02 < compute_relative_error(layer.apply_kernels(x)[0], x @ kernel) < 0.05


def test_inputs_beyond_the_calibrated_range_saturate():
    layer = quantize_layer([jnp.ones((1, 1))], jnp.ones((1, 1)))
    (y,) = layer.apply_kernels(jnp.array([[4.0], [1e9], [-1e9]]))
    np.testing.assert_array_equal(np.float32(y)[:, 0], [4, 7, -7])


def test_samples_of_a_trained_model_change_slightly(workdir, model):
    labels = [0, 1, 2, 3]
    actual = pguide_jax.load(workdir, precision="float8").sample(labels, decode=False)
    expected = model.sample(labels, decode=False)
    bfloat16 = replace_spec(model, precision="bfloat16").sample(labels, decode=False)
    error = compute_relative_error(actual, expected)
    assert 2 * compute_relative_error(bfloat16, expected) < error < 0.1


def test_a_unet_is_rejected():
    with pytest.raises(PGuideError, match="precision=float8"):
        pguide_jax.load(ROOT / "tests/stored/version_1/export", precision="float8")


def test_a_compiled_export_is_rejected(model, tmp_path):
    with pytest.raises(PGuideError, match="precision=float8"):
        replace_spec(model, precision="float8").export(tmp_path / "export", compiled=True)
    assert not list(tmp_path.iterdir())


_COUNT_KERNELS_SCRIPT = """
import sys, gpu_traffic, offline_gpu, pguide_jax
from pguide_jax.config.training import Settings

config = pguide_jax.default_config("dit")
config.model.update(width=128, depth=1, heads=2)
spec = offline_gpu.create_spec(Settings.parse_values(config.to_dict(), "config"), 10)
spec = spec.model_copy(update={"precision": "float8"})
with offline_gpu.simulate_cards(
    offline_gpu.CARDS[sys.argv[1]], attention=gpu_traffic.simulate_fused_attention
):
    program = offline_gpu.compile_sampling(spec, solver="euler")[0].as_text()
print(program.count('"__cublas$lt$matmul$f8"'), program.count('"BIAS_GELU"'))
"""


@pytest.mark.slow
@pytest.mark.parametrize("gpu_name", ["h100", "rtx4090"])
@pytest.mark.optimized
def test_the_compiled_sampler_has_fp8_kernels_with_a_gelu_epilogue(gpu_name):
    plugin_path = os.environ.get("PGUIDE_CUDA_PLUGIN", "")
    if not plugin_path and not importlib.util.find_spec("jax_cuda13_plugin"):
        pytest.skip("needs JAX's CUDA plugin, installed or in the directory PGUIDE_CUDA_PLUGIN")
    paths = filter(None, [plugin_path, os.environ.get("PYTHONPATH")])
    result = subprocess.run(
        [sys.executable, "-c", _COUNT_KERNELS_SCRIPT, gpu_name],
        cwd=ROOT / "benchmarks",
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    # q, k, v, the attention's output, and both layers of the MLP.
    assert result.stdout.split() == ["6", "1"]
