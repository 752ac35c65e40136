"""The Inception network of 2015-12-05, which defines FID, with its batch norms folded in.

The layers have the same names as in the weights file.
"""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from pguide_jax.models.kernels import Conv

IMAGE_SIZE = 299
FEATURE_COUNT, SPATIAL_FEATURE_COUNT = 2048, 17 * 17 * 7
_ROW, _COLUMN = (1, 7), (7, 1)

FeatureMaps = Float[Array, "n h w c"]
Layer = tuple[int, int | tuple[int, int]]  # The channel count and the kernel size.


def resize_like_tensorflow_1(x: FeatureMaps, size: int) -> Float[Array, "n size size c"]:
    """Resize bilinearly, with the first pixels aligned and no antialiasing, as FID requires."""
    for axis in (2, 1):
        length = x.shape[axis]
        position = np.arange(size, dtype=np.float32) * np.float32(length / size)
        lower_index = position.astype(np.int32)
        low, high = (
            jnp.take(x, i, axis) for i in (lower_index, np.minimum(lower_index + 1, length - 1))
        )
        x = low + (high - low) * (position % 1).reshape(-1, *[1] * (3 - axis))
    return x


def _apply_conv(
    x: FeatureMaps, name: str, layer: Layer, padding: str = "SAME", stride: int = 1
) -> FeatureMaps:
    channels, kernel = layer
    kernel = (kernel, kernel) if isinstance(kernel, int) else kernel
    return nn.relu(Conv(channels, kernel, stride, padding, name=name)(x))


def _apply_branch(
    x: FeatureMaps, name: str, *layers: Layer, downsamples: bool = False
) -> FeatureMaps:
    for i, layer in enumerate(layers, 1):
        padding, stride = ("VALID", 2) if downsamples and i == len(layers) else ("SAME", 1)
        x = _apply_conv(x, f"{name}_{i}" if len(layers) > 1 else name, layer, padding, stride)
    return x


def _pool_windows(
    x: FeatureMaps, reducer: Callable[[Array, Array], Array], stride: int, padding: int
) -> FeatureMaps:
    """Reduce zero-padded 3×3 windows with slices, which are faster than `nn.pool` on a CPU."""
    x = jnp.pad(x, ((0, 0), (padding, padding), (padding, padding), (0, 0)))
    height, width = x.shape[1:3]
    shifted = (
        x[:, i : height - 2 + i : stride, j : width - 2 + j : stride] for i, j in np.ndindex(3, 3)
    )
    return functools.reduce(reducer, shifted)


def _apply_mean_pool_branch(x: FeatureMaps, channels: int) -> FeatureMaps:
    # A mean commutes with a 1×1 convolution, after which there are fewer channels to pool.
    x = Conv(channels, (1, 1), name="branch_pool")(x)
    counts = _pool_windows(jnp.ones((1, *x.shape[1:3], 1)), jnp.add, 1, 1)  # Excludes the padding.
    return nn.relu(_pool_windows(x, jnp.add, 1, 1) / counts)


def _apply_max_pool(x: FeatureMaps) -> FeatureMaps:
    return _pool_windows(x, jnp.maximum, 2, 0)


class _Mixed35(nn.Module):
    pool_channels: int

    @nn.compact
    def __call__(self, x: FeatureMaps) -> FeatureMaps:
        branches = (
            _apply_branch(x, "branch1x1", (64, 1)),
            _apply_branch(x, "branch5x5", (48, 1), (64, 5)),
            _apply_branch(x, "branch3x3dbl", (64, 1), (96, 3), (96, 3)),
            _apply_mean_pool_branch(x, self.pool_channels),
        )
        return jnp.concatenate(branches, axis=-1)


class _Reduction35To17(nn.Module):
    @nn.compact
    def __call__(self, x: FeatureMaps) -> FeatureMaps:
        branches = (
            _apply_branch(x, "branch3x3", (384, 3), downsamples=True),
            _apply_branch(x, "branch3x3dbl", (64, 1), (96, 3), (96, 3), downsamples=True),
            _apply_max_pool(x),
        )
        return jnp.concatenate(branches, axis=-1)


