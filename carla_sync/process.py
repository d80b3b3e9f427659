"""Process-wide set-up, for the entry points alone."""

import os
import signal
import threading


def avoid_blas_threads() -> None:
    """Our matrices are 3 x N, and idle BLAS threads would spin on the cores that compress and
    write. Call before NumPy is imported."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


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
