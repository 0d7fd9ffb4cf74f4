"""The files behind a source, and their bytes: folders, globs, compression and archives, read in place."""

import bz2
import codecs
import glob
import gzip
import io
import logging
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from onekernel.errors import InputError, some

log = logging.getLogger("onekernel")

# Compressed input may grow to this many bytes, plus this many times its own size.
FREE_EXPANSION = 64 << 20
MAX_EXPANSION_RATIO = 200

XYZ_SUFFIXES = (".xyz", ".extxyz", ".exyz")
SDF_SUFFIXES = (".sdf", ".sd", ".mol")
ARCHIVE_SUFFIXES = (".tar", ".zip")
MOLECULE_SUFFIXES = XYZ_SUFFIXES + SDF_SUFFIXES

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_SHORT_FORMS = {".tgz": ".tar.gz", ".tbz": ".tar.bz2", ".tbz2": ".tar.bz2", ".txz": ".tar.xz"}
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, RuntimeError)
_BLOCK = 1 << 20


def name_parts(name: str) -> tuple[str, str, str]:
    """The stem, format and compression of a path: `a/b.XYZ.gz` gives `b`, `.xyz` and `.gz`."""
    stem, suffix = os.path.splitext(name.replace("\\", "/").rpartition("/")[2])  # noqa: PTH122
    suffix = suffix.lower()
    if suffix in _SHORT_FORMS:
        return name_parts(stem + _SHORT_FORMS[suffix])
    return (*name_parts(stem)[:2], suffix) if suffix in _OPENERS else (stem, suffix, "")


def _natural_order(name: str) -> list[Any]:
    """Puts mol2 before mol10."""
    parts = re.split(r"([0-9]+)", name)
    return [[int(part) if index % 2 else part for index, part in enumerate(parts)], name]


def _is_hidden(name: str) -> bool:
    return any(part == "__MACOSX" or (part[:1] == "." and part.strip(".")) for part in name.split("/"))


def _holds_molecules(name: str) -> bool:
    return name_parts(name)[1] in MOLECULE_SUFFIXES


def _walk(folder: Path) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.")

    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        # A run's output folder may lie among its inputs, and holds a copy of them.
        folders[:] = [f for f in folders if not _is_hidden(f) and not Path(parent, f, "prepared.h5").exists()]
        if "model.h5" not in names or Path(parent) == folder:
            yield from (f"{parent}/{name}" for name in names if not _is_hidden(name))


def _report_skipped(source: object, names: list[str]) -> None:
    if names:
        log.info("%s: skipped what is not an XYZ or SDF file: %s.", source, some(names, 3))


def find_files(source: str, report: bool = False) -> list[Path]:
    """A file itself, or the molecule files in a folder or glob, by name."""
    path = Path(source)
    if path.is_dir():
        names = list(_walk(path))
    elif path.exists():
        return [path]
    elif not (names := glob.glob(source, recursive=True)):  # noqa: PTH207
        raise InputError(f"No file matches {source}." if glob.has_magic(source) else f"{source} does not exist.")
    elif len(names) == 1:
        return find_files(names[0], report) if Path(names[0]).exists() else [Path(names[0])]
    wanted = {name for name in names if name_parts(name)[1] in MOLECULE_SUFFIXES + ARCHIVE_SUFFIXES}
    if path.is_dir():  # an archive in a folder is often the one that the folder was unpacked from
        wanted = set(filter(_holds_molecules, wanted)) or wanted
    if not wanted:
        raise InputError(f"{source} holds no XYZ or SDF files.")
    if report:
        _report_skipped(source, [Path(name).name for name in names if name not in wanted])
    return [Path(name) for name in sorted(wanted, key=_natural_order)]


@contextmanager
def unpacking(name: object) -> Iterator[None]:
    """Reports a missing, cut or corrupted file as bad input."""
    try:
        yield
    except _DAMAGE as error:
        cause = getattr(error, "strerror", None) or f"it is damaged, or not what its name says ({error})"
        raise InputError(f"Cannot read {name}: {cause}.") from error


