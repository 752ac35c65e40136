"""The throughput of this package and of its PyTorch peers, in alternating rounds on one device.

    python benchmarks/speed.py [--only sample dit] [--peer_python other/venv/bin/python]

Every worker is a separate process, with random non-zero weights. The peers need the `peers`
extra and torch-fidelity, which `launch/test.sh -m slow` installs. They may be installed in another
environment, so that the two frameworks need not share CUDA's libraries.
"""

import argparse
import concurrent.futures
import contextlib
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

FLOPS_TOLERANCE = 0.02
BYTES_PER_WORKLOAD = 20e9  # of GPU memory; it bounds how many workloads compile at once
# Several processes share the GPU. The peers get this package's allocator settings.
ENVIRONMENT = {
    "jax": {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
    "torch": {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)},
}


class Workload(NamedTuple):
    """One benchmark. `batch_size` and `steps` hold the value for a CPU, then for a GPU."""

    kind: str
    network: str
    batch_size: tuple[int, int]
    steps: tuple[int, int] = (1, 20)


WORKLOADS = (
    Workload("sample", "dit", (8, 128), (4, 20)),
    Workload("sample", "unet", (16, 256), (4, 20)),
    Workload("train", "dit", (8, 32)),
    Workload("train", "unet", (16, 128), (2, 20)),
    Workload("sample", "dit", (1, 1), (8, 50)),
    Workload("sample", "unet", (1, 1), (8, 50)),
    Workload("flow_map", "quickstart", (32, 1024), (50, 50)),
    Workload("flow_map", "cifar10_small", (32, 1024), (50, 50)),
    Workload("decode", "vae", (2, 4)),
    Workload("features", "dinov2", (8, 128), (4, 10)),
    Workload("features", "inception", (8, 128), (4, 10)),
)


