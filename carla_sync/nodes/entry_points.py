"""The node programs. Signals are caught before the slow imports, so an early Ctrl-C is clean."""

from importlib import import_module

from carla_sync.runtime import stop_on_signals, tune_for_large_buffers


def _start(name: str) -> None:
    stop = stop_on_signals()
    tune_for_large_buffers()
    from carla_sync.nodes.runner import run_node

    run_node(name, import_module(f"carla_sync.nodes.{name}").run, stop)


def bridge() -> None:
    _start("bridge")


def sync() -> None:
    _start("sync")


def recorder() -> None:
    _start("recorder")


def monitor() -> None:
    _start("monitor")


def viewer() -> None:
    _start("viewer")
