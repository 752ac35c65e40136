"""The reader for files from `torch.save`, in both of its formats."""

import argparse
import collections
import pickle
import zipfile

import numpy as np
import pytest

from pguide_jax import PGuideError
from pguide_jax.pretrained.torch_checkpoint import read_checkpoint


def pickle_tensor(count=6, offset=1, shape=(2, 2), strides=(1, 3)):
    """Return the pickle of a matrix on a storage of `count` floats, in protocol 0."""
    storage = f"(Vstorage\nctorch\nFloatStorage\nV0\nVcpu\nI{count}\nNtQ"
    layout = "I{}\n(I{}\nI{}\nt(I{}\nI{}\nt".format(offset, *shape, *strides)
    return f"ctorch._utils\n_rebuild_tensor_v2\n({storage}{layout}tR.".encode()


def write_checkpoint(path, content, keys=("0",), value_count=6):
    header = b"".join(map(pickle.dumps, (0x1950A86A20F9469CFC6C, 1001, {})))
    data = (6).to_bytes(8, "little") + np.arange(value_count, dtype="<f4").tobytes()
    path.write_bytes(header + content + pickle.dumps(keys) + data)
    return path


def test_a_tensor_is_a_view_of_its_storage(tmp_path):
    assert read_checkpoint(write_checkpoint(tmp_path / "a.pth", pickle_tensor())).tolist() == [
        [1, 4],
        [2, 5],
    ]


@pytest.mark.parametrize(
    ("content", "options", "cause_type"),
    [
        (pickle_tensor(), {"value_count": 5}, EOFError),
        (pickle_tensor(), {"keys": ()}, EOFError),
        (pickle_tensor(count=2**40), {}, EOFError),
        (pickle_tensor(count=0, offset=0), {}, ValueError),
        (pickle_tensor(shape=(2**20, 2**20), strides=(0, 0)), {}, ValueError),
        (pickle_tensor(offset=2), {}, ValueError),
        (pickle_tensor(strides=(-2, 1)), {}, ValueError),
    ],
    ids=range(7),
)
def test_a_corrupt_file_is_rejected(tmp_path, content, options, cause_type):
    with pytest.raises(PGuideError, match=r"a\.pth") as error:
        read_checkpoint(write_checkpoint(tmp_path / "a.pth", content, **options))
    assert type(error.value.__cause__) is cause_type


def write_archive(path, content, members=None, compression=zipfile.ZIP_STORED):
    defaults = {"data.pkl": content, "data/0": np.arange(6, dtype="<f4").tobytes()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in (defaults | (members or {})).items():
            archive.writestr(f"root/{name}", data)
    return path


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ({"members": {"data/0": bytes(20)}}, "size"),
        ({"members": {"byteorder": "big"}}, "byteorder"),
        ({"members": {"constants.pkl": ""}}, "torch.save"),
        ({"compression": zipfile.ZIP_DEFLATED}, "compressed"),
    ],
)
def test_an_unsupported_archive_is_rejected(tmp_path, options, expected_text):
    assert read_checkpoint(write_archive(tmp_path / "a.pt", pickle_tensor()))[1, 1] == 5
    with pytest.raises(PGuideError, match=rf"b\.pt.*{expected_text}"):
        read_checkpoint(write_archive(tmp_path / "b.pt", pickle_tensor(), **options))


@pytest.mark.parametrize("protocol", [2, 4])
def test_other_objects_become_placeholders_without_running(tmp_path, protocol):
    class Payload:
        def __reduce__(self):
            return np.save, (str(tmp_path / "ran.npy"), 0)

    objects = [
        Payload(),
        np.ones(2),
        tmp_path,
        collections.defaultdict(int, a=1),
        collections.deque("ab"),
    ]
    content = pickle.dumps({"objects": objects, "step": 3}, protocol)
    actual = read_checkpoint(write_archive(tmp_path / "a.pt", content))
    assert (actual["step"], type(actual["objects"][0]).__name__) == (3, "numpy.save")
    assert not (tmp_path / "ran.npy").exists()


def test_a_file_cannot_change_a_class(tmp_path):
    content = b"cargparse\nNamespace\n(N(Vmark\nI1\ndtb."
    assert read_checkpoint(write_checkpoint(tmp_path / "a.pth", content, keys=())).mark == 1
    assert not hasattr(argparse.Namespace, "mark")


@pytest.mark.slow
@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("protocol", [2, 4])
def test_every_dtype_and_layout_from_pytorch_is_read(tmp_path, protocol, is_zip):
    import torch

    x = torch.arange(24.0).reshape(2, 3, 4) - 5
    types = ["float64", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"]
    state = torch.nn.BatchNorm1d(3).state_dict(keep_vars=True)
    state |= {name: x.to(getattr(torch, name)) for name in types}
    state |= {"contiguous": x, "strided": x[1, :, ::2].T, "empty": x[:0]}
    torch.save(
        state, tmp_path / "a.pth", pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip
    )
    actual = read_checkpoint(tmp_path / "a.pth")
    assert {k: (f"torch.{v.dtype}", v.shape, v.tolist()) for k, v in actual.items()} == {
        k: (str(v.dtype), v.shape, v.tolist()) for k, v in state.items()
    }
