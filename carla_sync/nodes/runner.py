"""Runs the nodes that are not yet subclasses of BaseNode."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from rcl_interfaces.msg import ParameterDescriptor

from carla_sync.nodes import base


class NodeRunner(base.BaseNode):
    def __init__(self, name: str, job: Callable[[Any], None], stop: threading.Event) -> None:
        super().__init__(name, stop)
        self.node, self._job = self, job

    def run(self) -> None:
        self._job(self)

    def parameter(self, name: str, default: Any = "") -> Any:
        descriptor = ParameterDescriptor(dynamic_typing=True, read_only=True)
        return self.declare_parameter(name, default, descriptor).value

    def number(self, name: str, default: float = 0) -> float:
        return self.declare(name, float(default), "")

    def choice(self, name: str, options: Sequence[str]) -> Any:
        return self.declare(name, options[0], "", choices=options)

    def names(self, name: str) -> list[str]:
        return self.declare_names(name, "")


def run_node(name: str, job: Callable[[NodeRunner], None], stop: threading.Event) -> None:
    base.run_node(lambda stop: NodeRunner(name, job, stop), stop)
