"""The scripts of the paper's tables use only flags and settings that the commands accept."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT

from pguide_jax.cli.parser import parse_arguments
from pguide_jax.config.evaluation import EvaluationSettings
from pguide_jax.config.loading import load_config
from pguide_jax.config.overrides import apply_overrides
from pguide_jax.config.training import Settings
from pguide_jax.sweeps.grid import Grid


def run_script(script_name, flags, tmp_path):
    for name in ("a b.pth", "c.pth"):
        (tmp_path / name).touch()
    mock_pguide = tmp_path / "pguide"
    mock_pguide.write_text(
        f"#!{sys.executable}\nimport json, sys\nprint(json.dumps(sys.argv[1:]))\n"
    )
    mock_pguide.chmod(0o700)
    command = [ROOT / f"launch/{script_name}.sh", *flags]
    env = os.environ | {"PGUIDE": str(mock_pguide)}
    return subprocess.run(
        command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=60
    )


@pytest.mark.parametrize("small", [False, True], ids=["paper", "small"])
@pytest.mark.parametrize(("number", "count"), [(1, 6), (2, 4), (3, 2), (4, 2), (5, 2), (6, 1)])
def test_a_table_sweeps_the_models_that_it_trains(number, count, small, tmp_path):
    flags = ["--small"] if small else ["--lfm_dit=a b.pth", "--lfm_unet=c.pth"]
    result = run_script(f"table{number}", [*flags, "--out=my runs"], tmp_path)
    assert result.returncode == 0, result.stderr
    settings_by_path, swept_settings = {}, []
    for args in (parse_arguments(json.loads(line)) for line in result.stdout.splitlines()):
        if args.command == "train":
            settings = Settings.parse_values(
                apply_overrides(load_config(args.config), args.overrides), ""
            )
            assert settings.train.init_from in ("", *map(str, settings_by_path))
            assert settings_by_path.setdefault(args.workdir, settings) == settings
            assert (settings.train.steps == 400_000) != small
        elif args.command == "sweep":
            assert (args.num, args.steps) == ((1_000, "20") if small else (50_000, "50"))
            options = {name: value for name, value in vars(args).items() if value is not None}
            for schema in (Grid, EvaluationSettings):
                schema.parse_values(
                    {k: v for k, v in options.items() if k in schema.model_fields}, ""
                )
            swept_settings += [settings_by_path[Path(path)] for path in args.model]
        else:
            settings_by_path[args.out] = None
    assert len(set(swept_settings)) == len(swept_settings) == count


def test_the_equal_cost_script_sweeps_the_models_that_it_creates(tmp_path):
    result = run_script("routes", ["--small", "--out=my runs"], tmp_path)
    assert result.returncode == 0, result.stderr
    created_paths, grids = set(), []
    for args in (parse_arguments(json.loads(line)) for line in result.stdout.splitlines()):
        if args.command == "sweep":
            assert created_paths >= set(map(Path, args.model))
            options = {k: v for k, v in vars(args).items() if k in Grid.model_fields}
            grids.append(Grid.parse_values({k: v for k, v in options.items() if v is not None}, ""))
        else:
            created_paths.add(Path(args.workdir if args.command == "train" else args.out))
    assert [grid.passes or grid.steps for grid in grids] == [(1, 2, 4, 8), (50,)] * 2


def test_each_prior_gets_only_the_overrides_that_it_uses(tmp_path):
    overrides = ["--config.prior.min_std=0.1", "--config.sample.w=1.2", "--config.seed=1"]
    commands = map(
        json.loads, run_script("table1", ["--small", *overrides], tmp_path).stdout.splitlines()
    )
    train_overrides = [
        parse_arguments(command).overrides for command in commands if command[0] == "train"
    ]
    actual = {
        values["prior.kind"]: values.keys() - {"prior.kind", "data.source"}
        for values in train_overrides
    }
    assert actual == {
        "standard": {"seed"},
        "mean": {"seed", "sample.w"},
        "gaussian": {"seed", "sample.w", "prior.min_std"},
    }


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--out=x", "--lfm_dit=FILE"), ("--num=5O", "--num"), ("--reference=no", "--reference")],
)
def test_invalid_flags_are_rejected_before_any_training(flag, message, tmp_path):
    result = run_script("table2", ["--lfm_unet=c.pth", flag], tmp_path)
    assert result.returncode == 2 and message in result.stderr and '"train"' not in result.stdout
