"""This package's worker for `speed.py`. It calls the functions that the commands call."""

import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from protocol import CLASS_COUNT, MATMUL_SHAPES, serve_requests

import pguide_jax
from pguide_jax.config.training import Settings
from pguide_jax.data.registry import open_dataset
from pguide_jax.data.sources.latents import LatentManifest, LatentSource, LatentSplit
from pguide_jax.evaluation.cost import count_flops
from pguide_jax.evaluation.features import create_network_extractor
from pguide_jax.models.networks import apply_network
from pguide_jax.pretrained.dinov2 import DinoV2
from pguide_jax.pretrained.feature_networks import PretrainedNetwork
from pguide_jax.pretrained.inception import Inception
from pguide_jax.pretrained.vae import Decoder
from pguide_jax.pretrained.vae_loading import STABLE_DIFFUSION, VaeComponent
from pguide_jax.runtime.precision import resolve_compute_dtype
from pguide_jax.runtime.process import prepare_process
from pguide_jax.sampling.autoencoder import Autoencoder
from pguide_jax.storage.export import create_abstract_weights
from pguide_jax.storage.model_spec import ModelSpec
from pguide_jax.training.objectives.velocity import create_velocity_stage
from pguide_jax.training.step import Metrics, compile_init, compile_step

RNG = np.random.default_rng(0)
CLASS_NAMES = tuple(map(str, range(CLASS_COUNT)))
CONFIGS = {
    "dit": ("imagenet_dit", (32, 32, 4)),
    "unet": ("cifar10", (32, 32, 3)),
    "quickstart": ("quickstart", (28, 28, 1)),
    "cifar10_small": ("cifar10_small", (32, 32, 3)),
}
FLOW_MAP_STEPS = 2
EXAMPLE_COUNT = 4096
FLOAT8_CAPABILITIES = ("8.9", "9.0", "10.0", "12.0")


def randomize_params(shapes):
    return jax.tree.map(lambda x: 0.02 * RNG.standard_normal(x.shape, np.float32), shapes)


def create_random_model(network, dtype, batch_size):
    name, shape = CONFIGS[network]
    config = pguide_jax.load_config(name)
    config.precision, config.train.batch_size = dtype, batch_size
    settings = Settings.parse_values(config.to_dict(), name)
    spec = ModelSpec.from_settings(settings, CLASS_NAMES, (1,) * CLASS_COUNT, shape=shape)
    model = pguide_jax.Model(spec, randomize_params(create_abstract_weights(spec)))
    inputs = jnp.zeros((1, *shape)), jnp.zeros(1), jnp.zeros(1, int)
    return (
        model,
        settings,
        {"flops": count_network_flops(model.network, model.weights.params, *inputs)},
    )


def create_random_params(network, inputs):
    return randomize_params(jax.eval_shape(network.init, jax.random.key(0), inputs)["params"])


def count_network_flops(network, params, *inputs):
    return count_flops(lambda params: apply_network(network, params, *inputs), params)


def create_random_source(network, directory):
    """Return a source of random images for the U-Net, or of random latents for the DiT."""
    images, labels = (
        RNG.integers(0, 256, (EXAMPLE_COUNT, 32, 32, 3), np.uint8),
        np.arange(EXAMPLE_COUNT),
    )
    np.savez(directory / "images.npz", x_train=images, y_train=labels % CLASS_COUNT)
    source = open_dataset(str(directory / "images.npz"), 32, 3).train
    if network == "unet":
        return source
    split = LatentSplit.from_source(source, STABLE_DIFFUSION, 256)
    manifest = LatentManifest(
        space=STABLE_DIFFUSION,
        image_size=256,
        class_names=CLASS_NAMES,
        train=split,
        held_out=None,
    )
    cache = LatentSource(directory, manifest, "train")
    for shard, count in cache.find_missing_shards().items():
        latents = RNG.random((count, 2, 2, 32, 32, 4), np.float32)
        cache.write_shard(shard, latents, {"label": labels[:count] % CLASS_COUNT})
    return cache


def prepare_matmul(dtype):
    device = jax.devices()[0]
    rows, depth, columns = MATMUL_SHAPES[device.platform != "cpu"]
    a, b = (jnp.asarray(RNG.normal(size=s), dtype) for s in ((rows, depth), (depth, columns)))
    result_dtype = jnp.float32 if device.platform == "cpu" else None
    multiply = jax.jit(lambda a, b: jnp.dot(a, b, preferred_element_type=result_dtype))
    flop_count = 2 * rows * depth * columns

    def run_steps(steps):
        for _ in range(steps):
            c = multiply(a, b)
        c.block_until_ready()
        return steps * flop_count, {}

    return {
        "flops": flop_count,
        "description": f"{device.device_kind}; JAX {jax.__version__}",
        "dtype": str(resolve_compute_dtype("auto")),
        "is_gpu": device.platform != "cpu",
        "has_float8": getattr(device, "compute_capability", "") in FLOAT8_CAPABILITIES,
        "gpu_memory": (device.memory_stats() or {}).get("bytes_limit", 0),
    }, run_steps


