"""NumPy's .npz format: a zip of .npy files, stored or deflated."""

import struct
import zipfile
from collections.abc import Iterator
from fnmatch import fnmatchcase

import deflate

from keras_bigdata.base.errors import DataError
from keras_bigdata.formats import npy
from keras_bigdata.formats.container import Candidate, Container, Format, RefusedArray, StoredArray
from keras_bigdata.storage.decoded import Inflated
from keras_bigdata.storage.source import ByteSource

MAGICS = (b"PK\x03\x04", b"PK\x05\x06")
#: A stored member up to this size has its checksum verified when it is opened.
VERIFIED_ON_OPENING = 1 << 16

# No deflate stream expands further than this.
_MAX_RATIO = 1032
_LOCAL_HEADER = struct.Struct("<4s22xHH")


class NpzFormat(Format):
    name = "npz"
    suffixes = (".npz",)
    has_checksums = keys_may_be_samples = True

    def claims(self, file: Candidate) -> bool:
        return file.head.startswith(MAGICS) and (not file.may_be_raw or is_valid(file.source))

    def open(self, file: Candidate) -> Container:
        return Members(file.source)


def is_valid(file: ByteSource) -> bool:
    """Whether the file is a zip, even a truncated one, and not raw bytes that start like one."""
    head = file.read(0, min(file.size, 1024))
    if head[30 : 30 + int.from_bytes(head[26:28], "little")].endswith(b".npy"):
        return True
    try:
        _directory(file)
    except DataError:
        return False
    return True


class Members(Container):
    """The arrays by name. A member's header is read when it is asked for.

    A member that holds a pickled dict is listed by its own name, and "member/key" reaches into it.
    """

    def __init__(self, file: ByteSource) -> None:
        self.file = file
        directory = _directory(file)
        self._members = {
            info.filename[:-4]: info
            for info in directory
            if info.filename.lower().endswith(".npy") and not info.filename.startswith("__MACOSX/")
        }
        self._opened: dict[str, Container] = {}
        if not self._members and any(info.filename.endswith("/data.pkl") for info in directory):
            raise DataError(
                f"{file.path} is a zip file from torch.save. Load it with torch.load, and pass the tensor or "
                "save it with np.save."
            )
        if directory and not self._members:
            raise DataError(
                f"{file.path} is a zip file without .npy arrays in it (it starts with "
                f"{directory[0].filename!r}). Unpack it, or save the arrays with np.savez."
            )

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __contains__(self, key: object) -> bool:
        return key in self._members or super().__contains__(key)

    def __getitem__(self, key: str) -> StoredArray:
        if key not in self._members and key.endswith(".npy") and key[:-4] in self._members:
            key = key[:-4]
        name = key if key in self._members else key.partition("/")[0]
        if name not in self._opened:
            try:
                self._opened[name] = self._open(name)
            except DataError as error:
                return RefusedArray(self.file.path, key, str(error))
        inside = self._opened[name]
        if key == name and key not in inside:
            keys = ", ".join(map(repr, list(inside)[:20]))
            problem = f"{key!r} in {self.file.path} is a dict, not an array. Give one of its keys: {keys}."
            return RefusedArray(self.file.path, key, problem)
        return inside[key]

    def all_keys(self) -> list[str]:
        """Every key, those inside pickled dicts too. This reads each member's header."""
        return [leaf for key in self for leaf in (self[key].problem and self._opened.get(key)) or [key]]

    def verify(self, key: str) -> None:
        for name in [key] if key in self._members else self:
            if fnmatchcase(name, key) or f"{key}/".startswith(f"{name}/"):
                self._verify(name)

    def _verify(self, key: str) -> None:
        """Compare a stored member with its checksum. Reading a deflated one to its end does the same."""
        info = self._members[key]
        if info.compress_type != zipfile.ZIP_STORED:
            return
        start, crc = self._start(key), 0
        for at in range(0, info.file_size, 1 << 22):
            crc = deflate.crc32(self.file.read(start + at, min(1 << 22, info.file_size - at)), crc)
        if crc != info.CRC:
            raise self._damaged(key, "its CRC checksum does not match")

    def _open(self, key: str) -> Container:
        info, label = self._members[key], f"{key!r} in {self.file.path}"
        if info.flag_bits & 1 or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            how = "encrypted" if info.flag_bits & 1 else f"compressed with zip method {info.compress_type}"
            raise DataError(f"{label} is {how}. Unpack it, or save it with np.savez or np.savez_compressed.")
        start = self._start(key)
        if info.compress_type == zipfile.ZIP_DEFLATED:
            member = Inflated(self.file, start, info.compress_size, info.file_size, label, info.CRC)
            return npy.container_at(member, 0, member.size, key)
        if info.file_size <= VERIFIED_ON_OPENING:
            self._verify(key)
        return npy.container_at(self.file, start, start + info.file_size, key)

    def _start(self, key: str) -> int:
        """Where the member's bytes start, once its sizes are known to be possible."""
        info = self._members[key]
        if not 0 <= info.header_offset <= self.file.size - _LOCAL_HEADER.size:
            raise self._damaged(key, "it lies outside the file")
        magic, name, extra = _LOCAL_HEADER.unpack(self.file.read(info.header_offset, _LOCAL_HEADER.size))
        start = info.header_offset + _LOCAL_HEADER.size + name + extra
        if magic != MAGICS[0] or start + info.compress_size > self.file.size:
            raise self._damaged(key, "it is not where the zip's directory says, or it is truncated")
        ratio = 1 if info.compress_type == zipfile.ZIP_STORED else _MAX_RATIO
        if not 0 < info.file_size <= info.compress_size * ratio:
            raise self._damaged(key, f"it claims to hold {info.file_size:,} bytes in {info.compress_size:,}")
        return start

    def _damaged(self, key: str, cause: str) -> DataError:
        return DataError(f"{key!r} in {self.file.path} is damaged: {cause}. Copy or write the file again.")


def _directory(file: ByteSource) -> list[zipfile.ZipInfo]:
    try:
        with file.stream() as stream, zipfile.ZipFile(stream) as archive:
            return archive.infolist()
    except DataError:
        raise
    except Exception as error:  # zipfile lets out whatever a damaged field leads to.
        raise DataError(
            f"{file.path} starts like an .npz file, but it is truncated or damaged: the directory at its "
            f"end cannot be read ({error}). Copy or download it again."
        ) from error
