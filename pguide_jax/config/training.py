"""The keys of a training config, and the settings of the other commands that train."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from pguide_jax.config.architectures import Architecture, DiTArchitecture, Width
from pguide_jax.config.decoding import DecodeSettings
from pguide_jax.config.evaluation import DEFAULT_SAMPLE_COUNT, ClassifierName, ImageCount, Metrics
from pguide_jax.config.image_size import ImageSizeSetting, get_sides
from pguide_jax.config.sampling import (
    BatchSize,
    Capabilities,
    Conditioning,
    Precision,
    PriorKind,
    SampleSettings,
)
from pguide_jax.config.schema import PathText, Schema
from pguide_jax.errors import PGuideError

Seed = Annotated[int, Field(ge=0, lt=2**32, description="The random seed")]
NoiseSeed = Annotated[Seed, Field(description="The seed of the noise")]
Steps = Annotated[int, Field(ge=1, le=10**9)]
TimeDistribution = Literal["uniform", "logit_normal"]
OptimizerName = Literal["adam", "muon"]
Interval = Annotated[int, Field(ge=0)]  # in steps; 0 is never

USER_SECTION = "user"  # the config section for user-defined keys
DEFAULT_SEED = 0

_InheritedFlip = Annotated[
    bool, Field(description="Flip images horizontally (default: as in the model's training)")
]
_MinClassSize = Annotated[
    int, Field(ge=1, description="Classes with fewer examples are shrunk toward the null prior")
]


class DataSettings(DecodeSettings):
    """The training data."""

    source: PathText = Field(
        default="mnist_subset",
        description="A path, hf:OWNER/NAME, tfds:NAME or a dataset name; see docs/data.md",
    )
    image_size: ImageSizeSetting = Field(
        default=32, description="The size that images are resized to: SIDE or HEIGHT,WIDTH"
    )
    channels: Literal[1, 3] = Field(default=3, description="The number of color channels")
    flip: bool = Field(default=False, description="Flip images horizontally at random")
    vae: PathText = Field(
        default="", description="Train on the latents of this Hugging Face repository or directory"
    )

    @property
    def shape(self) -> tuple[int, int, int]:
        """The height, width and channel count of an image."""
        return *get_sides(self.image_size), self.channels


class PriorSettings(Schema):
    """Stage 1, which fits the prior. The keys from `widths` on apply to `fit="network"`."""

    kind: PriorKind = Field(
        default="gaussian",
        description="N(0, I), a mean per class, or a mean and a standard deviation per class",
    )
    fit: Literal["network", "moments"] = Field(
        default="moments",
        description="Compute the exact optimum, or approach it with the paper's network",
    )
    min_std: float = Field(
        default=0.05, ge=1e-4, le=1, description="The minimum σ, also after steering"
    )
    min_class_size: _MinClassSize = 10
    widths: tuple[Width, ...] = Field(
        default=(64, 128, 128, 64),
        min_length=1,
        description="The channels of the network's residual blocks",
    )
    steps: Steps = Field(default=500, description="The number of training steps")
    batch_size: BatchSize = Field(
        default=64, description="The number of classes per step, or of examples with vectors"
    )
    learning_rate: PositiveFloat = Field(default=2e-3, description="The peak learning rate")

    @property
    def optimizer_settings(self) -> "OptimizerSettings":
        """The optimizer of the network."""
        return OptimizerSettings(
            learning_rate=self.learning_rate,
            steps=self.steps,
            warmup_steps=self.steps // 10,
            schedule="linear",
            beta2=0.95,
            ema_decay=0,
        )


class OptimizerSettings(Schema):
    """The optimizer, its learning rate schedule and the EMA of the weights."""

    optimizer: OptimizerName = Field(
        default="adam",
        description="The optimizer; muon updates the kernels inside blocks, and Adam the rest",
    )
    learning_rate: PositiveFloat = Field(default=2e-4, description="The peak learning rate")
    warmup_steps: int = Field(default=5_000, ge=0, description="The number of linear warm-up steps")
    schedule: Literal["constant", "linear", "cosine"] = Field(
        default="constant",
        description="The learning rate after warm-up; linear and cosine end at 0",
    )
    beta2: float = Field(default=0.999, gt=0, lt=1, description="Adam's second-moment decay")
    weight_decay: NonNegativeFloat = Field(
        default=0.0, description="The decoupled weight decay of all parameters"
    )
    clip_norm: NonNegativeFloat = Field(
        default=1.0, description="The maximum global gradient norm; 0 disables clipping"
    )
    ema_decay: float = Field(
        default=0.9999, ge=0, lt=1, description="The decay of the EMA of the weights"
    )
    steps: Steps = Field(default=400_000, description="The number of training steps")
    trainable: Literal["all", "conditioning"] = Field(
        default="all",
        description="Update all parameters, or only those of embeddings, modulations and norms",
    )

    @classmethod
    def create_short_schedule(
        cls, learning_rate: float, steps: int, optimizer: OptimizerName = "adam"
    ) -> Self:
        """Return settings for a few thousand `steps`, with a linear decay from `learning_rate`."""
        return cls(
            optimizer=optimizer,
            learning_rate=learning_rate,
            steps=steps,
            warmup_steps=min(steps // 10, 1_000),
            schedule="linear",
            beta2=0.99,
            ema_decay=0.99,
        )


class TrainSettings(OptimizerSettings):
    """Stage 2, which trains the velocity network."""

    batch_size: BatchSize = Field(default=128, description="The batch size over all devices")
    times: TimeDistribution = Field(default="uniform", description="The distribution of t")
    label_dropout: float = Field(
        default=0.1, ge=0, lt=1, description="The fraction of labels replaced by the null label"
    )
    label_free: bool = Field(default=False, description="Replace every label by the null label")
    init_from: PathText = Field(
        default="", description="An export or a workdir to initialize the weights from"
    )
    init_class_map: PathText = Field(
        default="", description="A JSON class map from the data to that model"
    )
    checkpoint_every: Steps = Field(default=5_000, description="The checkpoint interval in steps")
    keep_checkpoints: int = Field(
        default=2, ge=1, description="The number of checkpoints to retain"
    )
    microbatch: int = Field(
        default=0,
        ge=0,
        description="The maximum number of examples on one device at a time; 0 is no limit",
    )
    remat: bool = Field(default=False, description="Recompute each block in the backward pass")
    fsdp: bool = Field(
        default=False, description="Shard the weights, EMA and optimizer state over the devices"
    )

    @property
    def conditioning(self) -> Conditioning:
        """The labels that the velocity network is trained on."""
        if self.label_free:
            return "label_free"
        return "both" if self.label_dropout else "labels"


class ExecutionSettings(Schema):
    """The options of a job that do not affect its result, and so may change when it resumes."""

    checkpoint_every: Steps = Field(
        default=1_000, description="The number of steps between checkpoints"
    )
    fsdp: bool = Field(
        default=False,
        description="Shard the parameters, their EMA and the optimizer state over the devices",
    )


class ClassifierSettings(DecodeSettings, ExecutionSettings):
    """The options of `train_classifier`, which trains a classifier for guidance."""

    seed: Seed = DEFAULT_SEED
    steps: Steps = Field(default=3_000, description="The number of training steps")
    batch_size: BatchSize = Field(default=64, description="The batch size over all devices")
    width: Width = Field(default=32, description="The number of channels of the first level")
    flip: _InheritedFlip = False
    learning_rate: PositiveFloat = Field(default=2e-3, description="The peak learning rate")


class SteerSettings(DecodeSettings):
    """The options of `steer`, which adds class means to a model with the standard prior."""

    flip: _InheritedFlip = False
    min_class_size: _MinClassSize = 10


class LogSettings(Schema):
    """The logging, previews, snapshots and evaluations during training."""

    every: Steps = Field(default=100, description="The logging interval in steps")
    held_out_every: Interval = Field(
        default=5_000, description="The interval of the held-out loss in steps; 0 disables it"
    )
    held_out_batches: Steps = Field(
        default=8, description="The maximum number of batches per held-out loss"
    )
    preview_every: Interval = Field(
        default=10_000, description="The interval of preview grids in steps; 0 disables them"
    )
    preview_rows: int = Field(
        default=8, ge=1, le=64, description="The number of rows of the previews and of samples.png"
    )
    snapshot_every: Interval = Field(
        default=50_000, description="The interval of EMA exports in steps; 0 disables them"
    )
    score_every: Interval = Field(
        default=0, description="The interval of evaluations in steps; 0 disables them"
    )
    score_metrics: Metrics = Field(
        default=("classifier",), description="The metrics of each evaluation"
    )
    score_num: ImageCount = Field(
        default=DEFAULT_SAMPLE_COUNT, description="The number of samples per evaluation"
    )
    score_num_reference: int = Field(
        default=0, ge=0, description="The number of real images to compare with; 0 is all"
    )
    score_classifier: ClassifierName = Field(
        default="auto", description="The classifier of each evaluation"
    )
    score_data: PathText = Field(
        default="", description="The real images, if data.source is a latent cache"
    )


class Settings(Schema):
    """A complete, validated training config."""

    seed: Seed = DEFAULT_SEED
    precision: Precision = Field(default="auto", description="The dtype of matmuls")
    baseline: bool = Field(
        default=False, description="Also train plain flow matching with the same network and budget"
    )
    data: DataSettings = DataSettings()
    prior: PriorSettings = PriorSettings()
    model: Architecture = DiTArchitecture()
    train: TrainSettings = TrainSettings()
    sample: SampleSettings = SampleSettings()
    log: LogSettings = LogSettings()

    @property
    def sampling(self) -> SampleSettings:
        """The sampling defaults to store, with w = 1 if the prior cannot be steered."""
        if self.prior.kind == "standard":
            return self.sample.model_copy(update={"w": 1.0})
        return self.sample

    @model_validator(mode="before")
    @classmethod
    def _remove_user_section(cls, values: object) -> object:
        """Exclude the user-defined keys, which act only through references and are not stored."""
        if isinstance(values, Mapping):
            return {key: value for key, value in values.items() if key != USER_SECTION}
        return values

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.train.label_free and self.prior.kind == "standard":
            raise PGuideError(
                "train.label_free=True needs a class-conditional prior, "
                "so prior.kind must be 'mean' or 'gaussian'"
            )
        if self.train.init_class_map and not self.train.init_from:
            raise PGuideError(
                f"train.init_class_map={self.train.init_class_map!r} has no effect without "
                "train.init_from. Set both or neither"
            )
        if self.train.trainable != "all" and not self.train.init_from:
            raise PGuideError(
                f"train.trainable={self.train.trainable!r} would leave most parameters random. "
                "Set train.init_from, or set train.trainable to 'all'"
            )
        self.sampling.check_compatibility(Capabilities(self.prior.kind, self.train.conditioning))
        return self