class Expansion:
    """What the compressed files of one source may still grow by."""

    def __init__(self) -> None:
        self.room = FREE_EXPANSION

    def count(self, name: object, expanded: int, packed: int = 0) -> None:
        self.room += MAX_EXPANSION_RATIO * packed - expanded
        if self.room < 0:
            raise InputError(
                f"{name} expands to over {MAX_EXPANSION_RATIO} times its size, which is the limit for "
                "compressed files. If it is sound, unpack it first."
            )

    def count_zip(self, name: object, archive: zipfile.ZipFile, size: int) -> None:
        self.count(name, sum(member.file_size for member in archive.infolist()), size)

    def unpack(self, name: str, raw: IO[bytes], nested: bool = False) -> bytes:
        """The rest of a file, decompressed if its name says so. Its growth is checked as it is read."""
        if not (compression := name_parts(name)[2]):
            return raw.read()
        expanded, position = io.BytesIO(), 0
        with _OPENERS[compression](raw) as stream:
            while block := stream.read(_BLOCK):
                self.count(name, expanded.write(block), 0 if nested else raw.tell() - position)
                position = raw.tell()
        return expanded.getvalue()

    def read(self, path: Path) -> bytes:
        with unpacking(path), path.open("rb") as raw:
            return self.unpack(str(path), raw)


def _tar_members(path: Path, data: bytes, expansion: Expansion) -> Iterator[tuple[str, bytes]]:
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
        members = {member: member.name for member in archive if not member.isdir()}
        # tarfile takes a cut or corrupted header for the end of the archive.
        if data[archive.offset : archive.offset + tarfile.BLOCKSIZE] != bytes(tarfile.BLOCKSIZE):
            raise EOFError("it ends early")
        for member in _molecule_members(path, members):
            try:
                file = archive.extractfile(member)
            except KeyError:
                file = None
            if file is None:
                raise InputError(f"{path}/{member.name} is not a file, nor a link to one in the archive.")
            if member.issparse() or not member.isfile():  # these take no room in the archive
                expansion.count(path, file.seek(0, os.SEEK_END))
                file.seek(0)
            yield f"{path}/{member.name}", expansion.unpack(f"{path}/{member.name}", file, nested=True)


def _zip_members(path: Path, data: bytes, expansion: Expansion) -> Iterator[tuple[str, bytes]]:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        expansion.count_zip(path, archive, len(data))
        members = {member: member.filename for member in archive.infolist() if not member.is_dir()}
        for member in _molecule_members(path, members):
            name = f"{path}/{member.filename}"
            with archive.open(member) as file:
                # Only a read of a given length is sure to stop at the size that was counted.
                yield name, expansion.unpack(name, io.BytesIO(file.read(member.file_size + 1)), nested=True)


def _molecule_members(path: Path, names: dict[Any, str]) -> list[Any]:
    visible = {member: name for member, name in names.items() if not _is_hidden(name)}
    _report_skipped(path, [name for name in visible.values() if not _holds_molecules(name)])
    members = [member for member, name in visible.items() if _holds_molecules(name)]
    if not members:
        raise InputError(f"{path} holds no XYZ or SDF files.")
    return sorted(members, key=lambda member: _natural_order(names[member]))


def contents(paths: list[Path]) -> Iterator[tuple[str, bytes]]:
    """The name and bytes of each file, or of each molecule file in it if it is an archive."""
    expansion = Expansion()
    for path in paths:
        data = expansion.read(path)
        if members := {".tar": _tar_members, ".zip": _zip_members}.get(name_parts(path.name)[1]):
            with unpacking(path):
                yield from members(path, data, expansion)
        else:
            yield str(path), data


def utf8(name: object, data: bytes) -> bytes:
    """Bytes that are known to be text, without a byte-order mark."""
    try:
        data.decode()
        fault = data.find(0)
    except UnicodeDecodeError as error:
        fault = error.start
    if fault >= 0:
        line = data.count(b"\n", 0, fault) + 1
        raise InputError(f"{name}, line {line}: this is not UTF-8 text. Save it as UTF-8 (in Excel: CSV UTF-8).")
    return data.removeprefix(codecs.BOM_UTF8)


def text_lines(data: bytes, newline: str | None = None) -> IO[str]:
    return io.TextIOWrapper(io.BytesIO(data), "utf-8", newline=newline)
