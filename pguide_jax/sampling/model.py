"""The `Model` class, and `load`, which creates one."""

import math
import numbers
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PyTree, Shaped

from pguide_jax.config.editing import DEFAULT_EDIT_STRENGTH
from pguide_jax.config.sampling import MAX_IMAGES, SamplingPrecision
from pguide_jax.config.solvers import SolverName
from pguide_jax.errors import PGuideError
from pguide_jax.flow.gaussian import Gaussian
from pguide_jax.flow.solvers import Solver
from pguide_jax.io.atomic import check_new_directory
from pguide_jax.io.console import logger
from pguide_jax.models.custom import Network
from pguide_jax.models.vector_prior import VectorPrior
from pguide_jax.pretrained.vae_loading import read_latent_space
from pguide_jax.runtime.precision import resolve_compute_dtype
from pguide_jax.runtime.process import prepare_process
from pguide_jax.runtime.sharding import put_on_devices
from pguide_jax.sampling import editing, inputs, inversion, likelihood, pure
from pguide_jax.sampling.autoencoder import Autoencoder
from pguide_jax.sampling.chunks import ChunkRunner
from pguide_jax.sampling.compiled_export import compile_sampler
from pguide_jax.sampling.conditions import (
    create_condition,
    merge_condition_arguments,
    validate_conditions,
)
from pguide_jax.sampling.guidance import Networks, build_networks
from pguide_jax.sampling.labels import Labels
from pguide_jax.sampling.options import SamplingOptions
from pguide_jax.sampling.sampler import Chunk
from pguide_jax.sampling.samples import Samples, concatenate_samples
from pguide_jax.storage.export import (
    StoredModel,
    Weights,
    compute_weights_fingerprint,
    write_export,
)
from pguide_jax.storage.guide import attach_guide
from pguide_jax.storage.loading import (
    find_edited_card,
    find_model_directory,
    read_model,
    read_provenance,
    read_spec,
)
from pguide_jax.storage.model_spec import ModelSpec
from pguide_jax.storage.provenance import History


