"""Parsing the command line: the command, `--flagfile` and the `--config.KEY` overrides."""

import argparse
import collections
import re
from collections.abc import Sequence

from absl import flags as absl_flags

from pguide_jax import __version__

COMMAND_SUMMARIES = {
    "train": "train a model, or resume a run",
    "sample": "generate images with a model",
    "steer": "add prior steering to a model with the standard prior, without training",
    "distill": "learn a flow map, which makes guided samples in 1 to 4 passes",
    "tune": "find the best sampling defaults for a budget of passes",
    "evaluate": "compute metrics of a model or of existing samples",
    "sweep": "evaluate a grid of methods, scales and step counts",
    "figures": "plot trajectories, steering variants and the prior",
    "invert": "map images to their initial noise",
    "edit": "noise existing images partly, and generate them again",
    "inpaint": "generate the masked part of existing images",
    "likelihood": "compute the log-likelihood and bits per dimension of images",
    "classifier": "train the classifier of classifier guidance",
    "diagnose": "measure how closely prior steering approximates CFG",
    "export": "copy a model to a small, self-contained directory",
    "encode": "cache images as VAE latents, or resume a cache",
    "import": "convert another project's checkpoint to an export",
}
_TRAIN_FLAG_PREFIXES = ("--config", "--noconfig.", "--workdir")
_OVERRIDE_PATTERN = re.compile(r"--(no)?config\.([^=]*)(?:=(.*))?", re.DOTALL)


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """Parse the command line, or print an error and exit with status 2.

    Args:
        argv: The arguments after the program's name. If they start with a flag of `train`, the
            command may be omitted.

    Returns:
        The `command`, one attribute for each of its flags, and the `overrides` for
        `apply_overrides`. An option that was not passed is None.
    """
    parser = argparse.ArgumentParser(
        prog="pguide",
        description="Flow matching with guidance in one network pass per step.",
        epilog="--flagfile=FILE inserts the lines of FILE as arguments of any command.",
    )
    parser.add_argument("--version", action="version", version=f"pguide-jax {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for command, summary in COMMAND_SUMMARIES.items():
        subparsers.add_parser(command, help=summary, allow_abbrev=False)
    for each_parser in (parser, *subparsers.choices.values()):
        each_parser.suggest_on_error = True  # Python 3.13 ignores it, and has no such argument.

    try:
        arguments = absl_flags.FlagValues().read_flags_from_files(list(argv))
    except (absl_flags.Error, UnicodeDecodeError) as error:
        parser.error(f"cannot read --flagfile: {error}")
    if arguments and arguments[0].startswith(_TRAIN_FLAG_PREFIXES):
        arguments = ["train", *arguments]

    command = arguments[0] if arguments else ""
    if command in COMMAND_SUMMARIES:
        # This imports pydantic and NumPy, which `pguide --help` does not need.
        from pguide_jax.cli.command_flags import add_command_flags

        add_command_flags(subparsers.choices[command], command)
    overrides: dict[str, object] = {}
    if command == "train":
        arguments, overrides = _extract_overrides(arguments)
    return parser.parse_args(arguments, argparse.Namespace(overrides=overrides))


def _extract_overrides(arguments: Sequence[str]) -> tuple[list[str], dict[str, object]]:
    """Separate the overrides, whose keys depend on the config, from the other arguments."""
    other_arguments = []
    values_by_key: dict[str, list[str | bool]] = {}
    queue = collections.deque(arguments)
    while queue:
        argument = queue.popleft()
        match = _OVERRIDE_PATTERN.fullmatch(argument)
        # argparse reports `--noconfig.KEY=VALUE` as unrecognized.
        if not match or (match[1] and match[3] is not None):
            other_arguments.append(argument)
            continue
        negation, key, text = match.groups()
        value: str | bool
        if negation:
            value = False
        elif text is not None:
            value = text
        elif queue and not re.match(r"--|-h$", queue[0]):  # `train` has no positional arguments.
            value = queue.popleft()
        else:
            value = True
        values_by_key[key] = [*values_by_key.pop(key, []), value]  # ordered by last occurrence
    return other_arguments, {
        key: values[0] if len(values) == 1 else values for key, values in values_by_key.items()
    }
