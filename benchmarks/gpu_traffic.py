"""Estimates of the kernels, memory traffic and time of a network pass and a training step.

    pip install '.[cuda]'
    python benchmarks/gpu_traffic.py [--cards h100] [--only sample dit]

It needs no GPU. Traffic is the size of every kernel's operands and results in XLA's optimised
program, so it ignores the cache. The roofline time is that of the matmuls and convolutions at the
data sheet's rate, plus that of the other kernels at its bandwidth. Only compilation is timed, in
CPU seconds and without autotuning.
"""

import argparse
import math
import re
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import offline_gpu

from pguide_jax.config.loading import load_config
from pguide_jax.config.overrides import apply_overrides
from pguide_jax.config.training import Settings
from pguide_jax.evaluation.cost import count_flops
from pguide_jax.models.networks import apply_network, build_network, create_abstract_params

CLASS_COUNT = 10
CONFIGS = {"dit": "imagenet_dit", "unet": "cifar10"}
WORKLOADS = (  # kind, network, batch size, precision
    ("sample", "dit", 128, "bfloat16"),
    ("sample", "dit", 128, "float8"),
    ("sample", "unet", 256, "bfloat16"),
    ("train", "dit", 64, "bfloat16"),
    ("train", "unet", 128, "bfloat16"),
)
_COMPUTATION = re.compile(r"(?:ENTRY )?%([\w.-]+) \(")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%([\w.-]+) = (.*?) ([\w-]+)\((.*?)\)(.*)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_MATMUL_FUSION = re.compile(r"calls=%(gemm|conv)_")
_WORKSPACE = re.compile(r", [su]8\[\d+\]\{0\}\)$")


class Kernel(NamedTuple):
    """One launch on the GPU."""

    byte_count: int
    is_matmul: bool


def count_bytes(shape):
    """Return the size of an HLO array or tuple, such as `(f32[2,3]{1,0}, pred[4]{0})`."""
    return sum(
        int(bits or 8) // 8 * math.prod(int(size) for size in sizes.split(",") if size)
        for bits, sizes in _ARRAY.findall(_WORKSPACE.sub(")", shape))
    )


def parse_kernels(program):
    """Return the kernels of an optimised HLO module. Those in a loop are listed once."""
    fused_computations = set(re.findall(r"(?:calls|to_apply)=%([\w.-]+)", program))
    kernels, sizes, computation = [], {}, None
    for line in program.splitlines():
        if match := _COMPUTATION.match(line):
            computation = match[1]
        elif computation not in fused_computations and (match := _INSTRUCTION.match(line)):
            name, shape, operation, operands, attributes = match.groups()
            sizes[name] = count_bytes(shape)
            if operation in ("fusion", "custom-call", "copy"):
                operand_bytes = sum(
                    sizes[operand] for operand in re.findall(r"%([\w.-]+)", operands)
                )
                is_matmul = operation == "custom-call" or bool(_MATMUL_FUSION.search(attributes))
                kernels.append(Kernel(operand_bytes + sizes[name], is_matmul))
    return kernels


def simulate_fused_attention(q, k, v):
    """Move as many bytes as cuDNN's attention does, in one kernel."""
    q, k, v = jax.lax.optimization_barrier((q, k, v))
    return jax.lax.optimization_barrier(q * k + v)


def count_pass_flops(spec):
    network = build_network(spec.architecture, CLASS_COUNT, jnp.float32)
    params = create_abstract_params(spec.architecture, CLASS_COUNT, spec.shape)

    def run_pass(params):
        inputs = jnp.zeros((1, *spec.shape)), jnp.zeros(1), jnp.zeros(1, int)
        return apply_network(network, params, *inputs)

    return count_flops(run_pass, params)


def estimate_workload(card, kind, network, batch_size, precision):
    """Return the count of kernels, their bytes, and the roofline time in seconds."""
    overrides = {"train.batch_size": str(batch_size), "train.microbatch": "0"}
    settings = Settings.parse_values(
        apply_overrides(load_config(CONFIGS[network]), overrides), network
    )
    spec = offline_gpu.create_spec(settings, CLASS_COUNT)
    spec = spec.model_copy(update={"precision": precision})
    flops = count_pass_flops(spec) * batch_size * (3 if kind == "train" else 1)
    with offline_gpu.simulate_cards(card, attention=simulate_fused_attention):
        if kind == "train":
            compiled, _ = offline_gpu.compile_training(spec, settings)
        else:
            compiled, _ = offline_gpu.compile_sampling(spec, batch_size=batch_size, solver="euler")
    kernels = parse_kernels(compiled.as_text())
    elementwise_bytes = sum(kernel.byte_count for kernel in kernels if not kernel.is_matmul)
    rate = card.flops * (2 if precision == "float8" else 1)
    seconds = flops / rate + elementwise_bytes / card.bandwidth
    return len(kernels), sum(kernel.byte_count for kernel in kernels), seconds


def main():
    cards = list(offline_gpu.CARDS)
    keywords = sorted(
        {keyword for workload in WORKLOADS for keyword in workload if isinstance(keyword, str)}
    )
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cards", nargs="+", choices=cards, default=cards)
    parser.add_argument(
        "--only", nargs="+", choices=keywords, default=[], help="rows with all these"
    )
    args = parser.parse_args()

    print("Estimates from the compiled programs, for one network pass or one training step.\n")
    print("| Card | Work | Network | Batch | Precision | Kernels | GB | Roofline ms | Compile s |")
    print("|---|---|---|---|---|---|---|---|---|")
    for card in map(offline_gpu.CARDS.get, args.cards):
        for workload in WORKLOADS:
            if set(args.only) <= set(workload):
                start_time = time.process_time()
                kernel_count, byte_count, seconds = estimate_workload(card, *workload)
                results = kernel_count, f"{byte_count / 1e9:.1f}", f"{seconds * 1e3:.1f}"
                results += (round(time.process_time() - start_time),)
                print("|", " | ".join(map(str, (card.name, *workload, *results))), "|", flush=True)


if __name__ == "__main__":
    main()
