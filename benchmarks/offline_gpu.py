"""Compilation of sampling and training for a GPU that need not be present.

XLA compiles for a description of the card, without autotuning. It needs the `cuda` extra.
"""

import contextlib
import os
from typing import NamedTuple
from unittest import mock

os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"  # That check queries the driver.

import jax
import jax.numpy as jnp
from jax.experimental import topologies

from pguide_jax.models import kernels
from pguide_jax.models.networks import build_network, prepare_kernels
from pguide_jax.runtime.precision import resolve_compute_dtype
from pguide_jax.runtime.sharding import create_replicated_shapes, get_batch_sharding
from pguide_jax.sampling.calibration import calibrate_float8
from pguide_jax.sampling.guidance import Networks
from pguide_jax.sampling.options import SamplingOptions
from pguide_jax.sampling.sampler import Chunk, sample_chunk
from pguide_jax.storage.export import create_abstract_weights
from pguide_jax.storage.model_spec import ModelSpec
from pguide_jax.training.objectives.velocity import create_velocity_stage
from pguide_jax.training.step import Metrics, compile_step, create_abstract_state


class Card(NamedTuple):
    """A GPU's data sheet. Rates are per second; `flops` is for dense bfloat16 matmuls."""

    name: str
    capability: tuple[int, int]
    memory: int
    bandwidth: float
    flops: float
    l2_cache: int
    core_count: int
    clock_ghz: float
    threads_per_core: int
    shared_memory_per_core: int

    def format_target_config(self):
        """Return XLA's `GpuTargetConfigProto` as text."""
        return f"""
        platform_name: "CUDA"
        device_description_str: "NVIDIA {self.name}"
        dnn_version_info {{ major: 9 minor: 29 }}
        runtime_version {{ major: 13 }}
        gpu_device_info {{
          cuda_compute_capability {{ major: {self.capability[0]} minor: {self.capability[1]} }}
          device_memory_size: {self.memory} memory_bandwidth: {int(self.bandwidth)}
          l2_cache_size: {self.l2_cache}
          core_count: {self.core_count} fpus_per_core: 128 clock_rate_ghz: {self.clock_ghz}
          threads_per_warp: 32 threads_per_block_limit: 1024
          threads_per_core_limit: {self.threads_per_core}
          thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
          registers_per_core_limit: 65536 registers_per_block_limit: 65536
          shared_memory_per_core: {self.shared_memory_per_core} shared_memory_per_block: 49152
          shared_memory_per_block_optin: {self.shared_memory_per_core - 1024}
        }}"""


CARDS = {
    "h100": Card("H100", (9, 0), 80 << 30, 3.35e12, 989e12, 50 << 20, 132, 1.98, 2048, 228 << 10),
    "rtx4090": Card(
        "RTX 4090", (8, 9), 24 << 30, 1.008e12, 165e12, 72 << 20, 128, 2.52, 1536, 100 << 10
    ),
}


@contextlib.contextmanager
def simulate_cards(card, count=1, attention=None):
    """Make JAX and the package compile for `count` such cards.

    cuDNN's attention cannot be compiled without a card. `attention(q, k, v)` replaces it, and by
    default the plain attention does.
    """
    topology = topologies.get_topology_desc(
        "", "cuda", target_config=card.format_target_config(), topology=f"1x1x{count}"
    )
    return_values = {"devices": topology.devices, "device_count": count, "default_backend": "gpu"}
    attention = attention or jax.nn.dot_product_attention
    with (
        mock.patch.multiple(
            jax, **{k: mock.Mock(return_value=v) for k, v in return_values.items()}
        ),
        mock.patch.object(kernels, "_get_device_family", return_value="ampere"),
        mock.patch.object(jax.nn, "dot_product_attention", lambda *qkv, **_: attention(*qkv)),
    ):
        yield


def create_spec(settings, class_count):
    shape = (32, 32, 4) if settings.data.vae else settings.data.shape
    names = tuple(map(str, range(class_count)))
    return ModelSpec.from_settings(settings, names, (1,) * class_count, shape=shape)


def create_abstract_examples(count, shape=(), dtype=jnp.int32):
    return jax.ShapeDtypeStruct((count, *shape), dtype, sharding=get_batch_sharding())


def create_abstract_batch(spec, settings):
    size = settings.train.batch_size
    batch = {"label": create_abstract_examples(size)}
    if settings.data.vae:
        return batch | {"latents": create_abstract_examples(size, (2, 2, *spec.shape), jnp.float16)}
    return batch | {"image": create_abstract_examples(size, spec.shape, jnp.uint8)}


def compile_training(spec, settings):
    """Return the compiled training step and its abstract state."""
    stage = create_velocity_stage([], None, spec, settings)
    state, metrics = create_abstract_state(stage), create_replicated_shapes(Metrics.empty())
    lowered = compile_step(stage).lower(state, metrics, create_abstract_batch(spec, settings))
    return lowered.compile(), state


def compile_sampling(spec, **arguments):
    """Return the compiled sampler for one chunk, and the abstract arrays that a `Model` holds."""
    network = build_network(
        spec.architecture, len(spec.class_names), resolve_compute_dtype(spec.precision)
    )
    weights, options = (
        create_abstract_weights(spec),
        SamplingOptions.resolve_arguments(spec, arguments),
    )
    prepared = prepare_kernels.eval_shape(network, weights.params, spec.shape, True)
    if spec.precision == "float8":
        prepared |= calibrate_float8.eval_shape(network, weights)
    inputs = options.create_sampler_inputs(spec, create_replicated_shapes(prepared))
    indices = create_abstract_examples(options.batch_size * jax.device_count())
    static_config = options.create_static_config(spec, Networks(network), count_passes=False)
    lowered = sample_chunk.lower(static_config, weights, inputs, Chunk(indices, indices, None))
    return lowered.compile(), (weights, prepared)
