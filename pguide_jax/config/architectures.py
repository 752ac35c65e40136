"""The registry of backbones: their hyperparameters and capabilities, importable without JAX.

To add a backbone, write its Flax module and one `@register_backbone` class in this file. Configs,
exports, validation, training and the optimizer read everything else from that class.
"""

from __future__ import annotations

import fnmatch
import math
import operator
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self

import pydantic
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, PrivateAttr, SerializeAsAny

from pguide_jax.config.image_size import ImageSize, get_image_size
from pguide_jax.config.parameterization import Parameterization
from pguide_jax.config.schema import Schema
from pguide_jax.errors import PGuideError

if TYPE_CHECKING:
    import flax.linen as nn

Width = Annotated[int, Field(ge=4, le=16_384, multiple_of=4)]
Depth = Annotated[int, Field(ge=1, le=256)]
# The keys from the root of a parameter tree to one leaf, such as ("block_0", "qkv", "kernel").
ParameterPath = tuple[str, ...]

_SIDE_DESCRIPTION = "data.image_size or the latents' size"


class NetworkArchitecture(Schema):
    """The hyperparameters of a Flax module, which is built as `(num_classes, **fields, dtype)`.

    Attributes:
        module_path: The module's class, as "package.module:Class". It is imported on first use.
        muon_parameters: Glob patterns of the "/"-joined parameter paths that Muon updates; Adam
            updates the rest. Muon suits the kernels inside blocks, and not embeddings, modulation
            or the input and output layers. Stored optimizer states depend on the selection.
    """

    module_path: ClassVar[str]
    muon_parameters: ClassVar[tuple[str, ...]]

    def is_muon_parameter(self, path: ParameterPath) -> bool:
        """Return whether Muon updates the parameter at `path`."""
        return any(fnmatch.fnmatchcase("/".join(path), pattern) for pattern in self.muon_parameters)