class Model:
    """A velocity network with its prior, classes and sampling defaults. `load` returns one.

    A model that was trained on vectors has no classes. Each method then takes `conditions`, an
    array (n, size), in place of `labels`.

    Attributes:
        spec: The architecture, classes and sampling defaults.
        step: The training step of the weights.
        history: The provenance and evaluations that the model card lists.
        directory: The directory that the model was loaded from, if any.
        network: The Flax module of the velocity.
    """

    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        step: int = 0,
        history: History | None = None,
        directory: Path | None = None,
    ) -> None:
        self.spec = spec
        self.weights = weights
        self.step = step
        self.history = history or History()
        self.directory = directory
        dtype = resolve_compute_dtype(spec.precision)
        self._networks = build_networks(spec, dtype)
        self.network = self._networks.velocity
        self._vae = Autoencoder(spec.latents, dtype) if spec.latents else None

    def __repr__(self) -> str:
        return (
            f"Model({self.spec.architecture.kind}, shape={self.spec.shape}, "
            f"{self.spec.describe_conditions()}, {self.spec.prior_kind} prior, step {self.step})"
        )

    @property
    def weights(self) -> Weights:
        """The network's parameters and the prior, on the devices."""
        return self._weights

    @weights.setter
    def weights(self, weights: Weights) -> None:
        self._weights = put_on_devices(weights)
        self._kernels: dict[bool, PyTree] = {}
        self._weights_fingerprint: str | None = None

    @property
    def weights_fingerprint(self) -> str:
        """The SHA-256 hex digest of `weights`, cached until they are assigned again."""
        if self._weights_fingerprint is None:
            # `weights` are fully replicated, so each host reads its own copy with no collective.
            self._weights_fingerprint = compute_weights_fingerprint(self.weights)
        return self._weights_fingerprint

    @property
    def networks(self) -> Networks:
        """`network`, and the other Flax modules that guidance evaluates."""
        return self._networks._replace(velocity=self.network)

    @property
    def class_names(self) -> list[str]:
        """The name of each class index."""
        return list(self.spec.class_names)

    @property
    def num_classes(self) -> int:
        """The number of classes, which is also the index of the null label."""
        return len(self.spec.class_names)

    def sample(
        self,
        labels: Labels | None = None,
        seed: int = 0,
        *,
        conditions: ArrayLike | None = None,
        steps: int | None = None,
        solver: SolverName | Solver | None = None,
        w: float | None = None,
        w_cfg: float | None = None,
        w_distill: float | None = None,
        noise: ArrayLike | None = None,
        decode: bool = True,
        **options: Any,
    ) -> Shaped[np.ndarray, "n *shape"]:
        """Generate one image for each label or vector. Omitted options take the model's defaults.

        Image i depends only on the seed, i and its label. A scale of 1 means no guidance.

        Args:
            labels: Class indices or names. `num_classes`, the null label, is unconditional.
            seed: The seed of the noise.
            conditions: Vectors, (n, size), for a model that was trained on vectors.
            steps: The number of solver steps.
            solver: "euler", "ab2" (Adams–Bashforth), "heun", "flow_map" for a model that was
                distilled as one, or a custom function (field, x, times).
            w: The scale of prior steering, which takes no extra network pass.
            w_cfg: The scale of dual-pass classifier-free guidance.
            w_distill: The scale of single-pass CFG, for a distilled model.
            noise: ε, (n, *spec.shape), to use instead of the seed's noise.
            decode: If false, return the final float32 state: unclipped pixels, or latents.
            **options: `wrap_field`, or another of the model's defaults: `shift`, `sde_noise`,
                `mean_only`, `distribution_level`, `label_free`, `cfg_interval`, `cfg_channels`,
                `cfg_zero_star`, `zero_steps`, `w_classifier`, `classifier_base`, `w_auto` and
                `batch_size`. docs/guidance.md explains them.

        Returns:
            uint8 images, (n, height, width, channels), or float32 states, (n, *spec.shape), if
            `decode` is false or the model generates points.
        """
        options |= {"steps": steps, "solver": solver, "seed": seed, "decode": decode}
        options |= {"w": w, "w_cfg": w_cfg, "w_distill": w_distill}
        chunks = self.sample_chunks(labels, conditions=conditions, noise=noise, **options)
        return np.concatenate(list(chunks))

    def sample_conditions(self, count: int, seed: int = 0) -> Float[np.ndarray, "count size"]:
        """Sample `count` vectors from a Gaussian mixture that approximates the training vectors."""
        prior, space = self.weights.prior, self.spec.vectors
        if not (space and isinstance(prior, VectorPrior)):
            raise PGuideError("This model was not trained on vectors. Pass labels to sample it.")
        if not (isinstance(count, numbers.Integral) and 1 <= count <= MAX_IMAGES):
            raise PGuideError(f"count is {count!r}. Choose an integer from 1 to {MAX_IMAGES:,}.")
        seed = SamplingOptions.parse_values({"seed": seed}, "argument").seed
        # The sampler's keys are children of `key(seed)`, so these come from another stream.
        keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), MAX_IMAGES), count)
        return space.restore_vectors(np.asarray(jax.vmap(prior.mixture.sample_vector)(keys)))

    def sample_chunks(
        self, labels: Labels | None = None, **arguments: Any
    ) -> Iterator[Shaped[np.ndarray, "chunk *shape"]]:
        """Like `sample`, but yield the images in chunks, for more than fit in memory."""
        if arguments.get("trajectory"):
            raise PGuideError("`sample` returns only images. For a trajectory, call `run`.")
        labels = merge_condition_arguments(self.spec, labels, arguments.pop("conditions", None))
        noise = arguments.pop("noise", None)
        options = SamplingOptions.resolve_arguments(self.spec, arguments)
        chunks = self.generate_chunks(labels, options, noise, count_passes=False)
        return (chunk.images for chunk in chunks)

    def run(self, labels: Labels | None = None, seed: int = 0, **arguments: Any) -> Samples:
        """Like `sample`, but return `Samples`, which also count the network passes.

        `trajectory=True` also returns the state at every step, and an integer that many states.
        """
        return concatenate_samples(self.run_chunks(labels, seed=seed, **arguments))

    def run_chunks(self, labels: Labels | None = None, **arguments: Any) -> Iterator[Samples]:
        """Like `run`, but yield the `Samples` in chunks."""
        labels = merge_condition_arguments(self.spec, labels, arguments.pop("conditions", None))
        noise = arguments.pop("noise", None)
        return self.generate_chunks(
            labels, SamplingOptions.resolve_arguments(self.spec, arguments), noise
        )

    def build_sampler(self, *, forward_mode: bool = False, **options: Any) -> pure.PureSampler:
        """Return the sampler as a pure function, which `jit`, `vmap` and `grad` can transform.

        Args:
            forward_mode: Whether to support `jvp` and `jacfwd` too, which needs slower kernels.
            **options: The options of `sample`. An omitted one takes the model's default.

        Returns:
            A function (weights, noise, labels, *, seed, **scales). It returns the float32 states,
            (n, *spec.shape), that `sample(labels, noise=noise, decode=False)` returns.
        """
        return pure.PureSampler(self.spec, self.networks, forward_mode, options)

    def edit(
        self,
        images: ArrayLike,
        labels: Labels | None = None,
        strength: float = DEFAULT_EDIT_STRENGTH,
        seed: int = 0,
        *,
        conditions: ArrayLike | None = None,
        **options: Any,
    ) -> Shaped[np.ndarray, "n *shape"]:
        """Noise `images` to t = 1 − `strength`, and sample from there (SDEdit, Meng et al. 2022).

        Args:
            images: uint8 images, or float states as `sample(decode=False)` returns them.
            labels: The class of each result, or one class for all.
            strength: From 0, which changes nothing, to 1, which equals `sample`.
            seed: The seed of the noise.
            conditions: Vectors in place of `labels`.
            **options: The options of `sample`. All `steps` are taken, at any `strength`.

        Returns:
            The edited images, as `sample` returns them.
        """
        labels = merge_condition_arguments(self.spec, labels, conditions)
        edits = self.generate_edits(images, None, labels, strength, seed=seed, **options)
        return concatenate_samples(edits).images

    def inpaint(
        self,
        images: ArrayLike,
        masks: ArrayLike,
        labels: Labels | None = None,
        seed: int = 0,
        *,
        conditions: ArrayLike | None = None,
        strength: float = 1.0,
        **options: Any,
    ) -> Shaped[np.ndarray, "n *shape"]:
        """Generate the pixels of `images` where `masks` is true, and keep the others unchanged.

        Args:
            images: uint8 images, or float states as `sample(decode=False)` returns them.
            masks: Booleans, (n, height, width), or (height, width) for all images, or with the
                shape of `images`.
            labels: The class of each result, or one class for all.
            seed: The seed of the noise.
            conditions: Vectors in place of `labels`.
            strength: As for `edit`, inside the masks.
            **options: The options of `sample`. `steps` defaults to at least 20, because the
                known pixels affect the others only from one step to the next.

        Returns:
            The completed images, as `sample` returns them.
        """
        labels = merge_condition_arguments(self.spec, labels, conditions)
        edits = self.generate_edits(
            images, np.asarray(masks), labels, strength, seed=seed, **options
        )
        return concatenate_samples(edits).images

    def generate_edits(
        self,
        images: ArrayLike,
        masks: ArrayLike | None,
        labels: Labels,
        strength: float,
        **options: Any,
    ) -> Iterator[Samples]:
        """Like `inpaint`, or `edit` if `masks` is None, but yield the `Samples` in chunks."""
        return editing.generate_edits(self._runner, images, masks, labels, strength, options)

    def invert(
        self,
        images: ArrayLike,
        labels: Labels | None = None,
        *,
        conditions: ArrayLike | None = None,
        clip: float = math.inf,
        **arguments: Any,
    ) -> Float[np.ndarray, "n *shape"]:
        """Return the noise ε from which `sample(labels, noise=ε, **arguments)` generates `images`.

        The field is integrated backwards, so the round trip has the solver's error, which more
        steps reduce. A flow map is inverted through its velocity, with its teacher's solver.

        Args:
            images: uint8 images, or float states as `sample(decode=False)` returns them.
            labels: The class index or name of each image.
            conditions: Vectors in place of `labels`.
            clip: A bound on |ε|. Where the prior's σ is tiny, ε is the network's error divided by
                σ. That does not affect a round trip, but it corrupts edits; use `clip=2` for those.
            **arguments: The options of `sample`, except `sde_noise`.

        Returns:
            float32 noise, (n, *spec.shape).
        """
        labels = merge_condition_arguments(self.spec, labels, conditions)
        return inversion.invert_images(self._runner, images, labels, clip, arguments)

    def compute_log_likelihood(
        self,
        x_1: ArrayLike,
        labels: Labels | None = None,
        *,
        conditions: ArrayLike | None = None,
        probes: int | None = None,
        **options: Any,
    ) -> Float[np.ndarray, " n"]:
        """Return log p(x₁ | y) under the model's ODE, in nats and in model space.

        It ignores the model's sampling defaults and precision: it takes 50 Heun steps in float32,
        without guidance. With guidance, the density is that of the guided samples.

        Args:
            x_1: Float states, (n, *spec.shape), or uint8 images, which are dequantized with
                uniform noise or, for a latent model, encoded.
            labels: The class of each example, or one class for all.
            conditions: Vectors in place of `labels`.
            probes: The number of vector–Jacobian products for each divergence. With fewer than a
                state's dimensions, it is Hutchinson's unbiased estimate, and otherwise exact.
                The default is exact up to 16 dimensions, and 1 above.
            **options: The options of `invert`, and the `seed` of the probes and dequantization.

        Returns:
            The log density of each example, (n,).
        """
        labels = merge_condition_arguments(self.spec, labels, conditions)
        return likelihood.compute_log_likelihood(self._runner, x_1, labels, probes, options)

    def compute_bits_per_dimension(
        self, images: ArrayLike, labels: Labels | None = None, **options: Any
    ) -> Float[np.ndarray, " n"]:
        """Like `compute_log_likelihood`, but return bits for each value of uint8 `images`, (n,)."""
        likelihood.check_bits_per_dimension(self.spec, images)
        log_likelihoods = self.compute_log_likelihood(images, labels, **options)
        return likelihood.convert_to_bits_per_dimension(log_likelihoods, self.spec.shape)

    def prior(
        self, labels: Labels | None = None, *, conditions: ArrayLike | None = None
    ) -> Gaussian:
        """Return the unguided (mean, std) of `labels`, which may be traced, each (n, *shape)."""
        labels = merge_condition_arguments(self.spec, labels, conditions)
        return pure.get_prior(self.spec, self.weights.prior, labels)

    def velocity(
        self,
        x: Float[Array, "n *shape"],
        t: Float[Array, " n"],
        labels: Labels | None = None,
        *,
        conditions: ArrayLike | None = None,
        w_distill: ArrayLike = 1.0,
    ) -> Float[Array, "n *shape"]:
        """Evaluate v(x, t, y) with one network pass. Every argument may be traced.

        Args:
            x: States in model space, (n, *spec.shape).
            t: Times, (n,).
            labels: Class indices or names.
            conditions: Vectors in place of `labels`.
            w_distill: The CFG scale of a distilled model, scalar or (n,).

        Returns:
            The velocity, with the shape of `x`. It is NaN for an invalid traced label.
        """
        labels = merge_condition_arguments(self.spec, labels, conditions)
        params = self.weights.params
        return pure.compute_velocity(self.spec, self.network, params, x, t, labels, w_distill)

    def export(
        self,
        directory: str | os.PathLike[str],
        *,
        compiled: bool = False,
        scores: str | os.PathLike[str] | None = None,
    ) -> Path:
        """Write a self-contained export and return its path.

        Args:
            directory: A new or empty output directory.
            compiled: Whether to add the complete sampler as one program, which needs only JAX.
            scores: The directory of an evaluation of these weights, for the model card.
        """
        output_directory, history = Path(directory).expanduser(), self.history
        check_new_directory(output_directory)
        if scores is not None:
            history = history.attach_evaluation(Path(scores).expanduser(), self.weights_fingerprint)
        sampler = compile_sampler(self.spec, self.weights) if compiled else None
        spec = read_provenance(self.spec, self.directory).attach_class_map(self.spec)
        stored = StoredModel(spec, self.weights, self.step, history)
        output_directory = write_export(output_directory, stored, compiled=sampler)
        if self.directory and (card_directory := find_edited_card(self.directory)):
            logger.warning(
                f"The card in {card_directory} was edited. Copy any licence in it to the new card."
            )
        return output_directory

    def generate_chunks(
        self,
        labels: Labels,
        options: SamplingOptions,
        noise: ArrayLike | None = None,
        *,
        count_passes: bool = True,
    ) -> Iterator[Samples]:
        """Like `run_chunks`, but with options that are already validated.

        Args:
            labels: Class indices or names, or vectors.
            options: The output of `SamplingOptions.resolve_arguments` for this model.
            noise: ε, (n, *spec.shape), to use instead of the seed's noise.
            count_passes: Whether to count the network passes. Otherwise they are reported as 0.
        """
        conditions = validate_conditions(labels, self.spec)
        if noise is not None:
            noise = inputs.validate_floats("noise", noise, len(conditions), self.spec.shape)
        examples = Chunk.from_condition(create_condition(conditions, self.spec), noise=noise)
        return self._runner.generate_samples(examples, options, count_passes)

    @property
    def _runner(self) -> ChunkRunner:
        return ChunkRunner(self.spec, self.networks, self.weights, self._vae, self._kernels)


