"""`run.json` and `job.json`: what a workdir was started with, and what may change on resume."""

import fnmatch
from typing import Any, NamedTuple, Self

from pydantic import Field

from pguide_jax.config.architectures import AnyArchitecture, CustomArchitecture
from pguide_jax.config.decoding import DecodeSettings
from pguide_jax.config.schema import Schema, describe_changes, flatten_mapping
from pguide_jax.config.training import Settings
from pguide_jax.data.shuffling import ShuffleVersion
from pguide_jax.io.paths import HUB_PREFIX
from pguide_jax.io.records import Record
from pguide_jax.storage.model_spec import ModelSpec
from pguide_jax.storage.provenance import History, Provenance

# The config keys that may change when a run resumes. The data and the VAE are compared by
# fingerprint, so their paths may change.
_MUTABLE_KEYS = (
    "data.source",
    "data.vae",
    *(f"data.{name}" for name in DecodeSettings.model_fields),
    "train.steps",
    "train.*checkpoint*",
    "train.microbatch",
    "train.remat",
    "train.fsdp",
    "precision",
    "baseline",
    "sample.*",
    "log.*",
)
# Stage 1 does not read these, so they may change until stage 2 has a checkpoint.
_STAGE_2_KEYS = ("model.*", "train.*")


class Progress(NamedTuple):
    """The results of `train` that a workdir already contains."""

    flow_step: int  # of the newest checkpoint of stage 2, or 0
    has_prior_checkpoint: bool
    has_snapshots: bool


class ObjectiveIdentity(Schema):
    """What identifies a user-defined objective, from `objectives.custom.describe_objective`.

    Attributes:
        name: The name of its class.
        values: Each constant that it holds or refers to, by path.
        code: The hash of the bytecode of each function, by path.
        interpreter: The Python version. Hashes in `code` are comparable only within one version.
    """

    name: str
    values: dict[str, str]
    code: dict[str, str]
    interpreter: str


class Run(Record):
    """`run.json`, the record of `train`. Its format version also covers the checkpoints."""

    FILE = "run.json"
    VERSION = 1

    settings: Settings
    data_fingerprint: str
    model: ModelSpec
    shuffle_version: ShuffleVersion = 1
    locations: dict[str, str] = Field(default_factory=dict)  # the absolute form of each data path
    objective: ObjectiveIdentity | None = None  # None for the default objective

    @property
    def history(self) -> History:
        """The history that the run's exports store."""
        settings = self.settings.model_dump(mode="json")
        if self.objective:
            settings["objective"] = self.objective.name
        return History().append_command("train", settings)

    @property
    def provenance(self) -> Provenance:
        """The data and training settings that later commands take their defaults from."""
        data, train = self.settings.data, self.settings.train
        return Provenance(
            source=data.source,
            location=self.locations.get(data.source, ""),
            fingerprint=self.data_fingerprint,
            decoding=data.resolve_decoding(),
            flip=data.flip,
            optimizer=train.optimizer,
            learning_rate=train.learning_rate,
            batch_size=train.batch_size,
            microbatch=train.microbatch,
        )

    def dump_host_independent_fields(self) -> dict[str, Any]:
        """Return the fields that must be equal on all hosts."""
        return self.model_dump(exclude={"locations"})

    def has_fixed_data_order(self, progress: Progress) -> bool:
        """Return whether a resume must keep this record's `shuffle_version`."""
        return progress.flow_step > 0 or progress.has_snapshots

    def find_resume_conflicts(self, stored: Self, progress: Progress) -> list[str]:
        """Return one phrase for each reason that this run cannot resume the `stored` one."""
        mutable_keys: tuple[str, ...]
        if progress.flow_step:
            mutable_keys = _MUTABLE_KEYS
        elif progress.has_snapshots:  # Only an identical run may overwrite them.
            mutable_keys = tuple(key for key in _MUTABLE_KEYS if key != "train.steps")
        elif progress.has_prior_checkpoint:
            mutable_keys = _MUTABLE_KEYS + _STAGE_2_KEYS
        else:  # The previous attempt failed before it saved any weights.
            return []

        def is_mutable(key: str) -> bool:
            return any(fnmatch.fnmatchcase(key, pattern) for pattern in mutable_keys)

        before, after = (dict(flatten_mapping(run.settings.model_dump())) for run in (stored, self))
        if after["train.init_from"] == HUB_PREFIX + before["train.init_from"]:
            del before["train.init_from"]  # Release 0.1.0 stored a repository without the prefix.
        conflicts = describe_changes(before, after, is_mutable)
        if stored.data_fingerprint != self.data_fingerprint:
            conflicts.append(f"the data differs from the training data ({before['data.source']})")
        if not conflicts and "model.*" not in mutable_keys:
            conflicts += _describe_network_change(
                stored.model.architecture, self.model.architecture
            )
            conflicts += _describe_objective_change(stored.objective, self.objective)
        if self.settings.train.steps < progress.flow_step:
            conflicts.append(
                f"train.steps is {self.settings.train.steps}, but the run is already at step "
                f"{progress.flow_step}"
            )
        return conflicts


class Job(Record):
    """`job.json`, the record of a command that derives a new model from a trained one."""

    FILE = "job.json"
    VERSION = 1

    command: str
    settings: dict[str, Any]
    model_fingerprint: str
    data_source: str
    data_fingerprint: str
    origin: Provenance  # read it as `provenance`; this name is the stored key
    shuffle_version: ShuffleVersion = 1

    @property
    def provenance(self) -> Provenance:
        """The data and training settings that later commands take their defaults from."""
        return self.origin

    def dump_host_independent_fields(self) -> dict[str, Any]:
        """Return the fields that must be equal on all hosts."""
        return self.model_dump(exclude={"origin": {"location"}})

    def has_fixed_data_order(self, progress: Progress) -> bool:
        """Return True: a job always keeps the `shuffle_version` that it was started with."""
        return True

    def find_resume_conflicts(self, stored: Self, progress: Progress) -> list[str]:
        """Return one phrase for each reason that this job cannot resume the `stored` one.

        The only permitted change is an increase of `steps`, regardless of `progress`.
        """
        if stored.command != self.command:
            return [f"it was created by `pguide {stored.command}`, not `pguide {self.command}`"]
        before, after = stored.settings, self.settings
        conflicts = describe_changes(
            before, after, lambda key: key == "steps" and after[key] > before[key]
        )
        if stored.model_fingerprint != self.model_fingerprint:
            conflicts.append("the model differs from the one that the job was started with")
        if stored.data_fingerprint != self.data_fingerprint:
            conflicts.append(f"the data differs from {stored.data_source}")
        return conflicts


def _describe_objective_change(
    before: ObjectiveIdentity | None, after: ObjectiveIdentity | None
) -> list[str]:
    old_name, new_name = (
        identity.name if identity else "the default" for identity in (before, after)
    )
    if old_name != new_name:
        return [f"the objective was {old_name} and is now {new_name}"]
    if not (before and after):
        return []
    changes = describe_changes(before.values, after.values, lambda _: False)
    if before.interpreter == after.interpreter:
        paths = sorted({path for path, _ in before.code.items() ^ after.code.items()})
        changes += [f"the code of {path} has changed" for path in paths]
    return changes


def _describe_network_change(before: AnyArchitecture, after: AnyArchitecture) -> list[str]:
    if isinstance(before, CustomArchitecture) and isinstance(after, CustomArchitecture):
        mismatch = before.describe_mismatch(after)
    else:
        mismatch = "" if before == after else str(after)
    return [f"the network was {before} and is now {mismatch}"] if mismatch else []
