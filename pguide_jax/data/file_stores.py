"""Reading the files of a directory tree, which is on disk or inside a zip archive."""

import contextlib
import os
import re
import weakref
import zipfile
import zlib
from pathlib import Path
from typing import Protocol

from pguide_jax.errors import PGuideError
from pguide_jax.io.zip_members import find_data_offset

_MAX_EXPANSION_RATIO = 100
_MIN_BOMB_BYTES = 2**28  # Below this, any compression ratio is accepted.
_MAX_MEMBER_DEPTH = 64
_ENCRYPTED_FLAG, _UTF_8_FLAG = 0x1, 0x800  # in `ZipInfo.flag_bits`


class FileStore(Protocol):
    """Read access to files. Paths are strings, because a `Path` for each file is slow."""

    def list_directory(self, directory: Path) -> dict[str, bool]:
        """Return the name of each entry of `directory`, and whether it is a directory."""

    def read_file(self, path: str) -> bytes:
        """Return the content of the file `path`. Several threads may call this at once."""

    def get_version(self, path: str) -> tuple[int, ...]:
        """Return a cheap value that changes whenever the content of `path` does."""


class DiskStore:
    """The `FileStore` of the local file system."""

    def list_directory(self, directory: Path) -> dict[str, bool]:
        with os.scandir(directory) as entries:
            return {entry.name: entry.is_dir() for entry in entries}

    def read_file(self, path: str) -> bytes:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            return file.read()

    def get_version(self, path: str) -> tuple[int, ...]:
        try:
            stat = os.stat(path)  # noqa: PTH116
        except OSError:
            return ()  # `read_file` reports the cause.
        # Unlike mtime, ctime also changes when a copy preserves the modification time.
        return stat.st_ino, stat.st_size, stat.st_ctime_ns


DISK = DiskStore()


class ZipStore:
    """The `FileStore` of the zip archive `path`, in which the member a/b has the path `path`/a/b.

    Raises:
        PGuideError: The archive is a decompression bomb, or a member's path leaves the archive.
    """

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._version = DISK.get_version(str(path))
        self._members: dict[str, zipfile.ZipInfo] = {}
        self._listings: dict[str, dict[str, bool]] = {str(path): {}}
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
        total_bytes = sum(max(member.file_size, member.compress_size) for member in members)
        check_expansion(path, total_bytes, path.stat().st_size)
        for member in members:
            name = _decode_member_name(member)
            if not name.endswith("/"):
                self._add_member(path, name, member)

    def list_directory(self, directory: Path) -> dict[str, bool]:
        return self._listings[str(directory)]

    def read_file(self, path: str) -> bytes:
        # `ZipFile.read` serializes threads, and is a quarter slower for small images.
        member = self._members[path]
        offset = find_data_offset(self._descriptor, member)
        content = os.pread(self._descriptor, member.compress_size, offset)
        if member.compress_type == zipfile.ZIP_DEFLATED:
            decompressor = zlib.decompressobj(-zlib.MAX_WBITS)
            content = decompressor.decompress(content, max_length=member.file_size + 1)
        if zlib.crc32(content) != member.CRC:
            raise ValueError("its checksum does not match")
        return content

    def get_version(self, path: str) -> tuple[int, ...]:
        return *self._version, self._members[path].header_offset

    def _add_member(self, path: Path, name: str, member: zipfile.ZipInfo) -> None:
        parts = [part for part in name.split("/") if part not in ("", ".")]
        if re.match(r"/|[A-Za-z]:/", name) or ".." in parts or len(parts) > _MAX_MEMBER_DEPTH:
            raise PGuideError(
                f"{path} has the member {name!r}, whose path is absolute, contains '..' or is over "
                f"{_MAX_MEMBER_DEPTH} levels deep. Create the archive again, with relative paths."
            )
        is_supported = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        if member.flag_bits & _ENCRYPTED_FLAG or not is_supported:
            raise PGuideError(
                f"{name!r} in {path} is encrypted, or has a compression method other than store "
                "and deflate. Extract the archive."
            )
        check_expansion(path, member.file_size, member.compress_size)
        member_path = str(path)
        for depth, part in enumerate(parts, start=1):
            self._listings.setdefault(member_path, {})[part] = depth < len(parts)
            member_path += os.sep + part
        self._members[member_path] = member


def check_expansion(path: Path, expanded_bytes: int, stored_bytes: int) -> None:
    """Reject `path` as a decompression bomb if its `stored_bytes` expand to too many bytes."""
    if expanded_bytes > max(_MIN_BOMB_BYTES, _MAX_EXPANSION_RATIO * stored_bytes):
        raise PGuideError(
            f"{path} may be a decompression bomb: {stored_bytes:,} bytes expand to "
            f"{expanded_bytes:,} or more, and the limit is a factor of {_MAX_EXPANSION_RATIO}. If "
            "you trust the file, extract its images."
        )


def _decode_member_name(member: zipfile.ZipInfo) -> str:
    """Undo two deviations: macOS writes UTF-8 without the flag, and PowerShell backslashes."""
    name = member.filename
    if not (member.flag_bits & _UTF_8_FLAG or name.isascii()):
        with contextlib.suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/")
