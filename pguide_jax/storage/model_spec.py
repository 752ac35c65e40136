"""The description of a model: everything except its weights."""

from pathlib import Path
from typing import Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from pguide_jax.config.architectures import (
    AnyArchitecture,
    ClassifierArchitecture,
    CustomArchitecture,
    format_backbone_kinds,
)
from pguide_jax.config.sampling import (
    LABEL_SCALES,
    Capabilities,
    Conditioning,
    PriorKind,
    SampleSettings,
    SamplingPrecision,
    SolverSettings,
)
from pguide_jax.config.schema import Schema
from pguide_jax.config.solvers import select_time_grid
from pguide_jax.config.training import Settings
from pguide_jax.config.vector_space import VECTOR_CLASS, VectorSpace
from pguide_jax.data.source import NAME_PREFIXES, UNLABELED_CLASS
from pguide_jax.data.sources.latents import LatentSpace
from pguide_jax.errors import PGuideError
from pguide_jax.models.custom import Network, describe_network

Shape = tuple[int, int, int] | tuple[int]


class ModelSpec(Schema):
    """A model's architecture, classes, prior type and sampling defaults."""

    architecture: AnyArchitecture
    shape: tuple[PositiveInt, PositiveInt, PositiveInt] | tuple[PositiveInt]
    latents: LatentSpace | None = None
    classifier: ClassifierArchitecture | None = None
    guide: AnyArchitecture | None = None  # of autoguidance
    has_offsets: bool = False
    max_w_distill: float = Field(default=1.0, ge=1)
    min_w_distill: float = Field(default=1.0, ge=1)
    is_flow_map: bool = False
    # The teacher's solver, which a flow map uses in calls that need its velocity.
    velocity_solver: SolverSettings | None = None
    class_names: tuple[str, ...] = Field(min_length=1)
    class_counts: tuple[NonNegativeInt, ...]
    vectors: VectorSpace | None = Field(default=None, exclude_if=lambda space: space is None)
    prior_kind: PriorKind
    min_std: PositiveFloat
    conditioning: Conditioning
    precision: SamplingPrecision
    sampling: SampleSettings
    data_source: str
    data_fingerprint: str = ""  # of the training split, in the model's space; empty if unknown
    # As in `Provenance`, for an export outside its workdir.
    class_map: dict[str, int | None] = Field(default_factory=dict)
    class_map_fits_source: bool = False

    @classmethod
    def from_settings(
        cls,
        settings: Settings,
        class_names: tuple[str, ...],
        class_counts: tuple[int, ...],
        architecture: AnyArchitecture | None = None,
        shape: Shape | None = None,
        latents: LatentSpace | None = None,
        data_fingerprint: str = "",
        vectors: VectorSpace | None = None,
    ) -> Self:
        """Return the spec of the model that `settings` trains.

        Args:
            settings: The training config.
            class_names: The name of each class, in label order.
            class_counts: The number of training examples of each class.
            architecture: Overrides `settings.model`.
            shape: The shape of one state. Overrides `settings.data.shape`.
            latents: The latent space, or None for a model of pixels or points.
            data_fingerprint: The fingerprint of the training split, or "" if unknown.
            vectors: The space of the vectors that replace the classes, if any.
        """
        source, sampling = settings.data.source, settings.sampling
        if vectors:
            class_names, class_counts = (VECTOR_CLASS,), (sum(class_counts),)
        if class_names == (UNLABELED_CLASS,):
            sampling = sampling.model_copy(update=dict.fromkeys(LABEL_SCALES, 1.0))
        architecture = architecture or settings.model
        parameterization = architecture.parameterization
        if parameterization and parameterization.schedule and sampling.time_grid == "uniform":
            time_grid = select_time_grid(parameterization.schedule)
            sampling = sampling.model_copy(update={"time_grid": time_grid})
        return cls(
            architecture=architecture,
            shape=shape or settings.data.shape,
            latents=latents,
            class_names=class_names,
            class_counts=class_counts,
            vectors=vectors,
            prior_kind=settings.prior.kind,
            min_std=settings.prior.min_std,
            conditioning=settings.train.conditioning,
            precision=settings.precision,
            sampling=sampling,
            # Exports are shared, so they store the data's name without its parent directories.
            data_source=source if source.startswith(NAME_PREFIXES) else Path(source).name,
            data_fingerprint=data_fingerprint,
        )

    @property
    def capabilities(self) -> Capabilities:
        """The properties that determine which guidance methods apply."""
        return Capabilities(
            self.prior_kind,
            self.conditioning,
            self.classifier is not None,
            self.has_offsets,
            self.max_w_distill,
            self.min_w_distill,
            self.is_flow_map,
            has_labels=self.class_names != (UNLABELED_CLASS,),
            has_guide=self.guide is not None,
        )

    @property
    def vector_size(self) -> int:
        """The length of a vector condition, or 0 for a class-conditional model."""
        return self.vectors.size if self.vectors else 0

    def describe_conditions(self) -> str:
        """Return a phrase such as "10 classes" or "vectors of length 384"."""
        if self.vectors:
            return f"vectors of length {self.vector_size:,}"
        return f"{len(self.class_names):,} classes"

    def require_classes(self, subject: str) -> None:
        """Reject a model that is conditioned on vectors, because `subject` needs classes."""
        if self.vectors:
            raise PGuideError(
                f"{subject} needs classes, but this model is conditioned on vectors. Use a "
                "class-conditional model."
            )

    @property
    def is_distilled(self) -> bool:
        """Whether the network accepts `w_distill`."""
        return self.max_w_distill > 1

    def clip_w_distill(self, scale: float) -> float:
        """Return the `w_distill` nearest to `scale` in the range that the model was trained on."""
        return float(min(max(scale, self.min_w_distill), self.max_w_distill))

    @property
    def generates_points(self) -> bool:
        """Whether samples are float vectors instead of images."""
        return len(self.shape) == 1

    @property
    def generates_pixels(self) -> bool:
        """Whether the state is itself an image."""
        return not (self.generates_points or self.latents)

    @property
    def image_shape(self) -> tuple[int, ...]:
        """The shape of a decoded sample, which differs from `shape` for a latent model."""
        if self.latents is None:
            return self.shape
        return *(side * self.latents.factor for side in self.shape[:2]), 3

    def attach_network(self, network: Network | None) -> Self:
        """Return a copy with the custom `network`, which must match the stored description."""
        if network is None:
            return self
        if not isinstance(self.architecture, CustomArchitecture):
            raise PGuideError(
                f"This model uses the built-in {self.architecture.kind} backbone. Remove the "
                "network argument."
            )
        architecture = describe_network(network, len(self.class_names), self.shape)
        if mismatch := self.architecture.describe_mismatch(architecture):
            raise PGuideError(
                f"This model is a {self.architecture}, but network is a {mismatch}. Pass the "
                "network that it was trained with."
            )
        guide = architecture if isinstance(self.guide, CustomArchitecture) else self.guide
        return self.model_copy(update={"architecture": architecture, "guide": guide})

    def replace_vae_location(self, location: str) -> Self:
        """Return a copy of this latent model's spec that loads the same VAE from `location`."""
        assert self.latents
        return self.model_copy(
            update={"latents": self.latents.model_copy(update={"vae": location})}
        )

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        self.architecture.check_shape(self.shape)
        if self.precision == "float8" and not self.architecture.supports_float8:
            raise PGuideError(
                f"precision=float8 needs model.kind {format_backbone_kinds('supports_float8')}, "
                f"got {self.architecture.kind!r}. Use precision=bfloat16."
            )
        if len(self.class_counts) != len(self.class_names) or not any(self.class_counts):
            raise PGuideError(
                f"class_counts must have one entry for each of the {len(self.class_names)} "
                f"class_names and a positive sum, got {len(self.class_counts)} entries with "
                f"sum {sum(self.class_counts)}"
            )
        return self
