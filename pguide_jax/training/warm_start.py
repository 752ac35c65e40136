"""Starting stage 2 from another model's weights (paper, Appendix C.1)."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import PyTree

from pguide_jax.config.architectures import AnyArchitecture, Architecture
from pguide_jax.data.class_mapping import ClassMap, StoredClassMap, match_classes
from pguide_jax.errors import PGuideError
from pguide_jax.io.console import logger
from pguide_jax.storage.export import StoredModel, create_abstract_weights
from pguide_jax.storage.model_spec import ModelSpec


def inherit_architecture(
    start: ModelSpec, configured: Architecture, shape: tuple[int, ...]
) -> AnyArchitecture:
    """Return the architecture of `start`, adapted to inputs of `shape`.

    Only the dropout rate is taken from `configured`.

    Raises:
        PGuideError: If `start` and `shape` have different channel counts.
    """
    if start.shape[-1] != shape[-1]:
        raise PGuideError(
            f"The model in train.init_from takes inputs of shape {start.shape}, but the data has "
            f"shape {shape}. Match its channel count with data.channels, or with data.vae."
        )
    return start.architecture.adapt_for_warm_start(configured, start.shape, shape)


def inherit_params(
    start: StoredModel,
    class_names: Sequence[str],
    class_map: ClassMap | None = None,
    stored_map: StoredClassMap | None = None,
) -> PyTree:
    """Return the parameters of `start`, with a label embedding for the classes `class_names`.

    Args:
        start: The model in `train.init_from`.
        class_names: The classes of the new model.
        class_map: The user's map from the new classes to those of `start`, as in `match_classes`.
        stored_map: The class map that is stored with `start`.
    """
    params = start.weights.params
    if start.spec.architecture.kind == "custom":
        if class_map is not None:
            raise PGuideError("train.init_class_map has no effect on a custom network. Remove it.")
        return params  # The location of its label embedding is unknown.
    indices = match_classes(
        start.spec.class_names, class_names, class_map, stored_map, "--config.train.init_class_map"
    )
    matched_count = sum(index is not None for index in indices)
    logger.info(f"{matched_count:,} of {len(indices):,} classes keep their embedding.")
    return select_label_embeddings(start.spec, params, indices)


def inherit_vector_params(start: StoredModel, spec: ModelSpec) -> PyTree:
    """Return the parameters of `start` for a model of `spec`, which is conditioned on vectors.

    The vectors' embedding is kept if `start` takes vectors of the same length, and is else zero.
    """
    params = select_label_embeddings(start.spec, start.weights.params, [None])
    shapes = create_abstract_weights(spec).params["label"]
    if start.spec.vector_size == spec.vector_size:
        return params | {"label": {name: start.weights.params["label"][name] for name in shapes}}
    zeros = {name: np.zeros(leaf.shape, leaf.dtype) for name, leaf in shapes.items()}
    return params | {"label": zeros | params["label"]}


def select_label_embeddings(
    spec: ModelSpec, params: PyTree, indices: Sequence[int | None]
) -> PyTree:
    """Return `params` of a model of `spec`, with one class for each entry of `indices`.

    An entry is the index of an existing class, or None for a new class.
    """
    table, class_count = np.asarray(params["label"]["table"]), len(spec.class_names)
    has_null_row = len(table) > class_count
    # A new class starts from the embedding of the null label, which stands for any class.
    if spec.conditioning == "labels":  # The null label was never trained.
        null_embedding = table[:class_count].mean(axis=0)
    elif has_null_row:
        null_embedding = table[class_count]
    else:
        null_embedding = np.zeros_like(table[0])
    null_embedding = null_embedding + np.asarray(params["label"].get("vector_null", np.float32(0)))
    embeddings = [null_embedding if index is None else table[index] for index in indices]
    if has_null_row:
        embeddings.append(null_embedding)
    return params | {"label": {"table": np.stack(embeddings)}}
