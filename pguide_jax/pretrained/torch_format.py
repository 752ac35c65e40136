"""A reader for the files of `torch.save`, which needs no PyTorch and runs no code from the file.

The content is a pickle whose tensors refer to storages of raw little-endian values.

- Since PyTorch 1.6, a file is an uncompressed zip archive of ROOT/data.pkl and ROOT/data/KEY.
- An older file has five pickles: a magic number, a version, system information, the content, and
  the keys of its storages. Each storage follows as a count and its values.
"""

import argparse
import collections
import functools
import io
import math
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import jax.numpy as jnp
import numpy as np

from pguide_jax.io.zip_members import find_data_offset

_ZIP_SIGNATURE = b"PK\x03\x04"
_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES: dict[str, Any] = {
    "torch.DoubleStorage": np.float64,
    "torch.FloatStorage": np.float32,
    "torch.HalfStorage": np.float16,
    "torch.BFloat16Storage": jnp.bfloat16,
    "torch.LongStorage": np.int64,
    "torch.IntStorage": np.int32,
    "torch.ShortStorage": np.int16,
    "torch.CharStorage": np.int8,
    "torch.ByteStorage": np.uint8,
    "torch.BoolStorage": np.bool_,
}


def read_torch_file(path: Path) -> Any:
    """Return the object that is stored in `path`, with NumPy arrays in place of tensors.

    Any object other than a tensor, a built-in value or an `argparse.Namespace` becomes an empty
    placeholder, whose type has the qualified name of the class or function that it refers to.

    Raises:
        pickle.UnpicklingError: If the file has another format.
        EOFError: If the file is truncated.
    """
    with path.open("rb") as file:
        is_zip = file.read(len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE
        file.seek(0)
        return _read_zip_file(file) if is_zip else _read_legacy_file(file, path.stat().st_size)


def _read_zip_file(file: BinaryIO) -> Any:
    archive = zipfile.ZipFile(file)
    members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    if "data.pkl" not in members or "constants.pkl" in members:  # TorchScript has the latter.
        raise pickle.UnpicklingError("it is a zip archive that torch.save did not write")
    # Most of a training checkpoint is optimizer state, which a memory map never loads.
    file_bytes = np.asarray(np.memmap(file, np.uint8, "r"))

    def get_member_bytes(name: str) -> np.ndarray:
        member = members[name]
        if member.compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"its member {name} is compressed, which torch.save never does")
        start = find_data_offset(file.fileno(), member)
        return file_bytes[start : start + member.file_size]

    def get_storage(key: str, dtype: np.dtype, count: int) -> np.ndarray:
        return get_member_bytes(f"data/{key}").view(dtype)[:count]

    if "byteorder" in members and get_member_bytes("byteorder").tobytes() != b"little":
        raise ValueError("its byteorder is not little-endian")
    content = io.BytesIO(get_member_bytes("data.pkl").tobytes())
    return _RestrictedUnpickler(content, get_storage).load()


def _read_legacy_file(file: io.BufferedReader, remaining_bytes: int) -> Any:
    pending_storages: dict[str, np.ndarray] = {}

    def allocate_storage(key: str, dtype: np.dtype, count: int) -> np.ndarray:
        nonlocal remaining_bytes
        if key not in pending_storages:
            remaining_bytes -= count * dtype.itemsize
            if remaining_bytes < 0:
                raise EOFError("the file is truncated")
            pending_storages[key] = np.empty(count, dtype)
        return pending_storages[key]

    unpickler = _RestrictedUnpickler(file, allocate_storage)
    if unpickler.load() != _MAGIC_NUMBER:
        raise pickle.UnpicklingError("it is not a PyTorch file")
    _, _, content, keys = (unpickler.load() for _ in range(4))
    for key in keys:
        storage = pending_storages.pop(key)
        count = int.from_bytes(file.read(8), "little")
        if count != len(storage) or file.readinto(storage.view(np.uint8)) != storage.nbytes:
            raise EOFError("the file is truncated")
    if pending_storages:
        raise EOFError("a tensor's storage is missing")
    return content


class _Placeholder:
    """An object that a training script stored beside its weights, such as a path or a callback."""

    def _discard_arguments(self, *args: object, **kwargs: object) -> None:
        pass

    __init__ = __setstate__ = __setitem__ = append = extend = _discard_arguments


# The unpickler in C would allocate gigabytes for one oversized memo index.
class _RestrictedUnpickler(pickle._Unpickler):
    def __init__(
        self, file: BinaryIO, get_storage: Callable[[str, np.dtype, int], np.ndarray]
    ) -> None:
        super().__init__(file, encoding="utf-8")
        self.get_storage = get_storage

    def load(self) -> Any:
        self.memo: dict[int, Any] = {}  # Each pickle numbers its objects from 0.
        return super().load()

    def find_class(self, module: str, name: str) -> Any:
        qualified_name = f"{module}.{name}".replace("torch.cuda.", "torch.")
        # A pickle can set attributes on the result, so never return a shared mutable object.
        match qualified_name:
            case _ if qualified_name in _STORAGE_DTYPES:
                return qualified_name
            case "collections.OrderedDict":
                return collections.OrderedDict
            case "argparse.Namespace":
                return type(name, (argparse.Namespace,), {})
            case "torch._utils._rebuild_tensor" | "torch._utils._rebuild_tensor_v2":
                return functools.partial(_rebuild_tensor_view)
            case "torch._utils._rebuild_parameter":
                return lambda tensor, *_: tensor
        return type(qualified_name, (_Placeholder,), {})

    def persistent_load(self, pid: Any) -> np.ndarray:
        _, storage_type, key, _, count, *legacy_fields = pid
        storage = self.get_storage(key, np.dtype(_STORAGE_DTYPES[storage_type]), count)
        if any(legacy_fields):
            _, start, length = legacy_fields[0]
            return storage[start : start + length]
        return storage


def _rebuild_tensor_view(
    storage: np.ndarray, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: object
) -> np.ndarray:
    if not isinstance(storage, np.ndarray):
        raise ValueError("a tensor has no storage")
    if 0 in shape:
        return np.empty(shape, storage.dtype)
    # NumPy checks the bounds of every buffer except an empty one.
    if not 0 < math.prod(shape) <= storage.size:
        raise ValueError("a tensor is larger than its storage")
    item_size = storage.itemsize
    byte_strides = [item_size * stride for stride in strides]
    return np.ndarray(
        shape, storage.dtype, storage.view(np.uint8), item_size * offset, byte_strides
    )
