"""The file itself: a ZIP archive of one JSON description and the large arrays that it names."""

import json
import math
import os
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from mapml.errors import InputError

FORMAT = 1
ARRAY_KINDS = "biufSU"  # never "O": NumPy keeps objects by pickling them

_DESCRIPTION = "mapml.json"
_MOST_INFLATION = 100  # of the description; arrays are not compressed


def write(path: Path, description: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    text = json.dumps({"format": FORMAT, **description}, separators=(",", ":")).encode()
    may_deflate = len(text) < _MOST_INFLATION / 2 * len(zlib.compress(text, 1))
    with _replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        # A bare ZipInfo has a fixed date, so that equal results make equal files.
        method = zipfile.ZIP_DEFLATED if may_deflate else zipfile.ZIP_STORED
        archive.writestr(zipfile.ZipInfo(_DESCRIPTION), text, method, compresslevel=1)
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, version=(1, 0), allow_pickle=False)


def read(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Each size that the file claims is held against the file's own size before anything is allocated."""
    with path.open("rb") as file:
        start, size = file.read(30 + len(_DESCRIPTION)), os.fstat(file.fileno()).st_size
        with damage_reported(path):
            if not zipfile.is_zipfile(file):
                is_ours = start.endswith(_DESCRIPTION.encode())
                raise ValueError("it is cut short") if is_ours else _foreign(path, start)
            with zipfile.ZipFile(file) as archive:
                if _DESCRIPTION not in archive.namelist():
                    raise _foreign(path, start)
                description = _description(archive, size)
                _check_format(path, description["format"])
                members = [member for member in archive.infolist() if member.filename != _DESCRIPTION]
                if sum(member.file_size for member in members) > size:
                    raise ValueError("its arrays claim more bytes than the file has")
                return description, {member.filename: _array(archive, member) for member in members}


class Refusal(InputError):
    """An error in loading that already names its cause."""


@contextmanager
def damage_reported(path: Path) -> Iterator[None]:
    """ZIP, JSON, NumPy and NumPyro each have many errors of their own for bytes that make no sense."""
    try:
        yield
    except Refusal, MemoryError:
        raise
    except Exception as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".") or type(error).__name__
        raise InputError(f"{path} is damaged: {cause[:200]}. Copy it again, or save the result anew.") from error


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """A new file, which takes the place of `path` only once it is whole and on the disk."""
    target = path.resolve()
    if not target.parent.is_dir():
        raise InputError(f"Cannot save to {path}: there is no folder {target.parent}.")
    if target.exists() and not target.is_file():
        raise InputError(f"Cannot save to {path}: it is a folder or a device. Give the name of a file.")
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _foreign(path: Path, start: bytes) -> Refusal:
    what = "empty" if not start else "a pickle" if start[:1] == b"\x80" else "some other kind of file"
    return Refusal(f"{path} was not written by mapml.save: it is {what}.")


def _check_format(path: Path, found: Any) -> None:
    if type(found) is not int or found < 1:
        raise ValueError(f"its format is {found!r}")
    if found > FORMAT:
        raise Refusal(f"{path} is in format {found}, from a newer mapml; this one reads up to {FORMAT}. Upgrade mapml.")


def _description(archive: zipfile.ZipFile, size: int) -> Any:
    claimed = archive.getinfo(_DESCRIPTION)
    if claimed.file_size > _MOST_INFLATION * size:
        raise ValueError(f"its description claims {claimed.file_size:,} bytes")
    with _opened(archive, claimed) as member:
        return json.loads(member.read(claimed.file_size))


def _array(archive: zipfile.ZipFile, claimed: zipfile.ZipInfo) -> np.ndarray:
    with _opened(archive, claimed) as member:
        np.lib.format.read_magic(member)
        shape, _, dtype = np.lib.format.read_array_header_1_0(member)
        if dtype.kind not in ARRAY_KINDS or not dtype.itemsize:
            raise ValueError(f"{claimed.filename} has the type {dtype}")
        if member.tell() + math.prod(shape) * dtype.itemsize != claimed.file_size:
            raise ValueError(f"{claimed.filename} claims the shape {shape}, which its bytes do not fill")
        member.seek(0)
        array = np.lib.format.read_array(member, allow_pickle=False)
    return array.astype(dtype.newbyteorder("="), copy=False)


def _opened(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    """Python inflates no more than is read of a deflated member, but makes no such promise for other methods."""
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{member.filename} is compressed in an unknown way")
    return archive.open(member)
