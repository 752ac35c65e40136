"""The model card: an export's README, in the Hugging Face format."""

import importlib.metadata
import json

from pguide_jax import __version__
from pguide_jax.storage.model_spec import ModelSpec
from pguide_jax.storage.provenance import History, strip_directories

FILE = "README.md"
_LIBRARIES = ("jax", "flax", "orbax-checkpoint")
_MAX_LISTED_CLASSES = 100
_MODEL_KEYS = ("architecture", "shape", "prior_kind", "latents", "sampling")
_HEADER = (
    "---\nlibrary_name: pguide-jax\ntags: [jax, flow-matching, image-generation]\n---\n\n"
    "# A conditional flow-matching model\n\n"
    "Made with pguide-jax, which implements [P-Guide](https://arxiv.org/abs/2605.06124).\n"
)
_USAGE = (
    "```python\nimport pguide_jax\n\n"
    'model = pguide_jax.load("this directory, or hf:OWNER/NAME")\n'
    "images = model.sample({}, seed=0)\n```"
)


def format_model_card(spec: ModelSpec, step: int, history: History, scale_name: str | None) -> str:
    """Return the model card as Markdown.

    Args:
        spec: The model.
        step: Its training step, or 0 for an imported model.
        history: The commands that produced it, and its evaluation.
        scale_name: The option that the compiled sampler's scale sets, or None without a sampler.
    """
    versions = {"pguide-jax": __version__}
    versions |= {name: importlib.metadata.version(name) for name in _LIBRARIES}
    data = {
        "source": spec.data_source,
        "examples": sum(spec.class_counts),
        "classes": len(spec.class_names),
        "first_classes": spec.class_names[:_MAX_LISTED_CLASSES],
    }
    argument, input_description = "[0]", "int32 labels"
    if spec.vectors:
        argument = "conditions=model.sample_conditions(1)"
        input_description = f"float32 vectors of length {spec.vector_size}"
        data = {key: data[key] for key in ("source", "examples")}
        data["vector_size"] = spec.vector_size
        if spec.vectors.columns:
            data["vector_columns"] = spec.vectors.columns
    if step == 0:  # The class counts of an imported model are placeholders.
        del data["examples"]
    values = spec.model_dump(mode="json")
    model = {"step": step} | strip_directories({key: values[key] for key in _MODEL_KEYS})

    sections = {"Use": _USAGE.format(argument)}
    if spec.is_flow_map:
        sections["Flow map"] = (
            "With the solver `flow_map`, each step is one network pass. The defaults are "
            f"`steps={spec.sampling.steps}` and `w_distill={spec.sampling.w_distill:g}`; "
            f"`w_distill` was trained from {spec.min_w_distill:g} to {spec.max_w_distill:g}."
        )
    if scale_name:
        sections["Without the package"] = (
            "`sampler.jax` is the complete sampler, for `jax.export.deserialize` in JAX "
            f"{versions['jax']} or newer. Call it with {input_description}, a uint32 seed and a "
            f"float32 scale, which is `{scale_name}`."
        )
    sections |= {
        "Data": _format_json_block(data),
        "Model": _format_json_block(model),
        "Scores": _format_json_block(history.evaluation) if history.evaluation else "Not measured.",
        "Config": _format_json_block(history.commands) if history.commands else "Not known.",
        "Versions": _format_json_block(versions),
    }
    return _HEADER + "".join(f"\n## {title}\n\n{text}\n" for title, text in sections.items())


def _format_json_block(values: object) -> str:
    # JSON escapes newlines, so a class name cannot close the code fence and inject markup.
    return f"```json\n{json.dumps(values, indent=2)}\n```"
