"""The position of a member's data in a zip archive, for readers that bypass `ZipFile.read`."""

import os
import struct
import zipfile

_LOCAL_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of the two fields after it.


def find_data_offset(descriptor: int, member: zipfile.ZipInfo) -> int:
    """Return the byte offset of the data of `member` in the archive that `descriptor` has open."""
    header = os.pread(descriptor, _LOCAL_HEADER.size, member.header_offset)
    return member.header_offset + len(header) + sum(_LOCAL_HEADER.unpack(header))
