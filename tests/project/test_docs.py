"""The links, commands and examples of README.md and docs/."""

import itertools
import re
import shlex
import sys
import types
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import PIL.Image
import pytest
import safetensors.numpy
from external_checkpoints import write_vae
from helpers import ROOT, SMALL_UNET, SMALL_UNET_FLAGS, create_tiny_config, read_log

import pguide_jax
from pguide_jax.cli.parser import parse_arguments
from pguide_jax.config import architectures, methods
from pguide_jax.config.overrides import apply_overrides
from pguide_jax.config.schema import flatten_mapping
from pguide_jax.config.training import Settings
from pguide_jax.data import registry
from pguide_jax.flow.gaussian import Gaussian
from pguide_jax.main import main

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def read_code_blocks(page, language):
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def read_commands(page):
    lines = "".join(read_code_blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("pguide ")]


def find_command(page, name):
    return next(arguments for arguments in read_commands(page) if arguments[0] == name)


def read_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def run_examples(page, namespace):
    for example in read_code_blocks(page, "python"):
        exec(example, namespace)
    return namespace


def test_configuration_page_lists_exactly_the_config_keys():
    text = (ROOT / "docs/configuration.md").read_text(encoding="utf-8")
    key_tables = text.partition("## Run and data")[2]
    documented_keys = set(re.findall(r"^\| `([\w.]+)` \|", key_tables, re.MULTILINE))
    configs = (pguide_jax.default_config(kind).to_dict() for kind in ("dit", "unet", "mlp"))
    expected_keys = {key for config in configs for key, _ in flatten_mapping(config)}
    assert documented_keys | {"model.kind"} == expected_keys


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    text = page.read_text(encoding="utf-8")
    for path, anchor in re.findall(r'(?:\]\(|src=")(?!http)([\w./-]*)#?([\w-]*)[)"]', text):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            assert anchor in read_anchors(target)


