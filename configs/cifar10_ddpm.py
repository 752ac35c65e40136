"""Fine-tunes Google's unconditional DDPM on CIFAR-10's class labels, on a CPU.

    pguide import --format=diffusers --checkpoint=hf:google/ddpm-cifar10-32 --out=runs/ddpm
    pguide train --config=cifar10_ddpm

docs/results.md has its run time and metrics.
"""

from ml_collections import ConfigDict

from pguide_jax import default_config


def get_config() -> ConfigDict:
    config = default_config("ddpm_unet")
    config.data.update(source="cifar10", image_size=32, channels=3, flip=True)
    config.prior.kind = "standard"
    config.model.dropout = 0.0
    config.train.update(
        init_from="runs/ddpm",
        trainable="conditioning",
        steps=240,
        batch_size=16,
        learning_rate=3e-4,
        warmup_steps=10,
        beta2=0.99,
        ema_decay=0.99,
        checkpoint_every=40,
    )
    config.sample.update(steps=10)
    config.log.update(every=10, held_out_every=0, preview_every=0, preview_rows=2)
    return config