class Backbone(NetworkArchitecture):
    """The architecture of a velocity network, whose module is called as `(x, t, condition)`.

    Attributes:
        kind: The value of `model.kind` that selects this backbone.
        parameterization: What the module predicts, if it is not the velocity. `build_network`
            converts that to the velocity, so the module has no such field.
        takes_dropout_keys: Whether training passes `dropout_keys`, one key for each example, so
            that masks do not depend on microbatching. Otherwise it passes Flax's "dropout" RNG.
        supports_remat: Whether the module has a `remat` field, which `train.remat` sets.
        supports_float8: Whether the module can sample with `precision="float8"`.
    """

    kind: str = ""
    parameterization: Parameterization | None = Field(default=None, exclude_if=operator.not_)
    takes_dropout_keys: ClassVar[bool] = False
    supports_remat: ClassVar[bool] = False
    supports_float8: ClassVar[bool] = False

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Raise `PGuideError` if the hyperparameters do not fit each other or inputs of `shape`."""

    def count_layer_activations(self, shape: tuple[int, ...]) -> int:
        """Return the size of one full-resolution layer's output for one input of `shape`.

        The default of 1 means that it is negligible or unknown.
        """
        return 1

    def find_unused_fields(self, shape: tuple[int, ...]) -> dict[str, str]:
        """Return the fields that have no effect on inputs of `shape`, each with the reason."""
        return {}

    def adapt_for_warm_start(
        self, configured: Backbone, source_shape: tuple[int, ...], target_shape: tuple[int, ...]
    ) -> Self:
        """Return an architecture with the same parameter tree, for `train.init_from`.

        Args:
            configured: The architecture in the new run's config.
            source_shape: The input shape that this architecture was trained on.
            target_shape: The input shape of the new run.
        """
        return self


ARCHITECTURES: dict[str, type[Backbone]] = {}


def register_backbone[T: Backbone](backbone: type[T]) -> type[T]:
    """Add `backbone` to `ARCHITECTURES` under the default of its `kind`, and return it."""
    kind = backbone.model_fields["kind"].default
    if not kind or kind in ARCHITECTURES:
        raise ValueError(f"{backbone.__name__}.kind must default to an unused name, got {kind!r}.")
    ARCHITECTURES[kind] = backbone
    return backbone


def format_backbone_kinds(capability: str | None = None) -> str:
    """Return the registered kinds for a message, or only those whose `capability` is true."""
    return " or ".join(
        repr(kind)
        for kind, backbone in ARCHITECTURES.items()
        if capability is None or getattr(backbone, capability)
    )


@register_backbone
class DiTArchitecture(Backbone):
    """The hyperparameters of `DiT`. The defaults are DiT-B/2."""

    module_path = "pguide_jax.models.dit:DiT"
    muon_parameters = ("block_*/qkv/kernel", "block_*/attention_out/kernel", "block_*/mlp_*/kernel")
    supports_remat = True
    supports_float8 = True

    kind: Literal["dit"] = "dit"
    patch_size: PositiveInt = 2
    width: Width = 768
    depth: Depth = 12
    heads: PositiveInt = 12
    lightning: bool = False
    qk_norm: bool = False
    time_scale: PositiveFloat = 1.0
    # Only imports set these, so configs do not list them.
    frequency_shift: float = Field(default=0, ge=0, le=1, exclude_if=operator.not_)
    block_embeddings: bool = Field(default=False, exclude_if=operator.not_)
    context_tokens: int = Field(default=0, ge=0, le=4096, exclude_if=operator.not_)
    context_start: NonNegativeInt = Field(default=0, exclude_if=operator.not_)

    def check_shape(self, shape: tuple[int, ...]) -> None:
        image_size = _get_image_size(shape)
        if math.gcd(*shape[:2]) % self.patch_size:
            raise PGuideError(
                f"model.patch_size ({self.patch_size}) must divide {_SIDE_DESCRIPTION} "
                f"({image_size})"
            )
        if self.context_start >= self.depth:
            raise PGuideError(
                f"model.context_start ({self.context_start}) must be below model.depth "
                f"({self.depth})"
            )
        # 2-D RoPE rotates pairs of channels, for each of two axes.
        if self.width % (self.heads * (4 if self.lightning else 1)):
            raise PGuideError(
                f"model.width ({self.width}) must be a multiple of "
                f"{'4 × ' if self.lightning else ''}model.heads ({self.heads})"
            )

    def count_layer_activations(self, shape: tuple[int, ...]) -> int:
        return self.width * math.prod(shape[:2]) // self.patch_size**2


@register_backbone
class UNetArchitecture(Backbone):
    """The hyperparameters of `UNet`. The defaults are the paper's CIFAR-10 network."""

    module_path = "pguide_jax.models.unet:UNet"
    muon_parameters = (
        "*/conv_*/kernel",
        "*/skip/kernel",
        "*/qkv/kernel",
        "*/attention_out/kernel",
    )
    takes_dropout_keys = True
    supports_remat = True

    kind: Literal["unet"] = "unet"
    width: Width = 128
    multipliers: tuple[Depth, ...] = Field(default=(1, 2, 2, 2), min_length=1)
    blocks: Depth = 2
    attention_at: tuple[PositiveInt, ...] = (16,)
    patch_size: PositiveInt = 1
    dropout: float = Field(default=0.1, ge=0, lt=1)
    time_scale: PositiveFloat = 1.0

    def check_shape(self, shape: tuple[int, ...]) -> None:
        image_size = _get_image_size(shape)
        factor = self.patch_size * 2 ** (len(self.multipliers) - 1)
        if math.gcd(*shape[:2]) % factor:
            raise PGuideError(
                f"with model.patch_size {self.patch_size} and {len(self.multipliers)} "
                f"model.multipliers, {_SIDE_DESCRIPTION} ({image_size}) must be a multiple of "
                f"{factor}"
            )

    def count_layer_activations(self, shape: tuple[int, ...]) -> int:
        return self.width * math.prod(shape[:2]) // self.patch_size**2

    def find_unused_fields(self, shape: tuple[int, ...]) -> dict[str, str]:
        first_side = shape[0] // self.patch_size  # `attention_at` lists heights.
        sides = tuple(first_side // 2**level for level in range(len(self.multipliers)))
        unmatched_sides = sorted(set(self.attention_at) - set(sides))
        if not unmatched_sides:
            return {}
        return {
            "attention_at": f"no feature map has side {' or '.join(map(str, unmatched_sides))}. "
            f"Choose from {sides}, or () for attention in the middle block only"
        }

    def adapt_for_warm_start(
        self, configured: Backbone, source_shape: tuple[int, ...], target_shape: tuple[int, ...]
    ) -> Self:
        # Attention stays in the same blocks, whose sides scale with the input's.
        sides = [max(side * target_shape[0] // source_shape[0], 1) for side in self.attention_at]
        dropout = configured.dropout if isinstance(configured, UNetArchitecture) else self.dropout
        return self.model_copy(update={"attention_at": tuple(sides), "dropout": dropout})


@register_backbone
class DDPMUNetArchitecture(Backbone):
    """The hyperparameters of `DDPMUNet`. The defaults are DDPM's CIFAR-10 network."""

    module_path = "pguide_jax.models.ddpm_unet:DDPMUNet"
    muon_parameters = UNetArchitecture.muon_parameters
    takes_dropout_keys = True
    supports_remat = True

    kind: Literal["ddpm_unet"] = "ddpm_unet"
    widths: tuple[Width, ...] = Field(default=(128, 256, 256, 256), min_length=1)
    blocks: Depth = 2
    encoder_attention: tuple[NonNegativeInt, ...] = (1,)
    decoder_attention: tuple[NonNegativeInt, ...] = (1,)
    middle_attention: bool = True
    middle_attention_norm: bool = True
    head_size: NonNegativeInt = 0
    groups: PositiveInt = 32
    epsilon: PositiveFloat = 1e-6
    scale_shift: bool = False
    downsample_padding: Literal[0, 1] = 0
    embedding_width: Width = 512
    frequency_shift: float = Field(default=1, ge=0, le=1)
    dropout: float = Field(default=0.1, ge=0, lt=1)

    def check_shape(self, shape: tuple[int, ...]) -> None:
        image_size, factor = _get_image_size(shape), 2 ** (len(self.widths) - 1)
        if math.gcd(*shape[:2]) % factor:
            raise PGuideError(
                f"with {len(self.widths)} model.widths, {_SIDE_DESCRIPTION} ({image_size}) must be "
                f"a multiple of {factor}"
            )
        if math.gcd(*self.widths) % self.groups:
            raise PGuideError(
                f"model.groups ({self.groups}) must divide model.widths {self.widths}"
            )

    def count_layer_activations(self, shape: tuple[int, ...]) -> int:
        return self.widths[0] * math.prod(shape[:2])

    def adapt_for_warm_start(
        self, configured: Backbone, source_shape: tuple[int, ...], target_shape: tuple[int, ...]
    ) -> Self:
        return self.model_copy(update={"dropout": getattr(configured, "dropout", self.dropout)})


@register_backbone
class MLPArchitecture(Backbone):
    """The hyperparameters of `MLP`, which flattens inputs of any shape."""

    module_path = "pguide_jax.models.mlp:MLP"
    muon_parameters = ("block_*/hidden/kernel", "block_*/out/kernel")

    kind: Literal["mlp"] = "mlp"
    width: Width = 64
    depth: Depth = 3
    time_scale: PositiveFloat = 1.0


class CustomArchitecture(Backbone):
    """The identity of a user-defined module, from `models.custom.describe_network`.

    The module's code is not stored, so the user passes the module to `load` again.

    Attributes:
        name: The name of the module's class.
        fields: The module's JSON-serializable fields.
        layout: A hash of the parameters' names and shapes.
    """

    kind: Literal["custom"] = "custom"
    name: str
    fields: dict[str, object]
    layout: str
    _module: nn.Module | None = PrivateAttr(default=None)

    def __str__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.fields.items())
        return f"{self.name}({arguments})"

    @property
    def module(self) -> nn.Module:
        """The module that was attached with `attach_module`."""
        if self._module is None:
            raise PGuideError(
                f"This model's network is the user-defined module {self}. Load it in Python, "
                f"with pguide_jax.load(directory, network={self.name}(...))."
            )
        return self._module

    def attach_module(self, module: nn.Module) -> Self:
        """Return a copy of this architecture that holds `module`."""
        architecture = self.model_copy()
        architecture._module = module
        return architecture

    def describe_mismatch(self, other: Self) -> str:
        """Return a description of `other` if it is incompatible, and otherwise "".

        A renamed class or an added field is compatible.
        """
        if any(other.fields.get(name, value) != value for name, value in self.fields.items()):
            return str(other)
        return "" if self.layout == other.layout else f"{other.name} with other layers or sizes"

    def is_muon_parameter(self, path: ParameterPath) -> bool:
        """Select the kernels of the submodules' direct children, as in the built-in backbones."""
        match path:
            case (block, layer, "kernel"):
                return block != "time" and layer != "modulation"
            case _:
                return False


class ClassifierArchitecture(NetworkArchitecture):
    """The hyperparameters of `NoisyClassifier`, which is called as `(x, t)`."""

    module_path = "pguide_jax.models.classifier:NoisyClassifier"
    muon_parameters = (*MLPArchitecture.muon_parameters, *UNetArchitecture.muon_parameters)

    width: Width


def _get_image_size(shape: tuple[int, ...]) -> ImageSize:
    if len(shape) == 1:
        raise PGuideError(
            f"The data consists of points of shape {shape}, not images. Set model.kind to 'mlp'."
        )
    return get_image_size(shape)


def _get_kind(value: object) -> object:
    return value.get("kind") if isinstance(value, Mapping) else getattr(value, "kind", None)


def _parse_registered(value: object, info: pydantic.ValidationInfo) -> Backbone:
    kind = _get_kind(value)
    if not isinstance(kind, str) or kind not in ARCHITECTURES:
        raise PGuideError(f"{info.field_name}.kind must be {format_backbone_kinds()}, got {kind!r}")
    return ARCHITECTURES[kind].model_validate(value)


def _parse_registered_or_custom(value: object, info: pydantic.ValidationInfo) -> Backbone:
    if _get_kind(value) == "custom":
        return CustomArchitecture.model_validate(value)
    return _parse_registered(value, info)


# Field types that select the subclass by `kind`. A config cannot name a user-defined module.
Architecture = Annotated[SerializeAsAny[Backbone], pydantic.BeforeValidator(_parse_registered)]
AnyArchitecture = Annotated[
    SerializeAsAny[Backbone], pydantic.BeforeValidator(_parse_registered_or_custom)
]
