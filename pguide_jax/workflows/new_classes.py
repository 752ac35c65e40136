"""Adding the classes of a data set to an unconditional model, for `steer` and `classifier`."""

import os

from pguide_jax.config.decoding import DecodeSettings
from pguide_jax.data.class_mapping import ClassMap
from pguide_jax.data.source import UNLABELED_CLASS
from pguide_jax.errors import PGuideError
from pguide_jax.flow.gaussian import create_standard_gaussian
from pguide_jax.io.console import logger
from pguide_jax.sampling.model import Model
from pguide_jax.storage.export import Weights
from pguide_jax.storage.provenance import Provenance
from pguide_jax.training.warm_start import select_label_embeddings
from pguide_jax.workflows.model_data import open_model_data
from pguide_jax.workflows.prepare_data import PreparedData


def open_labeled_data(
    model: Model,
    source: str | os.PathLike[str] | None,
    class_map: ClassMap | None,
    decoding: DecodeSettings,
    provenance: Provenance,
    default_scales: dict[str, float],
) -> tuple[Model, PreparedData]:
    """Open data as `open_model_data` does, and return it with a model that has its classes.

    That is `model` if it has labels. Otherwise it is a copy whose network treats all classes
    alike. A label then acts only through guidance, so the copy stores `default_scales`.

    Raises:
        PGuideError: If `model` has no labels, and it cannot gain any or the data has none.
    """
    spec = model.spec
    is_unconditional = not spec.capabilities.has_labels
    if is_unconditional and (spec.architecture.kind == "custom" or spec.is_flow_map):
        raise PGuideError(
            "This model has no labels, and a flow map or a user-defined network cannot gain any. "
            "Train it on labeled data, or set --model to the flow map's teacher."
        )
    if is_unconditional and spec.guide:
        raise PGuideError("A guide cannot gain labels. Set --model to the model without its guide.")
    if is_unconditional and class_map is not None:
        raise PGuideError("This model has no classes to map the data's to. Remove --class_map.")
    data = open_model_data(
        model,
        source,
        class_map=class_map,
        decoding=decoding,
        provenance=provenance,
        keep_classes=is_unconditional,
    )
    if not is_unconditional:
        return model, data

    names, counts = data.dataset.train.class_names, data.dataset.train.class_counts
    if names == (UNLABELED_CLASS,):
        raise PGuideError(
            f"Neither this model nor {data.source} has labels. Set --data to labeled examples."
        )
    logger.info(f"This model has no labels. Adding the {len(names):,} classes of the data.")
    params = select_label_embeddings(spec, model.weights.params, [None] * len(names))
    update = {
        "class_names": names,
        "class_counts": counts,
        "conditioning": "labels" if spec.conditioning == "labels" else "label_free",
        "sampling": spec.sampling.model_copy(update=default_scales),
    }
    weights = Weights(params, create_standard_gaussian((len(names) + 1, *spec.shape)))
    return Model(spec.model_copy(update=update), weights, model.step, model.history), data
