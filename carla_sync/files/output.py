"""Writes output files and folders so that none is overwritten, and an unfinished one is never
mistaken for a finished one."""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from carla_sync.errors import BadInputError, CarlaSyncError, Option

# The draft is inside the output folder, which may be a mount point or the only place where the user
# can write.
_DRAFT = ".draft"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def new_folder(folder: Path, *ways_to_write_less: Option) -> Iterator[Path]:
    """Yields a draft folder to write in. Its content moves into `folder` if the block succeeds, and
    is removed otherwise. A draft left by a killed command is cleared first."""
    draft = folder / _DRAFT
    if not _holds_only_a_draft(folder):
        require_new_folder(folder)
    is_new = not folder.exists()
    with writing(folder, *ways_to_write_less), claimed(folder):
        draft.mkdir()
        moved = []
        try:
            yield draft
            for written in list(draft.iterdir()):
                moved.append(written.rename(folder / written.name))
        except BaseException:
            for written in moved:
                written.rename(draft / written.name)
            raise
        finally:
            shutil.rmtree(draft)
            if is_new and not any(folder.iterdir()):
                folder.rmdir()


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Creates and locks a new or empty folder until the block ends. If several commands want it at
    once, all but one get an error."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        _lock(folder, stack)
        if _holds_only_a_draft(folder):
            shutil.rmtree(folder / _DRAFT)
        require_new_folder(folder)
        yield


def new_file(path: Path, data: bytes) -> None:
    """Writes a file that is an output by itself. Its content appears whole or not at all, and of
    several commands that want the path at once, only one gets it."""
    with new_file_draft(path) as draft:
        draft.write_bytes(data)


@contextmanager
def new_file_draft(path: Path) -> Iterator[Path]:
    """Yields a draft path to write to, which is renamed to `path` if the block succeeds. It is
    `new_file` for content that is written piece by piece."""
    require_new_file(path)
    is_new = not path.exists()
    with writing(path), ExitStack() as stack:
        path.parent.mkdir(parents=True, exist_ok=True)
        # An empty file counts as free, so it can carry the lock, and a kill leaves no obstacle.
        with suppress(FileExistsError):
            path.touch(exist_ok=False)
        _lock(path, stack)
        require_new_file(path)
        try:
            with _replacing(path) as draft:
                yield draft
        except BaseException:
            if is_new and not path.stat().st_size:
                path.unlink()
            raise


def write_new(path: Path, data: bytes | memoryview) -> None:
    """Creates a file and its parent folders, and fails if the file exists. It is not atomic, so use
    it inside a draft folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        file.write(data)


def replace_text(path: Path, text: str) -> None:
    """Replaces a text file atomically, so that a reader sees either the old content or the new,
    even after a power cut."""
    with _replacing(path) as draft:
        draft.write_bytes(text.encode())


def require_finished(folder: Path) -> None:
    """Raises an error if a folder still holds the draft of an unfinished output."""
    if folder.is_dir() and (folder / _DRAFT).is_dir():
        raise BadInputError(
            f"{folder} is unfinished: the command that writes it was stopped, or is still "
            "running. Run it again, or wait for it."
        )


def require_new_folder(folder: Path) -> None:
    """Raises an error unless the folder is absent or empty, and can be written."""
    try:
        is_taken = os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir()))
    except OSError as error:
        raise BadInputError(f"Cannot use {folder}: {error.strerror}.") from None
    _require_free(folder, is_taken=is_taken)


def require_new_file(path: Path) -> None:
    """Raises an error unless the file is absent or empty (as `mktemp` makes it), and can be
    written. Call it before the work starts."""
    is_empty = path.is_file() and not path.is_symlink() and not path.stat().st_size
    _require_free(path, is_taken=os.path.lexists(path) and not is_empty)


@contextmanager
def writing(path: Path, *ways_to_write_less: Option) -> Iterator[None]:
    """Turns an OSError in the block into an error that tells the user why the output could not be
    finished."""
    try:
        yield
    except OSError as error:
        place = error.filename or path
        if error.errno not in NO_ROOM:
            raise CarlaSyncError(f"Cannot finish {path}: {place}: {error.strerror}.") from None
        fix = "free some space, or write less" if ways_to_write_less else "free some space"
        raise CarlaSyncError(
            f"Cannot finish {path} ({error.strerror}); {fix}.", *ways_to_write_less
        ) from None


@contextmanager
def hold(path: Path) -> Iterator[None]:
    """Locks a file or folder until the block or the process ends, and raises BlockingIOError if it
    is already locked. On NFS, only a file is locked against other machines, not a folder."""
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:
            pass  # some network file systems have no locks
        yield
    finally:
        os.close(descriptor)


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(_nearest_existing(path)).free


def _lock(path: Path, stack: ExitStack) -> None:
    """Locks a path until the stack is closed, or raises an error if another command has locked
    it."""
    try:
        stack.enter_context(hold(path))
    except BlockingIOError:
        raise BadInputError(
            f"Another command is writing {path}; wait for it, or choose a new path."
        ) from None


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    draft = path.with_name(f".{path.name}{_DRAFT}")
    try:
        yield draft
        with draft.open("ab") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _holds_only_a_draft(folder: Path) -> bool:
    with suppress(OSError):
        return list(folder.iterdir()) == [folder / _DRAFT]
    return False


def _require_free(path: Path, *, is_taken: bool) -> None:
    if is_taken:
        raise BadInputError(f"{path} already exists and is never overwritten; choose a new path.")
    parent = _nearest_existing(path.parent if path.is_file() else path)
    if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
        raise BadInputError(f"Cannot create {path}: {parent} is not a folder that can be written.")


def _nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.absolute().parents) if place.exists())
