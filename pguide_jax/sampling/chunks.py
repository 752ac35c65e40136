"""Host-side execution of the compiled sampler in chunks, and decoding of its output."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import PyTree

from pguide_jax.errors import PGuideError
from pguide_jax.models.networks import prepare_kernels
from pguide_jax.runtime.batching import map_chunks
from pguide_jax.runtime.memory import wrap_memory_errors
from pguide_jax.sampling.autoencoder import Autoencoder
from pguide_jax.sampling.calibration import calibrate_float8
from pguide_jax.sampling.guidance import Networks
from pguide_jax.sampling.inputs import check_guidance_limits
from pguide_jax.sampling.options import SamplingOptions
from pguide_jax.sampling.sampler import Chunk, SamplerOutput, sample_chunk
from pguide_jax.sampling.samples import Samples
from pguide_jax.storage.export import Weights
from pguide_jax.storage.model_spec import ModelSpec

_MEMORY_HINT = "Lower --batch_size (sample.batch_size in a config). It does not change the images."
_TRAJECTORY_VALUES_PER_DEVICE = 2**26


class FlowDivergedError(PGuideError):
    """Sampling produced NaN or infinity."""


@dataclasses.dataclass(frozen=True)
class ChunkRunner:
    """Runs a model's compiled programs on any number of examples.

    Attributes:
        spec: The model's spec.
        networks: Its modules.
        weights: Its weights, on the devices.
        vae: The VAE of a latent model.
        kernel_cache: The prepared kernels of `weights`, by whether they are the fast ones.
    """

    spec: ModelSpec
    networks: Networks
    weights: Weights
    vae: Autoencoder | None
    kernel_cache: dict[bool, PyTree]

    def generate_samples(
        self, examples: Chunk, options: SamplingOptions, count_passes: bool = False
    ) -> Iterator[Samples]:
        """Like `run_program` with the sampler, but decode its output as `options` request."""
        outputs = self.run_program(sample_chunk, examples, options, count_passes)
        vae = self.vae if options.decode else None
        if vae:
            vae.load_component("decoder")
        return (chunk for output in outputs for chunk in _decode_output(output, options, vae))

    def run_program(
        self,
        program: Callable[..., SamplerOutput],
        examples: Chunk,
        options: SamplingOptions,
        count_passes: bool = False,
    ) -> Iterator[SamplerOutput]:
        """Return an iterator over the output of `program`, on the host, for each chunk.

        Args:
            program: A result of `compile_program`.
            examples: All examples, as host arrays.
            options: The validated options.
            count_passes: Whether the program counts its network passes.

        Raises:
            FlowDivergedError: During iteration, if a result is not finite.
        """
        spec = self.spec
        check_guidance_limits(options, np.asarray(examples.labels), self.weights.prior, spec)
        batch_size = options.get_device_batch_size(spec)
        if options.trajectory:
            value_count = len(options.times) * math.prod(spec.shape)
            batch_size = min(batch_size, max(_TRAJECTORY_VALUES_PER_DEVICE // value_count, 1))
        config = options.create_static_config(spec, self.networks, count_passes)
        inputs = options.create_sampler_inputs(spec, self._get_kernels(config.fast_kernels))
        bound_program = functools.partial(program, config, self.weights, inputs)
        return _check_outputs(map_chunks(bound_program, examples, batch_size), options)

    def _get_kernels(self, use_fast: bool) -> PyTree:
        if use_fast not in self.kernel_cache:
            network = self.networks.velocity
            kernels = prepare_kernels(network, self.weights.params, self.spec.shape, use_fast)
            if self.spec.precision == "float8":
                kernels |= calibrate_float8(network, self.weights)
            self.kernel_cache[use_fast] = kernels
        return self.kernel_cache[use_fast]


def _check_outputs(
    outputs: Iterator[SamplerOutput], options: SamplingOptions
) -> Iterator[SamplerOutput]:
    with wrap_memory_errors("Sampling", _MEMORY_HINT):
        for output in outputs:
            if not output.finite.all():
                settings = ", ".join(
                    f"{name}={getattr(options, name):g}"
                    for name in (*options.active_scale_names, "steps")
                )
                raise FlowDivergedError(
                    f"Sampling produced NaN or infinity ({settings}). "
                    "Use guidance scales nearer to 1, or increase steps."
                )
            yield output


def _decode_output(
    output: SamplerOutput, options: SamplingOptions, vae: Autoencoder | None
) -> Iterator[Samples]:
    """Yield `output` as `Samples`, decoded in smaller chunks if `vae` is not None."""
    passes, classifier_passes = (0, 0) if output.passes is None else output.passes[0].tolist()
    if output.frames is None:
        for images in vae.decode_chunks(output.final) if vae else [output.final]:
            yield Samples(images, passes, classifier_passes)
        return
    times = options.times[list(options.frame_indices)]
    if vae is None:
        yield Samples(output.frames[:, -1], passes, classifier_passes, output.frames, times)
        return
    for latents in output.frames:
        trajectory = np.concatenate(list(vae.decode_chunks(latents)))[None]
        yield Samples(trajectory[:, -1], passes, classifier_passes, trajectory, times)
