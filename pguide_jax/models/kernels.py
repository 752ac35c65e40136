"""Dense, convolution and attention layers, with device-specific fast implementations.

The fast implementations have reverse-mode but no forward-mode derivatives, so they are active only
inside `use_fast_kernels`. All implementations of a layer have the same parameters.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from einops import rearrange
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

from pguide_jax.models import cpu_convolution, float8, winograd

# The Flax collection of kernels in the dtype and layout of their matmuls.
PREPARED = "prepared"
# The Flax collection of `float8.QuantizedLayer`s. A pass in which it is mutable calibrates them.
QUANTIZED = "quantized"
# XLA's options for programs that use these layers. Each backend ignores the other's.
COMPILER_OPTIONS = {
    # The default of 256 bits halves the speed of activations and norms with AVX-512.
    "xla_cpu_prefer_vector_width": 512,
    # cuBLASLt adds the bias and applies GELU in the matmul's kernel, which Triton's cannot.
    "xla_gpu_enable_triton_gemm": False,
    # Otherwise the q, k and v matmuls are merged, and their result is copied to be split.
    "xla_gpu_dot_merger_threshold_mb": 0,
    # By default, CUDA graphs end at each convolution and loop.
    "xla_gpu_enable_command_buffer": (
        "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,DYNAMIC_SLICE_FUSION,"
        "CONVOLUTION,WHILE"
    ),
}
_WINOGRAD_MIN_CHANNELS = 64  # With fewer, its additions cost as much as its matmuls save.
_CUDNN_MIN_TOKENS = 16  # cuDNN cannot differentiate one token, and is no faster on a few.
_PADDINGS: dict[object, int] = {"VALID": 0, "SAME": 1}

_target_family = jax.make_user_context(default_value=None)


def use_fast_kernels(enabled: bool = True) -> contextlib.AbstractContextManager:
    """Return a context in which traced layers use, if `enabled`, the fastest implementations."""
    return _target_family(_get_device_family() if enabled else None)


def _get_device_family() -> str:
    device = jax.devices()[0]
    if device.platform != "gpu":
        return device.platform
    capability = device.compute_capability
    return "ampere" if not capability.startswith("gfx") and float(capability) >= 8 else "gpu"


def _prepare_kernel(
    layer: nn.Module,
    kernel: Array,
    dtype: DTypeLike,
    transform: Callable[[Array], PyTree] | None = None,
) -> PyTree:
    if layer.has_variable(PREPARED, "kernel"):
        return layer.get_variable(PREPARED, "kernel")
    if transform or kernel.dtype != dtype:
        kernel = jax.tree.map(lambda x: x.astype(dtype), transform(kernel) if transform else kernel)
        if layer.is_mutable_collection(PREPARED) and not layer.is_initializing():
            layer.put_variable(PREPARED, "kernel", kernel)
    return kernel


def _compute_matmul(subscripts: str, a: Array, b: Array) -> Array:
    if a.dtype == jnp.bfloat16 and jax.default_backend() == "cpu":
        return _compute_float32_matmul(subscripts, a, b)
    return jnp.einsum(subscripts, a, b)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _compute_float32_matmul(subscripts: str, a: Array, b: Array) -> Array:
    # A CPU's bfloat16 units accumulate in float32. Using that result avoids a rounding.
    return jnp.einsum(subscripts, a, b, preferred_element_type=jnp.float32)


@_compute_float32_matmul.defjvp
def _compute_matmul_jvp(
    subscripts: str, primals: Sequence[Array], tangents: Sequence[Array]
) -> tuple[Array, Array]:
    # With JAX's own rule, the float32 result would make the backward matmuls float32 too.
    (a, b), (da, db) = primals, tangents
    y = _compute_float32_matmul(subscripts, a, b)
    return y, (jnp.einsum(subscripts, da, b) + jnp.einsum(subscripts, a, db)).astype(y.dtype)


def uses_gpu_kernels() -> bool:
    """Return whether traced layers use the fast implementations for Ampere and later GPUs."""
    return _target_family.value == "ampere"


def _targets_tensor_cores(dtype: DTypeLike) -> bool:
    return uses_gpu_kernels() and dtype == jnp.bfloat16


def select_boundary_dtype(dtype: DTypeLike) -> DTypeLike | None:
    """Return the dtype of the first and last convolution of a network with activations in `dtype`.

    None is the state's dtype, which costs little on a CPU. On a GPU, it would double the memory
    traffic of the largest feature maps.
    """
    return dtype if _targets_tensor_cores(dtype) else None


def materialize_array(x: Array) -> Array:
    """Return `x`. A GPU then cannot fuse its producer with its consumer, where that costs more."""
    return jax.lax.optimization_barrier(x) if uses_gpu_kernels() else x


def fuse_elementwise(function: Callable[..., Array], dtype: DTypeLike) -> Callable[..., Array]:
    """Return `function`, whose float32 intermediates a GPU recomputes in the backward pass.

    Storing them would take more memory traffic than recomputing them from a bfloat16 input. The
    result is then also rounded to `dtype`, the type of the network's activations.
    """
    if not _targets_tensor_cores(dtype):
        return function
    return jax.checkpoint(lambda *arguments: function(*arguments).astype(dtype))


def round_gradient(x: Array, dtype: DTypeLike) -> Array:
    """Return the float32 `x`, whose gradient a GPU stores in `dtype`, the activations' type."""
    if not _targets_tensor_cores(dtype):
        return x

    @jax.custom_gradient
    def apply_identity(x: Array) -> tuple[Array, Callable[[Array], Array]]:
        return x, lambda gradient: jax.lax.optimization_barrier(gradient.astype(dtype)).astype(
            gradient.dtype
        )

    return apply_identity(x)


