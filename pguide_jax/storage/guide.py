"""Adding the guide of autoguidance, a weaker network for the same task, to a model."""

import jax
import numpy as np

from pguide_jax.config.architectures import CustomArchitecture
from pguide_jax.errors import PGuideError
from pguide_jax.storage.export import StoredModel, compute_weights_fingerprint
from pguide_jax.storage.model_spec import ModelSpec

_GUIDE_HINT = "Pass an earlier snapshot, or a smaller model with the same data and prior settings."
_PRIOR_TOLERANCE = 1e-3


def attach_guide(model: StoredModel, guide: StoredModel) -> StoredModel:
    """Return `model` with the velocity network of `guide`, which must learn the same flow."""
    for name, spec in (("the model", model.spec), ("guide", guide.spec)):
        if spec.is_distilled or spec.is_flow_map:
            raise PGuideError(
                f"guide needs two undistilled models, but {name} is distilled. "
                "Pass --guide to `pguide distill` instead."
            )
    expected, actual = _describe_task(model.spec), _describe_task(guide.spec)
    if differences := [name for name in expected if actual[name] != expected[name]]:
        raise PGuideError(f"guide and the model differ in {differences[0]}. {_GUIDE_HINT}")
    priors = (jax.tree.leaves(stored.weights.prior) for stored in (model, guide))
    if not all(np.allclose(a, b, atol=_PRIOR_TOLERANCE) for a, b in zip(*priors, strict=True)):
        raise PGuideError(f"guide and the model start from different priors. {_GUIDE_HINT}")
    if len({compute_weights_fingerprint(stored.weights.params) for stored in (model, guide)}) == 1:
        raise PGuideError(f"guide has the model's own weights, so it has no effect. {_GUIDE_HINT}")
    architecture = guide.spec.architecture
    is_custom = isinstance(architecture, CustomArchitecture)
    if is_custom and architecture.model_dump() != model.spec.architecture.model_dump():
        raise PGuideError("A custom guide must have the model's own network. Pass a snapshot.")
    return model._replace(
        spec=model.spec.model_copy(update={"guide": architecture}),
        weights=model.weights._replace(guide=guide.weights.params),
    )


def _describe_task(spec: ModelSpec) -> dict[str, object]:
    return {
        "shape": spec.shape,
        "class_names": spec.class_names,
        "prior.widths": spec.vectors and spec.vectors.prior_widths,
        "the statistics of the vectors": spec.vectors,
        "prior.kind": spec.vectors and spec.prior_kind,
        "latents": spec.latents and spec.latents.model_dump(exclude={"vae"}),
        "label dropout or label_free": spec.conditioning,
    }
