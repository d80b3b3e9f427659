"""Starts each node. Signals are caught before the slow imports, so an early Ctrl-C is clean."""

import sys
from functools import partial
from importlib import import_module

from carla_sync.runtime import loading_modules, stop_on_signals, tune_for_large_buffers

_REMEDY = (
    "In the workspace, with ROS sourced, run `rosdep install --from-paths src --ignore-src`; then, "
    "in a venv made with --system-site-packages, `pip install src/carla_sync`, and `colcon build` "
    "again with that venv active."
)


def _start(name: str, module_name: str | None = None) -> None:
    stop = stop_on_signals()
    tune_for_large_buffers()
    try:
        with loading_modules():
            from carla_sync.nodes.base import run_node

            module = import_module(f"carla_sync.nodes.{module_name or name}")
    except ImportError as error:
        sys.exit(f"The {name} node cannot start on {sys.executable}: {error}. {_REMEDY}")
    run_node(getattr(module, f"{name.title()}Node"), stop)


bridge = partial(_start, "bridge", "bridge.node")
sync = partial(_start, "sync", "sync.node")
recorder = partial(_start, "recorder", "recorder.node")
monitor = partial(_start, "monitor")
player = partial(_start, "player")
viewer = partial(_start, "viewer")
