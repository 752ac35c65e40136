"""`pguide steer`: adding prior steering to a model with the standard prior, without training."""

import os
from typing import Any

import jax.numpy as jnp

from pguide_jax.config.training import SteerSettings
from pguide_jax.data.class_mapping import ClassMap
from pguide_jax.data.vectors import check_vector_space
from pguide_jax.data.views import check_class_coverage
from pguide_jax.errors import PGuideError
from pguide_jax.io.console import logger
from pguide_jax.sampling.model import Model, resolve_model
from pguide_jax.storage.loading import read_provenance
from pguide_jax.training.objectives.prior import compute_mean_offsets
from pguide_jax.training.objectives.vector_prior import regress_on_vectors
from pguide_jax.workflows.jobs import dump_job_settings, finish_job, lock_job, open_job_workdir
from pguide_jax.workflows.new_classes import open_labeled_data


def steer(
    model: Model | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    data: str | os.PathLike[str] | None = None,
    class_map: ClassMap | None = None,
    **options: Any,
) -> Model:
    """Compute the offsets of the conditional means that let `w` steer `model`.

    Args:
        model: A model with the standard prior, or its directory. An unconditional one gains the
            classes of `data`, and w = 1.2 as its default.
        out: A new or empty output directory.
        data: Examples of all the model's classes. The default is its training data.
        class_map: A mapping from the data's class names to the model's names or indices, or a
            JSON file of one. Classes that it omits are matched by name.
        **options: `flip`, `min_class_size`, and the fields of `DecodeSettings`.

    Returns:
        A copy of `model` that accepts `w`, which is also exported in `out`. At w = 1, its samples
        equal those of `model`.
    """
    workdir = open_job_workdir(out)
    model = resolve_model(model)
    provenance = read_provenance(model.spec, model.directory)
    settings = SteerSettings.parse_values({"flip": provenance.flip} | options, "option")
    if model.spec.prior_kind != "standard":
        raise PGuideError(
            f"This model has a learned prior (prior.kind={model.spec.prior_kind!r}), which w "
            "already steers. Sample from it with --w."
        )
    model, prepared = open_labeled_data(model, data, class_map, settings, provenance, {"w": 1.2})
    spec = model.spec.model_copy(update={"has_offsets": True})
    if spec.vectors:
        check_vector_space(prepared.dataset.train, spec.vectors, prepared.source)
        if "min_class_size" in options:
            raise PGuideError("min_class_size has no effect: this model has no classes. Remove it.")
    else:
        check_class_coverage(spec.class_names, prepared.dataset.train)

    with lock_job("steer", workdir, model, dump_job_settings(settings), prepared, provenance):
        source = prepared.convert_to_model_space(workdir.latent_directory).train
        flip, min_class_size = settings.flip, settings.min_class_size
        if spec.vectors:
            fit = regress_on_vectors(source, spec, flip)
            offsets = jnp.vstack([fit.slopes, (fit.intercept - fit.mean)[None]], dtype=jnp.float32)
        else:
            offsets = compute_mean_offsets(source, spec.shape, flip, min_class_size)
        result = finish_job(workdir, model, spec, model.weights._replace(offsets=offsets))
    logger.info(f"Saved the steered model to {workdir.root}. Guide it with w, such as w=1.2.")
    return result
