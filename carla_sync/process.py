"""Process-wide set-up, for the entry points alone."""

import ctypes
import os
import platform
import signal
import threading

# The environment variables in which a launch tells its nodes who it is.
LAUNCH_ID = "CARLA_SYNC_LAUNCH_ID"
LAUNCH_PID = "CARLA_SYNC_LAUNCH_PID"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_for_large_buffers() -> None:
    """Call before NumPy is imported."""
    # Our matrices are 3 x N, and idle BLAS threads would spin on the cores that write.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # glibc gives each freed image back to the kernel, and faulting the next one in costs more
    # than converting it.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def stop_on_signals() -> threading.Event:
    """An event that Ctrl-C, SIGTERM or a closed terminal sets. Repeats change nothing."""
    stop = threading.Event()

    def request_stop(_number: int, _frame: object) -> None:
        if not stop.is_set():
            stop.set()

    signal.signal(signal.SIGINT, request_stop)
    signal.signal(signal.SIGTERM, request_stop)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, request_stop)
    return stop
