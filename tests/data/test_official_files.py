"""MNIST and CIFAR-10, by name and in each of their on-disk formats."""

import functools
import gzip
import hashlib
import http.server
import importlib.metadata
import io
import os
import pickle
import struct
import tarfile
import threading

import numpy as np
import pytest
from helpers import assert_trees_equal, read_all_examples
from image_files import write_files

from pguide_jax import PGuideError
from pguide_jax.data.registry import open_dataset
from pguide_jax.data.sources import official

RNG = np.random.default_rng(0)
DIGITS = {"image": RNG.integers(0, 256, (12, 8, 8, 1), np.uint8), "label": np.arange(12) % 10}
PHOTOS = {"image": RNG.integers(0, 256, (12, 32, 32, 3), np.uint8), "label": np.arange(12) % 10}
BATCHES = [f"data_batch_{i}" for i in range(1, 6)] + ["test_batch"]


def create_idx_files(extension="", transform=bytes):
    def encode_idx(array):
        header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
        return transform(header + array.astype(np.uint8).tobytes())

    files = {}
    for split, indices in (("train", slice(10)), ("t10k", slice(10, 12))):
        files[f"{split}-images-idx3-ubyte{extension}"] = encode_idx(
            DIGITS["image"][indices, ..., 0]
        )
        files[f"{split}-labels-idx1-ubyte{extension}"] = encode_idx(DIGITS["label"][indices])
    return files


def encode_python_2_pickle(flat_images, labels):
    """Encode like the official batches: with byte strings and NumPy's old module names."""
    pixels = b"T" + struct.pack("<I", flat_images.size) + flat_images.tobytes()
    return (
        b"\x80\x02}(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b"
        b"\x87R(K\x01K\x02M\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNN"
        b"J\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89%btbU\x06labels](K%cK%ceu."
    ) % (pixels, *labels)


def create_cifar_files(file_format, order="C"):
    planes = PHOTOS["image"].transpose(0, 3, 1, 2).reshape(6, 2, -1)
    files = {"readme.html": b""}
    for name, flat_images, labels in zip(
        BATCHES, planes, PHOTOS["label"].reshape(6, 2), strict=True
    ):
        if file_format == "bin":
            files[f"{name}.bin"] = np.column_stack([labels, flat_images]).astype(np.uint8).tobytes()
        elif file_format == "python 2":
            files[name] = encode_python_2_pickle(flat_images, labels.tolist())
        else:
            files[name] = pickle.dumps(
                {"data": flat_images.copy(order), "labels": labels.tolist()}, file_format
            )
    return files


def create_archive(files):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as tar:
        for name, data in files.items():
            member = tarfile.TarInfo(f"cifar-10-batches/{name}")
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return content.getvalue()


def assert_examples(source, expected):
    _, size, _, channels = expected["image"].shape
    data = open_dataset(str(source), size, channels)
    assert_trees_equal(read_all_examples(data.train), {key: x[:10] for key, x in expected.items()})
    assert_trees_equal(
        read_all_examples(data.held_out), {key: x[10:] for key, x in expected.items()}
    )
    return data


@pytest.mark.parametrize(
    ("subdirectory", "files"),
    [
        ("", create_idx_files()),
        ("", create_idx_files(".gz", gzip.compress)),
        ("", create_idx_files(".gz")),
        ("", {name.replace("-idx", ".idx"): x for name, x in create_idx_files().items()}),
        ("MNIST/raw", create_idx_files() | create_idx_files(".gz", gzip.compress)),
        ("raw", create_idx_files()),
    ],
)
def test_idx_files_are_read(tmp_path, subdirectory, files):
    write_files(tmp_path / subdirectory, files)
    assert_examples(tmp_path, DIGITS)
    assert_examples(tmp_path / subdirectory / next(iter(files)), DIGITS)


@pytest.mark.parametrize("file_format", ["bin", "python 2", 2, 4, 5])
def test_cifar_batches_are_read(tmp_path, file_format):
    write_files(tmp_path / "torchvision/cifar-10-batches-py", create_cifar_files(file_format))
    write_files(
        tmp_path, {"cifar-10-python.tar.gz": create_archive(create_cifar_files(file_format))}
    )
    for source in ("torchvision", "torchvision/cifar-10-batches-py", "cifar-10-python.tar.gz", ""):
        assert assert_examples(tmp_path / source, PHOTOS).train.class_names[3] == "cat"


