"""An evaluation classifier for any labelled images, trained on demand and cached."""

import dataclasses
import functools
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, UInt8

from pguide_jax.config.training import OptimizerSettings
from pguide_jax.data.pipeline import iterate_shuffled_batches
from pguide_jax.data.source import Example, Source, get_pixel_fingerprint
from pguide_jax.io.cache import get_cache_directory, load_cache_on_all_hosts, save_cache
from pguide_jax.io.checksums import compute_cache_key
from pguide_jax.models.networks import apply_network
from pguide_jax.pretrained.classifiers import SmallClassifier
from pguide_jax.pretrained.feature_networks import PretrainedNetwork
from pguide_jax.storage.export import compute_weights_fingerprint
from pguide_jax.storage.workdir import Workdir
from pguide_jax.training.loop import LoopIntervals, run_stage
from pguide_jax.training.objectives.base import Objective
from pguide_jax.training.stage import Initializer, Stage

_TRAINING_VERSION = 1  # Increment this after any change to the network or its training.
_BATCH_SIZE, _EPOCH_COUNT, _MIN_STEPS, _MAX_STEPS = 64, 15, 200, 8_000
_MAX_SHIFT_FRACTION = 1 / 14  # of the image size


def load_or_train_classifier(source: Source) -> PretrainedNetwork:
    """Return a classifier trained on `source`, cached under a hash of its content.

    Without classes, it learns its features by predicting rotations (Gidaris et al. 2018).
    """
    shape = source[0]["image"].shape
    rotations: tuple[int, ...] = ()
    if len(source.class_names) == 1:
        rotations = (0, 1, 2, 3) if shape[0] == shape[1] else (0, 2)
    network = SmallClassifier(len(rotations or source.class_names))
    cache_key = compute_cache_key(
        _TRAINING_VERSION, get_pixel_fingerprint(source), shape, *rotations
    )
    path = get_cache_directory("classifiers") / f"{cache_key}.npz"
    if (arrays := load_cache_on_all_hosts(path)) is None:
        stage = _create_stage(network, source, shape, rotations)
        with tempfile.TemporaryDirectory() as directory:
            state = run_stage(stage, LoopIntervals(500, 0, 1), Workdir(Path(directory)))
        arrays = flatten_dict(jax.device_get(state.ema), sep=".")
        save_cache(path, arrays)
    params = unflatten_dict(arrays, sep=".")
    return PretrainedNetwork(network, params, compute_weights_fingerprint(params))


_LabeledImages = tuple[UInt8[Array, "n h w c"], Int[Array, " n"]]


@dataclasses.dataclass(frozen=True)
class _ShiftedImageObjective(Objective):
    """The cross-entropy on a batch that is translated by up to `max_shift` pixels.

    If there are `rotations`, in quarter turns, the label is the index of a random one.
    """

    network: SmallClassifier
    max_shift: int
    rotations: tuple[int, ...]

    def sample_inputs(self, frozen: None, batch: Example, key: PRNGKeyArray) -> _LabeledImages:
        padding = self.max_shift, self.max_shift
        padded = jnp.pad(batch["image"], ((0, 0), padding, padding, (0, 0)), "edge")
        top, left = jax.random.randint(key, (2,), 0, 2 * self.max_shift + 1)
        images = jax.lax.dynamic_slice(padded, (0, top, left, 0), batch["image"].shape)
        if not self.rotations:
            return images, jnp.asarray(batch["label"])
        count = len(images)
        labels = jax.random.randint(jax.random.fold_in(key, 1), (count,), 0, len(self.rotations))
        rotated = jnp.stack([jnp.rot90(images, turns, (1, 2)) for turns in self.rotations])
        return rotated[labels, jnp.arange(count)], labels

    def compute_loss(
        self, params: PyTree, frozen: None, inputs: _LabeledImages
    ) -> Float[Array, ""]:
        images, labels = inputs
        logits = apply_network(self.network, params, images)["logits"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def _create_stage(
    network: SmallClassifier, source: Source, shape: tuple[int, ...], rotations: tuple[int, ...]
) -> Stage:
    steps = int(np.clip(_EPOCH_COUNT * len(source) // _BATCH_SIZE, _MIN_STEPS, _MAX_STEPS))
    batch_size = _BATCH_SIZE + -_BATCH_SIZE % jax.device_count()
    return Stage(
        name="evaluation_classifier",
        objective=_ShiftedImageObjective(network, round(shape[0] * _MAX_SHIFT_FRACTION), rotations),
        initializer=Initializer(
            lambda key: network.init(key, jnp.zeros((1, *shape), jnp.uint8))["params"]
        ),
        # Another example order would change the weights, and so every classifier metric.
        iterate_batches=functools.partial(
            iterate_shuffled_batches, source, batch_size, 0, shuffle_version=1
        ),
        settings=OptimizerSettings(
            learning_rate=3e-3,
            steps=steps,
            warmup_steps=50,
            schedule="cosine",
            weight_decay=0.05,
            ema_decay=0.99,
        ),
        seed=0,
    )
