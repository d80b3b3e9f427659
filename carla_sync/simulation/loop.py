"""Runs the tick loop, which the bridge node and `carla-sync collect` share. They differ only in the
`Sink` that takes the messages: one publishes them, and the other writes a bag."""

import logging
import math
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from fractions import Fraction
from functools import partial
from itertools import chain
from typing import Any, Protocol, TypeVar

from carla_sync.errors import CarlaSyncError
from carla_sync.messages import cdr
from carla_sync.messages.cdr import Message
from carla_sync.recording.plan import PlannedTopic, RunPlan, RunReport
from carla_sync.recording.sidecar import WallTime
from carla_sync.rig.model import Rig
from carla_sync.rig.schedule import exact, reports_between
from carla_sync.simulation.audit import RATE_WARNINGS, rig_warnings
from carla_sync.simulation.decoder import Decoder
from carla_sync.simulation.outputs import run_outputs
from carla_sync.simulation.planning import plan_run, plan_topics, sensor_requests
from carla_sync.simulation.protocol import RunStopped, Simulator, WorksAhead
from carla_sync.simulation.run_control import CommandApplier, RunController
from carla_sync.simulation.sensors.base import NOT_DELIVERED

log = logging.getLogger(__name__)
T = TypeVar("T")


class Sink(Protocol):
    """Receives the description of a run, and then its messages. It holds the simulator back by
    blocking, and raises CarlaSyncError if it cannot go on."""

    def begin(self, plan: RunPlan) -> None: ...

    def tick(self, stamp_ns: int, elapsed_s: float, /) -> None:
        """Announces a tick, before any of its messages is sent."""

    def send(self, message: Message) -> None: ...


def run(
    rig: Rig,
    simulator: Simulator,
    sink: Sink,
    stop: threading.Event,
    controller: RunController | None = None,
) -> RunReport:
    """Runs the rig, returns a report, and leaves the simulator as it was found.

    An error before the sink has begun is raised. After that, it is in the report.
    """
    for warning in rig_warnings(rig):
        if warning.code in RATE_WARNINGS:
            log.warning("%s", warning)
    applier = CommandApplier(rig, simulator, controller)
    rig = applier.rig
    cdr.prepare([cdr.STRING, *(topic.type for topic in plan_topics(rig))])
    with closing(simulator):
        try:
            world = simulator.start(rig.scenario, sensor_requests(rig))
            outputs = run_outputs(rig, world)
            decoder = Decoder(rig, world, outputs)
            plan = plan_run(rig, world, outputs)
            plan.topics += applier.planned_topics()
            sink.begin(plan)
        except RunStopped as stopped:
            raise CarlaSyncError(f"Nothing was recorded: {stopped}.") from None
        return _TickLoop(simulator, decoder, sink, applier).run(plan, stop)


class _TickLoop:
    def __init__(
        self, simulator: Simulator, decoder: Decoder, sink: Sink, applier: CommandApplier
    ) -> None:
        self._applier = applier
        self._simulator = simulator
        self._ahead = simulator if isinstance(simulator, WorksAhead) else None
        self._decoder = decoder
        self._sink = sink
        self._sent: Counter[str] = Counter()
        self._left_out: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._finished_s = Fraction(0)
        self._wall_s = {"simulator": 0.0, "writing": 0.0}

    def run(self, plan: RunPlan, stop: threading.Event) -> RunReport:
        started_s = time.perf_counter()
        report = RunReport(status="complete")
        try:
            while self._decoder.elapsed_s < self._decoder.end_s:
                if stop.is_set():
                    raise RunStopped("it was stopped on request")
                self._tick()
        except RunStopped as stopped:
            if not self._applier.rig.scenario.until_stopped:
                report = RunReport(status="interrupted", reason=f"The run ended early: {stopped}.")
        except CarlaSyncError as error:
            report = report.failed(str(error))
        for topic in plan.topics:
            self._count_shortfall(topic)
        total_s = time.perf_counter() - started_s
        wall_s = self._wall_s | {"converting": total_s - sum(self._wall_s.values())}
        report.sent = dict(self._sent)
        report.left_out = {topic: dict(reasons) for topic, reasons in self._left_out.items()}
        wall_time = WallTime(**{name: round(seconds, 3) for name, seconds in wall_s.items()})
        report.about = self._decoder.figures(wall_time)
        if self._applier.weather_changes:
            report.about.weather_changes = self._applier.weather_changes
        return report

    def _tick(self) -> None:
        self._timed("writing", self._applier.take_commands)
        self._timed("simulator", self._applier.apply_commands, self._decoder.remount)
        tick = self._timed("simulator", self._simulator.tick)
        measure = partial(self._timed, "simulator", tick.measure)
        step = self._decoder.step(replace(tick, measure=measure))
        if self._ahead and not self._applier.in_lockstep:
            self._ahead.work_ahead(math.ceil((step.end_s - step.elapsed_s) / step.length_s))
        self._timed("writing", self._sink.tick, step.stamp_ns, float(step.elapsed_s))
        for output in chain(self._applier.record(step), self._decoder.decode(step)):
            if isinstance(output, Message):
                self._sent[output.topic] += 1
                self._timed("writing", self._sink.send, output)
            else:
                self._left_out[output.topic][output.reason] += output.messages
        self._finished_s = min(step.elapsed_s, step.end_s)

    def _count_shortfall(self, topic: PlannedTopic) -> None:
        """Counts a topic's missing messages as not delivered, if no tick has already given a reason
        for them. This covers the first and last images of a camera with `sensor_tick`, and the
        boxes of simulator frames that never came."""
        due = reports_between(exact(topic.rate_hz), Fraction(0), self._finished_s)
        missing = due - self._sent[topic.name] - self._left_out.get(topic.name, Counter()).total()
        if missing > 0:
            self._left_out[topic.name][NOT_DELIVERED] += missing

    def _timed(self, account: str, call: Callable[..., T], *arguments: Any) -> T:
        started_s = time.perf_counter()
        try:
            return call(*arguments)
        finally:
            self._wall_s[account] += time.perf_counter() - started_s
