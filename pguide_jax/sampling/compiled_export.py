"""The complete sampler as one serialized program, which needs only JAX to run."""

import contextlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree, Shaped, UInt32

from pguide_jax.config.methods import list_basic_methods
from pguide_jax.config.sampling import SCALES
from pguide_jax.errors import PGuideError
from pguide_jax.runtime.sharding import copy_to_host
from pguide_jax.sampling.autoencoder import Autoencoder, decode_latents
from pguide_jax.sampling.conditions import create_condition
from pguide_jax.sampling.guidance import build_networks
from pguide_jax.sampling.inputs import get_max_label
from pguide_jax.sampling.options import SamplingOptions
from pguide_jax.sampling.sampler import Chunk, sample_batch
from pguide_jax.storage.export import CompiledSampler, Weights
from pguide_jax.storage.model_spec import ModelSpec

MAX_BYTES = 2 * 10**9  # The format, a FlatBuffer, is limited to 2 GiB.


def select_variable_scale(spec: ModelSpec) -> str:
    """Return the name of the scale that the compiled sampler takes as an argument, or "unused".

    It is a scale that the model's defaults use, or else that of its best-ranked guidance method.
    """
    names = [name for name in reversed(SCALES) if getattr(spec.sampling, name) != 1]
    for method in list_basic_methods(spec.capabilities, spec.sampling.solver):
        names += method.scale_names
    if spec.min_w_distill == spec.max_w_distill:  # A single trained scale cannot vary.
        names = [name for name in names if name != "w_distill"]
    return next(iter(names), "unused")


def compile_sampler(spec: ModelSpec, weights: Weights) -> CompiledSampler:
    """Serialize the sampler of a model, with its default settings, for CPU and CUDA.

    Args:
        spec: The model's spec.
        weights: Its weights, which become constants of the program.

    Returns:
        The program, which maps (labels or vectors, seed, scale) to images, and the name of that
        scale. It returns zeros for an invalid label or a non-finite sample.
    """
    if spec.precision == "float8":
        raise PGuideError("A compiled sampler cannot use precision=float8. Use precision=bfloat16.")
    scale_name = select_variable_scale(spec)
    # `auto` would depend on the machine that exports.
    dtype = jnp.dtype("float32" if spec.precision == "auto" else spec.precision)
    options = SamplingOptions.resolve_arguments(spec, {})
    # At a scale of 1, the program would omit the second pass.
    if scale_name in ("w_cfg", "w_auto") and getattr(options, scale_name) == 1:
        options = SamplingOptions.resolve_arguments(spec, {scale_name: 2})
    config = options.create_static_config(spec, build_networks(spec, dtype), count_passes=False)
    decoder = Autoencoder(spec.latents, dtype).load_component("decoder") if spec.latents else None
    arrays = weights, decoder.params if decoder else None
    if (byte_count := sum(leaf.nbytes for leaf in jax.tree.leaves(arrays))) > MAX_BYTES:
        raise PGuideError(
            f"A compiled sampler holds at most {MAX_BYTES / 1e9:.1f} GB of weights, and this model "
            f"has {byte_count / 1e9:.1f}. Export it without --compiled."
        )
    arrays = copy_to_host(arrays)
    max_label = get_max_label(spec, options.sde_noise)

    def sample(
        conditions: Shaped[Array, "n *size"], seed: UInt32[Array, ""], scale: Float[Array, ""]
    ) -> Shaped[Array, "n *shape"]:
        model_weights, decoder_params = jax.tree.map(jnp.asarray, arrays)
        overrides: dict[str, PyTree] = {scale_name: scale} if scale_name in SCALES else {}
        inputs = options.create_sampler_inputs(spec, kernels=None)
        inputs = inputs._replace(seed=seed, scales=inputs.scales._replace(**overrides))

        def sample_example(index: Array, example: Array) -> Array:
            condition = create_condition(example[None], spec)
            chunk = Chunk(index[None], condition.labels, vectors=condition.vectors)
            x, finite, *_ = sample_batch(config, model_weights, inputs, chunk)
            label = condition.labels[0]
            if decoder and spec.latents:
                x = decode_latents(
                    decoder.network, decoder_params, spec.latents.scale, x, pixels=True
                )
            # A compiled program cannot raise an exception.
            return jnp.where(finite[0] & (label >= 0) & (label <= max_label), x[0], 0)

        # Under vmap, the sampler does not depend on the batch size, which is symbolic here.
        return jax.vmap(sample_example)(jnp.arange(conditions.shape[0]), conditions)

    input_shape, input_dtype = (
        (f"n, {spec.vector_size}", "float32") if spec.vectors else ("n", "int32")
    )
    with _omit_source_paths():
        exported = jax.export.export(jax.jit(sample), platforms=("cpu", "cuda"))(
            jax.ShapeDtypeStruct(jax.export.symbolic_shape(input_shape), input_dtype),
            jax.ShapeDtypeStruct((), jnp.uint32),
            jax.ShapeDtypeStruct((), jnp.float32),
        )
    return CompiledSampler(bytes(exported.serialize()), scale_name)


@contextlib.contextmanager
def _omit_source_paths() -> Iterator[None]:
    """Omit each operation's source file from the program, because exports are shared."""
    option = "jax_traceback_in_locations_limit"
    previous_limit = jax.config.values[option]
    jax.config.update(option, 0)
    try:
        yield
    finally:
        jax.config.update(option, previous_limit)
