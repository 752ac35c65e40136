"""Commands on the data that users have: other formats, no labels, and non-square images."""

import json

import numpy as np
import pytest
from dataset_files import EXPECTED, IMAGES, INDICES, LABELS, open_data, read_labels
from external_checkpoints import write_vae
from helpers import assert_trees_equal, create_tiny_config, write_config
from image_files import encode_png, write_files
from PIL import Image

import pguide_jax
from pguide_jax import PGuideError
from pguide_jax.config.training import DataSettings
from pguide_jax.data.image_io import preprocess_image
from pguide_jax.data.sample_files import open_images
from pguide_jax.main import main
from pguide_jax.sampling.outputs import write_directory


def create_short_config(source, steps=2, **changes):
    config = create_tiny_config(source, {"train.steps": steps, "train.batch_size": 4} | changes)
    config.log = pguide_jax.default_config().log
    config.model = pguide_jax.default_config("mlp").model
    config.model.update(width=8, depth=1)
    return config


@pytest.mark.parametrize(
    ("value", "expected"),
    [("8", 8), ("8,16", (8, 16)), ("(8, 16)", (8, 16)), ([8, 16], (8, 16)), ((8, 8), 8)],
)
def test_image_size_is_parsed(value, expected):
    assert DataSettings.parse_values({"image_size": value}, "config").image_size == expected


@pytest.mark.parametrize("value", [0, "8x16", (8, 1025), (8, 8, 3), (), 8.5])
def test_invalid_image_size_is_rejected(value):
    with pytest.raises(PGuideError, match="image_size"):
        DataSettings.parse_values({"image_size": value}, "config")


def test_non_square_size_crops_the_center_without_distortion():
    pixels = np.random.default_rng(0).integers(256, size=(4, 8), dtype=np.uint8)
    image = Image.fromarray(np.pad(pixels, ((2, 2), (0, 0))).repeat(2, 0).repeat(2, 1))
    np.testing.assert_array_equal(preprocess_image(image, (4, 8), 1)[..., 0], pixels)


@pytest.mark.slow
def test_object_with_non_square_images_resumes_exactly(tmp_path):
    def train_model(name, steps, labels=LABELS):
        config = create_short_config("", steps, **{"data.image_size": (4, 8)})
        return pguide_jax.train(config, tmp_path / name, dataset=(IMAGES, labels))

    train_model("resumed", 2)
    with pytest.raises(PGuideError, match="data differs"):
        train_model("resumed", 5, LABELS[::-1])
    assert_trees_equal(train_model("resumed", 5).weights, train_model("uninterrupted", 5).weights)
    model = pguide_jax.load(tmp_path / "resumed/export")
    assert (model.class_names, model.spec.image_shape) == (["cat", "dog"], (4, 8, 1))
    with pytest.raises(PGuideError, match="--data"):
        pguide_jax.evaluate(model)


def test_unlabeled_model_rejects_guidance(tmp_path, assert_rejected):
    write_files(tmp_path, {f"photos/{i}.png": encode_png(x) for i, x in enumerate(IMAGES)})
    config = write_config(tmp_path / "config.py", create_short_config(tmp_path / "photos"))
    flags = ["train", f"--config={config}", f"--workdir={tmp_path / 'run'}"]
    for key, value in (("sample.w", 1.5), ("sample.w_cfg", 2), ("data.white_level", 4095)):
        assert_rejected([*flags, f"--config.{key}={value}"], key)
    assert main(flags) == 0  # The config file's w of 1.1 is replaced.
    for name in ("w", "w_cfg"):
        with pytest.raises(PGuideError, match=f"{name}=2 .*without labels"):
            pguide_jax.load(tmp_path / "run").sample([0], **{name: 2})


@pytest.mark.parametrize("layout", ["flat", "class_directories"])
def test_samples_can_be_trained_on(tmp_path, workdir, layout):
    flags = ["sample", f"--model={workdir}", "--num=6", f"--layout={layout}"]
    assert main([*flags, f"--out={tmp_path / 'a.npz'}"]) == 1
    assert main([*flags, f"--out={tmp_path / 'samples'}"]) == 0
    source = open_data(tmp_path / "samples").train
    assert source.class_names == ("_light", "dark", "grey")
    brightness = [source[index]["image"].mean() for index in range(6)]
    assert np.argsort(np.bincount(source.labels, brightness)).tolist() == [1, 2, 0]


@pytest.mark.parametrize("layout", ["flat", "class_directories"])
def test_similar_class_names_stay_separate_classes(tmp_path, layout):
    names = ["a/b", "a:b", "A_b", "..", "", "tench, a fish"]
    images = [np.zeros((4, 8, 3), np.uint8)] * 12
    write_directory(tmp_path / "samples", images, np.arange(12) % 6, names, layout)
    source = open_data(tmp_path / "samples").train
    assert source.class_counts == (2,) * 6
    assert ("tench, a fish" in source.class_names) == (layout == "class_directories")
    assert open_images(tmp_path / "samples").shape == (4, 8, 1)


@pytest.mark.slow
def test_files_of_the_formats_own_tools(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "huggingface"))
    import datasets
    import torch
    import webdataset

    monkeypatch.chdir(tmp_path)
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=["cat", "dog"])}
    columns = {"image": list(map(Image.fromarray, IMAGES)), "label": INDICES}
    hugging_face = datasets.Dataset.from_dict(columns, datasets.Features(features))
    hugging_face.to_parquet("train.parquet")
    with webdataset.ShardWriter("train-%06d.tar", maxcount=5) as writer:
        for index, (image, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
            writer.write({"__key__": f"{index:06d}", "png": image, "json": {"label": label}})
    tensors = torch.tensor(np.stack(IMAGES)).permute(0, 3, 1, 2) / 255, torch.tensor(INDICES)
    pytorch = torch.utils.data.TensorDataset(*tensors)
    pytorch.classes = ["cat", "dog"]
    shards = "train-{000000..000001}.tar"
    for source in ("train.parquet", shards, hugging_face, pytorch):
        assert read_labels(open_data(source).train) == EXPECTED
    vectors = torch.arange(16).reshape(8, 2) / 2
    columns = {"image": columns["image"], "embedding": vectors.tolist()}
    datasets.Dataset.from_dict(columns).to_parquet("vectors.parquet")
    for source in ("vectors.parquet", torch.utils.data.TensorDataset(tensors[0], vectors)):
        np.testing.assert_array_equal(open_data(source).train.vectors, vectors)

    vae = write_vae(tmp_path / "vae")
    flags = ["--data=train.parquet", "--out=latents", "--image_size=8,16", f"--vae={vae}"]
    assert main(["encode", *flags]) == 0
    latents = open_data("latents").train
    assert (latents.labels.tolist(), latents[0]["latents"].shape) == (INDICES, (2, 2, 4, 8, 4))

    config = write_config(tmp_path / "config.py", create_short_config(shards))
    assert (
        main(["train", f"--config={config}", "--workdir=run", "--config.data.image_size=4,8"]) == 0
    )
    assert main(["evaluate", "--model=run", "--num=16", "--metrics=memorisation", "--out=a"]) == 0
    assert json.loads((tmp_path / "a/metrics.json").read_text())["samples"]["shape"] == [4, 8, 1]
