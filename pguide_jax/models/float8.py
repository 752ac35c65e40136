"""Matmuls on 8-bit floats (E4M3), with one scale for each operand.

XLA turns exactly this sequence of operations into cuBLASLt's FP8 kernel on Ada and Hopper.
Elsewhere it emulates them, with the same rounding of the operands and no gain in speed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

_DTYPE = jnp.float8_e4m3fn
_MAX_VALUE = float(jnp.finfo(_DTYPE).max)
# Inputs may exceed those of the calibration by this factor before they saturate.
_INPUT_HEADROOM = 4


class QuantizedLayer(NamedTuple):
    """The FP8 kernels of a dense layer, transposed as cuBLASLt requires, and both scales."""

    kernels: list[Float[Array, "features c"]]
    kernel_scale: Float[Array, ""]
    input_scale: Float[Array, ""]

    def apply_kernels(self, x: Float[Array, "rows c"]) -> list[Float[Array, "rows features"]]:
        """Return `x @ kernel` in bfloat16 for each kernel, with `x` rounded to FP8."""
        x = _dequantize_array(_quantize_array(x, self.input_scale), self.input_scale)
        return [x @ _dequantize_array(kernel, self.kernel_scale).T for kernel in self.kernels]


def quantize_layer(
    kernels: Sequence[Float[Array, "c features"]], inputs: Float[Array, "*rows c"]
) -> QuantizedLayer:
    """Return `kernels` rounded to FP8, with an input scale calibrated on typical `inputs`."""
    kernel_scale = _compute_scale(jnp.stack(kernels))
    quantized = [_quantize_array(kernel.T, kernel_scale) for kernel in kernels]
    return QuantizedLayer(quantized, kernel_scale, _compute_scale(inputs) * _INPUT_HEADROOM)


def _compute_scale(x: Array) -> Float[Array, ""]:
    """Return the power of two that brings `x` into FP8's range. Scaling by it is exact."""
    _, exponent = jnp.frexp(jnp.abs(x).max().astype(jnp.float32) / _MAX_VALUE)
    return jnp.ldexp(1.0, exponent).astype(jnp.bfloat16)


def _quantize_array(x: Array, scale: Float[Array, ""]) -> Array:
    return (x / scale).clip(-_MAX_VALUE, _MAX_VALUE).astype(_DTYPE)


def _dequantize_array(x: Array, scale: Float[Array, ""]) -> Array:
    return x.astype(jnp.bfloat16) * scale