@pytest.mark.parametrize("protocol", [2, 5])
def test_cifar_pickles_in_fortran_order_are_read(tmp_path, protocol):
    write_files(tmp_path, create_cifar_files(protocol, "F"))
    assert_examples(tmp_path, PHOTOS)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_python_2_fixture_is_a_valid_numpy_pickle():
    batch = pickle.loads(create_cifar_files("python 2")["test_batch"], encoding="latin1")
    assert (batch["data"].shape, batch["labels"]) == ((2, 3072), [0, 1])


def test_a_pickle_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write_files(tmp_path, create_cifar_files(4) | {"data_batch_2": pickle.dumps(Payload())})
    with pytest.raises(PGuideError, match=r"data_batch_2 .*mkdir"):
        open_dataset(str(tmp_path), 32, 3)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (dict(list(create_idx_files().items())[:3]), "t10k-labels"),
        (create_idx_files(transform=lambda content: content[:-1]), "train-images.*length"),
        (create_idx_files(transform=lambda _: b"<html>"), "train-images.*header"),
        (
            create_idx_files(".gz", lambda content: gzip.compress(content)[:-4]),
            "Cannot read .*train-images",
        ),
        (dict(list(create_cifar_files("bin").items())[:5]), "data_batch_5"),
        (
            create_cifar_files("bin") | {"test_batch.bin": b"short"},
            r"Cannot read .*test_batch\.bin",
        ),
        (create_idx_files() | create_cifar_files("bin"), "several data sets"),
    ],
)
def test_error_names_the_incomplete_file(tmp_path, files, message):
    write_files(tmp_path, files)
    with pytest.raises(PGuideError, match=message):
        open_dataset(str(tmp_path), 8, 1)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Replace the official servers with a local one, and use an empty cache."""
    served_directory, requests = tmp_path / "served_directory", []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    server = http.server.HTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=served_directory)
    )
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    contents = create_idx_files(".gz", gzip.compress)
    contents["cifar-10-binary.tar.gz"] = create_archive(create_cifar_files("bin"))
    write_files(served_directory, contents)
    for name, (_, files) in official.DOWNLOADS.items():
        checksums = {file: hashlib.sha256(contents[file]).hexdigest() for file in files}
        monkeypatch.setitem(
            official.DOWNLOADS, name, (f"http://127.0.0.1:{server.server_port}/", checksums)
        )
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    server.served_directory, server.requests = served_directory, requests
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    ("name", "expected", "count"), [("mnist", DIGITS, 4), ("cifar10", PHOTOS, 1)]
)
def test_named_dataset_is_downloaded_once(server, capsys, name, expected, count):
    assert_examples(name, expected)
    assert "100%" in capsys.readouterr().err
    assert_examples(name, expected)
    assert len(server.requests) == count


def test_download_with_a_checksum_mismatch_is_deleted(server, tmp_path):
    (server.served_directory / "cifar-10-binary.tar.gz").write_bytes(b"<html>Please log in</html>")
    with pytest.raises(PGuideError, match=r"cifar-10-binary\.tar\.gz"):
        open_dataset("cifar10", 32, 3)
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_offline_error_names_the_url_and_the_cache_path(server, tmp_path):
    server.shutdown()
    server.server_close()
    with pytest.raises(PGuideError, match=r"http://\S+/cifar-10-binary\.tar\.gz") as error:
        open_dataset("cifar10", 32, 3)
    path = str(error.value).partition("save it as ")[2].partition(", or")[0]
    (server.served_directory / "cifar-10-binary.tar.gz").rename(path)
    assert_examples("cifar10", PHOTOS)


def test_pinned_checksums_match_tfds():
    package = importlib.metadata.distribution("tensorflow-datasets")
    for name, (base_url, files) in official.DOWNLOADS.items():
        table = package.locate_file(f"tensorflow_datasets/url_checksums/{name}.txt").read_text()
        expected = {url: sha256 for url, _, sha256, _ in map(str.split, table.splitlines())}
        assert {base_url + file: sha256 for file, sha256 in files.items()} == expected
