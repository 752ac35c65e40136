"""A few thousand images of your own, in a directory with one subdirectory per class.

    pguide train --config=folder --config.data.source=path/to/images

It is sized for one GPU. On a CPU, add `--config.data.image_size=32 --config.train.steps=3000
--config.train.batch_size=32`; docs/performance.md has the results. If mirroring preserves the
classes, as for most photos, `--config.data.flip` adds horizontally flipped images.
"""

from ml_collections import ConfigDict

from pguide_jax import default_config


def get_config() -> ConfigDict:
    config = default_config("unet")
    config.data.update(source="", image_size=64, channels=3)
    config.prior.kind = "standard"  # On photographs, CFG works much better than prior steering.
    # A small network with dropout, because a large one would memorize so few images.
    config.model.update(
        patch_size=2,
        width=64,
        multipliers=(1, 2, 2),
        blocks=1,
        attention_at=(8,),
        dropout=0.1,
        time_scale=30.0,
    )
    config.train.update(
        steps=20_000,
        batch_size=64,
        optimizer="muon",
        learning_rate=3e-3,
        warmup_steps=200,
        schedule="linear",
        beta2=0.99,
        ema_decay=0.999,
        checkpoint_every=500,
    )
    config.sample.update(solver="ab2", steps=20, w_cfg=2.0)
    config.log.update(every=100, held_out_every=500, preview_every=1_000, preview_rows=4)
    return config
