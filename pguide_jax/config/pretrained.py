"""The defaults and choices of `encode` and `import`, which read other projects' networks."""

from typing import Literal

CheckpointFormat = Literal["lfm", "sit", "repa", "lightningdit", "jit", "diffusers"]

DEFAULT_VAE = "stabilityai/sd-vae-ft-mse"
DEFAULT_ENCODE_IMAGE_SIZE = 256
