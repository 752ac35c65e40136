"""Inversion: integrating a model's field backwards, from images to their noise."""

from typing import Any

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float

from pguide_jax.config.sampling import SolverSettings
from pguide_jax.errors import PGuideError
from pguide_jax.sampling import inputs, sampler
from pguide_jax.sampling.chunks import ChunkRunner
from pguide_jax.sampling.labels import Labels
from pguide_jax.sampling.options import SamplingOptions
from pguide_jax.sampling.sampler import Chunk, SamplerInputs, SamplerOutput, StaticSamplerConfig
from pguide_jax.storage.export import Weights
from pguide_jax.storage.model_spec import ModelSpec


def invert_images(
    runner: ChunkRunner, images: ArrayLike, labels: Labels, clip: float, arguments: dict[str, Any]
) -> Float[np.ndarray, "n *shape"]:
    """Implement `Model.invert`, which describes the arguments, for the model of `runner`."""
    spec = runner.spec
    if not clip > 0:
        raise PGuideError(f"clip is {clip}. Pass a bound above 0, such as 2.")
    options = resolve_reverse_options(spec, arguments)
    images, condition = inputs.validate_examples(images, labels, spec)
    null_label = len(spec.class_names)
    if spec.prior_kind != "standard" and condition.labels.max() == null_label:
        raise PGuideError(
            f"labels includes {null_label}. With a learned prior, an image's noise is relative "
            "to its own Gaussian, so pass its class or vector, not the null label."
        )
    states = inputs.convert_to_states(images, runner.vae)
    chunk = Chunk.from_condition(condition, states=states)
    outputs = runner.run_program(_invert_chunk, chunk, options)
    return np.concatenate([output.final for output in outputs]).clip(-clip, clip)


def resolve_reverse_options(spec: ModelSpec, arguments: dict[str, Any]) -> SamplingOptions:
    """Return the validated `arguments` of an integration from t = 1 to t = 0."""
    sde_noise = arguments.get("sde_noise") or 0  # overrides a stored default
    options = SamplingOptions.resolve_arguments(spec, arguments | {"sde_noise": sde_noise})
    if options.solver == "flow_map":  # It steps only toward the data, so follow the velocity.
        solver = spec.velocity_solver or SolverSettings()
        steps = max(options.steps, solver.steps)
        options = options.model_copy(update=dict(solver) | {"steps": steps})
    if options.sde_noise or options.trajectory:
        raise PGuideError(
            f"Integrating backwards supports neither sde_noise (got {options.sde_noise:g}) nor "
            f"trajectory (got {options.trajectory}). Remove them."
        )
    return options.reverse_time()


@sampler.compile_program
def _invert_chunk(
    config: StaticSamplerConfig, weights: Weights, inputs: SamplerInputs, chunk: Chunk
) -> SamplerOutput:
    """Integrate `chunk.states` back to t = 0, and return the ε of that start."""
    assert chunk.states is not None
    field = sampler.create_field(config, weights, inputs, chunk)
    z, _ = sampler.run_solver(inputs.solver, field, chunk.states, inputs.times[::-1])
    mean, std = sampler.steer_prior(
        weights, chunk.labels, chunk.vectors, inputs.scales.w, config.steering, config.min_std
    )
    return SamplerOutput((z / inputs.start_scale - mean) / std, sampler.is_finite(z))
