"""Time each call of docs/library.md on 1 and on 1,000 images, with a cold compilation cache.

python benchmarks/library_calls.py --model=runs/quickstart --guide=runs/quickstart/snapshots/400
"""

import argparse
import logging
import time

import jax
import numpy as np

import pguide_jax

STEPS = 4
GRADIENT_BATCH_SIZE = 50


def create_calls(model, image_count):
    """Return a function without arguments for each call, all with `STEPS` Euler steps."""
    options = {"steps": STEPS, "solver": "euler"}
    rng, labels = np.random.default_rng(0), np.arange(image_count) % model.num_classes
    noise = rng.standard_normal((image_count, *model.spec.shape), np.float32)
    images = rng.integers(256, size=(image_count, *model.spec.image_shape), dtype=np.uint8)
    masks = rng.random(images.shape[:3]) < 0.5
    sample_fn = model.build_sampler(**options)
    compute_gradient = jax.jit(jax.grad(lambda *inputs: sample_fn(*inputs).sum(), argnums=1))

    def compute_gradients():
        starts = range(0, image_count, GRADIENT_BATCH_SIZE)
        batches = (slice(start, start + GRADIENT_BATCH_SIZE) for start in starts)
        return [compute_gradient(model.weights, noise[batch], labels[batch]) for batch in batches]

    return {
        "sample": lambda: model.sample(labels, **options),
        "build_sampler": lambda: sample_fn(model.weights, noise, labels),
        "gradient": compute_gradients,
        "edit": lambda: model.edit(images, labels, **options),
        "inpaint": lambda: model.inpaint(images, masks, labels, **options),
        "likelihood": lambda: model.compute_log_likelihood(images, labels, **options),
        "autoguidance": lambda: model.sample(labels, w_auto=1.5, **options),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--guide", required=True)
    parser.add_argument("--counts", type=int, nargs="+", default=[1, 1000])
    parser.add_argument("--only", nargs="+", help="The names of the calls to time")
    args = parser.parse_args()
    jax.config.update("jax_enable_compilation_cache", False)
    model = pguide_jax.load(args.model, guide=args.guide)
    logging.getLogger("pguide_jax").setLevel(logging.WARNING)

    print("| Call | Images | Wall time (s) | CPU time (s) |\n|---|---|---|---|")
    for image_count in args.counts:
        for name, call in create_calls(model, image_count).items():
            if args.only and name not in args.only:
                continue
            wall_start, cpu_start = time.perf_counter(), time.process_time()
            jax.block_until_ready(call())
            wall_time, cpu_time = time.perf_counter() - wall_start, time.process_time() - cpu_start
            print(f"| {name} | {image_count:,} | {wall_time:.1f} | {cpu_time:.1f} |", flush=True)


if __name__ == "__main__":
    main()
