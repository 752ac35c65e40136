"""Start-up time, read speed and memory of each data format, as the image count grows.

    python benchmarks/data_loading.py --photos=DIR --scratch=DIR [--side=400 --size=256]

It fills the scratch directory with JPEG files cropped from the photos, and with the same images in
each format, written by that format's own library. This needs the peers extra. All times are CPU
times, so the rates are those of one core.
"""

import argparse
import concurrent.futures
import functools
import multiprocessing
import os
import resource
import shutil
import time
from pathlib import Path

import numpy as np
from PIL import Image

from pguide_jax.data.pipeline import iterate_selected_batches
from pguide_jax.data.registry import open_dataset
from pguide_jax.data.sources.latents import LatentManifest, LatentSource, LatentSplit
from pguide_jax.pretrained.vae_loading import STABLE_DIFFUSION

BATCH_SIZE = 128
ROUND_COUNT = 7
SHARD_SIZE = 5_000
CLASS_NAMES = tuple(map(str, range(10)))


def write_jpegs(directory, photos, count, side):
    files = sorted(path for path in photos.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    width, height = side, side * 3 // 4
    images = [
        Image.open(path).convert("RGB").resize((width + 20, height + 30)) for path in files[:200]
    ]
    for name in CLASS_NAMES:
        (directory / name).mkdir(parents=True)
    for i in range(count):
        left, top = i % 19, i % 29
        image = images[i % len(images)].crop((left, top, left + width, top + height))
        image.save(directory / CLASS_NAMES[i % 10] / f"{i}.jpg", quality=90)


def write_label_file(directory, output_directory):
    output_directory.mkdir()
    rows = ["file_name,label"]
    for path in directory.glob("*/*.jpg"):
        (output_directory / path.name).hardlink_to(path)
        rows.append(f"{path.name},{path.parent.name}")
    (output_directory / "metadata.csv").write_text("\n".join(rows))
    return output_directory


def write_zip(directory, output_path):
    return shutil.make_archive(output_path, "zip", directory)


def write_webdataset(directory, output_directory):
    import webdataset

    output_directory.mkdir()
    with webdataset.ShardWriter(f"{output_directory}/%06d.tar", SHARD_SIZE, verbose=0) as writer:
        for path in directory.glob("*/*.jpg"):
            writer.write({"__key__": path.stem, "jpg": path.read_bytes(), "cls": path.parent.name})
    return output_directory


def write_parquet(directory, output_directory, is_compressed=False):
    import datasets
    import pyarrow.parquet as pq

    datasets.disable_progress_bars()
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=list(CLASS_NAMES))}
    paths = list(directory.glob("*/*.jpg"))
    output_directory.mkdir()
    for start in range(0, len(paths), SHARD_SIZE):
        rows = [
            {"image": {"bytes": path.read_bytes(), "path": None}, "label": int(path.parent.name)}
            for path in paths[start : start + SHARD_SIZE]
        ]
        shard = datasets.Dataset.from_list(rows, datasets.Features(features))
        output_path = output_directory / f"train-{start:06d}.parquet"
        if is_compressed:
            pq.write_table(shard.data.table, output_path, row_group_size=100, compression="snappy")
        else:
            shard.to_parquet(output_path)
    return output_directory


def write_latents(images, directory):
    source = open_dataset(str(images), 256, 3).train
    manifest = LatentManifest(
        space=STABLE_DIFFUSION,
        image_size=256,
        class_names=CLASS_NAMES,
        train=LatentSplit.from_source(source, STABLE_DIFFUSION, 256),
        held_out=None,
    )
    manifest.write_json(directory)
    cache, rng = LatentSource(directory, manifest, "train"), np.random.default_rng(0)
    for shard, count in cache.find_missing_shards().items():
        latents = rng.random((count, 2, 2, 32, 32, 4), np.float32)
        cache.write_shard(shard, latents, {"label": np.arange(count) % 10})
    return directory


WRITERS = {
    "metadata.csv": write_label_file,
    "Zip": write_zip,
    "WebDataset": write_webdataset,
    "Parquet": write_parquet,
    "Parquet-Snappy": functools.partial(write_parquet, is_compressed=True),
    "Latents": write_latents,
}


def measure_rate(source, round_index):
    """Return the images per CPU second for random images that no other round reads."""
    round_size = min(len(source) // ROUND_COUNT, 8 * BATCH_SIZE)
    indices = np.random.default_rng(0).permutation(len(source))[round_index::ROUND_COUNT]
    start = time.process_time()
    for _ in iterate_selected_batches(source, indices[:round_size], BATCH_SIZE):
        pass
    return round_size / (time.process_time() - start)


def measure_start(name, size):
    """Return the CPU seconds of the first and of the second open, and the peak memory in MB."""
    durations = []
    for _ in range(2):
        start = time.process_time()
        source = open_dataset(name, size, 3).train
        durations.append(time.process_time() - start)
        measure_rate(source, 0)
        del source
    return *durations, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure_rates(names, size):
    """Return the rates of the first epoch, (round, source). The sources alternate."""
    sources = [open_dataset(name, size, 3).train for name in names]
    return np.array([[measure_rate(s, index) for s in sources] for index in range(ROUND_COUNT)])


def run_in_subprocess(function, *arguments):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--scratch", type=Path, required=True, help="a new directory")
    parser.add_argument("--counts", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--side", type=int, default=64, help="the width of the JPEG files")
    parser.add_argument("--size", type=int, default=32, help="the size that they are resized to")
    parser.add_argument("--formats", nargs="+", choices=WRITERS, default=list(WRITERS))
    args = parser.parse_args()
    args.scratch.mkdir(parents=True)
    os.environ["XDG_CACHE_HOME"] = str(args.scratch / "cache")

    print("| Source | Images | First open | Later opens | Images/s | Of directory | Peak memory |")
    for count in args.counts:
        directory = args.scratch / str(count) / "images"
        run_in_subprocess(write_jpegs, directory, args.photos, count, args.side)
        names = {"Directory": str(directory)}
        starts = [run_in_subprocess(measure_start, str(directory), args.size)]
        for kind in args.formats:
            output_path = directory.with_name(kind.replace(".", "_"))
            names[kind] = str(run_in_subprocess(WRITERS[kind], directory, output_path))
            starts.append(run_in_subprocess(measure_start, names[kind], args.size))
        rates = run_in_subprocess(measure_rates, list(names.values()), args.size)
        medians, ratios = np.median(rates, axis=0), np.median(rates / rates[:, :1], axis=0)
        for kind, (first_seconds, later_seconds, memory), rate, ratio in zip(
            names, starts, medians, ratios, strict=True
        ):
            print(
                f"| {kind} | {count:,} | {first_seconds:.2f} s | {later_seconds:.2f} s "
                f"| {rate:,.0f} | {ratio:.0%} | {memory:.0f} MB |",
                flush=True,
            )


if __name__ == "__main__":
    main()
