"""Output that appears whole or not at all."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def require_new_folder(folder: str | Path) -> Path:
    """Refuse a path that already holds anything."""
    folder = Path(folder)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} already exists and is not an empty folder: choose another output")
    if folder.is_mount():
        raise FileExistsError(f"{folder} is a mount point, which cannot be replaced: choose a new folder inside it")
    return folder


def _beside(path: Path) -> Path:
    # A rename is atomic only within one file system.
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".partial-{uuid.uuid4().hex[:8]}{path.suffix}")


@contextmanager
def staged_folder(folder: str | Path) -> Iterator[Path]:
    """Yield a scratch folder that becomes `folder` if the block succeeds."""
    folder = require_new_folder(folder).resolve()
    scratch = _beside(folder)
    scratch.mkdir()
    try:
        yield scratch
    except BaseException:
        shutil.rmtree(scratch, ignore_errors=True)
        raise
    try:
        scratch.replace(folder)
    except OSError as error:
        raise OSError(f"could not create {folder} ({error.strerror}): the finished output is in {scratch}") from error


@contextmanager
def staged_file(path: str | Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` if the block succeeds."""
    scratch = _beside(Path(path))
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
