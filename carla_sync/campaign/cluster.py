"""The dask cluster: one of our own, or one that exists."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from distributed import Client, Scheduler, SpecCluster, Worker

from carla_sync.errors import BadInputError, CarlaSyncError

_LOOPBACK = "127.0.0.1"
_CONNECT_TIMEOUT_S = 10


@contextmanager
def open_client(scheduler: str | None, at_once: int) -> Iterator[Client]:
    # Whatever goes wrong reaches us as an exception, and dask would also log its traceback.
    for name in ("distributed", "distributed.client"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    with ExitStack() as stack:
        address = scheduler or stack.enter_context(_local_cluster(at_once))
        try:
            client = stack.enter_context(Client(address, timeout=_CONNECT_TIMEOUT_S))
        except ValueError:
            raise BadInputError(
                f"--scheduler takes an address like tcp://head:8786; got {scheduler!r}."
            ) from None
        except (OSError, RuntimeError, TypeError) as error:
            raise CarlaSyncError(
                f"Cannot reach a dask scheduler at {scheduler} ({error}); start one, or leave out "
                "--scheduler."
            ) from None
        yield client


def _local_cluster(threads: int) -> SpecCluster:
    """Threads are enough, since each only waits for a process. Scheduler and worker both serve
    their status over HTTP even with no dashboard, and on every interface unless told otherwise."""
    local = {"host": _LOOPBACK, "dashboard": False, "dashboard_address": f"{_LOOPBACK}:0"}
    worker = {"nthreads": threads, "memory_limit": None}
    return SpecCluster(
        scheduler={"cls": Scheduler, "options": local | {"port": 0}},
        workers={"local": {"cls": Worker, "options": local | worker}},
        silence_logs=logging.CRITICAL,
    )
