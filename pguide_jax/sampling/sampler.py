"""The compiled sampler: a start distribution, a field and a solver."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree, Shaped, UInt32

from pguide_jax.config.sampling import Steering
from pguide_jax.data.transforms import to_pixels
from pguide_jax.errors import PGuideError
from pguide_jax.flow.fields import Field, State, Time, Velocity, create_inpainting_field
from pguide_jax.flow.gaussian import Gaussian, mix_densities, shift_start, steer_gaussian
from pguide_jax.flow.path import interpolate_path
from pguide_jax.flow.solvers import Solution, Solver, create_euler_maruyama_solver
from pguide_jax.models.conditioning import Condition, ConditionLike
from pguide_jax.models.kernels import use_fast_kernels, uses_gpu_kernels
from pguide_jax.models.vector_prior import VectorPrior, VectorsLike, evaluate_prior, project_vectors
from pguide_jax.runtime.process import outer_jit
from pguide_jax.sampling.guidance import GuidanceConfig, GuidanceScales, GuidedFlow
from pguide_jax.sampling.modulations import MAX_TABLE_ROWS, bind_modulations, compute_modulations
from pguide_jax.storage.export import Weights


class FieldContext(NamedTuple):
    """The second argument of a user's `wrap_field`.

    Attributes:
        velocity: One network pass, as a function of (x, one time for each example, labels).
        labels: The labels of the examples, (n,), or a pytree of them and the vectors.
        null: The null label for each example, in the same form.
        indices: The position of each example in the call's `labels`, (n,). A call is split into
            chunks, and the last chunk is padded by repeating its last example.
    """

    velocity: Velocity
    labels: ConditionLike
    null: ConditionLike
    indices: Int[Array, " n"]


FieldWrapper = Callable[[Field, FieldContext], Field]


@dataclasses.dataclass(frozen=True)
class StaticSamplerConfig:
    """The compile-time options of the sampler. Equal configs share one program."""

    guidance: GuidanceConfig
    min_std: float
    steering: Steering
    is_stochastic: bool
    decode: bool
    has_user_functions: bool  # a custom solver or `wrap_field`
    frame_indices: tuple[int, ...] = ()  # the indices into `times` of the states to return
    count_passes: bool = False
    uses_mean_velocity: bool = False  # The solver calls the field as (x, t, r).
    remat: bool = False  # A gradient recomputes the field, so it stores one state for each step.

    @property
    def fast_kernels(self) -> bool:
        """Whether to use the fast kernels, which have no JVP that a user's function could take."""
        return not self.has_user_functions


class SamplerInputs(NamedTuple):
    """The options that can change without recompilation. Functions are `Partial`s."""

    seed: UInt32[ArrayLike, ""]
    scales: GuidanceScales
    sde_noise: Float[ArrayLike, ""]
    times: Float[Array | np.ndarray, " steps+1"]
    start_time: Float[ArrayLike, ""]  # the time to which `Chunk.states` are noised
    start_scale: Float[ArrayLike, ""]  # from `compute_start_scale`
    class_frequencies: Float[Array | np.ndarray, " classes"]
    solver: Solver
    wrap_field: FieldWrapper | None
    kernels: PyTree  # from `prepare_kernels`


class Chunk(NamedTuple):
    """The examples of one program call.

    Attributes:
        indices: Their positions in the complete request, which select their random keys.
        labels: Class indices.
        noise: ε, instead of the seed's noise.
        states: The data x₁ to edit or to invert.
        masks: False for the elements of `states` that are kept.
        vectors: The standardized vectors of a model that is conditioned on them.
    """

    indices: Int[Array | np.ndarray, " n"]
    labels: Int[Array | np.ndarray, " n"]
    noise: Float[Any, "n *shape"] = None
    states: Float[Any, "n *shape"] = None
    masks: Bool[Any, "n *shape"] = None
    vectors: Float[Any, "n size"] = None

    @classmethod
    def from_condition(cls, condition: Condition, **arrays: PyTree) -> Self:
        """Return the examples 0 to n − 1, with `condition` and the other fields in `arrays`."""
        indices = np.arange(len(condition.labels), dtype=np.int32)
        return cls(indices, condition.labels, vectors=condition.vectors, **arrays)


class SamplerOutput(NamedTuple):
    """The result of the compiled sampler. The first axis of each array indexes the examples."""

    final: Shaped[Any, "n *shape"]
    finite: Bool[Array, " n"]
    frames: Shaped[Any, "n frames *shape"] | None = None
    passes: Float[Array, "n 2"] | None = None  # of the velocity network, and of the classifier


