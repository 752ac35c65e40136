"""Modulations that are computed ahead of the sampling loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import path_aware_map
from helpers import randomize_params

from pguide_jax.config.architectures import DiTArchitecture, UNetArchitecture
from pguide_jax.flow.fields import create_cfg_field
from pguide_jax.flow.solvers import solve_heun
from pguide_jax.models import kernels
from pguide_jax.models.networks import apply_network, build_network, create_abstract_params
from pguide_jax.sampling import sampler
from pguide_jax.sampling.modulations import bind_modulations, compute_modulations


@pytest.mark.parametrize(
    "architecture",
    [
        DiTArchitecture(patch_size=2, width=16, depth=1, heads=2),
        pytest.param(
            UNetArchitecture(width=8, multipliers=(1,), blocks=1, attention_at=()),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["dit", "unet"],
)
def test_tables_replace_every_modulation_layer(architecture):
    network = build_network(architecture, 3, jnp.float32)
    params = randomize_params(create_abstract_params(architecture, 3, (4, 4, 1)), 0.3)
    nan_params = path_aware_map(
        lambda path, x: x * np.nan if "modulation" in path[-2] else x, params
    )
    x, times = np.random.default_rng(0).normal(size=(2, 4, 4, 1)), jnp.array([0, 0.3, 0.8, 1])

    def create_field(params):
        def compute_velocity(*inputs):
            return apply_network(network, params, *inputs)

        return create_cfg_field(compute_velocity, jnp.array([0, 1]), jnp.array([3, 3]), 2.0)

    @jax.jit
    def sample_both(x):
        tables = compute_modulations(create_field(params), x, times)
        fields = bind_modulations(create_field(nan_params), tables, times), create_field(params)
        return [solve_heun(field, x, times)[0] for field in fields]

    np.testing.assert_allclose(*sample_both(x), atol=1e-4, equal_nan=False)


def test_the_gpu_sampler_gives_the_same_samples_and_pass_count(model, monkeypatch):
    arguments = {"steps": 3, "w_cfg": 2.0, "decode": False}
    expected = model.run([0, 1], **arguments)
    table_counts = []

    def count_tables(field, tables, times):
        table_counts.append(len(tables))
        return bind_modulations(field, tables, times)

    monkeypatch.setattr(kernels, "_get_device_family", lambda: "ampere")
    monkeypatch.setattr(sampler, "bind_modulations", count_tables)
    sampler.sample_chunk.clear_cache()
    try:
        actual = model.run([0, 1], **arguments)
    finally:
        sampler.sample_chunk.clear_cache()
    assert table_counts == [model.spec.architecture.depth + 1]
    assert actual.passes == expected.passes == 6
    np.testing.assert_allclose(actual.images, expected.images, atol=1e-4)
