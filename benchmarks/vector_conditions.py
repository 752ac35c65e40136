"""How well models of digits follow vector conditions, unguided, steered and with CFG.

    python benchmarks/vector_conditions.py attributes --out=runs/attributes
    python benchmarks/vector_conditions.py captions --out=runs/captions

Each command trains the quickstart's network with the standard and with the learned prior, and
resumes if it is run again. The captions need the `peers` extra.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np

import pguide_jax
from pguide_jax.data.image_sets import ImageSet, create_image_set, select_indices
from pguide_jax.data.registry import open_dataset
from pguide_jax.data.source import read_examples
from pguide_jax.evaluation.features import summarize_features
from pguide_jax.evaluation.metrics import ClassifierMetric
from pguide_jax.evaluation.reference import Reference

DIGIT_NAMES = "zero one two three four five six seven eight nine".split()  # noqa: SIM905
WIDTH_WORDS, WIDTH_BOUNDS = ("thin", "medium", "thick"), (2.3, 2.9)  # in pixels
SLANT_WORDS, SLANT_BOUNDS = ("leans left", "stands upright", "leans right"), (-2, 12)  # in degrees
# One (digit, width, slant) for each digit, which includes every pair of a width and a slant.
HELD_OUT_COMBINATIONS = np.array([(d, (d + 1) % 3, (d // 3 + 1) % 3) for d in range(10)])
PASSES = 16
SETTINGS = [
    ("Unguided", "standard", {"steps": PASSES}),
    *((f"CFG {w}", "standard", {"steps": PASSES // 2, "w_cfg": w}) for w in (1.25, 1.5, 2, 3)),
    *((f"P-Guide {w}", "gaussian", {"steps": PASSES, "w": w}) for w in (1, 1.1, 1.25, 1.5, 2)),
]


def measure_attributes(images):
    """Return the stroke width in pixels and the rightward slant in degrees, as (n, 2).

    The width is twice the ink's area over its perimeter. The slant is the shear of its moments.
    """
    ink = images[..., 0] / 255
    perimeter = np.hypot(*np.gradient(ink, axis=(1, 2))).sum(axis=(1, 2))
    area = ink.sum(axis=(1, 2))
    y, x = (
        axis - ((ink * axis).sum(axis=(1, 2)) / area)[:, None, None]
        for axis in np.indices(ink.shape[1:])
    )
    shear = -(ink * x * y).sum(axis=(1, 2)) / (ink * y * y).sum(axis=(1, 2))
    return np.column_stack([2 * area / perimeter, np.degrees(np.arctan(shear))])


def find_combinations(images, digits):
    """Return the digit and the indices of the caption's two words, as (n, 3)."""
    widths, slants = measure_attributes(images).T
    return np.column_stack(
        [digits, np.digitize(widths, WIDTH_BOUNDS), np.digitize(slants, SLANT_BOUNDS)]
    )


def embed_captions():
    """Return the embedding of each caption, indexed by its combination."""
    from sentence_transformers import SentenceTransformer

    words = itertools.product(DIGIT_NAMES, WIDTH_WORDS, SLANT_WORDS)
    captions = [f"a {width} {digit} that {slant}" for digit, width, slant in words]
    encoder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    return encoder.encode(captions).reshape(10, 3, 3, -1)


def train_models(images, vectors, output_directory, steps):
    """Return a model for each kind of prior, trained with equal budgets."""
    config = pguide_jax.load_config("quickstart")
    config.train.steps, config.log.preview_every, config.log.held_out_every = steps, 0, 0
    models = {}
    for kind in ("standard", "gaussian"):
        config.prior.kind = kind
        models[kind] = pguide_jax.train(config, output_directory / kind, dataset=(images, vectors))
    return models


def classify_images(metric, images):
    """Return the classifier's digit for each image, and the images' Fréchet distance."""
    image_set = ImageSet(len(images), images.shape[1:], lambda: [images])
    (summary,) = summarize_features(image_set, [metric.extractor], len(images), "classifying")
    return summary.outputs["class"], metric.compute_values(summary, image_set)[
        "fd_classifier"
    ].value


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def run_attributes(train, test, metric, args):
    """Request the digit, width and slant of each held-out image. Return sample rows."""

    def create_vectors(batch):
        return np.column_stack([np.eye(10)[batch["label"]], measure_attributes(batch["image"])])

    models = train_models(train["image"], create_vectors(train), args.out, args.steps)
    requests, rows = create_vectors(test), []
    ramps = [*((w, 5) for w in np.linspace(1.8, 4, 10)), *((2.6, s) for s in range(-15, 35, 5))]
    ramp_vectors = np.column_stack([np.eye(10)[[3] * 10 + [7] * 10], ramps])
    print_row("Method", "Digit accuracy", "Width correlation", "Slant correlation", "FD")
    for name, kind, options in SETTINGS:
        options = {"w": 1} | options
        images = models[kind].sample(conditions=requests, **options)
        digits, distance = classify_images(metric, images)
        pairs = zip(measure_attributes(images).T, requests[:, 10:].T, strict=True)
        correlations = [f"{np.corrcoef(pair)[0, 1]:.3f}" for pair in pairs]
        print_row(name, f"{np.mean(digits == test['label']):.1%}", *correlations, f"{distance:.1f}")
        rows.append(models[kind].sample(conditions=ramp_vectors, **options))
    return rows


def run_captions(train, test, metric, args):
    """Request captions that training included, and captions that it lacked. Return sample rows."""

    def is_held_out(combinations):
        return (combinations[:, None] == HELD_OUT_COMBINATIONS).all(axis=2).any(axis=1)

    embeddings, combinations = embed_captions(), find_combinations(train["image"], train["label"])
    is_used = ~is_held_out(combinations)
    print(f"Training on {is_used.sum():,} of {len(is_used):,} images.")
    vectors = embeddings[*combinations[is_used].T]
    models = train_models(train["image"][is_used], vectors, args.out, args.steps)
    seen = find_combinations(test["image"], test["label"])
    seen, held_out = seen[~is_held_out(seen)], np.resize(HELD_OUT_COMBINATIONS, (len(seen), 3))
    print_row("Method", "Seen: all", "FD", "Held out: digit", "Width", "Slant", "All")
    rows = []
    for name, kind, options in SETTINGS:
        requests = np.concatenate([held_out, seen])
        images = models[kind].sample(conditions=embeddings[*requests.T], **{"w": 1} | options)
        digits, _ = classify_images(metric, images)
        _, distance = classify_images(metric, images[len(held_out) :])
        new, old = np.split(find_combinations(images, digits) == requests, [len(held_out)])
        accuracies = [f"{x:.1%}" for x in (*new.mean(axis=0), new.all(axis=1).mean())]
        print_row(name, f"{old.all(axis=1).mean():.1%}", f"{distance:.1f}", *accuracies)
        rows.append(images[:20])
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", choices=["attributes", "captions"])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=2_400)
    parser.add_argument(
        "--num", type=int, default=600, help="held-out images to take requests from"
    )
    args = parser.parse_args()
    data = open_dataset("mnist_subset", 28, 1)
    train = read_examples(data.train, np.arange(len(data.train)))
    test = read_examples(data.held_out, select_indices(len(data.held_out), args.num))
    metric = ClassifierMetric(None, data, Reference("digits", create_image_set(data.train)))
    run_task = run_attributes if args.task == "attributes" else run_captions
    rows = run_task(train, test, metric, args)
    pguide_jax.grid(np.concatenate(rows), columns=20).save(args.out / "samples.png")


if __name__ == "__main__":
    main()