class Dense(nn.Module):
    """`nn.Dense`, with a kernel that can be prepared and an optional fused `activation`."""

    features: int
    dtype: DTypeLike | None = None
    kernel_init: nn.initializers.Initializer = nn.linear.default_kernel_init
    activation: Callable[[Array], Array] | None = None

    def __call__(self, x: Float[Array, "*rows c"]) -> Float[Array, "*rows features"]:
        return self.compute_projections(x, lambda y: [y])[0]

    @nn.compact
    def compute_projections(
        self, x: Float[Array, "*rows c"], split: Callable[[Array], Sequence[Array]]
    ) -> Sequence[Float[Array, "*rows _"]]:
        """Return the parts into which `split` divides the last axis of the layer's output.

        On a GPU each part has a separate matmul, so that no kernel has to copy it out.
        """
        kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        dtype = self.dtype or jnp.result_type(x, kernel)
        # FP8 is faster only in the tokens' matmuls, and modulations need more precision.
        if self.is_mutable_collection(QUANTIZED) and dtype == jnp.bfloat16 and x.ndim > 2:
            if not self.is_initializing():
                self.put_variable(QUANTIZED, "layer", float8.quantize_layer(split(kernel), x))
        elif self.has_variable(QUANTIZED, "layer"):
            layer: float8.QuantizedLayer = self.get_variable(QUANTIZED, "layer")
            outputs = layer.apply_kernels(x.reshape(-1, x.shape[-1]))
            return self._apply_epilogue(outputs, split(bias), x.shape)

        if _targets_tensor_cores(dtype):
            flattened = x.reshape(-1, x.shape[-1]).astype(dtype)
            outputs = [flattened @ part for part in _prepare_kernel(self, kernel, dtype, split)]
            return self._apply_epilogue(outputs, split(bias), x.shape)
        kernel = _prepare_kernel(self, kernel, dtype)
        y = (_compute_matmul("...c,cf->...f", x.astype(dtype), kernel) + bias).astype(dtype)
        # In bfloat16, an activation would round after each operation, which is slower.
        return split(self.activation(y.astype(jnp.float32)) if self.activation else y)

    @nn.nowrap
    def _apply_epilogue(
        self, outputs: Sequence[Array], biases: Sequence[Array], input_shape: tuple[int, ...]
    ) -> list[Array]:
        """XLA fuses these into cuBLASLt's matmul only if they are 2-D and of the matmul's type."""
        outputs = [y + bias.astype(y.dtype) for y, bias in zip(outputs, biases, strict=True)]
        if self.activation:
            outputs = [fuse_elementwise(self.activation, y.dtype)(y) for y in outputs]
        return [y.reshape(*input_shape[:-1], -1) for y in outputs]


def create_layer_norm(name: str) -> nn.Module:
    """Return a float32 layer norm without parameters, as the submodule `name`.

    A GPU runs the two-pass variance in one kernel with the modulation that follows it.
    """
    is_one_pass = not uses_gpu_kernels()
    return nn.LayerNorm(
        use_bias=False, use_scale=False, use_fast_variance=is_one_pass, dtype=jnp.float32, name=name
    )


