"""The commands from `main`: their outputs, and their errors for invalid input."""

import numpy as np
import pytest
from helpers import ROOT, assert_trees_equal, read_log
from PIL import Image

import pguide_jax
from pguide_jax.main import main


@pytest.fixture(autouse=True)
def use_empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_the_cifar10_config_trains_samples_and_exports_with_a_small_unet(tmp_path):
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (40, 32, 32, 3), np.uint8)
    np.savez("photos.npz", x_train=images, y_train=np.arange(40) % 4)
    overrides = {
        "data.source": "photos.npz",
        "prior.widths": "8",
        "prior.steps": "3",
        "model.width": "8",
        "model.multipliers": "1,2",
        "model.blocks": "1",
        "train.steps": "3",
        "train.batch_size": "4",
        "sample.steps": "2",
    }
    flags = [f"--config.{key}={value}" for key, value in overrides.items()]
    assert main([f"--config={ROOT}/configs/cifar10.py", *flags]) == 0

    run_directory = tmp_path / "runs/cifar10"
    assert [step for step, _ in read_log(run_directory, "loss", "prior")] == [3]
    with Image.open(run_directory / "samples.png") as grid:
        assert (grid.mode, grid.size) == ("RGB", (4 * 34, 2 * 34))
    assert main(["export", f"--model={run_directory}", "--out=shared"]) == 0
    model = pguide_jax.load("shared")
    assert (model.num_classes, model.spec.architecture.kind) == (4, "unet")
    assert_trees_equal(model.weights, pguide_jax.load(run_directory).weights)


def test_each_output_format_matches_the_python_api(workdir, model, tmp_path):
    flags = ["sample", f"--model={workdir}", "--labels=2, grey", "--num=5", "--w=1.2", "--seed=3"]
    for output_path in ("a/b.npz", "grid.PNG", "w1.2"):
        assert main([*flags, "--batch_size=2", f"--out={output_path}"]) == 0
    expected = model.sample([2, 1, 2, 1, 2], seed=3, w=1.2, batch_size=2)

    with np.load("a/b.npz") as arrays:
        assert_trees_equal(dict(arrays), {"arr_0": expected, "arr_1": np.array([2, 1, 2, 1, 2])})
    files = sorted((tmp_path / "w1.2").iterdir())
    assert [file.name for file in files[:2]] == ["000000-_light.png", "000001-grey.png"]
    assert_trees_equal(np.stack([np.array(Image.open(file)) for file in files]), expected[..., 0])
    assert_trees_equal(np.array(Image.open("grid.PNG"))[11:19, 1:9], expected[4, ..., 0])


@pytest.mark.parametrize(("flags", "seed"), [([], 0), (["--seed=4321"], 4321)])
def test_sample_prints_its_seed(workdir, capfd, flags, seed):
    assert main(["sample", f"--model={workdir}", *flags]) == 0
    assert f"seed: {seed}." in capfd.readouterr().err.lower()


def test_existing_output_is_replaced_only_with_overwrite(workdir, tmp_path, assert_rejected):
    command = ["sample", f"--model={workdir}"]
    (tmp_path / "samples.png").write_text("existing content")
    assert main(command) == 0
    assert_rejected([*command, "--out=samples.png"], "--overwrite")
    (tmp_path / "used_directory").mkdir()
    (tmp_path / "used_directory/notes.txt").write_text("existing content")
    assert_rejected([*command, "--out=used_directory"], "used_directory")
    assert_rejected(["export", f"--model={workdir}", "--out=used_directory"], "used_directory")
    assert main([*command, "--out=used_directory", "--overwrite"]) == 1
    assert [path.name for path in (tmp_path / "used_directory").iterdir()] == ["notes.txt"]
    assert (tmp_path / "samples.png").read_text() == "existing content"
    assert main([*command, "--out=samples.png", "--overwrite"]) == 0
    assert (tmp_path / "samples.png").read_bytes() == (tmp_path / "samples-2.png").read_bytes()


@pytest.mark.parametrize(
    ("flag", "expected_text"),
    [
        ("--config=quikstart", "'quickstart'"),
        ("--config.train.stpes=5", "'train.steps'"),
        ("--config.train.steps=many", "train.steps is 'many'"),
        ("--config.train.steps=0", "train.steps is 0"),
        ("--config.train.steps=True", "train.steps is 'True'"),
        ("--config.prior.kind=gausian", "prior.kind is 'gausian'"),
        ("--config.model.kind=Unet", "'unet'"),
        ("--config.model.blocks=0", "model.blocks is 0"),
        ("--config.sample.w=nan", "sample.w is 'nan'"),
        ("--config.data.image_size=30", "(30)"),
        ("--config.data.source=absent.npz", "absent.npz"),
    ],
)
def test_invalid_training_flags_are_rejected(assert_rejected, flag, expected_text):
    assert_rejected(["train", "--config=quickstart", flag], expected_text)


@pytest.mark.parametrize(
    ("body", "expected_text"),
    [
        ("config.train.stpes = 5", "mine.py, line 4"),
        ("config.train.stpes = 5", "'steps'"),
        ("config.unlock().train.stpes = 5", "train.stpes"),
        ("config.train.label_dropout = 0; config.sample.w_cfg = 2", "train.label_dropout"),
        ("config.train.label_free = True; config.prior.kind = 'standard'", "train.label_free"),
        ("config.model.heads = 5", "model.heads (5)"),
        ("config.model.patch_size = 7", "model.patch_size (7)"),
        ("config = None", "ConfigDict"),
        ("(", "mine.py, line 4"),
    ],
)
def test_invalid_config_files_are_rejected(assert_rejected, tmp_path, body, expected_text):
    (tmp_path / "mine.py").write_text(
        f"import pguide_jax\ndef get_config():\n  config = pguide_jax.default_config()\n"
        f"  {body}\n  return config\n"
    )
    assert_rejected(["train", "--config=mine.py"], expected_text)


@pytest.mark.parametrize(
    ("flag", "expected_text"),
    [
        ("--model=absent", "absent"),
        ("--labels=7", "'7'"),
        ("--w=nan", "w is nan"),
        ("--num=0", "num"),
        ("--num=1000000000", "10,000,000"),
        ("--num=5000000", "grid"),
        ("--out=a.jpg", ".jpg"),
    ],
)
def test_invalid_sampling_flags_are_rejected(assert_rejected, workdir, flag, expected_text):
    assert_rejected(["sample", f"--model={workdir}", "--out=new/a.png", flag], expected_text)


def test_train_receives_the_run_name_and_the_keys_without_indices(monkeypatch, tmp_path):
    calls = []
    monkeypatch.setattr(pguide_jax, "train", lambda *args, **kwargs: calls.append((args, kwargs)))
    (tmp_path / "mine.py").write_text("from pguide_jax import default_config as get_config\n")
    assert main(["--config=mine.py:unet", "--config.model.multipliers[0]=4"]) == 0
    (((config, workdir), options),) = calls
    assert config["model"]["multipliers"] == (4, 2, 2, 2)
    assert workdir.as_posix() == "runs/mine_unet"
    assert options == {"explicit_keys": {"model.multipliers"}}