class Worker:
    """A process that runs one timed round of its workload on each request."""

    def __init__(self, name, library, python, task):
        self.name, self.library, self.task, self.rounds = name, library, task, []
        self.process = subprocess.Popen(
            [python, Path(__file__).parent / "workers" / f"{library}_worker.py", json.dumps(task)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | ENVIRONMENT[library],
        )
        self.metadata = self._read_response()

    def run_round(self):
        print(file=self.process.stdin, flush=True)
        self.rounds.append(self._read_response())

    @property
    def rate(self):
        return statistics.median(result["rate"] for result in self.rounds)

    def _read_response(self):
        if not (line := self.process.stdout.readline()):
            sys.exit(f"{self.name} failed at {self.task}, with the error above.")
        return json.loads(line)


def list_workers(kind, network, machine):
    """Return the name, library and options of each worker. The JAX worker is first."""
    # Metrics are defined in float32.
    dtype = "float32" if kind == "features" else machine["dtype"]
    workers = [("Ours", "jax", {"dtype": dtype})]
    for eager_dtype in dict.fromkeys([dtype if machine["is_gpu"] else "float32", dtype]):
        workers.append(
            (f"PyTorch, {eager_dtype}, eager", "torch", {"dtype": eager_dtype, "compiled": False})
        )
    workers.append((f"PyTorch, {dtype}, compiled", "torch", {"dtype": dtype, "compiled": True}))
    if kind in ("sample", "flow_map"):
        workers.append(("Our CFG", "jax", {"dtype": dtype, "cfg": True}))
    if (kind, network) == ("sample", "dit") and machine["has_float8"]:
        workers.append(("Ours, float8", "jax", {"dtype": dtype, "precision": "float8"}))
    return workers


def run_benchmarks(benchmarks, rounds):
    """Compile all benchmarks' workers concurrently, time each alone, and return them."""
    with concurrent.futures.ThreadPoolExecutor(max(os.process_cpu_count(), 2)) as pool:
        futures = [[pool.submit(Worker, *arguments) for arguments in specs] for specs in benchmarks]
    return [run_rounds([future.result() for future in group], rounds) for group in futures]


def run_rounds(workers, rounds):
    with contextlib.ExitStack() as processes:
        for worker in workers:
            processes.enter_context(worker.process)
        flop_counts = [worker.metadata["flops"] for worker in workers]
        # This package's DINOv2 skips the unused tokens in its last block.
        skips_tokens = workers[0].task.get("network") == "dinov2"
        if max(flop_counts) > (1 + FLOPS_TOLERANCE) * min(flop_counts) and not skips_tokens:
            sys.exit(f"The networks differ: their FLOPs are {flop_counts}.")
        for _ in range(rounds):
            for worker in workers:
                worker.run_round()
    return workers


def print_report(workers, matmul_rates):
    jax_worker = workers[0]
    print("\n{kind} {network}: batch {batch_size}, {steps} steps\n".format(**jax_worker.task))
    print("| Worker | GFLOPs a pass | Images/s | Range | Ours is | Fraction of peak | Peak GB |")
    print("|---|---|---|---|---|---|---|")
    for worker in workers:
        rates, flops = [result["rate"] for result in worker.rounds], worker.metadata["flops"]
        fraction = (
            worker.rate * worker.rounds[0]["passes"] * flops / matmul_rates[worker.task["dtype"]]
        )
        print(
            f"| {worker.name} | {flops / 1e9:.2f} | {worker.rate:.3g} "
            f"| {min(rates):.3g} to {max(rates):.3g} | {jax_worker.rate / worker.rate:.2f}× "
            f"| {fraction:.0%} | {worker.rounds[-1]['peak'] / 1e9:.1f} |"
        )
    if "input_wait" in jax_worker.rounds[0]:
        input_wait = statistics.median(result["input_wait"] for result in jax_worker.rounds)
        print(f"\nOur training waited for input {input_wait:.2%} of the time.")


def main():
    sys.stdout.reconfigure(line_buffering=True)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    keywords = sorted({keyword for workload in WORKLOADS for keyword in workload[:2]})
    parser.add_argument(
        "--only", nargs="+", default=[], choices=keywords, help="workloads that match all these"
    )
    parser.add_argument("--batch_size", type=int, help="overrides each workload's own")
    parser.add_argument(
        "--steps", type=int, help="solver steps, training steps or calls in a round"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--together", type=int, help="workloads to compile at once (default: as many as fit)"
    )
    parser.add_argument("--peer_python", default=sys.executable)
    parser.add_argument("--no_peers", action="store_true")
    args = parser.parse_args()
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    pythons = {"jax": sys.executable} | ({} if args.no_peers else {"torch": args.peer_python})

    def measure_matmul(dtype):
        task = {"kind": "matmul", "dtype": dtype}
        [workers] = run_benchmarks(
            [[(name, name, python, task) for name, python in pythons.items()]], 5
        )
        return workers, max(result["rate"] for worker in workers for result in worker.rounds)

    workers, rate = measure_matmul("float32")
    machine, matmul_rates = workers[0].metadata, {"float32": rate}
    if machine["dtype"] != "float32":
        matmul_rates[machine["dtype"]] = measure_matmul(machine["dtype"])[1]
    print("; ".join(worker.metadata["description"] for worker in workers))
    for dtype, rate in matmul_rates.items():
        print(f"The fastest {dtype} matmul: {rate / 1e9:,.0f} GFLOP/s")

    tasks, column = {}, machine["is_gpu"]
    for workload in WORKLOADS:
        if set(args.only) <= set(workload[:2]):
            key = workload.kind, workload.network, args.batch_size or workload.batch_size[column]
            tasks.setdefault(key, args.steps or workload.steps[column])

    def create_benchmark(kind, network, batch_size, steps):
        task = {"kind": kind, "network": network, "batch_size": batch_size, "steps": steps}
        return [
            (name, library, pythons[library], task | options)
            for name, library, options in list_workers(kind, network, machine)
            if library in pythons
        ]

    benchmarks = [create_benchmark(*key, steps) for key, steps in tasks.items()]
    concurrency = args.together or max(int(machine["gpu_memory"] // BYTES_PER_WORKLOAD), 1)
    for first in range(0, len(benchmarks), concurrency):
        for workers in run_benchmarks(benchmarks[first : first + concurrency], args.rounds):
            print_report(workers, matmul_rates)


if __name__ == "__main__":
    main()
