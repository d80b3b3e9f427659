"""Provides what all our nodes share: spinning, waiting, responsive services and a clean exit."""

import logging
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import rclpy
from rclpy.callback_groups import ReentrantCallbackGroup
from rclpy.clock import Clock, ClockType
from rclpy.duration import Duration
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node, PublisherEventCallbacks  # its own module is renamed in Jazzy
from rclpy.publisher import Publisher
from rclpy.qos import QoSProfile
from rclpy.service import Service
from rclpy.signals import SignalHandlerOptions
from rclpy.timer import Timer
from rosidl_runtime_py.utilities import get_message

from carla_sync.errors import CarlaSyncError
from carla_sync.messages import topics
from carla_sync.nodes.parameters import NodeWithParameters
from carla_sync.nodes.subscriptions import Inbox
from carla_sync.runtime import LAUNCH_PID

# A wait that lasts longer than this is logged.
REMIND_S = 5.0
_SPIN_S = 0.02
# Under load, napping until several messages have come costs less than waking up for each.
_GATHER_S = 0.004
_NEW_PUBLISHERS_S = 0.5
_LAST_DELIVERY_S = 2.0
_ORPHAN_CHECK_S = 0.2


def relative(topic: str) -> str:
    """Returns a topic's name without its leading slash, so that ROS puts it in the node's
    namespace. /tf and /tf_static stay global."""
    return topic if topic in (topics.TF, topics.TF_STATIC) else topic.lstrip("/")


class BaseNode(NodeWithParameters):
    """The base class of carla_sync's nodes. A subclass declares its parameters in `__init__`, and
    does its job in `run`.

    Subscriptions and timers are served on the main thread, whenever `run` spins. Services, and so
    parameter callbacks, have a thread of their own, since a job may block for a long time.
    """

    def __init__(self, name: str, stop: threading.Event) -> None:
        self._callbacks = ReentrantCallbackGroup()
        super().__init__(name)
        self.stop = stop
        self.inbox = Inbox(self)
        self.every(_NEW_PUBLISHERS_S, self.inbox.follow_publishers)
        self._timers_due_s = 0.0

    @property
    def default_callback_group(self) -> ReentrantCallbackGroup:
        """Returns a reentrant callback group. With a mutually exclusive one, the main thread and
        the services' thread would wait for each other."""
        return self._callbacks

    @cached_property
    def _message_executor(self) -> "_MessageExecutor":
        """Returns the executor that runs subscriptions and timers. It is created on first use,
        because otherwise it would raise at exit in a node that stopped early on a bad parameter."""
        return _MessageExecutor(self)

    def run(self) -> None:
        raise NotImplementedError

    def every(self, period_s: float, job: Callable[[], None]) -> Timer:
        """Calls `job` every `period_s` seconds, even while simulated time stands still."""
        return self.create_timer(period_s, job, clock=Clock(clock_type=ClockType.STEADY_TIME))

    def advertise(self, type_name: str, topic: str, qos: QoSProfile | int) -> Publisher:
        """Creates a publisher without QoS event handlers, since each handler would slow every
        spin."""
        events = PublisherEventCallbacks(use_default_callbacks=False)
        return self.create_publisher(get_message(type_name), topic, qos, event_callbacks=events)

    def spin_once(self) -> None:
        """Delivers the messages that have arrived, or else waits briefly for one or for a timer."""
        if not (is_busy := self.inbox.deliver()):
            time.sleep(_GATHER_S)
            is_busy = self.inbox.deliver()
        if not is_busy or time.monotonic() > self._timers_due_s:
            self._timers_due_s = time.monotonic() + _SPIN_S
            self._message_executor.spin_once(0 if is_busy else _SPIN_S)

    def spin_until(
        self,
        done: Callable[[], object],
        timeout_s: float = math.inf,
        waiting_for: Callable[[], str | None] | None = None,
        check: Callable[[], None] = lambda: None,
    ) -> bool:
        """Spins until `done()` is true, and returns False on a timeout. A long wait logs "Waiting
        for" and the text that `waiting_for()` returns. `check` runs before each spin, and can end
        the wait by raising."""
        started_s, remind_after_s = time.monotonic(), REMIND_S
        while not done():
            check()
            waited_s = time.monotonic() - started_s
            if waited_s > timeout_s:
                return False
            if waiting_for and waited_s > remind_after_s:
                remind_after_s *= 2
                self.get_logger().warning(f"Waiting for {waiting_for()}.")
            self.spin_once()
        return True


def await_delivery(publishers: Iterable[Publisher]) -> None:
    """Waits briefly until these publishers' messages have been delivered, since undelivered ones
    are lost when the process exits."""
    deadline_s = time.monotonic() + _LAST_DELIVERY_S
    for publisher in publishers:
        publisher.wait_for_all_acked(Duration(seconds=max(deadline_s - time.monotonic(), 0)))


class _ServiceExecutor(SingleThreadedExecutor):
    def can_execute(self, entity: Any) -> bool:
        return isinstance(entity, Service) and super().can_execute(entity)

    def serve_until(self, done: threading.Event) -> None:
        while not done.is_set():
            self.spin_once()


class _MessageExecutor(SingleThreadedExecutor):
    """Runs all of a node's callbacks except its services. It holds the node itself, because a node
    can be added to only one executor, and that is the one for services."""

    def __init__(self, node: Node) -> None:
        super().__init__()
        self._node = node

    def get_nodes(self) -> list[Node]:
        return [self._node]

    def can_execute(self, entity: Any) -> bool:
        return not isinstance(entity, Service) and super().can_execute(entity)


def run_node(make: Callable[[threading.Event], BaseNode], stop: threading.Event) -> None:
    """Runs the node that `make(stop)` returns. On an error it logs that, and exits with its
    code."""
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
        # An executor that is left to the garbage collector prints a traceback if its guard is
        # finalised first.
        executor.shutdown()
        node._message_executor.shutdown()


def _worded(error: CarlaSyncError, node: Node | None) -> str:
    """Returns the error's sentence, and names the node's parameters that would fix it."""
    named = [f"{o.name}:=" for o in error.options if node and node.has_parameter(o.name)]
    return f"{error.sentence} Set {', '.join(named)}." if named else error.sentence


def _stop_when_orphaned(stop: threading.Event) -> None:
    """Sets `stop` once `ros2 launch` is gone, because on SIGTERM `ros2 launch` exits without
    telling its nodes."""
    while not stop.wait(_ORPHAN_CHECK_S) and os.getppid() == int(os.environ[LAUNCH_PID]):
        pass
    stop.set()


class _RosLog(logging.Handler):
    def __init__(self, node: Node) -> None:
        super().__init__(logging.WARNING)
        self._logger = node.get_logger()

    def emit(self, record: logging.LogRecord) -> None:
        self._logger.warning(record.getMessage())
