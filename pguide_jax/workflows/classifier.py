"""`pguide classifier`: training the classifier that classifier guidance needs."""

import os
from typing import Any

from pguide_jax.config.architectures import ClassifierArchitecture
from pguide_jax.config.sampling import SampleSettings
from pguide_jax.config.training import ClassifierSettings
from pguide_jax.data.class_mapping import ClassMap
from pguide_jax.io.console import logger
from pguide_jax.runtime.sharding import check_batch_size
from pguide_jax.sampling.model import Model, resolve_model
from pguide_jax.storage.export import ClassifierWeights
from pguide_jax.storage.loading import read_provenance
from pguide_jax.training.objectives.classifier import create_classifier_stage
from pguide_jax.workflows.jobs import (
    dump_job_settings,
    finish_job,
    lock_job,
    open_job_workdir,
    run_job_stage,
)
from pguide_jax.workflows.new_classes import open_labeled_data


def train_classifier(
    model: Model | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    data: str | os.PathLike[str] | None = None,
    class_map: ClassMap | None = None,
    **options: Any,
) -> Model:
    """Train a classifier of noisy inputs for `model`. Calling it again resumes the training.

    Args:
        model: A model with the standard prior, or its directory. An unconditional one gains the
            classes of `data`, and `w_classifier` = 2 as its default.
        out: A new or empty output directory.
        data: A source with the model's classes. The default is its training data.
        class_map: As for `steer`.
        **options: The classifier's `steps`, `batch_size`, `width`, `flip`, `learning_rate` and
            `seed`; `fsdp` and `checkpoint_every`; and the fields of `DecodeSettings`.

    Returns:
        A copy of `model` that accepts `w_classifier`, which is also exported in `out`.
    """
    workdir = open_job_workdir(out)
    model = resolve_model(model)
    model.spec.require_classes("Classifier guidance")
    provenance = read_provenance(model.spec, model.directory)
    settings = ClassifierSettings.parse_values(
        {"flip": provenance.flip} | options, "classifier option"
    )
    capabilities = model.spec.capabilities._replace(has_classifier=True, has_labels=True)
    SampleSettings(w_classifier=2, classifier_base="label").check_compatibility(capabilities)
    check_batch_size(settings.batch_size, "batch_size")
    model, prepared = open_labeled_data(
        model, data, class_map, settings, provenance, {"w_classifier": 2.0}
    )
    spec = model.spec.model_copy(
        update={"classifier": ClassifierArchitecture(width=settings.width)}
    )
    if spec.conditioning != "both":  # The network has only one field.
        sampling = spec.sampling.model_copy(update={"classifier_base": "label"})
        spec = spec.model_copy(update={"sampling": sampling})

    job_settings = dump_job_settings(settings)
    with lock_job("classifier", workdir, model, job_settings, prepared, provenance) as job:
        dataset = prepared.convert_to_model_space(workdir.latent_directory)
        stage = create_classifier_stage(dataset.train, spec, settings, job.shuffle_version)
        state = run_job_stage(stage, workdir, dataset.held_out, settings, job.shuffle_version)
        weights = model.weights._replace(classifier=ClassifierWeights(state.ema, state.frozen))
        result = finish_job(workdir, model, spec, weights)
    logger.info(f"Saved the model and classifier to {workdir.root}. Guide it with w_classifier.")
    return result
