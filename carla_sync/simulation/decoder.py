"""Turns each tick of either simulator into messages: transforms, the ego's state, each sensor's
data, and the boxes."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

from carla_sync.errors import CarlaSyncError
from carla_sync.geometry.handedness import CarlaPose
from carla_sync.messages.cdr import Message
from carla_sync.recording.sidecar import RunFigures, WallTime
from carla_sync.rig.labels import label_table
from carla_sync.rig.model import Rig
from carla_sync.rig.schedule import run_seconds
from carla_sync.simulation.ground_truth import ObjectTracker
from carla_sync.simulation.outputs.base import Output, When
from carla_sync.simulation.protocol import Tick, WorldInfo
from carla_sync.simulation.sensors import sensor_models
from carla_sync.simulation.sensors.base import NOT_DELIVERED, Decoded, LeftOut, Step, run_time
from carla_sync.simulation.sensors.clock import SensorClock

# CARLA's traffic manager goes on to a route's next place from about this near.
_ROUTE_REACH_M = 6.0


class Decoder:
    """Keeps a run's time, and encodes the messages that are due on each tick."""

    def __init__(self, rig: Rig, world: WorldInfo, outputs: Sequence[Output]) -> None:
        self._world = world
        self._outputs = outputs
        self._tracker = ObjectTracker(rig, world)
        self._class_by_tag = np.array(label_table(rig.labels, world.release).class_by_tag, np.uint8)
        models = sensor_models(rig)
        # The reference goes first, so that its sweep is the one that boxes count points in.
        self._models = sorted(models, key=lambda model: model.sensor.id != rig.sync.reference)
        self._clocks = {
            model: SensorClock(model.sensor.clock, world, model.noise_for("clock"))
            for model in models
            if model.sensor.clock
        }
        self._movable = {m.sensor.id: m for m in models if rig.is_movable(m.sensor)}
        self._fixed = [m for m in models if m.sensor.is_fixed and m.sensor.type.sees_scene]
        self._frame = world.start_frame
        self._places_ahead = dict(enumerate(world.route_m))
        self.elapsed_s = Fraction(0)
        self.end_s = run_seconds(rig.scenario)

    def remount(self, sensor_id: str, mount: CarlaPose) -> list[str]:
        """Changes a sensor's mount from the next tick on. Returns the ids of the simulator's
        sensors that must be moved, which include any hidden depth camera."""
        return self._movable[sensor_id].remount(mount)

    def step(self, tick: Tick) -> Step:
        """Advances the run's time to this tick, and returns the tick with its timestamp as a
        `Step`, to pass to `decode`."""
        world = self._world
        elapsed_s, stamp_ns = run_time(world, tick.elapsed_s)
        if elapsed_s <= self.elapsed_s:
            raise CarlaSyncError(
                f"The simulator's time did not advance at frame {tick.frame}; check that no other "
                "client reloads the world or changes its step."
            )
        step = Step(
            tick,
            world,
            self._tracker,
            self._class_by_tag,
            stamp_ns=stamp_ns,
            previous_s=self.elapsed_s,
            elapsed_s=elapsed_s,
            end_s=self.end_s,
            frames_skipped=tick.frame - self._frame - 1,
            fixed_sensors_m=np.array([m.parent_from_sensor[:3, 3] for m in self._fixed]),
            movable_links=[link for m in self._movable.values() for link in m.static_links()],
        )
        self._frame, self.elapsed_s = tick.frame, elapsed_s
        self._places_ahead = {
            index: place_m
            for index, place_m in self._places_ahead.items()
            if math.dist(place_m, tick.ego_pose[:2]) > _ROUTE_REACH_M
        }
        return step

    def decode(self, step: Step) -> Iterator[Decoded]:
        if step.previous_s == 0:
            yield from self._describe(step, When.ONCE)
        for message in self._describe(step, When.EVERY_TICK):
            yield message
            if step.frames_skipped:
                yield LeftOut(message.topic, NOT_DELIVERED, step.frames_skipped)
        saw_the_scene = False
        for model in self._models:
            clock = self._clocks.get(model)
            for decoded in model.decode(step):
                saw_the_scene |= isinstance(decoded, Message) and model.sensor.type.sees_scene
                yield (
                    clock.restamped(decoded) if clock and isinstance(decoded, Message) else decoded
                )
        if saw_the_scene:
            yield from self._describe(step, When.WITH_SCENE)

    def figures(self, wall_time: WallTime) -> RunFigures:
        """Returns the run's statistics for metadata.json, such as its duration and each sensor's
        counts."""
        measured = {model.sensor.id: model.measured(self._world) for model in self._models}
        return RunFigures(
            recording_duration_sec=float(self.elapsed_s),
            wall_time_sec=wall_time,
            measured={sensor_id: found for sensor_id, found in measured.items() if found},
            repaired_boxes=len(self._tracker.repaired_ids),
            underground_actors=len(self._tracker.underground_ids),
            route_places_missed=list(self._places_ahead),
        )

    def _describe(self, step: Step, when: When) -> Iterator[Message]:
        for output in self._outputs:
            if output.when is when:
                yield Message(output.topic, step.stamp_ns, output.encode(step))
