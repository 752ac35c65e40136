"""Image classifiers for evaluation. Each returns `logits` and its penultimate `features`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt8

from pguide_jax.models.layers import normalize_for_imagenet

_MAX_INPUT_SIZE, _MAX_FEATURE_MAP_SIZE = 64, 8


class ResNet56(nn.Module):
    """The CIFAR-10 network of He et al. (2016), with its batch norms folded in."""

    @nn.compact
    def __call__(self, images: UInt8[Array, "n 32 32 3"]) -> dict[str, Float[Array, "n _"]]:
        def apply_conv(x: Array, width: int, name: str, stride: int = 1) -> Array:
            return nn.Conv(width, (3, 3), stride, padding=1, name=name)(x)

        x = nn.relu(apply_conv(normalize_for_imagenet(images), 16, "conv1"))
        for level, width in enumerate((16, 32, 64), 1):
            for i in range(9):
                name, stride = f"layer{level}_{i}", width // x.shape[-1]
                h = nn.relu(apply_conv(x, width, f"{name}_conv1", stride))
                padding = (width - x.shape[-1]) // 2
                x = jnp.pad(x[:, ::stride, ::stride], ((0, 0), (0, 0), (0, 0), (padding, padding)))
                x = nn.relu(x + apply_conv(h, width, f"{name}_conv2"))
        features = x.mean(axis=(1, 2))
        return {"features": features, "logits": nn.Dense(10, name="linear")(features)}


class SmallClassifier(nn.Module):
    """A few strided convolutions and two dense layers, which train in seconds."""

    num_classes: int

    @nn.compact
    def __call__(self, images: UInt8[Array, "n h w c"]) -> dict[str, Float[Array, "n _"]]:
        x = images / 127.5 - 1
        if max(x.shape[1:3]) > _MAX_INPUT_SIZE:
            x = jax.image.resize(
                x, (len(x), _MAX_INPUT_SIZE, _MAX_INPUT_SIZE, x.shape[3]), "linear"
            )
        width = 24
        while width == 24 or max(x.shape[1:3]) > _MAX_FEATURE_MAP_SIZE:
            x = nn.relu(nn.Conv(width, (5, 5), strides=2)(x))
            width *= 2
        # A ReLU could leave features that are always zero, which a Fréchet distance cannot use.
        features = nn.gelu(nn.Dense(64)(x.reshape(len(x), -1)))
        return {"features": features, "logits": nn.Dense(self.num_classes)(features)}
