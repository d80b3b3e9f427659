"""Manages the current process: its memory, signals, threads and optional packages."""

import ctypes
import gc
import os
import platform
import re
import shlex
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import TypeVar

# A launch passes its id and its process id to its nodes in these environment variables.
LAUNCH_ID = "CARLA_SYNC_LAUNCH_ID"
LAUNCH_PID = "CARLA_SYNC_LAUNCH_PID"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
WORKERS = min(os.cpu_count() or 1, 8)

Value = TypeVar("Value")
Progress = Callable[[float], None]


def tune_for_large_buffers() -> None:
    """Tunes BLAS and malloc for handling large images and clouds. Call it before NumPy is
    imported."""
    # Our matrices are 3 x N, and idle BLAS threads would spin on the cores that write.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # glibc gives each freed image back to the kernel, and faulting the next one in costs more
    # than converting it.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)


@contextmanager
def loading_modules() -> Iterator[None]:
    """Pauses garbage collection while modules are imported, and exempts them from later
    collections. Scanning them, as they load and again at exit, would take a quarter of a short
    command's time."""
    # In a program that was already running, freezing would keep its own objects alive for good too.
    is_starting = "numpy" not in sys.modules
    gc.disable()
    try:
        yield
        if is_starting:
            gc.freeze()
    finally:
        gc.enable()


def install_command(extra: str) -> str:
    """Gives a shell command that installs one of our extras for the Python that is running. It
    names the packages that the extra needs, since carla_sync is not on PyPI and its clone may be
    anywhere."""
    from importlib import metadata

    requirements: list[str] = []
    with suppress(metadata.PackageNotFoundError):
        requirements = metadata.requires("carla_sync") or []
    marker = re.compile(rf"; *extra *== *['\"]{re.escape(extra)}['\"]")
    wanted = [marker.sub("", line).strip() for line in requirements if marker.search(line)]
    pip = [sys.executable, "-m", "pip", "install"]
    if not wanted:
        return f"`{shlex.join([*pip, f'.[{extra}]'])}` in your clone of carla_sync"
    # Beside ROS, setup.py pins the NumPy that cv_bridge was compiled for, and pip must keep it.
    pinned = [line for line in requirements if re.match(r"numpy *\(?==", line)]
    return f"`{shlex.join([*pip, *wanted, *pinned])}`"


def stop_on_signals() -> threading.Event:
    """Returns an event that is set by Ctrl-C, SIGTERM or a closed terminal. Further signals are
    ignored."""
    stop = threading.Event()

    def request_stop(_number: int, _frame: object) -> None:
        if not stop.is_set():
            stop.set()

    signal.signal(signal.SIGINT, request_stop)
    signal.signal(signal.SIGTERM, request_stop)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, request_stop)
    return stop


@contextmanager
def exit_on_signals() -> Iterator[None]:
    """Makes SIGTERM or a closed terminal unwind the stack as Ctrl-C does, so that unfinished
    outputs and scratch files are removed. The exit code is 128 plus the signal's number."""

    def leave(number: int, _frame: object) -> None:
        for repeat in before:
            signal.signal(repeat, signal.SIG_IGN)
        raise SystemExit(128 + number)

    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) is signal.SIG_DFL]
    before = {number: signal.signal(number, leave) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            if signal.getsignal(number) is leave:
                signal.signal(number, handler)


def in_order(jobs: Iterable[Callable[[], Value]]) -> Iterator[Value]:
    """Runs jobs on a thread pool, and yields their results in the jobs' order. `jobs` is iterated
    on the calling thread, only a few jobs ahead, so it may read a bag. The jobs themselves must
    not."""
    pending: deque[Future[Value]] = deque()
    with ThreadPoolExecutor(WORKERS) as workers:
        for job in jobs:
            pending.append(workers.submit(job))
            if len(pending) > WORKERS:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
