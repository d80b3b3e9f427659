"""What the commands that turn frames into a folder share."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from carla_sync.datasets.bag_frames import BagFrames
from carla_sync.datasets.folder_frames import FolderFrames
from carla_sync.datasets.frames import AlignedFrames
from carla_sync.errors import CarlaSyncError

WORKERS = min(os.cpu_count() or 1, 8)

Result = TypeVar("Result")
Progress = Callable[[float], None]


def in_order(jobs: Iterable[Callable[[], Result]]) -> Iterator[Result]:
    """Jobs are drawn on this thread, which may read the bag, and run on others, which may not.
    Only a few exist at a time."""
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(WORKERS) as workers:
        for job in jobs:
            pending.append(workers.submit(job))
            if len(pending) > WORKERS:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


@contextmanager
def writing(folder: Path, ways_to_write_less: str = "--start and --end") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CarlaSyncError(
            f"Cannot finish {folder} ({error.strerror}); free some space, or write less with "
            f"{ways_to_write_less}."
        ) from None


def write_new(path: Path, data: bytes | memoryview) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        file.write(data)


def source_warnings(frames: AlignedFrames) -> list[str]:
    if not isinstance(frames, BagFrames):
        return frames.warnings() if isinstance(frames, FolderFrames) else []
    return [*(f"{loss}." for loss in frames.bag.losses), *frames.alignment.warnings]
