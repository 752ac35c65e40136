"""The pipelines of diffusers: a network, its noise schedule and possibly a VAE."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from pguide_jax.config.sampling import Conditioning, SampleSettings
from pguide_jax.config.solvers import select_time_grid
from pguide_jax.errors import PGuideError, wrap_errors
from pguide_jax.io.paths import HUB_PREFIX
from pguide_jax.models.networks import create_abstract_params
from pguide_jax.pretrained import hub, vae_loading
from pguide_jax.pretrained.converters.base import ExternalModel, ImportRequest
from pguide_jax.pretrained.converters.diffusers_configs import (
    DiTConfig,
    SchedulerConfig,
    UNetConfig,
)
from pguide_jax.pretrained.converters.diffusers_networks import convert_dit, convert_unet
from pguide_jax.pretrained.converters.state_dict import read_state_dict
from pguide_jax.pretrained.torch_checkpoint import convert_to_flax

_CONFIGS: dict[str, type[UNetConfig | DiTConfig]] = {
    "UNet2DModel": UNetConfig,
    "DiTTransformer2DModel": DiTConfig,
    "Transformer2DModel": DiTConfig,
}
_COMPONENTS = ("unet", "transformer", "scheduler", "vae")
_WEIGHT_FILES = ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin")
_DEFAULT_STEPS = 20


def convert_diffusers(request: ImportRequest) -> ExternalModel:
    """Convert a pipeline with a `UNet2DModel` or a `DiTTransformer2DModel`.

    The configs are checked before any weights are downloaded.
    """
    if request.heads is not None:
        raise PGuideError(f"config.json has the head count. Remove --heads={request.heads}.")
    root = _resolve_directory(request.checkpoint, "*.json")
    network_path = _find_file(root, hub.CONFIG_FILE, ("unet", "transformer", ""))
    config = _read_network_config(network_path)
    has_vae = "vae" in _read_component_names(root)
    scheduler_path = _find_file(root, "scheduler_config.json", ("scheduler", ""))
    values = _read_json(scheduler_path)
    subject = f"or unsupported {values.get('_class_name', 'scheduler')} in {scheduler_path}"
    parameterization = SchedulerConfig.parse_values(values, subject).create_parameterization()
    assert parameterization.schedule

    weights_path = _resolve_weights(request.checkpoint, network_path.parent.relative_to(root))
    tensors = read_state_dict(str(weights_path)).tensors
    if isinstance(config, UNetConfig):
        architecture, shape, renames = convert_unet(config, tensors)
    else:
        architecture, shape, renames = convert_dit(config, tensors)
    architecture = architecture.model_copy(update={"parameterization": parameterization})
    architecture.check_shape(shape)

    conditioning: Conditioning = "label_free"
    class_count = 1
    if "label.table" in tensors:
        # A DiT's last row is its null label. A U-Net's is only if `num_classes` excludes it.
        row_count = len(tensors["label.table"])
        has_null_label = isinstance(config, DiTConfig) or request.num_classes == row_count - 1
        conditioning, class_count = (
            ("both", row_count - 1) if has_null_label else ("labels", row_count)
        )
    target = create_abstract_params(architecture, class_count, shape)
    table = np.zeros(target["label"]["table"].shape, np.float32)
    rows = tensors.get("label.table", table)
    tensors["label.table"] = np.concatenate([rows, table[len(rows) :]])

    if has_vae:
        _resolve_directory(request.checkpoint, f"vae/{vae_loading.WEIGHTS}")
    return ExternalModel(
        architecture,
        shape,
        class_count,
        conditioning,
        convert_to_flax(tensors, renames, target, request.problem),
        SampleSettings(steps=_DEFAULT_STEPS, time_grid=select_time_grid(parameterization.schedule)),
        vae=str(root / "vae") if has_vae else None,
    )


def _resolve_directory(checkpoint: str, pattern: str) -> Path:
    """Return the pipeline's directory. From Hugging Face, download the files of `pattern`."""
    if checkpoint.startswith(HUB_PREFIX):
        return hub.download_files(checkpoint, pattern)
    if not (directory := Path(checkpoint).expanduser()).is_dir():
        raise PGuideError(
            f"{checkpoint} is not a directory. Set --checkpoint to the directory of a pipeline's "
            f"save_pretrained, or to {HUB_PREFIX}OWNER/NAME."
        )
    return directory


def _resolve_weights(checkpoint: str, subdirectory: Path) -> Path:
    for name in _WEIGHT_FILES:
        relative_path = (subdirectory / name).as_posix()
        if (path := _resolve_directory(checkpoint, relative_path) / relative_path).is_file():
            return path
    raise PGuideError(
        f"{checkpoint} has neither {' nor '.join(_WEIGHT_FILES)}. Save the network in one file, "
        "without a variant."
    )


def _find_file(root: Path, name: str, subdirectories: tuple[str, ...]) -> Path:
    paths = [Path(subdirectory, name) for subdirectory in subdirectories]
    for path in paths:
        if (root / path).is_file():
            return root / path
    raise PGuideError(
        f"{root} has none of {', '.join(map(str, paths))}. Set --checkpoint to a complete "
        "pipeline, with its network and its scheduler."
    )


def _read_json(path: Path) -> dict[str, Any]:
    with wrap_errors(f"Cannot read {path}", "Download it again."):
        return dict(json.loads(path.read_bytes()))


def _read_network_config(path: Path) -> UNetConfig | DiTConfig:
    values = _read_json(path)
    if (class_name := values.get("_class_name")) not in _CONFIGS:
        raise PGuideError(
            f"Unsupported _class_name {class_name!r} in {path}. Use a UNet2DModel or a "
            "DiTTransformer2DModel."
        )
    return _CONFIGS[class_name].parse_values(values, f"or unsupported {class_name} in {path}")


def _read_component_names(root: Path) -> set[str]:
    """Return the pipeline's components, and reject any that is not in `_COMPONENTS`."""
    path = root / "model_index.json"
    entries = _read_json(path) if path.is_file() else {}
    names = {name for name, value in entries.items() if isinstance(value, list) and all(value)}
    if unsupported := sorted(names - set(_COMPONENTS)):
        raise PGuideError(
            f"Unsupported components {', '.join(unsupported)} in {path}. A pipeline can have only "
            f"{', '.join(_COMPONENTS)}."
        )
    return names
