"""Each fast implementation against the float32 reference."""

from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict
from helpers import assert_trees_equal, randomize_params, replace_spec
from jax.flatten_util import ravel_pytree

import pguide_jax
from pguide_jax.config.architectures import DiTArchitecture, UNetArchitecture
from pguide_jax.models import kernels
from pguide_jax.models.layers import upsample_nearest
from pguide_jax.models.networks import (
    apply_network,
    build_network,
    create_abstract_params,
    prepare_kernels,
)

KEY = jax.random.key(0)
ARCHITECTURES = (
    DiTArchitecture(patch_size=1, width=32, depth=2, heads=2),
    UNetArchitecture(width=64, multipliers=(1,), blocks=1, attention_at=()),
)
TOLERANCES = [("float32", 1e-5), ("bfloat16", 0.015)]


@pytest.fixture(autouse=True)
def device_family(monkeypatch):
    """Select the CPU kernels on any device, and yield the mock that selects them."""
    get_device_family = mock.Mock(return_value="cpu")
    monkeypatch.setattr(kernels, "_get_device_family", get_device_family)
    with jax.default_matmul_precision("highest"):
        yield get_device_family


def sample_normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def compute_output_and_gradients(function, *arguments):
    @jax.jit
    def evaluate_vjp(*arguments):
        y, apply_vjp = jax.vjp(lambda *primals: function(*primals).astype(jnp.float32), *arguments)
        return y, apply_vjp(sample_normal(*y.shape))

    return evaluate_vjp(*arguments)


def assert_relatively_close(actual, expected, tolerance):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert a.shape == b.shape
        assert np.linalg.norm(a - b) < tolerance * np.linalg.norm(b)


def create_network_and_inputs(architecture, dtype):
    params = randomize_params(create_abstract_params(architecture, 3, (4, 4, 1)), 0.05)
    inputs = sample_normal(2, 4, 4, 1), jnp.array([0.2, 0.7]), jnp.array([0, 3])
    return build_network(architecture, 3, jnp.dtype(dtype)), params, inputs


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
@pytest.mark.parametrize(
    ("sides", "padding"), [((4, 6), "SAME"), ((1, 5), "SAME"), ((7, 4), "VALID")]
)
def test_winograd_matches_direct_convolution(sides, padding, dtype, tolerance):
    x, reference = sample_normal(2, *sides, 64), nn.Conv(80, (3, 3), padding=padding)
    variables = randomize_params(jax.eval_shape(reference.init, KEY, x))
    fast_layer = kernels.Conv(80, padding=padding, dtype=jnp.dtype(dtype))
    with kernels.use_fast_kernels():
        assert "conv_general" not in str(jax.make_jaxpr(fast_layer.apply)(variables, x))
        actual = compute_output_and_gradients(fast_layer.apply, variables, x)
    assert_relatively_close(
        actual, compute_output_and_gradients(reference.apply, variables, x), tolerance
    )


@pytest.mark.parametrize(
    ("size", "stride", "padding"),
    [((3, 3), 1, "SAME"), ((3, 3), 2, "SAME"), ((3, 3), 2, ((0, 1), (0, 1))), ((2, 2), 2, "VALID")],
)
def test_narrow_convolution_gradients_match_flax(size, stride, padding):
    x, reference = sample_normal(2, 5, 6, 3), nn.Conv(4, size, stride, padding)
    variables = randomize_params(jax.eval_shape(reference.init, KEY, x))
    fast_layer = kernels.Conv(4, size, stride, padding)
    with kernels.use_fast_kernels():
        actual = compute_output_and_gradients(fast_layer.apply, variables, x)
    expected = compute_output_and_gradients(reference.apply, variables, x)
    assert_relatively_close(actual, expected, 1e-5)


@pytest.mark.parametrize("size", [(3, 3), (1, 1)])
def test_convolution_of_an_upsampled_input(size):
    x, reference = sample_normal(2, 3, 2, 64), nn.Conv(64, size)
    variables, fast_layer = (
        randomize_params(jax.eval_shape(reference.init, KEY, x)),
        kernels.Conv(64, size),
    )
    with kernels.use_fast_kernels():
        actual = compute_output_and_gradients(
            lambda v, x: fast_layer.apply(v, upsample_nearest(x), upsampled=True), variables, x
        )
    assert_relatively_close(
        actual,
        compute_output_and_gradients(
            lambda v, x: reference.apply(v, upsample_nearest(x)), variables, x
        ),
        1e-5,
    )


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
def test_matmul_attention_matches_flax(dtype, tolerance):
    inputs = 3 * sample_normal(2, 5, 3, 24), *sample_normal(2, 2, 7, 3, 24)
    with kernels.use_fast_kernels():
        actual = compute_output_and_gradients(
            lambda *x: kernels.compute_attention(*(y.astype(dtype) for y in x)), *inputs
        )
    expected = compute_output_and_gradients(
        lambda *x: nn.dot_product_attention(*x).reshape(2, 5, -1), *inputs
    )
    assert_relatively_close(actual, expected, tolerance)


