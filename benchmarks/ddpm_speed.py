"""The time of one pass of google/ddpm-cifar10-32 on a CPU, here and in diffusers.

    python benchmarks/ddpm_speed.py --model=runs/ddpm

Both run in this process, in alternation and in the same precision. Our time is that of
`Model.sample`, so it includes the solver. Diffusers' is that of the network alone, in each
of its two memory layouts.
"""

import argparse
import statistics
import time

import diffusers
import torch

import pguide_jax
from pguide_jax.runtime.precision import resolve_compute_dtype

REPOSITORY = "google/ddpm-cifar10-32"


def create_torch_workload(dtype, memory_format, batch_size, steps):
    network = diffusers.UNet2DModel.from_pretrained(REPOSITORY).to(dtype).eval()
    network = network.to(memory_format=memory_format)
    x = torch.randn(batch_size, 3, 32, 32, dtype=dtype).to(memory_format=memory_format)
    return torch.inference_mode()(lambda: [network(x, 500) for _ in range(steps)])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", required=True, help=f"An import of {REPOSITORY}")
    parser.add_argument("--batch_size", type=int, default=16)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    model = pguide_jax.load(args.model)
    precision = str(resolve_compute_dtype(model.spec.precision))
    workloads = {"pguide-jax": lambda: model.sample([0] * args.batch_size, steps=args.steps)}
    for layout in ("contiguous_format", "channels_last"):
        workloads[f"diffusers, {layout}"] = create_torch_workload(
            getattr(torch, precision), getattr(torch, layout), args.batch_size, args.steps
        )

    durations = {name: [] for name in workloads}
    for _ in range(args.rounds + 1):
        for name, run_workload in workloads.items():
            wall_start, cpu_start = time.perf_counter(), time.process_time()
            run_workload()
            durations[name].append(
                (time.perf_counter() - wall_start, time.process_time() - cpu_start)
            )

    print(f"| {precision}, per image and pass | Wall time (ms) | CPU time (ms) |\n|---|---|---|")
    for name, rounds in durations.items():
        medians = map(statistics.median, zip(*rounds[1:], strict=True))  # without the warm-up
        wall_ms, cpu_ms = (1000 * seconds / args.batch_size / args.steps for seconds in medians)
        print(f"| {name} | {wall_ms:.0f} | {cpu_ms:.0f} |")


if __name__ == "__main__":
    main()
