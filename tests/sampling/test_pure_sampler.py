"""`build_sampler`, `velocity` and `prior` under JAX's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from analytic_models import create_mixture_model
from helpers import randomize_params, replace_spec

import pguide_jax
from pguide_jax import PGuideError
from pguide_jax.config.architectures import ARCHITECTURES, ClassifierArchitecture
from pguide_jax.storage.export import create_abstract_weights

LABELS = np.array([0, 1, 1])
NOISE = np.random.default_rng(0).normal(size=(3, 2)).astype(np.float32)
assert_close = functools.partial(np.testing.assert_allclose, atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def point_model():
    """An MLP with random weights that supports every guidance method of the standard prior."""
    spec = create_mixture_model().spec.model_copy(
        update={
            "architecture": ARCHITECTURES["mlp"](width=8, depth=1),
            "classifier": ClassifierArchitecture(width=8),
            "has_offsets": True,
            "is_flow_map": True,
            "max_w_distill": 3.0,
        }
    )
    weights = randomize_params(create_abstract_weights(spec), scale=0.2)
    return pguide_jax.Model(spec, weights._replace(prior=create_mixture_model().weights.prior))


def check_transformations(model, options, scales):
    """Compare jit(vmap(·)) with `Model.sample`, and its gradient with a finite difference."""
    sample_fn = model.build_sampler(steps=3, **options)

    @jax.jit
    @functools.partial(jax.value_and_grad, has_aux=True)
    def compute_reward(arguments, labels):
        weights, noise, scales = arguments
        x_1 = jax.vmap(lambda noise: sample_fn(weights, noise, labels, seed=5, **scales))(noise)
        return jnp.sin(x_1).sum(), x_1[0]

    # All calls pass float32 host arrays, so that they share one program.
    arguments = model.weights, np.stack([NOISE, -NOISE]), scales
    arguments = jax.tree.map(lambda x: np.asarray(x, np.float32), arguments)
    (_, x_1), gradient = compute_reward(arguments, LABELS)
    expected = model.sample(LABELS, 5, steps=3, noise=NOISE, decode=False, **options, **scales)
    assert_close(x_1, expected)

    for index, part in enumerate(arguments):
        direction = randomize_params(part, scale=1e-3)
        rewards = []
        for sign in (1, -1):
            perturbed = jax.tree.map(lambda x, dx, sign=sign: x + sign * dx, part, direction)
            perturbed_arguments = *arguments[:index], perturbed, *arguments[index + 1 :]
            rewards.append(compute_reward(perturbed_arguments, LABELS)[0][0])
        directional_derivative = sum(
            jax.tree.leaves(jax.tree.map(np.vdot, gradient[index], direction))
        )
        assert directional_derivative != 0
        np.testing.assert_allclose(
            rewards[0] - rewards[1], 2 * directional_derivative, rtol=0.03, atol=3e-6
        )


def parametrize_cases(fast_cases, slow_cases):
    cases = [*fast_cases, *(pytest.param(*case, marks=pytest.mark.slow) for case in slow_cases)]
    return pytest.mark.parametrize(("options", "scales"), cases, ids=str)


@parametrize_cases(
    [({"solver": "flow_map"}, {"w": 1.25, "w_distill": 2.0})],
    [
        ({"solver": "heun", "cfg_interval": (0.3, 0.7), "cfg_zero_star": True}, {"w_cfg": 2.0}),
        ({"sde_noise": 1}, {"w_classifier": 2.0}),
    ],
)
def test_transformations_with_the_standard_prior(point_model, options, scales):
    check_transformations(point_model, options, scales)


@parametrize_cases([], [({"solver": "ab2", "distribution_level": True}, {"w": 1.25, "w_cfg": 2.0})])
def test_transformations_with_a_learned_prior(options, scales):
    check_transformations(create_mixture_model(learned_prior=True), options, scales)


def test_the_sampler_equals_sample_for_images(model):
    noise = np.random.default_rng(0).normal(size=(3, 8, 8, 1))
    actual = model.build_sampler()(model.weights, noise, ["dark", 1, "null"], seed=2, w=1.2)
    assert actual.dtype == np.float32
    assert_close(actual, model.sample([0, 1, 3], 2, noise=noise, w=1.2, decode=False))


def test_vmap_over_examples_equals_a_scale_for_each_example():
    model = create_mixture_model(learned_prior=True)
    sample_fn, w = model.build_sampler(steps=2), np.array([1.0, 1.2, 1.4])
    batched = sample_fn(model.weights, NOISE, LABELS, w=w)
    mapped = jax.vmap(lambda noise, label, w: sample_fn(model.weights, noise, label, w=w))
    assert_close(mapped(NOISE, LABELS, w), batched)
    assert_close(sample_fn(model.weights, NOISE, LABELS, w=1.4)[2], batched[2])
    assert np.isnan(mapped(NOISE, np.array([-1, 2, 3]), w)[:, 0]).tolist() == [True, False, True]


def test_velocity_and_prior_accept_traced_labels(point_model):
    def compute_velocity_and_prior(labels, w):
        velocity = point_model.velocity(NOISE, np.full(3, 0.5), labels, w_distill=w)
        return velocity, *point_model.prior(labels)

    compiled = jax.jit(compute_velocity_and_prior)
    assert_close(compiled(LABELS, 2.0), compute_velocity_and_prior(LABELS, 2.0))
    is_nan = np.isnan(compiled(np.array([2, 3, -1]), 2.0))
    assert (is_nan == np.array([False, True, True])[:, None]).all()


def test_wrap_field_receives_the_indices_of_padded_chunks():
    targets = np.arange(10, dtype=np.float32).reshape(5, 2)

    def use_target_velocity(field, context):
        return lambda x, t: jnp.asarray(targets)[context.indices]

    options = {
        "noise": np.zeros((5, 2)),
        "steps": 1,
        "batch_size": 2,
        "wrap_field": use_target_velocity,
    }
    assert_close(create_mixture_model().sample([0] * 5, **options), targets)


@pytest.mark.parametrize(
    ("options", "arguments", "pattern"),
    [
        ({"stepz": 2}, {}, "stepz"),
        ({"trajectory": True}, {}, "trajectory"),
        ({"decode": True}, {}, "decode"),
        ({"cfg_interval": (0, 0.5)}, {}, "cfg_interval.*w_cfg"),
        ({}, {"steps": 2}, "steps.*build_sampler"),
        ({}, {"w": np.ones(3)}, "w=.*standard prior"),
        ({}, {"w_cfg": np.ones(2)}, "w_cfg.*shape"),
        ({}, {"noise": NOISE[:2]}, "noise"),
        ({}, {"labels": [0, 1, 3]}, "Label 3"),
        ({}, {"weights": {}}, "weights"),
    ],
)
def test_invalid_arguments_are_rejected(options, arguments, pattern):
    model = create_mixture_model()
    with pytest.raises(PGuideError, match=pattern):
        model.build_sampler(**options)(
            **{"weights": model.weights, "noise": NOISE, "labels": LABELS} | arguments
        )


def test_float8_is_rejected(model):
    with pytest.raises(PGuideError, match="precision"):
        replace_spec(model, precision="float8").build_sampler()