@pytest.mark.skipif(kernels._get_device_family() != "ampere", reason="needs an Ampere GPU or later")
@pytest.mark.parametrize(("tokens", "size"), [(16, 8), (49, 24), (196, 72), (256, 64), (64, 128)])
def test_cudnn_attention_matches_flax(tokens, size, device_family):
    device_family.return_value = "ampere"
    inputs = sample_normal(3, 2, tokens, 3, size)
    with kernels.use_fast_kernels():
        actual = compute_output_and_gradients(
            lambda x: kernels.compute_attention(*x.astype("bfloat16")), inputs
        )
    expected = compute_output_and_gradients(
        lambda x: nn.dot_product_attention(*x).reshape(2, tokens, -1), inputs
    )
    assert_relatively_close(actual, expected, 0.015)


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
@pytest.mark.parametrize("architecture", ARCHITECTURES, ids=["dit", "unet"])
def test_prepared_network_matches_the_reference(architecture, dtype, tolerance):
    network, params, inputs = create_network_and_inputs(architecture, dtype)
    prepared = prepare_kernels(network, params, (4, 4, 1), True)
    nan_params = flatten_dict(params)
    for path in flatten_dict(prepared.get("prepared", {})):  # These must not be read.
        nan_params[path] = nan_params[path] * np.nan
    assert bool(prepared) == (dtype == "bfloat16" or architecture.kind == "unet")
    with kernels.use_fast_kernels():
        actual = jax.jit(network.apply)({"params": unflatten_dict(nan_params), **prepared}, *inputs)
    reference = network.clone(dtype=jnp.float32)
    assert_relatively_close(
        actual, jax.jit(lambda p: apply_network(reference, p, *inputs))(params), tolerance
    )


@pytest.mark.parametrize("architecture", ARCHITECTURES, ids=["dit", "unet"])
@pytest.mark.slow
def test_tensor_core_path_matches_the_reference_output_and_gradient(
    architecture, device_family, monkeypatch
):
    device_family.return_value = "ampere"
    monkeypatch.setattr(kernels, "_CUDNN_MIN_TOKENS", 10**6)
    network, params, inputs = create_network_and_inputs(architecture, "bfloat16")
    reference = network.clone(dtype=jnp.float32)
    expected, (expected_gradient,) = compute_output_and_gradients(
        lambda p: apply_network(reference, p, *inputs), params
    )
    # The cache of `prepare_kernels` assumes that the device family never changes.
    prepared = jax.jit(lambda p: prepare_kernels.__wrapped__(network, p, (4, 4, 1), True))(params)
    with kernels.use_fast_kernels():
        actual, (gradient,) = compute_output_and_gradients(
            lambda p: apply_network(network, p, *inputs), params
        )
        from_prepared = jax.jit(network.apply)({"params": params, **prepared}, *inputs)
    assert_relatively_close([actual, from_prepared], [expected, expected], 0.015)
    assert_relatively_close(ravel_pytree(gradient)[0], ravel_pytree(expected_gradient)[0], 0.03)


def test_field_wrapper_can_use_forward_mode_on_a_wide_unet(model):
    spec = model.spec.model_copy(update={"architecture": ARCHITECTURES[1]})
    params = randomize_params(create_abstract_params(ARCHITECTURES[1], 3, spec.shape), 0.05)
    wide_model = pguide_jax.Model(spec, model.weights._replace(params=params))

    def wrap_field(field, context):
        return lambda x, t: jax.jvp(lambda x: field(x, t), (x,), (x,))[0]

    actual = wide_model.sample([1], wrap_field=wrap_field, decode=False)
    assert_relatively_close(actual, wide_model.sample([1], decode=False), 1e-5)


@pytest.mark.parametrize("architecture", ARCHITECTURES, ids=["dit", "unet"])
@pytest.mark.parametrize(
    ("device", "dtype", "expects_fused_attention"),
    [("ampere", "bfloat16", True), ("ampere", "float32", False), ("gpu", "bfloat16", False)],
)
def test_the_gpu_path_lowers_for_cuda(
    architecture, device, dtype, expects_fused_attention, device_family, monkeypatch
):
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    device_family.return_value = device
    network, params, inputs = create_network_and_inputs(architecture, dtype)
    with kernels.use_fast_kernels():
        gradient = jax.jit(jax.grad(lambda p: apply_network(network, p, *inputs).sum()))
        program = gradient.trace(params).lower(lowering_platforms=("cuda",)).as_text()
    assert ("__cudnn$fmha" in program) == expects_fused_attention
    assert ("convolution" in program) == (architecture.kind == "unet")


def test_new_weights_replace_the_prepared_kernels(model):
    bfloat16_model = replace_spec(model, precision="bfloat16")
    bfloat16_model.sample([0])
    bfloat16_model.weights = model.weights._replace(params=randomize_params(model.weights.params))
    assert_trees_equal(bfloat16_model.sample([0]), replace_spec(bfloat16_model).sample([0]))
