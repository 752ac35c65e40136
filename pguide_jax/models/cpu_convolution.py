"""A convolution whose gradients are NHWC convolutions too.

JAX's gradients have other layouts. XLA converts those for its CPU kernel only outside loops, so in
a solver or a microbatch loop they run as scalar code, about 20 times slower.
"""

import functools

import jax
from jaxtyping import Array, Float

Padding = str | tuple[tuple[int, int], ...]
_LAYOUTS = "NHWC", "HWIO", "NHWC"


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def apply_convolution(
    x: Float[Array, "n h w c"], kernel: Float[Array, "kh kw c f"], stride: int, padding: Padding
) -> Float[Array, "n h2 w2 f"]:
    """Convolve `x` with `kernel`. `padding` is as for `jax.lax.conv_general_dilated`."""
    return _compute_convolution(x, kernel, stride, padding)[0]


def _compute_convolution(
    x: Array, kernel: Array, stride: int, padding: Padding
) -> tuple[Array, tuple[Array, Array]]:
    y = jax.lax.conv_general_dilated(x, kernel, (stride, stride), padding, None, None, _LAYOUTS)
    return y, (x, kernel)


def _compute_gradients(
    stride: int, padding: Padding, inputs: tuple[Array, Array], dy: Array
) -> tuple[Array, Array]:
    (x, kernel), strides = inputs, (stride, stride)
    sides, kernel_sides = x.shape[1:3], kernel.shape[:2]
    if isinstance(padding, str):
        padding = tuple(jax.lax.padtype_to_pads(sides, kernel_sides, strides, padding))
    dx_padding, dkernel_padding = [], []
    for side, size, output_side, (before, _) in zip(
        sides, kernel_sides, dy.shape[1:3], padding, strict=True
    ):
        after = side + before - (stride * (output_side - 1) + 1)
        dx_padding.append((size - 1 - before, after))
        dkernel_padding.append((before, size - 1 - after))

    rotated = kernel[::-1, ::-1].swapaxes(2, 3)
    dx = jax.lax.conv_general_dilated(dy, rotated, (1, 1), dx_padding, strides, None, _LAYOUTS)
    # The kernel's gradient sums over the batch, which therefore takes the channels' axis.
    operands = x.swapaxes(0, 3), dy.transpose(1, 2, 0, 3)
    dkernel = jax.lax.conv_general_dilated(
        *operands, (1, 1), dkernel_padding, None, strides, _LAYOUTS
    )
    return dx, dkernel.transpose(1, 2, 0, 3)


apply_convolution.defvjp(_compute_convolution, _compute_gradients)
