"""The cost of generating an image: network passes, FLOPs, parameters and time."""

import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jaxtyping import Array, PyTree

from pguide_jax.evaluation.results import MetricValue
from pguide_jax.models.networks import apply_network, build_network
from pguide_jax.runtime.batching import compute_chunk_size
from pguide_jax.sampling.model import Model
from pguide_jax.sampling.options import SamplingOptions
from pguide_jax.sampling.samples import Samples, concatenate_samples


def count_flops(function: Callable[..., Any], *arguments: PyTree) -> int:
    """Return twice the multiply-adds of the matmuls and convolutions in `function(*arguments)`.

    This is the paper's convention. XLA's cost analysis would count the body of a scan only once.
    """
    return 2 * _count_multiply_adds(jax.make_jaxpr(function)(*arguments).jaxpr)


def _count_multiply_adds(jaxpr: Jaxpr) -> int:
    return sum(map(_count_equation_multiply_adds, jaxpr.eqns))


def _count_equation_multiply_adds(equation: JaxprEqn) -> int:
    name, params = equation.primitive.name, equation.params
    if name not in ("dot_general", "conv_general_dilated"):
        counts = [_count_multiply_adds(jaxpr) for jaxpr in jaxprs_in_params(params)]
        return max(counts) if name == "cond" else sum(counts) * params.get("length", 1)
    variables: list[Any] = [*equation.invars, *equation.outvars]
    input_shape, kernel_shape, output_shape = (variable.aval.shape for variable in variables)
    if name == "dot_general":
        (contracted_axes, _), _ = params["dimension_numbers"]
        return math.prod(output_shape) * math.prod(input_shape[axis] for axis in contracted_axes)
    fan_in = math.prod(kernel_shape) // kernel_shape[params["dimension_numbers"].rhs_spec[0]]
    # A dilated input, as in the gradient of a strided convolution, is mostly zeros.
    return math.prod(output_shape) * fan_in // math.prod(params["lhs_dilation"])


def create_timing_protocol(
    model: Model, sample_count: int, options: SamplingOptions
) -> dict[str, Any]:
    """Return what the throughput for `sample_count` images depends on: chunk size and devices."""
    device_batch_size = options.get_device_batch_size(model.spec)
    return {
        "timed": "one chunk, compiled, decoded and copied to the host",
        "chunk": min(compute_chunk_size(sample_count, device_batch_size), sample_count),
        "devices": f"{jax.device_count()} × {jax.devices()[0].device_kind}",
    }


def measure_throughput(
    model: Model, image_count: int, options: SamplingOptions
) -> tuple[float, Samples]:
    """Generate `image_count` images, and return the images per second and the samples."""
    condition = model.sample_conditions(1) if model.spec.vectors else np.zeros(1, int)
    conditions = condition.repeat(image_count, axis=0)
    start_time = time.perf_counter()
    samples = concatenate_samples(model.generate_chunks(conditions, options))
    return image_count / (time.perf_counter() - start_time), samples


def compute_cost_metrics(
    model: Model, sample_count: int, options: SamplingOptions
) -> dict[str, MetricValue]:
    """Generate one chunk of images, and report its cost for each image.

    Args:
        model: A model whose sampler is already compiled for `sample_count` and `options`.
        sample_count: The number of evaluated images, which determines the chunk size.
        options: The sampling options.

    Returns:
        `passes`, `gflops`, `parameters`, `images_per_second` and, with classifier guidance,
        `classifier_passes`. Counts that are unavailable are omitted.
    """
    timing_protocol = create_timing_protocol(model, sample_count, options)
    throughput, samples = measure_throughput(model, timing_protocol["chunk"], options)

    x, t, labels = jnp.zeros((1, *model.spec.shape)), jnp.zeros(1), jnp.zeros(1, int)
    params = model.weights.params
    pass_flops = count_flops(lambda p: apply_network(model.network, p, x, t, labels), params)
    total_flops = samples.passes * pass_flops
    if options.w_auto != 1 and (guide := model.networks.guide):  # It takes half of the passes.
        guide_flops = count_flops(
            lambda p: apply_network(guide, p, x, t, labels), model.weights.guide
        )
        total_flops = samples.passes * (pass_flops + guide_flops) / 2
    pass_protocol = {"counted": "as they ran"}
    values = {"passes": MetricValue(samples.passes, pass_protocol)}
    if samples.classifier_passes and model.spec.classifier and model.weights.classifier:
        classifier = build_network(model.spec.classifier, model.num_classes, jnp.float32)

        def sum_logits(x: Array, params: PyTree) -> Array:
            return apply_network(classifier, params, x, t).sum()

        gradient_flops = count_flops(jax.grad(sum_logits), x, model.weights.classifier.params)
        total_flops += samples.classifier_passes * gradient_flops
        values["classifier_passes"] = MetricValue(samples.classifier_passes, pass_protocol)

    flop_protocol = {
        "counted": "2 × multiply-adds an image, without a VAE",
        "one_pass": pass_flops / 1e9,
    }
    parameter_count = sum(array.size for array in jax.tree.leaves(params))
    values |= {
        "gflops": MetricValue(total_flops / 1e9, flop_protocol),
        "parameters": MetricValue(parameter_count, {"of": "the velocity network"}),
        "images_per_second": MetricValue(throughput, timing_protocol),
    }
    # Passes cannot be counted under a user's vmap.
    return {name: metric for name, metric in values.items() if math.isfinite(metric.value or 0)}