def compile_program(function: Callable[..., SamplerOutput]) -> Callable[..., SamplerOutput]:
    """Compile `function`(config, weights, inputs, chunk, ...) with the kernels of its config."""

    @functools.wraps(function)
    def run_function(config: StaticSamplerConfig, *args: PyTree, **kwargs: PyTree) -> SamplerOutput:
        with use_fast_kernels(config.fast_kernels):
            return function(config, *args, **kwargs)

    return outer_jit(run_function, static_argnums=0)


def sample_batch(
    config: StaticSamplerConfig, weights: Weights, inputs: SamplerInputs, chunk: Chunk
) -> SamplerOutput:
    """Integrate one chunk up to t = 1. `sample_chunk` is the compiled form.

    Args:
        config: The compile-time options.
        weights: The model's weights.
        inputs: The run-time options.
        chunk: The n examples.

    Returns:
        The final states, (n, *shape), as uint8 pixels if `config.decode`, with the frames and
        pass counts that `config` requests.
    """
    labels, shape = chunk.labels, weights.prior.mean.shape[1:]
    noise_keys, class_keys, path_keys = create_keys(inputs, chunk)

    def sample_normal(keys: PRNGKeyArray) -> State:
        return jax.vmap(lambda key: jax.random.normal(key, shape, weights.prior.mean.dtype))(keys)

    def sample_path_noise(step: Array) -> State:
        return sample_normal(jax.vmap(jax.random.fold_in, (0, None))(path_keys, step))

    start = _create_start(config, weights, inputs, chunk, class_keys)
    z = start.transform_noise(sample_normal(noise_keys) if chunk.noise is None else chunk.noise)
    z *= inputs.start_scale
    if chunk.states is not None:
        z = interpolate_path(z, chunk.states, jnp.full(len(z), inputs.start_time))
    solver = inputs.solver
    if config.is_stochastic:
        # The score is that of the paths that the network was trained on, which are unsteered.
        source = evaluate_prior(weights.prior, labels, chunk.vectors, config.min_std)
        solver = create_euler_maruyama_solver(source, inputs.sde_noise, sample_path_noise)
    # Counting at run time accounts for skipped passes, and for those of a user's functions.
    counter = jax.new_ref(jnp.zeros(2, jnp.float32)) if config.count_passes else None

    def integrate_field(counter: PyTree) -> Solution:
        field = create_field(config, weights, inputs, chunk, counter)
        if _precomputes_modulations(config, row_count=len(inputs.times) * len(z)):
            uncounted_field = create_field(config, weights, inputs, chunk)
            times = jnp.asarray(inputs.times)
            field = bind_modulations(field, compute_modulations(uncounted_field, z, times), times)
        return run_solver(solver, field, z, inputs.times)

    try:
        x, states = integrate_field(counter)
    except Exception:
        # JAX cannot update the counter where a user's function calls the field under vmap, and has
        # no exception type for that. Any other error is raised again by the second trace.
        if counter is None or not config.has_user_functions:
            raise
        counter[...] = jnp.full(2, jnp.nan)
        x, states = integrate_field(None)

    if chunk.masks is not None:
        x = jnp.where(chunk.masks, x, chunk.states)
    convert = to_pixels if config.decode else jnp.asarray
    frames = None
    if config.frame_indices:
        frames = convert(
            jnp.concatenate([z[None], states])[np.array(config.frame_indices)].swapaxes(0, 1)
        )
    passes = None if counter is None else jnp.tile(counter[...], (len(labels), 1))
    return SamplerOutput(convert(x), is_finite(x), frames, passes)


sample_chunk = compile_program(sample_batch)


def _precomputes_modulations(config: StaticSamplerConfig, row_count: int) -> bool:
    """Return whether a table of modulations is faster, and the field meets its requirements."""
    has_transformation = (
        config.remat
        or config.guidance.cfg_mode == "interval"
        or config.guidance.networks.classifier
    )
    is_supported = not (has_transformation or config.uses_mean_velocity)
    # The fast kernels are off for a user's solver, which may leave the time grid.
    return uses_gpu_kernels() and is_supported and row_count <= MAX_TABLE_ROWS


def create_keys(inputs: SamplerInputs, chunk: Chunk) -> PRNGKeyArray:
    """Return keys, (3, n), for each example's noise, its null label's class, and its path."""
    # A key for each image makes it independent of the batch size and the device count.
    key = jax.random.key(inputs.seed)
    return jax.vmap(lambda i: jax.random.split(jax.random.fold_in(key, i), 3))(chunk.indices).T


