"""Config files, the built-in configs, and the imports of the `config` package."""

import subprocess
import sys

import pytest

from pguide_jax import PGuideError, default_config, load_config
from pguide_jax.config.loading import derive_run_name
from pguide_jax.config.training import Settings


def test_the_config_package_imports_no_jax():
    script = """
import importlib, pkgutil, sys
import pguide_jax.config

for module in pkgutil.iter_modules(pguide_jax.config.__path__, "pguide_jax.config."):
    importlib.import_module(module.name)
config = pguide_jax.load_config("imagenet_unet")
pguide_jax.config.training.Settings.parse_values(config.to_dict(), "config").sample.passes
print(*sys.modules)
"""
    modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "pguide_jax.config.sweeps" in modules
    assert not modules & {"jax", "jaxlib", "flax"}


@pytest.mark.parametrize("name", ["mnist", "cifar10"])
def test_built_in_configs_match_the_paper(name):
    settings = Settings.parse_values(load_config(name).to_dict(), name)
    assert (settings.prior.kind, settings.prior.fit) == ("gaussian", "network")
    assert (settings.train.steps, settings.train.times) == (400_000, "uniform")
    assert (settings.sample.solver, settings.sample.steps, settings.sample.w) == ("euler", 50, 1)


def test_a_built_in_name_takes_precedence_and_works_in_any_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "toy2d").write_text("not a config")
    assert load_config("toy2d").model.kind == "mlp"


@pytest.mark.parametrize(
    ("file_name", "suffix", "expected_source", "expected_run_name"),
    [
        ("mine.py", "", "default", "mine"),
        ("mine.py", ":tfds:a/b", "tfds:a/b", "mine_tfds_a_b"),
        ("a:b.py", "", "default", "a:b"),
    ],
)
def test_the_text_after_a_colon_is_passed_to_get_config(
    tmp_path, file_name, suffix, expected_source, expected_run_name
):
    (tmp_path / file_name).write_text(
        "from ml_collections import ConfigDict\n"
        "def get_config(source='default'): return ConfigDict({'data': {'source': source}})\n"
    )
    argument = f"{tmp_path / file_name}{suffix}"
    assert load_config(argument).data.source == expected_source
    assert derive_run_name(argument) == expected_run_name


def test_a_string_is_rejected_if_get_config_takes_none():
    with pytest.raises(PGuideError, match="FILE:STRING"):
        load_config("toy2d:large")


def test_only_the_user_section_accepts_new_keys():
    for config in (default_config(), load_config("quickstart")):
        config.user.note = "first"
        assert config.to_dict()["user"] == {"note": "first"}
        with pytest.raises(AttributeError, match=r"config\.user"):
            config.note = "first"
        with pytest.raises(AttributeError, match="'learning_rate'"):
            config.train.lr = 1e-3


def test_validation_suggests_the_key_that_an_abbreviation_stands_for():
    with pytest.raises(PGuideError, match=r"train\.lr.*'train\.learning_rate'"):
        Settings.parse_values({"train": {"lr": 1e-3}}, "config")
