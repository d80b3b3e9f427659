"""The node programs. Signals are caught before the slow imports, so an early Ctrl-C is clean."""

from functools import partial
from importlib import import_module

from carla_sync.runtime import stop_on_signals, tune_for_large_buffers


def _start(name: str) -> None:
    stop = stop_on_signals()
    tune_for_large_buffers()
    from carla_sync.nodes import base, runner

    module = import_module(f"carla_sync.nodes.{name}")
    if hasattr(module, "run"):
        runner.run_node(name, module.run, stop)
    else:
        base.run_node(getattr(module, f"{name.title()}Node"), stop)


bridge = partial(_start, "bridge")
sync = partial(_start, "sync")
recorder = partial(_start, "recorder")
monitor = partial(_start, "monitor")
viewer = partial(_start, "viewer")
