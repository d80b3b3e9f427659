"""Claiming, writing and finishing an output. None is overwritten, and an unfinished one is never
taken for a whole one."""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from carla_sync.errors import BadInputError, CarlaSyncError, Option

# Inside the output, which may be a mount point or the only place that the user can write.
_DRAFT = ".draft"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def new_folder(folder: Path, *ways_to_write_less: Option) -> Iterator[Path]:
    """Gives a draft to write in. Its content moves into `folder` when the block ends well, and is
    removed otherwise. The draft that a killed command left is no obstacle to the next."""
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
    """Makes a new folder ours until the block ends, however many commands want it at once."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        _take(folder, stack)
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
    """Does what `new_file` does for a file that is written bit by bit. Gives a draft to write,
    which takes the path when the block ends well."""
    require_new_file(path)
    is_new = not path.exists()
    with writing(path), ExitStack() as stack:
        path.parent.mkdir(parents=True, exist_ok=True)
        # An empty file counts as free, so it can carry the lock, and a kill leaves no obstacle.
        with suppress(FileExistsError):
            path.touch(exist_ok=False)
        _take(path, stack)
        require_new_file(path)
        try:
            with _replacing(path) as draft:
                yield draft
        except BaseException:
            if is_new and not path.stat().st_size:
                path.unlink()
            raise


def write_new(path: Path, data: bytes | memoryview) -> None:
    """For a file in a draft."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        file.write(data)


def replace_text(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, even after a power cut."""
    with _replacing(path) as draft:
        draft.write_bytes(text.encode())


def require_finished(folder: Path) -> None:
    if folder.is_dir() and (folder / _DRAFT).is_dir():
        raise BadInputError(
            f"{folder} is unfinished: the command that writes it was stopped, or is still "
            "running. Run it again, or wait for it."
        )


def require_new_folder(folder: Path) -> None:
    """An empty folder will do. A recording is written in place, so that it can be recovered."""
    try:
        is_taken = os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir()))
    except OSError as error:
        raise BadInputError(f"Cannot use {folder}: {error.strerror}.") from None
    _require_free(folder, is_taken=is_taken)


def require_new_file(path: Path) -> None:
    """Call before the work starts. An empty file will do, as `mktemp` makes one."""
    is_empty = path.is_file() and not path.is_symlink() and not path.stat().st_size
    _require_free(path, is_taken=os.path.lexists(path) and not is_empty)


@contextmanager
def writing(path: Path, *ways_to_write_less: Option) -> Iterator[None]:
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
    """Keeps a second writer out until the block or the process ends; it gets BlockingIOError.
    On NFS only a file that is open for writing is locked against other machines, not a folder."""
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


def _take(path: Path, stack: ExitStack) -> None:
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
