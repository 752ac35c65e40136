"""The backbones, the prior network and their layers."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import randomize_params

from pguide_jax import load_config
from pguide_jax.config.architectures import DiTArchitecture, UNetArchitecture
from pguide_jax.config.training import Settings
from pguide_jax.evaluation.cost import count_flops
from pguide_jax.models.conditioning import Condition, ConditionEmbedding
from pguide_jax.models.dit import Block, apply_rope
from pguide_jax.models.embeddings import compute_grid_angles
from pguide_jax.models.kernels import Dense
from pguide_jax.models.layers import GroupNorm
from pguide_jax.models.networks import apply_network, build_network, init_network
from pguide_jax.models.prior_network import PriorNetwork

KEY = jax.random.key(0)
CIFAR_UNET = UNetArchitecture(**load_config("cifar10").model)
IMAGENET_UNET = UNetArchitecture(width=256, multipliers=(1, 2, 3, 4), attention_at=(16, 8, 4))
SMALL_ARCHITECTURES = {
    "dit": DiTArchitecture(width=32, depth=2, heads=2),
    "lightning": DiTArchitecture(width=32, depth=2, heads=2, lightning=True, qk_norm=True),
    "unet": UNetArchitecture(width=12, multipliers=(1, 2), blocks=1, attention_at=(4,)),
    "patched unet": UNetArchitecture(width=8, multipliers=(1,), blocks=1, patch_size=2),
}


def create_param_shapes(network, shape):
    return jax.eval_shape(lambda: init_network(network, KEY, shape))


def count_parameters(params):
    return sum(leaf.size for leaf in jax.tree.leaves(params))


def create_inputs(shape, batch_size=3):
    x = np.random.default_rng(1).normal(size=(batch_size, *shape)).astype(np.float32)
    return x, np.linspace(0.1, 0.9, batch_size, dtype=np.float32), np.arange(batch_size)


@pytest.mark.parametrize(
    ("architecture", "num_classes", "channels", "parameter_count", "gflops"),
    [
        (CIFAR_UNET, 10, 3, 42_860_547, 710.4),
        (IMAGENET_UNET, 1000, 4, 407_420_420, 3654),
        # The paper's count includes the fixed positions, which are not parameters here.
        (DiTArchitecture(), 1000, 4, 130_500_112 - 196_608, 2301.6),
    ],
    ids=["CIFAR-10 U-Net", "ImageNet U-Net", "DiT-B/2"],
)
def test_parameter_and_flop_counts_match_the_paper(
    architecture, num_classes, channels, parameter_count, gflops
):
    network, shape = build_network(architecture, num_classes, jnp.float32), (32, 32, channels)
    params = create_param_shapes(network, shape)
    assert count_parameters(params) == parameter_count

    # Parameters alone would not detect a block at the wrong resolution.
    flops = count_flops(lambda p: apply_network(network, p, *create_inputs(shape, 1)), params)
    assert 50 * flops / 1e9 == pytest.approx(gflops, rel=0.01)


@pytest.mark.parametrize(
    ("config", "parameter_count"),
    [("imagenet_dit", 1_307_336), ("imagenet_dit_pg_large", 13_364_872)],
)
def test_prior_network_parameter_counts(config, parameter_count):
    network = PriorNetwork(1000, (32, 32, 4), load_config(config).prior.widths)
    assert count_parameters(jax.eval_shape(network.init, KEY, jnp.zeros(1, int))) == parameter_count


def test_imagenet_configs_match_the_paper():
    for name, architecture in (
        ("imagenet_dit", DiTArchitecture()),
        ("imagenet_unet", IMAGENET_UNET),
    ):
        settings = Settings.parse_values(load_config(name).to_dict(), name)
        assert settings.model == architecture
        assert (settings.data.image_size, settings.data.vae) == (256, "stabilityai/sd-vae-ft-mse")


@pytest.mark.parametrize("name", SMALL_ARCHITECTURES)
def test_examples_are_independent_and_bfloat16_matches_float32(name):
    network, bfloat16_network = (
        build_network(SMALL_ARCHITECTURES[name], 3, dtype) for dtype in (jnp.float32, jnp.bfloat16)
    )
    assert {
        leaf.dtype for leaf in jax.tree.leaves(create_param_shapes(bfloat16_network, (8, 8, 3)))
    } == {np.dtype("f4")}
    params = randomize_params(create_param_shapes(network, (8, 8, 3)), 0.2)
    apply = jax.jit(apply_network, static_argnums=0)
    x, t, y = create_inputs((8, 8, 3))

    with jax.default_matmul_precision("highest"):
        v = apply(network, params, x, t, y)
        is_first = np.array([1, 0, 0], np.int32)
        for perturbed_inputs in (
            (x + is_first[:, None, None, None] * x**2, t, y),
            (x, t + is_first / 2, y),
            (x, t, y + 3 * is_first),
        ):
            perturbed_v = apply(network, params, *perturbed_inputs)
            assert np.abs(perturbed_v[0] - v[0]).max() > 1e-4
            np.testing.assert_allclose(perturbed_v[1:], v[1:], atol=1e-5)

    bfloat16_v = apply(bfloat16_network, params, x, t, y)
    assert (bfloat16_v.shape, bfloat16_v.dtype) == (x.shape, np.float32)
    assert 0 < np.linalg.norm(bfloat16_v - v) / np.linalg.norm(v) < 0.03


@pytest.mark.parametrize("name", SMALL_ARCHITECTURES)
def test_time_and_norms_stay_float32_under_bfloat16(name):
    network = build_network(SMALL_ARCHITECTURES[name], 3, jnp.bfloat16)
    jaxpr = jax.make_jaxpr(lambda p: apply_network(network, p, *create_inputs((8, 8, 3))))(
        create_param_shapes(network, (8, 8, 3))
    )
    operand_dtypes = {
        (equation.primitive.name, equation.invars[0].aval.dtype.name)
        for equation in jaxpr.eqns
        if equation.primitive.name in ("sin", "rsqrt")
    }
    assert operand_dtypes == {("sin", "float32"), ("rsqrt", "float32")}


@pytest.mark.parametrize(("channels", "groups"), [(8, 2), (256, 32), (144, 24)])
def test_group_norm_matches_flax_followed_by_film(channels, groups):
    rng = np.random.default_rng(0)
    x = rng.normal(1, 2, (2, 3, 3, channels))
    shift, scale = rng.normal(size=(2, 2, channels))
    params = {"scale": rng.normal(size=channels), "bias": rng.normal(size=channels)}
    normalized = apply_network(nn.GroupNorm(groups, epsilon=1e-5), params, x)
    np.testing.assert_allclose(
        apply_network(GroupNorm(), params, x, shift, scale),
        normalized * (1 + scale[:, None, None]) + shift[:, None, None],
        atol=1e-4,
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 0.02)])
def test_dense_matches_flax_in_values_and_gradients(dtype, tolerance):
    x = create_inputs((4, 16))[0]
    params = randomize_params(jax.eval_shape(nn.Dense(8).init, KEY, x)["params"])

    def compute_loss_and_gradients(layer):
        def compute_loss(params, x):
            return jnp.square(apply_network(layer, params, x).astype(jnp.float32)).sum()

        return jax.tree.leaves(jax.value_and_grad(compute_loss, (0, 1))(params, x))

    pairs = zip(
        compute_loss_and_gradients(Dense(8, dtype=dtype)),
        compute_loss_and_gradients(nn.Dense(8)),
        strict=True,
    )
    for actual, expected in pairs:
        assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)


def test_unet_dropout_is_active_only_with_keys():
    network = build_network(SMALL_ARCHITECTURES["unet"], 3, jnp.float32)
    params = randomize_params(create_param_shapes(network, (8, 8, 1)), 0.2)
    inputs = create_inputs((8, 8, 1))
    apply = jax.jit(lambda keys: apply_network(network, params, *inputs, dropout_keys=keys))
    assert np.abs(apply(jax.random.split(KEY, len(inputs[0]))) - apply(None)).max() > 1e-3


def test_unlearned_null_label_is_the_zero_vector():
    table = np.arange(1.0, 7).reshape(3, 2)
    embedded = apply_network(
        ConditionEmbedding(3, 2, learn_null=False), {"table": table}, Condition(np.array([2, 3]))
    )
    np.testing.assert_array_equal(embedded, [[5, 6], [0, 0]])


def test_rope_logits_depend_only_on_the_offset_between_tokens():
    q, k = np.random.default_rng(0).normal(size=(2, 1, 1, 1, 8)).astype(np.float32)
    angles = compute_grid_angles(4, 4, 2).reshape(16, -1)
    q, k = (np.asarray(apply_rope(jnp.tile(h, (1, 16, 1, 1)), angles))[0, :, 0] for h in (q, k))
    logits = (q @ k.T).reshape(4, 4, 4, 4)
    assert logits[0, 0, 1, 2] == pytest.approx(logits[2, 1, 3, 3], abs=1e-5)
    assert logits[0, 0, 1, 2] != pytest.approx(logits[0, 0, 2, 2], abs=1e-2)
    assert logits[0, 0, 1, 2] != pytest.approx(logits[0, 0, 1, 3], abs=1e-2)


@pytest.mark.parametrize("lightning", [False, True])
def test_only_a_lightning_block_depends_on_token_order(lightning):
    block = Block(2, lightning, False, (2, 2), jnp.float32)
    x, condition = create_inputs((4, 16))[0], create_inputs((16,))[0]
    params = randomize_params(jax.eval_shape(block.init, KEY, x, condition)["params"], 0.5)
    forward, backward = (apply_network(block, params, h, condition) for h in (x, x[:, ::-1]))
    assert np.allclose(forward, backward[:, ::-1], atol=1e-3) != lightning