def _create_start(
    config: StaticSamplerConfig,
    weights: Weights,
    inputs: SamplerInputs,
    chunk: Chunk,
    keys: PRNGKeyArray,
) -> Gaussian:
    null_label = len(inputs.class_frequencies)

    def compute_start(label: Array, vector: Array | None, w: Array, key: PRNGKeyArray) -> Gaussian:
        # v_∅ was trained from the classes' priors, never the null prior. So the null label
        # starts, unsteered, from the prior of a random class or vector.
        random_class = jax.random.choice(key, null_label, p=inputs.class_frequencies)
        class_index = jnp.where(label == null_label, random_class, label)
        w = jnp.where(label == null_label, 1, w)
        if vector is not None and isinstance(weights.prior, VectorPrior):
            random_vector = weights.prior.mixture.sample_vector(key)
            vector = jnp.where(label == null_label, random_vector, vector)
        return steer_prior(weights, class_index, vector, w, config.steering, config.min_std)

    scales = jnp.full(len(chunk.labels), inputs.scales.w)
    return jax.vmap(compute_start)(jnp.asarray(chunk.labels), chunk.vectors, scales, keys)


def steer_prior(
    weights: Weights,
    labels: Int[Array | np.ndarray, "*n"],
    vectors: VectorsLike | None,
    w: ArrayLike,
    steering: Steering,
    min_std: float,
) -> Gaussian:
    """Return the start distribution, (*n, *shape), of `labels` and `vectors` at the scalar `w`.

    A learned prior is extrapolated from the null prior (Eq. 9) as `steering` selects, with σ at
    least `min_std`. A model from `steer` has its mean shifted.
    """
    prior = weights.prior
    conditional = evaluate_prior(prior, labels, vectors, min_std)
    if (table := weights.offsets) is not None:
        offsets = (
            table[labels] if vectors is None else project_vectors(vectors, table[:-1]) + table[-1]
        )
        return shift_start(conditional, offsets, w)
    pair = conditional, prior.select_entries(len(prior.mean) - 1)
    if steering == "distribution":
        return mix_densities(*pair, w, min_std=min_std)[0]
    return steer_gaussian(*pair, w, min_std=min_std, mean_only=steering == "mean")


def create_field(
    config: StaticSamplerConfig,
    weights: Weights,
    inputs: SamplerInputs,
    chunk: Chunk,
    counter: PyTree = None,
) -> Callable[..., State]:
    """Return what the solver integrates for `chunk`: a field (x, t), or a flow map (x, t, r).

    `counter` is that of `GuidedFlow`.
    """
    condition = Condition(jnp.asarray(chunk.labels), vectors=chunk.vectors)
    flow = GuidedFlow(config.guidance, weights, inputs.scales, condition, inputs.kernels, counter)
    field: Callable[..., State] = (
        flow.create_mean_velocity() if config.uses_mean_velocity else flow.create_field()
    )
    if inputs.wrap_field is not None:
        labels, null = map(flow.attach_vectors, (flow.labels, flow.null_labels))
        context = FieldContext(flow.compute_velocity, labels, null, jnp.asarray(chunk.indices))
        field = inputs.wrap_field(field, context)
        if not callable(field):
            raise PGuideError(
                f"wrap_field returned {field!r}. It must return a function of (x, t)."
            )
    if chunk.masks is not None:
        field = create_inpainting_field(field, chunk.states, chunk.masks)
    return jax.checkpoint(field) if config.remat else field


def run_solver(solver: Solver, field: Callable[..., State], x: State, times: PyTree) -> Solution:
    """Return `solver`(field, x, times), and reject a user's field or solver of another shape."""

    def evaluate_field(x: State, t: Time, *end_time: Time) -> State:
        if (v := field(x, t, *end_time)).shape != x.shape:
            raise PGuideError(
                f"The field returns shape {v.shape}, but x has shape {x.shape}. They must match."
            )
        return v

    solution = solver(evaluate_field, x, times)
    if jax.tree.map(jnp.shape, solution) != (x.shape, (len(times) - 1, *x.shape)):
        raise PGuideError(
            "solver(field, x, times) must return the last state and the state after each step, "
            "as jax.lax.scan does. pguide_jax.one_step_solver builds one from a single step."
        )
    return solution


def is_finite(x: State) -> Bool[Array, " n"]:
    """Return whether all elements of each example of `x` are finite, (n,)."""
    return jnp.isfinite(x).reshape(len(x), -1).all(axis=1)
