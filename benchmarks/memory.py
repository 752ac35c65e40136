"""The GPU memory that each paper config needs, by compiling it for an RTX 4090.

    pip install '.[cuda]'    # or '.[cuda12]'
    python benchmarks/memory.py [--configs imagenet_unet] [--devices 8] [--set train.fsdp=True]

It needs no GPU. XLA's attention replaces cuDNN's, and needs more memory. The exit status is 1
unless all configs fit.
"""

import argparse
import sys

import jax
import offline_gpu

from pguide_jax.config.loading import load_config
from pguide_jax.config.overrides import apply_overrides
from pguide_jax.config.training import Settings
from pguide_jax.runtime.sharding import create_replicated_shapes
from pguide_jax.training.microbatching import create_batch_loss
from pguide_jax.training.objectives.velocity import create_velocity_objective

CLASS_COUNTS = {"mnist": 10, "cifar10": 10, "imagenet_dit": 1000, "imagenet_unet": 1000}
CARD = offline_gpu.CARDS["rtx4090"]
USABLE_BYTES = 0.75 * CARD.memory  # JAX's default allocation


def count_working_bytes(compiled):
    """Return the bytes on each device beyond those of the arguments."""
    analysis = compiled.memory_analysis()
    new_outputs = analysis.output_size_in_bytes - analysis.alias_size_in_bytes
    return analysis.temp_size_in_bytes + new_outputs


def measure_memory(settings, class_count):
    """Return the bytes of a training step, of the held-out loss beside its state, and of CFG."""
    spec = offline_gpu.create_spec(settings, class_count)
    step, state = offline_gpu.compile_training(spec, settings)
    state_bytes = step.memory_analysis().argument_size_in_bytes

    batch = offline_gpu.create_abstract_batch(spec, settings)
    key = create_replicated_shapes(jax.random.key(0))
    objective = create_velocity_objective(spec, settings)
    loss = jax.jit(create_batch_loss(objective, settings.train.microbatch))
    held_out = loss.lower(state.ema, state.frozen, batch, key).compile()

    sampler, arrays = offline_gpu.compile_sampling(spec, w_cfg=2)
    model_bytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arrays))
    return (
        state_bytes + count_working_bytes(step),
        state_bytes + count_working_bytes(held_out),
        model_bytes + count_working_bytes(sampler),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--configs", nargs="+", choices=CLASS_COUNTS, default=list(CLASS_COUNTS))
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    overrides = dict(pair.split("=") for pair in args.set)

    print("| Config | Training step, GB | Held-out loss, GB | Sampling with CFG, GB |")
    print("|---|---|---|---|")
    max_bytes = 0
    with offline_gpu.simulate_cards(CARD, args.devices):
        for name in args.configs:
            config = apply_overrides(load_config(name), overrides)
            sizes = measure_memory(Settings.parse_values(config, name), CLASS_COUNTS[name])
            print("|", " | ".join([name, *(f"{x / 1e9:.1f}" for x in sizes)]), "|", flush=True)
            max_bytes = max(max_bytes, *sizes)
    if max_bytes > USABLE_BYTES:
        sys.exit(f"A config exceeds the {USABLE_BYTES / 1e9:.1f} GB that JAX allocates on the GPU.")


if __name__ == "__main__":
    main()
