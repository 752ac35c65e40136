"""How a model was produced.

`History` is stored in exports, which are shared, so it contains no local paths. `Provenance` stays
in workdirs and includes the location of the training data.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from pydantic import Field

from pguide_jax.config.decoding import DEFAULT_DECODING, DecodeSettings
from pguide_jax.config.schema import Schema
from pguide_jax.config.training import OptimizerName
from pguide_jax.data.registry import find_latent_manifest
from pguide_jax.data.source import NAME_PREFIXES
from pguide_jax.errors import PGuideError, wrap_errors
from pguide_jax.io.console import format_metric_warnings, logger
from pguide_jax.pretrained.dinov2 import POSITION_PROTOCOL
from pguide_jax.pretrained.hub import is_repository
from pguide_jax.storage.data_locations import find_export_data, find_training_data
from pguide_jax.storage.model_spec import ModelSpec

# The keys of metrics.json that an export stores.
_EVALUATION_KEYS = ("scores", "flags", "samples")
# The settings that may contain a local path.
_PATH_KEYS = (
    "source",
    "vae",
    "init_from",
    "init_class_map",
    "score_data",
    "reference",
    "resnet56",
    "inception",
    "dinov2",
)


class Provenance(Schema):
    """The data and training settings of a model, which each job inherits and stores.

    Empty values are unknown.
    """

    source: str
    location: str = ""  # `source` as an absolute path or a built-in name
    fingerprint: str = ""  # of the training split, in the model's space and classes
    latents: str = ""  # the directory of a latent cache of `source`
    class_map: dict[str, int | None] = Field(default_factory=dict)  # the most recent, in full
    class_map_fits_source: bool = False  # whether it was specified for the data of `fingerprint`
    decoding: DecodeSettings = DEFAULT_DECODING
    flip: bool = False
    optimizer: OptimizerName = "adam"
    learning_rate: float | None = None
    batch_size: int | None = None
    microbatch: int = 0

    @classmethod
    def from_spec(cls, spec: ModelSpec) -> Provenance:
        """Return the provenance of a model without a workdir: its data and its class map."""
        return cls(
            source=spec.data_source,
            location=find_export_data(spec),
            fingerprint=spec.data_fingerprint,
            class_map=spec.class_map,
            class_map_fits_source=spec.class_map_fits_source,
        )

    def attach_class_map(self, spec: ModelSpec) -> ModelSpec:
        """Return `spec` with this class map, so that its export matches classes in the same way."""
        fields = self.model_dump(include={"class_map", "class_map_fits_source"})
        return spec.model_copy(update=fields)

    def locate_data(self, spec: ModelSpec, workdir: Path, latent_directory: Path) -> Provenance:
        """Return a copy whose `location` and `latents` exist now, or are "" if not found.

        Args:
            spec: The model that this provenance describes.
            workdir: The run or job that stores this provenance.
            latent_directory: The latent cache of `workdir`, which need not exist.
        """

        def has_training_latents(directory: str) -> bool:
            manifest = find_latent_manifest(directory)
            return manifest is not None and manifest.train.fingerprint == self.fingerprint

        latents = next(filter(has_training_latents, (str(latent_directory), self.latents)), "")
        if self.fingerprint:
            location = find_training_data(self.source, self.location, workdir)
        else:  # The contents of the recorded path could not be verified.
            location = find_export_data(spec)
        return self.model_copy(update={"latents": latents, "location": location})


class History(Schema):
    """The commands that produced a model, and its evaluation."""

    # The settings of each command, oldest first: {"train": {...}}, {"distill": {...}} and so on.
    commands: tuple[dict[str, dict[str, Any]], ...] = ()
    evaluation: dict[str, Any] = Field(default_factory=dict)  # part of a metrics.json

    def append_command(self, command: str, settings: dict[str, Any]) -> History:
        """Return the history of the model that `command` derives, which has no evaluation yet."""
        return History(commands=(*self.commands, {command: strip_directories(settings)}))

    def attach_evaluation(self, path: Path, weights_sha256: str) -> History:
        """Return a copy with an evaluation, and log the warnings of its metrics.

        Args:
            path: A metrics.json, or its directory.
            weights_sha256: The fingerprint of the weights that must have been evaluated.
        """
        if not path.is_file():
            path /= "metrics.json"
        with wrap_errors(f"Cannot read {path}", "Set --scores to the --out of `pguide evaluate`."):
            metrics = json.loads(path.read_bytes())
            evaluation = {key: metrics[key] for key in _EVALUATION_KEYS}
            evaluated_sha256 = evaluation["samples"].get("weights_sha256")
            evaluation["flags"] = _collect_warnings(metrics)
        if evaluated_sha256 != weights_sha256:
            raise PGuideError(
                f"{path} was computed for different weights. Run `pguide evaluate` on this model."
            )
        for line in format_metric_warnings(evaluation["flags"].items()):
            logger.warning(line)
        return self.model_copy(update={"evaluation": evaluation})


def strip_directories(values: Any, key: str = "") -> Any:
    """Return nested settings with each local path reduced to its last component.

    Args:
        values: A dictionary of settings, or one value.
        key: The name of the setting, if `values` is one value.
    """
    if isinstance(values, dict):
        return {name: strip_directories(value, name) for name, value in values.items()}
    if key not in _PATH_KEYS or not isinstance(values, str):
        return values
    if values.startswith(NAME_PREFIXES) or (key == "vae" and is_repository(values)):
        return values
    return Path(values).name


def _collect_warnings(metrics: dict[str, Any]) -> dict[str, str]:
    """Return the warnings in a `metrics.json`, plus one for each outdated DINOv2 protocol."""
    warnings = {name: str(text) for name, text in metrics["flags"].items()}
    outdated_warning = (
        "Its DINOv2 features are not those that papers use. Run `pguide evaluate` again."
    )
    for name, protocol in metrics["protocols"].items():
        is_current = protocol.items() >= POSITION_PROTOCOL.items()
        if protocol.get("network") == "dinov2" and not is_current:
            warnings[name] = f"{warnings.get(name, '')} {outdated_warning}".lstrip()
    return warnings