def prepare_sampling(network, batch_size, dtype, cfg=False, precision=None):
    model, _, metadata = create_random_model(network, dtype, batch_size)
    if precision:
        model = pguide_jax.Model(
            model.spec.model_copy(update={"precision": precision}), model.weights
        )
    options = {"w": 1.0, "w_cfg": 2.0} if cfg else {"w": 1.2}

    def run_steps(steps):
        labels = np.arange(batch_size) % CLASS_COUNT
        model.sample(labels, steps=steps, solver="euler", batch_size=batch_size, **options)
        return batch_size, {"passes": steps * (2 if cfg else 1)}

    return metadata, run_steps


def prepare_flow_map(network, batch_size, dtype, cfg=False):
    """Sample a flow map in two passes. The step count is that of the CFG that it replaces."""
    if cfg:
        return prepare_sampling(network, batch_size, dtype, cfg)
    teacher, _, metadata = create_random_model(network, dtype, batch_size)
    spec = teacher.spec.model_copy(update={"is_flow_map": True, "max_w_distill": 4})
    model = pguide_jax.Model(spec, randomize_params(create_abstract_weights(spec)))

    def run_steps(steps):
        # A round has as many passes as one of CFG, so that both are timed over similar periods.
        labels = np.arange(batch_size * 2 * steps // FLOW_MAP_STEPS) % CLASS_COUNT
        model.sample(
            labels, steps=FLOW_MAP_STEPS, solver="flow_map", w_distill=2, batch_size=batch_size
        )
        return len(labels), {"passes": FLOW_MAP_STEPS}

    return metadata, run_steps


def prepare_training(network, batch_size, dtype):
    model, settings, metadata = create_random_model(network, dtype, batch_size)
    scratch = tempfile.TemporaryDirectory()
    source = create_random_source(network, Path(scratch.name))
    stage = create_velocity_stage(source, None, model.spec, settings)
    state = compile_init(stage)(model.weights.prior, model.weights.params)
    update, batches, metrics = compile_step(stage), stage.iterate_batches(0), Metrics.empty()

    def run_steps(steps, scratch=scratch):
        nonlocal state, metrics
        start, input_wait = time.perf_counter(), 0
        for _ in range(steps):
            request_time = time.perf_counter()
            batch = next(batches)
            input_wait += time.perf_counter() - request_time
            state, metrics = update(state, metrics, batch)
        assert np.isfinite(metrics.compute()["loss"])
        return steps * batch_size, {
            "passes": 3,
            "input_wait": input_wait / (time.perf_counter() - start),
        }

    return metadata | {"warm_up_steps": 2}, run_steps


def prepare_repeated_calls(function, inputs, flop_count):
    def run_steps(steps):
        for _ in range(steps):
            function(inputs)
        return steps * len(inputs), {"passes": 1}

    return {"flops": flop_count, "warm_up_steps": 1}, run_steps


def prepare_decoding(network, batch_size, dtype):
    latents = RNG.standard_normal((batch_size, 32, 32, 4), np.float32)
    decoder = Decoder((128, 256, 512, 512), 2, 32, dtype=jnp.dtype(dtype))
    component = VaeComponent(decoder, jax.device_put(create_random_params(decoder, latents)))
    vae = Autoencoder(STABLE_DIFFUSION)
    vae.load_component = lambda _: component
    return prepare_repeated_calls(
        lambda z: list(vae.decode_chunks(z)), latents, count_network_flops(*component, latents[:1])
    )


def prepare_features(network, batch_size, dtype):
    images = RNG.integers(0, 256, (batch_size, 224, 224, 3), np.uint8)
    module = Inception()
    if network == "dinov2":
        module = DinoV2(384, 12, 6, 1536, False, patch_size=14, trained_patches=16, epsilon=1e-6)
    params = create_random_params(module, images)
    extractor = create_network_extractor(
        network, PretrainedNetwork(module, params, ""), is_large=True
    )
    return prepare_repeated_calls(
        extractor.extract, images, count_network_flops(module, params, images[:1])
    )


if __name__ == "__main__":
    prepare_process()
    workloads = {
        "matmul": prepare_matmul,
        "sample": prepare_sampling,
        "flow_map": prepare_flow_map,
        "train": prepare_training,
        "decode": prepare_decoding,
        "features": prepare_features,
    }
    serve_requests(
        workloads, lambda: (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    )
