"""Every file that comes with an adapter, including the members of archives."""

import importlib
import re
import tarfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import IO

from lorascope.adapters.file_types import FileType, detect_file_type
from lorascope.adapters.location import AdapterSource
from lorascope.adapters.modelfile import find_modelfile
from lorascope.errors import LorascopeError, summarise_error
from lorascope.records import Skipped
from lorascope.runtime.walking import walk_directory

MAX_UNPACKED_BYTES = 2 << 30
MAX_MEMBER_COUNT = 10_000
MAX_ARCHIVE_DEPTH = 4
_DECOMPRESSORS = {"gzip": "gzip", "bz2": "bz2", "xz": "lzma", "zstd": "zstd"}
_UNREADABLE_TYPES = {
    "lfs-pointer": "It is a Git LFS pointer and not the file; run 'git lfs pull'.",
    "unsupported-archive": "Only zip, tar, gzip, bzip2, xz and zstd archives can be opened; unpack or delete it.",
}


@dataclass(frozen=True)
class AdapterFile:
    """One file, or one member of an archive.

    Attributes:
        name: The file's path relative to the adapter's directory, or that of its outermost archive.
        path: Where its content can be read.
        file_type: The type of its content.
        members: Its path in each archive that encloses it.
        is_external: Whether it is reached by a link that leaves the download, so that its content may be private.
    """

    name: str
    path: Path
    file_type: FileType
    members: tuple[str, ...] = ()
    is_external: bool = False

    @property
    def label(self) -> str:
        return ":".join((self.name, *self.members))

    @property
    def normalised_path(self) -> PurePosixPath:
        """The innermost path in lower case, since some file systems ignore case."""
        return PurePosixPath((self.name, *self.members)[-1].casefold())


class FileTree:
    """Lists `source`, and unpacks archives into `scratch_directory`. `skipped` has what could not be read."""

    def __init__(self, source: AdapterSource, scratch_directory: Path) -> None:
        self.files: list[AdapterFile] = []
        self.skipped: list[Skipped] = []
        self._scratch_directory = scratch_directory
        self._member_count = 0
        self._unpacked_bytes = 0
        self._list_missing_files(source)
        is_single_file = not source.path.is_dir() and not source.has_config
        entries = (
            _list_single_file(source.path) if is_single_file else walk_directory(source.directory, source.excluded)
        )
        try:
            for path, error in entries:
                name = path.relative_to(source.directory).as_posix()
                if error or not path.is_file():
                    cause = summarise_error(error) if error else "it is a broken link or a special file"
                    self._skip(name, f"It cannot be read ({cause}); fix or delete it.")
                    continue
                # The Hub cache links each file of a snapshot to a blob.
                is_external = not path.resolve().is_relative_to(source.root.resolve()) and not (
                    "snapshots" in source.root.absolute().parts and "blobs" in path.resolve().parts
                )
                self._add_file(AdapterFile(name, path, "binary", is_external=is_external))
        except LorascopeError as error:
            self._skip("the remaining files", str(error))

    def _skip(self, what: str, reason: str) -> None:
        self.skipped.append(Skipped(what=what, why=reason))

    def _list_missing_files(self, source: AdapterSource) -> None:
        remedy = "run the command once with access to the Hub."
        if source.missing_files is None:
            self._skip("files that are not cached", f"The repository's file list is not cached; {remedy}")
        for path in source.missing_files or ():
            if path.is_relative_to(source.directory) and not any(map(path.is_relative_to, source.excluded)):
                self._skip(path.relative_to(source.directory).as_posix(), f"It is not cached; {remedy}")

    def _add_file(self, file: AdapterFile) -> None:
        try:
            file = replace(file, file_type=detect_file_type(file.path))
            self.files.append(file)
            if file.file_type in _UNREADABLE_TYPES:
                raise LorascopeError(_UNREADABLE_TYPES[file.file_type])
            for name, stream in _open_members(file):
                self._add_file(replace(file, path=self._unpack(file, stream), members=(*file.members, name)))
        except LorascopeError as error:
            self._skip(file.label, str(error))
        except Exception as error:  # A damaged archive can raise anything.
            self._skip(file.label, f"It cannot be read ({summarise_error(error)}); download it again or delete it.")

    def _unpack(self, archive: AdapterFile, stream: IO[bytes]) -> Path:
        limit_error = LorascopeError(
            f"The archives exceed {MAX_UNPACKED_BYTES >> 30} GiB, {MAX_MEMBER_COUNT:,} members or a depth of "
            f"{MAX_ARCHIVE_DEPTH}; unpack or delete them."
        )
        self._member_count += 1
        if self._member_count > MAX_MEMBER_COUNT or len(archive.members) >= MAX_ARCHIVE_DEPTH:
            raise limit_error
        path = self._scratch_directory / str(self._member_count)  # A member's own name could leave the directory.
        with stream, path.open("wb") as output:
            while chunk := stream.read(1 << 20):
                self._unpacked_bytes += output.write(chunk)
                if self._unpacked_bytes > MAX_UNPACKED_BYTES:
                    raise limit_error
        return path


def _list_single_file(weights: Path) -> Iterator[tuple[Path, OSError | None]]:
    return ((path, None) for path in (weights, find_modelfile(weights)) if path)


def _open_members(file: AdapterFile) -> Iterator[tuple[str, IO[bytes]]]:
    if file.file_type == "zip":
        with zipfile.ZipFile(file.path) as zip_archive:
            names = set(zip_archive.namelist())
            for entry in zip_archive.infolist():
                # The storages of a torch checkpoint are raw numbers, which can look like any signature.
                storage = re.fullmatch(r"([^/]+)/data/\d+", entry.filename)
                if not entry.is_dir() and not (storage and f"{storage[1]}/data.pkl" in names):
                    yield entry.filename, zip_archive.open(entry)
    elif file.file_type == "tar":
        with tarfile.open(file.path, "r:") as tar_archive:
            for member in tar_archive:
                if member.isfile() and (stream := tar_archive.extractfile(member)):
                    yield member.name, stream
    elif file.file_type in _DECOMPRESSORS:
        module = importlib.import_module(f"compression.{_DECOMPRESSORS[file.file_type]}")
        yield file.normalised_path.stem, module.open(file.path)
