"""What all our nodes share: typed parameters, services that answer at any time, a clean exit."""

import logging
import math
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeVar

import rclpy
from rcl_interfaces.msg import ParameterDescriptor
from rclpy.callback_groups import ReentrantCallbackGroup
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.service import Service
from rclpy.signals import SignalHandlerOptions

from carla_sync.errors import BadInputError, CarlaSyncError
from carla_sync.messages import topics
from carla_sync.runtime import LAUNCH_PID

_ORPHAN_CHECK_S = 0.2
_GATHER_S = 0.005
_TIMER_CHECK_S = 0.05
_MOST_AT_ONCE = 32
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}

Value = TypeVar("Value", bool, int, float, str)


def relative(topic: str) -> str:
    """One of our topics, under the node's namespace. tf is one tree for the whole domain."""
    return topic if topic in (topics.TF, topics.TF_STATIC) else topic.lstrip("/")


class BaseNode(Node):
    """A subclass declares its parameters in `__init__`, and does its job in `run`.

    Subscriptions and timers are served on the main thread, whenever `run` spins. Services, and so
    parameter callbacks, have a thread of their own, since a job may block for long.
    """

    def __init__(self, name: str, stop: threading.Event) -> None:
        self._callbacks = ReentrantCallbackGroup()
        super().__init__(name)
        self.stop = stop
        self._timers_due_s = 0.0

    @property
    def default_callback_group(self) -> ReentrantCallbackGroup:
        """An exclusive group would make each thread wait for the other."""
        return self._callbacks

    def run(self) -> None:
        raise NotImplementedError

    def given(self, name: str) -> str:
        """What the user set for a parameter that is yet to be declared, as text, or nothing."""
        value = self.declare_parameter(name, "", ParameterDescriptor(dynamic_typing=True)).value
        self.undeclare_parameter(name)
        return str(value)

    def declare(
        self, name: str, default: Value, description: str, *, choices: Sequence[str] = ()
    ) -> Value:
        """A read-only parameter of its default's type. It may be given as another, since
        `duration:=5` and `duration:=5.0` differ to ROS and not to users. No number is negative."""
        text = self.given(name)
        value = _parse(name, text, type(default)) if text else default
        if text and choices and value not in choices:
            raise BadInputError(f"Bad {name} {text!r}; use {' or '.join(choices)}.")
        self.declare_as(name, value, description, additional_constraints=" or ".join(choices))
        return value

    def declare_names(self, name: str, description: str) -> list[str]:
        """Of topics or sensors, given as an array or as comma-separated text."""
        names = re.findall(r"[^\s,\[\]'\"]+", self.given(name))
        self.declare_as(name, names or [""], description)  # an empty array has no type
        return names

    def declare_as(self, name: str, value: Any, description: str, **descriptor: Any) -> None:
        """With the value that is in force, where the caller has read `given` itself."""
        fields = {"description": description, "read_only": True} | descriptor
        self.declare_parameter(name, value, ParameterDescriptor(**fields), ignore_override=True)

    @cached_property
    def _message_executor(self) -> "_MessageExecutor":
        """Made on first use: one in a node that refused its parameters would raise at exit."""
        return _MessageExecutor(self)

    def spin_once(self, timeout_s: float) -> None:
        self._message_executor.spin_once(timeout_s)

    def spin_until(self, done: Callable[[], bool], timeout_s: float = math.inf) -> bool:
        deadline_s = time.monotonic() + timeout_s
        while not done():
            if time.monotonic() > deadline_s:
                return False
            self.spin_once(0.02)
        return True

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
        for subscription in list(self.subscriptions):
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


def _parse(name: str, text: str, kind: type[Value]) -> Value:
    if kind is str:
        return kind(text)
    if kind is bool:
        if text.lower() not in _BOOLEANS:
            raise BadInputError(f"Bad {name} {text!r}; use true or false.")
        return kind(_BOOLEANS[text.lower()])
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 <= number < (2**63 if kind is int else math.inf) or kind(number) != number:
        wanted = "whole number" if kind is int else "number"
        raise BadInputError(f"Bad {name} {text!r}; give a {wanted} of at least 0, with no unit.")
    return kind(number)


class _ServiceExecutor(SingleThreadedExecutor):
    def can_execute(self, entity: Any) -> bool:
        return isinstance(entity, Service) and super().can_execute(entity)

    def serve_until(self, done: threading.Event) -> None:
        while not done.is_set():
            self.spin_once()


class _MessageExecutor(SingleThreadedExecutor):
    """A node can be added to one executor only, and that is the services'."""

    def __init__(self, node: Node) -> None:
        super().__init__()
        self._node = node

    def get_nodes(self) -> list[Node]:
        return [self._node]

    def can_execute(self, entity: Any) -> bool:
        return not isinstance(entity, Service) and super().can_execute(entity)


def run_node(make: Callable[[threading.Event], BaseNode], stop: threading.Event) -> None:
    """Run the node that `make(stop)` gives, and exit with its code."""
    # rclpy's own handlers would close the context while there is still data to deliver.
    rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
    if LAUNCH_PID in os.environ:
        threading.Thread(target=_stop_when_orphaned, args=[stop], daemon=True).start()
    node = None
    try:
        node = make(stop)
        logging.getLogger("carla_sync").addHandler(_RosLog(node))
        _run_with_services(node)
    except CarlaSyncError as error:
        logger = node.get_logger() if node else rclpy.logging.get_logger("carla_sync")
        logger.error(_worded(error, node))
        sys.exit(error.exit_code)
    finally:
        # Python drops its handlers as it exits, and a late Ctrl-C would then look like a crash.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        if node:
            node.destroy_node()
        rclpy.shutdown()


def _run_with_services(node: BaseNode) -> None:
    executor, done = _ServiceExecutor(), threading.Event()
    executor.add_node(node)
    thread = threading.Thread(target=executor.serve_until, args=[done])
    thread.start()
    try:
        node.run()
    finally:
        executor.create_task(done.set)
        thread.join()
        # Left to the garbage collector, one prints a traceback if its guard is finalised first.
        executor.shutdown()
        node._message_executor.shutdown()


def _worded(error: CarlaSyncError, node: Node | None) -> str:
    """The sentence, and those of the node's parameters that make its fix."""
    named = [f"{o.name}:=" for o in error.options if node and node.has_parameter(o.name)]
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
