"""Output that appears whole or not at all, lasts through a power cut, and has the modes that the umask gives."""

import errno
import os
import platform
import shutil
import uuid
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

# Locks may not reach across a network, so each machine clears away only its own leftovers.
_PARTIAL = f".partial-{zlib.crc32(platform.node().encode()):08x}-"
_LOCK, _CANNOT_LOCK = ".lock", (OSError, NotImplementedError)
_SYNCING_THREADS = 16  # they wait for the disk, which merges their requests


def require_new_folder(folder: str | Path) -> Path:
    """Refuse a path that already holds anything, or that could not be written once the work is done."""
    folder = Path(folder)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} already exists and is not an empty folder: choose another output")
    if folder.is_mount():
        raise FileExistsError(f"{folder} is a mount point, which cannot be replaced: choose a new folder inside it")
    nearest = next(parent for parent in folder.resolve().parents if parent.exists())
    try:
        # On Windows, tempfile goes on trying names in a folder that it may not write to.
        (probe := nearest / (_PARTIAL + uuid.uuid4().hex[:8])).mkdir()
        probe.rmdir()
    except OSError as error:
        raise type(error)(f"cannot write {folder}: {nearest}: {error.strerror}") from None
    return folder


@contextmanager
def staged_folder(folder: str | Path) -> Iterator[Path]:
    """Yield a scratch folder that becomes `folder` if the block succeeds."""
    folder = require_new_folder(folder).resolve()
    with _scratch_for(folder) as scratch:
        scratch.mkdir()
        yield scratch
        _settle(scratch)
        try:
            if folder.is_dir():  # an empty folder may have been made private on purpose
                shutil.copymode(folder, scratch)
                folder.rmdir()
            scratch.rename(folder)
        except OSError as error:
            kept = scratch.rename(folder.with_name(f"finished-{uuid.uuid4().hex[:8]}"))
            raise OSError(f"could not create {folder} ({error.strerror}): the finished output is in {kept}") from error
    _sync(folder.parent)


@contextmanager
def staged_file(path: str | Path, replace: bool = True) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` if the block succeeds. Without `replace`, the first writer wins."""
    path = Path(path)
    with _scratch_for(path) as scratch:
        yield scratch
        _settle(scratch)
        try:
            if not replace:
                path.touch(exist_ok=False)
        except FileExistsError:
            raise FileExistsError(f"{path} already exists: choose another output") from None
        scratch.replace(path)
    _sync(path.parent)


def clear_leftovers(folder: Path) -> None:
    """Delete the scratch folders of writers that were killed. A living writer holds its lock."""
    for lock in list(folder.glob(f"{_PARTIAL}*/{_LOCK}")):
        with suppress(*_CANNOT_LOCK):  # a lock that is held, or another user's folder
            with FileLock(lock, timeout=0):
                abandoned = any(path != lock for path in lock.parent.iterdir())  # or else it is only starting
            if abandoned:
                shutil.rmtree(lock.parent)


@contextmanager
def _scratch_for(path: Path) -> Iterator[Path]:
    # Beside the output, because a rename is atomic only within one file system.
    holder = path.with_name(_PARTIAL + uuid.uuid4().hex[:8])
    holder.mkdir(parents=True)
    try:
        clear_leftovers(path.parent)
        with ExitStack() as held:
            with suppress(*_CANNOT_LOCK):  # where there are no locks, nothing is cleared either
                held.enter_context(FileLock(holder / _LOCK, timeout=10))
            yield holder / f"output{path.suffix}"
    finally:
        shutil.rmtree(holder, ignore_errors=True)


def _settle(scratch: Path) -> None:
    """Put everything on the disk, with the mode of any new file: safetensors makes its own files private."""
    mode = scratch.parent.stat().st_mode & 0o666
    for weights in (scratch, *scratch.rglob("*.safetensors")):
        if weights.is_file() and weights.stat().st_mode & 0o666 != mode:
            weights.chmod(mode)
    with ThreadPoolExecutor(_SYNCING_THREADS) as pool:
        list(pool.map(_sync, [scratch, *scratch.rglob("*")]))


def _sync(path: Path) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:  # Windows cannot sync a folder, and some file systems cannot sync at all
        if error.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
            raise
