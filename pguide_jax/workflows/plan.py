"""Validating a config before training, and resolving its data, latent space and architecture."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
from jaxtyping import PyTree

from pguide_jax.config.architectures import (
    AnyArchitecture,
    CustomArchitecture,
    format_backbone_kinds,
)
from pguide_jax.config.training import DataSettings, Settings
from pguide_jax.config.vector_space import VectorSpace
from pguide_jax.data.registry import find_latent_manifest
from pguide_jax.data.shuffling import LATEST_SHUFFLE_VERSION
from pguide_jax.data.source import Source
from pguide_jax.data.sources.latents import LatentManifest, LatentSpace
from pguide_jax.data.sources.objects import IndexedDataset
from pguide_jax.data.sources.points import POINT_SHAPE, TWO_CLUSTERS
from pguide_jax.data.vectors import (
    check_vector_space,
    get_vector_columns,
    get_vector_size,
    read_vectors,
)
from pguide_jax.errors import PGuideError
from pguide_jax.io.console import logger
from pguide_jax.models.custom import Network, check_forward_pass, describe_network
from pguide_jax.pretrained.vae_loading import read_latent_space, read_vae
from pguide_jax.runtime.sharding import check_batch_size
from pguide_jax.storage.export import create_abstract_weights
from pguide_jax.storage.loading import find_model_directory, read_model, read_provenance, read_spec
from pguide_jax.storage.model_spec import ModelSpec, Shape
from pguide_jax.storage.workdir import Workdir
from pguide_jax.storage.workdir_records import Run
from pguide_jax.training.objectives.custom import describe_objective
from pguide_jax.training.objectives.velocity import ObjectiveFactory, create_velocity_objective
from pguide_jax.training.warm_start import (
    inherit_architecture,
    inherit_params,
    inherit_vector_params,
)
from pguide_jax.workflows.data_paths import locate_config_paths, substitute_locations
from pguide_jax.workflows.model_data import select_stored_map
from pguide_jax.workflows.prepare_data import PreparedData, prepare_data


class RunPlan(NamedTuple):
    """A validated run.

    Attributes:
        run: The record to store in the workdir.
        data: The training data.
        create_start_params: Returns the initial parameters of stage 2, and can be called once.
            None means random initialization.
    """

    run: Run
    data: PreparedData
    create_start_params: Callable[[], PyTree] | None


def plan_run(
    config: Settings,
    workdir: Workdir,
    network: Network | None,
    dataset: IndexedDataset | None = None,
    create_objective: ObjectiveFactory | None = None,
) -> RunPlan:
    """Validate a run, with the fastest checks first, without writing to `workdir`.

    Args:
        config: The settings, with paths as the user specified them.
        workdir: Where the run is or will be stored.
        network: A user-defined network that replaces `config.model`, or None.
        dataset: The object that `config.data.source` stands for, or None.
        create_objective: Replaces the default objective, if set.

    Returns:
        The run's record, its opened data and the parameters of any warm start.
    """
    workdir.check_available(Run)
    locations = locate_config_paths(config, workdir.root)
    settings = substitute_locations(config, locations)
    cache = find_latent_manifest(settings.data.source)
    has_points = settings.data.source == TWO_CLUSTERS
    if has_points and (settings.data.vae or settings.data.flip):
        raise PGuideError(
            f"data.source={TWO_CLUSTERS} contains points, not images. Unset data.vae and data.flip."
        )
    space = _resolve_latent_space(settings.data, cache)
    image_size = cache.image_size if cache else settings.data.image_size
    shape: Shape = POINT_SHAPE if has_points else settings.data.shape
    if space:
        shape = space.get_latent_shape(image_size)
        read_vae(space, "decoder")  # Fail now, not hours later at the first preview.

    # Once stage 2 has a checkpoint, the model that it started from may have been deleted.
    is_resuming = bool(workdir.find_checkpoint_step())
    init_from = settings.train.init_from
    start_directory = find_model_directory(init_from) if init_from and not is_resuming else None
    architecture: AnyArchitecture = settings.model
    start = None
    if init_from and not network:
        start = read_spec(start_directory or workdir.root)
        architecture = inherit_architecture(start, settings.model, shape)
        start_scale = start.latents.scale if start.latents else None
        if start_scale != (space.scale if space else None):
            logger.warning(
                f"The model in train.init_from={init_from} was trained in a different latent or "
                "pixel space."
            )
        if architecture != settings.model:
            logger.info(
                f"Using the architecture of train.init_from, not config.model: {architecture}"
            )
    if not network:
        architecture.check_shape(shape)

    source = settings.data.source if dataset is None else dataset
    data = prepare_data(source, image_size, settings.data.channels, settings.data, space)
    class_names, fingerprint = data.dataset.train.class_names, data.fingerprint
    vectors = None
    if get_vector_size(data.dataset.train):
        if network:
            raise PGuideError(
                "The data has vectors, but a user-defined network takes only labels. Use a "
                "built-in model.kind, or set data.condition_columns='' to train on classes."
            )
        vectors = _create_vector_space(data.dataset.train, settings, start)
    if network:
        architecture = describe_network(network, len(class_names), shape)
    if settings.train.remat and not architecture.supports_remat:
        raise PGuideError(
            f"train.remat needs model.kind {format_backbone_kinds('supports_remat')}, got "
            f"{architecture.kind!r}. Turn it off, and save memory with train.microbatch, or with "
            "nn.remat in a user-defined network."
        )
    if isinstance(architecture, CustomArchitecture):
        has_null_label = settings.train.conditioning != "labels"
        max_label = len(class_names) if has_null_label else len(class_names) - 1
        check_forward_pass(architecture.module, shape, max_label)
    spec = ModelSpec.from_settings(
        config,
        class_names,
        data.dataset.train.class_counts,
        architecture=architecture,
        shape=shape,
        latents=space,
        data_fingerprint=fingerprint,
        vectors=vectors,
    )

    create_start_params = None
    if start_directory:
        # Read now, so that errors are raised early. `pop` releases the memory after its one use.
        class_map = settings.train.init_class_map
        create_start_params = [
            _read_start_params(start_directory, spec, network, class_map, fingerprint)
        ].pop
    objective = None
    if create_objective is not None:
        default = create_velocity_objective(spec, settings, is_training=True)
        objective = describe_objective(create_objective, default, spec, settings.train.batch_size)
    run = Run(
        settings=config,
        locations=locations,
        data_fingerprint=fingerprint,
        model=spec,
        shuffle_version=LATEST_SHUFFLE_VERSION,
        objective=objective,
    )
    return RunPlan(run, data, create_start_params)


def _create_vector_space(
    source: Source, settings: Settings, start: ModelSpec | None
) -> VectorSpace:
    """Return the space of the vectors of `source`, for a run that fine-tunes `start`, if any."""
    if settings.train.init_class_map:
        raise PGuideError("train.init_class_map has no effect on data with vectors. Remove it.")
    prior = settings.prior
    has_network = prior.kind != "standard" and prior.fit == "network"
    if has_network:
        check_batch_size(prior.batch_size, "prior.batch_size")
    space = VectorSpace.from_vectors(
        read_vectors(source), prior.widths if has_network else (), get_vector_columns(source)
    )
    if start and start.vectors and start.vector_size == space.size:  # Its embedding expects these.
        check_vector_space(source, start.vectors, settings.data.source)
        return space.model_copy(update=start.vectors.model_dump(include={"mean", "std"}))
    return space


def _resolve_latent_space(data: DataSettings, cache: LatentManifest | None) -> LatentSpace | None:
    configured_space = read_latent_space(data.vae) if data.vae else None
    if not cache:
        if configured_space and data.channels != 3:
            raise PGuideError(
                f"data.vae requires RGB images, got data.channels={data.channels}. Set it to 3."
            )
        return configured_space
    if cache.image_size != data.image_size:
        logger.info(
            f"Ignoring data.image_size={data.image_size}: {data.source} contains the latents of "
            f"images of size {cache.image_size}."
        )
    if configured_space and configured_space.sha256 != cache.space.sha256:
        raise PGuideError(
            f"{data.source} was encoded by {cache.space.vae}, but data.vae={data.vae} has "
            "different weights. Set data.vae to the former, or unset it: --config.data.vae=''."
        )
    if configured_space:
        return cache.space.model_copy(update={"vae": configured_space.vae})
    return cache.space


def _read_start_params(
    start_directory: Path,
    spec: ModelSpec,
    network: Network | None,
    class_map: str,
    fingerprint: str,
) -> PyTree:
    start = read_model(start_directory, network)
    provenance = read_provenance(start.spec, start_directory)
    stored_map = select_stored_map(provenance, start.spec, fingerprint)
    if spec.vectors:
        params = inherit_vector_params(start, spec)
    else:
        params = inherit_params(start, spec.class_names, class_map or None, stored_map)
    expected = create_abstract_weights(spec).params
    if jax.tree.map(lambda x: x.shape, params) != jax.tree.map(lambda x: x.shape, expected):
        raise PGuideError(
            f"The weights in train.init_from={start_directory} do not fit this network with "
            f"{len(spec.class_names)} classes and inputs of shape {spec.shape}. Use data with the "
            "classes and image size of that model."
        )
    return params
