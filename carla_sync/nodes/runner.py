"""Runs a node: starts ROS, reads its parameters, spins it, and exits cleanly."""

import logging
import math
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import rclpy
from rcl_interfaces.msg import ParameterDescriptor
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.signals import SignalHandlerOptions

from carla_sync.errors import BadInputError, CarlaSyncError
from carla_sync.runtime import LAUNCH_PID

_ORPHAN_CHECK_S = 0.2
_GATHER_S = 0.005
_TIMER_CHECK_S = 0.05
_MOST_AT_ONCE = 32

Word = TypeVar("Word")


class NodeRunner:
    def __init__(self, name: str, stop: threading.Event) -> None:
        self.node = Node(name)
        self.stop = stop
        self._executor = SingleThreadedExecutor()
        self._executor.add_node(self.node)
        self._timers_due_s = 0.0

    def parameter(self, name: str, default: Any = "") -> Any:
        """Of any type, since `duration:=5` and `duration:=5.0` differ to ROS and not to users."""
        descriptor = ParameterDescriptor(dynamic_typing=True, read_only=True)
        return self.node.declare_parameter(name, default, descriptor).value

    def number(self, name: str, default: float = 0) -> float:
        """A parameter that cannot be negative."""
        given = str(self.parameter(name)) or default
        try:
            if (found := float(given)) >= 0 and math.isfinite(found):
                return found
        except ValueError:
            pass
        raise BadInputError(f"Bad {name} {given!r}; give a number of at least 0, with no unit.")

    def choice(self, name: str, options: Sequence[Word]) -> Word:
        """The first option is the default."""
        given = self.parameter(name) or options[0]
        if given not in options:
            raise BadInputError(f"Bad {name} {given!r}; use {' or '.join(map(str, options))}.")
        return given

    def names(self, name: str) -> list[str]:
        """Of topics or sensors. A list may come as text or as a ROS array."""
        return re.findall(r"[^\s,\[\]'\"]+", str(self.parameter(name)))

    def spin_once(self, timeout_s: float) -> None:
        self._executor.spin_once(timeout_s)

    def take_all(self, timeout_s: float) -> None:
        """Run the callbacks of all messages that have arrived, or wait for the next event.

        The executor builds a new wait set for each message, which at a thousand messages a second
        takes a third of a core. So it is only used when idle, and now and then for timers.
        """
        taken = self.take_arrived()
        if not taken:
            time.sleep(_GATHER_S)
            taken = self.take_arrived()
        if not taken or time.monotonic() > self._timers_due_s:
            self._timers_due_s = time.monotonic() + _TIMER_CHECK_S
            self.spin_once(0 if taken else timeout_s)

    def take_arrived(self) -> bool:
        taken = False
        for subscription in list(self.node.subscriptions):
            for _ in range(_MOST_AT_ONCE):
                with subscription.handle:
                    found = subscription.handle.take_message(
                        subscription.msg_type, subscription.raw
                    )
                if found is None:
                    break
                taken = True
                subscription.callback(found[0])
        return taken

    def spin_until(self, done: Callable[[], bool], timeout_s: float) -> bool:
        deadline_s = time.monotonic() + timeout_s
        while not done():
            if time.monotonic() > deadline_s:
                return False
            self.spin_once(0.02)
        return True


def run_node(name: str, job: Callable[[NodeRunner], None], stop: threading.Event) -> None:
    # rclpy's own handlers would close the context while there is still data to deliver.
    rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
    runner = NodeRunner(name, stop)
    logging.getLogger("carla_sync").addHandler(_RosLog(runner.node))
    if LAUNCH_PID in os.environ:
        threading.Thread(target=_stop_when_orphaned, args=[stop], daemon=True).start()
    exit_code = 0
    try:
        job(runner)
    except CarlaSyncError as error:
        runner.node.get_logger().error(_worded(error, runner.node))
        exit_code = error.exit_code
    finally:
        runner.node.destroy_node()
        rclpy.shutdown()
    sys.exit(exit_code)


def _worded(error: CarlaSyncError, node: Node) -> str:
    """The sentence, and those of the node's parameters that make its fix."""
    named = [f"{option.name}:=" for option in error.options if node.has_parameter(option.name)]
    return f"{error.sentence} Set {', '.join(named)}." if named else error.sentence


def _stop_when_orphaned(stop: threading.Event) -> None:
    """On SIGTERM, `ros2 launch` exits without telling its nodes."""
    while not stop.wait(_ORPHAN_CHECK_S) and os.getppid() == int(os.environ[LAUNCH_PID]):
        pass
    stop.set()


class _RosLog(logging.Handler):
    def __init__(self, node: Node) -> None:
        super().__init__(logging.WARNING)
        self._logger = node.get_logger()

    def emit(self, record: logging.LogRecord) -> None:
        self._logger.warning(record.getMessage())
