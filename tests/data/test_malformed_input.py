"""Malicious or oversized input is handled safely, within 3 GiB and 60 seconds."""

import csv
import io
import pickle
import re
import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
from helpers import create_tiny_config, get_error_message, run_pguide, write_config
from PIL import Image

import pguide_jax

pytestmark = pytest.mark.slow


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("code_ran"),)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    yield
    assert not Path("code_ran").exists()
    assert [path.name for path in tmp_path.iterdir()] == ["cwd"]


def run_with_memory_limit(*flags, timeout=60):
    return run_pguide(*flags, limits=("-d", str(3 * 2**20)), timeout=timeout)


def get_training_error(source):
    message = get_error_message(
        run_with_memory_limit("--config=quickstart", f"--config.data.source={source}")
    )
    assert not Path("runs").exists()
    return message


def test_pickles_run_no_code():
    np.savez("a.npz", x_train=np.array([Payload()]), y_train=[0])
    assert "a.npz" in get_training_error("a.npz")
    Path("cifar").mkdir()
    Path("cifar/data_batch_1").write_bytes(pickle.dumps(Payload()))
    assert "data_batch_1" in get_training_error("cifar")
    Path("a.pth").write_bytes(pickle.dumps(Payload(), protocol=2))
    assert "a.pth" in get_error_message(
        run_with_memory_limit("import", "--checkpoint=a.pth", "--format=sit", "--out=a")
    )


def test_png_of_ten_gigapixels_is_rejected():
    Path("photos/cat").mkdir(parents=True)
    Image.new("L", (8, 8)).save("photos/cat/bomb.png")
    png = bytearray(Path("photos/cat/bomb.png").read_bytes())
    png[16:24] = struct.pack(">II", 10**5, 10**5)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    Path("photos/cat/bomb.png").write_bytes(png)
    assert re.search(rf"bomb\.png .*{10**10}", get_training_error("photos"))


@pytest.mark.parametrize("count", [2**23, 2**40])
def test_npz_larger_than_memory_is_rejected(count):
    header = io.BytesIO()
    fields = {"descr": "|u1", "fortran_order": False, "shape": (count, 32, 32)}
    np.lib.format.write_array_header_1_0(header, fields)
    np.savez("bomb.npz", y_train=[0])
    with zipfile.ZipFile("bomb.npz", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x_train.npy", header.getvalue() + bytes(2**26))
    assert re.search(r"Cannot read .*bomb\.npz", get_training_error("bomb.npz"))


def test_excessive_sample_count_is_rejected(workdir):
    for command, output_path in (("sample", "a.npz"), ("evaluate", "a")):
        result = run_with_memory_limit(
            command, f"--model={workdir}", "--num=1000000000", f"--out={output_path}"
        )
        assert "10000000" in get_error_message(result).replace(",", "")
    with pytest.raises(pguide_jax.PGuideError, match="at most 10,000,000"):
        pguide_jax.load(workdir).sample(np.broadcast_to(0, 10**9))
    assert not any(Path().iterdir())


def test_class_names_are_escaped_in_outputs(synthetic_dataset_path):
    names = ["../../x", "=1+1", "```\n<script>$(touch code_ran)"]
    np.savez("names.npz", **dict(np.load(synthetic_dataset_path)) | {"class_names": names})
    config = write_config(Path("a.py"), create_tiny_config("names.npz", {"train.steps": 5}))
    for flags in (
        [f"--config={config}", "--workdir==1+1"],
        ["sample", "--model==1+1", "--num=3", "--out=images"],
        ["sweep", "--model==1+1", "--w=1", "--num=8", "--out=sweep"],
    ):
        assert run_with_memory_limit(*flags, timeout=180).returncode == 0

    assert pguide_jax.load("=1+1").class_names == names
    images = sorted(path.name for path in Path("images").iterdir())
    assert images[:2] == ["000000-_x.png", "000001-_1_1.png"]
    assert len(images) == 3
    with Path("sweep/sweep.csv").open() as table:
        assert not any(cell.startswith("=") for row in csv.reader(table) for cell in row)
    card = Path("=1+1/export/README.md").read_text()
    assert not any(line.startswith("<script>") for line in card.splitlines())