def test_pages_that_the_source_references_exist():
    patterns = ("pguide_jax/**/*.py", "configs/*.py", "benchmarks/**/*.py", "launch/*.sh")
    references = {
        reference
        for pattern in patterns
        for path in ROOT.glob(pattern)
        for reference in re.findall(r"docs/\w+\.md", path.read_text(encoding="utf-8"))
    }
    assert references
    assert [reference for reference in references if not (ROOT / reference).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse(page):
    for args in map(parse_arguments, read_commands(page)):
        if args.command == "train":
            config = pguide_jax.load_config(Path(args.config).stem)
            Settings.parse_values(apply_overrides(config, args.overrides), "config")


def test_config_examples_load(tmp_path):
    basic_example, reference_example = read_code_blocks("docs/configuration.md", "python")
    path = tmp_path / "my_config.py"
    path.write_text(basic_example, encoding="utf-8")
    assert pguide_jax.load_config(path).data.source == "mine.npz"

    path.write_text(f"import pguide_jax\n{reference_example}", encoding="utf-8")
    overrides = {"user.epochs": "20", "train.batch_size": "100"}
    values = apply_overrides(pguide_jax.load_config(f"{path}:large"), overrides)
    settings = Settings.parse_values(values, "config")
    assert (settings.model.width, settings.train.steps) == (256, 10_000)


@pytest.mark.slow
def test_extension_examples_run(tmp_path, monkeypatch, request):
    examples = read_code_blocks("docs/architecture.md", "python")
    network_code, backbone_code, objective_code, method_code, format_code = examples

    def create_module(name, code):
        module = types.ModuleType(name)
        monkeypatch.setitem(sys.modules, name, module)
        exec(code, vars(module))
        return module

    create_module("pguide_jax.models.convnet", network_code)
    exec(backbone_code, dict(vars(architectures)))
    request.addfinalizer(lambda: architectures.ARCHITECTURES.pop("convnet"))
    data_format = create_module("example_format", format_code)
    monkeypatch.setattr(registry, "DATA_FORMATS", (data_format, *registry.DATA_FORMATS))

    images = np.random.default_rng(0).integers(256, size=(8, 4, 4, 3), dtype=np.uint8)
    labels = np.arange(8) % 2
    data_path = tmp_path / "data.safetensors"
    safetensors.numpy.save_file({"images": images, "labels": labels}, data_path)
    config = pguide_jax.default_config("convnet")
    config.data.update(source=str(data_path), image_size=4)
    config.model.update(width=8, depth=1)
    config.train.update(steps=2, batch_size=8, optimizer="muon")
    config.sample.steps = 2
    model = pguide_jax.train(config, tmp_path / "run")
    assert model.sample([0, 1]).shape == (2, 4, 4, 3)

    objective = create_module("example_objective", objective_code).L1Objective(model.network)
    inputs = objective.sample_inputs(None, {"image": images, "label": labels}, jax.random.key(0))
    assert objective.compute_loss(model.weights.params, None, inputs) > 0

    namespace = dict(vars(methods))
    exec(method_code, namespace)
    assert namespace["METHODS"]["joint_interval"].is_dual_pass


@pytest.fixture
def small_quickstart(tmp_path, monkeypatch):
    """Work in `tmp_path`, where the config `quickstart` has a small U-Net and 200 of its digits."""
    monkeypatch.chdir(tmp_path)
    digits = registry.open_dataset("mnist_subset", 28, 1).train
    indices = np.random.default_rng(0).choice(len(digits), 220, replace=False)
    images, labels = (np.stack([digits[i][key] for i in indices]) for key in ("image", "label"))
    np.savez(
        "mnist.npz",
        x_train=images[:200],
        y_train=labels[:200],
        x_test=images[200:],
        y_test=labels[200:],
    )
    load_config = pguide_jax.load_config

    def load_small_config(name):
        config = load_config(name)
        if name == "quickstart":
            changes = {"data.source": str(tmp_path / "mnist.npz"), "train.batch_size": 8}
            config.update_from_flattened_dict(SMALL_UNET | changes)
        return config

    monkeypatch.setattr(pguide_jax, "load_config", load_small_config)
    monkeypatch.setattr("pguide_jax.cli.commands.load_config", load_small_config)


@pytest.mark.slow
def test_examples_run(small_quickstart, tmp_path, monkeypatch):
    namespace = {"__name__": "__main__"}
    # The page's second example only sets the log level, which would affect later tests.
    exec(read_code_blocks("docs/usage.md", "python")[0], namespace)
    assert namespace["images"].shape == (3, 28, 28, 1)
    assert pguide_jax.load("short-model").step == 200

    assert main([*find_command("docs/guidance.md", "train"), "--config.train.steps=8"]) == 0
    monkeypatch.setattr("pguide_jax.workflows.tune.TUNE_SAMPLE_COUNT", 16)
    run_examples("docs/guidance.md", namespace)
    assert namespace["tuned"].spec.sampling.passes <= 4
    assert namespace["samples"].passes == 20

    library_examples = read_code_blocks("docs/library.md", "python")[-3:]
    exec("".join(library_examples), namespace)
    assert namespace["costs"][-1] < namespace["costs"][0]
    np.testing.assert_array_equal(namespace["completed"][:, :14], namespace["images"][:, :14])
    assert (namespace["bits"] > 0).all()

    run_examples("docs/evaluation.md", namespace)
    assert len(namespace["sweep"].rows) == 3
    assert "accuracy" in namespace["result"].flags

    Path("runs/quickstart").symlink_to("short")
    Path("runs/ddpm").symlink_to("short")
    for arguments in read_commands("README.md"):
        if arguments[0] == "sample":
            assert main([*arguments, "--overwrite"]) == 0
    for name in ("evaluate", "tune"):
        assert main([*find_command("README.md", name), "--num=16"]) == 0
    assert len(run_examples("README.md", {})["images"]) == 2
    assert main([*find_command("docs/import_export.md", "export"), "--compiled"]) == 0
    assert run_examples("docs/import_export.md", {})["images"].shape == (3, 28, 28, 1)

    arrays = {"images": np.zeros((2, 64, 64, 3), np.uint8), "labels": [0, 1]}
    config = create_tiny_config("", {"train.steps": 1})
    assert run_examples("docs/data.md", arrays | {"config": config})["model"].num_classes == 2
    pguide_jax.encode("mine.npz", "latents", image_size=64, vae=write_vae(tmp_path / "vae"))
    run_examples("docs/formats.md", namespace)
    assert namespace["std"].shape == (11, 28, 28, 1)
    assert namespace["records"]["label"].tolist() == [0, 1]

    custom_model = run_examples("docs/training.md", namespace)["model"]
    assert custom_model.sample([3]).shape == (1, 28, 28, 1)


@pytest.mark.slow
def test_training_examples_run(small_quickstart, monkeypatch):
    wandb = mock.Mock(spec=["init", "Image"])
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    namespace = {"__name__": "__main__"}
    for marker in ("objective=", "callbacks="):
        (example,) = (x for x in read_code_blocks("docs/library.md", "python") if marker in x)
        assert len(example.splitlines()) < 30
        exec(example.replace("train.steps = 200", "train.steps = 8"), namespace)
        namespace["config"].log.every = 4
    calls = wandb.init.return_value.log.call_args_list
    logged_losses = [(call.kwargs["step"], call.args[0]["loss"]) for call in calls[:-1]]
    assert logged_losses == read_log(Path("runs/logged"), "loss")
    assert isinstance(wandb.Image.call_args.args[0], PIL.Image.Image)

    rng = np.random.default_rng(0)
    batch = {
        "image": rng.integers(256, size=(15, 2, 2, 1), dtype=np.uint8),
        "label": np.arange(15) % 3,
    }
    prior = Gaussian(jnp.zeros((4, 2, 2, 1)), jnp.ones((4, 2, 2, 1)))
    default = pguide_jax.VelocityObjective(None, "uniform", label_dropout=0.5)
    independent, coupled = (
        jax.device_get(jax.jit(objective.sample_inputs)(prior, batch, jax.random.key(0))[:2])
        for objective in (default, namespace["OptimalTransport"](default))
    )
    for label in range(3):
        z, x_1 = (array[label::3] for array in independent)
        pairings = np.array(list(itertools.permutations(x_1)))
        expected = pairings[np.square(pairings - z).sum((1, 2, 3, 4)).argmin()]
        np.testing.assert_array_equal(coupled[1][label::3], expected)


@pytest.mark.slow
def test_text_example_follows_a_new_prompt(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pguide_jax, "load_config", lambda _: create_tiny_config(""))
    words = itertools.product(("thin", "thick"), ("two", "six", "seven"), ("left", "right"))
    captions = [f"a {width} {digit} that leans {side}" for width, digit, side in words] * 4
    captions = [caption for caption in captions if caption != "a thick seven that leans left"]
    # Brightness represents thickness, so the held-out prompt requests a bright image.
    images = np.uint8([np.full((8, 8), 200 if "thick" in caption else 50) for caption in captions])
    namespace = run_examples("docs/vectors.md", {"images": images, "captions": captions})
    assert namespace["model"].spec.vector_size == 384
    assert namespace["samples"].mean() > 160


@pytest.mark.slow
def test_tutorial_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for class_name in ("cat", "dog"):
        Path("pets", class_name).mkdir(parents=True)
        for index in range(20):
            pixels = rng.integers(256, size=(16, 16, 3), dtype=np.uint8)
            PIL.Image.fromarray(pixels).save(f"pets/{class_name}/{index}.png")
    # These flags reduce the cost, and avoid the download of DINOv2.
    extra_flags = {
        "train": [
            "--config.data.image_size=16",
            *SMALL_UNET_FLAGS,
            "--config.train.steps=8",
            "--config.train.batch_size=8",
        ],
        "evaluate": ["--num=16"],
        "tune": ["--num=16", "--metrics=classifier"],
    }
    for arguments in read_commands("docs/tutorial.md"):
        assert main([*arguments, *extra_flags.get(arguments[0], [])]) == 0
    namespace = run_examples("docs/tutorial.md", {})
    assert namespace["images"].shape == (2, 16, 16, 3)
    assert namespace["model"].spec.sampling.passes <= 4
