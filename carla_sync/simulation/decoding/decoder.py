"""Turns each tick into its messages."""

from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

from carla_sync.errors import CarlaSyncError
from carla_sync.messages import topics
from carla_sync.messages.boxes import encode_boxes_3d
from carla_sync.messages.cdr import Message
from carla_sync.rig.attributes import SensorType
from carla_sync.rig.labels import label_table
from carla_sync.rig.model import Rig, Sensor
from carla_sync.rig.schedule import run_seconds
from carla_sync.simulation.decoding import motion
from carla_sync.simulation.decoding.cameras import CameraDecoder
from carla_sync.simulation.decoding.ground_truth import boxes_3d
from carla_sync.simulation.decoding.lidars import LidarDecoder
from carla_sync.simulation.decoding.objects import ObjectTracker
from carla_sync.simulation.decoding.radar import RadarDecoder
from carla_sync.simulation.decoding.step import Context, Output, SensorDecoder, Step
from carla_sync.simulation.protocol import Tick, WorldInfo
from carla_sync.simulation.requests import has_objects

_DECODERS: dict[SensorType, Callable[[Sensor, Context], SensorDecoder]] = {
    SensorType.RGB: CameraDecoder,
    SensorType.DEPTH: CameraDecoder,
    SensorType.SEMANTIC: CameraDecoder,
    SensorType.INSTANCE: CameraDecoder,
    SensorType.LIDAR: LidarDecoder,
    SensorType.SEMANTIC_LIDAR: LidarDecoder,
    SensorType.RADAR: RadarDecoder,
    SensorType.IMU: motion.ImuDecoder,
    SensorType.GNSS: motion.GnssDecoder,
}


class Decoder:
    def __init__(self, rig: Rig, world: WorldInfo) -> None:
        self.context = Context(
            rig, world, label_table(rig.labels, world.release), ObjectTracker(world)
        )
        # The reference goes first, so that its sweep is the one that boxes count points in.
        ordered = sorted(rig.sensors, key=lambda sensor: sensor.id != rig.sync.reference)
        self._sensors = [_DECODERS[sensor.type](sensor, self.context) for sensor in ordered]
        self._frame = world.start_frame
        self.elapsed_s = Fraction(0)
        self.end_s = run_seconds(rig.scenario)

    def step(self, tick: Tick, measure: Callable[[str], Any]) -> Step:
        world = self.context.world
        elapsed_s = Fraction(round((tick.elapsed_s - world.start_s) * 1e9), 10**9)
        if world.step_s is not None:
            # CARLA sums float32 steps, so its 50 ms is 50.000001 ms, just past a 50 ms threshold.
            elapsed_s = round(elapsed_s / world.step_s) * world.step_s
        if elapsed_s <= self.elapsed_s:
            raise CarlaSyncError(
                f"The simulator's time did not advance at frame {tick.frame}; check that no other "
                "client reloads the world or changes its step."
            )
        step = Step(
            self.context,
            tick,
            measure,
            stamp_ns=round(world.start_s * 1e9) + round(elapsed_s * 10**9),
            previous_s=self.elapsed_s,
            elapsed_s=elapsed_s,
            end_s=self.end_s,
            frames_skipped=tick.frame - self._frame - 1,
        )
        self._frame, self.elapsed_s = tick.frame, elapsed_s
        return step

    def decode(self, step: Step) -> Iterator[Output]:
        rig = self.context.rig
        if step.previous_s == 0:
            yield motion.static_transforms(rig, step.stamp_ns)
        yield from motion.ego_state(step)
        saw_the_scene = False
        for decoder in self._sensors:
            for output in decoder.decode(step):
                saw_the_scene |= isinstance(output, Message) and not decoder.sensor.type.is_motion
                yield output
        if saw_the_scene and has_objects(rig):
            data = encode_boxes_3d(step.stamp_ns, topics.MAP_FRAME, boxes_3d(step))
            yield Message(topics.OBJECTS, step.stamp_ns, data)

    def figures(self) -> dict[str, Any]:
        measured = {decoder.sensor.id: decoder.figures() for decoder in self._sensors}
        return {
            "measured": {sensor_id: found for sensor_id, found in measured.items() if found},
            "repaired_boxes": len(self.context.tracker.repaired_ids),
        }
