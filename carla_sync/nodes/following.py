"""A node's side of a run that the bridge leads."""

import time
from collections.abc import Callable

from carla_sync.nodes import link
from carla_sync.nodes.shell import Shell
from carla_sync.recording.plan import RunReport

_IDLE_S = 0.1
_DRAIN_TIMEOUT_S = 30.0


class Follower:
    def __init__(self, shell: Shell, name: str) -> None:
        self._shell = shell
        self._start = link.Listener(shell.node, link.START, link.Start)
        self._end = link.Listener(shell.node, link.END, link.End)
        self._announcer = link.Announcer(shell.node, link.progress_topic(name))
        self._progress = link.Progress()
        self._changed = False
        self._active_s = time.monotonic()

    def await_start(self) -> link.Start | None:
        return self._start.await_word(self._shell)

    def dealt_with(self, topic: str, stamp_ns: int = -1) -> None:
        """The bridge holds back for each topic that has been named here."""
        self._progress.newest_ns[topic] = stamp_ns
        self._note_change()

    def forget(self, topic: str) -> None:
        del self._progress.newest_ns[topic]
        self._note_change()

    def fail(self, reason: str) -> None:
        self._progress.error = reason
        self._note_change()

    def follow(self, also_done: Callable[[], bool] = lambda: True) -> RunReport:
        """Spin until all that the bridge sent is dealt with, and return its report. A request to
        stop is passed on to the bridge, so that the nodes end in order."""
        while True:
            self._spin()
            end = self._end.heard
            if end is not None and self._has_all(end) and also_done():
                return end.report
            idle_s = time.monotonic() - self._active_s
            if end is not None and idle_s > _DRAIN_TIMEOUT_S:
                return end.report.failed("The last messages of the run never arrived.")
            if idle_s > _IDLE_S and not self._end.announcer_is_present():
                report = end.report if end else RunReport(status="complete")
                return report.failed("The bridge node is gone; see its output for the cause.")

    def _spin(self) -> None:
        if self._shell.stop.is_set() and not self._progress.wants_to_stop:
            self._progress.wants_to_stop = True
            self._note_change()
        if self._changed:
            self._announcer.say(self._progress)
            self._changed = False
        self._shell.take_all(_IDLE_S)

    def _has_all(self, end: link.End) -> bool:
        newest_ns = self._progress.newest_ns
        return all(newest_ns.get(topic, last) >= last for topic, last in end.newest_ns.items())

    def _note_change(self) -> None:
        self._active_s = time.monotonic()
        self._changed = True
