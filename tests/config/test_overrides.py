"""`--config.KEY` flags, from the command line to validated settings."""

import pytest
from ml_collections import ConfigDict, config_dict

from pguide_jax import PGuideError, default_config, load_config
from pguide_jax.cli.parser import parse_arguments
from pguide_jax.config.overrides import apply_overrides
from pguide_jax.config.training import Settings


def apply_flags(config, *flags):
    return apply_overrides(config, parse_arguments(["--config=unused", *flags]).overrides)


def parse_flags(*flags, config=None):
    config = default_config("unet") if config is None else config
    return Settings.parse_values(apply_flags(config, *flags), "config")


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("model.multipliers", "(1, 2)", (1, 2)),
        ("model.multipliers", "[1, 2]", (1, 2)),
        ("model.multipliers", "1,2", (1, 2)),
        ("model.attention_at", "14", (14,)),
        ("model.attention_at", "", ()),
        ("log.score_metrics", "dinov2,inception", ("dinov2", "inception")),
        ("data.source", "2024", "2024"),
        ("data.source", "a=b.npz", "a=b.npz"),
        ("data.channels", "1", 1),
        ("data.flip", "true", True),
        ("data.white_level", "4095", 4095),
        ("data.background", "black", "black"),
        ("train.steps", "1e3", 1000),
        ("train.learning_rate", "1", 1.0),
        ("sample.w", "-1", -1.0),
    ],
)
def test_text_is_parsed_by_the_type_of_its_key(key, text, expected):
    section, name = key.split(".")
    for flags in ([f"--config.{key}={text}"], [f"--config.{key}", text]):
        actual = getattr(getattr(parse_flags(*flags), section), name)
        assert (actual, type(actual)) == (expected, type(expected))


def test_a_boolean_needs_no_value_and_the_last_flag_takes_precedence():
    assert parse_flags("--config.data.flip").data.flip
    assert parse_flags("--noconfig.data.flip", "--config.data.flip", "--config.seed=1").data.flip
    assert not parse_flags("--config.data.flip=True", "--noconfig.data.flip").data.flip


def test_none_unsets_a_key():
    config = default_config()
    config.data.update(white_level=4095, background="black", vae="some/vae")
    flags = [f"--config.data.{name}=None" for name in ("white_level", "background", "vae")]
    assert parse_flags(*flags, config=config).data == Settings().data


def test_an_index_sets_one_element():
    settings = parse_flags("--config.model.multipliers[1]=3", "--config.model.multipliers[-1]=4")
    assert settings.model.multipliers == (1, 3, 2, 4)


@pytest.mark.parametrize(("texts", "expected"), [(["1", "2"], (1, 2)), (["1,2", "1,4"], (1, 4))])
def test_repeated_elements_accumulate_and_repeated_tuples_replace(texts, expected):
    flags = [f"--config.model.multipliers={text}" for text in texts]
    assert parse_flags(*flags).model.multipliers == expected


def test_keys_that_a_config_omits_can_be_set():
    flags = ["--config.seed=3", "--config.prior.widths[0]=8", "--config.model.kind=unet"]
    settings = parse_flags(*flags, "--config.model.blocks=1", config=ConfigDict())
    assert (settings.seed, settings.prior.widths[0], settings.model.blocks) == (3, 8, 1)


def test_another_backbone_starts_from_its_own_defaults():
    flags = ["--config.model.blocks=1", "--config.model.kind=unet"]
    settings = parse_flags(*flags, config=load_config("mnist"))
    assert settings.model.model_dump() == default_config("unet").model.to_dict() | {"blocks": 1}


@pytest.fixture
def config_with_references(tmp_path):
    (tmp_path / "references.py").write_text("""
import pguide_jax

def get_config():
    config = pguide_jax.default_config()
    config.user.epochs = 3
    config.train.steps = config.user.get_ref("epochs") * 100
    config.train.warmup_steps = config.train.get_ref("steps") // 10
    config.train.fsdp = config.train.get_ref("remat")
    return config
""")
    return load_config(tmp_path / "references.py")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], (300, 30, False)),
        (["--config.user.epochs=5"], (500, 50, False)),
        (["--config.train.steps=70", "--config.train.remat=true"], (70, 7, True)),
        (["--config.train.warmup_steps=1", "--config.user.epochs=5"], (500, 1, False)),
    ],
)
def test_references_follow_overrides(config_with_references, flags, expected):
    train = parse_flags(*flags, config=config_with_references).train
    assert (train.steps, train.warmup_steps, train.fsdp) == expected


def test_a_reference_that_cannot_be_evaluated_names_the_override(config_with_references):
    with pytest.raises(PGuideError, match=r"train\.steps.*many"):
        parse_flags("--config.train.steps=many", config=config_with_references)


@pytest.fixture
def config_with_user_keys():
    config = default_config()
    config.user.update(count=1, rate=0.5, debug=True, optional=None, layers=[{"size": 1}, 2])
    config.user.update(nested={"size": 1}, tag=config_dict.placeholder(str))
    return config


def test_user_keys_keep_their_types_and_are_not_stored(config_with_user_keys):
    texts = ["count=None", "rate=2", "optional=true", "layers[0].size=5", "layers[1]=6", "tag=07"]
    flags = [f"--config.user.{text}" for text in (*texts, "nested={'depth': 2}")]
    values = apply_flags(config_with_user_keys, *flags, "--noconfig.user.debug")
    assert values["user"] == {
        "count": None,
        "rate": 2,
        "debug": False,
        "optional": True,
        "layers": [{"size": 5}, 6],
        "nested": {"depth": 2},
        "tag": "07",
    }
    assert Settings.parse_values(values, "config").model_dump() == Settings().model_dump()


@pytest.mark.parametrize(
    ("flag", "expected_pattern"),
    [
        ("--config.train.lr=1", r"'train\.learning_rate'"),
        ("--config.prior.lr=1", r"'prior\.learning_rate'"),
        ("--config.train.stpes=5", r"'train\.steps'"),
        ("--config.train=5", "'train'"),
        ("--config.data.source", r"data\.source"),
        ("--noconfig.train.steps", r"train\.steps"),
        ("--config.train.steps=True", r"train\.steps.*'True'"),
        ("--config.train.steps=None", r"train\.steps.*None"),
        ("--config.data.white_level=True", r"data\.white_level.*'True'"),
        ("--config.data.flip=maybe", r"data\.flip.*'maybe'"),
        ("--config.train.steps[0]=1", r"train\.steps\[0\]"),
        ("--config.prior.widths[4]=8", r"prior\.widths\[4\]"),
        ("--config.prior.widths[x]=8", r"prior\.widths\[x\]"),
        ("--config.model.kind=Unet", "'unet'"),
        ("--config.user.cuont=2", "'count'"),
        ("--config.user.count=many", r"user\.count.*'many'"),
        ("--config.user.debug=maybe", r"user\.debug.*'maybe'"),
    ],
)
def test_an_invalid_override_is_rejected(config_with_user_keys, flag, expected_pattern):
    with pytest.raises(PGuideError, match=expected_pattern):
        parse_flags(flag, config=config_with_user_keys)