class Conv(nn.Module):
    """`nn.Conv` on images, with a kernel that can be prepared."""

    features: int
    kernel_size: tuple[int, int] = (3, 3)
    stride: int = 1
    padding: str | tuple[tuple[int, int], ...] = "SAME"
    dtype: DTypeLike | None = None
    kernel_init: nn.initializers.Initializer = nn.linear.default_kernel_init

    @nn.compact
    def __call__(
        self, x: Float[Array, "n h w c"], *, upsampled: bool = False
    ) -> Float[Array, "n h2 w2 features"]:
        """Convolve `x`. `upsampled` asserts that it comes from `upsample_nearest`, to save work."""
        shape = (*self.kernel_size, x.shape[-1], self.features)
        kernel = self.param("kernel", self.kernel_init, shape)
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        dtype = self.dtype or jnp.result_type(x, kernel)
        x = x.astype(dtype)
        uses_matmuls = (
            _target_family.value == "cpu" and self.stride == 1 and self.padding in _PADDINGS
        )
        if uses_matmuls and self.kernel_size == (3, 3) and min(shape[2:]) >= _WINOGRAD_MIN_CHANNELS:
            kernel = _prepare_kernel(self, kernel, dtype, winograd.transform_kernel)
            y = winograd.apply_convolution(x, kernel, _PADDINGS[self.padding], upsampled)
        elif uses_matmuls and self.kernel_size == (1, 1):
            y = _compute_matmul("...c,cf->...f", x, _prepare_kernel(self, kernel, dtype)[0, 0])
        elif _target_family.value == "cpu":
            kernel = _prepare_kernel(self, kernel, dtype)
            y = cpu_convolution.apply_convolution(x, kernel, self.stride, self.padding)
        elif _targets_tensor_cores(dtype):
            # In any other layout, cuDNN's kernel would be transposed at every pass.
            kernel = _prepare_kernel(self, kernel, dtype, lambda k: k.transpose(3, 0, 1, 2))
            y = self._compute_convolution(x, kernel, "OHWI")
            bias = bias.astype(dtype)  # cuDNN fuses only a bias of the convolution's dtype.
        else:
            y = self._compute_convolution(x, _prepare_kernel(self, kernel, dtype), "HWIO")
        return (y + bias).astype(dtype)

    @nn.nowrap
    def _compute_convolution(self, x: Array, kernel: Array, kernel_layout: str) -> Array:
        strides, layouts = (self.stride, self.stride), ("NHWC", kernel_layout, "NHWC")
        return jax.lax.conv_general_dilated(x, kernel, strides, self.padding, None, None, layouts)


def compute_attention(
    q: Float[Array, "n queries heads d"],
    k: Float[Array, "n tokens heads d"],
    v: Float[Array, "n tokens heads d"],
) -> Float[Array, "n queries heads*d"]:
    """Compute multi-head attention with a float32 softmax.

    Args:
        q: Queries, (n, queries, heads, d).
        k: Keys, (n, tokens, heads, d).
        v: Values, (n, tokens, heads, d).

    Returns:
        The concatenated outputs of the heads, (n, queries, heads·d).
    """
    _, token_count, _, head_size = k.shape
    is_cudnn_compatible = (
        q.dtype == jnp.bfloat16
        and head_size in range(8, 129, 8)
        and token_count >= _CUDNN_MIN_TOKENS
    )
    if _target_family.value == "cpu":
        y = _compute_attention_with_matmuls(q, k, v)
    elif uses_gpu_kernels() and is_cudnn_compatible:
        y = jax.nn.dot_product_attention(q, k, v, implementation="cudnn")
    else:
        # For bfloat16, `dot_product_attention` requests an algorithm that a T4 or V100 lacks.
        logits = jnp.einsum("nqhd,nkhd->nhqk", q, k, preferred_element_type=jnp.float32)
        weights = jax.nn.softmax(logits * head_size**-0.5).astype(v.dtype)
        y = jnp.einsum("nhqk,nkhd->nqhd", weights, v)
    return y.reshape(*q.shape[:2], -1)


def _compute_attention_with_matmuls(
    q: Array, k: Array, v: Array
) -> Float[Array, "n queries heads d"]:
    q *= q.shape[-1] ** -0.5
    heads = q.shape[2]
    # The barrier keeps the transposes, and therefore the matmuls, in the input dtype.
    q, k, v = jax.lax.optimization_barrier(
        [rearrange(x, "n t h d -> (n h) t d") for x in (q, k, v)]
    )
    logits = _compute_matmul("bqd,bkd->bqk", q, k)
    weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(axis=-1, keepdims=True)))
    y = _compute_matmul("bqk,bkd->bqd", weights.astype(v.dtype), v) / weights.sum(-1, keepdims=True)
    return rearrange(y.astype(v.dtype), "(n h) t d -> n t h d", h=heads)