class _Mixed17(nn.Module):
    inner_channels: int

    @nn.compact
    def __call__(self, x: FeatureMaps) -> FeatureMaps:
        c = self.inner_channels
        branches = (
            _apply_branch(x, "branch1x1", (192, 1)),
            _apply_branch(x, "branch7x7", (c, 1), (c, _ROW), (192, _COLUMN)),
            _apply_branch(
                x, "branch7x7dbl", (c, 1), (c, _COLUMN), (c, _ROW), (c, _COLUMN), (192, _ROW)
            ),
            _apply_mean_pool_branch(x, 192),
        )
        return jnp.concatenate(branches, axis=-1)


class _Reduction17To8(nn.Module):
    @nn.compact
    def __call__(self, x: FeatureMaps) -> FeatureMaps:
        branches = (
            _apply_branch(x, "branch3x3", (192, 1), (320, 3), downsamples=True),
            _apply_branch(
                x, "branch7x7x3", (192, 1), (192, _ROW), (192, _COLUMN), (192, 3), downsamples=True
            ),
            _apply_max_pool(x),
        )
        return jnp.concatenate(branches, axis=-1)


class _Mixed8(nn.Module):
    max_pool: bool

    @nn.compact
    def __call__(self, x: FeatureMaps) -> FeatureMaps:
        branches = [_apply_branch(x, "branch1x1", (320, 1))]
        for name, h in (
            ("branch3x3_2", _apply_branch(x, "branch3x3_1", (384, 1))),
            ("branch3x3dbl_3", _apply_branch(x, "branch3x3dbl", (448, 1), (384, 3))),
        ):
            branches += [
                _apply_conv(h, f"{name}a", (384, (1, 3))),
                _apply_conv(h, f"{name}b", (384, (3, 1))),
            ]
        if self.max_pool:  # After a ReLU, zero padding does not change the maximum.
            pool_branch = _apply_branch(
                _pool_windows(x, jnp.maximum, 1, 1), "branch_pool", (192, 1)
            )
        else:
            pool_branch = _apply_mean_pool_branch(x, 192)
        return jnp.concatenate([*branches, pool_branch], axis=-1)


class Inception(nn.Module):
    """Maps images of any size to `features` (FID), `spatial` features (sFID) and `logits`."""

    @nn.compact
    def __call__(self, images: UInt8[Array, "n h w c"]) -> dict[str, Float[Array, "n _"]]:
        x = (resize_like_tensorflow_1(images.astype(jnp.float32), IMAGE_SIZE) - 128) / 128
        x = jnp.broadcast_to(x, (*x.shape[:3], 3))
        x = _apply_conv(x, "Conv2d_1a_3x3", (32, 3), "VALID", stride=2)
        x = _apply_conv(x, "Conv2d_2a_3x3", (32, 3), "VALID")
        x = _apply_max_pool(_apply_conv(x, "Conv2d_2b_3x3", (64, 3)))
        x = _apply_conv(x, "Conv2d_3b_1x1", (80, 1))
        x = _apply_max_pool(_apply_conv(x, "Conv2d_4a_3x3", (192, 3), "VALID"))

        for name, pool_channels in (("5b", 32), ("5c", 64), ("5d", 64)):
            x = _Mixed35(pool_channels, name=f"Mixed_{name}")(x)
        x = _Reduction35To17(name="Mixed_6a")(x)
        for name, inner_channels in (("6b", 128), ("6c", 160), ("6d", 160)):
            x = _Mixed17(inner_channels, name=f"Mixed_{name}")(x)
        spatial = x[..., :7].reshape(len(x), -1)
        x = _Reduction17To8(name="Mixed_7a")(_Mixed17(192, name="Mixed_6e")(x))
        x = _Mixed8(max_pool=False, name="Mixed_7b")(x)
        features = _Mixed8(max_pool=True, name="Mixed_7c")(x).mean(axis=(1, 2))

        # The Inception Score omits the bias of the last layer.
        logits = nn.Dense(1008, use_bias=False, name="fc")(features)
        return {"features": features, "spatial": spatial, "logits": logits}
