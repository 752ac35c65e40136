"""Opening the data of a trained model, with its image size and its classes."""

from pguide_jax.config.decoding import DEFAULT_DECODING, DecodeSettings
from pguide_jax.config.image_size import get_image_size
from pguide_jax.data.class_mapping import ClassMap, has_same_classes, match_classes
from pguide_jax.data.registry import find_latent_manifest
from pguide_jax.data.source import Source
from pguide_jax.data.sources.objects import DataSource, get_source_name
from pguide_jax.data.sources.points import TWO_CLUSTERS
from pguide_jax.data.views import remap_classes
from pguide_jax.errors import PGuideError
from pguide_jax.io.console import logger
from pguide_jax.sampling.model import Model
from pguide_jax.storage.loading import read_provenance, read_spec
from pguide_jax.storage.model_spec import ModelSpec
from pguide_jax.storage.provenance import Provenance
from pguide_jax.workflows.prepare_data import PreparedData, prepare_data


def open_model_data(
    model: Model,
    source: DataSource | None,
    *,
    images: bool = False,
    class_map: ClassMap | None = None,
    decoding: DecodeSettings = DEFAULT_DECODING,
    provenance: Provenance | None = None,
    keep_classes: bool = False,
) -> PreparedData:
    """Open data at the image size of `model`, and relabel it with the model's classes.

    Args:
        model: The trained model.
        source: The data, or None for the model's training data.
        images: Whether to require images, and reject a latent cache.
        class_map: Overrides the class map that is stored with the model.
        decoding: Overrides the decoding settings that are stored with the model.
        provenance: The model's provenance, if the caller has already read it.
        keep_classes: Whether to return the data's own classes, without relabeling.

    Raises:
        PGuideError: If the data is incompatible with the model, or if `source` is None and the
            training data cannot be found or has changed.
    """
    spec = model.spec
    provenance = provenance or read_provenance(spec, model.directory)
    target = _get_training_location(provenance, images) if source is None else source
    name = get_source_name(target)
    if spec.generates_points != (name == TWO_CLUSTERS):
        kind = "points" if spec.generates_points else "images"
        raise PGuideError(
            f"This model generates {kind}, but {name} contains none. Set --data to {kind}."
        )
    image_size = get_image_size(spec.image_shape)
    if (cache := find_latent_manifest(name)) and images:
        raise PGuideError(
            f"{name} is a latent cache, but images are required. Set --data to images."
        )
    if cache and not (
        spec.latents
        and (cache.image_size, cache.space.scale) == (image_size, spec.latents.scale)
        and cache.space.sha256 == spec.latents.sha256
    ):
        raise PGuideError(
            f"The latents in {name} (image_size={cache.image_size}, vae={cache.space.vae}) do not "
            "match this model's latent space. Set --data to the images that they came from."
        )

    decoding = decoding.resolve_decoding(provenance.decoding)
    if not spec.vectors:
        decoding = decoding.model_copy(update={"condition_columns": ""})
    original = prepare_data(target, image_size, spec.image_shape[-1], decoding, spec.latents)
    if spec.vectors:  # The data's classes, if any, serve only the metrics.
        if class_map is not None:
            spec.require_classes("class_map")
        if source is None:
            _check_is_training_data(model, provenance, original, original.dataset.train)
        return original
    if keep_classes:
        return original
    data_classes = original.dataset.train.class_names
    stored_map = select_stored_map(provenance, spec, original.fingerprint)
    if spec.capabilities.has_labels or class_map is not None:
        matches = match_classes(spec.class_names, data_classes, class_map, stored_map)
    else:  # An unconditional model's one class includes all others.
        matches = [0 for _ in data_classes]
    dataset = remap_classes(original.dataset, spec.class_names, matches)
    # The stored fingerprint may be of data under the stored class map, which a new map replaces.
    if source is None and (class_map is None or not provenance.class_map):
        _check_is_training_data(model, provenance, original, dataset.train)

    data = original._replace(dataset=dataset)
    if source is None and name == provenance.location:
        data = data._replace(source=provenance.source)
    if class_map is None:
        return data._replace(
            class_map=provenance.class_map, class_map_fits_source=provenance.class_map_fits_source
        )
    return data._replace(
        class_map=dict(zip(data_classes, matches, strict=True)),
        class_map_fits_source=original.fingerprint == provenance.fingerprint,
    )


def select_stored_map(
    provenance: Provenance, spec: ModelSpec, fingerprint: str
) -> dict[str, int | None]:
    """Return the class map in `provenance`, unless it must not apply to the data of `fingerprint`.

    The training data has the model's own class names, so a map that was specified for other data
    with the same names does not describe it.
    """
    is_training_data = (
        fingerprint == provenance.fingerprint and not provenance.class_map_fits_source
    )
    has_own_names = provenance.class_map.keys() == set(spec.class_names)
    return {} if is_training_data and has_own_names else provenance.class_map


def check_same_data(first: ModelSpec, other: ModelSpec, name: str) -> None:
    """Raise `PGuideError` unless `other`, called `name`, has the shape and classes of `first`."""
    if first.vector_size != other.vector_size:
        raise PGuideError(
            f"{name} has {other.describe_conditions()}, and the first model has "
            f"{first.describe_conditions()}. Use a model of the same data."
        )
    first_classes, other_classes = first.class_names, other.class_names
    if first.image_shape != other.image_shape or not (
        has_same_classes(first_classes, other_classes)
        or has_same_classes(other_classes, first_classes)
    ):
        raise PGuideError(
            f"{name} (image shape {other.image_shape}) has other classes or another image shape "
            f"than the first model ({first.image_shape}), or numbered classes whose order is "
            "ambiguous. Use a model of the same data, or import it with --class_names."
        )


def _check_is_training_data(
    model: Model, provenance: Provenance, data: PreparedData, relabeled: Source
) -> None:
    """Reject default data unless the model was trained on it, with its own or matched classes."""
    spec, name, original = model.spec, data.source, data.dataset.train
    fingerprints = [original.fingerprint, relabeled.fingerprint]
    if data.needs_encoding:
        # The model may have been loaded with a different decoder than it was trained with.
        space = read_spec(model.directory).latents if model.directory else spec.latents
        assert space
        fingerprints = [space.compute_fingerprint(value, data.image_size) for value in fingerprints]
    if provenance.fingerprint in fingerprints:
        return
    if provenance.fingerprint or original.class_counts != spec.class_counts:
        raise PGuideError(
            f"{name} has changed since the model was trained, or is other data of the same name. "
            "Set --data explicitly, also to use this data."
        )
    logger.warning(
        f"Using the built-in {name}, whose class counts match. The export has no data fingerprint: "
        "if it was trained on other data of that name, set --data to that data."
    )


def _get_training_location(provenance: Provenance, images: bool) -> str:
    if provenance.latents and not images:
        return provenance.latents
    if not provenance.location:
        description = (
            f"training data ({provenance.source})" if provenance.source else "training data"
        )
        raise PGuideError(f"Cannot find this model's {description}. Set --data to its location.")
    return provenance.location
