"""The argument and the result of every converter."""

from typing import Any, NamedTuple

from jaxtyping import PyTree

from pguide_jax.config.architectures import Backbone
from pguide_jax.config.sampling import Conditioning, SampleSettings
from pguide_jax.pretrained.torch_checkpoint import Tensors


class ImportRequest(NamedTuple):
    """A checkpoint, and the options that its tensors do not determine.

    Attributes:
        checkpoint: A local path, or a name that begins with "hf:".
        format: The project that wrote it.
        num_classes: The expected number of classes, or None to infer it.
        heads: The number of attention heads of a DiT, or None to infer it from the width.
        vae: The VAE that the user specified, if any.
        latent_stats: The file of latent statistics that the user specified, if any.
    """

    checkpoint: str
    format: str
    num_classes: int | None = None
    heads: int | None = None
    vae: str | None = None
    latent_stats: str | None = None

    @property
    def problem(self) -> str:
        """The start of the error message for a checkpoint that does not match `format`."""
        return f"{self.checkpoint} is not in the {self.format} format"


class ConvertedVae(NamedTuple):
    """The contents of the two files of a VAE in diffusers' layout."""

    config: dict[str, Any]
    tensors: Tensors


class ExternalModel(NamedTuple):
    """A network in our conventions: t = 0 is the prior, and velocity points to the data.

    Attributes:
        architecture: Its backbone.
        shape: The shape of one state.
        num_classes: The number of classes, without the null label.
        conditioning: The labels that it was trained on.
        params: Its Flax parameters.
        sampling: The sampling defaults that suit it.
        vae: The VAE of its latents, if the checkpoint determines it.
        converted_vae: A VAE to bundle with the export, which overrides any other.
    """

    architecture: Backbone
    shape: tuple[int, int, int]
    num_classes: int
    conditioning: Conditioning
    params: PyTree
    sampling: SampleSettings = SampleSettings()
    vae: str | None = None
    converted_vae: ConvertedVae | None = None
