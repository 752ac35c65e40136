"""3×3 convolutions as matmuls, by Winograd's F(2×2, 3×3) (Lavin & Gray 2016).

    y = Aᵀ·[(G·g·Gᵀ) ⊙ (Bᵀ·d·B)]·A

gives a 2×2 tile y from a 4×4 tile d with 16 multiplications, instead of 36. It also uses
a CPU's bfloat16 units, which XLA's convolution does not.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

_A = np.array([[1, 0], [1, 1], [1, -1], [0, -1]])
_B = np.array([[1, 0, 0, 0], [0, 1, -1, 1], [-1, 1, 1, 0], [0, 0, 0, -1]])
_G = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2

FeatureMaps = Float[Array, "n h w c"]
Kernel = Float[Array, "3 3 c features"]
TransformedKernel = Float[Array, "16 c features"]


def transform_kernel(kernel: Kernel) -> TransformedKernel:
    """Return G·g·Gᵀ, (16, c, features), for the 3×3 `kernel` g."""
    matrix = np.kron(_G, _G).astype(np.float32)
    return jnp.tensordot(matrix, kernel.reshape(9, *kernel.shape[2:]), 1, precision="highest")


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def apply_convolution(
    x: FeatureMaps, kernel: TransformedKernel, padding: int, upsampled: bool
) -> Float[Array, "n h2 w2 features"]:
    """Apply a 3×3 convolution with a stride of 1.

    Args:
        x: Feature maps, (n, h, w, c).
        kernel: The result of `transform_kernel`.
        padding: The number of zeros on each side.
        upsampled: Whether `x` comes from `upsample_nearest`. With a padding of 1, the middle rows
            and columns of each tile are then equal, so 7 of the 16 entries of Bᵀ·d·B are zero.

    Returns:
        The float32 result, (n, h + 2·padding − 2, w + 2·padding − 2, features).
    """
    return _compute_convolution(x, kernel, padding, upsampled)[0]


@functools.partial(jax.jit, static_argnums=(2, 3))  # traced once for all layers of one shape
def _compute_convolution(
    x: FeatureMaps, kernel: TransformedKernel, padding: int, upsampled: bool
) -> tuple[FeatureMaps, tuple[Array, Array]]:
    nonzero_indices = np.array([0, 1, 3] if upsampled and padding == 1 else range(4))
    operands = (
        _transform_tiles(x, _B.T[nonzero_indices], padding),
        _select_entries(kernel, nonzero_indices) if len(nonzero_indices) < 4 else kernel,
    )
    products = jnp.einsum("anhwc,acf->anhwf", *operands, preferred_element_type=jnp.float32)
    corners = _apply_congruence(_A.T[:, nonzero_indices], list(products))
    y = jnp.stack([jnp.stack(corners[:2], 3), jnp.stack(corners[2:], 3)], 2)
    n, rows, _, columns, _, features = y.shape
    height, width = (side + 2 * padding - 2 for side in x.shape[1:3])
    return y.reshape(n, 2 * rows, 2 * columns, features)[:, :height, :width], (x, kernel)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compute_gradients(
    padding: int, _: bool, inputs: tuple[FeatureMaps, TransformedKernel], dy: FeatureMaps
) -> tuple[FeatureMaps, Array]:
    x, kernel = inputs
    dy = dy.astype(x.dtype)
    # Rotating the kernel by 180° exchanges the first and last rows and columns of its transform.
    rotated = _select_entries(kernel, np.array([3, 1, 2, 0])).swapaxes(1, 2)
    dx = _compute_convolution(dy, rotated, 2 - padding, False)[0]
    tiles = _transform_tiles(x, _B.T, padding), _transform_tiles(dy, _A, 0)
    dkernel = jnp.einsum("anhwc,anhwf->acf", *tiles, preferred_element_type=jnp.float32)
    return dx.astype(x.dtype), dkernel.astype(kernel.dtype)


apply_convolution.defvjp(_compute_convolution, _compute_gradients)


def _select_entries(
    kernel: TransformedKernel, indices: np.ndarray
) -> Float[Array, "entries c features"]:
    """Select the rows and columns `indices` of G·g·Gᵀ."""
    return kernel[(4 * indices[:, None] + indices).ravel()]


def _transform_tiles(
    x: FeatureMaps, matrix: np.ndarray, padding: int
) -> Float[Array, "entries n rows columns c"]:
    """Return M·d·Mᵀ for the square tiles d that start at every second row and column."""
    n, height, width, channels = x.shape
    size = matrix.shape[1]
    pad_widths = [(padding, padding + side % 2) for side in (height, width)]
    # Without the barrier, XLA would recompute x for each tile that contains it.
    x = jax.lax.optimization_barrier(jnp.pad(x, [(0, 0), *pad_widths, (0, 0)]))
    x = x.reshape(n, x.shape[1] // 2, 2, x.shape[2] // 2, 2, channels)
    rows, columns = (side - size // 2 + 1 for side in (x.shape[1], x.shape[3]))
    entries = [
        x[:, i // 2 : i // 2 + rows, i % 2, j // 2 : j // 2 + columns, j % 2].astype(jnp.float32)
        for i, j in np.ndindex(size, size)
    ]
    return jnp.stack([entry.astype(x.dtype) for entry in _apply_congruence(matrix, entries)])


def _apply_congruence(matrix: np.ndarray, entries: Sequence[Array]) -> list[Array]:
    """Return M·d·Mᵀ for d in row-major order. M has only 0 and ±1, so it compiles to sums."""
    return [
        functools.reduce(jnp.add, (sign * x for sign, x in zip(row, entries, strict=True) if sign))
        for row in np.kron(matrix, matrix).tolist()
    ]
