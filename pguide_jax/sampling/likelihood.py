"""The log-likelihood of data under a model's ODE, and its conversion to bits per dimension."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from pguide_jax.config.editing import LIKELIHOOD_DEFAULTS, MAX_EXACT_DIMENSIONS, LikelihoodSettings
from pguide_jax.data.transforms import to_model_space
from pguide_jax.errors import PGuideError
from pguide_jax.flow.likelihood import integrate_divergence
from pguide_jax.io.console import create_progress_bar
from pguide_jax.runtime.precision import resolve_compute_dtype
from pguide_jax.sampling import inputs, sampler
from pguide_jax.sampling.chunks import ChunkRunner
from pguide_jax.sampling.guidance import build_networks
from pguide_jax.sampling.inversion import resolve_reverse_options
from pguide_jax.sampling.labels import Labels
from pguide_jax.sampling.sampler import Chunk, SamplerInputs, SamplerOutput, StaticSamplerConfig
from pguide_jax.storage.export import Weights
from pguide_jax.storage.model_spec import ModelSpec

_PIXEL_VALUES_PER_UNIT = 127.5  # of model space


def compute_log_likelihood(
    runner: ChunkRunner,
    x_1: ArrayLike,
    labels: Labels,
    probes: int | None,
    arguments: dict[str, Any],
) -> Float[np.ndarray, " n"]:
    """Implement `Model.compute_log_likelihood`, which describes the arguments."""
    runner = _configure_runner(runner)
    spec, size = runner.spec, math.prod(runner.spec.shape)
    default_probes = size if size <= MAX_EXACT_DIMENSIONS else 1
    probe_count = (
        LikelihoodSettings.parse_values({"probes": probes}, "argument").probes or default_probes
    )
    options = resolve_reverse_options(spec, arguments)
    x_1, condition = inputs.validate_examples(x_1, labels, spec, "x_1")
    if spec.vectors and spec.prior_kind != "standard" and condition.labels.any():
        raise PGuideError(
            "The null label's likelihood is an integral over the priors of all vectors. Pass "
            "conditions, or use a model with the standard prior."
        )
    if x_1.dtype == np.uint8 and spec.generates_pixels:
        offsets = np.random.default_rng(options.seed).random(x_1.shape, np.float32) - 0.5
        x_1 = to_model_space(x_1 + offsets)
    chunk = Chunk.from_condition(condition, states=inputs.convert_to_states(x_1, runner.vae))
    program = functools.partial(_compute_chunk_log_likelihood, probe_count=np.int32(probe_count))
    results = []
    with create_progress_bar("likelihood", len(x_1), "image", delay=2) as bar:
        for output in runner.run_program(program, chunk, options):
            results.append(output.final)
            bar.update(len(output.final))
    return np.concatenate(results)


def check_bits_per_dimension(spec: ModelSpec, images: ArrayLike) -> None:
    """Reject a model or `images` for which bits per dimension are undefined."""
    if not spec.generates_pixels:
        raise PGuideError(
            "Bits per dimension need a model of pixels, but this model's density is over "
            f"{'latents' if spec.latents else 'points'}. Call compute_log_likelihood."
        )
    if (dtype := np.asarray(images).dtype) != np.uint8:
        raise PGuideError(f"images has dtype {dtype}. Bits per dimension need uint8 pixels.")


def convert_to_bits_per_dimension(
    log_likelihoods: Float[np.ndarray, " n"], shape: tuple[int, ...]
) -> Float[np.ndarray, " n"]:
    """Return the code length of each pixel value, from dequantized images' `log_likelihoods`."""
    return math.log2(_PIXEL_VALUES_PER_UNIT) - log_likelihoods / (math.prod(shape) * math.log(2))


def _configure_runner(runner: ChunkRunner) -> ChunkRunner:
    """Replace the sampling defaults, and use float32: bfloat16 cannot resolve a pixel's bin."""
    spec = runner.spec
    if resolve_compute_dtype(spec.precision) != jnp.float32:
        networks = build_networks(spec, jnp.float32)
        runner = dataclasses.replace(runner, networks=networks, kernel_cache={})
    inherited = spec.sampling.model_dump(include={"batch_size", "classifier_base"})
    defaults = LIKELIHOOD_DEFAULTS.model_copy(update=inherited | {"w_distill": spec.min_w_distill})
    spec = spec.model_copy(update={"sampling": defaults, "precision": "float32"})
    return dataclasses.replace(runner, spec=spec)


@sampler.compile_program
def _compute_chunk_log_likelihood(
    config: StaticSamplerConfig,
    weights: Weights,
    inputs: SamplerInputs,
    chunk: Chunk,
    probe_count: Int[Array, ""],
) -> SamplerOutput:
    """Compute log p₁(x₁) = log p₀(z) − ∫₀¹ div v dt for `chunk.states`."""
    assert chunk.states is not None
    z, backward_integral = integrate_divergence(
        lambda field, x: sampler.run_solver(inputs.solver, field, x, inputs.times[::-1])[0],
        sampler.create_field(config, weights, inputs, chunk),
        chunk.states,
        sampler.create_keys(inputs, chunk)[-1],
        probe_count,
    )
    z /= inputs.start_scale
    start = sampler.steer_prior(
        weights, chunk.labels, chunk.vectors, inputs.scales.w, config.steering, config.min_std
    )
    # The null label starts from the mixture of the classes' priors.
    null_label = len(inputs.class_frequencies)
    class_log_densities = jax.lax.map(
        lambda label: weights.prior.select_entries(label).compute_log_density(z),
        jnp.arange(null_label),
    )
    mixture = jax.nn.logsumexp(class_log_densities.T + jnp.log(inputs.class_frequencies), axis=1)
    log_prior = jnp.where(chunk.labels == null_label, mixture, start.compute_log_density(z))
    log_likelihoods = log_prior + backward_integral - z[0].size * jnp.log(inputs.start_scale)
    return SamplerOutput(log_likelihoods, sampler.is_finite(log_likelihoods))