def load(
    directory: str | os.PathLike[str],
    *,
    precision: SamplingPrecision | None = None,
    network: Network | None = None,
    vae: str | os.PathLike[str] | None = None,
    guide: str | os.PathLike[str] | None = None,
) -> Model:
    """Load the model in an export, or the newest one in a workdir. It needs no config or data.

    Args:
        directory: An export, a workdir, or "hf:OWNER/NAME[@REVISION]" on Hugging Face.
        precision: "auto", "bfloat16", "float32" or, to sample a DiT, "float8", instead of the
            model's stored precision.
        network: The custom module that was passed to `train`, if any.
        vae: A Hugging Face repository or a directory, whose decoder replaces a latent model's.
        guide: An earlier snapshot or a smaller model of the same data, which `w_auto` then guides
            away from. It becomes part of the model and of its exports.
    """
    prepare_process()
    model_directory = find_model_directory(directory)
    stored = read_model(model_directory, network)
    if guide is not None:
        guide_directory = find_model_directory(guide)
        is_custom = read_spec(guide_directory).architecture.kind == "custom"
        stored = attach_guide(stored, read_model(guide_directory, network if is_custom else None))
    spec, weights, step, history = stored
    overrides: dict[str, object] = {} if precision is None else {"precision": precision}
    if vae is not None:
        if spec.latents is None:
            raise PGuideError(
                f"vae={vae} has no effect: this model does not use latents. Remove it."
            )
        overrides["latents"] = spec.latents.replace_decoder(read_latent_space(os.fspath(vae)))
    spec = ModelSpec.parse_values(dict(spec) | overrides, "argument")
    return Model(spec, weights, step, history, model_directory.absolute())


def resolve_model(model: Model | str | os.PathLike[str]) -> Model:
    """Return `model` if it is a `Model`, or else load it from that path."""
    return model if isinstance(model, Model) else load(model)
