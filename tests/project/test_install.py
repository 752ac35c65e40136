"""The package as users install it, outside the checkout."""

import json
import os
import re
import shutil
import stat
import subprocess
import sys

import pytest
from helpers import ROOT, SMALL_UNET

from pguide_jax.io.cache import get_cache_directory

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

# When nbclient replaces a widget's front end, it can miss the kernel's reply and hang.
EXECUTE_NOTEBOOK_SCRIPT = """
import sys, nbclient, nbformat
client = nbclient.NotebookClient(nbformat.read(sys.argv[1], 4), timeout=600)
client.comm_open_handlers.clear()
nbformat.write(client.execute(), sys.argv[1])
"""


def run_command(*command, **options):
    return subprocess.run(
        command, check=True, text=True, stdout=subprocess.PIPE, timeout=1800, **options
    ).stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository of its own, so that changes count before their commit."""
    directory = tmp_path_factory.mktemp("repository")
    for name in run_command("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, directory / name)
    git = ("git", "-C", directory, "-c", "user.name=test", "-c", "user.email=test@example.org")
    for command in (("init", "-q"), ("add", "."), ("commit", "-qm", "All files")):
        run_command(*git, *command)
    return directory


@pytest.fixture(scope="module")
def bin_directory(tmp_path_factory):
    """A new environment with only the declared dependencies, in Colab's Python if it is named."""
    directory = tmp_path_factory.mktemp("environment")
    run_command(os.environ.get("PGUIDE_COLAB_PYTHON", sys.executable), "-m", "venv", directory)
    return directory / "bin"


def create_isolated_options(directory):
    excluded_names = "PYTHONPATH", "JAX_COMPILATION_CACHE_DIR"
    env = {name: value for name, value in os.environ.items() if name not in excluded_names}
    return {"cwd": directory, "env": env}


@pytest.mark.parametrize("name", sorted(path.name for path in ROOT.glob("notebooks/*.ipynb")))
def test_a_notebook_installs_the_package_and_runs(
    repository, bin_directory, synthetic_dataset_path, tmp_path, name
):
    run_command(bin_directory / "pip", "--quiet", "install", "ipykernel", "nbclient")
    run_command(bin_directory / "pip", "--quiet", "uninstall", "--yes", "pguide-jax")
    notebook = json.loads((ROOT / "notebooks" / name).read_text(encoding="utf-8"))
    for cell in notebook["cells"]:
        assert not cell.get("outputs")
        text = "".join(cell["source"]).replace('SOURCE = ""', f"SOURCE = {str(repository)!r}")
        text = text.replace('DATA = "cifar10"', f"DATA = {str(synthetic_dataset_path)!r}")
        text = re.sub(r"(?m)^(\w*STEPS|SAMPLE_COUNT) = \d+", r"\1 = 12", text)
        text = re.sub(
            r'(?m)^( *)config = pguide_jax.load_config\("(quickstart|folder)"\)$',
            rf"\g<0>\n\1config.update_from_flattened_dict({SMALL_UNET})",
            text,
        )
        cell["source"] = re.sub(r"(?m)^(IMAGE_SIZE|BATCH_SIZE) = \d+", r"\1 = 8", text)
    (tmp_path / name).write_text(json.dumps(notebook))
    run_command(
        bin_directory / "python",
        "-c",
        EXECUTE_NOTEBOOK_SCRIPT,
        name,
        **create_isolated_options(tmp_path),
    )

    executed = json.loads((tmp_path / name).read_text(encoding="utf-8"))
    image_cells = [
        cell for cell in executed["cells"] if "image/png" in json.dumps(cell.get("outputs"))
    ]
    assert len(image_cells) >= 2
    # A slider's failure does not stop the notebook.
    assert '"ename"' not in json.dumps(executed)
    assert ("interact(" in json.dumps(image_cells)) == (name == "tour.ipynb")


@pytest.mark.parametrize("install_source", ["wheel", "git"])
def test_the_installed_command_trains_the_quickstart(
    repository, bin_directory, tmp_path, install_source
):
    pip = (bin_directory / "pip", "--quiet")
    requirement = f"git+{repository.as_uri()}"
    if install_source == "wheel":
        run_command(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, repository)
        (requirement,) = tmp_path.glob("*.whl")
    run_command(*pip, "uninstall", "--yes", "pguide-jax")
    run_command(*pip, "install", requirement)

    options = create_isolated_options(tmp_path)
    run_command(
        bin_directory / "pguide",
        "train",
        "--config=quickstart",
        "--config.train.steps=5",
        **options,
    )
    run_command(
        bin_directory / "pguide",
        "sample",
        "--model=runs/quickstart/export",
        "--labels=3",
        **options,
    )
    assert (tmp_path / "runs/quickstart/samples.png").is_file()
    assert (tmp_path / "samples.png").is_file()
    cache_directory = get_cache_directory("compiled")
    assert stat.S_IMODE(cache_directory.stat().st_mode) == 0o700
    assert any(cache_directory.glob("jit_take_step-*"))
